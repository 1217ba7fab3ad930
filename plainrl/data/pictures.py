"""Loading for --cnn, --obs-keys, --frame-stack and --action-mask.

While the episodes are being found, a frame is only its number in an album, so that pictures never become floats.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.data.archive import npy_header
from plainrl.data.dataset import KEYS, Arrays, Dataset, as_float32
from plainrl.data.episode_indices import Headers
from plainrl.envs.spaces import Part, action_limits
from plainrl.envs.views import parts_seen
from plainrl.errors import UsageError, check_memory, require, say


class ViewReader:
    """Stands before the loader: drops unwanted members, numbers the frames, and makes the mask a member."""

    def __init__(self, settings: Mapping[str, Any], parts: list[Part] | None) -> None:
        self.settings = {**settings, "sorted_members": True}
        self.parts = parts or []
        self.masked = bool(settings.get("action_mask"))
        self.stored: list[Part] = []  # The parts of what `read` returns.
        self.albums: list[np.ndarray] = []  # For each picture, its frames as [frames, size].

    def read(self, read: Callable[..., Arrays], source: Any, headers: Headers, file: Any) -> Arrays:
        roots, headers = {name.split("/")[0].lower(): name.split("/")[0] for name in headers}, dict(headers)
        now, then = (next((roots[name] for name in KEYS[role] if name in roots), "") for role in ("obs", "next_obs"))
        members = {name: headers.pop(name) for name in list(headers) if name.split("/")[0] in (now, then)}
        masks = [roots[name] for name in ("action_mask", "next_action_mask") if name in roots and self.masked]
        require(now, f"{source} holds no observations; name them observations, obs or states.")
        require("action_mask" in roots or not self.masked, f"{source} has no action_mask; add it, or drop the flag.")
        spaces = {
            "obs" + name[len(now) :]: gym.spaces.Box(0, 1, shape[1:], np.uint8 if dtype in ("u1", "?") else np.float32)
            for name, (shape, dtype) in members.items()
            if name.split("/")[0] == now and dtype.kind in "biuf"
        }
        own, choices = not self.parts, math.prod(headers[masks[0]][0][1:]) if masks else 0
        self.parts = self.parts or parts_seen(spaces, self.settings, choices)
        new, self.knows_next_mask = dict[str, Any](), not then or len(masks) == 2
        sizes = [part["size"] // part.get("frames", 1) for part in self.parts]
        width = sum(sizes[: len(sizes) - self.masked])
        joined = not self.settings.get("cnn") and "obs" in spaces and spaces["obs"].shape == (width,)
        for part, size in zip(self.parts, sizes, strict=True):
            key = "obs/~mask" if part["key"] == "action_mask" else part["key"]
            names = [root + key[3:] for root in (now, then) if root]
            if part["key"] == "action_mask":  # The following row's, where no next mask is given.
                arrays = [np.asarray(file[name]) for name in masks if headers.pop(name)]
                arrays += [np.roll(arrays[0], -1, axis=0)]
            elif joined and key != "obs":  # All members lie in one array.
                start = sum(sizes[: len(self.stored)])
                arrays = [np.asarray(file[root])[:, start : start + size] for root in (now, then) if root]
            elif missing := [name for name in names if name not in members]:
                remedy = "save each member as an array of its own, or check --obs-keys"
                raise UsageError(f"{source} lacks {missing[0]} and holds {', '.join(members)}; {remedy}.")
            elif "shape" in part:
                shape, found = tuple(part["shape"]["frames" in part :]), {members[name][0] for name in names}
                fits = len(found) == 1 and min(found)[1:] in (shape, (size,))
                require(fits, f"{' and '.join(names)} must be [rows, *{shape}], not {sorted(found)}; mend the data.")
                album, arrays = numbered_frames(file, names, min(found)[0], size, part["dtype"])
                peak = float(album.max())
                part |= {"high": peak or 1.0} if own else {}
                problem = f"{names[0]} reaches {peak:g}, and the environment's pictures only {part['high']:g}"
                require(peak <= 2 * part["high"], f"{problem}; save them on its scale, or mend the bound of its Box.")
                self.albums, size = [*self.albums, album], 1
            else:
                arrays = [np.asarray(file[name]) for name in names]
            new |= dict(zip(names, arrays, strict=False))
            self.stored.append(part | {"key": key, "size": size})
        headers |= {name: (array.shape, array.dtype) for name, array in new.items()}
        return read(source, headers, ChainMap(new, file))

    def finish(self, data: Dataset) -> Dataset:
        """Take the mask out of the observations again, and put the frames in the place of their numbers."""
        if self.masked:
            part_masks(data, self.parts[-1]["size"], self.knows_next_mask)
        if self.settings.get("frame_stack", 1) > 1:
            require(data.returns is not None, "--frame-stack needs rows in time order, not shuffled; use 1.")
        if self.albums:
            fill_in(data, self.albums)
        data.obs_parts = self.parts
        return data


def blocks_of(file: Any, name: str, size: int, dtype: Any) -> Iterator[np.ndarray]:
    """An array as [rows, size], a few megabytes at a time."""
    rows = max(1, 2**22 // size)
    with file.zip.open(f"{name}.npy") if hasattr(file, "zip") else nullcontext() as member:
        if member and not (header := npy_header(member))[1]:  # NumPy would read all of it at once.
            raw = iter(partial(member.read, rows * size * header[2].itemsize), b"")
            blocks: Iterator[np.ndarray] = (np.frombuffer(content, header[2]) for content in raw)
        else:
            array = file[name]
            blocks = (np.asarray(array[start : start + rows]) for start in range(0, len(array), rows))
        for block in blocks:
            cast = as_float32(name, block) if dtype == np.float32 else block.astype(dtype, copy=False)
            same = cast is block or dtype == np.float32 or (cast == block).all()
            require(same, f"{name} holds other values than the environment's bytes; save the pictures unscaled.")
            yield cast.reshape(-1, size)


def numbered_frames(file: Any, names: list[str], rows: int, size: int, kind: str) -> tuple[np.ndarray, list[Any]]:
    """The frames of a picture, and each row's number among them. Blank frames have the number 0.

    A next frame that the following row shows is not kept again, so a log in time order holds each frame once.
    """
    dtype = np.dtype(np.float32 if kind == "float32" else np.uint8)
    check_memory(rows * size * dtype.itemsize, "cpu", f"loading {names[0]}", "train on a part of it")
    require(rows < 2**23, f"{names[0]} has {rows:,} frames; train on up to 8 million.")  # Numbers must fit float32.
    used = rows + 2
    album, start = np.zeros((used + rows // 8, size), dtype), 1  # Room for episodes' last frames: growing may copy.
    for block in blocks_of(file, names[0], size, dtype):
        album[start : (start := start + len(block))] = block
    numbers = np.arange(used) * album[:used].any(1)
    following, start = numbers[2:].copy(), 0
    for block in blocks_of(file, names[1], size, dtype) if names[1:] else ():
        new = np.flatnonzero((block != album[2 + start : 2 + start + len(block)]).any(1))
        following[start + new], start = (used + np.arange(len(new))) * block[new].any(1), start + len(block)
        album.resize((max(len(album), used + len(new)), size), refcheck=False)
        album[used : (used := used + len(new))] = block[new]
    return album[:used], [numbers[1:-1], following]


def part_masks(data: Dataset, choices: int, knows_next: bool) -> None:
    """Check the masks, which are the observations' last columns, and move them to `data.masks`."""
    first = action_limits(data.action_space)[0][0] if data.action_space else 0
    mask, following = data.obs[:, -choices:], data.next_obs[:, -choices:]
    taken = (first + np.arange(choices) == data.action[:, :1]) & (mask == 1)
    problems = {
        "is neither 0 nor 1": ((mask != 0) & (mask != 1)).any(1),
        "allows no action": ~mask.any(1),
        "forbids the logged action": ~taken.any(1),
        "allows no next action": ~following.any(1) & ~data.terminated,
    }
    for problem, rows in problems.items():
        require(not rows.any(), f"the action_mask {problem} in row {rows.argmax()}; mend it. 1 marks a legal action.")
    if not knows_next and not data.terminated.all():
        keep = ~data.truncated
        require(data.returns is not None and keep.any(), "no row follows on from another; add a next_action_mask.")
        say(f"Without a next_action_mask, leaving out the last rows of the {(~keep).sum():,} cut-off episodes.")
        data.truncated = np.roll(data.truncated, -1) & ~data.terminated
        for name in "obs", "action", "reward", "next_obs", "terminated", "truncated":
            setattr(data, name, getattr(data, name)[keep])
    data.masks = data.obs[:, -choices:] == 1, data.next_obs[:, -choices:] == 1
    data.obs, data.next_obs = data.obs[:, :-choices], data.next_obs[:, :-choices]


def fill_in(data: Dataset, albums: list[np.ndarray]) -> None:
    """Unless an episode before the last was cut off, obs and next_obs become two views of one array."""
    count, numbers = len(albums), np.concatenate([data.obs, data.next_obs])[:, len(albums) :]
    in_bytes = all(album.dtype == np.uint8 for album in albums) and (numbers == numbers.round().clip(0, 255)).all()
    dtype, width = np.dtype(np.uint8 if in_bytes else np.float32), sum(album.shape[1] for album in albums)

    def filled(obs: np.ndarray) -> np.ndarray:
        shape = len(obs), width + numbers.shape[1]
        check_memory(math.prod(shape) * dtype.itemsize, "cpu", "the pictures", "train on a part of them")
        rows = np.empty(shape, dtype)
        for start in range(0, len(obs), 1024):
            some = obs[start : start + 1024]
            pictures = [album[some[:, index].astype(int)] for index, album in enumerate(albums)]
            rows[start : start + 1024] = np.concatenate([*pictures, some[:, count:].astype(dtype)], axis=1)
        return rows

    if ((data.next_obs[:-1] == data.obs[1:]).all(1) | data.terminated[:-1]).all():  # Nothing follows a terminal.
        order = np.concatenate([data.obs, data.next_obs[-1:]])
        if order.shape[1] == 1 and (order[:-1, 0] == np.arange(1, len(order)) * albums[0][1 : len(order)].any(1)).all():
            albums[0][len(order)] = albums[0][int(order[-1, 0])]  # The album holds these very rows, but for the last.
            rows = albums[0][1 : len(order) + 1]
        else:
            rows = filled(order)
        data.obs, data.next_obs = rows[:-1], rows[1:]
    else:
        data.obs, data.next_obs = filled(data.obs), filled(data.next_obs)
    data.about.pop("obs_names", None)
