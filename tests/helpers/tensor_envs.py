"""Batches that work as GPU simulators do. Use them as tensor_envs:Name-v0.

They give and take torch tensors, reuse those, reset within the step and keep no final observation.
"""

import math

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete


class Counters(gym.Env):
    """Each observes its step and is cut off after three. It pays its action, which has no limits."""

    single_observation_space = Box(0, 9, (1,))
    single_action_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, nested=False):
        self.num_envs = num_envs
        self.nested = nested
        self.count = torch.zeros(num_envs, 1)
        if nested:
            self.single_observation_space = Dict(policy=self.single_observation_space)

    def observe(self):
        return {"policy": self.count} if self.nested else self.count

    def reset(self, *, seed=None, options=None):
        self.count.zero_()
        return self.observe(), {}

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.shape == (self.num_envs, 1)
        truncated = self.count.add_(1)[:, 0] == 3
        self.count[truncated] = 0
        return self.observe(), action[:, 0], torch.zeros_like(truncated), truncated, {"log": {"mean": action.mean()}}


class CartPoles(gym.vector.VectorEnv):
    """CartPole-v1, with its equations in torch."""

    single_observation_space = Box(-np.inf, np.inf, (4,))
    single_action_space = Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.generator = torch.Generator()

    def starts(self):
        return 0.1 * torch.rand(self.num_envs, 4, generator=self.generator) - 0.05

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self.starts()
        self.length = torch.zeros(self.num_envs)
        return self.state, {}

    def step(self, action):
        _, speed, angle, turning = self.state.T
        push = (20.0 * action - 10 + 0.05 * turning**2 * angle.sin()) / 1.1
        angular = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - 0.1 * angle.cos() ** 2 / 1.1))
        linear = push - 0.05 * angular * angle.cos() / 1.1
        self.state += 0.02 * torch.stack([speed, linear, turning, angular], dim=1)
        self.length += 1
        terminated = (self.state[:, 0].abs() > 2.4) | (self.state[:, 2].abs() > math.radians(12))
        truncated = self.length == 500
        ended = terminated | truncated
        self.state[ended] = self.starts()[ended]
        self.length[ended] = 0
        return self.state, torch.ones(self.num_envs), terminated, truncated, {}


class NoFinal(gym.vector.SyncVectorEnv):
    """The like in NumPy, which has to state how it resets."""

    def __init__(self, num_envs):
        super().__init__([lambda: gym.make("Pendulum-v1", max_episode_steps=3)] * num_envs, autoreset_mode="SameStep")

    def step(self, actions):
        return *super().step(actions)[:4], {}


gym.register("TensorCounters-v0", Counters, max_episode_steps=3)
gym.register("TensorVector-v0", vector_entry_point=Counters)
gym.register("TensorCartPoles-v0", vector_entry_point=CartPoles)
gym.register("NumPyNoFinal-v0", vector_entry_point=NoFinal)
