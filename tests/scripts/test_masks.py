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
PARTS = [{"key": "obs", "size": 1, "one_hot_start": None}, {"key": "action_mask", "size": 4, "one_hot_start": None}]
PAIRS = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1]])


def doors_log(rows=400):
    rng = np.random.default_rng(0)
    masks = PAIRS[rng.integers(4, size=rows)]
    actions = np.array([rng.choice(np.flatnonzero(mask)) for mask in masks])
    return bandit(actions, actions) | {"action_mask": masks}


def test_probabilities_and_entropy_count_only_legal_actions():
    actor = ppo.Policy(ppo.Args(), ppo.Spaces(PARTS, [0], [3], True))
    set_output(actor.actor[-1], 0.0, 50.0, math.log(3), 50.0)
    output, _ = actor.output(torch.tensor([[0.0, 1, 0, 1, 0]]))
    log_prob, entropy = actor.head.log_prob_and_entropy(output, torch.tensor([[2]]))
    assert log_prob.item() == pytest.approx(math.log(0.75))
    assert entropy.item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    (log_prob + entropy).backward()
    assert actor.actor[-1].bias.grad[[1, 3]].tolist() == [0, 0] and actor.actor[-1].bias.grad.isfinite().all()


def test_bcqs_target_takes_the_best_legal_action_and_a_legal_one_beats_the_rule_on_unseen_ids():
    agent = bcq.Agent(bcq.Args(unlikely_action_threshold=0.3), bcq.Spaces(PARTS, [0], [3], True, unseen=[3]))
    for net in agent.policy.q, agent.target_q:
        set_output(net[-1], 1.0, 2.0, 9.0, 5.0)
    set_output(agent.policy.behavior[-1], 0.0, 0.0, 30.0, 0.0)  # The illegal action may not bar the others either.
    next_obs = torch.tensor([[0.0, 1, 1, 0, 1], [0, 0, 0, 0, 1]])
    assert agent.target(bcq.Batch(None, None, torch.zeros(2), next_obs, torch.ones(2), None)).tolist() == [2, 5]


@pytest.mark.parametrize("name", ["ppo", "bcq_discrete"])
def test_the_policy_takes_the_highest_legal_action(name):
    options = {"steps": 2048, "num_steps": 64} if name == "ppo" else {"arrays": doors_log(), "steps": 200}
    summary = learn(name, **DOORS, **options, gamma=0.0, **{"eval_epsilon": 0.5} if name != "ppo" else {})
    assert summary["observations"] == PARTS
    assert policy()(np.c_[np.zeros(4), PAIRS]).tolist() == [1, 2, 2, 3]
    assert policy()(np.c_[np.full(4, 1e30), np.eye(4)]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{"env_kwargs": {"counts": [2, 5, 3]}}, {"workers": True, "frame_stack": 2}])
def test_ppo_draws_no_illegal_action(options):
    assert small_run("ppo", **DOORS, **options, steps=200, save_freq=0)["steps"] == 200


@pytest.mark.parametrize(
    "options, error, said",
    [
        ({"env_kwargs": {"stuck_at": 4}}, "TrainingError", "allows no action"),
        ({"env_kwargs": {"mask": [1, 1]}}, "UsageError", "do not fit"),
        ({"env_kwargs": {"mask": [0, 0, -1e9, 0]}}, "UsageError", "allows no action"),
        ({"env_id": "CartPole-v1"}, "UsageError", "action_mask"),
        ({"env_id": "Pendulum-v1"}, "UsageError", "needs discrete actions"),
    ],
)
def test_a_wrong_mask_is_named(options, error, said):
    with pytest.raises(getattr(ppo, error), match=said):
        small_run("ppo", **DOORS | options)


def test_the_next_mask_is_the_following_rows_and_never_another_episodes():
    obs = np.arange(7.0)[:, None]
    log = {"obs": obs[:-1], "next_obs": obs[1:], "actions": [0, 0, 1, 0, 0, 0], "rewards": obs[1:, 0]}
    log |= {"action_mask": PAIRS[[0, 1, 2, 3, 0, 1]], "truncated": [0, 0, 1, 0, 0, 0], "terminated": [0] * 5 + [1]}
    data = bcq.load_data(bcq.Args(action_mask=True), log, None)[0]
    assert data.obs[:, 0].tolist() == [0, 1, 3, 4, 5] and data.episode.tolist() == [0, 0, 1, 1, 1]
    assert data.next_obs[:4, 1:].tolist() == PAIRS[[1, 2, 0, 1]].tolist()
    data = bcq.load_data(bcq.Args(action_mask=True), log | {"next_action_mask": PAIRS[[1, 2, 0, 0, 1, 1]]}, None)[0]
    assert len(data.obs) == 6 and data.next_obs[2, 1:].tolist() == PAIRS[0].tolist()


@pytest.mark.parametrize("none_legal", [True, False])
def test_a_wrong_row_of_the_log_is_named(none_legal):
    log = doors_log(20)
    log["action_mask"][7] = 0 if none_legal else 1 - log["action_mask"][7]
    with pytest.raises(bcq.UsageError, match="in row 7 the action_mask forbids"):
        learn("bcq_discrete", log, action_mask=True)


def test_multidiscrete_observations_are_one_hot_and_multibinary_actions_are_learned():
    assert learn("ppo", env_id="picture_envs:Switches-v0", steps=2048, num_steps=64, gamma=0.0)["eval_return"] == 10
    assert policy()([[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]).tolist() == [[1, 0], [0, 1]]


def test_a_member_named_like_the_mask_is_not_taken_twice():
    members = {"action_mask": gym.spaces.MultiBinary(3), "camera": gym.spaces.Box(0, 255, (8, 8), np.uint8)}
    spaces = ppo.describe(gym.spaces.Dict(members), gym.spaces.Discrete(3), ppo.Args(cnn=True, action_mask=True))
    assert [part["key"] for part in spaces.obs_parts] == ["obs/camera", "action_mask"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["ppo", "bcq_discrete"])
def test_the_exported_file_takes_only_legal_actions(name, real_export):
    np.savez("data.npz", **doors_log())
    small_run(name, **DOORS, eval_freq=0)
    assert policy()(np.c_[np.zeros(4), np.eye(4)]).tolist() == [0, 1, 2, 3]
