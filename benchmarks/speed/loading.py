"""Time and peak memory of loading a dataset, up to the point of the first update: 17 observations and 6 actions,
and then pictures.
"""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import bcq_discrete
import iql
from plainrl.errors import exit_codes
from plainrl.flags import parse_args
from plainrl.training import offline

from .cases import CASES, write_data
from .contenders.turns import peak_memory


@dataclass
class Args:
    rows: tuple[int, ...] = (1_000_000, 10_000_000)  # Sizes to try.
    frames: tuple[int, ...] = (20_000, 200_000)  # Those of the logs of pictures.


def load(path: Path) -> None:
    before, started = peak_memory(), time.perf_counter()
    log, spaces, _, facts, _ = iql.load_data(args := iql.Args(dataset=str(path)), None, None)
    iql.box_spaces(args, log, spaces, facts["about"])
    iql.split_rows(log, "cpu", hold_out=True)
    seconds, added, size = time.perf_counter() - started, peak_memory() - before, sum(x.nbytes for x in log[:5])
    print(f"{len(log.obs):,} rows: {seconds:.2f} s, {added / 1e6:,.0f} MB, {added / size:.2f} times their float32 size")


def write_pictures(path: Path, rows: int) -> None:
    """Grey 84 x 84 frames of noise, with next observations, in episodes of 1,000 steps."""
    frames = np.random.default_rng(0).integers(256, size=(rows + 1, 84, 84), dtype=np.uint8)
    steps: Any = {
        "actions": np.arange(rows) % 4,
        "rewards": np.arange(rows) % 3,
        "truncations": np.arange(rows) % 1000 == 999,
    }
    np.savez(path, observations=frames[:-1], next_observations=frames[1:], **steps)


def load_pictures(path: Path) -> None:
    """As `plainrl bcq-discrete` does."""
    args = bcq_discrete.Args(dataset=str(path), cnn=True, frame_stack=4)
    before, started = peak_memory(), time.perf_counter()
    log = bcq_discrete.load_data(args, offline.load(str(path), asdict(args), None), None)[0]
    seconds, added, rows = time.perf_counter() - started, peak_memory() - before, len(log.obs)
    print(f"{rows:,} frames: {seconds:.2f} s, {added / 1e6:,.0f} MB, {added / rows / 84**2:.2f} times their bytes")


def main() -> None:
    with exit_codes(), tempfile.TemporaryDirectory() as folder:
        args, path = parse_args(Args, __doc__), Path(folder, "data.npz")
        kinds: Any = (args.rows, partial(write_data, CASES["iql"]), load), (args.frames, write_pictures, load_pictures)
        for sizes, write, read in kinds:
            for rows in sizes:
                write(path, rows)
                process = multiprocessing.get_context("spawn").Process(target=read, args=(path,))  # A fresh peak.
                process.start()
                process.join()


if __name__ == "__main__":
    main()
