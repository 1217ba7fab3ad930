"""Logs in which several environments take turns."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from plainrl import UsageError
from plainrl.data.loader import load_dataset
from tests.helpers.converting import ends, refusal, run
from tests.helpers.recordings import npz, save


def played(name, count, steps, seed=0):
    """Random play as [steps, count, ...], with the true next observations."""
    logs = []
    for number in range(count):
        env, rows = gym.make(name), []
        obs, _ = env.reset(seed=100 * seed + number)
        env.action_space.seed(100 * seed + number)
        for _ in range(steps):
            following, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
            rows.append((obs, action, reward, terminated, truncated, following))
            obs = env.reset()[0] if terminated or truncated else following
        logs.append([np.array(column) for column in zip(*rows, strict=True)])
    names = "obs", "action", "reward", "terminated", "truncated", "truth"
    return {name: np.stack(columns, axis=1) for name, columns in zip(names, zip(*logs, strict=True), strict=True)}


def in_turn(log):
    return {name: values.reshape(-1, *values.shape[2:]) for name, values in log.items()}


def assert_true_successors(found, rows):
    successors = {obs.tobytes(): later for obs, later in zip(rows["obs"], rows["truth"], strict=True)}
    going = ~found["terminations"]
    np.testing.assert_array_equal(
        found["next_observations"][going], [successors[o.tobytes()] for o in found["observations"][going]]
    )


@pytest.mark.parametrize(
    "name, count, steps",
    [("Pendulum-v1", 4, 200), ("Pendulum-v1", 2, 150), ("Pendulum-v1", 16, 50), ("CartPole-v1", 3, 200)],
)
def test_arrays_in_turns_are_asked_about_and_then_gathered(name, count, steps):
    rows = in_turn(played(name, count, steps))
    assert "add --num-envs N" in refusal(path := npz(rows))
    with pytest.raises(UsageError, match="--num-envs N.*plainrl convert"):
        load_dataset(path)
    assert_true_successors(found := run(path, num_envs=count), rows)
    assert ends(found).sum() >= count
    assert_true_successors(run(npz(rows | {"env_id": np.arange(count * steps) % count})), rows)
    assert len(run(npz(rows), num_envs=1)["rewards"]) > len(rows["obs"]) - 10


def test_ends_that_come_together_show_turns_where_observations_do_not():
    rng = np.random.default_rng(0)
    rows = {name: rng.normal(size=120) for name in ("obs", "action", "reward")}
    path = npz(rows | {"timeouts": np.arange(120) % 40 >= 36})
    assert "--num-envs N" in refusal(path)
    assert ends(run(path, num_envs=4)).sum() == 12


@pytest.mark.parametrize("seed", range(3))
def test_one_environment_is_not_asked_about(seed):
    for name in "Pendulum-v1", "CartPole-v1", "Acrobot-v1":
        assert len(load_dataset(npz(in_turn(played(name, 1, 300, seed)))).obs) >= 298
    noise = np.random.default_rng(seed).normal(size=(600, 2))
    for period in 2, 3, 7:
        for scale in 0, 0.01, 1:
            cycle = np.arange(600)[:, None] % period + scale * noise
            assert len(load_dataset(npz({"obs": cycle, "action": noise[::-1], "reward": noise[:, 0]})).obs) == 599


def table():
    """Two environments' episodes of five steps, twice over. An observation tells its environment and its step."""
    env, count = np.arange(20) % 2, np.arange(20) // 2
    columns = {"env_id": env, "step": count % 5, "obs": 100 * env + count, "action": 0.5, "reward": np.arange(20) % 3}
    return pd.DataFrame(columns)


@pytest.mark.parametrize("kind", ["counter", "ids", "named", "count", "shards"])
def test_a_table_is_gathered_by_its_environments(kind):
    log = table().assign(episode=np.arange(20) // 10) if kind in ("ids", "shards") else table()
    log = log.assign(env_id=log["env_id"].map({0: "left", 1: "right"})) if kind == "named" else log
    source = save(log.drop(columns="env_id") if kind == "count" else log, Path("log.csv"))
    if kind == "shards":
        (source := Path("shards")).mkdir()
        save(log[:6], source / "1.csv"), save(log[6:], source / "2.csv")
    found = run(source, num_envs=2 if kind == "count" else None)
    wanted = [start + step for start in (0, 5, 100, 105) for step in range(4)]
    assert found["observations"].ravel().tolist() == wanted
    assert (found["next_observations"] - found["observations"] == 1).all() and ends(found).sum() == 4


def test_a_step_counter_that_repeats_is_asked_about():
    path = save(table().rename(columns={"env_id": "robot"}), Path("log.csv"))
    assert "--num-envs N" in refusal(path)
