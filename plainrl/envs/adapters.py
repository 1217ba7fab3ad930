"""What the adapters for games share."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


def register(entry_point: str, time_limit: int, games: dict[str, dict[str, Any]]) -> Callable[[str], EnvSpec]:
    """Register games by id. Returns a module's plainrl_spec, since Atari and MinAtar both have a Breakout-v0."""
    with warnings.catch_warnings(action="ignore"):
        for name, options in games.items():
            gym.register(name, entry_point, max_episode_steps=time_limit, kwargs=options)
    specs = {name: gym.registry[name] for name in games}

    def look_up(name: str) -> EnvSpec:
        if name not in specs:
            raise gym.error.NameNotFound(f"the games are {', '.join(specs)}.")
        return specs[name]

    return look_up
