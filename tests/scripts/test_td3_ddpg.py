from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ddpg
import td3
from tests.helpers.stopping import crash_at
from tests.helpers.support import (
    box_spaces,
    buffer_rows,
    checkpoint,
    module,
    same_weights,
    set_output,
    small_run,
    unscaled,
)

both = pytest.mark.parametrize("name", ["td3", "ddpg"])
ZEROS = torch.zeros(2, 1)
BATCH = td3.Batch(ZEROS, ZEROS, torch.ones(2), ZEROS, torch.tensor([0.9, 0.0]))


def linear_agent(script, **options):
    """Without hidden layers, and Adam's first step moves each weight by exactly the learning rate."""
    args = script.Args(
        hidden_sizes=(), lr=0.5, gamma=0.9, target_update_rate=0.1, **unscaled(script.ALGORITHM), **options
    )
    agent = script.Agent(args, box_spaces(script))
    set_output(agent.policy.actor[-1], 0.0)
    set_output(agent.target_actor[-1], 0.0)
    return agent


def test_one_ddpg_update_by_hand():
    agent = linear_agent(ddpg)
    set_output(agent.target_critic.net[-1], 10.0)
    set_output(agent.critic.net[-1], 0.0)
    agent.critic.net[-1].weight.data[0, 1] = 2.0  # Q rises with the action, so the actor must too.
    metrics = agent.update(BATCH)
    assert metrics["q_loss"] == (10**2 + 1**2) / 2 and metrics["actor_loss"].item() == pytest.approx(-0.5, rel=1e-4)
    biases = [net[-1].bias.item() for net in (agent.policy.actor, agent.target_actor, agent.target_critic.net)]
    assert biases == pytest.approx([0.5, 0.05, 9.05], rel=1e-4)


def test_td3_takes_the_lower_critic_and_delays_the_actor_and_the_targets():
    agent = linear_agent(td3)
    for critic, q in zip([*agent.target_critics, *agent.critics], [20.0, 10.0, 0.0, 1.0], strict=True):
        set_output(critic.net[-1], q)
    agent.critics[0].net[-1].weight.data[0, 1] = 2.0
    metrics = agent.update(BATCH, update_actor=False)
    assert metrics["q_loss"] == (10**2 + 9**2 + 1**2 + 0**2) / 2
    assert agent.policy.actor[-1].bias == 0 and agent.target_critics[0].net[-1].bias == 20
    agent.update(BATCH, update_actor=True)
    assert (
        agent.target_actor[-1].bias.item() == pytest.approx(0.05, rel=1e-4)
        and agent.target_critics[0].net[-1].bias < 20
    )


def test_td3_smooths_its_target_with_clipped_noise():
    agent, seen = linear_agent(td3, policy_noise=0.2, noise_clip=0.3), []
    agent.target_critics[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[1]))
    agent.update(td3.Batch(*(column.repeat_interleave(2000, dim=0) for column in BATCH)))
    assert seen[0].abs().max() == 0.3 and (seen[0].abs() < 0.2).float().mean() == pytest.approx(0.683, abs=0.03)


@pytest.mark.parametrize("name, actor_steps", [("td3", 15), ("ddpg", 30)])
def test_how_often_the_actor_is_updated(name, actor_steps):
    small_run(name, actor_lr=0.25)
    state = checkpoint()["agent"]
    assert (state["critic_optimizer.count"], state["actor_optimizer.count"]) == (30, actor_steps)
    assert state["actor_optimizer.lr"] == 0.25


def test_exploration_noise_scales_with_each_range_and_is_drawn_per_row_and_dimension():
    actions = td3.BoxActions(td3.Args(), td3.Spaces(1, [0.0, -1.0, 10.0], [1.0, 3.0, 20.0]))
    drawn = actions.to_env(actions.explore(torch.zeros(20_000, 3)))
    np.testing.assert_allclose(drawn.std(0), [0.05, 0.2, 0.5], rtol=0.05)
    np.testing.assert_allclose(drawn.T.corrcoef(), np.eye(3), atol=0.05)


def test_discrete_actions_are_one_hots_drawn_once():
    actions = td3.DiscreteActions(td3.Args(epsilon=0.3), td3.Spaces(1, [0], [2], discrete=True))
    logits = torch.tensor([2.0, 0.0, -2.0], requires_grad=True)
    sample, penalty = actions.differentiable(logits.expand(20_000, 3))
    np.testing.assert_allclose(sample.detach().mean(0), [0.867, 0.117, 0.016], atol=0.015)
    assert set(sample.detach().round(decimals=5).unique().tolist()) == {0, 1} and penalty.item() == pytest.approx(
        8e-3 / 3
    )
    assert torch.autograd.grad(sample[:, 1].sum(), logits)[0].sign().tolist() == [-1, 1, -1]
    explored = torch.stack([actions.explore(logits.detach()) for _ in range(4000)])
    np.testing.assert_allclose(explored.mean(0), [0.8, 0.1, 0.1], atol=0.03)


@both
def test_the_ring_holds_only_true_transitions(name):
    small_run(name, env_id="toy_envs:Counter-v0", buffer_size=7, steps=20, gamma=0.5, **unscaled(name))
    rows = buffer_rows(20)
    assert len(rows) == 7 and {(row[0], row[3], row[4]) for row in rows} == {(0, 1, 0.5), (1, 2, 0.5), (2, 3, 0.5)}


@both
@pytest.mark.parametrize(
    "env, n_step, expected",
    [  # By observation: the summed reward, the observation reached, and the discount of what follows.
        ("Counter", 2, [(1.5, 2, 0.25), (1.5, 3, 0.25), (1, 3, 0.5)]),
        ("Counter", 5, [(1.75, 3, 0.125), (1.5, 3, 0.25), (1, 3, 0.5)]),
        ("CounterThatEnds", 2, [(1.5, 2, 0.25), (1.5, 3, 0), (1, 3, 0)]),
    ],
)
def test_n_step_returns_stop_at_an_episode_s_end_and_wrap_with_the_ring(name, env, n_step, expected):
    small_run(name, env_id=f"toy_envs:{env}-v0", n_step=n_step, gamma=0.5, buffer_size=7, steps=24, **unscaled(name))
    rows = buffer_rows(24)
    assert [tuple(row[2:]) for row in rows] == [expected[int(row[0])] for row in rows] and len(rows) == 7


@both
def test_n_step_returns_resume_within_an_episode(name, monkeypatch):
    small_run(name, n_step=4, run_dir="whole")
    crash_at(name, 30, monkeypatch, n_step=4)
    small_run(name, n_step=4, resume=True)
    assert same_weights("run", "whole")
    assert (buffer_rows(40) == buffer_rows(40, "whole")).all()


@both
@pytest.mark.parametrize("n_step", [0, 8])
def test_n_step_must_fit_the_buffer(name, n_step):
    with pytest.raises(module(name).UsageError, match="--n-step"):
        small_run(name, n_step=n_step, buffer_size=7)


def test_only_filled_rows_are_sampled_and_the_oldest_go_first():
    buffer = td3.ReplayBuffer(td3.Args(buffer_size=7, device="cpu"), 1, 1)
    for step in range(1, 21):
        buffer.add(np.array([step]), np.zeros(1), 0.0, np.array([step + 1]), 0.99)
        batch = buffer.take(buffer.draw(300))
        assert set(batch.obs.flatten().tolist()) == set(range(max(1, step - 6), step + 1))
        assert (batch.next_obs == batch.obs + 1).all()


@both
def test_a_short_run_saves_only_its_own_rows_and_a_buffer_beyond_memory_is_refused(name):
    small_run(name, buffer_size=10**7)
    assert len(buffer_rows(40)) == 40
    with pytest.raises(module(name).UsageError, match="does not fit in memory.*--buffer-size"):
        small_run(name, buffer_size=10**12, run_dir="huge")
    assert not Path("huge").exists()


@both
@pytest.mark.parametrize("rows", [66_000, 1_000_000])
def test_a_periodic_observation_is_measured_in_a_large_buffer(name, rows):
    script = module(name)
    agent = script.Agent(script.Args(hidden_sizes=()), box_spaces(script))
    alternating = torch.arange(rows)[:, None] % 2.0
    agent.adapt(script.Batch(alternating, None, torch.ones(rows), None, None))
    assert agent.policy.standardize(torch.ones(1)).item() == pytest.approx(1, abs=0.02)


@both
def test_measuring_the_units_of_a_full_buffer_reads_only_a_sample_of_its_observations(name):
    script, read = module(name), []
    agent = script.Agent(script.Args(hidden_sizes=()), box_spaces(script))
    obs = torch.randn(1_000_000, 1, generator=torch.Generator().manual_seed(0)) * 3 + 5

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            source = args[0].untyped_storage().data_ptr() if torch.is_tensor(args[0]) else None
            if source == obs.data_ptr() and not operation.is_view:
                read.append(len(args[1][0]) if operation is torch.ops.aten.index.Tensor else len(args[0]))
            return operation(*args, **kwargs or {})

    with Counting():
        agent.adapt(script.Batch(obs, None, torch.ones(len(obs)), None, None))
    assert 0 < max(read) < len(obs) / 10
    assert agent.policy.standardize(torch.tensor([8.0])).item() == pytest.approx(1, abs=0.02)
