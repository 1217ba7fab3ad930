"""Transitions in memory, the usual names of their arrays, and the form in which a script takes them."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl import scripts
from plainrl.envs.spaces import Part
from plainrl.errors import UsageError, warn

Arrays = dict[str, np.ndarray]

KEYS = {  # Each role's usual names, in any letter case; the first one present is used.
    "obs": ("observations", "states", "obs", "observation", "state"),
    "action": ("actions", "action", "act"),
    "reward": ("rewards", "reward", "rew"),
    "next_obs": ("next_observations", "next_states", "next_obs", "obs_next", "next_observation", "next_state"),
    "terminated": ("terminations", "terminated", "terminateds", "is_terminal"),
    "truncated": ("truncations", "truncated", "truncateds", "timeouts", "timeout"),
    "done": ("terminals", "terminal", "dones", "done"),  # May or may not include time limits.
    "end": ("episode_terminals", "dones_float", "is_last", "dones", "done"),  # The last two beside `terminals`.
    "start": ("episode_starts", "is_first"),
    "bootstrap": ("masks", "not_done"),
}
EXTRA_KEYS = ("discrete_action",)
TEXTS = ("obs_names", "action_names", "plainrl")  # The last is JSON from convert, with these keys:
NOTES = ("no_rewards", "categories", "action_table", "action_columns", "image_encoder", "ends_assumed")
LIKE_A_FLAG = re.compile("done|termin|trunc|time_?out|episode|traj|reset|(^|_)(ep|id|end|last|first|start)s?(_|$)")


@dataclass
class Dataset:
    """Transitions in the user's units: float32 [rows, ...], or bytes where they hold pictures, with boolean flags."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    returns: np.ndarray | None  # One per episode; None when the rows are shuffled.
    obs_parts: list[Part]
    discrete: bool  # Whether the file or its environment says that actions are ids.
    action_space: gym.Space | None = None
    reference_returns: Sequence[float] = ()  # Those of a random and an expert policy.
    about: dict[str, Any] = field(default_factory=dict)  # The columns' names and convert's notes, for the policy.
    masks: tuple[np.ndarray, np.ndarray] | None = None  # The legal actions, and those after the step.
    success: np.ndarray | None = None  # For convert: whether each row's episode is marked as a success.
    question: str = ""  # What must be asked about the ends, if they are to have rewards.

    def facts(self) -> dict[str, Any]:
        """The checksum is the one that a script records."""
        digest = hashlib.sha256()
        for array in (self.obs, self.action, self.reward, self.terminated.astype(np.float32)):
            digest.update(np.ascontiguousarray(array).data)
        episodes = None if self.returns is None else len(self.returns)
        facts = {"transitions": len(self.obs), "episodes": episodes, "data_checksum": digest.hexdigest()[:16]}
        return facts | ({"about": self.about} if self.about else {})


def named_arrays(data: Dataset) -> Arrays:
    """Under the usual names, with both end flags. Nothing is copied."""
    arrays = {
        "observations": data.obs,
        "actions": data.action,
        "rewards": data.reward,
        "next_observations": data.next_obs,
        "terminations": data.terminated,
        "truncations": data.truncated,
    }
    if data.discrete:
        arrays["discrete_action"] = np.array(True)
    if data.masks is not None:
        arrays["action_mask"], arrays["next_action_mask"] = data.masks
    notes = dict(data.about)
    arrays |= {name: np.array(notes.pop(name), dtype=str) for name in ("obs_names", "action_names") if name in notes}
    return arrays | ({"plainrl": np.array(json.dumps(notes))} if notes else {})


def as_float32(name: str, array: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.asarray(exact := np.asarray(array), dtype=np.float32, order="C")
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise UsageError(f"{name} is NaN, infinite or too large for float32 in row {row}; mend or remove that row.")
    if exact.dtype != np.float32 and exact.dtype.itemsize > 2 and exact.ndim and exact.size:
        some = exact[:: 1 + len(exact) // 1000].reshape(-1, exact[0].size).astype(float)
        lost, spread = np.abs(some - some.astype(np.float32)).max(0), some.std(0)
        for column in np.flatnonzero((lost > 0.005 * spread) & (spread > 1e-7))[:3]:
            problem = f"column {column} of {name} varies by {spread[column]:.3g} around {some[0, column]:.6g}"
            warn(f"{problem}, which float32 flattens. Subtract its first value, or leave it out if it is a clock.")
    return array


def episode_starts(end: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, end[:-1]))


def episode_rows(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """For every row, the first and the last row of its episode. A shuffled row stands alone."""
    starts = episode_starts(data.terminated | data.truncated | (data.returns is None))
    lengths = np.diff(starts, append=len(data.obs))
    return np.repeat(starts, lengths), np.repeat(starts + lengths - 1, lengths)


def mean_and_deviation(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, in float64 and without a copy of the whole table."""
    mean, pieces = table.mean(0, dtype=float), np.array_split(table, 1 + table.size // 1_000_000)
    return mean, np.sqrt(np.sum([np.square(piece - mean).sum(0) for piece in pieces], axis=0) / len(table))


def obs_statistics(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation. As in the scripts, a column that only rounding moves has none."""
    mean, std = mean_and_deviation(data.obs)
    moves = np.ptp(data.obs, axis=0) > 2e-7 * np.abs(mean)
    return mean.astype(np.float32), np.where(moves, std, 0).astype(np.float32)


def tracked_columns(data: Dataset) -> list[int | None]:
    """For each action, the observation that training takes it to be a target for."""
    columns = [scripts.load("iql").find_position(data.obs, target) for target in data.action.T]
    return [None if column < 0 else column for column in columns]


def summary(data: Dataset, dropped: int | None = None) -> str:
    returns = data.returns
    episodes, mean = ("unknown", "unknown") if returns is None else (f"{len(returns):,}", f"{returns.mean():,.1f}")
    ends = f"{data.terminated.sum():,} terminals, {data.truncated.sum():,} cut-offs"
    ends += "" if dropped is None else f", {dropped:,} dropped rows"
    return f"Data: {len(data.obs):,} transitions, {episodes} episodes, {ends}, mean return {mean}"
