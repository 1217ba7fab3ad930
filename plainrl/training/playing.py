"""The environment in which fine-tuning plays. A resumed run plays its unfinished episode again."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.errors import warn


class Player:
    def __init__(self, env: gym.Env, seed: int, is_real: bool) -> None:
        """A real machine is never made to repeat its actions."""
        self.env = env
        self.seed = seed
        self.is_real = is_real
        self.state: dict[str, Any] = {"episode": -1, "ended": True, "obs": [], "actions": [], "finished": []}
        self.score = 0.0

    @property
    def ended(self) -> bool:
        return self.state["ended"]

    def observe(self) -> np.ndarray:
        """The observation to act on, which after an episode's end is the first of a new one."""
        if self.ended:
            episode = self.state["episode"] + 1
            seeds = np.random.SeedSequence([self.seed, 0, episode])
            obs, _ = self.env.reset(seed=int(seeds.generate_state(1)[0]) // 2)
            self.state |= {"episode": episode, "ended": False, "obs": obs.tolist(), "actions": []}
            self.score = 0.0
        return np.array(self.state["obs"], np.float32)

    def step(self, action: list[float]) -> tuple[np.ndarray, float, bool]:
        """The next observation, the reward, and whether the task has ended."""
        obs, reward, terminated, truncated, _ = self.env.step(np.array(action))
        self.state |= {"ended": terminated or truncated, "obs": obs.tolist()}
        self.state["actions"].append(action)
        self.score += float(reward)
        if self.ended:
            self.state["finished"].append((self.score, len(self.state["actions"])))
        return obs, float(reward), terminated

    def pop_means(self) -> dict[str, float]:
        """Over the episodes that have ended since the last call."""
        finished = self.state["finished"]
        self.state["finished"] = []
        if not finished:
            return {}
        return dict(zip(["episodic_return", "episodic_length"], np.mean(finished, axis=0), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not saved["ended"] and not self.is_real:
            self.state["episode"] = saved["episode"] - 1
            self.observe()
            for action in saved["actions"]:
                if not self.ended:
                    self.step(action)
        if not saved["ended"] and (self.ended or self.state["obs"] != saved["obs"]):
            warn("the episode was not replayed, so the run does not go on bit for bit.")
            self.state["ended"] = True
        self.state |= {"episode": saved["episode"], "finished": list(saved["finished"])}
