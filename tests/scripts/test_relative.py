"""Actions that are target positions, and what else a converted log tells the scripts."""

import json
from dataclasses import replace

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
    small_options,
)

LOG = arm.record(30)
JOINTS = ("shoulder", "elbow", "wrist")


def train(name, arrays=LOG, **changes):
    options = small_options(name, dataset=None, env_id=None, steps=10) | changes
    return module(name).train(module(name).Args(**options), data=arrays)


def test_a_step_is_mapped_around_its_position_and_stays_within_the_limits():
    relative = {"to": [1, -1], "low": [[-0.1, 0.0]], "high": [[0.3, 4.0]], "stated": [[True, True]] * 2}
    spaces = replace(box_spaces(iql, 2), low=[-1.0, 0.0], high=[1.0, 4.0], relative=relative)
    scale, obs = iql.ActionScale(spaces), torch.tensor([[7.0, 0.5], [np.inf, 0.9]])
    unit = scale.to_unit(torch.tensor([[0.7, 1], [0.8, 4]]), obs)
    np.testing.assert_allclose(unit, [[0.5, -0.5], [-1, 1]], atol=1e-6)
    np.testing.assert_allclose(scale.from_unit(torch.tensor([[0.5, -0.5], [1, 1]]), obs), [[0.7, 1], [1, 4]], atol=1e-6)

    # From outside, it goes into stated bounds at once, but into the log's range by steps.
    guessed = iql.ActionScale(replace(spaces, relative=relative | {"stated": [[True, True], [False, False]]}))
    targets = [each.from_unit(torch.zeros(1, 2), torch.tensor([[0.0, 2.0]]))[0, 0].item() for each in (scale, guessed)]
    assert targets == pytest.approx([1.0, 1.9])


def test_a_chunk_starts_from_the_newest_observation_and_never_leaps():
    """The targets lead by 1, and rise by 1 and then by 2."""
    obs = np.float32([[0], [1], [3], [10], [11]])
    arrays = {"obs": obs, "actions": obs + 1, "rewards": obs, "terminated": np.array([0, 0, 1, 0, 1])}
    train("dql", arrays, relative_to=("0",), horizon_steps=2, action_low=(-99,), action_high=(99,), steps=1)
    found = dql.Spaces(**checkpoint()["spaces"])
    steps = {name: found.relative[name] for name in ("to", "low", "high", "change")}
    assert steps == {"to": [0], "low": [[1], [1]], "high": [[1], [3]], "change": [2]}
    found.relative["high"][1] = [9.0]
    history = torch.tensor([[[50.0], [5.0]]])
    assert dql.ActionScale(found).from_unit(torch.ones(1, 2, 1), history).flatten().tolist() == [6, 8]


@pytest.mark.parametrize(
    "name, changes, limit",
    [("iql", {}, 0.06), ("iql", {"max_step": (0.02,)}, 0.02), ("dql", {"horizon_steps": 3, "cond_steps": 2}, 0.06)],
)
def test_the_policy_gives_absolute_targets_near_the_position(name, changes, limit):
    train(name, relative_to=("shoulder", "1", "none"), lr=0.05, **changes)
    obs = np.random.default_rng(0).uniform(-1.2, 1.2, (500, 6)).astype("f")
    actions = policy()(np.stack([-obs, obs], 1))[:, 0] if name == "dql" else policy()(obs)
    steps = np.abs(actions - obs[:, :3]).max(0)
    assert limit / 2 < steps[:2].max() <= limit + 1e-6 and steps[2] > 0.5
    inside = np.abs(obs[:, :3]).max(1) < 0.8
    assert (actions[inside] >= LOG["actions"].min(0)).all() and (actions[inside] <= LOG["actions"].max(0)).all()


def test_the_exported_file_gives_such_targets_and_names_its_columns(real_export):
    summary, obs = train("iql", relative_to=JOINTS), LOG["observations"]
    assert np.abs(policy()(obs) - obs[:, :3]).max() <= arm.STEP + 1e-6
    assert policy_json()["obs_names"] == summary["obs_names"] == arm.OBS_NAMES
    assert policy_json()["action_names"] == summary["action_names"] == LOG["action_names"].tolist()


@pytest.mark.parametrize(
    "options, said",
    [
        ({"relative_to": ("0",)}, "--relative-to 3 words"),
        ({"relative_to": ("0", "1", "knee")}, "shoulder, elbow"),
        ({"relative_to": ("0", "1", "6")}, "--relative-to"),
        ({"relative_to": JOINTS, "max_step": (0.1, 0.1)}, "--max-step one value each, or 3"),
    ],
)
def test_wrong_flags_are_named(options, said):
    with pytest.raises(iql.UsageError, match=said):
        train("iql", **options)


def test_a_longest_step_needs_targets():
    with pytest.raises(iql.UsageError, match="--max-step.*--relative-to"):
        train("iql", bandit(np.arange(9.0), np.arange(9.0)), max_step=(0.1,))


def test_joined_actions_leave_the_policy_as_their_columns():
    table, ids = [[0, 5], [1, 5], [1, 7]], np.arange(90) % 3
    notes = {"plainrl": np.array(json.dumps({"action_table": table}))}
    summary = learn("bcq_discrete", bandit(ids, ids * 0.1, np.eye(3)[ids]) | notes, steps=100)
    assert policy()(np.eye(3)).tolist() == table and summary["action_table"] == table


@pytest.mark.parametrize("name", ["iql", "dql"])
def test_targets_are_found_with_one_line_that_gives_the_flag(name, capsys):
    """The gripper's command equals an observation too, and is no target."""
    gripper = (np.arange(len(LOG["actions"])) // 9 % 2)[:, None]
    arrays = {key: LOG[key] for key in ("rewards", "terminations", "truncations")}
    arrays |= {"obs": np.hstack([gripper, LOG["observations"]]), "actions": np.hstack([LOG["actions"], gripper])}
    train(name, arrays, run_dir="found")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "--relative-to" in line]
    assert line.endswith("--relative-to 1 2 3 none")
    train(name, arrays, run_dir="named", relative_to=("1", "2", "3", "none"))
    assert same_weights("found", "named") and checkpoint("found")["spaces"]["relative"]["to"] == [1, 2, 3, -1]


@pytest.mark.parametrize("name", ["iql", "dql"])
@pytest.mark.parametrize("arrays, words", [(LOG, ("none",)), (random_arrays(), ())], ids=["none", "no targets"])
def test_a_single_none_switches_that_off_and_other_actions_are_left_alone(name, arrays, words, capsys):
    train(name, arrays, relative_to=words, steps=1)
    assert checkpoint()["spaces"]["relative"] is None and "--relative-to" not in capsys.readouterr().out


def steps_learnt(name, arrays, **changes):
    train(name, arrays, steps=1, **changes)
    return np.array([checkpoint()["spaces"]["relative"][side][0] for side in ("low", "high")])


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
    arrays = {"obs": angles[:-1], "actions": targets, "rewards": targets, "timeouts": np.arange(6000) % 500 == 499}
    assert steps_learnt(name, arrays).ravel().tolist() == pytest.approx([0, 0.1], abs=1e-3)


@pytest.mark.parametrize("name, changes", [("iql", {}), ("dql", {}), ("dql", {"horizon_steps": 2})])
@pytest.mark.parametrize("speed", [10, 100])
def test_nor_does_a_joint_that_wraps(name, changes, speed):
    """Its encoder counts to 4,095, and then starts again."""
    ticks = np.cumsum(speed + np.random.default_rng(0).integers(-2, 3, 601)) % 4096
    arrays = {"obs": ticks[:-1], "actions": ticks[1:], "rewards": np.ones(600), "timeouts": np.arange(600) % 100 == 99}
    assert steps_learnt(name, arrays, **changes).ravel().tolist() == [speed - 2, speed + 2]
