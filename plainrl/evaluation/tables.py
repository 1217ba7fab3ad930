"""The results, as tables for the terminal."""

import json
import math
from collections.abc import Sequence
from typing import Any

from plainrl.errors import say
from plainrl.evaluation.verdict import MOST_EPISODES, MOSTLY_OFF

Row = dict[str, Any]  # A policy's results, as --json has them.


def print_table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    """The last column is the policy's name, which may be long."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    for *cells, name in [header, *lines]:
        say("  ".join([*map(str.rjust, cells, widths), name]))


def print_returns(results: dict[str, Any]) -> None:
    references, rows, lines = results["reference_returns"], results["policies"], []
    extras = {name: form for name, form in {"score": ".1f", "success": ".1%"}.items() if any(name in r for r in rows)}
    for row in rows:
        interval = "{:.5g} to {:.5g}".format(*row["interval"]) if row["interval"] else "-"
        more = [format(row[name], form) if name in row else "-" for name, form in extras.items()]
        lines.append([f"{row['return']:.5g}", interval, *more, row["policy"]])
    options = f" with {json.dumps(results['env_kwargs'])}" if results.get("env_kwargs") else ""
    say(f"Mean return in {results['env_id']}{options} over {results['episodes']:,} episodes:")
    print_table(["return", "95% interval", *extras, "policy"], lines)
    if references:
        say("The score is 0 at a return of {:g} and 100 at {:g}.".format(*references))


def print_estimates(results: dict[str, Any], gamma: float) -> None:
    def cells(row: Row) -> list[str]:
        if row["value"] is None:
            return ["-", "-"]
        low, high = row["value_interval"]
        shared = int(math.log10(max(-low, high) / (high - low))) if high > low else 0  # Digits that both ends have.
        form = f".{min(max(4, shared + 3), 8)}g"
        value = "-" if row.get("off_log", 0) > MOSTLY_OFF else format(row["value"], form)
        return [value, f"{low:{form}} to {high:{form}}"]

    rows, own = sorted(results["policies"], key=lambda row: row["rank"] or 0), results["log"]
    verdicts = [row["verdict"].replace("unknown", "cannot tell") for row in rows]
    lines = [["rank", "verdict", "value", "interval", "off log", "policy"]]
    for row, verdict in zip(rows, verdicts, strict=True):
        lines.append([str(row["rank"]), verdict, *cells(row), f"{row['off_log']:.0%}", row["policy"]])
    lines += [["", "", *cells(own), "", "(the log)"]] if own else []
    ordered = rows[0]["rank"] != rows[-1]["rank"]
    header, *lines = (line if ordered else line[1:] for line in lines)
    say(f"Each policy against the log, by its return discounted by {gamma:g}:")
    print_table(header, lines)
    if len(rows) > 1:
        which = "policies of one rank" if ordered else "the policies"
        say(f"Beyond their verdicts, {which} have no order, and stand as they were given.")
    for row in (row for row in rows if row["verdict"] == "unknown"):
        remedy = ""
        if count := row["episodes_needed"]:
            amount = f"About {count:,}" + " or more" * (count == MOST_EPISODES)
            remedy = f" {amount} real episodes of it, and as many of the log's policy, would settle it."
        say(f"Cannot tell for {row['policy']}: {row['reason']}.{remedy}")
