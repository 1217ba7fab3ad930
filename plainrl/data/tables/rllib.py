"""What RLlib's recordings need beyond any other table."""

from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np

from plainrl.data.options import Options
from plainrl.envs.making import open_env
from plainrl.envs.spaces import action_limits
from plainrl.errors import UsageError, require, say

RECORD_WITH = "config.offline_data(output_write_episodes=False, output_compress_columns=[])"


def refuse_packed_episodes(path: Path, names: Sequence[str]) -> None:
    problem = f"{path} has only the column item, as when RLlib packs whole episodes with msgpack"
    require(list(names) != ["item"], f"{problem}; record with {RECORD_WITH}.")


def repeated_rows(paths: Sequence[Path], file: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Without output_max_rows_per_file, each write starts with all that its worker wrote before.

    A write is a folder, or a file. `steps` holds each row's episode id, observation and action.
    """
    repeated = np.zeros(len(file), bool)
    folders = np.unique([str(path.parent) for path in paths], return_inverse=True)[1]
    for write in folders[file], file:
        left = np.flatnonzero(~repeated)
        longest: dict[bytes, np.ndarray] = {}  # By its first step.
        for rows in sorted(np.split(left, np.flatnonzero(np.diff(write[left])) + 1), key=len, reverse=True):
            other = longest.setdefault(steps[rows[0]].tobytes(), rows)
            repeated[rows] = len(other) > len(rows) and np.array_equal(steps[rows], steps[other[: len(rows)]])
    if repeated.any():
        say(f"Leaving out {repeated.sum():,} rows that RLlib wrote again in a later shard.")
    return repeated


def raw_actions(actions: np.ndarray, options: Options) -> np.ndarray:
    """RLlib records the policy's output, and sends the environment that, clipped to [-1, 1] and then stretched."""
    size, bounds = actions.shape[1], [options.action_low, options.action_high]
    require(not (options.unscaled and any(bounds)), "give --unscaled or the actions' bounds, not both.")
    if options.unscaled or (actions.dtype.kind == "i" and not any(bounds)):
        return actions
    remedy = "give --action-low and --action-high, or --env-id; or --unscaled if it had normalize_actions=False"
    if options.env_id and not any(bounds):
        try:
            with open_env(options.env_id) as env:
                space = env.action_space
        except UsageError as error:
            raise UsageError(f"{error} For RLlib's action bounds, give --action-low and --action-high.") from error
        require(isinstance(space, gym.spaces.Box), f"{options.env_id} has discrete actions; check --env-id.")
        bounds = [*map(tuple, action_limits(space))]
        if not np.isfinite(bounds).all():  # RLlib stretches only what has bounds.
            return actions
    require(all(bounds), f"RLlib records continuous actions on a scale of -1 to 1, and not in your units; {remedy}.")
    require({*map(len, bounds)} <= {1, size}, f"the actions have {size} values; give one bound of each, or {size}.")
    low, high = (np.broadcast_to(bound, size) for bound in bounds)
    require((np.isfinite(high - low) & (low <= high)).all(), "keep --action-low below --action-high, and both finite.")
    say(f"Stretching RLlib's actions from -1 and 1 to {low} and {high} (--unscaled overrules this).")
    return low + (actions.clip(-1, 1) + 1) * (high - low) / 2
