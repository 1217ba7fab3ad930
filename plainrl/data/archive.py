"""NPZ, HDF5 and MATLAB files behind one interface, which loads only arrays of numbers and never unpickles."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.dataset import Arrays
from plainrl.data.formats import matlab
from plainrl.envs.spaces import leaves
from plainrl.errors import UsageError, check_memory, optional_package, require

HDF5_STARTS = (0, *(2**power for power in range(9, 31)))


class Archive:
    def __init__(self, path: Path, file: Any) -> None:
        self.path, self.file, self.bytes_read = path, file, 0

    def __contains__(self, name: str) -> bool:
        return name in self.file

    def holds(self, *names: str) -> bool:
        return all(name in self for name in names)

    def members(self, group: str = "") -> list[str]:
        return sorted(self.file[group] if group else self.file)

    def header(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """An array's shape and type, without loading it."""
        require(name in self, f"{self.path} lacks {name}; if it is incomplete, save it again.")
        if isinstance(self.file, np.lib.npyio.NpzFile):
            with self.file.zip.open(f"{name}.npy") as member:  # type: ignore[union-attr]
                return npy_header(member)[::2]
        item = self.file[name]
        require(hasattr(item, "dtype"), f"{name} in {self.path} is a group; save one array instead.")
        pickled = item.attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor")  # Tianshou stores it as int8.
        return item.shape, np.dtype(object) if pickled else item.dtype

    def headers(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """Those of all the arrays, by their paths."""
        if isinstance(self.file, np.lib.npyio.NpzFile):
            names = [name[:-4] for name in self.file.zip.namelist() if name.endswith(".npy")]  # type: ignore[union-attr]
            return {name: self.header(name) for name in names}
        items = leaves({name: self.file.get(name) for name in self.file}, "").items()
        return {name[1:]: (item.shape, item.dtype) for name, item in items if getattr(item, "shape", None) is not None}

    def array(self, name: str) -> np.ndarray:
        shape, dtype = self.header(name)
        problem = "pickled objects, which are never loaded" if dtype.kind == "O" else f"{dtype} values"
        require(dtype.kind in "biuf", f"{name} in {self.path} holds {problem}; save it as an array of numbers.")
        self.bytes_read += math.prod(shape) * max(8, dtype.itemsize)
        if self.bytes_read > 1e8:  # Not worth asking the system for each of a small file's many arrays.
            check_memory(self.bytes_read, "cpu", f"loading {self.path}", "convert a part of it")
        return np.asarray(self.file[name][()])

    def tree(self, name: str, role: str) -> Arrays:
        """An array under the name `role`, or a group's arrays under names such as role/arm/angle."""
        item = self.file.get(name)
        keys = leaves(item, "") if isinstance(item, Mapping) else [""]
        return {role + key: self.array(name + key) for key in keys}

    def same_rows(self, arrays: Arrays, where: str = "") -> int:
        """The number of rows that all these arrays must have."""
        rows = {name: len(np.atleast_1d(array)) for name, array in arrays.items()}
        counts = ", ".join(f"{name} {count:,}" for name, count in rows.items())
        problem = f"the arrays of {where or 'the data'} in {self.path} differ in length ({counts})"
        require(len(set(rows.values())) == 1, f"{problem}; save it again with one row per step.")
        return max(rows.values())


def npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    old = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(6)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path and its permissions.") from error
    require(start, f"{path} is empty; save or copy it again.")
    return start


def is_archive(path: Path) -> bool:
    return first_bytes(path).startswith((b"PK", b"MATLAB")) or is_hdf5(path)


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:  # HDF5 may begin after a block of the user's own.
        return any(file.seek(at) == at and file.read(4) == b"\x89HDF" for at in HDF5_STARTS)


def refuse_pickle(path: Path) -> None:
    start = first_bytes(path)
    pickled = path.suffix.lower() in (".pkl", ".pickle") or start[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
    if start.startswith(b"PK"):  # torch.save puts its pickle in a zip file.
        with damage_reported(path), zipfile.ZipFile(path) as file:
            pickled |= any(name.endswith("/data.pkl") for name in file.namelist())
    require(
        not pickled,
        f"{path} is a pickle, which can run any code and is never loaded. If you trust it, load it in your own Python "
        "and save HDF5 instead: buffer.save_hdf5('data.hdf5') for a Tianshou buffer, or for a dict of observations, "
        "actions, rewards and end flags: with h5py.File('data.hdf5', 'w') as file: file.update(arrays)",
    )


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in as many ways as there are decoders.
        raise UsageError(f"cannot read {path} ({error}); if it is cut off or damaged, copy it again.") from error


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    require(is_archive(path), f"{path} is neither NPZ nor HDF5; save it with numpy.savez.")
    with damage_reported(path), path.open("rb") as stream:
        if first_bytes(path) == b"MATLAB":
            opened = np.load(matlab.as_npz(path, is_hdf5(path)), allow_pickle=False)
        elif first_bytes(path).startswith(b"PK"):
            opened = np.load(stream, allow_pickle=False)
        else:
            opened = optional_package("h5py", "h5py").File(path)
        with opened as file:
            yield Archive(path, file)
