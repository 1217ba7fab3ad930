"""A simulated arm with a gripper, whose only reward is 1 for a successful grasp, and its operator's log.

Three joints follow position targets. Closing the gripper ends the episode, in success if the arm is within 0.08 of the
goal. The operator closes too early in 45% of the episodes, and so succeeds in about 55%.
"""

from typing import Any

import gymnasium as gym
import numpy as np

ENV_ID = "benchmarks.studies.grasp:Grasp-v0"
REACH, PATIENCE = 0.08, 120


class Grasp(gym.Env):
    """Observes 3 angles, 3 speeds, the gripper and the goal. Takes 3 targets and the gripper's, from 0 to 1."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (10,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (4,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.angles, self.goal, self.grip = self.np_random.uniform(-1, 1, 3), self.np_random.uniform(-0.8, 0.8, 3), 0.0
        return self.sense(np.zeros(3)), {}

    def sense(self, speeds: np.ndarray) -> np.ndarray:
        angles, speeds = self.np_random.normal(self.angles, 0.002), self.np_random.normal(speeds, 0.02)
        return np.concatenate([angles, speeds, [self.grip], self.goal], dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        moved = 0.6 * (action[:3] - self.angles).clip(-0.15, 0.15)
        self.angles = self.angles + moved
        self.grip += 0.6 * (float(action[3].clip(0, 1)) - self.grip)
        closed = self.grip > 0.8
        held = closed and bool(np.linalg.norm(self.goal - self.angles) < REACH)
        return self.sense(20 * moved), float(held), closed, False, {"is_success": held}


gym.register("Grasp-v0", "benchmarks.studies.grasp:Grasp", max_episode_steps=PATIENCE)


def record(episodes: int, seed: int = 0) -> dict[str, np.ndarray]:
    """The operator's log."""
    env, rng, rows = gym.make("Grasp-v0"), np.random.default_rng(seed), []
    for _ in range(episodes):
        obs, _ = env.reset(seed=int(rng.integers(1_000_000)))
        closes_at, gain = rng.choice([0.25, 0.06], p=[0.45, 0.55]), rng.uniform(0.15, 0.5)
        closing = terminated = truncated = False
        while not (terminated or truncated):
            way = obs[7:] - obs[:3]
            closing = closing or bool(np.linalg.norm(way) < closes_at)
            action = np.append(rng.normal(obs[:3] + (gain * way).clip(-0.08, 0.08), 0.015), closing)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
