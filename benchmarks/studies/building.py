"""One zone of a building with a heated floor, in steps of 15 minutes.

The action is the zone's set-point in degrees Celsius. The floor takes about four hours to respond.
A step costs the energy that it uses, at that hour's price, plus any discomfort during office hours.
"""

import numpy as np
from torch import Tensor

from .rollouts import Offsets, Policy

DAY = 96  # Steps.
LEVELS = np.array([17.0, 19.0, 21.0, 23.0])  # The set-points, where actions are discrete.


def price(hour: float) -> float:
    if hour < 6 or hour >= 22:
        return 0.10
    return 0.45 if 7 <= hour < 10 or 16 <= hour < 20 else 0.25


class Building:
    """Several buildings side by side, each with its own weather.

    It observes the temperatures of the zone, the floor and outdoors, the sunshine, the price,
    whether the zone is occupied, and the sine and cosine of the time of day.
    """

    def __init__(self, count: int, seed: int, discrete: bool = False) -> None:
        self.rng = np.random.default_rng(seed)
        self.discrete = discrete
        self.hour = 0.0
        self.zone = np.full(count, 20.0)
        self.slab = np.full(count, 23.0)
        self.warm_spell = self.rng.normal(0, 3, count)
        self.clearness = np.full(count, 0.5)
        self.change_weather()

    def change_weather(self) -> None:
        self.warm_spell = self.rng.normal(0.997 * self.warm_spell, 0.23)
        self.clearness = self.rng.normal(self.clearness, 0.03).clip(0, 1)
        self.outdoor = 4 + self.warm_spell + 4 * np.sin(2 * np.pi * (self.hour - 9) / 24)
        daylight = np.sin(np.pi * (self.hour - 7) / 10) if 7 <= self.hour <= 17 else 0
        self.solar = 500 * self.clearness * daylight
        self.occupied = float(8 <= self.hour < 18)

    def observe(self) -> np.ndarray:
        zone, slab = self.rng.normal([self.zone, self.slab], 0.03)
        angle = 2 * np.pi * self.hour / 24
        clock = [price(self.hour), self.occupied, np.sin(angle), np.cos(angle)]
        columns = np.broadcast_arrays(zone, slab, self.outdoor, self.solar, *clock)
        return np.stack(columns, axis=1, dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        setpoint = LEVELS[action[:, 0].astype(int)] if self.discrete else action[:, 0]
        power = np.clip(6 * (setpoint - self.zone) + 3, 0, 12)
        from_slab = 1.2 * (self.slab - self.zone)
        to_outside = 0.25 * (self.zone - self.outdoor)
        gains = 0.003 * self.solar + 0.5 * self.occupied
        self.slab = self.slab + (power - from_slab) / 20
        self.zone = self.zone + (from_slab - to_outside + gains) / 8

        discomfort = np.abs(self.zone - self.zone.clip(20.5, 24))
        cost = 0.25 * power * price(self.hour) + 0.5 * self.occupied * discomfort
        self.hour = (self.hour + 0.25) % 24
        self.change_weather()
        return -cost, np.zeros(len(cost), bool)


def hour_of(obs: Tensor) -> np.ndarray:
    angle = np.arctan2(obs[:, -2].numpy(), obs[:, -1].numpy())
    return np.round(angle / (2 * np.pi) * DAY) % DAY / 4


def planned(hour: np.ndarray) -> np.ndarray:
    return np.where((hour >= 6) & (hour < 18), 21.5, 18.5)


def nearest_level(setpoint: np.ndarray) -> np.ndarray:
    return np.digitize(setpoint, LEVELS[:-1] + 1)


def schedule(building: Building, seed: int) -> Policy:
    """The planned set-point plus the operators' offsets, in steps of half a degree."""
    offsets = Offsets(seed)
    size = 1.3 if building.discrete else 1.0

    def act(obs: Tensor) -> np.ndarray:
        setpoint = planned(hour_of(obs)) + size * offsets.draw(len(obs))
        setpoint = np.clip(np.round(2 * setpoint) / 2, 16, 24)
        return nearest_level(setpoint) if building.discrete else setpoint

    return act
