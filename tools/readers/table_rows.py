"""Load the chosen columns of some tables as numbers, remembering where each row came from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..common import UsageError, require, say
from .archive import Arrays, damage_reported, first_bytes
from .names import plain
from .options import Options
from .table_cells import Column
from .table_columns import VECTORS, Roles, shorten
from .table_files import Table, open_table

PARSERS = dict.fromkeys((*VECTORS, "reward"), Column.numbers) | {"episode": Column.ids, "time": Column.clock}


@dataclass
class Rows:
    values: Arrays  # By role, [rows, width], with NaN in the holes.
    labels: Roles  # By role, the name of the column that each of its `width` values came from.
    paths: list[Path]
    file: np.ndarray  # Each row's position in `paths`,
    number: np.ndarray  # and its number in that file.

    def where(self, row: int | np.integer) -> str:
        return f"row {self.number[row]} of {self.paths[self.file[row]]}"

    def take(self, chosen: np.ndarray) -> "Rows":
        values = {role: array[chosen] for role, array in self.values.items()}
        return replace(self, values=values, file=self.file[chosen], number=self.number[chosen])

    def refuse_holes(self, *roles: str, problem: str = "is empty or NaN; fill in the value, or remove the row") -> None:
        holes = {role: np.isnan(self.values[role]) for role in roles if role in self.values}
        firsts = [(divmod(found.argmax(), found.shape[1]), role) for role, found in holes.items() if found.any()]
        if firsts:
            (row, column), role = min(firsts, key=lambda first: first[0][0])
            place = f"row {self.number[row]}, column {self.labels[role][column]} of {self.paths[self.file[row]]}"
            raise UsageError(f"{place} {problem}.")


def load_rows(paths: list[Path], options: Options) -> Rows:
    roles: Roles = {}
    pieces: dict[tuple[str, str], list[np.ndarray]] = {}
    files: list[np.ndarray] = []
    numbers: list[np.ndarray] = []
    with tqdm(unit=" rows", unit_scale=True, leave=False, disable=None) as bar:
        for index, path in enumerate(paths):
            first_bytes(path)
            with damage_reported(path):
                table = open_table(path, options)
                if not roles:
                    roles = table.roles
                    announce(table)
                before = len(numbers)
                for number, columns in parse_blocks(path, table, roles):
                    files.append(np.full(len(number), index, dtype=np.int32))
                    numbers.append(number)
                    for key, values in columns.items():
                        pieces.setdefault(key, []).append(values)
                    bar.update(len(number))
            require(len(numbers) > before, f"{path} has no rows below its header; record some, or remove the file.")

    rows = Rows({}, {}, paths, np.concatenate(files), np.concatenate(numbers))
    for role, names in roles.items():
        parts = [join_blocks(rows, name, pieces.pop((role, name))) for name in names]
        rows.values[role] = np.hstack(parts)
        rows.labels[role] = [name for name, part in zip(names, parts, strict=True) for _ in range(part.shape[1])]
    return rows


def announce(table: Table) -> None:
    say("Columns: " + "; ".join(f"{role} = {shorten(names)}" for role, names in table.roles.items()))
    if unused := [name for name in table.names if name and not any(name in names for names in table.roles.values())]:
        say(f"Not used: {shorten(unused)}")


def parse_blocks(
    path: Path, table: Table, roles: Roles
) -> Iterator[tuple[np.ndarray, dict[tuple[str, str], np.ndarray]]]:
    """Each block's row numbers, and its values by role and column. The first table's `roles` set the order."""
    positions = {}
    for role in roles | table.roles:
        wanted, own = roles.get(role, []), table.roles.get(role, [])
        problem = f"{path} has {shorten(own) or 'nothing'} as {role} and the first table {shorten(wanted) or 'nothing'}"
        same = sorted(map(plain, wanted)) == sorted(map(plain, own))
        require(same, f"{problem}; give every table the same columns.")
        for name in wanted:
            twin = name if name in own else next(other for other in own if plain(other) == plain(name))
            positions[role, name] = table.names.index(twin)
    for block in table.blocks:
        columns = {key: Column(path, table.names[at], block[at], table.decimal_comma) for key, at in positions.items()}
        yield block.index.to_numpy(), {key: PARSERS.get(key[0], Column.flags)(cells) for key, cells in columns.items()}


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
