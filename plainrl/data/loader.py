"""The wide loader: arrays under any of the usual names, in groups or not, or Minari data, as a Dataset."""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.data.archive import is_archive, open_archive
from plainrl.data.dataset import EXTRA_KEYS, KEYS, TEXTS, Arrays, Dataset, as_float32
from plainrl.data.episode_indices import Headers, marked_starts
from plainrl.data.minari import read_minari
from plainrl.data.names import check_count, check_text
from plainrl.data.npz import is_checked
from plainrl.data.pictures import ViewReader
from plainrl.data.transitions import build_dataset, late_rewards
from plainrl.envs.spaces import action_limits, leaves, numeric_parts
from plainrl.envs.views import has_view
from plainrl.errors import UsageError, check_memory, require, say, warn
from plainrl.flags import command

Reader = Callable[[Path | str, Headers, Any], Arrays]


def load_dataset(
    source: str | Path | Mapping[str, Any], settings: Mapping[str, Any] | None = None, env: Any = None
) -> Dataset:
    """Load a file, a Minari dataset or a dict of arrays, and print what it holds.

    `settings` are a script's or a stored run's, or some of them.
    `env` has the spaces.obs_parts, time_limit and action_space to fit.
    """
    settings, recorded = settings or {}, None
    parts = env.spaces.obs_parts if env else None
    view = ViewReader(settings, parts) if has_view(settings) else None
    read = partial(view.read, read_arrays) if view else read_arrays
    if isinstance(source, Mapping):
        arrays = read_mapping(source, read)
    elif os.path.isfile(source := os.path.expanduser(source)):
        arrays = read_file(Path(source), read)
    else:
        arrays, recorded = read_minari(source)
        arrays = read_mapping(arrays, read) if view else arrays
        parts = parts or numeric_parts(recorded.observation_space)
    if view and view.albums:  # The checks would see only the frames' numbers.
        arrays.pop("path", None)
    limit = settings.get("time_limit") or (env.time_limit if env else None)
    ask = not (settings.get("resume") or "data_checksum" in settings)
    data = build_dataset(arrays, view.stored if view else parts, limit, settings.get("episode_ends", "auto"), ask)
    if (acts := env or recorded) is not None:
        data.action_space, data.discrete = acts.action_space, not isinstance(acts.action_space, gym.spaces.Box)
        found, wanted = data.action.shape[1], len(action_limits(acts.action_space)[0])
        require(found == wanted, f"the data has {found} action values and the environment {wanted}; check --env-id.")
    if recorded is not None and "ref_max_score" in (notes := recorded.storage.metadata) and not settings.get("env_id"):
        data.reference_returns = (notes["ref_min_score"], notes["ref_max_score"])
    return view.finish(data) if view else data


def try_convert(source: Path | str) -> str:
    return f"For other formats, run: {command('convert', source, 'converted.npz')}" if isinstance(source, Path) else ""


def read_arrays(source: Path | str, headers: Headers, file: Any) -> Arrays:
    """Choose among some arrays by their names, shapes and types, and only then read them."""
    root_of = {name: re.split(r"/(?![^(]*\))", name)[0] for name in headers}  # The slash of "Done (0/1)" is no group's.
    roots = sorted(set(root_of.values()))
    usual = {root: re.sub(r"\s*\(.*", "", root).strip().lower().replace(" ", "_") for root in roots}
    chosen = {role: next((name for name in names if name in usual.values()), None) for role, names in KEYS.items()}
    other_layout = {"traj_lengths", "valids"} & set(roots)  # DPPO and OGBench mean other things by the usual names.
    if other_layout or not (chosen["obs"] and chosen["action"] and chosen["reward"]):
        found = ", ".join(roots[:20]) + (", ..." if len(roots) > 20 else "") or "no arrays"
        wanted = "observations (or states), actions, rewards and end flags such as terminals and timeouts"
        raise UsageError(f"{source} holds {found}; wanted are {wanted}, in raw units. {try_convert(source)}")
    rows = next(shape for name, (shape, _) in headers.items() if usual[root_of[name]] == chosen["action"]) or (0,)
    starts, marks = marked_starts(source, headers, file.__getitem__, rows[0])
    used = [root for root in roots if usual[root] in (*chosen.values(), *EXTRA_KEYS) and root not in marks]
    used = [root for root in used if usual[root] == root or usual[root] not in roots]
    require(len(used) == len({usual[root] for root in used}), f"{source} has one name twice among {used}; rename one.")
    texts = [name for name in TEXTS if name in headers and headers[name][1].kind in "US"]
    for name in texts:
        check_text(f"{name} in {source}", headers[name][0], headers[name][1].itemsize)
    if unused := [root for root in roots if root not in (*used, *texts, *marks, "version")]:
        hint = ". bcq_discrete.py obeys a mask with --action-mask." * ("action_mask" in unused)
        say(f"Not using these arrays: {', '.join(unused)}{hint}")
    per_step = [name for name in unused if name in headers and headers[name][0] in (rows[:1], (rows[0], 1))]
    headers = {name: header for name, header in headers.items() if root_of[name] in used}
    for name, (shape, dtype) in headers.items():
        require(dtype.kind in "biuf", f"{name} in {source} holds {dtype} values; save it as an array of numbers.")
        check_count(math.prod(shape[1:]), f"a row of {name} in {source}")
        like_pictures = len(shape) > 2 + (dtype.itemsize > 1) and math.prod(shape[1:]) >= 25
        if usual[root_of[name]] == chosen["obs"] and like_pictures:
            warn(f"{name} looks like pictures; add --cnn in bcq_discrete.py, or convert with --image-encoder.")
        if usual.get(name) == chosen["reward"]:
            problem = f"{name} has shape {shape}; give it one number per row"
            require(math.prod(shape[1:]) == 1, f"{problem}. {try_convert(source)}")
    size = sum(math.prod(shape) * max(8, dtype.itemsize) for shape, dtype in headers.values())
    check_memory(size, "cpu", f"loading {source}", "train on a part of it")
    arrays = {name.replace(root_of[name], usual[root_of[name]], 1): as_float32(name, file[name]) for name in headers}
    arrays |= {} if starts is None else {"episode_starts": starts}
    arrays["unused"] = np.array([name for name in per_step if usual[name] not in KEYS["done"]], str)
    return arrays | late_rewards(roots) | {name: np.asarray(file[name]).astype(str) for name in texts}


def read_file(path: Path, read: Reader = read_arrays) -> Arrays:
    """The arrays of an NPZ or HDF5 file that have a known name. Their sizes are checked first; nothing is unpickled."""
    require(is_archive(path), f"{path} is neither NPZ nor HDF5. {try_convert(path)}")
    with open_archive(path) as archive:
        arrays = read(path, archive.headers(), archive.file)
    return arrays if is_checked(path) else arrays | {"path": np.array(str(path))}


def read_mapping(data: Mapping[str, Any], read: Reader = read_arrays) -> Arrays:
    arrays = {}
    for name, values in leaves(data, "").items():
        try:
            arrays[name[1:]] = np.asarray(values)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{name[1:]} in data= is no array ({error}); give one with a row per step.") from error
    return read("data=", {name: (array.shape, array.dtype) for name, array in arrays.items()}, arrays)
