"""A refrigerated warehouse, in steps of 20 minutes. The verdict's constants were tuned on it.

The action is the compressor's load, from 0 to 1. A step costs the electricity, which is cheap at
night and goes further in cold weather, plus a penalty while the goods are warmer than -18 degrees.
"""

import numpy as np
from torch import Tensor

from .rollouts import Offsets, Policy

DAY = 72  # Steps.
STAGES = 4  # Where actions are discrete, they are the ids of loads from 0 to 1 in quarters.


class ColdStore:
    """It observes the temperatures of the air, the goods and outdoors, the price and the time."""

    def __init__(self, count: int, seed: int, discrete: bool = False) -> None:
        self.rng = np.random.default_rng(seed)
        self.discrete = discrete
        self.time = 0
        self.air = np.full(count, -21.0)
        self.goods = np.full(count, -21.0)
        self.warm_spell = self.rng.normal(0, 4, count)

    def surroundings(self) -> tuple[np.ndarray, float, float]:
        """The outdoor temperature, the price, and the time of day as an angle."""
        angle = 2 * np.pi * self.time / DAY
        price = 0.4 if 24 <= self.time % DAY < 60 else 0.12
        return 16 + self.warm_spell - 5 * np.cos(angle), price, angle

    def observe(self) -> np.ndarray:
        outdoor, price, angle = self.surroundings()
        air, goods = self.rng.normal([self.air, self.goods], 0.05)
        columns = np.broadcast_arrays(air, goods, outdoor, price, np.sin(angle), np.cos(angle))
        return np.stack(columns, axis=1, dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        load = action[:, 0] / STAGES if self.discrete else action[:, 0].clip(0, 1)
        outdoor, price, _ = self.surroundings()
        door_open = self.rng.random(len(load)) < (0.2 if price > 0.2 else 0.02)
        leak = (0.015 + 0.015 * door_open) * (outdoor - self.air)
        from_goods = 0.3 * (self.goods - self.air)
        electricity = load * (1 + 0.5 * load) * (outdoor - self.air) / 10
        self.air = self.air + leak + from_goods - 1.3 * load
        self.goods = self.goods - from_goods / 8
        cost = price * electricity + 0.5 * (self.goods + 18).clip(min=0)

        self.time += 1
        self.warm_spell = self.rng.normal(0.996 * self.warm_spell, 0.36)
        return -cost, np.zeros(len(cost), bool)


def thermostat(obs: Tensor, setpoint: float = -21) -> np.ndarray:
    return 0.47 + 0.08 * (obs[:, 0].numpy() - setpoint)


def as_action(load: np.ndarray, discrete: bool) -> np.ndarray:
    load = load.clip(0, 1)
    return np.round(STAGES * load).astype(int) if discrete else load


def controller(store: ColdStore, seed: int) -> Policy:
    """The thermostat, plus the operators' offsets."""
    offsets = Offsets(seed)
    return lambda obs: as_action(thermostat(obs) + 0.2 * offsets.draw(len(obs)), store.discrete)
