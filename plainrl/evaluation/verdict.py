"""Is a policy better than what made the log? Only if its whole interval lies above the log's."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from plainrl.evaluation.interval import Estimate

MOSTLY_OFF = 0.5  # A policy that leaves the log more often has a value that is only a guess.
MOST_EPISODES = 2000  # A smaller gap needs more, but is too poorly known to say how many.


class Verdict(NamedTuple):
    verdict: Literal["better", "worse", "unknown"]
    reason: str
    episodes_needed: int | None = None  # Real ones, to settle an unknown.


class Baseline(NamedTuple):
    """What the policies are compared with."""

    estimate: Estimate
    deviation: float  # Of the logged episodes' discounted returns.
    haste: float  # How much of a gap the discount alone could make.


def judge(policy: Estimate, log: Baseline, leaving: str, mostly_off: bool) -> Verdict:
    """`leaving` says how often and how the policy leaves the log."""
    gap = max(policy.low - log.estimate.high, log.estimate.low - policy.high)
    if gap > log.haste and policy.value > log.estimate.value:
        return Verdict("better", "its whole interval lies above the log's")
    if gap > log.haste:
        return Verdict("worse", "its whole interval lies below the log's")
    fit, sampling = policy.fit + log.estimate.fit, policy.sampling + log.estimate.sampling
    if gap > 0:
        reason = "its speed alone could explain the gap, since later rewards count less; raise --fqe.gamma"
    elif mostly_off or 2 * policy.unseen > max(fit, sampling):
        reason = leaving
    elif fit > sampling:
        reason = "the gap is within the fit's error, which more --fqe.steps may lower"
    else:
        reason = "the gap is within the log's sampling error"
    return Verdict("unknown", reason, episodes_needed(policy, log))


def episodes_needed(policy: Estimate, log: Baseline) -> int:
    """Lehr's rule: 16 (deviation / gap)^2 episodes of each of two policies show a gap four times in five.

    The gap is the median one over the interval. The result has one significant figure, from 20 to 2,000.
    """
    gap = max(abs((policy.low + policy.high) / 2 - log.estimate.value), (policy.high - policy.low) / 4)
    count = min(16 * max(log.deviation / gap, 1) ** 2, MOST_EPISODES) if gap else 16
    return int(float(f"{count:.1g}"))


def ranks(estimates: Sequence[Estimate], haste: float) -> list[int]:
    """From 1. Policies share a rank if their intervals overlap or lie within `haste`, directly or through others."""
    found, rank, floor = [0] * len(estimates), 0, math.inf
    for number, estimate in sorted(enumerate(estimates), key=lambda item: -item[1].high):
        rank += estimate.high + haste < floor
        found[number], floor = rank, min(floor, estimate.low)
    return found
