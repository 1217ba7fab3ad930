"""Test and time the scripts on a GPU, with no network, and write one report to send us."""

from __future__ import annotations

import os
import platform
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import USER_ENVIRONMENT
from plainrl.errors import check_range, exit_codes, require, say
from plainrl.files import write_file
from plainrl.flags import parse_args

from .cases import ROOT
from .training import cores, machine


@dataclass
class Args:
    device: str = "cuda"  # cuda or cuda:N; cpu rehearses the check.
    stages: tuple[str, ...] = ("Tests", "Speed")  # Which of them to run.
    report: Path = Path("gpu-check.md")  # The file to write. An earlier one is replaced.
    minutes: float = 30.0  # Whatever is still running then is stopped, and fails.


def stages(device: str) -> dict[str, str]:
    """The arguments of `python -m`. The tests mostly wait for the compiler, so they run side by side."""
    workers = min(4, len(cores()))
    return {
        "Tests": f"pytest tests/scripts/test_devices.py --override-ini=addopts= -n {workers} --dist worksteal -v"
        " --tb=short --no-header",
        "Speed": f"benchmarks.speed --device {device} --cases iql td3 bcq ppo-cheetah dql --no-peers --eager"
        " --no-mixed --threads 1 --turns 3 --seconds 1",
    }


def run(words: str, device: str, seconds: float) -> tuple[str, str]:
    """The outcome and the output."""
    with subprocess.Popen(
        [sys.executable, "-m", *words.split()],
        cwd=ROOT,
        env=USER_ENVIRONMENT | {"PLAINRL_TEST_DEVICE": device},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # So that its own children can be stopped with it.
    ) as process:
        try:
            output = process.communicate(timeout=max(seconds, 0))[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return "ran out of time (raise --minutes)", process.communicate()[0]
    return "failed" if process.returncode else "passed", output


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        check_range(args, "(0, inf)", "minutes")
        deadline = time.monotonic() + 60 * args.minutes
        no_gpu = (
            "torch finds no GPU; install a CUDA build of torch in .venv, or rehearse with: make gpu-check DEVICE=cpu"
        )
        require(args.device == "cpu" or torch.cuda.is_available(), no_gpu)
        device = args.device
        versions = f"CUDA {torch.version.cuda or 'none'}; Python {platform.python_version()}; {platform.platform()}"
        report, outcomes = f"# PlainRL on {device}\n\n{machine(device)}; {versions}\n", []
        require(args.report.parent.is_dir(), f"there is no folder {args.report.parent}; give another --report.")
        require(set(args.stages) <= set(stages(device)), "give --stages Tests, Speed or both.")
        for title in args.stages:
            words = stages(device)[title]
            say(f"{title}: python -m {words}")
            started = time.monotonic()
            outcome, output = run(words, device, deadline - started)
            say(heading := f"{title}: {outcome} after {time.monotonic() - started:.0f} s")
            outcomes.append(outcome)
            output = output.replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/")
            report += f"\n## {heading}\n\n````\n{output.strip()}\n````\n"
            write_file(args.report, report)
        say(f"Wrote {args.report}")
    sys.exit(0 if set(outcomes) == {"passed"} else 1)


if __name__ == "__main__":
    main()
