"""Everyday faults lose no work, and none is trained on."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import faulty_envs
from tests.helpers.support import (
    ONLINE,
    SCRIPTS,
    checkpoint,
    files,
    flags,
    launch,
    log_rows,
    module,
    run_main,
    same_weights,
    small_options,
    small_run,
)
from tests.scripts.test_resume import crash_at, timeless, wait_for

pytestmark = pytest.mark.usefixtures("without_export")
FAULTY = {"env_id": "faulty_envs:Faulty-v0"}
long = pytest.mark.long


def change_a_byte(path, share=0.5):
    content = bytearray(Path(path).read_bytes())
    content[int(share * (len(content) - 1))] ^= 0x10
    Path(path).write_bytes(content)


def finish(process, code):
    try:
        errors = process.communicate(timeout=200)[1]
    finally:
        process.kill()
    assert process.returncode == code and "Traceback" not in errors, errors
    return errors


@pytest.mark.parametrize("file", ["step_30.pt", "buffer_30.npy"])
def test_a_damaged_newest_checkpoint_is_set_aside(file, monkeypatch, capsys):
    small_run("td3", run_dir="whole", save_freq=10)
    crash_at("td3", 35, monkeypatch, save_freq=10)
    assert {path.name for path in Path("run/checkpoints").glob("buffer*")} == {"buffer_20.npy", "buffer_30.npy"}
    change_a_byte(Path("run/checkpoints", file))
    small_run("td3", resume=True, save_freq=10)
    output = capsys.readouterr()
    assert "set aside" in output.err and "at step 20" in output.out
    assert Path("run/checkpoints/step_30.pt.damaged").exists()
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_a_changed_byte_is_caught_wherever_it_is():
    small_run("td3", steps=20, eval_freq=0)
    for path in Path("run/checkpoints").iterdir():
        whole = path.read_bytes()
        assert module("td3")._intact(path)
        for position in [*range(0, len(whole), 97), *range(len(whole) - 8, len(whole))]:
            path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
            seal = len(whole) - 24 <= position < len(whole) - 8  # Its own words hold no data.
            assert seal or not module("td3")._intact(path), (path, position)


def test_a_live_run_refuses_a_second_process_and_its_lock_dies_with_it(monkeypatch, capsys):
    options = small_options("td3", **FAULTY)
    faulty_envs.plan("hang", 25)
    with launch("td3", options) as process:
        wait_for(Path("struck").exists, process)
        before = files("run")
        code, line = run_main("td3", flags(options | {"resume": True}), monkeypatch, capsys)
        assert code == 2 and "another process" in line and files("run") == before
        process.kill()
    assert small_run("td3", resume=True, **FAULTY)["steps"] == 40


def test_td3_logs_the_same_after_a_stop_before_an_odd_step(monkeypatch):
    options = {"log_freq": 1, "save_freq": 14, "steps": 20}
    small_run("td3", run_dir="whole", **options)
    crash_at("td3", 16, monkeypatch, **options)
    small_run("td3", resume=True, **options)
    assert timeless("run") == timeless("whole") and log_rows()[14]["actor_loss"]


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize("fault, said", [("raise", r"faulty_envs.py:"), ("nan", "environment's reward")])
def test_a_failing_environment_loses_no_whole_step(name, fault, said, monkeypatch, capsys):
    options = FAULTY | {"save_freq": 0, "eval_freq": 0}
    small_run(name, run_dir="whole", **options)
    faulty_envs.plan(fault, 27 if name != "ppo" else 13)  # Each of PPO's two environments counts its own steps.
    code, line = run_main(name, flags(small_options(name, **options)), monkeypatch, capsys)
    assert code == 1 and said in line
    assert checkpoint()["step"] == (26 if name != "ppo" else 20)
    small_run(name, resume=True, **options)
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


@pytest.mark.parametrize("name", ["iql", "td3"])
def test_an_evaluation_that_fails_is_made_up_for(name, monkeypatch, capsys):
    options = FAULTY | {"save_freq": 0, "eval_episodes": 4}
    small_run(name, run_dir="whole", **options)
    faulty_envs.plan("raise", 22)  # In the first evaluation, at step 20.
    assert run_main(name, flags(small_options(name, **options)), monkeypatch, capsys)[0] == 1
    assert checkpoint()["step"] == 20
    small_run(name, resume=True, **options)
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


@pytest.mark.parametrize(
    "name, at, signals, saved",
    [
        ("td3", 27, [signal.SIGINT, signal.SIGINT], 26),
        pytest.param("ddpg", 27, [signal.SIGTERM], 26, marks=long),
        pytest.param("ppo", 13, [signal.SIGHUP], 20, marks=long),
        pytest.param("iql", 3, [signal.SIGTERM], 40, marks=long),  # Inside the evaluation.
    ],
)
def test_a_signal_saves_while_the_environment_hangs(name, at, signals, saved):
    options = FAULTY | {"save_freq": 0, "eval_freq": 0}
    small_run(name, run_dir="whole", **options)
    faulty_envs.plan("hang", at)
    with launch(name, small_options(name, **options)) as process:
        wait_for(Path("struck").exists, process)
        for number in signals:
            time.sleep(1)  # Python misses a signal that comes just as it goes to sleep, and takes two at once for one.
            process.send_signal(number)
        errors = finish(process, 128 + signals[0])
    assert ("Press Ctrl-C again" in errors) == (signal.SIGINT in signals)
    assert checkpoint()["step"] == saved
    small_run(name, resume=True, **options)
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_a_dropped_connection_saves():
    """The terminal goes first, and then comes SIGHUP."""
    options = {"steps": 100_000, "log_freq": 1, "eval_freq": 0, "save_freq": 0}
    with launch("iql", small_options("iql", **options), stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.stdout.close()
        rows = len(log_rows())
        wait_for(lambda: len(log_rows()) > rows + 5, process)
        process.send_signal(signal.SIGHUP)
        assert process.wait(200) == 129 and "Traceback" not in process.stderr.read()
    assert checkpoint()["step"] > rows


@pytest.mark.parametrize("name", ["bcq_discrete", "td3"])
@pytest.mark.parametrize("steps", [20, 30])
def test_fewer_steps_finish_the_run_there(name, steps, monkeypatch):
    small_run(name, run_dir="whole", steps=steps, eval_freq=0)
    crash_at(name, 25, monkeypatch, eval_freq=0)
    summary = small_run(name, resume=True, steps=steps, eval_freq=0)
    assert summary["steps"] == steps and same_weights("run", "whole")
    assert summary["eval_return"] == json.loads(Path("whole/summary.json").read_text())["eval_return"]


def test_keep_checkpoints_bounds_the_disk():
    small_run("td3", save_freq=5, keep_checkpoints=3, eval_freq=0)
    kept = sorted(path.stem for path in Path("run/checkpoints").iterdir())
    assert kept == ["buffer_35", "buffer_40", "step_30", "step_35", "step_40"]


def start_with(method, options):
    """As a user's program would, with its environment registered in the main module."""
    Path("main.py").write_text(
        "import multiprocessing, gymnasium, faulty_envs, ppo\n"
        "if __name__ == '__main__':\n"
        "    class Mine(faulty_envs.WithChild): pass\n"
        "    gymnasium.register('Mine-v0', Mine, max_episode_steps=7)\n"
        f"    multiprocessing.set_start_method({method!r})\n"
        "    ppo.main()\n"
    )
    return launch(Path("main").resolve(), options, start_new_session=True)


@long
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_under_every_start_method(method):
    options = small_options("ppo", env_id="Mine-v0", workers=True, steps=3000, save_freq=0, eval_freq=0)
    small_run("ppo", **options | FAULTY | {"run_dir": "whole", "workers": False})
    with start_with(method, options) as process:
        log = Path("run/training_log.csv")
        wait_for(lambda: log.exists() and log.read_text().count("\n") > 1, process)  # A row below the header.
        os.killpg(process.pid, signal.SIGTERM)
        finish(process, 143)
    stopped = checkpoint()["step"]
    assert 0 < stopped < 2900

    faulty_envs.plan("nan", 30)
    with start_with(method, options | {"resume": True}) as process:
        assert "reward is not finite" in finish(process, 1)
    faulty_envs.plan("hang", 30)
    with start_with(method, options | {"resume": True}) as process:
        wait_for(Path("struck").exists, process)
        os.killpg(process.pid, signal.SIGTERM)
        finish(process, 143)
    assert checkpoint()["step"] > stopped

    with start_with(method, options | {"resume": True}) as process:
        finish(process, 0)
    assert same_weights("run", "whole")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_full_disk_leaves_the_last_checkpoint_whole(name, monkeypatch, capsys):
    options = {"eval_freq": 0, "save_freq": 10}
    crash_at(name, 25, monkeypatch, **options)
    before = files("run/checkpoints")

    def full(descriptor):
        if "checkpoints" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    code, line = run_main(name, flags(small_options(name, resume=True, **options)), monkeypatch, capsys)
    assert code == 1 and "No space" in line and files("run/checkpoints") == before


def test_a_worker_that_dies_during_the_update_costs_no_update_and_repeats_none(monkeypatch, capfd):
    ppo, options = module("ppo"), FAULTY | {"workers": True, "save_freq": 0, "eval_freq": 0}
    update = ppo.Agent.update

    def killing(agent, batch):
        if agent.optimizer.count == 9:  # Each rollout of 10 steps has 4 updates.
            (child := multiprocessing.active_children()[0]).kill()
            child.join()
        return update(agent, batch)

    monkeypatch.setattr(ppo.Agent, "update", killing)
    with pytest.raises(ppo.TrainingError, match="process died"):
        small_run("ppo", **options)
    assert (checkpoint()["step"], checkpoint()["agent"]["optimizer.count"]) == (30, 12)
    small_run("ppo", resume=True, **options)
    assert checkpoint()["agent"]["optimizer.count"] == 16
    assert "not bit for bit" in capfd.readouterr().err  # The worker says it.


def test_a_damaged_args_json_is_written_again():
    small_run("td3", steps=20)
    Path("run/args.json").write_text("{")
    assert small_run("td3", resume=True)["steps"] == json.loads(Path("run/args.json").read_text())["steps"] == 40


def test_from_python_a_shared_environment_is_refused_and_numbers_may_be_of_any_type():
    ppo, one = module("ppo"), gym.make("Pendulum-v1")
    with pytest.raises(ppo.UsageError, match="same environment twice.*single_env"):
        ppo.train(ppo.Args(**small_options("ppo")), env=lambda: one)
    small_run("ppo", steps=4e1, env_id="Pendulum-v1", env_kwargs={"g": np.float32(3)})
    assert checkpoint()["step"] == 40 and checkpoint()["settings"]["env_kwargs"] == {"g": 3.0}
