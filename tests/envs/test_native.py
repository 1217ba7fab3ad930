"""Rollouts from a batched environment in each autoreset mode, and plainrl ppo --vector native."""

from pathlib import Path

import numpy as np
import pytest

from picture_envs import counters
from plainrl.envs.batches import Batch, make_batch
from plainrl.envs.making import find_spec
from plainrl.envs.native import NativeEnvs
from plainrl.errors import WARNED, UsageError
from tests.helpers.commands import log_rows, plainrl, refusal, tiny_flags, tiny_run
from tests.helpers.evaluating import results

pytestmark = pytest.mark.filterwarnings("ignore:.*missing AutoresetMode")
modes = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


def rollout(envs, steps):
    """As ppo.py plays it, always with the action 0."""
    rows = []
    for _ in envs.steps(steps):
        obs = envs.observe()
        action = np.zeros((len(obs), 1), int)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
    return envs.stack(rows)


def played(envs, steps=5):
    rollouts = [rollout(envs, steps) for _ in range(4)]
    return [np.concatenate(column) for column in zip(*rollouts, strict=True)]


@modes
def test_no_pair_spans_a_reset_and_a_time_limit_keeps_its_last_observation(mode):
    envs = NativeEnvs(Batch(counters(mode, 2)), {"seed": 0})
    obs, _, reward, next_obs, terminated, truncated = played(envs)
    assert obs[:, 0, 0].tolist() == obs[:, 1, 0].tolist() == ([0, 1, 2] * 7)[:20]
    assert (next_obs == obs + 1).all() and (reward == 1).all() and not terminated.any()
    assert (truncated == (next_obs[..., 0] == 3)).all()
    assert envs.pop_episodes() == [(3, 3)] * 12 and not envs.pop_episodes()


@modes
def test_episodes_of_other_lengths_and_stacks_of_frames(mode):
    obs, _, _, next_obs, *ends = played(
        NativeEnvs(Batch(counters(mode, 2, uneven=True)), {"seed": 0, "frame_stack": 3})
    )
    pairs = np.concatenate([obs, next_obs, np.stack(ends, axis=2)], axis=2)
    start, terminal = (0, 0, 0, 0, 0, 1, 0, 0), (0, 0, 1, 0, 1, 2, 1, 0)
    assert set(map(tuple, pairs[:, 0])) == {start, (0, 0, 1, 0, 1, 2, 0, 0), (0, 1, 2, 1, 2, 3, 0, 1)}
    assert set(map(tuple, pairs[:, 1])) == {start, terminal} and pairs.shape[:2] == (20, 2)


def test_a_batch_that_hides_its_same_step_resets_is_refused(capsys):
    batch = counters("SameStep", 2)
    batch.metadata = {}
    WARNED.clear()
    with pytest.raises(UsageError, match="resets in the same step; set its metadata"):
        played(NativeEnvs(Batch(batch), {"seed": 0}))
    assert "taking it that the batch resets on the step after" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"nested": True}])
@pytest.mark.parametrize("name", ["TensorCounters", "TensorVector"])
def test_without_a_final_observation_a_time_limit_bootstraps_from_the_last(name, options):
    envs = NativeEnvs(make_batch(find_spec(f"tensor_envs:{name}-v0"), 2, options), {"seed": 0})
    obs, _, _, next_obs, terminated, truncated = played(envs)
    assert obs[:, 1, 0].tolist() == ([0, 1, 2] * 7)[:20]
    assert next_obs[:, 1, 0].tolist() == ([1, 2, 2] * 7)[:20]
    assert (truncated == (obs[..., 0] == 2)).all() and not terminated.any()


def test_so_does_a_batch_of_arrays():
    envs = NativeEnvs(make_batch(find_spec("tensor_envs:NumPyNoFinal-v0"), 2, {}), {"seed": 0})
    obs, _, _, next_obs, _, truncated = played(envs)
    assert truncated.sum() == 12 and np.array_equal(next_obs[truncated], obs[truncated])
    assert np.array_equal(next_obs[:-1][~truncated[:-1]], obs[1:][~truncated[:-1]])
    assert tiny_run("ppo", vector="native", env_id="tensor_envs:NumPyNoFinal-v0")["eval_length"] == 3


@pytest.mark.parametrize("name, options", [("TensorCounters", {"nested": True}), ("TensorVector", {})])
def test_a_batch_of_tensors_trains_within_narrower_limits_resumes_and_goes_through_the_tools(name, options):
    limits = {"action_low": [1.0], "action_high": [2.0]}
    tiny_run("ppo", vector="native", env_id=f"tensor_envs:{name}-v0", env_kwargs=options, steps=20, **limits)
    assert plainrl("ppo", "--resume", "--run-dir", "run", "--steps", 40) == 0
    rows = log_rows()
    assert len(rows) == 4 and all(3 <= float(row["episodic_return"]) <= 6 for row in rows)
    step = "run/checkpoints/step_40.pt"
    assert results(step, "--episodes", 2)["policies"][0]["return"] == pytest.approx(float(rows[-1]["eval_return"]))
    assert plainrl("collect", step, "--steps", 6, "--epsilon", 0.5, "--out", "log.npz") == 0
    log = np.load("log.npz")
    assert (
        log["next_observations"].ravel().tolist() == [1, 2] * 2
    )  # The step that has no final observation is left out.
    assert log["truncations"].tolist() == [False, True] * 2
    assert 1 <= log["actions"].min() <= log["actions"].max() <= 2


@pytest.mark.long
def test_1024_cart_poles_in_torch_reach_475():
    words = "--vector native --env-id tensor_envs:TensorCartPoles-v0 --num-envs 1024 --num-steps 32 --batch-size 4096"
    words += " --update-epochs 2 --gae-lambda 0.95 --steps 3e6 --eval-freq 0 --save-freq 0 --no-compile --run-dir run"
    assert plainrl("ppo", *words.split()) == 0
    (checkpoint,) = Path("run/checkpoints").glob("*.pt")
    assert results(checkpoint, "--episodes", 20)["policies"][0]["return"] >= 475
    assert results(checkpoint, "--env-id", "CartPole-v1")["policies"][0]["return"] >= 475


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
