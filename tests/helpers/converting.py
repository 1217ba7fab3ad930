"""Random episodes and helpers that the tests of the convert tool share."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from plainrl import UsageError, cli
from plainrl.data.convert import Args, convert
from plainrl.errors import exit_codes

NAMES = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


def random_episodes(seed, discrete=False):
    """Transitions in time order under the output's names, in 3 to 13 episodes that end in either way."""
    rng = np.random.default_rng(seed)
    obs_dim, act_dim = rng.integers(1, 13), rng.integers(1, 4)
    episodes = []
    for number in range(rng.integers(3, 14)):
        steps = rng.integers(3, 9)
        obs, last = rng.normal(size=(steps + 1, obs_dim)).astype(np.float32), np.arange(steps) == steps - 1
        action = rng.integers(3, size=steps) if discrete else rng.normal(size=(steps, act_dim)).astype(np.float32)
        fails = number == 0 or (number > 1 and rng.random() < 0.5)
        episodes.append(
            (obs[:-1], action, rng.normal(size=steps).astype("f4"), obs[1:], last & fails, last & (not fails))
        )
    return {name: np.concatenate(parts) for name, parts in zip(NAMES, zip(*episodes, strict=True), strict=True)}


def ends(truth):
    return truth["terminations"] | truth["truncations"]


def split(truth):
    cuts = np.flatnonzero(ends(truth))[:-1] + 1
    pieces = [np.split(values, cuts) for values in truth.values()]
    return [dict(zip(truth, episode, strict=True)) for episode in zip(*pieces, strict=True)]


def all_cut(truth):
    return truth | {"terminations": np.zeros_like(ends(truth)), "truncations": ends(truth)}


def without_final_observations(truth):
    """What is left of the transitions when the file stores no next observations."""
    cut = truth["truncations"] & ~truth["terminations"]
    cut[-1] = not truth["terminations"][-1]
    kept = truth | {"truncations": np.roll(cut, -1) & ~truth["terminations"]}
    kept["next_observations"] = np.where(
        truth["terminations"][:, None], truth["observations"], truth["next_observations"]
    )
    return {name: values[~cut] for name, values in kept.items()}


def assert_same(found, truth, tolerance=0.0):
    for name in NAMES:
        assert found[name].shape == truth[name].shape, name
        np.testing.assert_allclose(found[name].astype(float), truth[name].astype(float), 0, tolerance, err_msg=name)


def write_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def run(source, folder=None, **flags):
    """Convert, and return the arrays that were written."""
    out = (folder or source.parent) / "converted.npz"
    convert(Args(str(source), out, overwrite=True, **flags))
    with np.load(out) as file:
        return dict(file)


def refusal(source, **flags):
    """The message that refuses a source. Nothing may have been written."""
    out = source.parent / "refused.npz"
    with pytest.raises(UsageError) as error:
        convert(Args(str(source), out, **flags))
    assert not out.exists()
    return str(error.value)


def plainrl(*words):
    """Run a command in this process. Gives its exit code, or None if it succeeds."""
    try:
        with exit_codes():
            return cli.run([*map(str, words)])
    except SystemExit as stop:
        return stop.code


def command(*words):
    return plainrl("convert", *words)


def notes(found):
    return json.loads(str(found["plainrl"]))


def real_data(name):
    if not os.environ.get("PLAINRL_TEST_DATA"):
        pytest.skip("PLAINRL_TEST_DATA does not name a folder of real datasets")
    return Path(os.environ["PLAINRL_TEST_DATA"], name)
