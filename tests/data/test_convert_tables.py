"""Tables as people save them give the arrays of a clean one, or a message that names the cause."""

import re

import numpy as np
import pandas as pd
import pytest

from plainrl.data.tables import files as table_files
from tests.helpers.converting import all_cut, assert_same, ends, random_episodes, refusal, run, split
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.recordings import CLEAN, episode_ids, frame, save


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(table_files, "BLOCK_ROWS", 25)


@pytest.fixture
def csv(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return tmp_path / "log.csv"

    return write


def starts(found):
    return (np.flatnonzero(ends(found))[:-1] + 1).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_round_trip_in_any_column_order(tmp_path, suffix, seed):
    truth = random_episodes(seed, discrete=seed == 1)
    table = frame(truth, "next_observations", "terminations", "truncations").sample(frac=1, axis=1, random_state=seed)
    found = run(save(table, tmp_path / f"log{suffix}"))
    assert_same(found, truth)
    assert ("discrete_action" in found) == (seed == 1)


@pytest.mark.parametrize(
    ("suffix", "cell"),
    [
        (".parquet", list),
        (".xlsx", lambda row: str(row.tolist())),
        (".csv", lambda row: str(tuple(row.tolist()))),
        (".csv", lambda row: str(list(row))),
        (".csv", lambda row: str(row[None])),
        (".csv", lambda row: repr(row.astype(np.float32))),
        (".tsv", lambda row: " ".join(map(str, row))),
        (".csv", lambda row: ";".join(map(str, row))),
    ],
)
def test_a_vector_in_one_cell(tmp_path, suffix, cell):
    truth = random_episodes(0)
    table = frame(truth, "terminations", "truncations", cell=cell)
    assert_same(run(save(table, tmp_path / f"log{suffix}")), trimmed(truth), tolerance=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_folder_with_a_file_per_episode(tmp_path, seed):
    truth = random_episodes(seed)
    for number, episode in enumerate(split(truth)):
        table = frame(episode, "terminations")
        save(table.iloc[:, ::-1] if number % 2 else table, tmp_path / f"run{number}.csv")
    (tmp_path / "notes.txt").write_text("A good day")
    assert_same(run(tmp_path, tmp_path), trimmed(truth))
    save(frame(truth), tmp_path / "run99.csv")
    assert "run99.csv has nothing as terminated" in refusal(tmp_path)


@pytest.mark.parametrize("flag_row", [-2, -1])
@pytest.mark.parametrize("ids", [False, True])
def test_a_row_without_action_and_reward_is_the_final_observation(tmp_path, flag_row, ids):
    truth, tables = random_episodes(2), []
    for number, episode in enumerate(split(truth)):
        final = frame(episode | {"observations": episode["next_observations"]}).filter(like="obs").tail(1)
        table = pd.concat([frame(episode), final], ignore_index=True)
        for name in "terminations", "truncations":
            table[name] = (table.index == table.index[flag_row]) & episode[name][-1]
        tables.append(table.assign(episode_id=number) if ids else table)
    assert_same(run(save(pd.concat(tables), tmp_path / "log.csv")), truth)


def test_with_ids_alone_the_time_limit_tells_cut_offs_from_terminals(csv):
    found = run(csv("episode_id,state,action,reward\na,0,1,0\na,1,0,0\na,2,,\nb,3,1,1\nb,4,,\n"), time_limit=2)
    assert found["next_observations"].ravel().tolist() == [1, 2, 4]
    assert (found["truncations"].tolist(), found["terminations"].tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("clock", ["seconds", "dates", "times of day", "counter"])
def test_a_robot_log_is_cut_where_its_clock_breaks(tmp_path, clock):
    truth = all_cut(random_episodes(3))
    seconds = 0.02 * np.arange(len(ends(truth))) + 60 * episode_ids(truth)
    dates = pd.Timestamp("2024-01-31") + pd.to_timedelta(seconds, unit="s")
    counter = np.concatenate([np.arange(len(episode["rewards"])) for episode in split(truth)])
    clocks = {"seconds": seconds, "dates": dates, "times of day": dates.strftime("%H:%M:%S.%f"), "counter": counter}
    table = frame(truth).rename(columns=lambda name: re.sub(r"observations_(\d+)", r"Joint[\1] (rad)", name))
    table = table.rename(columns=lambda name: name.replace("actions", "cmd")).assign(Time=clocks[clock])
    path = save(table, tmp_path / "log.csv")
    assert "choose with --obs" in refusal(path)
    flags = {"obs": ("joint[*",), "action": ("cmd_?",), "episode_ends": "cut"}
    assert_same(run(path, **flags), trimmed(truth))
    assert starts(run(path, **flags, time="none")) == []


def test_a_pause_within_a_named_episode_cuts_it(csv):
    path = csv("trial,t,obs,action,reward\n" + "".join(f"0,{t},{t},0.5,1\n" for t in (0, 1, 2, 50, 51, 52)))
    assert run(path)["next_observations"].ravel().tolist() == [1, 2, 51, 52]
    assert starts(run(path, max_gap=50)) == []


def test_a_skipped_step_is_no_transition(csv):
    path = csv("step,obs,action,reward\n" + "".join(f"{step},{step},0.5,1\n" for step in (0, 1, 2, 4, 5)))
    assert run(path)["next_observations"].ravel().tolist() == [1, 2, 5]


def test_empty_rows_end_episodes_only_on_request(csv):
    path = csv("obs,action,reward\n0,0.5,1\n1,0.5,1\n\n2,0.5,1\n3,0.5,1\n")
    assert "--split-on-empty-rows" in refusal(path)
    assert run(path, trust_rows=True)["next_observations"].ravel().tolist() == [1, 2, 3]
    assert run(path, split_on_empty_rows=True)["next_observations"].ravel().tolist() == [1, 3]


def test_rows_out_of_order_need_sorting(tmp_path):
    truth = random_episodes(4)
    table = frame(truth, "terminations").assign(episode=episode_ids(truth))
    table["step"] = table.groupby("episode").cumcount()
    for order, cause in (["step", "episode"], "returns to an earlier episode"), (["episode", "rewards"], "goes back"):
        path = save(table.sort_values(order), tmp_path / "log.csv")
        assert cause in refusal(path)
        assert_same(run(path, sort=True), trimmed(truth))


def semicolons(text):
    return text.replace(",", ";").replace(".", ",")


HABITS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": semicolons,
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "spaces": lambda text: text.replace(",", " "),
    "spaces around cells": lambda text: text.replace(",", " , "),
    "title": lambda text: 'Arm 3, "left"; state and action log\n\n' + text,
    "separator line": lambda text: "sep=;\n" + semicolons(text),
    "commented header": lambda text: "# " + text,
    "empty rows": lambda text: text.replace("b\n", "b\n\n  \n,,,,,,\n") + "\n" * 60,
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "capitals": str.upper,
    "names as words": lambda text: text.replace("obs_", "Obs "),
    "yes and no": lambda text: text.replace("true", "Yes").replace("false", "NO"),
    "minus signs": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "ids spelled two ways": lambda text: text.replace("\n1,1.5", "\n1.0,1.5"),
    "a title that names the columns": lambda text: "Arm 3, state, action, reward\n" + text,
    "such a title above semicolons": lambda text: "Arm 3, state, action, reward\n" + semicolons(text),
    "a title with an open quote": lambda text: 'Arm 3,"12 inch\n' + text,
    "a commented header and spaces": lambda text: "# " + text.replace(",", " "),
    "a commented header with spaces of its own": lambda text: "# " + text.replace(",", " ", 6),
    "comments": lambda text: "# obs, action, reward\n" + text.replace("b\n", 'b\n# 1, "2" x,3\n#reset\n') + "# end",
    "ids with a hash": lambda text: text.replace("\n1,", "\n#1,").replace("\n2,", "\n#2,"),
    "units": lambda text: text.replace("note\n", "note\n-,[rad],1/s,N,,-,\n"),
    "a repeated header": lambda text: text.replace("c\n", "c\n\ufeff" + text.splitlines(True)[0]),
    "a repeated header with units": lambda text: re.sub("(note|c)\n", r"\1\n,m,m,N,,,\n", text).replace(
        "c\n", "c\n" + text.splitlines(True)[0]
    ),
    "units in names": lambda text: text.replace("reward,done", "Reward (pts),Done (0/1)").replace("ode", "ode #"),
    "a line break in a name": lambda text: text.replace("reward", '"Reward\n(pts)"'),
    "Terminals": lambda text: text.replace("done", "Terminals"),
    "is_terminal": lambda text: text.replace("done", "is_terminal"),
    "Y and N": lambda text: text.replace("true", "Y").replace("false", "N"),
    "T and F": lambda text: text.replace("true", "T").replace("false", "F"),
    "1 and blank": lambda text: text.replace("true", "1").replace("false", ""),
    "ids on first rows only": lambda text: re.sub(r"\n\d(,(1|2|4)\.5)", r"\n\1", text),
    "tensors": lambda text: re.sub(r"(-?\d+\.\d+|true|false)", r"tensor(\1)", text),
    "tensors on a GPU": lambda text: re.sub(r"(-?\d+\.\d+)", r""" "tensor(\1, device='cuda:0')" """.strip(), text),
    "numpy scalars": lambda text: re.sub("(true|false)", r"np.\1_", re.sub(r"(-?\d+\.\d+)", r"np.float64(\1)", text)),
    "Mean and Std": lambda text: text + "Mean,2.5,249,0.25,1.3,0,\nStd,1.5,551,0.3,1.9,1,\n",
    "a total first": lambda text: text.replace("note\n", "note\nTOTAL (5 rows),12.5,1245,1.25,6.5,1,\n"),
    "a total last": lambda text: text + "\nTOTAL (5 rows)\n",
    "subtotals": lambda text: text.replace("c\n", "c\n1 Total,,,,1.5,,\n") + "Grand Total,,,,6.5,,\n",
    "a note that is a statistic": lambda text: text.replace(",b\n", ",max\n"),
    "a line break in a note": lambda text: text.replace(",b\n", ',"b\nb"\n'),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_csv_as_people_save_it(csv, habit):
    clean = run(csv(CLEAN))
    assert clean["observations"][0].tolist() == [0.5, 1234.5] and starts(clean) == [3]
    assert_same(run(csv(HABITS[habit](CLEAN))), clean)


def test_encodings(csv):
    clean = run(csv(CLEAN))
    assert_same(run(csv(CLEAN.replace(",a\n", ",café\n"), "cp1252")), clean)
    assert "--encoding" in refusal(csv(CLEAN, "utf-16"))
    assert_same(run(csv(CLEAN, "utf-16"), encoding="utf-16"), clean)
    assert "--encoding" in refusal(csv(CLEAN.replace("reward", "récompense"), "cp1252"), reward="récompense")
    assert "unknown" in refusal(csv(CLEAN), encoding="morse")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("-2.5", "", "row 3, column obs_1 of .* is empty"),
        ("-2.5", "NaN", "row 3, column obs_1 of .* is empty"),
        ("0.75,0.5", ",", "row 3, column action of .* is empty"),
        ("-0.25,2.5", ",", "row 4, column action .* is empty"),
        ("true,c", ",c", "row 4, column done of .* is empty"),
        ("\n2,3.5", "\n\n,3.5", "row 6, column episode of .* is empty"),
        ("-2.5", "#DIV/0!", "row 3, column obs_1 .* not a number"),
        ("-2.5", "(2.5)", "row 3, column obs_1 .* not a number"),
        ("-2.5", "-2" + "\0" * 9, "zero bytes"),
        ("b\n1,2.5,3.5,-0.25,2.5,true,c", '"b\n1,2.5,3.5,-0.25,2.5,true,"c', "row 3 of .* quote"),
        ("-2.5", "1e99", "row 3, column obs_1 .* too large"),
        ("1234.5", '"1,234.5"', "row 2, column obs_1 .* thousands"),
        ("1234.5", '"1,234"', "row 2, column obs_1 .* --decimal comma"),
        ("1234.5", "1234,5", "row 2 of .* 8 cells"),
        ("-2.5,", "", "row 3 of .* 6 cells"),
        ("true,c", "2,c", "row 4, column done .* no flag"),
        ("b\n", "b\n-,rad,rad,Nm,-,-,-\n", "row 4, column obs_0 .* not a number"),
        ("b\n", "b\n" + "#REF!," * 6 + "#REF!\n", "row 4, column obs_0 .* '#REF!'"),
        ("note\n", "note\n" + "#N/A," * 6 + "#N/A\n", "row 2, column .* '#N/A'"),
        ("\n2,3.5", "\n#REF!,3.5", "row 5, column episode .* spreadsheet's error"),
        ("0.75", "mean", "row 3, column action .* not a number"),
        ("1,1.5", "1,max", "row 3, column obs_0 .* not a number"),
        ("-2.5", "N", "row 3, column obs_1 .* not a number"),
        ("obs_1", "obs_0", "several columns named obs_0"),
        ("obs_1", "state_1", "choose with --obs"),
        ("note", "rewards", "choose with --reward"),
        ("reward", "score", "no reward column.* score"),
        (CLEAN, CLEAN.splitlines()[0], "no rows below its header"),
        (CLEAN, "1,2,3\n4,5,6\n", "no obs column"),
    ],
)
def test_a_flaw_is_named_with_its_place(csv, old, new, cause):
    assert re.search(cause, refusal(csv(CLEAN.replace(old, new))))


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[1, 2, 3]", "hold 2 values"),
        ("[1 ... 2]", "shortened"),
        ("[1, 2", "cut off"),
        ("[1, nan]", "empty or NaN"),
        ("[1,5 2,5]", "not a list of numbers"),
        ("[1, 1 + 1]", "not a list of numbers"),
        ("", "empty or NaN"),
    ],
)
def test_a_bad_vector_is_named_with_its_place(csv, cell, cause):
    message = refusal(csv(f'obs,action,reward\n"[1, 2]",0,0\n"{cell}",0,0\n'))
    assert "row 3, column obs" in message and cause in message


def test_a_point_is_refused_among_decimal_commas(csv):
    assert "row 2, column obs_1" in refusal(csv(semicolons(CLEAN).replace("1234,5", "1.234")))
    path = csv("obs;action;reward\n1,234;1;1\n2,345;0;1\n")
    assert run(path, decimal="comma")["observations"].item() == np.float32(1.234)


def test_patterns_that_miss_or_overlap(csv):
    assert "matches --obs pos_*" in refusal(csv(CLEAN), obs=("obs_0", "pos_*"))
    assert "both match obs_1" in refusal(csv(CLEAN), obs=("obs*",), action=("obs_1",))
    assert "name one column" in refusal(csv(CLEAN), obs=("note",), reward="obs*")
    assert run(csv(CLEAN), obs=("obs_1", "obs_0"))["observations"][0].tolist() == [1234.5, 0.5]


def test_next_observations_are_paired_by_name(csv):
    found = run(csv("obs_x,obs_v,next_obs_v,next_obs_x,action,reward\n1,2,4,3,0.5,0\n"))
    assert (found["observations"].tolist(), found["next_observations"].tolist()) == ([[1, 2]], [[3, 4]])


def test_a_workbook_as_people_save_it(csv, tmp_path):
    clean, table, path = run(csv(CLEAN)), pd.read_csv(csv(CLEAN)).astype(object), tmp_path / "log.xlsx"
    table.loc[0, "obs_0"] = "0,5"

    def write(*sheets):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"Notes": ["A good day"]}).to_excel(book, sheet_name="About")
            pd.DataFrame().to_excel(book, sheet_name="Empty")
            for sheet in sheets:
                table.to_excel(book, sheet_name=sheet, index=False, startrow=2, startcol=1)
                book.sheets[sheet]["A1"] = "Arm 3"
        return path

    assert_same(run(write("Monday")), clean)
    assert_same(run(write("Monday", "Tuesday"), sheet="Tuesday"), clean)
    table.loc[2, "obs_1"] = pd.Timestamp("2024-05-03")  # What Excel makes of a typed 3.5 in some countries.
    assert "row 6, column obs_1" in refusal(write("Monday"))
    table.loc[2, "obs_1"], table.loc[1, "reward"] = 3.5, None
    assert "row 5, column reward" in refusal(write("Monday"))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_a_cut_off_or_corrupted_table_is_refused(tmp_path, suffix):
    path = save(frame(random_episodes(0), "terminations"), tmp_path / f"log{suffix}")
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in b"", whole[:middle], whole[:-9], whole[:middle] + bytes(300) + whole[middle + 300 :]:
        path.write_bytes(damaged)
        assert re.search("cut off|copy it again|not a number", refusal(path))


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("title", ["", 'Arm, 5" link\n', '"Two\nlines"\n'])
@pytest.mark.parametrize(
    "header",
    [
        '"obs_x\n(m)",obs_y,action,reward',
        '"obs_x\r\n(m)",obs_y,action,"reward\n(pts)"',
        '"obs_x\n\n(m)","obs_y\n(m)","action\n(Nm)","reward\n(pts)"',
    ],
)
def test_a_line_break_in_a_name_loses_no_column(csv, header, title, separator):
    text = f"{header}\n0.1,0.2,0.5,1\n0.3,0.4,-0.5,0\n0.5,0.6,0.25,2\n".replace(",", separator)
    found = run(csv(title + text))
    np.testing.assert_allclose(found["observations"], [[0.1, 0.2], [0.3, 0.4]])
    assert found["obs_names"][0] == "obs_x (m)" and found["rewards"].tolist() == [1, 0]
