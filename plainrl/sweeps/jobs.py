"""One run of a sweep: how it starts, and what its files say about it. Imports no torch, so Slurm jobs start at once."""

from __future__ import annotations

import fcntl
import json
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SAVED = "summary.json", "policy*.pt2", "checkpoints/*step_*.pt", "checkpoints/*.damaged"


def _read_config(path: str) -> tuple[str, ...]:
    """A --config file's settings as flags, whatever their order and comments."""
    words = []
    for key, value in sorted(tomllib.loads(Path(path).read_text("utf-8-sig")).items()):
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif isinstance(value, list):
            words += [f"--{key}", *map(str, value)]
        else:
            words.append(f"--{key}={json.dumps(value, default=str) if isinstance(value, dict) else value}")
    return tuple(words)


@dataclass(frozen=True)
class Job:
    out: Path  # The sweep's folder.
    name: str
    script: Path
    flags: tuple[str, ...]
    threads: int
    configs: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Each --config file's path, and its settings at the outset.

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
        return shlex.join([self.script.name, *self._words])

    @property
    def _words(self) -> list[str]:
        """The settings of the --config files as flags, and after them the flags that override those."""
        return [*(word for _, settings in self.configs for word in settings), *self.flags]

    def _script_checksum(self) -> str | None:
        """Of the script that last worked on the run, where args.json gives it."""
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            return json.loads((self.folder / "args.json").read_text())["script_checksum"]
        return None

    def _resumes(self) -> bool:
        """A run that failed before it saved anything starts afresh. Scripts that record no checksum would refuse."""
        if self._script_checksum():
            return any(any(self.folder.glob(pattern)) for pattern in _SAVED)
        return (self.folder / "args.json").exists()

    def _locked(self) -> bool:
        """Whether a script holds the run folder, as when someone has resumed the run by hand."""
        with suppress(OSError), (self.folder / ".lock").open() as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return True
        return False

    def _changed_config(self) -> str | None:
        """A --config file whose settings are no longer those that the sweep began with."""
        for path, settings in self.configs:
            with suppress(OSError, ValueError, RecursionError):
                if _read_config(path) == settings:
                    continue
            return path
        return None

    def note(self, message: str) -> None:
        with self.file("log").open("a") as log:
            print(message, file=log)

    def start(self, **popen: Any) -> subprocess.Popen | None:
        """Start or resume the run. None if it is still going, as when an earlier sweep was killed and it was not."""
        with self.file("log").open("a") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The process inherits the lock with its output.
            except BlockingIOError:
                return None
            except OSError:
                print("This file system has no locks: make sure that the run is not going elsewhere.", file=log)
            if self._locked():
                return None
            if self.read("done") != self.command:
                self.file("done").unlink(missing_ok=True)
            self.file("command").write_text(self.command)
            words = [sys.executable, str(self.script), *self.flags, "--threads", str(self.threads)]
            words += ["--run-dir", str(self.folder), *(["--resume"] if self._resumes() else [])]
            print(f"$ {shlex.join(words)}", file=log, flush=True)
            if path := self._changed_config():  # The run fails as any other does, and the sweep reports its last line.
                problem = f"Error: {path} has changed since the sweep began; restore it, or choose another --out."
                words = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", problem]
            return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **popen)

    def record_exit(self, code: int) -> None:
        if code == 0:
            self.file("done").write_text(self.command)
        elif code < 0:  # It had no chance to say so itself.
            self.note(f"Killed by signal {-code}.")

    def finished(self) -> bool:
        return self.read("done") == self.command and (self.folder / "summary.json").exists()

    def progress(self) -> float:
        """The share of its steps that the run has logged."""
        with suppress(
            OSError, ValueError, LookupError, RecursionError
        ):  # It has logged nothing yet, or is writing just now.
            step = (self.folder / "training_log.csv").read_text().splitlines()[-1].split(",")[0]
            return int(step) / json.loads((self.folder / "args.json").read_text())["steps"]
        return 0.0

    def last_words(self) -> str:
        lines = self.file("log").read_text(errors="replace").split("\n") if self.file("log").exists() else []
        return next((line for line in reversed(lines) if line.strip()), "It wrote no log.")
