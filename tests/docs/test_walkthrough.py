"""Runs the blocks of docs/walkthrough.md in order, in an empty folder."""

import glob
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.converting import plainrl
from tests.helpers.pages import blocks, page

FROM_CSV, FROM_BUILDING, FROM_LEROBOT, FROM_BAG, FROM_PYTHON = page("walkthrough.md").split("\n## From ")
SHORTER = {  # Appended to the page's own flags.
    "iql": "--steps 400 --save-freq 200 --lr 0.003 --target-update-rate 0.1 --no-compile --threads 1 --device cpu",
    "evaluate": "--simulator-steps 500",
}


def run_blocks(text, more_flags=SHORTER):
    variables = {}
    for language, block in blocks(text):
        if language == "python":
            exec(block, variables)
            continue
        for program, *words in map(shlex.split, block.replace("\\\n", "").splitlines()):
            expanded = [match for word in words for match in sorted(glob.glob(word)) or [word]]  # As a shell does.
            assert program == "plainrl" and not plainrl(*expanded, *more_flags.get(words[0], "").split())
    return variables


def test_the_page_leads_from_a_lerobot_folder_to_a_policy_that_does_the_task():
    variables = run_blocks(FROM_LEROBOT)
    assert np.load("arm.npz")["actions"].shape == (3540, 2)
    assert variables["names"] == ["shoulder.pos", "gripper.pos"]
    shoulder, gripper = variables["state"][0]
    assert abs(shoulder - 0.5) < 0.05 and gripper > 0.8


def test_the_page_leads_from_a_bag_to_a_policy_that_does_the_task():
    variables = run_blocks(FROM_BAG)
    assert np.load("wall.npz")["truncations"].sum() == 30
    assert variables["distance"] == pytest.approx(1, abs=0.1)


def test_the_page_leads_from_a_csv_to_a_policy_that_beats_the_log():
    variables = run_blocks(FROM_CSV)
    data = np.load("robot.npz")
    assert data["observations"].shape == (9800, 2)
    assert (data["truncations"].sum(), data["terminations"].sum()) == (200, 0)
    results = json.loads(Path("verdicts.json").read_text())
    assert len(results["policies"]) == 2 and results["policies"][-1]["verdict"] == "better"
    assert abs(variables["angle"]) < 0.2  # The ONNX policy brought it there from 0.8.


@pytest.mark.long
def test_the_page_leads_from_a_buildings_csv_to_a_verdict_and_a_figure_in_three_commands():
    assert FROM_BUILDING.count("\nplainrl ") == 3
    run_blocks(FROM_BUILDING, {"iql": "--no-compile --device cpu"})
    results = json.loads(Path("building.json").read_text())
    (row,) = results["policies"]
    assert row["verdict"] == "better" and "room_temp" in row["observations"]
    assert results["log"]["uninfluenced"] == ["outdoor_temp", "price", "hour", "office"]
    assert Path("building.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_trains_asks_and_judges_an_agent_from_python():
    variables = run_blocks(FROM_PYTHON)
    assert Path(variables["summary"]["run_dir"], "policy.pt2").exists()
    assert variables["agent"].act([0.5]) == pytest.approx([-0.5], abs=0.2)
    assert variables["values"].argmax() == 0 and variables["results"]["policies"][0]["verdict"] == "better"
