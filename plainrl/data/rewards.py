"""Rewards for a log that has none: from its marks of success, or from a function of the user's."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.archive import Arrays
from plainrl.data.dataset import KEYS, Dataset
from plainrl.data.transitions import read_notes
from plainrl.errors import UsageError, fault, require, say

FLAG_ROLES = [role for role in KEYS if role not in ("obs", "action", "reward", "next_obs")]


def load_function(name: str) -> Callable[..., Any]:
    module, _, function = name.rpartition(":")
    require(module and function, f"--reward-from is {name}; give success, or module:function.")
    return import_function(name, "--reward-from")


def import_function(name: str, flag: str) -> Callable[..., Any]:
    """The function that module:function or path/file.py:function names."""
    module, _, function = name.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = str(Path(module).absolute().parent), Path(module).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        found = importlib.import_module(module)
    except Exception as error:
        raise UsageError(f"cannot import {module} ({fault(error)}); check {flag}.") from error
    require(callable(getattr(found, function, None)), f"{found.__file__} has no function {function}; check {flag}.")
    return getattr(found, function)


def stand_in(arrays: Arrays, rows: int) -> None:
    """Note that there are no rewards, and put zeros in their place."""
    for name in KEYS["reward"]:
        arrays.pop(name, None)
    arrays |= {"rewards": np.zeros(rows), "plainrl": np.array(json.dumps(read_notes(arrays) | {"no_rewards": True}))}


def reward_success(data: Dataset) -> None:
    """1 on the last transition of each successful episode, which is a terminal: else that reward would recur."""
    require(data.returns is not None, "the rows are shuffled, so no episode has a last one; save them in time order.")
    last = data.terminated | data.truncated
    won = last if data.success is None else last & data.success
    require(won.any(), "no episode is marked as a success; check --success, or give --success all or --reward none.")
    data.reward, data.terminated, data.truncated = won.astype(np.float32), data.terminated | won, data.truncated & ~won
    say(f"{won.sum():,} of {last.sum():,} episodes succeeded, and end in a terminal with a reward of 1.")


def reward_function(data: Dataset, function: Callable[..., Any], name: str, trusted: bool) -> None:
    """Give `data` the function's rewards, and add its terminals."""
    action = data.action.astype(np.int64) if data.discrete else data.action
    action = action[:, 0] if data.discrete and action.shape[1] == 1 else action

    def call(next_obs: np.ndarray) -> list[np.ndarray]:
        try:
            result = function(data.obs.copy(), action.copy(), next_obs)
            pair = isinstance(result, tuple) and len(result) == 2
            return [np.asarray(each, dtype=float) for each in (result if pair else [result])]
        except Exception as error:
            shapes = f"{data.obs.shape}, {action.shape} and {next_obs.shape}"
            raise UsageError(f"{name} failed ({fault(error)}); it gets arrays of shapes {shapes}.") from error

    given = call(data.next_obs.copy())
    pair = len(given) == 2
    rows = len(data.obs)
    for what, values in zip(("rewards", "terminals"), given, strict=False):
        problem = f"{name} gave {what} of shape {values.shape} for {rows:,} transitions"
        require(values.shape in ((rows,), (rows, 1)), f"{problem}; return one for each, or (rewards, terminals).")
        sound = np.abs(values) <= np.finfo(np.float32).max if what == "rewards" else np.isin(values, (0, 1))
        row, wanted = sound.argmin(), "finite numbers" if what == "rewards" else "true or false"
        require(sound.all(), f"{name} gave {values.flat[row]:g} among the {what}, in row {row}; return {wanted}.")
    blind = data.terminated
    if blind.any() and not trusted and np.array_equal(data.obs[blind], data.next_obs[blind]):
        other = call(np.roll(data.next_obs, rows // 2, axis=0))[0]
        require(
            np.array_equal(other[blind], given[0][blind]),
            f"{name} uses next_obs, which the log lacks in its {blind.sum():,} terminal rows. Add --episode-ends cut "
            "to drop those rows, or --trust-rows to use their own observation as the next one.",
        )
    data.reward = given[0].ravel().astype(np.float32)
    require(pair or not data.question, f"{data.question} Or let {name} return (rewards, terminals).")
    if pair:
        terminal = given[1].ravel() == 1
        if within := (terminal & ~(data.terminated | data.truncated)).sum():
            say(f"The log goes on after {within:,} of the function's terminals: what follows counts as an episode.")
        data.terminated, data.truncated = data.terminated | terminal, data.truncated & ~terminal
