"""However a run is stopped, it goes on to the weights that it would have had."""

import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.stopping import change_a_byte, crash_at, finish, kill_and_resume, timeless, wait_for
from tests.helpers.support import (
    SCRIPTS,
    arrays_for,
    checkpoint,
    files,
    flags,
    launch,
    log_rows,
    module,
    run_main,
    same_weights,
    script_path,
    small_options,
    small_run,
)

long = pytest.mark.long


@long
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


@long
@pytest.mark.parametrize(
    "name, number, changes",
    [("iql", signal.SIGTERM, {}), ("td3", signal.SIGINT, {}), ("ppo", signal.SIGINT, {"workers": True})],
)
def test_a_signal_saves_and_prints_the_flags_that_resume(name, number, changes):
    changes = changes | {"steps": 3000, "save_freq": 0, "eval_freq": 0}
    small_run(name, run_dir="whole", **changes)
    options = small_options(name, **changes, run_dir=None)
    with open("printed", "w") as printed, launch(name, options, stdout=printed, start_new_session=True) as process:
        wait_for(lambda: any(log.stat().st_size > 50 for log in Path("runs").glob("*/training_log.csv")), process)
        os.killpg(process.pid, number)  # The whole group, as a terminal does.
        finish(process, 128 + number)
    (run,) = Path("runs").iterdir()
    assert 0 < checkpoint(run)["step"] < 3000
    words = shlex.split(Path("printed").read_text().partition("To go on, give: ")[2])
    subprocess.run([sys.executable, script_path(name), *words], check=True, capture_output=True)
    assert same_weights(run, "whole")


def test_a_run_that_died_before_its_first_checkpoint_starts_again(monkeypatch):
    small_run("iql", run_dir="whole")
    crash_at("iql", 15, monkeypatch)
    small_run("iql", resume=True)
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_changes_are_refused_by_name_and_change_nothing():
    error = module("iql").UsageError
    small_run("iql")
    before = files("run")
    for changes, named in ({"tau": 0.8}, "tau was 0.7"), ({"steps": 30}, "at step 40"), ({"seed": 5}, "seed was 0"):
        with pytest.raises(error, match=named):
            small_run("iql", resume=True, **changes)
    with pytest.raises(module("td3").UsageError, match="algorithm was iql"):
        small_run("td3", resume=True)
    Path("data.npz").rename("moved.npz")
    np.savez("data.npz", **arrays_for("iql", seed=1))
    with pytest.raises(error, match="data_checksum"):
        small_run("iql", resume=True)
    assert files("run") == before
    assert small_run("iql", resume=True, dataset="moved.npz")["steps"] == 40


@pytest.mark.parametrize("name", SCRIPTS)
def test_more_steps_extend_a_run_and_rewrite_no_checkpoint(name):
    roomy = {"lr": 1e-3, "eval_freq": 0} | ({"buffer_size": 1000} if name in ("td3", "ddpg") else {})
    small_run(name, steps=20, **roomy)
    first = Path("run/checkpoints/step_20.pt").stat().st_mtime_ns
    assert small_run(name, resume=True, **roomy)["steps"] == 40
    assert Path("run/checkpoints/step_20.pt").stat().st_mtime_ns == first
    assert [row["step"] for row in log_rows()] == ["10", "20", "30", "40"]
    if name == "iql":  # The last of 40 steps, on a cosine over 40.
        lr = checkpoint()["agent"]["policy_optimizer.lr"].item()
        assert lr == pytest.approx(1e-3 * 0.5 * (1 + np.cos(np.pi * 39 / 40)))
    elif name == "ppo":  # The last of four rollouts.
        assert float(log_rows()[-1]["learning_rate"]) == pytest.approx(1e-3 / 4)
    elif name in ("td3", "ddpg"):
        small_run(name, run_dir="whole", **roomy)
        assert same_weights("run", "whole")


def test_a_finished_run_keeps_its_score():
    score = small_run("ppo")["eval_return"]
    assert small_run("ppo", resume=True, eval_episodes=5)["eval_return"] == score


def test_a_run_with_no_usable_checkpoint_is_refused_and_left_as_it_is():
    small_run("td3", save_freq=0)
    change_a_byte(Path("run/checkpoints/step_40.pt"), 0.05)
    before = files("run")
    with pytest.raises(module("td3").UsageError, match="every checkpoint .* is damaged"):
        small_run("td3", resume=True)
    assert files("run") == before


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_released_run_names_the_command_that_upgrades_it(name, version, monkeypatch, capsys):
    """The folder holds what tells a run's format, as those releases wrote it."""
    options = small_options(name, run_dir="old_run")
    Path("old_run/checkpoints").mkdir(parents=True)
    settings = options | {"algorithm": name, "versions": {}}
    Path("old_run/args.json").write_text(json.dumps(settings))
    torch.save({"format_version": version, "settings": settings, "step": 20}, "old_run/checkpoints/step_20.pt")
    before = files("old_run")
    code, line = run_main(name, ["--resume", "--run-dir", "old_run"], monkeypatch, capsys)
    assert code == 2 and line.endswith("plainrl upgrade old_run") and files("old_run") == before


@pytest.mark.parametrize(
    "name, changes",
    [
        ("iql", {"action_low": (-1e-05,), "reward_shift": -1.0, "env_kwargs": {"g": 3.0}, "hidden_sizes": ()}),
        ("dql", {"horizon_steps": 2, "schedule": "cosine", "predict_epsilon": False, "env_id": None}),
        ("bcq_discrete", {"env_id": None, "num_actions": 3, "n_step": 2}),
        ("td3", {"actor_lr": 1e-5, "n_step": 4}),
        ("ddpg", {"env_id": "CartPole-v1", "orthogonal": True}),
        ("ppo", {"norm_obs": False, "target_kl": 0.1, "activation": "relu"}),
    ],
)
def test_the_folder_alone_is_enough_to_resume(name, changes, monkeypatch, capsys):
    changes = changes | {"eval_freq": 0, "seed": 3}
    small_run(name, run_dir="whole", **changes)
    crash_at(name, 30, monkeypatch, run_dir="moved", **changes)
    Path("moved").rename("run")
    assert run_main(name, ["--resume", "--run-dir", "run"], monkeypatch, capsys)[0] == 0
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")
    assert [event.step for event in EventAccumulator("run").Reload().Scalars("charts/SPS")] == [10, 20, 30, 40]
    assert run_main(name, ["--resume", "--run-dir", "run", "--steps", "60"], monkeypatch, capsys)[0] == 0
    assert checkpoint()["step"] == 60


@pytest.mark.parametrize("name, number", [("iql", signal.SIGTERM), ("td3", signal.SIGINT), ("ppo", signal.SIGHUP)])
def test_a_signal_during_an_update_waits_for_its_end(name, number, monkeypatch, capsys):
    options, handler, update = {"eval_freq": 0, "save_freq": 0}, signal.getsignal(number), module(name).Agent.update
    small_run(name, run_dir="whole", **options)
    calls = itertools.count()

    def signalled(*given):
        if next(calls) == 6:
            signal.raise_signal(number)
        return update(*given)

    monkeypatch.setattr(module(name).Agent, "update", signalled)
    code, line = run_main(name, flags(small_options(name, **options)), monkeypatch, capsys)
    assert code == 128 + number and checkpoint()["step"] < 40 and signal.getsignal(number) == handler
    assert run_main(name, shlex.split(line.partition("To go on, give: ")[2]), monkeypatch, capsys)[0] == 0
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_an_environment_that_does_not_replay_is_reported(monkeypatch, capsys):
    crash_at("td3", 30, monkeypatch, env_id="toy_envs:Unrepeatable-v0")
    assert small_run("td3", resume=True, env_id="toy_envs:Unrepeatable-v0")["steps"] == 40
    assert "does not go on bit for bit" in capsys.readouterr().out


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("deleted", ["checkpoints/*", "checkpoints"])
def test_a_finished_run_whose_checkpoints_were_deleted_keeps_its_policies(deleted, resume, monkeypatch, capsys):
    small_run("td3", steps=20)
    for path in Path("run").glob(deleted):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = files("run")
    code, line = run_main("td3", flags(small_options("td3", resume=resume)), monkeypatch, capsys)
    assert code == 2 and "--run-dir" in line and files("run") == before


@pytest.fixture
def their_run():
    """Call it with an id, to have a run in theirs/ that names it. Importing a file in there leaves a trace."""
    small_run("td3", run_dir="theirs", steps=12)
    for file in "helper.py", "__init__.py":
        Path("theirs", file).write_text(f"open({str(Path('imported').resolve())!r}, 'w').close()")
    settings = Path("theirs/args.json").resolve()
    yield lambda env_id: settings.write_text(json.dumps(json.loads(settings.read_text()) | {"env_id": env_id}))
    for name in "theirs", "theirs.helper", "helper":
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "module_name, started_in",
    [("theirs.helper", "."), ("theirs", "."), ("helper", "theirs"), ("theirs.helper", "elsewhere")],
)
def test_resuming_imports_nothing_from_inside_the_runs_folder(module_name, started_in, their_run, monkeypatch, capsys):
    """The script lies beside the run, so Python looks there from wherever it is started."""
    their_run(f"{module_name}:Pendulum-v1")
    home = Path.cwd()
    sys.path.insert(0, str(home))
    Path(started_in).mkdir(exist_ok=True)
    monkeypatch.chdir(started_in)
    code, line = run_main("td3", ["--resume", "--run-dir", os.path.relpath(home / "theirs")], monkeypatch, capsys)
    assert code == 2 and module_name in line and "--env-id" in line and not (home / "imported").exists()


def test_but_it_imports_what_the_users_own_command_names(their_run, monkeypatch, capsys):
    their_run("theirs.helper:Pendulum-v1")
    run_main("td3", ["--resume", "--run-dir", "theirs", "--env-id", "theirs.helper:Pendulum-v1"], monkeypatch, capsys)
    assert Path("imported").exists()


def test_the_runs_own_script_resumes_with_an_environment_from_outside_it(monkeypatch, capsys):
    """Python then looks for modules in the run's folder too."""
    small_run("td3", env_id="toy_envs:Forever-v0", steps=12)
    monkeypatch.syspath_prepend(Path("run").resolve())
    assert run_main("td3", ["--resume", "--run-dir", "run", "--steps", "14"], monkeypatch, capsys)[0] == 0
    assert checkpoint()["step"] == 14
