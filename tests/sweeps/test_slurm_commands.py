"""What the sweep says to Slurm, against stand-ins for its commands. test_slurm.py has the real ones."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from submitit.helpers import DelayedSubmission

from plainrl.errors import UsageError
from plainrl.sweeps import slurm, sweep
from tests.helpers.commands import no_flock

# Cluster `far` takes arrays of two, and its jobs are listed only when squeue is asked about it.
COMMANDS = {
    "sbatch": 'cat "$1" >>sent; n=$(grep -c "^#!" sent); echo "${n}_0 PENDING\n${n}_1 PENDING\n$n PENDING" >>queued\n'
    'echo "Submitted batch job $n on cluster far"',
    "squeue": '[ "$1" = --clusters=far ] && { echo "CLUSTER: far"; cat queued; }; cat state',
    "scontrol": 'echo "MaxArraySize            = 1001"\n'
    '[ "$1" != --clusters=far ] || echo "SchedulerParameters     = defer,max_array_tasks=2"',
    "srun": "true",
}


@pytest.fixture(autouse=True)
def commands(in_empty_folder, monkeypatch):
    Path("bin").mkdir()
    for name, text in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    for name in "queued", "state", "mine.py":
        Path(name).touch()
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    for name in "SBATCH_CLUSTERS", "SLURM_CLUSTERS":
        monkeypatch.delenv(name, raising=False)


class StopsWatching(BaseException):
    pass


def hand_over(*options, seeds=(1, 2), words=(), **more):
    """Submit the runs, and stop after one look at the queue. Says whether the sweep would have watched on."""

    def sleep(seconds):
        if seconds >= 5 and next(waits):
            raise StopsWatching

    waits, args = iter([False, True]), sweep.Args(Path("out"), seeds, slurm=True, slurm_options=[list(options)], **more)
    with pytest.MonkeyPatch.context() as patch, suppress(StopsWatching):
        patch.setattr("time.sleep", sleep)
        sweep.sweep(args, ["mine.py", *words])
        return False
    return True


def sent(option):
    return re.findall(rf"#SBATCH --{option}=(\S+)", Path("sent").read_text())


@pytest.mark.parametrize("options", [["clusters=far"], ["--cluster=far"], []])
def test_jobs_on_another_cluster_are_watched_there_and_submitted_once(options, monkeypatch, capsys):
    if not options:
        monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    assert hand_over(*options) and "scancel --clusters=far 1\n" in capsys.readouterr().out
    monkeypatch.delenv("SBATCH_CLUSTERS", raising=False)
    assert hand_over() and len(sent("array")) == 1


@pytest.mark.parametrize("clusters", ["a,b", "all"])
def test_several_clusters_are_refused(clusters):
    with pytest.raises(UsageError, match="name one"):
        hand_over(f"clusters={clusters}")
    assert not Path("sent").exists()


@pytest.mark.parametrize("at_once, waits", [(None, []), (1, ["afterany:1", "afterany:2"])])
def test_more_runs_than_an_array_takes_go_as_several_within_the_limit_on_jobs(at_once, waits):
    assert hand_over("clusters=far", seeds=(1, 2, 3, 4, 5), jobs=at_once)
    assert [file.read_text() for file in sorted(Path("out/logs").glob("*.slurm"))] == ["1_0", "1_1", "2_0", "2_1", "3"]
    assert sent("array") == [f"0-1%{at_once or 2}"] * 2 and sent("dependency") == waits


@pytest.mark.parametrize("options, cpus", [([], "3"), (["cpus-per-task=8"], "8")])
def test_srun_gets_the_cpus_that_sbatch_does(options, cpus):
    hand_over(*options, threads=3)
    assert sent("cpus-per-task") == [cpus] and re.search(rf"srun .* --cpus-per-task={cpus} ", Path("sent").read_text())


@pytest.mark.parametrize(
    "state, requeued",
    [("RUNNING             2026-01-02T03:04:05 ", True), ("COMPLETING          N/A ", False), ("RUNNING  N/A ", False)],
)
def test_sigterm_alone_requeues_a_preempted_job_and_no_cancelled_one(state, requeued, monkeypatch):
    Path("state").write_text(state)
    Path("mine.py").write_text("raise SystemExit(143)")
    hand_over(seeds=(1,))
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(slurm, "wait_until", lambda *_, **__: None)
    calls = []
    before = signal.signal(signal.SIGUSR2, lambda *_: calls.append("requeue"))  # Where submitit puts its own.
    try:
        with pytest.raises(RuntimeError, match="exited with 143"):
            run_on_the_node()
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert calls == ["requeue"] * requeued


def run_on_the_node():
    """The one job that was submitted, as submitit runs it."""
    (submitted,) = Path("out/logs/slurm").glob("*_submitted.pkl")
    before = signal.getsignal(signal.SIGUSR2)
    try:
        DelayedSubmission.load(submitted).result()
    finally:
        signal.signal(signal.SIGUSR2, before)


def last_words():
    return Path("out/logs/mine_seed=1.log").read_text().splitlines()[-1]


FINISHES = """
import pathlib, sys
folder = pathlib.Path(sys.argv[sys.argv.index("--run-dir") + 1])
folder.mkdir()
for name in "args.json", "summary.json":
    (folder / name).write_text("{}")
"""


def test_a_replaced_dataset_fails_a_queued_job_and_refuses_a_finished_sweep():
    Path("mine.py").write_text(FINISHES)
    words = "--dataset", "data.npz"
    Path("data.npz").write_text("first")
    hand_over(seeds=(1,), words=words)
    Path("data.npz").write_text("other")
    with pytest.raises(RuntimeError, match="exited with 1"):
        run_on_the_node()
    assert "data.npz has changed since the sweep began" in last_words()

    Path("data.npz").write_text("first")
    run_on_the_node()
    assert not hand_over(seeds=(1,), words=words)
    Path("data.npz").write_text("other")
    with pytest.raises(UsageError, match="trained on other data"):
        hand_over(seeds=(1,), words=words)


def test_without_flock_a_job_does_not_wait_for_a_lock_that_was_left(monkeypatch):
    Path("mine.py").write_text("raise SystemExit(2)")  # As a script does, which names the lock.
    hand_over(seeds=(1,))
    Path("out/mine_seed=1").mkdir()
    Path("out/mine_seed=1/.lock").write_text("4242\nanother-node\n")
    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr("time.sleep", lambda seconds: seconds < 1 or pytest.fail("the job waits for the lock"))
    with pytest.raises(RuntimeError, match="exited with 2"):
        run_on_the_node()
