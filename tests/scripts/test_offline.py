"""Pitfalls that the offline scripts share."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.helpers.support import (
    OFFLINE,
    arrays_for,
    bandit,
    checkpoint,
    learn,
    module,
    policy,
    same_weights,
    small_options,
    small_run,
    trained_agent,
)
from toy_envs import Toy

CONTINUOUS = ["iql", "dql"]


@pytest.mark.parametrize("name", OFFLINE)
def test_shapes_and_dtypes_do_not_change_a_run(name):
    arrays = arrays_for(name)
    np.savez("flat.npz", **arrays | {"actions": arrays["actions"].ravel()})
    np.savez("columns.npz", **{key: array.reshape(120, -1).astype(float) for key, array in arrays.items()})
    for file in "flat", "columns":
        small_run(name, dataset=f"{file}.npz", run_dir=file, eval_freq=0)
    assert same_weights("flat", "columns")


@pytest.mark.parametrize("name", OFFLINE)
def test_without_an_environment_it_trains_on_every_row_and_reports_no_score(name, monkeypatch):
    """An observation holds its row's number."""
    script, seen, update = module(name), set(), module(name).Agent.update

    def watched(agent, batch):
        seen.update(batch.obs.flatten().tolist())
        return update(agent, batch)

    monkeypatch.setattr(script.Agent, "update", watched)
    rows = np.arange(100.0)
    summary = learn(name, bandit(rows % 3, rows % 2, rows), steps=3, batch_size=512, hidden_sizes=())
    assert sorted(seen) == rows.tolist() and not [key for key in summary if "eval" in key or "held" in key]
    assert Path("run/policy.pt2").exists() and not Path("run/policy_best.pt2").exists()


@pytest.mark.parametrize("name", OFFLINE)
def test_without_a_dataset_it_collects_one(name, monkeypatch, capsys):
    script, collect = module(name), module(name).random_steps
    monkeypatch.setattr(script, "random_steps", lambda env, seed: collect(env, seed, 1000))
    assert small_run(name, dataset=None, env_id=None)["transitions"] == 1000
    assert "No --dataset" in capsys.readouterr().out
    assert checkpoint()["settings"]["env_id"] == ("CartPole-v1" if name == "bcq_discrete" else "Pendulum-v1")


@pytest.mark.parametrize("name", ["iql", pytest.param("dql", marks=pytest.mark.long)])
def test_real_units_and_an_unmoving_joint(name):
    rng = np.random.default_rng(0)
    obs = np.column_stack([rng.normal(1000, 50, 500), np.full(500, 0.7)])
    actions = np.column_stack([rng.normal(70, 2, 500), rng.normal(-2, 0.05, 500), np.full(500, 0.25)])
    arrays = bandit(actions, np.ones(500), obs)
    bounds = {"action_low": (0.0, -3.0, 0.25), "action_high": (100.0, -1.0, 0.25)}
    cloning = {"eta": 0.0, "predict_epsilon": False, "denoising_steps": 1, "candidates": 1} if name == "dql" else {}
    learn(name, arrays, steps=300, **bounds, **cloning)
    act = policy()
    usual = act(obs)
    assert np.abs(usual.mean(0) - [70, -2, 0.25]).max() < 2 and abs(usual[:, 1].mean() + 2) < 0.05
    assert (usual[:, 2] == 0.25).all()
    extreme = act([[1e30, -1e30], [-3e38, 3e38], [0, 0]])
    assert (extreme >= bounds["action_low"]).all() and (extreme <= bounds["action_high"]).all()
    standardize = trained_agent(name).policy.standardize
    assert standardize(torch.tensor([1050, 0.701])).tolist() == pytest.approx(
        [(1050 - obs[:, 0].mean()) / obs[:, 0].std(), 0], abs=2e-3
    )


@pytest.mark.parametrize("name", CONTINUOUS)
def test_bounds_come_from_flags_then_the_environment_then_the_data(name):
    np.savez("data.npz", **arrays_for(name) | {"actions": np.resize([-1.5, 0, 0.5], 120)})

    def bounds(env_id=None, **options):
        spaces = checkpoint(small_run(name, env_id=env_id, steps=1, run_dir=None, **options)["run_dir"])["spaces"]
        return spaces["low"], spaces["high"]

    assert bounds() == ([-1.5], [0.5]) and bounds("Pendulum-v1") == ([-2], [2])
    assert bounds("Pendulum-v1", action_low=(-1.0,)) == ([-1], [2])
    assert bounds("Pendulum-v1", action_high=(3.0,)) == ([-2], [2])  # Never beyond the environment's.
    for options, message in [
        ({"action_low": (0.0, 0.0)}, "one value, or 1"),
        ({"action_low": (1.0,), "action_high": (0.0,)}, "keep --action-low below"),
    ]:
        with pytest.raises(module(name).UsageError, match=message):
            bounds(**options)


@pytest.mark.parametrize("name", [*CONTINUOUS, "td3", "ppo"])
def test_no_action_lies_beyond_a_bound_that_float32_cannot_hold(name):
    """In float32, 0.05 rounds up and -1.606 down."""
    script, low, high = module(name), [0.0, -1.606], [0.05, 3.142]
    actions = gym.spaces.Box(np.array(low), np.array(high), dtype=float)
    rng, given = np.random.default_rng(0), {}
    if name in OFFLINE:
        given["data"] = bandit(rng.uniform(low, high, (50, 2)), rng.random(50), rng.random(50))
    args = script.Args(**small_options(name, hidden_sizes=(), steps=12))
    script.train(args, **given, env=lambda: Toy(actions, observe=lambda t: [t], ends_at=3))
    acting = trained_agent(name).policy
    for weight in acting.parameters():
        weight.data.fill_(10.0)
    chosen = acting(torch.tensor([[-1e9], [1e9]])).double().numpy()
    assert (chosen >= low).all() and (chosen <= high).all()
    np.testing.assert_allclose(np.sort(chosen, 0), [low, high], atol=1e-6)


def test_whole_numbered_floats_are_continuous_and_declared_ids_are_not():
    arrays = bandit(np.resize([20.0, 30.0, 40.0], 60), np.zeros(60))
    learn("iql", arrays, steps=100)
    action = policy()([[0]])
    assert action.dtype == np.float32 and 25 < action.item() < 35
    with pytest.raises(module("iql").UsageError, match="bcq_discrete.py"):
        learn("iql", arrays | {"discrete_action": True}, run_dir="other")


@pytest.mark.parametrize("name", CONTINUOUS)
def test_reward_scaling(name, monkeypatch):
    script, arrays, seen, update = module(name), arrays_for(name), set(), module(name).Agent.update
    monkeypatch.setattr(script.Agent, "update", lambda a, batch: seen.update(batch.reward.tolist()) or update(a, batch))
    np.savez("data.npz", **arrays | {"rewards": np.repeat([0, 1, 2, 3, 4, 5], 20)})  # Returns of 0 to 100.
    assert small_run(name, normalize_returns=True, reward_scale=2.0, reward_shift=-1.0)["reward_multiplier"] == 20
    assert seen == {-1, 19, 39, 59, 79, 99}

    np.savez("data.npz", **arrays | {"rewards": np.ones(120)})
    with pytest.raises(script.UsageError, match="--normalize-returns needs .*differ"):
        small_run(name, normalize_returns=True, run_dir="equal")


@pytest.mark.parametrize(
    "name, option",
    [
        ("iql", {"normalize_returns": True}),
        ("dql", {"normalize_returns": True}),
        ("dql", {"horizon_steps": 2}),
        ("dql", {"cond_steps": 2}),
        ("bcq_discrete", {"n_step": 3}),
    ],
)
def test_shuffled_rows_train_but_what_needs_order_is_refused_by_name(name, option):
    order = np.random.default_rng(0).permutation(120)
    np.savez("data.npz", **{key: array[order] for key, array in arrays_for(name).items()})
    with pytest.raises(module(name).UsageError, match=f"{next(iter(option)).replace('_', '-')}"):
        small_run(name, **option)
    assert small_run(name, steps=1, **{"n_step": 1} if "n_step" in option else {})["transitions"] == 120


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.long] * (x != "bcq_discrete")) for x in OFFLINE])
def test_a_cut_off_is_bootstrapped_through(name):
    """Reward 1 for ever at gamma 0.9 is worth 10, though every episode stops after five steps."""
    obs, zeros = np.resize([-1, 1], 100), np.zeros(100)
    arrays = {"states": obs, "actions": zeros, "rewards": np.ones(100), "next_states": -obs, "dones": zeros}
    arrays["timeouts"] = np.arange(100) % 5 == 4
    options = {
        "iql": {"steps": 1000, "target_update_rate": 0.05},  # With a faster target, Q and V chase each other.
        "dql": {"steps": 300, "lr": 0.01, "target_update_rate": 0.5, "denoising_steps": 1},
        "bcq_discrete": {"steps": 300, "lr": 0.01, "target_update_freq": 5},
    }
    assert learn(name, arrays, gamma=0.9, reward_scale=1.0, **options[name])["q_mean"] == pytest.approx(10, abs=0.5)


CLONING = {
    "iql": {"beta": 0},
    "dql": {"eta": 0, "candidates": 1},
    "bcq_discrete": {"unlikely_action_threshold": 1},
}


@pytest.mark.parametrize("name", OFFLINE)
def test_a_log_without_rewards_is_cloned(name, capsys):
    np.savez("data.npz", **arrays_for(name) | {"rewards": np.zeros(120)})
    small_run(name, eval_freq=0, steps=20)
    assert "cloning" in capsys.readouterr().out and CLONING[name].items() <= checkpoint()["settings"].items()
    assert small_run(name, eval_freq=0, resume=True)["steps"] == 40


@pytest.mark.parametrize("name", OFFLINE)
def test_only_an_observation_that_never_moves_is_ignored_and_that_is_said(name, capsys):
    """float32 holds the last in steps of 0.5."""
    wobble = np.random.default_rng(0).integers(-3, 4, 100)
    learn(name, bandit(wobble % 3, wobble, np.c_[wobble, np.full(100, 0.7), 8e6 + wobble]), steps=1)
    assert "Ignoring the observations that never move: [1]" in capsys.readouterr().out
    seen = trained_agent(name).policy.standardize(torch.tensor([3, 0.8, 8e6 + 3])).tolist()
    assert seen[0] > 1 and seen[1] == 0 and seen[2] == pytest.approx(seen[0], abs=0.15)
