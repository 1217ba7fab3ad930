"""Better, worse or cannot tell, on logs with terminals whose truth is known."""

import json

import numpy as np
import pytest
import torch

from plainrl.errors import UsageError
from plainrl.evaluation.tables import figures
from tests.helpers.evaluating import NAMES, always, as_arrays, covers, judge, results, verdicts
from tests.helpers.policy_fixtures import bandit, constant, save_run

COUNTER = "PolicyTestCounter-v0"


@pytest.mark.parametrize("steps", [1, 100])
def test_the_interval_that_is_shown_holds_the_truth_however_short_the_fit(steps):
    obs, actions = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 1))
    rules = (lambda obs: 0.05 - obs), (lambda obs: obs.sign())
    (good, bad), log = judge(bandit(actions, -abs(obs + actions)[:, 0], obs), *rules, steps=steps)
    assert covers(log, -2 / 3)
    for row, truth in (good, -0.05), (bad, -1.5):
        assert row["verdict"] == "unknown" or (covers(row, truth) and row["value"] == pytest.approx(truth, abs=0.15))
    assert steps == 1 or verdicts([good, bad]) == ["better", "worse"]


def coins(count, seed=0):
    """Id 0 pays 1 with a chance of 0.3, and id 1 with one of 0.7."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(2, size=count)
    return bandit(ids, rng.random(count) < 0.3 + 0.4 * ids, rng.normal(size=(count, 1)))


def test_the_same_gap_is_told_on_a_large_log_and_not_on_a_small_one():
    rows, log = judge(coins(2000), always(0), always(1), discrete=True)
    assert verdicts(rows) == ["worse", "better"] and covers(rows[0], 0.3) and covers(rows[1], 0.7) and covers(log, 0.5)
    rows, _ = judge(coins(60), always(0), always(1), discrete=True)
    assert verdicts(rows) == ["unknown", "unknown"]
    for row in rows:
        assert [row[name] for name in ("value", "value_interval", "gain_interval", "rank")] == [None] * 4


def test_the_logs_interval_is_that_of_a_share():
    arrays = coins(400)
    _, log = judge(arrays)
    share = arrays["rewards"].mean()
    assert log["value_interval"] == pytest.approx([share - 0.05, share + 0.05], abs=0.002)
    _, log = judge(bandit(np.zeros(30), np.ones(30)))  # Thirty successes in thirty may be nine in ten.
    assert log["value_interval"] == pytest.approx([0.9, 1.0])


def test_an_action_that_nobody_tried_gets_no_verdict():
    rng = np.random.default_rng(0)
    closes = rng.integers(2, size=(600, 1)).astype(float)  # Only ever open or shut.
    log = bandit(closes, closes[:, 0], rng.normal(size=(600, 2))) | {"action_names": np.array(["gripper"])}
    (shut, half, beyond), _ = judge(log, always(0.98), always(0.7), always(5.0))
    assert verdicts([shut, half, beyond]) == ["better", "unknown", "unknown"]
    assert "in 100% of its episodes, mostly by its choice of gripper" in half["reason"]


def test_where_a_policy_leaves_the_log_it_may_earn_anything_that_the_rewards_allow():
    rng = np.random.default_rng(0)
    ids = (rng.random(4000) < 0.3).astype(int)  # Id 1 pays 1, and nobody tried id 2.
    log = bandit(ids, ids, rng.uniform(size=(4000, 1)))
    (rarely, often), _ = judge(log, lambda obs: 1 + (obs < 0.1), lambda obs: 1 + (obs < 0.4), discrete=True)
    assert verdicts([rarely, often]) == ["better", "better"]
    assert rarely["value_interval"] == pytest.approx([0.9, 1], abs=0.04) and rarely["value"] > 0.85
    assert covers(often, 0.6) and covers(often, 1) and not covers(often, 0.5) and often["value"] is None


def corridor(episodes, length):
    """Id 1 goes on and id 0 waits, at random. The end pays 1."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        place = 0
        while place < length:
            after = place + (go := rng.integers(2))
            rows.append(([place], go, float(after == length), [after], after == length, False))
            place = after
    return as_arrays(rows)


def test_one_step_off_the_log_among_many_is_enough():
    (row,), _ = judge(corridor(60, 20), lambda obs: 1 + (obs == 10), discrete=True, gamma=0.99)
    assert row["off_log"] == pytest.approx(0.99**10, abs=0.02) and row["verdict"] == "unknown"


def test_a_policy_that_succeeds_as_often_but_sooner_is_not_called_better():
    (row,), _ = judge(corridor(200, 4), always(1), discrete=True, gamma=0.8, steps=200)
    assert row["verdict"] == "unknown" and "--fqe.gamma" in row["reason"]


def gamble(episodes, time_limit):
    """Each step pays 1. Id 1 is safe, and id 0 ends the episode."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(episodes):
        for step in range(1, time_limit + 1):
            safe = rng.integers(2)
            rows.append(([0], safe, 1.0, [0], not safe, safe and step == time_limit))
            if not safe:
                break
    return as_arrays(rows)


def test_a_value_ends_at_the_time_limit_and_its_interval_within_what_an_episode_can_return():
    (row,), log = judge(gamble(1000, 4), always(1), discrete=True, gamma=0.5, steps=200)
    assert log["value"] == pytest.approx(1 + 1 / 4 + 1 / 16 + 1 / 64, abs=0.03) and log["trial"]["time_limit"] == 4
    assert row["verdict"] == "better" and row["value"] == pytest.approx(1.875, abs=0.01)  # Without the limit, 2.
    assert row["value_interval"][1] == pytest.approx(1.875)


def test_a_prize_on_a_last_step_is_not_taken_to_be_there_at_every_step():
    """Some successes come just at the time limit, where they are marked as cut-offs."""
    arrays = corridor(30, 4)
    late = np.flatnonzero(arrays["terminations"])[:3]
    arrays["terminations"][late] = False
    arrays["truncations"][late] = True
    _, log = judge(arrays, gamma=0.99)
    assert log["value_interval"][1] <= 1


def test_a_policy_that_outlasts_every_logged_episode_has_a_verdict_and_no_value():
    (row,), _ = judge(gamble(1000, 100), always(1), discrete=True, gamma=0.95, steps=1000)
    assert row["verdict"] == "better" and row["value"] is None and covers(row, 19.9) and covers(row, 10)


def test_the_reason_names_what_the_log_lacks():
    actions = np.linspace(-1, 1, 100)
    (row,), _ = judge(bandit(actions, 0 * actions), always(0.0), steps=1)
    assert row["reason"].startswith("every logged reward is 0")
    assert "leaves the log" in judge(bandit(actions[:2], actions[:2]), always(5.0), steps=1)[0][0]["reason"]
    with pytest.raises(UsageError, match="NaN or infinite actions"):
        judge(bandit(actions, actions), always(np.nan), steps=1)


def test_figures_have_only_the_digits_that_their_interval_supports():
    assert figures(12345.678, [12344.2, 12346.1]) == ["12345.7", "12344.2 to 12346.1"]
    assert figures(-0.123, [-31.4, 15.9]) == ["0", "-31 to 16"]
    assert figures(None, [0.25, 0.5]) == ["-", "0.25 to 0.50"]


def test_a_policy_that_knows_the_log_by_heart_gets_no_credit_for_its_luck():
    rng = np.random.default_rng(0)
    ids, lucky = rng.integers(2, size=(2, 1000))
    best = torch.tensor(np.where(lucky, ids, 1 - ids))  # It repeats each row that paid, and avoids the others.
    log = bandit(ids, lucky, np.arange(1000.0)[:, None])
    (row,), _ = judge(log, lambda obs: best[obs[:, 0].long()], discrete=True)
    assert row["verdict"] == "unknown"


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
    assert exact["off_log"] < 0.1 and biased["off_log"] > 0.9 and "choice of elbow" in biased["reason"]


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
    log |= {"terminations": np.arange(800) % 40 == 39, "truncations": np.zeros(800)}
    rules = (lambda obs, last=last: torch.tensor([0.0, last]).expand(len(obs), 2) for last in (0.0, 1.0))
    assert [row["off_log"] for row in judge(log, *rules, act_steps=2, steps=1)[0]] == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_tiny_log_tells_nothing(count):
    (row,), log = judge(bandit(np.arange(count), 1.0 + np.arange(count)), always(0.0), steps=1)
    assert row["verdict"] == "unknown" and log["value_interval"] == pytest.approx([0, count])


def narrow_results(*names, **notes):
    """The first action is the reward, and the log keeps it near 0.5."""
    actions = np.random.default_rng(0).normal([0.5, 20], [0.03, 1], (1000, 2))
    np.savez("log.npz", **bandit(actions, actions[:, 0] * (not notes)), plainrl=json.dumps(notes))
    for name in names:  # They earn 0.98, 0.47, 0.53 and a hair more.
        save_run(name, "td3", COUNTER, constant({"far": 2.0, "low": -0.06, "high": 0.06, "twin": 0.061}[name], 0.0))
    fit = "--fqe.gamma", 0, "--fqe.steps", 100, "--fqe.hidden-sizes", 16, "--fqe.lr", 0.02
    return results(*names, "--dataset", "log.npz", *fit)["policies"]


def test_policies_that_cannot_be_told_apart_share_a_rank(capsys):
    assert verdicts(narrow_results("low", "high", "twin")) == ["worse", "better", "better"]
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-4:-1]]
    assert [line[:2] for line in table] == [["1", "better"], ["1", "better"], ["3", "worse"]]
    assert table[-1][-1] == "low"


def test_a_guess_is_not_printed_and_the_command_that_settles_it_is(capsys):
    far, _ = narrow_results("far", "high")
    *_, line, _, reason, advice = capsys.readouterr().out.splitlines()
    assert line.split() == ["-", "cannot", "tell", "-", "-", "-", "100%", "far"]
    assert reason == f"Cannot tell for far: {far['reason']}." and "action 0" in reason
    assert f"the log's {np.load('log.npz')['rewards'].mean():.4g}:" in advice
    words = advice.partition(" evaluate ")[2].split()
    assert words[0] == "far" and len(results(*words)["policies"][0]["returns"]) == 100


def test_a_log_without_rewards_shows_only_who_leaves_it(capsys):
    rows = narrow_results("far", "high", no_rewards=True)
    assert [(row["verdict"], row["value"], row["rank"]) for row in rows] == [("unknown", None, None)] * 2
    assert [row["off_log"] for row in rows] == pytest.approx([1, 0], abs=0.02)
    assert "the log has no rewards" in capsys.readouterr().out
