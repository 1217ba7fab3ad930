"""Atari games with Gymnasium's preprocessing: --env-id plainrl.envs.atari:Pong-v0 --cnn --frame-stack 4.

An observation is one grey 84 x 84 frame, and an action lasts four frames. An episode is a whole game of up to 27,000
steps, and its return is the game's own score.
"""

import importlib.util
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl.envs.adapters import look_up, register

if not (importlib.util.find_spec("ale_py") and importlib.util.find_spec("cv2")):
    raise ImportError("Atari needs two more packages; run: pip install ale-py opencv-python-headless.")

import ale_py


class QuickSeeds(gym.Wrapper):
    """ALE loads the game again for each seed. Here the emulator draws nothing, so its first state will do."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        env.reset(seed=0)
        self.game, self.start = env, env.clone_state(include_rng=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.game.np_random = np.random.default_rng(seed)  # For the opening no-ops and for sticky actions.
            self.game.restore_state(self.start)
        return self.game.reset()


def make(game: str, repeat_action_probability: float = 0.0, noop_max: int = 30, **options: Any) -> gym.Env:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env: gym.Env = QuickSeeds(
        ale_py.AtariEnv(game, **options, obs_type="grayscale", frameskip=1, repeat_action_probability=0)
    )
    if repeat_action_probability:
        env = gym.wrappers.StickyAction(env, repeat_action_probability)
    env.metadata = env.metadata | {"render_fps": 15}
    return gym.wrappers.AtariPreprocessing(env, noop_max)


SPECS = {
    f"{own.name}-v0": EnvSpec(
        f"{own.name}-v0", f"{__name__}:make", max_episode_steps=27_000, kwargs={"game": own.kwargs["game"]}
    )
    for own in gym.registry.values()
    if own.namespace == "ALE"
}
register(SPECS)


def spec(name: str) -> EnvSpec:
    return look_up(SPECS, name)
