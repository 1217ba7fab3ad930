import math

import pytest
import torch

from tests.helpers.editing import run, written
from tests.helpers.support import box_spaces, set_output


@pytest.fixture
def sac():
    return written("sac")


def test_one_update_by_hand(sac, monkeypatch):
    """Every draw is tanh(1), whose log-probability is -0.5 - log(2 pi) / 2 - log(1 - tanh(1)^2) = -0.551377."""
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    args = sac.Args(hidden_sizes=(), alpha=2.0, lr=0.5, critic_lr=1e-12, gamma=0.9, target_update_rate=0.1)
    agent, zeros = sac.Agent(args, box_spaces(sac)), torch.zeros(2, 1)
    set_output(agent.policy.actor[-1], 0.0, 0.0)
    for critic, q in zip([*agent.target_critics, *agent.critics], [20.0, 10.0, 3.0, 1.0], strict=True):
        set_output(critic.net[-1], q)
    metrics = agent.update(sac.Batch(zeros, zeros, torch.ones(2), zeros, torch.tensor([0.9, 0.0])))
    target = 1 + 0.9 * (10 + 2 * 0.551377)  # And 1 at the terminal.
    assert {name: value.mean().item() for name, value in metrics.items()} == pytest.approx(
        {
            "q_loss": ((target - 3) ** 2 + (target - 1) ** 2 + 2**2 + 0) / 2,
            "q_mean": 3,
            "actor_loss": 2 * -0.551377 - 1,
            "alpha": 2,
            "entropy": 0.551377,
        },
        rel=1e-5,
    )
    assert agent.log_alpha.item() == pytest.approx(math.log(2) - 0.5, rel=1e-4)  # The entropy is above -1.
    assert agent.target_critics[0].net[-1].bias.item() == pytest.approx(18.3)


@pytest.mark.parametrize("log_std, rises", [(-2.3, False), (-2.6, True)])
def test_alpha_holds_the_entropy_at_minus_one_for_each_dimension(sac, log_std, rises):
    """So narrow a Gaussian has an entropy of 1.42 + log_std."""
    torch.manual_seed(0)
    agent, zeros = sac.Agent(sac.Args(hidden_sizes=()), box_spaces(sac, act_dim=3)), torch.zeros(4000, 1)
    set_output(agent.policy.actor[-1], 0.0, 0.0, 0.0, log_std, log_std, log_std)
    agent.update(sac.Batch(zeros, zeros.expand(-1, 3), zeros[:, 0], zeros, zeros[:, 0]))
    assert (agent.log_alpha > 0) == rises


def test_the_log_probability_is_right_where_tanh_has_reached_one(sac, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    action, log_prob = sac.BoxActions(box_spaces(sac)).draw(torch.tensor([30.0, 0.0]))
    assert action == 1 and log_prob.item() == pytest.approx(-0.918939 + 60 - math.log(4))


def test_discrete_actions_are_refused(sac):
    with pytest.raises(sac.UsageError, match="Discrete.*use ppo.py"):
        run(sac, env_id="CartPole-v1")


@pytest.mark.long
def test_it_learns_pendulum(sac):
    settings = {"hidden_sizes": (64, 64), "steps": 8000, "eval_freq": 0, "threads": 1, "compile": False}
    assert sac.train(sac.Args(**settings, run_dir="run"))["eval_return"] > -220
