import math
import random
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

import ppo
from tests.helpers.support import box_spaces, checkpoint, same_weights, set_output, small_run


def rollout(reward, terminated, truncated):
    return ppo.Rollout(
        None, None, np.array(reward, float)[:, None], None, *np.array([terminated, truncated], bool)[..., None]
    )


def test_advantages_bootstrap_through_a_time_limit_but_carry_over_no_end():
    steps = rollout([1, 1, 1, 1, 1], terminated=[0, 0, 0, 1, 0], truncated=[0, 1, 0, 0, 0])
    result = ppo.advantages(steps, np.full((5, 1), 2.0), np.full((5, 1), 10.0), ppo.Args(gamma=0.5, gae_lambda=0.5))
    assert result.ravel().tolist() == [4 + 0.25 * 4, 4, 4 + 0.25 * -1, -1, 4]  # Each delta is 4, or -1 at the terminal.


def update_by_hand(ratio, advantage, value=0.0, **options):
    """One sample whose action is the mean, and whose value was 0 before."""
    agent, zero = ppo.Agent(ppo.Args(hidden_sizes=(), norm_adv=False, **options), box_spaces(ppo)), torch.zeros(1, 1)
    set_output(agent.policy.actor[-1][-1], 0.0)
    set_output(agent.value[-1], value)
    log_prob = torch.tensor([-0.5 * math.log(2 * math.pi) - math.log(ratio)])
    return agent.update(ppo.Samples(zero, zero, log_prob, zero[0], torch.tensor([advantage])))


@pytest.mark.parametrize("ratio, advantage, loss", [(1.5, 2, -2.4), (0.5, 2, -1), (1.5, -2, 3), (0.5, -2, 1.6)])
def test_the_clip_ignores_gains_but_not_losses(ratio, advantage, loss):
    assert update_by_hand(ratio, advantage, clip_coef=0.2)["policy_loss"].item() == pytest.approx(loss)


@pytest.mark.parametrize("value, clip, loss", [(1.0, True, 1.125), (-1.0, True, 4.5), (1.0, False, 0.5)])
def test_the_value_loss(value, clip, loss):
    assert update_by_hand(1.0, 2.0, value, clip_coef=0.5, clip_vloss=clip)["value_loss"] == loss


def test_one_update_by_hand():
    agent = ppo.Agent(ppo.Args(hidden_sizes=()), box_spaces(ppo))
    set_output(agent.policy.actor[-1][-1], 0.0)
    set_output(agent.value[-1], 1.0)
    zeros, log_prob = torch.zeros(2, 1), -0.5 * math.log(2 * math.pi) - torch.tensor([1.5, 1.0]).log()
    metrics = agent.update(ppo.Samples(zeros, zeros, log_prob, torch.ones(2), torch.tensor([3.0, 1.0])))
    expected = {"policy_loss": (-1.2 + 1) / 2, "value_loss": 0.5 * (9 + 1) / 2, "entropy": 1.418939, "clipfrac": 0.5}
    expected |= {"old_approx_kl": -math.log(1.5) / 2, "approx_kl": (0.5 - math.log(1.5)) / 2}
    assert {name: value.float().mean().item() for name, value in metrics.items()} == pytest.approx(expected, rel=1e-4)


def test_multidiscrete_probabilities_leave_out_the_padding():
    head = ppo.Categorical(ppo.Spaces(1, [0, 5], [2, 6], discrete=True))
    output = torch.tensor([[1.0, 1, 2, 1, 3, 99]]).log()
    log_prob, entropy = head.log_prob_and_entropy(output, torch.tensor([[2, 1]]))
    assert log_prob.exp().item() == pytest.approx(0.5 * 0.75) and entropy.item() == pytest.approx(1.039721 + 0.562335)
    index, sent = head.sampler(np.random.default_rng(0))(output.numpy().repeat(10_000, 0))
    np.testing.assert_allclose(sent.mean(0), [1.25, 5.75], atol=0.03)
    assert index[:, 1].max() == 1 and head.greedy(output).tolist() == [[2, 6]]


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_the_numpy_actor_is_the_torch_actor_and_does_without_torch(activation):
    policy = ppo.Policy(ppo.Args(activation=activation, orthogonal=False), box_spaces(ppo, 3, 2))
    policy.standardize.set(torch.randn(3), torch.tensor([0.01, 0.0, 2.0]))
    obs = torch.randn(9, 3)
    expected, actor = policy.actor(obs).detach(), ppo.on_arrays(policy.actor, "cpu", use_numpy=True)
    for layer in policy.modules():
        layer.register_forward_hook(lambda *_: pytest.fail("it called torch"))
    np.testing.assert_allclose(actor(obs.numpy()), expected, atol=1e-5)


@pytest.mark.parametrize("workers", [False, True])
def test_rollouts_hold_no_reset_steps(workers, monkeypatch):
    seen, assess = [], ppo.Agent.assess
    monkeypatch.setattr(ppo.Agent, "assess", lambda agent, steps: seen.append(steps) or assess(agent, steps))
    small_run("ppo", env_id="toy_envs:Counter-v0", num_steps=7, steps=28, workers=workers)
    steps = ppo.Rollout(*map(np.concatenate, zip(*seen, strict=True)))
    assert steps.obs[..., 0].T.tolist() == [[0, 1, 2] * 4 + [0, 1]] * 2
    assert (steps.next_obs == steps.obs + 1).all() and (steps.truncated == (steps.obs[..., 0] == 2)).all()
    assert np.abs(steps.action).max() > 1  # The action to learn from is not clipped.


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "toy_envs:BothFlags-v0"])
def test_65_samples_in_minibatches_of_64(env_id, monkeypatch):
    """In the last environment all advantages are equal."""
    update, seen = ppo.Agent.update, []
    monkeypatch.setattr(ppo.Agent, "update", lambda agent, batch: seen.append(update(agent, batch)) or seen[-1])
    small_run("ppo", env_id=env_id, num_envs=1, num_steps=65, batch_size=64, steps=195, eval_freq=0)
    assert len(seen) == 12 and all(value.isfinite().all() for metrics in seen for value in metrics.values())
    assert all(metrics["old_approx_kl"].abs().max() < 1e-6 for metrics in seen[::4])


def test_an_epoch_visits_every_sample():
    batches = list(ppo.minibatches(ppo.Samples(*[torch.arange(65)] * 5), 64))
    assert [len(batch.obs) for batch in batches] == [64, 64]
    assert len(torch.cat([batch.obs for batch in batches]).unique()) == 65


def test_running_moments_equal_those_of_all_rows():
    rows = np.random.default_rng(0).normal([1000, 0.7], [50, 0], (300, 2))
    moments = ppo.RunningMoments(2)
    for part in np.split(rows, [1, 40]):
        moments.add(part)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-5)
    assert moments.var.sqrt().tolist() == [pytest.approx(rows[:, 0].std(), rel=1e-4), 0]


def test_rewards_are_scaled_by_the_spread_of_the_discounted_return():
    scaler = ppo.RewardScaler(1, gamma=0.5)
    scaler(rollout([2], [0], [0]))
    scaled = scaler(rollout([2, 4], [0, 0], [1, 0]))  # The returns are 2, 3 and, in a new episode, 4.
    np.testing.assert_allclose(scaled.ravel(), np.array([2, 4]) / math.sqrt(2 / 3), rtol=1e-5)


def test_rewards_far_from_zero_stay_apart():
    low, high = ppo.RewardScaler(1, gamma=0.99)(rollout([20, 21], [1, 1], [0, 0]))
    assert high - low == pytest.approx(1 / 4.1)


def test_a_worker_that_dies_fails_the_run():
    with pytest.raises(ppo.TrainingError, match="environment.* failed"):
        small_run("ppo", env_id="toy_envs:Crash-v0", workers=True)


def test_target_kl_ends_the_epochs():
    small_run("ppo", update_epochs=5, target_kl=1e-12, lr=0.1, steps=10)
    assert checkpoint()["agent"]["optimizer.count"] == 2


def test_worker_processes_change_nothing():
    small_run("ppo", run_dir="here")
    small_run("ppo", run_dir="workers", workers=True)
    assert same_weights("here", "workers")


def drawing_from_torch_and_random():
    def draw(_):
        return np.float32([torch.rand(()), random.random()])

    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), draw, gym.spaces.Box(0, 1, (2,)))


def test_workers_draw_other_numbers_than_each_other_and_the_same_in_each_run():
    args = ppo.Args(num_envs=2, workers=True)
    seen = []
    for _ in range(2):
        with closing(ppo.Envs(args, drawing_from_torch_and_random, None)) as envs:
            seen.append(envs.observe())
    assert (seen[0] == seen[1]).all() and (seen[0][0] != seen[0][1]).all()


def test_the_last_rollout_is_shortened():
    assert small_run("ppo", steps=33)["steps"] == 34


def test_a_half_bounded_action_starts_at_its_bound_and_an_unbounded_one_keeps_its_scale():
    spaces = ppo.Spaces(1, [10.0, -math.inf, -math.inf], [math.inf, -3.0, math.inf])
    acting = ppo.Policy(ppo.Args(), spaces)
    set_output(acting.actor[-1][-1], 0.5, -0.5, 7.0)
    assert acting(torch.zeros(1, 1)).tolist() == [[10.5, -3.5, 7]]
