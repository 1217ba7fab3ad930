"""The time from a command to its exit, with an empty compile cache. Run it on an idle machine."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import USER_ENVIRONMENT
from plainrl.errors import TrainingError, exit_codes
from plainrl.flags import parse_args

from .cases import ROOT
from .training import machine, unpack


@dataclass
class Args:
    commands: tuple[str, ...] = ("iql.py --tau 0.9",)  # Each a script and its flags, in quotes.
    commit: str | None = None  # Also time the scripts of this git commit.


def first_run(tree: Path, command: str) -> tuple[float, float | None]:
    """The seconds and the final return."""
    script, *flags = shlex.split(command)
    with tempfile.TemporaryDirectory() as folder:
        # torch keeps its precompiled headers in the temporary folder, wherever its cache is.
        empty = {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TRITON_CACHE_DIR": f"{folder}/triton"}
        words, started = [sys.executable, script, *flags, "--run-dir", f"{folder}/run"], time.perf_counter()
        done = subprocess.run(words, cwd=tree, env=USER_ENVIRONMENT | empty, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise TrainingError(f"{command} stopped: {done.stderr[-2000:]}")
        return seconds, json.loads(Path(folder, "run", "summary.json").read_text())["eval_return"]


def main() -> None:
    with exit_codes(), tempfile.TemporaryDirectory() as folder:
        args = parse_args(Args, __doc__)
        trees = {"now": ROOT} | ({args.commit: unpack(args.commit, Path(folder))} if args.commit else {})
        print(f"{machine()}\n\n| Command | Scripts | Seconds | Today's share | Return |\n{'|---' * 5}|", flush=True)
        for command in args.commands:
            results = {name: first_run(tree, command) for name, tree in trees.items()}
            for name, (seconds, score) in results.items():
                share, shown = results["now"][0] / seconds, "" if score is None else f"{score:.1f}"
                print(f"| `{command}` | {name} | {seconds:.0f} | {share:.0%} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
