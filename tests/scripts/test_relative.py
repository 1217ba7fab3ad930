"""Actions relative to the present position, and what else a converted log tells the scripts."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import dql
import iql
from benchmarks import arm
from tests.helpers.support import OFFLINE, arrays_for, bandit, checkpoint, learn, module, policy, small_options

LOG = arm.record(30)
JOINTS = ("shoulder", "elbow", "wrist")


def spaces(script=iql, arrays=LOG, **options):
    args = script.Args(**options)
    return script._box_spaces(args, script.load_data(args, arrays)[0])


def train(name, **changes):
    options = small_options(name, dataset=None, env_id=None, steps=10) | changes
    return module(name).train(module(name).Args(**options), data=LOG)


def test_a_step_is_mapped_around_its_position_and_stays_within_the_limits():
    relative = {"to": [1, None], "low": [[-0.1, 0.0]], "high": [[0.3, 4.0]], "change": [0.3, 9.0]}
    relative["stated"] = [[True, True]] * 2
    scale = iql._ActionScale(iql.Spaces([], [-1.0, 0.0], [1.0, 4.0], relative=relative))
    obs = torch.tensor([[7.0, 0.5], [np.inf, 0.9]])
    np.testing.assert_allclose(
        scale.to_unit(torch.tensor([[0.7, 1], [0.8, 4]]), obs), [[0.5, -0.5], [-1, 1]], atol=1e-6
    )
    np.testing.assert_allclose(scale.from_unit(torch.tensor([[0.5, -0.5], [1, 1]]), obs), [[0.7, 1], [1, 4]], atol=1e-6)
    outside, guessed = (
        torch.tensor([[0.0, 2.0]]),
        iql.Spaces([], [-1.0, 0.0], [1.0, 4.0], relative=relative | {"stated": [[True, True], [False, False]]}),
    )
    targets = [each.from_unit(torch.zeros(1, 2), outside)[0, 0].item() for each in (scale, iql._ActionScale(guessed))]
    assert targets == pytest.approx([1.0, 1.9])
    with pytest.raises(AssertionError, match="raw observation"):
        scale.to_unit(obs)


def test_a_chunk_starts_from_the_newest_observation_and_never_leaps():
    """The targets lead by 1, and rise by 1 and then by 2."""
    obs = np.float32([[0], [1], [3], [10], [11]])
    arrays = {"obs": obs, "actions": obs + 1, "rewards": obs, "terminated": np.array([0, 0, 1, 0, 1])}
    found = spaces(dql, arrays, relative_to=("0",), horizon_steps=2, action_low=(-99,), action_high=(99,))
    assert found.relative == {
        "to": [0],
        "low": [[1], [1]],
        "high": [[1], [3]],
        "change": [2],
        "stated": [[True], [True]],
    }
    found.relative["high"][1] = [9.0]
    history = torch.tensor([[[50.0], [5.0]]])
    assert dql._ActionScale(found).from_unit(torch.ones(1, 2, 1), history).flatten().tolist() == [6, 8]


@pytest.mark.parametrize(
    "name, changes, limit",
    [("iql", {}, 0.06), ("iql", {"max_step": (0.02,)}, 0.02), ("dql", {"horizon_steps": 3, "cond_steps": 2}, 0.06)],
)
def test_the_exported_policy_gives_absolute_targets_near_the_position(name, changes, limit):
    summary = train(name, relative_to=("shoulder", "1", "none"), lr=0.05, **changes)
    obs = np.random.default_rng(0).uniform(-1.2, 1.2, (500, 6)).astype("f")
    actions = policy()(np.stack([-obs, obs], 1))[:, 0] if name == "dql" else policy()(obs)
    steps = np.abs(actions - obs[:, :3]).max(0)
    assert limit / 2 < steps[:2].max() <= limit + 1e-6 and steps[2] > 0.5
    inside = np.abs(obs[:, :3]).max(1) < 0.8
    assert (actions[inside] >= LOG["actions"].min(0)).all() and (actions[inside] <= LOG["actions"].max(0)).all()
    with zipfile.ZipFile("run/policy.pt2") as file:
        about = json.loads(file.read(next(name for name in file.namelist() if name.endswith("policy.json"))))
    assert about["obs_names"] == summary["obs_names"] == arm.OBS_NAMES
    assert about["action_names"] == summary["action_names"] == LOG["action_names"].tolist()


def test_targets_that_follow_an_observation_get_the_flag_to_add(capsys):
    gripper = np.repeat([0.0, 1.0], len(LOG["actions"]))[::2, None]
    arrays = {name: LOG[name] for name in ("rewards", "terminations", "truncations")}
    arrays |= {"obs": np.hstack([gripper, LOG["observations"]]), "actions": np.hstack([LOG["actions"], gripper])}
    for given, words in (LOG, "shoulder elbow wrist"), (arrays, "1 2 3 none"), (arrays_for("iql"), None):
        spaces(arrays=given)
        said = capsys.readouterr().err
        assert f"--relative-to {words}\n" in said if words else "--relative-to" not in said


@pytest.mark.parametrize(
    "options, said",
    [
        ({"relative_to": ("0",)}, "give 3"),
        ({"relative_to": ("0", "1", "knee")}, "knee.*shoulder, elbow"),
        ({"relative_to": ("0", "1", "6")}, "below 6"),
        ({"relative_to": ("none",) * 3}, "throughout"),
        ({"max_step": (0.1,)}, "add --relative-to"),
        ({"relative_to": JOINTS, "max_step": (0.1, 0.1)}, "one, or all 3"),
    ],
)
def test_wrong_flags_are_named(options, said):
    with pytest.raises(iql.UsageError, match=said):
        spaces(**options)


def test_a_stray_leap_and_a_wrong_column_get_a_warning(capsys):
    actions = LOG["actions"].copy()
    actions[40, 1] += 1
    spaces(arrays=LOG | {"actions": actions}, relative_to=("shoulder", "elbow", "shoulder_goal"))
    said = capsys.readouterr().err
    assert "row 40 steps by" in said and "wrist_target lies far from observation shoulder_goal" in said


def test_dql_warns_when_its_policy_has_left_the_log(capsys, without_export):
    train("dql", relative_to=JOINTS, lr=0.1, eta=100.0, env_id=arm.ENV_ID)
    assert "has left the logged actions" in capsys.readouterr().err
    dql.train(dql.Args(**small_options("dql", run_dir="wide", steps=10)))
    assert "has left" not in capsys.readouterr().err


@pytest.mark.parametrize("name", OFFLINE)
def test_a_log_without_rewards_is_cloned(name, capsys, without_export):
    script = module(name)
    arrays = arrays_for(name) | {"rewards": np.zeros(120), "plainrl": np.array('{"no_rewards": true}')}
    script.train(script.Args(**small_options(name, dataset=None, eval_freq=0)), data=arrays)
    output = capsys.readouterr()
    assert "so this is cloning" in output.out and "every reward" not in output.err
    assert script._CLONING.items() <= checkpoint()["settings"].items()


def test_joined_actions_leave_policy_pt2_as_their_columns():
    table, ids = [[0, 5], [1, 5], [1, 7]], np.arange(90) % 3
    notes = {"plainrl": np.array(json.dumps({"action_table": table}))}
    learn("bcq_discrete", bandit(ids, ids * 0.1, np.eye(3)[ids]) | notes, steps=100)
    assert policy()(np.eye(3)).tolist() == table
    assert json.loads(Path("run/summary.json").read_text())["action_table"] == table
