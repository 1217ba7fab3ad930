"""The environments that the runs in tests/upgrade/released name. Those runs replay them, so they must not change."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class Maze(gym.Env):
    """A picture, a number and a mask. It pays the action's id, and an illegal action raises."""

    observation_space = Dict(camera=Box(0, 255, (4, 5, 3), np.uint8), angle=Box(990, 1010, (1,)))
    action_space = Discrete(3)

    def observe(self):
        rng = self.np_random
        self.mask = np.int8(rng.permutation(3) < 2)
        obs = {"camera": rng.integers(256, size=(4, 5, 3), dtype=np.uint8), "angle": np.float32(rng.normal(1000, 2, 1))}
        return obs, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[action], "illegal"
        obs, info = self.observe()
        return obs, float(action), False, False, info


class Joint(gym.Env):
    """Moves to the target that it is given, and pays for being near 0. With `nested`, a mode is observed too."""

    action_space = Box(-2, 2, (1,))

    def __init__(self, nested=False):
        angle = Box(-2, 2, (1,))
        self.nested, self.observation_space = nested, Dict(mode=Discrete(2), angle=angle) if nested else angle

    def observe(self):
        return {"mode": int(self.angle[0] > 0), "angle": self.angle} if self.nested else self.angle

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle = np.float32(self.np_random.uniform(-1, 1, 1))
        return self.observe(), {}

    def step(self, action):
        self.angle = np.float32(action)
        return self.observe(), -abs(float(self.angle[0])), False, False, {}


class Valves(gym.Env):
    """Takes two ids, and pays their sum times the observation."""

    observation_space, action_space = Box(-1, 1, (1,)), MultiDiscrete([3, 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32(self.np_random.uniform(-1, 1, 1))
        return self.obs, {}

    def step(self, action):
        reward = float(np.sum(action) * self.obs[0])
        return self.reset()[0], reward, False, False, {}


class Gates(Maze):
    """The maze, with two numbers in place of its members."""

    observation_space = Box(-9, 9, (2,))

    def observe(self):
        _, info = super().observe()
        return np.float32(self.np_random.normal(size=2)), info


for kind in Maze, Joint, Valves, Gates:
    gym.register(f"Archived{kind.__name__}-v0", kind, max_episode_steps=7)
