"""--track, against the real Weights & Biases client in its offline mode."""

import importlib.util
import json
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from tests.helpers.stopping import crash_at, finish
from tests.helpers.support import flags, launch, run_main, same_weights, small_options, small_run


@pytest.mark.long
@pytest.mark.parametrize("name", ["iql", "ppo"])
def test_the_log_and_the_settings_are_mirrored_under_one_id_and_no_weight_changes(name, monkeypatch):
    """In a process of its own, since the client patches TensorBoard for good."""
    variables = {f"WANDB_{each}": str(Path.cwd()) for each in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    small_run(name, run_dir="whole")
    crash_at(name, 30, monkeypatch)
    wandb_id = json.loads(Path("run/args.json").read_text())["wandb_id"]
    with launch(name, small_options(name, track=True, wandb_project_name="arms", resume=True), variables) as process:
        finish(process, 0)
    (record,) = Path("wandb").glob(f"offline-run-*/run-{wandb_id}.wandb")
    assert all(word in record.read_bytes() for word in (b"arms", b"hidden_sizes", b"eval_return", b"charts/SPS"))
    assert same_weights("run", "whole")


@pytest.mark.parametrize("leftover", [False, True])
def test_a_missing_package_exits_2_before_any_file(leftover, monkeypatch, capsys):
    """The client leaves a folder named wandb behind, which Python would import."""
    if leftover:
        Path("wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    find_spec = importlib.util.find_spec

    def only_here(name, *given):
        return PathFinder.find_spec(name, [str(Path.cwd())]) if name == "wandb" else find_spec(name, *given)

    monkeypatch.setattr(importlib.util, "find_spec", only_here)
    code, line = run_main("ppo", flags(small_options("ppo", track=True)), monkeypatch, capsys)
    assert code == 2 and "pip install wandb" in line and not Path("run").exists()
