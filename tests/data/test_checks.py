"""Logs whose rows make no sense as they stand are fixed or refused, and sound ones pass."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from plainrl import UsageError
from plainrl.data.loader import load_dataset
from tests.helpers.converting import assert_same, command, ends, plainrl, refusal, run, split
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.motions import as_arrays, point, reaching, vector_loop, without
from tests.helpers.recordings import episode_ids, frame, lerobot, npz, save, with_final

POINT = point()
ARM = reaching()
NEXT = "next_observations"
CLONE = {"reward": "none"}


def only(arrays, rows):
    return {name: values[rows] for name, values in arrays.items()}


def after_step():
    return without(POINT, NEXT) | {"observations": POINT[NEXT]}


def test_observations_written_after_the_step_are_realigned_on_request():
    path = npz(after_step())
    assert "--obs-after-step" in refusal(path)
    assert_same(run(path, obs_after_step=True), only(POINT, np.arange(800) % 20 > 0), 1e-6)


def test_a_shift_is_found_although_a_column_follows_from_the_others():
    arrays, real = vector_loop("CartPole-v1", 600)
    arrays = only(arrays, real)
    assert "--obs-after-step" in refusal(npz(without(arrays, NEXT) | {"observations": arrays[NEXT]}))


def test_dummy_first_rows_are_realigned():
    Path("episodes").mkdir()
    step = np.arange(21)
    for number, episode in enumerate(split(POINT)):
        arrays = {"observation": with_final(episode), "action": np.vstack([[0], episode["actions"]])}
        arrays |= {"reward": np.append(0, episode["rewards"]), "is_first": step == 0, "is_last": step == 20}
        npz(arrays | {"is_terminal": step < 0, "discount": np.ones(21)}, f"episodes/{number}.npz")
    assert_same(run(Path("episodes")), POINT, 1e-6)


def test_an_operator_who_starts_at_rest_is_not_realigned():
    arrays = point(at_rest=True) | {"rewards": POINT["truncations"] * 1.0}
    assert_same(run(npz(arrays)), arrays, 1e-6)


@pytest.mark.parametrize("copied", [[0, 1], [1]])
def test_an_action_that_copies_the_state(copied):
    actions = ARM["actions"].copy()
    actions[:, copied] = ARM["observations"][:, copied]
    folder = lerobot(Path("arm"), episodes=split(ARM | {"actions": actions}))
    assert re.search(f"action column {copied[0]} is a copy.*--next-state-as-target", refusal(folder))
    assert_same(run(folder, next_state_as_target=True), trimmed(ARM), 1e-5)
    assert "leave out --next-state-as-target" in refusal(npz(ARM), next_state_as_target=True)


@pytest.mark.parametrize("arrays", [POINT, without(POINT, NEXT)])
def test_steps_and_environments_as_axes(arrays):
    path = npz({name: v.reshape(4, -1, *v.shape[1:]).swapaxes(0, 1) for name, v in arrays.items()})
    assert "--steps-first" in refusal(path)
    assert_same(run(path, steps_first=True), POINT if NEXT in arrays else trimmed(POINT), 1e-6)


def test_shuffled_rows_without_next_observations():
    order = np.random.default_rng(0).permutation(1200)
    arrays = only(without(point(60), NEXT, "truncations"), order)
    assert "does not follow from the row before it" in refusal(npz(arrays))


def test_reversed_rows_without_a_clock():
    table = frame(POINT).assign(episode=episode_ids(POINT))[::-1]
    assert "reverse the rows" in refusal(save(table, Path("log.csv")))


@pytest.mark.parametrize("name", ["run", "batch"])
def test_an_episode_id_under_another_name(name):
    path = save(frame(POINT).assign(**{name: episode_ids(POINT)}), Path("log.csv"))
    assert "--episode" in refusal(path)
    assert_same(run(path, episode=(name,)), trimmed(POINT), 1e-6)


def test_recordings_saved_as_one_episode():
    folder = lerobot(Path("arm"), "v2.1", [ARM])
    assert re.search("jump at once.* in 29 of.*--cut-at-jumps", refusal(folder))
    assert_same(run(folder, cut_at_jumps=True), trimmed(ARM), 1e-5)


def sticky_recordings():
    """Each goes on for a few rows after its success, with the flag set."""
    rng = np.random.default_rng(0)
    for _ in range(30):
        steps = rng.integers(18, 30)
        path = np.linspace(rng.uniform(2, 3), 0, steps + 1)[:, None]
        done = np.arange(steps) >= steps - rng.integers(2, 9)
        yield {"obs": path, "actions": np.diff(path, axis=0), "rewards": 1.0 * done, "terminated": done}


@pytest.mark.parametrize("layout", ["groups", "flat"])
def test_a_terminal_flag_that_stays_set(layout):
    recordings = list(sticky_recordings())
    path = npz({name: np.concatenate([r[name][: len(r["rewards"])] for r in recordings]) for name in recordings[0]})
    if layout == "groups":
        path = Path("demos.h5")
        with h5py.File(path, "w") as file:
            for number, recording in enumerate(recordings):
                file.create_group(f"traj_{number}").update(recording)
    found = run(path)
    lengths = np.diff(np.flatnonzero(ends(found)), prepend=-1)
    assert lengths.tolist() == [each["terminated"].argmax() + 1 for each in recordings]
    assert found["terminations"].sum() == found["rewards"].sum() == 30


def test_many_episodes_of_one_step_are_no_repeated_flag():
    rng = np.random.default_rng(0)
    rows = []
    for length in rng.choice([1, 1, 6], 150):
        user = rng.normal()
        rows += [
            ([user, t], [rng.normal()], rng.random(), [user, t + 1], t == length - 1, False) for t in range(length)
        ]
    assert len(run(npz(as_arrays(rows)), episode_ends="terminal")["rewards"]) == len(rows)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("has_next", [True, False])
def test_a_vector_environments_reset_steps_are_left_out(name, has_next):
    arrays, real = vector_loop(name, 1100)
    truth = only(arrays, real)
    truth["truncations"][-1] = not truth["terminations"][-1]
    found = run(npz(arrays if has_next else without(arrays, NEXT)))
    assert_same(found, truth if has_next else trimmed(truth), 1e-5)


def reset_as_next():
    return POINT | {NEXT: np.roll(POINT["observations"], -1, axis=0)}


def test_a_next_observation_from_after_the_reset_is_left_out():
    assert_same(run(npz(reset_as_next())), trimmed(POINT), 1e-6)


def test_one_long_run_in_pieces_keeps_every_row():
    rng = np.random.default_rng(0)
    action = rng.normal(size=(800, 1))
    path = np.vstack([[0], action.cumsum(0)])
    arrays = POINT | {"observations": path[:-1], "actions": action, NEXT: path[1:]}
    assert_same(run(npz(arrays)), arrays, 1e-5)


@pytest.mark.parametrize("other", [{}, {"truncations": np.zeros(800)}])
def test_time_limits_stored_as_terminals(other):
    path = npz(without(POINT, "terminations", "truncations") | {"terminated": POINT["truncations"]} | other)
    assert re.search("--time-limit 20.*--episode-ends terminal", refusal(path))
    assert_same(run(path, time_limit=20), POINT, 1e-6)
    assert run(path, episode_ends="terminal")["terminations"].sum() == 40


def test_sources_in_other_units():
    radians = ARM | {name: np.radians(ARM[name]) for name in ("observations", "actions", NEXT)}
    degrees = lerobot(Path("degrees"), episodes=split(ARM))
    others = (str(lerobot(Path("radians"), episodes=split(radians))),)
    assert re.search("0.0175 times.*same units", refusal(degrees, more_sources=others))
    assert ends(run(degrees, more_sources=others, trust_rows=True)).sum() == 60


def test_a_long_log_of_equal_rewards():
    path = npz(POINT | {"rewards": np.ones(800)})
    assert "--reward none" in refusal(path)
    assert not run(path, **CLONE)["rewards"].any()


@pytest.mark.parametrize("noise", [0, 0.01, 0.3])
def test_a_feedback_controller_in_a_noisy_plant_passes(noise):
    rng = np.random.default_rng(0)
    x = 0.0
    rows = []
    for _ in range(1500):
        action = -0.8 * x + noise * rng.normal()
        after = x + 0.3 * action + 0.1 * rng.normal()
        rows.append(([x], [action], -abs(x), [after], False, False))
        x = after
    assert len(run(npz(without(as_arrays(rows), NEXT)))["rewards"]) == 1499


def test_a_joint_that_wraps_beside_others_passes():
    rng = np.random.default_rng(0)
    action = rng.uniform(0, 0.2, (1500, 3))
    obs = np.vstack([np.zeros(3), action.cumsum(0)[:-1]]) % [6.28, 5, 7.7]
    assert len(run(npz({"obs": obs, "actions": action}), **CLONE)["rewards"]) == 1499


WRONG = {
    "shifted": after_step,
    "reset steps": lambda: vector_loop("CartPole-v1", 600)[0],
    "reset as next": reset_as_next,
    "copied": lambda: ARM | {"actions": ARM["observations"]},
    "unmarked": lambda: without(ARM, NEXT, "terminations", "truncations"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_training_is_guarded_but_a_stored_run_and_a_trusted_file_are_not(kind, capsys):
    path = npz(WRONG[kind]())
    assert plainrl("iql", "--dataset", path) == 2
    assert f"convert {path} fixed.npz" in capsys.readouterr().err
    stored = load_dataset(path, {"resume": True})
    assert load_dataset(path, {"data_checksum": "0"}).facts() == stored.facts()
    assert not command(path, "trusted.npz", "--trust-rows")
    assert load_dataset("trusted.npz").facts()["data_checksum"] == stored.facts()["data_checksum"]
    assert not command("trusted.npz", "again.npz", "--reward", "none")


def test_a_converted_file_that_was_edited_is_checked_again():
    found = run(npz(ARM))
    with pytest.raises(UsageError, match="is a copy"):
        load_dataset(npz(found | {"actions": found["observations"]}))


def test_a_file_in_the_layout_that_earlier_releases_wrote_is_not_guessed_at():
    jumping = ARM | {NEXT: np.roll(ARM["observations"], -1, axis=0), "truncations": np.arange(1200) == 1199}
    ended = POINT | {"terminations": POINT["truncations"], "truncations": POINT["terminations"]}
    for arrays in jumping, ended:
        assert len(load_dataset(npz(arrays)).obs) == len(arrays["rewards"])


def test_a_maze_that_repeats_its_terminals_between_time_limits_trains():
    flags = {"terminals": np.isin(np.arange(800) % 40, (15, 16, 17)), "timeouts": POINT["truncations"]}
    arrays = {name: POINT[name] for name in ("observations", "actions", "rewards")}
    assert load_dataset(npz(arrays | flags)).terminated.sum() == 60
