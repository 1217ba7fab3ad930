"""Judge policies on a log with terminals, by the discounted return of an episode.

The policy is followed through the logged rows: from each state by the most similar logged actions,
to the states that those led to. For any Q, the policy's value is Q in the first states plus the
discounted sum of Q's errors on that way (Jiang and Li, "Doubly Robust Off-policy Value Evaluation
for Reinforcement Learning", arXiv:1511.03722). The way is known only roughly, so that sum also
counts as a standard error. Where the policy leaves the log, anything may follow.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainrl.evaluation.fqe import Problem, Settings, fit
from plainrl.evaluation.log import Log, actions, history_length, stretches
from plainrl.evaluation.support import MOST_OFF_LOG, Match, Support
from plainrl.evaluation.verdict import WITHIN_ERROR, Estimate, Interval, Row
from plainrl.runs.policies import SavedPolicy

MOST_STEPS = 20  # In longer episodes, small errors in continuous actions add up, and Q overrates the policy.


class Walk(NamedTuple):
    """Discounted counts for one episode. Its states are some first ones, then each row's next one."""

    visits: Tensor  # Of each row.
    exits: Tensor  # In each state, of leaving the log.
    stops: Tensor  # In each state, of being cut off.
    survivors: Tensor  # In each state, of outlasting every logged episode.


class Episodes:
    def __init__(self, log: Log, settings: Settings) -> None:
        self.log = log
        self.settings = settings
        self.supports: dict[tuple[int, int], Support] = {}  # By the steps of a history and a chunk.
        self.starts = log.starts[torch.randperm(len(log.starts))[:2000]]
        ends = log.starts + log.lengths - 1
        ended = log.terminated[ends]
        self.cut_lengths = log.lengths[~ended]
        self.longest = int(log.lengths.max())
        time_limit = self.longest if self.longest in self.cut_lengths else None

        # An episode's last reward may be a prize, which cannot be earned in every step.
        steady = log.reward.index_fill(0, ends, 0)
        self.q_limits = self.return_range(steady, math.inf)
        self.limits = self.return_range(steady, time_limit or math.inf)

        earned = torch.cat([*map(self.returns, log.starts.split(100), log.lengths.split(100))])
        value = float(earned.mean())
        error = 2 * earned.std(correction=0) / len(earned) ** 0.5
        self.own: Row = {"method": "fqe", "value": value, "value_interval": self.interval(value, error)}
        mean_return = float(log.reward.sum()) / len(earned)
        self.own["trial"] = {"episodes": 100, "time_limit": time_limit, "return": mean_return}

        # A policy could win what the discount takes from the prizes by speed alone.
        usual = steady.sum() / max(log.size - len(ends), 1)
        prizes = (log.reward[ends] - usual).abs() * ended
        self.haste = float((prizes * (1 - settings.gamma ** (log.lengths - 1))).mean())

    def returns(self, starts: Tensor, lengths: Tensor) -> Tensor:
        """The discounted returns of some logged episodes."""
        rows, age, _ = stretches(starts, lengths)
        return torch.segment_reduce(self.settings.gamma**age * self.log.reward[rows], "sum", lengths=lengths)

    def return_range(self, steady: Tensor, steps: float) -> Interval:
        """What an episode of at most so many steps can return. An end that the log lacks may pay 0."""
        gamma = self.settings.gamma
        weight = gamma ** (steps - 1)
        last = self.log.reward_range
        longest = np.array(steady.aminmax()) * (1 - weight) / (1 - gamma) + weight * last
        returns = [0.0, *last.tolist(), *longest.tolist()]
        return min(returns), max(returns)

    def interval(self, value: float, error: Tensor | float, down: float = 0, up: float = 0) -> Interval:
        """An outcome that none of n episodes shows may still have a chance of 3 / n."""
        low, high = self.limits
        rare = 3 / len(self.log.starts)
        down += math.hypot(error, rare * (value - low))
        up += math.hypot(error, rare * (high - value))
        return max(value - down, low), min(value + up, high)

    def walk(self, match: Match, discount: Tensor, act_steps: int) -> Walk:
        """At each step, the policy is cut off as often as the logged episodes were."""
        starts = len(self.starts)
        here = torch.cat([torch.full((starts,), 1 / starts), torch.zeros_like(discount)]).double()
        visits = torch.zeros_like(discount)
        arrivals = torch.zeros_like(here)
        stops = torch.zeros_like(here)
        age = 0
        while here.sum() > 1e-3 and age < self.longest:
            flow = here[:, None] * match.weights
            taken = torch.bincount(match.ways.flatten(), flow.flatten(), len(discount))
            arrivals += here
            visits += taken
            here = torch.cat([torch.zeros(starts), taken * discount])
            cut = ((age < self.cut_lengths) & (self.cut_lengths <= age + act_steps)).sum()
            age += act_steps
            stopped = here * cut / (cut + (self.log.lengths > age).sum()).clamp(min=1)
            stops += stopped
            here -= stopped
        return Walk(visits, arrivals * (1 - match.weights.sum(1)), stops, here)

    def estimate(self, policy: SavedPolicy, obstacle: str) -> Estimate:
        """`obstacle` says why this log allows no estimate, or is empty."""
        log = self.log
        shape = (history_length(policy), policy.act_steps)
        if shape not in self.supports:
            torch.manual_seed(log.seed)
            self.supports[shape] = Support(log, *shape)
        support = self.supports[shape]
        torch.manual_seed(log.seed)
        count = len(support.rows)  # They are the first of these rows.
        rows = support.rows if obstacle else log.sample(shape[0])
        obs, action, reward, next_obs, discount = log.windows(rows, *shape, self.settings.gamma)
        states = torch.cat([log.windows(self.starts, *shape).obs, next_obs])
        chosen = actions(policy, states)
        moments = torch.cat([self.starts, support.rows])
        match = support.match(moments, states[: len(moments)], chosen[: len(moments)])
        visits, exits, stops, survivors = self.walk(match, discount[:count], policy.act_steps)
        cause = support.main_cause(match, exits)
        if survivors.sum() > exits.sum():
            cause = "mostly by lasting longer than any logged one"
        exits += survivors
        off_log = float(exits.sum().clamp(0, 1))
        leaving = f"it leaves the log in {off_log:.0%} of its episodes, {cause}"
        if obstacle:
            return Estimate(off_log, f"{obstacle}, and {leaving}" if off_log > MOST_OFF_LOG else obstacle)

        starts = len(self.starts)
        pairs = log.features(obs, action)
        chosen_pairs = log.features(states, chosen)
        fold = log.fold(rows, self.settings.members)
        q = fit(Problem(pairs, reward, discount, chosen_pairs[starts:]), fold, self.q_limits, self.settings)
        guesses = q(chosen_pairs[: len(moments)])
        errors = reward[:count] + discount[:count] * guesses[:, starts:] - q(pairs[:count])
        errors = visits * errors[fold[:count], torch.arange(count)]
        guess = guesses.mean(0)
        correction = errors.sum() - stops @ guess  # Q goes on after a cut-off, and an episode does not.
        values = (guesses[:, :starts].mean(1) + correction).clamp(*self.limits)
        value = float(values.mean())

        by_block = torch.bincount(support.rows // log.block_size, errors)
        sampling = 2 * math.hypot(by_block.norm(), guess[:starts].std(correction=0) / starts**0.5)
        fitting = 2 * math.hypot(values.std(), correction)
        down, up = (float(exits @ (guess - limit).abs()) for limit in self.q_limits)
        low, high = self.interval(value, math.hypot(sampling, fitting), down, up)
        log_low, log_high = self.own["value_interval"]
        if low > log_high and self.longest > MOST_STEPS and not log.data.discrete:
            return Estimate(off_log, "the log cannot show whether it stalls or drifts over a long episode")
        if low > log_high or high < log_low:
            doubt = "speed alone could explain its gain, since later rewards count less; raise --fqe.gamma"
        elif off_log > MOST_OFF_LOG or down + up > max(sampling, fitting):
            doubt = leaving
        else:
            doubt = WITHIN_ERROR
        gain = (low - log_high - self.haste, high - log_low + self.haste)
        if off_log > MOST_OFF_LOG:  # The interval allows for that, but the value is only a guess.
            return Estimate(off_log, doubt, gain, None, (low, high))
        return Estimate(off_log, doubt, gain, value, (low, high), values.tolist())
