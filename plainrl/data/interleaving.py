"""Logs in which several environments are interleaved, so that the following row is another's."""

import numpy as np

from plainrl.data.names import plain
from plainrl.errors import require, say

ENV_NAMES = ("env", "env_id", "env_idx", "env_index", "env_num", "env_number", "env_no", "env_rank", "environment_id")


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
    say(f"Gathering the rows of {len(first):,} interleaved environments (--num-envs 1 overrules this).")
    return np.argsort(first[numbers], kind="stable")
