"""Tables with a row per step: find where their episodes start and end."""

import json
from bisect import bisect
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from plainrl.data.archive import Arrays
from plainrl.data.dataset import KEYS
from plainrl.data.ends import END_ROLES
from plainrl.data.holes import fill_holes
from plainrl.data.interleaving import by_turn, gathering
from plainrl.data.names import bare_name
from plainrl.data.options import HOLE_FLAGS, Options
from plainrl.data.tables import rllib
from plainrl.data.tables.clock import one_reading
from plainrl.data.tables.columns import COUNTERS, USUAL, VECTORS
from plainrl.data.tables.rows import Rows, load_rows
from plainrl.errors import UsageError, require, say

RLLIB_FLAGS = ("unscaled", "action_low", "action_high")
FLAGS: tuple[str, ...] = (
    *USUAL,
    "max_gap",
    "split_on_empty_rows",
    "sort",
    "decimal",
    "encoding",
    "sheet",
    "categorical",
    "num_envs",
)
FLAGS += HOLE_FLAGS
END_FLAGS = dict.fromkeys(END_ROLES, 1) | {"bootstrap": 0}  # The value that marks an end.
PAUSE = 10  # Unless --max-gap is given, a pause is a gap this many times the usual one.
UNREADABLE_CLOCK = "is no number or time such as 2024-01-31 12:00:00.5; fix it, or ignore it with --time none"


def read(paths: list[Path], options: Options) -> Arrays:
    rows = load_rows(paths, options)
    check_widths(rows)
    fill_blanks(rows)
    rows.refuse_holes("episode")
    from_rllib = rows.labels.get("episode") == ["eps_id"]
    if not from_rllib:
        options.allow_only(FLAGS, paths[0])
    if options.one_step:
        return role_arrays(rows, options, np.ones(len(rows.file), bool))
    refuse_lone_words(rows)
    rows, in_turns = by_environment(rows, options)
    read_clock(rows, options)
    if options.sort:
        rows = sort_rows(rows, options)
    elif from_rllib:  # Its ids are unique, and the episodes of several environments take turns.
        rows = rows.take(np.argsort(id_numbers(rows), kind="stable"))
    start = labelled_starts(rows) & ~runs_on(rows, options)
    refuse_reversed_flags(rows, start)
    marked = any(role in rows.values for role in (*END_FLAGS, "start", "episode"))
    known = start | np.roll(flagged_ends(rows), 1)
    after_empty = after_empty_rows(rows) & ~known
    breaks = after_empty & options.split_on_empty_rows
    several = marked or options.split_on_empty_rows or len(rows.paths) > 1
    breaks |= clock_breaks(rows, known | breaks, several, options)
    if not (marked or in_turns or options.sort or options.trust_rows):
        refuse_empty_rows(rows, after_empty & ~breaks)
    flags = END_FLAGS.keys() & rows.values.keys()
    if flags == {"truncated"}:  # Any other end would count as a terminal, which a break in the log is not.
        rows.values["truncated"][np.roll(breaks, -1)] = 1
    rows, start = fold_final_rows(rows, start | breaks, options)
    arrays = role_arrays(rows, options, start)
    if from_rllib:
        arrays["actions"] = rllib.raw_actions(arrays["actions"], options)
    if from_rllib and flags == {"done"}:  # It is also set at the time limit.
        arrays["longest_are_cut"] = np.array(max(2, start.sum() / 10))
    if not several and np.count_nonzero(arrays.get("lost", 0)) > breaks.sum():
        arrays["stopped"] = np.array(True)  # A logger that loses steps has longer outages too.
    return arrays


def by_environment(rows: Rows, options: Options) -> tuple[Rows, bool]:
    """With each environment's rows as if in files of their own, and whether they took turns."""
    if "env" not in rows.values and (options.num_envs or 1) == 1:
        return rows, False
    if "env" not in rows.values:
        sizes = zip(np.bincount(rows.file), rows.paths, strict=False)
        turns = [by_turn(size, options.num_envs or 1, path) for size, path in sizes if size]
        rows.values["env"] = np.concatenate(turns)[:, None]
    rows.values["env"] = np.nan_to_num(rows.values["env"]) if np.isnan(rows.values["env"]).all() else rows.values["env"]
    rows.refuse_holes("env")
    order = gathering(rows.values["env"][:, 0])
    in_turns = bool((np.diff(order) < 0).any())
    require(not (in_turns and options.split_on_empty_rows), "environments are interleaved; drop --split-on-empty-rows.")
    rows = rows.take(order)
    new = (np.diff(rows.values["env"][:, 0], prepend=np.nan) != 0) | (np.diff(rows.file, prepend=-1) != 0)
    paths, comments = ([each[file] for file in rows.file[new]] for each in (rows.paths, rows.comments))
    return replace(rows, file=new.cumsum() - 1, paths=paths, comments=comments), in_turns  # type: ignore[arg-type]


def role_arrays(rows: Rows, options: Options, start: np.ndarray | None = None) -> Arrays:
    """`start` flags each episode's first row."""
    start = np.zeros(len(rows.file), bool) if start is None else start
    numbers = {role: values for role, values in rows.values.items() if role in (*VECTORS, "reward")}
    rows.refuse_holes(*END_FLAGS)
    arrays = {KEYS[role][0]: values for role, values in rows.values.items() if role in KEYS}
    lost = rows.values.get("lost", np.zeros(len(start), int)).ravel()
    first = start | np.roll(flagged_ends(rows), 1) | (lost > 0)
    arrays["lost"] = lost
    arrays["unusable"] = fill_holes(numbers, first, rows.place, options) | np.roll(lost > 0, -1)
    arrays["unused"] = np.array(rows.unused, str)
    if start[1:].any():
        arrays["episode_starts"] = start
    if (arrays["actions"] % 1 == 0).all() and np.abs(arrays["actions"]).max() < 2**24:
        arrays["actions"] = arrays["actions"].astype(np.int64)  # Text has no types; these may be ids.
    arrays |= {f"{role}_names": np.array(rows.names[role]) for role in ("obs", "action")}
    if "success" in rows.values:
        arrays["success"] = rows.values["success"][:, 0] == 1
    if rows.categories:
        arrays["plainrl"] = np.array(json.dumps({"categories": rows.categories}))
    return arrays


def fill_blanks(rows: Rows) -> None:
    """Flags that are written only where they are set, and ids that are written only on an episode's first row."""
    for role in {"terminated", "truncated", "done", "end", "start", "success"} & rows.values.keys():
        if role == "success" or not (rows.values[role] == 0).any():
            rows.values[role] = np.nan_to_num(rows.values[role])
    new_file = np.diff(rows.file, prepend=-1) != 0
    for ids in rows.values["episode"].T if "episode" in rows.values else ():
        if np.isnan(ids).any() and not (ids[1:] == ids[:-1])[~new_file[1:]].any():
            ids[:] = ids[np.maximum.accumulate(np.where(~np.isnan(ids) | new_file, np.arange(len(ids)), 0))]


def refuse_lone_words(rows: Rows) -> None:
    """Among numbered episodes, a single row with a word for its id is a summary, in whatever language."""
    for at, ids in enumerate(rows.values["episode"].T if "episode" in rows.values else ()):
        words = np.flatnonzero(ids < 0)
        in_files = set(zip(ids[words], rows.file[words], strict=True))
        if 0 < len(in_files) == len(words) < len(ids) / 2:
            problem = f"{rows.where(words[0])} has a word for its {rows.labels['episode'][at]}, and the others numbers"
            raise UsageError(f"{problem}; remove that row if it is a summary, or else give it a number.")


def read_clock(rows: Rows, options: Options) -> None:
    """Settle on one reading of the clock, and refuse rows that it shows to run backwards."""
    if "time" not in rows.values:
        return
    name, follows = rows.labels["time"][0], np.diff(episode_numbers(rows)) == 0
    flagged = END_FLAGS.keys() & rows.values.keys()
    matters = not ("next_obs" in rows.values and flagged) or options.time or options.sort or options.max_gap
    clock = one_reading(rows.values["time"], follows)
    if clock is None:
        problem = f"the order of the rows depends on whether {name} has the day or the month first"
        require(not matters, f"{problem}; write it as 2024-01-31 12:00, or ignore it with --time none.")
        clock = np.full(len(rows.file), np.nan)
    if (unread := np.isinf(clock)).any() and matters and "next_obs" not in rows.values:
        raise UsageError(f"{name} at {rows.where(unread.argmax())} {UNREADABLE_CLOCK}.")
    rows.values["time"] = np.where(unread, np.nan, clock)[:, None]
    if matters and not options.sort and (back := newest_first(rows)).any():
        problem = f"{name} goes back at {rows.where(back.argmax() + 1)}, as if the newest row is first"
        raise UsageError(f"{problem}; add --sort to order the rows by it, or ignore it with --time none.")


def newest_first(rows: Rows) -> np.ndarray:
    """Where the clock goes back within an episode, if it never advances within one."""
    gap = np.where(np.diff(episode_numbers(rows)) == 0, np.diff(rows.values["time"][:, 0]), 0)
    return (gap < 0) & ~(gap > 0).any()


def refuse_reversed_flags(rows: Rows, start: np.ndarray) -> None:
    """Without a clock, end flags on the episodes' first rows show that the newest row is first."""
    ended = flagged_ends(rows)
    if (ended & start & ~np.roll(start, -1)).sum() == ended.sum() > 1 and "next_obs" not in rows.values:
        problem = f"every end flag is on an episode's first row, as in {rows.where(ended.argmax())}"
        raise UsageError(f"{problem}; save the oldest row first or, if it marks starts, name that column is_first.")


def runs_on(rows: Rows, options: Options) -> np.ndarray:
    """The first rows of files that go on with the episode before them, as the shards of one log do."""
    values, first = rows.values, np.flatnonzero(np.diff(rows.file)) + 1
    found, clock = np.zeros(len(rows.file), dtype=bool), values.get("time", np.full((1, 1), np.nan))[:, 0]
    if not len(first) or not ("episode" in values or END_FLAGS.keys() & values.keys()):
        return found
    ids = id_numbers(rows)
    same = (ids[first] == ids[first - 1]) & ~flagged_ends(rows)[first - 1] & ~np.isnan(values["action"][first - 1, 0])
    if "env" in values:
        same &= values["env"][first, 0] == values["env"][first - 1, 0]
    if "start" in values:
        same &= values["start"][first, 0] != 1
    if "next_obs" in values:
        same &= np.isclose(values["next_obs"][first - 1], values["obs"][first], 1e-3, 1e-4 * values["obs"].std(0)).all(
            1
        )
    elif ((gap := np.diff(clock)) > 0).any():
        counts = bare_name(rows.labels["time"][0]) in COUNTERS
        longest = (1.5 if counts else PAUSE) * np.median(gap[gap > 0])
        same &= (gap[first - 1] > 0) & (gap[first - 1] <= longest) & (counts or "episode" in values)
    else:  # Only the ids tell, unless each file numbers its episodes anew.
        same &= (np.diff(ids) >= 0).all() and ids[first].any() and not options.sort
    if same.any():
        say(
            f"Episodes run on from one file into the next in {same.sum():,} places, as at {rows.where(first[same][0])}."
        )
    found[first[same]] = True
    return found


def check_widths(rows: Rows) -> None:
    sizes = {role: values.shape[1] for role, values in rows.values.items()}
    if "reward" in sizes:
        require(sizes["reward"] == 1, f"column {rows.labels['reward'][0]} holds vectors; give one reward per row.")
    problem = f"the next observations have {sizes.get('next_obs')} values and the observations {sizes['obs']}"
    remedy = "choose them with --next-obs, or ignore them with --next-obs none"
    require(sizes.get("next_obs", sizes["obs"]) == sizes["obs"], f"{problem}; {remedy}.")


def episode_numbers(rows: Rows) -> np.ndarray:
    """A number for each row's file and episode id, counting up in order of first appearance."""
    keys = pd.DataFrame(rows.values.get("episode")).reindex(range(len(rows.file))).assign(file=rows.file)
    keys = keys.assign(env=rows.values["env"][:, 0]) if "env" in rows.values else keys
    return keys.groupby(list(keys), sort=False).ngroup().to_numpy()


def id_numbers(rows: Rows) -> np.ndarray:
    """The same for the ids alone, whichever file they are in."""
    return episode_numbers(replace(rows, file=np.zeros_like(rows.file)))


def sort_rows(rows: Rows, options: Options) -> Rows:
    require({"episode", "time"} & rows.values.keys(), "--sort has nothing to sort by; add --episode or --time.")
    require(not options.split_on_empty_rows, "--sort moves rows past the empty ones; drop --split-on-empty-rows.")
    rows.refuse_holes("time", problem=UNREADABLE_CLOCK)
    clock = rows.values["time"][:, 0] if "time" in rows.values else rows.number
    backwards = "time" in rows.values and newest_first(rows).any()  # Then rows with one time are reversed too.
    return rows.take(np.lexsort((-rows.number if backwards else rows.number, clock, rows.file, id_numbers(rows))))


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


def after_empty_rows(rows: Rows) -> np.ndarray:
    after_empty = np.append(False, (np.diff(rows.number) > 1) & (np.diff(rows.file) == 0))
    for row in np.flatnonzero(after_empty) if any(rows.comments) else ():
        above, below = (bisect(rows.comments[rows.file[row]], number) for number in rows.number[row - 1 : row + 1])
        after_empty[row] = rows.number[row] - rows.number[row - 1] > 1 + below - above
    return after_empty


def refuse_empty_rows(rows: Rows, after_empty: np.ndarray) -> None:
    """Unless the file is double-spaced, or a clock runs on across a stray one or two."""
    if after_empty.sum() > 2 * ("time" in rows.values) and after_empty.mean() < 0.45:
        problem = f"there are empty or left-out rows, as above {rows.where(after_empty.argmax())}"
        raise UsageError(f"{problem}. If they end episodes, add --split-on-empty-rows; if not, --trust-rows.")


def clock_breaks(rows: Rows, known: np.ndarray, marked: bool, options: Options) -> np.ndarray:
    """The rows, other than known starts, before which the clock goes back or pauses.

    Where episodes are `marked` otherwise, or the pause is short, steps were only lost. Those are noted in the rows.
    """
    require("time" in rows.values or not options.max_gap, "--max-gap needs a clock; name its column with --time.")
    asked = bool(options.time or options.max_gap)
    if "time" not in rows.values or ("next_obs" in rows.values and not asked):  # Next observations show the breaks.
        return np.zeros_like(known)
    if asked or not marked:
        rows.refuse_holes("time", problem=UNREADABLE_CLOCK)
    name, gap = rows.labels["time"][0], np.diff(rows.values["time"][:, 0], prepend=np.nan)
    gap[known] = np.nan
    back, forward = gap < 0, gap > 0
    if back.any() and ("episode" in rows.values or back.sum() > forward.sum() / (1 if asked else 2)):
        remedy = "add --sort to order the rows by it, or ignore it with --time none"
        raise UsageError(f"{name} goes back within an episode at {rows.where(back.argmax())}; {remedy}.")

    usual = np.median(gap[forward]) if forward.any() else np.inf
    counts = bare_name(name) in COUNTERS
    repeats = counts and not options.num_envs and (gap == 0).sum() >= forward.sum() * 2 / 3 > 0
    require(not repeats, f"{name} repeats each step. If N environments are interleaved, add --num-envs N; if not, 1.")
    pause = (gap > (options.max_gap or PAUSE * usual)) & (not marked)
    lost = (gap > (options.max_gap or 1.5 * usual)) & ~pause
    problem = f"{name} is uneven: {lost.sum():,} steps take over 1.5 times the usual {usual:g}"
    remedy = "Give the longest step that is not a gap as --max-gap, or ignore the clock with --time none"
    require(counts or options.max_gap or lost.sum() < max(20, forward.sum() / 10), f"{problem}. {remedy}.")
    repeated = gap == 0
    if repeated.sum() < forward.sum() / 10:  # Exports overlap, or the clock was set back. More mean a coarse clock.
        lost |= (np.roll(repeated, -1) | repeated | np.roll(repeated, 1)) & ~known
    skipped = np.maximum(np.round(gap / usual) - 1, 1)
    rows.values["lost"] = np.where(lost, skipped, 0).astype(int)
    breaks = back | pause
    if (breaks | lost).any():
        place = f"{(breaks | lost).sum():,} places where {name} skips, repeats or goes back"
        say(f"Ending an episode at {place} (--max-gap or --time none overrules this).")
    return breaks


def fold_final_rows(rows: Rows, start: np.ndarray, options: Options) -> tuple[Rows, np.ndarray]:
    """Where every episode closes with a row that has no action, that row is its final observation."""
    final = np.asarray(np.isnan(rows.values["action"]).all(axis=1))
    # A flag may stand on the last step, on the final observation after it, or on both.
    before_final = np.roll(final & ~start, -1)
    ended = flagged_ends(rows)
    last = np.roll(start, -1) | (ended & ~before_final) | np.roll(ended & before_final, 1)
    if not final[last].all() or last.all():  # Then they are holes.
        return rows, start
    final = last
    reward = rows.values.get("reward", np.zeros((len(final), 1)))[:, 0]
    usual = np.append(reward[~final], 0)
    odd = final & ((reward < np.nanmin(usual)) | (reward > np.nanmax(usual)))
    problem = f"{rows.where(odd.argmax())} has no action but an unusual reward, which would be lost"
    require(options.trust_rows or not odd.any(), f"{problem}; add it to the row above, or drop it with --trust-rows.")

    for role in END_FLAGS.keys() & rows.values.keys():
        flags = rows.values[role][:, 0]
        flags[before_final & (np.roll(flags, -1) == END_FLAGS[role])] = END_FLAGS[role]
    steps = rows.take(~final)
    if "next_obs" not in steps.values:
        steps.values["next_obs"] = rows.values["obs"][np.flatnonzero(~final) + 1]
        steps.labels["next_obs"] = rows.labels["obs"]
    say(f"Taking the {final.sum():,} rows without an action as their episodes' final observations.")
    return steps, (start | np.roll(final, 1))[~final]
