"""The convert command: its output file, its flags, and real datasets."""

import numpy as np
import pytest

from plainrl import UsageError
from plainrl.data.loader import load_dataset
from tests.helpers.converting import (
    NAMES,
    assert_same,
    command,
    ends,
    random_episodes,
    real_data,
    refusal,
    run,
    without_final_observations,
)


@pytest.fixture
def source(tmp_path):
    np.savez(tmp_path / "source.npz", **random_episodes(0))
    return tmp_path / "source.npz"


def test_the_command_writes_six_arrays_and_prints_the_summary(source, tmp_path, monkeypatch, capsys):
    assert command(source, tmp_path / "new" / "out.npz") is None
    with np.load(tmp_path / "new" / "out.npz") as file:
        assert tuple(file) == NAMES
        assert_same(file, random_episodes(0))
    assert f"Data: {len(random_episodes(0)['rewards'])} transitions" in capsys.readouterr().out


def test_an_existing_output_needs_a_flag(source, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out.npz"
    out.write_bytes(b"precious")
    assert command(source, out) == 2
    assert out.read_bytes() == b"precious"
    assert capsys.readouterr().err == f"Error: {out} already exists; choose another name, or add --overwrite.\n"
    assert command(source, out, "--overwrite") is None
    assert out.read_bytes().startswith(b"PK")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("source.npz source.npz --overwrite", "also an input"),
        ("source.npz out.csv", "name a .npz file"),
        ("source.npz source.npz/out.npz", "cannot write"),
        ("absent.csv out.npz", "not a file"),
        ("source.npz", "a SOURCE and OUT"),
        ("source.npz ./source.npz out.npz", "named twice"),
        ("source.npz out.npz --time-limit 0", "--time-limit is 0"),
        ("source.npz out.npz --env-id Absent-v0", "cannot find Absent-v0"),
        ("source.npz out.npz --reward score", "no array of source.npz matches --reward score"),
        ("source.npz out.npz --sheet Monday", "--sheet does not apply"),
        ("source.npz out.npz --done a --done b", "--done is given twice"),
        ("source.npz out.npz --reward none --reward-from success", "give one of them"),
        ("source.npz out.npz --one-step --done terminations", "leave out --done"),
        ("source.npz out.npz --action-type discrete", "no whole number"),
    ],
)
def test_bad_arguments_change_nothing(source, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(source.parent)
    before = source.read_bytes()
    assert command(*words.split()) == 2
    assert cause in capsys.readouterr().err
    assert list(source.parent.iterdir()) == [source] and source.read_bytes() == before


def test_discreteness_reaches_the_scripts(source):
    truth = random_episodes(1, discrete=True)
    np.savez(source, **truth)
    assert run(source)["actions"].dtype == np.int64
    data = load_dataset(source.with_name("converted.npz"))
    assert data.discrete
    np.testing.assert_array_equal(data.reward, truth["rewards"])
    assert "discrete_action" not in run(source, action_type="continuous")


def test_the_environments_limit_tells_cuts_from_terminals(source):
    rows = np.arange(250.0)
    np.savez(source, obs=rows, next_obs=rows + 1, actions=rows / 2, rewards=rows, dones=np.isin(rows, [199, 249]))
    for flags in {"env_id": "Pendulum-v1"}, {"time_limit": 200}:
        found = run(source, **flags)
        assert (found["truncations"].nonzero()[0].tolist(), found["terminations"].nonzero()[0].tolist()) == (
            [199],
            [249],
        )
    assert not run(source, episode_ends="cut")["terminations"].any()


def test_an_unknown_layout_lists_its_arrays(source):
    np.savez(source, x=[1], y=[2])
    assert "holds x, y, which is no known layout" in refusal(source)


@pytest.mark.parametrize("layout", ["hdf5", "arrow"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(tmp_path, monkeypatch, layout):
    import gymnasium as gym
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, actions = gym.make("CartPole-v1", max_episode_steps=5), [0, 1, 0, 1, 0]
    seen = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]
    ends = {"terminations": [False] * 5, "truncations": [False] * 4 + [True]}
    episode = minari.data_collector.EpisodeBuffer(
        id=0, observations=np.array(seen), actions=np.array(actions), rewards=[1.0] * 5, infos={}, **ends
    )
    minari.create_dataset_from_buffers("tiny-v0", [episode], env, data_format=layout)
    for name in "tiny-v0", tmp_path / "tiny-v0":
        found = run(name, tmp_path)
        np.testing.assert_array_equal(found["next_observations"], seen[1:])
        assert found["actions"].tolist() == actions and found["discrete_action"]


@pytest.mark.parametrize(
    ("name", "transitions", "episodes", "terminals", "mean_return"),
    [
        ("d3rlpy1-pendulum-replay/pendulum_v1.1.0.h5", 99_000, 500, 0, -180.5),
        ("d3rlpy1-cartpole-replay/cartpole_v1.1.0.h5", 99_732, 1_582, 1_448, 63.1),
        ("minari-door-human/D4RL/door/human-v2", 6_729, 25, 0, 802.8),
        ("sb-pendulum/expert_pendulum.npz", 19_900, 100, 0, -149.9),
        ("imitation-pendulum/final.npz", 11_200, 56, 0, -189.4),
        ("coach-acrobot-csv/acrobot_dataset.csv", 9_804, 30, 17, -326.2),
        ("guda-robot-soccer/10_episodes.hdf5", 20_000, 10, 0, 23.3),
    ],
)
def test_real_datasets(tmp_path, capsys, name, transitions, episodes, terminals, mean_return):
    limit = {"coach": 500, "guda": 2_000}.get(name.partition("-")[0])  # These files do not say that it is one.
    if limit:
        with pytest.raises(UsageError, match=f"--time-limit {limit}"):
            run(real_data(name), tmp_path)
    found = run(real_data(name), tmp_path, time_limit=limit)
    assert (len(found["rewards"]), ends(found).sum(), found["terminations"].sum()) == (transitions, episodes, terminals)
    assert f"mean return {mean_return}" in capsys.readouterr().out
    assert ("discrete_action" in found) == ("cartpole" in name or "acrobot" in name)
    assert_same(run(tmp_path / "converted.npz", tmp_path / "again"), found)


@pytest.mark.parametrize(
    ("name", "rows", "ring_ends"),
    [
        ("tianshou_partial.hdf5", 130, [129]),
        ("tianshou_vector.hdf5", 270, [69, 169, 269]),
        ("tianshou_wrapped_no_next.hdf5", 200, None),
        ("d3rlpy2.h5", 125, None),
    ],
)
def test_files_that_the_libraries_wrote(tmp_path, name, rows, ring_ends):
    path = real_data("library-written") / name
    with np.load(path.with_suffix(".truth.npz")) as file:
        truth = {key: file[key][:rows] for key in NAMES}
    truth["rewards"] = truth["rewards"].astype(np.float32)
    truth["truncations"][ring_ends or []] = True
    truth["truncations"] &= ~truth["terminations"]
    assert_same(run(path, tmp_path), truth if ring_ends else without_final_observations(truth))
