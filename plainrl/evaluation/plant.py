"""Judge policies on a log without terminals, by playing them in a simulator that is learnt from it.

A policy plays the log's own stretches again, under the same weather and the same disturbances. So
most of the luck cancels in its gain over the log.
"""

import math
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from plainrl.evaluation.log import Log
from plainrl.evaluation.simulator import MEMBERS, Played, Simulator
from plainrl.evaluation.simulator_checks import check
from plainrl.evaluation.support import MOST_OFF_LOG, Support
from plainrl.evaluation.verdict import WITHIN_ERROR, Estimate, Interval, Row
from plainrl.runs.policies import SavedPolicy

FEWEST_ROWS = 200


class Plant:
    def __init__(self, log: Log, steps: int | None) -> None:
        self.log = log
        self.support = Support(log)
        self.simulator = Simulator(log, steps)

        # A stretch is an episode, or a part of a long episode or recording.
        starts = log.starts if has_resets(log) else log.starts[:1]
        longest = min(math.ceil(log.budget / 10), 1000)
        cuts = torch.arange(0, log.size, longest)
        age = cuts - starts[torch.searchsorted(starts, cuts, right=True) - 1]
        starts = torch.cat([starts, cuts[age >= longest]]).sort().values
        self.stretches = log.some_stretches(starts, starts.diff(append=torch.tensor([log.size])))
        self.noise = self.simulator.disturbances(self.stretches)
        self.misfit, self.failure = check(self.simulator, self.stretches, self.noise)

        rows = self.stretches.rows[None]  # As if by one member.
        self.logged = Played(log.obs[rows], log.action[rows], log.reward[rows])
        self.value = float(log.reward.mean())
        self.luck = sampling_error(log.reward)

        length = int(self.stretches.left.max())
        trial = {"episodes": min(len(starts), 100), "time_limit": length, "return": length * self.value}
        self.own: Row = {"method": "simulator", "value": self.value, "trial": trial}
        self.own["value_interval"] = self.interval(self.value, self.luck)
        self.own["uninfluenced"] = list(compress(log.obs_names, ~self.simulator.influenced))
        self.own |= self.columns(self.logged)

    def estimate(self, policy: SavedPolicy) -> tuple[Estimate, Played | None]:
        """Also what the policy would have done, if the simulator can be trusted with that."""
        torch.manual_seed(self.log.seed)
        played = self.simulator.play(self.stretches, self.noise, policy)
        member = torch.randint(MEMBERS, (2000,))
        row = torch.randint(len(self.stretches.rows), (2000,))
        obs = played.obs[member, row, None]
        match = self.support.match(self.stretches.rows[row], obs, played.action[member, row, None])
        off = 1 - match.weights.sum(1)
        off_log = float(off.mean())
        if self.failure:
            return Estimate(off_log, f"the simulator fails its check: {self.failure}"), None
        leaving = f"it leaves the log in {off_log:.0%} of its steps, {self.support.main_cause(match, off)}"
        if not off_log <= MOST_OFF_LOG:
            return Estimate(off_log, leaving), None

        gains = played.reward - self.logged.reward
        gain = float(gains.mean())
        unknown = (0.001 + 1.25 * off_log) * self.log.reward.std()
        error = math.hypot(
            unknown,
            sampling_error(gains.mean(0)),
            4 * gains.mean(1).std(),  # The members share most of their rows, and so agree too well.
            (0.2 + self.misfit) * gain,  # They also share their mistakes.
        )
        value, _ = self.interval(self.value + gain, 0)
        low, high = self.interval(value, error)
        gain_interval = (low - self.value, high - self.value)
        value_interval = self.interval(value, math.hypot(error, self.luck))
        values = (self.value + gains.mean(1)).tolist()
        doubt = leaving if off_log > 0.01 and unknown > 0.7 * error else WITHIN_ERROR
        return Estimate(off_log, doubt, gain_interval, value, value_interval, values), played

    def interval(self, value: float, error: float) -> Interval:
        """A mean reward cannot lie outside the range of the rewards."""
        low, high = np.clip([value - error, value + error], *self.log.reward_range).tolist()
        return low, high

    def columns(self, played: Played) -> Row:
        """The mean of each observation and action, and the range that has 98% of its values."""
        observations = summary(self.log.obs_names, played.obs)
        return {"observations": observations, "actions": summary(self.log.action_names, played.action)}


def has_resets(log: Log) -> bool:
    """Whether the episodes start afresh, and are not one recording with gaps in it."""
    starts = log.starts[1:10_000]
    jumps = (log.obs[starts] - log.next_obs[starts - 1]).abs() / log.std
    return len(starts) > 0 and bool(jumps.median(0).values.max() > 0.7)


def sampling_error(values: Tensor) -> float:
    """Half of a 95% interval of the mean. Neighbouring values are alike, so it counts ten parts."""
    means = torch.stack([part.mean() for part in values.tensor_split(10)])
    return 2.26 * float(means.std()) / math.sqrt(10)


def summary(names: list[str], values: Tensor) -> Row:
    columns = values.flatten(0, 1).T
    ends = torch.tensor([0.01, 0.99])
    return {
        name: {"mean": float(column.mean()), "range": column.quantile(ends).tolist()}
        for name, column in zip(names, columns, strict=True)
    }
