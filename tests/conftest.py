import os
import signal
from pathlib import Path

import pytest
import torch

from tests.helpers.exports import keep_in_memory

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side; this also reaches the processes that they start.
torch.set_num_threads(1)

# Under nohup or in a background job these start out ignored, which the code under test would inherit. Handlers are not.
for number, handler in {signal.SIGHUP: lambda *_: None, signal.SIGINT: signal.default_int_handler}.items():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_export(monkeypatch):
    """Exporting takes most of a small run's time. Tests that never open a .pt2 file keep the policy in memory."""
    keep_in_memory(monkeypatch)


@pytest.fixture
def real_data():
    folder = os.environ.get("PLAINRL_TEST_DATA")
    if not folder:
        pytest.skip("PLAINRL_TEST_DATA does not name a folder of real datasets")
    return Path(folder)
