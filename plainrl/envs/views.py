"""Show an environment as a run saw it: with pictures, stacks of frames, chosen members or a mask."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl import scripts
from plainrl.envs.flat import FlatEnv
from plainrl.envs.masks import checked_masks, find_mask
from plainrl.envs.spaces import NUMERIC, Part, flatten_obs, leaves, part_of
from plainrl.errors import require

Settings = Mapping[str, Any]  # A run's. Those of a script without these flags are plain.


def without_pixel_flags(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ("cnn", "frame_stack", "obs_keys")}


def needs_pixels(settings: Settings) -> bool:
    """Whether a run asks for what only the recipes for pixels have."""
    return bool(settings.get("cnn") or settings.get("obs_keys") or settings.get("frame_stack", 1) > 1)


def has_view(settings: Settings) -> bool:
    return needs_pixels(settings) or bool(settings.get("action_mask"))


def sorts_members(settings: Settings) -> bool:
    """Whether a run joins a nested observation's members by name, as logs do, and not in Gymnasium's order."""
    return bool("cnn" in settings or settings.get("dataset") or settings.get("sorted_members"))


def is_picture(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and bool(picture_notes(space))


def chosen_members(members: Mapping[str, gym.Space], settings: Settings) -> list[str]:
    """Under --obs-keys, in order. With --action-mask, a member of that name joins only as the mask."""
    usable = " ".join(key.removeprefix("obs/") for key, space in members.items() if isinstance(space, NUMERIC))
    remedy = f"choose with --obs-keys among: {usable}" if usable and len(members) > 1 else "wrap it as a Box"
    chosen = set()
    for name in settings.get("obs_keys", ()):
        found = {key for key in members if f"{key}/".startswith(f"obs/{name}/")}
        require(found, f"the observation has no member {name}; {'drop --obs-keys' if 'obs' in members else remedy}.")
        chosen |= found
    keys = sorted((chosen or set(members)) - ({"obs/action_mask"} if settings.get("action_mask") else set()))
    for key in keys:
        numeric = isinstance(members[key], NUMERIC)
        require(numeric, f"the observation {key} is a {type(members[key]).__name__}; {remedy}.")
    return keys


def picture_notes(space: gym.Space, frames: int = 1) -> Part:
    """How the recipes for pixels read this member, or nothing if it is no picture."""
    return scripts.load("ppo_pixels").describe_picture(space, frames)


def parts_seen(members: Mapping[str, gym.Space], settings: Settings, choices: int) -> list[Part]:
    """The layout of a row: pictures, then the other members, then a mask of `choices` ids."""
    parts = []
    frames = settings.get("frame_stack", 1)
    for key in chosen_members(members, settings) if sorts_members(settings) else members:
        part = part_of(key, members[key])
        if frames > 1:
            part |= {"size": part["size"] * frames, "frames": frames}
        if settings.get("cnn"):
            part |= picture_notes(members[key], frames)
        parts.append(part)
    parts.sort(key=lambda part: "shape" not in part)
    if settings.get("action_mask"):
        require(choices, "--action-mask needs discrete actions; drop it.")
        parts.append({"key": "action_mask", "size": choices, "one_hot_start": None})
    return parts


def stacked_rows(
    members: Mapping[str, Any], parts: list[Part], count: int, before: Any, dtype: Any = np.float32
) -> np.ndarray:
    """flatten_obs, with each part's frames oldest first. A stack goes on from the rows `before`, if any."""
    columns, start = list[np.ndarray](), 0
    for part in parts:
        frames = part.get("frames", 1)
        size = part["size"] // frames
        if dtype == np.uint8:  # Pictures of bytes, and perhaps a mask.
            frame = np.asarray(members[part["key"]], dtype).reshape(count, size)
        else:
            frame = flatten_obs(members, part.get("joins") or [part | {"size": size}], count)
        columns += [frame] * frames if before is None else [before[:, start + size : start + part["size"]], frame]
        start += part["size"]
    return np.concatenate(columns, axis=1)


class ViewedEnv(FlatEnv):
    def observe(self, obs: Any, info: dict[str, Any], ended: bool) -> np.ndarray:
        members, parts = leaves(obs), self.spaces.obs_parts
        if parts[-1]["key"] == "action_mask":
            mask = find_mask(self.env, obs, info)
            members["action_mask"] = checked_masks(mask, self.spaces.choices, np.array([ended]), [self.episode_length])
        self.row: np.ndarray = stacked_rows(members, parts, 1, self.row if self.episode_length else None)
        return self.row[0]


def joined(parts: list[Part]) -> list[Part]:
    """The members as one part, as a run saw them that had flat data and no environment. They stack as one, too."""
    members = [part for part in parts if part["key"] != "action_mask"]
    frames = members[0].get("frames", 1)
    whole = {"key": "obs", "size": sum(part["size"] for part in members), "one_hot_start": None, "frames": frames}
    return [whole | {"joins": [part | {"size": part["size"] // frames} for part in members]}, *parts[len(members) :]]


def seen_by(env: FlatEnv, obs_parts: list[Part], settings: Settings, name: str) -> FlatEnv:
    """The same environment, as the policy with these parts and settings takes it."""
    if sorts_members(settings) and not has_view(settings):
        return env
    parts = parts_seen(leaves(env.env.observation_space), settings, sum(env.spaces.choices))
    if parts == env.spaces.obs_parts:
        return env
    if obs_parts[0]["key"] == "obs" != parts[0]["key"] and not settings.get("cnn"):
        parts = joined(parts)
    ours, theirs = ([part["shape"] for part in each if "shape" in part] for each in (obs_parts, parts))
    require(ours == theirs, f"{name} takes pictures of {ours} and the environment gives {theirs}; check --env-id.")
    for own, given in zip(obs_parts[: len(ours)], parts, strict=False):
        if {own["dtype"], given["dtype"]} != {"uint8"}:  # Bytes are always on one scale.
            problem = f"{name} takes pixels up to {own['high']:g} and the environment's go to {given['high']:g}"
            require(0.1 < own["high"] / given["high"] < 10, f"{problem}; check --env-id and --env-kwargs.")
    view, another = ViewedEnv(env.env, parts), env.another
    view.time_limit = env.time_limit
    view.another = (lambda: ViewedEnv(another().env, parts)) if another else None
    return view
