"""The layouts that the scripts read themselves: D4RL, d3rlpy 1.x, stable-baselines and home-made arrays."""

from ..common import KEYS, read_file
from .archive import Archive, Arrays
from .options import Options

FLAGS = ()


def matches(archive: Archive) -> bool:
    return all(any(name in archive for name in KEYS[role]) for role in ("obs", "action", "reward"))


def read(archive: Archive, options: Options) -> Arrays:
    action = next(name for name in KEYS["action"] if name in archive)
    return read_file(archive.path) | {action: archive.array(action)}  # As stored: integers may be action ids.
