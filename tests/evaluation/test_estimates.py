"""Policies' values, from a log."""

import numpy as np
import pytest

from plainrl import collect, evaluate
from tests.helpers.evaluating import results, save_log, uniform_actions
from tests.helpers.policy_fixtures import constant, refusal, run_tool, save_run, train

COUNTER, IDS = "PolicyTestCounter-v0", "PolicyTestCounterIds-v0"
QUICK_FIT = "--fqe.gamma", 0.5, "--fqe.steps", 400, "--fqe.hidden-sizes", 32, "--fqe.batch-size", 64, "--fqe.lr", 0.02


def test_fitted_values_match_the_geometric_series_and_time_limits_bootstrap(capsys):
    save_log(uniform_actions())
    for name, output in {"low": -np.arctanh(0.6), "high": np.arctanh(0.6), "middle": 0.0}.items():
        save_run(name, "td3", COUNTER, constant(output, 0.0))  # They pay 0.2, 0.8 and 0.5 in each step.
    found = results("low", "high", "middle", "--dataset", "log.npz", *QUICK_FIT)
    assert "env_id" not in found
    assert [row["value"] for row in found["policies"]] == pytest.approx([0.4, 1.6, 1.0], abs=0.05)
    assert found["log"]["value"] == pytest.approx(1.0, abs=0.1)
    assert [row["verdict"] for row in found["policies"]] == ["worse", "better", "unknown"]
    assert all(len(set(row["values"])) == 3 and row["value_std"] > 0 for row in found["policies"])
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[-1] for line in table if line[0] in ("1", "2", "3")] == ["high", "middle", "low"]
    alone = results("middle", "--dataset", "log.npz", *QUICK_FIT)
    assert alone["policies"][0] == found["policies"][2] | {"rank": 1}


def test_terminals_end_the_sum_with_discrete_actions():
    save_log(np.arange(1500)[:, None] // 7 % 3 - 1, length=5, terminal=True)
    save_run("last", "td3", IDS, constant(0.0, 0.0, 1.0))
    (row,) = results("last", "--dataset", "log.npz", *QUICK_FIT, "--fqe.gamma", 0.8)["policies"]
    assert row["value"] == pytest.approx(1 + 0.8 + 0.64 + 0.512 + 0.4096, abs=0.1)  # Bootstrapping would give 5.


def test_a_chunk_is_valued_as_its_discounted_steps():
    def always_high(policy):  # The network's guess of every action is 0.6, which pays 0.8.
        policy.actor.net.output.weight.zero_()
        policy.actor.net.output.bias.fill_(0.6)

    save_log(uniform_actions(), length=100)
    options = {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "candidates": 2, "predict_epsilon": False}
    save_run("run", "dql", COUNTER, always_high, **options)
    assert results("run", "--dataset", "log.npz", *QUICK_FIT)["policies"][0]["value"] == pytest.approx(1.6, abs=0.08)


def test_shuffled_rows_leave_out_what_needs_their_order(capsys):
    save_log(uniform_actions(), shuffled=True)
    save_run("middle", "td3", COUNTER, constant(0.0, 0.0))
    found = results("middle", "--dataset", "log.npz", *QUICK_FIT)
    assert found["log"] is None and found["policies"][0]["value"] == pytest.approx(1.0, abs=0.05)
    assert found["policies"][0]["verdict"] == "unknown" and "no episodes to compare with" in capsys.readouterr().out
    save_run("chunks", "dql", COUNTER, horizon_steps=2)
    assert "time order" in refusal(capsys, evaluate, "chunks", "--dataset", "log.npz")


@pytest.mark.parametrize("source", ["log.npz", "log-v0"])
def test_dict_observations_in_both_ways_at_once(source, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env_id = "PolicyTestCounterNested-v0"
    run_tool(collect, "random", "--env-id", env_id, "--steps", 20, "--out", "log.npz", "--minari-id", "log-v0")
    save_run("middle", "td3", env_id, constant(0.0, 0.0))
    found = results("middle", "--env-id", env_id, "--dataset", source, "--fqe.steps", 2, "--fqe.seeds", 1)
    (row,) = found["policies"]
    assert (row["return"], len(row["values"]), row["verdict"]) == (2.5, 2, "unknown")


def test_a_runs_own_dataset_is_read_as_the_run_read_it(capsys):
    save_log(np.ones((40, 1)), length=1, terminal=True)
    train("iql", dataset="log.npz", env_id=None, steps=1, episode_ends="cut", action_low=(0,), action_high=(2,))
    capsys.readouterr()
    words = "run", "--dataset", "log.npz", "--fqe.steps", 2
    results(*words)
    said = capsys.readouterr()
    assert "--episode-ends cut, as run did" in said.out and " 0 terminals" in said.out and "trained on" not in said.err
    results(*words, "--episode-ends", "terminal")
    said = capsys.readouterr()
    assert "40 terminals" in said.out and "not give the transitions that run was trained on" in said.err


def test_what_the_logged_episodes_earned_is_discounted_from_their_first_steps():
    save_log(np.array([[1.0, 0], [2.0, 0], [4.0, 0], [8.0, 0], [8.0, 0]]), length=3)
    save_run("run", "td3", COUNTER)
    found = results("run", "--dataset", "log.npz", "--fqe.steps", 2, "--fqe.gamma", 0.5)
    assert found["log"]["discounted_return"] == (3 + 12) / 2
    assert 0 <= found["policies"][0]["value"] <= 16  # The best reward for ever.
