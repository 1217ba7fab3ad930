"""A simulated position-controlled arm, and its operator's log of absolute targets.

The arm has three joints within ±1.2 rad. It observes their angles and a goal, and takes a target for each angle, which
its motors follow with a lag. Its operator never puts a target more than 0.06 rad from the present angle.
"""

from typing import Any

import gymnasium as gym
import numpy as np

LIMIT, STEP, FOLLOWS, TOLERANCE, PATIENCE = 1.2, 0.06, 0.7, 0.04, 50
ENV_ID = "benchmarks.studies.arm:Arm-v0"
OBS_NAMES = ["shoulder", "elbow", "wrist", "shoulder_goal", "elbow_goal", "wrist_goal"]


class Arm(gym.Env):
    """Each step costs 1 until every joint is within the tolerance of its goal."""

    observation_space = gym.spaces.Box(-LIMIT, LIMIT, (6,))
    action_space = gym.spaces.Box(-LIMIT, LIMIT, (3,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.angles, self.goal = self.np_random.uniform(-1, 1, (2, 3))
        return self.observe(), {}

    def observe(self) -> np.ndarray:
        return np.concatenate([self.angles, self.goal], dtype=np.float32)

    def step(self, target: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.angles = self.angles + FOLLOWS * (target - self.angles)
        reached = bool(np.abs(self.goal - self.angles).max() < TOLERANCE)
        return self.observe(), -1.0, reached, False, {"is_success": reached}


class Holding(Arm):
    """Goes to one pose and holds it, so that few rows of its log show a movement. Each step costs the distance left."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.goal = np.full(3, 0.3)
        return self.observe(), {}

    def step(self, target: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return super().step(target)[0], -float(np.abs(self.goal - self.angles).sum()), False, False, {}


gym.register("Arm-v0", "benchmarks.studies.arm:Arm", max_episode_steps=PATIENCE)
gym.register("Holding-v0", "benchmarks.studies.arm:Holding", max_episode_steps=300)


def operator(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Heads for the goal, with an unsteady hand."""
    angles, goal = obs[:3], obs[3:]
    step = (0.5 * (goal - angles)).clip(-0.05, 0.05) + rng.normal(0, 0.015, 3)
    return (angles + step.clip(-STEP, STEP)).clip(-LIMIT, LIMIT)


def record(episodes: int, first_seed: int = 0) -> dict[str, np.ndarray]:
    """The operator's log. From a first seed of 1,000,000 on, its episodes are those that the scripts evaluate on."""
    env, rng, rows = gym.make("Arm-v0"), np.random.default_rng(first_seed), []
    for seed in range(first_seed, first_seed + episodes):
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            next_obs, reward, terminated, truncated, _ = env.step(target := operator(obs, rng).astype(np.float32))
            rows.append((obs, target, reward, next_obs, terminated, truncated))
            obs = next_obs
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    log = {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
    return log | {"obs_names": np.array(OBS_NAMES), "action_names": np.array([f"{n}_target" for n in OBS_NAMES[:3]])}
