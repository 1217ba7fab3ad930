"""Find the run folders under a folder, and group those that differ only in their seed."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .common import MAY_CHANGE_ON_RESUME

# Runs that differ in these are still seeds of one experiment, unless one seed was run with several values.
INCIDENTAL = ("device", "threads", "compile", "workers", "eval_episodes", "run")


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
        return f"{env_id}, from {dataset}" if env_id and dataset else str(env_id or dataset)

    def recipe(self, also: Collection[str] = ()) -> dict[str, Any]:
        """The settings that decide the score, apart from the task and the seed; and those named."""
        left_out = {"seed", "data_seed", "env_id", "dataset", *INCIDENTAL}
        if not self.settings.get("dataset"):
            left_out.add("data_checksum")  # Random data comes from the seed.
        left_out |= set(filter(MAY_CHANGE_ON_RESUME.fullmatch, self.settings)) - {"steps", "script", "eval_epsilon"}
        recipe = {name: value for name, value in self.settings.items() if name in also or name not in left_out}
        if "run" in self.settings:  # Each seed may fine-tune an offline run of its own.
            recipe["finetuned_from"] = Path(str(self.settings["run"])).stem
        return recipe


def read_run(folder: Path) -> Record:
    settings = json.loads((folder / "args.json").read_text())
    if not isinstance(settings, dict) or not {"algorithm", "seed", "steps"} <= settings.keys():
        raise ValueError("args.json is not a PlainRL run's")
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
    result = json.loads(summary.read_text()) if summary.exists() else {}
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
        twin = first.setdefault(json.dumps(record.recipe(["seed"])), record)
        compared |= {name for name in INCIDENTAL if twin.settings.get(name) != record.settings.get(name)}
    return compared


def group_runs(records: list[Record]) -> tuple[dict[str, dict[str, list[Record]]], list[str]]:
    """By task, then by label, in order of seed. A repeated seed is no new evidence, so it is left out with a note."""
    tasks: dict[str, dict[str, list[Record]]] = {}
    notes = []
    for task in sorted({record.task for record in records}):
        members = [record for record in records if record.task == task]
        compared = compared_settings(members)
        recipes = list({json.dumps(each): each for each in (record.recipe(compared) for record in members)}.values())
        groups: dict[str, dict[int, Record]] = {}
        for record in sorted(members, key=lambda record: not record.finished):
            group = groups.setdefault(label(record.recipe(compared), recipes), {})
            if (twin := group.setdefault(record.settings["seed"], record)) is not record:
                notes.append(f"{record.folder} is left out: it repeats the settings and seed of {twin.folder}.")
        tasks[task] = {name: [groups[name][s] for s in sorted(groups[name])] for name in sorted(groups, key=by_number)}
    return tasks, notes
