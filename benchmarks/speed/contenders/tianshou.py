"""Tianshou's discrete BCQ, as bare update() calls without its trainer."""

from __future__ import annotations

import gymnasium as gym
import numpy as np
from tianshou.algorithm.imitation.discrete_bcq import DiscreteBCQ, DiscreteBCQPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import ReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

from .turns import Turns


def main() -> None:
    turns = Turns()
    case, data = turns.case, np.load(turns.data)
    keys = ("observations", "actions", "rewards", "terminations", "truncations", "truncations", "next_observations")
    buffer = ReplayBuffer.from_data(*(data[key] for key in keys))
    q, imitator = (Net(state_shape=4, action_shape=2, hidden_sizes=case.hidden_sizes) for _ in range(2))
    policy = DiscreteBCQPolicy(model=q, imitator=imitator, action_space=gym.spaces.Discrete(2))
    algorithm = DiscreteBCQ(policy=policy, optim=AdamOptimizerFactory(lr=3e-4)).to(turns.device)
    with policy_within_training_step(policy):
        while True:
            algorithm.update(buffer, case.batch_size)
            turns.tick()


if __name__ == "__main__":
    main()
