"""Missing values in a log: blanks, NaN, infinities, and numbers that stand for no reading."""

from collections.abc import Callable, Mapping

import numpy as np

from plainrl.data.options import Options
from plainrl.errors import UsageError, require, say

SENTINELS = np.array(
    [-99, -99.9, 999, -999, -999.9, 9999, -9999, 99999, -99999, 32767, -32768, 65535, 3276.7, -3276.8, 6553.5], "f"
)
REMEDY = "--holes cut to end the episode there, or --holes hold to repeat the last value"
Place = Callable[..., str]  # Where a value is, given its array, row and column.


def fill_holes(arrays: Mapping[str, np.ndarray], start: np.ndarray, place: Place, options: Options) -> np.ndarray:
    """Make [rows, width] arrays finite in place, and flag the rows whose transitions are unusable.

    `start` flags each episode's first row.
    """
    found = {name: find_holes(name, values, place, options) for name, values in arrays.items()}
    found = {name: holes for name, holes in found.items() if holes.any()}
    unusable = np.zeros(len(start), bool)
    if not found:
        return unusable
    count = sum(holes.sum() for holes in found.values())
    name, holes = next(iter(found.items()))
    first = place(name, *np.argwhere(holes)[0])
    problem = f"{first} is empty or NaN (values missing in all: {count:,})"
    require(options.holes, f"{problem}. Add {REMEDY}.")
    rows = np.arange(len(start))[:, None]
    for name, holes in found.items():
        latest = np.maximum.accumulate(np.where(holes & ~start[:, None], 0, rows))
        unfilled = np.take_along_axis(holes, latest, 0)  # An episode has no value to hold yet.
        arrays[name][:] = np.where(unfilled, 0, np.take_along_axis(arrays[name], latest, 0))
        unusable |= (holes if options.holes == "cut" else unfilled).any(1)
    say(f"Missing values: {count:,}. Rows left out for them, with the episode cut there: {unusable.sum():,}.")
    return unusable | np.roll(unusable & ~start, -1)


def find_holes(name: str, values: np.ndarray, place: Place, options: Options) -> np.ndarray:
    if not options.missing and values.min() > -99 and values.max() < 999:  # NaN fails this too.
        return np.zeros((), bool)
    holes = np.isnan(values)
    for value in options.missing:
        holes |= values == value
    infinite = np.isinf(values) & ~holes
    if infinite.any():
        problem = f"{place(name, *np.argwhere(infinite)[0])} is infinite or too large for float32"
        remedy = "Add --infinity 10 to read it as that number, such as a sensor's range"
        require(options.infinity, f"{problem}. {remedy}, or --missing inf to treat it as a hole.")
        values[infinite] = np.sign(values[infinite]) * options.infinity
    if not options.trust_rows:
        refuse_sentinels(name, values, holes, place)
    return holes


def refuse_sentinels(name: str, values: np.ndarray, holes: np.ndarray, place: Place) -> None:
    """A number such as -999 that lies far outside its column's other values."""
    extremes = np.array([np.fmin.reduce(values), np.fmax.reduce(values)], "f")
    for column in np.flatnonzero(np.isin(extremes, SENTINELS).any(0) | holes.any(0)):
        known = values[~holes[:, column], column].astype(np.float32)
        odd = np.isin(known, SENTINELS)
        if not odd.any() or (~odd).sum() < 10:
            continue
        value = known[odd][0]
        if 0 < 3 * np.ptp(known[~odd]) < np.abs(known[~odd] - value).min():
            raise UsageError(
                f"{place(name, np.isclose(values[:, column], value).argmax(), column)} is {value:g}, "
                f"far from the column's other values. If that means no reading, add --missing "
                f"{value:g}, and either {REMEDY}. If it is a real value, add --trust-rows."
            )
