"""Environments that fail as real ones do. Use them as faulty_envs:Name-v0."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from toy_envs import Target


def plan(fault, step):
    """The first instance to take that many steps fails there, once. The plan is a file, so any process follows it."""
    Path("struck").unlink(missing_ok=True)
    Path("plan").write_text(f"{fault} {step}")


class Faulty(gym.Env):
    """Fits the small datasets of support.py."""

    def __init__(self, discrete=False):
        self.observation_space = gym.spaces.Box(-9, 9, (4 if discrete else 3,))
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-2, 2, (1,))
        self.steps, (self.fault, self.at) = 0, Path("plan").read_text().split() if Path("plan").exists() else ("", 0)

    def observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype("f")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        obs = self.observe()
        reward = float(np.sum(action) * obs[0])
        if self.steps == int(self.at) and self.take_the_plan():
            if self.fault == "raise":
                raise OSError("the cable came loose")
            if self.fault == "exit":
                sys.exit(0)
            time.sleep(3600 * (self.fault == "hang"))
            reward = np.nan
        return obs, reward, False, False, {}

    def take_the_plan(self):
        try:
            return not os.rename("plan", "struck")
        except FileNotFoundError:
            return False


def echo(pipe):
    while pipe.poll(120) and pipe.recv():
        pipe.send(True)


class WithChild(Faulty):
    """Needs a simulator in a process of its own for every step."""

    def __init__(self):
        super().__init__()
        self.pipe, theirs = multiprocessing.Pipe()
        self.child = multiprocessing.Process(target=echo, args=[theirs], daemon=True)
        self.child.start()
        theirs.close()

    def step(self, action):
        self.pipe.send(True)
        assert self.pipe.recv()
        return super().step(action)

    def close(self):
        self.child.kill()


class Machine(Target):
    """Opens only once, and notes what is done to it."""

    def __init__(self):
        super().__init__()
        Path("port").touch(exist_ok=False)
        self.notes = []

    def reset(self, *, seed=None, options=None):
        self.notes.append("E" if 1_000_000 <= (seed or 0) < 1_001_000 else "T")
        return super().reset(seed=seed)

    def step(self, action):
        self.notes.append(".")
        if Path("unplugged").exists() and len(self.notes) > 30:
            raise OSError("no answer")
        return super().step(action)

    def close(self):
        Path("notes").write_text("".join(self.notes))
        Path("port").unlink()


gym.register("Faulty-v0", Faulty, max_episode_steps=7)
gym.register("FaultyChoice-v0", Faulty, max_episode_steps=7, kwargs={"discrete": True})
gym.register("WithChild-v0", WithChild, max_episode_steps=7)
gym.register("Machine-v0", Machine, max_episode_steps=6)
