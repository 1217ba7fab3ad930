"""The flags that tell a reader what its file leaves unsaid."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from ..common import flag, require


@dataclass(kw_only=True)
class Options:
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.

    obs: tuple[str, ...] = ()  # Observation columns (or robomimic keys), in order; * and ? are wildcards.
    action: tuple[str, ...] = ()  # Tables: action columns, likewise.
    reward: str | None = None  # Tables: the reward column.
    next_obs: tuple[str, ...] = ()  # Tables: next-observation columns. "none" ignores these, or any column below.
    terminated: str | None = None  # Tables: the flag for a true end of the task.
    truncated: str | None = None  # Tables: the flag for a cut-off, such as a time limit.
    done: str | None = None  # Tables: the flag for an end of either kind.
    episode: tuple[str, ...] = ()  # Tables: the column, or columns, whose value names the episode.
    time: str | None = None  # Tables: the clock or step counter, whose breaks can end episodes.
    max_gap: float | None = None  # Tables: a longer pause ends an episode; in the clock's units, or seconds for dates.
    split_on_empty_rows: bool = False  # Tables: an empty row ends an episode.
    sort: bool = False  # Tables: gather each episode's rows and order them by the clock.
    decimal: Literal["auto", "point", "comma"] = "auto"  # Tables: the decimal mark.
    encoding: str = "utf-8-sig"  # CSV and TSV: the text encoding, such as utf-16 or cp1252.
    sheet: str | None = None  # xlsx: the sheet to read, where several hold data.

    rewards_file: Path | None = None  # OGBench, DPPO, imitation: an NPZ or HDF5 file with `rewards`.
    normalization: Path | None = None  # DPPO: the file with the scaling. Else normalization.npz beside the source.
    unscaled: bool = False  # DPPO: the file is in raw units already.
    split: str | None = None  # robomimic: read only the demos that mask/SPLIT lists.

    def allow_only(self, names: Collection[str], source: object) -> None:
        """Refuse a flag that the source's reader would ignore."""
        for field in fields(Options):
            applies = field.name in (*names, "time_limit") or getattr(self, field.name) == field.default
            require(applies, f"{flag(field.name)} does not apply to the format of {source}; leave it out.")
