"""Random episodes survive a trip through each library's layout, and damaged files are refused."""

import pickle

import h5py
import numpy as np
import pytest
import torch

from tests.helpers.converting import (
    assert_same,
    random_episodes,
    refusal,
    run,
    split,
)
from tests.helpers.recordings import (
    KINDS,
    d3rlpy2,
    d3rlpy2_tuple,
    dppo,
    imitation,
    ogbench,
    ogbench_compact,
    ogbench_rewards_per_transition,
    robomimic,
    tianshou,
    tianshou_from_data,
    tianshou_vector,
    tianshou_wrapped,
)

# Each writer saves the episodes in a folder, and returns the file, what it should convert to, and the flags it needs.


VARIETIES = [tianshou_wrapped, tianshou_from_data, tianshou_vector, d3rlpy2_tuple]
VARIETIES += [ogbench_rewards_per_transition, ogbench_compact]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("writer", KINDS + VARIETIES)
def test_round_trip(tmp_path, writer, seed):
    path, expected, flags = writer(tmp_path, random_episodes(seed, discrete=seed % 2 and writer is not dppo))
    assert_same(run(path, **flags), expected, tolerance=1e-5 if writer is dppo else 0)


@pytest.mark.parametrize("writer", KINDS)
def test_a_cut_off_or_corrupted_file_is_refused(tmp_path, writer):
    path, _, flags = writer(tmp_path, random_episodes(0))
    whole = path.read_bytes()
    for damaged in b"", whole[:3], whole[: len(whole) // 2], whole[:-30], whole[:60] + bytes(400) + whole[460:]:
        path.write_bytes(damaged)
        assert "copy it again" in refusal(path, **flags)


@pytest.mark.parametrize(
    ("writer", "name", "values", "cause"),
    [
        (tianshou, "last_index", [999], "point outside"),
        (tianshou, "_meta/rew", np.zeros(999), "differ in length"),
        (d3rlpy2, "rewards_1", None, "lacks rewards_1"),
        (d3rlpy2, "actions_1", np.zeros((99, 1)), "episode 1"),
        (robomimic, "data/demo_0/obs", None, "dataset_states_to_obs.py"),
        (robomimic, "data/demo_1/next_obs", None, "unlike the first"),
        (imitation, "indices", [2, 1], "do not fit together"),
        (imitation, "rews", None, "--rewards-file"),
        (dppo, "traj_lengths", [1, 2], "does not add up"),
        (dppo, "rewards", None, "--rewards-file"),
    ],
)
def test_arrays_that_contradict_each_other_are_refused(tmp_path, writer, name, values, cause):
    path, _, _ = writer(tmp_path, random_episodes(0))
    replacement = {} if values is None else {name: values}
    if path.suffix == ".npz":
        with np.load(path) as file:
            kept = {key: file[key] for key in file if key not in (name, "infos")}
        np.savez(path, **kept, **replacement)
    else:
        with h5py.File(path, "a") as file:
            del file[name]
            file.update(replacement)
    assert cause in refusal(path)


def test_dppo_needs_its_scaling(tmp_path):
    path, expected, _ = dppo(tmp_path, random_episodes(0))
    moved = (tmp_path / "normalization.npz").rename(tmp_path / "elsewhere.npz")
    assert "--normalization" in refusal(path)
    assert_same(run(path, normalization=moved), expected, tolerance=1e-5)
    assert np.abs(run(path, unscaled=True)["observations"]).max() <= 1


def test_ogbench_needs_rewards_and_ends_tasks_by_masks(tmp_path):
    truth = random_episodes(0)
    path, _, flags = ogbench(tmp_path, truth)
    assert "OGBench's layout and no rewards" in refusal(path)
    np.savez(flags["rewards_file"], rewards=[1, 2])
    assert "rewards has 2 values" in refusal(path, **flags)
    np.savez(flags["rewards_file"], rewards=truth["rewards"], masks=np.arange(len(truth["rewards"])) != 1)
    assert np.flatnonzero(run(path, **flags)["terminations"]).tolist() == [1]


def test_robomimic_keys_and_splits(tmp_path):
    path, expected, _ = robomimic(tmp_path, random_episodes(0))
    assert_same(run(path, obs=("e*",), split="valid"), split(expected)[1])
    assert "from: camera, eef" in refusal(path, obs=("joint",))
    assert "its splits are: valid" in refusal(path, split="train")


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_never_loaded(tmp_path):
    tripwire = Tripwire(tmp_path / "unpickled")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(tripwire, protocol=0))
    (tmp_path / "a.npz").write_bytes(pickle.dumps(tripwire))
    torch.save(tripwire, tmp_path / "a.pt")
    for name in "a.pkl", "a.npz", "a.pt":
        assert "save HDF5 instead" in refusal(tmp_path / name)
    np.savez(tmp_path / "b.npz", obs=np.array([tripwire]), acts=[0], indices=[])
    assert "pickled objects" in refusal(tmp_path / "b.npz")
    path, _, _ = tianshou(tmp_path, random_episodes(0))
    with h5py.File(path, "a") as file:
        file["_meta/obs"].attrs["__data_type__"] = "pickled_ndarray"
    assert "pickled objects" in refusal(path)
    assert not tripwire.path.exists()
