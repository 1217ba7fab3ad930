"""Stable-Baselines3's TD3 with the settings of a config of td3.py, scored on the same episodes. It writes its curve.

results.py runs this in the peer's own environment. A stopped run starts anew.
"""

from __future__ import annotations

import argparse
import json
import time
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise


def make_model(settings: dict, env_id: str, seed: int) -> TD3:
    env = gym.make(env_id)
    ones = np.ones(env.action_space.shape or ())
    return TD3(
        "MlpPolicy",
        env,
        learning_rate=settings["lr"],
        buffer_size=settings["buffer_size"],
        learning_starts=settings["learning_starts"],
        batch_size=settings["batch_size"],
        tau=settings["target_update_rate"],
        gamma=settings["gamma"],
        action_noise=NormalActionNoise(0 * ones, settings["exploration_noise"] * ones),
        policy_delay=settings["policy_frequency"],
        target_policy_noise=settings["policy_noise"],
        target_noise_clip=settings["noise_clip"],
        policy_kwargs={"net_arch": settings["hidden_sizes"], "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
    )


def episode_return(model: TD3, env: gym.Env, seed: int) -> float:
    (obs, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(model.predict(obs, deterministic=True)[0])
        total, ended = total + float(reward), terminated or truncated
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in ("--config", Path), ("--env-id", str), ("--steps", int), ("--seed", int), ("--curve", Path):
        parser.add_argument(flag, type=kind, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    settings, started, curve = tomllib.loads(args.config.read_text()), time.time(), []
    model, env = make_model(settings, args.env_id, args.seed), gym.make(args.env_id)
    while model.num_timesteps < args.steps:
        model.learn(min(settings["eval_freq"], args.steps - model.num_timesteps), reset_num_timesteps=False)
        returns = [episode_return(model, env, 1_000_000 + episode) for episode in range(settings["eval_episodes"])]
        curve.append({"step": model.num_timesteps, "seconds": time.time() - started, "eval_return": np.mean(returns)})
        print(json.dumps(curve[-1]), flush=True)
    args.curve.write_text(json.dumps(curve))


if __name__ == "__main__":
    main()
