"""The results, as tables for the terminal."""

import json
import math
from collections.abc import Sequence
from typing import Any

from plainrl.errors import say
from plainrl.evaluation.verdict import Row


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


def figures(center: float | None, ends: Sequence[float] | None) -> list[str]:
    """A value and its interval, with only the digits that the interval's width makes meaningful."""
    if ends is None:
        return ["-", "-"]
    low, high = ends
    decimals = max(0, 1 - math.floor(math.log10(high - low or abs(high) or 1)))
    value = "-" if center is None else f"{center:z.{decimals}f}"
    return [value, f"{low:z.{decimals}f} to {high:z.{decimals}f}"]


def print_estimates(results: dict[str, Any], gamma: float) -> None:
    rows = results["policies"]
    own = results["log"]
    simulated = own and own["method"] == "simulator"
    for row in rows:
        if "actions" in row:
            print_columns(row, own)
    if simulated and own["uninfluenced"]:
        say(f"The actions show no effect on {', '.join(own['uninfluenced'])}, so those are as logged.")

    lines = []
    for row in sorted(rows, key=lambda row: -sum(row["gain_interval"] or [-math.inf])):
        verdict = row["verdict"].replace("unknown", "cannot tell")
        value = figures(row["value"], row["value_interval"])
        _, gain = figures(None, row["gain_interval"])
        lines.append([str(row["rank"] or "-"), verdict, *value, gain, f"{row['off_log']:.0%}", row["policy"]])
    if own:
        lines.append(["", "", *figures(own["value"], own["value_interval"]), "", "", "(the log)"])
    measure = "mean reward per step" if simulated else f"an episode's return, discounted by {gamma:g}"
    say(f"\nEach policy against the log, by {measure}:")
    print_table(["rank", "verdict", "value", "interval", "gain", "off log", "policy"], lines)
    for row in rows:
        if row["verdict"] == "unknown":
            say(f"Cannot tell for {row['policy']}: {row['reason']}.")


def print_columns(row: Row, own: Row) -> None:
    lines = []
    for kind in "actions", "observations":
        for name, played in row[kind].items():
            logged = own[kind][name]
            lines.append([*figures(*played.values()), *figures(*logged.values()), name])
    say(f"\nWhat {row['policy']} would have done, in the simulator:")
    print_table(["mean", "98% range", "log's mean", "log's 98% range", "column"], lines)
