"""Compare the runs under a folder: learning curves, and final scores with intervals over seeds.

    python -m tools.report runs/tau

Writes report.html, which needs no other file, report.png and report.md into that folder.
"""

from __future__ import annotations

import base64
import html
import io
import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from plainrl.errors import exit_codes, optional_package, require, say, warn
from plainrl.files import write_file
from plainrl.flags import parse_args
from plainrl.sweeps.records import Record, find_runs, group_runs

COLUMNS = ["Runs", "Seeds", "Interquartile mean", "95% interval", "Mean", "By seed", "Steps", "Minutes"]
METHOD = (
    "Thin lines are seeds, and thick ones their interquartile mean. Scores are each finished run's last, not its best. "
    "The interval is a percentile bootstrap of the interquartile mean over seeds. With under four seeds that is the "
    "plain mean, and with under about ten the interval is too narrow. Minutes are the median wall time."
)
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1080px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: break-word; }
h2 { font-size: 1.15em; margin-top: 2em; }
img { width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 0.35em 0.7em; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
"""


@dataclass
class Args:
    folder: tyro.conf.Positional[Path]  # Holds run folders, at any depth.
    metric: str | None = None  # A column of training_log.csv; by default eval_return, else held_out_action_error.


@dataclass
class Section:
    """One task's part of the report."""

    task: str
    metric: str
    curves: dict[str, list[Any]]
    rows: list[list[str]]

    @property
    def panels(self) -> list[Any]:
        return [(self.curves, x, self.task, self.metric) for x in ("step", "seconds")]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def score_row(name: str, runs: list[Record], metric: str) -> list[str]:
    from plainrl.sweeps.curves import interquartile_mean, interval

    finished = [run for run in runs if run.finished and np.isfinite(run.log.get(metric, np.nan)).any()]
    count = str(len(runs)) if len(finished) == len(runs) else f"{len(finished)} of {len(runs)}"
    if not finished:
        return [name, count, *["-"] * (len(COLUMNS) - 2)]
    scores = [float(run.log[metric][np.isfinite(run.log[metric])][-1]) for run in finished]
    bounds, steps = interval(scores), sorted({int(run.log["step"][-1]) for run in finished})
    return [
        name,
        count,
        number(interquartile_mean(scores)),
        " to ".join(map(number, bounds)) if bounds else "-",
        number(float(np.mean(scores))),
        "; ".join(f"{run.settings['seed']}: {number(score)}" for run, score in zip(finished, scores, strict=True)),
        " to ".join(f"{step:,}" for step in sorted({steps[0], steps[-1]})),
        f"{np.median([run.log['seconds'][-1] for run in finished]) / 60:.1f}",
    ]


def make_section(task: str, groups: dict[str, list[Record]], wanted: str | None, notes: list[str]) -> Section | None:
    from plainrl.sweeps.curves import Curve

    columns = {name for runs in groups.values() for run in runs for name in run.log}
    metric = wanted or ("held_out_action_error" if "held_out_action_error" in columns else "eval_return")
    section = Section(task, metric, {}, [])
    for name, runs in groups.items():
        for run in runs:
            logged = np.isfinite(run.log.get(metric, np.empty(0)))
            if not logged.any():
                notes.append(f"{run.folder} has no curve or score: it has logged no {metric}.")
                continue
            if not run.finished:
                notes.append(f"{run.folder} has not finished: it has a curve, but no score.")
            curve = Curve(*(run.log[column][logged] for column in ("step", "seconds", metric)))
            section.curves.setdefault(name, []).append(curve)
        section.rows.append(score_row(name, runs, metric))
    return section if section.curves else None


def png(sections: list[Section]) -> bytes:
    from plainrl.sweeps.curves import figure

    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The headings and tables still show such names.
        figure([panel for section in sections for panel in section.panels]).savefig(content, format="png", dpi=130)
    return content.getvalue()


def as_html(title: str, sections: list[Section], notes: list[str]) -> str:
    def tag(name: str, *texts: str) -> str:
        return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)

    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{tag('title', title)}<style>{STYLE}</style>{tag('h1', title)}{tag('p', METHOD)}",
    ]
    for section in sections:
        rows = "".join(f"<tr>{tag('td', *row)}</tr>" for row in section.rows)
        image = base64.b64encode(png([section])).decode()
        parts += [
            tag("h2", f"{section.task}: {section.metric}"),
            f'<img alt="Learning curves by step and by wall time" src="data:image/png;base64,{image}">',
            f"<div><table><tr>{tag('th', *COLUMNS)}</tr>{rows}</table></div>",
        ]
    return "\n".join([*parts, f"<h2>Notes</h2><ul>{tag('li', *notes)}</ul>" if notes else "", "</html>\n"])


def as_markdown(title: str, sections: list[Section], notes: list[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", lambda match: "\\" + match[0], " ".join(text.split()))

    lines = [f"# {plain(title)}", "", METHOD, "", "![Learning curves by step and by wall time](report.png)"]
    for section in sections:
        lines += ["", f"## {plain(f'{section.task}: {section.metric}')}", ""]
        lines += [f"| {' | '.join(map(plain, row))} |" for row in [COLUMNS, ["---"] * len(COLUMNS), *section.rows]]
    if notes:
        lines += ["", "## Notes", "", *(f"- {plain(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def report(args: Args) -> list[Section]:
    for package in "matplotlib", "scipy":
        optional_package(package, "matplotlib scipy")
    args = replace(args, folder=Path(os.path.expanduser(args.folder)))
    require(args.folder.is_dir(), f"{args.folder} is not a folder; name the one that holds the runs.")
    records, notes = find_runs(args.folder)
    require(records, f"{args.folder} holds no run with a log. {' '.join(notes[:1])} Name the --out of a sweep.")
    tasks, repeats = group_runs(records)
    notes += repeats
    sections = [found for task, groups in tasks.items() if (found := make_section(task, groups, args.metric, notes))]
    logged = ", ".join(sorted({name for record in records for name in record.log} - {"step"}))
    require(sections, f"no run has logged {args.metric or 'an evaluation'}; give --metric one of: {logged}.")

    title = f"Runs in {args.folder.resolve().name}"
    files = {"png": png(sections), "html": as_html(title, sections, notes), "md": as_markdown(title, sections, notes)}
    for suffix, content in files.items():
        write_file(args.folder / f"report.{suffix}", content)  # type: ignore[arg-type]
    for section in sections:
        say(f"{section.task}: {section.metric}")
        for name, count, middle, bounds, *_ in section.rows:
            say(f"  {name}: {middle} (interval {bounds}; seeds: {count})")
    for note in notes:
        warn(note)
    say(f"Wrote {args.folder / 'report.html'}, report.png and report.md")
    return sections


def main() -> None:
    with exit_codes():
        report(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
