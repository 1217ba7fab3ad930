"""What `make gpu-check` tests. The device is PLAINRL_TEST_DEVICE, else a GPU if there is one, else the CPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import iql
from picture_envs import record
from tests.helpers.stopping import kill_and_resume
from tests.helpers.support import (
    RECIPES,
    ROOT,
    SCRIPTS,
    checkpoint,
    flags,
    launch,
    log_rows,
    policy,
    same_weights,
    small_options,
    small_run,
)

DEVICE = os.environ.get("PLAINRL_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
SETTINGS = {"device": DEVICE, "steps": 60, "eval_freq": 0}  # Shared, so that tests find each other's graphs cached.
pytestmark = pytest.mark.long


def graphed_agrees_with_eager(name, atol=1e-4, **options):
    assert small_run(name, run_dir="graphed", compile=True, **SETTINGS | options)["compiled"]
    small_run(name, run_dir="eager", **SETTINGS | options)
    torch.testing.assert_close(checkpoint("graphed")["agent"], checkpoint("eager")["agent"], atol=atol, rtol=1e-3)


@pytest.mark.parametrize("name", SCRIPTS + RECIPES)
def test_graphed_updates_agree_with_eager_ones(name):
    """Both draw the same batches and noise, so frozen noise or a frozen schedule would part them."""
    options = {}
    if "pixels" in name:
        options["env_id"] = "picture_envs:Dot-v0"
        np.savez("data.npz", **record(120))
    graphed_agrees_with_eager(name, **options)


def test_graphed_mixed_precision_agrees_with_eager():
    graphed_agrees_with_eager("bcq_discrete", atol=5e-3, precision="mixed")


def test_each_replay_draws_fresh_noise():
    total = torch.zeros(4, device=DEVICE)

    def draw():
        total.add_(noise := torch.randn_like(total))
        return {"noise": noise.sum()}

    args = iql.Args(device=DEVICE)
    replay = iql.compiled(draw, SimpleNamespace(args=args, stop_if_signalled=lambda: None), static=[total])
    draws = [replay()["noise"].clone() for _ in range(8)]  # The next replay may overwrite its result.
    assert args.compile and len({float(each) for each in draws}) == 8
    torch.testing.assert_close(sum(draws), total.sum())


@pytest.mark.parametrize("name", ["iql", "td3"])
def test_a_killed_graphed_run_resumes(name):
    options = SETTINGS | {"steps": 1500, "save_freq": 100, "log_freq": 100, "compile": True}
    small_run(name, run_dir="whole", **options)
    kill_and_resume(name, small_options(name, **options))
    assert same_weights("run", "whole")


@pytest.mark.parametrize("name", ["iql", "ppo"])
def test_a_run_goes_on_where_there_is_no_gpu(name, real_export):
    small_run(name, **SETTINGS, compile=True)
    assert len(policy()(torch.zeros(7, checkpoint()["spaces"]["obs_dim"]).numpy())) == 7
    with launch(name, small_options(name, steps=80, resume=True), env={"CUDA_VISIBLE_DEVICES": ""}) as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert [row["step"] for row in log_rows()] == [str(step) for step in range(10, 90, 10)]


@pytest.mark.skipif(torch.cuda.device_count() < 2 or DEVICE == "cpu", reason="needs two GPUs")
@pytest.mark.parametrize("name", ["iql", "td3"])
def test_a_run_on_the_second_gpu_leaves_the_first_alone(name):
    code = f"import {name}, torch; {name}.main(); assert not torch._C._cuda_hasPrimaryContext(0)"
    words = flags(small_options(name, **SETTINGS | {"device": "cuda:1", "compile": True}))
    subprocess.run([sys.executable, "-c", code, *words], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
