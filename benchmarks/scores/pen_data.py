"""Make pen-expert by D4RL's recipe: 5,000 noisy episodes of the policy that DAPG's authors published.

It is made on today's MuJoCo, so it is not D4RL's own file.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import gymnasium as gym
import numpy as np

from plainrl.data.npz import write_npz
from plainrl.data.transitions import build_dataset
from plainrl.errors import require

SOURCE = "adroit-pen-expert/policy.npz"
COLUMNS = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"


def expert_action(weights: Mapping[str, np.ndarray], obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
    x = (obs - weights["in_shift"]) / (weights["in_scale"] + 1e-8)
    for layer in "01":
        x = np.tanh(weights[f"w{layer}"] @ x + weights[f"b{layer}"])
    mean = (weights["w2"] @ x + weights["b2"]) * weights["out_scale"] + weights["out_shift"]
    return np.clip(mean + np.exp(weights["log_std"]) * noise, -1, 1)


def make(out: Path, data: Path, episodes: int = 5_000) -> None:
    require((data / SOURCE).is_file(), f"there is no {data / SOURCE}; see docs/results.md for --data.")
    env, weights = gym.make("benchmarks.scores.pen:Pen-v0"), dict(np.load(data / SOURCE))
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        (obs, _), ended = env.reset(seed=episode), False
        while not ended:
            action = expert_action(weights, obs, rng.standard_normal(len(weights["log_std"])))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
    arrays = dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))
    write_npz(out / "pen-expert.npz", build_dataset(arrays, None, None, "auto"))
