"""Make Push-T's logs from Diffusion Policy's demonstrations: all 206, and 90 of them as in its paper.

The file has poses and no rewards. The observations and rewards come from putting the simulator into each pose.
"""

from __future__ import annotations

from pathlib import Path

import gymnasium as gym
import numpy as np

from plainrl.data.npz import write_npz
from plainrl.data.transitions import build_dataset
from plainrl.errors import optional_package, require

from . import pusht

SOURCE = "pusht-human/pusht_cchi_v7_replay.zarr"


def replay(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the simulator observes in each state, and its reward for getting there."""
    env, obs, rewards = pusht.simulator(), [], []
    env.reset(seed=0)
    for x, y, block_x, block_y, angle in states.tolist():
        env.block.angle = angle  # First, since turning the block also moves its origin.
        env.block.position, env.agent.position = (block_x, block_y), (x, y)
        obs.append(gym.spaces.flatten(env.observation_space, env.get_obs()))
        rewards.append(min(env._get_coverage() / env.success_threshold, 1.0))
    return np.array(obs, np.float32), np.array(rewards, np.float32)


def transitions(obs: np.ndarray, action: np.ndarray, reward: np.ndarray, episode: np.ndarray, kept: np.ndarray) -> dict:
    """Those of the kept episodes. A person ended each, so none is terminal, and its last action has no outcome."""
    rows = np.flatnonzero((episode[:-1] == episode[1:]) & np.isin(episode[:-1], kept))
    arrays = {"observations": obs[rows], "actions": action[rows], "next_observations": obs[rows + 1]}
    cut = np.diff(episode[rows], append=-1) != 0
    return arrays | {"rewards": reward[rows + 1], "terminations": np.zeros_like(cut), "truncations": cut}


def make(out: Path, data: Path) -> None:
    require((data / SOURCE).is_dir(), f"there is no {data / SOURCE}; see docs/results.md for --data.")
    file = optional_package("zarr", "zarr").open(data / SOURCE, mode="r")
    ends, action = file["meta/episode_ends"][:], file["data/action"][:]
    (obs, reward), episode = replay(file["data/state"][:]), np.searchsorted(ends, np.arange(ends[-1]), side="right")
    for name, count in ("pusht.npz", len(ends)), ("pusht-90.npz", 90):
        kept = np.random.default_rng(0).choice(len(ends), count, replace=False)
        write_npz(out / name, build_dataset(transitions(obs, action, reward, episode, kept), None, None, "auto"))
