"""Fitted Q evaluation (FQE): estimate a policy's value from logged data, without running it.

Le, Voloshin and Yue, "Batch Policy Learning under Constraints", arXiv:1903.08738.

    (1) Q minimises  (r + gamma (1 - terminated) Q_target(s', pi(s')) - Q(s, a))^2

The policy is frozen, so its actions are worked out once and the fit never calls it. Several Qs are
fitted, each without one share of the log, so that every row has a Q that never saw it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from plainrl.errors import check_memory
from plainrl.evaluation.networks import Ensemble, batches, minimize
from plainrl.evaluation.verdict import Interval

TARGET_UPDATE_RATE = 0.2  # A reward travels back one step in about 1 / rate updates.


@dataclass
class Settings:
    """Fitted Q evaluation, which is used on a log that has terminals."""

    gamma: float = 0.99  # Discount per step of the estimated returns.
    steps: int | None = None  # Updates of Q for each policy. By default 1,000 to 3,000, by the log's size.
    seeds: int = 3  # Fits for each policy, each without a share of the log. At least 2 are made.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of Q's hidden layers.
    batch_size: int = 128  # Transitions per update.
    lr: float = 5e-3  # Adam's learning rate, which decays to 0 along a cosine.

    @property
    def members(self) -> int:
        return max(2, self.seeds)


class Problem(NamedTuple):
    """Equation 1's terms, one row per transition. A pair is an observation and an action."""

    pair: Tensor  # As logged.
    reward: Tensor
    discount: Tensor  # 0 after a terminal.
    next_pair: Tensor  # With the action of the policy in question.


def check_size(settings: Settings, inputs: int) -> None:
    widths = [inputs, *settings.hidden_sizes, 1]
    weights = sum(a * b for a, b in pairwise(widths))  # Each has a target, a gradient and two moments.
    floats = 4 * settings.batch_size * sum(widths) + 5 * weights
    remedy = "lower --fqe.seeds, --fqe.batch-size or --fqe.hidden-sizes"
    check_memory(4 * settings.seeds * floats, "cpu", "fitted Q evaluation", remedy)


def fit(problem: Problem, fold: Tensor, limits: Interval, settings: Settings) -> Callable[[Tensor], Tensor]:
    """Equation 1. Returns Q, from pairs to [members, rows]. Member m has not seen fold m."""
    pair, reward, discount, next_pair = problem
    check_size(settings, pair.shape[1])
    net = Ensemble(settings.members, pair.shape[1], *settings.hidden_sizes, 1)
    target_net = copy.deepcopy(net).requires_grad_(False)
    draw = batches(fold, settings.members, settings.batch_size)

    # Q starts at the mean reward's value and counts in tenths of its range, so units do not matter.
    origin = reward.mean() / (1 - discount.mean())
    unit = (limits[1] - limits[0]) / 10

    def q(net: Ensemble, pairs: Tensor) -> Tensor:
        return origin + unit * net(pairs).squeeze(-1)

    def loss() -> Tensor:
        for old, new in zip(target_net.parameters(), net.parameters(), strict=True):
            old.lerp_(new.detach(), TARGET_UPDATE_RATE)
        rows = draw()
        # The clamp keeps a wild guess about an action that nobody took from feeding on itself.
        target = reward[rows] + discount[rows] * q(target_net, next_pair[rows]).clamp(*limits)
        return ((q(net, pair[rows]) - target) / unit).square().mean()

    steps = settings.steps or min(max(len(pair) // 20, 1000), 3000)
    minimize(net, loss, steps, settings.lr, "Q")
    return lambda pairs: q(net, pairs).double().clamp(*limits)
