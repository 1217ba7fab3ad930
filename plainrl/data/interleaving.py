"""Logs in which several environments take turns, so that the following row is another's."""

import numpy as np

from plainrl.data.names import plain
from plainrl.errors import UsageError, require, say

ENV_NAMES = ("env", "env_id", "env_idx", "env_index", "env_num", "env_number", "env_no", "env_rank", "environment_id")
MOST_ENVS = 4096


def env_column(names: list[str]) -> str | None:
    return next((name for name in names if plain(name) in ENV_NAMES), None)


def by_turn(rows: int, count: int, source: object) -> np.ndarray:
    """Each row's environment under --num-envs."""
    require(count <= rows, f"--num-envs is {count:,}, and {source} has {rows:,} rows; check it.")
    return np.arange(rows) % count


def gathering(env: np.ndarray) -> np.ndarray:
    """The order that puts each environment's rows together, if they take turns."""
    if (env[1:] != env[:-1]).sum() < len(env) / 4:
        return np.arange(len(env))
    _, first, numbers = np.unique(env, return_index=True, return_inverse=True)
    say(f"Gathering the rows of {len(first):,} environments that take turns (--num-envs 1 overrules this).")
    return np.argsort(first[numbers], kind="stable")


def refuse_turns(obs: np.ndarray, end: np.ndarray) -> None:
    """For a log without next observations, which would be taken from the wrong rows."""
    if count := turns_in_ends(end[:-1], len(end)) or turns_in_observations(obs, end):
        problem = f"it looks as if {count} environments take turns, so that a row's successor is {count} rows down"
        raise UsageError(f"{problem}. If so, give plainrl convert --num-envs {count}; if not, --num-envs 1.")


def turns_in_ends(end: np.ndarray, rows: int) -> int:
    """How many rows always end together, as environments that share a time limit do; else 0."""
    edges = np.flatnonzero(np.diff(np.concatenate([[False], end, end[-1:], [False]])))
    first, runs = edges[::2], edges[1::2] - edges[::2]
    if not len(runs) or (count := int(runs[0])) < 2 or (count == 2 and len(runs) < 3):
        return 0
    together = (runs == count).all() and not (first % count).any() and rows % count == 0
    return count if together and runs.sum() < rows / 3 else 0


def turns_in_observations(obs: np.ndarray, end: np.ndarray) -> int:
    """The lag at which most columns are far nearer than in the following row, and from which they drift on; else 0.

    A cycle also comes back to where it was, but is no further from there after two rounds.
    """
    obs, episode = obs[:20_000, :: 1 + obs.shape[1] // 32].astype(float), np.cumsum(end[:20_000]) - end[:20_000]
    obs = obs[:, obs.std(0) > 0]

    def change(lag: int) -> np.ndarray:
        rows = np.flatnonzero(episode[lag:] == episode[:-lag])
        rows = rows[np.random.default_rng(0).integers(len(rows), size=300)] if len(rows) > 300 else rows
        return np.abs(obs[rows + lag] - obs[rows]).mean(0) if len(rows) >= 30 else np.full(obs.shape[1], np.nan)

    near = change(1) if len(obs) > 1 and obs.size else np.zeros(1)
    if not (near > 0.2 * obs.std(0)).any():  # Each row goes on from the last.
        return 0
    for lag in range(2, min(MOST_ENVS, np.bincount(episode).max() // 3) + 1):
        own = change(lag)
        nearer = (own > 0) & (own < near / 2)
        if nearer.mean() > 0.6 and np.median(change(2 * lag)[nearer] / own[nearer]) > 1.25:
            return lag if np.median(change(lag - 1)[nearer] / own[nearer]) > 2 else 0
    return 0
