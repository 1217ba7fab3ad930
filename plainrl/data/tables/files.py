"""Open a CSV, TSV, JSON-lines, xlsx or Parquet file: find its header, and give the rows below it a block at a time."""

import codecs
import csv
import gzip
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from plainrl.data.names import check_count, format_suffix
from plainrl.data.options import Options
from plainrl.data.tables import extra_rows, json_lines, rllib
from plainrl.data.tables.cells import ERROR
from plainrl.data.tables.columns import REQUIRED, VECTORS, Roles, categorical_columns, choose_columns, likeness, shorten
from plainrl.data.tables.workbook import read_sheets
from plainrl.errors import UsageError, require, say

BLOCK_ROWS = 100_000
HEADER_ROWS = 100  # The header is sought among this many rows, and the decimal mark in as many below it.
LONGEST_LINE = 20_000_000
SEPARATORS = ",;\t| "


@dataclass
class Table:
    names: list[str]
    roles: Roles
    decimal_comma: bool
    blocks: Iterator[pd.DataFrame]  # Columns by position. The index is the row's number; empty rows are left out.
    comments: list[int] = field(default_factory=list)  # The numbers of the comment lines, once the blocks are read.


def open_tables(path: Path, options: Options) -> dict[Path, Table]:
    """A file's tables, by what messages call them. A workbook may have one for each run."""
    if format_suffix(path) == ".xlsx":
        return open_sheets(path, options)
    openers = {".parquet": open_parquet, ".pq": open_parquet} | dict.fromkeys((".json", ".jsonl", ".ndjson"), open_json)
    return {path: openers.get(format_suffix(path), open_text)(path, options)}


def open_parquet(path: Path, options: Options) -> Table:
    def blocks() -> Iterator[pd.DataFrame]:
        row = 0
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for batch in file.iter_batches(BLOCK_ROWS):
                block = pa.table(batch).flatten().to_pandas(ignore_metadata=True)
                yield block.set_axis(range(row, row + len(block))).set_axis(range(len(names)), axis=1)
                row += len(block)

    names = pq.read_schema(path).empty_table().flatten().column_names
    rllib.refuse_packed_episodes(path, names)
    return Table(names, choose_columns(path, names, options), options.decimal == "comma", blocks())


def open_json(path: Path, options: Options) -> Table:
    text = partial(open_as_text, path, options)
    names = json_lines.column_names(path, text)
    comments: list[int] = []
    blocks = json_lines.blocks(path, text, names, BLOCK_ROWS, comments)
    return Table(names, choose_columns(path, names, options), False, blocks, comments)


def open_sheets(path: Path, options: Options) -> dict[Path, Table]:
    sheets = read_sheets(path, options.sheet)
    tops = {title: [list(map(str, cells)) for cells in rows[: 2 * HEADER_ROWS]] for title, rows in sheets.items()}
    found = {title: find_header(top, options) for title, top in tops.items()}
    chosen = [title for title, (score, _) in found.items() if score[0] == len(REQUIRED)]
    chosen = chosen or [max(found, key=lambda title: found[title][0])]
    if others := [title for title in sheets if title not in chosen and sheets[title]]:
        say(f"Not reading these sheets of {path}, which lack the columns: {shorten(others)}")

    def blocks(rows: list[list[Any]], header: int) -> Iterator[pd.DataFrame]:
        for first in range(header + 1, len(rows), BLOCK_ROWS):
            block = pd.DataFrame(rows[first : first + BLOCK_ROWS])
            yield block.mask(block == "").set_axis(block.index + first + 1)

    tables = {}
    for title in chosen:
        label, header = Path(f"{path} (sheet {title})") if len(chosen) > 1 else path, found[title][1]
        names = column_names(label, tops[title], header)
        roles = choose_columns(label, names, options)
        comma = uses_decimal_comma(tops[title][header + 1 :], names, roles, options)
        steps = only_steps(label, blocks(sheets[title], header), names, roles, options)
        tables[label] = Table(names, roles, comma, steps)
    return tables


def open_as_text(path: Path, options: Options) -> IO[str]:
    try:
        codecs.lookup(options.encoding)
    except LookupError as error:
        raise UsageError(f"--encoding {options.encoding} is unknown; try utf-8, utf-16 or cp1252.") from error
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=options.encoding, errors="backslashreplace")


def split_cells(lines: Iterable[str], separator: str) -> list[list[str]]:
    """Each line by itself, so that a quote in a title cannot swallow the header."""
    return [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]


def records(lines: list[str], separator: str) -> tuple[list[list[str]], dict[int, int]]:
    """Each line's cells. A row with line breaks in quoted cells stands at its first line, and its span is noted."""
    rows, spans = split_cells(lines, separator), {}
    for at, line in enumerate(lines):
        if rows[at] and line.count('"') % 2:
            reader = csv.reader(lines[at:], delimiter=separator, skipinitialspace=True, strict=True)
            with suppress(csv.Error):  # The quote is a stray one.
                rows[at], spans[at] = next(reader), reader.line_num
                rows[at + 1 : at + spans[at]] = [[]] * (spans[at] - 1)
    return rows, spans


def open_text(path: Path, options: Options) -> Table:
    csv.field_size_limit(2**31 - 1)
    with open_as_text(path, options) as file:
        top: list[str] = []
        for line in islice(iter(partial(file.readline, LONGEST_LINE), ""), 2 * HEADER_ROWS):
            require(len(line) < LONGEST_LINE, f"{path} has a line of over {LONGEST_LINE:,} characters; fix it.")
            check_count(max(map(line.count, SEPARATORS)), f"row {len(top) + 1} of {path}")
            top.append(line)
    names, header, header_lines, separator = text_header(path, top, options)
    roles = text_columns(path, names, options)
    comma = uses_decimal_comma(split_cells(top[header + header_lines :], separator), names, roles, options)
    comments: list[int] = []

    def is_comment(line: str) -> bool:
        """Not a row that starts with #REF! or with an id such as #7."""
        if not line.startswith("#") or re.match(ERROR, line.lower()):
            return False
        return line[1:2] in "# \t" or line == top[header] or len(split_cells([line], separator)[0]) != len(names)

    def body(stack: ExitStack) -> IO[str]:
        file = stack.enter_context(open_as_text(path, options))
        list(islice(file, header + header_lines))
        return file

    def without_comments(stack: ExitStack) -> IO[str]:
        copy = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))  # noqa: SIM115
        for number, line in enumerate(body(stack), header + 2):
            if (comment := is_comment(line)) and line != top[header]:  # A second header may start another run.
                comments.append(number)
            copy.write("\n" if comment else line)
        copy.seek(0)
        return copy

    def blocks() -> Iterator[pd.DataFrame]:
        with ExitStack() as stack:
            hashes = False
            for part in iter(partial(body(stack).read, 2**20), ""):
                # A crash leaves runs of zero bytes, and pandas would read a number up to the first.
                problem = f"{path} is damaged by a run of zero bytes"
                require("\0" * 8 not in part, f"{problem}; copy it again, or remove those rows.")
                hashes |= part.startswith("#") or "\n#" in part
            file = without_comments(stack) if hashes else body(stack)
            width = check_widths(path, file, separator, header + 2, len(names))
            if comments:
                say(f"Leaving out {len(comments):,} comment lines of {path}, from row {comments[0]} on.")
            file.seek(0)
            for block in pd.read_csv(
                file if hashes else body(stack),
                sep=separator,
                decimal="," if comma and separator != "," else ".",
                names=range(width),
                dtype={
                    names.index(name): str
                    for name in (*roles.get("episode", []), *roles.get("env", []), *categorical_columns(names, options))
                },
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                chunksize=BLOCK_ROWS,
            ):
                yield block.set_axis(block.index + header + 2)

    return Table(names, roles, comma, only_steps(path, blocks(), names, roles, options), comments)


def text_header(path: Path, top: list[str], options: Options) -> tuple[list[str], int, int, str]:
    """The columns' names, the header's position, the lines that it spans, and the separator."""
    lines = [re.sub(r"^#+ *(?![\s,;|])", "", line) for line in top]  # As numpy.savetxt writes its header.
    best = None
    for mark in SEPARATORS:
        rows, spans = records(lines, mark)
        score, header = find_header(rows, options)
        whole = score[0] == len(REQUIRED)
        below = [cells for cells in rows[header + 1 :] if "".join(cells).strip()]
        fits = whole and any(is_data(cells) and len(cells) >= score[2] for cells in below)
        rank = fits, fits * header, score  # A title may name all the columns too, but it comes earlier.
        # Spaces also part the words of a title, so they count only when they show a whole header.
        if best is None or (rank > best[0] and (mark != " " or (whole and not best[0][0]))):
            best = rank, header, mark, rows, spans
        if fits and is_data(below[0]):
            break
    assert best is not None
    (fits, *_), header, separator, rows, spans = best
    names = column_names(path, rows, header)
    if not fits and top[header].startswith("#"):  # numpy.savetxt does not part the header by its delimiter.
        widths = {mark: len(split_cells(top[-1:], mark)[0]) for mark in separator + SEPARATORS}
        separator = next((mark for mark in widths if widths[mark] == len(names)), separator)
    return names, header, spans.get(header, 1), separator


def text_columns(path: Path, names: list[str], options: Options) -> Roles:
    garbled = [name for name in names if re.search(r"\\x[0-9a-f]{2}", name)]
    problem = f"the header of {path} is not {options.encoding} text; give --encoding (such as cp1252)"
    try:
        roles = choose_columns(path, names, options)
    except UsageError as error:
        require(not garbled, f"{problem}. As it reads now, {error}")
        raise
    used = [name for own in roles.values() for name in own if name in garbled]
    require(not used, f"{problem} to read {shorten(used)}.")
    return roles


def is_data(cells: Sequence[str]) -> bool:
    return sum(bool(extra_rows.A_VALUE.fullmatch(cell.strip())) for cell in cells) >= 2


def find_header(rows: Sequence[Sequence[str]], options: Options) -> tuple[tuple[int, int, int], int]:
    """The likeness and position of the row above the data that names all required columns, else of the closest one."""
    best = (0, 0, 0), 0
    chosen: list[tuple[tuple[int, int, int], int]] = []
    for position, cells in enumerate(rows[:HEADER_ROWS]):
        if chosen and is_data(cells) and len(cells) >= best[0][2]:  # A title may name them all too.
            width = len(cells)
            return max(chosen, key=lambda each: (len(rows[each[1]]) == width, each[0], each[1]))
        score = likeness([cell.strip() for cell in cells], options)
        if score[0] == len(REQUIRED):
            chosen.append((score, position))
        if score > best[0]:
            best = score, position
    return best


def column_names(path: Path, rows: Sequence[Sequence[str]], header: int) -> list[str]:
    names = [re.sub(r"\s*\n\s*", " ", cell.strip()) for cell in rows[header]] if rows else []
    while names and not names[-1]:
        names.pop()
    are_numbers = all(re.fullmatch(r"[-+.,:/eE\d\s]*", name) for name in names)
    are_values = are_numbers and (len(set(names)) < len(names) or "." in "".join(names))
    require(names and not are_values, f"{path} has no header; put a row of column names above the data.")
    problem = f"{path} is not text in the expected encoding"
    require("\0" not in "".join(names), f"{problem}; save it as UTF-8, or give --encoding (such as utf-16).")
    return names


def uses_decimal_comma(rows: Sequence[Sequence[str]], names: list[str], roles: Roles, options: Options) -> bool:
    """Whether some number has a comma that cannot be a thousands separator, as the one in 1,234 could."""
    if options.decimal != "auto":
        return options.decimal == "comma"
    columns = [names.index(name) for role, chosen in roles.items() if role not in ("episode", "env") for name in chosen]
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
            filled = [cell.strip() for cell in (cells[width:] if len(cells) > width else cells) if cell.strip()]
            if filled and not (len(cells) < width and extra_rows.SUMMARY.fullmatch(filled[0])):
                cause = "the file may be cut off" if len(cells) < width else "a comma within a cell needs quotes"
                problem = f"row {number} of {path} has {len(cells)} cells and the header {width}"
                raise UsageError(f"{problem} ({cause}); fix or remove that row, which starts {cells[0][:40]!r}.")
    except csv.Error as error:  # Left alone, a stray quote would swallow the rows up to the next one.
        problem = f"row {number + 1} of {path} has a quote that does not close its cell (the file may be cut off)"
        raise UsageError(f"{problem}; fix or remove that row.") from error
    return widest


def only_steps(
    path: Path, blocks: Iterable[pd.DataFrame], names: list[str], roles: Roles, options: Options
) -> Iterator[pd.DataFrame]:
    labels = categorical_columns(names, options)
    numeric = [name for role in (*VECTORS, "reward") for name in roles.get(role, []) if name not in labels]
    return extra_rows.steps_only(path, blocks, names, [*map(names.index, numeric)], [*map(names.index, labels)])
