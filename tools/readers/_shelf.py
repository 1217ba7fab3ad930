"""Arrays by name, wherever they are kept: their shapes and types are known before any is loaded."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..common import require
from .archive import Archive, damage_reported, open_archive, refuse_pickle
from .names import _bare, _unnumbered, matching, natural_order
from .table_columns import USUAL, shorten


@dataclass
class Item:
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    @classmethod
    def of(cls, value: Any) -> "Item":
        array = np.asarray(value)
        return cls(array.shape, array.dtype, lambda: array)

    def flaw(self, leading: int = 1) -> str | None:
        """Why it is no part of a vector observation, unless it is asked for by name."""
        if self.dtype.kind not in "biuf":
            return "not numbers"
        step = self.shape[leading:]
        large, in_bytes = math.prod(step) >= 256, self.dtype == np.uint8
        return "images" if len(step) > 2 or (len(step) == 2) + large + in_bytes >= 2 else None


Shelf = dict[str, Item]


def shelf_of(archive: Archive, group: str = "") -> Shelf:
    """The arrays under a group, by their paths from there, and the attributes that are single numbers."""
    holder = archive.file[group] if group else archive.file
    prefix = f"{group}/" if group else ""
    shelf: Shelf = {}
    if isinstance(holder, np.lib.npyio.NpzFile):
        names = [name[:-4] for name in holder.zip.namelist() if name.endswith(".npy")]  # type: ignore[union-attr]
        return {name: Item(*archive.header(name), partial(load, archive, name)) for name in names}
    for name, member in holder.items():
        if isinstance(member, Mapping):
            shelf |= {f"{name}/{key}": item for key, item in shelf_of(archive, prefix + name).items()}
        elif getattr(member, "shape", None) is not None:
            shelf[name] = Item(member.shape, member.dtype, partial(load, archive, prefix + name))
    for name in holder.attrs:
        if _bare(name) in (*USUAL["success"], *USUAL["terminated"], *USUAL["truncated"]):
            shelf.setdefault(name, Item.of(holder.attrs[name]))
    return shelf


def load(archive: Archive, name: str) -> np.ndarray:
    """Numbers, or text such as names and ids."""
    with damage_reported(archive.path):
        dtype = archive.header(name)[1]
        if dtype.kind in "US" or (dtype.metadata and dtype.metadata.get("vlen") in (str, bytes)):
            member = archive.file[name]
            return np.asarray(member.asstr()[()] if hasattr(member, "asstr") else member).astype(str)
        return archive.array(name)


@contextmanager
def open_shelf(path: Path) -> Iterator[Shelf]:
    """A file's arrays, or those of all the files in an episode's folder."""
    shelf: Shelf = {}
    with ExitStack() as stack:
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            own: Shelf = {}
            if file.name.startswith(".") or file.is_dir():
                continue
            if file.suffix.lower() == ".npy":
                own = {file.stem: npy_item(file)}
            elif file == path or file.suffix.lower() in ARCHIVE_SUFFIXES:
                refuse_pickle(file)
                own = shelf_of(stack.enter_context(open_archive(file)))
            elif file.suffix.lower() == ".json":
                with damage_reported(file):
                    notes = json.loads(file.read_text("utf-8-sig"))
                marks = [name for name in notes if _bare(name) in USUAL["success"]] if isinstance(notes, dict) else []
                own = {name: Item.of(notes[name]) for name in marks if name not in shelf}
            twice = shorten(sorted(own.keys() & shelf.keys()))
            require(not twice, f"several files in {path} hold {twice}; keep one episode in each folder.")
            shelf |= own
        yield shelf


ARCHIVE_SUFFIXES = (".npz", ".hdf5", ".h5", ".hdf")


def npy_item(path: Path) -> Item:
    with damage_reported(path), path.open("rb") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)

    def values() -> np.ndarray:
        require(not dtype.hasobject, f"{path} holds pickled objects, which are never loaded; save it as numbers.")
        with damage_reported(path):
            return np.array(np.load(path, mmap_mode="r", allow_pickle=False))

    return Item(shape, dtype, values)


def numbered_groups(shelf: Shelf) -> dict[str, Shelf]:
    """The groups of a file that has one for each episode, such as episode_0 and episode_1."""
    groups: dict[str, Shelf] = {}
    for name, item in shelf.items():
        if parts := re.fullmatch(r"(.*?\d)/(.+)", name):
            groups.setdefault(parts[1], {})[parts[2]] = item
    alike = len({*map(_unnumbered, groups)}) == 1
    return {name: groups[name] for name in sorted(groups, key=natural_order)} if alike else {}


def chosen(pattern: str, names: Sequence[str]) -> list[str]:
    """The arrays that a pattern names: by their path, else by a group above them, else by any part of their path."""
    if found := matching(pattern, names):
        return found
    parts = {name: name.split("/") for name in names}
    for start in range(max(map(len, parts.values()), default=0)):
        spans = {
            name: ["/".join(own[start:stop]) for stop in range(start + 1, len(own) + 1)] for name, own in parts.items()
        }
        if found := [name for name in names if matching(pattern, spans[name])]:
            observed = [name for name in found if _bare(parts[name][0]) in USUAL["obs"]]
            return observed if start and observed else found  # "angle" means obs/angle, and not next_obs/angle too.
    return []
