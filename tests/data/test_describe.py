"""The page about a dataset, and the commands that it suggests."""

import json
import re
import shlex
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from benchmarks.studies import arm
from plainrl.data import describe
from plainrl.flags import program
from tests.helpers.converting import plainrl
from tests.helpers.motions import point, reaching
from tests.helpers.recordings import CLEAN
from tests.helpers.support import TINY, bandit, checkpoint, files, flags, random_arrays

ODD = ["<script>alert(1)</script>", "it's $(touch x) & `y`", "--seed"]


class Parsed(HTMLParser):
    """The tags of a page, the text of each element by its tag, and the cells of each table's rows by section."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.open, self.texts, self.rows = [], [], {}, {}
        self.source = Path(path).read_text()
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))
        if name not in ("meta", "path"):
            self.open.append([name, ""])
        if name == "tr":
            self.rows.setdefault(self.texts["h2"][-1], []).append([])

    def handle_data(self, text):
        for element in self.open[-2:]:
            element[1] += text

    def handle_endtag(self, name):
        if name != "path":
            opened, text = self.open.pop()
            assert opened == name
            self.texts.setdefault(name, []).append(text)
        if name in ("td", "th"):
            self.rows[self.texts["h2"][-1]][-1].append(text)


def page(arrays, name="data.npz", **options):
    np.savez(name, **arrays)
    return Parsed(describe.describe(describe.Args(name, **options)))


def run_main(capsys, *words):
    return plainrl("describe", *words) or 0, *capsys.readouterr()


def words_of(command):
    """What follows the program in each of some commands, as a real shell parts them."""
    line = command.replace(shlex.join(program()), "printf '%s\\0' @")
    printed = subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=True).stdout
    return [part.split("\0")[:-1] for part in printed.split("@\0")[1:]]


def follow(command, folder="run"):
    """Run a suggested command for a few steps."""
    *before, train = words_of(command)
    for words in *before, [*train, *flags(TINY | {"steps": 3, "run_dir": folder})]:
        assert not plainrl(*words)
    return checkpoint(folder)


def test_an_arm_s_log_is_summed_up_and_its_command_trains():
    log = arm.record(30)
    found = page(log)
    assert found.texts["b"][:3] == [f"{len(log['rewards']):,}", "30", str(log["terminations"].sum())]
    steps = found.rows["Actions that track an observation"][1:]
    assert [row[1:3] for row in steps] == [[f"{name}_target \u2212 {name}", "-0.06"] for name in arm.OBS_NAMES[:3]]
    assert [words_of(each) for each in found.texts["pre"]] == [
        [[name, "--dataset", "data.npz"]] for name in ("iql", "dql")
    ]
    assert follow(found.texts["pre"][0])["notes"]["episodes"] == 30


def test_a_table_is_described_and_its_command_converts_and_trains():
    Path("my log.csv").write_text(CLEAN)
    found = Parsed(describe.describe(describe.Args("my log.csv")))
    assert [row[1] for row in found.rows["Observations"][1:]] == ["obs_0", "obs_1"]
    assert follow(found.texts["pre"][0])["settings"]["dataset"].endswith("my log.csv.npz")


@pytest.mark.parametrize("doubt", ["ends", "rows"])
def test_what_training_would_refuse_gets_no_command(doubt, capsys):
    arrays = point()
    if doubt == "ends":
        arrays["terminals"] = arrays.pop("truncations")
        del arrays["terminations"]
    else:
        arrays["observations"] = arrays.pop("next_observations")
    np.savez("data.npz", **arrays)
    code, printed, errors = run_main(capsys, "data.npz")
    assert code == 2 and "To train" not in printed
    assert plainrl("iql", "--dataset", "data.npz") == 2 and capsys.readouterr().err == errors


@pytest.mark.parametrize("kind", ["converted before", "large whole numbers", "several ids", "shuffled ids"])
def test_the_command_trains(kind, without_export):
    source = "data.npz" if "ids" in kind else "log.csv"
    pulses = 20_000 * (kind == "large whole numbers")
    Path("log.csv").write_text("obs,action,reward\n" + "".join(f"{t},{pulses + t % 2},{t % 3}\n" for t in range(20)))
    for taken in "log.csv.npz", "joined.npz":
        Path(taken).write_text("mine")
    arrays = random_arrays(discrete=True) | {"discrete_action": np.array(True)}
    if kind == "several ids":
        arrays["actions"] = np.column_stack([arrays["actions"], arrays["actions"][::-1]])
    else:
        order = np.random.default_rng(0).permutation(120)
        arrays = {name: values[order] if values.ndim else values for name, values in arrays.items()}
    np.savez("data.npz", **arrays)
    assert follow(Parsed(describe.describe(describe.Args(source))).texts["pre"][0])["step"] == 3
    assert Path("log.csv.npz").read_text() == Path("joined.npz").read_text() == "mine"


def test_an_arm_that_waits_at_first_is_found(capsys):
    for name, idle in ("prompt", 0), ("waiting", 30):
        np.savez(name, **reaching(idle=idle))
        assert not plainrl("describe", f"{name}.npz")
        finding = re.search(r"Idle starts: .* first (\d+) steps", capsys.readouterr().out)
        assert (int(finding[1]) if finding else 0) == pytest.approx(idle, abs=1)


def test_names_stay_text_in_the_page_and_in_the_command():
    log = arm.record(5)
    gripper = np.arange(len(log["actions"])) % 2
    log |= {"actions": np.column_stack([log["actions"], gripper]), "obs_names": np.array([*ODD, "a", "a", "\x1b[2J"])}
    found = page(log | {"action_names": np.array([*ODD, '"><img src=x>'])}, "my <b>log; $HOME.npz")
    assert found.texts["h1"] == ["my <b>log; $HOME.npz"] and set(ODD) <= set(found.texts["figcaption"])
    assert [row[1] for row in found.rows["Actions"][1:]] == [*ODD, '"><img src=x>']
    assert not {"script", "img", "link", "a"} & {name for name, _ in found.tags}
    assert not re.search(r"https?:|url\(|@import", found.source)
    assert words_of(found.texts["pre"][0]) == [["iql", "--dataset", "my <b>log; $HOME.npz"]]


def test_ranges_constants_and_saturation():
    arrays, rng = random_arrays(5, rows=1000), np.random.default_rng(0)
    del arrays["next_observations"]
    arrays["terminations"], arrays["truncations"] = arrays["truncations"], arrays["terminations"]
    columns = np.full(1000, 7.0), np.linspace(0, 4, 1000).clip(max=3), rng.integers(12, size=1000), np.arange(1000) % 2
    arrays["observations"][:, 1:] = np.column_stack(columns)
    found = page(arrays, episode_ends="terminal")
    rows = found.rows["Observations"][1:]
    assert [row[-1] for row in rows] == ["", "constant", "saturated: 25% at highest", "", "2 values"]
    assert rows[4][:7] == ["4", "obs[4]", "0", "", "1", "0.5", "0.5"]
    assert [note.partition(". ")[0] for note in found.texts["li"][:2]] == ["Constant: obs[1]", "Saturated: obs[2]"]
    assert "Actions that track an observation" not in found.texts["h2"]
    assert re.findall(r'<path d="([^"]*)"', found.source)[-1] == "M2.5 28v-28M157.5 28v-28"  # Two equal bars.


def test_episodes_are_drawn_where_they_lie_and_the_extremes_are_followed():
    arrays = random_arrays(rows=60, episode=20)
    arrays["rewards"] = np.repeat([1.0, 3.0, 2.0], 20)
    found = page(arrays)
    assert found.texts["figcaption"][:2] == ["Return: 20 to 60, median 40", "Length, in transitions: 20"]
    keys = ["worst: episode 0, return 20", "median: episode 2, return 40", "best: episode 1, return 60"]
    assert found.texts["span"][2:] == keys
    dots = next(attributes["d"] for _, attributes in found.tags if attributes.get("class") == "dots orange")
    x, y = np.array(re.findall(r"M(\S+) (\S+?)h0", dots), float).T
    assert x[0] < x[1] < x[2] and y[0] > y[2] > y[1] and y[2] == pytest.approx(y[:2].mean(), abs=0.1)


def test_decisions_show_their_ids_and_categories_and_suggest_bcq():
    about = {"categories": {"shop": ["<a>", "b"]}, "action_table": [[0, 5], [1, 7]], "action_columns": ["gear", "gas"]}
    obs = np.array([[1, 0], [0, 1], [0, 1], [0, 1]] * 10)
    arrays = bandit(np.array([0, 0, 1, 1] * 10), np.array([1.0, 0, 0, 0] * 10), obs)
    found = page(arrays | {"plainrl": np.array(json.dumps(about)), "obs_names": np.array(["shop=<a>", "shop=b"])})
    assert [row[:5] for row in found.rows["Actions"][1:]] == [
        ["0", "gear = 0, gas = 5", "0.5", "20", "50.0%"],
        ["1", "gear = 1, gas = 7", "0", "20", "50.0%"],
    ]
    assert found.rows["Categories among the observations"][1][:5] == ["0", "shop=<a>", "1", "10", "25.0%"]
    assert "A few trajectories" not in found.texts["h2"] and "Each row is an episode" in found.source
    assert follow(found.texts["pre"][0])["settings"]["algorithm"] == "bcq_discrete"


@pytest.mark.parametrize(
    "values, marked, scripts",
    [
        (3, None, "bcq_discrete iql"),
        (100, None, "iql dql bcq_discrete"),
        (3, False, "iql dql"),
        (100, True, "bcq_discrete"),
    ],
)
def test_whole_numbers_get_both_readings_unless_the_file_says_which(values, marked, scripts):
    arrays = random_arrays() | {"actions": np.arange(120) % values}
    found = page(arrays | ({} if marked is None else {"discrete_action": np.array(marked)}))
    assert [words_of(command)[0][0].replace("-", "_") for command in found.texts["pre"]] == scripts.split()


def test_a_log_without_rewards_has_no_returns():
    found = page(random_arrays() | {"rewards": np.zeros(120), "plainrl": np.array('{"no_rewards": true}')})
    assert (
        "imitate" in found.texts["li"][0]
        and "Reward" not in found.texts["h2"]
        and "eturn" not in str(found.texts["span"])
    )
    assert "Mean return" not in found.texts["small"]


def test_shuffled_rows_have_columns_and_no_episodes():
    order = np.random.default_rng(0).permutation(120)
    found = page({name: array[order] for name, array in random_arrays().items()})
    assert found.texts["b"][1] == "unknown" and len(found.rows["Observations"]) == 4 and "figcaption" not in found.texts


@pytest.mark.parametrize("rows, scale, offset", [(1, 1, 0), (2, 1, 0), (50, 1e-30, 0), (50, 1e37, 0), (50, 1, 1e6)])
def test_tiny_files_and_extreme_values_give_finite_drawings(rows, scale, offset):
    arrays = random_arrays(rows=rows)
    found = page({name: offset + scale * a if a.dtype.kind == "f" else a for name, a in arrays.items()})
    assert found.texts["b"][0] == str(rows) and not re.search(r"\b(nan|inf)\b", found.source)


def test_the_loader_s_warnings_and_flags_reach_the_page():
    arrays = random_arrays()
    arrays["terminals"] = arrays.pop("truncations")
    del arrays["terminations"]
    assert any(
        "every reward is 0" in note for note in page(arrays | {"rewards": np.zeros(120)}, time_limit=20).texts["li"]
    )
    found = page(arrays, time_limit=20, overwrite=True)
    assert found.texts["b"][2:4] == ["0", "6"] and found.texts["pre"][0].endswith("--time-limit 20")


@pytest.mark.parametrize("rows, width, episode", [(1_000_000, 2, 10), (1_000_000, 2, 500_000), (2_000, 900, 100)])
def test_the_page_stays_small(rows, width, episode):
    arrays = random_arrays(width, rows=rows, episode=episode)
    arrays["observations"][rows // 3, 0] = arrays["next_observations"][rows // 3 - 1, 0] = 99
    arrays["observations"][:, -1] = arrays["next_observations"][:, -1] = 0
    found = page(arrays)
    assert len(found.source) < 500_000 and found.rows["Observations"][1][4] == "99"
    assert found.texts["li"][0].startswith(f"Constant: obs[{width - 1}]")


def test_a_minari_id_is_read_without_its_environment(real_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari-door-human"))
    assert describe.describe(describe.Args("D4RL/door/human-v2")) == Path("human-v2.html")
    assert Parsed("human-v2.html").texts["b"] == ["6,729", "25", "0", "25", "802.8", "39", "28"]


def test_hdf5_and_a_tilde_and_the_rule_on_overwriting(monkeypatch, capsys):
    import h5py

    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    with h5py.File("home/log.h5", "w") as file:
        file.update(random_arrays())
    Path("home/log.html").write_text("mine")
    code, _, errors = run_main(capsys, "~/log.h5")
    assert code == 2 and "--overwrite" in errors and Path("home/log.html").read_text() == "mine"
    code, printed, _ = run_main(capsys, "~/log.h5", "--overwrite")
    assert (
        code == 0
        and f"To train: {shlex.join(program())} iql" in printed
        and Parsed("home/log.html").texts["b"][0] == "120"
    )
    assert run_main(capsys, "~/log.h5", "--out", "~/new/page.html")[0] == 0
    assert Path("home/new/page.html").read_text() == Path("home/log.html").read_text()


@pytest.mark.parametrize(
    "words, named",
    [
        ("missing.npz", "not a file or a Minari dataset"),
        ("log.csv", "plainrl convert"),
        ("cut.npz", "cut off or damaged"),
        ("data.npz --out data.npz --overwrite", "name a .html file"),
        ("data.npz --time-limit 0", "--time-limit"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(words, named, capsys):
    np.savez("data.npz", **random_arrays())
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:2000])
    Path("log.csv").write_text("a,b,c\n1,2,3\n")
    before = files()
    code, _, errors = run_main(capsys, *words.split())
    assert code == 2 and named in errors.splitlines()[-1] and files() == before


@pytest.mark.parametrize("speed, more", [(1, ""), (40, "far from it in 28 more")])
def test_a_joint_that_wraps_is_found(speed, more, capsys):
    angle = (2000 + speed * (np.arange(3001) + np.sin(np.arange(3001)) / 2)) % 4096
    arrays = random_arrays(1, rows=3000, episode=3000) | {"observations": angle[:-1], "actions": angle[1:]}
    finding = page(arrays | {"next_observations": angle[1:]}).texts["li"][0]
    row = int(
        re.fullmatch(r"Leaps: action lies -4,0\d\d from obs in row ([\d,]+).*wrap.*", finding)[1].replace(",", "")
    )
    assert angle[row + 1] < angle[row] and more in finding and finding in capsys.readouterr().out
    assert "Leaps" not in page(arm.record(5), overwrite=True).source


def test_pictures_and_masks_get_their_flags():
    arrays = bandit(np.arange(20) % 2, np.arange(20.0), np.zeros((20, 8, 8, 3), np.uint8))
    assert page(arrays | {"action_mask": np.ones((20, 2))}).texts["pre"][0].endswith("--cnn --action-mask")


def test_targets_are_those_of_training_whatever_their_units():
    arrays = random_arrays(rows=400)
    ticks = 4000 * arrays["observations"][:, 0]
    steps = np.random.default_rng(0).uniform(-0.01, 0.01, 400)
    arrays["actions"] = np.column_stack([arrays["observations"][:, 0] + steps, np.full(400, 0.3)]).astype("f")
    arrays["observations"][:, 0] = ticks
    arrays["next_observations"][:, 0] *= 4000
    (row,) = page(arrays).rows["Actions that track an observation"][1:]
    assert float(row[2]) == pytest.approx(-0.01, abs=0.002)
