"""From episodes' returns to a mean, its interval and a normalised score."""

import json
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.evaluation.play import Episode
from plainrl.intervals import bootstrap_interval

D4RL_RETURNS = {  # Of a random and an expert policy, from d4rl/infos.py.
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}


def summarize(episodes: Sequence[Episode], references: Sequence[float] | None) -> dict[str, Any]:
    returns = np.array([episode.total for episode in episodes])
    interval = bootstrap_interval(returns, np.mean)  # Returns are often far from normal: most succeed, a few fail.
    row: dict[str, Any] = {"return": float(returns.mean()), "interval": interval and list(interval)}
    if references:
        worst, expert = references
        row["score"] = 100 * (row["return"] - worst) / (expert - worst)
    if any(episode.success is not None for episode in episodes):
        row["success"] = float(np.mean([bool(episode.success) for episode in episodes]))
    return row | {"returns": returns.tolist()}


def known_references(env: gym.Env, recorded: dict[str, Any]) -> tuple[float, float] | None:
    """Those in a Minari dataset's metadata, if it was made for this environment; else D4RL's."""
    if (spec := env.unwrapped.spec) is None:
        return None
    made_for = json.loads(recorded.get("eval_env_spec") or recorded.get("env_spec") or "{}").get("id")
    if made_for == spec.id and "ref_max_score" in recorded:
        return recorded["ref_min_score"], recorded["ref_max_score"]
    return D4RL_RETURNS.get(spec.name) if spec.namespace is None else None
