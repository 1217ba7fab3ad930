import signal
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

import picture_envs
from benchmarks.studies import arm
from plainrl.data.loader import load_dataset
from plainrl.envs.making import open_env
from plainrl.envs.recorded import spec_in
from tests.helpers.commands import plainrl, refusal, tiny_run
from tests.helpers.policy_fixtures import Counter, Port, constant, save_run

COUNTER = "PolicyTestCounter-v0"


@pytest.fixture(autouse=True)
def minari_in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def collected(*words):
    assert plainrl("collect", *words, "--out", "data.npz", "--overwrite") == 0
    return dict(np.load("data.npz", allow_pickle=False))


def test_rows_are_whole_transitions_and_the_last_episode_is_cut():
    data = collected("random", "--env-id", COUNTER, "--steps", 12)
    assert data["observations"][:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]
    assert (data["next_observations"] == data["observations"] + 1).all()
    assert np.flatnonzero(data["truncations"]).tolist() == [4, 9, 11]
    assert not data["terminations"].any()
    assert (data["rewards"] == data["actions"][:, 0]).all()


@pytest.mark.parametrize("limit, terminals, cuts", [(3, [2, 5], []), (2, [], [1, 3, 5])])
def test_terminals_are_told_from_time_limits(limit, terminals, cuts):
    data = collected("random", "--env-id", "PolicyTestCounterTerminal-v0", "--steps", 6, "--time-limit", limit)
    assert np.flatnonzero(data["terminations"]).tolist() == terminals
    assert np.flatnonzero(data["truncations"]).tolist() == cuts


@pytest.mark.parametrize("words", [("PolicyTestCounterTerminal-v0",), ("picture_envs:Doors-v0", "--action-mask")])
def test_its_own_episodes_are_not_doubted_like_a_strangers_log(words, capsys):
    collected("random", "--steps", 30, "--env-id", *words)
    said = capsys.readouterr()
    assert "Data: 30 transitions" in said.out and "Warning" not in said.err and "--episode-ends" not in said.out


def test_policies_share_the_steps_in_order():
    save_run("low", "td3", COUNTER, constant(-99.0, -99.0))
    save_run("high", "td3", COUNTER, constant(99.0, 99.0))
    data = collected("low", "high", "--steps", 13)
    assert data["actions"].tolist() == [[0, 10]] * 7 + [[1, 30]] * 6
    assert np.flatnonzero(data["truncations"]).tolist() == [4, 6, 11, 12]


def test_noise_scales_with_each_range_and_the_noisy_action_is_logged():
    save_run("middle", "td3", COUNTER, constant(0.0, 0.0))
    data = collected("middle", "--steps", 2000, "--noise", 0.1)
    assert data["actions"].mean(0) == pytest.approx([0.5, 20], rel=0.01)
    assert data["actions"].std(0) == pytest.approx([0.05, 1.0], rel=0.1)
    assert abs(np.corrcoef(data["actions"].T)[0, 1]) < 0.1
    assert (data["rewards"] == data["actions"][:, 0]).all()
    wild = collected("middle", "--steps", 100, "--noise", 5)["actions"]
    assert (wild.min(0).tolist(), wild.max(0).tolist()) == ([0, 10], [1, 30])


def test_epsilon_takes_uniform_ids_from_the_spaces_start():
    save_run("first", "td3", "PolicyTestCounterIds-v0", constant(1.0, 0.0, 0.0))
    actions = collected("first", "--steps", 3000, "--epsilon", 0.3)["actions"]
    assert actions.dtype == np.int64
    assert np.bincount(actions + 1) / 3000 == pytest.approx([0.8, 0.1, 0.1], abs=0.025)
    data = load_dataset("data.npz")
    assert (len(data.obs), len(data.returns), data.discrete) == (3000, 600, True)


def test_multi_discrete_actions():
    policy = save_run("run", "ppo", "PolicyTestCounterMulti-v0")
    data = collected("run", "--steps", 5)
    assert data["actions"].tolist() == policy(torch.from_numpy(data["observations"])).tolist()


def test_a_chunk_is_logged_step_by_step_and_sees_its_history():
    policy = save_run("run", "dql", COUNTER, horizon_steps=3, act_steps=2, cond_steps=2, candidates=3)
    data = collected("run", "--steps", 5, "--seed", 4)
    torch.manual_seed(4)
    chunks = [policy(torch.tensor([[[before], [now]]]))[0] for before, now in [(0.0, 0.0), (1.0, 2.0), (3.0, 4.0)]]
    assert data["observations"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert data["actions"].tolist() == torch.cat(chunks)[:5].tolist()


def test_the_seed_decides_the_data():
    a, b, c = (collected("random", "--env-id", "Pendulum-v1", "--steps", 9, "--seed", seed) for seed in (1, 1, 2))
    for name in "observations", "actions":
        assert (a[name] == b[name]).all() and (a[name] != c[name]).all()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "PolicyTestCounterNested-v0"])
def test_minari_holds_the_same_transitions_and_its_environment(env_id):
    saved = collected("random", "--env-id", env_id, "--steps", 43, "--minari-id", "me/test-v0")
    data = load_dataset("me/test-v0")
    assert spec_in("me/test-v0").id == env_id
    found = data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    for array, name in zip(found, names, strict=True):
        assert array.ravel().tolist() == saved[name].ravel().tolist()


def test_minari_records_a_class_as_entry_point_and_leaves_out_a_lambda(capsys):
    plainrl("collect", "random", "--env-id", "PolicyTestPort-v0", "--steps", 7, "--minari-id", "class-v0")
    with open_env(spec_in("class-v0")) as env:
        assert isinstance(env.unwrapped, Port) and env.time_limit == 5
    assert not capsys.readouterr().err
    plainrl("collect", "random", "--env-id", "toy_envs:Target-v0", "--steps", 7, "--minari-id", "lambda-v0")
    assert (len(load_dataset("lambda-v0").obs), spec_in("lambda-v0")) == (
        7,
        None,
    ) and "--env-id" in capsys.readouterr().err


@pytest.mark.parametrize("fault, code", [("error", 1), ("NaN", 1), ("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_the_finished_episodes_outlive_a_fault(fault, code, monkeypatch, capsys):
    steps, step, handler = [], Counter.step, signal.getsignal(signal.SIGTERM)

    def faulty(env, action):
        steps.append(result := step(env, action))
        if len(steps) < 15:  # The last step of the third episode.
            return result
        if fault == "error":
            raise OSError("no answer")
        if fault != "NaN":
            signal.raise_signal(getattr(signal, fault))
        return result[0], np.nan, *result[2:]

    monkeypatch.setattr(Counter, "step", faulty)
    words = "random", "--env-id", COUNTER, "--steps", 40, "--minari-id", "part-v0", "--out", "data.npz"
    assert plainrl("collect", *words) == code
    assert len(np.load("data.npz")["rewards"]) == len(load_dataset("part-v0").obs) == 10
    assert "wrote the 2 finished episodes: 10 of 40 steps" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize(
    "script, options", [("iql", {}), pytest.param("dql", {"horizon_steps": 3}, marks=pytest.mark.long)]
)
def test_a_relative_policy_explores_within_its_steps_and_keeps_its_names(script, options):
    np.savez("arm.npz", **arm.record(5))
    tiny_run(script, dataset="arm.npz", env_id=None, relative_to=tuple(arm.OBS_NAMES[:3]), steps=1, **options)
    for flag in "--noise", "--epsilon":
        data = collected("run/checkpoints/step_1.pt", "--env-id", arm.ENV_ID, "--steps", 100, flag, 0.5)
        assert 0.05 < np.abs(data["actions"] - data["observations"][:, :3]).max() < arm.STEP + 1e-6
    assert data["obs_names"].tolist() == arm.OBS_NAMES and data["action_names"][0] == "shoulder_target"


def test_random_actions_are_legal_and_each_mask_is_kept():
    data = collected("random", "--env-id", "picture_envs:Doors-v0", "--steps", 95, "--action-mask")
    assert data["action_mask"][np.arange(95), data["actions"]].all() and set(data["actions"]) == {0, 1, 2, 3}
    assert (data["next_action_mask"][:9] == data["action_mask"][1:10]).all()


def test_pictures_keep_their_shape_and_type_and_text_is_left_out():
    data = collected("random", "--env-id", "picture_envs:Dot-v0", "--env-kwargs", '{"members": true}', "--steps", 12)
    frames = data["observations/camera"]
    assert (frames.dtype, frames.shape) == (np.uint8, (12, 8, 10, 3)) and "observations/mission" not in data
    assert (data["next_observations/camera"][:9] == frames[1:10]).all()


def test_floats_in_a_box_of_bytes_stay_floats(monkeypatch):
    monkeypatch.setattr(picture_envs.Doors, "observation_space", gym.spaces.Box(0, 255, (1,), np.uint8))
    monkeypatch.setattr(picture_envs.Doors, "step", lambda *_: (np.float32([-0.5]), 1.0, False, False, {}))
    data = collected("random", "--env-id", "picture_envs:Doors-v0", "--steps", 3)
    assert data["next_observations"].ravel().tolist() == [-0.5] * 3


def test_no_dataset_is_overwritten(tmp_path, capsys):
    words = "random", "--env-id", COUNTER, "--steps"
    collected(*words, 5, "--minari-id", "test-v0")
    before = (tmp_path / "data.npz").read_bytes()
    assert "--overwrite" in refusal(capsys, "collect", *words, 9, "--out", "data.npz")
    assert "raise the version" in refusal(capsys, "collect", *words, 9, "--minari-id", "test-v0", "--overwrite")
    assert (tmp_path / "data.npz").read_bytes() == before
    assert len(load_dataset("test-v0").obs) == 5


def test_a_failed_minari_write_leaves_no_half_dataset(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("minari.dataset._storages.hdf5_storage.HDF5Storage.update_episodes", full_disk)
    assert plainrl("collect", "random", "--env-id", COUNTER, "--steps", 5, "--minari-id", "test-v0") == 1
    assert not (tmp_path / "minari" / "test-v0").exists()


def test_missing_minari_is_named_at_start_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "minari", None)
    line = refusal(capsys, "collect", "random", "--env-id", COUNTER, "--out", "data.npz", "--minari-id", "test-v0")
    assert "pip install 'minari" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--out a.npz", "no policy"),
        ("random --env-id Pendulum-v1", "--out"),
        ("random --out a.npz", "--env-id"),
        ("absent --out a.npz", "absent does not exist"),
        ("random --out a.csv", ".npz"),
        ("random --minari-id ../up-v0", "--minari-id"),
        ("random --minari-id unversioned", "--minari-id"),
        ("random random --out a.npz --steps 1", "--steps"),
        ("random --out a.npz --env-id CartPole-v1 --threads 10000", "--threads"),
        ("random --out a.npz --env-id CartPole-v1 --steps 1e99", "--steps"),
        ("random --out a.npz --epsilon nan", "--epsilon"),
        ("random --out a.npz --env-id Nothing-v0", "cannot make Nothing-v0"),
        ("random --out a.npz --env-id CartPole-v1 --noise 0.1", "use --epsilon"),
        ("random --out a.npz --env-id PolicyTestCounterUnbounded-v0", "dimensions [0, 1]"),
        ("random --minari-id a-v0 --env-id PolicyTestCounterMulti-v0", "MultiDiscrete"),
        ("random --out a.npz --env-id CartPole-v1 --steps 1000000000000", "GB of memory"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(words, cause, tmp_path, capsys):
    assert cause in refusal(capsys, "collect", *words.split())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
