"""Find the run folders under a folder, and group those that differ only in their seed."""

import csv
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from plainrl import scripts
from plainrl.runs.migrate import todays_settings
from plainrl.training.resuming import may_change

# Runs that differ in these are still seeds of one experiment, unless one seed was run with several values.
INCIDENTAL = ("device", "threads", "compile", "workers", "eval_episodes", "run")
DEEPEST = 32  # Levels of nesting in an args.json.


@dataclass
class Record:
    """What a run folder says about its run."""

    folder: Path
    settings: dict[str, Any]
    log: dict[str, np.ndarray]  # By column, with NaN where a row has no value.
    finished: bool

    @property
    def task(self) -> str:
        env_id, dataset = self.settings.get("env_id"), self.settings.get("dataset")
        if options := self.settings.get("env_kwargs"):
            env_id = f"{env_id or 'An environment'} with {json.dumps(options, sort_keys=True, ensure_ascii=False)}"
        return f"{env_id}, from {dataset}" if env_id and dataset else str(env_id or dataset or "Given in Python")

    def recipe(self, also: Collection[str] = ()) -> dict[str, Any]:
        """The settings that decide the score, apart from the task and the seed; and those named."""
        left_out = {"seed", "data_seed", "env_id", "env_kwargs", "dataset", *INCIDENTAL}
        if not self.settings.get("dataset"):
            left_out.add("data_checksum")  # Random data comes from the seed.
        left_out |= may_change() - {"steps", "script", "eval_epsilon"}
        recipe = {name: value for name, value in self.settings.items() if name in also or name not in left_out}
        if "script_checksum" in also:
            recipe.setdefault("script_checksum", "unknown")
        if "run" in self.settings:  # Each seed may fine-tune an offline run of its own.
            recipe["finetuned_from"] = Path(str(self.settings["run"])).stem
        return recipe


def read_json(path: Path) -> Any:
    with suppress(RecursionError):
        level = [content := json.loads(path.read_text())]
        for _ in range(DEEPEST):
            holders = [
                node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
            ]
            if not (level := [member for holder in holders for member in holder]):
                return content
    raise ValueError(f"{path.name} is nested more than {DEEPEST} deep")


def defaults(algorithm: str) -> dict[str, Any]:
    """As args.json would hold them. A run from before a flag existed counts as having its default."""
    flags = fields(scripts.load(algorithm).Args) if algorithm in scripts.STOCK else ()
    found = {each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in flags}
    return json.loads(json.dumps(found, default=str))


def read_run(folder: Path) -> Record:
    settings, kinds = read_json(folder / "args.json"), {"algorithm": str, "seed": int, "steps": int}
    if not isinstance(settings, dict) or not all(isinstance(settings.get(name), kind) for name, kind in kinds.items()):
        raise ValueError("args.json is not a PlainRL run's")
    finetuning = {"single_env": False, "data_env_kwargs": {}} if "run" in settings else {}  # Its own newer settings.
    settings = defaults(settings["algorithm"]) | finetuning | todays_settings(settings)
    settings.setdefault("script", f"{settings['algorithm']}.py")  # A script that ran by itself does not record it.
    log_file = folder / "training_log.csv"
    text = log_file.read_text() if log_file.exists() else "step\n"
    header, *rows = csv.reader(text.splitlines()[: None if text.endswith("\n") else -1])  # A live run may be writing.
    if not rows and header == ["step"]:
        return Record(folder, settings, {}, finished=False)
    if not rows or not {"step", "seconds"} <= set(header) or any(len(row) != len(header) for row in rows):
        raise ValueError("training_log.csv is not as the script wrote it")
    log = dict(zip(header, np.array([[float(cell or "nan") for cell in row] for row in rows]).T, strict=True))
    # A summary from before the run was extended does not count.
    summary = folder / "summary.json"
    result = read_json(summary) if summary.exists() else {}
    steps = result.get("steps") if isinstance(result, dict) else None
    stopped_early = settings.get("stop_return") is not None
    return Record(folder, settings, log, steps == log["step"][-1] and (steps == settings["steps"] or stopped_early))


def find_runs(root: Path) -> tuple[list[Record], list[str]]:
    """The runs at any depth, and a note on each folder that could not be read."""
    records, notes, seen = [], [], set()
    for place, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(place)) in seen:  # Links may lead to one folder twice, or in a circle.
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        try:
            if "args.json" in files:
                records.append(read_run(Path(place)))
        except (OSError, ValueError, csv.Error) as error:
            notes.append(f"{place} is left out: {error}.")
    return records, notes


def label(recipe: dict[str, Any], recipes: list[dict[str, Any]]) -> str:
    """The algorithm, and those settings in which its runs differ."""
    rivals = [other for other in recipes if other["algorithm"] == recipe["algorithm"]]
    varied = [name for name, value in recipe.items() if any(rival.get(name) != value for rival in rivals)]
    shown = {name: " ".join(map(str, v)) if isinstance(v := recipe[name], list) else v for name in varied}
    return ", ".join([str(recipe["algorithm"]), *(f"{name}={value}" for name, value in shown.items())])


def by_number(text: str) -> list[Any]:
    """A key that sorts the numbers in a text by their values."""
    parts = re.split(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def compared_settings(records: list[Record]) -> set[str]:
    """The incidental settings that differ between runs with one recipe and seed, as after --grid compile=true,false."""
    first: dict[str, Record] = {}
    compared = set()
    for record in records:
        twin = first.setdefault(json.dumps(record.recipe(["seed", "script_checksum"]), sort_keys=True), record)
        compared |= {name for name in INCIDENTAL if twin.settings.get(name) != record.settings.get(name)}
    return compared | ({"data_checksum"} if given_data(records) else set())


def given_data(records: list[Record]) -> bool:
    """Whether data came as train(data=...), which args.json does not say. Random data is never that of two seeds."""
    seeds: dict[str, set[str]] = {}
    for settings in (record.settings for record in records if record.settings.get("data_checksum")):
        seeds.setdefault(str(settings["data_checksum"]), set()).add(str(settings.get("data_seed", settings["seed"])))
    return any(len(each) > 1 for each in seeds.values())


def was_edited(folder: Path) -> bool:
    """Whether a run was resumed with another script. Earlier formats kept the first as script_until_N.py."""
    return len(list(folder.glob("checkpoints/script_*.py"))) > 1 or any(folder.glob("script_until_*.py"))


def script_versions(records: list[Record]) -> tuple[set[Path], list[str]]:
    """The runs whose script's name stands for several versions of it, and notes on those whose version is unclear."""
    by_script: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        by_script.setdefault((record.settings["algorithm"], str(record.settings.get("script"))), []).append(record)
    several, notes = set(), []
    for (_, name), runs in by_script.items():
        versions = [str(checksum) for run in runs if (checksum := run.settings.get("script_checksum"))]
        if len(set(versions)) > 1:
            several |= {run.folder for run in runs}
            notes.append(
                f"{name} was edited between runs, so its versions are kept apart. Each run holds its script.py."
            )
        elif 0 < len(versions) < len(runs):
            notes.append(
                f"{len(runs) - len(versions)} of the runs of {name} record no checksum of it, and count as unedited."
            )
    edited = [run.folder for run in records if was_edited(run.folder)]
    return several, notes + [
        f"{folder} was resumed with an edited script, and counts as a run of that." for folder in edited
    ]


def group_runs(records: list[Record]) -> tuple[dict[str, dict[str, list[Record]]], list[str]]:
    """By task, then by label, in order of seed. A repeated seed is no new evidence, so it is left out with a note."""
    tasks: dict[str, dict[str, list[Record]]] = {}
    notes = []
    for task in sorted({record.task for record in records}):
        members = [record for record in records if record.task == task]
        compared = compared_settings(members)
        several, remarks = script_versions(members)
        notes += [remark for remark in remarks if remark not in notes]
        own = {
            run.folder: run.recipe(compared | {"script_checksum"} if run.folder in several else compared)
            for run in members
        }
        recipes = list({json.dumps(each): each for each in own.values()}.values())
        groups: dict[str, dict[int, Record]] = {}
        for record in sorted(members, key=lambda record: not record.finished):
            group = groups.setdefault(label(own[record.folder], recipes), {})
            if (twin := group.setdefault(record.settings["seed"], record)) is not record:
                notes.append(f"{record.folder} is left out: it repeats the settings and seed of {twin.folder}.")
        tasks[task] = {name: [groups[name][s] for s in sorted(groups[name])] for name in sorted(groups, key=by_number)}
    return tasks, notes
