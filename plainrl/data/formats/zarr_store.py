"""A Zarr store of version 2 or 3, as a folder or a zip file. Diffusion Policy's has data/ and meta/episode_ends."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from plainrl.data.archive import Arrays, damage_reported
from plainrl.data.formats import flat
from plainrl.data.formats.array_roles import find_roles
from plainrl.data.lazy_arrays import Item, Shelf
from plainrl.data.names import bare_name
from plainrl.data.options import Options
from plainrl.data.tables.columns import USUAL, VECTORS
from plainrl.errors import check_memory, optional_package, require, warn

METADATA = (".zgroup", ".zarray", "zarr.json")
MOSTLY_ZERO = {name for role in USUAL if role not in VECTORS for name in USUAL[role]}  # Rewards and flags.


def matches(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in METADATA)
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as file:
        return any(PurePosixPath(name).name in METADATA for name in file.namelist())
    return False


def read(path: Path, options: Options) -> Arrays:
    options.allow_only(flat.FLAGS, path)
    zarr = optional_package("zarr", "zarr")
    require(not zarr.__version__.startswith("2."), f"{path} needs zarr 3 or later; run: pip install --upgrade zarr")
    with damage_reported(path), ExitStack() as stack:
        if path.is_dir():
            store, nodes = zarr.storage.LocalStore(path, read_only=True), nodes_in_folder(path)
        else:
            store, nodes = stack.enter_context(zarr.storage.ZipStore(path, mode="r")), nodes_in_zip(path)
        root = min(nodes, key=len)  # A zip file may hold the store's own folder, and those above it.
        others = [name for name in nodes if not name.startswith(root)]
        require(not others, f"{path} holds several Zarr stores; unpack it, and name one.")
        shelf: Shelf = {}
        for key, about in nodes.items():
            if "shape" in about:
                short = key.removeprefix(root).removeprefix("data/").removeprefix("meta/").rstrip("/")
                name = key.rstrip("/") if short in shelf else short
                shelf[name] = item(path, name, about, partial(opened, zarr, store, key, about))
        if options.image_encoder and not options.obs:  # These lie beside `state`, and not in a group of observations.
            cameras = [name for name, each in shelf.items() if each.is_camera()]
            options = replace(
                options, obs=tuple(dict.fromkeys([*find_roles(path, shelf, options).get("obs", []), *cameras]))
            )
        return flat.read_shelf(path, shelf, options)


def nodes_in_folder(root: Path) -> dict[str, dict[str, Any]]:
    """Each group's and array's metadata, by its path with a closing slash."""
    nodes = {}
    for folder, inner, files in os.walk(root):
        for name in sorted(set(METADATA) & set(files)):
            key = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
            nodes[key] = json.loads(Path(folder, name).read_bytes())
            inner[:] = [] if "shape" in nodes[key] else sorted(inner)  # An array's folders hold only chunks.
    return nodes


def nodes_in_zip(path: Path) -> dict[str, dict[str, Any]]:
    with zipfile.ZipFile(path) as file:
        names = [name for name in sorted(file.namelist()) if PurePosixPath(name).name in METADATA]
        require(
            all(file.getinfo(name).file_size < 2**24 for name in names), f"{path} has huge metadata; save it again."
        )
        return {name.removesuffix(PurePosixPath(name).name): json.loads(file.read(name)) for name in names}


def opened(zarr: Any, store: Any, key: str, about: dict[str, Any]) -> Any:
    class Whole(zarr.storage.WrapperStore):
        """Blosc trusts the size in a chunk's header, and would make numbers of whatever lies beyond a cut-off one."""

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            chunk = await store.get(key, prototype, byte_range)
            if chunk is not None and PurePosixPath(key).name not in (*METADATA, ".zattrs"):
                whole = len(chunk) == int.from_bytes(chunk[12:16].to_bytes(), "little")
                require(whole, f"the chunk {key} is cut off or damaged; copy the store again.")
            return chunk

    outermost = about.get("compressor") or about.get("codecs", [{}])[-1]
    source = Whole(store) if outermost.get("id", outermost.get("name")) in ("blosc", "numcodecs.blosc") else store
    return zarr.open_array(store=source, path=key.rstrip("/"), mode="r", zarr_format=about["zarr_format"])


def item(path: Path, name: str, about: dict[str, Any], open_array: Callable[[], Any]) -> Item:
    """The library opens an array only when it is wanted: a picture's codec may not even be installed."""
    what = f"{name} in {path}"
    shape, dtype = tuple(about["shape"]), np.dtype(object)
    with suppress(TypeError):  # Text, or a type that NumPy lacks.
        dtype = np.dtype(about.get("dtype") or about["data_type"])

    def checked() -> Any:
        codecs = json.dumps([about.get(key) for key in ("filters", "compressor", "codecs")])
        require("pickle" not in codecs.lower(), f"{what} is pickled, and is never loaded; save it as numbers.")
        array = open_array()
        check_memory(math.prod(array.chunks) * dtype.itemsize, "cpu", f"a chunk of {what}", "save it in smaller ones")
        if (
            bare_name(name) not in MOSTLY_ZERO
            and (absent := array.nchunks - array.nchunks_initialized)
            and not array.shards
        ):
            problem = f"{what} lacks {absent:,} of its {array.nchunks:,} chunks, which read as {array.fill_value}"
            warn(f"{problem}. Zarr leaves out chunks that hold only that; if yours did not, copy the store again.")
        return array

    def load() -> np.ndarray:
        check_memory(math.prod(shape) * max(8, dtype.itemsize), "cpu", f"loading {what}", "convert a part of it")
        values = np.asarray(checked()[...])
        return values if values.dtype.kind in "biuf" else np.array(values.tolist(), str)

    def stream(leading: int) -> Iterator[np.ndarray]:
        array = checked()
        some = array.chunks[leading - 1]  # A chunk is unpacked whole.
        for episode in np.ndindex(shape[: leading - 1]):
            for start in range(0, shape[leading - 1], some):
                yield from array[(*episode, slice(start, start + some))]

    return Item(shape, dtype, load, stream)
