"""Where would a policy go among a log's rows, and where would it leave them?

1. A small model predicts the logged action from the observation. What it cannot predict is the log's spread.
2. In each state, its nearest neighbours' actions are moved to that state along the model. So a target that follows a
   joint's angle is compared by its step, and a log with two ways to act keeps both. Ids and switches stay as they are.
3. The policy goes on by way of the neighbours whose actions are nearest to its own, and from the states that they led
   to. Where those actions lie further from it than the log's own ever do from each other, it leaves the log.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

NEIGHBOURS, WAYS = 64, 4  # The similar states that are looked at, and how many of their actions a policy goes on by.
MOMENT = 25  # Rows of an episode that lie within so many steps do not vouch for each other.
OWN_ROWS = 1000  # The rows that show how far the log's own actions lie from their neighbours'.


class Walk(NamedTuple):
    """Discounted counts, for one episode."""

    visits: Tensor  # [rows], of each row
    exits: Tensor  # [starts + rows], of leaving the log in a first state, or in a row's next one
    column: int  # The action value that is most often the reason.


def linear_trend(obs: Tensor, action: Tensor) -> Tensor:
    """The least-squares slopes [obs_dim, act_dim] on standardised observations; 0 where rows are too few to tell."""
    if 10 * obs.shape[1] > len(obs):
        return torch.zeros(obs.shape[1], action.shape[1])
    x, y = (each.double() - each.double().mean(0) for each in (obs, action))
    return torch.linalg.solve(x.T @ x + 1e-6 * len(x) * torch.eye(x.shape[1]), x.T @ y).float()


def regress(obs: Tensor, target: Tensor) -> Tensor:
    """Learn a target of about unit size, which the first rows have, and predict it for all."""
    net = nn.Sequential(
        nn.Linear(obs.shape[1], 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, target.shape[1])
    )
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    steps = min(1500, len(target) // 5)  # More would learn a small log by heart.
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
            batch = torch.randint(len(target), (256,))
            optimizer.zero_grad()
            (net(obs[batch]) - target[batch]).square().mean().backward()
            optimizer.step()
    return net(obs).detach()


class Support:
    """From rows of a log in random order, with their actions, which are ids if `discrete`.

    `obs` is standardised, and holds the rows' states, then some first states, then the rows' next states. `place`
    numbers all those in time, with gaps between episodes.
    """

    def __init__(self, obs: Tensor, place: Tensor, action: Tensor, discrete: bool) -> None:
        self.discrete, rows = discrete, len(action)
        features, usual = self.fit_ids(obs, action) if discrete else self.fit_values(obs, action)
        own = min(rows, OWN_ROWS)
        asked = torch.cat([torch.arange(own), torch.arange(rows, len(obs))])
        ids = len(action.unique(dim=0)) if discrete else 0
        count = max(NEIGHBOURS, min(12 * ids, 512))
        # Without the jitter, rows in one state would share their neighbours, and any chance gap among those.
        features = torch.cat([features, 0.03 * torch.randn(len(obs), 2)], dim=1)
        pieces = (torch.cdist(some, features[:rows]) for some in features[asked].split(500))
        near = torch.cat([gaps.topk(min(rows, count + 2 * MOMENT + 1), largest=False).indices for gaps in pieces])
        # The moments around a row share its operator's slips, and a policy may know the row itself by heart.
        real, order = ((place[asked, None] - place[near]).abs() > MOMENT).sort(descending=True, stable=True)
        self.near, self.real, self.usual = near.gather(1, order[:, :count]), real[:, :count], usual[asked]
        self.unusual, self.asked = action - usual[:rows], torch.arange(own, len(asked))
        reach = self.nearest(torch.arange(own), action[:own])[1][:, -1].nan_to_num(posinf=0).quantile(0.99)
        self.reach = 0.5 if discrete else max(float(reach), 0.5)  # In spreads. Unequal ids are at least 1 apart.

    def fit_values(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The features by which states are similar, and the usual action in each. Also finds the spread around it."""
        rows, (low, high) = len(action), action.aminmax(dim=0)
        trend = obs @ linear_trend(obs[:rows], action)
        size, center = torch.std_mean(action - trend[:rows], dim=0, correction=0)
        finest = torch.where(high > low, 1e-3 * (high - low), 0.01 * high.abs().clamp(min=1.0))
        size = size.maximum(finest)
        step = size * regress(obs, (action - trend[:rows] - center) / size)
        usual = trend + center + step
        spread = (action - usual[:rows]).square().mean(0).sqrt()
        spread = spread.maximum(finest).maximum(0.1 * size)  # A controller with no noise would leave none.
        switch = torch.tensor([1 < len(column.unique()) <= 4 for column in action.T])  # Nothing between was tried.
        self.spread = torch.where(switch, 0.1 * (high - low), spread)
        return torch.cat([obs, step / spread], dim=1), usual * ~switch

    def fit_ids(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """States are similar if they and their ids' predicted shares are."""
        common = [ids[counts.argsort()[-256:]] for ids, counts in (c.unique(return_counts=True) for c in action.T)]
        one_hot = torch.cat([column[:, None] == ids for column, ids in zip(action.T, common, strict=True)], 1).float()
        self.spread = torch.ones(action.shape[1])
        return torch.cat([obs, 4 * regress(obs, one_hot)], dim=1), torch.zeros(len(obs), action.shape[1])

    def nearest(self, states: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The neighbours whose actions are most like those chosen, how far in spreads, and most in which column."""
        near = self.near[states]
        gaps = (self.unusual[near] - (chosen - self.usual[states])[:, None]) / self.spread
        distance = gaps.norm(dim=-1).nan_to_num(torch.inf).masked_fill(~self.real[states], torch.inf)
        distance, ways = (each[:, :WAYS] for each in distance.sort(dim=1, stable=True))  # Ties go to nearer states.
        return near.gather(1, ways), distance, gaps[torch.arange(len(gaps)), ways[:, -1]].abs().argmax(1)

    def walk(self, chosen: Tensor, discount: Tensor) -> Walk:
        """Follow the policy that chooses these actions in the first states and in the rows' next states."""
        pieces = map(self.nearest, self.asked.split(500), chosen.split(500))
        ways, distance, columns = (torch.cat(each).numpy() for each in zip(*pieces, strict=True))
        stays = (3 - 2 * distance.astype(float) / self.reach).clip(0, 1) / WAYS  # Half as far again is wholly off.
        rows, starts = len(discount), len(chosen) - len(discount)
        here = np.append(np.full(starts, 1 / starts), np.zeros(rows))
        arrivals, visits = np.zeros_like(here), np.zeros(rows)
        while here.sum() > 1e-3:
            taken = np.bincount(ways.ravel(), (here[:, None] * stays).ravel(), rows)
            arrivals, visits = arrivals + here, visits + taken
            here = np.append(np.zeros(starts), taken * discount.numpy())
        exits = arrivals * (1 - stays.sum(1))
        return Walk(torch.from_numpy(visits), torch.from_numpy(exits), int(np.bincount(columns, exits).argmax()))
