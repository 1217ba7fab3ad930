"""An estimate is trusted only where the policy stays among the logged actions."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import dql
import iql
from benchmarks import arm, verdicts
from plainrl.evaluation import evaluate, fqe
from plainrl.runs.policies import SavedPolicy
from tests.helpers.policy_fixtures import constant, run_tool, save_run
from tests.helpers.support import ROOT, bandit, box_spaces

COUNTER = "PolicyTestCounter-v0"


class Rule(torch.nn.Module):
    def __init__(self, rule, act_steps=1):
        super().__init__()
        self.forward, self.act_steps = rule, act_steps


def judge(arrays, *rules, discrete=False, act_steps=1):
    data = iql.build_dataset(dict(arrays), None, None, "auto")
    data.discrete = discrete
    log, spaces = fqe.Log(data, fqe.Settings(), 0), box_spaces(iql, data.obs.shape[1], data.action.shape[1])
    return [log.verdict(SavedPolicy("rule", Path(), Rule(rule, act_steps), {}, spaces)) for rule in rules]


def test_an_error_that_is_small_in_the_range_and_large_in_the_step_is_caught():
    def target(obs):
        return obs[:, :3] + (0.5 * (obs[:, 3:] - obs[:, :3])).clamp(-0.05, 0.05)

    exact, noisy, leaping, biased = judge(
        arm.record(100),
        target,
        lambda obs: target(obs) + (0.008 * torch.randn(len(obs), 3)).clamp(-0.01, 0.01),
        lambda obs: target(obs) + 0.008 * torch.randn(len(obs), 3),  # Within the operator's noise, but not its limit.
        lambda obs: target(obs) + torch.tensor([0, 0.04, 0]),  # A sixtieth of the range.
    )
    assert exact.trusted and noisy.trusted and not biased.trusted and "most in elbow_target" in biased.reason
    assert not leaping.trusted and "longer step" in leaping.reason


def test_a_log_that_mostly_holds_still_does_not_vouch_for_a_policy_that_never_moves():
    log = {name: array[:4500] for name, array in verdicts.record(verdicts.TASKS["arm, holding"], 101).items()}
    good, still = judge(
        log, lambda obs: obs[:, :3] + (0.5 * (obs[:, 3:] - obs[:, :3])).clamp(-0.05, 0.05), lambda obs: obs[:, :3]
    )
    assert good.trusted and not still.trusted and "where the log moves most" in still.reason


def test_each_of_two_ways_is_on_the_log_and_their_average_is_not():
    rng = np.random.default_rng(0)
    actions = rng.choice([-0.5, 0.5], (1000, 1)) + rng.normal(0, 0.03, (1000, 1))
    log = bandit(actions, actions[:, 0], rng.normal(size=(1000, 2)))
    found = judge(log, *(lambda obs, value=value: torch.full((len(obs), 1), value) for value in (-0.5, 0.5, 0.0)))
    assert [verdict.trusted for verdict in found] == [True, True, False]


def test_a_random_log_covers_its_whole_range_and_no_more():
    rng = np.random.default_rng(0)
    log = bandit(rng.uniform(-1, 1, (1000, 1)), rng.normal(size=1000), rng.normal(size=(1000, 2)))
    found = judge(log, lambda obs: obs[:, :1].sign(), lambda obs: 1.5 * obs[:, :1].sign())
    assert [verdict.trusted for verdict in found] == [True, False]


def test_ids_are_judged_by_how_common_they_are_in_similar_states():
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(1000, 2))
    ids = np.where(rng.random(1000) < 0.02, obs[:, 0] < 0, obs[:, 0] > 0).astype(int)
    found = judge(bandit(ids, ids, obs), lambda obs: obs[:, 0] > 0, lambda obs: obs[:, 1] > 0, discrete=True)
    assert [verdict.trusted for verdict in found] == [True, False]
    ids = rng.integers(40, size=1000)  # Each is rare, and none rarer than another.
    rules = (lambda obs, chosen=chosen: torch.full((len(obs),), chosen) for chosen in (7, 40))
    assert [verdict.trusted for verdict in judge(bandit(ids, ids, obs), *rules, discrete=True)] == [True, False]


def test_every_step_of_a_chunk_counts():
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(801, 1)), rng.normal(0, 0.1, (800, 1))
    log = {"obs": obs[:-1], "next_obs": obs[1:], "actions": actions, "rewards": actions[:, 0]}
    rules = (lambda obs, last=last: torch.tensor([0.0, last]).expand(len(obs), 2) for last in (0.0, 1.0))
    assert [verdict.trusted for verdict in judge(log, *rules, act_steps=2)] == [True, False]


def test_a_tiny_log_vouches_for_nothing():
    (verdict,) = judge(bandit(np.zeros((50, 1)), np.arange(50)), torch.zeros_like)
    assert (verdict.off_log, verdict.trusted) == (None, False) and "fewer than 200 rows" in verdict.reason


def narrow_results(**notes):
    """The first action is the reward, and the log keeps it near 0.5."""
    actions = np.random.default_rng(0).normal([0.5, 20], [0.03, 1], (600, 2))
    np.savez("log.npz", **bandit(actions, actions[:, 0] * (not notes)), plainrl=json.dumps(notes))
    for name, output in {"far": 2.0, "low": -0.05, "high": 0.05}.items():
        save_run(name, "td3", COUNTER, constant(output, 0.0))
    fit = "--fqe.gamma", 0, "--fqe.steps", 100, "--fqe.hidden-sizes", 16, "--fqe.lr", 0.02
    run_tool(evaluate, "far", "low", "high", "--dataset", "log.npz", *fit, "--json", "results.json")
    return json.loads(Path("results.json").read_text())["policies"]


def test_an_untrusted_policy_is_ranked_last_whatever_its_value_and_the_reason_is_given(capsys):
    far, low, high = rows = narrow_results()
    assert far["value"] >= high["value"] > low["value"]
    assert [(row["trusted"], row["rank"]) for row in rows] == [(False, 3), (True, 2), (True, 1)]
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-2:] for line in lines if line.split()[0] in "123"] == [
        ["yes", "high"],
        ["yes", "low"],
        ["no", "far"],
    ]
    assert lines[-1] == f"Not trusted: far: {far['reason']}." and "action 0" in far["reason"]


def test_a_log_without_rewards_gives_verdicts_and_no_values(capsys):
    rows = narrow_results(no_rewards=True)
    assert [(row["trusted"], row["value"]) for row in rows] == [(False, None), (True, None), (True, None)]
    assert "no values to estimate" in capsys.readouterr().out


def test_the_benchmark_counts_false_alarms_and_misses():
    found = [
        verdicts.Case("", value, 0.0, trusted) for value, trusted in [(1, True), (1, False), (0.8, False), (0, True)]
    ]
    assert verdicts.tally("task", found) == "| task | 4 | 1 | 2 of 3 | 1 of 1 |"


@pytest.mark.long
def test_on_the_arm_only_the_relative_policies_are_trusted():
    np.savez("arm.npz", **arm.record(300))
    common = {"dataset": "arm.npz", "steps": 3000, "lr": 1e-3, "threads": 1, "compile": False, "seed": 1}
    relative = {"relative_to": ("0", "1", "2")}
    iql.train(iql.Args(**common, hidden_sizes=(64, 64), run_dir="absolute"))
    iql.train(iql.Args(**common | relative, hidden_sizes=(64, 64), run_dir="relative"))
    preset = tomllib.loads((ROOT / "configs" / "dql_narrow.toml").read_text())
    dql.train(dql.Args(**preset | common | relative | {"hidden_sizes": (64, 64, 64), "run_dir": "preset"}))
    runs = tuple(map(Path, ["absolute", "relative", "preset"]))
    results = evaluate.evaluate(evaluate.Args(runs, arm.ENV_ID, 40, dataset="arm.npz"))
    rows = results["policies"]
    assert [row["trusted"] for row in rows] == [row["success"] > 0.5 for row in rows] == [False, True, True]
    assert rows[0]["rank"] == 3
