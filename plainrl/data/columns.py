"""What a dataset's columns and episodes hold, as numbers. plainrl describe shows them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from plainrl.data.checks import FEWEST_ROWS, sample, some
from plainrl.data.dataset import Dataset, episode_returns, episode_starts, mean_and_deviation

BINS = 32
FEW = 10  # A column with no more values than this is a switch or an id, and cannot be saturated.
SATURATED = 0.05  # The share of rows at a column's lowest or highest value.
MOST_IDS = 64  # Whole numbers with more values than this are taken for amounts, unless the file says otherwise.


@dataclass
class Column:
    index: int
    name: str
    low: float
    high: float
    mean: float
    deviation: float
    counts: np.ndarray  # BINS bars from low to high.
    distinct: int
    stuck: dict[str, float]  # The share of rows at its "lowest" or "highest" value, where they pile up there.

    @property
    def constant(self) -> bool:
        return self.high - self.low <= 1e-6 * abs(self.high) + 1e-12  # As the scripts judge it.


@dataclass
class Episodes:
    starts: np.ndarray
    lengths: np.ndarray  # In transitions.
    returns: np.ndarray
    terminal: np.ndarray


def sample_size(data: Dataset) -> int:
    """How many rows the histograms are drawn from."""
    return min(len(data.obs), 100_000, max(1_000, 20_000_000 // data.obs.shape[1]))


def measure(table: np.ndarray, names: list[str], count: int) -> list[Column]:
    """Ranges, means and deviations over all rows; the rest over a sample of them."""
    low, high = table.min(0).astype(float), table.max(0).astype(float)
    mean, deviation = mean_and_deviation(table)
    rows = np.random.default_rng(0).choice(len(table), min(count, len(table)), replace=False)
    columns = []
    for i, (name, drawn) in enumerate(zip(names, table[rows].T, strict=True)):
        values, counts = np.unique(drawn, return_counts=True)
        bins = np.minimum((values.astype(float) - low[i]) / (high[i] - low[i] or 1) * BINS, BINS - 1).astype(int)
        stuck = {}
        for side, edge, inner in [("lowest", 0, 1), ("highest", -1, -2)] if len(values) > FEW else []:
            # In a column of whole numbers every value is common, so the edge must also stand out from its neighbour.
            if counts[edge] >= SATURATED * len(drawn) and counts[edge] > 4 * counts[inner]:
                stuck[side] = counts[edge] / len(drawn)
        bars = np.bincount(bins, counts, BINS)
        columns.append(Column(i, name, low[i], high[i], mean[i], deviation[i], bars, len(values), stuck))
    return columns


def obs_names(data: Dataset) -> list[str]:
    names = []
    for part in data.obs_parts:
        key, size, start = part["key"], part["size"], part["one_hot_start"]
        if start is not None:
            names += [f"{key}={start + i}" for i in range(size)]
        else:
            names += [key] if size == 1 else [f"{key}[{i}]" for i in range(size)]
    return data.about.get("obs_names") or names


def action_names(data: Dataset) -> list[str]:
    size = data.action.shape[1]
    return data.about.get("action_names") or (["action"] if size == 1 else [f"action[{i}]" for i in range(size)])


def one_hot_names(about: dict[str, Any]) -> set[str]:
    """The observations that plainrl convert made of --categorical columns."""
    found = categories if isinstance(categories := about.get("categories"), dict) else {}
    return {f"{name}={value}" for name, values in found.items() if isinstance(values, list) for value in values}


def episodes(data: Dataset) -> Episodes | None:
    """None where the rows are shuffled."""
    if data.returns is None:
        return None
    starts = episode_starts(data.terminated | data.truncated)
    lengths = np.diff(starts, append=len(data.obs))
    whole = len(data.returns) == len(starts)  # Else an episode of a single row was dropped for lack of a successor.
    returns = data.returns if whole else episode_returns(data)
    return Episodes(starts, lengths, returns, data.terminated[starts + lengths - 1])


def idle_steps(data: Dataset, each: Episodes) -> float:
    """For how long the median episode stays at its first observation."""
    rows = sample(data)
    if len(rows) < FEWEST_ROWS:
        return 0
    obs = some(data.obs, rows)
    spread = obs.std(0)
    smooth = np.abs(some(data.next_obs, rows) - obs).mean(0) < 0.3 * spread
    waits = []
    for start, length in zip(each.starts[:200], each.lengths, strict=False):
        path = some(data.obs, start + np.arange(min(length, 2000)))
        waits.append((np.abs(path - path[0]) > 0.02 * spread)[:, smooth].any(1).argmax())
    return float(np.median(waits))


def whole_actions(data: Dataset) -> bool:
    """Whether the actions could be ids, as bcq_discrete.py takes them."""
    ids = data.action[:, 0]
    return data.action.shape[1] == 1 and bool((ids == ids.round()).all()) and np.abs(ids).max() < 5_000


def has_ids(data: Dataset) -> bool:
    if data.about.get("says_kind"):
        return data.discrete
    return whole_actions(data) and len(np.unique(data.action)) <= MOST_IDS


def id_meaning(about: dict[str, Any], number: float) -> str:
    """What an id stands for, where plainrl convert has joined or renumbered the logged actions."""
    table, columns = about.get("action_table"), about.get("action_columns")
    if not isinstance(table, list) or not 0 <= number < len(table):
        return ""
    values = row if isinstance(row := table[int(number)], list) else [row]
    shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    if isinstance(columns, list) and len(columns) == len(shown):
        shown = [f"{name} = {value}" for name, value in zip(columns, shown, strict=True)]
    return ", ".join(shown)
