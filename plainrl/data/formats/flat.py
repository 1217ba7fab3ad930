"""Arrays known by their names: D4RL, d3rlpy 1.x, stable-baselines and home-made files, as the scripts read them."""

from pathlib import Path

from plainrl.data.archive import Archive, Arrays
from plainrl.data.formats import array_roles, array_steps
from plainrl.data.lazy_arrays import Shelf, chosen, numbered_groups, shelf_of
from plainrl.data.options import Options

FLAGS = array_roles.FLAGS


def read(archive: Archive, options: Options) -> Arrays:
    return read_shelf(archive.path, shelf_of(archive), options)


def read_shelf(path: Path, shelf: Shelf, options: Options) -> Arrays:
    groups, words = numbered_groups(shelf), options.action or array_roles.NAMES["action"]
    beside = any(chosen(word, [name for name in shelf if "/" not in name]) for word in words)
    if groups and not beside and any(chosen(word, [*next(iter(groups.values()))]) for word in words):
        return array_steps.read([(path / name, own) for name, own in groups.items()], options)
    return array_steps.read([(path, shelf)], options)
