"""The imitation library's NPZ: T + 1 observations per episode, and the rows at which to cut the episodes apart."""

import numpy as np

from plainrl.data.archive import Archive, Arrays
from plainrl.data.formats.episodes import last_rows, read_rewards
from plainrl.data.options import Options
from plainrl.errors import require

FLAGS = ("rewards_file",)


def matches(archive: Archive) -> bool:
    return archive.holds("obs", "acts", "indices")


def read(archive: Archive, options: Options) -> Arrays:
    obs, action, complete = archive.array("obs"), archive.array("acts"), archive.array("terminal") != 0
    lengths = np.diff(archive.array("indices").astype(int), prepend=0, append=len(action))
    sound = (lengths > 0).all() and len(obs) == len(action) + len(lengths) and complete.shape == lengths.shape
    require(sound, f"indices, terminal, obs and acts in {archive.path} do not fit together; save it again.")
    final, last = last_rows(lengths + 1), last_rows(lengths)
    arrays = {"obs": obs[~final], "next_obs": obs[~np.roll(final, 1)], "actions": action}
    arrays["episode_starts"] = np.roll(last, 1)
    arrays["done"] = last & np.repeat(complete, lengths)
    if complete.all():  # A complete episode may have met the time limit; an incomplete one was certainly cut.
        arrays["longest_are_cut"] = np.array(1)
    return arrays | read_rewards(archive, "rews", options, "imitation")
