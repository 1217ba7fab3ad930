"""Matching and ordering the names of columns, keys and files."""

import math
import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from plainrl.errors import require

MOST_NAMES = 1_000_000


def check_count(count: int, what: str) -> None:
    """A small file can declare any number of names or columns."""
    require(count <= MOST_NAMES, f"{what} has {count:,} values, and {MOST_NAMES:,} is the most; fix or remove it.")


def check_text(what: str, shape: tuple[int, ...], item_size: int) -> None:
    check_count(math.prod(shape), what)
    require(math.prod(shape) * item_size <= 2**28, f"{what} holds over 256 MB of text; fix or remove it.")


def plain(name: str, keep: str = "") -> str:
    """A name without its letter case and punctuation: "Joint Pos [0] " becomes joint_pos_0."""
    return re.sub(rf"[^\w{keep}]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def folded(label: str) -> str:
    """What the spellings of a label share: "New  York" and "new york." are one."""
    text = re.sub(r"\x1b\[[0-9;]*m|[\x00\u200b\ufeff]", "", unicodedata.normalize("NFKC", label))
    return " ".join(text.casefold().split()).removesuffix(".")


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts episode_2 before episode_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def by_number(names: Sequence[str]) -> list[str]:
    """Names that differ only in their numbers, sorted by those. Any other names keep their order."""
    if len({re.sub(r"\d+", "#", plain(name)) for name in names}) > 1:
        return list(names)
    return sorted(names, key=lambda name: natural_order(plain(name)))


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """The name that is exactly `pattern`, else those that fit it in any letter case, with * and ? as wildcards."""
    if pattern in names:
        return [pattern]
    wanted = plain(pattern, keep="*?")
    found = [name for name in names if name and fnmatchcase(plain(name), wanted)]
    return by_number(found or [name for name in names if name and fnmatchcase(bare_name(name), wanted)])


def dotted(name: str) -> list[str]:
    """A name and the groups above it: a, a.b and a.b.c."""
    return list(accumulate(name.split("."), "{}.{}".format))


def reaches_into(patterns: Sequence[str], group: str) -> bool:
    """Whether one of the patterns names a topic or a file, or something in it."""
    return any(matching(part, [group]) for pattern in patterns for part in dotted(pattern))


@lru_cache(maxsize=4096)
def bare_name(name: str) -> str:
    """A plain name without its unit: "Reward (pts)" becomes reward. "Reward (total)" is another thing."""
    return plain(re.sub(r"(?i)(?<=\w)\s*[(\[](?!\d+[)\]]|cum|tot|sum|mean|av|prev|next)[^()\[\]]*[)\]]\s*$", "", name))


def format_suffix(path: Path) -> str:
    """What says the format: .csv for log.CSV and for log.csv.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def unnumbered(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def numbered(name: str, width: int) -> list[str]:
    """A name for each value of a vector."""
    check_count(width, f"a row of {name}")
    return [name] if width == 1 else [f"{name}_{index}" for index in range(width)]
