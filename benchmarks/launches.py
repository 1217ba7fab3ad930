"""The operations that a step dispatches outside its graphs. On a GPU each is a launch; a CPU can count them.

What a GPU would replay runs eager here, uncounted. Views cost no launch. A replay copies its input tensors in, and
those copies are counted apart. Its outputs are read where they lie. Transfers to and from the host are not counted.
"""

from __future__ import annotations

import io
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from plainrl import scripts

# The steps that are counted; for PPO, the rollouts. TD3 and DDPG measure their units on none of them: they do that at
# powers of 2, and then once in 1,000 steps.
FIRST, LAST = 17, 26
OPTIONS: dict[str, dict[str, Any]] = {"td3": {"learning_starts": 5}, "ddpg": {"learning_starts": 5}}


class Counted(Exception):
    """Ends the run."""


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen["operations"] += not func.is_view
        return func(*args, **(kwargs or {}))


def count(name: str) -> dict[str, float]:
    """Per update."""
    script, mode = scripts.load(name), Count()
    steps = script.Run.steps

    def replay(function: Callable[..., dict[Any, torch.Tensor]], *inputs: object) -> dict[Any, torch.Tensor]:
        with _disable_current_modes():
            result = function(*inputs)
        mode.seen.update(replays=1, copies=sum(map(torch.is_tensor, tree_leaves(inputs))))
        mode.seen["updates"] += any(str(key).endswith("loss") for key in result)
        return result

    def counted_steps(run: Any, **stride: int) -> Iterator[int]:
        for number, step in enumerate(steps(run, **stride), 1):
            if number == FIRST:
                mode.seen.clear()
            if number > LAST:
                raise Counted
            with mode:
                yield step

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(patch.object(script.Run, "steps", counted_steps))
        stack.enter_context(patch.object(script, "compiled", lambda update, *_, **__: partial(replay, update)))
        if explore := getattr(script.Agent, "explore", None):  # A graph too, but only on a GPU.
            stack.enter_context(patch.object(script.Agent, "explore", lambda a, *x: replay(partial(explore, a), *x)))
        stack.enter_context(suppress(Counted))
        script.train(script.Args(**OPTIONS.get(name, {}), device="cpu", log_freq=0, eval_freq=0, run_dir=folder))
    return {key: mode.seen[key] / mode.seen["updates"] for key in ("replays", "operations", "copies")}


def main() -> None:
    print("| Script | Replays | Other operations | Copies in |\n|---|---|---|---|")
    for name in scripts.NAMES:
        print(f"| `{name}.py` | {' | '.join(f'{value:.2g}' for value in count(name).values())} |", flush=True)


if __name__ == "__main__":
    main()
