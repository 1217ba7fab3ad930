"""A LeRobot dataset's folder, v2 or v3: meta/info.json and the Parquet files under data/. Only cameras need more."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.archive import Arrays, damage_reported
from plainrl.data.cameras.lerobot_frames import camera_item
from plainrl.data.formats import array_steps
from plainrl.data.formats.array_roles import choose_arrays
from plainrl.data.lazy_arrays import Item, Shelf
from plainrl.data.names import natural_order, numbered
from plainrl.data.options import HOLE_FLAGS, SEEING, Options
from plainrl.data.tables.columns import shorten
from plainrl.errors import optional_package, require, say

FLAGS = ("obs", "action", "reward", "terminated", "truncated", "done", "image_encoder", "skip_damaged", *HOLE_FLAGS)
SKIP = "add --skip-damaged to read the episodes that are whole"
COUNTERS = ("frame_index", "index", "task_index", "timestamp")


def matches(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read(folder: Path, options: Options) -> Arrays:
    optional_package("pyarrow", "pyarrow")
    options.allow_only(FLAGS, folder)
    with damage_reported(folder / "meta" / "info.json"):
        info = json.loads((folder / "meta" / "info.json").read_text("utf-8"))
        version, features = info.get("codebase_version"), info.get("features")
        known = str(version).startswith(("v2.", "v3.")) and features
        require(known, f"{folder} is LeRobot {version}; bring it to v2.1 or v3 with LeRobot's own converter.")
        frames, episodes = int(info["total_frames"]), int(info["total_episodes"])
        files = sorted(folder.glob("data/**/[!.]*.parquet"), key=lambda path: natural_order(str(path)))
        counts = {path: row_count(path) for path in files}
        damaged = [path.name for path in files if not counts[path]]
        problem = f"{shorten(damaged)} in {folder} is cut off or damaged"
        require(options.skip_damaged or not damaged, f"{problem}; copy it again, or {SKIP}.")
        files = [path for path in files if counts[path]]
        if options.skip_damaged:
            say(f"Reading {sum(counts.values()):,} of {frames:,} frames. Damaged: {shorten(damaged) or 'no file'}")
            frames = sum(counts.values())
        shelf = {name: item(files, name, feature, frames) for name, feature in features.items()}
    require(files and frames, f"{folder} has no frames under data/; record some, or download the whole dataset.")
    say(f"LeRobot {version}: {episodes:,} episodes at {info.get('fps')} frames a second.")
    episode, frame = (column(files, name, 1)[:, 0] for name in ("episode_index", "frame_index"))
    check_order(folder, episode, frame, frames, len(np.unique(episode)) if options.skip_damaged else episodes)

    shelf = {name: each for name, each in shelf.items() if name not in COUNTERS}
    for name in shelf if options.image_encoder else ():
        shelf[name] = camera_item(folder, info, name, files, episode) or shelf[name]
    actions = ("action",) if "action" in shelf else ("action*",)
    seen = tuple(name for name in shelf if name.startswith("observation"))
    numeric = tuple(name for name in seen if not shelf[name].flaw() or shelf[name].is_camera())
    if not options.obs:
        problem = f"{folder} observes only images or text"
        require(numeric, f"{problem}; choose with --obs from: {', '.join(shelf)}. {SEEING}")
        if left_out := [f"{name} ({features[name]['dtype']})" for name in seen if name not in numeric]:
            say(f"Leaving out: {', '.join(left_out)}" + f". {SEEING}" * (not options.image_encoder))
        shelf = {name: each for name, each in shelf.items() if name in numeric or name not in seen}
    # next.done marks an episode's last frames, however it ended.
    options = replace(options, obs=options.obs or numeric, action=options.action or actions)
    options = replace(options, done=options.done or "none", episode=("episode_index",))
    arrays = array_steps.read([(folder, shelf)], options) | {"stopped": np.array(True)}
    del arrays["unused"]  # Its episodes are known.
    roles = choose_arrays(folder, shelf, options)[0]
    for camera in json.loads(str(arrays["plainrl"]))["image_encoder"]["cameras"] if options.image_encoder else ():
        features[camera["name"]]["names"] = None  # These are its axes'.
        shelf[camera["name"]].shape = (frames, len(range(*camera["columns"])))
    return arrays | {f"{role}_names": joint_names(roles[role], features, shelf) for role in ("obs", "action")}


def row_count(path: Path) -> int:
    """0 for a file that a crash left unfinished."""
    import pyarrow.parquet as pq

    with suppress(ValueError):
        return pq.read_metadata(path).num_rows
    return 0


def item(files: list[Path], name: str, feature: dict[str, Any], frames: int) -> Item:
    width = int(np.prod(feature["shape"]))
    if feature["dtype"].startswith(("float", "int", "uint", "bool")):
        return Item((frames, *feature["shape"]), np.dtype(float), partial(column, files, name, width))
    return Item((frames,), np.dtype(str), lambda: np.array([feature["dtype"]]))


def column(files: list[Path], name: str, width: int) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    parts = []
    for path in files:
        with damage_reported(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
            require(name in file.schema_arrow.names, f"{path} lacks {name}, which meta/info.json lists; copy it again.")
            values = file.read([name], use_threads=False).column(0).combine_chunks()
            rows, values = len(values), getattr(values, "storage", values)
            even = not pa.types.is_nested(values.type) or len(pc.list_value_length(values).unique()) <= 1
            while pa.types.is_nested(values.type):
                values = values.flatten()
            problem = f"{name} in {path} does not have the {width} values in each row that meta/info.json says"
            require(even and len(values) == rows * width, f"{problem}; fix that, or copy both again.")
            parts.append(values.to_numpy(zero_copy_only=False).reshape(rows, width))
    return np.concatenate(parts)


def check_order(folder: Path, episode: np.ndarray, frame: np.ndarray, frames: int, episodes: int) -> None:
    found = f"{folder} holds {len(frame):,} frames in {len(np.unique(episode)):,} episodes"
    problem = f"{found}, and its meta/info.json says {frames:,} in {episodes:,}"
    require((len(frame), len(np.unique(episode))) == (frames, episodes), f"{problem}; copy it again, or {SKIP}.")
    skips = np.append((np.diff(frame) != 1) & (np.diff(episode) == 0), False)
    at = skips.argmax()
    require(not skips.any(), f"episode {episode[at]} of {folder} breaks off after frame {frame[at]}; copy it again.")


def joint_names(chosen: list[str], features: dict[str, Any], shelf: Shelf) -> np.ndarray:
    """The names in info.json. Where a name comes again, as for the joints' speeds, its feature goes before it."""
    found: list[str] = []
    for name in chosen:
        own, width = features[name].get("names"), int(np.prod(shelf[name].shape[1:]))
        if isinstance(own, dict):  # {"motors": [...]}, or each name's position.
            lists = [each for each in own.values() if isinstance(each, list)]
            own = [joint for each in lists for joint in each] if lists else sorted(own, key=own.__getitem__)
        own = [*map(str, own)] if isinstance(own, list) and len(own) == width else numbered(name, width)
        found += [f"{name}.{joint}" for joint in own] if {*own} & {*found} else own
    return np.array(found)
