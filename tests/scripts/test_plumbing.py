"""The helpers that the scripts share, tested once."""

import copy
import math
import sys

import numpy as np
import pytest
import torch

import iql
import ppo


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.05])
def test_adam_is_torchs_adam(max_grad_norm):
    torch.manual_seed(0)
    ours = iql.mlp(3, [8], 2)
    theirs = copy.deepcopy(ours)
    optimizer = iql.Adam(ours.parameters(), 0.01, max_grad_norm, eps=1e-5)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for x in torch.randn(30, 5, 3):
        optimizer.minimize(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or math.inf)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


def test_bounds_map_each_dimension_and_never_round_outwards():
    bounds = iql.ActionBounds([0.0, -1.606, 5.0, -math.inf], [0.05, 3.142, 5.0, 2.0])
    np.testing.assert_allclose(bounds.to_unit(torch.tensor([0.0125, 3.142, 5.0, 0.5])), [-0.5, 1, 0, 0.5], atol=1e-6)
    low, high = (bounds.from_unit(torch.full((4,), side)).tolist() for side in (-9.0, 9.0))
    assert 0.05 - 1e-8 < high[0] <= 0.05 and -1.606 <= low[1] < -1.606 + 1e-6
    assert (low[2], high[2], low[3], high[3]) == (5, 5, -9, 2)


def test_dict_observations_have_one_order_and_a_missing_key_is_named():
    for name in "Keys", "OtherOrder":
        env = ppo.make_env(f"toy_envs:{name}-v0")
        assert env.step([0.0])[0].tolist() == [1, -1, 0, 1, 0.5]
    assert [part["key"] for part in env.spaces.obs_parts] == ["obs/angle", "obs/mode", "obs/speed"]
    with pytest.raises(ppo.UsageError, match="lack obs/speed"):
        ppo.make_env("toy_envs:LostKey-v0")


def test_an_unsupported_observation_is_refused():
    with pytest.raises(ppo.UsageError, match="is a Text"):
        ppo.make_env("toy_envs:Words-v0")


def test_a_box_of_integers_is_refused():
    with pytest.raises(ppo.UsageError, match="Box of integers"):
        ppo.make_env("toy_envs:Integers-v0")


@pytest.mark.parametrize(
    "env, action, message",
    [
        ("BrokenSensor", 0, "observation is not finite on step 3"),
        ("BrokenReward", 0, "reward"),
        ("Forever", math.nan, "chose"),
    ],
)
def test_bad_numbers_stop_at_the_environments_door(env, action, message):
    env = ppo.make_env(f"toy_envs:{env}-v0")
    with pytest.raises(ppo.TrainingError, match=message):
        for _ in range(3):
            env.step([action])


def test_a_half_bounded_action_starts_at_its_bound():
    assert ppo.ActionBounds([10.0], [math.inf]).from_unit(torch.tensor([0.5])) == 10.5


def test_a_discrete_observation_is_one_hot_from_its_start():
    assert ppo.make_env("toy_envs:Cell-v0").step([0.0])[0].tolist() == [0, 1, 0, 0]


def test_evaluation_reports_raw_returns_and_the_normalised_score():
    result = iql.evaluate(lambda obs: torch.zeros(1, 1), iql.make_env("toy_envs:Forever-v0"), 3, (1.0, 21.0))
    assert result == {"eval_return": 5, "eval_return_std": 0, "eval_length": 5, "eval_score": 20}


def test_evaluation_ends_where_the_environment_never_does(capsys):
    env = iql.make_env("toy_envs:Forever-v0")
    env.env, env.time_limit = env.unwrapped, None
    assert iql.evaluate(lambda obs: torch.zeros(1, 1), env, 1)["eval_length"] == 10_000
    assert "no time limit" in capsys.readouterr().err


def test_a_missing_simulator_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(iql.UsageError, match=r"pip install .gymnasium\[mujoco\]"):
        iql.make_env("Hopper-v5")
