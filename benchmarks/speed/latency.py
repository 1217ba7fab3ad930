"""The time of one call of policy.pt2, for each script and FQL: at the default size, on one observation and thread."""

from __future__ import annotations

import importlib
import io
import statistics
import tempfile
import timeit
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plainrl import scripts
from plainrl.export.export import main as export
from plainrl.runs.policies import load_policy

from .cases import CASES, write_data


def one_call(name: str, folder: Path, **options: Any) -> Callable[[], object]:
    script = scripts.load(name)
    if hasattr(script.Args, "dataset"):
        write_data(CASES["bcq" if name == "bcq_discrete" else "iql"], folder / "data.npz", rows=2000)
        options["dataset"] = str(folder / "data.npz")
    else:
        options["env_id"] = "HalfCheetah-v5"
    args = script.Args(**options, steps=4, eval_episodes=1, threads=1, compile=False, run_dir=str(folder / "run"))
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        script.train(args)
    obs = torch.zeros(1, load_policy(folder / "run").spaces.obs_dim)
    policy = torch.export.load(folder / "run" / "policy.pt2").module()
    return lambda: policy(obs)


def onnx_call(folder: Path) -> Callable[[], object]:
    """Of the run that one_call has left in the folder."""
    with redirect_stdout(io.StringIO()):
        export([str(folder / "run")])
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(folder / "run" / "policy.onnx", options)
    inputs = {each.name: np.full([1, *each.shape[1:]], 0.5, np.float32) for each in session.get_inputs()}
    return lambda: session.run(None, inputs)


def main() -> None:
    calls = {}
    cases: list[tuple[str, dict[str, int]]] = [(name, {}) for name in scripts.NAMES]
    for name, options in [*cases, ("dql", {"candidates": 1}), ("fql", {})]:
        with tempfile.TemporaryDirectory() as folder:
            flags = "".join(f" --{key} {value}" for key, value in options.items())
            calls[f"{name}.py{flags}"] = one_call(name, Path(folder), **options)
            if not options:
                calls[f"{name}.py in ONNX"] = onnx_call(Path(folder))
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(30):  # In turns, since a machine's speed drifts.
        for label, call in calls.items():
            times[label] += timeit.repeat(call, number=1, repeat=30)
    print("| Policy | ms |\n|---|---|")
    for label, seconds in times.items():
        print(f"| `{label}` | {1000 * statistics.median(seconds):.2f} |")


if __name__ == "__main__":
    main()
