"""The flags that tell a reader what its file leaves unsaid."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from plainrl.errors import flag, require

WAYS_ON = (
    "add --reward none for cloning, --reward-from success for 1 at the end of each successful episode "
    "(--success all if all succeeded), or --reward-from module:function to compute rewards"
)
SEEING = "To learn from cameras, add --image-encoder resnet18.a1_in1k."


@dataclass(kw_only=True)
class Options:
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.
    env_id: str | None = None  # The environment, or module:Name-v0: for its step limit, and RLlib's action bounds.

    obs: tuple[str, ...] = ()  # The observation's columns or arrays, in order; * and ? are wildcards.
    action: tuple[str, ...] = ()  # The action's, likewise.
    reward: str | None = None  # The reward's column or array. "none" converts without rewards, for cloning.
    reward_from: str | None = None  # Make the rewards: "success", or module:function(obs, action, next_obs).
    success: str | None = None  # What marks a successful episode, or "all". Alone, it implies --reward-from success.
    keep: str | None = None  # Keep only the good episodes: "success", or the best share by return, such as 0.3.
    next_obs: tuple[str, ...] = ()  # The next observation's. "none" ignores these, or any column below.
    terminated: str | None = None  # The flag for a true end of the task.
    truncated: str | None = None  # The flag for a cut-off, such as a time limit.
    done: str | None = None  # The flag for an end of either kind.
    episode: tuple[str, ...] = ()  # The columns or arrays whose values name the episode.
    one_step: bool = False  # Every row is a whole episode: one decision and its reward.
    num_envs: int | None = None  # This many environments take turns, a row each. 1 says that none do.
    steps_first: bool = False  # Arrays: they are [steps, episodes, ...], and not [episodes, steps, ...].
    categorical: tuple[str, ...] = ()  # Tables: columns of labels, which join the observation one-hot.
    exact_labels: bool = False  # Labels that differ only in letter case or spacing are different ones.
    time: str | None = None  # Tables: the clock or step counter, whose breaks can end episodes.
    max_gap: float | None = None  # Tables: a longer pause ends an episode; in the clock's units, or seconds for dates.
    split_on_empty_rows: bool = False  # Tables: an empty row ends an episode.
    sort: bool = False  # Tables: gather each episode's rows and order them by the clock.
    decimal: Literal["auto", "point", "comma"] = "auto"  # Tables: the decimal mark.
    encoding: str = "utf-8-sig"  # CSV, TSV and JSON: the text encoding, such as utf-16 or cp1252.
    sheet: str | None = None  # xlsx: the sheet to read. Else all that hold data.

    rewards_file: Path | None = None  # OGBench, DPPO, imitation: an NPZ or HDF5 file with `rewards`.
    normalization: Path | None = None  # DPPO: the file with the scaling. Else normalization.npz beside the source.
    unscaled: bool = False  # DPPO, RLlib: the file is in raw units already.
    action_low: tuple[float, ...] = ()  # RLlib: the action that it recorded as -1; one value, or one per dimension.
    action_high: tuple[float, ...] = ()  # RLlib: the action that it recorded as 1.
    split: str | None = None  # robomimic: read only the demos that mask/SPLIT lists.
    # Turn cameras' frames into features with a frozen network: timm's, such as resnet18.a1_in1k, or module:function.
    image_encoder: str | None = None

    @property
    def makes_rewards(self) -> bool:
        return bool(self.reward_from or (self.success and self.keep != "success"))

    @property
    def reads_rewards(self) -> bool:
        return self.reward != "none" and not self.makes_rewards

    @property
    def reads_success(self) -> bool:
        return self.success != "all" and bool(self.success or "success" in (self.reward_from, self.keep))

    def allow_only(self, names: Collection[str], source: object) -> None:
        """Refuse a flag that the source's reader would ignore."""
        everywhere = ("time_limit", "reward_from", "success", "one_step", *["reward"] * (self.reward == "none"))
        everywhere += ("env_id", "keep", "exact_labels", *["num_envs"] * (self.num_envs == 1))
        for field in fields(Options):
            applies = field.name in (*names, *everywhere) or getattr(self, field.name) == field.default
            require(applies, f"{flag(field.name)} does not apply to the format of {source}; leave it out.")
