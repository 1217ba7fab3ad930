import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import plainrl
from tests.helpers.editing import crash, run, written
from tests.helpers.pages import blocks, page
from tests.helpers.support import ROOT, box_spaces, checkpoint, same_weights


@pytest.fixture
def script():
    return written("ppo_gru")


def halving(script, **options):
    """An agent whose memory is s = s / 2 + tanh(o) / 2, and whose V and mean action are that memory."""
    args = script.Args(state_size=1, hidden_sizes=(), norm_adv=False, norm_reward=False, device="cpu", **options)
    agent = script.Agent(args, box_spaces(script))
    with torch.no_grad():
        for weight in agent.parameters():
            weight.zero_()
        agent.policy.gru.weight_ih[2] = agent.value[0].weight[0] = agent.policy.actor[0].weight[0] = 1
    return agent


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def test_the_written_out_cell_is_torchs(script):
    ours, theirs = script.GRU(3, 5), torch.nn.GRUCell(3, 5)
    theirs.load_state_dict(ours.state_dict())
    inputs = [torch.randn(7, width, requires_grad=True) for width in (3, 5)]
    results = [cell(*inputs) for cell in (ours, theirs)]
    torch.testing.assert_close(*results)
    gradients = [
        torch.autograd.grad(result.square().sum(), [*inputs, *cell.parameters()])
        for result, cell in zip(results, (ours, theirs), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_one_update_by_hand(script):
    """From a stored 0.4 the memories are 0.6 and 0.5. Then a new episode starts, with 0.1 and 0.45."""
    agent, obs = halving(script, sequence_length=4), column(0.8, 0.4, 0.2, 0.8).atanh()
    state, follows = column(0.4, 9, 0, 9), torch.tensor([True, True, False, True])  # The 9s are stale, and not used.
    log_prob = torch.full([4], -0.5 * math.log(2 * math.pi))  # Each action, 0, was the mean then.
    metrics = agent.update(script.Samples(obs, state, follows, 0 * obs, log_prob, torch.zeros(4), torch.ones(4)))
    ratios = [math.exp(-0.18), math.exp(-0.125), math.exp(-0.005), math.exp(-0.10125)]
    assert metrics["policy_loss"].item() == pytest.approx(-sum(ratios) / 4)
    assert metrics["value_loss"].item() == pytest.approx(0.5 * (0.16 + 0.25 + 0.81 + 0.3025) / 4)


def test_gradients_flow_back_within_one_sequence_of_one_episode(script):
    obs, follows = torch.zeros(8, 1, requires_grad=True), torch.arange(8) != 5
    memory = halving(script).policy.unroll(script.Samples(obs, torch.zeros(8, 1), follows, *[None] * 4), 4)
    (gradient,) = torch.autograd.grad(memory[3] + memory[7], obs)
    assert gradient.flatten().tolist() == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 0, 1 / 8, 1 / 4, 1 / 2]


def test_a_time_limit_bootstraps_from_the_episodes_own_memory(script):
    """Two environments. The first is cut off after its first step, and the second ends at its second."""
    obs, next_obs = np.arctanh(np.float32([[[0.8, 0.4], [0.2, 0.8]], [[0.4, 0.8], [0.2, 0.2]]]))[..., None]
    state, nothing = np.float32([[0.4, 0], [0, 0.2]])[..., None], np.zeros((2, 2), np.float32)
    terminated, truncated = np.array([[[0, 0], [0, 1]], [[1, 0], [0, 0]]], bool)
    rollout = script.Rollout(obs, state, nothing[..., None], nothing, next_obs, terminated, truncated)
    samples = halving(script, gamma=1.0, gae_lambda=0.5).assess(rollout)
    assert samples.value.tolist() == pytest.approx([0.6, 0.1, 0.2, 0.5])
    assert samples.advantage.tolist() == pytest.approx([0.5 - 0.6, 0.15 - 0.1, 0.3 + 0.5 * -0.5, -0.5], abs=1e-6)
    assert samples.follows.tolist() == [False, False, False, True]


@pytest.mark.parametrize("workers", [False, True])
def test_the_memory_lasts_an_episode_and_the_update_finds_it_as_it_was(script, workers, monkeypatch):
    rollouts, updates, assess, update = [], [], script.Agent.assess, script.Agent.update
    monkeypatch.setattr(script.Agent, "assess", lambda agent, steps: rollouts.append(steps) or assess(agent, steps))
    monkeypatch.setattr(script.Agent, "update", lambda *given: updates.append(update(*given)) or updates[-1])
    run(script, env_id="toy_envs:Counter-v0", num_steps=7, steps=56, sequence_length=4, batch_size=16, workers=workers)
    steps = script.Rollout(*map(np.concatenate, zip(*rollouts[1:], strict=True)))  # The first ignores what it sees.
    assert (steps.state.any(-1) == (steps.obs[..., 0] > 0)).all()
    assert len(updates) == 8 and all(metrics["old_approx_kl"].abs().max() < 1e-6 for metrics in updates[2::2])


def test_an_epoch_visits_every_step_in_sequences(script):
    batches = [batch.obs.view(2, 4) for batch in script.minibatches(script.Samples(*[torch.arange(18)] * 7), 7, 4)]
    assert len(batches) == 3 and len(torch.cat(batches).unique()) == 18 and (torch.cat(batches).diff() % 18 == 1).all()


def test_an_episode_that_cannot_be_replayed_starts_without_a_memory(script, monkeypatch):
    options = {"env_id": "toy_envs:Target-v0", "num_steps": 3, "save_freq": 18, "eval_freq": 0}
    run(script, run_dir="whole", **options), crash(script, 30, monkeypatch, **options)
    assert checkpoint()["agent"]["memory"].any()
    run(script, resume=True, **options)
    assert same_weights("run", "whole")

    options |= {"env_id": "toy_envs:Unrepeatable-v0", "run_dir": "other"}
    crash(script, 30, monkeypatch, **options)
    saved = checkpoint("other")["agent"]["memory"]
    rollouts, assess = [], script.Agent.assess
    monkeypatch.setattr(script.Agent, "assess", lambda agent, steps: rollouts.append(steps) or assess(agent, steps))
    run(script, resume=True, **options)
    assert saved.any() and not rollouts[0].state[0].any()


def test_a_loaded_agent_samples_and_values_with_its_memory(script):
    run(script, env_id="Pendulum-v1", eval_freq=0)
    agent, obs = plainrl.load("run"), [0.6, 0.8, 1.0]
    (action, state), (drawn, same_state) = agent.act(obs), agent.sample(obs, np.zeros(agent.state_size), seed=0)
    assert action.shape == drawn.shape == (1,) and action != drawn and (state == same_state).all()
    assert agent.state_value(obs, state) != agent.state_value(obs, 0 * state)
    with pytest.raises(plainrl.UsageError, match="give the state too"):
        agent.state_value(obs)


@pytest.mark.long
def test_the_memory_goes_into_both_files(script, real_export):
    run(script, env_id="Pendulum-v1", eval_freq=0)
    file = plainrl.export.export(plainrl.export.Args(Path("run")))
    obs, state = torch.randn(3, 3), torch.rand(3, 8)
    wanted = torch.export.load("run/policy.pt2").module()(obs, state)
    from_onnx = onnxruntime.InferenceSession(file).run(None, {"obs": obs.numpy(), "state": state.numpy()})
    for found in from_onnx, plainrl.load("run").act(obs, state):
        torch.testing.assert_close(tuple(map(torch.from_numpy, found)), wanted)


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_it_balances_the_pole_without_seeing_any_speed_as_the_page_shows(seed, real_export):
    env, commands, loop = (code for _, code in blocks(page("recipes.md").partition("## A policy with memory")[2])[:3])
    Path("blind.py").write_text(env), Path("loop.py").write_text(loop)
    commands = commands.replace("--run-dir", f"--seed {seed} --run-dir").replace("python ", f"{sys.executable} ")
    commands = commands.replace("plainrl ", f"{sys.executable} {ROOT / 'plainrl'} ")
    subprocess.run(["sh", "-ec", commands], check=True)
    assert json.loads(Path("runs/gru/summary.json").read_text())["eval_return"] >= 450
    assert float(subprocess.run([sys.executable, "loop.py"], capture_output=True, check=True).stdout) >= 450

    words = "--env-id", "blind:BlindCartPole-v0", "--seed", str(seed), "--run-dir", "runs/ppo"
    subprocess.run([sys.executable, ROOT / "ppo.py", *words], check=True)
    assert json.loads(Path("runs/ppo/summary.json").read_text())["eval_return"] < 100
