"""A script's update as plain eager torch with torch.optim.Adam, which is what CleanRL and CORL run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from .plainrl import script_and_args, train_in_turns
from .turns import Turns

OPTIMIZERS: dict[int, torch.optim.Adam] = {}  # For each of the script's own.


def minimize(own: Any, loss: torch.Tensor) -> None:
    """In place of the script's Adam, which unless it is compiled steps one tensor at a time."""
    if id(own) not in OPTIMIZERS:
        OPTIMIZERS[id(own)] = torch.optim.Adam(own.weights, float(own.lr))
    optimizer = OPTIMIZERS[id(own)]
    optimizer.zero_grad()
    loss.backward(inputs=own.weights)
    if getattr(own, "max_grad_norm", 0):
        torch.nn.utils.clip_grad_norm_(own.weights, own.max_grad_norm)
    optimizer.step()


def main() -> None:
    turns = Turns()
    script, args = script_and_args(turns)
    script.Adam.minimize = minimize
    train_in_turns(turns, script, replace(args, compile=False))


if __name__ == "__main__":
    main()
