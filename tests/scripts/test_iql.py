import math

import numpy as np
import pytest
import torch

import iql
from tests.helpers.support import (
    bandit,
    box_spaces,
    checkpoint,
    learn,
    log_rows,
    policy,
    set_output,
    small_run,
    two_modes,
)


def test_one_update_by_hand():
    """Adam's first step moves a bias by exactly the learning rate, so V goes from 1 to 1.5 before the others use it."""
    agent = iql.Agent(iql.Args(hidden_sizes=(), lr=0.5, beta=2.0, gamma=0.9, target_update_rate=0.1), box_spaces(iql))
    set_output(agent.value[-1], 1.0)
    set_output(agent.policy.net[-1], 0.0)
    for net, q in zip([*agent.target_critics.nets, *agent.critics.nets], [2.0, 3.0, 0.0, 1.0], strict=True):
        set_output(net[-1], q)
    zeros = torch.zeros(2, 1)
    metrics = agent.update(iql.Log(zeros, zeros, torch.ones(2), zeros, torch.tensor([0.0, 1.0]), None))
    assert {name: value.mean().item() for name, value in metrics.items()} == pytest.approx(
        {
            "v_loss": 0.7,
            "q_loss": (2.35**2 + 1.35**2 + 1 + 0) / 2,  # The targets are 1 + 0.9 * 1.5, and 1.
            "policy_loss": math.e * 0.5 * math.log(2 * math.pi),
            "v_mean": 1,
            "q_mean": 0,
            "advantage_mean": 0.5,
            "exp_advantage_mean": math.e,
        },
        rel=1e-4,
    )
    assert agent.target_critics.nets[0][-1].bias.item() == pytest.approx(0.9 * 2 + 0.1 * 0.5, rel=1e-4)


@pytest.mark.parametrize("tau", [pytest.param(0.5, marks=pytest.mark.long), 0.9])
def test_v_is_the_expectile_and_the_policy_takes_the_better_action(tau):
    arrays = bandit(two_modes(0.5), np.resize([0.0, 1.0], 200))
    options = {"action_low": (-1.0,), "action_high": (1.0,), "state_dependent_std": tau == 0.5}
    options |= {"lr": 0.01, "batch_size": 512, "target_update_rate": 0.1, "reward_scale": 1.0}
    summary = learn("iql", arrays, tau=tau, beta=5.0, steps=400, **options)
    assert summary["v_mean"] == pytest.approx(tau, abs=0.06)
    assert policy()([[0]]).item() == pytest.approx(0.5, abs=0.06)  # Cloning gives 0.


def test_the_arm_scripts_columns_come_first():
    small_run("iql")
    columns = "step v_loss q_loss policy_loss v_mean q_mean advantage_mean exp_advantage_mean"
    assert list(log_rows()[0])[:8] == columns.split()


def test_a_pasted_polyak_rate_is_pointed_out(capsys):
    small_run("iql", tau=0.005, steps=1)
    assert "--target-update-rate" in capsys.readouterr().out


@pytest.mark.parametrize(
    "q, v_loss, weight", [(2.0, 0.9 * 4, math.exp(4)), (-1.0, 0.1, math.exp(-2)), (50.0, 2250, 100)]
)
def test_the_expectile_the_capped_weight_and_the_log_probability(q, v_loss, weight):
    """V is 0 and stays there. The action lies one deviation from the mean in one dimension, and two in the other."""
    agent = iql.Agent(iql.Args(hidden_sizes=(), lr=1e-12, tau=0.9, beta=2.0), box_spaces(iql, act_dim=2))
    set_output(agent.value[-1], 0.0)
    set_output(agent.policy.net[-1], 0.0, 0.0)
    agent.policy.log_std.data = torch.tensor([0.5, 0.25]).log()
    for net in agent.target_critics.nets:
        set_output(net[-1], q)
    obs = torch.zeros(1, 1)
    metrics = agent.update(iql.Log(obs, torch.full((1, 2), 0.5), torch.ones(1), obs, torch.ones(1), None))
    log_prob = -0.5 - 2 + math.log(8) - math.log(2 * math.pi)
    found = [metrics[name].item() for name in ("v_loss", "exp_advantage_mean", "policy_loss")]
    assert found == pytest.approx([v_loss, weight, -weight * log_prob], rel=1e-5)


def test_the_policys_rate_decays_along_a_cosine():
    small_run("iql", lr=0.01, steps=41, save_freq=0, eval_freq=0)
    state = checkpoint()["agent"]
    assert state["policy_optimizer.lr"].item() == pytest.approx(0.005 * (1 + math.cos(math.pi * 40 / 41)))
    assert state["value_optimizer.lr"].item() == state["critic_optimizer.lr"].item() == pytest.approx(0.01)
