"""Two threads beside programs that want the same cores."""

import itertools
import os
import sys
import time
from pathlib import Path

import pytest

from tests.helpers.support import same_weights, small_run

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux"),
    pytest.mark.usefixtures("without_export"),
]


def pretend(monkeypatch, idle_shares):
    """Each step takes a second, in which every core idles for the next share of it. Returns the threads' moves."""
    seconds, idle, moves = itertools.count(), itertools.accumulate(itertools.cycle(idle_shares), initial=1), []
    read_text, set_affinity, cores = Path.read_text, os.sched_setaffinity, os.sched_getaffinity(0)

    def read(path, *args, **kwargs):
        if path != Path("/proc/stat"):
            return read_text(path, *args, **kwargs)
        ticks = 100 * next(idle)
        return "\n".join(f"cpu{core} 0 0 0 {ticks}" for core in cores)

    monkeypatch.setattr(Path, "read_text", read)
    monkeypatch.setattr(time, "monotonic", lambda: next(seconds) / 2)
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, to: (moves.append(len(to)), set_affinity(pid, to)))
    return moves


def test_threads_share_a_core_only_while_the_machine_is_busy_and_no_weight_changes(monkeypatch):
    cores, options = os.sched_getaffinity(0), {"threads": 2, "hidden_sizes": (256, 256), "batch_size": 256}
    for name, shares, sizes in ("idle", [1], {len(cores)}), ("busy", [0, 0, 1], {1, len(cores)}):
        with monkeypatch.context() as patch:
            moves = pretend(patch, shares)
            small_run("iql", run_dir=name, **options)
        assert set(moves) == sizes and moves[-1] == len(cores) and os.sched_getaffinity(0) == cores
    assert same_weights("idle", "busy")


def test_one_thread_is_left_alone(monkeypatch):
    moves = pretend(monkeypatch, [0])
    assert small_run("iql", threads=1)["steps"] and not moves
