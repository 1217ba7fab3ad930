"""The rows of a table that are no steps: empty ones, repeated headers, units and summaries."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from plainrl.data.tables.cells import ERROR, MISSING, TRUTH
from plainrl.data.tables.columns import shorten
from plainrl.errors import say

TOTAL = r"(grand |sub-?)?totals?"
STATISTIC = (
    r"sums?|summary|averages?|avg|means?|median|min(imum)?|max(imum)?|count|var(iance)?|sd|sem|"
    r"st(d|andard)?[ ._]*(dev(iation)?|err(or)?)|std|(25|50|75)%"
)
# Mean, Std:, TOTAL (40 rows), Sum of rewards, and the "3 Total" of a spreadsheet's subtotals.
SUMMARY = re.compile(rf"(\w+ ){{0,2}}{TOTAL}:?|({TOTAL}|{STATISTIC})\.?( ?[:(].*| (of|over|per) .*)?", re.IGNORECASE)
DOUBTFUL = re.compile(r"min(imum)?|max(imum)?|\d+%|count|var|sd|sem", re.IGNORECASE)
A_VALUE = re.compile(r"([\w.]*\(|[\[\s])*[-+\N{MINUS SIGN}]?[.,]?\d(?!/[a-z]).*", re.DOTALL)


def without_empty_rows(block: pd.DataFrame) -> pd.DataFrame:
    empty = block[block.select_dtypes(["number", "bool"]).isna().all(axis=1)]
    for column in empty.select_dtypes(exclude=["number", "bool"]):
        empty = empty[empty[column].isna() | (empty[column].astype(str).str.strip() == "")]
    return block.drop(empty.index)


def steps_only(
    path: Path, blocks: Iterable[pd.DataFrame], names: Sequence[str], numeric: Collection[int], free: Collection[int]
) -> Iterator[pd.DataFrame]:
    """The blocks without the rows that are no steps. `numeric` columns hold numbers, and `free` ones any word."""
    headings = {"repeats the header": list(names)} if names else {}
    left_out: dict[int, str] = {}
    at_top = True
    for block in map(without_empty_rows, blocks):
        if block.empty:
            continue
        if at_top and is_units(first := cells_of(block.iloc[0]), numeric):
            headings["gives units"] = first
        at_top = False
        columns = block.select_dtypes(exclude=["number", "bool"])
        text = pd.DataFrame({at: words(columns[at]) for at in columns if at not in free}, index=block.index)
        found = summaries(block, text, numeric)
        for what, cells in headings.items():
            known = [at for at in numeric if cells[at]]
            if known and all(at in text for at in known):
                found |= dict.fromkeys(block.index[(text[known] == [cells[at] for at in known]).all(axis=1)], what)
        left_out |= found
        if len(found) < len(block):
            yield block.drop(list(found))
    if left_out:
        rows = shorten([f"row {row} ({what})" for row, what in sorted(left_out.items())], 6)
        say(f"Leaving out what is no step in {path}: {rows}")


def words(column: pd.Series) -> pd.Series:
    return column.astype("string[pyarrow]").fillna("").str.strip(" \t\ufeff")


def cells_of(row: pd.Series) -> list[str]:
    return ["" if pd.isna(cell) else str(cell).strip() for cell in row]


def is_units(cells: Sequence[str], numeric: Collection[int]) -> bool:
    filled = [cells[at].lower() for at in numeric if cells[at].lower() not in MISSING]
    values = [cell for cell in filled if A_VALUE.fullmatch(cell) or cell in TRUTH or re.fullmatch(ERROR, cell)]
    short = all(len(cell) < 25 and cell.lstrip("+-") != "inf" for cell in filled)
    return bool(filled) and short and not values and not any(SUMMARY.fullmatch(cell) for cell in cells[:1])


def summaries(block: pd.DataFrame, text: pd.DataFrame, numeric: Collection[int]) -> dict[int, str]:
    """The rows that a label marks as sums or statistics. In a column of words, "max" may also name a real step."""
    found: dict[int, str] = {}
    for at, labels in text.items():
        marked = labels.str.fullmatch(f"(?:{SUMMARY.pattern})", case=False).astype(bool)
        if marked.any() and at not in numeric:
            leading = block.iloc[:, :at].isna().all(axis=1)
            in_a_run = ((labels == labels.shift(1)) | (labels == labels.shift(-1))).fillna(False).astype(bool)
            has_holes = block[list(numeric)].isna().any(axis=1)
            once, total = ~labels.duplicated(keep=False), labels.str.contains("total", case=False).astype(bool)
            marked &= leading & ~in_a_run & (once | total | has_holes)
        elif marked.any():
            marked &= block[[other for other in numeric if other < at]].isna().all(axis=1)
        found |= labels[marked].to_dict()
    # "max" alone among the steps is more likely a step's value, or a name.
    beside = {block.index[0] - 1, block.index[-1] + 1, *found}
    return {row: label for row, label in found.items() if not DOUBTFUL.fullmatch(label) or {row - 1, row + 1} & beside}
