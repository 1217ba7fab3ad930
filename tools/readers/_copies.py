"""Notice a recording that is present twice, as when a log was also saved in another format."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..common import require, warn
from .names import _unnumbered


def copies(paths: Sequence[Path], steps: Sequence[np.ndarray]) -> list[int]:
    """The positions of the files to leave out. `steps` holds each file's observations and actions."""
    by_name: dict[Path, int] = {}
    by_content: dict[bytes, int] = {}
    found, alike = [], []
    for index, (path, values) in enumerate(zip(paths, steps, strict=True)):
        first = by_name.setdefault(stem(path), index)
        if first != index:
            same = values.shape == steps[first].shape and np.allclose(values, steps[first], 1e-5, 0, equal_nan=True)
            problem = f"{paths[first]} and {path} differ, though by their names they are one log in two formats"
            require(same, f"{problem}; remove one, or rename it if it is another recording.")
        else:
            first = by_content.setdefault(hashlib.sha256(np.ascontiguousarray(values).data).digest(), index)
            one, other = (_unnumbered(stem(each).name) for each in (path, paths[first]))
            if first != index and (one == other or not (one in other or other in one)):
                alike.append(f"{path} holds the same steps as {paths[first]}")  # A policy may well repeat itself.
                continue
        if first != index:
            warn(f"{path} is a copy of {paths[first]}, and is left out.")
            found.append(index)
    if alike:
        more = f", and {len(alike) - 1:,} more files repeat others" if len(alike) > 1 else ""
        warn(f"{alike[0]}{more}. All are read; remove any that is a copy.")
    return found


def stem(path: Path) -> Path:
    return path.with_name(re.sub(r"(?i)\.[a-z]\w*(\.gz)?$", "", path.name) or path.name)
