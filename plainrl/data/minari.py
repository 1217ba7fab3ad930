"""Local Minari datasets, by id or by folder."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from plainrl.data.dataset import Arrays, as_float32
from plainrl.envs.spaces import leaves, numeric_parts
from plainrl.errors import UsageError, check_memory, optional_package, require, say
from plainrl.flags import command


def find_minari(source: str | Path) -> Path | None:
    """The folder that holds the dataset's metadata.json."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    folders = [Path(source, "data"), Path(source), root / source / "data"]
    return next((folder for folder in folders if os.path.isfile(folder / "metadata.json")), None)


@contextmanager
def faults_reported(source: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except ImportError as error:
        raise UsageError(f"cannot read {source} ({error}); run: pip install 'minari[hdf5,arrow]' pillow") from error
    except Exception as error:
        raise UsageError(f"cannot read {source} ({error!r}); if it is damaged, download it again.") from error


def open_minari(source: str) -> Any:
    """Reads no episodes, and runs nothing that the dataset names."""
    if (folder := find_minari(source)) is None:
        remedy = f"check the path, or for a Minari id run: minari download {shlex.quote(source)}"
        if os.path.isdir(source):
            remedy = f"name a file in it, or run: {command('convert', source, 'converted.npz')}"
        raise UsageError(f"'{source}' is not a file or a Minari dataset; {remedy}")
    minari = optional_package("minari", "'minari[hdf5,arrow]' pillow")
    with faults_reported(source):
        metadata = json.loads((folder / "metadata.json").read_text())
        # Without recorded spaces, Minari would run the code that the metadata names in order to find them.
        require({"observation_space", "action_space"} <= set(metadata), f"{source} records no spaces; save it again.")
        return minari.MinariDataset(folder)


def recorded_spec(dataset: Any) -> gym.envs.registration.EnvSpec | None:
    """The environment to evaluate in, as Minari has mended it."""
    return getattr(dataset, "_eval_env_spec", None) or dataset.env_spec


def read_minari(source: str) -> tuple[Arrays, Any]:
    """The episodes as flat arrays, and the dataset itself."""
    dataset = open_minari(source)
    with faults_reported(source):
        flat_actions = isinstance(dataset.action_space, gym.spaces.Box | gym.spaces.Discrete)
        require(flat_actions, f"{source} has {type(dataset.action_space).__name__} actions; use Box or Discrete ones.")
        spaces = leaves(dataset.observation_space)
        sizes = {part["key"]: part["size"] for part in numeric_parts(dataset.observation_space)}
        if words := sorted(spaces.keys() - sizes):
            require(sizes, f"{source} observes only text; record numbers instead.")
            say(f"Leaving out these observations, which are text: {', '.join(words)}")
        size = 24 * dataset.total_steps * sum(sizes.values())
        check_memory(size, "cpu", f"loading {source}", "train on a part of it")
        columns: dict[str, list[np.ndarray]] = {}
        for episode in dataset.iterate_episodes():
            cut = np.array(episode.truncations, dtype=bool)
            cut[-1:] |= episode.terminations[-1:] == 0
            row = {"action": episode.actions, "reward": episode.rewards}
            row |= {"terminated": episode.terminations, "truncated": cut}
            for key, obs in leaves(episode.observations).items():  # An episode of T steps has T + 1 observations.
                row |= {key: obs[:-1], f"next_{key}": obs[1:]} if key in sizes else {}
            for key, values in row.items():
                columns.setdefault(key, []).append(values)
        require(columns, f"{source} holds no episodes; record some first.")
        arrays = {key: np.concatenate(columns.pop(key)) for key in list(columns)}
    arrays = {key: array if array.dtype in ("u1", "?") else as_float32(key, array) for key, array in arrays.items()}
    return arrays | {"discrete_action": np.array(not isinstance(dataset.action_space, gym.spaces.Box))}, dataset
