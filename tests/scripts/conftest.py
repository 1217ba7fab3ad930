import sys

import gymnasium as gym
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
    if not {"long", "smoke"} & {mark.name for mark in request.node.iter_markers()}:  # These start other processes.
        monkeypatch.setattr(gym.spec("Pendulum-v1"), "max_episode_steps", 25)  # Or evaluating would take the most time.
    monkeypatch.setattr(sys, "path", list(sys.path))  # A run adds its working folder.
    yield
    torch.backends.cuda.matmul.allow_tf32 = False  # A run sets these for the whole process.
    torch.set_num_threads(1)
