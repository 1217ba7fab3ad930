"""Evaluation plays episodes side by side only where the environment may have several instances."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import iql


class Countdown(gym.Env):
    """Lasts 1 to 7 steps, by its seed, and pays the action."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(0, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.left = seed % 7 + 1
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left]), float(action[0]), self.left == 0, False, {}


class Simulated(Countdown):
    metadata = {"several_instances": True}


@pytest.mark.parametrize("kind, widest", [(Countdown, 1), (Simulated, 50)])
def test_the_score_is_the_same_in_batches(kind, widest):
    policy, sizes = torch.nn.Identity(), []
    policy.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    scores = iql.evaluate(policy, iql.make_env(lambda: gym.wrappers.TimeLimit(kind(), 9)), 70)
    assert scores["eval_length"] == 4 and scores["eval_return"] == 12  # The mean of 1, 3, 6, 10, 15, 21 and 28.
    assert max(sizes) == widest and sum(sizes) == 280
