"""Make the noisy log of MinAtar Breakout in docs/results.md: PPO's seed 1, with one random action in ten."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from plainrl.errors import exit_codes
from plainrl.flags import parse_args
from plainrl.training import collect

from . import results


@dataclass
class Args:
    out: Path = results.Args.out  # The folder of the runs, which gets breakout.npz.


def make(out: Path) -> None:
    results.run_label("breakout-ppo", "PPO", results.Args(out=out, seeds=(1,)))
    teacher = str(results.folder_of("breakout-ppo", "PPO", out) / "ppo_seed=1")
    results.collect_whole(out / "breakout.npz", collect.Args((teacher,), steps=100_000, epsilon=0.1))


def main() -> None:
    with exit_codes():
        make(parse_args(Args, __doc__).out)


if __name__ == "__main__":
    main()
