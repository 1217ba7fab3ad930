"""From a fitted Q to a value, and an interval that covers what Q cannot know.

For any Q, a policy's value is Q in the first states plus the discounted sum of Q's errors along the policy's way (Jiang
and Li, "Doubly Robust Off-policy Value Evaluation for Reinforcement Learning", arXiv:1511.03722). Adding those errors
mends a fit that was short or too smooth. The way is known only roughly, so the sum also counts as a standard error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    values: list[float]  # By each fit.
    sampling: float  # What the log's size adds to each side of the interval.
    fit: float  # What the fits' errors do.
    unseen: float = 0.0  # And what leaving the log does.

    def widened(self, down: float, up: float, limits: tuple[float, float]) -> "Estimate":
        """Further down and up by so much, and within what the rewards allow."""
        value, low, high, *values = (
            min(max(each, limits[0]), limits[1]) for each in (self.value, self.low - down, self.high + up, *self.values)
        )
        return self._replace(value=value, low=low, high=high, values=values)


def corrected(first: Tensor, error: Tensor, stretch: Tensor, limits: tuple[float, float], count: float) -> Estimate:
    """From each fit's values of the episodes, [members, episodes], and each row's error times its visits.

    Rows of one `stretch` may err together. `count` is how many episodes the log is worth.
    """
    correction = float(error.sum())
    values = first.mean(1) + correction
    value = min(max(float(values.mean()), limits[0]), limits[1])
    variance = torch.bincount(stretch, error).square().sum() + first.mean(0).var(correction=0) / first.shape[1]
    sampling, fit = 2 * math.sqrt(variance), 2 * math.hypot(float(values.std()), correction)
    # An outcome that none of n episodes shows may still have a chance of 3 / n.
    down, up = (math.hypot(sampling, fit, 3 / count * (limit - value)) for limit in limits)
    sampling = math.hypot(sampling, 3 / count * (limits[1] - limits[0]) / 2)
    return Estimate(value, value, value, values.tolist(), sampling, fit).widened(down, up, limits)
