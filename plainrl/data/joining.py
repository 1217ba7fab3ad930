"""Joining datasets end to end, and several columns of discrete actions into one id."""

from dataclasses import replace
from typing import Any

import numpy as np

from plainrl.data.dataset import Dataset
from plainrl.data.names import folded, natural_order, numbered
from plainrl.data.tables.columns import shorten
from plainrl.errors import UsageError, require, say, warn

VECTORS = {"obs": ("obs", "next_obs"), "action": ("action",)}


def join_sources(sources: list[tuple[str, Dataset]], trusted: bool) -> Dataset:
    """The first source sets the order of the columns."""
    (first_name, first), *others = sources
    for name, data in others:
        for role in VECTORS:
            align(role, first_name, first, name, data)
            if not trusted:
                check_units(role, first_name, first, name, data)
        kinds = [f"{'discrete' if each.discrete else 'continuous'} actions" for each in (data, first)]
        problem = f"{name} has {kinds[0]} and {first_name} {kinds[1]}"
        require(data.discrete == first.discrete, f"{problem}; say which they are with --action-type.")
        problem = f"only one of {first_name} and {name} has rewards"
        alike = data.about.get("no_rewards") == first.about.get("no_rewards")
        require(alike, f"{problem}; add --reward none, or make them for all with --reward-from.")
        if np.array_equal(data.obs, first.obs) and np.array_equal(data.action, first.action):
            warn(f"{name} holds the same steps as {first_name}. Both are read; leave one out if it is a copy.")
    every = [data for _, data in sources]
    columns = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(data, name) for data in every]) for name in columns}
    joined = replace(first, **arrays, dropped=sum(data.dropped for data in every))
    marks = [data.success for data in every if data.success is not None]
    joined.success = np.concatenate(marks) if marks else None
    joined.question = next((data.question for data in every if data.question), "")
    joined.about |= {"ends_assumed": True} if any(data.about.get("ends_assumed") for data in every) else {}
    returns = [data.returns for data in every if data.returns is not None]
    joined.returns = np.concatenate(returns) if len(returns) == len(every) else None
    return joined


def align(role: str, first_name: str, first: Dataset, name: str, data: Dataset) -> None:
    """Put a source's columns in the first one's order, or name the difference."""
    wanted, own = (each.about.get(f"{role}_names") for each in (first, data))
    remedy = f"choose the same with --{role}, or convert each by itself and rename them"
    if wanted and own and wanted != own:
        lacks, adds = (shorten([n for n in a if n not in b]) or "nothing" for a, b in ((wanted, own), (own, wanted)))
        problem = f"the {role} columns of {name} lack {lacks} and add {adds}, beside those of {first_name}"
        require(sorted(wanted) == sorted(own), f"{problem}; {remedy}.")
        say(f"Putting the {role} columns of {name} in the order of {first_name}.")
        order = [own.index(column) for column in wanted]
        for array in VECTORS[role]:
            setattr(data, array, getattr(data, array)[:, order])
    sizes = [getattr(each, role).shape[1] for each in (data, first)]
    require(sizes[0] == sizes[1], f"{name} has {sizes[0]} {role} columns and {first_name} {sizes[1]}; {remedy}.")
    if bool(wanted) != bool(own):
        say(f"Only one of {first_name} and {name} names its {role} columns: assuming that their order is the same.")
        first.about[f"{role}_names"] = wanted or own


def check_units(role: str, first_name: str, first: Dataset, name: str, data: Dataset) -> None:
    """Refuse a source in which most columns are on another scale, as degrees are beside radians."""
    one = np.abs(getattr(first, role)).max(0)
    other = np.abs(getattr(data, role)).max(0)
    used = (one > 0) & (other > 0)
    ratios = other[used] / one[used]
    if (np.abs(np.log(ratios)) > np.log(20)).sum() > len(ratios) / 2:
        problem = f"the {role} values of {name} are about {np.median(ratios):.3g} times those of {first_name}"
        raise UsageError(f"{problem}. Save them in the same units or, if they already are, add --trust-rows.")


def share_categories(every: list[Dataset], exact: bool) -> None:
    """Give each one-hot column the values that it has in any source, each in one spelling unless they are `exact`."""
    shared: dict[str, set[str]] = {}
    for data in every:
        for column, values in data.about.get("categories", {}).items():
            shared.setdefault(column, set()).update(values)
    for column, values in shared.items():
        spellings: dict[str, list[str]] = {}
        for value in sorted(values):
            spellings.setdefault(value if exact else folded(value), []).append(value)
        if alike := [" = ".join(own) for own in spellings.values() if len(own) > 1]:
            say(f"Taking as one label of {column}: {shorten(alike)} (--exact-labels overrules this).")
        wanted = sorted((own[0] for own in spellings.values()), key=natural_order)
        for data in every:
            if "obs_names" in data.about and data.about.get("categories", {}).get(column, wanted) != wanted:
                recode(data, column, wanted)


def recode(data: Dataset, column: str, wanted: list[str]) -> None:
    """Give a one-hot column these values, in this order. A value that is none of them in any spelling gets zeros."""
    names, values = data.about["obs_names"], data.about["categories"][column]
    at = names.index(f"{column}={values[0]}")
    places = {folded(value): to for to, value in enumerate(wanted)} | {value: to for to, value in enumerate(wanted)}
    for array in VECTORS["obs"]:
        before, own, after = np.split(getattr(data, array), [at, at + len(values)], axis=1)
        hot = np.zeros((len(own), len(wanted)), np.float32)
        for value, marks in zip(values, own.T, strict=True):
            if (to := places.get(value, places.get(folded(value)))) is not None:
                hot[:, to] += marks
        setattr(data, array, np.hstack([before, hot, after]))
    names[at : at + len(values)] = [f"{column}={value}" for value in wanted]
    data.about["categories"][column] = wanted


def join_actions(data: Dataset) -> None:
    """One id for each combination that occurs, in sorted order."""
    table, ids = np.unique(data.action.astype(np.int64), axis=0, return_inverse=True)
    columns = data.about.get("action_names") or numbered("action", data.action.shape[1])
    data.about |= {"action_table": table.tolist(), "action_columns": columns, "action_names": ["+".join(columns)]}
    data.action = ids.reshape(-1, 1).astype(np.float32)
    say(f"Joining {shorten(columns)} into one id for each of the {len(table):,} combinations that occur.")


def part_actions(data: Dataset) -> None:
    """Undo join_actions."""
    table, ids = np.array(data.about.pop("action_table"), np.float32), data.action[:, 0].astype(int)
    sound = table.ndim == 2 and ids.min() >= 0 and ids.max() < len(table)
    require(sound, "the action ids do not fit the file's action_table; convert the original source again.")
    data.action = table[ids]
    data.about["action_names"] = data.about.pop("action_columns", None) or numbered("action", table.shape[1])
