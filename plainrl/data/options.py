"""The flags that tell a reader what its file leaves unsaid."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from plainrl.errors import flag, require

WAYS_ON = (
    "add --reward none to imitate the logged actions, --reward-from success for 1 at the end of each "
    "successful episode (--success all if all succeeded), or --reward-from module:function to compute them"
)
HOLE_FLAGS = ("holes", "missing", "infinity")
SEEING = "To learn from cameras, add --image-encoder resnet18.a1_in1k."


@dataclass(kw_only=True)
class Options:
    obs: tuple[str, ...] = ()  # The observation's columns, arrays or topics. * and ? are wildcards.
    action: tuple[str, ...] = ()  # The action's columns, arrays or topics.
    reward: str | None = None  # The reward's column or array, or "none" to train by imitation.
    reward_from: str | None = None  # Compute rewards: "success", or module:function(obs, action, next_obs).
    success: str | None = None  # The column that marks success, or "all" if every episode succeeded.
    keep: str | None = None  # Keep only some episodes: "success", or the best share by return, such as 0.3.
    next_obs: tuple[str, ...] = ()  # The next observation's columns. Here and below, "none" ignores a detected column.
    terminated: str | None = None  # The column that is set where the task itself ended.
    truncated: str | None = None  # The column that is set where an episode was only stopped.
    done: str | None = None  # The column that is set at an end of either kind.
    episode: tuple[str, ...] = ()  # The columns whose values identify an episode.
    time_limit: int | None = None  # Episodes of this many steps were stopped, and shorter ones ended.
    env_id: str | None = None  # Take the time limit, and RLlib's action bounds, from this environment.
    one_step: bool = False  # Every row is a whole episode: one decision and its reward.
    trust_rows: bool = False  # Convert the rows as they are, even if they look wrong.

    holes: Literal["cut", "hold"] | None = None  # At a missing value, end the episode or repeat the last value.
    missing: tuple[float, ...] = ()  # Numbers that mean "no reading", such as -999.
    infinity: float | None = None  # Read inf as this number, such as a lidar's range.
    rate: float | None = None  # Join a bag's topics, or a folder's tables, at this many steps a second.
    every: str | None = None  # Like --rate, but as the length of a step, such as 15min.
    time: str | None = None  # Tables: the column with the time or the step number.
    max_gap: float | None = None  # A longer pause ends an episode. In seconds, or in a numeric clock's units.

    num_envs: int | None = None  # The rows of this many environments are interleaved.
    steps_first: bool = False  # Arrays: they are [steps, envs, ...], and not [episodes, steps, ...].
    steps_last: bool = False  # Arrays: each has a column per step, and not a row.
    categorical: tuple[str, ...] = ()  # Tables: columns of labels, to add to the observation one-hot.
    exact_labels: bool = False  # Keep labels apart that differ only in letter case or spacing.
    split_on_empty_rows: bool = False  # Tables: an empty row ends an episode.
    sort: bool = False  # Tables: sort the rows by episode and time.
    decimal: Literal["auto", "point", "comma"] = "auto"  # Tables: the decimal mark.
    encoding: str = "utf-8-sig"  # CSV, TSV and JSON: the text encoding, such as utf-16 or cp1252.
    sheet: str | None = None  # xlsx: the sheet to read. By default, all that contain data.

    rewards_file: Path | None = None  # OGBench, DPPO, imitation: an NPZ or HDF5 file with `rewards`.
    normalization: Path | None = None  # DPPO: the file with the scaling, if not normalization.npz.
    unscaled: bool = False  # DPPO, RLlib: the file is in raw units already.
    action_low: tuple[float, ...] = ()  # RLlib: the action that it recorded as -1; one value, or one per dimension.
    action_high: tuple[float, ...] = ()  # RLlib: the action that it recorded as 1.
    split: str | None = None  # robomimic: read only the demos that mask/SPLIT lists.
    skip_damaged: bool = False  # LeRobot: leave out the data files that are cut off or missing.
    # Turn camera frames into features with a timm model, such as resnet18.a1_in1k, or module:function.
    image_encoder: str | None = None

    @property
    def joins_signals(self) -> bool:
        return bool(self.rate or self.every)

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
        everywhere += ("env_id", "keep", "exact_labels", "trust_rows", *["num_envs"] * (self.num_envs == 1))
        for field in fields(Options):
            applies = field.name in (*names, *everywhere) or getattr(self, field.name) == field.default
            require(applies, f"{flag(field.name)} does not apply to the format of {source}; leave it out.")
