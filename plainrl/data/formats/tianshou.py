"""Tianshou's `save_hdf5`: one ring buffer, or several end to end, each padded with zeros where it is not yet filled."""

import numpy as np

from plainrl.data.archive import Archive, Arrays
from plainrl.data.formats.episodes import last_rows, success_in
from plainrl.data.lazy_arrays import shelf_of
from plainrl.data.options import Options
from plainrl.errors import require, warn

FLAGS = ()


def matches(archive: Archive) -> bool:
    return archive.holds("_meta", "last_index")


def read(archive: Archive, options: Options) -> Arrays:
    rings = time_order(archive)
    require(rings, f"the Tianshou buffer in {archive.path} is empty; collect some steps before saving it.")
    arrays = archive.tree("_meta/obs", "obs") | {name: archive.array(f"_meta/{name}") for name in ("act", "rew")}
    if "_meta/obs_next" in archive:
        arrays |= archive.tree("_meta/obs_next", "obs_next")
    for name in ("terminated", "truncated") if "_meta/terminated" in archive else ("done",):
        arrays[name] = archive.array(f"_meta/{name}")
    if "done" in arrays and "_meta/info/TimeLimit.truncated" in archive:  # Where old Gym reported its time limit.
        arrays["truncated"] = archive.array("_meta/info/TimeLimit.truncated")
    if options.reads_success:
        arrays["success"] = success_in(shelf_of(archive, "_meta"), options, archive.path)
    archive.same_rows(arrays)
    if arrays["act"].dtype.kind == "f":
        warn("Tianshou stores actions before it clips and scales them; check that they are in your units.")

    rows = np.concatenate(rings)
    starts = np.roll(last_rows([len(ring) for ring in rings]), 1)  # A ring's newest row is a cut, flagged or not.
    return {name: array[rows] for name, array in arrays.items()} | {"episode_starts": starts}


def time_order(archive: Archive) -> list[np.ndarray]:
    """The filled rows of each ring, oldest first."""
    newest, attributes = archive.array("last_index"), archive.file.attrs
    if "_offset" in archive:
        offsets, lengths = archive.array("_offset"), archive.array("_lengths")
    else:
        offsets, lengths = np.array([0]), np.array([attributes["_size"]])
        if attributes.get("_insertion_idx", attributes.get("_index")) == 0:
            newest = lengths - 1  # `from_data` fills the buffer in plain order and leaves last_index at 0.
    rings = [ring for ring in zip(offsets, lengths, newest, strict=True) if ring[1] > 0]
    rows = archive.header("_meta/rew")[0][0] if rings else 0
    sound = all(0 <= offset <= last < offset + length <= rows for offset, length, last in rings)
    require(sound, f"the buffer's indices in {archive.path} point outside its rows; save it again.")
    return [offset + (last - offset + 1 + np.arange(length)) % length for offset, length, last in rings]
