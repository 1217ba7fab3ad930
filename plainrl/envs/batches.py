"""An environment's own batched implementation, and one environment out of it."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl.envs.masks import find_mask
from plainrl.errors import UsageError, fault


def make_batch(spec: str | EnvSpec, count: int, options: Mapping[str, Any]) -> gym.vector.VectorEnv:
    if str(getattr(spec, "vector_entry_point", "")).startswith("ale_py"):  # Its returns would not be the game's score.
        options = {"reward_clipping": False, **options}
    try:
        return gym.make_vec(spec, count, "vector_entry_point", **options)
    except UsageError:
        raise
    except Exception as error:
        remedy = "drop --vector native, or register a vector_entry_point that takes num_envs and the --env-kwargs"
        raise UsageError(f"cannot make {getattr(spec, 'id', spec)} as one batch ({fault(error)}); {remedy}.") from error


def first(batch: Any) -> Any:
    """The first environment's share of a batch's answer, however that is nested."""
    if isinstance(batch, Mapping):
        return {key: first(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(first, batch))
    return batch[0] if isinstance(batch, np.ndarray) and batch.ndim else batch


class OneOfBatch(gym.Env):
    """A batch of one, as an ordinary environment."""

    def __init__(self, batch: gym.vector.VectorEnv) -> None:
        self.batch = batch
        self.observation_space, self.action_space = batch.single_observation_space, batch.single_action_space

    def with_mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = find_mask(self.batch, obs, info)
        return info if mask is None else info | {"action_mask": mask}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.batch.reset(seed=seed)
        return first((obs, self.with_mask(obs, info)))

    def step(self, action: Any) -> Any:
        obs, *outcome, info = self.batch.step(np.array([action]))
        obs, *outcome, info = first((obs, *outcome, self.with_mask(obs, info)))
        return info.get("final_obs", obs), *outcome, info | info.get("final_info", {})

    def close(self) -> None:
        self.batch.close()
