"""Tables that could be misread without a word: their clocks, shards, copies, stray columns and other formats."""

import gzip
import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.helpers.converting import (
    all_cut,
    assert_same,
    command,
    ends,
    notes,
    random_episodes,
    real_data,
    refusal,
    run,
    split,
)
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.recordings import CLEAN, episode_ids, frame, save

TRUTH = random_episodes(0)
FLAGS = ("terminations", "truncations")
ROWS = np.arange(len(TRUTH["rewards"]))


def test_a_column_that_float32_flattens_is_named(tmp_path, capsys):
    table = frame(TRUTH, *FLAGS)
    run(save(table.assign(observations_0=100 + table.observations_0), tmp_path / "log.csv"))
    assert "flattens" not in capsys.readouterr().err
    for seconds in 0.02 * ROWS, 0.02 * ROWS + 1e6 * episode_ids(TRUTH):
        run(save(table.assign(observations_3=1.7e9 + seconds), tmp_path / "log.csv"))
        assert "column observations_3 varies" in (said := capsys.readouterr().err) and "Subtract" in said


@pytest.mark.parametrize("change", [lambda obs, later: obs.round(4) if later else obs, lambda obs, later: obs * 1e-8])
def test_rounded_or_tiny_observations_keep_their_episodes(tmp_path, change):
    truth = TRUTH | {name: change(TRUTH[name], "next" in name) for name in ("observations", "next_observations")}
    found = run(save(frame(truth, "next_observations"), tmp_path / "log.csv"), episode_ends="cut")
    np.testing.assert_array_equal(ends(found), ends(TRUTH))


@pytest.mark.parametrize(
    ("style", "step"),
    [
        ("%-d/%-m/%Y %H:%M", "1min"),
        ("%-m/%-d/%y %-I:%M:%S %p", "1min"),
        ("%d.%m.%Y %H:%M", "20s"),  # Several rows have one time.
        ("%d %b %Y %H:%M", "1min"),
        ("%H:%M:%S", "1min"),
    ],
)
def test_newest_first_is_refused_and_then_sorted(tmp_path, style, step):
    times = pd.date_range("2025-03-01 23:55", periods=len(ROWS), freq=step).strftime(style)
    table = frame(TRUTH, *FLAGS).assign(episode=episode_ids(TRUTH), time=times)
    assert_same(run(save(table, tmp_path / "log.csv")), trimmed(TRUTH))
    path = save(table[::-1], tmp_path / "log.csv")
    assert "time goes back" in refusal(path)
    assert_same(run(path, sort=True), {k: np.concatenate([e[k] for e in split(trimmed(TRUTH))[::-1]]) for k in TRUTH})


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["2/1/2025 11:00", "1/2/2025 11:00"], "whether time has the day or the month first"),
        (["1h 5", "1h 4"], "time at row 2"),
    ],
)
def test_a_clock_that_cannot_tell_the_order_is_named(tmp_path, times, cause):
    path = save(pd.DataFrame(dict(episode=0, time=times, obs=[1, 2], action=0.5, reward=[0, 1])), tmp_path / "log.csv")
    assert cause in refusal(path) and cause in refusal(path, sort=True)
    assert len(run(path, time="none")["rewards"]) == 1


def test_newest_first_without_a_clock_that_shows_it(tmp_path):
    table = frame(TRUTH, *FLAGS).assign(episode=episode_ids(TRUTH))[::-1]
    assert "every end flag is on an episode's first row" in refusal(path := save(table, tmp_path / "log.csv"))
    save(table.assign(time=episode_ids(TRUTH)[::-1]), path)
    assert "every end flag" in refusal(path) and "every end flag" in refusal(path, sort=True)


def test_a_clock_passes_midnight_but_a_counter_starts_again(tmp_path):
    table = pd.DataFrame(dict(obs=range(6), action=0.5, reward=range(6)))
    times = ["23:59:57", "23:59:58", "23:59:59", "0:00:00", "0:00:01", "0:00:02"]
    assert len(run(save(table.assign(time=times), tmp_path / "log.csv"))["rewards"]) == 5
    assert len(run(save(table.assign(time=[86397, 86398, 86399, 0, 1, 2]), tmp_path / "log.csv"))["rewards"]) == 4


def test_rewards_that_would_be_lost_are_asked_about_and_constant_ones_named(tmp_path, capsys):
    table = frame(all_cut(TRUTH), *FLAGS)
    path = save(table.assign(rewards=ends(TRUTH) * 1.0), tmp_path / "log.csv")
    assert "Add --episode-ends terminal" in refusal(path)
    assert run(path, episode_ends="terminal")["rewards"].sum() == ends(TRUTH).sum()
    run(save(table.assign(rewards=1.0), path))
    assert "every reward is 1" in capsys.readouterr().err


@pytest.mark.parametrize("evidence", ["ids", "ids and a clock", "ids and next", "a counter", "next"])
def test_episodes_run_on_across_shards(tmp_path, evidence):
    table = frame(TRUTH, *FLAGS, *["next_observations"] * ("next" in evidence))
    for word, name, values in (
        ("ids", "episode", episode_ids(TRUTH)),
        ("clock", "time", ROWS / 10),
        ("counter", "step", ROWS),
    ):
        table = table.assign(**{name: values}) if word in evidence else table
    for number, first in enumerate(ROWS[::7]):
        save(table[first : first + 7], tmp_path / f"part{number}.csv")
    assert_same(run(tmp_path, tmp_path), TRUTH if "next" in evidence else trimmed(TRUTH))


@pytest.mark.parametrize("more", [(), ("next_observations",), ("step",)])
def test_files_that_each_number_their_episode_0_stay_apart(tmp_path, more):
    for number, episode in enumerate(split(TRUTH)):
        table = frame(episode | {"step": np.arange(len(episode["rewards"]))}, *more)
        save(table.assign(episode=0), tmp_path / f"run{number}.csv")
    assert ends(run(tmp_path, tmp_path, episode_ends="cut")).sum() == ends(TRUTH).sum()


def test_flags_that_contradict_or_go_unused(tmp_path):
    table, path = frame(TRUTH).assign(terminals=TRUTH["terminations"]), tmp_path / "log.csv"
    assert "contradict" in refusal(save(table.assign(masks=1), path))
    for name in "game_over_done", "run_id":
        assert f"{name} looks like an end flag" in refusal(save(table.assign(**{name: 0}), path))
    assert not run(save(table.assign(last_price=1, sensor_id=2), path), done="none")["terminations"].any()


def test_columns_about_the_real_ones_are_left_out(tmp_path, capsys):
    table = frame(TRUTH, *FLAGS, "next_observations").rename(columns=lambda name: name.replace("observations", "obs"))
    table = table.rename(columns=lambda name: name.replace("actions", "action"))
    table = table.assign(action_prob_0=0.5, action_logits_1=2, obs_timestamp=ROWS, next_obs_timestamp=ROWS + 1)
    assert_same(run(save(table, tmp_path / "log.csv")), TRUTH)
    assert "Not used: action_prob_0, action_logits_1, next_obs_timestamp" in capsys.readouterr().out


def test_a_repeated_flag_keeps_both(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text(CLEAN)
    for words in "log.csv out.npz --obs obs_1 --sort --obs obs_0", "--obs=obs_1 log.csv out.npz --obs=obs_0":
        assert command(*words.split(), "--overwrite") is None
        assert np.load("out.npz")["obs_names"].tolist() == ["obs_1", "obs_0"]


def test_one_log_twice_in_a_folder(tmp_path, capsys):
    table = frame(TRUTH, *FLAGS)
    for name in "log.csv", "log.xlsx", "log (copy).csv":
        save(table, tmp_path / name)
    assert_same(run(tmp_path, tmp_path), trimmed(TRUTH))
    said = capsys.readouterr()
    assert "log (copy).csv, log.csv, log.xlsx" in said.out and said.err.count("is a copy of") == 2
    save(table.round(1), tmp_path / "log.csv")
    assert "one log in two formats" in refusal(tmp_path)


def test_a_sheet_per_run_and_a_row_of_errors(tmp_path):
    path = tmp_path / "log.xlsx"
    with pd.ExcelWriter(path) as book:
        for number, episode in enumerate(split(TRUTH)):
            frame(episode, *FLAGS).to_excel(book, sheet_name=f"Run {number}", index=False)
    assert_same(run(path), trimmed(TRUTH))
    book = openpyxl.load_workbook(path)
    for cell in book["Run 2"][3]:
        cell.value = "#REF!"
    book.save(path)
    assert "row 3, column observations_0 of " in (message := refusal(path)) and "(sheet Run 2) holds '#REF!'" in message


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_savetxt_appended_and_compressed(tmp_path, delimiter):
    with gzip.open(tmp_path / "log.csv.gz", "wt") as file:
        for episode in split(TRUTH):
            table = frame(episode, *FLAGS)
            np.savetxt(file, table.to_numpy(float), delimiter=delimiter, header=delimiter.join(table))
    assert_same(run(tmp_path / "log.csv.gz"), trimmed(TRUTH))
    (tmp_path / "log.csv.gz").write_bytes((tmp_path / "log.csv.gz").read_bytes()[:-200])
    assert "cut off" in refusal(tmp_path / "log.csv.gz")


def test_a_comment_is_no_empty_row(tmp_path):
    (path := tmp_path / "log.csv").write_text("obs,action,reward\n0,0.5,1\n# hm\n1,0.5,2\n\n2,0.5,2\n3,0.5,1\n")
    assert run(path, split_on_empty_rows=True)["next_observations"].ravel().tolist() == [1, 3]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_json_lines_with_nested_keys_and_flags_only_where_set(tmp_path):
    steps = [
        {"obs": {"a": obs[0], "b": obs[1:]}, "action": action, "reward": reward} | ({"done": True} if done else {})
        for obs, action, reward, done in zip(
            *(TRUTH[key].tolist() for key in (*list(TRUTH)[:3], "terminations")), strict=True
        )
    ]
    found = run(path := write_lines(tmp_path / "log.jsonl", steps))
    np.testing.assert_array_equal(found["terminations"], TRUTH["terminations"][: len(found["rewards"])])
    np.testing.assert_array_equal(found["observations"], TRUTH["observations"][: len(found["rewards"])])
    assert found["obs_names"][:2].tolist() == ["obs.a", "obs.b_0"]
    (tmp_path / "list.json").write_text(json.dumps(steps, indent=1))
    assert_same(run(tmp_path / "list.json"), found)
    path.write_text(path.read_text()[:-9])
    assert f"line {len(steps)} of" in refusal(path)
    for odd, cause in (
        ([0.5, "x"], "not a list of numbers"),
        (0.5, "not a list of numbers"),
        ([0.5] * 9, "give each as many"),
    ):
        message = refusal(write_lines(path, [steps[0], steps[1] | {"action": odd}]))
        assert "row 2, column action" in message and cause in message


def rllib_batch(episode, number):
    names = dict(obs="observations", new_obs="next_observations", actions="actions", rewards="rewards")
    batch = {key: episode[name].tolist() for key, name in names.items()} | {"dones": ends(episode).tolist()}
    steps = len(batch["dones"])
    return batch | {
        "eps_id": [900 - number] * steps,
        "action_dist_inputs": [[0, 1]] * steps,
        "prev_rewards": [9] * steps,
    }


def test_rllib_batches_that_take_turns(tmp_path):
    truth = random_episodes(5, discrete=True)
    batches = [rllib_batch(episode, number) for number, episode in enumerate(split(truth))]
    halves = [
        {key: values[part] for key, values in batch.items()} for part in (slice(2), slice(2, 99)) for batch in batches
    ]
    path = write_lines(tmp_path / "output.json", [half | {"type": "SampleBatch"} for half in halves])
    assert_same(run(path, episode_ends="cut"), all_cut(truth))
    assert "differ in length" in refusal(write_lines(path, [batches[0] | {"rewards": [1]}]))
    message = refusal(write_lines(path, [batches[0] | {"obs": "BCJNGGhAqgAAAAAAAAD"}]))
    assert "column obs" in message and "pickles" in message
    save(pd.DataFrame(batches[0] | {"new_obs": "BCJNGGhAqgAAAAAAAAD"}), tmp_path / "shard.parquet")
    assert "column new_obs" in (message := refusal(tmp_path / "shard.parquet")) and "pickles" in message


def test_a_decision_per_row_with_categories(tmp_path):
    table = pd.DataFrame(
        dict(time=[3, 2, 1], city=["Oslo", "None", "average"], size=["10", "2", "2"], age=[30, 40, 50])
    )
    path = save(table.assign(item=[2, 0, 1], click=[0, 1, 0]), tmp_path / "log.csv")
    flags = dict(one_step=True, categorical=("city", "size"), action=("item",), reward="click")
    found = run(path, obs=("age",), **flags)
    assert notes(found) == {"categories": {"city": ["None", "Oslo", "average"], "size": ["2", "10"]}}
    assert found["obs_names"].tolist() == ["age", "city=None", "city=Oslo", "city=average", "size=2", "size=10"]
    assert found["observations"].tolist() == [[30, 0, 1, 0, 0, 1], [40, 1, 0, 0, 1, 0], [50, 0, 0, 1, 1, 0]]
    assert found["terminations"].all() and found["actions"].tolist() == [2, 0, 1]
    assert run(path, **flags)["observations"].shape == (3, 5)
    path.write_text(path.read_text().replace("Oslo", ""))
    assert "row 2, column city" in refusal(path, **flags)


def test_a_category_and_its_next_share_a_vocabulary(tmp_path):
    (path := tmp_path / "log.csv").write_text("state,action,reward,next_state\nb,0,1,a\na,1,0,c\n")
    found = run(path, categorical=("state",))
    assert found["observations"].argmax(1).tolist() == [1, 0] and found["next_observations"].argmax(1).tolist() == [
        0,
        2,
    ]


BANDIT = dict(one_step=True, action=("item_id",), reward="click", categorical=("user_feature_*",), obs=("position",))


@pytest.mark.parametrize(
    ("name", "flags", "counts", "mean_return"),
    [
        ("rllib-cartpole/parquet", {}, (4_137, 21, 1, 4, 2), 197),
        ("rllib-cartpole/json/small.json", {}, (102, 3, 3, 4, 2), 34),
        ("rllib-cartpole/json/rows.json", {}, (102, 3, 3, 4, 2), 34),
        ("rllib-cartpole/json", {}, (102, 3, 3, 4, 2), 34),
        ("bonsai-cartpole", {"reward": "none"}, (4_900, 100, 0, 4, 2), 0),
        ("open-bandit-men/men.csv", BANDIT, (10_000, 10_000, 10_000, 1 + 3 + 5 + 9 + 8, 34), 0.0046),
    ],
)
def test_real_recordings(tmp_path, name, flags, counts, mean_return):
    found = run(real_data(name), tmp_path, **flags)
    sizes = found["observations"].shape[1], len(np.unique(found["actions"]))
    assert (len(found["rewards"]), ends(found).sum(), found["terminations"].sum(), *sizes) == counts
    assert found["rewards"].sum() / counts[1] == pytest.approx(mean_return) and found["discrete_action"]


def test_a_folder_for_each_episodes_table(tmp_path):
    for number, episode in enumerate(split(TRUTH)):
        (folder := tmp_path / "runs" / f"run{number}").mkdir(parents=True)
        save(frame(episode, *FLAGS), folder / "log.csv")
    assert_same(run(tmp_path / "runs"), trimmed(TRUTH))


@pytest.mark.parametrize("label", ["Overall", "All", "Mittelwert", "Gesamt"])
def test_a_lone_word_among_numbered_episodes_is_refused(tmp_path, label):
    table = frame(TRUTH, *FLAGS).assign(episode=episode_ids(TRUTH).astype(str))
    path = save(pd.concat([table, table[-1:].assign(episode=label)]), tmp_path / "log.csv")
    assert f"row {len(table) + 2} of {path} has a word for its episode" in refusal(path)
    assert_same(run(save(table.replace({"episode": {"0": label}}), path)), trimmed(TRUTH))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_an_unused_clock_that_runs_backwards_is_named(tmp_path, suffix):
    table = frame(TRUTH).assign(episode=episode_ids(TRUTH))
    table["Elapsed Time (s)"] = 0.1 * table.groupby("episode").cumcount()
    forwards = run(
        save(table.assign(time_left=-ROWS, raw_time=b"\xff"), path := tmp_path / f"log{suffix}"), episode_ends="cut"
    )
    save(table[::-1].reset_index(drop=True), path)
    assert re.search(r"Elapsed Time \(s\) goes back.*--sort", refusal(path, episode_ends="cut"))
    found = run(path, sort=True, episode_ends="cut")
    assert sorted(found["rewards"]) == sorted(forwards["rewards"])


def test_spellings_of_a_label_are_one_category(tmp_path, capsys):
    table = pd.DataFrame(
        {"city": ["oslo", "Oslo", "New  York", "new york.", "OSLO "], "action": 0.5, "reward": ROWS[:5]}
    )
    flags = {"one_step": True, "categorical": ("city",)}
    found = run(path := save(table, tmp_path / "log.csv"), **flags)
    assert (
        notes(found)["categories"] == {"city": ["New  York", "OSLO"]}
        and "OSLO = Oslo = oslo" in capsys.readouterr().out
    )
    assert found["observations"].tolist() == [[0, 1], [0, 1], [1, 0], [1, 0], [0, 1]]
    assert run(path, **flags, exact_labels=True)["observations"].sum(0).tolist() == [1] * 5
    for name, rows in ("a", [0, 2]), ("b", [1, 3]):
        run(save(table.iloc[rows], path), **flags)
        (tmp_path / "converted.npz").rename(tmp_path / f"{name}.npz")
    assert run(tmp_path / "a.npz", more_sources=("b.npz",))["observations"].tolist() == [[0, 1], [1, 0]] * 2


def test_json_with_comments_or_indents(tmp_path):
    steps = [{"obs": [row], "action": 0.5, "reward": row % 2} for row in range(4)]
    clean, lines = run(path := write_lines(tmp_path / "log.jsonl", steps)), path.read_text().splitlines(keepends=True)
    for text in (
        "# Arm 3, Monday\n" + "".join(lines),
        "// Arm 3\n\n" + json.dumps(steps, indent=2),
        "".join([*lines[:2], "  # Operator changed\n", *lines[2:]]),
    ):
        path.write_text(text)
        assert_same(run(path, split_on_empty_rows=True), clean)
    path.write_text(json.dumps({"name": "toy"}, indent=2))
    assert "has no obs column" in refusal(path)
    path.write_text('{"obs":' * 5000 + "1" + "}" * 5000)
    assert "nested too deeply" in refusal(path)


def test_rlds_is_named_with_a_way_on(tmp_path):
    (folder := tmp_path / "toy" / "1.0.0").mkdir(parents=True)
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy"}, indent=2))
    (shard := folder / "toy-train.tfrecord-00000-of-00001").write_bytes(bytes(64))
    for source in folder, folder.parent, shard:
        assert "is RLDS" in (message := refusal(source)) and "numpy.savez" in message


def rllib_output(folder, split_writes=False):
    """Two workers' writes as RLlib makes them by default: two folders down, and each with all the earlier rows."""
    names = {"obs": "observations", "new_obs": "next_observations", "actions": "actions", "rewards": "rewards"}
    names |= {"terminateds": "terminations", "truncateds": "truncations"}
    table = pd.DataFrame({key: TRUTH[name].tolist() for key, name in names.items()})
    table = table.assign(eps_id=[f"{number}f3a" for number in episode_ids(TRUTH)], agent_id=None, action_logp=-1.0)
    for worker, own in table.groupby(episode_ids(TRUTH) > 3):
        for write, rows in enumerate([5, 10, 15, len(own)], 1):
            (run := folder / "pendulumenv" / f"run-00000{worker + 1}-0000{write}").mkdir(parents=True)
            for block, part in enumerate([own[: rows // 2], own[rows // 2 : rows]] if split_writes else [own[:rows]]):
                part.to_parquet(run / f"{write}_00000{block}_000000.parquet")
    return folder


@pytest.mark.parametrize("split_writes", [False, True])
def test_rllibs_default_output_gives_each_step_once(tmp_path, split_writes):
    folder = rllib_output(tmp_path / "output", split_writes)
    for source in folder, folder / "pendulumenv":
        assert_same(run(source, tmp_path, unscaled=True), TRUTH)


def test_rllibs_actions_are_put_into_the_users_units(tmp_path):
    folder = rllib_output(tmp_path / "output")
    assert re.search("--action-low.*--env-id.*--unscaled", refusal(folder))
    unit = TRUTH["actions"].clip(-1, 1)
    np.testing.assert_allclose(run(folder, env_id="Pendulum-v1")["actions"], 2 * unit, atol=1e-6)
    assert not command(folder, "out.npz", "--action-low", "-1", "0", "--action-high", "3")
    np.testing.assert_allclose(np.load("out.npz")["actions"], [1, 1.5] + [2, 1.5] * unit, atol=1e-6)
    assert "give one bound of each, or 2" in refusal(folder, action_low=(0, 0, 0), action_high=(1,))
    assert "does not apply" in refusal(save(frame(TRUTH, *FLAGS), tmp_path / "log.csv"), unscaled=True)


def test_rllibs_packed_episodes_are_refused_with_the_settings_to_record_with(tmp_path):
    (folder := tmp_path / "output" / "cartpoleenv" / "run-000001-00001").mkdir(parents=True)
    pd.DataFrame({"item": [b"\xde\x00\x12\xa3id_"]}).to_parquet(folder / "0_000000_000000.parquet")
    assert "output_write_episodes=False, output_compress_columns=[]" in refusal(tmp_path / "output")


def test_decomposed_accents_and_colour_codes_make_no_other_category(tmp_path):
    table = pd.DataFrame({"city": ["Be\u0301ziers", "Bz", "\x1b[31mBz\x1b[0m"], "action": 0.5, "reward": ROWS[:3]})
    found = run(save(table, tmp_path / "log.csv"), one_step=True, categorical=("city",))
    assert found["observations"].tolist() == [[0, 1], [1, 0], [1, 0]] and found["obs_names"][1] == "city=B\u00e9ziers"
