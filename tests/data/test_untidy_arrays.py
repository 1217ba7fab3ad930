"""Arrays that are easily misread: the loader takes them rightly, or says what is wrong."""

import h5py
import numpy as np
import pytest

from plainrl import UsageError
from plainrl.data.loader import load_dataset
from tests.helpers.logs import load, log


def walk(scale=1.0, episodes=12, length=20):
    """Episodes that only the jumps between them mark."""
    steps = np.random.default_rng(0).normal(0, 0.1, (episodes, length + 1, 3))
    steps[:, 0] *= 10
    obs = steps.cumsum(1) * scale
    arrays = {"observations": obs[:, :-1].reshape(-1, 3), "next_observations": obs[:, 1:].reshape(-1, 3)}
    return arrays | {"actions": steps[:, 1:, :1].reshape(-1, 1), "rewards": steps[:, 1:, 1].ravel()}


def test_a_clock_that_float32_flattens_is_named(capsys):
    arrays = walk()
    del arrays["next_observations"]
    load(arrays)
    assert "float32" not in capsys.readouterr().err
    arrays["observations"][:, 2] = 1.7e9 + 0.02 * np.arange(240)
    load(arrays)
    assert "column 2 of observations" in (said := capsys.readouterr().err) and "Subtract" in said


@pytest.mark.parametrize("scale, decimals", [(1, 20), (1, 4), (1e-8, 20), (1e4, 1), (np.array([1e-8, 1, 1e3]), 20)])
def test_jumps_are_judged_on_each_columns_own_scale(scale, decimals):
    arrays = walk(scale)
    arrays["next_observations"] = arrays["next_observations"].round(decimals)
    assert load(arrays).facts()["episodes"] == 12


def test_rewards_that_are_all_equal_or_would_be_dropped(capsys):
    arrays = log([5, 5, 5], timeouts=[0, 1, 2])
    load(arrays)
    assert "every reward is 1" in capsys.readouterr().err
    arrays["rewards"] = arrays["timeouts"] * 1.0
    with pytest.raises(UsageError, match="--episode-ends terminal"):
        load(arrays)
    assert load(arrays, episode_ends="terminal").reward.sum() == 3
    assert "reward" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Terminals", "is_terminal", "Done (0/1)", "TERMINATED"])
def test_end_flags_in_other_spellings(name):
    arrays = log([3, 4, 5], **{name: [0, 1, 2]})
    assert load({key.upper() if key != name else key: value for key, value in arrays.items()}).terminated.sum() == 3


def test_flags_that_contradict_each_other_are_refused():
    arrays = log([3, 4, 5], terminals=[0, 1, 2])
    for other in {"masks": np.ones(12)}, {"terminations": np.arange(12) == 0}:
        with pytest.raises(UsageError, match="contradict each other in row"):
            load(arrays | other)


@pytest.mark.parametrize("name", ["run_id", "was_reset", "traj_flag", "task_done"])
def test_an_unused_array_that_looks_like_a_flag_is_asked_about(name):
    arrays = log([3, 4, 5], terminals=[0], **{name: [1]}) | {"pendulum": np.ones(12)}
    with pytest.raises(UsageError, match=f"^{name} looks like an end flag.*plainrl convert data.npz"):
        load(arrays)
    assert len(load(arrays, resume=True).obs) == 11


def test_a_preallocated_file_with_a_user_block(capsys):
    with h5py.File("data.h5", "w", userblock_size=1024) as file:
        for name, array in walk(episodes=2).items():
            file.create_dataset(name, (100, *array.shape[1:]), "f")[:40] = array
    data = load_dataset("data.h5")
    assert (len(data.obs), len(data.returns)) == (40, 2) and "last 60 of the 100 rows" in capsys.readouterr().err


def test_episodes_as_a_leading_axis_are_sent_to_convert():
    arrays = {name: array.reshape(12, 20, -1).squeeze() for name, array in walk().items()}
    with pytest.raises(UsageError, match="plainrl convert data.npz (?!data.npz)"):
        load(arrays)
