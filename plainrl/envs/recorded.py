"""The environment that a Minari dataset records, which a run on that data has when it names no other."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from plainrl.data import minari
from plainrl.envs.adapters import todays_id
from plainrl.envs.imports import check_import
from plainrl.errors import UsageError, require, warn_once


def spec_of(dataset: Any) -> EnvSpec | None:
    if (spec := minari.recorded_spec(dataset)) is None:
        return None
    entry_point = todays_id(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return spec if entry_point == spec.entry_point else replace(spec, entry_point=entry_point, vector_entry_point=None)


def spec_in(source: str) -> EnvSpec | None:
    """Of a dataset's id or folder. Reads no episodes, and runs nothing that the dataset names."""
    with suppress(UsageError):  # Absent or damaged, or Minari is not installed.
        return spec_of(minari.open_minari(source))
    return None


def recorded_dataset(file: Path, settings: Mapping[str, Any]) -> str | None:
    """Of the policy in this file, if that had no other environment than the dataset's."""
    source = settings.get("dataset")
    if settings.get("env_id") or not source:
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):  # A .pt2 file keeps only the last part of a path.
        whole = json.loads((file.parent / "args.json").read_text())["dataset"]
        source = whole if Path(whole).name == source else source
    return source


def recorded_spec(file: Path, settings: Mapping[str, Any]) -> EnvSpec | None:
    source = recorded_dataset(file, settings)
    return spec_in(source) if source else None


def check_entry_points(spec: EnvSpec, source: str, *runs: Path) -> None:
    """A dataset may name only environment and wrapper classes, from outside its own folder and its runs'."""
    entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    data = minari.find_minari(source) or Path(source)
    for entry_point in entry_points:
        for folder in (data.resolve().parent if data.resolve().name == "data" else data, *runs):
            check_import(entry_point, folder)
    try:
        for entry_point in entry_points:
            creator: Any = load_env_creator(str(entry_point))
            require(isinstance(creator, type) and issubclass(creator, gym.Env), f"{entry_point} is no environment")
    except Exception as error:
        raise UsageError(f"cannot make the dataset's {spec.id} ({error}); install it, or give --env-id.") from error


def warn_of_other_options(made: EnvSpec | None, recorded: EnvSpec | None, chosen: Collection[str]) -> None:
    """Where an id is that of the dataset's environment and its options are not, other than those chosen on purpose."""
    if made is None or recorded is None or made.id != recorded.id:
        return
    ours, theirs = (spec.kwargs | {"max_episode_steps": spec.max_episode_steps} for spec in (made, recorded))
    names = sorted(theirs.keys() - {"render_mode", *chosen})
    ours = json.loads(json.dumps(ours, default=str))  # As the dataset holds them.
    if lost := {name: theirs[name] for name in names if ours.get(name) != theirs[name]}:
        problem = f"the run's dataset records {made.id} with {json.dumps(lost, default=str)}, and this one differs"
        warn_once(f"{problem}. For the recorded one, leave out --env-id, or give those options as --env-kwargs.")
