"""Environments whose right answers can be worked out by hand. Use them as toy_envs:Name-v0."""

import itertools
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text

UNIT = Box(-1, 1, (1,))


class Toy(gym.Env):
    """Observes observe(step) and pays pay(action). Every action is checked against its space."""

    def __init__(self, actions=UNIT, pay=lambda action: 1.0, space=UNIT, observe=lambda t: [0.0], ends_at=None):
        self.action_space, self.observation_space = actions, space
        self.pay, self.observe, self.ends_at = pay, observe, ends_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype, action
        self.t += 1
        return self.observe(self.t), self.pay(action), self.t == self.ends_at, False, {}


class Target(gym.Env):
    """Pays for an action near 0.6 times the observation, which lies around `center` and is drawn afresh each step."""

    def __init__(self, center=0.0, spread=1.0, discrete=False):
        self.center, self.spread, self.discrete = center, spread, discrete
        self.observation_space = Box(-np.inf, np.inf, (1,))
        self.action_space = Discrete(2) if discrete else UNIT

    def observe(self):
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.center + self.spread * self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(action == (self.x > 0)) if self.discrete else -abs(action[0] - 0.6 * self.x)
        return self.observe(), reward, False, False, {}


class Costly(Toy):
    """Pays its action, and reports in info that this costs as much."""

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, float(action[0]), terminated, truncated, {"cost": float(action[0])}


def register(name, limit=None, cls=Toy, **options):
    gym.register(f"{name}-v0", entry_point=lambda: cls(**options), max_episode_steps=limit)


LOW, HIGH, PEAK = np.array([0.0, -1, 10]), np.array([1.0, 3, 20]), np.array([0.2, 2, 12])
calls = itertools.count()

register("Target", 5, Target)
register("FarTarget", 5, Target, center=1000.0, spread=87.0)
register("Side", 5, Target, discrete=True)
register("Forever", 5)
register("BothFlags", 1, ends_at=1)
register("Counter", 3, observe=lambda t: [t])
register("CounterThatEnds", observe=lambda t: [t], ends_at=3)
register("Unrepeatable", 7, observe=lambda t: [next(calls) / 1e4])
register(
    "OffCenter",
    actions=Box(LOW, HIGH, dtype=np.float64),
    pay=lambda action: -np.abs((action - PEAK) / (HIGH - LOW)).sum(),
    space=Box(-1, 1, (1,), np.float64),
    ends_at=1,
)
register("Unbounded", 5, actions=Box(np.float32([-1, -np.inf]), np.float32([1, np.inf])))
register("HugeBounds", 5, actions=Box(np.finfo("f").min, np.finfo("f").max, (1,)))
register("FromMinusOne", actions=Discrete(3, start=-1), pay=lambda action: float(action == -1), ends_at=1)
register("Five", 4, actions=Discrete(5))
register("Multi", actions=MultiDiscrete([3, 2]), pay=lambda action: float(list(action) == [2, 0]), ends_at=1)
register("Integers", 5, actions=Box(0, 3, (1,), np.int64))
register("BrokenSensor", 5, observe=lambda t: [np.nan if t == 3 else 0.0])
register("BrokenReward", 5, pay=lambda action: np.inf)
register("Crash", 5, pay=lambda action: os._exit(9))
register("Slow", 7, pay=lambda action: time.sleep(0.5 * os.path.exists("slow")) or float(action[0]))
register("Narrow", 5, space=Box(-1, 1, (3,)), observe=lambda t: [0, 0, 0])
register("Words", 5, space=Text(5), observe=lambda t: "hello")
register("Cell", 3, space=Discrete(4, start=1), observe=lambda t: t + 1)
ARM = Dict([("speed", UNIT), ("mode", Discrete(2)), ("angle", Box(-9, 9, (2,)))])
register("Keys", 5, space=ARM, observe=lambda t: {"speed": [0.5], "mode": 1, "angle": [t, -t]})
register("OtherOrder", 5, space=ARM, observe=lambda t: {"angle": [t, -t], "mode": 1, "speed": [0.5]})
register("LostKey", 5, space=ARM, observe=lambda t: {"angle": [t, -t], "mode": 1})
register("Costly", 5, Costly)
