"""Whether an episode ended or was only stopped: asked where it matters, and never stored as more than is known."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from plainrl import UsageError
from plainrl.data.loader import load_dataset
from tests.helpers.converting import ends, notes, refusal, run
from tests.helpers.recordings import lerobot, npz

LENGTHS = [20, 7, 20, 12, 20, 20]


def steps(lengths=LENGTHS):
    """Costs between 0 and 0.2, with each row's episode, its step, and whether it is the last."""
    rng, rows = np.random.default_rng(0), sum(lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    columns = {"obs": np.arange(rows) * 1.0, "action": rng.normal(size=rows), "reward": -0.2 * rng.random(rows)}
    return pd.DataFrame(columns), np.cumsum(step == 0) - 1, step, np.roll(step == 0, -1)


def csv(table):
    table.to_csv("log.csv", index=False)
    return Path("log.csv")


def files(table, episode):
    Path("eps").mkdir()
    for number, own in table.groupby(episode):
        npz(dict(own.items()), f"eps/{number}.npz")
    return Path("eps")


MARKS = {
    "ids": lambda table, episode, step, last: csv(table.assign(episode=episode)),
    "a counter": lambda table, episode, step, last: csv(table.assign(step=step)),
    "is_last": lambda table, episode, step, last: csv(table.assign(is_last=last)),
    "starts": lambda table, episode, step, last: npz(dict(table.items()) | {"episode_starts": step == 0}),
    "files": lambda table, episode, step, last: files(table, episode),
}


@pytest.mark.parametrize("marks", MARKS)
def test_episodes_of_several_lengths_without_a_reason_are_asked_about(marks):
    source = MARKS[marks](*steps())
    assert re.search("7 to 20 steps.*--episode-ends cut.*--episode-ends terminal.*--time-limit 20", refusal(source))
    for answer, terminals in ({"episode_ends": "cut"}, 0), ({"episode_ends": "terminal"}, 6), ({"time_limit": 20}, 2):
        found = run(source, **answer)
        assert (found["terminations"].sum(), ends(found).sum(), len(found["rewards"])) == (terminals, 6, 93 + terminals)
    assert not run(source, reward="none")["terminations"].any()


@pytest.mark.parametrize("marks", MARKS)
def test_episodes_of_one_length_were_stopped_and_so_was_the_last(marks):
    found = run(MARKS[marks](*steps([20, 20, 20, 5])))
    assert (found["terminations"].sum(), found["truncations"].sum()) == (0, 4)


def test_the_loader_asks_too():
    table, _, step, last = steps()
    for marks in {"episode_starts": step == 0}, {"next_obs": table["obs"] + 1 + 50 * last}:
        with pytest.raises(UsageError, match="ended or were only stopped"):
            load_dataset(dict(table.items()) | marks)


def test_a_stored_run_gets_its_data_as_it_was_read_then():
    table, _, step, _ = steps()
    arrays = dict(table.items()) | {"episode_starts": step == 0}
    assert load_dataset(arrays, {"resume": True}).facts() == load_dataset(arrays, {"time_limit": 20}).facts()


def test_a_reward_function_needs_the_answer_unless_it_gives_terminals(monkeypatch):
    Path("scores.py").write_text("plain = lambda o, a, n: n[:, 0]\nending = lambda o, a, n: (n[:, 0], n[:, 0] == 26)")
    monkeypatch.syspath_prepend(".")
    source = MARKS["ids"](*steps())
    assert "--episode-ends cut" in refusal(source, reward_from="scores:plain")
    assert run(source, reward_from="scores:ending")["terminations"].sum() == 1


@pytest.mark.parametrize("cost, bonus", [(1, 1), (1, -5), (0, 1)])
def test_a_reward_on_the_last_rows_is_not_dropped_unasked(cost, bonus):
    table, episode, _, last = steps([20] * 30)
    table["reward"] = cost * table["reward"] + bonus * (last & (episode % 2 == 0))
    episodes = [
        {"observations": own[["obs"]].values, "actions": own[["action"]].values, "rewards": own["reward"].values}
        for _, own in table.groupby(episode)
    ]
    for source in csv(table.assign(episode=episode)), lerobot(Path("arm"), episodes=episodes):
        assert "--episode-ends terminal" in refusal(source)
        found = run(source, episode_ends="terminal")
        assert (np.abs(found["rewards"]) > 0.5).sum() == 15 and len(found["rewards"]) == 600


def test_the_return_that_the_output_has_is_printed(capsys):
    table, episode, *_ = steps([20] * 3)
    run(csv(table.assign(episode=episode, reward=np.arange(60) % 2 + 1)))
    assert re.search(r"(?s)mean return 30\.0.*as training will see it, it is 28\.0", capsys.readouterr().out)


def test_dones_that_pile_up_at_one_length_are_asked_about():
    table, _, _, last = steps()
    source = csv(table.assign(done=last))
    assert "--time-limit 20" in refusal(source)
    assert run(source, time_limit=20)["terminations"].sum() == 2
    assert run(source, episode_ends="terminal")["terminations"].sum() == 6


@pytest.mark.parametrize("later", [False, True])
def test_a_time_limit_undoes_assumed_terminals_afterwards(later):
    table, _, _, last = steps([20, 7, 12, 20, 9])
    source = csv(table.assign(done=last, **{"next_obs": table["obs"] + 1 + 50 * last} if later else {}))
    direct = run(source, time_limit=20)
    assert notes(run(source)) == {"ends_assumed": True}
    assert load_dataset("converted.npz").terminated.sum() == 5
    data = load_dataset("converted.npz", {"time_limit": 20})
    for name, values in {"next_observations": data.next_obs, "terminations": data.terminated}.items():
        np.testing.assert_array_equal(values, direct[name])
    assert data.terminated.sum() == 3 and data.truncated.sum() == 2 and "ends_assumed" not in data.about
    run(source, episode_ends="terminal")
    assert load_dataset("converted.npz", {"time_limit": 20}).terminated.sum() == 5


@pytest.mark.parametrize("flags", [{}, {"episode_ends": "cut"}])
def test_a_success_is_a_terminal_though_the_other_ends_are_cut_offs(flags, capsys):
    table, episode, _, last = steps()
    found = run(csv(table.assign(episode=episode, success=last & (episode < 2))), reward_from="success", **flags)
    assert found["terminations"].sum() == 2 and found["truncations"].sum() == 4
    np.testing.assert_array_equal(found["rewards"], found["terminations"])
    load_dataset("converted.npz", {"episode_ends": "cut"})
    assert "removes 2 terminals" in capsys.readouterr().err
