"""Policies in an environment."""

import sys

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest

from plainrl import collect, evaluate
from plainrl.envs.making import open_env
from plainrl.evaluation import play
from plainrl.evaluation.scores import known_references
from plainrl.intervals import bootstrap_interval
from tests.helpers.evaluating import results, save_log, uniform_actions
from tests.helpers.policy_fixtures import constant, refusal, run_tool, save_run, train

COUNTER, IDS = "PolicyTestCounter-v0", "PolicyTestCounterIds-v0"


@pytest.mark.parametrize(
    "name, options",
    [
        ("iql", {}),
        ("dql", {"horizon_steps": 8, "act_steps": 7, "cond_steps": 2, "eval_episodes": 1, "denoising_steps": 1}),
        ("bcq_discrete", {"eval_epsilon": 0.0}),
        ("td3", {"env_id": "CartPole-v1"}),
        ("ppo", {"env_id": "PolicyTestCounterNested-v0"}),
    ],
)
def test_the_return_is_the_one_that_training_reports(name, options):
    options = {"eval_episodes": 2} | options
    wanted = train(name, **options)["eval_return"]
    (row,) = results("run", "--episodes", options["eval_episodes"], "--seed", 0)["policies"]
    assert row["return"] == pytest.approx(wanted)


def test_by_default_the_best_policy_plays_other_episodes_than_those_that_chose_it():
    best = train("td3", eval_freq=10, eval_episodes=3, env_kwargs={"max_episode_steps": 5})["best_eval_return"]
    (chosen_on,) = results("run/policy_best.pt2", "--episodes", 3, "--seed", 0)["policies"]
    (by_default,) = results("run/policy_best.pt2")["policies"]
    assert chosen_on["return"] == pytest.approx(best)
    assert not np.isclose(np.c_[by_default["returns"]], chosen_on["returns"], rtol=1e-6).any()


class Countdown(gym.Env):
    """Lasts 1 to 7 steps, by its seed, and pays the action."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(0, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.left = seed % 7 + 1
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left]), float(action[0]), self.left == 0, False, {}


class Simulated(Countdown):
    metadata = {"several_instances": True, "render_modes": []}


gym.register("PolicyTestCountdown-v0", Countdown, max_episode_steps=9)
gym.register("PolicyTestSimulated-v0", Simulated, max_episode_steps=9)


@pytest.mark.parametrize("name, widest", [("Countdown", 1), ("Simulated", 50)])
def test_episodes_run_side_by_side_only_where_the_environment_allows_and_score_the_same(name, widest):
    sizes = []
    played = play.play(lambda obs: sizes.append(len(obs)) or obs, open_env(f"PolicyTest{name}-v0"), range(70))
    assert [episode.total for episode in played] == [1, 3, 6, 10, 15, 21, 28] * 10
    assert max(sizes) == widest and sum(sizes) == 280


def test_another_seed_plays_other_episodes():
    save_run("run", "td3", "Pendulum-v1")
    a, b = (results("run", "--episodes", 2, "--time-limit", 3, "--seed", seed)["policies"][0] for seed in (0, 1))
    assert len({*a["returns"], *b["returns"]}) == 4


def test_the_interval_has_the_binomial_quantiles():
    # 50 wins in 100: a resample has at most 39 with probability 0.018, and at most 40 with 0.028.
    assert bootstrap_interval(np.arange(100) % 2, np.mean) == pytest.approx([0.40, 0.60], abs=0.0101)
    assert bootstrap_interval(np.full(5, 7.0), np.mean) == (7, 7)


def test_scores_run_from_the_random_return_to_the_experts(capsys):
    save_run("middle", "td3", COUNTER, constant(0.0, 0.0))
    (row,) = results("middle", "--episodes", 1, "--reference-returns", -5, 25)["policies"]
    assert (row["return"], row["score"], row["interval"]) == (2.5, 25.0, None)
    assert capsys.readouterr().out.splitlines()[-2].split() == ["2.5", "-", "25.0", "middle"]
    assert "score" not in results("middle", "--episodes", 1)["policies"][0]


def test_references_come_from_d4rl_or_from_the_same_environments_minari_dataset():
    assert known_references(gym.make("Hopper-v5"), {}) == (-20.272305, 3234.3)
    recorded = {"env_spec": gym.spec(COUNTER).to_json(), "ref_min_score": 1.0, "ref_max_score": 4.0}
    assert known_references(gym.make(COUNTER), recorded) == (1, 4)
    assert known_references(gym.make("Pendulum-v1"), recorded) is None


def test_an_endless_environment_is_cut_off_but_not_one_that_truncates_by_itself(monkeypatch, capsys):
    save_run("middle", "td3", "PolicyTestEndless-v0", constant(0.0, 0.0))
    monkeypatch.setattr(play, "LONG_EPISODE", 100)
    assert results("middle", "--episodes", 2)["policies"][0]["returns"] == [50, 50]
    assert "no time limit" in capsys.readouterr().err
    assert results("middle", "--episodes", 2, "--env-kwargs", '{"cut_at": 70}')["policies"][0]["returns"] == [35, 35]
    assert not capsys.readouterr().err


@pytest.mark.long
def test_an_endless_episode_has_the_score_that_the_script_gave_it():
    summary = train("td3", env_id="PolicyTestEndless-v0")
    assert summary["eval_length"] == 30_000
    assert results("run", "--episodes", 1)["policies"][0]["return"] == pytest.approx(summary["eval_return"])


def test_an_episode_may_last_beyond_ten_thousand_steps(capsys):
    save_run("middle", "td3", "PolicyTestEndless-v0", constant(0.0, 0.0), env_kwargs={"cut_at": 10_002})
    assert results("middle", "--episodes", 1)["policies"][0]["return"] == 5_001
    assert not capsys.readouterr().err


def test_the_runs_env_kwargs_hold_for_its_own_environment_unless_others_are_given(capsys):
    save_run("run", "td3", COUNTER, constant(0.0, 0.0), env_kwargs={"bonus": 1, "max_episode_steps": 4})
    for words, wanted in [
        ([], 6),
        (["--env-id", COUNTER, "--time-limit", 2], 3),
        (["--env-kwargs", '{"bonus": 2}'], 12.5),
        (["--env-kwargs", "{}"], 2.5),
        (["--env-id", "PolicyTestCounterTerminal-v0"], 1.5),
    ]:
        assert results("run", "--episodes", 1, *words)["policies"][0]["return"] == wanted
    assert "Not using the options" in capsys.readouterr().out
    run_tool(collect, "run", "--steps", 8, "--out", "log.npz")
    assert set(np.load("log.npz")["rewards"]) == {1.5} and np.load("log.npz")["truncations"].sum() == 2
    save_run("plain", "td3", COUNTER)
    assert "choose with --env-kwargs" in refusal(capsys, evaluate, "run", "plain")
    assert "--env-kwargs" in refusal(capsys, evaluate, "run", "--env-kwargs", '{"absent": 1}')
    assert "--env-kwargs" in refusal(capsys, evaluate, "run", "--env-kwargs", "[1]")
    assert "--env-kwargs" in refusal(capsys, evaluate, "run", "--env-kwargs", "g=1")


def test_success_is_reported_where_the_environment_does(capsys):
    save_run("run", "dql", "PolicyTestGoal-v0", horizon_steps=2, denoising_steps=1, candidates=1)
    assert results("run", "--episodes", 5)["policies"][0]["success"] == 0.6
    assert capsys.readouterr().out.split()[-2:] == ["60.0%", "run"]
    assert "success" not in results("run", "--episodes", 1, "--env-id", COUNTER)["policies"][0]


def test_the_video_has_a_frame_for_every_step_of_a_chunk(tmp_path, capsys):
    save_run("run", "dql", COUNTER, horizon_steps=2, denoising_steps=2)
    run_tool(evaluate, "run", "--episodes", 1, "--video", "out/run.mp4", "--show-episodes", 2)
    brightness = [frame.mean() for frame in imageio.mimread("out/run.mp4")]
    assert brightness == pytest.approx([0, 40, 80, 120, 160, 200] * 2, abs=4)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["run.mp4"]
    assert "--overwrite" in refusal(capsys, evaluate, "run", "--video", "out/run.mp4")


def test_a_machine_that_opens_only_once_can_be_filmed(capsys):
    save_run("run", "td3", COUNTER)
    words = "run", "--env-id", "PolicyTestPort-v0", "--episodes", 1
    run_tool(evaluate, *words, "--video", "run.mp4")
    with gym.make("PolicyTestPort-v0"):
        line = refusal(capsys, evaluate, *words)
    assert "the port is busy" in line and "--single-env" not in line


def test_the_window_shows_every_step(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []
    monkeypatch.setattr("pygame.display.flip", lambda: shown.append(True))
    save_run("run", "td3", "Pendulum-v1")
    run_tool(evaluate, "run", "--episodes", 1, "--time-limit", 6, "--window")
    assert 7 <= len(shown) <= 9  # The start-up checks draw too.


@pytest.mark.parametrize(
    "package, option, remedy",
    [
        ("imageio", "--video a.mp4", "pip install imageio imageio-ffmpeg"),
        ("imageio_ffmpeg", "--video a.mp4", "pip install imageio imageio-ffmpeg"),
        ("pygame", "--video a.mp4", "pip install"),
        ("pygame", "--window", "pip install"),
    ],
)
def test_a_missing_package_is_named_and_nothing_is_written(package, option, remedy, tmp_path, monkeypatch, capsys):
    save_run("run", "td3", "Pendulum-v1")
    monkeypatch.setitem(sys.modules, package, None)
    assert remedy in refusal(capsys, evaluate, "run", *option.split())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_policy_trained_without_an_environment_asks_for_one(capsys):
    train("iql", env_id=None, steps=1)
    assert "--env-id" in refusal(capsys, evaluate, "run")


@pytest.mark.parametrize(
    "words, cause",
    [
        ("", "no policy"),
        ("box ids", "choose one with --env-id"),
        ("box --env-id Pendulum-v1", "observes obs[1] and Pendulum-v1 has obs[3]"),
        (f"box --env-id {IDS}", "gives 2 action values"),
        ("box --env-id PolicyTestCounterMulti-v0", "gives continuous actions"),
        ("box --episodes 0", "--episodes"),
        ("box --episodes 1e12", "--episodes"),
        ("box --threads 10000", "--threads"),
        ("box --dataset log.npz --fqe.seeds 1e9", "GB of memory"),
        ("box --dataset log.npz --fqe.batch-size 1e12", "GB of memory"),
        ("box --dataset log.npz --fqe.hidden-sizes 1e6 1e6", "GB of memory"),
        ("box --dataset log.npz --fqe.steps 1e99", "--fqe.steps"),
        ("box --reference-returns 3 3", "--reference-returns"),
        ("box --video a.avi", ".mp4"),
        ("box --video a.mp4 --window", "--video or --window"),
        ("box --video a.mp4 --env-id PolicyTestUnseen-v0", "no render mode rgb_array"),
        ("box --json log.npz/a.json", "cannot write in"),
        ("box --dataset absent.npz", "not a file"),
        ("box --dataset log.npz", "log.npz has 1"),
        ("ids --dataset log.npz", "holds continuous"),
        ("box --dataset log.npz --fqe.gamma 1", "--fqe.gamma"),
        ("box --dataset log.npz --fqe.hidden-sizes 0", "--fqe.hidden-sizes"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_bad_input_is_refused(words, cause, capsys):
    save_run("box", "td3", COUNTER)
    save_run("ids", "td3", IDS)
    save_log(uniform_actions(20)[:, :1])
    assert cause in refusal(capsys, evaluate, *words.split())
