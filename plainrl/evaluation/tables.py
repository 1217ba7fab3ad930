"""The results, as tables for the terminal."""

import json
from collections.abc import Sequence
from typing import Any

from plainrl.errors import say
from plainrl.evaluation.fqe import Settings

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


def print_estimates(results: dict[str, Any], settings: Settings) -> None:
    def cells(row: Row) -> list[str]:
        return [f"{row['value']:.4g}", "-" if row["value_std"] is None else f"{row['value_std']:.3g}"]

    def verdict(row: Row) -> list[str]:
        share = "-" if row["off_log"] is None else f"{row['off_log']:.1%}"
        return [share, "yes" if row["trusted"] else "no", row["policy"]]

    rows, own = sorted(results["policies"], key=lambda row: row["rank"] or row["off_log"] or 0), results["log"]
    if rows[0]["value"] is None:
        say("The log has no rewards, so there are no values to estimate. How near the policies stay to its actions:")
        print_table(["off log", "trusted", "policy"], [verdict(row) for row in rows])
    else:
        lines = [[str(row["rank"]), *cells(row), *verdict(row)] for row in rows]
        lines += [["", *cells(own), "", "", "(the logged policy)"]] if own else []
        say(f"Estimated return, discounted by {settings.gamma:g}, with its deviation over {settings.seeds} seeds:")
        print_table(["rank", "value", "std", "off log", "trusted", "policy"], lines)
        if own:
            say(f"The logged episodes earned {own['discounted_return']:.4g}, discounted likewise.")
        say("Trust the order more than the values. An untrusted policy's value is a guess, and it is ranked last.")
    for row in rows:
        if not row["trusted"]:
            say(f"Not trusted: {row['policy']}: {row['reason']}.")
