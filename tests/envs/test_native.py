"""Rollouts from a batched environment in each autoreset mode, and plainrl ppo --vector native."""

import numpy as np
import pytest

from picture_envs import counters
from plainrl.envs.batches import make_batch
from plainrl.envs.making import find_spec
from plainrl.envs.native import NativeEnvs
from plainrl.errors import UsageError
from tests.helpers.commands import log_rows, plainrl, refusal, tiny_flags, tiny_run

modes = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


def push_left(obs):
    return np.zeros((len(obs), 1), int), np.zeros((len(obs), 1), int)


def played(envs, act=push_left, rollouts=4, steps=5):
    return [np.concatenate(column) for column in zip(*(envs.play(act, steps) for _ in range(rollouts)), strict=True)]


@modes
def test_no_pair_spans_a_reset_and_a_time_limit_keeps_its_last_observation(mode):
    envs = NativeEnvs(counters(mode, 2), {"seed": 0})
    obs, _, reward, next_obs, terminated, truncated = played(envs)
    assert obs[:, 0, 0].tolist() == obs[:, 1, 0].tolist() == ([0, 1, 2] * 7)[:20]
    assert (next_obs == obs + 1).all() and (reward == 1).all() and not terminated.any()
    assert (truncated == (next_obs[..., 0] == 3)).all()
    assert envs.pop_episodes() == [(3, 3)] * 12 and not envs.pop_episodes()


@modes
def test_episodes_of_other_lengths_and_stacks_of_frames(mode):
    obs, _, _, next_obs, *ends = played(NativeEnvs(counters(mode, 2, uneven=True), {"seed": 0, "frame_stack": 3}))
    pairs = np.concatenate([obs, next_obs, np.stack(ends, axis=2)], axis=2)
    start, terminal = (0, 0, 0, 0, 0, 1, 0, 0), (0, 0, 1, 0, 1, 2, 1, 0)
    assert set(map(tuple, pairs[:, 0])) == {start, (0, 0, 1, 0, 1, 2, 0, 0), (0, 1, 2, 1, 2, 3, 0, 1)}
    assert set(map(tuple, pairs[:, 1])) == {start, terminal} and pairs.shape[:2] == (20, 2)


def test_a_batch_that_hides_its_same_step_resets_is_refused(capsys):
    batch = counters("SameStep", 2)
    batch.metadata = {}
    with pytest.raises(UsageError, match="resets in the same step; set its metadata"):
        played(NativeEnvs(batch, {"seed": 0}))
    assert "taking it that the batch resets on the step after" in capsys.readouterr().err


def test_envpool_gives_real_pairs_and_repeats_by_seed():
    pytest.importorskip("envpool")
    spec = find_spec("plainrl.envs.envpool:CartPole-v1")
    first, again, other = (played(NativeEnvs(make_batch(spec, 2, {}), {"seed": n}), steps=20) for n in (1, 1, 2))
    obs, _, reward, next_obs, terminated, _ = first
    assert terminated.any() and (reward == 1).all()
    np.testing.assert_allclose(next_obs[..., 0], obs[..., 0] + 0.02 * obs[..., 1], atol=1e-6)
    assert np.array_equal(again[0], obs) and not np.array_equal(other[0], obs)


def test_a_run_on_a_batch_alone_resumes_with_new_episodes_and_can_be_evaluated(capsys):
    assert tiny_run("ppo", vector="native", env_id="picture_envs:SameStep-v0", steps=20)["eval_return"] == 3
    assert plainrl("ppo", "--resume", "--run-dir", "run", "--steps", 40) == 0
    assert "cannot be replayed" in capsys.readouterr().err
    assert [(row["step"], row["episodic_length"]) for row in log_rows()] == [(f"{n}0", "3.0") for n in "1234"]
    assert plainrl("evaluate", "run/checkpoints/step_40.pt", "--episodes", 2) == 0


@pytest.mark.parametrize("env_id", ["picture_envs:Doors-v0", "plainrl.envs.envpool:Game2048-v1"])
def test_a_batchs_mask_is_obeyed(env_id):
    if "envpool" in env_id:
        pytest.importorskip("envpool")
    summary = tiny_run("ppo", vector="native", env_id=env_id, action_mask=True, steps=100)  # Doors raises otherwise.
    assert summary["observations"][-1] == {"key": "action_mask", "size": 4, "one_hot_start": None}
    assert summary["eval_return"] > 0


@pytest.mark.long
def test_ales_own_batch_is_evaluated_on_the_pictures_that_it_trains_on():
    pytest.importorskip("ale_py")
    options = {"env_id": "ale_py:ALE/Pong-v5", "env_kwargs": {"max_num_frames_per_episode": 200}}
    summary = tiny_run("ppo", vector="native", cnn=True, steps=10, **options)
    assert summary["observations"][0]["shape"] == [4, 84, 84]
    assert plainrl("evaluate", "run/checkpoints/step_10.pt", "--episodes", 1) == 0


def test_envpools_time_limit_holds_in_training_and_evaluation(capsys):
    pytest.importorskip("envpool")
    options = {"env_id": "plainrl.envs.envpool:Pendulum-v1", "vector": "native"}
    words = tiny_flags("ppo", **options, env_kwargs={"max_episode_steps": 500})
    assert "call it episode_steps" in refusal(capsys, "ppo", *words)
    summary = tiny_run("ppo", **options, env_kwargs={"episode_steps": 210}, steps=440, num_steps=220, log_freq=0)
    assert summary["episodic_length"] == summary["eval_length"] == 210


@pytest.mark.parametrize(
    "options, said",
    [
        ({"env_id": "Pendulum-v1"}, "drop --vector native"),
        ({"workers": True}, "drop --workers"),
        ({"single_env": True}, "drop --single-env"),
        ({"num_envs": 10**9}, "--num-envs"),
    ],
)
def test_what_has_no_batch_is_refused(options, said, capsys):
    assert said in refusal(capsys, "ppo", *tiny_flags("ppo", **{"vector": "native"} | options))
