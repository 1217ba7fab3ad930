"""Ways to stop a run, and to compare what it goes on to."""

import random
import signal
import time
from pathlib import Path

import pytest

from tests.helpers.support import launch, log_rows, module, small_options


class Crash(BaseException):
    pass


def crash_in(script, stop, monkeypatch, options):
    """Run until `stop`, and die there without logging or saving."""
    due = script.Run.due

    def due_or_die(run, *intervals):
        if run.step >= stop:
            raise Crash
        return due(run, *intervals)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(script.Run, "due", due_or_die)
        script.train(script.Args(**options))


def crash_at(name, stop, monkeypatch, **changes):
    crash_in(module(name), stop, monkeypatch, small_options(name, **changes))


def timeless(folder):
    """The log, without what depends on the clock."""
    return [{key: value for key, value in row.items() if "second" not in key} for row in log_rows(folder)]


def change_a_byte(path, share=0.5):
    content = bytearray(Path(path).read_bytes())
    content[int(share * (len(content) - 1))] ^= 0x10
    Path(path).write_bytes(content)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, process.kill()
        time.sleep(0.001)


def finish(process, code):
    """The standard error of a process that must end with this code, and with no traceback."""
    try:
        errors = process.communicate(timeout=200)[1]
    finally:
        process.kill()
    assert process.returncode == code and "Traceback" not in errors, errors
    return errors


def kill_and_resume(name, options, kills=1, seed=0):
    """SIGKILL the run, in turn while it writes a checkpoint and at a random moment; then let it finish."""
    rng, folder = random.Random(seed), Path(options["run_dir"], "checkpoints")

    def saved():
        return len(list(folder.glob("step_*")))

    for attempt in range(kills):
        before = saved()
        with launch(name, options | {"resume": attempt > 0}) as process:
            wait_for(lambda n=before: saved() > n, process)
            if attempt % 2 == 0:  # On a fast disk the write may slip by; then the kill comes just after it.
                wait_for(lambda n=before: any(folder.glob(".*partial")) or saved() > n + 2, process)
            else:
                time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    time.sleep(1)  # TensorBoard orders its files by the second of their start. A new process would take longer.
    module(name).train(module(name).Args(**options | {"resume": True}))
