"""Pitfalls that the offline scripts share."""

import numpy as np
import pytest

from tests.helpers.support import (
    OFFLINE,
    arrays_for,
    bandit,
    learn,
    module,
    policy,
    same_weights,
    small_run,
    trained_agent,
)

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
def test_without_an_environment_it_logs_held_out_errors_and_that_changes_nothing(name):
    summary = small_run(name, env_id=None)
    assert summary["eval_return"] is summary["best_eval_return"] is None and summary["transitions"] == 120
    assert summary["held_out_td_error"] > 0 and summary["held_out_action_error"] > 0
    small_run(name, env_id=None, run_dir="other", log_freq=3)
    assert same_weights("run", "other")


@pytest.mark.parametrize("name", OFFLINE)
def test_without_a_dataset_it_collects_one(name, monkeypatch, capsys):
    script, collect = module(name), module(name).collect_random
    monkeypatch.setattr(script, "collect_random", lambda env, steps, seed: collect(env, steps // 100, seed))
    assert small_run(name, dataset=None, env_id=None)["transitions"] == 1000
    assert "No --dataset" in capsys.readouterr().out
    assert script.prepare(script.Args()).steps == (10_000 if name == "bcq_discrete" else 5_000)
    assert script.prepare(script.Args(dataset="file")).steps == 100_000


@pytest.mark.parametrize("name", CONTINUOUS)
def test_real_units_and_an_unmoving_joint(name):
    rng = np.random.default_rng(0)
    obs = np.column_stack([rng.normal(1000, 50, 500), np.full(500, 0.7)])
    actions = np.column_stack([rng.normal(70, 2, 500), rng.normal(-2, 0.05, 500), np.full(500, 0.25)])
    arrays = bandit(actions, np.zeros(500), obs) | {"state_mean": [1000, 0.7], "state_std": [50, 1e-3]}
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
    assert standardize.std.tolist() == [50, 1] and standardize.mean[0] == 1000  # So a drift of 1e-3 stays 1e-3.


@pytest.mark.parametrize("name", CONTINUOUS)
def test_bounds_come_from_flags_then_the_environment_then_the_data(name, capsys):
    script = module(name)
    np.savez("data.npz", **arrays_for(name) | {"actions": np.resize([-1.5, 0.5], 120)})

    def bounds(**options):
        args = script.Args(dataset="data.npz", **options)
        return script.action_bounds(args, script.load_data(args)[0])

    assert bounds() == ([-1.5], [0.5]) and bounds(env_id="Pendulum-v1") == ([-2], [2])
    assert bounds(env_id="Pendulum-v1", action_low=(-1.0,)) == ([-1], [2])
    assert "is clipped" in capsys.readouterr().err
    for options, message in [
        ({"action_low": (0.0, 0.0)}, "has 2 values"),
        ({"action_low": (1.0,)}, "keep --action-low below"),
        ({"action_high": (3.0,), "env_id": "Pendulum-v1"}, "exceed the environment's"),
    ]:
        with pytest.raises(script.UsageError, match=message):
            bounds(**options)


def test_whole_numbered_floats_are_continuous_and_declared_ids_are_not():
    arrays = bandit(np.resize([20.0, 30.0, 40.0], 60), np.zeros(60))
    learn("iql", arrays, steps=100)
    action = policy()([[0]])
    assert action.dtype == np.float32 and 25 < action.item() < 35
    with pytest.raises(module("iql").UsageError, match="bcq_discrete.py"):
        learn("iql", arrays | {"discrete_action": True, "version": 1}, run_dir="other")


@pytest.mark.parametrize("name", CONTINUOUS)
def test_reward_scaling(name, capsys):
    script, arrays = module(name), arrays_for(name)
    np.savez("data.npz", **arrays | {"rewards": np.repeat([0, 1, 2, 3, 4, 5], 20)})  # Returns of 0 to 100.
    assert small_run(name, normalize_returns=True, reward_scale=2.0)["reward_multiplier"] == 20
    data, _ = script.load_data(script.Args(dataset="data.npz"))
    assert script.to_device(data, "cpu", 20, -1).reward[-1] == 99 and data.reward[-1] == 5

    np.savez("data.npz", **arrays | {"rewards": np.ones(120)})
    assert small_run(name, normalize_returns=True, run_dir="equal")["reward_multiplier"] == 1
    assert "same return" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, option",
    [
        ("iql", {"normalize_returns": True}),
        ("dql", {"horizon_steps": 2}),
        ("dql", {"cond_steps": 2}),
        ("bcq_discrete", {"n_step": 3}),
    ],
)
def test_shuffled_rows_train_but_what_needs_order_is_refused_by_name(name, option):
    order = np.random.default_rng(0).permutation(120)
    np.savez("data.npz", **{key: array[order] for key, array in arrays_for(name).items()})
    with pytest.raises(module(name).UsageError, match=f"{next(iter(option)).replace('_', '-')}.*shuffled"):
        small_run(name, **option)
    assert small_run(name)["episodes"] is None


@pytest.mark.parametrize("name", OFFLINE)
def test_a_cut_off_is_bootstrapped_through(name):
    """Reward 1 for ever at gamma 0.9 is worth 10, though every episode stops after five steps."""
    obs, zeros = np.resize([-1, 1], 100), np.zeros(100)
    arrays = {"obs": obs, "actions": zeros, "rewards": np.ones(100), "timeouts": np.arange(100) % 5 == 4}
    options = {
        "iql": {"steps": 1000, "target_update_rate": 0.05},  # With a faster target, Q and V chase each other.
        "dql": {"steps": 300, "lr": 0.01, "target_update_rate": 0.5, "denoising_steps": 1},
        "bcq_discrete": {"steps": 300, "lr": 0.01, "target_update_freq": 5},
    }
    assert learn(name, arrays, gamma=0.9, **options[name])["q_mean"] == pytest.approx(10, abs=0.5)
