"""Which run --resume means, and the settings that it goes on with."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from plainrl import scripts
from plainrl.envs.imports import check_import
from plainrl.errors import UsageError, require
from plainrl.flags import command, setting_words
from plainrl.runs.stored import FORMAT_VERSION, Saved, checkpoints, read_checkpoint, saved_settings


def may_change() -> set[str]:
    """The settings that a resumed run may change. All scripts have the same."""
    return scripts.load("iql").MAY_CHANGE_ON_RESUME


def find_run(script: ModuleType, args: Any) -> str:
    """The newest run under runs/ with these settings.

    A script fills some settings in as it starts, so this takes the run that differs least, and the script judges.
    """
    ours = json.loads(json.dumps(asdict(args), default=str))
    names = {script.ALGORITHM, scripts.FOR_PIXELS.get(script.ALGORITHM)}
    ranked = []
    for file in Path("runs").glob("*/args.json"):
        saved = saved_settings(file.parent)
        same_source = all(saved.get(key) == ours.get(key) for key in ("dataset", "run"))
        if saved and saved.get("algorithm") in names and same_source:
            changed = [name for name in saved.keys() - may_change() if ours.get(name, saved[name]) != saved[name]]
            stated = sum(ours[name] is not None for name in changed)
            ranked.append((stated, len(changed), -file.stat().st_mtime_ns, str(file.parent)))
    require(ranked, "no run under runs/ has these arguments; name one with --run-dir, or drop --resume.")
    return min(ranked)[-1]


def newest_checkpoint(folder: Path) -> Saved:
    """The newest that can be read, or nothing."""
    for path in reversed(checkpoints(folder).values()):
        with suppress(UsageError):
            return read_checkpoint(path)
    return {}


def check_format(folder: Path) -> None:
    """The script would refuse an old run too, but only after loading its data and making its environment."""
    is_current = newest_checkpoint(folder).get("format_version", FORMAT_VERSION) == FORMAT_VERSION
    require(is_current, f"an earlier release made this run; first run: {command('upgrade', folder)}")


def flags_of_run(folder: Path, given: Any, but: Collection[str]) -> list[str]:
    """The words for a run's own settings, as far as they are flags of `given`."""
    saved = saved_settings(folder)
    if not given.env_id:
        check_import(saved.get("env_id"), folder)
    words = []
    for each in fields(given):
        if each.name in saved and each.name not in but:
            words += setting_words(each.name, saved[each.name])
    return words
