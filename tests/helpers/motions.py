"""Logs of small systems whose rows really follow from each other."""

import gymnasium as gym
import numpy as np

from tests.helpers.converting import NAMES


def as_arrays(rows):
    return {name: np.array(column) for name, column in zip(NAMES, zip(*rows, strict=True), strict=True)}


def without(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


def point(episodes=40, at_rest=False):
    """A noisy operator steers a point on a line towards 0, for 20 steps."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(episodes):
        x = rng.uniform(-1, 1)
        for step in range(20):
            action = np.clip(-x + rng.normal(0, 0.8), -1, 1) * (step > 0 or not at_rest)
            after = x + 0.2 * action
            rows.append(([x], [action], -abs(after), [after], False, step == 19))
            x = after
    return as_arrays(rows)


def reaching(episodes=30, idle=0):
    """Two joints wait, then go from home to (40, -30) degrees in 40 steps. Each target is reached at once."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(episodes):
        x = rng.normal(0, 0.3, 2)
        for step in range(-idle, 40):
            move = np.clip(0.3 * ([40, -30] - x), -2, 2) + rng.normal(0, 0.1, 2)
            target = x + (step >= 0) * move
            rows.append((x, target, rng.random(), target, False, step == 39))
            x = target
    return as_arrays(rows)


def vector_loop(name, steps):
    """The plain loop over a Gymnasium vector environment, and which of its rows are real steps."""
    envs = gym.make_vec(name, 1, vectorization_mode="sync")
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    rows = []
    for _ in range(steps):
        action = envs.action_space.sample()
        after, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs[0], action[0], reward[0], after[0], terminated[0], truncated[0]))
        obs = after
    arrays = as_arrays(rows)
    return arrays, ~np.append(False, (arrays["terminations"] | arrays["truncations"])[:-1])
