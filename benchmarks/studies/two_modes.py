"""Where Diffusion-QL's actions go, on one state whose logged actions are -0.8, which pays 0, and 0.8, which pays 1."""

from __future__ import annotations

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

import dql


def trained_actions(eta: float, seed: int, folder: Path) -> torch.Tensor:
    zeros, action = np.zeros((1000, 1)), np.resize([-0.8, 0.8], 1000)
    np.savez(folder / "data.npz", obs=zeros, actions=action, rewards=action > 0, terminated=np.ones(1000))
    args = dql.Args(eta=eta, candidates=1, hidden_sizes=(64, 64), lr=3e-3, steps=1500, seed=seed, threads=1)
    args.predict_epsilon, args.max_q_backup, args.reward_scale = True, False, 1.0  # As in the paper.
    args.dataset, args.run_dir = str(folder / "data.npz"), str(folder / "run")
    args.action_low, args.action_high = (-1.0,), (1.0,)
    with redirect_stdout(io.StringIO()):
        dql.train(args)
    return torch.export.load(folder / "run" / "policy.pt2").module()(torch.zeros(10_000, 1))


def main() -> None:
    print("| eta | Seed | Below -0.4 | Between | Above 0.4 |\n|---|---|---|---|---|")
    for eta in 0.0, 0.1, 1.0:
        for seed in 1, 2, 3:
            with tempfile.TemporaryDirectory() as folder:
                action = trained_actions(eta, seed, Path(folder))
            shares = [part.float().mean() for part in (action < -0.4, action.abs() <= 0.4, action > 0.4)]
            print(f"| {eta:g} | {seed} | " + " | ".join(f"{share:.0%}" for share in shares) + " |", flush=True)


if __name__ == "__main__":
    main()
