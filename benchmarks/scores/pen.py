"""Adroit's pen with D4RL's episodes, for --env-id benchmarks.scores.pen:Pen-v0. It needs gymnasium-robotics."""

from __future__ import annotations

import importlib
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.errors import optional_package


class EndsOnDrop(gym.Wrapper):
    """Today's task goes on after the pen has fallen, and D4RL's does not."""

    def step(self, action: np.ndarray) -> tuple:
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, bool(obs[26] < 0.075), truncated, info  # The pen's height.


def make_env(**options: Any) -> gym.Env:
    optional_package("gymnasium_robotics", "gymnasium-robotics==1.4.2")
    hand = importlib.import_module("gymnasium_robotics.envs.adroit_hand.adroit_pen")
    return EndsOnDrop(hand.AdroitHandPenEnv(reward_type="dense", **options))


gym.register("Pen-v0", make_env, max_episode_steps=100)
