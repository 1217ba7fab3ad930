"""A 9-joint arm with no Gymnasium environment: make a log, train iql.py on it, and score policy.pt2 in a new process.

    python -m benchmarks.studies.reaching

An action is the joint positions to move to. The logged controller drifts to the goal slowly and noisily.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

LOW = np.array([-1.606, -1.221, -3.142, -2.251, -3.142, -2.16, -3.142, 0, 0])
HIGH = np.array([1.606, 1.518, 3.142, 2.251, 3.142, 3.142, 3.142, 0.05, 0.05])
WIDTH = HIGH - LOW
GOAL = LOW + WIDTH * np.linspace(0.25, 0.75, 9)
STEPS = 30


def play(policy: Callable[[np.ndarray], np.ndarray], episodes: int, seed: int) -> dict[str, np.ndarray]:
    """Episodes side by side, as [episodes, steps, ...]."""
    joints, rows = np.random.default_rng(seed).uniform(LOW, HIGH, (episodes, 9)), []
    for _ in range(STEPS):
        action = policy(joints)
        moved = joints + 0.5 * (action - joints)
        rows.append((joints, action, -np.linalg.norm((moved - GOAL) / WIDTH, axis=1), moved))
        joints = moved
    names = ("states", "actions", "rewards", "next_states")
    return {name: np.stack(column, axis=1) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def logged_controller(seed: int) -> Callable[[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(seed)
    return lambda joints: (joints + 0.1 * (GOAL - joints) + rng.normal(0, 0.15 * WIDTH, joints.shape)).clip(LOW, HIGH)


def write_log(path: Path, episodes: int = 1000) -> None:
    log = {name: array.reshape(episodes * STEPS, -1) for name, array in play(logged_controller(0), episodes, 0).items()}
    log["timeouts"] = np.arange(episodes * STEPS) % STEPS == STEPS - 1
    log["terminals"] = np.zeros_like(log["timeouts"])
    np.savez(path, allow_pickle=False, **log)


def score(policy_file: Path) -> dict[str, float]:
    """Mean returns from 100 new starts, and whether every action lay within the limits."""
    policy = torch.export.load(policy_file).module()
    learnt = play(lambda joints: policy(torch.tensor(joints, dtype=torch.float32)).numpy(), 100, 1)
    returns = [run["rewards"].sum(1).mean() for run in (learnt, play(logged_controller(1), 100, 1))]
    within = ((learnt["actions"] >= LOW) & (learnt["actions"] <= HIGH)).all()
    return {"learnt": float(returns[0]), "logged": float(returns[1]), "within_limits": bool(within)}


def train_and_score(folder: Path, *flags: str) -> dict[str, float]:
    write_log(folder / "log.npz")
    command = [sys.executable, Path(__file__).resolve().parents[2] / "iql.py", "--dataset", folder / "log.npz"]
    limits = ["--action-low", *LOW, "--action-high", *HIGH]
    subprocess.run([str(word) for word in (*command, *limits, "--run-dir", folder / "run", *flags)], check=True)
    return score(folder / "run" / "policy.pt2")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(train_and_score(Path(temporary), "--steps", "5000", *sys.argv[1:]))
