"""A stirred tank in which a reaction gives off heat. A warmer tank converts more, until it spoils.

The actions are the feed's flow and the cooling valve, each from 0 to 1. A step earns the product,
less the cost of the feed, of cooling and of overheating. The feed and the coolant drift slowly.
"""

import numpy as np
from torch import Tensor

from .rollouts import Offsets, Policy


class Reactor:
    """It observes the tank's concentration and temperature, and those of the feed and the coolant."""

    def __init__(self, count: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.concentration = np.full(count, 0.5)
        self.temperature = np.full(count, 70.0)
        self.feed = self.rng.normal(1, 0.07, count)
        self.coolant = self.rng.normal(25, 3, count)

    def observe(self) -> np.ndarray:
        exact = np.column_stack([self.concentration, self.temperature, self.feed, self.coolant])
        return self.rng.normal(exact, [0.005, 0.2, 0.005, 0.1]).astype(np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flow, valve = action.clip(0, 1).T
        rate = 0.5 * np.exp((self.temperature - 70) / 25)
        product = self.concentration * rate / (1 + 0.1 * rate)
        cooling = 0.8 * valve * (self.temperature - self.coolant)
        heat = 120 * product + flow * (50 - self.temperature) - cooling
        self.concentration += 0.1 * (flow * (self.feed - self.concentration) - product)
        self.temperature += 0.1 * heat
        spoilt = 0.1 * (self.temperature - 80).clip(min=0)
        reward = 10 * product - 3 * flow - 0.5 * valve**2 - spoilt

        self.feed = self.rng.normal(1 + 0.99 * (self.feed - 1), 0.01)
        self.coolant = self.rng.normal(25 + 0.995 * (self.coolant - 25), 0.3)
        return reward, np.zeros(len(reward), bool)


def recipe(obs: Tensor, temperature: float = 70, flow: float = 0.5) -> np.ndarray:
    """A fixed flow, and a valve that opens as the tank gets warmer than this temperature."""
    valve = 0.55 + 0.02 * (obs[:, 1].numpy() - temperature)
    return np.column_stack([np.full(len(obs), flow), valve]).clip(0, 1)


def controller(reactor: Reactor, seed: int) -> Policy:
    """The usual recipe, plus the operators' offsets."""
    offsets = Offsets(seed)
    return lambda obs: np.clip(recipe(obs) + 0.1 * offsets.draw(len(obs), 2), 0, 1)
