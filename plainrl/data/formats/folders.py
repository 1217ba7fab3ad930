"""Which of a folder's files are the recordings."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plainrl.data.formats import ros, zarr_store
from plainrl.data.lazy_arrays import ARCHIVE_SUFFIXES, open_shelf
from plainrl.data.names import format_suffix, natural_order, unnumbered
from plainrl.data.tables.columns import shorten
from plainrl.errors import UsageError, require, say

# Where a folder has files of an earlier kind, those of a later one are taken for notes.
TABLE_KINDS = ((".csv", ".tsv", ".tab", ".xlsx", ".parquet", ".pq"), (".jsonl", ".ndjson"), (".txt",), (".json",))
UNREAD = {  # By the ending of a file's name.
    r"(tfrecords?|array_record)(-\d+-of-\d+)?": (
        "RLDS, or another of TensorFlow's datasets",
        "tfds.builder_from_directory(FOLDER).as_dataset(split='train'), save each episode's steps with numpy.savez, "
        "as observation, action, reward and is_terminal, and convert the folder of those files",
    ),
    "safetensors": ("safetensors", "safetensors.numpy.load_file, and save the arrays with numpy.savez"),
    "arrow|feather": ("Arrow", "pyarrow or Hugging Face's datasets, and save it as Parquet"),
    "xls|ods": ("a spreadsheet other than xlsx", "a spreadsheet program, and save it as xlsx or CSV"),
    "db|sqlite3?": ("a database", "pandas.read_sql, and save the table with to_parquet"),
    "ulg": ("a PX4 log", "pyulog's ulog2csv, and convert the folder of tables with --rate"),
    "mf4|mdf|tdms": ("a measurement file", "asammdf or npTDMS, and export the channels as CSV"),
}
CONVERTED = {"observations", "actions", "rewards", "next_observations", "terminations", "truncations"}


def visible(folder: Path) -> list[Path]:
    """In natural order, without hidden files and Excel's lock files."""
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "~$"))]
    return sorted(entries, key=lambda path: natural_order(path.name))


def tables_among(paths: Iterable[Path], kinds: int = len(TABLE_KINDS)) -> list[Path]:
    files = [path for path in paths if path.is_file()]
    return next(
        filter(None, ([path for path in files if format_suffix(path) in kind] for kind in TABLE_KINDS[:kinds])), []
    )


def has_arrays(paths: Iterable[Path]) -> bool:
    return any(path.suffix.lower() in (*ARCHIVE_SUFFIXES, ".npy") for path in paths)


def array_names(path: Path) -> set[str]:
    with open_shelf(path) as shelf:
        return set(shelf)


def is_output(path: Path) -> bool:
    with suppress(UsageError):
        return array_names(path) >= CONVERTED
    return False


def refuse_known_formats(source: Path, files: Iterable[Path]) -> None:
    for path in files:
        for pattern, (kind, way_on) in UNREAD.items():
            known = re.search(rf"(?i)\.({pattern})$", path.name)
            require(not known, f"{source} is {kind}, which convert does not read. Load it with {way_on}.")


def recordings_in(folder: Path, out: Path | None = None) -> list[Path]:
    """Its tables, files of arrays, Zarr stores or episodes' folders, whichever are the most; and never `out`."""
    entries = [path for path in visible(folder) if out is None or path.resolve() != out.resolve()]
    archives = [path for path in entries if path.is_file() and path.suffix.lower() in ARCHIVE_SUFFIXES]
    stores = [path for path in entries if path.is_dir() or path.suffix.lower() == ".zip"]
    inner = {path: visible(path) for path in entries if path.is_dir()}
    episodes = [path for path, own in inner.items() if has_arrays(own)]
    tables, nested = tables_among(entries, 2), [path for own in inner.values() for path in tables_among(own, 2)]
    series = Counter(unnumbered(path.name) for path in archives)
    if tables_among(entries, 3) or episodes or max(series.values(), default=0) > 1:  # Leave earlier outputs alone.
        lone = [path for path in archives if path.suffix == ".npz" and series[unnumbered(path.name)] == 1]
        outputs = {path for path in lone if is_output(path)}
        archives = [path for path in archives if path not in outputs]
    stores = [*filter(zarr_store.matches, stores)]
    bags = [*filter(ros.matches, entries)]
    found = max(tables, archives, episodes, stores, bags, [] if tables else nested, key=len)
    if not found and any(
        path.suffix.lower() == ".npy" for path in entries
    ):  # One episode, as a .npy file for each array.
        return [folder]
    if not found and len(inner) == 1 and not tables_among(entries, 3):  # RLlib writes OUTPUT/ENV/RUN/*.parquet.
        ((only, own),) = inner.items()
        if any(path.is_dir() and not path.is_symlink() for path in own):
            return [only]
    if not found:
        refuse_known_formats(folder, [*entries, *(path for own in inner.values() for path in own)])
    found = found or tables_among(entries)
    require(found, f"{folder} holds no tables or arrays, and is no Minari or LeRobot dataset; name another folder.")
    say(f"Reading {folder}: {shorten([str(path.relative_to(folder)) for path in found])}")
    read = {path.relative_to(folder).parts[0] for path in found}
    if others := [path.name for path in entries if path.name not in read]:
        say(f"Not reading: {shorten(others)}")
    return found


def refuse_recording(out: Path, sources: list[Path], overwrite: bool) -> None:
    """Refuse an OUT that is one of the recordings, as the last word of `convert episodes/*.npz` is."""
    if not out.is_file():
        return
    beside = [path for source in sources if source.is_dir() and source.samefile(out.parent) for path in visible(source)]
    others = [path for path in (*sources, *beside) if path.is_file() and not path.samefile(out)]
    others = [path for path in others if format_suffix(path) == format_suffix(out)]
    alike = any(unnumbered(str(path.absolute())) == unnumbered(str(out.absolute())) for path in others)
    if others and not alike:
        alike = out.suffix.lower() != ".npz"
        with suppress(UsageError):
            names = array_names(out)
            maybe_an_output = names >= CONVERTED and (overwrite or len(others) == 1)
            alike |= not maybe_an_output and any(
                len(names & array_names(path)) > len(names) / 2 for path in others[-2:]
            )
    problem = f"OUT is {out}, which looks like one of the recordings and would be lost"
    require(not alike, f"{problem}; end the command with another name, such as data.npz.")
