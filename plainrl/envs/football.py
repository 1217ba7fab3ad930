"""Google Research Football as Gymnasium environments: --env-id plainrl.envs.football:academy_empty_goal_close-v0.

The reward is the goal difference, so a return counts goals.
docs/environments.md says how to install the game.
"""

from __future__ import annotations

import pkgutil
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl.envs.adapters import look_up, register

try:
    import gfootball.env
    import gfootball.scenarios
except ImportError as error:
    raise ImportError(f"{error}; docs/environments.md says how to install Google Research Football.") from error


class Football(gym.Env):
    """One controlled player: 115 observations, 19 actions."""

    def __init__(self, scenario: str) -> None:
        self.game = gfootball.env.create_environment(scenario, representation="simple115v2", rewards="scoring")
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.game.observation_space.shape)
        self.action_space = gym.spaces.Discrete(self.game.action_space.n)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        # The game's own seed() does nothing. These two private settings make an episode repeat exactly.
        config, engine_seed = self.game.unwrapped._config, int(self.np_random.integers(2**31 - 1))
        config["game_engine_random_seed"], config["reverse_team_processing"] = engine_seed, bool(engine_seed % 2)
        return self.game.reset(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.action_space.contains(action):  # The game would take -1 without a word.
            raise ValueError(f"{action!r} is not in {self.action_space}")
        obs, _, done, info = self.game.step(int(action))
        goals = float(info["score_reward"])
        timed_out = done and goals == 0 and self.game.unwrapped.observation()[0]["steps_left"] <= 0
        return obs, goals, bool(done and not timed_out), bool(timed_out), info

    def close(self) -> None:
        self.game.close()


SPECS = {
    f"{module.name}-v0": EnvSpec(f"{module.name}-v0", f"{__name__}:Football", kwargs={"scenario": module.name})
    for module in pkgutil.iter_modules(gfootball.scenarios.__path__)
    if not module.ispkg
}
register(SPECS)


def spec(name: str) -> EnvSpec:
    return look_up(SPECS, name)
