"""A log, as the estimates and the verdict ask about it.

For a policy with chunks or a history, an action is a chunk and an observation a history, as in dql.py.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from plainrl.data.dataset import Dataset, episode_rows, obs_statistics
from plainrl.errors import check_memory, require
from plainrl.evaluation.fqe import Problem, Settings, errors, fit, take, value_range
from plainrl.evaluation.interval import Estimate, corrected
from plainrl.evaluation.support import Support, Walk, linear_trend
from plainrl.runs.policies import SavedPolicy

FEW_EPISODES = 30  # Fewer do not show how much their returns vary.


class Table(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor


class Windows(NamedTuple):
    """Transitions from a history, by way of a chunk, to a later history. None leaves its episode."""

    obs: Tensor  # [rows, cond_steps, obs_dim]
    action: Tensor  # [rows, act_steps, act_dim], the last one repeated beyond the episode's end
    reward: Tensor  # [rows], the discounted sum
    next_obs: Tensor  # [rows, cond_steps, obs_dim]
    discount: Tensor  # [rows], of what follows


class Sample(NamedTuple):
    """The part of a log that a policy is followed through."""

    rows: Tensor
    starts: Tensor
    support: Support


class Log:
    """A dataset, prepared once for all the policies that are judged on it."""

    def __init__(self, data: Dataset, settings: Settings, seed: int) -> None:
        self.data, self.settings, self.seed = data, settings, seed
        columns = data.obs, data.action, data.reward, data.next_obs, data.terminated.astype(np.float32)
        self.table = Table(*map(torch.from_numpy, columns))
        self.first, self.last = map(torch.from_numpy, episode_rows(data))
        self.starts = self.first.unique()  # Every row, if they are shuffled.
        self.mean, std = map(torch.from_numpy, obs_statistics(data))
        self.std = torch.where(std > 0, std, 1.0)
        low, high = self.table.action.aminmax(dim=0)
        radius = torch.where(high > low, (high - low) / 2, 1.0)
        self.ids = [column.unique() for column in self.table.action.T] if data.discrete else []
        self.samples: dict[tuple[int, int], Sample] = {}  # By the steps in a history and a chunk.
        self.limits = value_range(data, settings.gamma)
        self.age = torch.arange(len(self.first)) - self.first
        self.stretch = (self.age % min(200, 1 + len(self.age) // 20) == 0).cumsum(0)
        self.lengths = self.last[self.starts] + 1 - self.starts
        self.count = float((self.lengths * (1 - settings.gamma)).clamp(min=1).sum())  # A long episode is worth several.

        # Where an action all but follows from the observation, as a target from an angle, Q sees only the difference.
        every = 1 + len(data.obs) // 20_000
        obs, action = self.standardize(self.table.obs[::every]), self.table.action[::every]
        slopes = linear_trend(obs, action)
        follows = 16 * (action - obs @ slopes).var(0, correction=0) < action.var(0, correction=0)
        self.slopes = slopes * (follows & (not data.discrete))
        low, high = (self.table.action - self.standardize(self.table.obs) @ self.slopes).aminmax(dim=0)
        self.step_center, self.step_radius = (high + low) / 2, ((high - low) / 2).maximum(0.01 * radius)
        self.step_radius = torch.where(follows, self.step_radius, radius)

    def standardize(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std).clamp(-1e6, 1e6)

    def encode(self, action: Tensor) -> Tensor:
        """[rows, steps, act_dim] -> [rows, size]: one-hot ids, or values with the logged range mapped to [-1, 1]."""
        if self.data.discrete:
            return torch.cat([action[..., i, None] == ids for i, ids in enumerate(self.ids)], -1).flatten(1).float()
        return ((action - self.step_center) / self.step_radius).flatten(1)

    def pair(self, obs: Tensor, action: Tensor) -> Tensor:
        obs = self.standardize(obs)
        return torch.cat([obs.flatten(1), self.encode(action - obs[:, -1:] @ self.slopes)], dim=1)

    def windows(self, rows: Tensor, cond_steps: int = 1, act_steps: int = 1) -> Windows:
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
        return Windows(obs, action, reward, next_obs, discount)

    def sample(self, cond_steps: int, act_steps: int) -> Sample:
        if (cond_steps, act_steps) not in self.samples:
            torch.manual_seed(self.seed)
            most = min(20_000, max(2_000, 20_000_000 // (cond_steps * self.data.obs.shape[1])))
            rows, starts = torch.randperm(len(self.first))[:most], self.starts[torch.randperm(len(self.starts))[:2000]]
            some = self.windows(rows, cond_steps, act_steps)
            obs = self.standardize(torch.cat([some.obs, self.windows(starts, cond_steps).obs, some.next_obs]))
            place = torch.cat([each + 100 * self.first[each] for each in (rows, starts, rows)])
            support = Support(obs.flatten(1), place, some.action.flatten(1), self.data.discrete)
            self.samples[cond_steps, act_steps] = Sample(rows, starts, support)
        return self.samples[cond_steps, act_steps]

    def policy_value(self, policy: SavedPolicy) -> tuple[Estimate | None, Walk]:
        """The policy's value, if the log has rewards, and its way through the log."""
        steps = math.prod(policy.obs_shape[:-1]), policy.act_steps
        rows, starts, support = self.sample(*steps)
        torch.manual_seed(self.seed)
        rewarded = not self.data.about.get("no_rewards")
        log = self.windows(torch.arange(len(self.first)) if rewarded else rows, *steps)
        first_obs, rows = self.windows(starts, *steps).obs, rows if rewarded else torch.arange(len(rows))
        first_action, next_action = actions(policy, first_obs), actions(policy, log.next_obs)
        finite = first_action.isfinite().all() and next_action.isfinite().all()
        require(
            finite, f"{policy.name} gives NaN or infinite actions; check the log's units, or leave that policy out."
        )
        walk = support.walk(torch.cat([first_action, next_action[rows]]).flatten(1), log.discount[rows])
        if not rewarded:
            return None, walk

        pairs = self.pair(log.obs, log.action), self.pair(log.next_obs, next_action)
        problem = Problem(pairs[0], log.reward, log.discount, pairs[1], self.stretch)
        q, some = fit(problem, *self.limits, self.settings, policy.name), take(problem, rows)
        first = q(self.pair(first_obs, first_action))
        estimate = corrected(first, walk.visits * errors(q, some), some.stretch, self.limits, self.count)
        # Where the policy leaves the log Q only guesses, and anything may follow.
        guess = torch.cat([first, q(some.next_pair)], dim=1).mean(0)
        down, up = (float(walk.exits @ (guess - limit).abs()) for limit in self.limits)
        return estimate.widened(down, up, self.limits)._replace(unseen=(down + up) / 2), walk

    def earned(self, reward: Tensor) -> Tensor:
        """For each episode, the sum of these rows' rewards, discounted from its first step."""
        worth = self.settings.gamma ** self.age.double() * reward
        return torch.from_numpy(np.add.reduceat(worth.numpy(), self.starts.numpy()))

    def deviation(self) -> float:
        """Of the episodes' discounted returns. Where they are few, the later parts of long ones show it too."""
        between = float(self.earned(self.table.reward).std(correction=0))
        if len(self.starts) >= FEW_EPISODES:
            return between
        gamma, reward = self.settings.gamma, self.table.reward.double()
        age = self.age % math.ceil(3 / (1 - gamma))
        parts = torch.bincount((age == 0).cumsum(0) - 1, gamma ** age.double() * (reward - reward.mean()))
        return max(between, float(parts.square().mean().sqrt()))

    def logged_value(self) -> Estimate | None:
        """None if no row has a successor. However long an episode is, only its start counts, and that may be lucky."""
        found = self.earned_and_rest()
        if found is None or len(self.starts) >= FEW_EPISODES:
            return found
        luck = 2 * self.deviation() / math.sqrt(len(self.starts))
        return found.widened(luck, luck, self.limits)._replace(sampling=found.sampling + luck)

    def earned_and_rest(self) -> Estimate | None:
        """What the episodes earned, and by a fit what would have followed a cut-off."""
        torch.manual_seed(self.seed)
        rows, ends = torch.arange(len(self.first)), self.last[self.starts]
        known = (rows < self.last) | (self.table.terminated > 0)
        if self.data.returns is None or not known.any():
            return None
        earned, rest = self.earned(known * self.table.reward), self.earned(~known)
        if not rest.any():
            return corrected(earned.expand(2, -1), torch.zeros(len(rows)), self.stretch, self.limits, self.count)
        steps = self.windows(rows)
        pair = self.pair(steps.obs, steps.action)
        problem = Problem(pair, steps.reward, steps.discount, pair[torch.minimum(rows + 1, self.last)], self.stretch)
        problem = take(problem, rows[known])
        q = fit(problem, *self.limits, self.settings, "the log")
        visits = rest.mean() / (1 - problem.discount).sum()  # After a cut-off, any logged row may come.
        first = earned + rest * q(pair[ends])
        return corrected(first, visits * errors(q, problem), problem.stretch, self.limits, self.count)

    def haste(self) -> float:
        """What the discount takes from the payments at episodes' ends, which a policy could win by speed alone."""
        ended, reward = self.table.terminated > 0, self.table.reward
        payment = (reward - reward[~ended].mean().nan_to_num())[ended].abs()
        return float(((1 - self.settings.gamma ** self.age[ended]) * payment).sum() / len(self.starts))


@torch.no_grad()
def actions(policy: SavedPolicy, obs: Tensor) -> Tensor:
    """[rows, cond_steps, obs_dim] -> [rows, act_steps, act_dim]. A policy that samples gives one draw for each row."""
    batches = obs.reshape(-1, *policy.obs_shape).split(max(1, 2048 // getattr(policy.module, "candidates", 1)))
    chosen = [policy.module(batch) for batch in tqdm(batches, f"Asking {policy.name}", leave=False, disable=None)]
    return torch.cat(chosen).float().reshape(len(obs), policy.act_steps, policy.act_dim)
