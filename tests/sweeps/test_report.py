"""The report, on run folders with known scores."""

import base64
import io
import json
import re
import shlex
import zipfile
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from plainrl.sweeps import report
from plainrl.sweeps.curves import Curve, band, interquartile_mean, interval, middle_curve, smoothed
from tests.helpers.commands import ROOT, plainrl, tiny_run


def write_run(name, scores, finished=True, metric="eval_return", seconds=30, **settings):
    folder, steps = Path("out", name), 10 * len(scores)
    folder.mkdir(parents=True)
    defaults = {"algorithm": "iql", "env_id": "Pendulum-v1", "seed": 1, "steps": steps, "tau": 0.7, "run_dir": name}
    (folder / "args.json").write_text(json.dumps(defaults | settings))
    rows = [f"{10 * row},1,{seconds * row},{score}\n" for row, score in enumerate(scores, 1)]
    (folder / "training_log.csv").write_text(f"step,q_loss,seconds,{metric}\n" + "".join(rows))
    if finished:
        (folder / "summary.json").write_text(json.dumps({"steps": steps}))
    return folder


def sections(**options):
    return report.report(report.Args(Path("out"), **{"x_axis": ("step",), "format": ()} | options))


def svg_texts(pattern):
    (file,) = Path("out").glob(pattern)
    return [node.text for node in ElementTree.parse(file).iter("{http://www.w3.org/2000/svg}text")]


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([1000, 1, 2, 3, 4, 5, 6, -1000]) == 3.5
    assert interquartile_mean([1, 2, 6]) == 3


def test_the_interval_covers_the_middle_95_percent_of_resamples():
    """Three draws from (0, 0, 3) average 3 in 1 of 27 cases, which is more than 2.5%."""
    assert interval([0, 0, 3]) == (0, 3)
    assert interval([0] * 7 + [8]) == (0, 2)  # The middle four hold an 8 in 6.7% of draws, and two in 1.1%.
    assert interval([5]) is None


def test_the_thick_line_covers_only_what_every_seed_covers():
    one = Curve(np.array([10, 20]), np.array([0.0, 4.0]), np.array([0.0, 4.0]))
    other = Curve(np.array([10, 20, 30]), np.array([2.0, 6.0, 8.0]), np.array([10.0, 14.0, 99.0]))
    assert [part.tolist() for part in middle_curve([one, other], "step")] == [[10, 20], [5, 9]]
    assert [part.tolist() for part in middle_curve([one, other], "seconds")] == [[2, 4], [6, 8]]


def test_runs_are_grouped_by_what_differs_and_scored_by_their_last_value():
    for seed, last in enumerate([1, 2, 4, 100], 1):
        write_run(f"deep/a{seed}", [500, "", last], seed=seed, threads=seed, data_checksum=str(seed))
    write_run("b", [0, 0, 7], tau=0.9)
    write_run("c", [9], algorithm="dql")
    write_run("d", [8], env_id="Other-v0")
    other, pendulum = sections()
    assert (other.task, [row[0] for row in other.rows]) == ("Other-v0", ["iql"])
    assert [row[:3] for row in pendulum.rows] == [
        ["dql", "1", "9"],
        ["iql, tau=0.7", "4", "3"],
        ["iql, tau=0.9", "1", "7"],
    ]
    assert pendulum.rows[1][4:] == ["26.75", "1: 1; 2: 2; 3: 4; 4: 100", "30", "1.5"]
    assert "| iql, tau=0.9 | 1 | 7 | - | 7 | 1: 7 | 30 | 1.5 |" in Path("out/report.md").read_text()
    assert sections(metric="q_loss")[0].rows[0][2] == "1"


@pytest.mark.parametrize(
    "name, values",
    [("eval_epsilon", [0, 0.5]), ("compile", [False, True]), ("script", ["a.py", "b.py"]), ("lr", [1e-5, 0.001])],
)
def test_whatever_was_compared_gets_a_row_of_its_own(name, values):
    for index, value in enumerate(values):
        write_run(str(-index), [index], **{name: value})
    assert [row[:3] for row in sections()[0].rows] == [[f"iql, {name}={v}", "1", str(i)] for i, v in enumerate(values)]


def test_seeds_that_fine_tune_their_own_offline_runs_form_one_group_also_through_links():
    for seed in 1, 2:
        write_run(str(seed), [seed], seed=seed, data_seed=seed, run=f"/offline/{seed}/checkpoints/step_5.pt")
    newer = json.loads(Path("out/1/args.json").read_text()) | {"single_env": False, "data_env_kwargs": {}}
    Path("out/1/args.json").write_text(json.dumps(newer))
    Path("out/2").rename("elsewhere")
    Path("out/link").symlink_to("../elsewhere")
    Path("out/circle").symlink_to(".")
    assert [row[:3] for row in sections()[0].rows] == [["iql", "2", "1.5"]]


def test_what_is_not_scored_is_named():
    write_run("a", [1, 2, 3])
    write_run("copy", [1, 2, 3])
    write_run("extended", [1, 50], seed=2, steps=30)
    with (write_run("live", [1, 60], finished=False, seed=3, steps=30) / "training_log.csv").open("a") as log:
        log.write("30,1,9")
    (write_run("broken", [1], seed=4) / "training_log.csv").write_text("step;seconds\n1;2\n")
    (write_run("foreign", [1]) / "args.json").write_text("[]")
    write_run("died", ["", ""], finished=False, seed=5, steps=30)
    (write_run("early", [1], finished=False, seed=6, steps=30) / "training_log.csv").write_text("step\n")
    (section,) = sections()
    assert section.rows[0][:3] == ["iql", "1 of 5", "3"] and len(section.curves["iql"]) == 3
    notes = Path("out/report.md").read_text().partition("## Notes")[2]
    assert sorted(re.findall(r"- out/(\w+)", notes)) == [
        "broken",
        "copy",
        "died",
        "early",
        "extended",
        "foreign",
        "live",
    ]


def test_the_page_needs_no_other_file_and_names_stay_text():
    odd = "<script>alert(1)</script> | $\\frac{$ [x](y)"
    write_run("a", [1, 2], dataset=odd, note=odd)
    write_run("b", [1, 3], dataset=odd, note="_plain")
    sections()
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(Path("out/report.html").read_text())
    assert f"iql, note={odd}" in texts and not {"script", "link", "a"} & {name for name, _ in tags}
    (source,) = [dict(attributes)["src"] for name, attributes in tags if name == "img"]
    for content in base64.b64decode(source.removeprefix("data:image/png;base64,")), Path("out/report.png").read_bytes():
        assert (np.array(Image.open(io.BytesIO(content)).convert("RGB")) == (255, 127, 14)).all(-1).any()  # Line two.
    assert r"\<script\>alert(1)\</script\> \| \$\\frac{\$ \[x\](y)" in Path("out/report.md").read_text()


@pytest.mark.long
def test_real_runs_are_scored_and_those_without_an_environment_get_a_command_that_judges_them(capsys):
    with_env = tiny_run("iql", run_dir="out/a")
    tiny_run("iql", run_dir="out/b", env_id=None)
    scored, unscored = sections()
    assert float(scored.rows[0][2].replace(",", "")) == pytest.approx(with_env["eval_return"], rel=1e-3)
    words = shlex.split(unscored.remark.partition("from their log: ")[2])
    assert plainrl(*words[words.index("evaluate") :], "--fqe.steps", 5) == 0


def test_runs_are_not_scored_by_a_loss_that_says_nothing_of_their_quality(capsys):
    for index, tau in enumerate([0.7, 0.9]):
        write_run(str(index), [0.5, 0.123 + index], metric="policy_loss", env_id=None, dataset="a", tau=tau)
    (section,) = sections()
    assert section.rows == [["iql, tau=0.7", "1", "20", "1.0"], ["iql, tau=0.9", "1", "20", "1.0"]]
    for text in capsys.readouterr().out, Path("out/report.md").read_text(), Path("out/report.html").read_text():
        assert "0.123" not in text and "plainrl evaluate" in text
    (section,) = sections(metric="policy_loss")
    assert section.rows[0][2] == "0.123" and "do not say which policy is better" in section.remark


def test_returns_come_before_losses_where_a_task_has_both():
    write_run("a", [0.1], metric="policy_loss", env_id=None, dataset="me/arm-v0")
    write_run("b", [7], env_id=None, dataset="me/arm-v0", seed=2)
    (section,) = sections()
    assert (section.metric, section.rows[0][:3]) == ("eval_return", ["iql", "1 of 2", "7"])


def test_the_band_is_the_tables_interval_at_each_step():
    steps = np.array([10, 20])
    curves = [Curve(steps, steps, np.array(values)) for values in ([0.0, 1.0], [0.0, 1.0], [3.0, 1.0])]
    assert [part.tolist() for part in band(curves, "step")] == [[10, 20], [0, 1], [3, 1]]


def test_smoothing_neither_lags_nor_moves_the_ends():
    steps = np.arange(5.0)
    assert smoothed(Curve(steps, steps, steps), 99).value.tolist() == steps.tolist()
    assert smoothed(Curve(steps, steps, np.array([0, 0, 3, 0, 6])), 3).value.tolist() == [0, 1, 1, 3, 6]


def test_each_plot_is_a_figure_with_a_band_and_the_users_words(capsys):
    for seed in 1, 2:
        write_run(str(seed), [0, 9, 0, seed], seed=seed)
    labels = {"iql": "Ours $1 <b>", "eval_return": "Return", "step": "Updates", "Pendulum-v1": "Swing-up"}
    words = "--format", "svg", "pdf", "--x-axis", "step", "--smooth", 3, "--labels", json.dumps(labels)
    assert plainrl("report", "out", *words) == 0
    said, note = capsys.readouterr(), "means over 3 points"
    assert "Warning" not in said.err and note in said.out and note in Path("out/report.md").read_text()
    figure = Path("out/report_Pendulum-v1_eval_return_by_step.svg")
    assert set(labels.values()) <= set(svg_texts(figure.name)) and 'id="band"' in figure.read_text()
    assert "9" not in svg_texts(figure.name) and "| 2 | 1.5 | 1 to 2 |" in Path("out/report.md").read_text()
    content = figure.with_suffix(".pdf").read_bytes()
    assert content.startswith(b"%PDF") and b"/Type3" not in content and not list(Path("out").glob("*seconds*"))


@pytest.mark.parametrize("seconds, unit, tick", [(0.5, "s", "0.2"), (3000, "min", "20"), (36_000, "h", "10.0")])
def test_the_time_axis_has_plain_numbers_and_a_fitting_unit(seconds, unit, tick):
    write_run("a", [1000, 2000], seconds=seconds)
    sections(x_axis=("seconds",), format=("svg",))
    assert {f"wall time ({unit})", tick} <= set(svg_texts("*.svg"))


def test_tasks_whose_names_are_no_file_names_get_a_figure_each():
    for index, dataset in enumerate(["../a b", "../a/b"]):
        write_run(str(index), [1], dataset=dataset)
    sections(format=("svg",))
    assert len(list(Path("out").glob("report_*.svg"))) == len(list(Path().rglob("*.svg"))) == 2


@pytest.mark.parametrize(
    "words, named",
    [
        ("nowhere", "not a folder"),
        ("out/a/empty", "holds no run"),
        ("out --metric los", "q_loss"),
        ("out --smooth 0", "--smooth"),
        ("out --x-axis", "--x-axis"),
        ("out --format jpg", "pdf"),
        ('out --labels {"ilq":"A"}', "the names are 'Pendulum-v1', 'eval_return', 'dql', 'iql'"),
        ('out --labels {"iql":1}', "no text"),
        ('out --labels {"iql":"dql"}', "two groups"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(words, named, capsys):
    (write_run("a", [1]) / "empty").mkdir()
    write_run("b", [1], algorithm="dql")
    assert plainrl("report", *words.split()) == 2
    assert named in capsys.readouterr().err and not list(Path().rglob("report*"))


@pytest.mark.parametrize("version", [1, 2])
def test_released_runs_are_reported_as_they_are(version):
    with zipfile.ZipFile(ROOT / "tests" / "upgrade" / "released" / f"format_{version}.zip") as archive:
        archive.extractall("out", [member for member in archive.namelist() if member.startswith("td3/")])
    (section,) = sections()
    wanted = json.loads(Path("out/td3/run/summary.json").read_text())["eval_return"]
    assert float(section.rows[0][2].replace(",", "")) == pytest.approx(wanted, rel=1e-3)


def test_a_released_run_counts_with_the_settings_that_it_went_by_and_not_with_todays_defaults():
    write_run("old", [1], algorithm="td3", versions={})
    write_run("new", [2], algorithm="td3", seed=2, norm_obs=True, norm_reward=False)
    assert [row[0] for row in sections()[0].rows] == ["td3, norm_obs=False", "td3, norm_obs=True"]


def test_a_new_flag_off_its_default_parts_a_run_from_the_released_ones():
    write_run("old", [1], algorithm="td3")
    write_run("same", [2], algorithm="td3", seed=2, single_env=False, env_kwargs={})
    write_run("other", [9], algorithm="td3", seed=3, single_env=True)
    assert [row[:2] for row in sections()[0].rows] == [["td3, single_env=False", "2"], ["td3, single_env=True", "1"]]


def test_other_options_of_the_environment_are_another_task():
    for seed, options in enumerate([{}, {"g": 3.0, "m": 1}, {"m": 1, "g": 3.0}]):
        write_run(str(seed), [seed], seed=seed, env_kwargs=options)
    found = {section.task: [row[:2] for row in section.rows] for section in sections()}
    assert found == {"Pendulum-v1": [["iql", "1"]], 'Pendulum-v1 with {"g": 3.0, "m": 1}': [["iql", "2"]]}


def test_edits_of_a_script_are_never_averaged_as_seeds():
    for seed, checksum in enumerate(["aa", "aa", "bb"]):
        write_run(str(seed), [seed], seed=seed, algorithm="awac", script="awac.py", script_checksum=checksum)
    write_run("old", [7], seed=7, algorithm="awac", script="awac.py")
    write_run("stock", [9], script="iql.py", script_checksum="cc")
    Path("out/2/script_until_5.py").touch()
    assert [row[:3] for row in sections()[0].rows] == [
        ["awac, script_checksum=aa", "2", "0.5"],
        ["awac, script_checksum=bb", "1", "2"],
        ["awac, script_checksum=unknown", "1", "7"],
        ["iql", "1", "9"],
    ]
    notes = Path("out/report.md").read_text()
    assert "awac.py was edited between runs" in notes and "out/2 was resumed with an edited script" in notes


def test_different_arrays_given_in_python_are_not_seeds_of_one_experiment():
    for seed, checksum in enumerate("aab"):
        write_run(str(seed), [seed], seed=seed, env_id=None, data_checksum=checksum)
    (section,) = sections()
    assert section.task == "Given in Python"
    assert [row[:2] for row in section.rows] == [["iql, data_checksum=a", "2"], ["iql, data_checksum=b", "1"]]


@pytest.mark.parametrize("file, depth", [("args.json", 100_000), ("args.json", 900), ("summary.json", 100_000)])
def test_absurd_nesting_is_one_line(file, depth, monkeypatch, capsys):
    path = write_run("a", [1]) / file
    path.write_text(path.read_text()[:-1] + f', "x": {"[" * depth}{"]" * depth}}}')
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert plainrl("report", "~/out") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{file} is nested more than 32 deep" in line
    write_run("b", [1])
    assert len(sections()[0].rows) == 1
