"""The runs that earlier releases wrote.

Each folder of an archive has a dataset if needed, a 20-step run, and actions.json: what its policy gave then. Those of
kinds_N add two episodes' returns, and the policy's weights after that release had resumed the run to 40 steps.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch

from plainrl.runs.memory import state_size, step
from tests.helpers.commands import ROOT

RELEASED = ROOT / "tests" / "upgrade" / "released"
FORMATS = sorted(path.stem for path in RELEASED.glob("format_*.zip"))


def enter(case):
    """Unpack a folder such as format_1/iql, and go into it. Returns its actions.json."""
    archive, folder = case.split("/")
    shutil.unpack_archive(next(RELEASED.glob(f"{archive}.*")), archive)
    os.chdir(Path(archive, folder))
    return json.loads(Path("actions.json").read_text()) if Path("actions.json").exists() else None


def assert_acts_as_recorded(module, recorded):
    """A policy with memory starts from zeros."""
    obs = torch.tensor(recorded["obs"])
    torch.manual_seed(0)
    actions, _ = step(module, obs, torch.zeros(len(obs), state_size(module)))
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-4)
