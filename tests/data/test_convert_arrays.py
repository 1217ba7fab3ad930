"""Arrays under any names and in any arrangement give the transitions that were recorded."""

import json
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

from plainrl import UsageError
from plainrl.data.loader import load_dataset
from tests.helpers.converting import (
    all_cut,
    assert_same,
    command,
    ends,
    random_episodes,
    refusal,
    run,
    split,
    write_hdf5,
)
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.recordings import npz, with_final, write_episodes

TRUTH = random_episodes(0)
STEPS = {name: TRUTH[name] for name in ("observations", "actions", "rewards")}
IDS = np.cumsum(ends(TRUTH)) - ends(TRUTH)


SPELLINGS = {
    "capitals": {name.title(): values for name, values in TRUTH.items()},
    "Terminals": STEPS | {"Terminals": TRUTH["terminations"], "Timeouts": TRUTH["truncations"]},
    "a unit": STEPS | {"Done (flag)": ends(TRUTH) * 1},
    "RLDS": STEPS | {"is_terminal": TRUTH["terminations"], "is_last": ends(TRUTH), "is_first": np.roll(ends(TRUTH), 1)},
    "dones beside terminals": STEPS | {"terminals": TRUTH["terminations"], "dones": ends(TRUTH)},
    "masks": STEPS | {"masks": ~TRUTH["terminations"], "dones_float": ends(TRUTH) * 1.0},
    "d3rlpy 1.0": STEPS | {"terminals": ends(TRUTH), "episode_terminals": ends(TRUTH), "discrete_action": False},
    "rounded": STEPS | {"next_observations": TRUTH["next_observations"].round(4)},
    "preallocated": {name: np.concatenate([values, np.zeros_like(values)]) for name, values in TRUTH.items()},
    "no flags": STEPS,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("user_block", [0, 1024])
def test_convert_reads_what_the_scripts_read(tmp_path, spelling, user_block):
    path = npz(SPELLINGS[spelling])
    if user_block:
        with h5py.File(path := tmp_path / "source.h5", "w", userblock_size=user_block) as file:
            file.update(SPELLINGS[spelling])
    answer = {"episode_ends": "cut"} if spelling == "rounded" else {}  # It has no flags.
    data = load_dataset(path, answer)
    columns = data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated
    assert_same(run(path, **answer), dict(zip(TRUTH, columns, strict=True)))
    assert len(data.returns) == (1 if spelling == "no flags" else ends(TRUTH).sum())


def test_a_slash_in_a_unit_makes_no_group(tmp_path):
    arrays = STEPS | {"Done (0/1)": ends(TRUTH)}
    for path in npz(arrays), write_hdf5(tmp_path / "source.h5", arrays):
        np.testing.assert_array_equal(run(path)["terminations"], ends(TRUTH))


def test_faults_are_named_as_the_scripts_name_them(capsys):
    assert "contradict" in refusal(npz(STEPS | {"terminals": ends(TRUTH), "masks": np.ones(len(IDS))}))
    run(npz(SPELLINGS["preallocated"]))
    assert f"{len(IDS)} rows at the ends hold only zeros" in capsys.readouterr().err
    run(npz(STEPS | {"observations": 1.7e9 + 0.02 * np.arange(len(IDS))}))
    assert "column 0 of observations" in capsys.readouterr().err
    assert "rewards in " in (message := refusal(npz(STEPS | {"rewards": np.where(IDS == 1, np.nan, 0)})))
    assert f"in row {(IDS == 1).argmax()}, is empty or NaN" in message


def test_the_advice_on_an_unused_array_works():
    for name, values, flags in (
        ("run_id", IDS, {"episode": ("run_id",)}),
        ("was_reset", ends(TRUTH), {"done": "was_reset"}),
    ):
        path = npz(STEPS | {name: values})
        assert re.search(f"{name} looks like an end flag.*--truncated none", refusal(path))
        assert ends(run(path, truncated="none")).sum() == 1
        assert_same(run(path, **flags, episode_ends="cut"), trimmed(all_cut(TRUTH)))
    assert (
        ends(run(npz(STEPS | {"run": IDS.astype(str)}), episode=("run",), episode_ends="cut")).sum()
        == ends(TRUTH).sum()
    )
    assert "returns to an earlier episode" in refusal(npz(STEPS | {"run": IDS % 2}), episode=("run",))


def test_flags_name_the_arrays():
    obs, later = TRUTH["observations"], TRUTH["next_observations"]
    path = npz(
        {"q": obs[:, :2], "dq": obs[:, 2:], "next_q": later[:, :2], "next_dq": later[:, 2:], "u": TRUTH["actions"]}
        | {"score": TRUTH["rewards"], "fell": TRUTH["terminations"], "late": TRUTH["truncations"]}
    )
    assert "--obs, --action" in refusal(path)
    found = run(path, obs=("q", "dq"), action=("u",), reward="score", terminated="fell", truncated="late")
    assert_same(found, TRUTH)
    assert found["obs_names"][:3].tolist() == ["q_0", "q_1", "dq_0"] and found["action_names"].tolist() == [
        "u_0",
        "u_1",
    ]


def stacked(final, fill=0.0, sticky=False):
    """[episodes, T, ...], with the shorter episodes padded."""
    episodes = [each | {"observations": with_final(each)} if final else each for each in split(TRUTH)]

    def padded(name):
        rows = max(len(each[name]) for each in episodes)
        how = {"mode": "edge"} if sticky else {"constant_values": fill if TRUTH[name].dtype.kind == "f" else 0}
        return [np.pad(e[name], [(0, rows - len(e[name]))] + [(0, 0)] * (e[name].ndim - 1), **how) for e in episodes]

    return {name: np.array(padded(name)) for name in TRUTH if name != "next_observations"}


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("padding", [{}, {"fill": np.nan}, {"sticky": True}, {"fill": 7.0}])
def test_arrays_by_episode(final, padding):
    lengths = {"lengths": np.bincount(IDS)} if padding.get("fill") == 7 else {}
    assert_same(run(npz(stacked(final, **padding) | lengths)), TRUTH if final else trimmed(TRUTH))


def test_the_command_that_a_script_prints_works(monkeypatch):
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(4, 7, 3)).astype("f").cumsum(1), rng.integers(3, size=(4, 6))
    npz({"obs": obs, "actions": action, "rewards": rng.normal(size=(4, 6))}, "my log.npz")
    with pytest.raises(UsageError) as error:
        load_dataset(Path("my log.npz"))
    words = shlex.split(re.search("plainrl convert (.*)", str(error.value))[1])
    assert command(*words) is None
    found = np.load(words[-1])
    np.testing.assert_array_equal(found["next_observations"], obs[:, 1:].reshape(24, 3))
    assert found["actions"].tolist() == action.ravel().tolist() and found["truncations"].sum() == 4


def test_steps_first():
    rng = np.random.default_rng(0)
    obs = (np.arange(21)[:, None, None] / 100 + rng.normal(size=(4, 3))).astype("f")
    rest = {"actions": rng.normal(size=(20, 4, 2)), "rewards": rng.normal(size=(20, 4))}
    assert "add --steps-first" in refusal(npz({"obs": obs[:-1]} | rest))
    assert "add --steps-first" in refusal(npz({"obs": obs[:-1], "next_obs": obs[1:]} | rest))
    assert "add --steps-first" in refusal(path := npz({"obs": obs} | rest))
    np.testing.assert_array_equal(run(path, steps_first=True)["next_observations"][:20], obs[1:, 0])


def test_rewards_for_whole_episodes_are_asked_about():
    path = npz({"obs": np.ones((4, 6, 3)), "actions": np.ones((4, 6, 2)), "rewards": np.arange(4)})
    assert "If they are episodes" in refusal(path)
    assert run(path, trust_rows=True)["actions"].shape == (3, 12)


def test_no_transition_crosses_a_reset_within_a_row_of_t_plus_1():
    batch = {name: values[None] for name, values in TRUTH.items() if name != "next_observations"}
    assert_same(run(npz(batch | {"observations": with_final(TRUTH)[None]})), trimmed(TRUTH))


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("kind", ["npz", "hdf5", "folders", "groups"])
def test_a_file_folder_or_group_per_episode(tmp_path, capsys, kind, final):
    source = write_episodes(tmp_path / "eps", kind, final)
    found = run(source)
    assert_same(found, TRUTH if final else trimmed(TRUTH))
    assert "Leaving out: obs/camera (images), obs/task (not numbers)" in capsys.readouterr().out
    assert found["obs_names"][:3].tolist() == ["obs/arm/q_0", "obs/arm/q_1", "obs/speed_0"]
    np.testing.assert_array_equal(
        run(source, obs=("speed", "arm"))["observations"], np.roll(found["observations"], -2, 1)
    )


def test_episodes_without_flags_and_a_folder_marks_success(tmp_path):
    folder = write_episodes(tmp_path / "eps", "folders")
    assert_same(run(folder, terminated="none", truncated="none", episode_ends="cut"), all_cut(TRUTH))
    assert np.flatnonzero(run(folder, reward_from="success")["rewards"]).tolist() == [np.flatnonzero(ends(TRUTH))[1]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: a | {"action": a["action"][:, :1]}, r"ep9.npz has action \(1 wide\) where .*ep7.npz has action \(2"),
        (lambda a: a | {"reward": a["reward"][:-1]}, "reward in .*ep9.npz has shape"),
        (lambda a: a | {"obs/speed": a["obs/speed"][:-1]}, "in .*ep9.npz has shape"),
        (lambda a: {k: v[:-1] if "obs" in k else v for k, v in a.items()}, "ep9.npz has nothing where .* a final"),
        (lambda a: {k: v for k, v in a.items() if k != "reward"}, "ep9.npz has no rewards"),
        (lambda a: a | {"action": np.array([{}] * len(a["action"]))}, "ep9.npz holds pickled objects"),
    ],
)
def test_an_episode_that_differs_is_named(tmp_path, change, cause):
    folder = write_episodes(tmp_path / "eps", "npz")
    npz(change(dict(np.load(folder / "ep9.npz"))), folder / "ep9.npz")
    assert re.search(cause, refusal(folder))


@pytest.mark.parametrize(("kind", "name"), [("npz", "ep9.npz"), ("hdf5", "ep9.hdf5"), ("folders", "ep9/action.npy")])
def test_a_cut_off_episode_is_named(tmp_path, kind, name):
    folder = write_episodes(tmp_path / "eps", kind)
    whole = (folder / name).read_bytes()
    for size in 0, len(whole) // 2, len(whole) - 9:
        (folder / name).write_bytes(whole[:size])
        assert name in (message := refusal(folder)) and "copy it again" in message


def test_out_forgotten(tmp_path, monkeypatch, capsys):
    files = sorted(write_episodes(tmp_path / "eps", "npz").iterdir())
    before = files[-1].read_bytes()
    unnumbered = npz(dict(np.load(files[0])), "eps/zebra.npz")
    for words in files, [*files, "--overwrite"], ["eps", files[-1], "--overwrite"], [*files, unnumbered, "--overwrite"]:
        assert command(*words) == 2
        assert "looks like one of the recordings" in (said := capsys.readouterr().err) and "--overwrite" not in said
    assert files[-1].read_bytes() == before
    unnumbered.unlink()
    for out in "eps/all.npz", "eps/all.npz", "other.npz":  # An earlier output is neither a recording nor a source.
        assert command("eps", out, "--overwrite") is None
        assert_same(np.load(out), TRUTH)


def test_a_valid_file_is_never_called_damaged(tmp_path):
    np.save("one.npy", np.zeros(3))
    (tmp_path / "empty").mkdir()
    (tmp_path / "log.wav").write_bytes(b"RIFF0000WAVE")
    odd = write_hdf5(
        tmp_path / "odd.h5", {"link": h5py.SoftLink("/nowhere"), "none": h5py.Empty("f"), "kind": np.dtype("f")}
    )
    for path in tmp_path / "one.npy", tmp_path / "empty", tmp_path / "log.wav", odd:
        assert "damaged" not in refusal(path).replace(str(tmp_path), "")
    with h5py.File(odd, "a") as file:
        file.update(TRUTH)
    assert_same(run(odd), TRUTH)


def test_episodes_as_several_sources_or_as_npy_files(tmp_path, monkeypatch):
    for kind in "hdf5", "folders":
        folder = write_episodes(tmp_path / kind, kind)
        episodes = sorted(folder.iterdir(), key=lambda path: int(path.stem[2:]))
        assert command(*episodes, f"{kind}.npz") is None
        assert_same(np.load(f"{kind}.npz"), TRUTH)
    (tmp_path / "npy").mkdir()
    for name, values in TRUTH.items():
        np.save(tmp_path / "npy" / name, values)
    assert_same(run(tmp_path / "npy"), TRUTH)


def test_a_decision_per_row():
    found = run(npz(STEPS | {"dones": ends(TRUTH)}), one_step=True)
    flags = {"terminations": IDS >= 0, "truncations": IDS < 0}
    assert_same(found, STEPS | flags | {"next_observations": STEPS["observations"]})


@pytest.mark.parametrize("notes", ["about.json", "summary.json"])
@pytest.mark.parametrize("each_step", [False, True])
def test_success_in_two_of_an_episodes_files_must_agree(tmp_path, notes, each_step):
    for number, episode in enumerate(split(TRUTH)):
        (folder := tmp_path / "eps" / f"ep{number}").mkdir(parents=True)
        npz(episode | {"success": (number == 1) & (ends(episode) if each_step else True)}, folder / "data.npz")
        (folder / notes).write_text(json.dumps({"success": number == 1}))
    found = run(folder.parent, reward_from="success")
    assert np.flatnonzero(found["rewards"]).tolist() == [np.flatnonzero(ends(TRUTH))[1]]
    (folder / notes).write_text('{"is_success": true}')
    assert f"{folder} disagree" in refusal(folder.parent, reward_from="success")
