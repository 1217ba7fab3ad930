import pytest
import torch

from tests.helpers.exports import keep_in_memory


@pytest.fixture
def real_export():
    """For the tests of what a .pt2 file does. All others keep the policy in memory."""


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    if "real_export" not in request.fixturenames:
        keep_in_memory(monkeypatch)
    yield
    torch.set_float32_matmul_precision("highest")  # A run sets these for the whole process.
    torch.set_num_threads(1)
