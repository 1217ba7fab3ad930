"""Push-T as its paper scores it, for --env-id benchmarks.scores.pusht:PushT-v0. It needs gym-pusht."""

from __future__ import annotations

import importlib
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.errors import optional_package


class BestReward(gym.Wrapper):
    """Pays only what a step adds to the best reward so far, so that an episode's return is its best reward."""

    best = 0.0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.best = 0.0
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, info = super().step(action)
        gain = max(0.0, float(reward) - self.best)
        self.best += gain
        return obs, gain, terminated, truncated, info


def simulator(**options: Any) -> Any:
    """It observes the pusher's position, and then the block's eight corners."""
    optional_package("gym_pusht", "gym-pusht==0.1.8")
    return importlib.import_module("gym_pusht.envs").PushTEnv("environment_state_agent_pos", **options)


def make_env(**options: Any) -> gym.Env:
    return BestReward(gym.wrappers.FlattenObservation(simulator(**options)))


gym.register("PushT-v0", make_env, max_episode_steps=300)
