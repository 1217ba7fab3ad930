"""The wide loader: every layout gives the true transitions, or an error that says why not."""

import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from plainrl import UsageError
from plainrl.data.dataset import named_arrays
from plainrl.data.loader import load_dataset
from plainrl.runs.migrate import earlier_checksum
from tests.helpers.logs import column, load, log, save
from tests.helpers.support import random_arrays

LIMIT = 6
LAYOUTS = {
    "gymnasium": lambda o, a, r, n, t, c: dict(
        observations=o, actions=a, rewards=r, next_observations=n, terminations=t, truncations=c
    ),
    "d4rl": lambda o, a, r, n, t, c: dict(
        observations=o, actions=a, rewards=r[:, None], terminals=t[:, None] * 1.0, timeouts=c
    ),
    "d4rl without timeouts": lambda o, a, r, n, t, c: dict(observations=o, actions=a, rewards=r, terminals=t),
    "arm": lambda o, a, r, n, t, c: dict(states=o, actions=a, rewards=r, next_states=n, dones=t),
    "dones with limits": lambda o, a, r, n, t, c: dict(states=o, actions=a, rewards=r, next_states=n, dones=t | c),
    "dones and timeouts": lambda o, a, r, n, t, c: dict(obs=o, act=a, rew=r, obs_next=n, done=t | c, truncated=c),
    "terminals and dones": lambda o, a, r, n, t, c: dict(obs=o, actions=a, rewards=r, terminals=t, dones=t | c),
    "limits as terminations": lambda o, a, r, n, t, c: dict(obs=o, actions=a, rewards=r, terminations=t | c),
    "not_done": lambda o, a, r, n, t, c: dict(obs=o, actions=a, rewards=r, not_done=~(t | c), timeouts=c),
    "masks": lambda o, a, r, n, t, c: dict(observations=o, actions=a, rewards=r, masks=~t, dones_float=t | c),
    "d3rlpy": lambda o, a, r, n, t, c: dict(
        observations=o, actions=a, rewards=r, terminals=t | np.roll(t, -1), episode_terminals=t | c
    ),
    "stable-baselines": lambda o, a, r, n, t, c: dict(obs=o, actions=a, rewards=r, episode_starts=np.roll(t | c, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(12))
def test_random_episodes_come_back_from_each_layout(layout, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([2, 3, 5, LIMIT, LIMIT], rng.integers(1, 9))
    width = rng.integers(1, 4)
    paths = [rng.normal(size=(length + 1, width)) for length in lengths]
    obs, next_obs = np.concatenate([path[:-1] for path in paths]), np.concatenate([path[1:] for path in paths])
    action, reward = rng.normal(size=(len(obs), 2)), rng.normal(size=len(obs))
    terminal = np.concatenate([(np.arange(n) == n - 1) & (n < LIMIT) for n in lengths])
    cut = np.concatenate([np.arange(n) == LIMIT - 1 for n in lengths])
    arrays = LAYOUTS[layout](obs, action, reward, next_obs, terminal, cut)

    data = load(arrays, [".npz", ".h5"][seed % 2], time_limit=LIMIT)

    has_next = any("next" in key for key in arrays)
    keep = np.ones(len(obs), bool) if has_next else ~cut
    for loaded, truth in (data.obs, obs), (data.action, action), (data.reward, reward):
        assert loaded.dtype == np.float32
        np.testing.assert_array_equal(loaded, truth[keep].astype("f"))
    np.testing.assert_array_equal(data.terminated, terminal[keep])
    np.testing.assert_array_equal(data.truncated, cut if has_next else np.roll(cut, -1)[keep])
    np.testing.assert_array_equal(data.next_obs[~data.terminated], next_obs[keep & ~terminal].astype("f"))
    np.testing.assert_allclose(data.returns, [r.sum() for r in np.split(reward, np.cumsum(lengths)[:-1])], atol=1e-5)


def test_no_transition_crosses_a_reset(capsys):
    data = load(log([3, 2], timeouts=[0], terminals=[1]) | {"observations": column(0, 1, 2, 100, 101)})
    assert data.obs.ravel().tolist() == [0, 1, 100, 101] and data.next_obs.ravel().tolist()[:3] == [1, 2, 101]
    assert data.terminated.tolist() == [False, False, False, True]
    assert (
        "4 transitions, 2 episodes, 1 terminals, 1 cut-offs, 1 dropped rows, mean return 2.5" in capsys.readouterr().out
    )


def test_both_explicit_flags_mean_a_terminal():
    assert load(log([3], terminations=[0], truncations=[0])).terminated.tolist() == [False, False, True]


def test_old_d3rlpy_files_log_the_outcome_one_row_late():
    arrays = log([3, 3], terminals=[0], episode_terminals=[0, 1]) | {"rewards": np.arange(6), "discrete_action": False}
    data = load(arrays, ".h5")
    assert data.obs.ravel().tolist() == [0, 1, 3, 4] and data.reward.tolist() == [1, 2, 4, 5]
    assert data.terminated.tolist() == [False, True, False, False] and data.truncated.tolist()[-1]


def test_terminals_at_a_fixed_interval_are_asked_about(capsys):
    arrays = log([4, 4, 4], terminals=[0, 1, 2])
    with pytest.raises(UsageError, match="--time-limit 4 .* --episode-ends terminal"):
        load(arrays)
    assert load(arrays, resume=True).terminated.sum() == 3
    printed = capsys.readouterr()
    assert "assuming that all flagged ends are terminals" in printed.out
    assert load(arrays, time_limit=4).terminated.sum() == load(arrays, episode_ends="cut").terminated.sum() == 0
    assert load(arrays, time_limit=4, episode_ends="terminal").terminated.sum() == 3


def test_the_environments_limit_tells_cuts_from_terminals(capsys):
    data = load(log([5, 3, 5], dones=[0, 1, 2]), env_id="toy_envs:Target-v0")
    assert data.obs[data.terminated].tolist() == [[7]] and data.truncated.sum() == 2
    assert "ends after 5 steps are cut-offs" in capsys.readouterr().out


@pytest.mark.parametrize("ends, terminals", [("cut", 0), ("terminal", 3)])
def test_the_time_limit_splits_an_unflagged_log_whatever_its_ends_are_taken_as(ends, terminals):
    data = load(log([12]), time_limit=4, episode_ends=ends)
    assert data.returns.tolist() == [4, 4, 4] and data.terminated.sum() == terminals


def test_suspicious_files_are_reported(capsys):
    extra = {"is_last": np.zeros(120), "phase": np.zeros(120)}  # The first may not erase the truncations.
    assert len(load(random_arrays(obs_dim=5) | extra, env_id="toy_envs:Keys-v0").returns) == 6
    printed = capsys.readouterr()
    assert "Not using these arrays: phase" in printed.out
    assert "in the order obs/angle, obs/mode, obs/speed" in printed.err


def test_odd_flags(capsys):
    assert load(log([1] * 5, dones=list(range(5)))).terminated.all()
    unflagged = load(log([5]))
    assert len(unflagged.obs) == 4 and not unflagged.terminated.any()
    assert "assuming that there are no terminals" in capsys.readouterr().out
    unfinished = load(log([3, 4], terminals=[0], timeouts=[]))
    assert unfinished.returns.tolist() == [3, 4] and len(unfinished.obs) == 6


def test_shuffled_rows_keep_their_transitions_and_have_no_episodes(capsys):
    order = np.random.default_rng(0).permutation(120)
    arrays = {key: array[order] for key, array in random_arrays().items()}
    data = load(arrays)
    assert data.returns is None and "shuffled" in capsys.readouterr().out
    np.testing.assert_array_equal(data.next_obs, arrays["next_observations"])


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_dict_observations_match_the_environments_order(suffix):
    members = {"speed": column(0.5, 0.5), "angle": [[0, 0], [1, -1]], "mode": [1, 0]}
    arrays = {"actions": [0, 0], "rewards": [1, 1], "terminals": [0, 1]}
    arrays |= {f"observations/{key}": value for key, value in members.items()}
    assert load(arrays, suffix, env_id="toy_envs:Keys-v0").obs[1].tolist() == [1, -1, 1, 0, 0.5]
    assert load(arrays, suffix).obs[1].tolist() == [1, -1, 0, 0.5]
    del arrays["observations/speed"]
    with pytest.raises(UsageError, match="lack obs/speed"):
        load(arrays, suffix, env_id="toy_envs:Keys-v0")


@pytest.mark.parametrize("key", ["observations", "actions", "rewards", "next_observations"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e39])
def test_a_bad_number_is_named_with_its_row(key, bad):
    arrays = {name: array.astype(float) for name, array in random_arrays().items()}
    arrays[key][17] = bad
    with pytest.raises(UsageError, match=f"^{key} is .* row 17"):
        load(arrays)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rewards": None}, "holds actions, next_observations.*wanted are .*rewards.*plainrl convert data.npz"),
        ({"traj_lengths": [120]}, "plainrl convert"),
        ({"actions": np.zeros((119, 1))}, r"actions has shape \(119, 1\) and observations 120 rows"),
        ({"rewards": np.zeros((120, 2))}, "one number per row"),
        ({"rewards": 1.0}, r"rewards has shape \(\)"),
        ({"next_observations": np.zeros((120, 2))}, "2 values where 3"),
        ({"terminations": np.arange(120)}, "neither 0 nor 1 in row 2"),
        ({"actions": np.array([{}] * 120)}, "object values"),
        ({key: array[:0] for key, array in random_arrays().items()}, "0 rows"),
    ],
)
def test_a_wrong_array_is_named(change, message):
    with pytest.raises(UsageError, match=message):
        load({key: array for key, array in (random_arrays() | change).items() if array is not None})


def test_data_must_fit_the_environment():
    with pytest.raises(UsageError, match="3 values where 1"):
        load(random_arrays(), env_id="toy_envs:Target-v0")
    with pytest.raises(UsageError, match="2 action values and the environment 1"):
        load(random_arrays() | {"actions": np.zeros((120, 2))}, env_id="Pendulum-v1")


def test_a_pickled_extra_is_never_opened():
    class Bomb:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    assert len(load(random_arrays() | {"infos": np.array([Bomb()])}).obs) == 120
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_a_cut_off_file_is_refused(suffix, share):
    path = Path(save(random_arrays(), suffix))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UsageError, match="empty|cut off"):
        load_dataset(str(path))


@pytest.mark.parametrize("path", ["missing.npz", "", "."])
def test_a_wrong_path_is_named(path):
    with pytest.raises(UsageError, match="not a file or a Minari dataset"):
        load_dataset(path)


def test_huge_arrays_are_refused_from_their_headers():
    with zipfile.ZipFile("huge.npz", "w") as archive, h5py.File("huge.h5", "w") as file:
        for key in "observations", "actions", "rewards":
            file.create_dataset(key, (10**13,), "f", chunks=(100,))
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
                )
    for path in "huge.npz", "huge.h5":
        with pytest.raises(UsageError, match="needs 240,000.0 GB"):
            load_dataset(path)


@pytest.mark.parametrize("package, path", [("h5py", "data.h5"), ("minari", "folder")])
def test_a_missing_package_is_named_with_its_install_command(package, path, monkeypatch):
    save(random_arrays(), ".h5")
    Path("folder").mkdir()
    Path("folder/metadata.json").touch()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=f"pip install '?{package}"):
        load_dataset(path)


@pytest.fixture
def minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    no = [False, False]
    episodes = [
        EpisodeBuffer(
            observations=np.full((3, 3), index, "f") + column(0, 0.25, 0.5),
            actions=column(-1, 1),
            rewards=[index, 1],
            terminations=[False, index == 1],
            truncations=no,
        )
        for index in range(12)
    ]
    env = gym.make("Pendulum-v1", g=3.0, max_episode_steps=7)
    minari.create_dataset_from_buffers("toy/arm-v0", episodes, env=env, ref_min_score=-50.0, ref_max_score=0.0)
    return tmp_path / "root/toy/arm-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_by_id_and_by_folder(minari_folder):
    for source in "toy/arm-v0", shutil.copytree(minari_folder, "copy"):
        data = load_dataset(source)
        assert data.returns.tolist() == list(range(1, 13)) and np.flatnonzero(data.terminated).tolist() == [3]
        assert (data.next_obs - data.obs == 0.25).all() and data.truncated.sum() == 11
        assert data.reference_returns == (-50, 0) and data.action_space.high.tolist() == [2]
    assert not load_dataset("copy", {"env_id": "Pendulum-v1"}).reference_returns


def test_what_a_script_is_handed_loads_as_the_same_data():
    names = {"obs_names": ["a", "b", "c"]}
    data = load(random_arrays() | names | {"plainrl": '{"no_rewards": true}'})
    assert load_dataset(named_arrays(data)).facts() == data.facts()


@pytest.mark.parametrize(
    "path, transitions, episodes, terminals, mean_return, checksum",
    [
        ("d3rlpy1-pendulum-replay/pendulum_v1.1.0.h5", 99_000, 500, 0, -180.5, "252e072bb709766f"),
        ("d3rlpy1-cartpole-replay/cartpole_v1.1.0.h5", 99_732, 1_582, 1_448, 63.1, "e69301b583274c58"),
        ("sb-pendulum/expert_pendulum.npz", 19_900, 100, 0, -149.9, "73f7d3124cecc456"),
        ("guda-robot-soccer/10_episodes.hdf5", 20_000, 10, 10, 23.3, "d0e4545b4ea271bc"),
        ("minari-door-human/D4RL/door/human-v2", 6_729, 25, 0, 802.8, "5017d26c03dd39c0"),
    ],
)
def test_real_datasets(real_data, path, transitions, episodes, terminals, mean_return, checksum):
    """The checksums are those that runs of format 2 recorded, and need in order to resume."""
    data = load_dataset(real_data / path, {"resume": True})
    assert (len(data.obs), len(data.returns), data.terminated.sum()) == (transitions, episodes, terminals)
    assert data.returns.mean() == pytest.approx(mean_return, abs=0.06)
    assert earlier_checksum(data, str(real_data / path)) == checksum
