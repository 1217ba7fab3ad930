"""Each script and recipe, copied alone into an empty folder, trains, resumes exactly and exports."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from plainrl.runs.memory import state_size, step
from tests.helpers.editing import fitting_options, written
from tests.helpers.stopping import timeless
from tests.helpers.support import RECIPES, SCRIPTS, checkpoint, flags, log_rows, same_weights

QUICK = "iql", "td3", "ppo"  # Those that make test runs too. make smoke runs all.


@pytest.mark.smoke
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICK)) for name in [*SCRIPTS, *RECIPES]]
)
def test_a_lone_copy_trains_resumes_and_exports(name, real_export):
    script = written(name, "mine.py")
    words = flags(fitting_options(script, run_dir=None, eval_freq=0))
    done = subprocess.run([sys.executable, "-I", "mine.py", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (whole,) = Path("runs").iterdir()
    assert str(whole) in done.stdout and "\r" not in done.stdout + done.stderr
    assert (whole / "script.py").read_text() == Path("mine.py").read_text() and list(
        whole.glob("events.out.tfevents.*")
    )
    assert [row["step"] for row in log_rows(whole)] == ["10", "20", "30", "40"]

    shutil.copytree(whole, "run")
    for file in "checkpoints/step_40.pt", "policy.pt2", "summary.json", "training_log.csv":
        Path("run", file).unlink()
    args = script.parse_args(["--resume", "--run-dir", "run"])
    script.train(args)
    assert same_weights("run", whole) and timeless("run") == timeless(whole)

    saved = checkpoint()
    agent = script.Agent(args, script.Spaces(**saved["spaces"])).eval().requires_grad_(False)
    agent.load_state_dict(saved["agent"])
    exported = torch.export.load(whole / "policy.pt2").module()
    for batch in 1, 7:
        obs = torch.randn(batch, saved["spaces"]["obs_dim"])
        state = torch.rand(batch, state_size(agent.policy))  # Empty for a policy without memory.
        torch.manual_seed(0)
        action, after = step(exported, obs, state)
        torch.manual_seed(0)
        torch.testing.assert_close((action, after), step(agent.policy, obs, state), atol=1e-6, rtol=1e-7)
        assert action.shape == ((batch,) if saved["spaces"].get("discrete") else (batch, 1))
    extreme = step(exported, obs.sign() * 3e38, state)[0].numpy()
    assert (extreme >= saved["spaces"]["low"]).all() and (extreme <= saved["spaces"]["high"]).all()
