"""Did the log ever do what a policy does? This is the one measure of leaving the log.

1. A small network predicts the logged action. What it cannot predict is the log's spread.
2. The policy's action is compared with those in the most similar logged states, each less its
   prediction. So a target position is compared by its step, and a log with two ways to act keeps
   both. Ids and switches must match as they are.
3. The policy is off the log where the nearest of those actions are further away than the log's own
   are from each other, or where an observation is outside its logged range.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from plainrl.evaluation.log import Log
from plainrl.evaluation.networks import Ensemble, minimize

ROWS = 10_000  # Of the log, to compare with.
NEIGHBOURS = 64  # The similar states that are looked at.
WAYS = 4  # How many of their actions must be like the policy's.
MOST_OFF_LOG = 0.2  # A policy that leaves the log more often gets no value.
MOMENT = 25  # Rows of an episode that lie within so many steps do not vouch for each other.


class Match(NamedTuple):
    """For each of a policy's actions."""

    ways: Tensor  # [n, WAYS], the places in Support.rows of the most similar logged actions.
    weights: Tensor  # [n, WAYS]. They add up to 1 on the log, and to 0 far from it.
    cause: Tensor  # [n], the column that is most to blame, counting the actions and then the observations.


class Support:
    def __init__(self, log: Log, cond_steps: int = 1, act_steps: int = 1) -> None:
        self.log = log
        self.rows = log.sample(cond_steps)[:ROWS]
        obs, action, *_ = log.windows(self.rows, cond_steps, act_steps)
        inputs = log.standardize(obs).flatten(1)
        target = log.encode(obs, action)
        self.net = Ensemble(1, inputs.shape[1], 64, 64, target.shape[1])

        def loss() -> Tensor:
            batch = torch.randint(len(obs), (256,))
            return (self.net(inputs[batch]) - target[batch]).square().mean()

        # More updates would learn a small log by heart.
        minimize(self.net, loss, min(1500, len(obs) // 5), 0.02, "the logged actions")
        errors = self.net(inputs)[0] - target
        self.spread = errors.square().mean(0).sqrt().clamp(min=0.1)
        self.switch = log.switch.repeat(act_steps)
        self.states, self.unusual = self.describe(obs, action)
        self.places = self.place(self.rows)
        ids = len(action.unique(dim=0)) if log.data.discrete else 0
        self.count = max(NEIGHBOURS, min(12 * ids, 512))

        _, distance, _ = self.nearest(self.rows[:1000], obs[:1000], action[:1000])
        self.reach = distance[:, -1].nan_to_num(posinf=0).quantile(0.99).clamp(min=0.5)

    def place(self, rows: Tensor) -> Tensor:
        """The rows' numbers, with a gap between episodes."""
        return rows + 2 * MOMENT * self.log.episode_of(rows)

    def describe(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The features by which states are similar, and how the action differs from the usual one."""
        log = self.log
        inputs = log.standardize(obs).flatten(1)
        usual = self.net(inputs)[0]
        # Without the jitter, rows in one state would share their neighbours, and any chance gap among them.
        states = torch.cat([inputs, usual / self.spread, 0.03 * torch.randn(len(obs), 2)], dim=1)
        if log.data.discrete:
            return states, action.flatten(1)
        unusual = (log.encode(obs, action) - usual) / self.spread
        return states, torch.where(self.switch, (10 * action / log.span).flatten(1), unusual)

    def nearest(self, rows: Tensor, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ways, their distances in spreads, and the column that differs most."""
        ways = torch.zeros(len(rows), min(WAYS, len(self.rows)), dtype=torch.long)
        distances = torch.zeros(ways.shape)
        columns = torch.zeros_like(rows)
        for some in torch.arange(len(rows)).split(100):
            states, unusual = self.describe(obs[some], action[some])
            apart = torch.cdist(states, self.states)
            # The moments around a row share its operator's slips, and a policy may know it by heart.
            steps_apart = self.place(rows[some])[:, None] - self.places
            apart.masked_fill_(steps_apart.abs_() <= MOMENT, torch.inf)
            apart, near = apart.topk(min(self.count, len(self.rows)), largest=False)
            gaps = (self.unusual[near] - unusual[:, None]).abs()
            gaps.masked_fill_(self.switch & (gaps >= 1), torch.inf)
            distance = gaps.norm(dim=-1).where(apart.isfinite(), torch.inf)
            order = distance.argsort(stable=True)[:, :WAYS]  # Ties go to the nearer states.
            ways[some] = near.gather(1, order)
            distances[some] = distance.gather(1, order)
            columns[some] = gaps[torch.arange(len(some)), order[:, -1]].argmax(1)
        return ways, distances, columns

    def match(self, rows: Tensor, obs: Tensor, action: Tensor) -> Match:
        """`rows` are the logged moments at which these actions are taken."""
        log = self.log
        ways, distance, column = self.nearest(rows, obs, action)
        weights = (3 - 2 * distance / self.reach).clamp(0, 1) / WAYS  # Half as far again is wholly off.
        latest = obs[:, -1]
        outside, obs_column = (latest != latest.clamp(*log.obs_range(margin=0.03))).max(1)
        cause = torch.where(outside, log.act_dim + obs_column, column % log.act_dim)
        return Match(ways, weights * ~outside[:, None], cause)

    def main_cause(self, match: Match, off: Tensor) -> str:
        """For a message. `off` is how much each of the matched actions counts as leaving the log."""
        causes = [f"mostly by its choice of {name}" for name in self.log.action_names]
        causes += [f"mostly by taking {name} out of its logged range" for name in self.log.obs_names]
        return causes[torch.bincount(match.cause, off).argmax()]
