"""An ensemble of simulators that is learnt from a log, and in which a policy can be played.

A step's outcome is the change in each observation, and the reward. A linear fit explains what it
can of the outcome, and a network the rest. A second linear fit adds what the steps before say:
without it, a noisy sensor makes a slow plant look as if it soon forgot what was done to it. That
fit also gets products, such as a flow times a temperature, which a network gets wrong.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from plainrl.evaluation.log import Log, Stretches, actions, history_length
from plainrl.evaluation.networks import Ensemble, batches, least_squares, minimize
from plainrl.runs.policies import SavedPolicy

MEMBERS = 5  # Each is fitted without one fifth of the log.


class Played(NamedTuple):
    """What happened in the rows of some stretches, as [members, rows, ...]."""

    obs: Tensor
    action: Tensor
    reward: Tensor


class Simulator:
    def __init__(self, log: Log, steps: int | None) -> None:
        self.log = log
        rows = log.sample()
        inputs = log.features(log.obs[rows, None], log.action[rows, None])
        outcome = self.outcome(rows)
        self.center = outcome.mean(0)
        self.linear = least_squares(inputs, outcome - self.center)
        rest = outcome - self.center - inputs @ self.linear
        self.scale = rest.std(0).clamp(min=1e-12)
        self.net = Ensemble(MEMBERS, inputs.shape[1], 64, 64, 64, rest.shape[1])
        draw = batches(log.fold(rows, MEMBERS), MEMBERS, 256)

        def loss() -> Tensor:
            batch = draw()
            errors = self.net(inputs[batch]) - rest[batch] / self.scale
            return errors.norm(dim=1).mean()  # Not squared, so a noisy column hides no exact one.

        steps = steps or min(max(len(rows) // 2, 300), 4000)
        minimize(self.net, loss, steps, 0.01, "the simulator")
        self.scale = self.earned_scale(rows[:10_000], inputs[:10_000], rest[:10_000])
        self.fit_memory(log.sample(cond_steps=8), inputs.shape[1])

    def earned_scale(self, rows: Tensor, inputs: Tensor, rest: Tensor) -> Tensor:
        """A network learns the noise too, so it counts only as far as it helps on unseen rows."""
        guess = self.unseen(self.net(inputs), rows)
        best = (guess * rest).sum(0) / guess.square().sum(0)
        return best.clamp(min=0).minimum(self.scale)

    def fit_memory(self, rows: Tensor, width: int) -> None:
        """The memory is this step, the last, and the means of the 2, 4, 8 and 16 before those."""
        log = self.log
        spans = min(1 + len(rows) // (50 * width), 6)
        self.lags = torch.arange(2 ** (spans - 1))
        in_span = (self.lags + 1).log2().ceil() == torch.arange(spans)[:, None]
        self.averages = in_span / in_span.sum(1, keepdim=True)
        self.pairs = torch.triu_indices(width, width)
        if self.pairs.shape[1] > min(len(rows) // 50, 150):  # Too many to learn.
            self.pairs = self.pairs[:, :0]

        memory = self.recall(log.obs, log.action, rows, log.age(rows))
        terms = self.terms(memory)
        self.correction = torch.zeros(MEMBERS, terms.shape[1], len(self.center))
        rest = self.outcome(rows) - self.predict(memory)
        without, error_without = self.fit_members(rows, memory.flatten(1), rest)
        self.correction, error = self.fit_members(rows, terms, rest)
        useless = error >= error_without  # In these columns the products would only add noise.
        self.correction[..., useless] = 0
        self.correction[:, : spans * width, useless] = without[..., useless]
        self.influenced = self.find_influenced(rows[:10_000], memory[:10_000])

    def fit_members(self, rows: Tensor, terms: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's linear weights, and each column's squared error on unseen rows."""
        weights = []
        for member in range(MEMBERS):
            seen = self.log.fold(rows, MEMBERS) != member
            weights.append(least_squares(terms[seen], rest[member, seen]))
        errors = self.unseen(terms @ torch.stack(weights) - rest, rows)
        return torch.stack(weights), errors.square().mean(0)

    def find_influenced(self, rows: Tensor, memory: Tensor) -> Tensor:
        """Which observations the actions move, directly or through others. The weather is not one.

        An observation is moved if its predictions get clearly worse when the actions, and what they
        are known to move, are swapped with those of a row that is otherwise alike. With an unlike
        row, a set-point that follows a schedule would seem to move the clock.
        """
        outcome = self.outcome(rows)
        usual = self.unseen(self.predict(memory) - outcome, rows).square()
        moved = torch.arange(memory.shape[-1]) >= self.log.obs_dim
        influenced = moved[: self.log.obs_dim]  # A view, so what is found joins `moved`.
        while True:
            others = (memory * ~moved).flatten(1)
            explained = others @ least_squares(others, memory.flatten(1))
            own = moved * (memory - explained.view_as(memory))
            swapped = self.predict(memory - own + own[twins(rows, others)])
            harm = self.unseen(swapped - outcome, rows).square() - usual
            matters = harm.mean(0) > 1e-3 * outcome.var(0)
            score = harm.mean(0) / harm.std(0) * len(rows) ** 0.5
            score = score.where(matters, 0)[:-1].masked_fill(influenced, 0)
            if not score.max() > 5:
                return influenced
            influenced |= score > score.max() / 2  # The others are tried again, with closer twins.

    def outcome(self, rows: Tensor) -> Tensor:
        log = self.log
        return torch.column_stack([log.next_obs[rows] - log.obs[rows], log.reward[rows]])

    def unseen(self, values: Tensor, rows: Tensor) -> Tensor:
        """From [members, rows, ...], each row's value by the member that never saw it."""
        return values[self.log.fold(rows, MEMBERS), torch.arange(len(rows))]

    def recall(self, obs: Tensor, action: Tensor, now: Tensor, age: Tensor) -> Tensor:
        """The memory [..., now, spans, features] at some rows, each of which has `age` before it."""
        past = now[:, None] - self.lags.minimum(age[:, None])
        features = self.log.features(obs[..., past, None, :], action[..., past, None, :])
        features[..., self.lags > age[:, None], self.log.obs_dim :] = 0  # No action before the start.
        return self.averages @ features

    def terms(self, memory: Tensor) -> Tensor:
        """The second fit's inputs: the memory, this step's features multiplied in pairs, and 1."""
        inputs = memory[..., 0, :]
        products = inputs[..., self.pairs[0]] * inputs[..., self.pairs[1]]
        return torch.cat([memory.flatten(-2), products, torch.ones_like(inputs[..., :1])], dim=-1)

    def predict(self, memory: Tensor) -> Tensor:
        """Each member's expected outcome."""
        inputs = memory[..., 0, :]
        expected = self.center + inputs @ self.linear + self.scale * self.net(inputs)
        return expected + self.terms(memory) @ self.correction

    def remembered(self, stretches: Stretches) -> Tensor:
        """How many steps lie before each row, back to the start of its stretch or to a gap."""
        return stretches.age.minimum(self.log.age(stretches.rows))

    def disturbances(self, stretches: Stretches) -> Tensor:
        """What each member fails to predict in each logged row."""
        pieces = zip(stretches.rows.split(1000), self.remembered(stretches).split(1000), strict=True)
        expected = [self.predict(self.recall(self.log.obs, self.log.action, *each)) for each in pieces]
        return self.outcome(stretches.rows) - torch.cat(expected, dim=1)

    def play(self, stretches: Stretches, noise: Tensor, policy: SavedPolicy | None = None) -> Played:
        """Play the policy, or else the logged actions, with `noise` added to each row's outcome."""
        log = self.log
        rows, age, left = stretches
        remembered = self.remembered(stretches)
        logged = log.obs[rows]
        lost = logged.roll(-1, 0) - log.next_obs[rows]  # What changed during a gap in the log.
        obs = logged.repeat(MEMBERS, 1, 1)
        action = log.action[rows].repeat(MEMBERS, 1, 1)
        reward = torch.empty(MEMBERS, len(rows))
        for step in range(int(left.max())):
            (now,) = torch.where(age == step)
            if policy and step % policy.act_steps == 0:
                back = torch.arange(1 - history_length(policy), 1).clamp(min=-step)
                chunk = actions(policy, obs[:, now[:, None] + back])
                ahead = torch.arange(policy.act_steps)
                fits = ahead < left[now, None]
                action[:, (now[:, None] + ahead)[fits]] = chunk[:, fits]
            outcome = self.predict(self.recall(obs, action, now, remembered[now])) + noise[:, now]
            reward[:, now] = outcome[..., -1]

            goes_on = left[now] > 1
            now = now[goes_on]
            next_obs = obs[:, now] + outcome[:, goes_on, :-1] + lost[now]
            next_obs = next_obs.clamp(*log.obs_range(margin=0.05))
            obs[:, now + 1] = next_obs.where(self.influenced, logged[now + 1])
        return Played(obs, action, reward)


def twins(rows: Tensor, features: Tensor) -> Tensor:
    """For each row, the place of the most similar one from another time."""
    found = torch.zeros_like(rows)
    for some in torch.arange(len(rows)).split(100):
        apart = torch.cdist(features[some], features)
        found[some] = apart.masked_fill_((rows[some, None] - rows).abs_() < 32, torch.inf).argmin(1)
    return found
