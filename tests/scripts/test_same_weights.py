"""Eager on one thread, each script ends on the weights that the first release's did."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.support import ROOT, SCRIPTS, same_weights, small_options, small_run

FIRST_RELEASE = "4b8139e756015da1b2c8d99a67411c1432c6d1af"
WIDE = {"hidden_sizes": (48, 48), "batch_size": 32, "steps": 120, "eval_freq": 0, "save_freq": 0}


@pytest.mark.long
@pytest.mark.parametrize(
    "name, changes",
    [
        *((name, {}) for name in SCRIPTS),
        ("iql", {"state_dependent_std": True, "env_id": None, "normalize_returns": True}),
        ("dql", {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "max_q_backup": True, "predict_epsilon": False}),
        ("td3", {"env_id": "CartPole-v1"}),
        ("ddpg", {"env_id": "CartPole-v1"}),
        ("ppo", {"env_id": "Pendulum-v1", "activation": "relu", "clip_vloss": True, "batch_size": 4}),
    ],
)
def test_the_weights_are_the_first_releases(name, changes, monkeypatch):
    shown = subprocess.run(["git", "show", f"{FIRST_RELEASE}:{name}.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("this checkout lacks the first release's commit")
    Path("released.py").write_bytes(shown.stdout)
    spec = importlib.util.spec_from_file_location("released", "released.py")
    monkeypatch.setitem(sys.modules, "released", released := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(released)
    released.train(released.Args(**small_options(name, **WIDE | changes, run_dir="then")))
    small_run(name, **WIDE | changes, run_dir="now")
    assert same_weights("then", "now")
