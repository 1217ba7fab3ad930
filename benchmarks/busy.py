"""iql.py's updates per second with its default threads and with one, alone and beside a busy loop on every core."""

from __future__ import annotations

import csv
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iql

from . import USER_ENVIRONMENT
from .cases import ROOT
from .speed import cores, machine, unpack


@dataclass
class Args:
    seconds: float = 20.0  # Length of each measurement. Updates are counted in tens.
    command: str = "iql.py"  # The script and further flags, in quotes.
    commit: str | None = None  # Time the script of this git commit instead.


def start(stack: ExitStack, *words: str, **options: Any) -> subprocess.Popen:
    environment = {k: v for k, v in USER_ENVIRONMENT.items() if not k.startswith(("OMP_", "GOMP_", "KMP_", "MKL_"))}
    process = stack.enter_context(subprocess.Popen([sys.executable, *words], env=environment, **options))
    stack.callback(process.kill)
    return process


def rates(args: Args, *flags: str) -> tuple[float, float]:
    """Alone, and then beside the loops."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tree = unpack(args.commit, folder / "commit") if args.commit else ROOT
        log, output = folder / "run" / "training_log.csv", stack.enter_context((folder / "output").open("w"))
        flags += ("--steps=100000000", "--log-freq=10", "--eval-freq=0", "--device=cpu", f"--run-dir={log.parent}")
        script = start(stack, *shlex.split(args.command), *flags, cwd=tree, stdout=output, stderr=output)

        def step_after(seconds: float) -> int:
            time.sleep(seconds)
            if script.poll() is not None:
                raise iql.TrainingError(f"{args.command} stopped: {(folder / 'output').read_text()[-2000:]}")
            rows = csv.DictReader(log.read_text().splitlines() if log.exists() else [])
            return max((int(row["step"]) for row in rows), default=0)

        while (first := step_after(1)) < 30:  # Past compiling.
            pass
        second = step_after(args.seconds)
        for _ in cores():
            start(stack, "-c", "while True: pass")
        third = step_after(1)
        return (second - first) / args.seconds, (step_after(args.seconds) - third) / args.seconds


def main() -> None:
    with iql.exit_codes():
        args = iql.parse_args(Args, __doc__)
        iql.check_range(args, "(0, inf)", "seconds")
        results = {"default": rates(args), "1": rates(args, "--threads", "1")}
        print(f"{machine()}\n\n| Threads | Updates/s, alone | Busy | Of one thread's, busy |\n{'|---' * 4}|")
        for threads, (alone, busy) in results.items():
            share = f"{busy / results['1'][1]:.0%}" if results["1"][1] else ""
            print(f"| {threads} | {alone:.1f} | {busy:.1f} | {share} |")


if __name__ == "__main__":
    main()
