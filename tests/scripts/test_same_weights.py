"""Eager on one thread, each script and recipe ends on the weights of the last release."""

import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from plainrl import scripts
from tests.helpers.editing import imported
from tests.helpers.support import ROOT, SCRIPTS, checkpoint, small_options

RELEASE = "c12abd7"
WIDE = {"hidden_sizes": (48, 48), "batch_size": 32, "steps": 120, "eval_freq": 0, "save_freq": 0}
PICTURES = {"env_id": "picture_envs:Dot-v0", "cnn": True, "frame_stack": 2}


def weights(folder):
    """Those of the networks, in order. Some have other names now."""
    agent = checkpoint(folder)["agent"]
    return [value for key, value in agent.items() if key.endswith(("weight", "bias", "log_std", "doubt"))]


@pytest.mark.long
@pytest.mark.parametrize(
    "name, changes",
    [
        *((name, {}) for name in SCRIPTS),
        ("iql", {"state_dependent_std": True, "normalize_returns": True}),
        ("iql", {"dataset": None}),
        ("dql", {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "anneal_lr": True, "action_gain": 3.0}),
        ("dql", {"predict_epsilon": True, "mish_critics": True, "eta": 1.0, "dropout": 0.1, "schedule": "cosine"}),
        ("bcq_discrete", {"dataset": None}),
        ("td3", {"env_id": "CartPole-v1"}),
        ("td3", {"norm_obs": False, "norm_reward": False, "orthogonal": True}),
        ("ddpg", {"env_id": "CartPole-v1"}),
        ("ppo", {"env_id": "Pendulum-v1", "activation": "relu", "clip_vloss": True, "batch_size": 4}),
        ("ppo", {"env_id": "picture_envs:Doors-v0", "action_mask": True}),
        ("ppo", PICTURES),
    ],
)
def test_the_weights_are_the_releases(name, changes):
    shown = subprocess.run(["git", "show", f"{RELEASE}:{name}.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("this checkout lacks that release's commit")
    Path("released.py").write_bytes(shown.stdout)
    released = imported("released.py", name)
    args = released.Args(**small_options(name, **WIDE | changes, run_dir="then"))
    released.Run.export = released.Run.finish = lambda *_: {}  # Only its checkpoint is needed.
    released.train(args)
    script = scripts.load("ppo_pixels" if "cnn" in changes else name)
    settings = {key: value for key, value in asdict(args).items() if value is not None} | {"run_dir": "now"}
    script.train(script.Args(**{key: settings[key] for key in script.Args.__dataclass_fields__ if key in settings}))
    torch.testing.assert_close(weights("now"), weights("then"), rtol=0, atol=0)
