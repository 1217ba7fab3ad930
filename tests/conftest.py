import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.helpers.support import SCRIPTS, module

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side; this also reaches the processes that they start.
torch.set_num_threads(1)

# Under nohup or in a background job these start out ignored, which the code under test would inherit. Handlers are not.
for number, handler in {signal.SIGHUP: lambda *_: None, signal.SIGINT: signal.default_int_handler}.items():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)

# Slow cases, marked `long` by their ids. Mostly they repeat for one more script what the quick suite tests on another.
SLOW_CASES = [
    r"test_(offline|finetune|edits|edited_runs|precision|relative)\.py::.*\[dql",
    r"test_(online|resume)\.py::.*ddpg",
    r"test_only_the_seed_changes_the_weights\[(dql|ddpg|bcq)",
    r"test_a_lone_copy_writes_a_whole_run_folder\[(dql|ddpg|td3|bcq)",
    r"test_graphed_updates_agree_with_eager_ones\[(?!bcq)",
    r"test_sigkill\[(iql|dql|td3-changes6|ppo-changes9)",
    r"test_a_signal_saves_and_prints_the_command_that_resumes\[(iql|td3)",
    r"test_cloning_keeps_both_modes_and_q_moves_to_the_better\[0",
    r"test_a_game_repeats_by_its_seed_whatever_came_before\[minatar",
    r"test_bounds_that_are_not_centred_on_zero\[ppo",
    "test_a_sweep_killed_half_way",
    "test_a_killed_graphed_run_resumes",
    "test_it_beats_the_controller_that_made_a_nine_joint_log",
    "test_the_exported_files_give_the_policys_actions_from_raw_frames",
    "test_real_runs_with_and_without_an_environment",
    "test_a_failing_environment_loses_no_step",
    "test_one_fault_of_each_kind",
    "test_each_replay_draws_fresh_noise",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("|".join(SLOW_CASES), item.nodeid):
            item.add_marker(pytest.mark.long)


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
