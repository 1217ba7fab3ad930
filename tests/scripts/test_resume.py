"""However a run is stopped, it goes on to the weights that it would have had."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.support import (
    SCRIPTS,
    arrays_for,
    checkpoint,
    files,
    launch,
    log_rows,
    module,
    same_weights,
    small_options,
    small_run,
)

pytestmark = pytest.mark.usefixtures("without_export")


class Crash(BaseException):
    pass


def crash_at(name, stop, monkeypatch, **options):
    """Run until `stop`, and die there without saving."""
    run_class, due = module(name).Run, module(name).Run.due

    def due_or_die(run, every):
        if run.step >= stop:
            raise Crash
        return due(run, every)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(run_class, "due", due_or_die)
        small_run(name, **options)


def timeless(folder):
    return [{key: value for key, value in row.items() if "second" not in key} for row in log_rows(folder)]


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[1]
        time.sleep(0.0002)


def kill_and_resume(name, options, kills=1, seed=0):
    """SIGKILL the run, in turn while it writes a checkpoint and at a random moment; then let it finish."""
    rng, folder = random.Random(seed), Path(options["run_dir"], "checkpoints")
    for attempt in range(kills):
        saved = len(list(folder.glob("step_*")))
        with launch(name, options | {"resume": attempt > 0}) as process:
            wait_for(lambda saved=saved: len(list(folder.glob("step_*"))) > saved, process)
            if attempt % 2 == 0:  # On a fast disk the write may slip by; then the kill comes just after it.
                wait_for(
                    lambda n=saved: any(folder.glob(".*partial")) or len(list(folder.glob("step_*"))) > n + 2, process
                )
            else:
                time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    module(name).train(module(name).Args(**options | {"resume": True}))


@pytest.mark.parametrize(
    "name, changes",
    [
        *((name, {}) for name in SCRIPTS),
        ("td3", {"env_id": "Hopper-v5"}),
        ("ddpg", {"env_id": "CartPole-v1"}),
        ("ddpg", {"env_id": "Hopper-v5"}),
        ("ppo", {"env_id": "Hopper-v5", "workers": True}),
    ],
)
def test_sigkill(name, changes):
    changes = changes | {"steps": 400, "save_freq": 30, "eval_freq": 0, "log_freq": 20}
    small_run(name, run_dir="whole", **changes)
    kill_and_resume(name, small_options(name, **changes), kills=2 if name == "iql" else 1)
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")
    board = EventAccumulator("run").Reload()
    assert [event.step for event in board.Scalars("seconds")] == list(range(20, 401, 20))
    assert not list(Path("run").rglob("*partial"))


@pytest.mark.parametrize(
    "name, number, changes",
    [("iql", signal.SIGTERM, {}), ("td3", signal.SIGINT, {}), ("ppo", signal.SIGINT, {"workers": True})],
)
def test_a_signal_saves_and_prints_the_command_that_resumes(name, number, changes):
    changes = changes | {"steps": 600, "save_freq": 0, "eval_freq": 0}
    small_run(name, run_dir="whole", **changes)
    with launch(name, small_options(name, **changes, run_dir=None), start_new_session=True) as process:
        wait_for(lambda: any(log.stat().st_size > 50 for log in Path("runs").glob("*/training_log.csv")), process)
        os.killpg(process.pid, number)  # The whole group, as a terminal does.
        errors = process.communicate()[1]
    assert process.returncode == 128 + number and "Traceback" not in errors
    (run,) = Path("runs").iterdir()
    assert 0 < checkpoint(run)["step"] < 600
    command = shlex.split(errors.splitlines()[-1].partition("To go on: ")[2])
    assert command[0] == sys.executable
    subprocess.run(command, check=True, capture_output=True)
    assert same_weights(run, "whole")


def test_a_run_that_died_before_its_first_checkpoint_starts_again(monkeypatch):
    small_run("iql", run_dir="whole")
    crash_at("iql", 15, monkeypatch)
    small_run("iql", resume=True)
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_without_a_folder_the_newest_run_with_those_arguments_is_resumed(monkeypatch):
    for folder, seed in ("runs/b", 1), ("runs/a", 1), ("runs/c", 2):
        crash_at("iql", 5, monkeypatch, run_dir=folder, seed=seed)
    small_run("iql", run_dir=None, seed=1, resume=True)
    assert [path.parent.name for path in Path("runs").glob("*/summary.json")] == ["a"]
    with pytest.raises(module("iql").UsageError, match="no run under runs/"):
        small_run("iql", run_dir=None, seed=3, resume=True)


def test_changes_are_refused_by_name_and_change_nothing():
    error = module("iql").UsageError
    small_run("iql")
    before = files("run")
    for changes, named in ({"tau": 0.8}, "--tau was 0.7"), ({"steps": 30}, "saved step 40"), ({"seed": 5}, "--seed"):
        with pytest.raises(error, match=named):
            small_run("iql", resume=True, **changes)
    with pytest.raises(module("td3").UsageError, match="the script was iql"):
        small_run("td3", resume=True)
    Path("data.npz").rename("moved.npz")
    np.savez("data.npz", **arrays_for("iql", seed=1))
    with pytest.raises(error, match="--dataset"):
        small_run("iql", resume=True)
    assert files("run") == before
    assert small_run("iql", resume=True, dataset="moved.npz")["steps"] == 40


@pytest.mark.smoke
@pytest.mark.parametrize("name", SCRIPTS)
def test_more_steps_extend_a_run_and_rewrite_no_checkpoint(name):
    roomy = {"buffer_size": 1000} if name in ("td3", "ddpg") else {}
    small_run(name, steps=20, **roomy)
    first = Path("run/checkpoints/step_20.pt").stat().st_mtime_ns
    assert small_run(name, resume=True, **roomy)["steps"] == 40
    assert Path("run/checkpoints/step_20.pt").stat().st_mtime_ns == first
    assert [row["step"] for row in log_rows()] == ["10", "20", "30", "40"]
    if name == "iql":  # The last of 40 steps, on a cosine over 40.
        lr = checkpoint()["agent"]["policy_optimizer.lr"].item()
        assert lr == pytest.approx(3e-4 * 0.5 * (1 + np.cos(np.pi * 39 / 40)))
    elif name == "ppo":  # The last of four rollouts.
        assert float(log_rows()[-1]["learning_rate"]) == pytest.approx(1e-3 / 4)
    else:
        small_run(name, run_dir="whole", **roomy)
        assert same_weights("run", "whole")


def test_a_finished_run_keeps_its_score_and_says_how_it_was_measured(capsys):
    score = small_run("ppo")["eval_return"]
    assert small_run("ppo", resume=True, eval_episodes=5)["eval_return"] == score
    assert "over 5 episodes" not in capsys.readouterr().out


def test_unusable_saved_state_is_named():
    error = module("td3").UsageError
    small_run("td3", save_freq=0)
    before = checkpoint()
    Path("run/checkpoints/buffer_40.npy").unlink()
    with pytest.raises(error, match="buffer_40.npy is missing or damaged"):
        small_run("td3", resume=True)
    torch.save(before | {"format_version": module("td3").FORMAT_VERSION + 1}, "run/checkpoints/step_40.pt")
    with pytest.raises(error, match="newer PlainRL"):
        small_run("td3", resume=True)
    Path("run/checkpoints/step_40.pt").write_bytes(b"PK")
    with pytest.raises(error, match="step_40.pt is damaged"):
        small_run("td3", resume=True)


def test_changed_bounds_are_refused(monkeypatch):
    small_run("td3")
    monkeypatch.setattr(module("td3"), "action_limits", lambda space: ([-0.1], [0.1]))
    with pytest.raises(module("td3").UsageError, match="action bounds have changed"):
        small_run("td3", resume=True, steps=60)


def test_an_environment_that_does_not_replay_is_reported(monkeypatch, capsys):
    crash_at("td3", 30, monkeypatch, env_id="toy_envs:Unrepeatable-v0")
    assert small_run("td3", resume=True, env_id="toy_envs:Unrepeatable-v0")["steps"] == 40
    assert "did not replay" in capsys.readouterr().err
