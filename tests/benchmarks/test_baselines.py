"""The data and the cloning baselines behind the offline scores on Hopper."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dql
import iql
from benchmarks import cloning, hopper_data, results
from benchmarks.experiments import COLLECTED
from plainrl.sweeps.records import Record, read_run
from plainrl.training import collect
from tests.helpers.support import ROOT, checkpoint, flags, small_options, small_run


def clone(name, monkeypatch, **options):
    monkeypatch.setattr(sys, "argv", ["cloning.py", name, *flags(small_options(name, **options))])
    cloning.main()


def test_gaussian_cloning_learns_the_policy_of_iql_with_beta_0(monkeypatch):
    small_run("iql", beta=0.0, dropout=0.0, run_dir="whole")
    clone("iql", monkeypatch, dropout=0.0)
    whole, cloned = checkpoint("whole")["agent"], checkpoint()["agent"]
    same = {key.split(".")[0] for key in whole} - {k.split(".")[0] for k in whole if not whole[k].equal(cloned[k])}
    assert same == {"policy", "policy_optimizer"}


def test_diffusion_cloning_takes_the_step_of_dql_with_eta_0(monkeypatch):
    spaces = dql.Spaces([{"key": "obs", "size": 3, "one_hot_start": None}], [-2.0], [2.0])
    agent = dql.Agent(dql.Args(eta=0.0, hidden_sizes=(16,)), spaces)
    twin, obs, action = copy.deepcopy(agent), torch.randn(8, 1, 3), torch.rand(8, 1, 1)
    batch = dql.Windows(obs, action, torch.ones_like(action).bool(), torch.ones(8), obs, torch.ones(8))
    monkeypatch.setattr(dql.Agent, "target", lambda _, batch: batch.reward)  # It would use up random numbers.
    for update, learner in (dql.Agent.update, agent), (cloning.diffusion_update, twin):
        for seed in range(3):
            torch.manual_seed(seed)
            update(learner, batch)
    torch.testing.assert_close(twin.policy.actor.state_dict(), agent.policy.actor.state_dict())


def test_diffusion_cloning_lets_no_untrained_critic_choose(monkeypatch):
    clone("dql", monkeypatch)
    assert json.loads(Path("run/args.json").read_text())["candidates"] == 1


def test_the_medium_policy_is_the_first_that_is_neither_poor_nor_good():
    curves = [1, 2, 9, 4], [np.nan, 9, 5, 6], [8, 8, 8, 8]
    runs = [Record(Path(), {}, {"step": np.arange(1, 5), "eval_return": np.array(curve)}, True) for curve in curves]
    run, step = hopper_data.medium_policy(runs, 5, 8)
    assert run is runs[1] and step == 3
    with pytest.raises(iql.TrainingError, match="no run scored 10 to 12"):
        hopper_data.medium_policy(runs, 10, 12)


def test_replay_data_is_the_start_of_the_buffer_with_its_time_limits_marked():
    small_run("td3", steps=500, learning_starts=490, buffer_size=500, eval_freq=0, save_freq=0, log_freq=200)
    run = read_run(Path("run"))
    data = hopper_data.experience(run, 450, obs_dim=3)
    assert np.flatnonzero(data.truncated).tolist() == [199, 399, 449] and not data.terminated.any()
    assert data.returns[:2] == pytest.approx(run.log["episodic_return"][:2]) and data.action.shape == (450, 1)
    run.settings["buffer_size"] = 499
    with pytest.raises(iql.UsageError, match="overwrote its first steps"):
        hopper_data.experience(run, 450, obs_dim=3)


def test_a_stopped_collection_does_not_pass_for_the_dataset(monkeypatch):
    args, file, episodes = (
        collect.Args(("random",), env_id="Pendulum-v1", steps=600),
        Path("log.npz"),
        collect._episodes,
    )

    def stopped(*given):
        yield next(episodes(*given))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(collect, "_episodes", stopped)
        results.collect_whole(file, args)
    assert not file.exists()
    results.collect_whole(file, args)
    assert len(np.load(file)["rewards"]) == 600


@pytest.mark.parametrize("task", COLLECTED)
def test_a_fault_in_making_a_tasks_data_is_one_line(task, monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setattr(sys, "argv", ["results.py", "--tasks", task, "--out", "file"])
    Path("td3.py").symlink_to(ROOT / "td3.py")
    Path("ppo.py").symlink_to(ROOT / "ppo.py")
    Path("configs").symlink_to(ROOT / "configs")
    with pytest.raises(SystemExit) as stop:
        results.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and "--out" in line
