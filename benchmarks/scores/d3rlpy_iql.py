"""d3rlpy's IQL with iql.py's locomotion settings, scored on the same episodes as iql.py.

d3rlpy trains in an environment of its own and saves its policies as TorchScript, which are then played here.
"""

from __future__ import annotations

import csv
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # A sweep starts this as a file.

import iql
from benchmarks.speed.cases import ROOT
from benchmarks.speed.training import python_for
from plainrl.flags import parse_args


@dataclass
class Args:
    dataset: str  # An NPZ file from plainrl collect.
    env_id: str
    run_dir: str
    hidden_sizes: tuple[int, ...]
    lr: float
    target_update_rate: float
    steps: int
    eval_freq: int
    eval_episodes: int
    seed: int
    threads: int = 1
    resume: bool = False  # Starts afresh, since nothing is kept of an unfinished run.


def main() -> None:
    args = parse_args(Args, __doc__)
    folder = Path(args.run_dir).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    settings = asdict(args) | {"algorithm": "d3rlpy", "dataset": str(Path(args.dataset).resolve())}
    (folder / "args.json").write_text(json.dumps(settings))
    subprocess.run([python_for("d3rlpy"), "-m", "benchmarks.speed.contenders.d3rlpy_fit", folder], cwd=ROOT, check=True)

    env, rows = iql.make_env(iql.Args(env_id=args.env_id), None), json.loads((folder / "times.json").read_text())
    for row in rows:
        agent: Any = SimpleNamespace(policy=torch.jit.load(folder / f"policy_{row['step']}.pt"))
        with torch.no_grad():
            row |= iql.evaluate(agent, env, args.eval_episodes)
    with (folder / "training_log.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    (folder / "summary.json").write_text(json.dumps({"steps": args.steps, **rows[-1]}))
    print(f"Return {rows[-1]['eval_return']:.2f}")


if __name__ == "__main__":
    main()
