"""Everyday faults lose no work, and none is trained on."""

import errno
import itertools
import json
import multiprocessing
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten

import faulty_envs
from tests.helpers.stopping import change_a_byte, crash_at, finish, timeless, wait_for
from tests.helpers.support import (
    ONLINE,
    ROOT,
    buffer_rows,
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
from toy_envs import Toy

FAULTY = {"env_id": "faulty_envs:Faulty-v0"}
long = pytest.mark.long


@pytest.mark.parametrize("file", ["step_30.pt", "buffer_30.pt"])
def test_a_damaged_newest_checkpoint_is_passed_over(file, monkeypatch, capsys):
    small_run("td3", run_dir="whole", save_freq=10)
    crash_at("td3", 35, monkeypatch, save_freq=10)
    assert {path.name for path in Path("run/checkpoints").glob("buffer*")} == {"buffer_20.pt", "buffer_30.pt"}
    change_a_byte(Path("run/checkpoints", file))
    small_run("td3", resume=True, save_freq=10)
    printed = capsys.readouterr().out
    assert f"{file} is damaged" in printed and "at step 20" in printed
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_a_changed_byte_is_caught_wherever_it_matters():
    """A zip file has bytes that nothing reads."""
    small_run("td3", steps=20, eval_freq=0)
    caught = 0
    for file in Path("run/checkpoints").glob("*.pt"):
        whole, truth = file.read_bytes(), tree_flatten(torch.load(file))
        for position in [
            *range(0, len(whole), 397),
            *range(len(whole) - 100, len(whole)),
        ]:  # The end says what it holds.
            file.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
            state = module("td3").read_state(file)
            if not state:
                caught += 1
                continue
            leaves, layout = tree_flatten(state)
            assert layout == truth[1] and all(map(np.array_equal, leaves, truth[0])), (file, position)
    assert caught > 10


@pytest.mark.parametrize("name", ["iql", "ppo"])
def test_without_a_buffer_too_it_goes_on_from_the_checkpoint_before_a_damaged_one(name, capsys):
    small_run(name, run_dir="whole", eval_freq=0)
    small_run(name, eval_freq=0)
    Path("run/checkpoints/step_40.pt").write_bytes(b"")
    small_run(name, resume=True, eval_freq=0)
    assert "step_40.pt is damaged" in capsys.readouterr().out and same_weights("run", "whole")


@pytest.mark.parametrize("name", ["td3", "ddpg"])
def test_a_lost_buffer_does_not_strand_the_weights(name, capsys):
    small_run(name, eval_freq=0)
    before = checkpoint()["agent"]
    for path in Path("run/checkpoints").glob("buffer_*"):
        path.unlink()
    small_run(name, resume=True, steps=50, eval_freq=0)
    assert "the replay buffer is lost. The weights go on" in capsys.readouterr().out
    torch.testing.assert_close(checkpoint()["agent"], before, rtol=0, atol=0)  # It first collects --learning-starts.
    small_run(name, resume=True, steps=70, eval_freq=0)
    after = checkpoint()["agent"]
    assert after["critic_optimizer.count"] == 30 + 20 and after["reward_scale"] == before["reward_scale"]


def test_the_environments_own_traceback_is_shown(monkeypatch, capsys):
    faulty_envs.plan("raise", 5)
    monkeypatch.setattr("sys.argv", ["td3.py", *flags(small_options("td3", **FAULTY))])
    with pytest.raises(SystemExit):
        module("td3").main()
    assert re.search(r'faulty_envs.py", line \d+, in step\n.*cable', capsys.readouterr().err)


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("gap, saved", [(1.0, 26), (0.0, 27)], ids=["later", "at once"])
def test_a_second_signal_of_any_kind_does_not_wait_unless_it_comes_with_the_first(first, gap, saved, monkeypatch):
    """A terminal that closes sends two at once."""
    script, clock, steps = module("td3"), [0.0], itertools.count(1)

    def pay(_):
        if next(steps) == 27:
            signal.raise_signal(first)
            clock[0] += gap
            signal.raise_signal(signal.SIGTERM)
        return 1.0

    monkeypatch.setattr(script, "time", SimpleNamespace(time=lambda: clock[0], strftime=time.strftime))
    with pytest.raises(script.Interrupted) as stop:
        script.train(script.Args(**small_options("td3", eval_freq=0)), env=lambda: Toy(pay=pay, ends_at=5))
    assert stop.value.args[0] == first and checkpoint()["step"] == saved


def test_a_folder_in_use_refuses_a_second_run(monkeypatch, capsys):
    crash_at("td3", 30, monkeypatch)
    with filelock.FileLock("run/.lock"):
        before = files("run")
        code, line = run_main("td3", flags(small_options("td3", resume=True)), monkeypatch, capsys)
        assert code == 2 and "another process" in line and line.endswith("delete run/.lock") and files("run") == before


@long
def test_a_live_run_refuses_a_second_process_and_its_lock_dies_with_it(monkeypatch, capsys):
    options = small_options("td3", **FAULTY)
    faulty_envs.plan("hang", 25)
    with launch("td3", options) as process:
        wait_for(Path("struck").exists, process)
        code, line = run_main("td3", flags(options | {"resume": True}), monkeypatch, capsys)
        process.kill()
    assert code == 2 and "another process" in line
    assert small_run("td3", resume=True, **FAULTY)["steps"] == 40


def test_td3_logs_the_same_after_a_stop_before_an_odd_step(monkeypatch):
    options = {"log_freq": 1, "save_freq": 14, "steps": 20}
    small_run("td3", run_dir="whole", **options)
    crash_at("td3", 16, monkeypatch, **options)
    small_run("td3", resume=True, **options)
    assert timeless("run") == timeless("whole") and log_rows()[15]["actor_loss"]


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize(
    "fault, said", [("raise", "the cable came loose"), ("exit", "SystemExit(0)"), ("nan", "reward is not finite")]
)
def test_a_failing_environment_loses_no_experience(name, fault, said, monkeypatch, capsys):
    options = FAULTY | {"save_freq": 0, "eval_freq": 0} | ({} if name == "ppo" else {"buffer_size": 100})
    small_run(name, run_dir="whole", **options)
    faulty_envs.plan(fault, 27 if name != "ppo" else 13)  # Each of PPO's two environments counts its own steps.
    code, line = run_main(name, flags(small_options(name, **options)), monkeypatch, capsys)
    assert code == 1 and said in line and "--resume" in line
    assert checkpoint()["step"] == (26 if name != "ppo" else 20)
    small_run(name, resume=True, **options)
    assert timeless("run")[:2] == timeless("whole")[:2] and len(log_rows()) == 4
    if name == "ppo":
        assert same_weights("run", "whole")
    else:
        ours, whole = buffer_rows(40), buffer_rows(40, "whole")
        assert len(ours) == 40 and np.isfinite(ours).all() and (ours[:26] == whole[:26]).all()


@pytest.mark.parametrize(
    "name, fault", [("iql", "raise"), ("iql", "nan"), ("iql", "exit"), ("td3", "nan"), ("ppo", "raise")]
)
def test_an_evaluation_that_fails_loses_no_update(name, fault, monkeypatch, capsys):
    options = FAULTY | {"save_freq": 0, "eval_episodes": 4}
    small_run(name, run_dir="whole", **options)
    faulty_envs.plan(fault, 22)  # In the first evaluation, at step 20.
    code, line = run_main(name, flags(small_options(name, **options)), monkeypatch, capsys)
    assert code == 1 and "environment" in line and checkpoint()["step"] == 20
    small_run(name, resume=True, **options)
    assert same_weights("run", "whole") and timeless("run")[-1] == timeless("whole")[-1]


def test_an_evaluation_that_fails_inside_a_rollout_skips_no_update(monkeypatch, capsys):
    """On a single environment, the evaluation that is due at step 20 starts after step 14."""
    options = FAULTY | {"save_freq": 0, "single_env": True}
    faulty_envs.plan("raise", 17)
    assert run_main("ppo", flags(small_options("ppo", **options)), monkeypatch, capsys)[0] == 1
    small_run("ppo", resume=True, **options)
    assert checkpoint()["agent"]["optimizer.count"] == 16


@long
@pytest.mark.parametrize(
    "name, at, saved, number",
    [("td3", 27, 26, signal.SIGINT), ("ppo", 13, 20, signal.SIGTERM), ("iql", 3, 40, signal.SIGHUP)],
)
def test_a_second_signal_saves_while_the_environment_hangs(name, at, saved, number):
    options = FAULTY | {"save_freq": 0, "eval_freq": 0}
    small_run(name, run_dir="whole", **options)
    faulty_envs.plan("hang", at)
    with launch(name, small_options(name, **options)) as process:
        wait_for(Path("struck").exists, process)
        for _ in range(2):
            time.sleep(1)  # Python misses a signal that comes just as it goes to sleep, and takes two at once for one.
            process.send_signal(number)
        finish(process, 128 + number)
    assert checkpoint()["step"] == saved
    assert small_run(name, resume=True, **options)["steps"] == 40


@long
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


@pytest.mark.parametrize("steps", [20, 30])
def test_fewer_steps_finish_the_run_there(steps, monkeypatch):
    name = "td3"
    small_run(name, run_dir="whole", steps=steps, eval_freq=0)
    crash_at(name, 35, monkeypatch, eval_freq=20)
    summary = small_run(name, resume=True, steps=steps, eval_freq=0)
    assert summary["steps"] == int(log_rows()[-1]["step"]) == steps and same_weights("run", "whole")
    assert summary["eval_return"] == json.loads(Path("whole/summary.json").read_text())["eval_return"]


@pytest.mark.parametrize("keep, kept", [(3, "buffer_35 buffer_40 step_30 step_35 step_40"), (1, "buffer_40 step_40")])
def test_keep_checkpoints_bounds_the_disk(keep, kept):
    small_run("td3", save_freq=5, keep_checkpoints=keep, eval_freq=0)
    assert sorted(path.stem for path in Path("run/checkpoints").glob("*.pt")) == kept.split()


def start_with(method, options):
    """`python ppo.py`, where processes start in this way by default."""
    Path("site").mkdir(exist_ok=True)
    Path("site/sitecustomize.py").write_text(f"import multiprocessing\nmultiprocessing.set_start_method({method!r})")
    paths = os.pathsep.join([str(Path("site").resolve()), str(ROOT / "tests" / "helpers")])
    return launch("ppo", options, {"PYTHONPATH": paths}, start_new_session=True)


@long
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_of_the_main_module_under_every_start_method(method):
    """The environment needs a process of its own, which a worker must be allowed to start."""
    options = small_options(
        "ppo", env_id="faulty_envs:WithChild-v0", workers=True, steps=3000, save_freq=0, eval_freq=0
    )
    small_run("ppo", **options | FAULTY | {"run_dir": "whole", "workers": False})
    with start_with(method, options) as process:
        wait_for(Path("run/training_log.csv").exists, process)
        os.killpg(process.pid, signal.SIGTERM)  # The whole group, as a scheduler does.
        finish(process, 143)
    assert 0 < checkpoint()["step"] < 2900

    faulty_envs.plan("nan", 30)
    with start_with(method, options | {"resume": True}) as process:
        errors = process.communicate(timeout=200)[1]
    assert process.returncode == 1 and "reward is not finite" in errors.splitlines()[-1]

    with start_with(method, options | {"resume": True}) as process:
        finish(process, 0)
    assert same_weights("run", "whole")


def test_workers_start_before_the_device_is_touched(monkeypatch):
    """A process that is forked after CUDA has started cannot use it."""
    ppo, running = module("ppo"), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: running.append(len(multiprocessing.active_children())))
    ppo.train(ppo.Args(**small_options("ppo", workers=True, device="auto", steps=10)))
    assert min(running) == 2 and not multiprocessing.active_children()


@pytest.mark.parametrize("name", ["iql", "td3", "ppo"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(name, monkeypatch, capsys):
    options = {"eval_freq": 0, "save_freq": 10}
    small_run(name, run_dir="whole", **options)

    def full(descriptor):
        if Path("run/checkpoints/step_20.pt").exists() and Path("run/checkpoints/.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        code, line = run_main(name, flags(small_options(name, **options)), monkeypatch, capsys)
    assert code == 1 and "No space" in line and checkpoint()["step"] == 20
    assert run_main(name, ["--resume", "--run-dir", "run"], monkeypatch, capsys)[0] == 0
    assert same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_a_worker_that_dies_during_the_update_costs_no_update_and_repeats_none(monkeypatch):
    ppo, options = module("ppo"), FAULTY | {"workers": True, "save_freq": 0, "eval_freq": 0}
    update = ppo.Agent.update

    def killing(agent, batch):
        if agent.optimizer.count == 9:  # Each rollout of 10 steps has 4 updates.
            (child := multiprocessing.active_children()[0]).kill()
            child.join()
        return update(agent, batch)

    monkeypatch.setattr(ppo.Agent, "update", killing)
    with pytest.raises(ppo.TrainingError, match="environment.* failed"):
        small_run("ppo", **options)
    assert (checkpoint()["step"], checkpoint()["agent"]["optimizer.count"]) == (30, 12)
    small_run("ppo", resume=True, **options)
    assert checkpoint()["agent"]["optimizer.count"] == 16


def test_a_damaged_args_json_is_written_again():
    small_run("td3", steps=20)
    Path("run/args.json").write_text("{")
    assert small_run("td3", resume=True)["steps"] == json.loads(Path("run/args.json").read_text())["steps"] == 40


@pytest.mark.parametrize("name", ["ppo", "td3"])
def test_from_python_one_environment_given_twice_is_refused(name):
    """Evaluation, or another copy, would reset it in the middle of a training episode."""
    script, one = module(name), gym.make("Pendulum-v1")
    with pytest.raises(script.UsageError, match="env= must make new"):
        script.train(script.Args(**small_options(name)), env=lambda: one)


def test_from_python_numbers_may_be_of_any_type():
    small_run("ppo", steps=4e1, env_id="Pendulum-v1", env_kwargs={"g": np.float32(3)})
    assert checkpoint()["step"] == 40 and float(checkpoint()["settings"]["env_kwargs"]["g"]) == 3
