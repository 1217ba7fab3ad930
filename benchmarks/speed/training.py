"""Training speed beside the peers, at equal networks, batch and data. Run it on an idle machine.

Every contender is a live training process. They take short turns, one at a time, so that a slow spell of the machine
falls on all of them. Each is shown at its best thread count, by its median turn. JAX has no thread count, so
on Linux its process is held to that many cores; elsewhere it uses them all.
"""

from __future__ import annotations

import io
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import USER_ENVIRONMENT
from plainrl.errors import TrainingError, check_range, exit_codes, require
from plainrl.flags import parse_args

from .cases import CASES, JAX_PEERS, PEERS, PONG, ROOT, VARIANTS, write_data

CPU_INFO = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""


@dataclass
class Args:
    cases: tuple[str, ...] = tuple(n for n in CASES if CASES[n].by_default)  # cases.py has three more.
    threads: tuple[int, ...] = tuple(n for n in (1, 2, 4) if n <= (os.cpu_count() or 1))  # Thread counts to try.
    turns: int = 5  # Timed turns per contender, after one to warm up.
    seconds: float = 1.5  # Length of a turn.
    device: str = "cpu"  # cpu or cuda.
    commit: str | None = None  # Time the scripts beside those of this commit, from c12abd7 on, and not the peers.
    peers: bool = True  # Time the peers, which are installed on first use. --no-peers needs no network.
    eager: bool = False  # Time the same update as plain eager torch too, and count it as a peer.
    only_peers: tuple[str, ...] = tuple(PEERS)  # Which of them.
    mixed: bool = "bf16" in CPU_INFO  # Time mixed precision too. On by default with CUDA, or a CPU that has bfloat16.


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def machine(device: str = "cpu") -> str:
    names = re.findall(r"model name\s*: (.*)", CPU_INFO) or [platform.processor() or platform.machine()]
    gpu = "" if device == "cpu" else f"; {torch.cuda.get_device_name(device)}"
    return f"{names[0]}, {len(cores())} cores{gpu}; torch {torch.__version__}"


def unpack(commit: str, folder: Path) -> Path:
    """That commit's tree without its benchmarks, so that today's cases and stopwatch apply to its scripts."""
    archive = subprocess.run(["git", "archive", commit, ".", ":!benchmarks"], cwd=ROOT, capture_output=True)
    require(archive.returncode == 0, f"git does not know {commit}; give --commit one from git log.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(folder, filter="data")
    return folder


def python_for(library: str) -> Path:
    """A peer gets an environment of its own under .peers/, with our version of torch."""
    if library not in PEERS:
        return Path(sys.executable)
    folder, our_torch = ROOT / ".peers" / library, f"torch=={torch.__version__.split('+')[0]}"
    packages = PEERS[library] if library == "jax" else [our_torch, *PEERS[library]]
    python, installed = folder / "bin" / "python", folder / "installed.json"
    if not installed.exists() or json.loads(installed.read_text()) != packages:
        print(f"Installing {' '.join(packages)}", file=sys.stderr)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        installed.write_text(json.dumps(packages))
    return python


class Skipped(Exception):
    """A contender cannot run this case. The message says why."""


class Contender:
    def __init__(
        self, library: str, case: str, threads: int, device: str, folder: Path, stack: ExitStack, **options: Any
    ) -> None:
        """The library's name may end in a variant's, as in jax-unrolled. The options are that variant's settings."""
        self.row, self.threads, self.log = library, threads, folder / f"{library}-{threads}.log"
        self.library = library = library.partition("-")[0]
        self.rates: list[float] = []
        if library in JAX_PEERS and device != "cpu":
            raise Skipped("its JAX is the CPU build")
        module = f"benchmarks.speed.contenders.{'plainrl' if library == 'commit' else library}"
        words = python_for(library), "-m", module, case, threads, device, folder / "data.npz", json.dumps(options)
        paths = [folder / "commit", ROOT] if library == "commit" else [ROOT]
        pinned = library in JAX_PEERS and sys.platform == "linux"  # XLA sizes its thread pool by the cores it may use.
        started = time.perf_counter()
        process = subprocess.Popen(
            [str(word) for word in words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self.log.open("w")),
            cwd=folder,
            env=USER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            text=True,
            preexec_fn=partial(os.sched_setaffinity, 0, cores()[:threads]) if pinned else None,
        )
        self.process = stack.enter_context(process)
        self.read()
        self.startup = time.perf_counter() - started

    def read(self) -> float:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise TrainingError(f"{self.row} stopped: {self.log.read_text()[-2000:]}")
        report = json.loads(line)
        if "skipped" in report:
            raise Skipped(report["skipped"])
        self.memory = report["memory"]
        return report["rate"]

    def play(self, seconds: float) -> float:
        print(seconds, file=self.process.stdin, flush=True)
        return self.read()

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def rows_of(name: str, args: Args) -> dict[str, dict[str, Any]]:
    """Each row's name, which starts with its library's, and its own settings."""
    case = CASES[name]
    rows = {f"plainrl{suffix}": options for suffix, options in case.ours.items()}
    if args.mixed:
        rows["plainrl-mixed"] = rows["plainrl"] | {"precision": "mixed"}
    if args.eager:
        rows["eager"] = rows["plainrl"]
    if args.commit:
        return rows | {f"commit{suffix}": options for suffix, options in case.ours.items()}
    rows |= {p: VARIANTS.get(p, {}) for p in case.peers if args.peers and p.partition("-")[0] in args.only_peers}
    return rows if case.env_id == PONG else rows | {"products": {}}  # They would leave out the convolutions.


def time_case(name: str, args: Args) -> None:
    rows, skipped = rows_of(name, args), {}
    field: list[Contender] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_data(CASES[name], folder / "data.npz")
        if args.commit:
            unpack(args.commit, folder / "commit")
        for row, options in rows.items():
            try:
                field += [Contender(row, name, n, args.device, folder, stack, **options) for n in args.threads]
            except Skipped as reason:
                skipped[row] = reason
        for contender in field:
            contender.play(args.seconds)
        for _ in range(args.turns):
            for contender in field:
                contender.rates.append(contender.play(args.seconds))
    best = [max((c for c in field if c.row == row), key=lambda c: c.rate) for row in rows if row not in skipped]
    rival = max((c for c in best if c.library not in ("plainrl", "products")), key=lambda c: c.rate, default=None)
    for c in best:
        rate = f"{c.rate:,.0f} ({min(c.rates):,.0f} to {max(c.rates):,.0f})"
        lead = f"**{c.rate / rival.rate:.2f}** x {rival.row}" if rival and c.library == "plainrl" else ""
        cost = "| |" if c.library == "products" else f"{c.startup:.0f} | {c.memory / 1e6:,.0f} |"
        print(f"| {name} | {c.row} | {c.threads} | {rate} | {lead} | {best[0].rate / c.rate:.2f} | {cost}", flush=True)
    for row, why in skipped.items():
        print(f"| {name} | {row} | | skipped: {why} | | | | |", flush=True)


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        require(set(args.cases) <= set(CASES), f"unknown --cases; choose among {', '.join(CASES)}.")
        require(set(args.only_peers) <= set(PEERS), f"unknown --only-peers; choose among {', '.join(PEERS)}.")
        require(args.device == "cpu" or torch.cuda.is_available(), "torch finds no GPU; give --device cpu.")
        check_range(args, "(0, inf)", "threads", "turns", "seconds")
        args.mixed |= args.device != "cpu" and not {"--no-mixed", "--no_mixed"} & set(sys.argv)
        print(machine(args.device), end="\n\n")
        columns = "Steps/s (range) | Against the fastest peer | PlainRL's ratio | Start-up, s | Peak memory, MB"
        print(f"| Case | Library | Threads | {columns} |\n{'|---' * 8}|", flush=True)
        for name in args.cases:
            time_case(name, args)


if __name__ == "__main__":
    main()
