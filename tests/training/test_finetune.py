import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import toy_envs
from plainrl import scripts
from plainrl.errors import TrainingError, UsageError
from plainrl.training.finetune import Args, finetune
from tests.helpers.commands import (
    checkpoint,
    log_rows,
    plainrl,
    random_log,
    refusal,
    same_weights,
    tiny_flags,
    tiny_run,
)
from tests.helpers.policy_fixtures import Port, edited
from tests.helpers.stopping import change_a_byte

ARGS = Args("run", steps=40, critic_warmup=5, compile=False, threads=1, device="cpu", run_dir="tuned")
ARGS = replace(ARGS, log_freq=10, save_freq=13, eval_freq=0, eval_episodes=1)
CHUNKS = {"horizon_steps": 4, "act_steps": 3, "cond_steps": 2}
TARGET = "toy_envs:Target-v0"


def one_dimensional_log(rows=400, center=0.0):
    arrays = random_log(obs_dim=1, rows=rows, episode=5)
    actions = np.random.default_rng(0).normal(center, 0.1, (rows, 1))
    return arrays | {"actions": actions, "rewards": -np.abs(actions - 0.6 * arrays["observations"])}


def offline_run(name="iql", **options):
    np.savez("data.npz", **one_dimensional_log())
    return tiny_run(name, **{"env_id": TARGET, "steps": 10} | options)


def train_alone(script, data=None, env=None, **options):
    return script.train(script.parse_args(tiny_flags("iql", steps=10, **options)), data, env)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name, options", [("iql", {}), ("dql", CHUNKS)])
def test_it_resumes_exactly_also_inside_a_chunk_and_leaves_the_source_alone(name, options):
    offline_run(name, **options)
    source = files("run")
    assert finetune(replace(ARGS, run_dir="whole"))["steps"] == 40
    finetune(replace(ARGS, steps=26, log_freq=0))
    assert len(checkpoint("tuned")["parts"]["episodes"]["plan"]) == (2 if options else 0)
    finetune(replace(ARGS, resume=True))
    assert same_weights("tuned", "whole") and files("run") == source


def test_it_resumes_after_its_source_was_extended_and_moved_but_not_from_other_settings(capsys):
    offline_run()
    finetune(replace(ARGS, run_dir="whole"))
    finetune(replace(ARGS, steps=26))
    offline_run(steps=14, resume=True)
    Path("run").rename("moved")
    offline_run(gamma=0.5)
    with pytest.raises(UsageError, match="gamma was 0.99"):
        finetune(replace(ARGS, resume=True))
    capsys.readouterr()
    finetune(replace(ARGS, run="moved", resume=True))
    first = str(Path("run/checkpoints/step_10.pt").resolve())
    assert same_weights("tuned", "whole") and checkpoint("tuned")["settings"]["run"] == first
    assert f"began from {first}" in capsys.readouterr().out


@pytest.mark.parametrize("name, saves", [("iql", True), ("iql", False), ("dql", True)])
def test_resume_needs_only_the_run_dir_and_loads_no_online_script(name, saves, monkeypatch):
    offline_run(name, env_id=None)
    words = ["run", "--env-id", TARGET, "--env-kwargs", '{"max_episode_steps": 4}', "--critic-warmup", 3, "--seed", 5]
    words += ["--lr", 0.02, "--online-share", 0.25, "--updates-per-step", 2, "--exploration-std", 0.3]
    words += ["--no-compile", "--eval-episodes", 1]
    loaded = []
    load = scripts.load
    monkeypatch.setattr(scripts, "load", lambda name: loaded.append(name) or load(name))
    assert plainrl("finetune", *words, "--steps", 12, "--run-dir", "whole") == 0
    assert plainrl("finetune", *words, "--steps", 7, "--run-dir", "tuned") == 0
    if saves:
        shutil.rmtree("run")
    else:
        for path in "tuned/checkpoints/step_7.pt", "tuned/policy.pt2":
            Path(path).unlink()
    assert plainrl("finetune", "--resume", "--run-dir", "tuned", "--steps", 12) == 0
    assert same_weights("tuned", "whole")
    assert name in loaded and "td3" not in loaded


def test_the_first_command_with_resume_finds_its_run():
    offline_run()
    words = "finetune", "run", "--no-compile", "--eval-episodes", 1, "--critic-warmup", 2
    assert plainrl(*words, "--steps", 3) == plainrl(*words, "--steps", 5, "--resume") == 0
    (folder,) = Path("runs").iterdir()
    assert checkpoint(folder)["step"] == 5


@pytest.mark.parametrize("damaged", ["step_40.pt", "buffer_40.npy"])
def test_two_checkpoints_keep_the_experience_so_that_one_may_be_damaged(damaged):
    offline_run()
    finetune(replace(ARGS, run_dir="whole"))
    assert sorted(path.name for path in Path("whole").glob("*/buffer*")) == ["buffer_39.npy", "buffer_40.npy"]
    shutil.copytree("whole", "tuned")
    change_a_byte(f"tuned/checkpoints/{damaged}", 0.8)
    finetune(replace(ARGS, resume=True))
    assert same_weights("tuned", "whole") and log_rows("tuned") == log_rows("whole")


@pytest.mark.parametrize("options", [{"reward_scale": 3.0, "reward_shift": -1.0}, {"normalize_returns": True}, {}])
def test_new_rewards_get_the_offline_runs_scale(options):
    scale = offline_run(env_id="toy_envs:Forever-v0", **options)["reward_multiplier"]
    summary = finetune(replace(ARGS, steps=5))
    rewards = np.load("tuned/checkpoints/buffer_5.npy")[:, 2]  # The environment pays 1.
    assert rewards == pytest.approx([scale + options.get("reward_shift", 0)] * 5)
    assert (summary["episodic_return"], summary["reward_multiplier"]) == (5, scale)


def test_the_warm_up_and_the_update_ratio():
    offline_run()
    finetune(replace(ARGS, critic_warmup=39, updates_per_step=0.25))
    start, end = checkpoint("run")["agent"], checkpoint("tuned")["agent"]
    warm = torch.load("tuned/checkpoints/step_39.pt")["agent"]
    assert end["critic_optimizer.count"] - start["critic_optimizer.count"] == 10
    assert torch.equal(start["policy.net.0.weight"], warm["policy.net.0.weight"])
    assert not torch.equal(start["critics.nets.0.0.weight"], warm["critics.nets.0.0.weight"])
    assert not torch.equal(start["policy.net.0.weight"], end["policy.net.0.weight"])


def test_histories_and_chunks_of_new_experience_stay_inside_their_episode(monkeypatch):
    offline_run("dql", env_id="toy_envs:Counter-v0", horizon_steps=2, cond_steps=2)  # It counts 0 to 3.
    agent, learned, seen = scripts.load("dql").Agent, set(), set()
    update, sample = agent.update, agent.sample

    def watched_update(self, batch):
        learned.update(map(tuple, torch.cat([batch.obs, batch.next_obs], 1).flatten(1).tolist()))
        return update(self, batch)

    monkeypatch.setattr(agent, "update", watched_update)
    monkeypatch.setattr(agent, "sample", lambda *given: seen.add(tuple(given[1].ravel().tolist())) or sample(*given))
    finetune(replace(ARGS, steps=12, online_share=1.0))
    assert seen == {(0, 0), (1, 2)}
    whole = {(0, 0, 1, 2), (0, 1, 2, 3), (1, 2, 2, 3)}
    assert whole <= learned <= whole | {(0, 0, 0, 1), (0, 1, 1, 2)}  # These two end at the newest step.


@pytest.mark.long
@pytest.mark.parametrize(
    "name, options",
    [
        ("iql", {"beta": 10.0}),
        ("dql", {"denoising_steps": 1, "candidates": 5, "mish_critics": True}),
        ("dql", {"denoising_steps": 1, "candidates": 5, "eta": 0.1}),  # At the default eta it gains just under half.
    ],
)
def test_it_improves_on_data_that_never_shows_the_best_actions(name, options):
    np.savez("data.npz", **one_dimensional_log(center=-0.7))
    options = options | {"env_id": TARGET, "gamma": 0.5, "target_update_rate": 0.1, "eval_episodes": 20}
    before = tiny_run(name, steps=200, hidden_sizes=[32, 32], batch_size=64, lr=3e-3, **options)["eval_return"]
    args = replace(ARGS, steps=400, save_freq=0, log_freq=0, eval_episodes=20, exploration_std=0.4)
    assert finetune(args)["eval_return"] > 0.5 * before  # Returns are negative.


def test_a_fine_tuned_run_can_be_fine_tuned_but_not_taken_over_by_the_script(capsys):
    offline_run(env_id=None)
    finetune(replace(ARGS, env_id=TARGET, steps=6))
    assert finetune(replace(ARGS, run="tuned", run_dir="again", lr=0.5, steps=6))["steps"] == 6
    assert checkpoint("again")["agent"]["policy_optimizer.lr"] == 0.5
    assert refusal(capsys, "iql", "--resume", "--run-dir", "tuned").endswith("finetune --resume --run-dir tuned")


def test_what_cannot_be_fine_tuned_is_named():
    tiny_run("ppo", run_dir="online", steps=10)
    tiny_run("iql", run_dir="cloned", beta=0.0, env_id=None, steps=1)
    tiny_run("iql", env_id=None, steps=1, action_low=[-2], action_high=[2])
    for changes, message in [
        ({"run": "online"}, "a run of ppo"),
        ({"run": "cloned"}, "only cloned"),
        ({}, "give one with --env-id"),
        ({"env_id": TARGET}, r"observes obs\[3\]"),
        ({"env_id": "toy_envs:Narrow-v0"}, "action bounds exceed"),
        ({"online_share": 0.0}, "--online-share"),
        ({"threads": 10_000}, "--threads"),
        ({"steps": 10**12}, "GB of memory"),
        ({"updates_per_step": 1e300}, "--updates-per-step"),
        ({"dataset": "absent.npz"}, "has moved"),
    ]:
        with pytest.raises(UsageError, match=message):
            finetune(replace(ARGS, **changes))
    np.savez("data.npz", **random_log(seed=1))
    with pytest.raises(UsageError, match="not the data"):
        finetune(replace(ARGS, env_id="Pendulum-v1"))
    assert not Path("tuned").exists()


def test_step_0_is_evaluated_and_the_options_of_the_environment_carry_over():
    offline = offline_run(env_kwargs={"max_episode_steps": 2})
    summary = finetune(replace(ARGS, keep_checkpoints=2))
    rows = log_rows("tuned")
    assert (rows[0]["step"], float(rows[0]["eval_return"])) == ("0", offline["eval_return"])
    assert summary["episodic_length"] == summary["eval_length"] == 2
    assert sorted(path.name for path in Path("tuned/checkpoints").glob("*.pt")) == ["step_39.pt", "step_40.pt"]
    other = finetune(replace(ARGS, steps=6, run_dir="other", env_kwargs={"max_episode_steps": 3}))
    assert other["episodic_length"] == 3 and checkpoint("other")["settings"]["env_kwargs"] == {"max_episode_steps": 3}


def test_a_single_environment_is_opened_once_and_closed(monkeypatch):
    actions = np.random.default_rng(0).uniform([0, 10], [1, 30], (120, 2))
    np.savez("data.npz", **random_log(obs_dim=1) | {"actions": actions})
    tiny_run("iql", env_id="PolicyTestPort-v0", steps=1)
    with pytest.raises(UsageError, match="--single-env"):
        finetune(ARGS)
    monkeypatch.setattr(Port, "opened", 0)
    finetune(replace(ARGS, single_env=True, eval_freq=12))
    assert (Port.opened, Port.is_open) == (1, False)
    assert [row["step"] for row in log_rows("tuned") if row["eval_return"]] == ["0", "15", "25", "40"]


def test_a_failing_environment_loses_no_step_of_a_chunk(monkeypatch):
    offline_run("dql", **CHUNKS)
    finetune(replace(ARGS, run_dir="whole"))
    calls, step = itertools.count(), toy_envs.Target.step
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="ZeroDivisionError"):
        patch.setattr(toy_envs.Target, "step", lambda *given: step(*given) if next(calls) < 5 + 18 else 1 / 0)
        finetune(ARGS)
    assert checkpoint("tuned")["step"] == 18
    finetune(replace(ARGS, resume=True))
    assert same_weights("tuned", "whole") and log_rows("tuned") == log_rows("whole")


def test_a_run_from_python_is_asked_for_its_environment_and_its_data():
    arrays = one_dimensional_log()
    train_alone(scripts.load("iql"), arrays, lambda: gym.make(TARGET), dataset=None, env_id=None)
    with pytest.raises(UsageError, match="--env-id"):
        finetune(ARGS)
    with pytest.raises(UsageError, match=r"data=.*--dataset"):
        finetune(replace(ARGS, env_id=TARGET))
    np.savez("saved.npz", **arrays)
    assert finetune(replace(ARGS, env_id=TARGET, dataset="saved.npz", steps=6))["steps"] == 6


@pytest.mark.long
def test_a_demonstration_collects_its_random_log_again():
    tiny_run("iql", dataset=None, env_id=TARGET, steps=1)
    assert finetune(replace(ARGS, steps=6, seed=3))["transitions"] == 100_000


def test_an_edited_update_is_never_swapped_for_the_stock_one(capsys):
    train_alone(edited("iql", "clamp(max=100.0)", "clamp(max=0.01)"))
    with pytest.raises(UsageError, match="edited script.*run/script.py"):
        finetune(ARGS)
    capsys.readouterr()
    assert finetune(replace(ARGS, steps=6, script=Path("run/script.py")))["exp_advantage_mean"] <= 0.0101
    assert not capsys.readouterr().err
    with pytest.raises(UsageError, match="was not made by"):
        finetune(replace(ARGS, run_dir="stock", script=scripts.path("iql")))


def test_torchs_optimisers_warm_up_keep_their_rates_and_resume(capsys):
    step = "self.critic_optimizer.zero_grad()\n        q_loss.backward()\n        self.critic_optimizer.step()"
    script = edited(
        "iql",
        *("Adam(self.critics.parameters(), args.lr)", "torch.optim.AdamW(self.critics.parameters(), 7 * args.lr)"),
        *("self.critic_optimizer.minimize(q_loss)", step),
        *("metrics = update()", "metrics = update(); agent.critic_optimizer.param_groups[0]['lr'] /= 2"),
    )
    train_alone(script)
    args = replace(ARGS, script=Path("copy.py"), steps=8)
    finetune(replace(args, run_dir="whole"))
    assert "leaves out its changes to train()" in capsys.readouterr().err
    saved = checkpoint("whole")
    optimizer = saved["parts"]["critic_optimizer"]
    assert optimizer["param_groups"][0]["lr"] == 7 * saved["settings"]["lr"] and optimizer["state"][0]["step"] == 18
    finetune(replace(args, steps=3))
    finetune(replace(args, resume=True))
    assert same_weights("tuned", "whole")
