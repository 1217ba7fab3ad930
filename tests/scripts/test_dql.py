from dataclasses import replace

import numpy as np
import pytest
import torch

import dql
from tests.helpers.support import (
    ROOT,
    bandit,
    box_spaces,
    checkpoint,
    learn,
    policy,
    random_arrays,
    set_output,
    small_run,
    two_modes,
)


def paper(**changes):
    return replace(dql.parse_args(["--config", str(ROOT / "configs" / "dql_paper_locomotion.toml")]), **changes)


def test_the_schedules():
    betas = dql.noise_schedule("vp", 5)
    np.testing.assert_allclose(betas, [0.195875, 0.458818, 0.635781, 0.754878, 0.835031], atol=1e-6)
    np.testing.assert_allclose(
        dql.noise_schedule("cosine", 5), [0.101294, 0.279544, 0.473635, 0.724052, 0.999], atol=1e-6
    )
    np.testing.assert_allclose(
        np.array(dql.posterior(betas))[:, 2], [0, 0.398890, 0.653255, 0.812962, 0.898758], atol=1e-6
    )
    # With betas of 1/2: abar is 1/2 and 1/4, so both weights are sqrt(1/2) * (1/2) / (3/4).
    np.testing.assert_allclose(
        dql.posterior(np.array([0.5, 0.5])), [[1, 0, 0], [0.471405, 0.471405, 0.577350]], atol=1e-6
    )


def test_the_activation_is_mish():
    net = dql.MLP(1, [1], 1)
    for name, weight in net.named_parameters():
        weight.data.fill_("weight" in name)
    x = torch.cat([torch.linspace(-30, 30, 601), torch.tensor([-1e6, 1e6])])[:, None].requires_grad_()
    ours, theirs = net(x), torch.nn.functional.mish(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


@pytest.mark.parametrize("qs, losses", [((3.0, -12.0), {-3 / 12, 12 / 3}), ((0.0, 0.0), {0})])
def test_the_q_term_climbs_the_critic_that_a_coin_picks_and_is_scaled_by_the_other(qs, losses):
    torch.manual_seed(0)
    agent = dql.Agent(paper(hidden_sizes=(), eta=2.0), box_spaces(dql))
    agent.critic_optimizer.lr.zero_()
    for net, q in zip(agent.critics.nets, qs, strict=True):
        set_output(net.output, q)
    seen = [agent.update(two_episodes()) for _ in range(10)]
    assert {metrics["ql_loss"].item() for metrics in seen} == losses
    assert all(metrics["actor_loss"] == metrics["bc_loss"] + 2 * metrics["ql_loss"] for metrics in seen)


def test_the_sampler_clips_its_noise_floors_its_deviation_and_keeps_the_bounds():
    actor = dql.Actor(paper(predict_epsilon=False, noise_clip=3.0, hidden_sizes=(4,)), box_spaces(dql))
    obs, noise = torch.zeros(1, 1), torch.full((1, 6, 1), 50.0)
    set_output(actor.net.output, 0.2)
    assert [actor.sample(obs, noise, floor).item() for floor in (0, 0.1, 1)] == pytest.approx([0.2, 0.5, 1])


def test_the_network_works_on_magnified_actions_and_the_sampler_shrinks_them_again():
    actor = dql.Actor(dql.Args(action_gain=4.0, hidden_sizes=(4,)), box_spaces(dql))
    obs, noise = torch.zeros(1, 1), torch.ones(1, 6, 1)
    set_output(actor.net.output, 3.0)
    assert actor.denoising_loss(obs, torch.tensor([[0.25]]), torch.tensor([[True]])) == (3 - 4 * 0.25) ** 2
    assert [actor.sample(obs, noise, floor).item() for floor in (0, 0.1)] == pytest.approx([0.75, 0.85])
    set_output(actor.net.output, -9.0)
    assert actor.sample(obs, noise, 0.1).item() == pytest.approx(-0.9)


def test_dropout_acts_in_the_cloning_loss_and_never_in_a_sample():
    torch.manual_seed(0)
    actor, obs = dql.Actor(dql.Args(dropout=0.5, hidden_sizes=(1,)), box_spaces(dql)), torch.zeros(10_000, 1)
    set_output(actor.net.hidden[0], 30.0)  # Mish leaves a large input as it is.
    set_output(actor.net.output, 0.0)
    actor.net.output.weight.data.fill_(1 / 60)  # So the guess is 0.5, or with dropout 0 or 1.
    assert actor.denoising_loss(obs, obs + 0.5, obs == 0).item() == pytest.approx(0.25)
    torch.testing.assert_close(actor.sample(obs, actor.draw_noise(obs)), obs + 0.5)


@pytest.mark.parametrize("anneal, share", [(False, 1), (True, 0.25)])
def test_only_the_actors_rate_is_annealed(anneal, share):
    small_run("dql", steps=3, anneal_lr=anneal, actor_lr=0.02, lr=0.01)  # The last has (1 + cos(2 pi / 3)) / 2 of it.
    weights = checkpoint()["agent"]
    assert [weights[f"{x}_optimizer.lr"].item() for x in ("actor", "critic")] == pytest.approx([0.02 * share, 0.01])


def test_padding_is_left_out_of_the_cloning_loss():
    actor = dql.Actor(dql.Args(predict_epsilon=False, hidden_sizes=(4,)), box_spaces(dql, act_dim=2))
    set_output(actor.net.output, 0.0, 0.0)
    assert actor.denoising_loss(torch.zeros(1, 1), torch.tensor([[0.5, 1.0]]), torch.tensor([[True, False]])) == 0.25


def test_the_papers_policy_draws_from_the_softmax_of_the_lower_q():
    acting = dql.Policy(paper(candidates=2, hidden_sizes=()), box_spaces(dql))
    acting.actor.sample = lambda obs, *_: torch.tensor([[0.0], [1.0]]).repeat(len(obs) // 2, 1)
    for net, slope in zip(acting.target_critics.nets, [np.log(3), 9], strict=True):
        set_output(net.output, 0.0)
        net.output.weight[0, 1] = slope
    torch.manual_seed(0)
    assert acting(torch.zeros(5000, 1)).mean().item() == pytest.approx(0.75, abs=0.02)


def test_max_q_backup_takes_each_critics_best_before_the_minimum():
    agent = dql.Agent(paper(max_q_backup=True, hidden_sizes=()), box_spaces(dql))
    agent.policy.target_critics.forward = lambda *_: torch.stack([torch.arange(10.0), 20 - 2 * torch.arange(10.0)])
    batch = dql.Batch(None, None, None, torch.ones(1), torch.zeros(1, 1, 1), torch.full((1,), 0.5))
    assert agent.target(batch) == 1 + 0.5 * 9


def two_episodes(**options):
    """Observations 0, 1, cut off at 2; then 10, 11, 12, ending at the terminal 13."""
    obs, reward = torch.tensor([[0.0], [1], [10], [11], [12]]), torch.tensor([1.0, 1, 100, 100, 1000])
    log = dql.Log(obs, obs / 100, reward, obs + 1, torch.tensor([0.0, 0, 0, 0, 1]), torch.tensor([0, 0, 1, 1, 1]))
    return dql.batches(log, torch.arange(5), dql.Args(gamma=0.9, **options))


def test_chunks_stop_at_an_episodes_end_and_keep_its_last_reward():
    batch = two_episodes(horizon_steps=3)
    assert batch.reward.tolist() == pytest.approx([1.9, 1, 1000, 1000, 1000])
    assert batch.discount.tolist() == pytest.approx([0.81, 0.9, 0, 0, 0])
    assert batch.next_obs.flatten().tolist() == [2, 2, 13, 13, 13]
    assert batch.is_real.sum((1, 2)).tolist() == [2, 1, 3, 2, 1]
    assert batch.action[0].flatten().tolist() == pytest.approx([0, 0.01, 0.01])


def test_a_target_spans_only_the_steps_that_are_carried_out():
    batch = two_episodes(horizon_steps=3, act_steps=2, cond_steps=3)
    assert batch.reward[2] == 190 and batch.discount[2] == pytest.approx(0.81) and batch.is_real[2].all()
    assert batch.obs[..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [10, 10, 10], [10, 10, 11], [10, 11, 12]]
    assert batch.next_obs[..., 0].tolist() == [[0, 1, 2], [0, 1, 2], [10, 11, 12], [11, 12, 13], [11, 12, 13]]


def test_evaluation_stacks_observations_and_stops_inside_a_chunk(monkeypatch):
    seen, forward = [], dql.Policy.forward
    monkeypatch.setattr(dql.Policy, "forward", lambda acting, obs: seen.append(obs.flatten()) or forward(acting, obs))
    chunks = {"horizon_steps": 3, "act_steps": 2, "cond_steps": 3}
    summary = learn("dql", random_arrays(obs_dim=1), env_id="toy_envs:Counter-v0", steps=1, eval_episodes=2, **chunks)
    assert torch.stack(seen).tolist() == [[0, 0, 0], [0, 1, 2]] * 2
    assert summary["eval_return"] == summary["eval_length"] == 3


def test_a_chunked_policy_with_history_exports(real_export):
    small_run(
        "dql",
        eval_freq=0,
        env_id=None,
        steps=5,
        horizon_steps=4,
        act_steps=2,
        cond_steps=3,
        schedule="cosine",
        max_q_backup=True,
    )
    assert [policy()(np.zeros((batch, 3, 3))).shape for batch in (1, 7)] == [(1, 2, 1), (7, 2, 1)]


def test_the_averaged_actor_is_a_copy_until_it_starts_and_then_moves_every_fifth_step():
    agent = dql.Agent(paper(ema_start=3, ema_decay=0.75, hidden_sizes=(4,), lr=0.1), box_spaces(dql))
    online, averaged = [], []
    for _ in range(5):
        agent.update(two_episodes())
        online.append(agent.policy.actor.net.output.bias.item())
        averaged.append(agent.averaged_actor.net.output.bias.item())
    assert averaged == pytest.approx([online[0], *[online[1]] * 3, 0.75 * online[1] + 0.25 * online[4]])


@pytest.mark.long
@pytest.mark.parametrize("eta, least, most", [(0.0, 0.3, 0.7), (2.0, 0.9, 1.0)])
def test_cloning_keeps_both_modes_and_q_moves_to_the_better(eta, least, most):
    """An actor that cloned its own samples, and not the data, would have no reason to be near either mode."""
    arrays = bandit(two_modes(0.8), np.resize([0.0, 1.0], 200))
    options = {"action_low": (-1.0,), "action_high": (1.0,), "reward_scale": 1.0, "predict_epsilon": True}
    options |= {"max_q_backup": False}
    learn("dql", arrays, eta=eta, candidates=1, steps=500 if eta else 1000, batch_size=256, lr=1e-2, **options)
    actions = policy()(np.zeros((2000, 1)))
    # Five denoising steps leave some samples between the modes, even with a perfect network.
    assert np.median(np.abs(actions)) == pytest.approx(0.8, abs=0.25)
    assert least <= (actions > 0).mean() <= most


def test_all_zero_rewards_give_finite_losses_and_no_alarm(capsys):
    assert np.isfinite(learn("dql", random_arrays() | {"rewards": np.zeros(120)}, steps=50)["bc_loss"])
    assert "diverged" not in capsys.readouterr().out


def test_a_q_that_the_rewards_cannot_explain_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(dql.Agent, "target", lambda agent, batch: torch.full_like(batch.reward, 1000.0))
    arrays = bandit(two_modes(0.8), np.resize([0.0, 1.0], 200))
    learn("dql", arrays, steps=60, lr=0.1, gamma=0.9, reward_scale=1.0)
    assert "the critic has diverged" in capsys.readouterr().out


def test_more_act_steps_than_the_horizon_are_refused():
    with pytest.raises(dql.UsageError, match="--act-steps is 3"):
        small_run("dql", horizon_steps=2, act_steps=3)


def test_by_default_the_policy_takes_the_candidate_with_the_highest_q():
    acting = dql.Policy(dql.Args(candidates=3, hidden_sizes=()), box_spaces(dql))
    acting.actor.sample = lambda obs, *_: torch.tensor([[0.0], [0.5], [-0.5]]).repeat(len(obs) // 3, 1)
    for net in acting.target_critics.nets:
        set_output(net.output, 0.0)
        net.output.weight[0, 1] = 1e-3
    assert (acting(torch.zeros(100, 1)) == 0.5).all()


@pytest.mark.parametrize("horizon_steps, has_q_term", [(1, True), (2, False)])
def test_by_default_only_single_actions_have_a_q_term(horizon_steps, has_q_term):
    assert (small_run("dql", horizon_steps=horizon_steps, steps=1, env_id=None)["ql_loss"] != 0) == has_q_term


@pytest.mark.parametrize("mish, q", [(False, 1.0), (True, -0.303401 + 2.986535)])
def test_the_critics_have_layer_norm_and_relu_unless_the_papers_mish_is_asked_for(mish, q):
    """The hidden layer gives -1 and 3, which LayerNorm makes -1 and 1."""
    critics = dql.Critics(dql.Args(hidden_sizes=(2,), mish_critics=mish), box_spaces(dql))
    for net in critics.nets:
        set_output(net.hidden[0], -1.0, 3.0)
        set_output(net.output, 0.0)
        net.output.weight.data.fill_(1.0)
    assert critics(torch.zeros(1, 1), torch.zeros(1, 1))[:, 0].tolist() == pytest.approx([q, q], abs=1e-5)
