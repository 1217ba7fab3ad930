"""What the loader hands to a script, also under --cnn, --obs-keys, --frame-stack and --action-mask."""

import numpy as np
import pytest

import bcq_discrete
import iql
from plainrl import UsageError
from plainrl.data.dataset import named_arrays
from plainrl.training.launch import launch
from tests.helpers.logs import load, log
from tests.helpers.support import TINY, checkpoint

FRAMES = np.random.default_rng(0).integers(256, size=(13, 6, 8, 3), dtype=np.uint8)
FLAT = FRAMES.reshape(13, -1)


def filmed(**flags):
    return log([4, 3, 5], **flags) | {"observations": FRAMES[:-1]}


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("later", [{}, {"next_observations": FRAMES[1:]}])
def test_bytes_stay_bytes_and_each_frame_is_held_once(suffix, later):
    data = load(filmed(terminations=[0, 1, 2], truncations=[]) | later, suffix, cnn=True, frame_stack=2)
    assert data.obs.dtype == np.uint8 and np.shares_memory(data.obs, data.next_obs)
    np.testing.assert_array_equal(data.obs, FLAT[:-1])
    np.testing.assert_array_equal(data.next_obs[~data.terminated], FLAT[1:][~data.terminated])


def test_a_cut_off_episode_keeps_its_own_last_frame():
    data = load(filmed(terminations=[2], truncations=[0, 1]), cnn=True)
    rows = np.array([0, 1, 2, 4, 5, 7, 8, 9, 10, 11])
    np.testing.assert_array_equal(data.obs, FLAT[rows])
    np.testing.assert_array_equal(data.next_obs[:-1], FLAT[rows[:-1] + 1])


@pytest.mark.parametrize("angle", [np.arange(12) % 4, np.linspace(-1, 300, 12)])
def test_chosen_members_follow_the_pictures(angle):
    arrays = log([12], terminations=[0])
    members = {"angle": angle, "camera": FRAMES[:-1], "other": arrays.pop("observations")}
    arrays |= {f"observations/{key}": values for key, values in members.items()}
    data = load(arrays, cnn=True, obs_keys=("angle", "camera"))
    assert [part["key"] for part in data.obs_parts] == ["obs/camera", "obs/angle"]
    np.testing.assert_array_equal(data.obs, np.column_stack([FLAT[:-1], angle.astype("f")]))
    with pytest.raises(UsageError, match="no member speed.*angle camera other"):
        load(arrays, obs_keys=("speed",))


def test_masks_are_handed_over_beside_the_observations():
    masks = np.column_stack([np.ones(7), np.arange(7) % 2]) == 1
    arrays = log([4, 3], terminations=[1], truncations=[0]) | {"action_mask": masks}
    handed = named_arrays(load(arrays, action_mask=True))
    assert handed["observations"].ravel().tolist() == [0, 1, 2, 4, 5, 6]
    np.testing.assert_array_equal(handed["action_mask"], masks[[0, 1, 2, 4, 5, 6]])
    np.testing.assert_array_equal(handed["next_action_mask"][:-1], masks[[1, 2, 3, 5, 6]])
    with pytest.raises(UsageError, match="forbids the logged action in row 0"):
        load(arrays | {"actions": np.ones(7)}, action_mask=True)


@pytest.mark.parametrize("view", [{}, {"cnn": True, "frame_stack": 2}, {"cnn": True, "action_mask": True}])
def test_bcq_trains_on_what_it_is_handed(view, without_export):
    arrays = filmed(terminations=[0, 2], truncations=[1]) | {
        "actions": np.arange(12) % 2,
        "action_mask": np.ones((12, 3)),
    }
    arrays |= {"observations/top": arrays.pop("observations"), "observations/angle": np.linspace(0, 1, 12)}
    np.savez("log.npz", **arrays)
    summary = launch(bcq_discrete, bcq_discrete.Args(**TINY, steps=2, run_dir="run", dataset="log.npz"), **view)
    assert (summary["transitions"], summary["episodes"]) == (11, 3)
    assert summary["observations"] == load(arrays, **view).obs_parts
    assert checkpoint()["spaces"]["high"] == [2 if "action_mask" in view else 1]


def test_iql_gets_the_same_data_as_the_loader_has(without_export):
    data = load(log([4, 3, 5], dones_float=[0, 1, 2]) | {"masks": np.arange(12) != 3, "rewards": np.arange(12)})
    summary = iql.train(iql.Args(**TINY, steps=2, run_dir="run"), named_arrays(data))
    assert (summary["transitions"], summary["data_checksum"]) == (len(data.obs), data.facts()["data_checksum"])
