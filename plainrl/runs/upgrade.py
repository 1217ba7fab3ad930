"""Make runs of an earlier release resumable by today's scripts. The other tools open them as they are.

Checkpoints and args.json are rewritten in place, with the weights, settings and log that they had. Afterwards the
earlier release cannot read them. A run that needs no upgrade is left alone.

    plainrl upgrade runs/robot
    plainrl upgrade runs/awac --script awac.py
"""

import io
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
import numpy as np
import torch
import tyro

from plainrl import scripts
from plainrl.errors import TrainingError, UsageError, require, say, warn
from plainrl.files import write_file
from plainrl.flags import command, parse_args
from plainrl.runs.migrate import migrated, settings_with_notes, todays_settings
from plainrl.runs.rebuild import is_stock, rebuild
from plainrl.runs.recorded_actions import acts_as_recorded
from plainrl.runs.stored import FORMAT_VERSION, Saved, checkpoints, is_intact, read_checkpoint, saved_settings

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
        script = resuming_script(run, todays_settings(newest["settings"]), file)
        aside = run / ".upgrade"
        shutil.rmtree(aside, ignore_errors=True)
        try:
            (aside / "checkpoints").mkdir(parents=True)
            names = []
            for name, content in new_files(run, intact, newest, script):
                write_file(aside / name, content)
                names.append(name)
            require(checkpoints(run) == found, f"another process is still running {run}; stop it, or wait for its end.")
            for name in names:
                (aside / name).replace(run / name)
            for path in run.glob("checkpoints/buffer_*.pt"):
                path.with_suffix(".npy").unlink(missing_ok=True)
        except OSError as error:
            raise TrainingError(f"cannot upgrade {run} ({error.strerror}); fix that, and try again.") from error
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    tool = "finetune" if "run" in newest["settings"] else script.ALGORITHM.replace("_", "-")
    start = ["train", file] if file and tool != "finetune" else [tool]
    resume = command(*start, "--resume", "--run-dir", run)
    say(f"Upgraded {run}, which is at step {newest['step']:,}. To go on: {resume}")
    return True


@contextmanager
def locked(run: Path) -> Iterator[None]:
    path = run / ".lock"
    busy = f"another process is still running {run}; stop it, or wait for its end. If none is, delete {path}"
    require(not holds_old_lock(path), busy)
    try:
        lock = filelock.FileLock(path, timeout=0).acquire()
    except filelock.Timeout:
        raise UsageError(busy) from None
    except OSError as error:
        raise UsageError(f"cannot write in {run} ({error.strerror}); upgrade a copy of it.") from error
    with lock:
        yield


def holds_old_lock(path: Path) -> bool:
    """Format 2 took a kind of lock that filelock does not see, except on Windows."""
    with suppress(OSError, AttributeError), path.open("r+") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def resuming_script(run: Path, settings: dict[str, Any], file: Path | None) -> ModuleType:
    """No script takes an edited one's place unless it is named."""
    remedy = "make the same edits in a copy of today's script and name it with --script, or resume with the run's own"
    if file is None:
        require(is_stock(settings), f"{run} was made by an edited script; {remedy}.")
        return scripts.load(settings["algorithm"])
    script = scripts.load_file(file)
    require(script.FORMAT_VERSION == FORMAT_VERSION, f"{file} is a script of an earlier release; {remedy}.")
    return script


def handed_over(settings: dict[str, Any], script: ModuleType) -> dict[str, Any]:
    """A run belongs from now on to a script that was named for it."""
    if scripts.is_named(script):
        return settings | {"algorithm": script.ALGORITHM, "script_checksum": script.CHECKSUM}
    return settings


def new_files(run: Path, paths: list[Path], newest: Saved, script: ModuleType) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content, with the newest checkpoint last."""
    notes = migrated(newest)["notes"]
    settings = newest["settings"] | saved_settings(run)  # That may plan for more steps than the checkpoint did.
    settings = handed_over(settings_with_notes(settings, notes), script)
    if "onednn" in newest:  # The launcher keeps to it, since the two libraries of matrix products round differently.
        settings["script_libraries"] = settings["script_libraries"] | {"onednn": newest["onednn"]}
    yield "args.json", json.dumps(settings, indent=2).encode()
    if scripts.is_named(script):
        if (run / "script.py").exists():  # The run's policies still need it.
            earlier = (run / "script.py").read_bytes()
            yield f"checkpoints/script_{scripts.checksum(earlier)}.py", earlier
        yield "script.py", script.SOURCE

    for path in paths:
        stored = read_checkpoint(path)
        settings = todays_settings(stored["settings"])
        same_script = settings.get("script_checksum") == newest["settings"].get("script_checksum")
        # Those from before the run changed to its last script stay as they are, for the tools to open.
        fits = same_script or (is_stock(settings) and not scripts.is_named(script))
        if fits and stored["format_version"] < FORMAT_VERSION:
            yield from todays_files(path, stored, script)


def todays_files(path: Path, stored: Saved, script: ModuleType) -> Iterator[tuple[str, bytes]]:
    """The checkpoint, after any replay buffer of its own."""
    saved = migrated(stored)
    agent = rebuild(path, script, stored, stored["agent"])
    if scripts.is_named(script):
        problem = f"{path} recorded other outputs than {scripts.label(script)} gives with its weights"
        require(acts_as_recorded(agent, stored), f"{problem}; make the same edits in it.")
    parts = saved["parts"]
    if "memory" in parts.get("envs", {}):  # The recurrent PPO's agent now keeps this.
        agent.memory.copy_(torch.tensor(parts["envs"].pop("memory")))
    if "buffer" in parts:
        rows = read_rows(path.with_name(f"buffer_{saved['step']}.npy"), parts["buffer"].get("checksum"))
        if "episodes" in parts:  # Fine-tuning keeps its file as it is.
            parts["buffer"]["checksum"] = None if rows is None else zlib.crc32(rows.data)
        else:
            added = parts.pop("buffer")["added"]
            if rows is not None:
                buffer = torch.from_numpy(rows)
                buffer[:, -1] = agent.args.gamma * (1 - buffer[:, -1])  # From `terminated` to `discount`.
                yield f"checkpoints/buffer_{saved['step']}.pt", as_bytes({"rows": buffer, "added": added})
    saved["settings"] = handed_over(saved["settings"], script)
    saved |= {"agent": dict(agent.state_dict()), "spaces": asdict(agent.spaces), "layers": str(agent)}
    yield f"checkpoints/{path.name}", as_bytes(saved)


def as_bytes(state: Saved) -> bytes:
    content = io.BytesIO()
    torch.save(state, content)
    return content.getvalue()


def read_rows(path: Path, checksum: int | None) -> np.ndarray | None:
    """Of a replay buffer, or None if it is gone or damaged. Format 3 kept the checksum in the checkpoint."""
    if not path.exists():
        return None
    with suppress(ValueError, EOFError):
        rows = np.load(path)
        content = np.memmap(path, mode="r")
        end = content[-len(SEAL) - 8 :].tobytes()
        is_sealed = end == SEAL + b"%08x" % zlib.crc32(content[: -len(end)].data) or not end.startswith(SEAL)
        if is_sealed and checksum in (None, zlib.crc32(rows.data)):
            return rows
    warn(f"{path} is damaged, and is left as it is.")
    return None


def main(words: Sequence[str]) -> None:
    upgrade(parse_args(Args, __doc__, words))
