"""A LeRobot camera's frames, one for each row and in the rows' order: from its videos, or from the Parquet files."""

import io
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.archive import damage_reported
from plainrl.data.lazy_arrays import Item, frame_shape
from plainrl.errors import UsageError, optional_package, require

AGAIN = "copy the whole dataset again"


def camera_item(folder: Path, info: dict[str, Any], name: str, files: list[Path], episode: np.ndarray) -> Item | None:
    """None unless the feature is a grey or RGB camera. `episode` is each row's."""
    feature = info["features"][name]
    shape, notes = frame_shape(tuple(feature["shape"])), (feature.get("video_info") or {}) | (feature.get("info") or {})
    depth = notes.get("is_depth_map") or notes.get("video.is_depth_map")
    if feature["dtype"] not in ("video", "image") or depth or not shape:
        return None

    def stream(leading: int = 1) -> Iterator[np.ndarray]:
        if feature["dtype"] == "image":
            return embedded(files, name, shape)
        return filmed(folder, info, name, episode, shape)

    return Item((len(episode), *shape), np.dtype(np.uint8), lambda: np.stack([*stream()]), stream)


def embedded(files: list[Path], name: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    import pyarrow.parquet as pq

    optional_package("PIL", "pillow")
    from PIL import Image

    for path in files:
        with damage_reported(path), pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            require(name in file.schema_arrow.names, f"{path} lacks {name}, which meta/info.json lists; {AGAIN}.")
            for cell in (cell for batch in file.iter_batches(16, columns=[name]) for cell in batch[0].to_pylist()):
                require(cell and cell["bytes"], f"{path} has rows without a picture in {name}; {AGAIN}.")
                picture = Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "JPEG"))
                problem = f"{name} in {path} has a picture of {picture.height}x{picture.width}, mode {picture.mode}"
                fits = picture.size == shape[1::-1] and picture.mode in ("RGB", "RGBA", "L", "P")
                require(fits, f"{problem}, and not uint8 {shape}; fix meta/info.json, or leave it out with --obs.")
                yield np.asarray(picture.convert("RGB" if shape[2] == 3 else "L")).reshape(shape)


def filmed(
    folder: Path, info: dict[str, Any], name: str, episode: np.ndarray, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    with damage_reported(folder / "meta"):
        spans, fps = list(episode_spans(folder, info, name, episode)), float(info["fps"])
    lengths: dict[Path, int] = {}
    for path, span in spans:
        require(path.is_file(), f"{path} is missing; download the videos too, or leave {name} out with --obs.")
        lengths[path] = max(lengths.get(path, 0), span.stop)
    for path, own in groupby(spans, lambda each: each[0]):
        wanted = np.concatenate([np.array(span) for _, span in own])
        for forwards in np.split(wanted, np.flatnonzero(np.diff(wanted) < 1) + 1):
            yield from decoded(path, set(forwards.tolist()), lengths[path], shape, fps)


def episode_spans(folder: Path, info: dict[str, Any], name: str, episode: np.ndarray) -> Iterator[tuple[Path, range]]:
    """Each episode's video, and its frames there. v2 has a video for each; v3 joins them, and lists their times."""
    import pyarrow.parquet as pq

    listed: dict[int, list[Any]] = {}
    keys = [f"videos/{name}/{key}" for key in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]
    for path in folder.glob("meta/episodes/**/[!.]*.parquet"):
        with damage_reported(path), pq.ParquetFile(path) as file:
            rows = file.read(["episode_index", *keys]).to_pylist()
            listed |= {row["episode_index"]: [row[key] for key in keys] for row in rows}
    for number, own in groupby(map(int, episode)):
        steps, start = len(list(own)), 0
        if info["codebase_version"].startswith("v2."):
            place = {"episode_chunk": number // info["chunks_size"], "episode_index": number}
        else:
            require(number in listed, f"{folder / 'meta' / 'episodes'} does not list episode {number}; {AGAIN}.")
            place = dict(zip(("chunk_index", "file_index"), listed[number], strict=False))
            start, stop = (round(time * info["fps"]) for time in listed[number][2:])
            problem = f"episode {number} of {folder} has {steps:,} rows and {stop - start:,} frames of {name}"
            require(start >= 0 and stop - start == steps, f"{problem}, by meta/episodes; {AGAIN}.")
        yield folder / info["video_path"].format(video_key=name, **place), range(start, start + steps)


def decoded(path: Path, wanted: set[int], length: int, shape: tuple[int, ...], fps: float) -> Iterator[np.ndarray]:
    """The frames with these numbers, from a video that must have this length, shape and rate."""
    ffmpeg, count = optional_package("imageio_ffmpeg", "imageio-ffmpeg"), 0
    # Left to itself, ffmpeg hides damage, and repeats or drops frames to keep the rate.
    exactly = {"input_params": ["-xerror"], "output_params": ["-fps_mode", "passthrough"]}
    pixels = {"pix_fmt": "rgb24" if shape[2] == 3 else "gray", "bits_per_pixel": 8 * shape[2]}
    try:
        with closing(ffmpeg.read_frames(str(path.absolute()), **pixels, **exactly)) as video:
            header = next(video)
            found = f"{path} has frames of {header['size'][1]}x{header['size'][0]} at {header['fps']:g} a second"
            fits = tuple(header["size"]) == shape[1::-1] and abs(header["fps"] - fps) < 0.02 * fps
            require(fits, f"{found}, and meta/info.json says {shape[0]}x{shape[1]} at {fps:g}; {AGAIN}.")
            for count, content in enumerate(video, 1):
                if count - 1 in wanted:
                    yield np.frombuffer(content, np.uint8).reshape(shape)
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise UsageError(f"cannot decode {path} ({cause:.200}); if it is cut off or damaged, copy it again.") from error
    problem = f"{path} gives {count:,} frames where its episodes have {length:,}"
    require(count == length, f"{problem}, so it is cut off, damaged or another recording's; copy it again.")
