"""MATLAB files, formats that are only named, and a LeRobot recording that crashed."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from plainrl import UsageError
from tests.helpers.converting import assert_same, real_data, refusal, run, split
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.motions import reaching
from tests.helpers.recordings import lerobot

ARM = reaching()
NAMED = {"obs": ("q",), "action": ("tau",), "reward": "none"}


def write_matlab(version, arrays, path="log.mat"):
    """As MATLAB does: every array is a matrix, and version 7.3 is HDF5 with the axes reversed."""
    matrices = {name: values.reshape(len(values), -1).astype(float) for name, values in arrays.items()}
    if version == "5":
        savemat(path, matrices | {"note": "Monday", "rate": 30})
        return Path(path)
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({name: values.T for name, values in matrices.items()})
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, HDF5 schema 1.00 .".ljust(124) + b"\0\2IM")
    return Path(path)


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab(version):
    assert_same(run(write_matlab(version, ARM)), ARM, 1e-5)
    q, tau = np.random.default_rng(0).normal(size=(2, 500, 6)).astype("f")
    np.testing.assert_array_equal(run(write_matlab(version, {"q": q, "tau": tau}), **NAMED)["observations"], q[:-1])
    sideways = write_matlab(version, {"q": q.T, "tau": tau.T})
    assert "--steps-last" in refusal(sideways, **NAMED)
    np.testing.assert_array_equal(run(sideways, **NAMED, steps_last=True)["actions"], tau[:-1])
    sideways.write_bytes(sideways.read_bytes()[:3000])
    assert "cut off" in refusal(sideways, **NAMED)


def test_a_matlab_struct_for_each_episode():
    Path("runs").mkdir()
    for number, episode in enumerate(split(ARM)):
        savemat(f"runs/run{number}.mat", {"log": {"q": episode["observations"], "tau": episode["actions"]}})
    np.testing.assert_allclose(run(Path("runs"), **NAMED)["actions"], trimmed(ARM)["actions"], atol=1e-5)


def test_a_real_matlab_file_whose_lengths_differ(tmp_path):
    with pytest.raises(UsageError, match=r"X in .* has shape \(2426, 6\) and U \(1926, 2\)"):
        run(real_data("pvtol-mat/PVTOL_data_train.mat"), tmp_path, obs=("X",), action=("U",), reward="none")


@pytest.mark.parametrize("suffix, way_on", [("safetensors", "numpy.savez"), ("feather", "Parquet"), ("xls", "xlsx")])
def test_a_known_format_is_named_with_a_way_on(suffix, way_on):
    Path("logs").mkdir()
    Path(f"logs/data.{suffix}").write_bytes(b"\x80\2" + bytes(64))
    for source in "logs", f"logs/data.{suffix}":
        assert re.search(f"which convert does not read.*{way_on}", refusal(Path(source)))


@pytest.mark.parametrize("fate", ["cut off", "never written"])
def test_the_whole_episodes_of_a_crashed_recording(fate):
    folder = lerobot(Path("arm"), "v2.1", split(ARM))
    last = max(folder.glob("data/*/*"))
    last.write_bytes(last.read_bytes()[:600])
    if fate == "never written":
        last.unlink()
    assert "--skip-damaged" in refusal(folder)
    assert_same(run(folder, skip_damaged=True), trimmed({name: values[:-40] for name, values in ARM.items()}), 1e-5)
