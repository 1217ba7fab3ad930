"""--image-encoder: put features in the place of a source's frames, and note how they were made."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from plainrl.data.archive import Arrays
from plainrl.data.dataset import KEYS
from plainrl.data.lazy_arrays import Item, Shelf, frame_shape
from plainrl.data.options import Options
from plainrl.errors import require, say

if TYPE_CHECKING:  # It imports torch, which only --image-encoder needs.
    from plainrl.data.cameras.encoder import Encoder


@dataclass
class Cameras:
    """Those of one source. Without --image-encoder there are none, and nothing changes."""

    options: Options
    encoders: dict[tuple[int, ...], Encoder] = field(default_factory=dict)  # By the frames' shape.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # By the camera's name.

    def encoded(self, source: object, shelf: Shelf, names: Sequence[str], leading: int = 1) -> Shelf:
        """The shelf, on which the pictures among these names now load as features."""
        found = {}
        for name in names if self.options.image_encoder else ():
            if name not in shelf or (item := shelf[name]).flaw(leading) != "images":
                continue
            what, shape = f"{name} in {source}", frame_shape(item.shape[leading:])
            require(shape, f"{what} has shape {item.shape}; give a grey or RGB frame a row, or leave it out of --obs.")
            first = self.shapes.setdefault(name, shape)
            require(shape == first, f"{what} has frames of {shape}, and earlier ones are {first}; record all alike.")
            if shape not in self.encoders:
                from plainrl.data.cameras.encoder import Encoder

                self.encoders[shape] = Encoder(str(self.options.image_encoder), shape)
            encoder = self.encoders[shape]
            load, black = partial(features_of, encoder, item, leading, name, what), np.zeros((1, *shape), np.uint8)
            found[name] = Item((*item.shape[:leading], encoder.width), np.dtype("f"), load, blank=encoder(black)[0])
        problem = f"--image-encoder finds no camera in {source} among {', '.join(names)}"
        require(found or not self.options.image_encoder, f"{problem}; name one with --obs, or drop the flag.")
        return shelf | found

    def notes(self, widths: Iterable[tuple[str, int]]) -> Arrays:
        """For the converted file, given the observation's members in order."""
        if not self.shapes:
            return {}
        from plainrl.data.cameras.encoder import checksum, load_network, preprocessing

        name, cameras, start = str(self.options.image_encoder), [], 0
        for member, width in widths:
            if shape := self.shapes.get(member):
                probe = self.encoders[shape].probe
                cameras.append({"name": member, "shape": shape, "columns": [start, start + width], "probe": probe})
                say(f"Camera {member}: frames of {'x'.join(map(str, shape))} as {width:,} features of {name}.")
            start += width
        network, short = load_network(name), Path(name).name if Path(name).is_absolute() else name
        note = {"name": short, "checksum": checksum(network), "preprocessing": preprocessing(network)}
        return {"plainrl": np.array(json.dumps({"image_encoder": note | {"cameras": cameras}}))}


def features_of(encoder: Encoder, item: Item, leading: int, name: str, what: str) -> np.ndarray:
    steps = item.shape[:leading]
    frames = item.stream(leading) if item.stream else item.load().reshape(-1, *item.shape[leading:])
    with tqdm(frames, f"Encoding {name}", math.prod(steps), leave=False, unit="frame", disable=None) as bar:
        return encoder(as_bytes(frame, encoder.shape, what) for frame in bar).reshape(*steps, encoder.width)


def as_bytes(frame: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    """As uint8 [H, W, C]."""
    if frame.dtype != np.uint8:
        top = 255 if frame.dtype.kind in "iu" else 1
        problem = f"{what} has {frame.dtype} values outside 0 to {top}"
        require(frame.min() >= 0 and frame.max() <= top, f"{problem}; save it as uint8, or leave it out of --obs.")
        frame = np.rint(frame * (255 / top)).astype(np.uint8)
    return frame[..., None] if frame.ndim == 2 else frame if frame.shape == shape else frame.transpose(1, 2, 0)


def encode_loaded(source: object, arrays: Arrays, parts: list[dict[str, Any]] | None, options: Options) -> None:
    """In place, for a reader that has loaded its frames whole. `parts` describe the observation, if they are known."""
    obs, later = ([key for key in sorted(arrays) if key.split("/")[0] in KEYS[role]] for role in ("obs", "next_obs"))
    cameras, loaded = Cameras(options), {key: Item.of(arrays[key]) for key in obs + later}
    shelf = cameras.encoded(source, loaded, obs + later)
    arrays |= {key: item.load() for key, item in shelf.items()}
    for part in parts or ():
        part["size"] = shelf[part["key"]].shape[1] if part["key"] in cameras.shapes else part["size"]
    widths = [(part["key"], part["size"]) for part in parts or ()]
    arrays |= cameras.notes(widths or [(key, math.prod(shelf[key].shape[1:])) for key in obs])
