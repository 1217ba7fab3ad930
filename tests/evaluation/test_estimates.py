"""Policies' values, from a log."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from plainrl import collect, evaluate
from tests.helpers.evaluating import NAMES, results, save_log, uniform_actions
from tests.helpers.policy_fixtures import constant, refusal, run_tool, save_run, train
from tests.helpers.support import ROOT

COUNTER, IDS = "PolicyTestCounter-v0", "PolicyTestCounterIds-v0"
QUICK_FIT = "--fqe.gamma", 0.5, "--fqe.steps", 400, "--fqe.hidden-sizes", 32, "--fqe.batch-size", 64, "--fqe.lr", 0.02


def save_constant_runs():
    for name, output in {"low": -np.arctanh(0.6), "high": np.arctanh(0.6), "middle": 0.0}.items():
        save_run(name, "td3", COUNTER, constant(output, 0.0))  # They pay 0.2, 0.8 and 0.5 in each step.


def test_fitted_values_match_the_geometric_series(capsys):
    save_log(uniform_actions(), terminal=True)
    save_constant_runs()
    found = results("low", "middle", "high", "--dataset", "log.npz", *QUICK_FIT)
    low, middle, high = found["policies"]
    assert "env_id" not in found and found["log"]["method"] == "fqe"
    assert [low["value"], high["value"]] == pytest.approx([0.4, 1.6], abs=0.05)
    assert found["log"]["value"] == pytest.approx(1.0, abs=0.1)
    assert [low["verdict"], middle["verdict"], high["verdict"]] == ["worse", "unknown", "better"]
    assert len(set(high["values"])) == 3
    table = capsys.readouterr().out.splitlines()[-6:-3]
    assert [line.split()[-1] for line in table] == ["high", "low", "middle"]
    assert results("high", "--dataset", "log.npz", *QUICK_FIT)["policies"] == [high]


def test_in_long_episodes_with_continuous_actions_a_policy_is_never_called_better():
    save_log(uniform_actions(), length=40, terminal=True)
    save_constant_runs()
    low, high = results("low", "high", "--dataset", "log.npz", *QUICK_FIT)["policies"]
    assert (low["verdict"], high["verdict"], high["value"]) == ("worse", "unknown", None)
    assert "stalls or drifts" in high["reason"]


def test_a_log_without_terminals_gives_rewards_per_step_named_columns_and_a_figure(capsys):
    odd = "$\\frac{$"
    save_log(uniform_actions(1000), obs_names=[odd], action_names=["pay", "idle"])
    save_constant_runs()
    words = "--dataset", "log.npz", "--simulator-steps", 20
    found = results("low", "middle", "high", *words, "--plot", "out/plot.png", "--fqe.gamma", 0.5)
    low, _, high = found["policies"]
    assert [low["value"], found["log"]["value"], high["value"]] == pytest.approx([0.2, 0.5, 0.8], abs=0.02)
    said = capsys.readouterr().out
    assert "--fqe flags are not used" in said and "by mean reward per step" in said
    assert ["20", "20", "to", "20", "20", "10", "to", "30", "idle"] in map(str.split, said.splitlines())
    assert said.endswith("evaluate middle --episodes 10 --time-limit 100\n")
    colours = Image.open("out/plot.png").convert("RGB").getcolors(1_000_000)
    assert {(255, 127, 14), (44, 160, 44), (214, 39, 40)} <= {colour for _, colour in colours}  # A line for each.
    assert results("high", *words)["policies"] == [high]


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--plot plot.png", "give one with --dataset"),
        ("--dataset log.npz --plot plot.png", "the log has terminals"),
        ("--dataset log.npz --plot plot.txt", "name a .png file"),
        ("--dataset log.npz --simulator-steps 0", "--simulator-steps"),
    ],
)
def test_a_figure_or_a_fit_that_cannot_be_made_is_refused(words, cause, capsys):
    save_log(uniform_actions(20), terminal=True)
    save_run("run", "td3", COUNTER)
    assert cause in refusal(capsys, evaluate, "run", *words.split())


@pytest.mark.parametrize(
    "names, theirs", [({"obs_names": ["price"]}, "(price)"), ({"action_names": ["pay", "fan"]}, "(pay, fan)")]
)
def test_a_log_whose_columns_have_other_names_is_refused(names, theirs, capsys):
    ours = {"obs_names": ["count"], "action_names": ["pay", "idle"]}
    save_run("run", "td3", COUNTER, notes=ours)
    save_log(uniform_actions(20), **ours | names)
    line = refusal(capsys, evaluate, "run", "--dataset", "log.npz")
    assert theirs in line and "the same names" in line


def test_terminals_end_the_sum_with_discrete_actions():
    save_log(np.arange(1500)[:, None] // 7 % 3 - 1, length=5, terminal=True)
    save_run("last", "td3", IDS, constant(0.0, 0.0, 1.0))
    (row,) = results("last", "--dataset", "log.npz", *QUICK_FIT, "--fqe.gamma", 0.8)["policies"]
    assert row["value"] == pytest.approx(1 + 0.8 + 0.64 + 0.512 + 0.4096, abs=0.1)  # Bootstrapping would give 5.


def test_a_chunk_is_valued_as_its_discounted_steps():
    def always_high(policy):  # The network's guess of every action is 0.6, which pays 0.8.
        policy.actor.net.output.weight.zero_()
        policy.actor.net.output.bias.fill_(0.6)

    save_log(uniform_actions(), length=20, terminal=True)
    options = {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "candidates": 2, "predict_epsilon": False}
    save_run("run", "dql", COUNTER, always_high, **options)
    assert results("run", "--dataset", "log.npz", *QUICK_FIT)["policies"][0]["value"] == pytest.approx(1.6, abs=0.08)


def test_shuffled_rows_leave_out_what_needs_their_order(capsys):
    save_log(uniform_actions(), shuffled=True)
    save_run("middle", "td3", COUNTER, constant(0.0, 0.0))
    found = results("middle", "--dataset", "log.npz", *QUICK_FIT)
    assert found["log"] is None and found["policies"][0]["value"] is None
    assert found["policies"][0]["verdict"] == "unknown" and "not in time order" in capsys.readouterr().out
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
    assert (row["return"], row["verdict"]) == (2.5, "unknown")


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
    save_log(np.array([[1.0, 0], [2.0, 0], [4.0, 0], [8.0, 0], [8.0, 0]]), length=3, terminal=True)
    save_run("run", "td3", COUNTER)
    found = results("run", "--dataset", "log.npz", "--fqe.steps", 2, "--fqe.gamma", 0.5)
    assert found["log"]["value"] == (3 + 12) / 2 and found["log"]["trial"]["return"] == (7 + 16) / 2


MEMORY = """
from pathlib import Path
import plainrl
from plainrl import evaluate

def peak():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

plainrl.load("run")
before = peak()
evaluate.main(["run", "--dataset", "log.npz", "--fqe.steps", "20", "--simulator-steps", "20"])
print(peak() - before)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("terminal", [False, True])
def test_judging_takes_at_most_twice_the_logs_memory(terminal, monkeypatch):
    rng = np.random.default_rng(0)
    rows = 1_000_000
    obs = rng.random((rows + 1, 37), np.float32)
    actions = rng.random((rows, 8), np.float32)
    ends = np.arange(rows) % 500 == 499
    log = [obs[:-1], actions, actions[:, 0], obs[1:], ends & terminal, ends & (not terminal)]
    log = dict(zip(NAMES, log, strict=True))
    np.savez("log.npz", **log)
    np.savez("small.npz", **{name: array[:1000] for name, array in log.items()})
    train("iql", dataset="small.npz", env_id=None, steps=1)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True)
    assert int(done.stdout.split()[-1]) < 2 * Path("log.npz").stat().st_size
