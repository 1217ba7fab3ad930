"""What a lone script reads gives the true transitions. Where it would have to guess, it names the package."""

import sys
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest

import iql
from tests.helpers.support import (
    OFFLINE,
    arrays_for,
    flags,
    module,
    random_arrays,
    run_main,
    same_weights,
    small_options,
    small_run,
)

LIMIT = 6


def save(arrays, suffix=".npz"):
    if suffix == ".npz":
        np.savez("data.npz", **arrays)
    else:
        with h5py.File("data.h5", "w") as file:
            file.update(arrays)
    return f"data{suffix}"


def load(arrays, suffix=".npz", name="iql", **options):
    script = module(name)
    return script.read_log(script.Args(**options), script.open_arrays(save(arrays, suffix)))


def train_on(arrays, suffix=".npz", name="iql", **options):
    return small_run(name, **{"dataset": save(arrays, suffix), "env_id": None, "steps": 1} | options)


def column(*values):
    return np.array(values, "f")[:, None]


def counting(lengths, **ends):
    """Rows 0, 1, 2, ... whose named flags are set on the last row of the episodes that they list."""
    rows, last = sum(lengths), np.cumsum(lengths) - 1
    arrays = {"observations": column(*range(rows)), "actions": np.zeros((rows, 1)), "rewards": np.ones(rows)}
    arrays["next_observations"] = arrays["observations"] + 1
    return arrays | {name: np.isin(np.arange(rows), last[episodes]) for name, episodes in ends.items()}


LAYOUTS = {
    "gymnasium": lambda o, a, r, n, t, c: dict(
        observations=o, actions=a, rewards=r, next_observations=n, terminations=t, truncations=c
    ),
    "d4rl": lambda o, a, r, n, t, c: dict(
        observations=o, actions=a, rewards=r[:, None], next_observations=n, terminals=t[:, None] * 1.0, timeouts=c
    ),
    "dones with limits": lambda o, a, r, n, t, c: dict(states=o, actions=a, rewards=r, next_states=n, dones=t | c),
    "dones and timeouts": lambda o, a, r, n, t, c: dict(
        states=o, actions=a, rewards=r, next_states=n, dones=t | c, timeouts=c
    ),
    "limits as terminations": lambda o, a, r, n, t, c: dict(
        states=o, actions=a, rewards=r, next_states=n, terminations=t | c
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["iql", "bcq_discrete"])
def test_random_episodes_come_back_from_each_layout(layout, name):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        lengths = rng.permutation([4, *rng.choice([2, 3, 5, LIMIT, LIMIT], rng.integers(0, 9))])
        paths = [rng.normal(size=(length + 1, 2 + seed % 2)) for length in lengths]
        obs, next_obs = np.concatenate([path[:-1] for path in paths]), np.concatenate([path[1:] for path in paths])
        action, reward = rng.integers(3, size=(len(obs), 1)), rng.normal(size=len(obs))
        terminal = np.concatenate([(np.arange(n) == n - 1) & (n < LIMIT) for n in lengths])
        cut = np.concatenate([np.arange(n) == LIMIT - 1 for n in lengths])
        arrays = LAYOUTS[layout](obs, action, reward, next_obs, terminal, cut)

        log = load(arrays, [".npz", ".h5"][seed % 2], name, time_limit=LIMIT)

        for loaded, truth in zip(log, [obs, action, reward, next_obs, terminal], strict=False):
            np.testing.assert_array_equal(loaded.numpy(), truth.astype("f"), strict=True)
        np.testing.assert_array_equal(log.episode, np.repeat(np.arange(len(lengths)), lengths))


def test_it_says_what_it_read(capsys):
    load(counting([3, 2], timeouts=[0], terminals=[1]))
    assert "5 transitions, of which 1 are terminals" in capsys.readouterr().out


def test_odd_flags():
    assert load(counting([3], terminations=[0], truncations=[0])).terminated.tolist() == [0, 0, 1]
    assert load(counting([1] * 5, dones=list(range(5)))).terminated.all()
    assert not load(counting([5], dones=[])).terminated.any()
    unfinished = load(counting([3, 2], terminals=[0], timeouts=[]))
    assert unfinished.terminated.tolist() == [0, 0, 1, 0, 0] and unfinished.episode.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("flag", ["terminals", "dones", "terminations"])
def test_terminals_at_a_fixed_interval_must_be_explained(flag):
    arrays = counting([4, 4, 4], **{flag: [0, 1, 2]})
    with pytest.raises(iql.UsageError, match="4 steps.*--time-limit.*--episode-ends terminal"):
        load(arrays)
    assert not load(arrays, time_limit=4).terminated.any() and not load(arrays, episode_ends="cut").terminated.any()
    assert load(arrays, time_limit=4, episode_ends="terminal").terminated.sum() == 3


def test_a_time_limit_tells_cuts_from_terminals_unless_an_episode_outlasts_it():
    arrays = counting([5, 3, 5], dones=[0, 1, 2])
    log = load(arrays, time_limit=5)
    assert log.obs[log.terminated > 0].tolist() == [[7]]
    with pytest.raises(iql.UsageError, match="longest episode has 5 steps"):
        load(arrays, time_limit=4)


@pytest.mark.parametrize("scale, decimals", [(1, 20), (1, 4), (1e-8, 20), (1e4, 1), (np.array([1e-8, 1, 1e3]), 20)])
def test_an_unmarked_jump_is_told_from_rounding_on_each_columns_own_scale(scale, decimals):
    steps = np.random.default_rng(0).normal(0, 0.1, (12, 21, 3))
    steps[:, 0] *= 10
    obs = steps.cumsum(1) * scale
    arrays = {
        "observations": obs[:, :-1].reshape(-1, 3),
        "next_observations": obs[:, 1:].reshape(-1, 3).round(decimals),
    }
    with pytest.raises(module("bcq_discrete").UsageError, match="not in time order.*plainrl bcq-discrete"):
        train_on(counting([240], terminals=[], timeouts=[0]) | arrays, name="bcq_discrete")
    marked = counting([20] * 12, terminals=[], timeouts=list(range(12))) | arrays
    assert train_on(marked, name="bcq_discrete")["transitions"] == 240


def test_shuffled_rows_keep_their_transitions():
    order = np.random.default_rng(0).permutation(120)
    arrays = {key: array[order] for key, array in random_arrays().items()}
    np.testing.assert_array_equal(load(arrays).next_obs, arrays["next_observations"])


ENDS = np.arange(120) % 20 == 19
GUESSES = {
    "no ends": {},
    "no next observations": {"terminals": ENDS & False, "timeouts": ENDS, "next_observations": None},
    "not_done": {"not_done": ~ENDS, "timeouts": ENDS},
    "masks": {"masks": ~ENDS, "dones": ENDS},
    "is_last": {"is_last": ENDS, "is_terminal": ENDS},
    "d3rlpy": {"episode_terminals": ENDS, "terminals": ENDS},
    "episode_starts": {"episode_starts": np.roll(ENDS, 1), "timeouts": ENDS},
    "ids": {"traj_id": np.arange(120) // 20, "timeouts": ENDS},
    "every time-out is done": {"timeouts": ENDS, "dones": ENDS},
    "a rarer name": {"dones": ENDS & False, "observations": None, "obs": np.zeros((120, 3))},
    "a group": {"dones": ENDS & False, "observations": None, "observations/angle": np.zeros((120, 3))},
    "no rewards": {"dones": ENDS & False, "rewards": None},
    "episodes as an axis": {"dones": np.zeros((6, 20)), "observations": np.zeros((6, 20, 3))},
}


@pytest.mark.parametrize("name", OFFLINE)
@pytest.mark.parametrize("guess", GUESSES)
def test_where_it_would_have_to_guess_it_exits_2_and_names_the_package(name, guess, monkeypatch, capsys):
    arrays = arrays_for(name) | {"terminations": None, "truncations": None} | GUESSES[guess]
    file = save({key: array for key, array in arrays.items() if array is not None}, ".h5")
    code, line = run_main(name, flags(small_options(name, dataset=file)), monkeypatch, capsys)
    assert code == 2 and not Path("run").exists()
    assert f"plainrl {name.replace('_', '-')}" in line


@pytest.mark.parametrize("key", ["observations", "actions", "rewards", "next_observations"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e39])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_number_is_named_with_its_row(key, bad):
    arrays = {name: array.astype(float) for name, array in random_arrays().items()}
    arrays[key][17] = bad
    with pytest.raises(iql.UsageError, match=f"^{key} is not finite in row 17"):
        load(arrays)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rewards": None}, "no array called rewards"),
        ({"actions": np.zeros((119, 1))}, "one row for each step"),
        ({"rewards": np.zeros((120, 2))}, "one row for each step"),
        ({"rewards": 1.0}, "one row for each step"),
        ({"next_observations": np.zeros((120, 2))}, "one row for each step"),
        ({"actions": np.array([{}] * 120)}, "Object arrays"),
        ({key: array[:0] for key, array in random_arrays().items()}, "size 0"),
        ({key: np.concatenate([array, 0 * array]) for key, array in random_arrays().items()}, "rows of zeros"),
    ],
)
def test_a_wrong_array_is_refused(change, message):
    with pytest.raises(iql.UsageError, match=message):
        load({key: array for key, array in (random_arrays() | change).items() if array is not None})


@pytest.mark.parametrize("name", OFFLINE)
def test_statistics_that_lie_in_the_file_are_not_read(name):
    """The states may have been standardised by them already."""
    arrays = arrays_for(name)
    width = arrays["observations"].shape[1]
    train_on(arrays, name=name, run_dir="plain")
    train_on(arrays | {"state_mean": np.full(width, 50.0), "state_std": np.full(width, 9.0)}, name=name)
    assert same_weights("run", "plain")


def test_data_must_fit_the_environment():
    with pytest.raises(iql.UsageError, match=r"\(1, 1\) observations and actions, unlike the log"):
        train_on(random_arrays(), env_id="toy_envs:Target-v0")
    with pytest.raises(iql.UsageError, match=r"\(3, 1\) observations and actions, unlike the log"):
        train_on(random_arrays() | {"actions": np.zeros((120, 2))}, env_id="Pendulum-v1")
    with pytest.raises(module("bcq_discrete").UsageError, match="has 4 observations, and the log 3"):
        train_on(random_arrays(discrete=True), name="bcq_discrete", env_id="CartPole-v1")


def test_members_whose_order_in_the_log_is_in_doubt_are_left_to_the_package():
    with pytest.raises(iql.UsageError, match="not sorted.*plainrl iql"):
        train_on(random_arrays(obs_dim=5), env_id="toy_envs:Keys-v0")


def test_a_pickled_extra_is_never_opened():
    class Bomb:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    assert train_on(random_arrays() | {"infos": np.array([Bomb()])})["transitions"] == 120
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_a_cut_off_file_is_refused(suffix, share):
    path = Path(save(random_arrays(), suffix))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(iql.UsageError, match=str(path)):
        small_run("iql", dataset=str(path))


@pytest.mark.parametrize("path", ["missing.npz", "missing.h5", "missing-v0", "", "."])
def test_a_wrong_path_never_falls_back_to_random_data(path):
    with pytest.raises(iql.UsageError, match=f"no file {path}.*plainrl iql"):
        small_run("iql", dataset=path)


def test_a_missing_package_is_named_with_its_install_command(monkeypatch):
    save(random_arrays(), ".h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(iql.UsageError, match="pip install h5py"):
        small_run("iql", dataset="data.h5")


def test_random_data_is_a_clipped_gaussian():
    arrays = iql.random_steps(gym.make("Pendulum-v1", max_episode_steps=200), 0, 2000)
    assert (np.abs(arrays["actions"]) == 2).mean() == pytest.approx(0.317, abs=0.04)  # Beyond one deviation.
    assert arrays["truncations"].sum() == 10 and not arrays["terminations"].any()


@pytest.mark.parametrize(
    "path",
    [
        "d3rlpy1-pendulum-replay/pendulum_v1.1.0.h5",
        "sb-pendulum/expert_pendulum.npz",
        "minari-door-human/D4RL/door/human-v2",
    ],
)
def test_real_datasets_in_rarer_layouts_are_never_misread(real_data, path):
    with pytest.raises(iql.UsageError, match="plainrl iql"):
        small_run("iql", dataset=str(real_data / path))


def test_on_shuffled_rows_only_flags_are_ends_and_a_time_limit_cannot_be_applied():
    order = np.random.default_rng(0).permutation(120)
    arrays = {key: array[order] for key, array in random_arrays().items() if key != "terminations"}
    arrays["dones"] = arrays.pop("truncations")
    np.testing.assert_array_equal(load(arrays, episode_ends="terminal").terminated, arrays["dones"])
    with pytest.raises(iql.UsageError, match="longest episode has .* steps"):
        load(arrays, time_limit=20)


@pytest.mark.parametrize(
    "arrays, options, said",
    [
        (counting([5, 5, 3], dones=[0, 1, 2]), {"time_limit": 6}, "longest episode has 5 steps"),
        (counting([5, 5], terminals=[0], timeouts=[0, 1]), {}, "Save the true terminals as terminations"),
        (counting([5, 5], terminals=[]) | {"timeouts": np.zeros(9)}, {}, "differ in length"),
        (counting([5], terminals=[0]) | {"next_observations": column(*range(5))}, {}, "log a copy"),
    ],
)
def test_common_slips_in_a_log_are_named(arrays, options, said):
    with pytest.raises(iql.UsageError, match=said):
        load(arrays, **options)


def test_a_mask_that_goes_unused_is_pointed_out(capsys):
    load(arrays_for("bcq_discrete") | {"action_mask": np.ones((120, 2))}, name="bcq_discrete")
    assert "only with --action-mask" in capsys.readouterr().out
