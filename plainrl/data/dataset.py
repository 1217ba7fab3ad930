"""Transitions in memory, the usual names of their arrays, and the form in which a script takes them."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl import scripts
from plainrl.envs.spaces import Part
from plainrl.errors import UsageError, require, warn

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
FIX_HOLES = "fix that value, or run plainrl convert with --holes or --infinity"
TEXTS = ("obs_names", "action_names", "plainrl")  # The last is JSON from convert, with these keys:
NOTES = ("no_rewards", "categories", "action_table", "action_columns", "image_encoder", "ends_assumed")
LIKE_AN_END = re.compile(
    r"(^|_)(done|terminal|terminated|truncated|timed?_?out|reset|finished|ended|failed|crashed)s?(_flag)?$"
    r"|^(episode|traj|trajectory|run|session|game|trial|rollout)(_?(id|idx|index|no|num|number|flag|over))?$"
)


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
    doubts: list[str] = field(default_factory=list)  # What looks wrong, unless --trust-rows is given.
    complete: bool = False  # Whether the source has next observations and both end flags.
    trusts_order: bool = False  # Whether successors were taken from the following rows, with no --num-envs.
    dropped: int = 0  # How many of the source's rows are not transitions.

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
        raise UsageError(f"{name} is NaN, infinite or too large for float32 in row {row}; {FIX_HOLES}.")
    if exact.dtype != np.float32 and exact.dtype.itemsize > 2 and exact.ndim and exact.size:
        some = exact[:: 1 + len(exact) // 1000].reshape(-1, exact[0].size).astype(float)
        warn_if_flattened(some, lambda column: f"{column} of {name}")
    return array


def warn_if_flattened(exact: np.ndarray, name: Callable[[int], str]) -> None:
    """Warn of a column whose spread, or whose change from row to row, is lost beside its size."""
    if len(exact) < 2:
        return
    rounded = exact.astype(np.float32)
    lost = np.abs(exact - rounded).max(0)
    spread = exact.std(0)
    stalled = np.count_nonzero(np.diff(rounded, axis=0), 0) < np.count_nonzero(np.diff(exact, axis=0), 0) / 2
    flattened = ((lost > 0.005 * spread) & (spread > 1e-7)) | ((lost > 0.01) & stalled)
    for at in np.flatnonzero(flattened)[:3]:
        problem = f"column {name(at)} varies by {spread[at]:.3g} around {exact[0, at]:.6g}"
        warn(f"{problem}, which float32 flattens. Subtract its first value, or leave it out if it is a clock.")


def episode_starts(end: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, end[:-1]))


def episode_returns(data: Dataset) -> np.ndarray:
    return np.add.reduceat(data.reward, episode_starts(data.terminated | data.truncated), dtype=float)


def drop_rows(data: Dataset, rows: np.ndarray) -> None:
    """In place. An episode is cut off where a row is taken out of it."""
    keep = np.ones(len(data.obs), bool)
    keep[rows] = False
    if keep.all():
        return
    require(keep.any(), "no transition is left; check the columns, or record more rows without gaps.")
    if data.returns is not None:
        data.truncated = data.truncated | (np.roll(~keep, -1) & ~data.terminated)
    for name in "obs", "action", "reward", "next_obs", "terminated", "truncated", "success":
        if getattr(data, name) is not None:
            setattr(data, name, getattr(data, name)[keep])
    data.returns = None if data.returns is None else episode_returns(data)
    data.dropped += len(keep) - len(data.obs)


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
    find_position = scripts.load("iql").find_position
    is_switch = ((data.action == data.action.min(0)) | (data.action == data.action.max(0))).all(0)
    columns = np.where(is_switch, -1, [find_position(data.obs, target) for target in data.action.T])
    return [None if column < 0 else int(column) for column in columns]


def positions(data: Dataset, action: int, obs: int) -> np.ndarray:
    """An observation in the units of the action that is a target for it."""
    position = data.obs[:, obs].astype(float)
    slope, offset = scripts.load("iql").fit_line(position, data.action[:, action])
    return slope * position + offset


def summary(data: Dataset) -> str:
    returns = data.returns
    episodes, mean = ("unknown", "unknown") if returns is None else (f"{len(returns):,}", f"{returns.mean():,.1f}")
    ends = f"{data.terminated.sum():,} terminals, {data.truncated.sum():,} cut-offs"
    ends += f", {data.dropped:,} dropped rows"
    return f"Data: {len(data.obs):,} transitions, {episodes} episodes, {ends}, mean return {mean}"
