"""Open a CSV, TSV, xlsx or Parquet file: find its header, and give the rows below it a block at a time."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..common import UsageError, optional_package, require
from .options import Options
from .table_columns import REQUIRED, Roles, choose_columns, likeness

BLOCK_ROWS = 100_000
HEADER_ROWS = 100  # The header is sought among this many rows, and the decimal mark in as many below it.
SEPARATORS = ",;\t| "
SUMMARY = re.compile(r"(grand )?(total|sum|average|mean)s?:?", re.IGNORECASE)


@dataclass
class Table:
    names: list[str]
    roles: Roles
    decimal_comma: bool
    blocks: Iterator[pd.DataFrame]  # Columns by position. The index is the row's number; empty rows are left out.


def open_table(path: Path, options: Options) -> Table:
    opener = {".xlsx": open_workbook, ".parquet": open_parquet, ".pq": open_parquet}.get(path.suffix.lower(), open_text)
    return opener(path, options)


def open_parquet(path: Path, options: Options) -> Table:
    def blocks() -> Iterator[pd.DataFrame]:
        row = 0
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for batch in file.iter_batches(BLOCK_ROWS):
                block = pa.table(batch).flatten().to_pandas(ignore_metadata=True)
                yield block.set_axis(range(row, row + len(block))).set_axis(range(len(names)), axis=1)
                row += len(block)

    names = pq.read_schema(path).empty_table().flatten().column_names
    return Table(names, choose_columns(path, names, options), options.decimal == "comma", blocks())


def open_workbook(path: Path, options: Options) -> Table:
    # Called directly, since pandas.read_excel visits every cell in Python, which doubles the time.
    calamine = optional_package("python_calamine", "python-calamine")
    with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
        titles = book.sheet_names
        known = options.sheet is None or options.sheet in titles
        require(known, f"{path} has no sheet {options.sheet}; give --sheet one of: {', '.join(titles)}.")
        wanted = [options.sheet] if options.sheet else titles
        sheets = {title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in wanted}
    tops = {title: [list(map(str, cells)) for cells in rows[:HEADER_ROWS]] for title, rows in sheets.items()}
    found = {title: find_header(top, options) for title, top in tops.items()}
    full = [title for title, (score, _) in found.items() if score[0] == len(REQUIRED)]
    require(len(full) <= 1, f"the sheets {', '.join(full)} of {path} all hold data; choose one with --sheet.")
    title = max(found, key=lambda title: found[title][0])
    header, rows = found[title][1], sheets[title]
    names = column_names(path, tops[title], header)
    roles = choose_columns(path, names, options)
    sample = [list(map(str, cells)) for cells in rows[header + 1 : 2 * HEADER_ROWS]]

    def blocks() -> Iterator[pd.DataFrame]:
        for first in range(header + 1, len(rows), BLOCK_ROWS):
            block = pd.DataFrame(rows[first : first + BLOCK_ROWS])
            yield block.mask(block == "").set_axis(block.index + first + 1)

    return Table(names, roles, uses_decimal_comma(sample, names, roles, options), data_rows(path, blocks()))


def open_text(path: Path, options: Options) -> Table:
    try:
        codecs.lookup(options.encoding)
    except LookupError as error:
        raise UsageError(f"--encoding {options.encoding} is unknown; try utf-8, utf-16 or cp1252.") from error

    def text() -> IO[str]:
        return path.open(encoding=options.encoding, errors="backslashreplace")

    def top(separator: str) -> list[list[str]]:
        with text() as file:
            return list(islice(csv.reader(file, delimiter=separator, skipinitialspace=True), 2 * HEADER_ROWS))

    csv.field_size_limit(2**31 - 1)
    best = None
    for mark in SEPARATORS:
        found = (*find_header(rows := top(mark), options), mark, rows)
        # Spaces also part the words of a title, so they count only when they show a whole header.
        if best is None or (found[0] > best[0] and (mark != " " or found[0][0] == len(REQUIRED))):
            best = found
        if best[0][0] == len(REQUIRED):
            break
    assert best is not None
    _, header, separator, rows = best
    names = column_names(path, rows, header)
    roles = choose_columns(path, names, options)
    comma = uses_decimal_comma(rows[header + 1 :], names, roles, options)

    def skip_header(file: IO[str]) -> IO[str]:
        list(islice(csv.reader(file, delimiter=separator, skipinitialspace=True), header + 1))
        return file

    def blocks() -> Iterator[pd.DataFrame]:
        with text() as file:  # A crash leaves runs of zero bytes, and pandas would read a number up to the first.
            zeroed = any("\0" * 8 in part for part in iter(lambda: file.read(2**20), ""))
        require(not zeroed, f"{path} is damaged by a run of zero bytes; copy it again, or remove those rows.")
        with text() as file:
            width = check_widths(path, skip_header(file), separator, header + 2, len(names))
        with text() as file:
            for block in pd.read_csv(
                skip_header(file),
                sep=separator,
                decimal="," if comma and separator != "," else ".",
                names=range(width),
                dtype={names.index(name): str for name in roles.get("episode", [])},
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                chunksize=BLOCK_ROWS,
            ):
                yield block.set_axis(block.index + header + 2)

    return Table(names, roles, comma, data_rows(path, blocks()))


def find_header(rows: Sequence[Sequence[str]], options: Options) -> tuple[tuple[int, int, int], int]:
    """The likeness and position of the first row that names all required columns, else of the closest one."""
    best = (0, 0, 0), 0
    for position, cells in enumerate(rows[:HEADER_ROWS]):
        score = likeness([cell.strip() for cell in cells], options)
        if score > best[0]:
            best = score, position
        if score[0] == len(REQUIRED):
            break
    return best


def column_names(path: Path, rows: Sequence[Sequence[str]], header: int) -> list[str]:
    names = [cell.strip() for cell in rows[header]] if rows else []
    while names and not names[-1]:
        names.pop()
    require(names, f"{path} has no header; put a row of column names above the data.")
    problem = f"{path} is not text in the expected encoding"
    require("\0" not in "".join(names), f"{problem}; save it as UTF-8, or give --encoding (such as utf-16).")
    return names


def uses_decimal_comma(rows: Sequence[Sequence[str]], names: list[str], roles: Roles, options: Options) -> bool:
    """Whether some number has a comma that cannot be a thousands separator, as the one in 1,234 could."""
    if options.decimal != "auto":
        return options.decimal == "comma"
    columns = [names.index(name) for role, chosen in roles.items() if role != "episode" for name in chosen]
    number = re.compile(r"[-+\N{MINUS SIGN}]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][-+]?\d+)?")
    return any(number.fullmatch(cells[column].strip()) for cells in rows for column in columns if column < len(cells))


def check_widths(path: Path, body: IO[str], separator: str, first_row: int, width: int) -> int:
    """Refuse a row with a cell too few or too many, whose later cells pandas would shift. Returns the widest row."""
    widest, number = width, first_row - 1
    rows = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, cells in enumerate(rows, first_row):
            if len(cells) == width:
                continue
            widest = max(widest, len(cells))
            if "".join(cells[width:] if len(cells) > width else cells).strip():
                cause = "the file may be cut off" if len(cells) < width else "a comma within a cell needs quotes"
                problem = f"row {number} of {path} has {len(cells)} cells and the header {width}"
                raise UsageError(f"{problem} ({cause}); mend or remove that row, which starts {cells[0][:40]!r}.")
    except csv.Error as error:  # Left alone, a stray quote would swallow the rows up to the next one.
        problem = f"row {number + 1} of {path} has a quote that does not close its cell (the file may be cut off)"
        raise UsageError(f"{problem}; mend or remove that row.") from error
    return widest


def data_rows(path: Path, blocks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The blocks without their empty rows. A closing row of totals would pass for a step, so it is refused."""
    labels: list[str] = []  # The first filled cell of each of the latest two rows.
    for block in blocks:
        empty = block[block.select_dtypes(["number", "bool"]).isna().all(axis=1)]
        for column in empty.select_dtypes(exclude=["number", "bool"]):
            empty = empty[empty[column].isna() | (empty[column].astype(str).str.strip() == "")]
        if len(empty) == len(block):
            continue
        block = block.drop(empty.index)
        labels = [*labels, *(str(row.dropna().iloc[0]).strip() for _, row in block.tail(2).iterrows())][-2:]
        totals = labels[0] != labels[-1] and SUMMARY.fullmatch(labels[-1])
        require(not totals, f"row {block.index[-1]} of {path} sums up the others and is no step; remove it.")
        yield block
