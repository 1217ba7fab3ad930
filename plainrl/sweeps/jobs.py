"""One run of a sweep: how it starts, and what its files say about it. Imports no torch, so Slurm jobs start at once."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from plainrl import scripts
from plainrl.data.minari import find_minari
from plainrl.errors import UsageError
from plainrl.sweeps.grid import by_flag, config_settings, meanings

SAVED = "summary.json", "policy*.pt2", "checkpoints/*step_*.pt", "checkpoints/*.damaged"


def has_flock(path: Path) -> bool:
    """Whether this file system has locks that end with their process."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_UN)
    except OSError:
        return False
    return True


def checksum_of_data(source: str) -> str:
    """Of a dataset's file, or of all the files of a Minari dataset. It is empty if there are none."""
    path = Path(os.path.expanduser(source))
    folder = find_minari(path) if source else None
    files = sorted(folder.rglob("*")) if folder else [path]
    checksums = []
    for file in filter(Path.is_file, files):
        with file.open("rb") as content:
            checksums.append(hashlib.file_digest(content, "sha256").digest())
    return scripts.checksum(b"".join(checksums)) if checksums else ""


@dataclass(frozen=True)
class Job:
    out: Path  # The sweep's folder.
    name: str
    script: Path
    starter: tuple[str, ...]  # The words that start the script.
    flags: tuple[str, ...]
    threads: int
    configs: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Each --config file's path, and its settings at the outset.
    data: str = ""  # The checksum of its dataset's files.

    @property
    def folder(self) -> Path:
        return self.out / self.name

    def file(self, kind: str) -> Path:
        return self.out / "logs" / f"{self.name}.{kind}"

    def read(self, kind: str) -> str | None:
        return self.file(kind).read_text() if self.file(kind).exists() else None

    @property
    def command(self) -> str:
        """What decides the result. A run counts as finished only for the command that finished it."""
        return shlex.join([self.script.name, *self.words])

    @property
    def words(self) -> list[str]:
        """The settings of the --config files as flags, and after them the flags that override those."""
        return [*(word for _, settings in self.configs for word in settings), *self.flags]

    @property
    def dataset(self) -> str:
        return "".join(by_flag(self.words, {}).get("dataset", []))

    def script_checksum(self) -> str | None:
        """Of the script that last worked on the run, where args.json gives it."""
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            return json.loads((self.folder / "args.json").read_text())["script_checksum"]
        return None

    def resumes(self) -> bool:
        """A run that failed before it saved anything starts afresh. Scripts that record no checksum would refuse."""
        if self.script_checksum():
            return any(any(self.folder.glob(pattern)) for pattern in SAVED)
        return (self.folder / "args.json").exists()

    def locked(self) -> bool:
        """Whether a script holds the run folder: one that outlived an earlier sweep, or that was resumed by hand."""
        if not (self.folder / ".lock").exists() or not has_flock(self.folder / ".lock"):
            return False  # Without flock, nothing says that the holder lives. The script then names the file to delete.
        try:
            with filelock.FileLock(self.folder / ".lock", timeout=0):
                return False
        except filelock.Timeout:
            return True

    def changed_input(self) -> str | None:
        """A dataset or a --config file that no longer holds what the sweep began with."""
        if self.data and checksum_of_data(self.dataset) != self.data:
            return self.dataset
        for path, settings in self.configs:
            with suppress(UsageError):
                if config_settings(path) == settings:
                    continue
            return path
        return None

    def note(self, message: str) -> None:
        with self.file("log").open("a") as log:
            print(message, file=log)

    def start(self, **popen: Any) -> subprocess.Popen | None:
        """Start or resume the run. None if it is going in another process."""
        if self.locked():
            return None
        if not self.is_done():
            self.file("done").unlink(missing_ok=True)
        self.file("command").write_text(self.command)
        if self.data:
            self.file("data").write_text(self.data)
        words = [*self.starter, *self.flags, "--threads", str(self.threads)]
        words += ["--run-dir", str(self.folder), *(["--resume"] if self.resumes() else [])]
        self.note(f"$ {shlex.join(words)}")
        if path := self.changed_input():  # The run fails as any other does, and the sweep reports its last line.
            problem = f"Error: {path} has changed since the sweep began; restore it, or choose another --out."
            words = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", problem]
        with self.file("log").open("a") as log:
            return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **popen)

    def record_exit(self, code: int) -> None:
        if code == 0:
            self.file("done").write_text(self.command)
        elif code < 0:  # It had no chance to say so itself.
            self.note(f"Killed by signal {-code}.")

    def finished(self) -> bool:
        return self.is_done() and (self.folder / "summary.json").exists()

    def is_done(self) -> bool:
        """Whether this command has ended well. Earlier releases spelt a config's settings otherwise."""
        done = shlex.split(self.read("done") or "")
        return bool(done) and meanings(done[1:]) == meanings(self.words)

    def progress(self) -> float:
        """The share of its steps that the run has logged."""
        with suppress(OSError, ValueError, LookupError, RecursionError):  # It has logged nothing, or is writing now.
            step = (self.folder / "training_log.csv").read_text().splitlines()[-1].split(",")[0]
            return int(step) / json.loads((self.folder / "args.json").read_text())["steps"]
        return 0.0

    def last_words(self) -> str:
        lines = self.file("log").read_text(errors="replace").split("\n") if self.file("log").exists() else []
        return next((line for line in reversed(lines) if line.strip()), "It wrote no log.")


Event = tuple[list[Job], list[Job]]  # The runs that are going, and those that have ended since the last event.
