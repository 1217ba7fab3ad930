"""What a lone script reads gives the true transitions. Where it would have to guess, it names the package."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import iql
from tests.helpers.support import (
    OFFLINE,
    arrays_for,
    checkpoint,
    flags,
    module,
    random_arrays,
    run_main,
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
    """The Log, and the facts about it."""
    log, _, _, facts, _ = module(name).load_data(module(name).Args(dataset=save(arrays, suffix), **options), None, None)
    return log, facts


def column(*values):
    return np.array(values, "f")[:, None]


def counting(lengths, **ends):
    """Rows 0, 1, 2, ... whose named flags are set on the last row of the episodes that they list."""
    rows, last = sum(lengths), np.cumsum(lengths) - 1
    arrays = {"observations": column(*range(rows)), "actions": np.zeros((rows, 1)), "rewards": np.ones(rows)}
    return arrays | {name: np.isin(np.arange(rows), last[episodes]) for name, episodes in ends.items()}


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
    "limits as terminations": lambda o, a, r, n, t, c: dict(obs=o, actions=a, rewards=r, terminations=t | c),
    "capitals": lambda o, a, r, n, t, c: dict(Obs=o, ACTIONS=a, Reward=r, Terminated=t, Truncated=c),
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

        log, facts = load(arrays, [".npz", ".h5"][seed % 2], name, time_limit=LIMIT)

        keep = np.ones(len(obs), bool) if any("next" in key for key in arrays) else ~cut
        for loaded, truth in zip(log, [obs, action, reward], strict=False):
            np.testing.assert_array_equal(loaded.numpy(), truth[keep].astype("f"), strict=True)
        np.testing.assert_array_equal(log.terminated, terminal[keep])
        np.testing.assert_array_equal(log.episode, np.repeat(np.arange(len(lengths)), lengths)[keep])
        np.testing.assert_array_equal(log.next_obs[log.terminated == 0], next_obs[keep & ~terminal].astype("f"))
        assert facts["episodes"] == len(lengths)


def test_no_transition_crosses_a_reset(capsys):
    log, _ = load(counting([3, 2], timeouts=[0], terminals=[1]) | {"observations": column(0, 1, 2, 100, 101)})
    assert log.obs.ravel().tolist() == [0, 1, 100, 101] and log.next_obs.ravel().tolist()[:3] == [1, 2, 101]
    assert log.terminated.tolist() == [0, 0, 0, 1]
    assert "2 episodes with a mean return of 2.5, 1 terminals, 1 cut-offs, 1 dropped rows" in capsys.readouterr().out


def test_odd_flags():
    assert load(counting([3], terminations=[0], truncations=[0]))[0].terminated.tolist() == [0, 0, 1]
    assert load(counting([1] * 5, dones=list(range(5))))[0].terminated.all()
    unfinished, facts = load(counting([3, 4], terminals=[0], timeouts=[]))
    assert unfinished.terminated.tolist() == [0, 0, 1, 0, 0, 0] and facts["episodes"] == 2


def test_terminals_at_a_fixed_interval_must_be_explained():
    arrays = counting([4, 4, 4], terminals=[0, 1, 2])
    with pytest.raises(iql.UsageError, match="last 4 steps.*--time-limit.*--episode-ends terminal"):
        load(arrays)
    assert (
        not load(arrays, time_limit=4)[0].terminated.any() and not load(arrays, episode_ends="cut")[0].terminated.any()
    )
    assert load(arrays, time_limit=4, episode_ends="terminal")[0].terminated.sum() == 3


def test_the_environments_limit_tells_cuts_from_terminals():
    log, facts = load(counting([5, 3, 5], dones=[0, 1, 2]), env_id="toy_envs:Target-v0")
    assert log.obs[log.terminated > 0].tolist() == [[7]] and facts["episodes"] == 3


@pytest.mark.parametrize("scale, decimals", [(1, 20), (1, 4), (1e-8, 20), (1e4, 1), (np.array([1e-8, 1, 1e3]), 20)])
def test_an_unmarked_jump_ends_an_episode_on_each_columns_own_scale(scale, decimals):
    steps = np.random.default_rng(0).normal(0, 0.1, (12, 21, 3))
    steps[:, 0] *= 10
    obs = steps.cumsum(1) * scale
    arrays = {"observations": obs[:, :-1].reshape(-1, 3), "next_obs": obs[:, 1:].reshape(-1, 3).round(decimals)}
    assert load(counting([240], timeouts=[0]) | arrays)[1]["episodes"] == 12


def test_shuffled_rows_keep_their_transitions_and_have_no_episodes(capsys):
    order = np.random.default_rng(0).permutation(120)
    arrays = {key: array[order] for key, array in random_arrays().items()}
    log, facts = load(arrays)
    assert facts["episodes"] is None and "shuffled" in capsys.readouterr().out
    np.testing.assert_array_equal(log.next_obs, arrays["next_observations"])


ENDS = np.arange(120) % 20 == 19
GUESSES = {
    "no ends": {},
    "flags that are never set": {"dones": ENDS & False},
    "not_done": {"not_done": ~ENDS, "timeouts": ENDS},
    "masks": {"masks": ~ENDS, "dones": ENDS},
    "is_last": {"is_last": ENDS, "is_terminal": ENDS},
    "d3rlpy": {"episode_terminals": ENDS, "terminals": ENDS},
    "episode_starts": {"episode_starts": np.roll(ENDS, 1), "timeouts": ENDS},
    "ids": {"traj_id": np.arange(120) // 20, "timeouts": ENDS},
    "two words for done": {"terminals": ENDS & False, "dones": ENDS},
    "a group": {"timeouts": ENDS, "observations": None, "observations/angle": np.zeros((120, 3))},
    "no rewards": {"timeouts": ENDS, "rewards": None},
    "episodes as an axis": {"timeouts": ENDS.reshape(6, 20), "observations": np.zeros((6, 20, 3))},
}


@pytest.mark.parametrize("name", OFFLINE)
@pytest.mark.parametrize("guess", GUESSES)
def test_where_it_would_have_to_guess_it_exits_2_and_names_the_package(name, guess, monkeypatch, capsys):
    arrays = arrays_for(name) | {"terminations": None, "truncations": None} | GUESSES[guess]
    file = save({key: array for key, array in arrays.items() if array is not None}, ".h5")
    code, line = run_main(name, flags(small_options(name, dataset=file)), monkeypatch, capsys)
    assert code == 2 and not Path("run").exists()
    assert f"plainrl {name.replace('_', '-')}" in line or "plainrl convert" in line


@pytest.mark.parametrize("key", ["observations", "actions", "rewards", "next_observations"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e39])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_number_is_named_with_its_row(key, bad):
    arrays = {name: array.astype(float) for name, array in random_arrays().items()}
    arrays[key][17] = bad
    with pytest.raises(iql.UsageError, match=f"^{key} is .* row 17"):
        load(arrays)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rewards": None}, "no array of rewards, only observations, actions"),
        ({"actions": np.zeros((119, 1))}, r"actions has the shape \(119, 1\).* 120 observations"),
        ({"rewards": np.zeros((120, 2))}, r"rewards has the shape \(120, 2\)"),
        ({"rewards": 1.0}, "cannot read"),
        ({"next_observations": np.zeros((120, 2))}, "cannot read"),
        ({"terminations": np.arange(120)}, "not 0 or 1 in row 2"),
        ({"actions": np.array([{}] * 120)}, "Object arrays"),
        ({"state_mean": np.zeros(2), "state_std": np.ones(2)}, "state_mean|cannot read"),
        ({key: array[:0] for key, array in random_arrays().items()}, "size 0"),
    ],
)
def test_a_wrong_array_is_refused(change, message):
    with pytest.raises(iql.UsageError, match=message):
        load({key: array for key, array in (random_arrays() | change).items() if array is not None})


def test_data_must_fit_the_environment():
    with pytest.raises(iql.UsageError, match=r"\(3, 1\) observations and actions, not \(1, 1\)"):
        load(random_arrays(), env_id="toy_envs:Target-v0")
    with pytest.raises(iql.UsageError, match=r"\(3, 2\) observations and actions, not \(3, 1\)"):
        load(random_arrays() | {"actions": np.zeros((120, 2))}, env_id="Pendulum-v1")


def test_a_pickled_extra_is_never_opened():
    class Bomb:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    assert load(random_arrays() | {"infos": np.array([Bomb()])})[1]["transitions"] == 120
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_a_cut_off_file_is_refused(suffix, share):
    path = Path(save(random_arrays(), suffix))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(iql.UsageError, match=str(path)):
        small_run("iql", dataset=str(path))


@pytest.mark.parametrize("path", ["missing.npz", "missing.h5", "missing-v0", "", "."])
def test_a_wrong_path_never_falls_back_to_random_data(path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "root")
    with pytest.raises(iql.UsageError, match=path):
        small_run("iql", dataset=path)


@pytest.mark.parametrize("package, path", [("h5py", "data.h5"), ("minari", "folder")])
def test_a_missing_package_is_named_with_its_install_command(package, path, monkeypatch):
    save(random_arrays(), ".h5")
    Path("folder").mkdir()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(iql.UsageError, match=f"pip install .*{package}"):
        small_run("iql", dataset=path)


def write_minari(monkeypatch, env, actions):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd() / "root"))
    episodes = [
        EpisodeBuffer(
            observations=np.full((3, *env.observation_space.shape), index, "f") + column(0, 0.25, 0.5),
            actions=actions,
            rewards=[index, 1],
            terminations=[False, index == 1],
            truncations=[False, False],
        )
        for index in range(12)
    ]
    minari.create_dataset_from_buffers("toy/arm-v0", episodes, env=env, ref_min_score=-50.0, ref_max_score=0.0)
    return Path("root/toy/arm-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OFFLINE)
def test_minari_by_id_and_by_folder(name, monkeypatch):
    script, discrete = module(name), name == "bcq_discrete"
    env = gym.make("CartPole-v1" if discrete else "Pendulum-v1", max_episode_steps=7)
    folder = write_minari(monkeypatch, env, np.array([0, 1]) if discrete else column(-1, 1))
    for source in "toy/arm-v0", shutil.copytree(folder, "copy"):
        log, _, _, facts, _ = script.load_data(script.Args(dataset=source), None, None)
        assert log.reward.view(12, 2).sum(1).tolist() == list(range(1, 13)) and facts["episodes"] == 12
        assert log.terminated.nonzero().tolist() == [[3]] and (log.next_obs - log.obs == 0.25).all()
    summary = small_run(name, dataset="toy/arm-v0", env_id=None)
    assert summary["eval_length"] == 7 and summary["eval_score"] == pytest.approx(2 * (summary["eval_return"] + 50))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("entry_point", ["not_installed:Env", "os:mkdir"])
def test_minari_trains_on_without_its_environment_and_keeps_its_bounds(entry_point, monkeypatch, capsys):
    path = write_minari(monkeypatch, gym.make("Pendulum-v1"), column(-1, 1)) / "data/metadata.json"
    metadata = json.loads(path.read_text())
    spec = json.loads(metadata["env_spec"]) | {"entry_point": entry_point, "kwargs": {"path": "called"}}
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec), "eval_env_spec": json.dumps(spec)}))
    assert small_run("iql", dataset="toy/arm-v0", env_id=None)["eval_return"] is None
    assert "training without the dataset's environment" in capsys.readouterr().err and not Path("called").exists()
    assert checkpoint()["spaces"]["high"] == [2]


def test_random_data_is_a_clipped_gaussian():
    arrays = iql.random_steps(
        iql.make_env(iql.Args(env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 200}), None), 0, 2000
    )
    assert (np.abs(arrays["action"]) == 2).mean() == pytest.approx(0.317, abs=0.04)  # Beyond one deviation.
    assert arrays["truncated"].sum() == 10 and not arrays["terminated"].any()


@pytest.mark.long
def test_a_real_minari_dataset(real_data):
    summary = small_run("iql", dataset=str(real_data / "minari-door-human/D4RL/door/human-v2"), env_id=None)
    assert (summary["transitions"], summary["episodes"]) == (6_729, 25)


@pytest.mark.parametrize("path", ["d3rlpy1-pendulum-replay/pendulum_v1.1.0.h5", "sb-pendulum/expert_pendulum.npz"])
def test_real_datasets_in_rarer_layouts_are_never_misread(real_data, path):
    with pytest.raises(iql.UsageError, match="plainrl iql"):
        small_run("iql", dataset=str(real_data / path))


def test_on_shuffled_rows_only_flags_are_ends_and_a_time_limit_cannot_be_applied():
    order = np.random.default_rng(0).permutation(120)
    arrays = {key: array[order] for key, array in random_arrays().items() if key != "terminations"}
    arrays["dones"] = arrays.pop("truncations")
    np.testing.assert_array_equal(load(arrays, episode_ends="terminal")[0].terminated, arrays["dones"])
    with pytest.raises(iql.UsageError, match="--time-limit needs rows in time order"):
        load(arrays, time_limit=20)
