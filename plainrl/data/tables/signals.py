"""--rate and --every: join signals that each have their own times into a row per step."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from plainrl.data.archive import damage_reported
from plainrl.data.copies import stem
from plainrl.data.formats import ros
from plainrl.data.names import bare_name, dotted, matching, numbered, plain, reaches_into
from plainrl.data.options import HOLE_FLAGS, WAYS_ON, Options
from plainrl.data.tables.cells import Column
from plainrl.data.tables.clock import DATE, DAY, kind_of_times, one_reading
from plainrl.data.tables.columns import COUNTERS, REQUIRED, Roles, announce, candidates, check_roles, patterns, shorten
from plainrl.data.tables.rows import Rows, each_table, find_clock
from plainrl.errors import UsageError, check_memory, flag, require, say

FLAGS = (*REQUIRED, *HOLE_FLAGS, "rate", "every", "max_gap", "time", "sort", "decimal", "encoding", "sheet")
PER_SECOND = {"ms": 1e3, "millis": 1e3, "us": 1e6, "micros": 1e6, "ns": 1e9, "msec": 1e3, "usec": 1e6, "nsec": 1e9}
PER_SECOND |= {"milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9, "nanos": 1e9}
PER_SECOND |= dict.fromkeys(["min", "mins", "minute", "minutes"], 1 / 60)
PER_SECOND |= dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 1 / 3600) | {"day": 1 / DAY, "days": 1 / DAY}
Signals = dict[str, pd.Series]  # By names such as FILE.COLUMN. The index is the time in seconds.


def load_joined(paths: list[Path], options: Options) -> Rows:
    """From a bag, or from a table for each signal. A file's or a topic's name stands for all its numbers."""
    given = {role: patterns(role, options) for role in REQUIRED if patterns(role, options) != ("none",)}
    wanted = [pattern for each in given.values() for pattern in each]
    signals: Signals = {}
    if ros.matches(paths[0]):
        for name, (times, values) in ros.read_signals(paths[0], wanted).items():
            signals[name] = pd.Series(np.asarray(values), np.asarray(times))
    else:
        kinds: dict[str, Path] = {}
        for path in paths:
            if reaches_into(wanted, stem(path).name):
                with damage_reported(path):
                    signals |= read_table(path, wanted, kinds, options)
        problem = ", and ".join(f"{path} has {kind}" for kind, path in kinds.items())
        require(len(kinds) < 2, f"{problem}; write them alike, such as 2024-01-31 12:00+01:00.")
    source = paths[0] if len(paths) == 1 else paths[0].parent
    names = [*(stem(path).name for path in paths if not ros.matches(path)), *signals]
    listed = f"write NAME or NAME.COLUMN, and choose from: {shorten(names, 40)}"
    roles: Roles = {}
    for role in given:
        other_ways = f" If there are no rewards, {WAYS_ON}." if role == "reward" else ""
        require(given[role], f"{source} needs {flag(role)}; {listed}.{other_ways}")
        names = []
        for pattern in given[role]:
            found = [name for name in signals if matching(pattern, dotted(name)) and signals[name].notna().any()]
            require(found, f"no numbers in {source} match {flag(role)} {pattern}; {listed}.")
            names += found
        roles[role] = list(dict.fromkeys(names))
    check_roles(source, list(signals), roles)
    announce(roles, list(signals))
    return join(source, signals, roles, options)


def read_table(path: Path, wanted: list[str], kinds: dict[str, Path], options: Options) -> Signals:
    """The wanted columns that contain numbers. Notes in `kinds` what kind of times its clock has."""
    (_, table), *others = each_table([path], options)
    require(not others, f"{path} has several sheets of data; choose one with --sheet.")
    names = [name for name in table.names if options.time or bare_name(name) not in COUNTERS]
    named = candidates("time", names, options)
    clock = named[0][0] if named else find_clock(path, table, names, counters=False)
    require(clock, f"{path} has no column of times; name it with --time, from: {shorten(table.names)}.")
    blocks = list(table.blocks)
    require(blocks, f"{path} has no rows below its header; record some, or remove the file.")
    cells = pd.concat(blocks)
    columns = {name: Column(path, name, cells[at], table.decimal_comma) for at, name in enumerate(table.names) if name}
    stamps = columns.pop(str(clock))
    times = seconds_of(stamps, options.sort)
    kinds[kind_of_times(stamps.text().iloc[0])] = path
    order = np.argsort(times, kind="stable")
    repeats = np.flatnonzero(np.diff(times[order]) == 0) if (np.diff(times) < 0).any() else np.zeros(0, int)
    signals = {}
    for name, column in columns.items():
        whole_name = f"{stem(path).name.lstrip('-')}.{name}"
        is_wanted = any(matching(pattern, dotted(whole_name)) for pattern in wanted)
        if not is_wanted or column.is_words() or re.fullmatch(DATE, str(column.cells.iloc[0]).lower()):
            signals[whole_name] = pd.Series()  # Only to be listed.
        else:
            require(table.names.count(name) == 1, f"{path} has several columns named {name}; rename all but one.")
            values = column.numbers()[order]
            agree = np.array_equal(values[repeats], values[repeats + 1], equal_nan=True)
            problem = f"{path} goes back in time and has two values of {name} for one time, as when clocks are set back"
            require(agree, f"{problem}; write its times with their offset, such as 2024-10-27 02:00+01:00.")
            for own_name, own in zip(numbered(whole_name, values.shape[1]), values.T, strict=True):
                signals[own_name] = pd.Series(own, times[order])
    return signals


def seconds_of(column: Column, sort: bool) -> np.ndarray:
    """Numbers count as seconds, unless the column's name or their size as Unix times says otherwise."""
    both = column.clock_readings()
    times = one_reading(both, np.ones(len(both) - 1, bool))
    if times is None:
        raise UsageError(f"{column.name} of {column.path} may have the day or the month first; write 2024-01-31.")
    column.refuse(~np.isfinite(times), "which is no number or time such as 2024-01-31 12:00:00.5; fix that cell")
    back = np.diff(times, prepend=times[0]) < 0
    column.refuse(back & (not sort), "which is earlier than the row above; add --sort if the rows are out of order")
    unix = 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], times.max())
    return times / PER_SECOND.get(re.sub(".*_", "", plain(column.name)), unix)


def step_seconds(source: Path, options: Options) -> float:
    require(options.joins_signals, f"{source} needs the length of a step; add --rate 10 for 10 steps a second.")
    if options.rate:
        return 1 / options.rate
    with suppress(ValueError):
        step = pd.Timedelta(options.every).total_seconds()
        if step > 0 and re.search("[a-zA-Z]", str(options.every)):
            return step
    raise UsageError(f"--every is {options.every}; give a duration such as 15min, 2h or 100ms.")


def jitter(signal: pd.Series, share: float = 0.99) -> float:
    """How far this share of its gaps are from a whole number of usual ones."""
    gaps = np.diff(signal.index)
    if not len(gaps):
        return 0.0
    usual = np.median(gaps)
    return float(np.quantile(np.abs(gaps - usual * np.round(gaps / usual)), share))


def period(signal: pd.Series) -> float:
    """The longest usual gap. If the signal keeps a steady beat, a longer one is a lost reading."""
    gaps = np.diff(signal.index)
    if not len(gaps):
        return np.inf
    usual = float(np.median(gaps))
    return usual if jitter(signal, 0.9) < usual / 10 else float(np.quantile(gaps, 0.9))


def join(source: Path, signals: Signals, roles: Roles, options: Options) -> Rows:
    """A step has the last readings before it starts, the command in force halfway, and the reward at its end."""
    step = step_seconds(source, options)
    used = {name: signals[name] for names in roles.values() for name in names}
    used = {name: each[~each.index.duplicated(keep="last")].sort_index() for name, each in used.items()}
    periods = {name: period(each) for name, each in used.items()}
    late = max(used, key=lambda name: used[name].index[0])
    start = used[late].index[0]
    for name, each in used.items():
        problem = f"{name} in {source} ends before {late} starts"
        require(each.index[-1] >= start or len(each) == 1, f"{problem}; check that they use the same clock.")
    fastest = min(periods[name] for name in roles["obs"])
    problem = f"a step of {step:g} s is far shorter than the {fastest:g} s between observations in {source}"
    require(step > fastest / 20, f"{problem}; lower the rate or, if a clock is not in seconds, name it like time_ms.")
    stop = max(used[name].index[-1] for name in roles["obs"])
    count = int((stop - start) / step + 1.001)
    require(count > 1, f"the signals in {source} overlap for less than a step of {step:g} s; raise the rate.")
    check_memory(24 * count * (len(used) + 2), "cpu", f"joining {count:,} steps", "lower the rate")

    slack = min(step, fastest) / 4  # Otherwise jitter decides whether a reading is in time for its step.
    needed = max(step / 100, *(3 * jitter(used[name]) for name in roles["obs"]))
    offsets = {"obs": min(slack, needed), "action": step / 2.01, "reward": step - slack}  # Just short of any tie.
    fresh = np.ones(count, bool)
    values = {}
    for role, names in roles.items():
        moments = start + step * np.arange(count) + offsets[role]
        columns = []
        for name in names:
            times = used[name].index.to_numpy()
            latest = np.searchsorted(times, moments, side="right") - 1
            columns.append(used[name].to_numpy()[latest])
            margin = needed / 2 if role == "obs" and needed < slack else periods[name] / 5
            if role != "action":  # A command holds until the next.
                fresh &= moments - times[latest] <= (options.max_gap or max(periods[name] + margin, step))
        values[role] = np.column_stack(columns)
    say(f"Joined {count:,} steps of {step:g} s, from the first value of {late} on.")
    if not fresh.all():
        say(f"Leaving out {(~fresh).sum():,} steps with a stale reading (--max-gap sets how old one may be).")
    require(fresh.any(), f"some reading in {source} is stale at every step; raise --max-gap.")
    rows = Rows(values, roles, [source], np.zeros(count, int), np.arange(count), roles).take(fresh)
    rows.values["lost"] = np.diff(rows.number, prepend=rows.number[0] - 1) - 1
    return rows
