"""Is a policy better than what made the log? Only if the whole interval of its gain is above 0."""

from typing import Any, NamedTuple

Row = dict[str, Any]  # A policy's results, as --json has them.
Interval = tuple[float, float]
WITHIN_ERROR = "its gain is within the error of the estimate"


class Estimate(NamedTuple):
    off_log: float
    doubt: str  # The reason to give if there is no verdict.
    gain_interval: Interval | None = None  # Of the value less the log's. None if it cannot be trusted.
    value: float | None = None
    value_interval: Interval | None = None
    values: list[float] = []  # By each fit.


def judge(estimate: Estimate) -> Row:
    """Without a verdict there are no figures, since people would choose by them all the same."""
    low, high = estimate.gain_interval or (0, 0)
    if low > 0:
        row = {"verdict": "better", "reason": "the whole interval of its gain is above 0"}
    elif high < 0:
        row = {"verdict": "worse", "reason": "the whole interval of its gain is below 0"}
    else:
        row = {"verdict": "unknown", "reason": estimate.doubt}
        estimate = Estimate(estimate.off_log, estimate.doubt, values=[])
    return row | {name: value for name, value in estimate._asdict().items() if name != "doubt"}


def add_ranks(rows: list[Row]) -> None:
    """A policy's rank is 1, plus the number of policies that are clearly better than it."""
    lows = [row["gain_interval"][0] for row in rows if row["gain_interval"]]
    for row in rows:
        gain = row["gain_interval"]
        row["rank"] = 1 + sum(low > gain[1] for low in lows) if gain else None
