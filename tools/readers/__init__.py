"""Recognise a dataset's format, and read it as flat arrays under the names in KEYS."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..common import UsageError, optional_package, read_minari, require, space_parts
from . import d3rlpy, dppo, flat, imitation, ogbench, robomimic, tianshou
from .archive import Arrays, is_archive, open_archive, refuse_pickle
from .names import natural_order
from .options import Options

# Each has `matches(archive)`, `read(archive, options)` and the FLAGS that it heeds. The first match reads the file.
LAYOUTS = (tianshou, d3rlpy, robomimic, imitation, dppo, ogbench, flat)
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".parquet", ".pq")


def read_source(source: str, options: Options) -> tuple[Arrays, list[dict[str, Any]] | None]:
    """The arrays for build_dataset, and the parts of an observation where the source describes them."""
    path = Path(source)
    if path.is_file():
        return read_file(path, options), None
    if path.is_dir() and not any((folder / "metadata.json").is_file() for folder in (path, path / "data")):
        return read_tables(tables_in(path), options), None
    arrays, recorded = read_minari(source)
    options.allow_only((), source)
    arrays["discrete_action"] = np.array(not isinstance(recorded.action_space, gym.spaces.Box))
    return arrays, space_parts(recorded.observation_space)


def read_file(path: Path, options: Options) -> Arrays:
    refuse_pickle(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_tables([path], options)
    kinds = f"NPZ, HDF5 or a table ({', '.join(TABLE_SUFFIXES)})"
    require(is_archive(path), f"{path} is damaged, or is not {kinds}; copy it again, or save it as one of those.")
    with open_archive(path) as archive:
        for layout in LAYOUTS:
            if layout.matches(archive):
                options.allow_only(layout.FLAGS, path)
                return layout.read(archive, options)
        found = ", ".join(archive.members()[:20]) or "no arrays"
    wanted = "observations, actions, rewards and end flags such as terminations and truncations"
    raise UsageError(f"{path} holds {found}, which is no known layout; save arrays named {wanted}.")


def tables_in(folder: Path) -> list[Path]:
    """The folder's tables in natural order, without hidden files, Excel's lock files, and notes in .txt files."""
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith((".", "~$"))]
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES]
    tables = [path for path in tables if path.suffix.lower() != ".txt"] or tables
    require(tables, f"{folder} holds no tables and is no Minari dataset; name a file in it, or another folder.")
    return sorted(tables, key=lambda path: natural_order(path.name))


def read_tables(paths: list[Path], options: Options) -> Arrays:
    for package in "pandas", "pyarrow":
        optional_package(package, "pandas pyarrow")
    from . import table  # Only now, since the other formats do without pandas.

    options.allow_only(table.FLAGS, paths[0])
    return table.read(paths, options)
