"""Stable-Baselines3's learn(), silent, and without the normalisation that ppo.py does."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from ..cases import LEARNING_STARTS, PONG
from .turns import Turns


def pong(turns: Turns) -> VecFrameStack:
    importlib.import_module("ale_py")  # Registers the games.
    game = {"frameskip": 1, "repeat_action_probability": 0.0}  # The wrappers skip the frames.
    processes = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    kind = processes if turns.options.get("workers") else {}
    env = make_atari_env("ALE/Pong-v5", turns.case.num_envs, env_kwargs=game, **kind)
    return VecFrameStack(env, turns.case.settings()["frame_stack"])


def learn(library: ModuleType, wait: Callable[[Any], object] = lambda model: None) -> None:
    """SBX has the same interface. `wait` returns once the model's updates are done."""
    turns = Turns()
    case, policy = turns.case, "MlpPolicy"
    options: dict[str, Any] = {"batch_size": case.batch_size, "policy_kwargs": {"net_arch": list(case.hidden_sizes)}}
    if case.env_id == PONG:
        env, policy, given = pong(turns), "CnnPolicy", case.settings()
        options |= {"learning_rate": given["lr"], "ent_coef": given["ent_coef"], "gae_lambda": given["gae_lambda"]}
        options |= {"clip_range": given["clip_coef"], "clip_range_vf": given["clip_coef"]}
    else:
        env = make_vec_env(case.env_id, case.num_envs)
    if case.script == "ppo":
        options |= {"n_steps": case.num_steps, "n_epochs": case.epochs}
    else:
        noise = NormalActionNoise(np.zeros(env.action_space.shape), np.full(env.action_space.shape, 0.1))
        options |= {"learning_starts": LEARNING_STARTS, "action_noise": noise}
    model = getattr(library, case.script.upper())(policy, env, device=turns.device, **options)
    train = model.train

    def timed_train(**sizes: int) -> None:
        train(**sizes)
        wait(model)
        turns.tick(case.num_envs * case.num_steps)

    model.train = timed_train
    model.learn(10**8)


def main() -> None:
    learn(sb3)


if __name__ == "__main__":
    main()
