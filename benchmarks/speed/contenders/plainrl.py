"""A script as `plainrl iql` runs it, logging and checkpoints included. It must also run the last release's."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from plainrl.training import arguments
from plainrl.training.launch import launch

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
    options |= turns.options | {"threads": turns.threads, "device": turns.device}
    script = importlib.import_module(case.script)
    if options.keys() <= script.Args.__dataclass_fields__.keys():
        return script, script.Args(**options)
    return arguments.choose(script, options)  # Some are the package's own flags.


def train_in_turns(turns: Turns, script: Any, args: Any) -> None:
    steps = script.Run.steps

    def timed_steps(run: Any, **stride: int) -> Iterator[int]:
        for step in steps(run, **stride):
            yield step
            if step > getattr(args, "learning_starts", -1) + 1:  # TD3 has two graphs to compile.
                turns.tick(*stride.values())

    script.Run.steps = timed_steps
    launch(script, args)


def main() -> None:
    turns = Turns()
    train_in_turns(turns, *script_and_args(turns))


if __name__ == "__main__":
    main()
