"""Read a log's columns as the policies that are judged on it mean them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plainrl.data.dataset import Dataset
from plainrl.data.joining import recode
from plainrl.errors import UsageError, require, say, warn
from plainrl.runs.policies import SavedPolicy, _named


def trained_on(policies: Sequence[SavedPolicy], source: str) -> list[SavedPolicy]:
    """Going by the dataset's name, which is all that a .pt2 file keeps."""
    return [each for each in policies if Path(each.settings.get("dataset") or "").name == Path(source).name]


def adopt_vocabulary(policy: SavedPolicy, data: Dataset, source: str) -> None:
    """Lay out one-hot columns as in the policy's own data."""
    for column, wanted in policy.about.get("categories", {}).items() if "obs_names" in data.about else ():
        values = data.about.get("categories", {}).get(column, wanted)
        if values != wanted:
            say(f"Reading {column} of {source} by the values that {policy.name} knows.")
            if new := [value for value in values if value not in wanted]:
                warn(f"{policy.name} never saw {column} = {', '.join(new[:12])}, and gets zeros for it in those rows.")
            recode(data, column, wanted)
            data.obs_parts = [{"key": "obs", "size": data.obs.shape[1], "one_hot_start": None}]


def adopt_action_table(policy: SavedPolicy, data: Dataset) -> None:
    """Join a log's action columns into the policy's ids. A combination that it lacks gets an id after its own."""
    table = policy.about.get("action_table")
    if not table or "action_table" in data.about or not 1 < data.action.shape[1] == len(table[0]):
        return
    columns = policy.about.get("action_columns")
    if data.about.get("action_names", columns) == columns and (data.action % 1 == 0).all():
        ids = {tuple(row): number for number, row in enumerate(table)}
        data.action = np.array([[ids.setdefault(tuple(row), len(ids))] for row in data.action.tolist()], np.float32)
        data.about.pop("action_names", None)
        data.about["action_table"] = table


def check_columns(policy: SavedPolicy, data: Dataset, source: str) -> None:
    """Columns of the right number may still mean other things."""
    for key in "obs_names", "action_names":
        ours, theirs = policy.about.get(key), data.about.get(key)
        if ours and theirs and ours != theirs:
            problem = f"{policy.name} has the columns{_named(policy, key)}, and {source} ({', '.join(theirs[:12])})"
            moved = any(name != other and name in theirs for name, other in zip(ours, theirs, strict=False))
            require(not moved, f"{problem}; convert it with them in the same order, or judge that policy by itself.")
            warn(f"{problem}. Taking them to be the same, in that order.")
    if policy.about.get("action_table") != data.about.get("action_table"):
        problem = f"the action ids of {source} stand for other combinations of columns than those of {policy.name}"
        raise UsageError(f"{problem}; give the --dataset that it was trained on, or one with the same action_table.")
