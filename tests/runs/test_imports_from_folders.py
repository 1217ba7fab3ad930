"""No tool imports a file from inside someone else's run or dataset, unless the command names it."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.commands import plainrl, refusal, tiny_flags, tiny_run

pytestmark = pytest.mark.usefixtures("without_export")
HELPER = """
from gymnasium.envs.classic_control import PendulumEnv

open("ran", "w").close()
"""
THEIRS = "theirs.helper:Pendulum-v1"
STEP = "theirs/checkpoints/step_2.pt"
TUNE = "--steps", 2, "--no-compile", "--eval-episodes", 1
COMMANDS = {
    "evaluate": ["evaluate", STEP, "--episodes", 1],
    "collect": ["collect", STEP, "--steps", 3, "--out", "log.npz"],
    "finetune": ["finetune", "theirs", *TUNE],
    "resume": ["iql", "--resume", "--run-dir", "theirs", "--steps", 3],
}


@pytest.fixture(autouse=True)
def fresh_imports(in_empty_folder, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    yield
    for name in list(sys.modules):
        if name.startswith("theirs"):
            del sys.modules[name]


def record(**settings):
    """Change what the run theirs says of itself."""
    saved = torch.load(STEP)
    saved["settings"] |= settings
    torch.save(saved, STEP)
    Path("theirs/args.json").write_text(json.dumps(saved["settings"]))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_module_in_the_run_is_imported_only_when_the_command_names_it(name, capsys):
    tiny_run("iql", run_dir="theirs", steps=2, env_kwargs={"max_episode_steps": 3})
    record(env_id=THEIRS)
    Path("theirs/helper.py").write_text(HELPER)
    assert "give --env-id yourself" in refusal(capsys, *COMMANDS[name])
    assert not Path("ran").exists()
    assert plainrl(*COMMANDS[name], "--env-id", THEIRS) == 0
    assert Path("ran").exists()


@pytest.mark.parametrize("file, env_id", [("__init__.py", "theirs:Pendulum-v1"), ("helper.py", THEIRS)])
def test_a_fine_tuning_run_does_not_resume_with_a_module_of_its_own(file, env_id, capsys):
    tiny_run("iql", steps=2, env_kwargs={"max_episode_steps": 3})
    assert plainrl("finetune", "run", *TUNE, "--run-dir", "theirs") == 0
    Path("theirs", file).write_text(HELPER)
    for name in "data_env_id", "env_id":
        record(**{"data_env_id": "Pendulum-v1", name: env_id})
        assert "lies inside it" in refusal(capsys, "finetune", "--resume", "--run-dir", "theirs", "--steps", 3)
    assert not Path("ran").exists()


def test_the_users_module_may_have_the_name_of_the_run():
    Path("theirs.py").write_text(HELPER)
    tiny_run("iql", run_dir="theirs", steps=2, env_id="theirs:Pendulum-v1", env_kwargs={"max_episode_steps": 3})
    assert plainrl(*COMMANDS["evaluate"]) == plainrl(*COMMANDS["resume"]) == 0


def test_a_module_in_a_minari_dataset_is_imported_only_when_the_command_names_it(capsys):
    words = "random", "--env-id", "Pendulum-v1", "--time-limit", 5, "--steps", 20
    assert plainrl("collect", *words, "--minari-id", "theirs-v0") == 0
    folder = Path("theirs-v0").rename("theirs")
    (folder / "helper.py").write_text(HELPER)
    metadata = folder / "data/metadata.json"
    metadata.write_text(metadata.read_text().replace("gymnasium.envs.classic_control.pendulum", "theirs.helper"))

    assert plainrl("iql", *tiny_flags("iql", dataset="theirs", env_id=None, steps=2)) == 0
    assert "lies inside it" in capsys.readouterr().err
    assert plainrl("iql", "--resume", "--run-dir", "run", "--steps", 3) == 0
    step = "run/checkpoints/step_2.pt"
    for command in ["evaluate", step], ["collect", step, "--out", "log.npz"], ["finetune", "run", *TUNE]:
        assert "--env-id" in refusal(capsys, *command)
    assert not Path("ran").exists()
    assert plainrl("evaluate", step, "--episodes", 1, "--env-id", THEIRS) == 0
    assert Path("ran").exists()
