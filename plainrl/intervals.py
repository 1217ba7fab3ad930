"""Confidence intervals. scipy has this one too, but `evaluate` must work without that extra."""

from collections.abc import Callable
from typing import Any

import numpy as np


def bootstrap_interval(values: Any, statistic: Callable) -> tuple[float, float] | None:
    """A 95% percentile interval of statistic(values, axis). One value says nothing about the spread."""
    if len(values) < 2:
        return None
    rng = np.random.default_rng(0)
    rounds = 1 + len(values) // 1000  # To bound the memory.
    found = [statistic(rng.choice(values, (10_000 // rounds, len(values))), axis=1) for _ in range(rounds)]
    low, high = np.percentile(found, [2.5, 97.5])
    return float(low), float(high)
