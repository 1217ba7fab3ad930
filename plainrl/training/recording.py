"""Wrappers that disturb a policy's actions, and keep what happened."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from plainrl.envs.masks import checked_masks, find_mask
from plainrl.envs.spaces import action_limits


class Episode(NamedTuple):
    """In the environment's own spaces. An episode of T steps has T + 1 observations, and as many masks or none."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    masks: list[np.ndarray]


class Recorder(gym.Wrapper):
    """Keeps what the environment really got and gave, and cuts the episode off when `steps_left` runs out."""

    def __init__(self, env: gym.Env, on_step: Callable[[], object], choices: Sequence[int] | None) -> None:
        """With the `choices` of each action dimension, it keeps the masks too."""
        super().__init__(env)
        self.on_step, self.choices, self.steps_left = on_step, choices, 0
        self.episodes: list[Episode] = []

    def keep(self, obs: Any, info: dict[str, Any], ended: bool) -> None:
        self.observations.append(copy.deepcopy(obs))  # Some environments reuse their arrays.
        if self.choices is not None:
            mask = find_mask(self.env, obs, info)
            self.masks.append(checked_masks(mask, self.choices, np.array([ended]), [len(self.masks)])[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.observations: list[Any] = []
        self.masks: list[np.ndarray] = []
        self.rows: list[tuple[Any, float, bool, bool]] = []
        self.keep(obs, info, False)
        return obs, info

    def stacked(self) -> Any:
        space = self.observation_space
        if isinstance(space, gym.spaces.Box) and space.dtype.kind != "f":  # It may hold floats all the same.
            return np.array(self.observations)
        empty: Any = create_empty_array(space, len(self.observations))
        return concatenate(space, self.observations, empty)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        sent = np.copy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps_left -= 1
        truncated = not terminated and (truncated or self.steps_left == 0)
        if truncated and info.get("final_obs_is_lost") and self.rows:  # So the episode is cut off a step earlier.
            self.rows[-1] = (*self.rows[-1][:3], True)
        else:
            self.keep(obs, info, bool(terminated or truncated))
            self.rows.append((sent, float(np.asarray(reward).item()), bool(terminated), bool(truncated)))
        if terminated or truncated:
            columns = map(np.array, zip(*self.rows, strict=True))
            self.episodes.append(Episode._make([self.stacked(), *columns, self.masks]))
        self.on_step()
        return obs, reward, terminated, truncated, info


class Explorer(gym.ActionWrapper):
    """Disturbs each action. It sits below the control loop, so every step of a chunk gets noise of its own."""

    env: Recorder

    def __init__(
        self, env: Recorder, epsilon: float, noise: float, rng: np.random.Generator, reach: Callable[[], Any] | None
    ) -> None:
        """`reach` gives the bounds of the next action, where those are narrower than the environment's."""
        super().__init__(env)
        self.epsilon, self.noise, self.rng, self.reach = epsilon, noise, rng, reach
        self.action_space.seed(int(rng.integers(2**32)))

    def any_action(self) -> Any:
        space: Any = self.action_space
        if self.env.choices is None:
            return space.sample()
        masks = np.split(self.env.masks[-1], np.cumsum(self.env.choices)[:-1])
        ids = np.add(action_limits(space)[0], [self.rng.choice(np.flatnonzero(mask)) for mask in masks])
        return ids.astype(space.dtype).reshape(space.shape or ())[()]

    def action(self, action: Any) -> Any:
        space, at_random = self.action_space, self.rng.random() < self.epsilon
        if at_random and not self.reach:
            return self.any_action()
        if not isinstance(space, gym.spaces.Box):
            return action
        low, high = self.reach() if self.reach else (space.low, space.high)
        if at_random:
            action = self.rng.uniform(low, high)
        elif self.noise:
            action = action + self.rng.normal(0.0, self.noise * (high / 2 - low / 2))
        return np.clip(action, low, high).astype(space.dtype)
