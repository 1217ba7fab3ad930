"""Environments as people have them: one real machine, an old API, options, a function with no registration."""

import gc
import json
import math
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import iql
import ppo
from faulty_envs import Faulty
from tests.helpers.stopping import crash_at
from tests.helpers.support import (
    OFFLINE,
    ONLINE,
    SCRIPTS,
    TINY,
    arrays_for,
    bandit,
    flags,
    learn,
    log_rows,
    module,
    run_main,
    same_weights,
    small_options,
    small_run,
)
from toy_envs import Toy

MACHINE = {"env_id": "faulty_envs:Machine-v0", "single_env": True}


@pytest.mark.parametrize(
    "name, options",
    [
        ("td3", {"steps": 700, "learning_starts": 200, "gamma": 0.5}),
        pytest.param("ppo", {"steps": 4096, "num_steps": 64}, marks=pytest.mark.long),
    ],
)
def test_learning_on_a_machine_that_opens_once(name, options):
    """Doing nothing earns -1.8 an episode."""
    assert learn(name, **MACHINE, **options | {"eval_freq": 512, "eval_episodes": 10})["eval_return"] > -0.8
    episodes = re.findall(r"[TE]\.*", Path("notes").read_text())
    training = [episode for episode in episodes if episode.startswith("T.")]
    assert {len(episode) for episode in training[:-1]} == {7} and sum(map(len, training)) > options["steps"]
    assert len([row for row in log_rows() if row["eval_return"]]) == math.ceil(options["steps"] / 512)
    assert not Path("port").exists()


@pytest.mark.parametrize("name", ONLINE)
def test_a_machine_is_closed_on_every_exit_and_replays_nothing(name, monkeypatch, capsys):
    words = flags(small_options(name, **MACHINE | {"single_env": False}))
    code, line = run_main(name, words, monkeypatch, capsys)
    gc.collect()  # As the process's exit would.
    assert code == 2 and "--single-env" in line and not Path("port").exists() and not Path("run").exists()

    Path("unplugged").touch()
    assert run_main(name, flags(small_options(name, **MACHINE, run_dir="failed")), monkeypatch, capsys)[0] == 1
    assert not Path("port").exists()
    Path("unplugged").unlink()

    crash_at(name, 30, monkeypatch, **MACHINE, eval_freq=0)
    assert not Path("port").exists()
    small_run(name, resume=True, **MACHINE, eval_freq=0)
    assert Path("notes").read_text().partition("E")[0].count(".") == 20


@pytest.mark.parametrize("name", ["ppo", "td3", "iql", "bcq_discrete"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_of_the_old_api_fails_at_once_or_loses_no_update(name, wrapped):
    class Old(Faulty):
        def step(self, action):
            return self.observe(), 1.0, False, {}

    def env():
        made = Old(discrete=name == "bcq_discrete")
        return gym.wrappers.TimeLimit(made, 5) if wrapped else made

    script = module(name)
    with pytest.raises(script.TrainingError, match="environment.*expected 5, got 4"):
        script.train(script.Args(**small_options(name, env_id=None, save_freq=0)), env=env)
    saved = [path.name for path in Path("run").glob("checkpoints/step_*")]
    assert saved == (["step_20.pt"] if name in OFFLINE else [])


@pytest.mark.parametrize("first_bad", [0, 4])
@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_nan_from_reset_blames_the_environment_and_is_never_trained_on(name, first_bad):
    class Blind(Faulty):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)[0] * (np.nan if self.resets > first_bad else 1), {}

    script, options = module(name), small_options(name, env_id=None, eval_freq=0)
    with pytest.raises((script.UsageError, script.TrainingError), match="environment"):
        script.train(script.Args(**options), env=lambda: gym.wrappers.TimeLimit(Blind(discrete=True), 5))
    assert all(torch.load(path)["rows"].isfinite().all() for path in Path("run").glob("checkpoints/buffer*"))


@pytest.mark.parametrize("name", ["td3", "ppo"])
@pytest.mark.parametrize("env", ["BrokenSensor", "BrokenReward"])
def test_bad_numbers_stop_at_the_environments_door(name, env):
    with pytest.raises(module(name).TrainingError, match="environment.* failed.*(observation|reward) is not finite"):
        small_run(name, env_id=f"toy_envs:{env}-v0")


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_an_action_that_is_not_finite_never_reaches_the_machine(name):
    script = module(name)
    with pytest.raises(script.UsageError, match="action is not finite"):
        script.open_env(script.Args(env_id="toy_envs:Forever-v0"), None).step(np.array([np.nan]))


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_members_have_the_order_of_their_space_and_ids_are_one_hot_from_their_start(name):
    def after_a_step(env):
        made = module(name).open_env(module(name).Args(env_id=f"toy_envs:{env}-v0"), None)
        return made.step(np.zeros(1))[0].tolist()

    assert after_a_step("Keys") == after_a_step("OtherOrder") == [0.5, 0, 1, 1, -1]
    assert after_a_step("Cell") == [0, 1, 0, 0]


@pytest.mark.parametrize("name", ["td3", "ppo"])
@pytest.mark.parametrize("env, said", [("LostKey", "speed"), ("Integers", "Discrete or floats")])
def test_spaces_that_do_not_fit_are_named(name, env, said):
    with pytest.raises((module(name).UsageError, module(name).TrainingError), match=said):
        small_run(name, env_id=f"toy_envs:{env}-v0")


def test_a_missing_simulator_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ppo.UsageError, match=r"pip install .gymnasium\[mujoco\]"):
        small_run("ppo", env_id="Hopper-v5")


def scores(env, episodes):
    summary = iql.train(iql.Args(**TINY | {"steps": 1, "eval_episodes": episodes}), bandit([0, 1], [0, 1]), env)
    return {name: value for name, value in summary.items() if name.startswith("eval_")}


def test_evaluation_reports_raw_returns_over_the_same_seeded_episodes():
    class Countdown(Toy):
        def reset(self, *, seed=None, options=None):
            self.ends_at = seed % 2 * 2 + 1
            return super().reset(seed=seed)

    assert scores(lambda: Countdown(pay=lambda _: 10), 4) == {
        "eval_return": 20,
        "eval_return_std": 10,
        "eval_length": 2,
    }


@pytest.mark.parametrize("name", SCRIPTS)
def test_arrays_and_a_function_train_twice_like_a_file_and_an_id(name):
    discrete, script = name == "bcq_discrete", module(name)
    small_run(name, env_id=f"faulty_envs:Faulty{'Choice' * discrete}-v0", run_dir="whole", eval_freq=0)
    options, given = small_options(name, run_dir=None, eval_freq=0), {}
    if name in OFFLINE:
        options, given = options | {"dataset": None, "env_id": None}, {"data": arrays_for(name)}
    for _ in range(1 + (name in ("iql", "ppo"))):
        summary = script.train(script.Args(**options), **given, env=lambda: gym.wrappers.TimeLimit(Faulty(discrete), 7))
        assert same_weights(summary["run_dir"], "whole")
        assert json.loads(Path(summary["run_dir"], "args.json").read_text())["env_id"] is None


@pytest.mark.parametrize("name", ["iql", "ppo"])
def test_env_kwargs_reach_every_instance_and_stay_with_the_run(name, monkeypatch, capsys):
    words = flags(small_options(name, env_id="Pendulum-v1", eval_freq=0))
    assert run_main(name, [*words, "--env-kwargs", '{"max_episode_steps": 3}'], monkeypatch, capsys)[0] == 0
    assert float(log_rows()[-1]["eval_length"]) == float(log_rows()[-1].get("episodic_length", 3)) == 3
    code, line = run_main(name, [*words, "--resume"], monkeypatch, capsys)
    assert code == 0
    code, line = run_main(name, [*words, "--resume", "--env-kwargs", "{}"], monkeypatch, capsys)
    assert code == 2 and "env_kwargs was" in line
    for text, said in ('{"gravy": 3}', "gravy"), ("[3]", "--env-kwargs"):
        code, line = run_main(name, [*words, "--run-dir", "other", "--env-kwargs", text], monkeypatch, capsys)
        assert code == 2 and said in line and not Path("other").exists()


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_success_is_the_share_of_episodes_that_end_in_it(key):
    class Judged(Toy):
        def step(self, action):
            return *super().step(action)[:4], {key: self.t == 2 and self.np_random_seed % 4 == 0}

    assert scores(lambda: Judged(ends_at=2), 8)["eval_success"] == 0.25


@pytest.mark.long
@pytest.mark.parametrize("ends_at, length", [(10_500, 10_500), (None, 30_000)])
def test_a_long_episode_is_played_out_and_an_endless_one_is_cut(ends_at, length):
    assert scores(lambda: Toy(ends_at=ends_at), 1)["eval_length"] == length


def test_a_run_on_a_single_environment_resumes_with_the_same_command():
    small_run("ppo", **MACHINE, steps=20)
    assert small_run("ppo", **MACHINE, resume=True)["steps"] == 40
