"""How well does fitted Q evaluation rank policies? Compares its order with that of their true returns.

For each seed, PPO learns Pendulum-v1 and leaves ten checkpoints, from untrained to good. Each is played for 100
episodes, and estimated from a log that none of them made.

    python -m benchmarks.studies.fqe_ranking --dataset pendulum_v1.1.0.h5
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import ppo
from plainrl.errors import check_range, exit_codes, say
from plainrl.evaluation import evaluate
from plainrl.flags import parse_args


@dataclass
class Args:
    dataset: str  # Logged Pendulum-v1 episodes, such as d3rlpy's replay dataset.
    seeds: tuple[int, ...] = (1, 2, 3)  # One PPO run, and so one correlation, for each.
    steps: int = 30_720  # Length of each PPO run.
    checkpoints: int = 10  # Policies taken from it, evenly spaced.


def ranks(values: np.ndarray) -> np.ndarray:
    """Counted from 1; equal values share the mean of their ranks."""
    return (values[:, None] > values).sum(1) + ((values[:, None] == values).sum(1) + 1) / 2


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's."""
    return float(np.corrcoef(ranks(a), ranks(b))[0, 1])


def measure(args: Args, seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        save_freq = args.steps // args.checkpoints
        training = ppo.Args(env_id="Pendulum-v1", seed=seed, steps=args.steps, save_freq=save_freq, run_dir=folder)
        ppo.train(replace(training, device="cpu", log_freq=0, eval_freq=0))
        files = sorted(Path(folder).glob("checkpoints/*.pt"), key=lambda path: int(path.stem[5:]))
        rows = evaluate.evaluate(evaluate.Args(tuple(files), env_id="Pendulum-v1", dataset=args.dataset))["policies"]
    true, estimated = (np.array([row[name] for row in rows]) for name in ("return", "value"))
    cells = seed, len(rows), f"{true.min():.0f} to {true.max():.0f}", f"{rank_correlation(true, estimated):.2f}"
    return "| {} | {} | {} | {} | {:.0f} |".format(*cells, true[estimated.argmax()])


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        check_range(args, "[2, inf)", "checkpoints")
        lines = [measure(args, seed) for seed in args.seeds]
        header = "| PPO seed | Policies | True returns | Rank correlation | True return of the top-ranked |"
        say("\n".join(["", header, "|---|---|---|---|---|", *lines]))


if __name__ == "__main__":
    main()
