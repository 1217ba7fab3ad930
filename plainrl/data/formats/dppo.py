"""DPPO's train.npz: episodes by their lengths, with states and actions scaled to [-1, 1] by a second file."""

import numpy as np

from plainrl.data.archive import Archive, Arrays, open_archive
from plainrl.data.formats.episodes import last_rows, read_rewards
from plainrl.data.options import Options
from plainrl.errors import require, say

FLAGS = ("normalization", "unscaled", "rewards_file")


def matches(archive: Archive) -> bool:
    return archive.holds("states", "traj_lengths")


def read(archive: Archive, options: Options) -> Arrays:
    arrays = {"obs": archive.array("states"), "action": archive.array("actions")}
    rows, lengths = archive.same_rows(arrays), archive.array("traj_lengths").astype(int)
    sound = (lengths > 0).all() and lengths.sum() == rows
    require(sound, f"traj_lengths in {archive.path} does not add up to its {rows:,} rows; save it again.")
    require(not (options.unscaled and options.normalization), "give --normalization or --unscaled, not both.")
    if not options.unscaled:
        arrays = unscale(arrays, archive, options)
    arrays["terminals"] = archive.array("terminals") if "terminals" in archive else np.zeros(rows)
    arrays["episode_terminals"] = last_rows(lengths)
    return arrays | read_rewards(archive, "rewards", options, "DPPO")


def unscale(arrays: Arrays, archive: Archive, options: Options) -> Arrays:
    """Invert x' = 2 (x - min) / (max - min + 1e-6) - 1."""
    path = options.normalization or archive.path.with_name("normalization.npz")
    remedy = "name that file with --normalization, or add --unscaled if the data is in raw units"
    require(path.is_file(), f"{archive.path} is DPPO data, whose scaling is kept in the missing {path}; {remedy}.")
    raw = {}
    with open_archive(path) as scaling:
        for role, scaled in arrays.items():
            low, high = (scaling.array(f"{role}_{bound}").astype(float) for bound in ("min", "max"))
            fits = low.shape == high.shape == scaled.shape[1:]
            require(fits, f"{role}_min and {role}_max in {path} do not fit the data; check --normalization.")
            problem = f"{role} in {archive.path} goes beyond [-1, 1], so it was not scaled"
            require(not (np.abs(scaled) > 1.01).any(), f"{problem}; add --unscaled.")
            raw[role] = (scaled.astype(float) + 1) / 2 * (high - low + 1e-6) + low
    say(f"Undoing DPPO's scaling with {path}")
    return raw
