import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from plainrl.export import export
from plainrl.runs.policies import load_policy
from plainrl.scripts import load_agent, newest_checkpoint
from tests.helpers.policy_fixtures import refusal, run_tool, save_run
from tests.helpers.support import ROOT

COUNTER = "PolicyTestCounter-v0"
RUNS = {
    "iql": ("iql", "Pendulum-v1", {"dropout": 0.5}),
    "dql": ("dql", "Pendulum-v1", {"candidates": 4, "denoising_steps": 2}),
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


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def far_from_zero(policy):
    if hasattr(policy, "standardize"):
        policy.standardize.set(torch.tensor(1000.0), torch.tensor(50.0))


def test_every_kind_of_policy_matches_torch_in_a_process_without_torch(tmp_path):
    wanted = {}
    for name, (algorithm, env_id, options) in RUNS.items():
        policy = save_run(name, algorithm, env_id, far_from_zero, pt2=True, **options)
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
        np.testing.assert_allclose(np.load(file), action, rtol=0, atol=1e-5, strict=True, err_msg=file)


def test_a_checkpoint_exports_into_its_run_with_bounds_and_a_description(tmp_path, capsys):
    save_run("run", "iql", COUNTER, steps=2)
    run_tool(export, "run/checkpoints/step_1.pt")
    file = tmp_path / "run" / "policy.onnx"
    onnx.checker.check_model(file, full_check=True)
    model = onnx.load(file)
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import) == 8
    assert "IR version 8" in (ROOT / "docs" / "export.md").read_text()
    session = onnxruntime.InferenceSession(file)
    about = json.loads(session.get_modelmeta().custom_metadata_map["plainrl"])
    assert (about["algorithm"], about["source"], about["spaces"]["high"]) == ("iql", "step_1.pt", [1, 30])
    (action,) = session.run(None, {"obs": np.float32([[-3e38], [3e38]])})
    assert ((action >= [0, 10]) & (action <= [1, 30])).all()
    before = file.read_bytes()
    assert os.path.dirname(torch.__file__).encode() not in before
    assert "--overwrite" in refusal(capsys, export, "run")
    assert file.read_bytes() == before


def test_a_model_that_differs_from_torch_is_not_written(tmp_path, monkeypatch, capsys):
    save_run("run", "td3", "Pendulum-v1")
    other, to_onnx = save_run("other", "td3", "Pendulum-v1", seed=1), export.to_onnx
    monkeypatch.setattr(export, "to_onnx", lambda _, policy: to_onnx(other, policy))
    with pytest.raises(SystemExit, match="1"):
        run_tool(export, "run")
    assert "nothing was written" in capsys.readouterr().err
    assert not (tmp_path / "run" / "policy.onnx").exists()


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_a_missing_package_is_named_at_start_up(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install onnx onnxscript onnxruntime" in refusal(capsys, export, "run")


# Loading, which the three tools share


def test_a_pt2_file_loads_without_unpickling_and_acts_as_torch_runs_it(tmp_path, monkeypatch):
    save_run("run", "dql", COUNTER, far_from_zero, pt2=True, denoising_steps=2, horizon_steps=2, cond_steps=2)
    program = torch.export.load("run/policy.pt2").module()
    for unpickler in "torch.load", "pickle.load", "pickle.loads":
        monkeypatch.delattr(unpickler)
    obs, actions = 1000 + 50 * torch.randn(7, 2, 1), []
    for policy in program, load_policy(tmp_path / "run").module:
        torch.manual_seed(0)
        actions.append(policy(obs))
    torch.testing.assert_close(*actions)


def test_an_unfinished_run_gives_its_newest_checkpoint(tmp_path, capsys):
    save_run("run", "td3", COUNTER, steps=10)
    assert load_policy(tmp_path / "run").file.name == "step_10.pt"
    assert "has not finished" in capsys.readouterr().out


def test_settings_may_hold_extra_keys(tmp_path):
    save_run("run", "ppo", COUNTER)
    checkpoint = torch.load(newest_checkpoint(tmp_path / "run"))
    checkpoint["settings"]["note"] = "added later"
    script, agent = load_agent(checkpoint)
    assert (script.ALGORITHM, agent.args.hidden_sizes) == ("ppo", (8,))


def test_what_is_no_policy_is_refused(tmp_path, capsys):
    save_run("run", "td3", COUNTER, pt2=True)
    checkpoint = torch.load("run/checkpoints/step_1.pt")
    for name, change in {"os": {"algorithm": "os"}, "wider": {"hidden_sizes": [9]}}.items():
        torch.save(checkpoint | {"settings": checkpoint["settings"] | change}, f"{name}.pt")
    content = (tmp_path / "run" / "policy.pt2").read_bytes()
    (tmp_path / "cut.pt2").write_bytes(content[: len(content) // 2])
    with zipfile.ZipFile("run/policy.pt2") as archive:
        at = content.index(archive.read("archive/data/weights/weight_0"))
    (tmp_path / "flipped.pt2").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    (tmp_path / "text.pt").write_text("text")
    (tmp_path / "empty").mkdir()
    causes = {
        "absent": "does not exist",
        "empty": "holds no checkpoints",
        "run/args.json": "is no policy",
        "cut.pt2": "damaged",
        "flipped.pt2": "damaged",
        "text.pt": "not a checkpoint",
        "os.pt": "written by 'os'",
        "wider.pt": "does not fit",
    }
    for path, cause in causes.items():
        assert cause in refusal(capsys, export, path)
    assert not list(tmp_path.rglob("*.onnx"))
