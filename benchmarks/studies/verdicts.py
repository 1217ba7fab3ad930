"""How often is evaluate's verdict right? Compares it, made from a log alone, with returns in the environment.

The policies are checkpoints of short runs, good and bad, and a few rules. One is really worse if its mean undiscounted
return is below the logged episodes'. It is far better if it gains a tenth of that, and half of the way to the ideal.
An interval covers if it holds the policy's mean discounted return, give or take two standard errors of that.

    python -m benchmarks.studies.verdicts
"""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from plainrl.data.transitions import build_dataset
from plainrl.errors import exit_codes, say
from plainrl.evaluation.estimate import estimate
from plainrl.evaluation.fqe import Settings
from plainrl.flags import parse_args
from plainrl.runs.policies import SavedPolicy, load_policy

from .verdict_tasks import GAMMA, TASKS, Task, checkpoints, truth


@dataclass
class Args:
    seed: int = 1  # Of the logs, the runs and the trials. The method was tuned on seeds from 100.
    keep: Path | None = None  # Keep the runs and their true returns in this folder, and use those already there.


class Case(NamedTuple):
    log: str
    verdict: str
    gain: float  # The policy's true return, less the log's.
    far_better: bool
    covered: bool
    line: str = ""


def played(task: Task, policy: SavedPolicy, seed: int, folder: Path) -> dict[str, list[float]]:
    if not (saved := folder / f"{policy.name}.json").exists():
        saved.write_text(json.dumps(truth(task, policy.module, seed)))
    return json.loads(saved.read_text())


def cases(task: Task, seed: int, folder: Path) -> Iterator[Case]:
    logs = {name: source.record(source.episodes, seed) for name, source in task.logs.items()}
    runs = {run: checkpoints(task, run, seed, logs, folder / str(number)) for number, run in enumerate(task.runs)}
    policies = [replace(load_policy(file), name=f"{run}, {file.stem}") for run, each in runs.items() for file in each]
    policies += [replace(policies[0], name=name, module=rule) for name, rule in task.rules.items()]
    for log, arrays in logs.items():
        data = build_dataset(dict(arrays), None, None, "auto")
        data.discrete, rows = policies[0].spaces.discrete, [dict[str, Any]() for _ in policies]
        own = estimate(data, policies, rows, Settings(gamma=GAMMA), seed)
        assert own and data.returns is not None
        logged = data.returns.mean()
        for policy, row in zip(policies, rows, strict=True):
            returns, values = (np.array(each) for each in played(task, policy, seed, folder).values())
            gain, (low, high) = returns.mean() - logged, row["value_interval"]
            far_better = gain > max(abs(logged) / 10, (task.ideal - logged) / 2)
            slack = 2 * values.std() / len(values) ** 0.5 + 1e-6
            line = f"{policy.name}: return {returns.mean():.3g} against {logged:.3g}, value {values.mean():.3g}, "
            line += f"estimated {row['value']:.3g} ({low:.3g} to {high:.3g}) against {own['value']:.3g}"
            yield Case(log, row["verdict"], gain, far_better, low - slack <= values.mean() <= high + slack, line)


def tally(name: str, found: list[Case]) -> str:
    def share(verdict: str, among: list[Case]) -> str:
        return f"{sum(case.verdict == verdict for case in among)} of {len(among)}"

    worse, better = [case for case in found if case.gain < 0], [case for case in found if case.gain >= 0]
    cells = [share("better", worse), share("better", [case for case in found if case.far_better])]
    cells += [share("worse", worse), share("worse", better), share("unknown", found)]
    return f"| {name} | {' | '.join(cells)} | {sum(case.covered for case in found)} of {len(found)} |"


def main() -> None:
    with exit_codes(), tempfile.TemporaryDirectory() as temporary:
        args, found = parse_args(Args, __doc__), dict[str, list[Case]]()
        torch.set_num_threads(1)
        for name, task in TASKS.items():
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                new = list(cases(task, args.seed, Path(args.keep or temporary, f"{name}_{args.seed}")))
            for case in new:
                say(f"{name}, {case.log} log, {case.line}: {case.verdict}")
                found.setdefault(f"{name}, {case.log}", []).append(case)
        found["all"] = [case for each in found.values() for case in each]
        header = ["Task and log", "Worse, called better", "Far better, called better", "Worse, called worse"]
        header += ["Not worse, called worse", "Cannot tell", "Intervals that cover"]
        say(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for name, each in found.items():
            say(tally(name, each))


if __name__ == "__main__":
    main()
