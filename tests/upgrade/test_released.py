"""Files that earlier releases wrote still open, act as they did, and resume."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import iql
from plainrl.runs.policies import load_policy
from plainrl.scripts import saved_args
from tests.helpers.support import ROOT, SCRIPTS, checkpoint, module

ARCHIVES = sorted((ROOT / "tests" / "released").glob("format_*.zip"))


def test_every_format_has_its_archive():
    assert [path.stem for path in ARCHIVES] == [f"format_{n}" for n in range(1, iql.FORMAT_VERSION + 1)]


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_released_run(archive, name, monkeypatch):
    """Each folder of the archive has a dataset if needed, a 20-step run, and the actions that its policy gave."""
    with zipfile.ZipFile(archive) as file:
        file.extractall()
    monkeypatch.chdir(name)
    recorded = json.loads(Path("actions.json").read_text())
    policies = [load_policy(Path("run", file)).module for file in ("policy.pt2", "checkpoints/step_20.pt")]
    for policy in *policies, torch.export.load("run/policy.pt2").module():
        torch.manual_seed(0)
        np.testing.assert_allclose(policy(torch.tensor(recorded["obs"])), recorded["actions"], atol=1e-4)

    shutil.copytree("run", "before")
    _, args = saved_args(checkpoint()["settings"])
    args.steps, args.resume = 40, True
    assert module(name).train(args)["steps"] == 40
    assert json.loads(checkpoint()["log"])[:2] == json.loads(checkpoint("before")["log"])
