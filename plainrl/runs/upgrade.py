"""Make runs of an earlier release resumable by today's scripts. The other tools open them as they are.

Checkpoints and args.json are rewritten in place, with the weights, settings and log that they had. Afterwards the
earlier release cannot read them. A run that needs no upgrade is left alone.

    plainrl upgrade runs/robot
    plainrl upgrade runs/awac --script awac.py
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
import numpy as np
import torch
import tyro

from plainrl import scripts
from plainrl.errors import TrainingError, UsageError, require, say, warn
from plainrl.files import atomic, write_file
from plainrl.flags import parse_args
from plainrl.runs.migrate import migrated, todays_settings
from plainrl.runs.rebuild import Mismatch, check_settings, is_old, rebuild, trained_by
from plainrl.runs.stored import FORMAT_VERSION, Saved, checkpoints, is_intact, read_checkpoint

GONE = ("probes", "loose", "best_loose", "best_policy", "best_return", "other_rngs")  # Read by no script of today.
SEAL = b"\nPlainRL CRC-32 "  # In format 2, this and a checksum of what came before it ended a buffer's file.


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]  # Run folders.
    script: Path | None = None  # For the run of an edited script: a copy of today's with the same edits. It is run.


def upgrade(args: Args) -> list[Path]:
    """Returns the runs that needed it."""
    require(args.runs, "no run was given; name its folder.")
    runs = [Path(os.path.expanduser(run)) for run in args.runs]
    for run in runs:
        require(checkpoints(run), f"{run} holds no checkpoints/step_N.pt; name the folder of a run that has saved one.")
    return [run for run in runs if upgrade_run(run, args.script)]


def upgrade_run(run: Path, file: Path | None) -> bool:
    """Every new file is written aside before any replaces an old one, and the newest checkpoint comes last.

    So a failure changes nothing, and a run that is killed among the renames still counts as old, and is finished later.
    """
    with locked(run):
        found = checkpoints(run)
        intact = [path for path in found.values() if is_intact(path)]
        require(intact, f"every checkpoint in {run} is damaged; copy them again.")
        newest = read_checkpoint(intact[-1])
        if newest["format_version"] == FORMAT_VERSION:
            say(f"{run} needs no upgrade.")
            return False
        for path in (path for path in found.values() if path not in intact):
            warn(f"{path} is damaged, and is left as it is.")
        script = resuming_script(run, newest["settings"], file)
        aside = run / ".upgrade"
        shutil.rmtree(aside, ignore_errors=True)
        try:
            (aside / "checkpoints").mkdir(parents=True)
            names = write_beside(run, aside, newest, script) + write_checkpoints(intact, aside, newest, script, file)
            require(checkpoints(run) == found, f"another process is still running {run}; stop it, or wait for its end.")
            for name in names:
                (aside / name).replace(run / name)
        except OSError as error:
            raise TrainingError(f"cannot upgrade {run} ({error.strerror}); mend that, and try again.") from error
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    say(f"Upgraded {run}, which --resume takes on from step {newest['step']:,}.")
    return True


@contextmanager
def locked(run: Path) -> Iterator[None]:
    lock = filelock.FileLock(run / ".lock", timeout=0)
    try:
        with (run / ".lock").open("a") as file:
            busy = holds_old_lock(file.fileno())
        if not busy:
            lock.acquire()
    except filelock.Timeout:
        busy = True
    except OSError as error:
        raise UsageError(f"cannot write in {run} ({error.strerror}); upgrade a copy of it.") from error
    require(not busy, f"another process is still running {run}; stop it, or wait for its end.")
    try:
        yield
    finally:
        lock.release()


def holds_old_lock(descriptor: int) -> bool:
    """Format 2 took a kind of lock that filelock does not see, except on Windows."""
    try:
        if hasattr(os, "lockf"):
            os.lockf(descriptor, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    return False


def resuming_script(run: Path, settings: dict[str, Any], file: Path | None) -> ModuleType:
    """Recorded outputs vouch for the networks alone. So no script takes an edited one's place unless it is named."""
    remedy = "make the same edits in a copy of today's script and name it with --script, or resume with the run's own"
    if file is None:
        stock = settings.get("algorithm") in scripts.NAMES and scripts.load(settings["algorithm"])
        if not (stock and trained_by(stock, settings)):
            raise UsageError(f"{run} was made by an edited script, whose update may differ from today's; {remedy}.")
    script = scripts.load(settings["algorithm"]) if file is None else scripts.load_file(file)
    require(not is_old(script), f"{file} is a script of an earlier release; {remedy}.")
    try:
        check_settings(script, settings)
    except Mismatch as error:
        raise UsageError(f"{run} {error}; {remedy}.") from error
    return script


def handed_over(settings: dict[str, Any], script: ModuleType) -> dict[str, Any]:
    """A run belongs from now on to a script that was named for it."""
    named = {"algorithm": script.ALGORITHM, "script_checksum": scripts.checksum_of(script)}
    return settings | named if scripts.is_named(script) else settings


def write_beside(run: Path, aside: Path, newest: Saved, script: ModuleType) -> list[str]:
    """What lies beside the checkpoints: args.json, and a named script. Returns the names."""
    settings, files = newest["settings"], {}
    with suppress(OSError, ValueError, TypeError):  # It may plan for more steps than the checkpoint did.
        settings = settings | json.loads((run / "args.json").read_text())
    settings = handed_over(todays_settings(settings), script)
    if "onednn" in newest:  # The launcher keeps to it, since the two libraries of matrix products round differently.
        settings["script_libraries"] = settings["script_libraries"] | {"onednn": newest["onednn"]}
    files["args.json"] = json.dumps(settings, indent=2).encode()
    if scripts.is_named(script):
        if (run / "script.py").exists() and not (run / (until := f"script_until_{newest['step']}.py")).exists():
            files[until] = (run / "script.py").read_bytes()
        files["script.py"] = Path(str(script.__file__)).read_bytes()
    for name, content in files.items():
        write_file(aside / name, content)
    return list(files)


def write_checkpoints(
    paths: list[Path], aside: Path, newest: Saved, script: ModuleType, file: Path | None
) -> list[str]:
    """Oldest first. Those from before the run changed to its last script stay as they are, for the tools to open."""
    names = []
    for path in paths:
        stored = read_checkpoint(path)
        checksums = {each["settings"].get("script_checksum") for each in (stored, newest)}
        if stored["format_version"] < FORMAT_VERSION and (
            len(checksums) == 1 or trained_by(script, stored["settings"])
        ):
            names.append(f"checkpoints/{path.name}")
            with atomic(aside / names[-1]) as out:
                torch.save(todays_checkpoint(path, stored, file), out)
    return names


def todays_checkpoint(path: Path, stored: Saved, file: Path | None) -> Saved:
    script, agent = rebuild(path, stored, stored["agent"], file)
    saved = {key: value for key, value in migrated(stored).items() if key not in GONE}
    if buffer := saved["parts"].get("buffer"):
        buffer["checksum"] = buffer_checksum(path.with_name(f"buffer_{saved['step']}.npy"))
    saved["settings"] = handed_over(saved["settings"], script)
    return saved | {"agent": dict(agent.state_dict()), "probe": script.probe(agent)}


def buffer_checksum(path: Path) -> int | None:
    """Of its rows. With None, for a buffer that is gone or damaged, a script goes back to the checkpoint before."""
    if not path.exists():
        return None
    with suppress(ValueError, EOFError):
        content, rows = np.memmap(path, mode="r"), np.load(path, mmap_mode="r")
        body, end = content[: -len(SEAL) - 8], content[-len(SEAL) - 8 :].tobytes()
        if not end.startswith(SEAL) or end == SEAL + b"%08x" % zlib.crc32(body.data):
            return zlib.crc32(rows.data)
    warn(f"{path} is damaged, so the run cannot be resumed from that step.")
    return None


def main(words: Sequence[str]) -> None:
    upgrade(parse_args(Args, __doc__, words))
