"""A log, as the estimates and the verdict ask about it.

For a policy with chunks or a history, an action is a chunk and an observation a history, as in dql.py.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from plainrl.data.dataset import Dataset, episode_rows, obs_statistics, tracked_columns
from plainrl.errors import check_memory
from plainrl.evaluation.fqe import Problem, Settings, fit, take
from plainrl.evaluation.verdict import FEWEST_ROWS, Support, Verdict, linear_trend
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy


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
    real: Tensor  # The same shape: false for those repeats
    reward: Tensor  # [rows], the discounted sum
    next_obs: Tensor  # [rows, cond_steps, obs_dim]
    discount: Tensor  # [rows], of what follows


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
        self.center, self.radius = (high + low) / 2, torch.where(high > low, (high - low) / 2, 1.0)
        self.ids = [column.unique() for column in self.table.action.T] if data.discrete else []
        self.supports: dict[tuple[int, int], tuple[Support, Tensor]] = {}  # By the steps in a history and a chunk.

        # Where an action all but follows from the observation, as a target from an angle, Q sees only the difference.
        every = 1 + len(data.obs) // 20_000
        obs, action = self.standardize(self.table.obs[::every]), self.table.action[::every]
        slopes = linear_trend(obs, action)
        follows = 16 * (action - obs @ slopes).var(0, correction=0) < action.var(0, correction=0)
        self.slopes = slopes * (follows & (not data.discrete))
        low, high = (self.table.action - self.standardize(self.table.obs) @ self.slopes).aminmax(dim=0)
        self.step_center, self.step_radius = (high + low) / 2, ((high - low) / 2).maximum(0.01 * self.radius)
        self.step_radius = torch.where(follows, self.step_radius, self.radius)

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
        return Windows(obs, action, real[..., None].expand_as(action), reward, next_obs, discount)

    def policy_value(self, policy: SavedPolicy) -> tuple[np.ndarray, float]:
        """The policy's value for each seed, and how far it strays from the logged actions."""
        torch.manual_seed(self.seed)
        steps = math.prod(policy.obs_shape[:-1]), policy.act_steps
        all_rows = self.windows(torch.arange(len(self.first)), *steps)
        starts, sample = take(all_rows, self.starts), take(all_rows, torch.randperm(len(self.first))[:4096])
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
            if steps not in self.supports:
                self.supports[steps] = self.support(*steps)
        support, obs = self.supports[steps]
        with own_randomness(self.seed):
            chosen = actions(policy, obs).flatten(1)
        names = self.data.about.get("action_names") or [f"action {i}" for i in range(policy.act_dim)]
        return support.judge(chosen, names)

    def support(self, cond_steps: int, act_steps: int) -> tuple[Support, Tensor]:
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
        return fit(take(problem, known), pair[self.starts], self.settings, "the log")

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
    return torch.cat(chosen).float().reshape(len(obs), policy.act_steps, policy.act_dim)
