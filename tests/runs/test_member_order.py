"""The tools feed each policy a Dict's members in the order that it learnt."""

import numpy as np
import pytest

import plainrl
from plainrl import collect
from tests.helpers.commands import tiny_run
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import exported, run_tool, train

OWN_ORDER = [2, 0, 1]  # Of the columns of a log, which are sorted: a, a, z.
SORTED = [0, 1, 2]


@pytest.mark.parametrize(
    "start, name, options, order",
    [
        (train, "td3", {}, OWN_ORDER),
        (tiny_run, "ppo", {}, OWN_ORDER),
        (tiny_run, "iql", {}, SORTED),
        pytest.param(train, "ppo", {}, OWN_ORDER, marks=pytest.mark.long),
        pytest.param(tiny_run, "td3", {}, OWN_ORDER, marks=pytest.mark.long),
        pytest.param(tiny_run, "iql", {"dataset": None}, OWN_ORDER, marks=pytest.mark.long),
    ],
)
def test_evaluate_and_collect_feed_a_run_its_own_order(start, name, options, order):
    own = start(name, env_id="PolicyTestUnsorted-v0", steps=20, eval_episodes=2, **options)["eval_return"]
    assert results("run", "--episodes", 2, "--seed", 0)["policies"][0]["return"] == pytest.approx(own)
    run_tool(collect, "run", "--steps", 5, "--out", "log.npz")
    log = np.load("log.npz")
    np.testing.assert_allclose(log["actions"], exported(log["observations"][:, order]), atol=1e-6)
    if start is tiny_run:
        first = log["observations"][0]
        action = plainrl.load("run").act({"a": first[:2], "z": first[2:]})
        np.testing.assert_allclose(action, log["actions"][0], atol=1e-6)


def test_runs_with_either_order_are_judged_side_by_side():
    options = {"env_id": "PolicyTestUnsorted-v0", "steps": 12}
    own = [tiny_run("td3", **options)["eval_return"]]
    own.append(tiny_run("ppo", run_dir="stacked", frame_stack=2, **options)["eval_return"])
    own.append(tiny_run("iql", run_dir="offline", **options)["eval_return"])
    rows = results("run", "stacked", "offline", "--episodes", 1, "--seed", 0)["policies"]
    assert [row["return"] for row in rows] == pytest.approx(own)
