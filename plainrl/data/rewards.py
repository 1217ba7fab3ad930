"""Rewards for a log that has none: from its marks of success, or from a function of the user's."""

import importlib
import io
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.archive import Arrays
from plainrl.data.dataset import KEYS, Dataset, episode_starts
from plainrl.data.ends import find_ends
from plainrl.errors import UsageError, fault, require, say, warn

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


def stand_in(arrays: Arrays, rows: int, time_limit: int | None, episode_ends: str) -> None:
    """Note that there are no rewards, and put the marks of success in their place, or else zeros."""
    for name in KEYS["reward"]:
        arrays.pop(name, None)
    marks = arrays.pop("success", np.zeros(rows)).ravel().astype(np.float32)
    require(len(marks) == rows, f"there are {len(marks):,} marks of success for {rows:,} rows; save one for each row.")
    arrays["rewards"] = whole_episodes(marks, arrays, time_limit, episode_ends) if marks.any() else marks
    notes = {}
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        notes = dict(json.loads(str(arrays["plainrl"])))
    arrays["plainrl"] = np.array(json.dumps(notes | {"no_rewards": True}))


def whole_episodes(marks: np.ndarray, arrays: Arrays, time_limit: int | None, episode_ends: str) -> np.ndarray:
    """The marks, on every row of a marked episode, so that they outlast a last row which has no successor."""
    if any(key.split("/")[0] in KEYS["next_obs"] for key in arrays):
        return marks
    names = {role: next((name for name in KEYS[role] if name in arrays), None) for role in FLAG_ROLES}
    flags = {role: arrays[name].ravel() == 1 for role, name in names.items() if name}
    if any(len(flag) != len(marks) for flag in flags.values()):  # build_dataset will say so.
        return marks
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # It will say these things too.
        starts = episode_starts(find_ends(flags, marks, None, time_limit, episode_ends)[1])
    return np.repeat(np.maximum.reduceat(marks, starts), np.diff(starts, append=len(marks)))


def reward_success(data: Dataset, every: bool, terminal: bool) -> None:
    """Turn the marks in `data.reward` into 1 on the last transition of each marked episode."""
    require(data.returns is not None, "the rows are shuffled, so no episode has a last one; save them in time order.")
    starts = episode_starts(data.terminated | data.truncated)
    last = np.append(starts[1:], len(data.reward)) - 1
    won = last if every else last[np.maximum.reduceat(data.reward, starts) > 0]
    require(len(won), "no episode is marked as a success; check --success, or give --success all or --reward none.")
    data.reward = np.zeros_like(data.reward)
    data.reward[won] = 1
    if terminal:
        data.terminated[won], data.truncated[won] = True, False
    ends = " Their ends are terminals (--episode-ends cut overrules this)." if terminal else ""
    say(f"{len(won):,} of {len(starts):,} episodes succeeded, and get a reward of 1 on their last transition.{ends}")


def reward_function(data: Dataset, function: Callable[..., Any], name: str, action: np.ndarray) -> None:
    """Give `data` the function's rewards, and add its terminals."""
    if blind := (data.terminated & (data.obs == data.next_obs).all(axis=1)).sum() * (not data.terminated.all()):
        problem = f"{blind:,} terminal rows have no next observation, so {name} is given their own"
        warn(f"{problem}. If it needs the next one, log it, or drop those rows with --episode-ends cut.")
    try:
        result = function(data.obs.copy(), action.copy(), data.next_obs.copy())
        pair = isinstance(result, tuple) and len(result) == 2
        given = [np.asarray(each, dtype=float) for each in (result if pair else [result])]
    except Exception as error:
        shapes = f"{data.obs.shape}, {action.shape} and {data.next_obs.shape}"
        raise UsageError(f"{name} failed ({fault(error)}); it gets arrays of shapes {shapes}.") from error
    rows = len(data.obs)
    for what, values in zip(("rewards", "terminals"), given, strict=False):
        problem = f"{name} gave {what} of shape {values.shape} for {rows:,} transitions"
        require(values.shape in ((rows,), (rows, 1)), f"{problem}; return one for each, or (rewards, terminals).")
        sound = np.abs(values) <= np.finfo(np.float32).max if what == "rewards" else np.isin(values, (0, 1))
        row, wanted = sound.argmin(), "finite numbers" if what == "rewards" else "true or false"
        require(sound.all(), f"{name} gave {values.flat[row]:g} among the {what}, in row {row}; return {wanted}.")
    data.reward = given[0].ravel().astype(np.float32)
    if pair:
        terminal = given[1].ravel() == 1
        if within := (terminal & ~(data.terminated | data.truncated)).sum():
            say(f"The log goes on after {within:,} of the function's terminals: what follows counts as an episode.")
        data.terminated, data.truncated = data.terminated | terminal, data.truncated & ~terminal
    if np.ptp(data.reward) == 0 and not (data.reward[0] and 0 < data.terminated.sum() < rows):
        warn(f"every reward is {data.reward[0]:g}, so no action is better than another. Check {name}.")
