"""ppo.py --vector native in each autoreset mode, and the adapters for games."""

import numpy as np
import pytest

import ppo
from tests.helpers.support import log_rows, small_run
from tests.scripts.test_resume import crash_at

pytestmark = pytest.mark.usefixtures("without_export")
modes = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


def rollouts(monkeypatch, **options):
    seen, assess = [], ppo.Agent.assess
    monkeypatch.setattr(ppo.Agent, "assess", lambda agent, rollout: seen.append(rollout) or assess(agent, rollout))
    summary = small_run("ppo", vector="native", **options)
    return ppo.Rollout(*map(np.concatenate, zip(*seen, strict=True))), summary


@modes
def test_no_pair_spans_a_reset_and_a_time_limit_keeps_its_last_observation(mode, monkeypatch):
    seen, summary = rollouts(monkeypatch, env_id=f"picture_envs:{mode}-v0")
    assert seen.obs[:, 0, 0].tolist() == seen.obs[:, 1, 0].tolist() == ([0, 1, 2] * 7)[:20]
    assert (seen.next_obs == seen.obs + 1).all() and (seen.reward == 1).all() and not seen.terminated.any()
    assert (seen.truncated == (seen.next_obs[..., 0] == 3)).all()
    assert {row["episodic_length"] for row in log_rows()} == {"3.0"} and summary["eval_return"] == 3


@modes
def test_episodes_of_other_lengths_and_stacks_of_frames(mode, monkeypatch):
    seen, _ = rollouts(monkeypatch, env_id=f"picture_envs:{mode}-v0", env_kwargs={"uneven": True}, frame_stack=3)
    pairs = np.concatenate([seen.obs, seen.next_obs, seen.terminated[..., None], seen.truncated[..., None]], axis=2)
    start, ends = (0, 0, 0, 0, 0, 1, 0, 0), (0, 0, 1, 0, 1, 2, 1, 0)
    assert set(map(tuple, pairs[:, 0])) == {start, (0, 0, 1, 0, 1, 2, 0, 0), (0, 1, 2, 1, 2, 3, 0, 1)}
    assert set(map(tuple, pairs[:, 1])) == {start, ends} and pairs.shape[:2] == (20, 2)


def test_resuming_says_that_it_cannot_replay(monkeypatch, capsys):
    crash_at("ppo", 30, monkeypatch, vector="native")
    assert small_run("ppo", vector="native", resume=True)["steps"] == 40
    assert "cannot be replayed" in capsys.readouterr().err and [row["step"] for row in log_rows()] == [
        "10",
        "20",
        "30",
        "40",
    ]


def test_a_batch_that_hides_its_same_step_resets_is_refused(monkeypatch, capsys):
    def undeclared(*given, **named):
        env = make(*given, **named)
        env.metadata = {}
        return env

    make = ppo._make_native
    monkeypatch.setattr(ppo, "_make_native", undeclared)
    with pytest.raises(ppo.UsageError, match="resets in the same step; set its metadata"):
        small_run("ppo", vector="native", env_id="picture_envs:SameStep-v0")
    assert "taking it that the batch resets on the step after" in capsys.readouterr().err


def test_envpools_time_limit_holds_in_training_and_evaluation():
    pytest.importorskip("envpool")
    options = {"env_id": "plainrl.envs.envpool:Pendulum-v1", "vector": "native", "eval_freq": 0, "eval_episodes": 1}
    with pytest.raises(ppo.UsageError, match="call it episode_steps"):
        small_run("ppo", **options, env_kwargs={"max_episode_steps": 500})
    small_run("ppo", **options, env_kwargs={"episode_steps": 210}, steps=440, log_freq=0, save_freq=0)
    assert log_rows()[-1]["episodic_length"] == log_rows()[-1]["eval_length"] == "210.0"


@pytest.mark.parametrize(
    "options, said", [({"env_id": "Pendulum-v1"}, "drop --vector native"), ({"workers": True}, "drop --workers")]
)
def test_what_has_no_batch_is_refused(options, said):
    with pytest.raises(ppo.UsageError, match=said):
        small_run("ppo", vector="native", **options)


def test_envpool_gives_real_pairs_and_repeats_by_seed(monkeypatch):
    pytest.importorskip("envpool")
    options = {"env_id": "plainrl.envs.envpool:CartPole-v1", "steps": 200, "save_freq": 0, "eval_freq": 0}
    first, _ = rollouts(monkeypatch, **options)
    assert first.terminated.any() and (first.reward == 1).all()
    np.testing.assert_allclose(first.next_obs[..., 0], first.obs[..., 0] + 0.02 * first.obs[..., 1], atol=1e-6)
    assert np.array_equal(rollouts(monkeypatch, **options, run_dir="again")[0].obs, first.obs)


@pytest.mark.parametrize(
    "package, env_id, shape",
    [
        ("ale_py", "plainrl.envs.atari:Breakout-v0", (84, 84)),
        ("minatar", "plainrl.envs.minatar:Breakout-v0", (10, 10, 4)),
        ("ale_py", "plainrl.envs.atari:Breakout-v0", (84, 84)),  # Though MinAtar has since registered the same name.
    ],
)
def test_a_game_repeats_by_its_seed_whatever_came_before(package, env_id, shape):
    pytest.importorskip(package)
    env = ppo.make_env(env_id, **{"repeat_action_probability": 0.25} if package == "ale_py" else {})

    def frames(seed):
        return np.array([env.reset(seed=seed)[0], *(env.step(step % 4)[0] for step in range(39))])

    first, other, again = frames(1), frames(2), frames(1)
    assert env.env.observation_space.shape == shape and np.array_equal(first, again) and (first != other).any()
    with pytest.raises(ppo.UsageError, match="the games are .*Breakout-v0"):
        ppo.make_env(env_id.replace("Breakout", "Brekout"))
