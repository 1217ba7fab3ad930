"""An environment with flat observations and actions, both checked."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.envs.spaces import Part, Spaces, action_limits, flatten_obs, leaves, numeric_parts
from plainrl.errors import TrainingError, UsageError, fault, require, with_traceback

OLD_API = (
    "the environment's step must follow Gymnasium's API and give five values: "
    "obs, reward (one number), terminated, truncated (one flag each), info."
)


class FlatEnv(gym.Wrapper):
    """Gives flat float32 observations, takes flat actions, checks both, and keeps the episode's score."""

    def __init__(self, env: gym.Env, parts: list[Part] | None = None) -> None:
        super().__init__(env)
        parts = parts or numeric_parts(env.observation_space)
        require(parts, f"the observation is a {type(env.observation_space).__name__}; wrap it as a Box.")
        self.spaces = Spaces(parts, *action_limits(env.action_space), not isinstance(env.action_space, gym.spaces.Box))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.spaces.obs_dim,))
        self.flat_shape = self.observation_space.shape if isinstance(env.observation_space, gym.spaces.Box) else None
        self.action_type = env.action_space.dtype, env.action_space.shape or ()
        self.time_limit: int | None = env.spec.max_episode_steps if env.spec else None
        with suppress(AttributeError):  # An environment that was never registered has no spec.
            self.time_limit = self.time_limit or env.get_wrapper_attr("_max_episode_steps")
        self.episode_return, self.episode_length, self.closed = 0.0, 0, False
        self.another: Callable[[], FlatEnv] | None = None  # Makes a further instance, where that is known to be safe.

    def flatten(self, obs: Any) -> np.ndarray:
        if not (isinstance(obs, np.ndarray) and obs.shape == self.flat_shape):
            obs = flatten_obs(leaves(obs), self.spaces.obs_parts, 1)[0]
        return obs.astype(np.float32)  # Always a copy, since some environments reuse their array.

    def observe(self, obs: Any, info: dict[str, Any], ended: bool) -> np.ndarray:
        """The row after `episode_length` steps."""
        return self.flatten(obs)

    def call(self, method: str, *inputs: Any, **options: Any) -> Any:
        try:
            return getattr(self.env, method)(*inputs, **options)
        except (UsageError, TrainingError):
            raise
        except Exception as error:
            require(not str(error).startswith("not enough values to unpack (expected 5"), OLD_API)  # In a wrapper.
            ours = TrainingError(f"the environment's {method} failed ({fault(error)}); fix it.")
            raise with_traceback(ours, error) from error

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        obs, info = self.call("reset", seed=seed, options=options)
        self.episode_return, self.episode_length = 0.0, 0
        row = self.observe(obs, info, False)
        if not np.isfinite(row).all():
            raise TrainingError("the environment's observation is not finite after a reset; fix it.")
        return row, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        dtype, shape = self.action_type
        action = np.array(action, dtype).reshape(shape)[()]
        if math.isnan(action.sum()):  # The environment may be a real machine.
            raise TrainingError(f"the policy chose the action {action}; train it again with a lower --lr.")
        result = self.call("step", action)
        self.episode_length += 1
        try:
            obs, reward, terminated, truncated, info = result
            reward, terminated, truncated = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
            row = self.observe(obs, info, terminated or truncated)
        except (TypeError, ValueError) as error:
            raise UsageError(OLD_API) from error
        self.episode_return += reward
        if not math.isfinite(reward + row.sum(dtype=float)):
            what = "observation" if math.isfinite(reward) else "reward"
            raise TrainingError(f"the environment's {what} is not finite on step {self.episode_length}; fix it.")
        return row, reward, terminated, truncated, info

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.env.close()
