"""What the verdict's benchmark needs of its episodic tasks: controllers, rules and a batch of them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .rollouts import Policy


class Envs:
    """Gymnasium environments without their time limit, as one system."""

    def __init__(self, env_id: str, count: int, seed: int) -> None:
        self.envs = [gym.make(env_id).unwrapped for _ in range(count)]
        self.obs = [env.reset(seed=10_000 * seed + i)[0] for i, env in enumerate(self.envs)]
        self.terminated = np.zeros(count, bool)

    def observe(self) -> np.ndarray:
        return np.array(self.obs)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.envs[0].action_space, gym.spaces.Discrete):
            action = action[:, 0]
        reward = np.zeros(len(action))
        for i in np.flatnonzero(~self.terminated):
            self.obs[i], reward[i], self.terminated[i], _, _ = self.envs[i].step(action[i])
        return reward, self.terminated.copy()


def row_by_row(act: Callable[[np.ndarray, np.random.Generator], Any]) -> Callable[..., Policy]:
    """Makes a controller out of a function of one observation."""

    def controller(envs: Envs, seed: int) -> Policy:
        rng = np.random.default_rng(seed)
        return lambda obs: np.array([act(row, rng) for row in obs.numpy()])

    return controller


def swing_up(obs: np.ndarray, rng: np.random.Generator) -> float:
    """Pumps in the energy that the pendulum lacks, and balances it near the top."""
    cosine, sine, speed = obs
    lack = 15 * (1 - cosine) - speed**2 / 2
    torque = 0.5 * lack * np.sign(speed)
    if cosine > 0.85:
        torque = -10 * np.arctan2(sine, cosine) - 2 * speed
    return np.clip(rng.normal(np.clip(torque, -1.9, 1.9), 0.2), -2, 2)


def balance(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Pushes the cart under the pole, with one random push in ten."""
    if rng.random() < 0.1:
        return int(rng.integers(2))
    return int(obs @ [0.1, 0.3, 5.0, 1.0] > 0)


def grasp_rule(obs: torch.Tensor, early: float, blur: float) -> torch.Tensor:
    """Grasps as the operator does, but closes too `early` for this share of the goals.

    The gripper closes over a distance of about `blur`. These policies lie close to the log on both
    sides, where a verdict is hardest.
    """
    angles, _, grip, goal = obs.split([3, 3, 1, 3], dim=1)
    way = goal - angles
    closes_at = torch.where(goal[:, :1] < 1.6 * early - 0.8, 0.25, 0.06)
    closing = torch.sigmoid((closes_at - way.norm(dim=1, keepdim=True)) / blur)
    target = angles + (0.3 * way).clip(-0.08, 0.08)
    return torch.cat([target, closing.where(grip < 0.5, 1.0)], dim=1)
