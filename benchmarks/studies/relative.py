"""Learn from the simulated arm's log of absolute targets, with and without --relative-to.

    python -m benchmarks.relative

Prints a row for each run: how often its final policy reaches the goal, its longest step, and the verdict of
tools.evaluate from the log alone.
"""

import io
import tempfile
import tomllib
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dql
import iql
from plainrl.evaluation import evaluate, fqe

from . import arm

RELATIVE = {"relative_to": tuple(arm.OBS_NAMES[:3])}
NARROW = tomllib.loads((Path(__file__).parent.parent / "configs" / "dql_narrow.toml").read_text())
SETUPS: dict[str, tuple[Any, dict[str, Any]]] = {
    "iql": (iql, {"steps": 10_000}),
    "iql-relative": (iql, RELATIVE | {"steps": 10_000}),
    "iql-relative-short": (iql, RELATIVE),
    "dql-relative": (dql, RELATIVE),
    "dql-relative-narrow": (dql, RELATIVE | NARROW),
}


@dataclass
class Args:
    setups: tuple[str, ...] = tuple(SETUPS)  # Which to run.
    seeds: tuple[int, ...] = (1, 2, 3)  # Of training; the log is the same for all.
    episodes: int = 200  # To score each policy on.


def longest_step(file: Path, episodes: int = 10) -> float:
    policy, steps = torch.export.load(file).module(), []

    def watched(obs: torch.Tensor) -> torch.Tensor:
        steps.append(float(((target := policy(obs)) - obs[:, :3]).abs().max()))
        return target

    iql.evaluate(watched, iql.make_env(arm.ENV_ID), episodes)
    return max(steps)


def measure(setup: str, seed: int, episodes: int, folder: Path) -> dict[str, Any]:
    """The folder holds the log, as arm.npz."""
    script, options = SETUPS[setup]
    run, log = folder / f"{setup}_{seed}", str(folder / "arm.npz")
    options = {"steps": 3_000, "lr": 1e-3, "hidden_sizes": (64, 64, 64), "threads": 1, "eval_freq": 0} | options
    args = script.Args(**options, dataset=log, env_id=arm.ENV_ID, seed=seed, eval_episodes=episodes, run_dir=str(run))
    with redirect_stdout(io.StringIO()):
        success = script.train(args)["eval_success"]
        brief = fqe.Settings(steps=1, seeds=1, gamma=0.0)  # The verdict does not depend on the fit.
        (judged,) = evaluate.evaluate(evaluate.Args((run,), dataset=log, fqe=brief))["policies"]
    return {"success": success, "step": longest_step(run / "policy.pt2"), "trusted": judged["trusted"]}


def main() -> None:
    with iql.exit_codes(), tempfile.TemporaryDirectory() as name:
        args = iql.parse_args(Args, __doc__)
        iql.require(set(args.setups) <= set(SETUPS), f"unknown --setups; choose among {', '.join(SETUPS)}.")
        log: Any = arm.record(300)
        np.savez(Path(name, "arm.npz"), **log)
        success = arm.record(args.episodes, 1_000_000)["terminations"].sum() / args.episodes
        print("| Policy | Seed | Success | Longest step | Trusted |\n|---|---|---|---|---|")
        print(f"| operator | | {success:.1%} | {np.abs(log['actions'] - log['observations'][:, :3]).max():.4f} | |")
        for setup in args.setups:
            for seed in args.seeds:
                row = measure(setup, seed, args.episodes, Path(name))
                print(f"| {setup} | {seed} | {row['success']:.1%} | {row['step']:.4f} | {row['trusted']} |", flush=True)


if __name__ == "__main__":
    main()
