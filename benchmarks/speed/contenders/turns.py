"""The contender's side of the benchmark: train for one turn, report the rate, and wait for the next."""

from __future__ import annotations

import json
import os
import re
import resource
import sys
import time
from pathlib import Path
from typing import NoReturn

from ..cases import CASES


def peak_memory() -> int:
    """In bytes. On Linux getrusage would count the memory that the parent process had when it started this one."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Turns:
    """A contender calls tick() as it trains. Standard input gives each turn's length in seconds.

    This module leaves importing torch to the contender: JAX does without.
    """

    def __init__(self) -> None:
        self.case, self.threads, self.device, self.data = CASES[sys.argv[1]], int(sys.argv[2]), *sys.argv[3:5]
        self.options = json.loads(sys.argv[5])
        if torch := sys.modules.get("torch"):  # A script sets its own.
            torch.set_num_threads(self.threads)
        self.reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Whatever the library prints goes to the log.
        self.length, self.count, self.start = 0.0, 0.0, time.perf_counter()

    def skip(self, reason: str) -> NoReturn:
        print(json.dumps({"skipped": reason}), file=self.reports, flush=True)
        sys.exit()

    def tick(self, steps: float = 1) -> None:
        self.count += steps
        if time.perf_counter() - self.start < self.length:
            return
        if self.device != "cpu":
            sys.modules["torch"].cuda.synchronize(self.device)
        rate = self.count / (time.perf_counter() - self.start)
        print(json.dumps({"rate": rate, "memory": peak_memory()}), file=self.reports, flush=True)
        line = sys.stdin.readline()
        if not line:
            os._exit(0)
        self.length, self.count, self.start = float(line), 0, time.perf_counter()
