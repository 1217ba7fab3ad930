"""Seeded faults at random moments. After each the run resumes to the uninterrupted run's weights and log, except that
a failing environment need only lose nothing."""

import itertools
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

import faulty_envs
from tests.helpers.stopping import change_a_byte, timeless
from tests.helpers.support import SCRIPTS, checkpoint, flags, log_rows, module, same_weights, small_options, small_run

KINDS = {  # With the exit codes that each may end in.
    "kill": {-signal.SIGKILL},
    "signal": {0, 129, 130, 143, -signal.SIGTERM, -signal.SIGHUP},  # Once the run has finished, nothing catches one.
    "full disk": {0, 1, 2},
    "changed byte": {-signal.SIGKILL},
    "environment": {1},
}


def run_in_child(name, options, moment=None, strike=None):
    """The script's exit code. `strike` is called at that many calls of, and from, the script's functions after its
    arguments are parsed. Forking saves importing torch for each fault."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    script, calls, code = module(name), itertools.count(), 99
    train = script.train

    def count(frame, event, _):
        if frame.f_code.co_filename == script.__file__ and next(calls) == moment:
            sys.setprofile(None)
            strike()

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(200)  # A hang is a failure.
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        sys.argv, script.train = [name, *flags(options)], lambda args: sys.setprofile(count) or train(args)
        script.main()
        code = 0
        if strike is None:
            Path("calls").write_text(str(next(calls)))
    except SystemExit as stop:
        code = stop.code
    finally:
        os._exit(code)


def survive_the_environment(name, changes):
    """Every logged row is in the newest checkpoint, and after resuming no update is missing or made twice."""
    logged = [row["step"] for row in log_rows()] if Path("run/training_log.csv").exists() else []
    if logged:
        assert checkpoint()["step"] >= int(logged[-1])
    small_run(name, **changes, resume=Path("run/args.json").exists())
    ours, whole = checkpoint()["agent"], checkpoint("whole")["agent"]
    assert all(ours[key] == whole[key] for key in whole if key.endswith("count"))
    assert [row["step"] for row in log_rows()] == [row["step"] for row in log_rows("whole")]


def survive(name, faults):
    env_id = f"faulty_envs:Faulty{'Choice' * (name == 'bcq_discrete')}-v0"
    changes = {"env_id": env_id, "save_freq": 10, "eval_freq": 10, "log_freq": 5}
    small_run(name, **changes, run_dir="whole")
    options = small_options(name, **changes)
    assert run_in_child(name, options) == 0
    calls = int(Path("calls").read_text())

    for number, kind in zip(range(faults), itertools.cycle(KINDS)):
        shutil.rmtree("run")
        rng = random.Random(f"{name} {number}")
        sent = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP]) if kind == "signal" else signal.SIGKILL
        room, moment = rng.randrange(6000), int(calls * rng.uniform(0.7 if kind == "changed byte" else 0, 0.98))

        def strike(kind=kind, room=room, sent=sent):
            if kind == "full disk":
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            elif kind != "environment":
                os.kill(os.getpid(), sent)

        if kind == "environment":
            faulty_envs.plan(rng.choice(["raise", "nan", "exit"]), rng.randint(1, 28))
        code = run_in_child(name, options, moment, strike)
        assert code in KINDS[kind], (number, kind)
        if kind == "changed byte":
            newest = checkpoint()["step"]
            change_a_byte(rng.choice(sorted(Path("run/checkpoints").glob(f"*_{newest}.pt"))), rng.random())
        if kind == "environment":
            survive_the_environment(name, changes)
            continue
        small_run(name, **changes, resume=Path("run/args.json").exists())
        assert same_weights("run", "whole") and timeless("run") == timeless("whole"), (number, kind)


@pytest.mark.long
@pytest.mark.parametrize("name", SCRIPTS)
def test_fifty_faults(name):
    survive(name, 50)
