"""The HDF5 of robomimic, MimicGen and Isaac Lab: a group for each demo, with observations under several keys."""

import math

import numpy as np
from tqdm import tqdm

from plainrl.data.archive import Archive, Arrays
from plainrl.data.cameras.frames import Cameras
from plainrl.data.formats.episodes import join_episodes, last_rows, success_in
from plainrl.data.lazy_arrays import Shelf, chosen, shelf_of
from plainrl.data.names import natural_order, numbered
from plainrl.data.options import SEEING, WAYS_ON, Options
from plainrl.errors import require, say

FLAGS = ("obs", "action", "split", "image_encoder")


def matches(archive: Archive) -> bool:
    group = archive.file.get("data")
    return hasattr(group, "keys") and any(name.startswith("demo_") for name in group)


def read(archive: Archive, options: Options) -> Arrays:
    demos = [f"data/{name}" for name in sorted(demo_names(archive, options.split), key=natural_order)]
    require(demos, f"{archive.path} lists no demos under --split {options.split}; choose another.")
    if empty := {demo for demo in demos if archive.file[demo].attrs.get("num_samples") == 0}:
        say(f"Leaving out {len(empty):,} demos without steps, such as {min(empty)}.")
        demos = [demo for demo in demos if demo not in empty]
    require(demos, f"{archive.path} holds no steps; record some first.")
    keys = observation_keys(archive, demos[0], options.obs, bool(options.image_encoder))
    say(f"Observations: {', '.join(keys)}")
    # `dones` can mean success, the last row, or either, and recording goes on after a success.
    say("robomimic's dones mark no true ends: taking each demo's end as a cut-off (--episode-ends overrules this).")
    cameras = Cameras(options)
    episodes = [read_demo(archive, demo, keys, options, cameras) for demo in tqdm(demos, leave=False, disable=None)]
    members = cameras.encoded(archive.path, observations_of(archive, demos[0]), keys)
    widths = {key: math.prod(members[key].shape[1:]) for key in keys}
    names = [name for key, width in widths.items() for name in numbered(key, width)]
    notes = {"obs_names": np.array(names), "stopped": np.array(True)}
    return join_episodes(archive, episodes) | notes | cameras.notes(widths.items())


def demo_names(archive: Archive, split: str | None) -> list[str]:
    if split is None:
        return [name for name in archive.members("data") if name.startswith("demo_")]
    splits = archive.members("mask") if "mask" in archive else []
    require(split in splits, f"{archive.path} has no split {split}; its splits are: {', '.join(splits) or 'none'}.")
    return list(archive.file[f"mask/{split}"].asstr()[()])


def observations_of(archive: Archive, demo: str, role: str = "obs") -> Shelf:
    """By their paths within the group. Isaac Lab may have joined them into one array."""
    if hasattr(archive.file[f"{demo}/{role}"], "keys"):
        return shelf_of(archive, f"{demo}/{role}")
    return {"obs": shelf_of(archive, demo)[role]}


def observation_keys(archive: Archive, demo: str, patterns: tuple[str, ...], cameras: bool) -> list[str]:
    """The keys that the patterns choose, else all but images and text, in alphabetical order."""
    remedy = "extract them with robomimic's dataset_states_to_obs.py"
    require(f"{demo}/obs" in archive, f"{archive.path} holds simulator states but no observations; {remedy}.")
    members = observations_of(archive, demo)
    names = sorted(members)
    listed = f"choose with --obs from: {', '.join(names)}."
    found = [chosen(pattern, names) or chosen(pattern.removeprefix("obs/"), names) for pattern in patterns]
    for pattern, own in zip(patterns, found, strict=True):
        require(own, f"no observation in {archive.path} matches {pattern}; {listed}")
    keys = list(dict.fromkeys(name for own in found for name in own)) or names
    flaws = {key: members[key].flaw() or ("no vector" if len(members[key].shape) > 2 else None) for key in keys}
    found += [[key] for key in keys if cameras and members[key].is_camera()]
    flaws = {key: why for key, why in flaws.items() if why and [key] not in found}
    if flaws:
        say(f"Leaving out: {', '.join(f'{key} ({why})' for key, why in flaws.items())}")
    require(len(keys) > len(flaws), f"{archive.path} holds only images or text; {listed} {SEEING}")
    return [key for key in keys if key not in flaws]


def read_demo(archive: Archive, demo: str, keys: list[str], options: Options, cameras: Cameras) -> Arrays:
    def joined(names: list[str], role: str | None = None) -> np.ndarray:
        seen: Shelf = {}
        if role and options.image_encoder:
            shelf = cameras.encoded(f"{demo} of {archive.path}", observations_of(archive, demo, role), keys)
            seen = {name: shelf[key] for name, key in zip(names, keys, strict=False) if key in shelf}
        members = {name: seen[name].load() if name in seen else archive.array(f"{demo}/{name}") for name in names}
        rows = archive.same_rows(members, demo)
        return np.hstack([member.reshape(rows, -1) for member in members.values()])

    episode = {"actions": joined([*options.action] or ["actions"])}
    if options.reads_rewards:
        require(f"{demo}/rewards" in archive, f"{demo} in {archive.path} has no rewards; {WAYS_ON}.")
        episode["rewards"] = archive.array(f"{demo}/rewards")
    for role in ("obs", "next_obs") if f"{demo}/next_obs" in archive else ("obs",):
        whole = hasattr(archive.file.get(f"{demo}/{role}"), "dtype")
        episode[role] = joined([role] if whole else [f"{role}/{key}" for key in keys], role)
    if "next_obs" not in episode and len(episode["obs"]) == len(episode["actions"]) + 1:
        episode |= {"obs": episode["obs"][:-1], "next_obs": episode["obs"][1:]}
    last = last_rows([archive.same_rows(episode, demo)])
    if options.reads_success:
        attributes = archive.file[demo].attrs
        marks = attributes if (options.success or "success") in attributes else shelf_of(archive, demo)
        episode["success"] = last & success_in(marks, options, f"{demo} in {archive.path}").any()
    return episode | {"terminated": np.zeros_like(last), "truncated": last}
