"""Tables with a row per step: find where their episodes start and end."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..common import KEYS, UsageError, require, say, warn
from .archive import Arrays
from .names import plain
from .options import Options
from .table_columns import COUNTERS, USUAL
from .table_rows import Rows, load_rows

FLAGS = (*USUAL, "max_gap", "split_on_empty_rows", "sort", "decimal", "encoding", "sheet")
END_FLAGS = {"terminated": 1, "truncated": 1, "done": 1, "end": 1, "bootstrap": 0}  # The value that marks an end.
PAUSE = 10  # Unless --max-gap is given, a pause is a gap this many times the usual one.
UNREADABLE_CLOCK = "is no number or time such as 2024-01-31 12:00:00.5; mend it, or ignore it with --time none"


def read(paths: list[Path], options: Options) -> Arrays:
    rows = load_rows(paths, options)
    check_widths(rows)
    rows.refuse_holes("obs", "episode")
    if options.sort:
        rows = sort_rows(rows, options)
    start = labelled_starts(rows)
    marked = any(role in rows.values for role in (*END_FLAGS, "start", "episode"))
    known = start | np.roll(flagged_ends(rows), 1)
    breaks = empty_row_breaks(rows, marked, options) & ~known
    breaks |= clock_breaks(rows, known | breaks, marked or options.split_on_empty_rows, options)
    flags = END_FLAGS.keys() & rows.values.keys()
    if flags == {"truncated"}:  # Any other end would count as a terminal, which a break in the log is not.
        rows.values["truncated"][np.roll(breaks, -1)] = 1
    rows, start = fold_final_rows(rows, start | breaks)
    rows.values.pop("time", None)
    rows.refuse_holes(*rows.values)

    arrays = {KEYS[role][0]: values for role, values in rows.values.items() if role in KEYS}
    if start[1:].any():
        arrays["episode_starts"] = start
    if "end" in flags:  # find_ends takes this flag as the whole truth.
        rows.values["end"][np.roll(start, -1)] = 1
    if breaks.any() and not (flags or options.time_limit):
        say("No column flags terminals: taking every end as a cut-off (--episode-ends overrules this).")
        arrays["truncations"] = np.roll(start, -1)
    if (arrays["actions"] % 1 == 0).all() and np.abs(arrays["actions"]).max() < 2**24:
        arrays["actions"] = arrays["actions"].astype(np.int64)  # Text has no types; these may be ids.
    return arrays


def check_widths(rows: Rows) -> None:
    sizes = {role: values.shape[1] for role, values in rows.values.items()}
    require(sizes["reward"] == 1, f"column {rows.labels['reward'][0]} holds vectors; give one reward per row.")
    problem = f"the next observations have {sizes.get('next_obs')} values and the observations {sizes['obs']}"
    remedy = "choose them with --next-obs, or ignore them with --next-obs none"
    require(sizes.get("next_obs", sizes["obs"]) == sizes["obs"], f"{problem}; {remedy}.")


def episode_numbers(rows: Rows) -> np.ndarray:
    """A number for each row's file and episode id, counting up in order of first appearance."""
    keys = pd.DataFrame(rows.values.get("episode")).reindex(range(len(rows.file))).assign(file=rows.file)
    return keys.groupby(list(keys), sort=False).ngroup().to_numpy()


def sort_rows(rows: Rows, options: Options) -> Rows:
    require({"episode", "time"} & rows.values.keys(), "--sort has nothing to sort by; add --episode or --time.")
    require(not options.split_on_empty_rows, "--sort moves rows past the empty ones; drop --split-on-empty-rows.")
    rows.refuse_holes("time", problem=UNREADABLE_CLOCK)
    clock = rows.values["time"][:, 0] if "time" in rows.values else rows.number
    return rows.take(np.lexsort((clock, episode_numbers(rows))))


def labelled_starts(rows: Rows) -> np.ndarray:
    """The rows at which a new file, a new id or a start flag begins an episode."""
    change = np.diff(episode_numbers(rows), prepend=-1)
    if (change < 0).any():
        raise UsageError(
            f"{rows.where((change < 0).argmax())} returns to an earlier episode; add --sort to gather each episode's "
            "rows, or if ids are reused, give --episode more columns, or none."
        )
    return (change > 0) | (rows.values["start"][:, 0] == 1 if "start" in rows.values else False)


def flagged_ends(rows: Rows) -> np.ndarray:
    ended = np.zeros(len(rows.file), dtype=bool)
    for role in END_FLAGS.keys() & rows.values.keys():
        ended |= rows.values[role][:, 0] == END_FLAGS[role]
    return ended


def empty_row_breaks(rows: Rows, marked: bool, options: Options) -> np.ndarray:
    after_empty = np.append(False, (np.diff(rows.number) > 1) & (np.diff(rows.file) == 0))
    if after_empty.any() and not (options.split_on_empty_rows or options.sort or marked):
        place = rows.where(after_empty.argmax())
        warn(f"ignoring empty rows, as above {place}. If they end episodes, add --split-on-empty-rows.")
    return after_empty & options.split_on_empty_rows


def clock_breaks(rows: Rows, known: np.ndarray, marked: bool, options: Options) -> np.ndarray:
    """The rows, other than known starts, before which the clock goes back or pauses."""
    require("time" in rows.values or not options.max_gap, "--max-gap needs a clock; name its column with --time.")
    asked = bool(options.time or options.max_gap)
    if "time" not in rows.values or ("next_obs" in rows.values and not asked):  # Next observations show the breaks.
        return np.zeros_like(known)
    if asked or not (marked or len(rows.paths) > 1):
        rows.refuse_holes("time", problem=UNREADABLE_CLOCK)
    name, gap = rows.labels["time"][0], np.diff(rows.values["time"][:, 0], prepend=np.nan)
    gap[known] = np.nan
    back, forward = gap < 0, gap > 0
    if back.any() and ("episode" in rows.values or back.sum() > forward.sum() / (1 if asked else 2)):
        remedy = "add --sort to order the rows by it, or ignore it with --time none"
        raise UsageError(f"{name} goes back within an episode at {rows.where(back.argmax())}; {remedy}.")

    factor = 1.5 if plain(name) in COUNTERS else PAUSE  # A counter does not jitter, so one skipped step shows.
    longest = options.max_gap or (factor * np.median(gap[forward]) if forward.any() else np.inf)
    pause = gap > longest
    if pause.any() and (marked or len(rows.paths) > 1) and not options.max_gap:
        place = f"{name} jumps by {gap[pause.argmax()]:g} within an episode at {rows.where(pause.argmax())}"
        warn(f"{place}. If rows are missing there, --max-gap cuts the episode.")
        pause[:] = False
    if (breaks := back | pause).any():
        how = f"goes back{f' or pauses for over {longest:g}' if pause.any() else ''}"
        say(f"Starting {breaks.sum():,} episodes where {name} {how} (--max-gap or --time none overrules this).")
    return breaks


def fold_final_rows(rows: Rows, start: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Where every episode closes with a row that has no action or reward, that row is its final observation."""
    final = np.isnan(rows.values["action"]).all(axis=1) & np.isnan(rows.values["reward"][:, 0])
    if not final.any():
        return rows, start
    # A flag may stand on the last step, on the final observation after it, or on both.
    before_final = np.roll(final & ~start, -1)
    ended = flagged_ends(rows)
    last = np.roll(start, -1) | (ended & ~before_final) | np.roll(ended & before_final, 1)
    if (stray := final & ~last).any():
        rows.take(stray).refuse_holes("action")
    if (last & ~final).any():
        other = rows.where((last & ~final).argmax())
        remedy = f"fill it in, or if it is a final observation, add one after {other} too"
        rows.refuse_holes("action", problem=f"is empty or NaN; {remedy}")
    require(not final.all(), f"no row of {rows.paths[0]} has an action and a reward; check the columns.")

    for role in END_FLAGS.keys() & rows.values.keys():
        flags = rows.values[role][:, 0]
        flags[before_final & (np.roll(flags, -1) == END_FLAGS[role])] = END_FLAGS[role]
    steps = rows.take(~final)
    if "next_obs" not in steps.values:
        steps.values["next_obs"] = rows.values["obs"][np.flatnonzero(~final) + 1]
    say(f"Taking the {final.sum():,} rows without an action or reward as their episodes' final observations.")
    return steps, (start | np.roll(final, 1))[~final]
