"""Two processes over gloo on this machine. Most tests fork them, which spares each the seconds of importing torch."""

import json
import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.editing import imported, run, written
from tests.helpers.stopping import timeless
from tests.helpers.support import box_spaces, checkpoint, files, same_weights, set_output, small_run


@pytest.fixture(autouse=True)
def script():
    return written("ppo_distributed")


def in_two(work, seconds=90):
    """What work(script) returns or raises in each of two processes, which are set up as torchrun does it."""

    def process(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
        try:
            results.put((rank, work(imported("ppo_distributed.py", "ppo"))))
        except BaseException as error:
            results.put((rank, f"{type(error).__name__}: {error}"))

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forking = multiprocessing.get_context("fork")
    results, found = forking.Queue(), {}
    processes = [forking.Process(target=process, args=[rank]) for rank in (0, 1)]
    try:
        for each in processes:
            each.start()
        for each in processes:
            each.join(seconds)
    finally:
        for each in processes:
            each.kill()
    while not results.empty():
        found.update([results.get()])
    return found.get(0), found.get(1)


def two_envs_each(script, **changes):
    return run(script, num_envs=4, steps=80, eval_freq=0, **changes)


def test_one_process_is_ppo(script):
    run(script), small_run("ppo", run_dir="stock")
    assert same_weights("run", "stock") and timeless("run") == timeless("stock")


def test_the_gradients_are_averaged_before_they_are_clipped():
    def work(script):
        """V is 0 and its target 1 or 5, so its bias has the gradients -0.5 and -2.5. The policy has none."""
        agent, zero = script.Agent(script.Args(hidden_sizes=(), norm_adv=False), box_spaces(script)), torch.zeros(1, 1)
        set_output(agent.policy.actor[-1][-1], 0.0), set_output(agent.value[-1], 0.0)
        agent.optimizer.max_grad_norm, target = 2.0, torch.tensor([1.0 + 4 * script.RANK])
        log_prob = torch.tensor([-0.5 * math.log(2 * math.pi) - math.log(1.5)])
        with script.connected("cpu"):
            loss = agent.update(script.Samples(zero, zero, log_prob, zero[0], target))["value_loss"].item()
        return loss, getattr(agent.optimizer, f"mean_{len(agent.optimizer.weights) - 1}").item() / 0.1

    assert in_two(work) == ((0.5, pytest.approx(-1.5)), (12.5, pytest.approx(-1.5)))


def test_the_normalisers_are_those_of_all_processes_rows():
    def work(script):
        moments, scaler, goes_on = script.RunningMoments(1), script.RewardScaler(2, 0.5), np.zeros((1, 1), bool)
        with script.connected("cpu"):
            moments.add(np.array([[1, 3], [5, 7]])[script.RANK, :, None])
            for _ in range(2):  # The returns are 2 and 3 in one process, and 4 and 6 in the other.
                scaler(script.Rollout(None, None, np.array([[2.0 + 2 * script.RANK]]), None, goes_on, goes_on))
        return [moments.mean.item(), moments.var.item(), *scaler.discounted.tolist(), scaler.moments.var.item()]

    assert in_two(work) == (pytest.approx([4, 5, 3, 6, 2.1875]),) * 2


def test_they_play_other_episodes_and_keep_equal_weights_and_only_the_first_writes():
    def work(script):
        seen, assess = [], script.Agent.assess
        script.Agent.assess = lambda agent, rollout: seen.append((agent, rollout)) or assess(agent, rollout)
        summary = two_envs_each(script, run_dir=f"run_{script.RANK}", env_id="Pendulum-v1", target_kl=1e-4, lr=0.01)
        agent, first = seen[0]
        return summary, {name: tensor.tolist() for name, tensor in agent.state_dict().items()}, first.obs[0].tolist()

    (summary, weights, starts), (nothing, other_weights, other_starts) = in_two(work)
    assert weights == other_weights == {name: x.tolist() for name, x in checkpoint("run_0")["agent"].items()}
    assert weights["reward_scaler.moments.count"] == summary["steps"] == 80
    assert len(np.unique(starts + other_starts, axis=0)) == 4
    assert nothing == {} and not Path("run_1").exists()


def stopping(rank, number, method):
    """A run in which one process sends itself a signal in its third rollout, while playing or before learning."""

    def work(script):
        owner = script.Envs if method == "steps" else script.Agent
        calls, original = [], getattr(owner, method)

        def counted(*given):
            calls.append(method)
            if (script.RANK, len(calls)) == (rank, 3):
                os.kill(os.getpid(), number)
            return original(*given)

        setattr(owner, method, counted)
        return two_envs_each(script, save_freq=20 * (method != "steps"))

    return work


@pytest.mark.parametrize(
    "rank, number, method, outcomes, saved",
    [
        (1, signal.SIGTERM, "steps", ["Interrupted: (15"] * 2, 60),
        (1, signal.SIGKILL, "steps", ["TrainingError: another process is lost", "None"], 40),
        (1, signal.SIGKILL, "assess", ["TrainingError: another process is lost", "None"], 40),
        (0, signal.SIGKILL, "assess", ["None", "TrainingError: another process is lost"], 40),
    ],
)
def test_when_one_is_stopped_all_stop_and_the_run_resumes_exactly(rank, number, method, outcomes, saved):
    found = in_two(stopping(rank, number, method))
    assert all(map(str.startswith, map(str, found), outcomes)) and checkpoint()["step"] == saved, found
    in_two(lambda script: [two_envs_each(script, resume=True), two_envs_each(script, run_dir="whole")])
    assert checkpoint()["step"] == 80 and same_weights("run", "whole") and timeless("run") == timeless("whole")


def test_another_number_of_processes_goes_on_with_the_same_episodes(script, capsys):
    in_two(two_envs_each)
    assert run(script, num_envs=4, steps=100, resume=True)["steps"] == 100
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes, cause",
    [({"num_envs": 3}, "multiples of 2"), ({"batch_size": 2}, "--batch-size"), ({"single_env": True}, "one process")],
)
def test_what_cannot_be_shared_is_refused(changes, cause):
    before = files()
    assert all("UsageError" in each and cause in each for each in in_two(lambda script: run(script, **changes)))
    assert files() == before


@pytest.mark.long
def test_the_compiled_update_averages_too_and_notices_a_lost_process():
    def work(script):
        minibatches, assess, agents = script.minibatches, script.Agent.assess, []

        def note_the_weights(*given):
            Path(f"{script.RANK}.txt").write_text(f"{agents[0].args.compile} {agents[0].value[-1].weight.tolist()}")
            if script.RANK and len(agents) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return minibatches(*given)

        script.Agent.assess = lambda agent, rollout: agents.append(agent) or assess(agent, rollout)
        script.minibatches = note_the_weights
        script.train(script.Args(update_epochs=1, device="cpu"))

    assert in_two(work, seconds=600)[0].startswith("TrainingError: another process is lost")
    assert Path("0.txt").read_text() == Path("1.txt").read_text() and Path("0.txt").read_text().startswith("True")


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_two_processes_under_torchrun_solve_cartpole(seed):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = ["--nproc-per-node", "2", "ppo_distributed.py", "--seed", str(seed), "--device", "cpu", "--run-dir", "run"]
    subprocess.run([*torchrun, *words], check=True)
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["eval_return"] >= 475 and summary["compiled"]
