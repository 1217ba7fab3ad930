"""robomimic's HDF5: a group for each demonstration, with its observations under several keys."""

import numpy as np
from tqdm import tqdm

from ..common import require, say
from .archive import Archive, Arrays
from .episodes import join_episodes, last_rows
from .names import matching, natural_order
from .options import Options

FLAGS = ("obs", "split")


def matches(archive: Archive) -> bool:
    group = archive.file.get("data")
    return hasattr(group, "keys") and any(name.startswith("demo_") for name in group)


def read(archive: Archive, options: Options) -> Arrays:
    demos = [f"data/{name}" for name in sorted(demo_names(archive, options.split), key=natural_order)]
    require(demos, f"{archive.path} lists no demos under --split {options.split}; choose another.")
    keys = observation_keys(archive, demos[0], options.obs)
    say(f"Observations: {', '.join(keys)}")
    # `dones` can mean success, the last row, or either, and recording goes on after a success.
    say("robomimic's dones mark no true ends: taking each demo's end as a cut-off (--episode-ends overrules this).")
    return join_episodes(archive, [read_demo(archive, demo, keys) for demo in tqdm(demos, leave=False, disable=None)])


def demo_names(archive: Archive, split: str | None) -> list[str]:
    if split is None:
        return [name for name in archive.members("data") if name.startswith("demo_")]
    splits = archive.members("mask") if "mask" in archive else []
    require(split in splits, f"{archive.path} has no split {split}; its splits are: {', '.join(splits) or 'none'}.")
    return list(archive.file[f"mask/{split}"].asstr()[()])


def observation_keys(archive: Archive, demo: str, patterns: tuple[str, ...]) -> list[str]:
    """The keys that the patterns choose, else all but the images, in alphabetical order."""
    remedy = "extract them with robomimic's dataset_states_to_obs.py"
    require(f"{demo}/obs" in archive, f"{archive.path} holds simulator states but no observations; {remedy}.")
    names = archive.members(f"{demo}/obs")
    listed = f"choose with --obs from: {', '.join(names)}."
    for pattern in patterns:
        require(matching(pattern, names), f"no observation in {archive.path} matches {pattern}; {listed}")
    keys = list(dict.fromkeys(name for pattern in patterns for name in matching(pattern, names)))
    keys = keys or [name for name in names if len(archive.header(f"{demo}/obs/{name}")[0]) <= 2]
    require(keys, f"{archive.path} holds only images; {listed}")
    return keys


def read_demo(archive: Archive, demo: str, keys: list[str]) -> Arrays:
    episode = {name: archive.array(f"{demo}/{name}") for name in ("actions", "rewards")}
    for role in ("obs", "next_obs") if f"{demo}/next_obs" in archive else ("obs",):
        members = [archive.array(f"{demo}/{role}/{key}") for key in keys]
        episode[role] = np.hstack([member.reshape(len(member), -1) for member in members])
    last = last_rows([archive.same_rows(episode, demo)])
    return episode | {"terminated": np.zeros_like(last), "truncated": last}
