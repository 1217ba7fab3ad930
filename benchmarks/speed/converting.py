"""CPU time of plainrl convert for each kind of recording, at some number of rows and at ten times as many."""

import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from plainrl.data import convert
from plainrl.errors import exit_codes
from plainrl.flags import parse_args

STEPS = 200  # In an episode.
Episodes = list[dict[str, np.ndarray]]


@dataclass
class Args:
    rows: int = 20_000  # The smaller size.
    repeats: int = 3  # The fastest counts.


def record(rows: int) -> Episodes:
    rng = np.random.default_rng(0)
    shapes = {"obs": (STEPS, 9), "actions": (STEPS, 3), "rewards": (STEPS,)}
    return [{name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()} for _ in range(rows // STEPS)]


def table(episodes: Episodes) -> pd.DataFrame:
    columns = {name: np.concatenate([each[name] for each in episodes]).round(4).tolist() for name in episodes[0]}
    return pd.DataFrame(columns).assign(eps_id=np.repeat(np.arange(len(episodes)), STEPS))


def lerobot(folder: Path, episodes: Episodes) -> dict[str, Any]:
    names = {"obs": "observation.state", "actions": "action", "rewards": "next.reward"}
    features = {names[key]: {"dtype": "float32", "shape": values.shape[1:]} for key, values in episodes[0].items()}
    features["episode_index"] = {"dtype": "int64", "shape": [1]}
    info = {"codebase_version": "v2.1", "total_episodes": len(episodes), "total_frames": len(episodes) * STEPS}
    for name in "meta", "data":
        (folder / name).mkdir()
    (folder / "meta" / "info.json").write_text(json.dumps(info | {"features": features}))
    for number, episode in enumerate(episodes):
        frames = table([episode]).rename(columns=names).assign(episode_index=number, frame_index=range(STEPS))
        frames.to_parquet(folder / "data" / f"episode_{number:06}.parquet")
    return {}


def rllib_shards(folder: Path, episodes: Episodes) -> dict[str, Any]:
    steps = table(episodes)
    for first in range(0, len(steps), 750):
        steps[first : first + 750].to_parquet(folder / f"shard{first}.parquet", index=False)
    return {"unscaled": True}


def rllib_batches(folder: Path, episodes: Episodes) -> dict[str, Any]:
    batches = [json.dumps(batch.to_dict("list")) for _, batch in table(episodes).groupby("eps_id")]
    (folder / "output.json").write_text("\n".join(batches))
    return {"unscaled": True}


def json_lines(folder: Path, episodes: Episodes) -> dict[str, Any]:
    table(episodes).to_json(folder / "steps.jsonl", orient="records", lines=True)
    return {"unscaled": True}


def isaac_lab(folder: Path, episodes: Episodes) -> dict[str, Any]:
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, episode in enumerate(episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"actions": episode["actions"], "obs/policy/joints": episode["obs"]})
            demo.attrs["success"] = number % 2 == 0
    return {"reward_from": "success"}


def file_per_episode(folder: Path, episodes: Episodes) -> dict[str, Any]:
    for number, episode in enumerate(episodes):
        np.savez(folder / f"episode{number}.npz", allow_pickle=False, **episode)
    return {}


def arrays_by_episode(folder: Path, episodes: Episodes) -> dict[str, Any]:
    stacked = {name: np.array([each[name] for each in episodes]) for name in episodes[0]}
    np.savez(folder / "all.npz", allow_pickle=False, **stacked)
    return {}


def decisions_in_gzip(folder: Path, episodes: Episodes) -> dict[str, Any]:
    steps = np.random.default_rng(0).integers(8, size=(len(episodes) * STEPS, 3))
    log = pd.DataFrame(steps, columns=["city", "action", "reward"])
    log.assign(city="city " + log.city.astype(str)).to_csv(folder / "log.csv.gz", index=False)
    return {"one_step": True, "categorical": ("city",)}


KINDS = (lerobot, rllib_shards, rllib_batches, json_lines, isaac_lab, file_per_episode, arrays_by_episode)


def seconds(write: Callable[[Path, Episodes], dict[str, Any]], rows: int, repeats: int) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        (source := Path(folder, "source")).mkdir()
        args = convert.Args(str(source), Path(folder, "out.npz"), overwrite=True, **write(source, record(rows)))
        times = []
        for _ in range(repeats):
            started = time.process_time()
            convert.convert(args)
            times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        print(f"| Source | {args.rows:,} rows | {10 * args.rows:,} rows | Ratio |\n|---|---|---|---|")
        for write in *KINDS, decisions_in_gzip:
            small, large = (seconds(write, rows, args.repeats) for rows in (args.rows, 10 * args.rows))
            print(f"| {write.__name__} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
