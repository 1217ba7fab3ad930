"""JSON lines: a step on each line or, as RLlib writes them, a batch of steps with a list for each column."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd

from plainrl.errors import UsageError, require


def column_names(path: Path, text: Callable[[], IO[str]]) -> list[str]:
    """The keys of all lines, since a flag may be written only where it is set."""
    names: dict[str, Any] = {}
    for step in steps(path, text):
        names |= step or {}
    require(names, f"{path} holds no steps; record some, or remove the file.")
    return list(names)


def blocks(
    path: Path, text: Callable[[], IO[str]], names: list[str], size: int, comments: list[int]
) -> Iterator[pd.DataFrame]:
    """Adds the rows that are comments to `comments`."""

    def numbered() -> Iterator[tuple[int, dict[str, Any]]]:
        for row, step in enumerate(steps(path, text), 1):
            if step:
                yield row, step
            elif step is None:
                comments.append(row)

    rows = numbered()
    while block := dict(islice(rows, size)):
        columns = {at: [step.get(name) for step in block.values()] for at, name in enumerate(names)}
        yield pd.DataFrame(columns, index=list(block))


def steps(path: Path, text: Callable[[], IO[str]]) -> Iterator[dict[str, Any] | None]:
    """Each step's values by column: an empty dict for an empty line, and None for a comment."""
    with text() as file:
        first = True
        for number, line in enumerate(file, 1):
            where, content = f"line {number} of {path}", line.strip()
            if not content or content.startswith(("#", "//")):
                yield None if content else {}
                continue
            try:
                whole_file = first and (content.startswith("[") or not content.endswith("}"))  # A list, or indented.
                value, first = json.loads(line + file.read() if whole_file else line), False
                for record in value if whole_file and isinstance(value, list) else [value]:
                    remedy = """write a step as {"obs": [0.5], ...}"""
                    require(isinstance(record, dict), f"{where} is no object; {remedy}.")
                    yield from unbatched(record, where)
            except RecursionError as error:
                raise UsageError(f"{where} is nested too deeply; flatten it.") from error
            except ValueError as error:
                remedy = "write one object per line, or give --encoding if it is not UTF-8"
                raise UsageError(f"{where} is not JSON (the file may be cut off); {remedy}.") from error


def unbatched(record: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    if "policy_batches" in record:
        policies = record["policy_batches"]
        require(len(policies) == 1, f"{where} holds the policies {', '.join(policies)}; save one policy's batches.")
        (record,) = policies.values()
    columns = flattened(record)
    if record.get("type") != "SampleBatch" and not isinstance(record.get("eps_id"), list):
        yield columns
        return
    lists = {name: values for name, values in columns.items() if isinstance(values, list) and name != "seq_lens"}
    counts = ", ".join(f"{name} {len(values)}" for name, values in lists.items())
    require(len({*map(len, lists.values())}) == 1, f"the columns of {where} differ in length ({counts}); fix it.")
    for values in zip(*lists.values(), strict=True):
        yield flattened(columns | dict(zip(lists, values, strict=True)))


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested objects' values, under names such as obs.arm.angle."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
