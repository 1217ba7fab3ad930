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

from plainrl.data.archive import Archive, damage_reported, npy_header, open_archive, refuse_pickle
from plainrl.data.names import bare_name, matching, natural_order, unnumbered
from plainrl.data.tables.columns import USUAL, shorten
from plainrl.errors import check_memory, require


@dataclass
class Item:
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    stream: Callable[[int], Iterator[np.ndarray]] | None = None  # Step by step, given how many axes count steps.
    blank: np.ndarray | None = None  # What a step of zeros loads as, if not as zeros.

    @classmethod
    def of(cls, value: Any) -> "Item":
        array = np.asarray(value)
        return cls(array.shape, array.dtype, lambda: array)

    def transposed(self) -> "Item":
        return Item(self.shape[::-1], self.dtype, lambda: self.load().T)

    def flaw(self, leading: int = 1) -> str | None:
        """Why it is no part of a vector observation, unless it is asked for by name."""
        if self.dtype.kind not in "biuf":
            return "not numbers"
        step = self.shape[leading:]
        large, in_bytes = math.prod(step) >= 256, self.dtype == np.uint8
        return "images" if len(step) > 2 or (len(step) == 2) + large + in_bytes >= 2 else None

    def is_camera(self, leading: int = 1) -> bool:
        """Whether --image-encoder takes it unasked. Pictures of other types may be depths or masks."""
        return self.dtype == np.uint8 and bool(frame_shape(self.shape[leading:]))


def frame_shape(step: tuple[int, ...]) -> tuple[int, ...]:
    """(H, W, C) for a grey or RGB picture with its channels first, last or absent; else ()."""
    if len(step) == 2:
        return (*step, 1)
    if len(step) != 3:
        return ()
    return step if step[2] in (1, 3) else (*step[1:], step[0]) if step[0] in (1, 3) else ()


Shelf = dict[str, Item]


def shelf_of(archive: Archive, group: str = "") -> Shelf:
    """The arrays under a group, by their paths from there, and the attributes that are single numbers."""
    holder = archive.file[group] if group else archive.file
    prefix = f"{group}/" if group else ""
    shelf: Shelf = {}
    if isinstance(holder, np.lib.npyio.NpzFile):
        return {name: archive_item(archive, name, *header) for name, header in archive.headers().items()}
    for name, member in holder.items():
        if isinstance(member, Mapping):
            shelf |= {f"{name}/{key}": item for key, item in shelf_of(archive, prefix + name).items()}
        elif getattr(member, "shape", None) is not None:
            shelf[name] = archive_item(archive, prefix + name, member.shape, member.dtype)
    for name in holder.attrs:
        if bare_name(name) in (*USUAL["success"], *USUAL["terminated"], *USUAL["truncated"]):
            shelf.setdefault(name, Item.of(holder.attrs[name]))
    return shelf


def archive_item(archive: Archive, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Item:
    return Item(shape, dtype, partial(load, archive, name), partial(stream_steps, archive, name))


def stream_steps(archive: Archive, name: str, leading: int) -> Iterator[np.ndarray]:
    """An array's steps in order, with only a few in memory."""
    shape, dtype = archive.header(name)
    with damage_reported(archive.path):
        if not isinstance(archive.file, np.lib.npyio.NpzFile):
            member = archive.file[name]
            some = member.chunks[leading - 1] if member.chunks else 16  # A chunk is unpacked whole.
            for episode in np.ndindex(shape[: leading - 1]):
                for start in range(0, shape[leading - 1], some):
                    yield from member[(*episode, slice(start, start + some))]
            return
        with archive.file.zip.open(f"{name}.npy") as file:  # type: ignore[union-attr]
            if npy_header(file)[1]:  # In Fortran's order, a step is spread over the whole array.
                yield from archive.array(name).reshape(-1, *shape[leading:])
                return
            for _ in range(math.prod(shape[:leading])):
                content = file.read(math.prod(shape[leading:]) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(shape[leading:])


def load(archive: Archive, name: str) -> np.ndarray:
    """Numbers, or text such as names and ids."""
    with damage_reported(archive.path):
        dtype = archive.header(name)[1]
        if dtype.kind in "US" or (dtype.metadata and dtype.metadata.get("vlen") in (str, bytes)):
            size = math.prod(archive.header(name)[0]) * (64 + 4 * dtype.itemsize)
            check_memory(size, "cpu", f"loading {name} of {archive.path}", "convert a part of it")
            member = archive.file[name]
            return np.asarray(member.asstr()[()] if hasattr(member, "asstr") else member).astype(str)
        return archive.array(name)


@contextmanager
def open_shelf(path: Path) -> Iterator[Shelf]:
    """A file's arrays, or those of all the files in an episode's folder."""
    shelf: Shelf = {}
    marks: dict[str, tuple[str, Item]] = {}  # Of success, by the file that holds each.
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
                named = filter(marks_success, notes) if isinstance(notes, dict) else ()
                own = {name: Item.of(notes[name]) for name in named}
            if name := next(filter(marks_success, own), None):
                marks[file.name] = name, own.pop(name)
            twice = shorten(sorted(own.keys() & shelf.keys()))
            require(not twice, f"several files in {path} hold {twice}; keep one episode in each folder.")
            shelf |= own
        yield shelf | agreed(path, marks)


def marks_success(name: str) -> bool:
    return bare_name(name) in USUAL["success"]


def agreed(folder: Path, marks: dict[str, tuple[str, Item]]) -> Shelf:
    """An episode's mark of success, provided that all its files say the same."""
    numeric = {file: item for file, (_, item) in marks.items() if item.dtype.kind in "biuf"}
    if len(numeric) > 1:
        problem = f"{' and '.join(numeric)} in {folder} disagree on whether the episode succeeded"
        require(len({item.load().any() for item in numeric.values()}) == 1, f"{problem}; fix the wrong one.")
    return dict(sorted(marks.values(), key=lambda mark: (mark[1].dtype.kind in "biuf", len(mark[1].shape))))


ARCHIVE_SUFFIXES = (".npz", ".hdf5", ".h5", ".hdf", ".mat")


def npy_item(path: Path) -> Item:
    with damage_reported(path), path.open("rb") as file:
        shape, _, dtype = npy_header(file)

    def values() -> np.ndarray:
        require(not dtype.hasobject, f"{path} holds pickled objects, which are never loaded; save it as numbers.")
        with damage_reported(path):
            return np.array(np.load(path, mmap_mode="r", allow_pickle=False))

    def stream(leading: int) -> Iterator[np.ndarray]:
        with damage_reported(path):
            mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        return (mapped[step] for step in np.ndindex(shape[:leading]))

    return Item(shape, dtype, values, stream)


def numbered_groups(shelf: Shelf) -> dict[str, Shelf]:
    """The groups of a file that has one for each episode, such as episode_0 and episode_1."""
    groups: dict[str, Shelf] = {}
    for name, item in shelf.items():
        if parts := re.fullmatch(r"(.*?\d)/(.+)", name):
            groups.setdefault(parts[1], {})[parts[2]] = item
    alike = len({*map(unnumbered, groups)}) == 1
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
            observed = [name for name in found if bare_name(parts[name][0]) in USUAL["obs"]]
            return observed if start and observed else found  # "angle" means obs/angle, and not next_obs/angle too.
    return []
