"""Collected episodes as arrays, as an NPZ file, or as a Minari dataset."""

import io
import re
import shutil
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.data.dataset import Arrays, Dataset
from plainrl.data.loader import load_dataset
from plainrl.data.transitions import build_dataset
from plainrl.envs.flat import FlatEnv
from plainrl.envs.spaces import flatten_obs, leaves
from plainrl.envs.views import is_picture
from plainrl.errors import optional_package, require, say, warn
from plainrl.files import atomic
from plainrl.training.recording import Episode

OUTCOMES = "actions", "rewards", "terminations", "truncations"


def outcomes(episodes: Sequence[Episode]) -> Arrays:
    return {name: np.concatenate([getattr(episode, name) for episode in episodes]) for name in OUTCOMES}


def now_and_next(name: str, episodes: Sequence[Any]) -> Arrays:
    """From each episode's T + 1 rows."""
    return {
        name: np.concatenate([rows[:-1] for rows in episodes]),
        f"next_{name}": np.concatenate([rows[1:] for rows in episodes]),
    }


def without_doubts() -> AbstractContextManager:
    """The loader warns of how a log may have been misrecorded. These episodes are known to be as they were played."""
    return redirect_stderr(io.StringIO())


def flat_dataset(episodes: Sequence[Episode], env: FlatEnv) -> Dataset:
    parts = env.spaces.obs_parts
    rows = [flatten_obs(leaves(episode.observations), parts, len(episode.rewards) + 1) for episode in episodes]
    with without_doubts():
        data = build_dataset(now_and_next("observations", rows) | outcomes(episodes), parts, None, "auto")
    data.discrete = env.spaces.discrete
    return data


def member_arrays(episodes: Sequence[Episode], env: FlatEnv) -> Arrays:
    """With an array for each member, in which pictures keep their shape and type."""
    spaces = leaves(env.env.observation_space)
    members = [leaves(episode.observations) for episode in episodes]
    arrays = outcomes(episodes) | {"discrete_action": np.array(env.spaces.discrete)}
    for part in env.spaces.obs_parts:
        key = part["key"]
        rows = [each[key] for each in members]
        if not is_picture(spaces[key]):
            rows = [flatten_obs({key: each}, [part], len(each)) for each in rows]
        arrays |= now_and_next(f"observations{key.removeprefix('obs')}", rows)
    if episodes[0].masks:
        arrays |= now_and_next("action_mask", [episode.masks for episode in episodes])
    return arrays


def write_members(path: Path | None, episodes: Sequence[Episode], env: FlatEnv) -> Dataset:
    arrays: dict[str, Any] = member_arrays(episodes, env)
    pictures = any(map(is_picture, leaves(env.env.observation_space).values()))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            (np.savez_compressed if pictures else np.savez)(file, **arrays)
    with without_doubts():
        return load_dataset(arrays, {"cnn": pictures})


def minari_folder(dataset_id: str) -> Path:
    """Where the new dataset will lie, which must be free."""
    valid = re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", dataset_id)
    require(valid, f"--minari-id is {dataset_id}; give one such as me/pendulum/mixed-v0.")
    for package in "minari", "h5py", "PIL":
        optional_package(package, "'minari[hdf5,arrow]' pillow")
    from minari.storage import get_dataset_path

    folder = get_dataset_path(dataset_id)
    require(not folder.exists(), f"{folder} already exists; raise the version at the end of --minari-id.")
    return folder


def recordable(env: gym.Env) -> gym.Env:
    """A stand-in with a spec that Minari can write as JSON. Given the spec alone, it would open another environment."""
    stand_in: gym.Env = gym.Env()
    stand_in.observation_space, stand_in.action_space, spec = env.observation_space, env.action_space, env.spec
    if spec is not None and callable(creator := spec.entry_point):
        module, name = getattr(creator, "__module__", ""), getattr(creator, "__qualname__", "")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is creator:
            spec = replace(spec, entry_point=f"{module}:{name}")
    try:
        stand_in.spec = spec if spec and spec.to_json() else None
    except (TypeError, ValueError):
        problem = "the environment's entry point or options cannot be written as text, so the dataset leaves them out"
        warn(f"{problem}. Give --env-id when you train on it.")
    return stand_in


def write_minari(dataset_id: str, episodes: Sequence[Episode], env: gym.Env, about: str) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer

    folder, stand_in = minari_folder(dataset_id), recordable(env)
    buffers = [
        EpisodeBuffer(id=number, infos={}, observations=episode.observations, **outcomes([episode]))
        for number, episode in enumerate(episodes)
    ]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")  # The author, and so on.
            minari.create_dataset_from_buffers(dataset_id, buffers, stand_in, description=about, jpeg_encoding=False)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Half a dataset would pass for a whole one.
        raise
    say(f"Wrote the Minari dataset {dataset_id} in {folder}")
