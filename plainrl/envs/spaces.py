"""How observations become flat rows, and what an action space allows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.errors import UsageError, require

NUMERIC = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary
Part = dict[str, Any]  # Of a row: its key and size, and for a one-hot part its first id.


@dataclass
class Spaces:
    """What an environment gives and takes."""

    obs_parts: list[Part]
    low: list[float]  # Per action dimension; for discrete actions, the first id.
    high: list[float]  # For discrete actions, the last id.
    discrete: bool

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)

    @property
    def act_dim(self) -> int:
        return len(self.low)

    @property
    def choices(self) -> list[int]:
        """How many ids each discrete action dimension has."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True) if self.discrete]


def leaves(tree: Any, name: str = "obs") -> dict[str, Any]:
    """The members of a nested observation or space, by names such as obs/arm/angle."""
    if not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {path: leaf for key, branch in branches for path, leaf in leaves(branch, f"{name}/{key}").items()}


def part_of(key: str, space: gym.Space) -> Part:
    """A Box is flattened, and ids are one-hot."""
    require(isinstance(space, NUMERIC), f"the observation {key} is a {type(space).__name__}; wrap it as a Box.")
    start = int(space.start) if isinstance(space, gym.spaces.Discrete) else None
    part = {"key": key, "size": int(gym.spaces.flatdim(space)), "one_hot_start": start}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return part | {"one_hot_start": space.start.ravel().tolist(), "counts": space.nvec.ravel().tolist()}
    return part


def space_parts(space: gym.Space) -> list[Part]:
    """Every member, in the order of their names."""
    return [part_of(key, leaf) for key, leaf in sorted(leaves(space).items())]


def numeric_parts(space: gym.Space) -> list[Part]:
    """Without the members that hold no numbers, such as text."""
    return [part_of(key, leaf) for key, leaf in sorted(leaves(space).items()) if isinstance(leaf, NUMERIC)]


def flatten_obs(members: Mapping[str, Any], parts: list[Part], rows: int) -> np.ndarray:
    """Join the members of some observations into float32 [rows, obs_dim]."""
    columns = []
    for part in parts:
        key, size, start = part["key"], part["size"], part["one_hot_start"]
        if key not in members:
            raise UsageError(f"the observations lack {key} and hold {', '.join(members)}; supply the same keys.")
        column = np.asarray(members[key], dtype=np.float32).reshape(rows, -1)
        if start is not None and column.shape[1] == len(counts := part.get("counts", [size])):
            ids = np.repeat(start, counts) + np.concatenate([np.arange(count) for count in counts])
            column = (column.repeat(counts, axis=1) == ids).astype(np.float32)
            known = np.count_nonzero(column) == rows * len(counts)
            require(known, f"{key} has an id outside {ids[0]} to {ids[-1]}; check --env-id.")
        if column.shape[1] != size:
            raise UsageError(f"{key} has {column.shape[1]} values where {size} are expected; check --env-id.")
        columns.append(column)
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)


def action_limits(space: Any) -> tuple[list[float], list[float]]:
    """The lowest and highest action per dimension. Bounds as large as float32's maximum mean no bound."""
    if isinstance(space, gym.spaces.Box):
        limits = np.array([space.low, space.high], dtype=float).reshape(2, -1)
        low, high = np.where(np.abs(limits) < 1e38, limits, np.copysign(np.inf, limits))
        return low.tolist(), high.tolist()
    if isinstance(space, gym.spaces.MultiBinary):
        return [0] * math.prod(space.shape), [1] * math.prod(space.shape)
    count = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return np.ravel(space.start).tolist(), np.ravel(space.start + count - 1).tolist()


def choices_of(space: Any) -> list[int]:
    """How many ids each dimension of this action space has, or none for a Box."""
    return Spaces([], *action_limits(space), not isinstance(space, gym.spaces.Box)).choices
