"""Eager on one thread, and with the defaults that it had, each script ends on the weights of an earlier release."""

import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from tests.helpers.editing import imported
from tests.helpers.support import ROOT, SCRIPTS, checkpoint, module, small_options, trained_agent

RELEASE = "1edd826"
WIDE = {"hidden_sizes": (48, 48), "batch_size": 32, "steps": 120, "eval_freq": 0, "save_freq": 0}
# That release's Args give every setting that it had. These undo what has been added, or means something else now.
AS_THEN = {
    "iql": {"relative_to": ("none",)},
    "dql": {"relative_to": ("none",), "softmax_pick": True, "mish_critics": True},
    "bcq_discrete": {"n_step": 3, "anneal_lr": False, "calibrate": False},
    "td3": {"norm_obs": False, "norm_reward": False},
    "ddpg": {"norm_obs": False, "norm_reward": False},
    "ppo": {},
}


@pytest.mark.long
@pytest.mark.parametrize(
    "name, changes",
    [
        *((name, {}) for name in SCRIPTS),
        ("iql", {"state_dependent_std": True, "env_id": None, "normalize_returns": True}),
        ("dql", {"horizon_steps": 3, "act_steps": 2, "cond_steps": 2, "max_q_backup": True, "predict_epsilon": False}),
        ("td3", {"env_id": "CartPole-v1"}),
        ("td3", {"n_step": 3}),
        ("ddpg", {"env_id": "CartPole-v1"}),
        ("ppo", {"env_id": "Pendulum-v1", "activation": "relu", "clip_vloss": True, "batch_size": 4}),
        ("ppo", {"env_id": "picture_envs:Dot-v0", "cnn": True, "frame_stack": 2}),
        ("ppo", {"env_id": "picture_envs:Doors-v0", "action_mask": True}),
    ],
)
def test_the_weights_are_the_releases(name, changes):
    shown = subprocess.run(["git", "show", f"{RELEASE}:{name}.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("this checkout lacks that release's commit")
    Path("released.py").write_bytes(shown.stdout)
    released, script = imported("released.py", name), module(name)
    if name == "ppo":  # With running statistics, its first rollout now ignores the observations.
        changes = changes | {"norm_obs": False}
    args = released.Args(**small_options(name, **WIDE | changes, run_dir="then"))
    settings = asdict(args) | AS_THEN[name] | {"run_dir": "now"}
    released.Run.export = released.Run.finish = lambda *_: {}  # Only its checkpoint is needed.
    released.train(args)
    script.train(script.Args(**{key: settings[key] for key in script.Args.__dataclass_fields__ if key in settings}))
    then, now = checkpoint("then")["agent"], dict(trained_agent(name, "now").named_parameters())
    torch.testing.assert_close(
        {key: weight.data for key, weight in now.items()}, {key: then[key] for key in now}, rtol=0, atol=0
    )
