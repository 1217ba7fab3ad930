"""Random episodes survive a trip through each library's layout, and damaged files are refused."""

import pickle

import h5py
import numpy as np
import pytest
import torch

from tests.helpers.converting import (
    all_cut,
    assert_same,
    ends,
    random_episodes,
    refusal,
    run,
    split,
    without_final_observations,
    write_hdf5,
)

TIANSHOU = {"obs": "observations", "act": "actions", "rew": "rewards", "obs_next": "next_observations"}
TIANSHOU |= {"terminated": "terminations", "truncated": "truncations"}


def ring(truth, size):
    """A ring buffer after all these rows were added, the index of its newest row, and the rows that it still holds."""
    rows = len(truth["rewards"])
    stored = {f"_meta/{key}": np.zeros((size, *truth[n].shape[1:]), truth[n].dtype) for key, n in TIANSHOU.items()}
    for row in range(rows):
        for key, name in TIANSHOU.items():
            stored[f"_meta/{key}"][row % size] = truth[name][row]
    held = {name: values[-size:].copy() for name, values in truth.items()}
    held["truncations"][-1] = not held["terminations"][-1]
    return stored, (rows - 1) % size, held


# Each writer saves the episodes in a folder, and returns the file, what it should convert to, and the flags it needs.


def tianshou(folder, truth, spare=5, drop=()):
    truth = {name: values[:-1] for name, values in truth.items()}  # Stop within an episode.
    rows = len(truth["rewards"])
    stored, newest, held = ring(truth, rows + spare)
    stored = {name: values for name, values in stored.items() if name not in drop} | {"last_index": [newest]}
    path = write_hdf5(folder / "a.hdf5", stored, _size=len(held["rewards"]), _index=rows % (rows + spare))
    return path, held, {}


def tianshou_wrapped(folder, truth):
    path, held, _ = tianshou(folder, truth, spare=-2, drop=["_meta/obs_next"])
    return path, without_final_observations(held), {}


def tianshou_from_data(folder, truth):
    stored, _, held = ring(truth, len(truth["rewards"]))
    return write_hdf5(folder / "a.hdf5", stored | {"last_index": [0]}, _size=len(held["rewards"]), _index=0), held, {}


def tianshou_vector(folder, truth):
    size = len(truth["rewards"]) - 3
    rings = [ring({name: values[:stop] for name, values in truth.items()}, size) for stop in (4, -1, -3)]
    stored, held = ({key: np.concatenate([r[part][key] for r in rings]) for key in rings[0][part]} for part in (0, 2))
    offsets = size * np.arange(3)
    stored |= {"_offset": offsets, "_lengths": [len(r[2]["rewards"]) for r in rings]}
    return write_hdf5(folder / "a.hdf5", stored | {"last_index": offsets + [r[1] for r in rings]}, _size=0), held, {}


def d3rlpy2(folder, truth, as_tuple=False):
    stored = {"columns": [b"observations"], "num_episodes": len(split(truth))}
    for number, episode in enumerate(split(truth)):
        obs = episode["observations"]
        members = {"_0": obs[:, :1], "_1": obs[:, 1:]} if as_tuple and obs.shape[1] > 1 else {"": obs}
        stored |= {f"observations_{number}{suffix}": values for suffix, values in members.items()}
        stored |= {f"{key}_{number}": episode[key].reshape(len(obs), -1) for key in ("actions", "rewards")}
        stored[f"terminated_{number}"] = episode["terminations"][-1]
    return write_hdf5(folder / "a.h5", stored), without_final_observations(truth), {}


def d3rlpy2_tuple(folder, truth):
    return d3rlpy2(folder, truth, as_tuple=True)


def d4rl(folder, truth):
    stored = {name: truth[name] for name in ("observations", "actions", "rewards")}
    stored |= {"terminals": truth["terminations"], "timeouts": truth["truncations"]}
    return write_hdf5(folder / "a.hdf5", stored), without_final_observations(truth), {}


def imitation(folder, truth):
    episodes = split(truth)
    obs = np.concatenate([np.vstack([each["observations"], each["next_observations"][-1:]]) for each in episodes])
    stored = {"obs": obs, "acts": truth["actions"], "rews": truth["rewards"], "infos": np.array([{}], dtype=object)}
    stored |= {"indices": np.flatnonzero(ends(truth))[:-1] + 1, "terminal": truth["terminations"][ends(truth)]}
    np.savez(folder / "a.npz", **stored)
    return folder / "a.npz", truth, {}


def robomimic(folder, truth):
    stored = {"mask/valid": [b"demo_1"]}
    for number, episode in enumerate(split(truth)):
        steps = len(episode["rewards"])
        demo = {"actions": episode["actions"], "rewards": episode["rewards"], "dones": np.arange(steps) > 0}
        demo |= {"obs/eef": episode["observations"], "next_obs/eef": episode["next_observations"]}
        demo |= {"obs/camera": np.zeros((steps, 2, 2, 3), np.uint8), "states": np.zeros((steps, 2))}
        stored |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    return write_hdf5(folder / "a.hdf5", stored), all_cut(truth), {}


def dppo(folder, truth):
    stored, scaling = {"rewards": truth["rewards"], "terminals": truth["terminations"]}, {}
    for key, role, values in ("states", "obs", truth["observations"]), ("actions", "action", truth["actions"]):
        low, high = scaling[f"{role}_min"], scaling[f"{role}_max"] = values.min(0), values.max(0)
        stored[key] = 2 * (values - low) / (high - low + 1e-6) - 1
    np.savez(folder / "normalization.npz", **scaling)
    np.savez_compressed(folder / "a.npz", **stored, traj_lengths=[len(each["rewards"]) for each in split(truth)])
    return folder / "a.npz", without_final_observations(truth), {}


def ogbench(folder, truth, rewarded=slice(None)):
    np.savez(folder / "a.npz", observations=truth["observations"], actions=truth["actions"], terminals=ends(truth))
    np.savez(folder / "rewards.npz", rewards=truth["rewards"][rewarded])
    return folder / "a.npz", without_final_observations(all_cut(truth)), {"rewards_file": folder / "rewards.npz"}


def ogbench_rewards_per_transition(folder, truth):
    return ogbench(folder, truth, ~ends(truth))


def ogbench_compact(folder, truth):
    stored, last = {name: truth[name] for name in ("observations", "actions", "rewards")}, ends(truth)
    np.savez(folder / "a.npz", **stored, terminals=last | np.roll(last, -1), valids=~last)
    return folder / "a.npz", without_final_observations(all_cut(truth)), {}


KINDS = [tianshou, d3rlpy2, d4rl, imitation, robomimic, dppo, ogbench]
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
