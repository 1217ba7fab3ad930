"""What the readers of episode-wise layouts share: end flags, joining episodes, and rewards from a second file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plainrl.data.archive import Archive, Arrays, open_archive
from plainrl.data.formats.array_roles import NAMES
from plainrl.data.lazy_arrays import Item, chosen
from plainrl.data.options import WAYS_ON, Options
from plainrl.errors import require


def last_rows(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """A flag per row, set on the last row of each episode."""
    flags = np.zeros(np.sum(lengths), dtype=bool)
    flags[np.cumsum(lengths) - 1] = True
    return flags


def join_episodes(archive: Archive, episodes: list[Arrays]) -> Arrays:
    require(episodes, f"{archive.path} holds no episodes; record some first.")
    for number, episode in enumerate(episodes):
        problem = f"episode {number} in {archive.path} holds {', '.join(episode)}, unlike the first"
        require(episode.keys() == episodes[0].keys(), f"{problem}; save them all alike.")
        for name, values in episode.items():
            shapes = f"{values.shape[1:]} in episode {number} of {archive.path} and {episodes[0][name].shape[1:]}"
            same = values.shape[1:] == episodes[0][name].shape[1:]
            require(same, f"a row of {name} has shape {shapes} in the first; save them all alike.")
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def read_rewards(archive: Archive, name: str, options: Options, layout: str) -> Arrays:
    """`rewards`, and `masks` if there are any: from --rewards-file, else from the archive's array `name`."""

    def rewards_in(source: Archive, key: str) -> Arrays:
        return {"rewards": source.array(key)} | ({"masks": source.array("masks")} if "masks" in source else {})

    if not options.reads_rewards:
        return {}
    if options.rewards_file:
        with open_archive(options.rewards_file) as second:
            return rewards_in(second, "rewards")
    remedy = "save one per row with numpy.savez('rewards.npz', rewards=...) and add --rewards-file rewards.npz"
    require(name in archive, f"{archive.path} has {layout}'s layout and no rewards; {remedy}. Or {WAYS_ON}.")
    return rewards_in(archive, name)


def success_in(arrays: Mapping[str, Any], options: Options, source: object) -> np.ndarray:
    """The marks of success among some arrays: those that --success names, else those with a usual name."""
    words = [options.success] if options.success else NAMES["success"]
    name = next((name for word in words for name in chosen(word, sorted(arrays))), None)
    problem = f"{source} has no {options.success or 'mark of success'}; name its array or attribute with --success"
    require(name, f"{problem}, or if all episodes succeeded, add --success all.")
    found = arrays[str(name)]
    marks = np.ravel(found.load() if isinstance(found, Item) else found)
    sound = marks.dtype.kind in "biuf" and np.isin(marks, (0, 1)).all()
    require(sound, f"{name} in {source} is neither 0 nor 1; save it as true or false.")
    return marks == 1
