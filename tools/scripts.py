"""What the tools share with the six scripts: their errors, their rule on overwriting, and their checkpoints."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import bcq_discrete
import ddpg
import dql
import iql
import ppo
import td3

from .common import UsageError, require

SCRIPTS: dict[str, ModuleType] = {script.ALGORITHM: script for script in (iql, dql, bcq_discrete, td3, ddpg, ppo)}


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turn any script's errors into one line and an exit code. Each script has error classes of its own."""
    with ExitStack() as stack:
        for script in SCRIPTS.values():
            stack.enter_context(script.exit_codes())
        yield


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


def saved_args(settings: Mapping[str, Any]) -> tuple[ModuleType, Any]:
    """The script that wrote these settings, and its Args."""
    name = str(settings.get("algorithm"))
    require(name in SCRIPTS, f"the file was written by {name!r}; give one from {', '.join(SCRIPTS)}.")
    script = SCRIPTS[name]
    given = {field.name: settings[field.name] for field in fields(script.Args) if field.name in settings}
    return script, script.Args(**{key: tuple(v) if isinstance(v, list) else v for key, v in given.items()})


def load_agent(checkpoint: dict[str, Any]) -> tuple[ModuleType, Any]:
    """The script that wrote a checkpoint, and its Agent as it was then, on the CPU."""
    try:
        script, args = saved_args(checkpoint["settings"])
        agent = script.Agent(args, script.Spaces(**checkpoint["spaces"]))
        agent.load_state_dict(checkpoint["agent"])
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        problem = f"the checkpoint does not fit the networks of these scripts ({error!r:.200})"
        raise UsageError(f"{problem}; open it with the version of the script that wrote it.") from error
    return script, agent
