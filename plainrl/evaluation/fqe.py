"""Fitted Q evaluation (FQE): estimate a policy's value from logged data, without running it.

Le, Voloshin and Yue, "Batch Policy Learning under Constraints", arXiv:1903.08738.

    (1) Q minimises  (r + gamma (1 - terminated) Q_target(s', pi(s')) - Q(s, a))^2
    (2) the policy's value is the mean of Q(s, pi(s)) over the logged episodes' first observations

The policy is frozen, so its actions are worked out once and the fit never calls it.
"""

import copy
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from plainrl.data.dataset import Dataset, episode_starts
from plainrl.errors import TrainingError, check_memory

TARGET_UPDATE_RATE = 0.1  # Far faster than in training: a reward travels back one step in about 1 / rate updates.


@dataclass
class Settings:
    gamma: float = 0.99  # Discount per step of the estimated values.
    steps: int = 3_000  # Updates of Q for each policy.
    seeds: int = 3  # Independent fits for each policy, whose spread is reported.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of Q's hidden layers.
    batch_size: int = 256  # Transitions per update.
    lr: float = 3e-3  # Adam's learning rate, which decays to 0 along a cosine.


class Problem(NamedTuple):
    """Equation 1's terms, one row per transition. A pair is an observation and an action, scaled and joined."""

    pair: Tensor  # [rows, size], as logged
    reward: Tensor  # [rows]
    discount: Tensor  # [rows], 0 after a terminal
    next_pair: Tensor  # [rows, size], with the action of the policy in question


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


def value_range(reward: Tensor, discount: Tensor) -> tuple[float, float]:
    """No policy earns less than the worst reward for ever, or more than the best. A terminal pays 0 for ever."""
    horizon = 1 / (1 - float(discount.max()))
    return horizon * min(float(reward.min()), 0.0), horizon * max(float(reward.max()), 0.0)


def check_size(settings: Settings, inputs: int) -> None:
    widths = [inputs, *settings.hidden_sizes, 1]  # Activations; and weights, with targets, gradients and two moments.
    floats = 4 * settings.batch_size * sum(widths) + 5 * sum(a * b for a, b in pairwise(widths))
    remedy = "lower --fqe.seeds, --fqe.batch-size or --fqe.hidden-sizes"
    check_memory(4 * settings.seeds * floats, "cpu", "fitted Q evaluation", remedy)


def fit(problem: Problem, start_pairs: Tensor, settings: Settings, name: str) -> np.ndarray:
    """Equations 1 and 2: one value for each seed."""
    check_size(settings, problem.pair.shape[1])
    low, high = value_range(problem.reward, problem.discount)
    unit = (high - low) / 10 or 1.0  # Q works in this unit, so that the rewards' own does not matter.
    problem, low, high = problem._replace(reward=problem.reward / unit), low / unit, high / unit
    q = Ensemble(settings.seeds, problem.pair.shape[1], *settings.hidden_sizes)
    target_q = copy.deepcopy(q).requires_grad_(False)
    optimizer = torch.optim.Adam(q.parameters(), settings.lr, fused=True)
    shape = settings.seeds, settings.batch_size

    for step in tqdm(range(settings.steps), f"Fitting {name}", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = settings.lr * 0.5 * (1 + math.cos(math.pi * (step / settings.steps)))
        batch = take(problem, torch.randint(len(problem.pair), (math.prod(shape),)))
        pair, reward, discount, next_pair = (column.unflatten(0, shape) for column in batch)
        # The clamp keeps a wild guess about an action that nobody took from feeding on itself.
        target = reward + discount * target_q(next_pair).clamp(low, high)
        optimizer.zero_grad()
        (q(pair) - target).square().mean(1).sum().backward()
        optimizer.step()
        for old, new in zip(target_q.parameters(), q.parameters(), strict=True):
            old.lerp_(new.detach(), TARGET_UPDATE_RATE)

    with torch.no_grad():
        values = [
            q(part.expand(settings.seeds, -1, -1)).clamp(low, high)
            for part in start_pairs.split(max(settings.batch_size, 4096 // settings.seeds))
        ]
    result = unit * torch.cat(values, dim=1).double().mean(1).numpy()
    if not np.isfinite(result).all():
        raise TrainingError(f"the estimate for {name} is not finite; lower --fqe.lr.")
    return result


def discounted_returns(data: Dataset, gamma: float) -> np.ndarray:
    """What each logged episode earned, discounted from its first step."""
    starts = episode_starts(data.terminated | data.truncated)
    age = np.arange(len(data.reward)) - np.repeat(starts, np.diff(starts, append=len(data.reward)))
    return np.add.reduceat(gamma**age * data.reward, starts)
