"""Make Hopper's medium and medium-replay data by D4RL's recipe, from the TD3 runs of docs/results.md.

Their seeds are trained in turn, until an evaluation lies between a third and a half of D4RL's expert score. The medium
data is that policy's play, with TD3's exploration noise, and the medium-replay data is the run's experience until then.

These are not D4RL's own files, which come from SAC on Hopper-v2, so scores on them do not compare with published ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from plainrl.data.dataset import Dataset
from plainrl.data.npz import write_npz
from plainrl.data.transitions import build_dataset
from plainrl.errors import TrainingError, exit_codes, require, say
from plainrl.flags import parse_args
from plainrl.sweeps.records import Record, read_run
from plainrl.training import collect

from . import results
from .experiments import SEEDS

RANDOM, EXPERT = -20.272305, 3234.3  # D4RL's reference returns for Hopper.


@dataclass
class Args:
    out: Path = results.Args.out  # The folder of the runs, which gets hopper-medium.npz and hopper-medium-replay.npz.
    steps: int = 1_000_000  # Transitions in the medium data.


def medium_policy(runs: Iterable[Record], low: float, high: float) -> tuple[Record, int]:
    """The first run and step with a return in this range. A curve may leap over it, to a policy that is not medium."""
    for run in runs:
        returns = run.log["eval_return"]
        if len(steps := run.log["step"][(low <= returns) & (returns <= high)]):
            return run, int(steps[0])
    raise TrainingError(f"no run scored {low:,.0f} to {high:,.0f}; add seeds in benchmarks/scores/experiments.py.")


def td3_runs(out: Path) -> Iterator[Record]:
    for seed in SEEDS:
        results.run_label("hopper", "TD3", results.Args(out=out, seeds=(seed,)))
        yield read_run(results.folder_of("hopper", "TD3", out) / f"td3_seed={seed}")


def experience(run: Record, steps: int, obs_dim: int) -> Dataset:
    """The first rows of a finished run's replay buffer. Its actions are in [-1, 1], as Hopper's are."""
    last = run.settings["steps"]
    require(last <= run.settings["buffer_size"], f"{run.folder} overwrote its first steps; raise --buffer-size.")
    rows = torch.load(run.folder / "checkpoints" / f"buffer_{last}.pt", weights_only=True)["rows"][:steps].numpy()
    obs, action, reward, next_obs, discount = np.split(rows, [obs_dim, -obs_dim - 2, -obs_dim - 1, -1], axis=1)
    terminated = discount[:, 0] == 0
    ended = np.append((next_obs[:-1] != obs[1:]).any(1), True)  # The buffer does not mark time limits.
    arrays = {"observations": obs, "actions": action, "rewards": reward, "next_observations": next_obs}
    flags = {"terminations": terminated, "truncations": ended & ~terminated}
    return build_dataset(arrays | flags, None, None, "auto")


def make(out: Path, steps: int = Args.steps) -> None:
    run, step = medium_policy(td3_runs(out), RANDOM + (EXPERT - RANDOM) / 3, (RANDOM + EXPERT) / 2)
    say(f"The medium policy is that of seed {run.settings['seed']} at step {step:,}.")
    write_npz(out / "hopper-medium-replay.npz", experience(run, step, obs_dim=11))
    teacher, noise = str(run.folder / "checkpoints" / f"step_{step}.pt"), run.settings["exploration_noise"]
    results.collect_whole(out / "hopper-medium.npz", collect.Args((teacher,), steps=steps, noise=noise))


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        make(args.out, args.steps)


if __name__ == "__main__":
    main()
