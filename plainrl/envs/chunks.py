"""The control loop around a policy that sees a history and gives several actions at once."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.envs.flat import FlatEnv


class ChunkedEnv(gym.Wrapper):
    """Shows the policy the latest observations, and carries out its whole chunk. Either may have length 1."""

    env: FlatEnv

    def __init__(self, env: FlatEnv, obs_shape: tuple[int, ...]) -> None:
        super().__init__(env)
        self.obs_shape, self.time_limit, another = obs_shape, env.time_limit, env.another
        self.another = (lambda: ChunkedEnv(another(), obs_shape)) if another else None

    @property
    def episode_return(self) -> float:
        return self.env.episode_return

    @property
    def episode_length(self) -> int:
        return self.env.episode_length

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.history = [obs] * math.prod(self.obs_shape[:-1])
        return np.reshape(self.history, self.obs_shape), info

    def step(self, chunk: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        before = self.episode_return
        for action in np.atleast_2d(chunk):
            obs, _, terminated, truncated, info = self.env.step(action)
            self.history = [*self.history[1:], obs]
            if terminated or truncated:
                break
        return np.reshape(self.history, self.obs_shape), self.episode_return - before, terminated, truncated, info
