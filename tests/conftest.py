import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import SCRIPTS, module

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side; this also reaches the processes that they start.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_export(monkeypatch):
    """Exporting takes most of a small run's time. Tests that never open a .pt2 file keep the policy in memory."""
    kept = {}
    for name in SCRIPTS:
        monkeypatch.setattr(module(name).Run, "export", lambda run, policy, file: kept.update({file: policy}))
    monkeypatch.setattr(torch.export, "load", lambda path: SimpleNamespace(module=lambda: kept[Path(path).name]))


@pytest.fixture
def real_data():
    folder = os.environ.get("PLAINRL_TEST_DATA")
    if not folder:
        pytest.skip("PLAINRL_TEST_DATA does not name a folder of real datasets")
    return Path(folder)
