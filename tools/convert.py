"""Convert a dataset or a table of logs to the NPZ file that the offline scripts train on.

Reads whatever the scripts read; Tianshou, d3rlpy 2.x, imitation, robomimic, DPPO and OGBench files; and CSV, TSV, xlsx
and Parquet tables, as one file or a folder with one per episode. Nothing is ever unpickled.

    python -m tools.convert buffer.hdf5 data.npz
    python -m tools.convert logs.csv robot.npz --obs 'pos_*' 'vel_*' --action 'target_*' --reward score
"""

import importlib
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import gymnasium as gym
import numpy as np
import tyro

from .common import KEYS, Dataset, UsageError, build_dataset, check_range, exit_codes, parse_args, require, say
from .npz import write_npz
from .readers import read_source
from .readers.options import Options
from .scripts import check_output


@dataclass
class Args(Options):
    # A file, a folder of tables, or a Minari id or folder.
    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    out: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]  # The .npz file to write.
    overwrite: bool = False  # Replace OUT if it exists.
    env_id: str | None = None  # The environment, or module:Name-v0, whose step limit cut the episodes off.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.
    action_type: Literal["auto", "discrete", "continuous"] = "auto"  # auto takes one column of integers as ids.


def convert(args: Args) -> Dataset:
    """Read the source, print what it holds, and write it to `args.out`."""
    check_range(args, "(0, inf)", "time_limit", "max_gap")
    inputs = [Path(path) for path in (args.source, args.rewards_file, args.normalization) if path]
    is_input = args.out.exists() and any(path.exists() and path.samefile(args.out) for path in inputs)
    require(not is_input, f"{args.out} is also an input, which would be lost; choose another OUT.")
    check_output(args.out, ".npz", args.overwrite)
    limit = step_limit(args.env_id) if args.env_id else None
    args = replace(args, time_limit=args.time_limit or limit)

    arrays, parts = read_source(args.source, args)
    integers = any(arrays[name].dtype.kind in "biu" for name in KEYS["action"] if name in arrays)
    stated = "discrete_action" in arrays
    data = build_dataset(arrays, parts, args.time_limit, args.episode_ends)
    if args.action_type != "auto":
        data.discrete = args.action_type == "discrete"
    elif not stated and integers and data.action.shape[1] == 1 and data.action.min() >= 0:
        say("The actions are whole numbers: taking them as discrete (--action-type continuous overrules this).")
        data.discrete = True
    if data.discrete and len(odd := np.argwhere(data.action % 1 != 0)):
        raise UsageError(f"action {data.action[tuple(odd[0])]:g} is no whole number; use --action-type continuous.")

    write_npz(args.out, data)
    script = "bcq_discrete.py" if data.discrete else "iql.py or dql.py"
    sizes = f"observations of size {data.obs.shape[1]}, actions of size {data.action.shape[1]}"
    say(f"Wrote {args.out}: {sizes}. Give it as --dataset to {script}.")
    return data


def step_limit(env_id: str) -> int | None:
    """The registered limit. The environment is not made, so its simulator need not be installed."""
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            importlib.import_module(module)
        return gym.spec(name).max_episode_steps
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"cannot find {env_id}: {error} Check --env-id, or give --time-limit instead.") from error


def main() -> None:
    with exit_codes():
        convert(parse_args(Args, __doc__, {}))


if __name__ == "__main__":
    main()
