"""Compare the runs under a folder: learning curves, and final scores with intervals over seeds.

    plainrl report runs/tau
    plainrl report runs/tau --x-axis step --smooth 5 --format svg --labels '{"iql, tau=0.9": "Ours"}'

Writes report.html, which needs no other file, report.png, report.md and a figure of each plot into that folder.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from plainrl.envs.views import has_view
from plainrl.errors import check_range, optional_package, require, say, warn
from plainrl.files import at_home, write_file
from plainrl.flags import command, parse_args
from plainrl.sweeps.pages import Section, as_html, as_markdown
from plainrl.sweeps.records import Record, find_runs, group_runs

SCORES = ["Interquartile mean", "95% interval", "Mean", "By seed"]
NO_MEASURE = "Losses do not say which policy is better: a better one has to differ from the log."


@dataclass
class Args:
    folder: tyro.conf.Positional[Path]  # Holds run folders, at any depth.
    metric: str | None = None  # A column of training_log.csv; by default eval_return.
    x_axis: tuple[Literal["step", "seconds"], ...] = ("step", "seconds")  # The x-axes; each gets a plot.
    smooth: int = 1  # Draw each curve as the mean of this many points around each. Scores stay as they are.
    format: tuple[Literal["pdf", "svg"], ...] = ("pdf",)  # The figures' file formats.
    # Your words for the groups, tasks, metric and axes, as in '{"iql, tau=0.9": "Ours", "eval_return": "Return"}'.
    labels: dict[str, Any] = field(default_factory=dict)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def has_logged(run: Record, metric: str) -> bool:
    return bool(np.isfinite(run.log.get(metric, np.nan)).any())


def score_cells(runs: list[Record], metric: str) -> list[str]:
    from plainrl.sweeps.curves import interquartile_mean, interval

    scores = [float(run.log[metric][np.isfinite(run.log[metric])][-1]) for run in runs]
    bounds = interval(scores)
    return [
        number(interquartile_mean(scores)),
        " to ".join(map(number, bounds)) if bounds else "-",
        number(float(np.mean(scores))),
        "; ".join(f"{run.settings['seed']}: {number(score)}" for run, score in zip(runs, scores, strict=True)),
    ]


def table_row(name: str, runs: list[Record], metric: str, scored: bool) -> list[str]:
    finished = [run for run in runs if run.finished and has_logged(run, metric)]
    count = str(len(runs)) if len(finished) == len(runs) else f"{len(finished)} of {len(runs)}"
    if not finished:
        return [name, count, *["-"] * (2 + len(SCORES) * scored)]
    steps = [int(run.log["step"][-1]) for run in finished]
    return [
        name,
        count,
        *(score_cells(finished, metric) if scored else []),
        " to ".join(f"{step:,}" for step in sorted({min(steps), max(steps)})),
        f"{np.median([run.log['seconds'][-1] for run in finished]) / 60:.1f}",
    ]


def why_no_scores(runs: list[Record]) -> str:
    dataset = str(runs[0].settings.get("dataset") or "")
    finished = [run.folder for run in runs if run.finished]
    remedy = "To score them, play them with plainrl evaluate and an --env-id."
    if dataset and Path(dataset).exists() and finished and not any(has_view(run.settings) for run in runs):
        verdicts = command("evaluate", *finished, "--dataset", dataset)
        remedy += f" For a verdict on each (better, worse or cannot tell) from their log: {verdicts}"
    return f"These runs had no environment, so they have no scores. {NO_MEASURE} {remedy}"


def make_section(task: str, groups: dict[str, list[Record]], args: Args, notes: list[str]) -> Section | None:
    from plainrl.sweeps.curves import Curve, smoothed

    everyone = [run for runs in groups.values() for run in runs]
    scored = bool(args.metric) or any(has_logged(run, "eval_return") for run in everyone)
    losses = (name for run in everyone for name in run.log if name.endswith("loss"))
    metric = args.metric or "eval_return"
    if not scored:
        metric = next(losses, metric)
    section = Section(task, metric, {}, ["Runs", "Seeds", *SCORES * scored, "Steps", "Minutes"], [])
    if re.search("loss|error", metric):
        section.remark = NO_MEASURE if scored else why_no_scores(everyone)
    for name, runs in groups.items():
        for run in runs:
            if not has_logged(run, metric):
                notes.append(f"{run.folder} has no curve or score: it has logged no {metric}.")
                continue
            if not run.finished:
                notes.append(f"{run.folder} has not finished: it has a curve, but no score.")
            curve = Curve(*(run.log[column][np.isfinite(run.log[metric])] for column in ("step", "seconds", metric)))
            section.curves.setdefault(name, []).append(smoothed(curve, args.smooth) if args.smooth > 1 else curve)
        section.rows.append(table_row(name, runs, metric, scored))
    return section if section.curves else None


def relabel(sections: list[Section], labels: Mapping[str, Any]) -> None:
    """Give the groups the user's names. A label that fits nothing is a slip, and one used twice would hide a group."""
    known = [name for each in sections for name in (each.task, each.metric, *(row[0] for row in each.rows))]
    known = list(dict.fromkeys([*known, "step", "seconds"]))
    for name, label in labels.items():
        require(name in known, f"--labels has {name!r}; the names are {', '.join(map(repr, known))}.")
        require(isinstance(label, str), f"--labels gives {name!r} no text; put its label in quotes.")
    for section in sections:
        section.rows = [[labels.get(name) or name, *cells] for name, *cells in section.rows]
        distinct = len({row[0] for row in section.rows}) == len(section.rows)
        require(distinct, f"--labels gives two groups of {section.task} one name; give each its own.")
        section.curves = {labels.get(name) or name: curves for name, curves in section.curves.items()}


def file_word(text: str) -> str:
    """Safe in a file name. A text that had to change gets a checksum, so that no two share a file."""
    plain = re.sub(r"[^\w.+-]+", "-", text, flags=re.ASCII).strip("-")[:60]
    return text if plain == text else f"{plain}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"


def contents(args: Args, sections: list[Section], notes: list[str]) -> dict[str, bytes | str]:
    """Each file of the report, by its name."""
    from plainrl.sweeps.curves import Panel, picture

    def panels(section: Section) -> list[Panel]:
        title, metric = (args.labels.get(name, name) for name in (section.task, section.metric))
        return [Panel(section.curves, x, title, metric, args.labels.get(x)) for x in args.x_axis]

    title, columns = f"Runs in {args.folder.resolve().name}", len(args.x_axis)
    pngs = [picture(panels(section), columns, "png") for section in sections]
    whole = pngs[0] if len(pngs) == 1 else picture([p for each in sections for p in panels(each)], columns, "png")
    files: dict[str, bytes | str] = {
        "report.html": as_html(title, sections, pngs, notes),
        "report.png": whole,
        "report.md": as_markdown(title, sections, notes),
    }
    for section in sections:
        for panel in panels(section):
            for kind in args.format:
                name = f"report_{file_word(section.task)}_{file_word(section.metric)}_by_{panel.x}.{kind}"
                files[name] = picture([panel._replace(band=True)], 1, kind)
    return files


def report(args: Args) -> list[Section]:
    """Write the report, print its scores, and return each task's part."""
    for package in "matplotlib", "scipy":
        optional_package(package, "matplotlib scipy")
    args = at_home(args, "folder")
    check_range(args, "[1, inf)", "smooth")
    require(args.x_axis, "--x-axis names no axis; give step, seconds or both.")
    require(args.folder.is_dir(), f"{args.folder} is not a folder; name the one that holds the runs.")
    records, notes = find_runs(args.folder)
    require(records, f"{args.folder} holds no run with a log. {' '.join(notes[:1])} Name the --out of a sweep.")
    tasks, repeats = group_runs(records)
    notes += repeats
    sections = [found for task, groups in tasks.items() if (found := make_section(task, groups, args, notes))]
    logged = ", ".join(sorted({name for run in records for name in run.log if has_logged(run, name)} - {"step"}))
    require(sections, f"no run has logged {args.metric or 'an evaluation'}; give --metric one of: {logged}.")
    relabel(sections, args.labels)
    smoothing = f"The curves are means over {args.smooth // 2 * 2 + 1} points. The scores are not smoothed."

    files = contents(args, sections, [*notes, smoothing] if args.smooth > 1 else notes)
    for name, content in files.items():
        write_file(args.folder / name, content)
    for section in sections:
        say(f"{section.task}: {section.metric}")
        for name, count, *cells in section.rows:
            score = f"{cells[0]} (interval {cells[1]}; " if SCORES[0] in section.columns else "no score ("
            say(f"  {name}: {score}seeds: {count})")
        if section.remark:
            say(f"  {section.remark}")
    if args.smooth > 1:
        say(smoothing)
    for note in notes:
        warn(note)
    say(f"Wrote in {args.folder}: {', '.join(files)}")
    return sections


def main(words: Sequence[str]) -> None:
    report(parse_args(Args, __doc__, words))
