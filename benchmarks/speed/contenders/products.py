"""The matrix products of a script's update and nothing else: the rate that no rearrangement of the rest can beat."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .plainrl import script_and_args
from .turns import Turns


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.factors: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default):
            self.factors.append((args[-2].detach(), args[-1].detach()))
        return func(*args, **(kwargs or {}))


def fastest_product(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    """By torch's default library or by oneDNN, whichever is faster on these factors."""
    choices: list[Callable[[], object]] = [partial(torch.mm if a.ndim == 2 else torch.bmm, a, b)]
    if a.ndim == 3:  # A stack of products may be faster one by one.
        parts = [fastest_product(*pair) for pair in zip(a, b, strict=True)]
        choices.append(lambda: [part() for part in parts])
    elif a.device.type == "cpu" and torch.backends.mkldnn.is_available():
        choices.append(partial(torch.ops.mkldnn._linear_pointwise, a, b.T, None, "none", [], ""))
    return min(choices, key=lambda product: min(timeit.repeat(product, number=3, repeat=5)))


def main() -> None:
    turns = Turns()
    script, args = script_and_args(turns)
    recorder, updates = Recorder(), 0
    wanted = getattr(args, "policy_frequency", 1)  # TD3 repeats itself every second update.

    def recording(update: Callable[..., Any], *inputs: object) -> Any:
        nonlocal updates
        if updates == wanted:
            raise KeyboardInterrupt
        updates += 1
        with recorder:
            return update(*inputs)

    script.compiled = lambda update, *_, **__: update if update.__name__ == "explore" else partial(recording, update)
    with suppress(KeyboardInterrupt):
        script.train(args)
    products = [fastest_product(a, b) for a, b in recorder.factors]
    case = turns.case
    # One of PPO's updates stands for a share of a rollout's steps.
    steps = case.batch_size / case.epochs if case.script == "ppo" else wanted
    while True:
        for product in products:
            product()
        turns.tick(steps)


if __name__ == "__main__":
    main()
