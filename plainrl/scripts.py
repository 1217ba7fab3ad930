"""What the tools share with the six scripts: their errors, their rule on overwriting, and their checkpoints."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import bcq_discrete
import ddpg
import dql
import iql
import ppo
import td3
from iql import load_checkpoint
from plainrl.errors import UsageError, check_memory, check_range, require
from plainrl.runs import rebuild

SCRIPTS: dict[str, ModuleType] = {script.ALGORITHM: script for script in (iql, dql, bcq_discrete, td3, ddpg, ppo)}


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turn any script's errors into one line and an exit code. Each script has error classes of its own."""
    try:
        yield
    except BaseException:
        with ExitStack() as stack:
            for script in *SCRIPTS.values(), *rebuild.IMPORTED:  # Only now is it known which --script has named.
                stack.enter_context(script.exit_codes())
            raise


def _at_home(args: Any, *names: str) -> Any:
    """With ~ expanded in these paths, for a caller in Python. The command line has had that done."""
    given = {name: path for name in names if (path := getattr(args, name))}
    return replace(args, **{name: type(path)(os.path.expanduser(path)) for name, path in given.items()})


def _use_threads(args: Any) -> None:
    """Within the scripts' limits: torch dies, with no message, of more threads than the system will start."""
    check_range(args, f"[1, {max(256, os.cpu_count() or 1)}]", "threads")
    check_memory(2e7 * args.threads, "cpu", "that number of threads", "lower --threads")
    torch.set_num_threads(args.threads)


def check_output(path: Path, suffix: str, overwrite: bool) -> None:
    """Refuse now, and not after the work, a file that cannot or must not be written."""
    require(path.suffix.lower() == suffix and not path.is_dir(), f"cannot write {path}; name a {suffix} file.")
    require(overwrite or not path.exists(), f"{path} already exists; choose another name, or add --overwrite.")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    require(folder.is_dir() and os.access(folder, os.W_OK), f"cannot write in {folder}; choose another place.")


def newest_checkpoint(run: Path) -> Path:
    saved = [path for path in run.glob("checkpoints/step_*.pt") if path.stem[5:].isdigit()]
    require(saved, f"{run} holds no checkpoints/step_N.pt; name the --run-dir of a run that has saved one.")
    return max(saved, key=lambda path: int(path.stem[5:]))


def _script_for(settings: Mapping[str, Any], script: str | Path | None) -> ModuleType:
    """The script that the user has named, else the stock one of the run's algorithm."""
    if script is not None:
        return rebuild.import_script(script)
    if (name := str(settings.get("algorithm"))) not in SCRIPTS:
        raise rebuild.Mismatch(f"was written by {name!r}, which is none of {', '.join(SCRIPTS)}")
    return SCRIPTS[name]


@contextmanager
def _naming_the_remedy(file: Path | None, settings: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except rebuild.Mismatch as error:
        raise rebuild.Mismatch(f"{file or 'the file'} {error}; {rebuild.advice(file, settings)}.") from error


def saved_args(settings: Mapping[str, Any], script: str | Path | None = None) -> tuple[ModuleType, Any]:
    """The script that wrote these settings, and its Args. `script` is the file of an edited copy."""
    with _naming_the_remedy(None, settings):
        module = _script_for(settings, script)
        return module, rebuild.make_args(module, settings)


def load_agent(
    checkpoint: dict[str, Any], script: str | Path | None = None, file: Path | None = None
) -> tuple[ModuleType, Any]:
    """The script that wrote a checkpoint, and its Agent as it was then, on the CPU and checked against the probes."""
    settings = checkpoint.get("settings")
    if not isinstance(settings, dict):
        raise UsageError(f"{file or 'the file'} is not a checkpoint of these scripts; name one of a run's.")
    with _naming_the_remedy(file, settings):
        module = _script_for(settings, script)
        return module, rebuild.restore_agent(module, checkpoint)


def _open_checkpoint(run: str | Path) -> tuple[Path, dict[str, Any]]:
    """A checkpoint that is named, or a run folder's newest."""
    path = Path(os.path.expanduser(run))
    require(path.exists(), f"{path} does not exist; name a run folder or a checkpoint.")
    require(path.suffix != ".pt2", f"{path} holds only a policy; give its run folder.")
    file = path if path.is_file() else newest_checkpoint(path)
    return file, load_checkpoint(file)
