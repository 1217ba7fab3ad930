"""Play a policy in several copies of a system side by side, and write what happened as a log."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

Arrays = dict[str, np.ndarray]
Policy = Callable[[Any], Any]  # From a tensor of observations to actions, as a tensor or an array.


class System(Protocol):
    def observe(self) -> np.ndarray: ...

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each copy's reward, and whether its episode has terminated."""


class Steps(NamedTuple):
    """Arrays of [copies, steps, ...]. A copy goes on after its terminal, with `running` false."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    running: np.ndarray


class Offsets:
    """What operators add to a controller's action: normal values that each last about 8 steps."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 1])
        self.values = np.zeros(1)

    def draw(self, *shape: int) -> np.ndarray:
        changed = self.rng.random(shape) < 1 / 8
        self.values = np.where(changed, self.rng.normal(size=shape), self.values)
        return self.values


@torch.no_grad()
def roll_out(system: System, policy: Policy, steps: int) -> Steps:
    obs = system.observe()
    running = np.ones(len(obs), bool)
    rows: list[tuple] = []
    while len(rows) < steps and running.any():
        action = np.asarray(policy(torch.from_numpy(obs))).reshape(len(obs), -1)
        reward, terminated = system.step(action)
        next_obs = system.observe()
        rows.append((obs, action, reward * running, next_obs, terminated & running, running))
        running = running & ~terminated
        obs = next_obs
    return Steps(*(np.stack(column, axis=1) for column in zip(*rows, strict=True)))


def as_log(steps: Steps, obs_names: Sequence[str] = (), action_names: Sequence[str] = ()) -> Arrays:
    """The copies' episodes one after another, under the names that the scripts read."""
    truncated = np.zeros_like(steps.terminated)
    truncated[:, -1] = ~steps.terminated[:, -1]
    log = {
        "observations": steps.obs,
        "actions": steps.action,
        "rewards": steps.reward,
        "next_observations": steps.next_obs,
        "terminations": steps.terminated,
        "truncations": truncated,
    }
    log = {name: array[steps.running] for name, array in log.items()}
    if obs_names:
        log |= {"obs_names": np.array(obs_names), "action_names": np.array(action_names)}
    return log
