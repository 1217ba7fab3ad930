"""Does a policy stay among the actions that a log shows in similar states? Only there can an estimate be trusted.

1. A small model predicts the logged action from the observation. What it cannot predict is the log's spread.
2. For each of some held-out rows, its nearest neighbours' actions are moved to that row's state along the model. So a
   target that follows a joint's angle is compared by its step, and a log with two ways to act keeps both.
3. An action is off the log if it lies further from those than 95% of the log's own held-out actions do.
4. The rows in which the state moves most are also judged by themselves: a log that mostly holds still would hide them.
5. So are target positions that lie further from the joint than any in the log: an operator's noise would hide them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from plainrl.randomness import own_randomness

OWN_SHARE = 0.05  # The log's own actions are off it this often, at most.
LIMIT = 0.10  # A policy that is off it more often is not trusted.
MOVING_ROWS, MOVING_LIMIT = 25, 0.6  # The same for those few, which are the hardest to predict.
LEAP_LIMIT = 0.03  # The same for steps longer than the log's, which the log itself never takes.
FEWEST_ROWS = 200
NEIGHBOURS = 64


class Verdict(NamedTuple):
    off_log: float | None  # The share of the logged states, that it is off in, by the measure that decides.
    trusted: bool
    reason: str


def linear_trend(obs: Tensor, action: Tensor) -> Tensor:
    """The least-squares slopes [obs_dim, act_dim] on standardised observations; 0 where rows are too few to tell."""
    if 10 * obs.shape[1] > len(obs):
        return torch.zeros(obs.shape[1], action.shape[1])
    x, y = (each.double() - each.double().mean(0) for each in (obs, action))
    return torch.linalg.solve(x.T @ x + 1e-6 * len(x) * torch.eye(x.shape[1]), x.T @ y).float()


def regress(obs: Tensor, target: Tensor, rows: slice) -> Tensor:
    """Learn a target of about unit size from some rows, and predict it for all."""
    net = nn.Sequential(
        nn.Linear(obs.shape[1], 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, target.shape[1])
    )
    x, y, optimizer = obs[rows], target[rows], torch.optim.Adam(net.parameters(), fused=True)
    steps = min(1500, len(x) // 4)  # More would learn a small log by heart.
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
            batch = torch.randint(len(x), (256,))
            optimizer.zero_grad()
            (net(x[batch]) - y[batch]).square().mean().backward()
            optimizer.step()
    return net(obs).detach()


class Support:
    """From rows of a log in random order: standardised observations, and actions, which are ids if `discrete`.

    `place` numbers the rows in time, with gaps between episodes. The first `held` rows are those to ask a policy about.
    `change` is what each row's step does to the standardised observation.
    """

    def __init__(self, obs: Tensor, action: Tensor, place: Tensor, change: Tensor, discrete: bool) -> None:
        self.discrete, self.held = discrete, min(1000, len(obs) // 4)
        held, pool = slice(self.held), slice(self.held, None)
        self.moving = (change[held] - change.median(0).values).norm(dim=1).topk(MOVING_ROWS).indices
        with own_randomness(0):
            features = self.fit_ids(obs, action, pool) if discrete else self.fit_values(obs, action, pool)
            gaps = torch.cdist(features[held], features[pool])
            gaps += 1e-3 * torch.rand_like(gaps)  # Else rows in one state share their neighbours, and any chance gap.
        # The moments just before and after a row share its operator's slips, and would make the spread seem small.
        gaps += 1e6 * ((place[held, None] - place[pool]).abs() <= 25)
        near = gaps.topk(NEIGHBOURS, largest=False).indices
        self.others = action[pool][near]  # [held, neighbours, size]
        if not discrete:
            self.others += self.usual[held, None] - self.usual[pool][near]
        # However rare in the log, it is no leap to be within half a spread, or 0.3 times as common as the commonest.
        own = self.distance(action[held]).quantile(1 - OWN_SHARE, interpolation="higher")
        self.reach = max(float(own), 0.7 if discrete else 0.5)
        self.lowest, self.highest = torch.tensor([-torch.inf, torch.inf])

    def limit_steps(self, position: Tensor, action: Tensor, is_target: list[bool]) -> None:
        low, high = (action - position).aminmax(dim=0)
        slack = torch.where(torch.tensor(is_target), 0.01 * (high - low) + 0.02 * self.spread, torch.inf)
        self.lowest, self.highest = position[: self.held] + low - slack, position[: self.held] + high + slack

    def fit_values(self, obs: Tensor, action: Tensor, pool: slice) -> Tensor:
        """Find the usual action and the spread around it. States are similar if they and their usual steps are."""
        trend = obs @ linear_trend(obs[pool], action[pool])
        size, center = torch.std_mean(action - trend, dim=0)
        low, high = action.aminmax(dim=0)
        finest = torch.where(high > low, 1e-3 * (high - low), 0.01 * high.abs().clamp(min=1.0))
        size = size.maximum(finest)
        step = size * regress(obs, (action - trend - center) / size, pool)
        self.usual = trend + center + step
        spread = (action - self.usual)[: self.held].square().mean(0).sqrt()
        self.spread = spread.maximum(finest).maximum(0.1 * size)  # A controller with no noise would leave none.
        return torch.cat([obs, step / self.spread], dim=1)

    def fit_ids(self, obs: Tensor, action: Tensor, pool: slice) -> Tensor:
        """States are similar if they and their ids' predicted shares are."""
        self.ids = [column.unique() for column in action.T]
        common = [ids[counts.argsort()[-256:]] for ids, counts in (c.unique(return_counts=True) for c in action.T)]
        one_hot = torch.cat([column[:, None] == ids for column, ids in zip(action.T, common, strict=True)], 1).float()
        return torch.cat([obs, 4 * regress(obs, one_hot, pool)], dim=1)

    def distance(self, chosen: Tensor) -> Tensor:
        """To the third nearest of the neighbours' actions, in spreads; for ids, how much rarer than their commonest."""
        if not self.discrete:
            return ((self.others - chosen[:, None]) / self.spread).norm(dim=-1).kthvalue(3, dim=1).values
        commonest = (self.others == self.others.mode(dim=1, keepdim=True).values).sum(1)
        rarity = 1 - (self.others == chosen[:, None]).sum(1) / commonest
        logged = torch.stack([torch.isin(column, ids) for column, ids in zip(chosen.T, self.ids, strict=True)], 1)
        return torch.where(logged, rarity, 2.0).amax(1)

    def judge(self, chosen: Tensor, names: list[str]) -> Verdict:
        """On a policy's actions in the held-out rows. `names` are those of one step's action columns."""
        off, rows = (self.distance(chosen) <= self.reach).logical_not().double(), torch.arange(self.held)
        share, limit, states = float(off.mean()), LIMIT, "the log's states"
        if round(share, 6) <= LIMIT:
            if (leaps := float(((chosen < self.lowest) | (chosen > self.highest)).any(1).double().mean())) > LEAP_LIMIT:
                reason = f"in {leaps:.0%} of {states} its target is a longer step than any there; see --relative-to"
                return Verdict(leaps, False, reason)
            if off[self.moving].mean() <= MOVING_LIMIT:
                return Verdict(share, True, f"its actions are like the logged ones in {1 - share:.0%} of {states}")
            rows, limit, states = self.moving, MOVING_LIMIT, "the states where the log moves most"
            share = float(off[rows].mean())
        reason = f"in {share:.0%} of {states} it acts unlike the log in similar ones (the limit is {limit:.0%})"
        if not self.discrete:
            size, column = ((chosen[rows] - self.usual[rows]) / self.spread).square().mean(0).sqrt().max(0)
            reason += f", most in {names[int(column) % len(names)]}, by {size:.1f} times the log's spread there"
        return Verdict(share, False, reason)
