import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import bcq_discrete as bcq
from tests.helpers.support import ROOT, bandit, checkpoint, learn, policy, set_output, small_run, trained_agent


def spaces(first, last):
    return bcq.Spaces(1, [first], [last])


@pytest.mark.parametrize(
    "q, logits, threshold, best",
    [
        ([1, 2, 9, 5], [-9, 0, 0, -9], 0.3, 2),  # A mask that hid Q would give the first allowed action.
        ([1, 2, 9, 5], [0, -9, -9, -9], 0.3, 0),
        ([-1e9, -2e9, 0, 0], [-9, 0, -9, -9], 0.3, 1),
        ([1, 2, 9, 5], [0, 0, -1000, 0], 0.0, 2),
        ([1, 2, 9, 5], [0, 0.1, 0, 0], 1.0, 1),
    ],
)
def test_the_best_allowed_action(q, logits, threshold, best):
    acting = bcq.Policy(bcq.Args(unlikely_action_threshold=threshold), spaces(0, 3))
    set_output(acting.q[-1], *q)
    set_output(acting.behavior[-1], *logits)
    assert acting(torch.zeros(1, 1)) == best


def test_n_step_returns_stop_at_an_episodes_end():
    obs = torch.tensor([[0.0], [1], [10], [11]])
    reward, terminated = torch.tensor([[1.0, 1, 100, 100], [0, 0, 0, 1]])
    log = bcq.Log(obs, torch.zeros(4, 1), reward, obs + 1, terminated, torch.tensor([0, 0, 1, 1]))
    batch = bcq.batches(log, torch.arange(4), bcq.Args(n_step=3, gamma=0.9), spaces(-1, 1))
    assert batch.reward.tolist() == pytest.approx([1.9, 1, 190, 100])
    assert batch.discount.tolist() == pytest.approx([0.81, 0.9, 0, 0])
    assert batch.next_obs.flatten().tolist() == [2, 2, 12, 12] and batch.action.tolist() == [1] * 4


def test_one_update_by_hand():
    paper = bcq.parse_args(["--config", str(ROOT / "configs" / "bcq_discrete_paper.toml")])
    agent = bcq.Agent(replace(paper, hidden_sizes=()), spaces(0, 2))
    set_output(agent.policy.q[-1], 1.0, 2.0, 9.0)
    set_output(agent.policy.behavior[-1], 0.0, 0.0, -3.0)  # Action 2 is not allowed, so the online Q picks 1.
    set_output(agent.target_q[-1], 50.0, 6.0, 70.0)
    zero = torch.zeros(1, 1)
    metrics = agent.update(
        bcq.Batch(zero, torch.tensor([0]), torch.ones(1), zero, torch.tensor([0.5]), torch.tensor([True]))
    )
    huber, cross_entropy = (1 + 0.5 * 6 - 1) - 0.5, math.log(2 + math.exp(-3))
    assert metrics["q_loss"] == huber and metrics["loss"].item() == pytest.approx(huber + cross_entropy + 0.01 * 3)


@pytest.mark.parametrize("threshold, best", [(0.3, 0), (0.05, 1), (0.0, 2)])
def test_the_threshold_admits_ever_rarer_and_better_actions(threshold, best):
    """The commonest action is the worst, so anything above action 0 beats cloning."""
    actions = np.repeat([0, 1, 2], [900, 90, 10])
    learn("bcq_discrete", bandit(actions, actions * 1.0), unlikely_action_threshold=threshold, steps=400)
    assert policy()([[0]]).tolist() == [best]


def test_the_target_is_a_hard_copy():
    for steps, equal in (14, True), (15, False):
        small_run("bcq_discrete", steps=steps, run_dir=str(steps))
        state = checkpoint(str(steps))["agent"]
        assert torch.equal(state["target_q.0.weight"], state["policy.q.0.weight"]) == equal


def test_ids_may_start_below_zero():
    actions = np.resize([-1, 0, 1], 90)
    summary = learn("bcq_discrete", bandit(actions, actions == -1), env_id="toy_envs:FromMinusOne-v0", steps=100)
    assert policy()([[0]]).tolist() == [-1] and summary["eval_return"] == 1
    agent = trained_agent("bcq_discrete")
    agent.args.eval_epsilon = 0.6
    chosen = agent.sample(torch.zeros(3000, 1))
    assert set(chosen.tolist()) == {-1, 0, 1} and (chosen == -1).float().mean() == pytest.approx(0.6, abs=0.05)


def ids(actions, **options):
    np.savez("data.npz", **bandit(np.array(actions), np.zeros(len(actions))))
    small_run("bcq_discrete", **{"env_id": None, "steps": 1} | options)
    return checkpoint()["spaces"]["low"], checkpoint()["spaces"]["high"]


@pytest.mark.parametrize(
    "options, last, unseen",
    [({"env_id": "toy_envs:Five-v0"}, 4, "1, 4"), ({"num_actions": 5}, 4, "1, 4"), ({}, 3, "1")],
)
def test_the_number_of_actions(options, last, unseen, capsys):
    assert ids([0, 2, 3], **options) == ([0], [last])
    assert f"never chosen: [{unseen}]\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "actions, options, message",
    [
        ([0, 0.5], {}, "one id from 0 to 0.*continuous actions, use iql.py"),
        ([[0, 1], [1, 0]], {}, "not every action is one id"),
        ([0, 1, 7], {"num_actions": 5}, "one id from 0 to 4.*--num-actions"),
        ([0, 1], {"num_actions": 3, "env_id": "toy_envs:Five-v0"}, "there are 5 ids"),
        ([0, 1], {"env_id": "Pendulum-v1"}, "Box.*one Discrete.*iql.py"),
    ],
)
def test_actions_that_are_no_ids_are_refused(actions, options, message):
    with pytest.raises(bcq.UsageError, match=message):
        ids(actions, **options)


def test_stop_return_ends_the_run_for_good():
    with pytest.raises(bcq.UsageError, match="--stop-return needs an --env-id"):
        small_run("bcq_discrete", stop_return=5.0, env_id=None)
    assert small_run("bcq_discrete", stop_return=5.0, save_freq=0)["steps"] == checkpoint()["step"] == 20
    assert small_run("bcq_discrete", stop_return=5.0, resume=True)["steps"] == 20


@pytest.mark.parametrize("threshold", [0.0, 0.3])
def test_an_id_that_never_occurs_is_never_chosen(threshold):
    """Every logged action is punished, so an untrained output looks best."""
    rng = np.random.default_rng(0)
    actions, obs = rng.choice([0, 1, 2, 99], 300), rng.normal(size=(300, 2))
    learn("bcq_discrete", bandit(actions, -5 - rng.random(300), obs), steps=50, unlikely_action_threshold=threshold)
    broken = [[np.nan, 0], [np.nan, np.nan], [np.inf, -np.inf], [3e38, -3e38]]
    assert set(policy()([*100 * rng.normal(size=(500, 2)), *broken])) <= {0, 1, 2, 99}


def test_the_rate_falls_linearly_unless_that_is_switched_off():
    for anneal, lr in (True, 0.01 / 40), (False, 0.01):
        small_run("bcq_discrete", lr=0.01, anneal_lr=anneal, run_dir=str(anneal))
        assert checkpoint(str(anneal))["agent"]["optimizer.lr"].item() == pytest.approx(lr, rel=1e-4)


def test_a_row_that_calibrates_teaches_the_behaviour_model_only_doubt():
    """The model is sure of the wrong action."""
    agent = bcq.Agent(bcq.Args(hidden_sizes=(), imitation_logits_penalty=0.0, calibrate=True), spaces(0, 1))
    set_output(agent.policy.behavior[-1], -3.0, 3.0)
    zero = torch.zeros(1, 1)
    agent.update(bcq.Batch(zero, torch.tensor([0]), zero[0], zero, zero[0], torch.tensor([True])))
    assert agent.policy.doubt > 0 and agent.policy.behavior[-1].bias.tolist() == [-3, 3]


def test_a_broken_sensor_gives_a_logged_id_where_the_log_lacks_the_first():
    rng = np.random.default_rng(0)
    learn("bcq_discrete", bandit(rng.integers(17, 24, 100), rng.random(100), rng.normal(size=(100, 2))), steps=5)
    assert set(policy()([[np.nan, 0], [np.inf, 0]])) <= set(range(17, 24))
