"""A tensor on the wrong device fails here, where there is no GPU. test_devices.py needs a real one."""

import numpy as np
import pytest
import torch

from picture_envs import record
from tests.helpers.editing import edited, run
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.stopping import crash_at
from tests.helpers.support import RECIPES, SCRIPTS, checkpoint, same_weights, small_run

PICTURES = {"env_id": "picture_envs:Dot-v0", "env_kwargs": {"members": True}, "obs_keys": ("camera", "angle")}
FURTHER = {
    "dql": {"horizon_steps": 3, "cond_steps": 2, "anneal_lr": True, "relative_to": ("0",)},
    "td3": {"env_id": "CartPole-v1", "n_step": 3},
    "ppo": {"env_id": "picture_envs:Doors-v0", "action_mask": True, "target_kl": 0.1},
    "ppo_gru": {"env_id": "Pendulum-v1"},
    "ppo_pixels": PICTURES | {"frame_stack": 2},
    "bcq_pixels": PICTURES | {"frame_stack": 2, "dataset": "pictures.npz"},
}
CASES = [pytest.param(name, {}, id=name) for name in SCRIPTS + RECIPES if "pixels" not in name]
CASES += [pytest.param(name, changes, id=f"{name} with options") for name, changes in FURTHER.items()]


@pytest.mark.parametrize("name, changes", CASES)
def test_a_run_on_the_gpu_trains_evaluates_saves_and_resumes_as_on_the_cpu(name, changes, monkeypatch):
    np.savez("pictures.npz", **record(30, members=True))
    options = changes | {"log_freq": 2, "eval_freq": 2, "save_freq": 2, "steps": 6}
    if name in ("td3", "ddpg", "sac"):
        options["learning_starts"] = 1
    if "ppo" in name:
        options |= {"num_steps": 1, "update_epochs": 1}
    if changes.get("env_id", "Pendulum-v1") == "Pendulum-v1":
        options["env_kwargs"] = {"max_episode_steps": 3}
    on_cpu = small_run(name, run_dir="cpu", **options)
    with fake_gpu():
        crash_at(name, 5, monkeypatch, device="cuda", **options)
        on_gpu = small_run(name, device="cuda", resume=True, **options)
        assert checkpoint()["settings"]["device"] == "cuda"
    assert same_weights("run", "cpu") and on_gpu["eval_return"] == on_cpu["eval_return"]


@pytest.mark.parametrize(
    "name, right, wrong, said",
    [
        ("iql", "(logged_q - v).square()", "(logged_q - v + torch.zeros(len(v))).square()", "same device"),
        ("iql", "    log = Log(*(column.to(args.device) for column in log))\n", "", "same device"),
        ("td3", "torch.from_numpy(obs).to(args.device)", "torch.from_numpy(obs)", "same device"),
        ("td3", "sum(self.widths), device=args.device)", "sum(self.widths))", "same device"),
        ("ppo", "as_array(self.first)", "self.first.numpy()", "to numpy"),
    ],
)
def test_a_wrong_device_passes_on_the_cpu_and_fails_there(name, right, wrong, said):
    script = edited(name, (right, wrong))
    assert run(script, run_dir="cpu", steps=12)["steps"] == 12
    with fake_gpu(), pytest.raises(Exception, match=said):
        run(script, device="cuda", steps=12)


def test_a_move_is_a_copy_and_what_is_computed_stays_where_it_was():
    at_home = torch.zeros(2)
    with fake_gpu():
        away = at_home.to("cuda").add_(1)
        assert [each.device.type for each in (at_home, away, away * 2, away.cpu())] == ["cpu", "cuda", "cuda", "cpu"]
    assert at_home.tolist() == [0, 0]
