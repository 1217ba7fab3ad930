"""Make the data of the task halfcheetah-mixed: equal parts of TD3 after 50,000 and 25,000 steps, and of random play."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from plainrl.errors import exit_codes
from plainrl.flags import parse_args
from plainrl.training import collect

from . import results
from .experiments import CHEETAH, UNSCALED

TEACHER = f"td3.py {CHEETAH} {UNSCALED} --steps 50000 --learning-starts 10000 --batch-size 100 --save-freq 25000"


@dataclass
class Args:
    out: Path = results.Args.out  # The folder of the runs, which gets mixed.npz.


def make(out: Path) -> None:
    results.run_seeds(TEACHER.split(), out / "mixed-teacher", (1,))
    teachers = [f"{out}/mixed-teacher/td3_seed=1/checkpoints/step_{step}.pt" for step in (50_000, 25_000)]
    results.collect_whole(out / "mixed.npz", collect.Args((*teachers, "random"), steps=99_000, noise=0.1))


def main() -> None:
    with exit_codes():
        make(parse_args(Args, __doc__).out)


if __name__ == "__main__":
    main()
