"""Training speed beside the peers, at equal networks, batch and data. Run it on an idle machine.

Every contender is a live training process. They take short turns, one at a time, so that a slow spell of the machine
falls on all of them. Each is shown at its best thread count, by its median turn.
"""

from __future__ import annotations

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

import iql

from .cases import CASES, PEERS, write_data

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Args:
    cases: tuple[str, ...] = tuple(CASES)  # Which cases to time.
    threads: tuple[int, ...] = tuple(n for n in (1, 2, 4) if n <= (os.cpu_count() or 1))  # Thread counts to try.
    turns: int = 5  # Timed turns per contender, after one to warm up.
    seconds: float = 1.5  # Length of a turn.
    device: str = "cpu"  # cpu or cuda.
    commit: str | None = None  # Time the scripts beside those of this git commit, in place of the peers.


def python_for(library: str) -> Path:
    """A peer gets an environment of its own under .peers/, with our version of torch."""
    if library not in PEERS:
        return Path(sys.executable)
    folder, packages = ROOT / ".peers" / library, [f"torch=={torch.__version__.split('+')[0]}", *PEERS[library]]
    python, installed = folder / "bin" / "python", folder / "installed.json"
    if not installed.exists() or json.loads(installed.read_text()) != packages:
        print(f"Installing {' '.join(packages)}", file=sys.stderr)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        installed.write_text(json.dumps(packages))
    return python


class Contender:
    def __init__(self, library: str, case: str, threads: int, device: str, folder: Path, stack: ExitStack) -> None:
        self.library, self.threads, self.log = library, threads, folder / f"{library}-{threads}.log"
        self.rates: list[float] = []
        earlier = folder / library  # The tree of --commit.
        module = f"benchmarks.contenders.{'plainrl' if earlier.is_dir() else library}"
        command = [
            str(word) for word in (python_for(library), "-m", module, case, threads, device, folder / "data.npz")
        ]
        started, pipe, log = time.perf_counter(), subprocess.PIPE, stack.enter_context(self.log.open("w"))
        environment = os.environ | {"PYTHONPATH": str(earlier if earlier.is_dir() else ROOT)}
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, cwd=folder, env=environment, text=True)
        self.process = stack.enter_context(process)
        self.read()
        self.startup = time.perf_counter() - started

    def read(self) -> float:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise iql.TrainingError(f"{self.library} stopped: {self.log.read_text()[-2000:]}")
        report = json.loads(line)
        self.memory = report["memory"]
        return report["rate"]

    def play(self, seconds: float) -> float:
        print(seconds, file=self.process.stdin, flush=True)
        return self.read()

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def time_case(name: str, args: Args) -> None:
    case = CASES[name]
    libraries = ["plainrl", "commit"] if args.commit else ["plainrl", *case.peers, "products"]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_data(case, folder / "data.npz")
        if args.commit:
            archive = subprocess.run(["git", "archive", args.commit], cwd=ROOT, capture_output=True)
            iql.require(archive.returncode == 0, f"git does not know {args.commit}; give --commit one from git log.")
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
                tree.extractall(folder / "commit", filter="data")
        field = [Contender(library, name, n, args.device, folder, stack) for library in libraries for n in args.threads]
        for contender in field:
            contender.play(args.seconds)
        for _ in range(args.turns):
            for contender in field:
                contender.rates.append(contender.play(args.seconds))
    best = [max((c for c in field if c.library == library), key=lambda c: c.rate) for library in libraries]
    for c in best:
        cost = "| |" if c.library == "products" else f"{c.startup:.0f} | {c.memory / 1e6:,.0f} |"
        rate = f"{c.rate:,.0f} ({min(c.rates):,.0f} to {max(c.rates):,.0f})"
        print(f"| {name} | {c.library} | {c.threads} | {rate} | {best[0].rate / c.rate:.2f} | {cost}", flush=True)


def main() -> None:
    with iql.exit_codes():
        args = iql.parse_args(Args, __doc__, {})
        iql.require(set(args.cases) <= set(CASES), f"unknown --cases; choose among {', '.join(CASES)}.")
        iql.check_range(args, "(0, inf)", "threads", "turns", "seconds")
        print("| Case | Library | Threads | Steps/s (range) | PlainRL's ratio | Start-up, s | Peak memory, MB |")
        print("|---|---|---|---|---|---|---|", flush=True)
        for name in args.cases:
            time_case(name, args)


if __name__ == "__main__":
    main()
