import numpy as np
import pytest
import torch

from tests.helpers.editing import written
from tests.helpers.support import TINY, bandit, box_spaces, policy, set_output, two_modes


@pytest.fixture
def fql():
    return written("fql")


def linear_agent(fql, **options):
    """Its velocity is x + t, and its actor gives 1.5, which is beyond the bound."""
    agent = fql.Agent(fql.Args(hidden_sizes=(), lr=1e-12, flow_steps=2, **options), box_spaces(fql))
    set_output(agent.flow.velocity.output, 0.0)
    agent.flow.velocity.output.weight.data[0, 1:] = 1.0
    set_output(agent.policy.actor.output, 1.5)
    return agent


def test_eulers_steps(fql):
    """From 0.1, the velocities are 0.1 and 0.15 + 0.5."""
    landed = linear_agent(fql).flow(torch.zeros(2, 1), torch.tensor([[0.1], [-3.0]]))
    assert landed[:, 0].tolist() == pytest.approx([0.475, -1])


@pytest.mark.parametrize(
    "options, target, q_term", [({}, 1 + 0.5 * 15, 1), ({"min_q": True, "normalize_q": False}, 1 + 0.5 * 10, 4)]
)
def test_one_update_by_hand(fql, monkeypatch, options, target, q_term):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.1))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.25))
    agent = linear_agent(fql, alpha=3.0, target_update_rate=0.1, **options)
    for net, q in zip([*agent.target_critics.nets, *agent.critics.nets], [20.0, 10.0, 1.0, 5.0], strict=True):
        set_output(net.output, q)
    agent.critics.nets[0].output.weight.data[0, 1] = 2.0  # So it says -0.4 of the logged action, and 3 of the bound.
    obs, action = torch.zeros(1, 1, 1), torch.full((1, 1, 1), -0.7)
    metrics = agent.update(fql.Batch(obs, action, action < 0, torch.ones(1), obs, torch.full((1,), 0.5)))
    assert {name: value.mean().item() for name, value in metrics.items()} == pytest.approx(
        {
            "q_loss": ((target + 0.4) ** 2 + (target - 5) ** 2) / 2,
            "flow_loss": (-0.1 + 0.25 + 0.8) ** 2,  # A quarter of the way from 0.1 to -0.7 is -0.1.
            "distill_loss": 1.025**2,
            "actor_loss": 3 * 1.025**2 - q_term,
            "q_mean": -0.4,
            "target_q": target,
        },
        rel=1e-5,
    )
    assert agent.target_critics.nets[0].output.bias.item() == pytest.approx(18.1)


def test_padding_is_left_out_of_the_flows_loss(fql, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    flow = fql.Flow(fql.Args(hidden_sizes=()), box_spaces(fql, act_dim=2))
    set_output(flow.velocity.output, 0.0, 0.0)
    assert flow.loss(torch.zeros(1, 1), torch.tensor([[0.5, 1.0]]), torch.tensor([[True, False]])) == 0.25


@pytest.mark.long
@pytest.mark.parametrize("alpha, low, high", [(100.0, 0.35, 0.65), (0.1, 0.9, 1.0)])
def test_a_large_alpha_keeps_both_modes_and_a_small_one_the_better(fql, alpha, low, high):
    settings = TINY | {"hidden_sizes": (32, 32), "lr": 5e-3, "batch_size": 128, "steps": 1500}
    log = bandit(two_modes(0.8), np.resize([1.0, 2.0], 200))
    fql.train(fql.Args(**settings, alpha=alpha, action_low=(-1,), action_high=(1,), run_dir="run"), data=log)
    actions = policy()(np.zeros((1000, 1)))
    assert low <= np.mean(actions > 0.4) <= high and np.mean(np.abs(actions) < 0.4) < 0.2
