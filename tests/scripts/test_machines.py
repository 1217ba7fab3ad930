"""Environments as people have them: one real machine, an old API, options, a function with no registration."""

import json
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import iql
import ppo
from faulty_envs import Faulty
from tests.helpers.support import (
    OFFLINE,
    ONLINE,
    SCRIPTS,
    arrays_for,
    flags,
    learn,
    log_rows,
    module,
    run_main,
    same_weights,
    small_options,
    small_run,
)
from tests.scripts.test_resume import crash_at
from toy_envs import Toy

pytestmark = pytest.mark.usefixtures("without_export")
MACHINE = {"env_id": "faulty_envs:Machine-v0", "single_env": True}


@pytest.mark.parametrize(
    "name, options",
    [("td3", {"steps": 700, "learning_starts": 200, "gamma": 0.5}), ("ppo", {"steps": 4096, "num_steps": 64})],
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
    assert code == 2 and "--single-env" in line and not Path("port").exists() and not Path("run").exists()

    Path("unplugged").touch()
    assert run_main(name, flags(small_options(name, **MACHINE, run_dir="failed")), monkeypatch, capsys)[0] == 1
    assert not Path("port").exists()
    Path("unplugged").unlink()

    crash_at(name, 30, monkeypatch, **MACHINE, eval_freq=0)
    assert not Path("port").exists()
    small_run(name, resume=True, **MACHINE, eval_freq=0)
    assert Path("notes").read_text().partition("E")[0].count(".") == 20


@pytest.mark.parametrize("name", ["ppo", "td3", "iql"])
@pytest.mark.parametrize("result", [lambda o: (o, 1.0, False, {}), lambda o: (o, np.ones(2), False, False, {})])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_that_breaks_the_api_is_named(name, result, wrapped):
    class Old(Faulty):
        def step(self, action):
            return result(self.observe())

    script, options = module(name), small_options(name, env_id=None)
    with pytest.raises(script.UsageError, match="five values"):
        script.train(script.Args(**options), env=lambda: gym.wrappers.TimeLimit(Old(), 5) if wrapped else Old())
    assert Path("run/checkpoints/step_20.pt").exists() if name in OFFLINE else not Path("run").exists()


@pytest.mark.parametrize("first_bad, error", [(0, "UsageError"), (4, "TrainingError")])
def test_nan_from_reset_blames_the_environment(first_bad, error):
    class Blind(Faulty):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)[0] * (np.nan if self.resets > first_bad else 1), {}

    script = module("td3")
    with pytest.raises(getattr(script, error), match="environment.* reset"):
        script.train(script.Args(**small_options("td3")), env=lambda: gym.wrappers.TimeLimit(Blind(), 5))


@pytest.mark.parametrize("name", SCRIPTS)
def test_arrays_and_a_function_train_twice_like_a_file_and_an_id(name):
    discrete, script = name == "bcq_discrete", module(name)
    small_run(name, env_id=f"faulty_envs:Faulty{'Choice' * discrete}-v0", run_dir="whole", eval_freq=0)
    options, given = small_options(name, run_dir=None, eval_freq=0), {}
    if name in OFFLINE:
        options, given = options | {"dataset": None, "env_id": None}, {"data": arrays_for(name)}
    for _ in range(1 if name == "dql" else 2):
        summary = script.train(script.Args(**options), **given, env=lambda: gym.wrappers.TimeLimit(Faulty(discrete), 7))
        assert same_weights(summary["run_dir"], "whole")
        assert json.loads(Path(summary["run_dir"], "args.json").read_text())["env_id"] is None


@pytest.mark.parametrize("name", ["iql", "ppo"])
def test_env_kwargs_reach_every_instance_and_stay_with_the_run(name, monkeypatch, capsys):
    words = flags(small_options(name, env_id="Pendulum-v1", eval_freq=0))
    assert run_main(name, [*words, "--env-kwargs", '{"max_episode_steps": 3}'], monkeypatch, capsys)[0] == 0
    assert float(log_rows()[-1]["eval_length"]) == float(log_rows()[-1].get("episodic_length", 3)) == 3
    code, line = run_main(name, [*words, "--resume"], monkeypatch, capsys)
    assert code == 2 and "--env-kwargs was" in line
    for text, said in ('{"gravy": 3}', "gravy"), ("{g: 3}", "not JSON"), ("[3]", "name its values"):
        code, line = run_main(name, [*words, "--run-dir", "other", "--env-kwargs", text], monkeypatch, capsys)
        assert code == 2 and said in line and not Path("other").exists()


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_success_is_the_share_of_episodes_that_end_in_it(key):
    class Judged(Toy):
        def step(self, action):
            return *super().step(action)[:4], {key: self.t == 2 and self.np_random_seed % 4 == 0}

    env = iql.make_env(lambda: Judged(ends_at=2))
    assert iql.evaluate(lambda obs: obs, env, 8)["eval_success"] == 0.25


def test_an_environment_that_cuts_its_own_long_episodes_is_played_out(capsys):
    class Game(Toy):
        def step(self, action):
            self.t += 1
            return np.zeros(1, "f"), 1.0, False, self.t == 10_500, {}

    assert iql.evaluate(lambda obs: obs, iql.make_env(Game), 1)["eval_length"] == 10_500
    assert not capsys.readouterr().err


def test_an_atari_id_names_the_prefix(monkeypatch):
    monkeypatch.delitem(gym.registry, "ALE/Pong-v5", raising=False)  # An earlier test may have imported ale_py.
    with pytest.raises(ppo.UsageError, match="ale_py:"):
        ppo.make_env("ALE/Pong-v5")
