import json
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch

import dql
import iql
import ppo
from benchmarks.fqe_ranking import rank_correlation
from plainrl.evaluation import evaluate, fqe
from plainrl.runs.policies import load_policy
from plainrl.training import collect
from tests.helpers.policy_fixtures import constant, refusal, run_tool, save_run
from tests.helpers.support import small_run

COUNTER, IDS = "PolicyTestCounter-v0", "PolicyTestCounterIds-v0"
QUICK_FIT = "--fqe.gamma", 0.5, "--fqe.steps", 400, "--fqe.hidden-sizes", 32, "--fqe.batch-size", 64, "--fqe.lr", 0.02


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def results(*words):
    run_tool(evaluate, *words, "--json", "results.json", "--overwrite")
    return json.loads(Path("results.json").read_text())


def save_log(actions, length=10, terminal=False, shuffled=False):
    """Episodes in which each step pays its first action value. The observation cycles, so it tells nothing."""
    obs = np.arange(len(actions))[:, None] % 5
    ends = np.arange(len(actions)) % length == length - 1
    order = np.random.default_rng(0).permutation(len(obs)) if shuffled else slice(None)
    arrays = {"observations": obs, "next_observations": (obs + 1) % 5, "actions": actions, "rewards": actions[:, 0]}
    arrays |= {"terminations": ends & terminal, "truncations": ends & (not terminal)}
    np.savez("log.npz", **{name: array[order] for name, array in arrays.items()})


def uniform_actions(rows=2000):
    return np.random.default_rng(0).uniform([0, 10], [1, 30], (rows, 2))


# In an environment


@pytest.mark.parametrize(
    "algorithm, env_id, options",
    [
        ("iql", "Pendulum-v1", {}),
        ("dql", "Pendulum-v1", {"horizon_steps": 8, "act_steps": 7, "cond_steps": 2, "denoising_steps": 2}),
        ("bcq_discrete", "CartPole-v1", {}),
        ("td3", "CartPole-v1", {}),
        ("ddpg", "Pendulum-v1", {}),
        ("ppo", "PolicyTestCounterNested-v0", {}),
    ],
)
def test_the_return_is_the_one_that_training_reports(algorithm, env_id, options):
    policy = save_run("run", algorithm, env_id, **options)
    env = ppo.make_env(env_id)
    wanted = iql.evaluate(policy, dql.ChunkedEnv(env, policy.obs_shape) if options else env, 2)["eval_return"]
    assert results("run", "--episodes", 2)["policies"][0]["return"] == pytest.approx(wanted)


def test_another_seed_plays_other_episodes():
    save_run("run", "td3", "Pendulum-v1")
    a, b = (results("run", "--episodes", 2, "--time-limit", 3, "--seed", seed)["policies"][0] for seed in (0, 1))
    assert len({*a["returns"], *b["returns"]}) == 4


def test_the_interval_has_the_binomial_quantiles():
    # 50 wins in 100: a resample has at most 39 with probability 0.018, and at most 40 with 0.028.
    assert evaluate.confidence_interval(np.arange(100) % 2) == pytest.approx([0.40, 0.60], abs=0.0101)
    assert evaluate.confidence_interval(np.full(5, 7.0)) == [7, 7]


def test_scores_run_from_the_random_return_to_the_experts(capsys):
    save_run("middle", "td3", COUNTER, constant(0.0, 0.0))
    (row,) = results("middle", "--episodes", 1, "--reference-returns", -5, 25)["policies"]
    assert (row["return"], row["score"], row["interval"]) == (2.5, 25.0, None)
    assert capsys.readouterr().out.splitlines()[-2].split() == ["2.5", "-", "25.0", "middle"]
    assert "score" not in results("middle", "--episodes", 1)["policies"][0]


def test_references_come_from_d4rl_or_from_the_same_environments_minari_dataset():
    assert evaluate.known_references(gym.make("Hopper-v5"), {}) == (-20.272305, 3234.3)
    recorded = {"env_spec": gym.spec(COUNTER).to_json(), "ref_min_score": 1.0, "ref_max_score": 4.0}
    assert evaluate.known_references(gym.make(COUNTER), recorded) == (1, 4)
    assert evaluate.known_references(gym.make("Pendulum-v1"), recorded) is None


def test_an_endless_environment_is_cut_off_but_not_one_that_truncates_by_itself(monkeypatch, capsys):
    save_run("middle", "td3", "PolicyTestEndless-v0", constant(0.0, 0.0))
    monkeypatch.setattr(iql, "_LONG_EPISODE", 30)
    monkeypatch.setattr(iql, "_ENDLESS", 100)
    assert results("middle", "--episodes", 2)["policies"][0]["returns"] == [15, 15]
    assert "no time limit" in capsys.readouterr().err
    assert results("middle", "--episodes", 2, "--env-kwargs", '{"cut_at": 70}')["policies"][0]["returns"] == [35, 35]
    assert not capsys.readouterr().err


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
def test_a_missing_package_is_named_before_any_episode(package, option, remedy, tmp_path, monkeypatch, capsys):
    save_run("run", "td3", "Pendulum-v1")
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delattr(evaluate, "play")
    assert remedy in refusal(capsys, evaluate, "run", *option.split())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


# From logged data


def test_fitted_values_match_the_geometric_series_and_time_limits_bootstrap(capsys):
    save_log(uniform_actions())
    for name, output in {"low": -np.arctanh(0.6), "high": np.arctanh(0.6), "middle": 0.0}.items():
        save_run(name, "td3", COUNTER, constant(output, 0.0))  # They pay 0.2, 0.8 and 0.5 in each step.
    found = results("low", "high", "middle", "--dataset", "log.npz", *QUICK_FIT)
    assert "env_id" not in found
    assert [row["value"] for row in found["policies"]] == pytest.approx([0.4, 1.6, 1.0], abs=0.05)
    assert found["log"]["value"] == pytest.approx(1.0, abs=0.1)
    # A uniform value in [-1, 1] has mean square 1/3, and one dimension of two is off by a further 0.6.
    strays = np.sqrt([1 / 3 + 0.18, 1 / 3 + 0.18, 1 / 3])
    assert [row["stray"] for row in found["policies"]] == pytest.approx(strays, abs=0.02)
    assert all(len(set(row["values"])) == 3 and row["value_std"] > 0 for row in found["policies"])
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[-1] for line in table if line[0] in ("1", "2", "3")] == ["high", "middle", "low"]
    alone = results("middle", "--dataset", "log.npz", *QUICK_FIT)
    assert all(row["trusted"] for row in found["policies"])
    assert alone["policies"][0] == found["policies"][2] | {"rank": 1}


def test_terminals_end_the_sum_with_discrete_actions():
    save_log(np.arange(1500)[:, None] // 7 % 3 - 1, length=5, terminal=True)
    save_run("last", "td3", IDS, constant(0.0, 0.0, 1.0))
    (row,) = results("last", "--dataset", "log.npz", *QUICK_FIT, "--fqe.gamma", 0.8)["policies"]
    assert row["value"] == pytest.approx(1 + 0.8 + 0.64 + 0.512 + 0.4096, abs=0.1)  # Bootstrapping would give 5.
    assert row["stray"] == pytest.approx(2 / 3, abs=0.01)


def test_a_chunk_is_valued_as_its_discounted_steps():
    def always_high(policy):  # The network's guess of every action is 0.6, which pays 0.8.
        policy.actor.net.output.weight.zero_()
        policy.actor.net.output.bias.fill_(0.6)

    save_log(uniform_actions(), length=100)
    options = {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "candidates": 2, "predict_epsilon": False}
    save_run("run", "dql", COUNTER, always_high, **options)
    assert results("run", "--dataset", "log.npz", *QUICK_FIT)["policies"][0]["value"] == pytest.approx(1.6, abs=0.08)


def test_shuffled_rows_leave_out_what_needs_their_order(capsys):
    save_log(uniform_actions(), shuffled=True)
    save_run("middle", "td3", COUNTER, constant(0.0, 0.0))
    found = results("middle", "--dataset", "log.npz", *QUICK_FIT)
    assert found["log"] is None and found["policies"][0]["value"] == pytest.approx(1.0, abs=0.05)
    assert "the log's own is left out" in capsys.readouterr().out
    save_run("chunks", "dql", COUNTER, horizon_steps=2)
    assert "time order" in refusal(capsys, evaluate, "chunks", "--dataset", "log.npz")


@pytest.mark.parametrize("source", ["log.npz", "log-v0"])
def test_dict_observations_in_both_ways_at_once(source, capsys):
    env_id = "PolicyTestCounterNested-v0"
    run_tool(collect, "random", "--env-id", env_id, "--steps", 20, "--out", "log.npz", "--minari-id", "log-v0")
    save_run("middle", "td3", env_id, constant(0.0, 0.0))
    found = results("middle", "--env-id", env_id, "--dataset", source, "--fqe.steps", 2, "--fqe.seeds", 1)
    (row,) = found["policies"]
    assert (row["return"], len(row["values"]), row["value_std"]) == (2.5, 1, None)
    assert "raise --fqe.steps" in capsys.readouterr().err


def test_a_runs_own_dataset_is_read_as_the_run_read_it(without_export, capsys):
    save_log(uniform_actions(40), terminal=True)
    small_run("iql", dataset="log.npz", env_id=None, steps=1, episode_ends="cut")
    policies = [load_policy(Path("run"))]
    data, _ = evaluate.read_dataset(evaluate.Args((), dataset="log.npz"), policies, None)
    said = capsys.readouterr()
    assert not data.terminated.any() and "--episode-ends cut, as run did" in said.out and "trained on" not in said.err
    data, _ = evaluate.read_dataset(evaluate.Args((), dataset="log.npz", episode_ends="terminal"), policies, None)
    assert data.terminated.any() and "not give the transitions that run was trained on" in capsys.readouterr().err


def test_a_log_of_single_steps_has_no_distant_rewards(capsys):
    save_log(uniform_actions(20), length=1, terminal=True)
    save_run("run", "td3", COUNTER)
    results("run", "--dataset", "log.npz", "--fqe.steps", 2)
    assert "distant" not in capsys.readouterr().err


def test_discounted_returns_and_value_range():
    save_log(np.array([[1.0], [2.0], [4.0], [8.0], [8.0]]), length=3)
    data = iql.build_dataset(iql.read_file(Path("log.npz")), None, None, "auto")
    assert fqe.discounted_returns(data, 0.5).tolist() == [3, 12]
    assert fqe.value_range(torch.tensor([1.0, 3.0]), torch.tensor([0.75, 0.0])) == (0, 12)
    assert fqe.value_range(torch.tensor([-2.0, -1.0]), torch.tensor([0.5, 0.5])) == (-4, 0)


def test_its_windows_are_those_that_dql_trains_on():
    save_log(uniform_actions(20), length=5, terminal=True)
    log = fqe.Log(iql.build_dataset(iql.read_file(Path("log.npz")), None, None, "auto"), fqe.Settings(0.9), 0)
    rows, args = torch.arange(20), dql.Args(gamma=0.9, cond_steps=2, horizon_steps=3)
    torch.testing.assert_close(
        tuple(log.windows(rows, 2, 3)), tuple(dql.windows(log.table, log.first, log.last, rows, args))
    )


def test_rank_correlation():
    assert rank_correlation(np.array([1, 2, 3, 400]), np.array([1, 3, 2, 4])) == pytest.approx(1 - 6 * 2 / 60)
    assert rank_correlation(np.array([1, 2, 3]), np.array([5, 5, 9])) == pytest.approx(3**0.5 / 2)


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


def test_a_policy_trained_without_an_environment_asks_for_one(capsys):
    save_log(uniform_actions(40))
    iql.train(iql.Args(dataset="log.npz", steps=1, hidden_sizes=(8,), compile=False, device="cpu", run_dir="run"))
    assert load_policy(Path("run")).file.name == "policy.pt2"
    assert "--env-id" in refusal(capsys, evaluate, "run")
