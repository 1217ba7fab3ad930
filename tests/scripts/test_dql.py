import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dql
from tests.helpers.support import bandit, box_spaces, learn, policy, random_arrays, set_output, small_run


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


def test_mish_is_torchs_mish():
    x = torch.cat([torch.linspace(-30, 30, 601), torch.tensor([-1e6, 1e6])]).requires_grad_()
    ours, theirs = dql.mish(x), torch.nn.functional.mish(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


def test_the_guidance_is_scaled_by_the_other_critic():
    qs = torch.tensor([2.0, 4.0]), torch.tensor([-6.0, 6.0 * 3])
    assert [dql.guidance_loss(qs, torch.tensor(coin)) for coin in (True, False)] == [-3 / 12, -6 / 3]
    assert dql.guidance_loss((torch.zeros(2), torch.zeros(2)), torch.tensor(True)) == 0


def test_the_sampler_clips_its_noise_floors_its_deviation_and_keeps_the_bounds():
    actor = dql.Actor(dql.Args(predict_epsilon=False, noise_clip=3.0, hidden_sizes=(4,)), 1, 1)
    obs, noise = torch.zeros(1, 1), torch.full((1, 6, 1), 50.0)
    set_output(actor.net.output, 0.2)
    assert [actor.sample(obs, noise, floor).item() for floor in (0, 0.1, 1)] == pytest.approx([0.2, 0.5, 1])


def test_padding_is_left_out_of_the_cloning_loss():
    actor = dql.Actor(dql.Args(predict_epsilon=False, hidden_sizes=(4,)), 1, 2)
    set_output(actor.net.output, 0.0, 0.0)
    assert actor.denoising_loss(torch.zeros(1, 1), torch.tensor([[0.5, 1.0]]), torch.tensor([[True, False]])) == 0.25


def test_acting_draws_from_the_softmax_of_q():
    acting = dql.Policy(dql.Args(candidates=2, hidden_sizes=()), box_spaces(dql))
    acting.actor.sample = lambda obs, *_: torch.tensor([[0.0], [1.0]]).repeat(len(obs) // 2, 1)
    acting.target_critics.forward = lambda obs, action: (action[:, 0] * np.log(3), action[:, 0] * 9)
    torch.manual_seed(0)
    assert acting(torch.zeros(5000, 1)).mean() == pytest.approx(0.75, abs=0.02)


def test_max_q_backup_takes_each_critics_best_before_the_minimum():
    agent = dql.Agent(dql.Args(max_q_backup=True, hidden_sizes=()), box_spaces(dql))
    agent.policy.target_critics.forward = lambda *_: (torch.arange(10.0), 20 - 2 * torch.arange(10.0))
    batch = dql.Windows(None, None, None, torch.ones(1), torch.zeros(1, 1, 1), torch.full((1,), 0.5))
    assert agent.target(batch) == 1 + 0.5 * 9


def two_episodes(**options):
    """Observations 0, 1, cut off at 2; then 10, 11, 12, ending at the terminal 13."""
    obs, reward = torch.tensor([[0.0], [1], [10], [11], [12]]), torch.tensor([1.0, 1, 100, 100, 1000])
    log = dql.Batch(obs, obs / 100, reward, obs + 1, torch.tensor([0.0, 0, 0, 0, 1]))
    first, last = torch.tensor([[0, 0, 2, 2, 2], [1, 1, 4, 4, 4]])
    return dql.windows(log, first, last, torch.arange(5), dql.Args(gamma=0.9, **options))


def test_chunks_stop_at_an_episodes_end_and_keep_its_last_reward():
    batch = two_episodes(horizon_steps=3)
    assert batch.reward.tolist() == pytest.approx([1.9, 1, 1000, 1000, 1000])
    assert batch.discount.tolist() == pytest.approx([0.81, 0.9, 0, 0, 0])
    assert batch.next_obs.flatten().tolist() == [2, 2, 13, 13, 13]
    assert batch.real.sum((1, 2)).tolist() == [2, 1, 3, 2, 1]
    assert batch.action[0].flatten().tolist() == pytest.approx([0, 0.01, 0.01])


def test_a_target_spans_only_the_steps_that_are_carried_out():
    batch = two_episodes(horizon_steps=3, act_steps=2, cond_steps=3)
    assert batch.reward[2] == 190 and batch.discount[2] == pytest.approx(0.81) and batch.real[2].all()
    assert batch.obs[..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [10, 10, 10], [10, 10, 11], [10, 11, 12]]
    assert batch.next_obs[..., 0].tolist() == [[0, 1, 2], [0, 1, 2], [10, 11, 12], [11, 12, 13], [11, 12, 13]]


def test_the_control_loop_stacks_observations_and_stops_inside_a_chunk():
    env = dql.ChunkedEnv(dql.make_env("toy_envs:Counter-v0"), (3, 1))
    assert env.reset()[0].tolist() == [[0], [0], [0]]
    steps = [env.step(np.zeros((2, 1))) for _ in range(2)]
    assert [(obs.ravel().tolist(), reward, cut) for obs, reward, _, cut, _ in steps] == [
        ([0, 1, 2], 2, False),
        ([1, 2, 3], 1, True),
    ]


def test_a_chunked_policy_with_history_exports():
    small_run("dql", horizon_steps=4, act_steps=2, cond_steps=3, schedule="cosine", max_q_backup=True)
    assert [policy()(np.zeros((batch, 3, 3))).shape for batch in (1, 7)] == [(1, 2, 1), (7, 2, 1)]


def test_the_averaged_actor_is_a_copy_until_it_starts_and_then_moves_every_fifth_step():
    agent = dql.Agent(dql.Args(ema_start=3, ema_decay=0.75, hidden_sizes=(4,), lr=0.1), box_spaces(dql))
    online, averaged = [], []
    for _ in range(5):
        agent.update(two_episodes())
        online.append(agent.policy.actor.net.output.bias.item())
        averaged.append(agent.averaged_actor.net.output.bias.item())
    assert averaged == pytest.approx([online[0], *[online[1]] * 3, 0.75 * online[1] + 0.25 * online[4]])


@pytest.mark.parametrize("eta, least, most", [(0.0, 0.3, 0.7), (2.0, 0.9, 1.0)])
def test_cloning_keeps_both_modes_and_q_moves_to_the_better(eta, least, most):
    """An actor that cloned its own samples, and not the data, would have no reason to be near either mode."""
    arrays = bandit(np.resize([-0.8, 0.8], 200), np.resize([0.0, 1.0], 200))
    bounds = {"action_low": (-1.0,), "action_high": (1.0,)}
    learn("dql", arrays, eta=eta, candidates=1, steps=500 if eta else 1000, batch_size=256, lr=1e-2, **bounds)
    actions = policy()(np.zeros((2000, 1)))
    # Five denoising steps leave some samples between the modes, even with a perfect network.
    assert np.median(np.abs(actions)) == pytest.approx(0.8, abs=0.25)
    assert least <= (actions > 0).mean() <= most


def test_all_zero_rewards_give_finite_losses_and_no_alarm(capsys):
    assert np.isfinite(learn("dql", random_arrays() | {"rewards": np.zeros(120)}, steps=50)["actor_loss"])
    assert "diverged" not in capsys.readouterr().err


def test_a_q_that_the_rewards_cannot_explain_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(dql.Agent, "target", lambda agent, batch: torch.full_like(batch.reward, 1000.0))
    learn("dql", bandit(np.resize([-0.8, 0.8], 200), np.resize([0.0, 1.0], 200)), steps=60, lr=0.1, gamma=0.9)
    assert "the critic has diverged" in capsys.readouterr().err


def test_more_act_steps_than_the_horizon_are_refused():
    with pytest.raises(dql.UsageError, match="--horizon-steps"):
        dql.prepare(dql.Args(horizon_steps=2, act_steps=3))


PLAIN, DEMONSTRATION = (1.0, 1.0, 3e-4, (256, 256, 256)), (10.0, 10.0, 1e-3, (128, 128))


@pytest.mark.parametrize(
    "words, begun, expected",
    [
        ("--seed 3", None, DEMONSTRATION),
        ("--eta 1 --hidden-sizes 8", None, (1.0, 10.0, 1e-3, (8,))),  # A flag holds even where it gives the default.
        ("--config mine.toml", None, (10.0, 1.0, 1e-3, (128, 128))),
        ("--dataset logs.npz", None, PLAIN),
        ("--env-id MountainCarContinuous-v0", None, PLAIN),
        ("--resume", PLAIN, PLAIN),
        ("--resume --run-dir runs/begun", PLAIN, PLAIN),
        ("--resume", DEMONSTRATION, DEMONSTRATION),
        ("", PLAIN, DEMONSTRATION),
    ],
)
def test_the_demonstration_changes_only_settings_that_nobody_chose(words, begun, expected, monkeypatch, capsys):
    names, trained = ("eta", "reward_scale", "lr", "hidden_sizes"), []
    Path("mine.toml").write_text("reward_scale = 1.0")
    if begun:
        Path("runs/begun").mkdir(parents=True)
        Path("runs/begun/args.json").write_text(json.dumps(dict(zip(names, begun, strict=True))))
    monkeypatch.setattr(sys, "argv", ["dql.py", *words.split()])
    monkeypatch.setattr(dql, "train", trained.append)
    dql.main()
    assert type(trained[0]) is dql.Args and tuple(getattr(trained[0], name) for name in names) == expected
    assert ("--lr 0.001" in capsys.readouterr().out) == (expected != PLAIN)


def test_the_demonstration_s_strong_q_term_is_not_for_chunks():
    assert dql._demonstration(dql.Args(horizon_steps=4)) == dql.Args(horizon_steps=4)


def test_the_demonstration_leaves_an_edited_default_alone(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["dql.py"])
    args = dql._demonstration(dql.Args(eta=0.0))
    assert (args.eta, args.reward_scale) == (0.0, 10.0)
