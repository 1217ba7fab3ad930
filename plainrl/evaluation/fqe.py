"""Fitted Q evaluation (FQE): estimate a policy's value from logged data, without running it.

Le, Voloshin and Yue, "Batch Policy Learning under Constraints", arXiv:1903.08738.

    (1) Q minimises  (r + gamma (1 - terminated) Q_target(s', pi(s')) - Q(s, a))^2
    (2) the policy's value is the mean of Q(s, pi(s)) over the logged episodes' first observations

The policy is frozen, so its actions are worked out once and the fit never calls it. For a policy with chunks or a
history, "a" is a chunk and "s" a history, as in dql.py.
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

from iql import Standardizer
from plainrl.data.dataset import Dataset, episode_rows, episode_starts, obs_statistics, tracked_columns
from plainrl.errors import TrainingError, check_memory
from plainrl.evaluation.support import FEWEST_ROWS, Support, Verdict, linear_trend
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy

TARGET_UPDATE_RATE = 0.1  # Far faster than in training: a reward travels back one step in about 1 / rate updates.


@dataclass
class Settings:
    gamma: float = 0.99  # Discount per step of the estimated values.
    steps: int = 3_000  # Updates of Q for each policy.
    seeds: int = 3  # Independent fits for each policy, whose spread is reported.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of Q's hidden layers.
    batch_size: int = 256  # Transitions per update.
    lr: float = 3e-3  # Adam's learning rate, which decays to 0 along a cosine.


class _Table(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor


class _Windows(NamedTuple):
    """Transitions from a history, by way of a chunk, to a later history. None leaves its episode."""

    obs: Tensor  # [rows, cond_steps, obs_dim]
    action: Tensor  # [rows, act_steps, act_dim], the last one repeated beyond the episode's end
    real: Tensor  # The same shape: false for those repeats
    reward: Tensor  # [rows], the discounted sum
    next_obs: Tensor  # [rows, cond_steps, obs_dim]
    discount: Tensor  # [rows], of what follows


class Problem(NamedTuple):
    """Equation 1's terms, one row per transition. A pair is an observation and an action, scaled and joined."""

    pair: Tensor  # [rows, size], as logged
    reward: Tensor  # [rows]
    discount: Tensor  # [rows], 0 after a terminal
    next_pair: Tensor  # [rows, size], with the action of the policy in question


def _take(table: Any, rows: Tensor) -> Any:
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


def _check_size(settings: Settings, inputs: int) -> None:
    widths = [inputs, *settings.hidden_sizes, 1]  # Activations; and weights, with targets, gradients and two moments.
    floats = 4 * settings.batch_size * sum(widths) + 5 * sum(a * b for a, b in pairwise(widths))
    remedy = "lower --fqe.seeds, --fqe.batch-size or --fqe.hidden-sizes"
    check_memory(4 * settings.seeds * floats, "cpu", "fitted Q evaluation", remedy)


def fit(problem: Problem, start_pairs: Tensor, settings: Settings, name: str) -> np.ndarray:
    """Equations 1 and 2: one value for each seed."""
    _check_size(settings, problem.pair.shape[1])
    low, high = value_range(problem.reward, problem.discount)
    unit = (high - low) / 10 or 1.0  # Q works in this unit, so that the rewards' own does not matter.
    problem, low, high = problem._replace(reward=problem.reward / unit), low / unit, high / unit
    q = Ensemble(settings.seeds, problem.pair.shape[1], *settings.hidden_sizes)
    target_q = copy.deepcopy(q).requires_grad_(False)
    optimizer = torch.optim.Adam(q.parameters(), settings.lr, fused=True)
    shape = settings.seeds, settings.batch_size

    for step in tqdm(range(settings.steps), f"Fitting {name}", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = settings.lr * 0.5 * (1 + math.cos(math.pi * (step / settings.steps)))
        batch = _take(problem, torch.randint(len(problem.pair), (math.prod(shape),)))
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


class Log:
    """A dataset, prepared once for all the policies that are judged on it."""

    def __init__(self, data: Dataset, settings: Settings, seed: int) -> None:
        self.data, self.settings, self.seed = data, settings, seed
        columns = data.obs, data.action, data.reward, data.next_obs, data.terminated.astype(np.float32)
        self.table = _Table(*map(torch.from_numpy, columns))
        self.first, self.last = episode_rows(data, "cpu")
        self.starts = self.first.unique()  # Every row, if they are shuffled.
        self.standardize = Standardizer(data.obs.shape[1])
        self.standardize.set(*obs_statistics(data))
        low, high = self.table.action.aminmax(dim=0)
        self.center, self.radius = (high + low) / 2, torch.where(high > low, (high - low) / 2, 1.0)
        self.ids = [column.unique() for column in self.table.action.T] if data.discrete else []
        self._supports: dict[tuple[int, int], tuple[Support, Tensor]] = {}  # By the steps in a history and a chunk.

        # Where an action all but follows from the observation, as a target from an angle, Q sees only the difference.
        every = 1 + len(data.obs) // 20_000
        obs, action = self.standardize(self.table.obs[::every]), self.table.action[::every]
        slopes = linear_trend(obs, action)
        follows = 16 * (action - obs @ slopes).var(0, correction=0) < action.var(0, correction=0)
        self._slopes = slopes * (follows & (not data.discrete))
        low, high = (self.table.action - self.standardize(self.table.obs) @ self._slopes).aminmax(dim=0)
        self._center, self._radius = (high + low) / 2, ((high - low) / 2).maximum(0.01 * self.radius)
        self._radius = torch.where(follows, self._radius, self.radius)

    def encode(self, action: Tensor) -> Tensor:
        """[rows, steps, act_dim] -> [rows, size]: one-hot ids, or values with the logged range mapped to [-1, 1]."""
        if self.data.discrete:
            return torch.cat([action[..., i, None] == ids for i, ids in enumerate(self.ids)], -1).flatten(1).float()
        return ((action - self._center) / self._radius).flatten(1)

    def pair(self, obs: Tensor, action: Tensor) -> Tensor:
        obs = self.standardize(obs)
        return torch.cat([obs.flatten(1), self.encode(action - obs[:, -1:] @ self._slopes)], dim=1)

    def windows(self, rows: Tensor, cond_steps: int = 1, act_steps: int = 1) -> _Windows:
        size = 4 * len(rows) * 4 * (cond_steps * self.data.obs.shape[1] + act_steps * self.data.action.shape[1])
        check_memory(size, "cpu", "fitted Q evaluation", "give a part of the --dataset")
        log, gamma, first, last = self.table, self.settings.gamma, self.first[rows, None], self.last[rows, None]
        ahead, back = rows[:, None] + torch.arange(act_steps), torch.arange(1 - cond_steps, 1)
        real, ahead = ahead <= last, ahead.minimum(last)
        end, action = ahead[:, -1], log.action[ahead]
        reward = (gamma ** torch.arange(act_steps) * real * log.reward[ahead]).sum(1)
        obs, before_end = (log.obs[(row[:, None] + back).maximum(first)] for row in (rows, end))
        next_obs = torch.cat([before_end[:, 1:], log.next_obs[end, None]], dim=1)
        discount = gamma ** real.sum(1) * (1 - log.terminated[end])
        return _Windows(obs, action, real[..., None].expand_as(action), reward, next_obs, discount)

    def policy_value(self, policy: SavedPolicy) -> tuple[np.ndarray, float]:
        """The policy's value for each seed, and how far it strays from the logged actions."""
        torch.manual_seed(self.seed)
        steps = math.prod(policy.obs_shape[:-1]), policy.act_steps
        all_rows = self.windows(torch.arange(len(self.first)), *steps)
        starts, sample = _take(all_rows, self.starts), _take(all_rows, torch.randperm(len(self.first))[:4096])
        stray = self.distance(actions(policy, sample.obs), sample.action, sample.real)
        next_pair = self.pair(all_rows.next_obs, actions(policy, all_rows.next_obs))
        problem = Problem(self.pair(all_rows.obs, all_rows.action), all_rows.reward, all_rows.discount, next_pair)
        return fit(problem, self.pair(starts.obs, actions(policy, starts.obs)), self.settings, policy.name), stray

    def verdict(self, policy: SavedPolicy) -> Verdict:
        """Whether the policy stays near enough to the logged actions for its estimate to mean something."""
        if len(self.first) < FEWEST_ROWS:
            return Verdict(None, False, f"a log of fewer than {FEWEST_ROWS} rows shows too little to judge it by")
        steps = math.prod(policy.obs_shape[:-1]), policy.act_steps
        with own_randomness(self.seed):
            if steps not in self._supports:
                self._supports[steps] = self._support(*steps)
        support, obs = self._supports[steps]
        with own_randomness(self.seed):
            chosen = actions(policy, obs).flatten(1)
        names = self.data.about.get("action_names") or [f"action {i}" for i in range(policy.spaces.act_dim)]
        return support.judge(chosen, names)

    def _support(self, cond_steps: int, act_steps: int) -> tuple[Support, Tensor]:
        """With the observations at which it wants a policy's actions."""
        rows = torch.randperm(len(self.first))
        whole = rows[rows + act_steps - 1 <= self.last[rows]]  # Chunks that end inside their episode.
        most = min(20_000, max(2_000, 20_000_000 // (cond_steps * self.data.obs.shape[1])))
        rows = (whole if len(whole) >= FEWEST_ROWS else rows)[:most]
        some, place = self.windows(rows, cond_steps, act_steps), rows + 100 * self.first[rows]
        obs = self.standardize(some.obs)
        change = self.standardize(some.next_obs[:, -1]) - obs[:, -1]
        support = Support(obs.flatten(1), some.action.flatten(1), place, change, self.data.discrete)
        if not self.data.discrete and set(columns := tracked_columns(self.data)) != {None}:
            position = some.obs[:, -1, [column or 0 for column in columns]].repeat(1, act_steps)
            support.limit_steps(position, some.action.flatten(1), [each is not None for each in columns] * act_steps)
        return support, some.obs[: support.held]

    def logged_value(self) -> np.ndarray | None:
        """The same estimate for whatever made the log, whose next action is on the next row. None if no row has one."""
        torch.manual_seed(self.seed)
        rows = torch.arange(len(self.first))
        known = rows[(rows < self.last) | (self.table.terminated > 0)]
        if self.data.returns is None or not len(known):
            return None
        steps = self.windows(rows)
        pair = self.pair(steps.obs, steps.action)
        problem = Problem(pair, steps.reward, steps.discount, pair[torch.minimum(rows + 1, self.last)])
        return fit(_take(problem, known), pair[self.starts], self.settings, "the log")

    def distance(self, chosen: Tensor, logged: Tensor, real: Tensor) -> float:
        """The share of differing ids, or the root mean square difference in halves of the logged range."""
        if self.data.discrete:
            return float((chosen != logged)[real].float().mean())
        return float(((chosen - logged) / self.radius)[real].square().mean().sqrt())


@torch.no_grad()
def actions(policy: SavedPolicy, obs: Tensor) -> Tensor:
    """[rows, cond_steps, obs_dim] -> [rows, act_steps, act_dim]. A policy that samples gives one draw for each row."""
    batches = obs.reshape(-1, *policy.obs_shape).split(max(1, 2048 // getattr(policy.module, "candidates", 1)))
    chosen = [policy.module(batch) for batch in tqdm(batches, f"Asking {policy.name}", leave=False, disable=None)]
    return torch.cat(chosen).float().reshape(len(obs), policy.act_steps, policy.spaces.act_dim)
