"""envpool's batched environments, under its own names: --env-id plainrl.envs.envpool:CartPole-v1 --vector native.

--env-kwargs reach envpool.make, with episode_steps for its max_episode_steps. Gymnasium's environments of the same
names stay as they are.
"""

import traceback
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from plainrl.envs.batches import Batch, OneOfBatch
from plainrl.errors import require

if any(frame.name == "_find_spec" and "gymnasium" in frame.filename for frame in traceback.extract_stack()):
    # gymnasium.make is importing this, and would go on to make its own CartPole-v1.
    raise ImportError("envpool's names are also Gymnasium's; use `plainrl ppo`, or plainrl.envs.making.make.")

try:
    import envpool
except ImportError as error:
    raise ImportError(f"{error}; run: pip install envpool.") from error


class Pool(gym.vector.VectorEnv):
    """envpool takes its seed only when it is made, so a seeded reset makes it again."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, name: str, num_envs: int, **options: Any) -> None:
        # gymnasium.make keeps that name to itself.
        require("max_episode_steps" not in options, "max_episode_steps would not reach envpool; call it episode_steps.")
        if "episode_steps" in options:
            options["max_episode_steps"] = options.pop("episode_steps")
        self.num_envs, self.make = num_envs, partial(envpool.make, name, "gymnasium", num_envs=num_envs, **options)
        with warnings.catch_warnings(action="ignore"):  # Of its bounds being rounded to float32.
            self.pool = self.make()
            spaces = self.pool.observation_space, self.pool.action_space
        self.single_observation_space, self.single_action_space = spaces
        players = self.pool.config["max_num_players"]
        require(players == 1, f"{name} has {players} players, and the scripts train one; choose another --env-id.")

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


class Single(OneOfBatch):
    """A pool of one, for evaluation and the tools."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(Batch(Pool(name, 1, **options | {"num_threads": 1})))


def spec(name: str) -> EnvSpec:
    if name not in envpool.list_all_envs():
        raise gym.error.NameNotFound(f"envpool has no {name}; envpool.list_all_envs() gives its names.")
    entries: Any = {"entry_point": f"{__name__}:Single", "vector_entry_point": f"{__name__}:Pool"}
    return EnvSpec(name, **entries, kwargs={"name": name})
