import math

import numpy as np
import pytest
import torch

import plainrl
from tests.helpers.commands import tiny_run
from tests.helpers.policy_fixtures import bandit, save_run, train

COUNTER, IDS = "PolicyTestCounter-v0", "PolicyTestCounterIds-v0"


@pytest.mark.parametrize(
    "name, env_id, options, action_shape",
    [
        ("iql", COUNTER, {"dropout": 0.5}, (2,)),
        ("dql", COUNTER, {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "candidates": 2}, (2, 2)),
        ("bcq_discrete", IDS, {"eval_epsilon": 0.5}, ()),
        ("td3", COUNTER, {}, (2,)),
        ("ddpg", IDS, {"epsilon": 0.5}, ()),
        ("ppo", COUNTER, {}, (2,)),
        ("ppo", "PolicyTestCounterMulti-v0", {}, (2,)),
    ],
)
def test_every_script_acts_samples_and_values_one_observation_or_many(name, env_id, options, action_shape):
    policy = save_run("run", name, env_id, **options)
    before = torch.get_rng_state()
    agent = plainrl.load("run")
    assert torch.equal(before, torch.get_rng_state()) and agent.action_shape == action_shape
    obs = np.random.default_rng(0).normal(size=(5, *agent.obs_shape))
    torch.manual_seed(3)
    actions = policy(torch.tensor(obs).float()).numpy()
    assert np.array_equal(agent.act(obs, seed=3), actions) and agent.act(obs[0].tolist()).shape == action_shape

    same = np.repeat(obs[:1], 50, axis=0)
    drawn = agent.sample(same, seed=1)
    assert drawn.shape == (50, *action_shape) and len(np.unique(drawn, axis=0)) > 1
    assert np.array_equal(drawn, agent.sample(same, seed=1)) and not np.array_equal(drawn, agent.sample(same))
    assert (drawn >= agent.module.spaces.low).all() and (drawn <= agent.module.spaces.high).all()

    assert agent.state_value(obs).shape == (5,) and agent.state_value(obs[0]).shape == ()
    if name == "ppo":
        with pytest.raises(plainrl.UsageError, match="state_value"):
            agent.q_value(obs, actions)
        return
    values = agent.q_value(obs, actions)
    assert agent.q_value(obs[2].tolist(), actions[2].tolist()) == pytest.approx(values[2], abs=1e-5)
    assert agent.q_value(obs[2], actions)[2] == pytest.approx(values[2], abs=1e-5)
    assert name in ("iql", "dql") or agent.state_value(obs) == pytest.approx(values)


@pytest.mark.parametrize(
    "name, options",
    [("iql", {"normalize_returns": True, "reward_scale": 0.002}), ("bcq_discrete", {"reward_scale": 0.01})],
)
def test_values_are_in_raw_reward_units(name, options):
    ids = np.arange(200) % 2
    actions = ids if name == "bcq_discrete" else 100.0 + 50 * ids[:, None]
    np.savez("data.npz", **bandit(actions, 100.0 + 200 * ids))
    sizes = {"steps": 200, "hidden_sizes": (32, 32), "batch_size": 64, "save_freq": 0, "log_freq": 0}
    train(name, env_id=None, reward_shift=-1.0, lr=0.01, **sizes, **options)
    agent = plainrl.load("run")
    assert agent.q_value([0.0], actions[:2], steps_left=1) == pytest.approx([100, 300], abs=3)
    with pytest.raises(plainrl.UsageError, match="steps_left"):
        agent.q_value([0.0], actions[0])


def test_the_shift_is_taken_out_once_for_each_step_that_is_left():
    save_run("run", "iql", COUNTER, notes={"reward_multiplier": 4.0}, reward_shift=-1.0, gamma=0.5)
    agent = plainrl.load("run/checkpoints/step_1.pt")
    agent.module.value[-1].weight.zero_()
    agent.module.value[-1].bias.fill_(6.0)
    assert agent.state_value([[0]] * 3, steps_left=[1, 2, math.inf]).tolist() == [7 / 4, 7.5 / 4, 8 / 4]


def test_an_observation_may_be_the_environments_dict():
    tiny_run("td3", env_id="PolicyTestCounterNested-v0", steps=12)
    agent = plainrl.load("run")
    assert agent.act({"odd": 1, "count": [3]}).tolist() == agent.act([3, 0, 1]).tolist()
    save_run("alone", "td3", "PolicyTestCounterNested-v0")  # A script by itself does not note the members.
    with pytest.raises(plainrl.UsageError, match="gymnasium.spaces.flatten"):
        plainrl.load("alone").act({"odd": 1, "count": [3]})


def test_what_has_no_answer_is_refused():
    save_run("run", "td3", IDS, notes={"obs_names": ["count"]})
    save_run("cloned", "iql", COUNTER, notes={"no_rewards": True})
    save_run("plain", "iql", COUNTER, beta=0.0)
    agent = plainrl.load("run")
    for call, cause in [
        (lambda: agent.act([1, 2]), r"shape \(1,\) \(count\)"),
        (lambda: agent.act(["one"]), "no array of numbers"),
        (lambda: agent.act([math.nan]), "NaN"),
        (lambda: agent.q_value([0], 2), "no id from"),
        (lambda: agent.q_value([0], 0.5), "no id from"),
        (lambda: agent.q_value([[0], [1]], [0, 0, 0]), "2 observations and 3 actions"),
        (lambda: plainrl.load("cloned").state_value([0]), "no rewards"),
        (lambda: plainrl.load("plain").q_value([0], [0, 10]), "trained no critic"),
        (lambda: plainrl.load("absent"), "does not exist"),
    ]:
        with pytest.raises(plainrl.UsageError, match=cause):
            call()
