"""Judge policies on a log without terminals, by playing them in a simulator that is learnt from it.

A policy plays the log's own stretches again, under the same weather and the same disturbances. So
most of the luck cancels in its gain over the log.
"""

import math
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from plainrl.evaluation.log import Log, Stretches, stretches
from plainrl.evaluation.simulator import MEMBERS, Played, Simulator
from plainrl.evaluation.support import MOST_OFF_LOG, Support
from plainrl.evaluation.verdict import Estimate, Interval, Row
from plainrl.runs.policies import SavedPolicy

FEWEST_ROWS = 200
MOST_MISFIT = 0.5  # In deviations of a column. A simulator that errs more in a replay has failed.


class Plant:
    def __init__(self, log: Log, steps: int | None) -> None:
        self.log = log
        self.support = Support(log)
        self.simulator = Simulator(log, steps)
        self.budget = min(len(log.sample()), 20_000)  # About how many rows are played.

        starts = log.starts if has_resets(log) else log.starts[:1]
        longest = min(math.ceil(self.budget / 10), 1000)
        cuts = torch.arange(0, log.size, longest)
        age = cuts - starts[torch.searchsorted(starts, cuts, right=True) - 1]
        starts = torch.cat([starts, cuts[age >= longest]]).sort().values
        self.stretches = self.choose(starts, starts.diff(append=torch.tensor([log.size])))
        self.noise = self.simulator.disturbances(self.stretches)
        self.misfit = self.replay_errors()
        self.failure = self.check()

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

    def choose(self, starts: Tensor, lengths: Tensor) -> Stretches:
        """As many of these stretches as the budget allows, at random and in time order."""
        count = math.ceil(self.budget / lengths.float().mean())
        chosen = torch.randperm(len(starts))[:count].sort().values
        return stretches(starts[chosen], lengths[chosen])

    def check(self) -> str:
        """Why the simulator cannot be trusted. It is empty if it can."""
        names = [*self.log.obs_names, "the reward"]
        if not self.misfit.max() <= MOST_MISFIT:
            return f"it gets {names[self.misfit.argmax()]} wrong in a replay of rows that it never saw"
        late = self.late_effects()
        if late.max() > max(0.01, 30 / len(self.stretches.rows)):  # Chance alone can give the second.
            memory = len(self.simulator.lags)
            return f"{names[late.argmax()]} reacts to actions more than {memory} steps later; log less often"
        return ""

    def late_effects(self) -> Tensor:
        """The share of each outcome's variance that follows an action's change after a long delay.

        The simulator would take such an effect for a disturbance, and no replay would show that.
        """
        rows = self.stretches.rows
        noise = self.simulator.unseen(self.noise, rows) / self.simulator.outcome(rows).std(0)
        spectrum = torch.fft.rfft(noise.T, 2 * len(rows))
        shares = []
        for change in self.log.action[rows].diff(dim=0).sign().T:
            by_delay = torch.fft.irfft(spectrum * torch.fft.rfft(change, 2 * len(rows)).conj())
            late = by_delay[:, 1 + len(self.simulator.lags) : len(rows) // 4].square().amax(1)
            shares.append(late / change.square().sum() / len(rows))
        return torch.stack(shares).nan_to_num(posinf=0).amax(0)

    def replay_errors(self) -> Tensor:
        """For each observation and the reward, how far a replay of the logged actions strays.

        Each block of the log is replayed twice by the member that never saw it, with random
        disturbances. Only what goes beyond the difference between the two is the simulator's fault.
        """
        log = self.log
        simulator = self.simulator
        starts = torch.arange(0, log.size, log.block_size)
        left = (log.starts + log.lengths)[log.episode_of(starts)] - starts
        blocks = self.choose(starts, left.clamp(max=log.block_size))
        rows = blocks.rows
        noise = simulator.unseen(simulator.disturbances(blocks), rows)
        # A block that starts within an episode first follows the log, to fill the memory.
        follows = blocks.age < log.age(rows - blocks.age).clamp(max=len(simulator.lags))
        replays = []
        for _ in range(2):
            shuffled = noise.where(follows[:, None], noise[torch.randperm(len(rows))])
            obs, _, reward = simulator.play(blocks, shuffled[None])
            replays.append(simulator.unseen(torch.dstack([obs, reward]), rows))
        real = torch.column_stack([log.obs[rows], log.reward[rows]])
        errors = torch.stack(replays) - real
        chance = (replays[0] - replays[1]).square().mean(0)
        misfit = (errors.square().mean((0, 1)) - chance).clamp(min=0).sqrt()
        return misfit / torch.cat([log.std, log.reward.std()[None]])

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
        if not off_log <= MOST_OFF_LOG:
            cause = self.support.main_cause(match, off)
            return Estimate(off_log, f"it leaves the log in {off_log:.0%} of its steps, {cause}"), None

        gains = played.reward - self.logged.reward
        gain = float(gains.mean())
        error = math.hypot(
            sampling_error(gains.mean(0)),
            4 * gains.mean(1).std(),  # The members share most of their rows, and so agree too well.
            (0.2 + self.misfit.max()) * gain,  # They also share their mistakes.
            1.25 * off_log * self.log.reward.std(),
        )
        value, _ = self.interval(self.value + gain, 0)
        low, high = self.interval(value, error)
        gain_interval = (low - self.value, high - self.value)
        value_interval = self.interval(value, math.hypot(error, self.luck))
        values = (self.value + gains.mean(1)).tolist()
        doubt = "it is too close to the log to tell them apart"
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
