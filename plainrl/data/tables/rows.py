"""Load the chosen columns of some tables as numbers, remembering where each row came from."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from plainrl.data.archive import Arrays, damage_reported, first_bytes
from plainrl.data.copies import copies
from plainrl.data.dataset import warn_if_flattened
from plainrl.data.names import natural_order, numbered, plain
from plainrl.data.options import Options
from plainrl.data.tables import rllib
from plainrl.data.tables.cells import Column
from plainrl.data.tables.clock import DATE, TIME_OF_DAY
from plainrl.data.tables.columns import VECTORS, Roles, announce, categorical_columns, shorten, without_next
from plainrl.data.tables.files import Table, open_tables
from plainrl.errors import UsageError, check_memory, require, say

PARSERS = dict.fromkeys((*VECTORS, "reward"), Column.numbers)
PARSERS |= {"episode": Column.ids, "env": Column.ids, "time": Column.clock_readings}
LIKE_A_CLOCK = re.compile(r"(^|_)(time(stamp)?|ts|elapsed|clock|date(time)?|stamp|sec(ond)?s?|millis|ms|ticks?)(_|$)")
NO_CLOCK = re.compile("left|remain|to_go|reward|return|score|cost")
JOIN = "If each file has other signals, join them by time with --rate 10 or --every 15min."
Key = tuple[str, str]  # A role, and a column's name.


@dataclass
class Rows:
    values: Arrays  # By role, [rows, width], with NaN in the holes.
    labels: Roles  # By role, the name of the column that each of its `width` values came from.
    paths: list[Path]
    file: np.ndarray  # Each row's position in `paths`,
    number: np.ndarray  # and its number in that file.
    names: Roles = field(default_factory=dict)  # Like `labels`, but with a name of its own for each value.
    categories: dict[str, list[str]] = field(default_factory=dict)  # The labels of each one-hot column, in order.
    comments: list[list[int]] = field(default_factory=list)  # The numbers of each file's comment lines.
    unused: list[str] = field(default_factory=list)

    def where(self, row: int | np.integer) -> str:
        return f"row {self.number[row]} of {self.paths[self.file[row]]}"

    def take(self, chosen: np.ndarray) -> "Rows":
        values = {role: array[chosen] for role, array in self.values.items()}
        return replace(self, values=values, file=self.file[chosen], number=self.number[chosen])

    def place(self, role: str, row: int, column: int) -> str:
        return f"row {self.number[row]}, column {self.labels[role][column]} of {self.paths[self.file[row]]}"

    def refuse_holes(self, *roles: str, problem: str = "is empty; fill it in, or remove the row") -> None:
        for role in roles:
            for row, column in np.argwhere(np.isnan(self.values.get(role, 0)))[:1]:
                raise UsageError(f"{self.place(role, row, column)} {problem}.")


def load_rows(paths: list[Path], options: Options) -> Rows:
    roles: Roles = {}
    pieces: dict[Key, list[np.ndarray]] = {}
    samples: dict[Key, list[np.ndarray]] = {}  # Some of the numbers as they were before float32.
    vocabularies: dict[Key, dict[str, int]] = {}
    files: list[np.ndarray] = []
    numbers: list[np.ndarray] = []
    labels: list[Path] = []
    comments = []
    with tqdm(unit=" rows", unit_scale=True, leave=False, disable=None) as bar:
        for label, table in each_table(paths, options):
            if not roles:
                roles, vocabularies = table.roles, new_vocabularies(table, options)
                seek_clock = not (options.time or options.one_step or "time" in roles)
                used = {name for names in roles.values() for name in names}
                clock = seek_clock and find_clock(label, table, [name for name in table.names if name not in used])
                roles |= {"time": [clock]} if clock else {}
                unused = announce(roles, table.names)
            elif clock in table.names:
                table.roles["time"] = roles["time"]
            before = len(numbers)
            with damage_reported(label):
                for number, columns in parse_blocks(label, table, roles, vocabularies):
                    files.append(np.full(len(number), len(labels), dtype=np.int32))
                    numbers.append(number)
                    for key, values in columns.items():
                        if key[0] in (*VECTORS, "reward"):
                            samples.setdefault(key, []).append(values[:1000].copy())
                            with np.errstate(over="ignore"):  # It becomes infinite, and is refused.
                                values = values.astype(np.float32)
                        pieces.setdefault(key, []).append(values)
                    bar.update(len(number))
            require(len(numbers) > before, f"{label} has no rows below its header; record some, or remove the file.")
            labels.append(label)
            comments.append(table.comments)

    rows = Rows({}, {}, labels, np.concatenate(files), np.concatenate(numbers), comments=comments, unused=unused)
    for role, names in roles.items():
        parts, rows.labels[role], rows.names[role] = [], [], []
        for name in names:
            part = join_blocks(rows, name, pieces.pop((role, name)))
            own = numbered(name, part.shape[1])
            if (role, name) in vocabularies:
                part, vocabulary = one_hot(name, part, vocabularies[role, name])
                own = [f"{name}={value}" for value in vocabulary]
                rows.categories |= {name: vocabulary} if role == "obs" else {}
            elif role != "next_obs" and (role, name) in samples:
                exact = np.concatenate([each for each in samples[role, name] if each.shape[1] == len(own)])
                warn_if_flattened(exact[(np.abs(exact) < 1e38).all(axis=1)], own.__getitem__)
            parts.append(part)
            rows.labels[role] += [name] * len(own)
            rows.names[role] += own
        rows.values[role] = np.hstack(parts)
    if len(labels) > 1 and rows.labels.get("episode") == ["eps_id"]:
        steps = np.hstack([rows.values[role] for role in ("episode", "obs", "action")])
        rows = rows.take(~rllib.repeated_rows(labels, rows.file, steps))
    return without_copies(rows) if len(labels) > 1 else rows


def each_table(paths: list[Path], options: Options) -> Iterator[tuple[Path, Table]]:
    for path in paths:
        first_bytes(path)
        try:
            with damage_reported(path):
                tables = open_tables(path, options)
        except UsageError as error:
            require(len(paths) == 1 or "its columns are" not in str(error), f"{error} {JOIN}")
            raise
        if len(tables) > 1:
            say(f"Reading {len(tables)} sheets (--sheet chooses one): {shorten([each.name for each in tables])}")
        for label, table in tables.items():
            with damage_reported(label):
                add_dates(label, table)
            yield label, table


def add_dates(path: Path, table: Table) -> None:
    """If one column has dates and one has times of day, let the latter have both."""
    first = next(table.blocks, None)
    if first is None:
        return
    table.blocks = chain([first], table.blocks)

    def text(cells: pd.Series) -> pd.Series:
        return Column(path, "", cells, table.decimal_comma).text()

    samples = {at: cells.iloc[:20].map(str).str.strip().str.lower() for at, cells in first.items()}
    dates = [at for at, sample in samples.items() if sample.str.fullmatch(f"({DATE})( 00:00:00)?").all()]
    times = [at for at, sample in samples.items() if sample.str.fullmatch(TIME_OF_DAY).all()]
    if len(dates) != 1 or len(times) != 1:
        return

    def dated(block: pd.DataFrame) -> pd.DataFrame:
        day = text(block[dates[0]].map(str, na_action="ignore")).str.removesuffix(" 00:00:00")
        time = text(block[times[0]].map(str, na_action="ignore"))
        block[times[0]] = (day + " " + time).where(time != "", None).astype(object)
        return block

    table.blocks = map(dated, table.blocks)


def find_clock(path: Path, table: Table, names: list[str], counters: bool = True) -> str | None:
    """The first column that runs mostly one way and has dates or a clock's name, else the first that rises evenly."""
    with damage_reported(path):
        first = next(table.blocks, None)
    if first is None:
        return None
    table.blocks = chain([first], table.blocks)
    counter = None
    for name in names:
        cells = Column(path, name, first[table.names.index(name)].iloc[:200], table.decimal_comma)
        if not name or NO_CLOCK.search(plain(name)) or len(first) < 4 or np.ndim(cells.cells.iloc[0]):
            continue
        with suppress(ValueError, TypeError):  # An unused column may hold anything, such as bytes.
            both = cells.clock_readings()
            gaps = np.diff(np.nan_to_num(both[:, np.isfinite(both).sum(0).argmax()], posinf=0))
            fewer, more = sorted([(gaps < 0).sum(), (gaps > 0).sum()])
            timely = cells.scalars()[1].any() or LIKE_A_CLOCK.search(plain(name))
            even = (np.abs(gaps - np.median(gaps)) < 0.05 * np.median(gaps)).mean() > 0.8
            if timely and more > 2 * fewer + 1:
                return name
            if counters and even:
                counter = counter or name
    return counter


def new_vocabularies(table: Table, options: Options) -> dict[Key, dict[str, int]]:
    """An empty one for each categorical column, which its next-observation column shares."""
    labelled = categorical_columns(table.names, options)
    own: dict[Key, dict[str, int]] = {("obs", name): {} for name in table.roles["obs"] if name in labelled}
    pairs = zip(table.roles["obs"], table.roles.get("next_obs", []), strict=False)
    shared = [(name, later) for name, later in pairs if later in labelled or without_next(later) == plain(name)]
    return own | {("next_obs", later): own["obs", name] for name, later in shared if name in labelled}


def one_hot(name: str, codes: np.ndarray, vocabulary: dict[str, int]) -> tuple[np.ndarray, list[str]]:
    values = sorted(vocabulary, key=natural_order)
    require(values, f"column {name} is empty; leave it out of --categorical.")
    what = f"making {name} one-hot, with its {len(values):,} values,"
    check_memory(20 * len(codes) * len(values), "cpu", what, "leave it out of --categorical")
    hot = (codes == np.array([vocabulary[value] for value in values])).astype(np.float32)
    hot[np.isnan(codes[:, 0])] = np.nan
    return hot, values


def without_copies(rows: Rows) -> Rows:
    steps = np.split(np.hstack([rows.values["obs"], rows.values["action"]]), np.flatnonzero(np.diff(rows.file)) + 1)
    files = np.unique(rows.file)
    twice = copies([rows.paths[file] for file in files], steps, unique=rows.labels.get("episode") == ["eps_id"])
    return rows.take(~np.isin(rows.file, files[twice])) if twice else rows


def parse_blocks(
    path: Path, table: Table, roles: Roles, vocabularies: dict[Key, dict[str, int]]
) -> Iterator[tuple[np.ndarray, dict[Key, np.ndarray]]]:
    """Each block's row numbers, and its values by role and column. The first table's `roles` set the order."""
    positions = {}
    for role in roles | table.roles:
        wanted, own = roles.get(role, []), table.roles.get(role, [])
        problem = f"{path} has {shorten(own) or 'nothing'} as {role} and the first table {shorten(wanted) or 'nothing'}"
        same = sorted(map(plain, wanted)) == sorted(map(plain, own))
        require(same, f"{problem}; give every table the same columns. {JOIN}")
        for name in wanted:
            twin = name if name in own else next(other for other in own if plain(other) == plain(name))
            positions[role, name] = table.names.index(twin)

    def parsed(key: Key, cells: Column) -> np.ndarray:
        if key in vocabularies:
            return cells.codes(vocabularies[key])
        return PARSERS.get(key[0], Column.flags)(cells)

    for block in table.blocks:
        columns = {key: Column(path, table.names[at], block[at], table.decimal_comma) for key, at in positions.items()}
        yield block.index.to_numpy(), {key: parsed(key, cells) for key, cells in columns.items()}


def join_blocks(rows: Rows, name: str, blocks: list[np.ndarray]) -> np.ndarray:
    """One column's blocks, end to end. A block of nothing but holes could not know how wide the vectors are."""
    width = next((block.shape[1] for block in blocks if not np.isnan(block).all()), 1)
    row = 0
    for index, block in enumerate(blocks):
        if block.shape[1] != width:
            problem = f"column {name} holds {block.shape[1]} values from {rows.where(row)} on, and {width} before"
            require(np.isnan(block).all(), f"{problem}; give each row as many.")
            blocks[index] = np.full((len(block), width), np.nan, dtype=block.dtype)
        row += len(block)
    return np.concatenate(blocks)
