"""How observations of any space become flat rows, in the order that stored policies have."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.errors import UsageError, require, say, warn_once

NUMERIC = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary
Parts = list[dict[str, Any]]  # In order: key, size, and for a one-hot part its first id.


def leaves(tree: Any, name: str = "obs") -> dict[str, Any]:
    """The members of a nested observation or space, by names such as obs/arm/angle."""
    if not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {path: leaf for key, branch in branches for path, leaf in leaves(branch, f"{name}/{key}").items()}


def part_of(key: str, leaf: gym.Space, remedy: str = "wrap it as a Box") -> dict[str, Any]:
    require(isinstance(leaf, NUMERIC), f"the observation {key} is a {type(leaf).__name__}; {remedy}.")
    start = int(leaf.start) if isinstance(leaf, gym.spaces.Discrete) else None
    part = {"key": key, "size": int(gym.spaces.flatdim(leaf)), "one_hot_start": start}
    if isinstance(leaf, gym.spaces.MultiDiscrete):
        return part | {"one_hot_start": leaf.start.ravel().tolist(), "counts": leaf.nvec.ravel().tolist()}
    return part


def space_parts(space: gym.Space) -> Parts:
    """Members sorted by name, Box ones flattened and discrete ones one-hot."""
    return [part_of(key, leaf) for key, leaf in sorted(leaves(space).items())]


def numeric_parts(space: gym.Space) -> Parts:
    """The same, without the members that are text."""
    return [part_of(key, leaf) for key, leaf in sorted(leaves(space).items()) if not isinstance(leaf, gym.spaces.Text)]


def flatten_obs(members: Mapping[str, Any], parts: Parts, rows: int) -> np.ndarray:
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
            problem = f"{key} has an id outside {ids[0]} to {ids[-1]}"
            require(column.sum() == rows * len(counts), f"{problem}; check --env-id.")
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


def has_view(settings: Mapping[str, Any]) -> bool:
    """Whether the policy sees pictures, a stack of frames, chosen members or a mask."""
    return any(settings.get(name) for name in ("cnn", "obs_keys", "action_mask")) or settings.get("frame_stack", 1) > 1


def parts_seen(members: Mapping[str, Any], settings: Mapping[str, Any], choices: int) -> Parts:
    """space_parts for some members' spaces under --obs-keys, --cnn, --frame-stack and --action-mask.

    Pictures come first, and the mask, with its `choices` values, last.
    """
    usable = " ".join(key.removeprefix("obs/") for key, space in members.items() if isinstance(space, NUMERIC))
    remedy = f"choose with --obs-keys among: {usable}" if usable and len(members) > 1 else "wrap it as a Box"
    keys: set[str] = set()
    for name in settings.get("obs_keys") or ():
        found = {key for key in members if f"{key}/".startswith(f"obs/{name}/")}
        require(found, f"the observation has no member {name}; {'drop --obs-keys' if 'obs' in members else remedy}.")
        keys |= found
    masked, frames, parts = settings.get("action_mask"), settings.get("frame_stack", 1), []
    for key in sorted((keys or set(members)) - ({"obs/action_mask"} if masked else set())):
        part = part_of(key, members[key], remedy)
        if frames > 1:
            part |= {"size": part["size"] * frames, "frames": frames}
        parts.append(part | picture_notes(part, members[key], bool(settings.get("cnn"))))
    shapes = ", ".join(str(members[part["key"]].shape) for part in parts)
    problem = f"--cnn needs a picture of 4 x 4 or more, and the observation has the shape {shapes}"
    require(not settings.get("cnn") or any("shape" in part for part in parts), f"{problem}; drop the flag.")
    require(choices or not masked, "--action-mask needs discrete actions; drop it.")
    mask = [{"key": "action_mask", "size": choices, "one_hot_start": None}] if masked else []
    return sorted(parts, key=lambda part: "shape" not in part) + mask


def picture_notes(part: dict[str, Any], space: Any, cnn: bool) -> dict[str, Any]:
    """What an encoder must know of a member that is a picture."""
    name, shape = part["key"].removeprefix("obs/"), space.shape
    last = len(shape) > 2 and not (shape[-3] < min(shape[-2:]) or shape[-3] != shape[-2] == shape[-1])
    if part["one_hot_start"] is not None or len(shape) < 2 or min(shape[-3:-1] if last else shape[-2:]) < 4:
        return {}
    if not cnn:
        if len(shape) > 2 or space.dtype.itemsize == 1:
            warn_once(f"{name} looks like a picture of {shape}, and is flattened. Consider --cnn.")
        return {}
    say(f"{name} is a picture of {shape}, with channels {'last' if last else 'first, or none'}")
    high = float(np.max(getattr(space, "high", 1)))
    is_bytes = space.dtype.kind in "biu" and np.min(getattr(space, "low", 0)) >= 0 and high < 256
    if not 0 < high < 2**16:
        warn_once(f"{name} has the bound {high:g}, so its pixels stay unscaled; give its Box a true one.")
        high = 1.0
    dtype = "bool" if space.dtype == bool else "uint8" if is_bytes else "float32"
    stack = [part["frames"]] if "frames" in part else []
    return {"shape": [*stack, *shape], "channels_last": last, "high": high, "dtype": dtype}
