"""Recognise a dataset's format, and read it as flat arrays under the names in KEYS."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from plainrl.data.archive import Archive, Arrays, is_archive, open_archive, refuse_pickle
from plainrl.data.cameras.frames import encode_loaded
from plainrl.data.formats import (
    array_steps,
    d3rlpy,
    dppo,
    flat,
    folders,
    imitation,
    lerobot,
    ogbench,
    robomimic,
    ros,
    tianshou,
    zarr_store,
)
from plainrl.data.formats.episodes import success_in
from plainrl.data.lazy_arrays import Shelf, open_shelf, shelf_of
from plainrl.data.minari import read_minari
from plainrl.data.names import format_suffix, unnumbered
from plainrl.data.options import Options
from plainrl.envs.spaces import Part, numeric_parts
from plainrl.errors import optional_package, require

# Each has `matches(archive)`, `read(archive, options)` and the FLAGS that it heeds. The first match reads the file,
# and `flat` any other.
LAYOUTS = (tianshou, d3rlpy, robomimic, imitation, dppo, ogbench)
TABLE_SUFFIXES = tuple(suffix for kind in folders.TABLE_KINDS for suffix in kind)


def read_sources(
    sources: Sequence[str], options: Options, out: Path | None = None
) -> Iterator[tuple[str, Arrays, list[Part] | None]]:
    """Each dataset among the sources, with its name. Tables, or files of one episode each, make one between them."""
    paths = [Path(source) for source in sources]
    if len(paths) > 1 and (arrays := read_together(paths, options)):
        yield sources[0], arrays, None
        return
    for source, path in zip(sources, paths, strict=True):
        if ros.matches(path):
            yield source, read_tables([path], options), None
        elif zarr_store.matches(path):
            yield source, zarr_store.read(path, options), None
        elif path.is_file():
            yield source, read_file(path, options), None
        elif lerobot.matches(path):
            yield source, lerobot.read(path, options), None
        elif path.is_dir() and not is_minari(path):
            found = folders.recordings_in(path, out)
            arrays = read_together(found, options)
            require(arrays or found != [path], f"{path} mixes .npy files with other data; name one file in it.")
            if arrays:
                yield source, arrays, None
            else:
                yield from read_sources([*map(str, found)], options)
        else:
            yield source, *read_recorded(source, options)


def needs_converting(path: Path) -> bool:
    """Whether only convert reads this source, and not the loader."""
    if path.is_dir():
        return not is_minari(path)
    return path.is_file() and (format_suffix(path) in (*TABLE_SUFFIXES, *ros.SUFFIXES) or zarr_store.matches(path))


def is_minari(folder: Path) -> bool:
    recorded = (folder / "metadata.json").is_file() and any(
        (folder / name).exists() for name in ("main_data.hdf5", "0")
    )
    return recorded or (folder / "data" / "metadata.json").is_file()


def read_recorded(source: str, options: Options) -> tuple[Arrays, list[Part] | None]:
    arrays, recorded = read_minari(source)
    options.allow_only(("image_encoder",), source)
    if options.reads_success:
        marks = []
        for episode in recorded.iterate_episodes():  # Infos may include one from the reset.
            marks.append(success_in(episode.infos or {}, options, source)[-len(episode.rewards) :])
        arrays["success"] = np.concatenate(marks)
    parts = numeric_parts(recorded.observation_space)
    if options.image_encoder:
        encode_loaded(source, arrays, parts, options)
    return arrays, parts


def read_together(paths: list[Path], options: Options) -> Arrays | None:
    if all(path.is_file() and format_suffix(path) in TABLE_SUFFIXES for path in paths):
        return read_tables(paths, options)
    if not all(is_episode(path, options) for path in paths):
        return None

    def shelves() -> Iterator[tuple[Path, Shelf]]:
        for path in tqdm(paths, leave=False, disable=None):
            with open_shelf(path) as shelf:
                yield path, shelf

    options.allow_only(flat.FLAGS, paths[0])
    return array_steps.read(shelves(), options)


def is_episode(path: Path, options: Options) -> bool:
    if zarr_store.matches(path):
        return False
    if path.is_dir():
        own = folders.visible(path)
        archives = [file for file in own if file.suffix.lower() in folders.ARCHIVE_SUFFIXES]
        numbered = len({unnumbered(file.name) for file in archives}) < len(archives)
        return folders.has_arrays(own) and not (numbered or is_minari(path) or folders.tables_among(own, 1))
    if not path.is_file() or format_suffix(path) in TABLE_SUFFIXES or not is_archive(path):
        return False
    refuse_pickle(path)
    with open_archive(path) as archive:
        layout = layout_of(archive, options)
        plain = layout is flat or (layout is ogbench and not ("valids" in archive or options.rewards_file))
        return plain and array_steps.is_one_episode(path, shelf_of(archive), options)


def layout_of(archive: Archive, options: Options) -> Any:
    layout = next((layout for layout in LAYOUTS if layout.matches(archive)), flat)
    named = any(getattr(options, name) not in (None, (), False, "none") for name in {*flat.FLAGS} - {"image_encoder"})
    return flat if layout is ogbench and named else layout  # Home-made files use OGBench's names too.


def read_file(path: Path, options: Options) -> Arrays:
    folders.refuse_known_formats(path, [path])
    refuse_pickle(path)
    if format_suffix(path) in TABLE_SUFFIXES:
        return read_tables([path], options)
    problem = f"{path} is not NPZ, HDF5, MATLAB, a ROS bag or a table ({', '.join(TABLE_SUFFIXES)})"
    require(
        path.suffix.lower() != ".npy", f"{path} is a single array; name the folder that holds a .npy file for each."
    )
    require(is_archive(path), f"{problem}; save it as one of those or, if it was one, copy it again.")
    with open_archive(path) as archive:
        layout = layout_of(archive, options)
        options.allow_only((*layout.FLAGS, "image_encoder"), path)
        arrays = layout.read(archive, options)
        if options.image_encoder and "image_encoder" not in layout.FLAGS:
            encode_loaded(path, arrays, None, options)
        if options.reads_success and "success" not in arrays:
            arrays["success"] = success_in(shelf_of(archive), options, path)
        return arrays


def read_tables(paths: list[Path], options: Options) -> Arrays:
    for package in "pandas", "pyarrow":
        optional_package(package, "pandas pyarrow")
    from plainrl.data.tables import signals, table

    if options.joins_signals or ros.matches(paths[0]):
        options.allow_only(signals.FLAGS, paths[0])
        return table.role_arrays(signals.load_joined(paths, options), options)
    options.allow_only((*table.FLAGS, *table.RLLIB_FLAGS), paths[0])
    return table.read(paths, options)
