"""An environment's own batched implementation, and one environment out of it. Importing this needs no torch."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from plainrl.envs.masks import find_mask
from plainrl.envs.spaces import leaves
from plainrl.errors import TrainingError, UsageError, fault, warn_once, with_traceback


def as_arrays(tree: Any) -> Any:
    """With each torch tensor copied into an array, however they are nested."""
    if isinstance(tree, Mapping):
        return {key: as_arrays(value) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map(as_arrays, tree))
    return tree.detach().to("cpu", copy=True).numpy() if hasattr(tree, "detach") else tree


class Batch:
    """Gives and takes arrays, even if the batch inside works in torch tensors on its own device."""

    def __init__(self, env: Any) -> None:
        self.env = env
        own = env if hasattr(env, "single_action_space") else env.unwrapped
        self.num_envs = own.num_envs
        self.single_observation_space = own.single_observation_space
        self.single_action_space = own.single_action_space
        self.device: Any = None  # Of its tensors.

    def reset(self, **options: Any) -> tuple:
        obs, info = self.env.reset(**options)
        example = next(iter(leaves(obs).values()))
        if hasattr(example, "detach"):
            self.device = example.device
            return as_arrays((obs, info))
        return obs, info

    def step(self, actions: np.ndarray) -> tuple:
        space = self.single_action_space
        actions = actions.astype(space.dtype).reshape(self.num_envs, *space.shape)
        if self.device is None:
            result = self.env.step(actions)
        else:
            import torch

            result = as_arrays(self.env.step(torch.from_numpy(actions).to(self.device)))
        is_finite = all(np.isfinite(member).all() for member in leaves(result[0]).values() if is_float(member))
        if not (is_finite and np.isfinite(result[1]).all()):
            raise TrainingError("the batch gave an observation or a reward that is not finite; fix it.")
        return result

    def autoreset_mode(self) -> AutoresetMode:
        """After a reset. Simulators that work in tensors do not state it, and reset within the step."""
        if "autoreset_mode" in self.env.metadata:
            return AutoresetMode(self.env.metadata["autoreset_mode"])
        if self.device:
            return AutoresetMode.SAME_STEP
        warn_once("taking it that the batch resets on the step after an end; if not, set metadata['autoreset_mode'].")
        return AutoresetMode.NEXT_STEP

    def close(self) -> None:
        self.env.close()


def is_float(member: Any) -> bool:
    return isinstance(member, np.ndarray) and member.dtype.kind == "f"


def make_batch(spec: str | EnvSpec, count: int, options: Mapping[str, Any]) -> Batch:
    """By its vector entry point. Without one, the ordinary one may take num_envs, as a GPU simulator's does."""
    if str(getattr(spec, "vector_entry_point", "")).startswith("ale_py"):  # Its returns would not be the game's score.
        options = {"reward_clipping": False, **options}
    try:
        if isinstance(spec, EnvSpec) and spec.vector_entry_point is None:
            options = {"max_episode_steps": -1, **options}  # Gymnasium's TimeLimit counts only one episode.
            return Batch(gym.make(spec, num_envs=count, disable_env_checker=True, **options))
        return Batch(gym.make_vec(spec, count, "vector_entry_point", **options))
    except UsageError:
        raise
    except Exception as error:
        remedy = "drop --vector native, or register a vector_entry_point that makes a VectorEnv from num_envs"
        ours = UsageError(f"cannot make {getattr(spec, 'id', spec)} as one batch ({fault(error)}); {remedy}.")
        raise with_traceback(ours, error) from error


def first(batch: Any) -> Any:
    """The first environment's share of a batch's answer, however that is nested."""
    if isinstance(batch, Mapping):
        return {key: first(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(first, batch))
    return batch[0] if isinstance(batch, np.ndarray) and batch.ndim else batch


class OneOfBatch(gym.Env):
    """A batch of one, as an ordinary environment."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space

    def with_mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = find_mask(self.batch.env, obs, info)
        return info if mask is None else info | {"action_mask": mask}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.batch.reset(seed=seed)
        self.obs, info = first((obs, self.with_mask(obs, info)))
        return self.obs, info

    def step(self, action: Any) -> Any:
        """After a reset within the step, it shows the final observation, or else the last one before it."""
        before = copy.deepcopy(self.obs)  # The batch may reuse its arrays.
        obs, *outcome, info = self.batch.step(np.array([action]))
        self.obs, reward, terminated, truncated, info = first((obs, *outcome, self.with_mask(obs, info)))
        if (terminated or truncated) and self.batch.autoreset_mode() is AutoresetMode.SAME_STEP:
            self.obs = info.get("final_obs", before)
            info["final_obs_is_lost"] = "final_obs" not in info
        return self.obs, reward, terminated, truncated, info | info.get("final_info", {})

    def close(self) -> None:
        self.batch.close()
