"""envpool's batched environments, under its own names: ppo.py --env-id plainrl.envs.envpool:CartPole-v1 --vector native.

--env-kwargs reach envpool.make, with episode_steps for its max_episode_steps. Gymnasium's environments of the same
names stay as they are.
"""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from torch.utils._pytree import tree_map

try:
    import envpool
except ImportError as error:
    raise ImportError(f"{error}; run: pip install envpool.") from error


class _Pool(gym.vector.VectorEnv):
    """envpool takes its seed only when it is made, so a seeded reset makes it again."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, name: str, num_envs: int, **options: Any) -> None:
        if "max_episode_steps" in options:  # gymnasium.make keeps that name to itself.
            raise ValueError("max_episode_steps would not reach the evaluation; call it episode_steps")
        if "episode_steps" in options:
            options["max_episode_steps"] = options.pop("episode_steps")
        self.num_envs, self.make = num_envs, partial(envpool.make, name, "gymnasium", num_envs=num_envs, **options)
        with warnings.catch_warnings(action="ignore"):  # Of its bounds being rounded to float32.
            self.pool = self.make()
            spaces = self.pool.observation_space, self.pool.action_space
        self.single_observation_space, self.single_action_space = spaces

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.pool.close()
            self.pool = self.make(seed=seed % 2**30)
        with warnings.catch_warnings(action="ignore"):
            return self.pool.reset()

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)

    def close_extras(self, **options: Any) -> None:
        self.pool.close()


class _Single(gym.Env):
    """A pool of one, for evaluation and the tools."""

    def __init__(self, name: str, **options: Any) -> None:
        self.pool = _Pool(name, 1, **options | {"num_threads": 1})
        self.observation_space, self.action_space = self.pool.single_observation_space, self.pool.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return tree_map(lambda array: array[0], self.pool.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return tree_map(lambda array: array[0], self.pool.step(action[None]))

    def close(self) -> None:
        self.pool.close()


def plainrl_spec(name: str) -> EnvSpec:
    if name not in envpool.list_all_envs():
        raise gym.error.NameNotFound(f"envpool has no {name}; envpool.list_all_envs() gives its names.")
    entries: Any = {"entry_point": f"{__name__}:_Single", "vector_entry_point": f"{__name__}:_Pool"}
    return EnvSpec(name, **entries, kwargs={"name": name})
