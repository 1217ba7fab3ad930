"""--track, against the real Weights & Biases client in its offline mode."""

import json
import sys
from pathlib import Path

import pytest
import wandb

import iql
from tests.helpers.support import SCRIPTS, flags, log_rows, run_main, same_weights, small_options, small_run
from tests.scripts.test_resume import crash_at

pytestmark = pytest.mark.usefixtures("without_export")


@pytest.fixture(autouse=True)
def mirrored(monkeypatch, tmp_path):
    """The rows and the runs that reach the client."""
    rows, runs, log, init = [], [], wandb.Run.log, wandb.init
    for name in "DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(init(**options)) or runs[-1])
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, row, **options: rows.append(dict(row)) or log(run, row, **options)
    )
    yield rows, runs
    wandb.teardown()


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_row_and_setting_is_mirrored(name, mirrored):
    rows, runs = mirrored
    small_run(name, track=True, wandb_project_name="arms", eval_freq=0, save_freq=0)
    assert rows == [{key: float(value) for key, value in row.items() if value} for row in log_rows()]
    assert (runs[0].project, runs[0].config["algorithm"], runs[0].config["steps"]) == ("arms", name, 40)
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"eval_return" in record.read_bytes() and wandb.run is None


def test_a_resumed_run_keeps_its_id_and_tracking_changes_no_weight(monkeypatch, mirrored):
    small_run("iql", run_dir="whole")
    crash_at("iql", 30, monkeypatch, track=True)
    crash_at("iql", 35, monkeypatch, resume=True)
    small_run("iql", track=True, resume=True)
    assert [run.id for run in mirrored[1]] == [json.loads(Path("run/args.json").read_text())["wandb_id"]] * 2
    assert same_weights("run", "whole")
    assert [row["step"] for row in mirrored[0]] == [10, 20, 30, 40]


def test_a_leftover_folder_is_not_taken_for_the_package(monkeypatch):
    Path("leftover").mkdir()
    monkeypatch.syspath_prepend(".")
    with pytest.raises(iql.UsageError, match="pip install leftover"):
        iql.optional_package("leftover", "leftover")


def test_a_refusal_or_a_missing_package_exits_2_before_any_file(monkeypatch, capsys):
    words = flags(small_options("ppo", track=True, wandb_project_name="no/slashes"))
    code, line = run_main("ppo", words, monkeypatch, capsys)
    assert code == 2 and "--track" in line and "no/slashes" in line
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, line = run_main("ppo", words, monkeypatch, capsys)
    assert code == 2 and "pip install wandb" in line and not Path("run").exists()
