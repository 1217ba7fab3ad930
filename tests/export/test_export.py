import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from plainrl import export, load_policy
from tests.helpers.commands import ROOT
from tests.helpers.policy_fixtures import edited, refusal, run_tool, save_run

COUNTER = "PolicyTestCounter-v0"
RUNS = {
    "iql": ("iql", "Pendulum-v1", {"dropout": 0.5}),
    "chunks": ("dql", COUNTER, {"denoising_steps": 2, "horizon_steps": 3, "act_steps": 2, "cond_steps": 2}),
    "bcq": ("bcq_discrete", "PolicyTestCounterIds-v0", {}),
    "td3": ("td3", "Pendulum-v1", {}),
    "ddpg": ("ddpg", "CartPole-v1", {}),
    "ppo": ("ppo", "Pendulum-v1", {}),
    "multi": ("ppo", "PolicyTestCounterMulti-v0", {}),
}
WITHOUT_TORCH = """
import sys
from pathlib import Path

sys.modules["torch"] = None  # Importing it now fails.
import numpy as np
import onnxruntime

for case in Path().glob("*/inputs_*.npz"):
    session = onnxruntime.InferenceSession(case.with_name("policy.onnx"))
    np.save(case.with_suffix(".npy"), session.run(["action"], dict(np.load(case)))[0])
"""


def far_from_zero(policy):
    if hasattr(policy, "standardize"):
        policy.standardize.mean.fill_(1000.0)
        policy.standardize.std.fill_(50.0)


@pytest.mark.parametrize("names", ["iql bcq multi", pytest.param("chunks td3 ddpg ppo", marks=pytest.mark.long)])
def test_every_kind_of_policy_matches_torch_in_a_process_without_torch(names, tmp_path):
    wanted = {}
    for name in names.split():
        algorithm, env_id, options = RUNS[name]
        policy = save_run(name, algorithm, env_id, far_from_zero, **options)
        run_tool(export, name)
        for batch in 1, 7:
            obs = torch.randn(batch, *load_policy(tmp_path / name).obs_shape)
            inputs = {"obs": 1000 + 50 * obs if hasattr(policy, "standardize") else obs}
            if algorithm == "dql":
                inputs["noise"], inputs["uniform"] = policy.draw_noise(obs)
            np.savez(f"{name}/inputs_{batch}.npz", **inputs)
            wanted[f"{name}/inputs_{batch}.npy"] = getattr(policy, "act", policy)(*inputs.values()).numpy()
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)
    for file, action in wanted.items():
        bound = 30 if file.startswith("chunks") else 1  # The promise is 1e-5 of a bound that exceeds 1.
        np.testing.assert_allclose(np.load(file), action, rtol=0, atol=1e-5 * bound, strict=True, err_msg=file)


def test_a_checkpoint_exports_into_its_run_with_bounds_and_a_description(tmp_path, capsys):
    save_run("run", "iql", COUNTER)
    run_tool(export, "run/checkpoints/step_1.pt")
    file = tmp_path / "run" / "policy.onnx"
    onnx.checker.check_model(file, full_check=True)
    model = onnx.load(file)
    assert [each.version for each in model.opset_import] == [18]
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import) == 8
    assert "opset 18" in (ROOT / "docs" / "deploying.md").read_text()
    session = onnxruntime.InferenceSession(file)
    about = json.loads(session.get_modelmeta().custom_metadata_map["plainrl"])
    assert (about["algorithm"], about["source"], about["spaces"]["high"]) == ("iql", "step_1.pt", [1, 30])
    (action,) = session.run(None, {"obs": np.float32([[-3e38], [3e38]])})
    assert ((action >= [0, 10]) & (action <= [1, 30])).all()
    before = file.read_bytes()
    assert os.path.dirname(torch.__file__).encode() not in before
    assert "--overwrite" in refusal(capsys, export, "run")
    assert file.read_bytes() == before


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_a_missing_package_is_named_at_start_up(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install onnx onnxscript onnxruntime" in refusal(capsys, export, "run")


def test_a_model_that_differs_from_torch_is_not_written(tmp_path, capsys):
    two_faced = edited("iql", "mean.tanh()", "(mean + torch.compiler.is_exporting()).tanh()")
    save_run("run", two_faced, "Pendulum-v1")
    with pytest.raises(SystemExit, match="1"):
        run_tool(export, "run", "--script", "copy.py")
    assert "where the policy gives" in capsys.readouterr().err
    assert not (tmp_path / "run" / "policy.onnx").exists()


NOISY = """
class Policy(Policy):
    def draw_noise(self, obs):
        return torch.randn(obs.shape[0], 1)

    def act(self, obs, noise):
        return super().forward(obs) + noise

    def forward(self, obs):
        return {} * self.act(obs, self.draw_noise(obs))


class Agent("""


def test_a_policy_with_one_tensor_of_noise_exports_unless_forward_does_more(capsys):
    trained = save_run("run", edited("td3", "\nclass Agent(", NOISY.format(1)), "Pendulum-v1")
    run_tool(export, "run", "--script", "copy.py")
    inputs = {"obs": torch.randn(3, 3), "noise": torch.randn(3, 1)}
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    np.testing.assert_allclose(actions, trained.act(**inputs), atol=1e-5)
    save_run("half", edited("td3", "\nclass Agent(", NOISY.format(0.5)), "Pendulum-v1")
    assert "forward(obs) must equal" in refusal(capsys, export, "half", "--script", "copy.py")
