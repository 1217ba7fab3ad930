"""Episodes that are marked by row indices, lengths or ids."""

import numpy as np
import pytest

from plainrl.data.loader import load_dataset
from tests.helpers.converting import refusal, run
from tests.helpers.recordings import npz

STEPS = {"state": np.array([0.0, 1, 50, 51, 52, 53]), "action": np.linspace(0, 1, 6), "reward": np.arange(6.0)}


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_ends": [2, 6]},
        {"episode_ends": [2.0, 6.0]},
        {"meta/episode_ends": [2, 2, 6]},
        {"End Indices": [1, 5]},
        {"episode_starts": [0, 2]},
        {"episode_starts": [0, 2], "episode_lengths": [2, 4]},
        {"start_idx": [[0], [2]], "end_idx": [[1], [5]]},
        {"ep_lens": np.array([2, 4], np.uint8)},
        {"episode_offsets": [0, 2, 6]},
        {"boundaries": [2]},
        {"episode_id": [7, 7, 3, 3, 3, 3]},
    ],
)
def test_no_transition_crosses_a_marked_end(marks):
    found, data = run(path := npz(STEPS | marks)), load_dataset(path)
    for obs, following in (found["observations"], found["next_observations"]), (data.obs, data.next_obs):
        assert obs.ravel().tolist() == [0, 50, 51, 52] and following.ravel().tolist() == [1, 51, 52, 53]
    assert found["truncations"].tolist() == [True, False, False, True] and data.returns.tolist() == [1, 14]


@pytest.mark.parametrize("values", [[2, 6], [0, 2], [2, 4], [1, 1, 2, 2, 2, 2]])
def test_a_flag_names_any_such_array(values):
    found = run(npz(STEPS | {"cuts": values}), episode=("cuts",), reward="none")
    assert found["next_observations"].ravel().tolist() == [1, 51, 52, 53]


def test_flags_for_whole_episodes_stand_on_their_last_rows():
    path = npz(STEPS | {"episode_ends": [2, 6], "terminated": [True, False], "success": [False, True]})
    assert run(path)["terminations"].tolist() == [False, True, False, False, False]
    assert run(path, reward_from="success")["rewards"].tolist() == [0, 0, 0, 0, 1]


def test_an_unfinished_last_episode_does_not_hide_the_time_limit():
    path = npz(STEPS | {"episode_id": [0, 0, 1, 1, 1, 1], "done": [0, 1, 0, 0, 0, 0]})
    assert run(path)["terminations"].sum() == 1 and not run(path, time_limit=2)["terminations"].any()


@pytest.mark.parametrize(
    "marks, cause",
    [
        ({"episode_ends": [2, 4]}, "runs from 2 to 4, and there are 6 rows"),
        ({"episode_ends": [2, 9]}, "runs from 2 to 9"),
        ({"episode_ends": [6, 2]}, "rising order"),
        ({"episode_starts": [1, 3]}, "counted from 0"),
        ({"episode_lengths": [2, 3]}, "adds up to 5"),
        ({"episode_lengths": [2.5, 3.5]}, "other values"),
        ({"episode_ends": [2, 6], "episode_lengths": [3, 3]}, "mark different episodes"),
    ],
)
def test_marks_that_do_not_fit_are_refused(marks, cause):
    assert cause in refusal(npz(STEPS | marks))


def test_a_robots_own_lengths_and_offsets_mark_nothing():
    assert len(run(npz(STEPS | {"lengths": [0.3, 0.4], "offsets": [0, 0], "episode_ends": [2, 6]}))["rewards"]) == 4
