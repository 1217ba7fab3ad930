"""An estimate is trusted only where the policy stays among the logged actions."""

import json
from pathlib import Path

import numpy as np
import torch

from plainrl import evaluate
from plainrl.data.loader import load_dataset
from plainrl.envs.spaces import Spaces
from plainrl.evaluation.fqe import Settings
from plainrl.evaluation.log import Log
from plainrl.runs.policies import SavedPolicy
from tests.helpers.policy_fixtures import bandit, constant, run_tool, save_run

COUNTER = "PolicyTestCounter-v0"


class Rule(torch.nn.Module):
    def __init__(self, rule, act_steps=1):
        super().__init__()
        self.forward, self.act_steps = rule, act_steps


def judge(arrays, *rules, discrete=False, act_steps=1):
    data = load_dataset(arrays)
    data.discrete = discrete
    size = data.action.shape[1]
    log, spaces = Log(data, Settings(), 0), Spaces(data.obs_parts, [-1.0] * size, [1.0] * size, discrete)
    return [log.verdict(SavedPolicy("rule", Path(), Rule(rule, act_steps), {}, spaces)) for rule in rules]


def target(obs):
    """An arm observes three angles and their goals. This heads for them, by short steps."""
    return obs[:, :3] + (0.5 * (obs[:, 3:] - obs[:, :3])).clip(-0.05, 0.05)


def arm_log(episodes, length, goal=None):
    """An operator with an unsteady hand, whose targets are never more than 0.06 from the angles."""
    rng, rows = np.random.default_rng(0), []
    obs = rng.uniform(-1, 1, (episodes, 6))
    obs[:, 3:] = obs[:, 3:] if goal is None else goal
    for step in range(length):
        move = (target(obs) - obs[:, :3] + rng.normal(0, 0.015, (episodes, 3))).clip(-0.06, 0.06)
        after, cut = obs + np.pad(0.7 * move, [(0, 0), (0, 3)]), np.full(episodes, step == length - 1)
        rows.append((obs, obs[:, :3] + move, -np.abs(move).sum(1), after, cut & False, cut))
        obs = after
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    log = {
        name: np.concatenate(np.stack(column, 1)) for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    return log | {"action_names": np.array(["shoulder_target", "elbow_target", "wrist_target"])}


def test_an_error_that_is_small_in_the_range_and_large_in_the_step_is_caught():
    exact, noisy, leaping, biased = judge(
        arm_log(100, 30),
        target,
        lambda obs: target(obs) + (0.008 * torch.randn(len(obs), 3)).clamp(-0.01, 0.01),
        lambda obs: target(obs) + 0.008 * torch.randn(len(obs), 3),  # Within the operator's noise, but not its limit.
        lambda obs: target(obs) + torch.tensor([0, 0.04, 0]),  # A sixtieth of the range.
    )
    assert exact.trusted and noisy.trusted and not biased.trusted and "most in elbow_target" in biased.reason
    assert not leaping.trusted and "longer step" in leaping.reason


def test_a_log_that_mostly_holds_still_does_not_vouch_for_a_policy_that_never_moves():
    good, still = judge(arm_log(15, 300, goal=0.3), target, lambda obs: obs[:, :3])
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
