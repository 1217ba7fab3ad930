"""MATLAB files of version 5, through SciPy, and of version 7.3, which are HDF5."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.envs.spaces import leaves
from plainrl.errors import check_memory, optional_package


def as_npz(path: Path, is_hdf5: bool) -> io.BytesIO:
    """The file's matrices of numbers, with a struct's fields under names such as log/q."""
    if is_hdf5:
        with optional_package("h5py", "h5py").File(path) as file:
            members = leaves({name: file[name] for name in file if name[0] != "#"}, "")
            size = sum(member.nbytes for member in members.values())
            check_memory(2 * size, "cpu", f"loading {path}", "save a part of it")
            found = {name: member[()].T for name, member in members.items()}  # MATLAB's order.
    else:
        optional_package("scipy", "scipy")
        from scipy.io import loadmat

        found = leaves(loadmat(path, simplify_cells=True), "")
    arrays: dict[str, Any] = {}
    for name, values in found.items():
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            arrays[name[1:]] = values.squeeze()
    content = io.BytesIO()
    np.savez(content, **arrays)
    content.seek(0)
    return content
