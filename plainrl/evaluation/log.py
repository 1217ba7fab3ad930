"""A log, prepared once for all the policies that are judged on it.

An observation is always a history, [..., cond_steps, obs_dim], and an action a chunk,
[..., act_steps, act_dim], as in dql.py. For most policies both have one step.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainrl.data.dataset import Dataset, episode_starts
from plainrl.errors import require
from plainrl.evaluation.networks import least_squares
from plainrl.runs.policies import SavedPolicy


class Windows(NamedTuple):
    """Transitions from a history, by way of a chunk, to a later history. None leaves its episode."""

    obs: Tensor
    action: Tensor  # The last one is repeated beyond the episode's end.
    reward: Tensor  # The discounted sum.
    next_obs: Tensor
    discount: Tensor  # Of what follows.


class Stretches(NamedTuple):
    """Runs of consecutive rows of the log, one after another."""

    rows: Tensor
    age: Tensor  # The steps since the stretch began.
    left: Tensor  # The steps until it ends, including this one.


def stretches(starts: Tensor, lengths: Tensor) -> Stretches:
    owner = torch.repeat_interleave(lengths)
    age = torch.arange(len(owner)) - (lengths.cumsum(0) - lengths)[owner]
    return Stretches(starts[owner] + age, age, lengths[owner] - age)


class Log:
    """It shares the dataset's memory, and the fits take samples, so a large log is never copied."""

    def __init__(self, data: Dataset, seed: int) -> None:
        self.data = data
        self.seed = seed
        self.obs = torch.from_numpy(data.obs)
        self.action = torch.from_numpy(data.action)
        self.reward = torch.from_numpy(data.reward)
        self.next_obs = torch.from_numpy(data.next_obs)
        self.terminated = torch.from_numpy(data.terminated)
        self.size, self.obs_dim = data.obs.shape
        self.act_dim = data.action.shape[1]
        self.obs_names = data.about.get("obs_names") or numbered("observation", self.obs_dim)
        self.action_names = data.about.get("action_names") or numbered("action", self.act_dim)

        shuffled = data.returns is None  # Then each row is an episode of its own.
        self.starts = torch.from_numpy(episode_starts(data.terminated | data.truncated | shuffled))
        self.lengths = self.starts.diff(append=torch.tensor([self.size]))
        self.block_size = min(200, 1 + self.size // 20)  # Fits hold rows out in blocks.
        drawn = np.random.default_rng(seed).choice(self.size, min(self.size, 100_000), replace=False)
        self.drawn = torch.from_numpy(drawn)
        self.budget = min(len(self.sample()), 20_000)  # About how many rows a simulator plays.

        self.reward_range = np.array([data.reward.min(), data.reward.max()], float)
        self.low = torch.minimum(self.obs.amin(0), self.next_obs.amin(0))
        self.high = torch.maximum(self.obs.amax(0), self.next_obs.amax(0))
        rows = self.sample()
        obs = self.obs[rows]
        std, self.mean = torch.std_mean(obs, dim=0, correction=0)
        self.std = std.where(std > 1e-6 * self.mean.abs(), math.inf)  # Ignore constant columns.

        # An action counts by what the observation does not explain, so a target counts by its step.
        action = self.action[rows]
        self.levels = [column.unique() for column in action.T]
        self.switch = torch.tensor([data.discrete or 1 < len(each) <= 4 for each in self.levels])
        self.center = action.mean(0)
        enough_rows = len(obs) >= 10 * self.obs_dim
        obs = self.standardize(obs)
        self.slopes = least_squares(obs, action - self.center) * (~self.switch & enough_rows)
        self.span = action.amax(0) - action.amin(0)
        finest = torch.where(self.span > 0, 0.005 * self.span, 0.01 * self.center.abs().clamp(min=1))
        self.step_size = (action - obs @ self.slopes).std(0, correction=0).maximum(finest)

    def sample(self, cond_steps: int = 1) -> Tensor:
        """Rows in random order: all of a small log, and a few megabytes of a large one."""
        return self.drawn[: max(2000, 2_000_000 // (cond_steps * self.obs_dim))]

    def some_stretches(self, starts: Tensor, lengths: Tensor) -> Stretches:
        """As many of these as the budget allows, chosen at random and kept in time order."""
        count = math.ceil(self.budget / lengths.float().mean())
        chosen = torch.randperm(len(starts))[:count].sort().values
        return stretches(starts[chosen], lengths[chosen])

    def fold(self, rows: Tensor, members: int) -> Tensor:
        """For each row, the member of an ensemble that is fitted without it."""
        return rows // self.block_size % members

    def obs_range(self, margin: float) -> tuple[Tensor, Tensor]:
        """The logged range, widened on each side by this share of it."""
        return self.low.lerp(self.high, -margin), self.high.lerp(self.low, -margin)

    def standardize(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std

    def encode(self, obs: Tensor, action: Tensor) -> Tensor:
        """A chunk as one vector of about unit size. Ids are one-hot."""
        if self.data.discrete:
            one_hots = [action[..., i, None] == ids for i, ids in enumerate(self.levels)]
            return torch.cat(one_hots, dim=-1).flatten(-2).float()
        expected = self.center + self.standardize(obs[..., -1:, :]) @ self.slopes
        return ((action - expected) / self.step_size).flatten(-2)

    def features(self, obs: Tensor, action: Tensor) -> Tensor:
        """A history and a chunk as one input of a network."""
        return torch.cat([self.standardize(obs).flatten(-2), self.encode(obs, action)], dim=-1)

    def episode_of(self, rows: Tensor) -> Tensor:
        return torch.searchsorted(self.starts, rows, right=True) - 1

    def age(self, rows: Tensor) -> Tensor:
        return rows - self.starts[self.episode_of(rows)]

    def windows(self, rows: Tensor, cond_steps: int = 1, act_steps: int = 1, gamma: float = 1.0) -> Windows:
        episode = self.episode_of(rows)[:, None]
        first = self.starts[episode]
        last = first + self.lengths[episode] - 1
        offsets = torch.arange(act_steps)
        real = rows[:, None] + offsets <= last
        ahead = last.minimum(rows[:, None] + offsets)
        end = ahead[:, -1]
        back = torch.arange(1 - cond_steps, 1)
        obs = self.obs[first.maximum(rows[:, None] + back)]
        before_end = self.obs[first.maximum(end[:, None] + back[1:])]
        next_obs = torch.cat([before_end, self.next_obs[end, None]], dim=1)
        reward = (gamma**offsets * real * self.reward[ahead]).sum(1)
        discount = gamma ** real.sum(1) * ~self.terminated[end]
        return Windows(obs, self.action[ahead], reward, next_obs, discount)


def numbered(word: str, count: int) -> list[str]:
    return [f"{word} {number}" for number in range(count)]


def history_length(policy: SavedPolicy) -> int:
    return math.prod(policy.obs_shape[:-1])


def actions(policy: SavedPolicy, obs: Tensor) -> Tensor:
    """The policy's chunk for each history. A policy that samples gives one draw."""
    pieces = obs.reshape(-1, *policy.obs_shape).split(256)
    action = torch.cat([policy.module(piece) for piece in pieces]).float()
    problem = f"{policy.name} gives NaN or infinite actions"
    require(action.isfinite().all(), f"{problem}; check the log's units, or leave that policy out.")
    return action.reshape(*obs.shape[:-2], policy.act_steps, policy.act_dim)
