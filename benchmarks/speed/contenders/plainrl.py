"""A script as `plainrl iql` runs it, logging and checkpoints included. It must also run those of earlier commits."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..cases import LEARNING_STARTS
from .turns import Turns


def script_and_args(turns: Turns) -> tuple[Any, Any]:
    case = turns.case
    options: dict[str, Any] = case.settings() | ({"env_id": case.env_id} if case.env_id else {"dataset": turns.data})
    if case.script == "ppo":
        options |= {"num_envs": case.num_envs, "num_steps": case.num_steps, "update_epochs": case.epochs}
    elif case.env_id:
        options |= {"learning_starts": LEARNING_STARTS}
    options |= {"hidden_sizes": case.hidden_sizes, "batch_size": case.batch_size, "steps": 10**8, "eval_freq": 0}
    options |= turns.options
    script = importlib.import_module(case.script)
    if missing := [name for name in options if name not in script.Args.__dataclass_fields__]:
        turns.skip(f"{case.script}.py has no --{missing[0].replace('_', '-')}")
    return script, script.Args(**options, threads=turns.threads, device=turns.device)


def main() -> None:
    turns = Turns()
    script, args = script_and_args(turns)
    steps = script.Run.steps

    def timed_steps(run: Any, stride: int = 1) -> Iterator[int]:
        for step in steps(run, stride):
            yield step
            if step > getattr(args, "learning_starts", -1) + 1:  # TD3 has two graphs to compile.
                turns.tick(stride)

    script.Run.steps = timed_steps
    if Path(script.__file__).with_name("plainrl").is_dir():
        importlib.import_module("plainrl.training.launch").launch(script, args)
    else:  # A commit from before the package.
        script.train(args)


if __name__ == "__main__":
    main()
