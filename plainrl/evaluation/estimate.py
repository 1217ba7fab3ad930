"""Estimate policies' values from a log, and judge each against it."""

import statistics
from collections.abc import Sequence

from plainrl.data.dataset import Dataset
from plainrl.errors import say
from plainrl.evaluation.fqe import Settings
from plainrl.evaluation.interval import Estimate
from plainrl.evaluation.log import Log
from plainrl.evaluation.tables import Row
from plainrl.evaluation.verdict import MOSTLY_OFF, Baseline, Verdict, judge, ranks
from plainrl.runs.policies import SavedPolicy


def figures(estimate: Estimate | None) -> Row:
    if estimate is None:
        return {"value": None, "value_interval": None, "value_std": None, "values": []}
    row = {"value": estimate.value, "value_interval": [estimate.low, estimate.high]}
    return row | {"value_std": statistics.stdev(estimate.values), "values": estimate.values}


def estimate(
    data: Dataset, policies: Sequence[SavedPolicy], rows: list[Row], settings: Settings, seed: int
) -> Row | None:
    """Add each policy's estimate, verdict and rank to its row, and return the log's own estimate."""
    log, estimates = Log(data, settings, seed), []
    names = data.about.get("action_names") or [f"action {i}" for i in range(data.action.shape[1])]
    own = None if data.about.get("no_rewards") else log.logged_value()
    baseline = own and Baseline(own, log.deviation(), log.haste())
    for number, (row, policy) in enumerate(zip(rows, policies, strict=True), 1):
        found, walk = log.policy_value(policy)
        off_log, column = min(float(walk.exits.sum()), 1.0), names[walk.column % len(names)]
        leaving = f"in {off_log:.0%} of episodes it would act as the log never did in such a state, most in {column}"
        if found is None or not data.reward.any():
            reason = "the log has no rewards" if found is None else "every logged reward is 0"
            verdict = Verdict("unknown", reason + f", and {leaving}" * (off_log >= 0.1))
        elif data.returns is None:
            verdict = Verdict("unknown", "the rows do not follow each other, so they show no episodes to compare with")
        elif baseline is None:
            reason = "every episode is cut off after one step; if they ended there, add --episode-ends terminal"
            verdict = Verdict("unknown", reason)
        else:
            verdict = judge(found, baseline, leaving, off_log > MOSTLY_OFF)
        row |= verdict._asdict() | figures(found) | {"off_log": off_log, "rank": None}
        estimates += [found] if found else []
        say(f"Judged {number} of {len(policies)}: {policy.name}")
    for row, rank in zip(rows, ranks(estimates, log.haste()), strict=False):
        row["rank"] = rank
    return own and figures(own) | {"discounted_return": float(log.earned(log.table.reward).mean())}
