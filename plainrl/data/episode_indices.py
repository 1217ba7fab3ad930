"""Episodes that are marked by other arrays than flags: their ends or starts as row indices, their lengths, or ids."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from plainrl.data.names import plain
from plainrl.errors import UsageError, require, say

EPISODE = r"(episodes?|eps?|trajectory|trajs?|rollouts?|demos?|trials?|seq)"
INDICES = r"(_?(idxs?|index|indexes|indices|inds?|rows?))"
KINDS = {
    "lengths": rf"({EPISODE}_?)?(lengths|lens)|{EPISODE}_?(len|length|sizes)",
    "ends": rf"({EPISODE}_?)?(end|stop|last|terminal|done)s?{INDICES}|({EPISODE}_?)?ends|{EPISODE}_?end",
    "starts": rf"({EPISODE}_?)?(start|first|begin|reset)s?{INDICES}|({EPISODE}_?)?starts|{EPISODE}_?start",
    "borders": rf"({EPISODE}_?)?(boundaries|borders|offsets|ptrs?)|{EPISODE}_?(splits|bounds|indices|idxs)",
    "ids": rf"{EPISODE}(_?(ids?|index|idx|number|num|no))?",
}
Headers = Mapping[str, tuple[tuple[int, ...], np.dtype]]  # Each array's shape and type.


def marked_starts(
    source: object, headers: Headers, load: Callable[[str], np.ndarray], rows: int, named: Sequence[str] = ()
) -> tuple[np.ndarray | None, list[str]]:
    """A flag on each episode's first row, and the arrays that it comes from: those `named`, or with a usual name."""
    found: dict[str, np.ndarray] = {}
    for name in named or headers:
        (shape, dtype), word = headers[name], plain(name.rpartition("/")[2])
        kind = next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, word)), "borders" * bool(named))
        if not (kind and shape and shape[1:] in ((), (1,)) and dtype.kind in "iuf" and 0 < shape[0] <= rows + 1):
            continue
        values = np.asarray(load(name)).ravel()
        if kind != "ids" and (len(values) < rows or (kind == "borders" and len(values) > rows)):
            doubtful = word in ("lengths", "lens", "offsets", "boundaries", "borders") and not named  # Of joints?
            with suppress(*[UsageError] * doubtful):
                if len(starts := first_rows(f"{name} in {source}", kind, values, rows)) > doubtful:
                    found[name] = starts
        elif kind == "ids" and len(values) == rows and not named:
            starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
            if len(starts) <= rows / 2:  # Else the rows are shuffled or take turns, or these are no ids.
                found[name] = starts
    if not found:
        return None, []
    (first, starts), *others = found.items()
    for name, own in others:
        problem = f"{first} and {name} in {source} mark different episodes"
        require(np.array_equal(starts, own), f"{problem}; fix or remove one, or choose it with --episode.")
    if len(starts) > 1:
        say(f"Taking {len(starts):,} episodes from {' and '.join(found)}.")
    return np.isin(np.arange(rows), starts), list(found)


def first_rows(what: str, kind: str, values: np.ndarray, rows: int) -> np.ndarray:
    """Ends may be an episode's last row or the one after it: the log's own end shows which."""
    require((values % 1 == 0).all() and values.min() >= 0, f"{what} holds other values than row counts; fix it.")
    values = values.astype(np.int64)
    if kind == "lengths" or (kind == "borders" and values.sum() == rows != values[-1]):
        require(values.sum() == rows, f"{what} adds up to {values.sum():,}, and there are {rows:,} rows; fix it.")
        values = values.cumsum()
    require((np.diff(values) >= 0).all(), f"{what} is not in rising order, as row indices are; fix or remove it.")
    values += kind == "ends" and values[-1] == rows - 1
    fits = {"ends": values[-1] == rows, "starts": values[0] == 0}.get(kind, True) and values[-1] <= rows
    problem = f"{what} runs from {values[0]:,} to {values[-1]:,}, and there are {rows:,} rows, counted from 0"
    require(fits, f"{problem}; if the recording broke off, cut the arrays at its last whole episode.")
    return np.setdiff1d(np.append(0, values), rows)
