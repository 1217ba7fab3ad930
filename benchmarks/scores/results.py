"""Run the experiments behind docs/results.md, and keep their curves in benchmarks/scores/curves/.

All of them take hours. Run the command again to go on after a stop. Finished runs and collected data are kept, so
after a change of settings or data, run all of a task's seeds with a new --out.
"""

from __future__ import annotations

import csv
import importlib
import json
import math
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from plainrl.errors import TrainingError, exit_codes, require, say
from plainrl.flags import parse_args
from plainrl.sweeps import sweep
from plainrl.sweeps.records import find_runs
from plainrl.training import collect

from ..speed.training import python_for
from .experiments import COLLECTED, FROM_PUBLIC, ON_REQUEST, OTHER_SEEDS, PEER, SEEDS, TASKS

CURVES = Path(__file__).resolve().parent / "curves"
METRICS = ("seconds", "eval_return", "episodic_return")


@dataclass
class Args:
    tasks: tuple[str, ...] = tuple(task for task in TASKS if task not in ON_REQUEST)  # Which tasks to run.
    data: Path | None = None  # The folder of the public datasets, laid out as in benchmarks/scores/experiments.py.
    out: Path = Path("runs/results")  # Where the runs go.
    seeds: tuple[int, ...] = ()  # Run only these, in place of each task's own.


def words(command: str, args: Args) -> list[str]:
    return [word.format(out=args.out) for word in command.split()]


def folder_of(task: str, label: str, out: Path) -> Path:
    return out / task / label.lower().replace(" ", "-")


def cell(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.{3 if abs(value) < 1 else 2}f}"


def keep_curves(task: str, out: Path) -> None:
    """One row for each evaluation of each seed. Curves that were not run again stay as they are."""
    path, curves = CURVES / f"{task}.csv", defaultdict(list)
    for kept in list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []:
        curves[kept[0], int(kept[1])].append(kept[2:])
    for label in TASKS[task]:
        for run in find_runs(folder_of(task, label, out))[0]:
            if run.finished:
                curves[label, run.settings["seed"]] = [
                    [str(int(step)), *(cell(run.log[name][row] if name in run.log else math.nan) for name in METRICS)]
                    for row, step in enumerate(run.log["step"])
                    if not math.isnan(run.log["eval_return"][row])
                ]
        for file in folder_of(task, label, out).glob("seed=*.json"):  # A peer's.
            curves[label, int(file.stem.removeprefix("seed="))] = [
                [str(point["step"]), *(cell(point.get(name, math.nan)) for name in METRICS)]
                for point in json.loads(file.read_text())
            ]
    with path.open("w", newline="") as text:
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["label", "seed", "step", *METRICS])
        for label in TASKS[task]:
            for seed in sorted(seed for name, seed in curves if name == label):
                table.writerows([label, seed, *row] for row in curves[label, seed])


def run_seeds(command: list[str], folder: Path, seeds: tuple[int, ...]) -> None:
    if failed := sweep.sweep(sweep.Args(folder, seeds), command):
        raise TrainingError(f"{failed[0].last_words()} See {failed[0].file('log')}.")


def run_peer(command: list[str], folder: Path, seeds: tuple[int, ...]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if not (curve := folder / f"seed={seed}.json").exists():
            subprocess.run([python_for("sb3"), "-m", *command, f"--seed={seed}", f"--curve={curve}"], check=True)


def run_label(task: str, label: str, args: Args) -> None:
    command, seeds = words(TASKS[task][label], args), args.seeds or OTHER_SEEDS.get(task, SEEDS)
    (run_peer if command[0] == PEER else run_seeds)(command, folder_of(task, label, args.out), seeds)


def collect_whole(file: Path, args: collect.Args) -> None:
    """A stopped collection writes the episodes so far, which must not pass for the dataset."""
    partial = file.with_suffix(".partial.npz")
    collect.collect(replace(args, out=partial, overwrite=True))
    say(f"It is whole, and is now {partial.replace(file)}.")


def run_task(task: str, args: Args) -> None:
    if task in COLLECTED and not (args.out / COLLECTED[task][0]).exists():
        importlib.import_module(COLLECTED[task][1]).make(args.out)
    if task in FROM_PUBLIC and not (args.out / FROM_PUBLIC[task][0]).exists():
        importlib.import_module(FROM_PUBLIC[task][1]).make(args.out, args.data)
    for label in TASKS[task]:
        run_label(task, label, args)
    keep_curves(task, args.out)


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        require(set(args.tasks) <= set(TASKS), f"unknown --tasks; choose among {', '.join(TASKS)}.")
        public = [task for task in args.tasks if task in FROM_PUBLIC]
        require(args.data or not public, f"{', '.join(public)} need public datasets; give --data, or other --tasks.")
        for task in args.tasks:
            run_task(task, args)


if __name__ == "__main__":
    main()
