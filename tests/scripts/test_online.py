"""Pitfalls that the online scripts share."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.helpers.editing import edited, run
from tests.helpers.support import (
    ONLINE,
    learn,
    log_rows,
    module,
    policy,
    small_options,
    small_run,
    trained_agent,
    unscaled,
)
from toy_envs import HIGH, LOW, PEAK, Toy

every_script = pytest.mark.parametrize("name", ONLINE)


def quick_for(*quick):
    """Every script, with the others left to the long tests."""
    return pytest.mark.parametrize(
        "name", [pytest.param(x, marks=[pytest.mark.long] * (x not in quick)) for x in ONLINE]
    )


def learn_in(name, env, steps, **options):
    if name == "ppo":
        options = {"steps": 8 * steps, "num_steps": 64, "update_epochs": 6, "lr": 0.01} | options
    else:
        options = {"steps": steps, "learning_starts": 200, "target_update_rate": 0.5} | options
    return learn(name, env_id=f"toy_envs:{env}-v0", **options)


@quick_for("td3", "ppo")
@pytest.mark.parametrize("env, value", [("Forever", 10), ("BothFlags", 1)])
def test_a_time_limit_is_bootstrapped_through_and_a_terminal_is_not(name, env, value):
    raw = unscaled(name) | ({"lr": 0.02} if name == "ppo" else {})
    summary = learn_in(name, env, 700 if value == 10 else 400, gamma=0.9, **raw)
    learnt = trained_agent(name).state_value(torch.zeros(1, 1)).item() if name == "ppo" else summary["q_mean"]
    assert learnt == pytest.approx(value, rel=0.05)


@quick_for("ppo")
def test_it_learns_what_depends_on_the_observation(name):
    """Ignoring the observation earns -1.5 at best with Box actions, and 2.5 of 5 with Discrete ones."""
    assert learn_in(name, "Target", 800, gamma=0.5, eval_episodes=20)["eval_return"] > -0.5
    assert learn_in(name, "Side", 600, gamma=0.5, eval_episodes=20, run_dir="discrete")["eval_return"] > 4.5


@quick_for("td3")
def test_bounds_that_are_not_centred_on_zero(name):
    """The environment itself checks that every action is in bounds and a float64."""
    learn_in(name, "OffCenter", 900)
    assert (np.abs(policy()([[0]])[0] - PEAK) / (HIGH - LOW)).max() < 0.1


@quick_for("ddpg", "ppo")
def test_ids_may_start_below_zero(name):
    learn_in(name, "FromMinusOne", 350)
    assert policy()([[0]]).tolist() == [-1]


def test_only_ppo_takes_multidiscrete_actions():
    learn_in("ppo", "Multi", 300)
    assert policy()([[0]]).tolist() == [[2, 0]]
    for name in "td3", "ddpg", "iql", "dql", "bcq_discrete":
        with pytest.raises(module(name).UsageError, match="MultiDiscrete"):
            small_run(name, env_id="toy_envs:Multi-v0")


@pytest.mark.parametrize("env, bounds", [("Unbounded", "-inf.*finite limits"), ("HugeBounds", "-3.4.*finite limits")])
def test_only_ppo_takes_infinite_bounds(env, bounds):
    for name in "td3", "ddpg":
        with pytest.raises(module(name).UsageError, match=bounds):
            small_run(name, env_id=f"toy_envs:{env}-v0")
    assert small_run("ppo", env_id=f"toy_envs:{env}-v0")["eval_return"] == 5


@every_script
def test_dict_observations_train(name):
    assert small_run(name, env_id="toy_envs:Keys-v0")["eval_return"] == 5
    assert policy()([[0.5, 0, 1, 2, -2]]).shape == (1, 1)


@every_script
def test_it_says_which_observations_it_ignores(name, capsys):
    """They are the speed and the one-hot mode. A script says this once in a process, so a copy is run."""
    run(edited(name), env_id="toy_envs:Keys-v0")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "Ignoring" in line]
    assert line.endswith("[0 1 2]")


@pytest.mark.parametrize("name", ["td3", "ddpg"])
def test_it_says_when_the_rewards_scale_is_zero(name, capsys):
    script = edited(name)
    for reward in 1.0, 0.0:
        script.train(
            script.Args(**small_options(name, run_dir=None)), env=partial(Toy, pay=lambda _, r=reward: r, ends_at=3)
        )
        assert capsys.readouterr().out.count("scale is 0. --no-norm-reward") == (reward == 0)


@every_script
def test_episodes_are_logged_with_their_true_length_and_raw_return(name):
    small_run(name, env_id="toy_envs:Counter-v0")
    assert {(row["episodic_length"], row["episodic_return"]) for row in log_rows()} == {("3.0", "3.0")}
