"""Notice a recording that is present twice, as when a log was also saved in another format."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plainrl.data.names import format_suffix, unnumbered
from plainrl.errors import require, warn

FORMAT = r"(?i)\.(csv|tsv|tab|txt|xlsx|parquet|pq|ndjson|jsonl?|npz|h5|hdf5?)(\.gz)?$"


def copies(paths: Sequence[Path], steps: Sequence[np.ndarray], unique: bool = False) -> list[int]:
    """The positions of the files to leave out. `steps` holds each file's observations and actions.

    A policy may repeat itself, so equal steps make a copy only if the names suggest it, or if episodes are `unique`.
    """
    by_name: dict[Path, int] = {}
    by_glimpse: dict[tuple[int, bytes], int] = {}
    found, alike = [], []
    for index, (path, values) in enumerate(zip(paths, steps, strict=True)):
        with np.errstate(over="ignore"):  # Coarsely, since formats round differently.
            glimpse = len(values), values[[len(values) // 2, -1]].astype(np.float16).tobytes()
        namesake, lookalike = by_name.setdefault(stem(path), index), by_glimpse.setdefault(glimpse, index)
        if (first := lookalike if namesake == index else namesake) == index:
            continue
        same = values.shape == steps[first].shape and np.allclose(values, steps[first], 1e-4, 0, equal_nan=True)
        problem = f"{paths[first]} and {path} differ, though by their names they are one log in two formats"
        require(same or namesake == index, f"{problem}; remove one, or rename it if it is another recording.")
        one, other = (unnumbered(stem(each).name) for each in (path, paths[first]))
        renamed = format_suffix(path) != format_suffix(paths[first]) or (
            one != other and (one in other or other in one)
        )
        if same and (unique or renamed or namesake != index):
            warn(f"{path} is a copy of {paths[first]}, and is left out.")
            found.append(index)
        elif same:
            alike.append(f"{path} holds the same steps as {paths[first]}")
    if alike:
        more = f", and {len(alike) - 1:,} more files repeat others" if len(alike) > 1 else ""
        warn(f"{alike[0]}{more}. All are read; remove any that is a copy.")
    return found


def stem(path: Path) -> Path:
    return path.with_name(re.sub(FORMAT, "", path.name) or path.name)
