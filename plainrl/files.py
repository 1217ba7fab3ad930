"""Writing files safely, and finding those that come with the package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from plainrl.errors import require

PACKAGE = Path(__file__).resolve().parent


def shipped(folder: str) -> Path:
    """configs or recipes: inside the package once it is installed, and beside it in a clone."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that it appears whole or not at all, whenever the process dies."""
    unfinished = path.with_name(f".{os.urandom(4).hex()}.partial")  # Another process may write the same path.
    try:
        with unfinished.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    with atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def check_output(path: Path, suffix: str, overwrite: bool) -> None:
    """Refuse now, and not after the work, a file that cannot or must not be written."""
    require(path.suffix.lower() == suffix and not path.is_dir(), f"cannot write {path}; name a {suffix} file.")
    require(overwrite or not path.exists(), f"{path} already exists; choose another name, or add --overwrite.")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    require(folder.is_dir() and os.access(folder, os.W_OK), f"cannot write in {folder}; choose another place.")


def at_home(args: Any, *names: str) -> Any:
    """With ~ expanded in these paths, for a caller in Python. The command line has had that done."""
    given = {name: path for name in names if (path := getattr(args, name))}
    return replace(args, **{name: type(path)(os.path.expanduser(path)) for name, path in given.items()})
