"""The verdict's benchmark: each task's logs, its short training runs, and some written rules."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from . import arm, building, cold_store, franka, grasp, reactor
from .rollouts import Arrays, Policy, System, as_log, roll_out
from .verdict_episodes import Envs, balance, grasp_rule, row_by_row, swing_up


class Source(NamedTuple):
    """How a log is made."""

    controller: Callable[[Any, int], Policy] | None  # From a system and a seed. None is the grasp's.
    episodes: int = 1
    steps: int | None = None  # In each, where that is not the task's own number.
    gaps: int = 0  # How many runs of 1 to 8 rows are lost.


class Run(NamedTuple):
    script: str
    options: dict[str, Any]  # Its Args.
    checkpoints: int = 2
    log: str = "operator"
    flipped: bool = False  # Train on the negative rewards, for a bad policy that is near the log.


class Task(NamedTuple):
    system: Callable[[int, int], System]  # From a number of copies and a seed.
    steps: int  # In an episode.
    trials: int  # Episodes that measure the truth.
    logs: dict[str, Source]  # Every policy is judged on each.
    runs: dict[str, Run]
    rules: dict[str, Policy] = {}


def record(task: Task, source: Source, seed: int) -> Arrays:
    if source.controller is None:
        return grasp.record(source.episodes, seed)
    system = task.system(source.episodes, seed)
    log = as_log(roll_out(system, source.controller(system, seed), source.steps or task.steps))
    rng = np.random.default_rng(seed)
    kept = np.ones(len(log["rewards"]), bool)
    for row in rng.integers(1, len(kept), source.gaps):
        log["truncations"][row - 1] = True
        kept[row : row + rng.integers(1, 9)] = False
    return {name: array[kept] for name, array in log.items()}


def shifted_schedule(obs: Tensor, day: float, night: float, discrete: bool = False) -> np.ndarray:
    setpoint = building.planned(building.hour_of(obs))
    setpoint += np.where(setpoint > 20, day, night)
    return building.nearest_level(setpoint) if discrete else setpoint


def price_aware(obs: Tensor, setpoint: float, shift: float, discrete: bool = False) -> np.ndarray:
    """The cold store's thermostat, with some load moved from the day to the night."""
    load = cold_store.thermostat(obs, setpoint) + np.where(obs[:, 3] > 0.2, -shift, shift)
    return cold_store.as_action(load, discrete)


def rules(rule: Callable[..., Any], *settings: tuple[float, float], **more: Any) -> dict[str, Policy]:
    def with_values(values: tuple[float, float]) -> Policy:
        return lambda obs: rule(obs, *values, **more)

    return {f"rule {values}": with_values(values) for values in settings}


CHUNKS = {"steps": 3000, "horizon_steps": 4, "cond_steps": 2, "candidates": 8}
CONTINUOUS_RUNS = {
    "IQL": Run("iql", {"steps": 8000}, 4),
    "IQL, greedy": Run("iql", {"steps": 6000, "tau": 0.9, "beta": 10.0}),
    "IQL, flipped": Run("iql", {"steps": 6000}, 3, flipped=True),
    "DQL": Run("dql", {"steps": 3000, "candidates": 8}),
    "DQL, chunks": Run("dql", CHUNKS, 1),
    "DQL, chunks, flipped": Run("dql", CHUNKS, 1, flipped=True),
}
DISCRETE_RUNS = {
    "BCQ": Run("bcq_discrete", {"steps": 8000}, 4),
    "BCQ, unconstrained": Run("bcq_discrete", {"steps": 6000, "unlikely_action_threshold": 0.0}),
    "BCQ, flipped": Run("bcq_discrete", {"steps": 6000}, 3, flipped=True),
}
ABSOLUTE = {"relative_to": ("none",)}
RELATIVE = {"relative_to": ("0", "1", "2")}
LONG = {"steps": 20_000, "batch_size": 256, "compile": True}
SHIFTS = (0, 0), (-0.5, 0.5), (-1, 1), (0.5, -0.5), (1, -1), (2, 2), (-1.5, -1.5), (-0.5, 2.5), (-3.5, -0.5)
LOADS = (-21, 0), (-21, 0.1), (-21, 0.3), (-21, -0.15), (-19, 0), (-24, 0), (-19, 0.5), (-17, 0), (-27, 0.5)
RECIPES = (70, 0.5), (74, 0.5), (78, 0.55), (66, 0.5), (70, 0.65), (64, 0.4), (85, 0.5), (95, 0.8), (78, 0.2)
GRASPS = [(early, blur) for early in (0, 0.2, 0.4, 0.5, 0.6, 0.8, 1) for blur in (1e-6, 0.01)]

TUNING = {
    "cold store": Task(
        cold_store.ColdStore,
        2000,
        50,
        {"operator": Source(cold_store.controller, steps=6000, gaps=30)},
        CONTINUOUS_RUNS,
        rules(price_aware, *LOADS),
    ),
    "cold store, discrete": Task(
        partial(cold_store.ColdStore, discrete=True),
        2000,
        50,
        {"operator": Source(cold_store.controller, steps=6000)},
        DISCRETE_RUNS,
        rules(price_aware, *LOADS, discrete=True),
    ),
}
REPORTED = {
    "building": Task(
        building.Building,
        21 * building.DAY,
        50,
        {"operator": Source(building.schedule, steps=84 * building.DAY, gaps=38)},
        CONTINUOUS_RUNS,
        rules(shifted_schedule, *SHIFTS),
    ),
    "building, discrete": Task(
        partial(building.Building, discrete=True),
        21 * building.DAY,
        50,
        {"operator": Source(building.schedule, steps=84 * building.DAY)},
        DISCRETE_RUNS,
        rules(shifted_schedule, (0, 0), (0, 2), (2, 0), (2, -2), (-2, 0), discrete=True),
    ),
    "reactor": Task(
        reactor.Reactor,
        2000,
        50,
        {"operator": Source(reactor.controller, steps=10_000)},
        CONTINUOUS_RUNS,
        rules(reactor.recipe, *RECIPES),
    ),
    "holding": Task(
        partial(Envs, "benchmarks.studies.arm:Holding-v0"),
        300,
        100,
        {"operator": Source(row_by_row(arm.operator), 35)},
        {
            "IQL, absolute": Run("iql", {"steps": 400} | ABSOLUTE, 4),
            "IQL, relative": Run("iql", {"steps": 400} | RELATIVE, 4),
            "IQL, hardly moving": Run("iql", {"steps": 40, "max_step": (0.001,)} | RELATIVE),
        },
    ),
    "Pendulum": Task(
        partial(Envs, "Pendulum-v1"),
        200,
        200,
        {
            "controller": Source(row_by_row(swing_up), 50),
            "random": Source(row_by_row(lambda obs, rng: rng.uniform(-2, 2)), 500),
        },
        {
            "IQL": Run("iql", {"steps": 1000}, 5, "controller"),
            "IQL, random data": Run("iql", LONG, 5, "random"),
        },
    ),
    "Franka": Task(
        franka.Franka,
        franka.TIME_LIMIT,
        300,
        {"operator": Source(franka.operators, 300)},
        {"IQL": Run("iql", LONG, 10), "DQL": Run("dql", {"steps": 6000, "candidates": 8}, 3)},
    ),
    "arm": Task(
        partial(Envs, arm.ENV_ID),
        arm.PATIENCE,
        200,
        {"operator": Source(row_by_row(arm.operator), 300)},
        {
            "IQL, absolute": Run("iql", {"steps": 1000} | ABSOLUTE, 5),
            "IQL, relative": Run("iql", {"steps": 2000, "lr": 0.005} | RELATIVE, 5),
        },
    ),
    "CartPole": Task(
        partial(Envs, "CartPole-v1"),
        200,
        100,
        {
            "controller": Source(row_by_row(balance), 50),
            "random": Source(row_by_row(lambda obs, rng: rng.integers(2)), 400),
        },
        {
            "BCQ": Run("bcq_discrete", {"steps": 1000}, 4, "controller"),
            "BCQ, random data": Run("bcq_discrete", {"steps": 400}, 8, "random"),
            "BCQ, flipped": Run("bcq_discrete", {"steps": 1000}, 2, "random", flipped=True),
        },
    ),
    "grasp": Task(
        partial(Envs, grasp.ENV_ID),
        grasp.PATIENCE,
        150,
        {"operator": Source(None, 300)},
        {"IQL": Run("iql", LONG, 10)},
        rules(grasp_rule, *GRASPS),
    ),
}
