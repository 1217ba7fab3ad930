"""Which file a path names, and what is no policy."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from plainrl import export, load_policy
from tests.helpers.policy_fixtures import refusal, save_run, train

COUNTER = "PolicyTestCounter-v0"


@pytest.mark.parametrize(
    "name, options", [pytest.param("dql", {"horizon_steps": 2, "cond_steps": 2}, marks=pytest.mark.long), ("ddpg", {})]
)
def test_a_pt2_file_loads_without_unpickling_and_acts_as_torch_runs_it(name, options, monkeypatch):
    train(name, **options, eval_freq=5, env_kwargs={"max_episode_steps": 5}, lr=0.01)
    for file in "run/policy.pt2", "run/policy_best.pt2":
        with monkeypatch.context() as patch:
            for unpickler in "torch.load", "pickle.load", "pickle.loads":
                patch.delattr(unpickler)
            policy = load_policy(file)
        obs, program = torch.randn(7, *policy.obs_shape), torch.export.load(file).module()
        torch.manual_seed(0)
        wanted = program(obs)
        torch.manual_seed(0)
        torch.testing.assert_close(policy.module(obs), wanted)


def test_a_run_gives_its_newest_checkpoint_while_it_has_no_policy_of_that_step(capsys):
    save_run("run", "td3", COUNTER, pt2=True, steps=2)
    for steps, name in (2, "policy.pt2"), (1, "step_2.pt"):
        Path("run/summary.json").write_text(json.dumps({"steps": steps}))
        assert load_policy("run").file.name == name
    assert capsys.readouterr().out.count("went on after its policy.pt2 of step 1") == 1
    Path("run/policy.pt2").unlink()
    assert load_policy("run").file.name == "step_2.pt"
    assert "has not finished" in capsys.readouterr().out


def test_a_namesake_of_a_stock_script_in_the_users_folder_is_not_run(monkeypatch):
    policy = save_run("run", "td3", COUNTER)
    Path("td3.py").write_text('open("ran", "w")')
    monkeypatch.delitem(sys.modules, "td3")
    monkeypatch.syspath_prepend(Path.cwd())
    obs = torch.randn(3, 1)
    assert torch.equal(load_policy("run").module(obs), policy(obs)) and not Path("ran").exists()


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


def test_what_is_no_policy_is_refused(tmp_path, capsys):
    save_run("run", "td3", COUNTER, pt2=True)
    checkpoint = torch.load("run/checkpoints/step_1.pt")
    for name, change in {"os": {"algorithm": "os"}, "wider": {"hidden_sizes": [9]}}.items():
        torch.save(checkpoint | {"settings": checkpoint["settings"] | change}, f"{name}.pt")
    content = (tmp_path / "run" / "policy.pt2").read_bytes()
    (tmp_path / "cut.pt2").write_bytes(content[: len(content) // 2])
    with zipfile.ZipFile("run/policy.pt2") as archive:
        at = content.index(archive.read(next(name for name in archive.namelist() if name.endswith("weight_0"))))
    (tmp_path / "flipped.pt2").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    (tmp_path / "text.pt").write_text("text")
    (tmp_path / "empty").mkdir()
    for name, change in {"newer": {"format_version": 99}, "bare": {"settings": 1}, "trap": {"step": Trap()}}.items():
        torch.save(checkpoint | change, f"{name}.pt")
    content = Path("run/checkpoints/step_1.pt").read_bytes()
    at = content.index(checkpoint["agent"]["policy.actor.0.weight"].numpy().tobytes())
    Path("flipped.pt").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    causes = {
        "absent": "does not exist",
        "empty": "holds no checkpoints",
        "run/args.json": "is no policy",
        "cut.pt2": "damaged",
        "flipped.pt2": "damaged",
        "text.pt": "not a checkpoint",
        "flipped.pt": "damaged",
        "bare.pt": "not a checkpoint",
        "trap.pt": "not a checkpoint",
        "newer.pt": "newer PlainRL",
        "os.pt": "edited script",
        "wider.pt": "does not fit",
    }
    for path, cause in causes.items():
        assert cause in refusal(capsys, export, path)
    assert not list(tmp_path.rglob("*.onnx")) and not Path("ran").exists()
