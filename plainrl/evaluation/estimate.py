"""Estimate, judge and rank policies from a log."""

from collections.abc import Sequence

import numpy as np

from plainrl.data.dataset import Dataset
from plainrl.errors import say, warn
from plainrl.evaluation.fqe import TARGET_UPDATE_RATE, Settings, discounted_returns
from plainrl.evaluation.log import Log
from plainrl.evaluation.tables import Row
from plainrl.runs.policies import SavedPolicy


def spread(values: np.ndarray) -> Row:
    std = float(values.std(ddof=1)) if len(values) > 1 else None
    return {"value": float(values.mean()), "value_std": std, "values": values.tolist()}


def estimate(
    data: Dataset, policies: Sequence[SavedPolicy], rows: list[Row], settings: Settings, seed: int
) -> Row | None:
    """Add each policy's verdict, estimate and rank to its row, and return the log's own estimate."""
    log = Log(data, settings, seed)
    for row, policy in zip(rows, policies, strict=True):
        row |= log.verdict(policy)._asdict()
    if data.about.get("no_rewards"):
        for row in rows:
            row |= {"value": None, "value_std": None, "values": [], "stray": None, "rank": None}
        return None
    if data.returns is None:
        say("Shuffled rows show no episode starts: values are means over all rows, and the log's own is left out.")
    if settings.gamma ** (settings.steps * TARGET_UPDATE_RATE) > 0.1 and not data.terminated.all():
        warn("the fit ends before distant rewards have reached Q; raise --fqe.steps, or lower --fqe.gamma.")
    for number, (row, policy) in enumerate(zip(rows, policies, strict=True), 1):
        values, stray = log.policy_value(policy)
        row |= spread(values) | {"stray": stray}
        say(f"Fitted {number} of {len(policies)}: {policy.name}")
    for rank, row in enumerate(sorted(rows, key=lambda row: (not row["trusted"], -row["value"])), 1):
        row["rank"] = rank
    own = log.logged_value()
    if own is None:
        return None
    return spread(own) | {"discounted_return": float(discounted_returns(data, settings.gamma).mean())}
