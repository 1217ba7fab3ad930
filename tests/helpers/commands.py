"""The plainrl command, in this process or as a user would start it."""

import csv
import errno
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from plainrl import cli
from plainrl.errors import WARNED, exit_codes
from plainrl.flags import setting_words

ROOT = Path(__file__).resolve().parents[2]
TINY = {"hidden_sizes": [16], "batch_size": 8, "compile": False, "threads": 1, "device": "cpu", "eval_episodes": 1}
TINY |= {"steps": 40, "log_freq": 10, "eval_freq": 0, "save_freq": 20, "run_dir": "run"}
OWN = {
    "iql": {"dataset": "data.npz", "env_id": "Pendulum-v1"},
    "dql": {"dataset": "data.npz", "env_id": "Pendulum-v1", "denoising_steps": 2, "candidates": 3},
    "bcq_discrete": {"dataset": "data.npz", "env_id": "CartPole-v1"},
    "td3": {"learning_starts": 10},
    "ddpg": {"learning_starts": 10},
    "ppo": {"num_envs": 2, "num_steps": 5, "update_epochs": 2},
}


def plainrl(*words):
    """The exit code."""
    WARNED.clear()
    try:
        with exit_codes():
            cli.run([str(word) for word in words])
    except SystemExit as stop:
        return stop.code
    return 0


def refusal(capsys, *words):
    """The line with which the command exits with 2."""
    capsys.readouterr()
    assert plainrl(*words) == 2
    return capsys.readouterr().err.splitlines()[-1]


def random_log(obs_dim=3, discrete=False, rows=120, episode=20, seed=0):
    rng = np.random.default_rng(seed)
    obs = np.tanh(rng.normal(size=(rows + 1, obs_dim))).astype("f")
    ends = np.arange(rows) % episode == episode - 1
    return {
        "observations": obs[:-1],
        "actions": rng.integers(2, size=rows) if discrete else rng.uniform(-1, 1, (rows, 1)).astype("f"),
        "rewards": rng.normal(size=rows).astype("f"),
        "next_observations": np.where(ends[:, None], -obs[1:], obs[1:]),
        "terminations": np.zeros(rows, bool),
        "truncations": ends,
    }


def as_flags(options):
    return [word for name, value in options.items() if value is not None for word in setting_words(name, value)]


def tiny_flags(name, **changes):
    """For a run of 40 steps. Writes data.npz if that is needed and missing."""
    options = TINY | OWN[name] | changes
    if options.get("dataset") == "data.npz" and not Path("data.npz").exists():
        np.savez("data.npz", **(random_log(4, True) if name == "bcq_discrete" else random_log()))
    return as_flags(options)


def tiny_run(name, **changes):
    """Returns the summary."""
    assert plainrl(name, *tiny_flags(name, **changes)) == 0
    return json.loads(Path(changes.get("run_dir", "run"), "summary.json").read_text())


def start(*words, environment=None):
    """In a process group of its own, which can find the toy environments."""
    return subprocess.Popen(
        [sys.executable, str(ROOT / "plainrl"), *map(str, words)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests" / "helpers")} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, code=0):
    printed, errors = process.communicate(timeout=900)
    assert process.returncode == code, printed + errors
    return printed, errors


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, process.kill()
        time.sleep(0.01)


def no_flock(*_):
    """In place of fcntl.flock, as on a file system that lacks it."""
    raise OSError(errno.ENOSYS, "Function not implemented")


def checkpoint(folder="run"):
    newest = max(Path(folder).glob("checkpoints/step_*.pt"), key=lambda path: int(path.stem[5:]))
    return torch.load(newest, weights_only=True)


def same_weights(one, other):
    first, second = checkpoint(one)["agent"], checkpoint(other)["agent"]
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def log_rows(folder="run"):
    """Without the times, which no two runs share."""
    with open(Path(folder, "training_log.csv"), newline="") as file:
        return [{name: cell for name, cell in row.items() if "second" not in name} for row in csv.DictReader(file)]


def script_words(name, **changes):
    """The end of a sweep's command."""
    return ["--", name, *tiny_flags(name, **changes, threads=None, run_dir=None)]


def run_names(out):
    return sorted(path.parent.name for path in Path(out).glob("*/summary.json"))
