"""Action masks, and spaces of several discrete dimensions. picture_envs.Doors raises on an illegal action."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import bcq_discrete as bcq
import ppo
from tests.helpers.support import bandit, learn, policy, set_output, small_run

DOORS = {"env_id": "picture_envs:Doors-v0", "action_mask": True}

PAIRS = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1]])


def doors_log(rows=400):
    rng = np.random.default_rng(0)
    masks = PAIRS[rng.integers(4, size=rows)]
    actions = np.array([rng.choice(np.flatnonzero(mask)) for mask in masks])
    return bandit(actions, actions) | {"action_mask": masks, "next_action_mask": masks}


def test_probabilities_and_entropy_count_only_legal_actions():
    actor = ppo.Policy(ppo.Args(action_mask=True), ppo.Spaces(5, [0], [3], True))
    last = [layer for layer in actor.modules() if isinstance(layer, torch.nn.Linear)][-1]
    set_output(last, 0.0, 50.0, math.log(3), 50.0)
    output = actor.actor(torch.tensor([[0.0, 1, 0, 1, 0]]))
    log_prob, entropy = actor.head.log_prob_and_entropy(output, torch.tensor([[2]]))
    assert log_prob.item() == pytest.approx(math.log(0.75))
    assert entropy.item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    (log_prob + entropy).backward()
    assert last.bias.grad[[1, 3]].tolist() == [0, 0] and last.bias.grad.isfinite().all()


def test_bcqs_target_takes_the_best_legal_action_and_a_legal_one_beats_the_rule_on_unseen_ids():
    agent = bcq.Agent(bcq.Args(action_mask=True), bcq.Spaces(5, [0], [3], unseen=[3]))
    for net in agent.policy.q, agent.target_q:
        set_output(net[-1], 1.0, 2.0, 9.0, 5.0)
    set_output(agent.policy.behavior[-1], 0.0, 0.0, 30.0, 0.0)  # The illegal action may not bar the others either.
    next_obs = torch.tensor([[0.0, 1, 1, 0, 1], [0, 0, 0, 0, 1]])
    assert agent.policy(next_obs).tolist() == [1, 3]
    first = torch.zeros(2, dtype=torch.long)  # Worth 1, against targets of 2 and 5.
    metrics = agent.update(bcq.Batch(next_obs, first, torch.zeros(2), next_obs, torch.ones(2), first > 0))
    assert metrics["q_loss"] == (0.5 + 3.5) / 2


@pytest.mark.parametrize("name", ["ppo", "bcq_discrete"])
def test_the_policy_takes_the_highest_legal_action(name):
    options = {"steps": 2048, "num_steps": 64} if name == "ppo" else {"arrays": doors_log(), "steps": 200}
    learn(name, **DOORS, **options, gamma=0.0, **{"eval_epsilon": 0.5} if name != "ppo" else {})
    assert policy()(np.c_[np.zeros(4), PAIRS]).tolist() == [1, 2, 2, 3]
    for broken in 1e30, np.inf, np.nan:
        assert policy()(np.c_[np.full(4, broken), np.eye(4)]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "name, options",
    [
        ("ppo", {"env_kwargs": {"counts": [2, 5, 3]}}),
        ("ppo", {"workers": True}),
        ("ppo_gru", {}),
        ("ppo_pixels", {"frame_stack": 2}),
    ],
)
def test_ppo_draws_no_illegal_action(name, options):
    assert small_run(name, **DOORS, **options, steps=100, save_freq=0, eval_freq=0)["steps"] == 100


def test_a_broken_sensor_gives_an_id_that_exists_in_each_dimension():
    small_run("ppo", env_id="toy_envs:Multi-v0", steps=10)
    assert gym.spaces.MultiDiscrete([3, 2]).contains(policy()([[np.nan]])[0])


@pytest.mark.parametrize(
    "options, error, said",
    [
        ({"env_kwargs": {"stuck_at": 4}}, "TrainingError", "allows no action"),
        ({"env_kwargs": {"mask": [1, 1]}}, "UsageError", "must have 4 values"),
        ({"env_kwargs": {"mask": [0, 0, -1e9, 0]}}, "UsageError", "allows no action"),
        ({"env_id": "CartPole-v1"}, "UsageError", "action_mask"),
        ({"env_id": "Pendulum-v1"}, "UsageError", "needs discrete actions"),
    ],
)
def test_a_wrong_mask_is_named(options, error, said):
    with pytest.raises(getattr(ppo, error), match=said):
        small_run("ppo", **DOORS | options)


def test_each_mask_ends_its_own_observation_and_the_next_is_never_guessed():
    obs = np.arange(4.0)[:, None]
    arrays = {"states": obs[:-1], "next_states": obs[1:], "actions": [0, 0, 1], "rewards": obs[1:], "dones": [0, 0, 1]}
    arrays["action_mask"] = PAIRS[:3]
    with pytest.raises(bcq.UsageError, match="next_action_mask.*plainrl bcq-discrete"):
        bcq.read_log(bcq.Args(action_mask=True), arrays)
    log = bcq.read_log(bcq.Args(action_mask=True), arrays | {"next_action_mask": PAIRS[1:]})
    assert (
        log.obs.tolist() == np.c_[obs, PAIRS][:-1].tolist() and log.next_obs.tolist() == np.c_[obs, PAIRS][1:].tolist()
    )


@pytest.mark.parametrize("none_legal", [True, False])
def test_a_wrong_row_of_the_log_is_named(none_legal):
    log = doors_log(20)
    log["action_mask"][7] = 0 if none_legal else 1 - log["action_mask"][7]
    with pytest.raises(bcq.UsageError, match="forbids the action of row 7"):
        learn("bcq_discrete", log, action_mask=True)


def test_multidiscrete_observations_are_one_hot_and_multibinary_actions_are_learned():
    assert learn("ppo", env_id="picture_envs:Switches-v0", steps=2048, num_steps=64, gamma=0.0)["eval_return"] == 10
    assert policy()([[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]).tolist() == [[1, 0], [0, 1]]


@pytest.mark.long
@pytest.mark.parametrize("name", ["ppo", "bcq_discrete"])
def test_the_exported_file_takes_only_legal_actions(name, real_export):
    np.savez("data.npz", **doors_log())
    small_run(name, **DOORS, eval_freq=0)
    assert policy()(np.c_[np.zeros(4), np.eye(4)]).tolist() == [0, 1, 2, 3]
