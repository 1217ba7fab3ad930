"""Each script, copied alone into an empty folder, trains, resumes exactly and exports."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.helpers.editing import imported
from tests.helpers.stopping import timeless
from tests.helpers.support import ROOT, SCRIPTS, checkpoint, flags, log_rows, policy, same_weights, small_options


class Case(NamedTuple):
    source: Callable[[], str]  # Gives the script's text.
    stock: str  # The script whose small settings and data fit it.
    changes: dict = {}  # To those settings. None leaves one out.


CASES = {name: Case((ROOT / f"{name}.py").read_text, name) for name in SCRIPTS}
QUICK = "iql", "td3", "ppo"  # Those that make test runs too. make smoke runs all.


@pytest.mark.smoke
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name, marks=[pytest.mark.long] * (name not in QUICK)) for name, case in CASES.items()],
)
def test_a_lone_copy_trains_resumes_and_exports(case, real_export):
    Path("mine.py").write_text(case.source())
    words = flags(small_options(case.stock, run_dir=None, eval_freq=0, **case.changes))
    done = subprocess.run([sys.executable, "-I", "mine.py", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (whole,) = Path("runs").iterdir()
    assert str(whole) in done.stdout and "\r" not in done.stdout + done.stderr
    assert (whole / "script.py").read_text() == case.source() and list(whole.glob("events.out.tfevents.*"))
    assert [row["step"] for row in log_rows(whole)] == ["10", "20", "30", "40"]

    shutil.copytree(whole, "run")
    for file in "checkpoints/step_40.pt", "policy.pt2", "summary.json", "training_log.csv":
        Path("run", file).unlink()
    script = imported("mine.py", case.stock)
    args = script.parse_args(["--resume", "--run-dir", "run"])
    script.train(args)
    assert same_weights("run", whole) and timeless("run") == timeless(whole)

    summary, saved = json.loads(Path("run/summary.json").read_text()), checkpoint()
    agent = script.Agent(args, script.Spaces(**saved["spaces"])).eval().requires_grad_(False)
    agent.load_state_dict(saved["agent"])
    exported = policy(whole)
    for batch in 1, 7:
        obs = torch.randn(batch, summary["observations"][0]["size"])
        torch.manual_seed(0)
        action = exported(obs.numpy())
        torch.manual_seed(0)
        np.testing.assert_allclose(action, agent.policy(obs), atol=1e-6)
        assert action.shape == ((batch,) if saved["spaces"]["discrete"] else (batch, 1))
    extreme = exported(np.sign(obs.numpy()) * 3e38)
    assert (extreme >= saved["spaces"]["low"]).all() and (extreme <= saved["spaces"]["high"]).all()
