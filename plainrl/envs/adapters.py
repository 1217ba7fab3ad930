"""What the adapters share. Each of those modules has spec(name), which is how the package finds its environments.

Several packages have a Breakout-v0 or a CartPole-v1, and Gymnasium's registry holds one environment for each name. So
only a plain gymnasium.make goes through the registry: see register().
"""

import importlib
import importlib.util
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

MODULES = [f"plainrl.envs.{name}" for name in ("atari", "minatar", "envpool", "football")]
# As runs and datasets of earlier formats have them.
STORED = r"^(?:tools|plainrl_tools|plainrl\.envs\.adapters)\.(atari|minatar|envpool|football):_?"
REGISTERED: set[str] = set()


def todays_id(env_id: str) -> str:
    """An id or an entry point that was stored, under the adapter's present name."""
    return re.sub(STORED, r"plainrl.envs.\1:", env_id)


def look_up(specs: Mapping[str, EnvSpec], name: str) -> EnvSpec:
    if name not in specs:
        raise gym.error.NameNotFound(f"the games are {', '.join(specs)}.")
    return specs[name]


def refuse(name: str, /, **options: Any) -> NoReturn:
    problem = f"two adapters in this process have a {name}, and gymnasium.make cannot tell which is meant"
    raise gym.error.Error(f"{problem}; use plainrl.envs.making.make, which can.")


def register(specs: Mapping[str, EnvSpec]) -> None:
    """Let gymnasium.make find these. A name that two adapters have is refused from then on."""
    if importlib.util.find_spec("ale_py"):  # It registers a Breakout-v0 too, and must not do so after us.
        importlib.import_module("ale_py")
    with warnings.catch_warnings(action="ignore"):
        for name, each in specs.items():
            entry_point = partial(refuse, name) if name in REGISTERED else each.entry_point
            gym.register(name, entry_point, max_episode_steps=each.max_episode_steps, kwargs=each.kwargs)
    REGISTERED.update(specs)
    # Gymnasium would advise Breakout-v4, which is ALE's and no newer version of ours.
    warnings.filterwarnings("ignore", rf".*environment ({'|'.join(map(re.escape, specs))}) is out of date")
