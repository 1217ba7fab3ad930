import math

import numpy as np
import pytest
import torch

import bcq_discrete as bcq
from tests.helpers.support import bandit, checkpoint, learn, policy, set_output, small_run, trained_agent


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
    assert bcq.constrained_argmax(torch.tensor([q]).float(), torch.tensor([logits]).float(), threshold) == best


def test_n_step_returns_stop_at_an_episodes_end():
    obs = torch.tensor([[0.0], [1], [10], [11]])
    log = bcq.Batch(obs, torch.zeros(4, 1), torch.tensor([1.0, 1, 100, 100]), obs + 1, torch.tensor([0.0, 0, 0, 1]))
    jumps = bcq.n_step_jumps(log, torch.tensor([1, 1, 3, 3]), 3, 0.9, first_id=-1)
    assert jumps.reward.tolist() == pytest.approx([1.9, 1, 190, 100])
    assert jumps.discount.tolist() == pytest.approx([0.81, 0.9, 0, 0])
    assert jumps.next_obs.flatten().tolist() == [2, 2, 12, 12] and jumps.action.tolist() == [1] * 4


def test_one_update_by_hand():
    spaces = bcq.Spaces([{"key": "obs", "size": 1, "one_hot_start": None}], [0], [2], discrete=True)
    agent = bcq.Agent(bcq.Args(hidden_sizes=()), spaces)
    set_output(agent.policy.q[-1], 1.0, 2.0, 9.0)
    set_output(agent.policy.behavior[-1], 0.0, 0.0, -3.0)  # Action 2 is not allowed, so the online Q picks 1.
    set_output(agent.target_q[-1], 50.0, 6.0, 70.0)
    zero = torch.zeros(1, 1)
    metrics = agent.update(bcq.Jumps(zero, torch.tensor([0]), torch.ones(1), zero, torch.tensor([0.5])))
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
    chosen = torch.cat([bcq.epsilon_greedy(agent)(torch.zeros(1, 1)) for _ in range(300)])
    assert set(chosen.tolist()) == {-1, 0, 1} and (chosen == -1).float().mean() == pytest.approx(0.6, abs=0.12)


def ids(actions, **options):
    np.savez("data.npz", **bandit(np.array(actions), np.zeros(len(actions))))
    args = bcq.Args(dataset="data.npz", **options)
    return bcq.action_ids(args, bcq.load_data(args)[0])


@pytest.mark.parametrize(
    "options, last, unseen",
    [({"env_id": "toy_envs:Five-v0"}, 4, "1, 4"), ({"num_actions": 5}, 4, "1, 4"), ({}, 3, "1")],
)
def test_the_number_of_actions(options, last, unseen, capsys):
    assert ids([0, 2, 3], **options) == ([0], [last])
    assert capsys.readouterr().err.endswith(f"never chosen: {unseen}\n")


@pytest.mark.parametrize(
    "actions, options, message",
    [
        ([0, 0.5], {}, "row 1 is 0.5"),
        ([[0, 1], [1, 0]], {}, "2 columns"),
        ([0, 1, 7], {"num_actions": 5}, "row 2 is 7"),
        ([0, 1], {"num_actions": 3, "env_id": "toy_envs:Five-v0"}, "environment has 5"),
        ([0, 1], {"env_id": "Pendulum-v1"}, "Box actions"),
    ],
)
def test_actions_that_are_no_ids_are_refused(actions, options, message):
    with pytest.raises(bcq.UsageError, match=message):
        ids(actions, **options)


def test_stop_return_ends_the_run_for_good():
    with pytest.raises(bcq.UsageError, match="--stop-return needs evaluations"):
        small_run("bcq_discrete", stop_return=5.0, env_id=None)
    assert small_run("bcq_discrete", stop_return=5.0, save_freq=0)["steps"] == checkpoint()["step"] == 20
    assert small_run("bcq_discrete", stop_return=5.0, resume=True)["steps"] == 20


@pytest.mark.parametrize(
    "values, n_step, warned", [([100.0, 101, 0], 3, True), ([100.0, 110, 0], 3, False), ([100.0, 101, 0], 10, False)]
)
def test_a_gap_between_actions_that_drift_can_close_leads_to_longer_returns(values, n_step, warned, capsys):
    agent = bcq.Agent(bcq.Args(n_step=n_step), bcq.Spaces(**checkpoint(small_run("bcq_discrete")["run_dir"])["spaces"]))
    set_output(agent.policy.q[-1], *values[: agent.policy.count])
    obs, zeros = torch.zeros(4, agent.spaces.obs_dim), torch.zeros(4)
    capsys.readouterr()
    bcq.print_diagnostics(agent, bcq.Jumps(obs, zeros.long(), zeros, obs, zeros))
    assert ("1.0% of Q" in (said := capsys.readouterr().err)) == ("bcq_discrete_replay.toml" in said) == warned


@pytest.mark.parametrize("values, warned", [([-100.0, -101, 0, 0], True), ([-100.0, -150, 0, 0], False)])
def test_ids_that_were_never_logged_take_no_part_in_that_gap(values, warned, capsys):
    spaces = checkpoint(small_run("bcq_discrete")["run_dir"])["spaces"] | {"low": [0], "high": [3], "unseen": [2, 3]}
    agent = bcq.Agent(bcq.Args(n_step=3), bcq.Spaces(**spaces))
    set_output(agent.policy.q[-1], *values)
    obs, zeros = torch.zeros(4, agent.spaces.obs_dim), torch.zeros(4)
    capsys.readouterr()
    bcq.print_diagnostics(agent, bcq.Jumps(obs, zeros.long(), zeros, obs, zeros))
    assert ("bcq_discrete_replay.toml" in capsys.readouterr().err) == warned
