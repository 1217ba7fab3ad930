"""What the readers of episode-wise layouts share: end flags, joining episodes, and rewards from a second file."""

from collections.abc import Sequence

import numpy as np

from ..common import require
from .archive import Archive, Arrays, open_archive
from .options import Options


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
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def read_rewards(archive: Archive, name: str, options: Options, layout: str) -> Arrays:
    """`rewards`, and `masks` if there are any: from --rewards-file, else from the archive's array `name`."""

    def rewards_in(source: Archive, key: str) -> Arrays:
        return {"rewards": source.array(key)} | ({"masks": source.array("masks")} if "masks" in source else {})

    if options.rewards_file:
        with open_archive(options.rewards_file) as second:
            return rewards_in(second, "rewards")
    remedy = "save one per row with numpy.savez('rewards.npz', rewards=...) and add --rewards-file rewards.npz"
    require(name in archive, f"{archive.path} has {layout}'s layout and no rewards; {remedy}.")
    return rewards_in(archive, name)
