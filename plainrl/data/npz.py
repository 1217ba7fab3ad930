"""The NPZ file that the tools write and every offline script reads."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.dataset import Dataset, named_arrays
from plainrl.files import atomic

CHECKED = b"Written by plainrl."  # As the zip's comment it is lost when someone edits the arrays.


def write_npz(path: Path, data: Dataset) -> None:
    """Save transitions so that the file appears whole or not at all. Replaces a file that is already there."""
    arrays: dict[str, Any] = named_arrays(data)
    if data.discrete:
        ids = data.action.astype(np.int64).reshape(len(data.action), -1)
        arrays["actions"] = ids[:, 0] if ids.shape[1] == 1 else ids
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        np.savez(file, **arrays)
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = CHECKED


def is_checked(path: Path) -> bool:
    """Whether convert or collect wrote this file, so that its rows need no second look."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == CHECKED
    return False
