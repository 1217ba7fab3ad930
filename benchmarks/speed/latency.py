"""The time of one call of policy.pt2, for each script and FQL: at the default size, on one observation and thread."""

from __future__ import annotations

import io
import statistics
import tempfile
import timeit
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from plainrl import scripts
from plainrl.training.new import source

from .cases import CASES, write_data


def milliseconds(name: str, folder: Path, **options: Any) -> float:
    (file := folder / f"{name}.py").write_text(source(name), "utf-8")
    script = scripts.load_file(file)
    if hasattr(script.Args, "dataset"):
        write_data(CASES["bcq" if name == "bcq_discrete" else "iql"], folder / "data.npz", rows=2000)
        options["dataset"] = str(folder / "data.npz")
    else:
        options["env_id"] = "HalfCheetah-v5"
    args = script.Args(**options, steps=4, eval_episodes=1, threads=1, compile=False, run_dir=str(folder / "run"))
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        obs = torch.zeros(1, script.train(args)["observations"][0]["size"])
    policy = torch.export.load(folder / "run" / "policy.pt2").module()
    return 1000 * statistics.median(timeit.repeat(lambda: policy(obs), number=1, repeat=300))


def main() -> None:
    print("| Policy | ms |\n|---|---|")
    cases: list[tuple[str, dict[str, int]]] = [(name, {}) for name in scripts.NAMES]
    for name, options in [*cases, ("dql", {"candidates": 1}), ("fql", {})]:
        with tempfile.TemporaryDirectory() as folder:
            flags = "".join(f" --{key} {value}" for key, value in options.items())
            print(f"| `{name}.py{flags}` | {milliseconds(name, Path(folder), **options):.2f} |", flush=True)


if __name__ == "__main__":
    main()
