"""MinAtar's five small games: --env-id plainrl.envs.minatar:Breakout-v0 --cnn.

An observation is 10 x 10, with a channel of 0s and 1s for each kind of object. As in MinAtar itself, v0 has all six
actions and v1 only those that the game uses. Episodes are cut off after 10,000 steps.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl.envs.adapters import look_up, register

try:
    from minatar import Environment
except ImportError as error:
    raise ImportError(f"{error}; run: pip install minatar.") from error

COLOURS = np.array([(0, 0, 0), *np.random.default_rng(0).integers(64, 256, (10, 3))], np.uint8)


class MinAtar(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "several_instances": True}

    def __init__(self, game: str, minimal: bool, render_mode: str | None = None, **options: Any) -> None:
        self.game, self.render_mode = Environment(game, **options), render_mode
        self.game.seed(0)
        self.actions = self.game.minimal_action_set() if minimal else range(6)
        self.observation_space = gym.spaces.Box(0, 1, self.game.state_shape(), np.uint8)
        self.action_space = gym.spaces.Discrete(len(self.actions))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.game.random.seed(self.np_random.integers(2**32))
        self.game.last_action = 0  # Or it could stick from one episode to the next.
        self.game.reset()
        return self.game.state().view(np.uint8), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, terminated = self.game.act(self.actions[action])
        return self.game.state().view(np.uint8), float(reward), bool(terminated), False, {}

    def render(self) -> Any:
        state = self.game.state()
        return COLOURS[(state * np.arange(1, state.shape[2] + 1)).max(2)].repeat(24, 0).repeat(24, 1)


GAMES = {
    f"{game.title().replace('_', '')}-v{version}": {"game": game, "minimal": version == 1}
    for game in ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
    for version in (0, 1)
}
SPECS = {
    name: EnvSpec(name, f"{__name__}:MinAtar", max_episode_steps=10_000, kwargs=options)
    for name, options in GAMES.items()
}
register(SPECS)


def spec(name: str) -> EnvSpec:
    return look_up(SPECS, name)
