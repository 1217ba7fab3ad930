import math
from pathlib import Path

import numpy as np
import pytest
import torch

import iql
from benchmarks import reaching
from tests.helpers.support import bandit, box_spaces, learn, log_rows, policy, set_output, small_run


def test_the_equations():
    assert iql.expectile_loss(torch.tensor([2.0, -1.0]), 0.9) == pytest.approx((0.9 * 4 + 0.1 * 1) / 2)
    assert iql.advantage_weights(torch.tensor([0.0, -1.0, 50.0]), 2).tolist() == pytest.approx([1, math.exp(-2), 100])
    log_prob = iql.gaussian_log_prob(torch.tensor([[1.0, 4.0]]), torch.zeros(1, 2), torch.tensor([0, math.log(2)]))
    assert log_prob.tolist() == pytest.approx([-0.5 - 2 - math.log(2) - math.log(2 * math.pi)])
    assert iql.td_target(torch.ones(2), torch.tensor([0.0, 1.0]), torch.full((2,), 10.0), 0.9).tolist() == [10, 1]
    assert [iql.cosine_decay(progress) for progress in (0, 0.5, 1)] == pytest.approx([1, 0.5, 0])


def test_one_update_by_hand():
    """Adam's first step moves a bias by exactly the learning rate, so V goes from 1 to 1.5 before the others use it."""
    agent = iql.Agent(iql.Args(hidden_sizes=(), lr=0.5, beta=2.0, gamma=0.9, target_update_rate=0.1), box_spaces(iql))
    set_output(agent.value[-1], 1.0)
    set_output(agent.policy.net[-1], 0.0)
    for net, q in zip([*agent.target_critics.nets, *agent.critics.nets], [2.0, 3.0, 0.0, 1.0], strict=True):
        set_output(net[-1], q)
    zeros = torch.zeros(2, 1)
    metrics = agent.update(iql.Batch(zeros, zeros, torch.ones(2), zeros, torch.tensor([0.0, 1.0])))
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(
        {
            "v_loss": 0.7,
            "q_loss": (2.35**2 + 1.35**2 + 1 + 0) / 2,  # The targets are 1 + 0.9 * 1.5, and 1.
            "policy_loss": math.e * 0.5 * math.log(2 * math.pi),
            "v_mean": 1,
            "q_mean": 0,
            "advantage_mean": 0.5,
            "exp_advantage_mean": math.e,
        },
        rel=1e-4,
    )
    assert agent.target_critics.nets[0][-1].bias.item() == pytest.approx(0.9 * 2 + 0.1 * 0.5, rel=1e-4)


@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_v_is_the_expectile_and_the_policy_takes_the_better_action(tau):
    arrays = bandit(np.resize([-0.5, 0.5], 200), np.resize([0.0, 1.0], 200))
    options = {"action_low": (-1.0,), "action_high": (1.0,), "state_dependent_std": tau == 0.5}
    options |= {"lr": 0.01, "batch_size": 512, "target_update_rate": 0.1}
    summary = learn("iql", arrays, tau=tau, beta=5.0, steps=400, **options)
    assert summary["v_mean"] == pytest.approx(tau, abs=0.06)
    assert policy()([[0]]).item() == pytest.approx(0.5, abs=0.06)  # Cloning gives 0.


def test_it_beats_the_controller_that_made_a_nine_joint_log(tmp_path):
    flags = "--steps 1500 --hidden-sizes 64 64 --lr 3e-3 --batch_size 128 --discount 0.9 --beta 10 --no-compile"
    result = reaching.train_and_score(tmp_path, *flags.split())
    assert result["within_limits"] and result["learnt"] > 0.45 * result["logged"]  # Returns are negative.


def test_the_arm_scripts_columns_come_first():
    small_run("iql")
    columns = "step v_loss q_loss policy_loss v_mean q_mean advantage_mean exp_advantage_mean"
    assert list(log_rows()[0])[:8] == columns.split()


def test_a_pasted_polyak_rate_is_pointed_out(capsys):
    iql.prepare(iql.Args(tau=0.005))
    assert "--target-update-rate" in capsys.readouterr().err


@pytest.mark.parametrize("beta, collapsed", [(1e-3, True), (3.0, False), (0.0, False)])
def test_weights_that_collapsed_to_cloning_are_reported(beta, collapsed, capsys):
    small_run("iql", beta=beta)
    assert ("plain cloning" in capsys.readouterr().err) == collapsed


@pytest.mark.parametrize(
    ("begun", "resume", "steps"), [(10_000, True, 10_000), (500, True, 5_000), (10_000, False, 5_000)]
)
@pytest.mark.parametrize("run_dir", ["runs/iql_old", None])
def test_a_demonstration_of_the_first_release_resumes_to_its_own_length(begun, resume, steps, run_dir):
    for name, tau, length in ("old", 0.9, begun), ("other", 0.8, 20_000):
        Path(f"runs/iql_{name}").mkdir(parents=True)
        Path(f"runs/iql_{name}/args.json").write_text(f'{{"algorithm": "iql", "tau": {tau}, "steps": {length}}}')
    assert iql.prepare(iql.Args(tau=0.9, run_dir=run_dir, resume=resume, threads=1)).steps == steps


def test_a_resume_says_that_it_changes_the_length(capsys):
    steps = small_run("iql", run_dir="run")["steps"]
    small_run("iql", run_dir="run", resume=True, steps=steps + 1)
    assert f"was to take {steps} steps, and will now take {steps + 1}" in capsys.readouterr().out
