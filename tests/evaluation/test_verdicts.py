"""Better, worse or cannot tell, on logs whose truth is known."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from plainrl.data.loader import load_dataset
from plainrl.envs.spaces import Spaces
from plainrl.errors import UsageError
from plainrl.evaluation.estimate import estimate
from plainrl.evaluation.fqe import Settings
from plainrl.evaluation.tables import print_estimates
from plainrl.runs.policies import SavedPolicy
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import bandit, constant, save_run

COUNTER = "PolicyTestCounter-v0"
NAMES = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"


class Rule(torch.nn.Module):
    def __init__(self, rule, act_steps=1):
        super().__init__()
        self.forward, self.act_steps = rule, act_steps


def always(value):
    return lambda obs: torch.full((len(obs), 1), value)


def judge(arrays, *rules, discrete=False, act_steps=1, gamma=0.9, steps=60):
    """Each rule's row of results, and the log's."""
    data = load_dataset(arrays)
    data.discrete, size, rows = discrete, data.action.shape[1], [{} for _ in rules]
    spaces = Spaces(data.obs_parts, [-1.0] * size, [1.0] * size, discrete)
    policies = [SavedPolicy("rule", Path(), Rule(rule, act_steps), {}, spaces) for rule in rules]
    settings = Settings(gamma, steps, hidden_sizes=(16,), batch_size=64, lr=0.03)
    return rows, estimate(data, policies, rows, settings, 0)


def covers(row, truth):
    return row["value_interval"][0] <= truth <= row["value_interval"][1]


def verdicts(rows):
    return [row["verdict"] for row in rows]


@pytest.mark.parametrize("steps", [1, 100])
def test_the_interval_holds_the_truth_however_short_the_fit(steps):
    obs, actions = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 1))
    rules = (lambda obs: 0.05 - obs), (lambda obs: obs.sign())
    (good, bad), log = judge(bandit(actions, -abs(obs + actions)[:, 0], obs), *rules, steps=steps)
    assert covers(good, -0.05) and covers(bad, -1.5) and covers(log, -2 / 3)
    assert [good["value"], bad["value"]] == pytest.approx([-0.05, -1.5], abs=0.15)
    assert steps == 1 or verdicts([good, bad]) == ["better", "worse"]


def coins(count, seed=0):
    """Id 0 pays 1 with a chance of 0.3, and id 1 with one of 0.7."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(2, size=count)
    return bandit(ids, rng.random(count) < 0.3 + 0.4 * ids, rng.normal(size=(count, 1)))


def test_the_same_gap_is_told_on_a_large_log_and_not_on_a_small_one():
    for count, wanted in (2000, ["worse", "better"]), (60, ["unknown", "unknown"]):
        rows, log = judge(coins(count), always(0), always(1), discrete=True)
        assert verdicts(rows) == wanted and covers(rows[0], 0.3) and covers(rows[1], 0.7) and covers(log, 0.5)
        assert all((row["episodes_needed"] is None) == (count == 2000) for row in rows)


def test_the_logs_interval_is_that_of_a_share():
    arrays = coins(400)
    _, log = judge(arrays)
    share = arrays["rewards"].mean()
    assert log["value_interval"] == pytest.approx([share - 0.05, share + 0.05], abs=0.002)
    _, log = judge(bandit(np.zeros(30), np.ones(30)))  # Thirty successes in thirty may be nine in ten.
    assert log["value_interval"] == pytest.approx([0.9, 1.0])


def test_an_action_that_nobody_tried_may_earn_anything_that_the_rewards_allow():
    rng = np.random.default_rng(0)
    closes = rng.integers(2, size=(600, 1)).astype(float)  # Only ever open or shut.
    log = bandit(closes, closes[:, 0], rng.normal(size=(600, 2))) | {"action_names": np.array(["gripper"])}
    (shut, half, beyond), _ = judge(log, always(0.98), always(0.7), always(5.0))
    assert verdicts([shut, half, beyond]) == ["better", "unknown", "unknown"]
    assert half["value_interval"] == beyond["value_interval"] == pytest.approx([0, 1]) and beyond["value"] <= 1
    assert "in 100% of episodes" in half["reason"] and "most in gripper" in half["reason"]
    assert half["episodes_needed"] == 60  # 16 (0.5 / 0.25)^2 = 64: a deviation of 0.5, and a median gap of 0.25.


def corridor(episodes, length):
    """Id 1 goes on and id 0 waits, at random. The end pays 1."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        place = 0
        while place < length:
            after = place + (go := rng.integers(2))
            rows.append(([place], go, float(after == length), [after], after == length, False))
            place = after
    return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


def test_one_step_off_the_log_among_many_is_enough():
    (row,), _ = judge(corridor(60, 20), lambda obs: 1 + (obs == 10), discrete=True, gamma=0.99)
    assert row["off_log"] == pytest.approx(0.99**10, abs=0.02) and row["verdict"] == "unknown"
    assert row["value_interval"][0] == 0 and 0.9 < row["value_interval"][1] <= 1


def test_a_policy_that_succeeds_as_often_but_sooner_is_not_called_better():
    (row,), log = judge(corridor(200, 4), always(1), discrete=True, gamma=0.8, steps=200)
    assert row["value"] == pytest.approx(0.8**3, abs=0.02) and row["value_interval"][0] > log["value_interval"][1]
    assert row["verdict"] == "unknown" and "--fqe.gamma" in row["reason"]


def test_nor_does_speed_alone_give_an_order():
    rules = always(1), lambda obs: torch.randint(2, (len(obs), 1))
    (fast, slow), _ = judge(corridor(200, 4), *rules, discrete=True, gamma=0.8, steps=300)
    assert fast["value_interval"][0] > slow["value_interval"][1] and fast["rank"] == slow["rank"]


@pytest.mark.parametrize("luck", [-0.8, 0.8])
def test_one_long_recordings_lucky_start_does_not_decide(luck):
    """The reward is the action, which averages 0, so a policy that always gives 0 is the log's equal."""
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(801, 1)), rng.uniform(-1, 1, (800, 1))
    actions[:2] = luck
    arrays = {"obs": obs[:-1], "next_obs": obs[1:], "actions": actions, "rewards": actions[:, 0]}
    (row,), log = judge(arrays, always(0.0), gamma=0.5)
    assert row["verdict"] == "unknown" and covers(log, 0.0)


def test_the_reason_names_what_the_log_lacks():
    actions = np.linspace(-1, 1, 100)
    (row,), _ = judge(bandit(actions, 0 * actions), always(0.0), steps=1)
    assert (row["reason"], row["episodes_needed"]) == ("every logged reward is 0", None)
    stopped = bandit(actions, actions) | {"terminations": np.zeros(100), "truncations": np.ones(100)}
    assert "--episode-ends terminal" in judge(stopped, always(0.0), steps=1)[0][0]["reason"]
    assert "act as the log never did" in judge(bandit(actions[:2], actions[:2]), always(5.0), steps=1)[0][0]["reason"]
    with pytest.raises(UsageError, match="NaN or infinite actions"):
        judge(bandit(actions, actions), always(np.nan), steps=1)


def test_the_table_shows_a_narrow_interval_and_admits_a_capped_count(capsys):
    row = {"policy": "a", "rank": 1, "verdict": "unknown", "reason": "", "episodes_needed": 2000, "off_log": 0}
    print_estimates({"policies": [row | {"value": 12345.6, "value_interval": [12345.2, 12346.1]}], "log": None}, 0.9)
    said = capsys.readouterr().out
    assert "12345.6  12345.2 to 12346.1" in said and "About 2,000 or more real episodes" in said


def test_a_policy_that_knows_the_log_by_heart_gets_no_credit_for_its_luck():
    rng = np.random.default_rng(0)
    ids, lucky = rng.integers(2, size=(2, 1000))
    best = torch.tensor(np.where(lucky, ids, 1 - ids))  # It repeats each row that paid, and avoids the others.
    log = bandit(ids, lucky, np.arange(1000.0)[:, None])
    (row,), _ = judge(log, lambda obs: best[obs[:, 0].long()], discrete=True)
    assert row["verdict"] == "unknown" and covers(row, 0.5)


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
        rows.append((obs, obs[:, :3] + move, np.zeros(episodes), after, cut & False, cut))
        obs = after
    columns = (np.concatenate(np.stack(column, 1)) for column in zip(*rows, strict=True))
    notes = {"action_names": np.array(["shoulder", "elbow", "wrist"]), "plainrl": np.array('{"no_rewards": true}')}
    return dict(zip(NAMES, columns, strict=True)) | notes


def test_an_error_that_is_small_in_the_range_and_large_in_the_step_is_off_the_log():
    bias = torch.tensor([0, 0.07, 0])  # A thirtieth of the range.
    (exact, biased), _ = judge(arm_log(100, 30), target, lambda obs: target(obs) + bias)
    assert exact["off_log"] < 0.1 and biased["off_log"] > 0.9 and "most in elbow" in biased["reason"]


def test_a_log_that_mostly_holds_still_does_not_vouch_for_a_policy_that_never_moves():
    (good, still), _ = judge(arm_log(20, 150, goal=0.3), target, lambda obs: obs[:, :3])
    assert good["off_log"] < 0.2 and still["off_log"] > 0.7


@pytest.mark.parametrize("modes, chosen", [((-0.5, 0.5), (-0.5, 0.5, 0.0)), (np.linspace(-1, 1, 99), (-1.0, 1.0, 2.0))])
def test_the_log_covers_each_of_its_ways_and_nothing_between_or_beyond(modes, chosen):
    rng = np.random.default_rng(0)
    actions = rng.choice(modes, (1000, 1)) + rng.normal(0, 0.03, (1000, 1))
    rows, _ = judge(bandit(actions, actions[:, 0], rng.normal(size=(1000, 2))), *map(always, chosen), steps=1)
    assert [row["off_log"] for row in rows] == pytest.approx([0, 0, 1], abs=0.1)


def test_each_of_many_ids_is_on_the_log():
    rng = np.random.default_rng(0)
    ids = rng.integers(40, size=1000)
    rows, _ = judge(bandit(ids, ids, rng.normal(size=(1000, 2))), always(7), always(40), discrete=True, steps=1)
    assert [row["off_log"] for row in rows] == pytest.approx([0, 1], abs=0.02)


def test_every_step_of_a_chunk_counts():
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(801, 1)), rng.normal(0, 0.1, (800, 1))
    log = {"obs": obs[:-1], "next_obs": obs[1:], "actions": actions, "rewards": actions[:, 0]}
    rules = (lambda obs, last=last: torch.tensor([0.0, last]).expand(len(obs), 2) for last in (0.0, 1.0))
    assert [row["off_log"] for row in judge(log, *rules, act_steps=2, steps=1)[0]] == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_tiny_log_tells_nothing(count):
    (row,), log = judge(bandit(np.arange(count), 1.0 + np.arange(count)), always(0.0), steps=1)
    assert row["verdict"] == "unknown" and row["value_interval"] == pytest.approx([0, count]) == log["value_interval"]


def narrow_results(*names, **notes):
    """The first action is the reward, and the log keeps it near 0.5."""
    actions = np.random.default_rng(0).normal([0.5, 20], [0.03, 1], (1000, 2))
    np.savez("log.npz", **bandit(actions, actions[:, 0] * (not notes)), plainrl=json.dumps(notes))
    for name in names:  # They earn 0.98, 0.47, 0.53 and a hair more.
        save_run(name, "td3", COUNTER, constant({"far": 2.0, "low": -0.06, "high": 0.06, "twin": 0.061}[name], 0.0))
    fit = "--fqe.gamma", 0, "--fqe.steps", 100, "--fqe.hidden-sizes", 16, "--fqe.lr", 0.02
    return results(*names, "--dataset", "log.npz", *fit)["policies"]


def test_policies_that_cannot_be_told_apart_share_a_rank_and_keep_their_places(capsys):
    assert verdicts(narrow_results("low", "high", "twin")) == ["worse", "better", "better"]
    table = [line.split() for line in capsys.readouterr().out.splitlines() if line.split()[0] in "123"]
    wanted = [["1", "better", "high"], ["1", "better", "twin"], ["2", "worse", "low"]]
    assert [[*line[:2], line[-1]] for line in table] == wanted


def test_a_guess_is_not_printed_and_the_way_to_settle_it_is(capsys):
    far, _ = narrow_results("far", "high")
    *_, header, line, _, _, _, last = capsys.readouterr().out.splitlines()
    assert "rank" not in header and line.split()[:3] == ["cannot", "tell", "-"]
    assert last.startswith(f"Cannot tell for far: {far['reason']}. About 20 real episodes") and "action 0" in last


def test_a_log_without_rewards_shows_only_who_leaves_it(capsys):
    rows = narrow_results("far", "high", no_rewards=True)
    assert [(row["verdict"], row["value"], row["rank"]) for row in rows] == [("unknown", None, None)] * 2
    assert [row["off_log"] for row in rows] == pytest.approx([1, 0], abs=0.02)
    assert "the log has no rewards" in capsys.readouterr().out
