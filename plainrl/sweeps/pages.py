"""A report as HTML and as Markdown. Names from the runs stay text in both."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

METHOD = (
    "Thin lines are seeds, and thick ones their interquartile mean. Scores are each finished run's last, not its best. "
    "The interval is a percentile bootstrap of the interquartile mean over seeds. With under four seeds that is the "
    "plain mean, and with under about ten the interval is too narrow. Minutes are the median wall time."
)
CAPTION = "Learning curves"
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
class Section:
    """One task's part of the report."""

    task: str
    metric: str
    curves: dict[str, list[Any]]
    columns: list[str]
    rows: list[list[str]]
    remark: str = ""


def as_html(title: str, sections: Sequence[Section], pngs: Sequence[bytes], notes: Sequence[str]) -> str:
    def tag(name: str, *texts: str) -> str:
        return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts if text)

    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{tag('title', title)}<style>{STYLE}</style>{tag('h1', title)}{tag('p', METHOD)}",
    ]
    for section, png in zip(sections, pngs, strict=True):
        rows = "".join(f"<tr>{tag('td', *row)}</tr>" for row in section.rows)
        parts += [
            tag("h2", f"{section.task}: {section.metric}") + tag("p", section.remark),
            f'<img alt="{CAPTION}" src="data:image/png;base64,{base64.b64encode(png).decode()}">',
            f"<div><table><tr>{tag('th', *section.columns)}</tr>{rows}</table></div>",
        ]
    return "\n".join([*parts, f"<h2>Notes</h2><ul>{tag('li', *notes)}</ul>" if notes else "", "</html>\n"])


def as_markdown(title: str, sections: Sequence[Section], notes: Sequence[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", lambda match: "\\" + match[0], " ".join(text.split()))

    lines = [f"# {plain(title)}", "", METHOD, "", f"![{CAPTION}](report.png)"]
    for section in sections:
        lines += ["", f"## {plain(f'{section.task}: {section.metric}')}", ""]
        lines += [plain(section.remark), ""] if section.remark else []
        table = [section.columns, ["---"] * len(section.columns), *section.rows]
        lines += [f"| {' | '.join(map(plain, row))} |" for row in table]
    if notes:
        lines += ["", "## Notes", "", *(f"- {plain(note)}" for note in notes)]
    return "\n".join(lines) + "\n"
