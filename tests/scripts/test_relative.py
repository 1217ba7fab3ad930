"""Actions that are target positions or switches, and what else a converted log tells the scripts."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import dql
import iql
from benchmarks.studies import arm
from tests.helpers.support import (
    bandit,
    box_spaces,
    checkpoint,
    learn,
    module,
    policy,
    policy_json,
    random_arrays,
    same_weights,
    set_output,
    small_options,
    trained_agent,
)

LOG = arm.record(30)
JOINTS = ("0", "1", "2")


def train(name, arrays=LOG, **changes):
    options = small_options(name, dataset=None, env_id=None, steps=10) | changes
    return module(name).train(module(name).Args(**options), data=arrays)


def in_order(obs, actions, episode=100):
    """A log whose episodes are cut off. The last observation is only a next one."""
    cuts = np.arange(len(actions)) % episode == episode - 1
    arrays = {"states": obs[:-1], "actions": actions, "rewards": np.ones(len(actions)), "next_states": obs[1:]}
    return arrays | {"terminations": cuts & False, "truncations": cuts}


def test_a_step_is_mapped_around_its_position_and_stays_within_the_limits():
    low, high = [-1.0, 0.0], [1.0, 4.0]
    relative = {"relative_to": [1, -1], "slope": [1.0, 0.0], "learnt_low": [-0.1, 0.0], "learnt_high": [0.3, 4.0]}
    spaces = replace(box_spaces(iql, 2, 2), low=low, high=high, stated=[low, high], **relative)
    scale, obs = iql.ActionScale(spaces), torch.tensor([[7.0, 0.5], [np.inf, 0.9]])
    unit = scale.to_unit(torch.tensor([[0.7, 1], [0.8, 4]]), obs)
    np.testing.assert_allclose(unit, [[0.5, -0.5], [-1, 1]], atol=1e-6)
    np.testing.assert_allclose(scale.from_unit(torch.tensor([[0.5, -0.5], [1, 1]]), obs), [[0.7, 1], [1, 4]], atol=1e-6)


@pytest.mark.parametrize("name", ["iql", "dql"])
def test_from_outside_it_goes_into_stated_limits_at_once_but_into_the_logs_range_by_steps(name):
    far = np.float32([[9, 0, 0, 0, 0, 0]])
    train(name, run_dir="guessed", steps=1)
    assert policy("guessed")(far)[0, 0] == pytest.approx(9 - arm.STEP, abs=1e-5)
    train(name, run_dir="stated", steps=1, action_low=(-2.0,), action_high=(2.0,))
    assert policy("stated")(far)[0, 0] == 2


def test_a_chunk_starts_from_the_newest_observation_and_never_leaps():
    """The targets lead by 1, and rise by 1 and then by 2."""
    obs = np.float32([[0], [1], [3], [10], [11]])
    arrays = {"states": obs, "actions": obs + 1, "rewards": obs, "next_states": np.roll(obs, -1)}
    arrays["dones"] = np.array([0, 0, 1, 0, 1])
    train("dql", arrays, relative_to=("0",), horizon_steps=2, action_low=(-99,), action_high=(99,), steps=1)
    found = dql.Spaces(**checkpoint()["spaces"])
    assert (found.learnt_low, found.learnt_high, found.max_change) == ([[1], [1]], [[1], [3]], [2])
    found.learnt_high[1] = [9.0]
    history = torch.tensor([[[50.0], [5.0]]])
    assert dql.ActionScale(found).from_unit(torch.ones(1, 2, 1), history).flatten().tolist() == [6, 8]


@pytest.mark.parametrize(
    "name, changes, limit",
    [("iql", {}, 0.06), ("iql", {"max_step": (0.02,)}, 0.02), ("dql", {"horizon_steps": 3, "cond_steps": 2}, 0.06)],
)
def test_the_policy_gives_absolute_targets_near_the_position(name, changes, limit):
    train(name, relative_to=("0", "1", "none"), lr=0.05, **changes)
    obs = np.random.default_rng(0).uniform(-1.2, 1.2, (500, 6)).astype("f")
    actions = policy()(np.stack([-obs, obs], 1))[:, 0] if name == "dql" else policy()(obs)
    steps = np.abs(actions - obs[:, :3]).max(0)
    assert limit / 2 < steps[:2].max() <= limit + 1e-6 and steps[2] > 0.5
    inside = np.abs(obs[:, :3]).max(1) < 0.8
    assert (actions[inside] >= LOG["actions"].min(0)).all() and (actions[inside] <= LOG["actions"].max(0)).all()


def test_the_exported_file_gives_such_targets_and_names_its_columns(real_export):
    summary, obs = train("iql", relative_to=JOINTS, dataset=str(Path("arm.npz").resolve())), LOG["observations"]
    assert policy_json()["settings"]["dataset"] == "arm.npz"  # Its folder is nobody else's business.
    assert np.abs(policy()(obs) - obs[:, :3]).max() <= arm.STEP + 1e-6
    assert policy_json()["obs_names"] == summary["obs_names"] == arm.OBS_NAMES
    assert policy_json()["action_names"] == summary["action_names"] == LOG["action_names"].tolist()


@pytest.mark.parametrize(
    "options, said",
    [
        ({"relative_to": ("0", "1")}, "one value, or 3"),
        ({"relative_to": ("0", "1", "knee")}, "--relative-to indices below 6.*plainrl iql"),
        ({"relative_to": ("0", "1", "6")}, "--relative-to"),
        ({"relative_to": ("0",)}, "for each of the 3 actions"),
        ({"relative_to": JOINTS, "max_step": (0.1, 0.1)}, r"one value, or 3, not \(0.1, 0.1\)"),
    ],
)
def test_wrong_flags_are_named(options, said):
    with pytest.raises(iql.UsageError, match=said):
        train("iql", **options)


def test_a_joint_that_barely_moves_keeps_to_the_longest_step():
    """Its sensor's noise would halve a fitted slope."""
    rng = np.random.default_rng(0)
    angle = 1 + rng.uniform(-0.01, 0.01, (401, 1))
    log = in_order(angle + rng.normal(0, 0.007, angle.shape), angle[:-1])
    train("iql", log, relative_to=("0",), max_step=(0.05,), steps=1)
    assert policy()(np.float32([[0.5]]))[0, 0] == pytest.approx(0.55, abs=0.01)


def test_limits_that_leave_out_most_of_the_log_are_pointed_out(capsys):
    train("iql", action_low=(-0.01,), action_high=(0.01,), steps=1)
    assert "clipping most logged actions" in capsys.readouterr().out


def test_a_longest_step_needs_targets():
    with pytest.raises(iql.UsageError, match="--max-step.*--relative-to"):
        train("iql", bandit(np.arange(9.0), np.arange(9.0)), max_step=(0.1,))


def test_joined_actions_leave_the_policy_as_their_columns():
    table, ids = [[0, 5], [1, 5], [1, 7]], np.arange(90) % 3
    notes = {"plainrl": np.array(json.dumps({"action_table": table}))}
    summary = learn("bcq_discrete", bandit(ids, ids * 0.1, np.eye(3)[ids]) | notes, steps=100)
    assert policy()(np.eye(3)).tolist() == table and summary["action_table"] == table


@pytest.mark.parametrize("name", ["iql", "dql"])
def test_targets_are_found_and_said(name, capsys):
    """The gripper's command equals an observation too, and is no target."""
    gripper = (np.arange(len(LOG["actions"])) // 9 % 2)[:, None]
    gripper = gripper + np.random.default_rng(0).normal(0, 1e-3, gripper.shape)  # So it is no switch either.
    arrays = LOG | {key: np.hstack([gripper, LOG[key]]) for key in ("observations", "next_observations")}
    arrays["actions"] = np.hstack([LOG["actions"], gripper])
    train(name, arrays, run_dir="found")
    said = [line for line in capsys.readouterr().out.splitlines() if "a target position" in line]
    assert said == [f"Action {index} is a target position for observation {index + 1}." for index in range(3)]
    train(name, arrays, run_dir="named", relative_to=("1", "2", "3", "none"))
    assert same_weights("found", "named") and checkpoint("found")["spaces"]["relative_to"] == [1, 2, 3, -1]


@pytest.mark.parametrize("name", ["iql", "dql"])
@pytest.mark.parametrize("arrays, words", [(LOG, ("none",)), (random_arrays(), ())], ids=["none", "no targets"])
def test_a_single_none_switches_that_off_and_other_actions_are_left_alone(name, arrays, words):
    train(name, arrays, relative_to=words, steps=1)
    assert set(checkpoint()["spaces"]["relative_to"]) == {-1}


def steps_learnt(name, arrays, **changes):
    train(name, arrays, steps=1, **changes)
    spaces = checkpoint()["spaces"]
    return np.array([np.atleast_2d(spaces[side])[0] for side in ("learnt_low", "learnt_high")])  # A chunk's first.


@pytest.mark.parametrize("name", ["iql", "dql"])
def test_a_stray_leap_does_not_set_the_range_of_a_step(name):
    actions = LOG["actions"].copy()
    actions[40, 1] += 0.5
    assert np.abs(steps_learnt(name, LOG | {"actions": actions})).max() == pytest.approx(arm.STEP, abs=1e-6)


@pytest.mark.parametrize("name", ["iql", "dql"])
def test_but_a_joint_that_seldom_moves_keeps_its_step(name):
    """It turns by 0.1 in 3 of every 500 rows, and otherwise holds, with a sensor's noise. One target is a glitch."""
    moves = 0.1 * np.isin(np.arange(6001) % 500, (100, 101, 102))
    angles = np.cumsum(moves) + np.random.default_rng(0).normal(0, 1e-4, 6001)
    targets = angles[1:] + 2.0 * (np.arange(6000) == 40)
    arrays = in_order(angles, targets, episode=500)
    assert steps_learnt(name, arrays).ravel().tolist() == pytest.approx([0, 0.1], abs=1e-3)


@pytest.mark.parametrize("name, changes", [("iql", {}), ("dql", {}), ("dql", {"horizon_steps": 2})])
@pytest.mark.parametrize("speed", [10, 100])
def test_nor_does_a_joint_that_wraps(name, changes, speed):
    """Its encoder counts to 4,095, and then starts again."""
    ticks = np.cumsum(speed + np.random.default_rng(0).integers(-2, 3, 601)) % 4096
    arrays = in_order(ticks, ticks[1:])
    assert steps_learnt(name, arrays, **changes).ravel().tolist() == [speed - 2, speed + 2]


@pytest.mark.parametrize("name, changes", [("iql", {}), ("dql", {}), ("dql", {"horizon_steps": 2})])
@pytest.mark.parametrize(
    "per_radian, zero", [(652.0, 2048.0), (-57.3, 0.0), (1.0, 30.0)], ids=["ticks", "turned", "zero"]
)
def test_a_target_in_other_units_than_its_joint_is_found_and_stays_near_it(name, changes, per_radian, zero):
    train(name, LOG | {"actions": per_radian * LOG["actions"] + zero}, lr=0.05, **changes)
    assert checkpoint()["spaces"]["relative_to"] == [0, 1, 2]
    obs = LOG["observations"]
    radians = (policy()(obs).reshape(len(obs), -1, 3)[:, 0] - zero) / per_radian
    assert np.abs(radians - obs[:, :3]).max() < 2 * arm.STEP


@pytest.mark.parametrize("name", ["iql", "dql"])
def test_a_slope_of_about_one_is_one_so_that_the_longest_step_holds_far_away(name):
    train(name, LOG | {"actions": 0.95 * LOG["actions"]}, max_step=(0.1,), action_low=(-99.0,), action_high=(99.0,))
    assert checkpoint()["spaces"]["slope"] == [1, 1, 1]
    assert np.abs(policy()(np.full((1, 6), 50.0)) - 50).max() <= 0.1 + 1e-5


@pytest.mark.parametrize("share, column", [(0.25, 1), (0.45, -1)])
def test_an_action_is_a_target_only_if_the_rest_is_under_a_third_of_its_spread(share, column):
    obs, rest = np.split(np.random.default_rng(0).normal(size=(1000, 3)), [2], axis=1)
    train("iql", bandit(7 * (np.sqrt(1 - share**2) * obs[:, 1:] + share * rest), np.ones(1000), obs), steps=1)
    assert checkpoint()["spaces"]["relative_to"] == [column]


@pytest.mark.parametrize(
    "name, changes", [("iql", {}), ("dql", {}), ("dql", {"horizon_steps": 3}), ("fql", {}), ("rebrac", {})]
)
@pytest.mark.parametrize("limits", [{}, {"action_low": (-5.0,), "action_high": (5.0,)}], ids=["guessed", "wider"])
def test_a_switch_gets_only_its_two_logged_values_and_a_dial_any(name, changes, limits):
    """The switch is drawn at random, so the best fit lies half-way."""
    rng = np.random.default_rng(0)
    switch, dial = rng.choice(np.float32([0.01, 0.04]), 200), rng.choice([0.01, 0.02, 0.04], 200)
    train(name, in_order(rng.normal(size=(201, 2)), np.c_[switch, dial]), **changes, **limits)
    actions = policy()(10 * rng.normal(size=(300, 2))).reshape(-1, 2)
    assert set(actions[:, 0]) == set(switch) and len(set(actions[:, 1])) > 10


def test_a_switch_takes_a_side_even_at_an_output_of_exactly_zero():
    train("iql", bandit(np.resize([-1.0, 1.0], 10), np.ones(10)), steps=1)
    agent = trained_agent("iql")
    set_output(agent.policy.net[-1], 0.0)
    assert agent.policy(torch.zeros(1, 1)).abs() == 1
    assert agent.sample(torch.zeros(100, 1), min_std=0.5).unique().tolist() == [-1, 1]
