"""Turn a column's cells into numbers. Text is matched and split, never evaluated. A missing value becomes NaN."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from plainrl.data.tables.clock import readings
from plainrl.data.tables.rllib import RECORD_WITH
from plainrl.errors import UsageError

MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "none", "null")
TRUTH = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# [1, 2], (1, 2), array([1, 2]) or 0.5 0.25. Not (1.5), which is how accountants write -1.5.
VECTOR = re.compile(r"(\w+\()?\[.*|\(.*,.*\)|[-+\d.e]*\.[-+\d.e]*[\s,;]+[-+\d]*\..*", re.DOTALL)
WRAPPING = r",?\s*(dtype|device|grad_fn|requires_grad)=[^,)]*|[a-z][\w.]*\(|[\[\]()]"
# tensor(0.14, device='cuda:0'), np.float64(0.14) or np.True_.
WRAPPED = r"^(?:(?:np|numpy|torch|tf)\.)?(?:tensor|array|u?int\d*|float\d*|bool_?)\(([^,()]*)(?:, *\w+=.*)?\)$"
NUMPY_TRUTH = {"np.true_": "1", "np.false_": "0"}
MARKS = {"y": "1", "t": "1", "x": "1", "n": "0", "f": "0", "[true]": "1", "[false]": "0"}  # Only in a column of flags.
ERROR = r"#(ref!|div/0!|value!|name\?|num!|null!|n/a|spill!|calc!)"
PICKLES = ("BCJNG", "gASV", "gAWV", b"BCJNG", b'\x04"M\x18', b"\x80")  # In LZ4 or bare, as base64 or as bytes.


@dataclass
class Column:
    path: Path
    name: str
    cells: pd.Series  # Indexed by row number.
    decimal_comma: bool

    def refuse(self, bad: np.ndarray, problem: str | Callable[[str], str]) -> None:
        """Stop at the first bad cell, if there is one."""
        if bad.any():
            row, cell = self.cells.index[bad.argmax()], str(self.cells.iloc[bad.argmax()])
            shown = repr(cell if len(cell) <= 60 else f"{cell[:60]}...")
            why = problem if isinstance(problem, str) else problem(cell)
            raise UsageError(f"row {row}, column {self.name} of {self.path} holds {shown}, {why}.")

    def text(self) -> pd.Series:
        text = self.cells.astype("string[pyarrow]").fillna("").str.strip().str.lower()
        return text.str.replace("\N{MINUS SIGN}", "-")

    def numbers(self) -> np.ndarray:
        """[rows, width], for a column of numbers, truth values or vectors."""
        first = next(iter(self.cells.dropna()), None)
        if any(isinstance(first, type(start)) and first.startswith(start) for start in PICKLES):  # type: ignore
            problem = f"column {self.name} of {self.path} is packed as pickles, which can run any code and are never"
            raise UsageError(f"{problem} loaded; in RLlib, record with {RECORD_WITH}.")
        if isinstance(first, np.ndarray | list):
            values = self.lists()
        elif isinstance(first, str) and VECTOR.fullmatch(first.strip().lower()):
            values = self.printed_vectors()
        else:
            values, bad = self.scalars()
            self.refuse(bad, self.why_no_number)
        return values.reshape(len(self.cells), -1)

    def is_words(self) -> bool:
        """Whether it has names, such as a frame's, and nothing that is meant as a number."""
        text = replace(self, cells=self.cells.dropna()[:100]).text()
        return not (text.str.contains(r"^\W*\d|[\[(]") | text.isin([*TRUTH, *MISSING, "inf"])).any()

    def refuse_errors(self) -> None:
        if self.cells.dtype.kind == "O":
            self.refuse(self.text().str.fullmatch(ERROR).to_numpy(bool), "which is a spreadsheet's error; fix it")

    def flags(self) -> np.ndarray:
        self.refuse_errors()
        values, bad = self.scalars()
        if bad.any():
            marks = self.text().map(MARKS).astype(float).to_numpy()
            values, bad = np.where(bad, marks, values), bad & np.isnan(marks)
        bad |= (values != 0) & (values != 1) & ~np.isnan(values)
        self.refuse(bad, "which is no flag; write 0 or 1, or true or false")
        return values.astype(np.float32)[:, None]

    def labels(self) -> pd.Series:
        """3 and 3.0 are the same label."""
        self.refuse_errors()
        text = self.cells.astype("string[pyarrow]").fillna("").str.strip()
        return text.str.replace(r"^(-?\d+)[.,]0$", r"\1", regex=True)

    def ids(self) -> np.ndarray:
        """A number that stands for each label: a negative one if the label has no digit."""
        labels = self.labels()
        hashes = pd.util.hash_pandas_object(labels, index=False).to_numpy() >> 11  # What a float64 holds exactly.
        signs = np.where(labels.str.contains(r"\d").to_numpy(bool), 1, -1)
        return np.where(labels.str.lower().isin(MISSING), np.nan, signs * hashes)[:, None]

    def codes(self, vocabulary: dict[str, int]) -> np.ndarray:
        """Each label's number in a vocabulary, which grows by the new ones."""
        positions, labels = pd.factorize(self.labels())
        labels = [unicodedata.normalize("NFC", label) for label in labels]
        codes = [vocabulary.setdefault(label, len(vocabulary)) if label else np.nan for label in labels]
        return np.array(codes, dtype=float)[positions, None]

    def clock_readings(self) -> np.ndarray:
        """[rows, 2], with the month first and the day first. Infinite for what has digits and yet is no time."""
        values, bad = self.scalars()
        both = np.repeat(np.where(np.isfinite(values), values, np.nan)[:, None], 2, axis=1)
        if bad.any():
            text = self.text()[bad]
            found = readings(text)
            both[bad] = np.where(np.isnan(found) & text.str.contains(r"\d\D+\d").to_numpy(bool)[:, None], np.inf, found)
        return both

    def scalars(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's number, and whether it holds something else."""
        if self.cells.dtype.kind in "biuf":
            return self.cells.to_numpy(float, na_value=np.nan), np.zeros(len(self.cells), dtype=bool)
        if self.cells.dtype.kind == "m":
            return self.cells.dt.total_seconds().to_numpy(), np.zeros(len(self.cells), dtype=bool)
        text = self.text()
        if text.str.endswith(")").any():
            text = text.str.replace(WRAPPED, r"\1", regex=True)
        text = text.replace(TRUTH | NUMPY_TRUTH)
        if self.decimal_comma:  # A point in typed text then groups thousands, if anything, so it must not parse.
            typed = np.array([isinstance(cell, str) for cell in self.cells.to_numpy()])
            text = text.mask(typed, text.str.replace(".", "?").str.replace(",", "."))
        return parse(pa.array(text))

    def why_no_number(self, cell: str) -> str:
        if re.fullmatch(r"[-+]?\d+([\s.,']\d+)+([eE][-+]?\d+)?", cell.strip()):
            mark, other = ("comma", "point") if self.decimal_comma else ("point", "comma")
            return f"which is no number with a decimal {mark}; remove thousands separators, or give --decimal {other}"
        return "which is not a number; fix that cell, or remove the row if it is no step"

    def lists(self) -> np.ndarray:
        """Parquet's and JSON's list cells."""
        try:
            lists = pa.array(self.cells, from_pandas=True)
            if pa.types.is_string(lists.type.value_type):
                lists = lists.cast(pa.list_(pa.float64()))
        except pa.ArrowException:
            sound = [isinstance(cell, list) and {*map(type, cell)} <= {int, float, bool} for cell in self.cells]
            self.refuse(~np.array(sound), "which is not a list of numbers; write it as [0.5, 1.5]")
            lists = pa.array([list(map(float, cell)) for cell in self.cells])
        values = pc.list_flatten(lists)
        self.refuse(np.array([pa.types.is_nested(values.type)]), "which is a nested list; flatten it")
        return self.stack(lists, values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def printed_vectors(self) -> np.ndarray:
        text = self.text()

        def refuse(bad: pd.Series, problem: str) -> None:
            self.refuse(bad.to_numpy(bool), problem)

        refuse(text.str.contains("...", regex=False), "which was shortened in printing; log it with .tolist()")
        refuse(text.str.contains(r"[\[(]") & ~text.str.endswith(("]", ")")), "which is cut off; fix or remove that row")
        refuse(text.str.contains(r"^\([^,]*\)$"), "which is no vector; write it as [1.5] or -1.5")
        if self.decimal_comma:
            unclear = text.str.contains(r"\d,\d") & ~text.str.contains(".", regex=False)
            refuse(unclear, "whose commas may be decimal marks; write vectors as [0.5, 1.5]")
        inner = text.str.strip("[]")
        if inner.str.contains(r"[\[(]").any():
            inner = inner.str.replace(WRAPPING, " ", regex=True)
        inner = inner.str.strip(" ,\n\t")
        for separator in ";", r"\s+":  # Where a cell has no commas, semicolons part its values, or else spaces.
            if not (commas := inner.str.contains(",", regex=False)).all():
                inner = inner.where(commas, inner.str.replace(separator, ",", regex=True))
        lists = pc.split_pattern(pa.array(inner.mask(text.isin(MISSING))), ",")
        values, bad = parse(pc.utf8_trim_whitespace(pc.list_flatten(lists)))
        rows = np.asarray(pc.list_parent_indices(lists))[bad]
        self.refuse(np.isin(np.arange(len(text)), rows), "which is not a list of numbers; write it as [0.5, 1.5]")
        return self.stack(lists, values)

    def stack(self, lists: pa.Array, values: np.ndarray) -> np.ndarray:
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        width = max(1, lengths[(lengths > 0).argmax()])
        self.refuse((lengths > 0) & (lengths != width), f"where the rows above hold {width} values; give each as many")
        stacked = np.full((len(lengths), width), np.nan)
        stacked[lengths > 0] = values.reshape(-1, width)
        return stacked


def parse(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in lower-case text, and where it is neither a number nor a missing value."""
    valid = pc.match_substring_regex(text, NUMBER)
    values = pc.if_else(valid, text, None).cast(pa.float64()).fill_null(np.nan)
    missing = pc.is_in(text, pa.array(MISSING, text.type))
    return np.array(values), ~np.asarray(pc.or_(valid, missing))
