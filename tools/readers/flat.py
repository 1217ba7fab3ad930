"""Arrays known by their names: D4RL, d3rlpy 1.x, stable-baselines and home-made files, as the scripts read them."""

from pathlib import Path

from . import _array_roles, _array_steps
from ._shelf import chosen, numbered_groups, shelf_of
from .archive import Archive, Arrays
from .options import Options

FLAGS = _array_roles.FLAGS


def matches(archive: Archive) -> bool:
    return {"obs", "action"} <= _array_roles.find_roles(archive.path, shelf_of(archive), Options()).keys()


def read(archive: Archive, options: Options) -> Arrays:
    shelf = shelf_of(archive)
    groups, words = numbered_groups(shelf), options.action or _array_roles.NAMES["action"]
    beside = any(chosen(word, [name for name in shelf if "/" not in name]) for word in words)
    if groups and not beside and any(chosen(word, [*next(iter(groups.values()))]) for word in words):
        return _array_steps.read([(Path(archive.path, name), own) for name, own in groups.items()], options)
    return _array_steps.read([(archive.path, shelf)], options)
