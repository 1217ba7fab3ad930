"""The sweep on a real Slurm cluster, which make test-slurm starts."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.helpers.commands import finish, run_names, same_weights, script_words, start, tiny_run, wait_for

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not os.environ.get("PLAINRL_TEST_SLURM"), reason="only on the cluster of make test-slurm"),
]
SLOW = {"env_id": "toy_envs:Slow-v0", "steps": 300, "save_freq": 0, "eval_freq": 0}


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def start_slow_run(*words):
    """A run that crawls while the file `slow` exists. Returns once it is under way."""
    Path("slow").touch()
    process = start("sweep", "--out", "out", "--seeds", 1, "--slurm", *words, *script_words("td3", **SLOW))
    log = Path("out/td3_seed=1/training_log.csv")
    wait_for(lambda: log.exists() and log.stat().st_size > 50, process)
    return process


def check_it_saves_and_goes_on(process):
    wait_for(lambda: any(Path("out").glob("*/checkpoints/step_*.pt")), process)
    Path("slow").unlink()
    finish(process)
    tiny_run("td3", run_dir="whole", seed=1, **SLOW)
    assert same_weights("out/td3_seed=1", "whole")
    resumed = re.search(r"Running in \S+ at step ([1-9]\d*)", Path("out/logs/td3_seed=1.log").read_text())
    assert 0 < int(resumed[1]) < SLOW["steps"]


def test_a_job_that_runs_out_of_time_saves_requeues_and_resumes():
    check_it_saves_and_goes_on(start_slow_run("--slurm-minutes", 2))
    assert "timed-out" in next(Path("out/logs/slurm").glob("*_log.out")).read_text()


def test_a_job_that_is_preempted_saves_requeues_and_resumes():
    process = start_slow_run()
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    check_it_saves_and_goes_on(process)
    assert "PREEMPTION" in next(Path("out/logs/slurm").glob("*_log.out")).read_text()


def test_a_job_that_is_preempted_with_a_grace_time_gets_only_sigterm_and_is_requeued_too():
    slurm("scontrol", "update", "PartitionName=main", "GraceTime=300")
    try:
        process = start_slow_run()
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
        check_it_saves_and_goes_on(process)
    finally:
        slurm("scontrol", "update", "PartitionName=main", "GraceTime=0")
    assert "Requeued job" in next(Path("out/logs/slurm").glob("*_log.out")).read_text()


def test_a_cancelled_job_saves_and_is_not_requeued():
    process = start_slow_run()
    slurm("scancel", Path("out/logs/td3_seed=1.slurm").read_text())
    finish(process, 1)
    assert any(Path("out").glob("*/checkpoints/step_*.pt")) and not slurm("squeue", "--noheader")


def test_a_second_sweep_watches_the_queued_job_and_submits_no_other():
    first = start_slow_run()
    submitted = Path("out/logs/td3_seed=1.slurm").read_text()
    first.send_signal(signal.SIGINT)
    finish(first, 130)
    assert "queued with other flags" in finish(start(*first.args[2:], "--steps", 400), 2)[1]
    second = start(*first.args[2:])
    assert "1 runs" in second.stdout.readline() and f"scancel {submitted.split('_')[0]}" in second.stdout.readline()
    assert len(slurm("squeue", "--noheader").splitlines()) == 1
    Path("slow").unlink()
    finish(second)


def test_arrays_run_every_combination_and_the_one_that_fails_is_reported():
    """The cluster takes arrays of two."""
    words = "--out", "out dir", "--seeds", 1, "--grid", "tau=0.7,7,0.9", "--slurm", "--slurm-options", "comment=a b"
    _, errors = finish(start("sweep", *words, "--jobs", 1, *script_words("iql")), 1)
    assert run_names("out dir") == ["iql_tau=0.7_seed=1", "iql_tau=0.9_seed=1"]
    assert "iql_tau=7_seed=1: Error: --tau is 7.0" in errors
    assert Path(re.search(r"Slurm's: (.*)", errors)[1]).exists()
    assert sorted(path.read_text().partition("_")[2] for path in Path("out dir/logs").glob("*.slurm")) == ["", "0", "1"]


def test_a_refused_submission_is_named():
    words = "--out", "out", "--slurm", "--slurm-options", "partition=nowhere", *script_words("ppo")
    _, errors = finish(start("sweep", *words), 2)
    assert "invalid partition" in errors.splitlines()[-1]
