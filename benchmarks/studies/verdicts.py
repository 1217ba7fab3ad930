"""How often is evaluate's verdict right? Compares it, made from a log alone, with real episodes.

The policies are checkpoints of short runs, good and bad, and some written rules. A policy's true
gain is its mean return less that of whatever made the log, as a share of the latter. An interval
covers if it contains the measured value, give or take two standard errors of that measurement.

    python -m benchmarks.studies.verdicts
    python -m benchmarks.studies.verdicts --seed 100 --tasks "cold store" "cold store, discrete"
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr

from plainrl import evaluate
from plainrl.errors import exit_codes, require, say
from plainrl.evaluation.estimate import estimate
from plainrl.evaluation.matching import read_log
from plainrl.evaluation.verdict import Interval, Row
from plainrl.flags import parse_args

from .verdict_policies import controller_trials, is_near, policies_of, trials
from .verdict_tasks import REPORTED, TUNING, Task, record

TASKS = REPORTED | TUNING
HEADER = [
    "Task and log",
    "A tenth better: called better",
    "A tenth worse and near the log: called worse",
    "Worse: called better",
    "Better: called worse",
    "Cannot tell",
    "Intervals that cover",
    "Rank correlation",
]


@dataclass
class Args:
    seed: int = 1  # Of the logs, the runs and the trials. Seeds from 100 are for tuning.
    tasks: tuple[str, ...] = tuple(REPORTED)
    keep: Path | None = None  # Keep the runs in this folder, and use those that are already there.


class Case(NamedTuple):
    """One policy, judged on one log."""

    name: str
    verdict: str
    gain: float  # The true one.
    near: bool  # This is measured only on logs without terminals.
    truth: float  # What `value` estimates.
    value: float | None
    covered: bool


def covers(interval: Interval | None, measured: np.ndarray) -> bool:
    slack = 2 * measured.std() / np.sqrt(len(measured)) + 1e-6
    return bool(interval and interval[0] - slack <= measured.mean() <= interval[1] + slack)


def cases(task: Task, seed: int, folder: Path) -> Iterator[tuple[str, bool, list[Case]]]:
    """For each log: its name, whether it has terminals, and its cases."""
    logs = {name: record(task, source, seed) for name, source in task.logs.items()}
    policies = policies_of(task, logs, seed, folder)
    all_played = [trials(task, policy, seed) for policy in policies]
    args = evaluate.Args((), seed=seed)
    for name, source in task.logs.items():
        np.savez(folder / "log.npz", allow_pickle=False, **logs[name])
        data, _ = read_log(str(folder / "log.npz"), policies, None, "auto", None)
        rows: list[Row] = [{} for _ in policies]
        estimate(data, policies, rows, args)
        episodic = bool(data.terminated.any())
        usual = np.array(data.returns)
        if not episodic:
            usual = controller_trials(task, source, seed).reward.sum(1)

        found = []
        for policy, row, played in zip(policies, rows, all_played, strict=True):
            returns = played.reward.sum(1)
            gain = (returns.mean() - usual.mean()) / abs(usual.mean())
            if episodic:
                values = played.reward @ args.fqe.gamma ** np.arange(played.reward.shape[1])
                covered = covers(row["value_interval"], values)
            else:
                values = returns / task.steps
                covered = covers(row["value_interval"], values)
                covered &= covers(row["gain_interval"], (returns - usual) / task.steps)
            near = not episodic and is_near(task, source, played, logs[name], seed)
            label = f"{policy.name} ({row['reason']})"
            found.append(Case(label, row["verdict"], gain, near, values.mean(), row["value"], covered))
        yield name, episodic, found


def called(verdict: str, among: list[Case]) -> str:
    return f"{sum(case.verdict == verdict for case in among)} of {len(among)}"


def rank_correlation(found: list[Case]) -> float | None:
    """Between the values that are shown and the truth, where there are at least five."""
    shown = [(case.value, case.truth) for case in found if case.value is not None]
    return float(spearmanr(shown).statistic) if len(shown) >= 5 else None


def tally(name: str, logs: list[list[Case]]) -> list[str]:
    """A row of the table. Of several logs it gives the lowest rank correlation."""
    found = [case for each in logs for case in each]
    shown = [case for case in found if case.verdict != "unknown"]
    correlations = [each for each in map(rank_correlation, logs) if each is not None]
    return [
        name,
        called("better", [case for case in found if case.gain >= 0.1]),
        called("worse", [case for case in found if case.gain <= -0.1 and case.near]),
        called("better", [case for case in found if case.gain < 0]),
        called("worse", [case for case in found if case.gain > 0]),
        called("unknown", found),
        f"{sum(case.covered for case in shown)} of {len(shown)}",
        f"{min(correlations):.2f}" if correlations else "-",
    ]


def main(args: Args, folder: Path) -> None:
    require(set(args.tasks) <= set(TASKS), f"--tasks takes some of {list(TASKS)}.")
    torch.set_num_threads(1)
    groups: dict[bool, dict[str, list[Case]]] = {False: {}, True: {}}
    for name in args.tasks:
        place = folder / f"{name}_{args.seed}"
        place.mkdir(parents=True, exist_ok=True)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            logs = list(cases(TASKS[name], args.seed, place))
        for log, episodic, found in logs:
            groups[episodic][f"{name}, {log}"] = found
            for case in found:
                value = "" if case.value is None else f", estimated {case.value:.3g}"
                missed = ", not covered" if case.verdict != "unknown" and not case.covered else ""
                truth = f"true gain {case.gain:+.0%}, value {case.truth:.3g}"
                say(f"{name}, {log}, {case.name}: {truth}{value}{missed}; {case.verdict}")

    table = [HEADER, ["---"] * len(HEADER)]
    for episodic, group in groups.items():
        table += [tally(name, [found]) for name, found in group.items()]
        table.append(tally("**with terminals**" if episodic else "**without terminals**", [*group.values()]))
    for cells in table:
        say(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    with exit_codes(), tempfile.TemporaryDirectory() as temporary:
        given = parse_args(Args, __doc__)
        main(given, given.keep or Path(temporary))
