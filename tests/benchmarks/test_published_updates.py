"""A score that an earlier commit measured stays published only while today's script makes the same updates."""

import io
import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.scores.experiments import MEASURED_AT, PEER, TASKS
from plainrl import scripts
from tests.helpers.support import ROOT

SHORT = "--steps 300 --no-compile --threads 1 --eval-freq 0 --eval-episodes 1 --seed 1"
# Stand-ins for the data and the games that the tests lack. The learner's flags stay as they are.
ON_A_LOG = "--dataset log.npz --env-id Hopper-v5 --steps 60"
OTHER_FLAGS = {"td3": "--learning-starts 150", "ddpg": "--learning-starts 150", "iql": ON_A_LOG, "dql": ON_A_LOG}
EARLIER_NAMES = {("hopper-peer", "1edd826"): ("hopper", "TD3 newer")}
RUNS = [
    (task, label, commit)
    for task, commits in MEASURED_AT.items()
    for label, command in TASKS[task].items()
    for commit in commits
    if not command.startswith(PEER)
]


def write_hopper_log():
    iql = scripts.load("iql")
    steps = iql.random_steps(iql.open_env(iql.Args(env_id="Hopper-v5"), None), seed=0, count=3_000)
    steps["observations"] = steps.pop("states")
    steps["next_observations"] = steps.pop("next_states")
    steps["truncations"][-1] = True
    np.savez("log.npz", **steps)


def final_weights(file, words, folder):
    paths = {"PYTHONPATH": str(Path.cwd())}
    subprocess.run([sys.executable, file, *words, "--run-dir", folder], check=True, env=os.environ | paths)
    weights = torch.export.load(f"{folder}/policy.pt2").state_dict
    return [value for name, value in weights.items() if name.endswith(("weight", "bias"))]


def command_of_that_commit(task, label, commit):
    """From its own list of experiments. Its tree is the working folder."""
    (file,) = Path("benchmarks").rglob("experiments.py")
    task, label = EARLIER_NAMES.get((task, commit), (task, label))
    return runpy.run_path(str(file))["TASKS"][task][label].split()


@pytest.mark.long
@pytest.mark.parametrize("task, label, commit", RUNS)
def test_todays_script_ends_on_that_commits_policy(task, label, commit):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks that commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(filter="data")
    write_hopper_log()
    name, *words = TASKS[task][label].replace("configs/", f"{ROOT}/configs/").split()
    short = f"{SHORT} {OTHER_FLAGS.get(name, '')} {'--env-id CartPole-v1' * (task == 'football')}".split()
    old_file, *old_words = command_of_that_commit(task, label, commit)
    then = final_weights(old_file, old_words + short, "then")
    assert then
    torch.testing.assert_close(final_weights(scripts.path(name), words + short, "now"), then, rtol=0, atol=1e-5)
