"""Redraw the plots in docs/plots/ from the curves in benchmarks/scores/curves/, and print the final scores."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np

from plainrl.sweeps.curves import Curve, figure

from .experiments import TASKS

ROOT = Path(__file__).resolve().parents[2]
CURVES = ROOT / "benchmarks" / "scores" / "curves"
PLOTS = {  # By file: each task's title.
    "mujoco": {
        "halfcheetah": "HalfCheetah-v5",
        "hopper": "Hopper-v5",
        "hopper-peer": "Hopper-v5, with the authors' newer settings",
        "halfcheetah-1m": "HalfCheetah-v5, one seed",
        "halfcheetah-ppo": "HalfCheetah-v5",
        "hopper-ppo": "Hopper-v5",
        "walker-ppo": "Walker2d-v5",
    },
    "offline": {
        "hopper-medium": "Hopper-v5, from medium data",
        "hopper-medium-replay": "Hopper-v5, from medium-replay data",
    },
    "others": {
        "cartpole-random": "CartPole-v1, from random data",
        "pendulum": "Pendulum-v1",
        "cartpole": "CartPole-v1",
        "cartpole-ppo": "CartPole-v1",
        "taxi-ppo": "Taxi-v4, with masks",
        "breakout-ppo": "MinAtar Breakout, one seed",
        "football": "Football, academy_empty_goal_close",
    },
}


def read_curves(task: str) -> dict[str, list[Curve]]:
    runs: dict[str, dict[str, list[list[float]]]] = {}
    with (CURVES / f"{task}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            points = runs.setdefault(row["label"], {}).setdefault(row["seed"], [])
            points.append([float(row[column] or "nan") for column in ("step", "seconds", "eval_return")])
    return {label: [Curve(*np.array(points).T) for points in seeds.values()] for label, seeds in runs.items()}


def main() -> None:
    curves = {task: read_curves(task) for task in TASKS if (CURVES / f"{task}.csv").exists()}
    folder = ROOT / "docs" / "plots"
    folder.mkdir(exist_ok=True)
    for name, titles in PLOTS.items():
        panels = [(curves[task], "step", title, "return") for task, title in titles.items() if task in curves]
        figure(panels, columns=2 if len(panels) in (2, 4) else 3).savefig(folder / f"{name}.png", dpi=90)
    print("| Task | Runs | Final return by seed | Mean |\n|---|---|---|---|")
    for task, groups in curves.items():
        for label, seeds in groups.items():
            finals = [curve.value[-1] for curve in seeds]
            print(f"| {task} | {label} | {' / '.join(f'{final:,.5g}' for final in finals)} | {np.mean(finals):,.5g} |")


if __name__ == "__main__":
    main()
