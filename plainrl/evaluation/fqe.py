"""Fitted Q evaluation (FQE): estimate a policy's value from logged data, without running it.

Le, Voloshin and Yue, "Batch Policy Learning under Constraints", arXiv:1903.08738.

    (1) Q minimises  (r + gamma (1 - terminated) Q_target(s', pi(s')) - Q(s, a))^2
    (2) the policy's value is the mean of Q(s, pi(s)) over the logged episodes' first observations

The policy is frozen, so its actions are worked out once and the fit never calls it. Several Qs are fitted, each without
one share of the episodes, so that every row has a Q that never saw it.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from plainrl.data.dataset import Dataset
from plainrl.errors import TrainingError, check_memory

TARGET_UPDATE_RATE = 0.2  # Far faster than in training: a reward travels back one step in about 1 / rate updates.


@dataclass
class Settings:
    gamma: float = 0.99  # Discount per step of the estimated values.
    steps: int | None = None  # Updates of Q for each policy. By default 1,000 to 3,000, by the log's size.
    seeds: int = 3  # Fits for each policy, each without a share of the episodes. At least 2 are made.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of Q's hidden layers.
    batch_size: int = 128  # Transitions per update.
    lr: float = 5e-3  # Adam's learning rate, which decays to 0 along a cosine.


class Problem(NamedTuple):
    """Equation 1's terms, one row per transition. A pair is an observation and an action, scaled and joined."""

    pair: Tensor  # [rows, size], as logged
    reward: Tensor  # [rows]
    discount: Tensor  # [rows], 0 after a terminal
    next_pair: Tensor  # [rows, size], with the action of the policy in question
    stretch: Tensor  # [rows], the number of the row's episode, or of its piece of a long one


def take(table: Any, rows: Tensor) -> Any:
    """Some rows of a named tuple of tensors."""
    return table._make(column.index_select(0, rows) for column in table)


class Ensemble(nn.Module):
    """Independent Q networks, stacked so that one batched product runs a layer of all of them.

    The activation is smooth because the bootstrap multiplies an error at a resting state by 1 / (1 - gamma), and ReLU's
    kinks leave such errors.
    """

    def __init__(self, members: int, *sizes: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in pairwise([*sizes, 1]):
            self.weights.append(torch.empty(members, fan_in, fan_out).uniform_(-1, 1) / math.sqrt(fan_in))
            self.biases.append(torch.empty(members, 1, fan_out).uniform_(-1, 1) / math.sqrt(fan_in))

    def forward(self, x: Tensor) -> Tensor:
        """[members, batch, size] -> [members, batch]."""
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, nn.functional.silu(x) if depth else x, weight)
        return x.squeeze(-1)


def value_range(data: Dataset, gamma: float) -> tuple[float, float]:
    """A value mixes some reward for ever with a terminal one. An end that the log lacks may pay 0."""
    for_ever, once = data.reward[~data.terminated].astype(float) / (1 - gamma), data.reward[data.terminated]
    low, high = min(for_ever.min(initial=0), once.min(initial=0)), max(for_ever.max(initial=0), once.max(initial=0))
    return float(low), float(high)


def check_size(settings: Settings, inputs: int) -> None:
    widths = [inputs, *settings.hidden_sizes, 1]  # Activations; and weights, with targets, gradients and two moments.
    floats = 4 * settings.batch_size * sum(widths) + 5 * sum(a * b for a, b in pairwise(widths))
    remedy = "lower --fqe.seeds, --fqe.batch-size or --fqe.hidden-sizes"
    check_memory(4 * settings.seeds * floats, "cpu", "fitted Q evaluation", remedy)


def fit(problem: Problem, low: float, high: float, settings: Settings, name: str) -> Callable[[Tensor], Tensor]:
    """Equation 1. Returns Q, from pairs to [members, rows]. Member m has not seen the stretches m, m + members, ..."""
    check_size(settings, problem.pair.shape[1])
    members, steps = max(2, settings.seeds), settings.steps or min(max(len(problem.pair) // 20, 1_000), 3_000)
    q = Ensemble(members, problem.pair.shape[1], *settings.hidden_sizes)
    target_q = copy.deepcopy(q).requires_grad_(False)
    optimizer = torch.optim.Adam(q.parameters(), settings.lr, fused=True)
    unseen = problem.stretch % members == torch.arange(members)[:, None]
    seen_first, seen_count = unseen.byte().argsort(dim=1, stable=True), (~unseen).sum(1, keepdim=True)

    # Q starts at the mean reward's value, and works in a tenth of the range, so that the rewards' units do not matter.
    origin, unit = float(problem.reward.mean() / (1 - problem.discount.mean())), (high - low) / 10 or 1.0
    problem = problem._replace(reward=(problem.reward - (1 - problem.discount) * origin) / unit)
    limits, shape = ((low - origin) / unit, (high - origin) / unit), (members, settings.batch_size)

    for step in tqdm(range(steps), f"Fitting {name}", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = settings.lr * 0.5 * (1 + math.cos(math.pi * step / steps))
        rows = seen_first.gather(1, (torch.rand(shape, dtype=torch.float64) * seen_count).long()).flatten()
        pair, reward, discount, next_pair, _ = (column.unflatten(0, shape) for column in take(problem, rows))
        # The clamp keeps a wild guess about an action that nobody took from feeding on itself.
        target = reward + discount * target_q(next_pair).clamp(*limits)
        optimizer.zero_grad()
        (q(pair) - target).square().mean(1).sum().backward()
        optimizer.step()
        for old, new in zip(target_q.parameters(), q.parameters(), strict=True):
            old.lerp_(new.detach(), TARGET_UPDATE_RATE)

    @torch.no_grad()
    def q_values(pairs: Tensor) -> Tensor:
        pieces = pairs.split(max(settings.batch_size, 4096 // members))
        values = origin + unit * torch.cat([q(piece.expand(members, -1, -1)) for piece in pieces], dim=1).double()
        if not values.isfinite().all():
            raise TrainingError(f"the estimate for {name} is not finite; lower --fqe.lr.")
        return values.clamp(low, high)

    return q_values


def errors(q: Callable[[Tensor], Tensor], problem: Problem) -> Tensor:
    """What equation 1 squares, in each row by the member that never saw it."""
    error = problem.reward + problem.discount * q(problem.next_pair) - q(problem.pair)
    return error.gather(0, problem.stretch[None] % len(error))[0]
