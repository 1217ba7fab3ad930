"""Run the experiments behind docs/results.md, and keep their curves in benchmarks/scores/curves/.

All of them take hours. Run the command again to go on after a stop. Finished runs and collected data are kept, so
after a change of settings or data, run all of a task's seeds with a new --out.
"""

from __future__ import annotations

import csv
import importlib
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from plainrl.errors import TrainingError, exit_codes, require, say
from plainrl.flags import parse_args
from plainrl.sweeps import sweep
from plainrl.sweeps.records import find_runs
from plainrl.training import collect

from .experiments import COLLECTED, ON_REQUEST, OTHER_SEEDS, SEEDS, TASKS

CURVES = Path(__file__).resolve().parent / "curves"
METRICS = ("seconds", "eval_return", "eval_score", "episodic_return")


@dataclass
class Args:
    tasks: tuple[str, ...] = tuple(task for task in TASKS if task not in ON_REQUEST)  # Which tasks to run.
    data: Path | None = None  # The folder of the public datasets, laid out as in benchmarks/scores/experiments.py.
    out: Path = Path("runs/results")  # Where the runs go.
    seeds: tuple[int, ...] = ()  # Run only these, in place of each task's own.


def words(command: str, args: Args) -> list[str]:
    return [word.format(data=args.data, out=args.out) for word in command.split()]


def folder_of(task: str, label: str, out: Path) -> Path:
    return out / task / label.lower().replace(" ", "-")


def cell(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}"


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
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["label", "seed", "step", *METRICS])
        for label in TASKS[task]:
            for seed in sorted(seed for name, seed in curves if name == label):
                table.writerows([label, seed, *row] for row in curves[label, seed])


def run_seeds(command: list[str], folder: Path, seeds: tuple[int, ...]) -> None:
    if failed := sweep.sweep(sweep.Args(folder, seeds), command):
        raise TrainingError(f"{failed[0].last_words()} See {failed[0].file('log')}.")


def run_label(task: str, label: str, args: Args) -> None:
    seeds = args.seeds or OTHER_SEEDS.get(task, SEEDS)
    run_seeds(words(TASKS[task][label], args), folder_of(task, label, args.out), seeds)


def collect_whole(file: Path, args: collect.Args) -> None:
    """A stopped collection writes the episodes so far, which must not pass for the dataset."""
    partial = file.with_suffix(".partial.npz")
    collect.collect(replace(args, out=partial, overwrite=True))
    say(f"It is whole, and is now {partial.replace(file)}.")


def run_task(task: str, args: Args) -> None:
    if task in COLLECTED and not (args.out / COLLECTED[task][0]).exists():
        importlib.import_module(COLLECTED[task][1]).make(args.out)
    for label in TASKS[task]:
        run_label(task, label, args)
    keep_curves(task, args.out)


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        require(set(args.tasks) <= set(TASKS), f"unknown --tasks; choose among {', '.join(TASKS)}.")
        public = [task for task in args.tasks if any("{data}" in command for command in TASKS[task].values())]
        require(args.data or not public, f"{', '.join(public)} need public datasets; give --data, or other --tasks.")
        for task in args.tasks:
            run_task(task, args)


if __name__ == "__main__":
    main()
