"""Read a log as the policies that are judged on it mean it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.dataset import Dataset
from plainrl.data.joining import recode
from plainrl.data.loader import read_file
from plainrl.data.minari import read_minari
from plainrl.data.names import folded
from plainrl.data.transitions import build_dataset
from plainrl.envs.spaces import numeric_parts
from plainrl.envs.views import has_view
from plainrl.errors import UsageError, flag, require, say, warn
from plainrl.runs.environments import check_fit
from plainrl.runs.policies import SavedPolicy


def read_log(
    source: str, policies: Sequence[SavedPolicy], time_limit: int | None, episode_ends: str, env_limit: int | None
) -> tuple[Dataset, dict[str, Any]]:
    """The transitions, checked against every policy; and a Minari dataset's metadata."""
    for policy in policies:
        problem = f"{policy.name} uses pictures, stacks, chosen members or a mask, which estimates from a log do not"
        require(not has_view(policy.settings), f"{problem}; drop --dataset, and play it in an environment.")
        problem = f"{policy.name} has a memory, which estimates from a log cannot follow"
        require(not policy.state_size, f"{problem}; drop --dataset, and play it in an environment.")
    spaces, own = policies[0].spaces, trained_on(policies, source)
    arrays, minari = (read_file(Path(source)), None) if os.path.isfile(source) else read_minari(source)
    one_hot = any(part["one_hot_start"] is not None for part in spaces.obs_parts)  # A file may hold the bare ids.
    parts = numeric_parts(minari.observation_space) if minari else spaces.obs_parts if one_hot else None
    time_limit = time_limit or as_trained(own, source, "time_limit", None) or env_limit
    episode_ends = as_trained(own, source, "episode_ends", "auto") if episode_ends == "auto" else episode_ends
    data = build_dataset(arrays, parts, time_limit, episode_ends, ask=not own)  # A run has settled any doubt.
    require(own or not data.question or data.about.get("no_rewards"), data.question)
    if own and data.returns is not None:  # A script sums shuffled rows otherwise.
        checksum = data.facts()["data_checksum"]
        if other := next((each for each in own if each.settings.get("data_checksum") not in (None, checksum)), None):
            problem = f"{source} does not give the transitions that {other.name} was trained on"
            warn(f"{problem}. If it is the same data, check --time-limit, --episode-ends and --env-id.")
    adopt_vocabulary(policies[0], data, source)
    adopt_action_table(policies[0], data)
    data.discrete = bool(data.discrete or (spaces.discrete and (data.action % 1 == 0).all()))
    for policy in policies:
        check_fit(policy, data.obs_parts, data.action.shape[1], source, "check --dataset")
        check_columns(policy, data, source)
        kinds = ["discrete" if discrete else "continuous" for discrete in (policy.spaces.discrete, data.discrete)]
        problem = f"{policy.name} gives {kinds[0]} actions and {source} holds {kinds[1]} ones"
        require(policy.spaces.discrete == data.discrete, f"{problem}; check --dataset.")
        needs_order = policy.act_steps > 1 or len(policy.obs_shape) > 1
        problem = f"{policy.name} uses chunks or a history, which need rows in time order"
        require(data.returns is not None or not needs_order, f"{problem}; give a --dataset that is not shuffled.")
    return data, minari.storage.metadata if minari else {}


def as_trained(own: Sequence[SavedPolicy], source: str, name: str, unset: Any) -> Any:
    """A setting, as the first run on this dataset had it."""
    value = own[0].settings.get(name, unset) if own else unset
    if value != unset:
        say(f"Reading {source} with {flag(name)} {value}, as {own[0].name} did.")
    return value


def trained_on(policies: Sequence[SavedPolicy], source: str) -> list[SavedPolicy]:
    """Going by the dataset's name, which is all that a .pt2 file keeps."""
    return [each for each in policies if Path(each.settings.get("dataset") or "").name == Path(source).name]


def adopt_vocabulary(policy: SavedPolicy, data: Dataset, source: str) -> None:
    """Lay out one-hot columns as in the policy's own data."""
    for column, wanted in policy.about.get("categories", {}).items() if "obs_names" in data.about else ():
        values = data.about.get("categories", {}).get(column, wanted)
        if values != wanted:
            say(f"Reading {column} of {source} by the values that {policy.name} knows.")
            if new := [value for value in values if folded(value) not in map(folded, wanted)]:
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
            problem = f"{policy.name} has the columns{policy.listed(key)}, and {source} ({', '.join(theirs[:12])})"
            raise UsageError(
                f"{problem}; convert the log with the same names in the same order, or leave that policy out."
            )
    if policy.about.get("action_table") != data.about.get("action_table"):
        problem = f"the action ids of {source} stand for other combinations of columns than those of {policy.name}"
        raise UsageError(f"{problem}; give the --dataset that it was trained on, or one with the same action_table.")
