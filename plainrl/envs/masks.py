"""Action masks, wherever an environment keeps them."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.errors import TrainingError, require

PLACES = "info['action_mask'], info['legal_action_mask'], obs['action_mask'] or an action_masks() method"


def find_mask(env: Any, obs: Any, info: Mapping[str, Any]) -> Any:
    """Gymnasium's place, envpool's two, and MaskablePPO's method. None if there is no mask in any."""
    for name in "action_mask", "legal_action_mask":
        if name in info:
            return info[name]
    if isinstance(obs, Mapping) and "action_mask" in obs:
        return obs["action_mask"]
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None
    return np.array(env.action_masks()) if hasattr(env, "action_masks") else None


def checked_masks(mask: Any, choices: Sequence[int], ended: np.ndarray, steps: Any) -> np.ndarray:
    """What find_mask gave for some environments, as [environments, ids] of bool. After an end, any mask will do."""
    require(choices, "--action-mask needs discrete actions; drop it.")
    shape = len(ended), sum(choices)
    if mask is None:
        require(ended.all(), f"the environment has no action_mask; give it as {PLACES}, or drop the flag.")
        return np.ones(shape, bool)
    mask = np.hstack(mask) if isinstance(mask, tuple | list) else np.asarray(mask)  # MultiDiscrete has several.
    valid = mask.size == shape[0] * shape[1] and ((mask == 0) | (mask == 1)).all()
    require(valid, f"the action_mask must be {shape[1]} values, 1 for a legal action and 0 for another; fix it.")
    mask = mask.reshape(shape) == 1
    stuck = ~np.logical_or.reduceat(mask, np.cumsum(choices) - choices, axis=1).all(1)
    for index in np.flatnonzero(stuck & ~ended):
        problem = f"the action_mask allows no action after step {steps[index]} of an episode"
        raise TrainingError(f"{problem}; allow one there, or end the episode.")
    return mask | np.reshape(stuck, (-1, 1))


class MaskInInfo(gym.Wrapper):
    """Puts the mask where the scripts look for it."""

    def with_mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = find_mask(self.env, obs, info)
        return info if mask is None else info | {"action_mask": mask}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self.with_mask(obs, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self.with_mask(obs, info)
