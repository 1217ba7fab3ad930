"""LeRobot folders, Isaac Lab's demos, logs without rewards, several sources, and the names that go with them."""

import re
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import bcq_discrete
from plainrl.data.loader import load_dataset
from tests.helpers import recordings as layouts
from tests.helpers.converting import (
    all_cut,
    assert_same,
    command,
    ends,
    notes,
    random_episodes,
    real_data,
    refusal,
    run,
    split,
    write_hdf5,
)
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.recordings import JOINTS, episode_ids, frame, lerobot, npz, save, write_episodes

TRUTH = random_episodes(0)
STOPPED = trimmed(all_cut(TRUTH))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot(tmp_path, capsys, version):
    found = run(folder := lerobot(tmp_path / "arm", version))
    assert_same(found, STOPPED)
    assert found["obs_names"].tolist() == JOINTS and found["action_names"].tolist() == JOINTS[:2]
    assert "Leaving out: observation.images.top (video)" in capsys.readouterr().out
    assert run(folder, reward_from="success")["rewards"].sum() == 4

    last = max(folder.glob("data/*/*"))
    table = pq.read_table(last)
    pq.write_table(table.drop_columns("action"), last)
    assert f"{last.name} lacks action" in refusal(folder)
    pq.write_table(table.set_column(0, "action", table["observation.state"]), last)
    assert "does not have the 2 values" in refusal(folder)
    pq.write_table(table.take([1, 0, *range(2, len(table))]), last)
    assert "breaks off after frame" in refusal(folder)
    last.write_bytes(last.read_bytes()[:-50])
    assert re.search(f"{last.name} .*cut off", refusal(folder))
    last.unlink()
    assert "meta/info.json says 42 in 8" in refusal(folder)
    (folder / "meta" / "info.json").write_text('{"codebase_version": "v1.6"}')
    assert "is LeRobot v1.6" in refusal(folder)
    (folder / "meta" / "info.json").write_text('{"codebase_')
    assert re.search("info.json .*cut off", refusal(folder))


def isaac_lab(folder):
    stored = {}
    for number, episode in enumerate(split(TRUTH)):
        obs = episode["observations"]
        demo = {"actions": episode["actions"], "obs/policy/a": obs[:, :1], "obs/policy/b": obs[:, 1:]}
        demo |= {"obs/rgb/table": np.zeros((len(obs), 4, 4, 3), np.uint8), "obs/task": ["lift"] * len(obs)}
        stored |= {
            f"data/demo_{number}/{name}": v for name, v in (demo | {"initial_state/robot/pose": obs[:1]}).items()
        }
    with h5py.File(write_hdf5(folder / "demos.hdf5", stored), "a") as file:
        for number in range(len(split(TRUTH))):
            file[f"data/demo_{number}"].attrs["success"] = number % 2 == 0
        file.create_group("data/demo_99").attrs["num_samples"] = 0
    return folder / "demos.hdf5"


def test_isaac_lab(tmp_path, capsys):
    found = run(path := isaac_lab(tmp_path), reward_from="success")
    won = np.isin(np.arange(len(STOPPED["rewards"])), np.flatnonzero(ends(STOPPED))[::2])
    assert_same(found, STOPPED | {"rewards": won, "terminations": won, "truncations": ends(STOPPED) & ~won})
    assert "Leaving out: rgb/table (images), task (not numbers)" in capsys.readouterr().out
    assert found["obs_names"][:2].tolist() == ["policy/a", "policy/b_0"] and "plainrl" not in found
    assert_same(run(path, reward_from="success", episode_ends="cut"), found)
    assert run(path, reward="none", obs=("a",))["observations"].shape[1] == 1
    with h5py.File(path, "a") as file:
        del file["data/demo_3"].attrs["success"]
        del file["data/demo_4/obs/policy/b"]
        file["data/demo_4/obs/policy/b"] = np.zeros((len(file["data/demo_4/actions"]), 2))
    assert re.search("demo_3 .* no mark of success.*--success all", refusal(path, reward_from="success"))
    assert "in episode 4" in refusal(path, reward="none")


WITHOUT_REWARDS = {
    "table": lambda folder: save(frame(TRUTH, "terminations", "truncations").drop(columns="rewards"), folder / "a.csv"),
    "arrays": lambda folder: npz({name: values for name, values in TRUTH.items() if name != "rewards"}),
    "isaac lab": isaac_lab,
    "ogbench": lambda folder: layouts.ogbench(folder, TRUTH)[0],
    "lerobot": lambda folder: lerobot(
        folder / "arm", episodes=[{key: each[key] for key in ("observations", "actions")} for each in split(TRUTH)]
    ),
}
SOURCES = WITHOUT_REWARDS | {"episodes": lambda folder: write_episodes(folder / "eps", "npz")}
SOURCES |= {kind.__name__: lambda folder, kind=kind: kind(folder, TRUTH)[0] for kind in layouts.KINDS}


@pytest.fixture
def scoring(tmp_path, monkeypatch):
    """Writes the module `scoring`, with a function `reward` that returns this."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(result):
        sys.modules.pop("scoring", None)
        Path("scoring.py").write_text(f"import numpy as np\ndef reward(obs, action, next_obs):\n    return {result}\n")
        return "scoring:reward"

    yield write
    sys.modules.pop("scoring", None)


@pytest.mark.parametrize("kind", SOURCES)
def test_the_three_ways_on_work_for_every_source(tmp_path, scoring, kind):
    source = SOURCES[kind](tmp_path)
    if kind in WITHOUT_REWARDS:
        assert re.search("--reward none.*--reward-from success.*--success all.*module:function", refusal(source))
    cloned = run(source, reward="none")
    assert not cloned["rewards"].any() and notes(cloned) == {"no_rewards": True}
    found = run(source, reward_from="success", success="all")
    last = ends(cloned)
    assert_same(found, cloned | {"rewards": last, "terminations": last, "truncations": last & False})
    function = scoring("next_obs[:, 0] - obs[:, 1] * action[:, 0]")
    lacks_successors = kind in ("table", "d3rlpy2", "d4rl", "dppo")
    if lacks_successors:
        assert "uses next_obs, which the log lacks" in refusal(source, reward_from=function)
    found = run(source, reward_from=function, trust_rows=lacks_successors)
    made = cloned["next_observations"][:, 0] - cloned["observations"][:, 1] * cloned["actions"][:, 0]
    assert_same(found, cloned | {"rewards": made})
    assert "plainrl" not in found


@pytest.mark.parametrize("kind", ["table", "arrays", "tianshou"])
def test_success_as_the_file_marks_it(tmp_path, kind):
    truth, marks = all_cut(TRUTH), np.isin(np.arange(len(ends(TRUTH))), np.flatnonzero(ends(TRUTH))[[1, 4]])
    if kind == "table":
        path = save(frame(truth, "truncations").assign(Success=np.where(marks, "yes", "")), tmp_path / "a.csv")
    elif kind == "arrays":
        path = npz({name: values for name, values in truth.items() if "next" not in name} | {"infos/is_success": marks})
    else:
        with h5py.File(path := layouts.tianshou(tmp_path, truth)[0], "a") as file:
            file["_meta/info/is_success"] = np.append(marks, [False] * 4)
    found = run(path, reward_from="success")
    assert found["rewards"].nonzero()[0].tolist() == np.flatnonzero(ends(found))[[1, 4]].tolist()
    assert "--success" in refusal(path, success="won")


def test_success_in_minaris_infos(tmp_path):
    folder = real_data("minari-door-human/D4RL/door/human-v2")
    with h5py.File(folder / "data" / "main_data.hdf5") as file:
        won = sum(episode["infos/success"][()].any() for episode in file.values())
    assert run(folder, tmp_path, reward_from="success")["rewards"].sum() == won > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_with_a_text_member(tmp_path, monkeypatch, capsys):
    import minari
    from gymnasium import spaces

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observations = {"mission": ["go"] * 4, "place": np.arange(8, dtype="f").reshape(4, 2)}
    flags = {"terminations": [0, 0, 1], "truncations": [0, 0, 0], "rewards": [0.0, 0.0, 1.0], "infos": {}}
    episode = minari.data_collector.EpisodeBuffer(id=0, observations=observations, actions=np.array([0, 1, 0]), **flags)
    seen = spaces.Dict(mission=spaces.Text(5), place=spaces.Box(0, 9, (2,)))
    minari.create_dataset_from_buffers("words-v0", [episode], observation_space=seen, action_space=spaces.Discrete(2))
    found = run("words-v0", tmp_path)
    assert found["obs_names"].tolist() == ["place_0", "place_1"] and found["terminations"].tolist() == [0, 0, 1]
    assert "mission" in capsys.readouterr().out


def test_a_function_that_ignores_next_obs_needs_none(scoring):
    source = npz({name: values for name, values in TRUTH.items() if "next" not in name})
    found = run(source, reward_from=scoring("obs[:, 0]"))
    assert_same(found, trimmed(TRUTH) | {"rewards": found["observations"][:, 0]})


def test_a_function_may_give_terminals(scoring):
    found = run(npz(all_cut(TRUTH)), reward_from=scoring("obs[:, 0], next_obs[:, 0] > 1"))
    over = TRUTH["next_observations"][:, 0] > 1
    assert_same(
        found,
        TRUTH | {"rewards": TRUTH["observations"][:, 0], "terminations": over, "truncations": ends(TRUTH) & ~over},
    )


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("obs", r"rewards of shape \(42, 11\) for 42 transitions"),
        ("None", r"rewards of shape \(\)"),
        ("obs[:, 0] * np.nan", "nan among the rewards, in row 0"),
        ("obs[:, 0], obs[:, 1]", "among the terminals"),
        ("obs[:, 99]", "IndexError.*scoring.py:3"),
        ("(", "cannot import scoring"),
    ],
)
def test_a_function_that_fails_is_named(scoring, result, cause):
    assert re.search(cause, refusal(npz(TRUTH), reward_from=scoring(result)))
    assert "module:function" in refusal(npz(TRUTH), reward_from="scoring")


def test_several_sources_are_joined_by_name(tmp_path, monkeypatch, capsys):
    one, other = TRUTH, {name: values[-9:] for name, values in TRUTH.items()}
    tables = [frame(each, "next_observations", "terminations", "truncations") for each in (one, other)]
    save(tables[0], tmp_path / "a.csv")
    run(
        save(tables[1], tmp_path / "b.csv"),
        obs=("observations_1", "observations_*"),
        next_obs=("next_observations_1", "next*"),
    )
    npz(other, "c.npz")
    assert command("a.csv", "converted.npz", "c.npz", "all.npz") is None
    assert_same(np.load("all.npz"), {name: np.concatenate([one[name], other[name], other[name]]) for name in one})
    assert "Data: 60 transitions" in capsys.readouterr().out

    save(tables[1].rename(columns=lambda name: name.replace("ions_3", "ions_x")), tmp_path / "d.csv")
    npz(other | {"actions": other["actions"][:, 0]}, "e.npz")
    run(tmp_path / "c.npz", reward="none")
    for words, cause in [
        ("c.npz a.csv d.csv", "d.csv lack observations_3 and add observations_x"),
        ("a.csv d.csv", "d.csv has observations_0.*observations_x"),
        ("c.npz e.npz", "e.npz has 1 action columns and c.npz 2"),
        ("c.npz converted.npz", "only one of c.npz and converted.npz has rewards"),
    ]:
        assert command(*words.split(), "no.npz") == 2
        assert re.search(cause, capsys.readouterr().err) and not Path("no.npz").exists()


def test_joined_actions_and_categories_survive_converting_and_joining(tmp_path):
    flags = dict(one_step=True, categorical=("city",), action=("gear", "turn"), action_type="discrete")
    for name, rows in ("a", "Oslo,2,-1,1\nRome,1,1,0\nOslo,2,-1,1\n"), ("b", "Bern,1,0,1\nRome,2,-1,0\n"):
        Path(f"{name}.csv").write_text("city,gear,turn,reward\n" + rows)
        found = run(tmp_path / f"{name}.csv", **flags)
        Path("converted.npz").rename(f"{name}.npz")
    kept = {
        "categories": {"city": ["Bern", "Rome"]},
        "action_table": [[1, 0], [2, -1]],
        "action_columns": ["gear", "turn"],
    }
    assert notes(found) == kept and found["actions"].tolist() == [0, 1]
    again = run(tmp_path / "b.npz")
    assert again.keys() == found.keys() and all(np.array_equal(again[name], found[name]) for name in found)
    assert load_dataset(Path("b.npz")).about.items() >= kept.items()

    both = run(tmp_path / "a.npz", more_sources=("b.npz",))
    assert both["obs_names"][both["observations"].argmax(1)].tolist() == [
        f"city={c}" for c in ("Oslo", "Rome", "Oslo", "Bern", "Rome")
    ]
    assert np.array(notes(both)["action_table"])[both["actions"]].tolist() == [
        [2, -1],
        [1, 1],
        [2, -1],
        [1, 0],
        [2, -1],
    ]


def bcq_return(steps, **options):
    quick = dict(env_id="CartPole-v0", lr=1e-3, eval_freq=0, log_freq=0, compile=False, device="cpu", run_dir="run")
    summary = bcq_discrete.train(bcq_discrete.Args(dataset="converted.npz", steps=steps, **quick | options))
    return summary["eval_return"]


@pytest.mark.long
def test_bcq_balances_the_pole_from_rllibs_shards(tmp_path):
    run(real_data("rllib-cartpole/parquet"), tmp_path)
    assert bcq_return(1_000, unlikely_action_threshold=0.8) >= 190


@pytest.mark.long
def test_bcq_balances_the_pole_from_bonsais_random_steps(tmp_path, scoring):
    fallen = "(abs(next_obs[:, 2]) > 0.21) | (abs(next_obs[:, 0]) > 2.4)"
    run(real_data("bonsai-cartpole"), tmp_path, reward_from=scoring(f"1 - abs(next_obs[:, 2]) / 0.21, {fallen}"))
    assert bcq_return(2_000, gamma=0.9, target_update_freq=100) >= 80


def only(truth, numbers):
    return {name: np.concatenate([split(truth)[number][name] for number in sorted(numbers)]) for name in truth}


@pytest.mark.parametrize("share, count", [("0.3", 2), (0.5, 4), ("75%", 6), ("0.001", 1), ("1", 8)])
def test_keep_the_best_share_by_return(share, count):
    best = np.argsort([-episode["rewards"].sum() for episode in split(TRUTH)])[:count]
    assert_same(run(npz(TRUTH), keep=share), only(TRUTH, best))


@pytest.mark.parametrize("kind", ["arrays", "table", "lerobot", "two sources"])
def test_keep_the_successes_with_their_own_rewards(tmp_path, kind):
    won = ends(TRUTH) & (episode_ids(TRUTH) % 2 == 0)
    flags, truth = {"keep": "success"}, TRUTH
    if kind == "table":
        table = frame(TRUTH, "terminations", "truncations").assign(good=won)
        source, flags, truth = save(table, tmp_path / "log.csv"), flags | {"success": "good"}, trimmed(TRUTH)
    elif kind == "lerobot":
        source, truth = lerobot(tmp_path / "arm"), STOPPED
    else:
        source = npz(TRUTH | {"success": won})
    wanted = only(truth, [0, 2, 4, 6])
    if kind == "two sources":
        flags["more_sources"] = (npz(TRUTH | {"success": ends(TRUTH) & (episode_ids(TRUTH) == 1)}, "b.npz"),)
        wanted = {name: np.concatenate([values, split(TRUTH)[1][name]]) for name, values in wanted.items()}
    assert_same(run(source, **flags), wanted)
    assert notes(cloned := run(source, reward="none", **flags)) == {"no_rewards": True}
    np.testing.assert_array_equal(cloned["actions"], wanted["actions"])
    assert run(source, reward_from="success", **flags)["rewards"].sum() == ends(wanted).sum()


@pytest.mark.parametrize(
    "change, flags, cause",
    [
        *(({}, {"keep": word}, "such as 0.3") for word in ("30", "0", "nan", "best", "")),
        ({}, {"keep": "success"}, "does not mark success"),
        ({"success": ends(TRUTH) * 0}, {"keep": "success"}, "no episode is marked"),
        ({}, {"keep": "0.3", "reward": "none"}, "needs the rewards"),
        ({"rewards": ends(TRUTH) * 1.0}, {"keep": "0.3"}, "all have 1"),
    ],
)
def test_keep_is_refused_where_it_has_nothing_to_go_by(change, flags, cause):
    assert cause in refusal(npz(TRUTH | change), **flags)
