"""Small logs for the tests of the loader."""

import h5py
import numpy as np

from plainrl.data.loader import load_dataset
from plainrl.envs.making import open_env


def save(arrays, suffix=".npz"):
    if suffix == ".npz":
        np.savez("data.npz", **arrays)
    else:
        with h5py.File("data.h5", "w") as file:
            file.update(arrays)
    return f"data{suffix}"


def load(arrays, suffix=".npz", env_id=None, **settings):
    return load_dataset(save(arrays, suffix), settings, open_env(env_id) if env_id else None)


def column(*values):
    return np.array(values, "f")[:, None]


def log(lengths, **flags):
    """Rows 0, 1, 2, ... whose named flags are set on the last row of the episodes that they list."""
    rows, ends = sum(lengths), np.cumsum(lengths) - 1
    arrays = {"observations": column(*range(rows)), "actions": np.zeros((rows, 1)), "rewards": np.ones(rows)}
    return arrays | {name: np.isin(np.arange(rows), ends[episodes]) for name, episodes in flags.items()}
