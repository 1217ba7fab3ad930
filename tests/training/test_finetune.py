import itertools
import json
import os
import zipfile
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import dql
import iql
import toy_envs
from plainrl.training import finetune
from tests.helpers.policy_fixtures import Port, refusal, save_run
from tests.helpers.support import (
    ROOT,
    checkpoint,
    files,
    learn,
    log_rows,
    policy,
    random_arrays,
    same_weights,
    small_options,
    small_run,
)
from tests.scripts.test_resume import Crash, timeless

ARGS = finetune.Args("run", steps=40, critic_warmup=5, compile=False, threads=1, device="cpu", run_dir="tuned")
ARGS = replace(ARGS, log_freq=10, save_freq=13, eval_freq=0, eval_episodes=1)
CHUNKS = {"horizon_steps": 4, "act_steps": 3, "cond_steps": 2}


def one_dimensional_log(rows=400, center=0.0):
    arrays = random_arrays(obs_dim=1, rows=rows, episode=5)
    arrays["observations"], arrays["next_observations"] = (
        np.tanh(arrays[key]) for key in ("observations", "next_observations")
    )
    actions = np.random.default_rng(0).normal(center, 0.1, (rows, 1))
    return arrays | {"actions": actions, "rewards": -np.abs(actions - 0.6 * arrays["observations"])}


@pytest.mark.parametrize("script, options", [(iql, {}), (dql, CHUNKS)])
def test_it_resumes_inside_a_chunk_and_leaves_the_source_alone(script, options, monkeypatch):
    np.savez("data.npz", **one_dimensional_log())
    small_run(script.ALGORITHM, env_id="toy_envs:Target-v0", **options)
    source = files("run")
    assert finetune.finetune(replace(ARGS, run_dir="whole"))["steps"] == 40
    save = script.Run.save

    def save_once(run, **extra):
        if run.step > 26:
            raise Crash
        save(run, **extra)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(script.Run, "save", save_once)
        finetune.finetune(ARGS)
    assert len(checkpoint("tuned")["plan"]) == (2 if script is dql else 0)
    finetune.finetune(replace(ARGS, resume=True))
    assert same_weights("tuned", "whole") and timeless("tuned") == timeless("whole") and files("run") == source
    assert policy("tuned")(np.zeros((7, 2, 1) if options else (7, 1))).shape == ((7, 3, 1) if options else (7, 1))


def test_one_reward_scale_the_warm_up_and_the_update_ratio():
    np.savez("data.npz", **one_dimensional_log())
    small_run("iql", env_id="toy_envs:Forever-v0", reward_scale=3.0, reward_shift=-1.0)
    summary = finetune.finetune(replace(ARGS, critic_warmup=40, updates_per_step=0.25))
    assert set(np.load("tuned/checkpoints/buffer_40.npy")[:, 2]) == {2} and summary["episodic_return"] == 5
    before, after = checkpoint("run")["agent"], checkpoint("tuned")["agent"]
    assert after["critic_optimizer.count"] - before["critic_optimizer.count"] == 10
    assert torch.equal(before["policy.net.0.weight"], after["policy.net.0.weight"])
    assert not torch.equal(before["critics.nets.0.0.weight"], after["critics.nets.0.0.weight"])


def test_new_experience_keeps_histories_and_chunks_inside_their_episode():
    new = finetune.Experience(9, iql.make_env("toy_envs:Counter-v0").spaces, "cpu")
    for obs in 1, 2, 3, 11, 12:
        if obs == 11:
            new.end_episode()
            assert new.history(np.float32([11]), 3).flatten().tolist() == [11, 11, 11]
        new.add(np.array([obs]), np.zeros(1), 0.0, np.array([obs + 1]), False)
        new.mark_episodes(new.starts[-1:])
    assert new.history(np.float32([13]), 4).flatten().tolist() == [11, 11, 12, 13]
    assert new.first[:5].tolist() == [0, 0, 0, 3, 3] and new.last[:5].tolist() == [2, 2, 2, 4, 4]


@pytest.mark.parametrize("name, options", [("iql", {"beta": 10.0}), ("dql", {"denoising_steps": 1, "candidates": 5})])
def test_it_improves_on_data_that_never_shows_the_best_actions(name, options):
    options = options | {"env_id": "toy_envs:Target-v0", "gamma": 0.5, "target_update_rate": 0.1, "eval_episodes": 20}
    before = learn(name, one_dimensional_log(center=-0.7), steps=200, **options)["eval_return"]
    args = replace(ARGS, steps=400, save_freq=0, log_freq=0, eval_episodes=20, exploration_std=0.4)
    after = finetune.finetune(args)["eval_return"]
    assert after > 0.5 * before  # Returns are negative.


def test_a_fine_tuned_run_can_be_fine_tuned_but_not_taken_over_by_the_script():
    arrays = one_dimensional_log()
    np.savez("data.npz", dones=arrays.pop("truncations"), **{k: v for k, v in arrays.items() if k != "terminations"})
    small_run("iql", env_id=None)
    finetune.finetune(replace(ARGS, env_id="toy_envs:Target-v0"))
    assert finetune.finetune(replace(ARGS, run="tuned", run_dir="again", lr=0.5, steps=6))["steps"] == 6
    assert checkpoint("again")["agent"]["policy_optimizer.lr"] == 0.5
    with pytest.raises(iql.UsageError, match="start a new run"):
        small_run("iql", env_id="toy_envs:Target-v0", run_dir="tuned", resume=True)


def test_what_cannot_be_fine_tuned_is_named():
    small_run("ppo", run_dir="online")
    small_run("iql", env_id=None)
    for changes, message in [
        ({"run": "online"}, "a run of ppo"),
        ({}, "give one with --env-id"),
        ({"env_id": "toy_envs:Target-v0"}, r"policy has \(3, 1\) observations and actions"),
        ({"env_id": "toy_envs:Narrow-v0"}, "action bounds exceed"),
        ({"online_share": 0.0}, "--online-share"),
    ]:
        with pytest.raises(iql.UsageError, match=message):
            finetune.finetune(replace(ARGS, **changes))
    np.savez("data.npz", **random_arrays(seed=1))
    with pytest.raises(iql.UsageError, match="not the data"):
        finetune.finetune(replace(ARGS, env_id="Pendulum-v1"))


def test_step_0_is_evaluated_and_the_options_of_the_environment_carry_over():
    np.savez("data.npz", **one_dimensional_log())
    offline = small_run("iql", env_id="toy_envs:Target-v0", env_kwargs={"max_episode_steps": 2})
    summary = finetune.finetune(replace(ARGS, keep_checkpoints=2))
    rows = log_rows("tuned")
    assert (rows[0]["step"], float(rows[0]["eval_return"])) == ("0", offline["eval_return"])
    assert summary["episodic_length"] == summary["eval_length"] == 2
    assert sorted(path.name for path in Path("tuned/checkpoints").glob("*.pt")) == ["step_39.pt", "step_40.pt"]
    other = finetune.finetune(replace(ARGS, steps=6, run_dir="other", env_kwargs={"max_episode_steps": 3}))
    assert other["episodic_length"] == 3 and checkpoint("other")["settings"]["env_kwargs"] == {"max_episode_steps": 3}


def test_a_single_environment_is_opened_once_and_closed(monkeypatch):
    actions = np.random.default_rng(0).uniform([0, 10], [1, 30], (120, 2))
    np.savez("data.npz", **random_arrays(obs_dim=1) | {"actions": actions})
    small_run("iql", env_id="PolicyTestPort-v0")
    with pytest.raises(iql.UsageError, match="--single-env"):
        finetune.finetune(ARGS)
    monkeypatch.setattr(Port, "opened", 0)
    finetune.finetune(replace(ARGS, single_env=True, eval_freq=12))
    assert (Port.opened, Port.is_open) == (1, False)
    assert [row["step"] for row in log_rows("tuned") if row["eval_return"]] == ["0", "15", "25", "40"]


def test_a_failing_environment_loses_no_step(monkeypatch):
    np.savez("data.npz", **one_dimensional_log())
    small_run("dql", env_id="toy_envs:Target-v0", **CHUNKS)
    finetune.finetune(replace(ARGS, run_dir="whole"))
    calls, step = itertools.count(), toy_envs.Target.step
    with monkeypatch.context() as patch, pytest.raises(dql.TrainingError, match="step failed"):
        patch.setattr(toy_envs.Target, "step", lambda *given: step(*given) if next(calls) < 5 + 18 else 1 / 0)
        finetune.finetune(ARGS)
    assert checkpoint("tuned")["step"] == 18
    finetune.finetune(replace(ARGS, resume=True))
    assert same_weights("tuned", "whole") and timeless("tuned") == timeless("whole")


def test_a_run_from_python_is_asked_for_its_environment_and_its_data():
    arrays = one_dimensional_log()
    args = iql.Args(**small_options("iql", dataset=None, env_id=None))
    iql.train(args, data=arrays, env=lambda: gym.make("toy_envs:Target-v0"))
    with pytest.raises(iql.UsageError, match="--env-id"):
        finetune.finetune(ARGS)
    with pytest.raises(iql.UsageError, match=r"data=.*--dataset"):
        finetune.finetune(replace(ARGS, env_id="toy_envs:Target-v0"))
    np.savez("saved.npz", **arrays)
    assert finetune.finetune(replace(ARGS, env_id="toy_envs:Target-v0", dataset="saved.npz"))["steps"] == 40


def test_a_run_of_the_release_resumes():
    """The archive holds the release's 20 steps on top of format_1.zip's IQL run, and its weights after 40."""
    for name in "format_1", "finetune_1":
        with zipfile.ZipFile(ROOT / "tests" / "released" / f"{name}.zip") as archive:
            archive.extractall()
    os.chdir("iql")
    settings = json.loads(Path("tuned/args.json").read_text())
    settings["run"] = str(Path("run/checkpoints/step_20.pt").resolve())  # Where the source is now.
    Path("tuned/args.json").write_text(json.dumps(settings))
    assert finetune.finetune(replace(ARGS, resume=True))["steps"] == 40
    wanted = torch.load("weights_after_40.pt")
    torch.testing.assert_close(checkpoint("tuned")["agent"], wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "words, cause",
    [("--threads 10000", "--threads"), ("--steps 1e12", "GB of memory"), ("--updates-per-step 1e300", "--updates")],
)
def test_absurd_sizes_leave_no_folder(words, cause, capsys):
    save_run("run", "iql", "Pendulum-v1")
    assert cause in refusal(capsys, finetune, "run", "--run-dir", "tuned", *words.split())
    assert not Path("tuned").exists()
