"""Runs the blocks of docs/walkthrough.md in order, in an empty folder."""

import glob
import importlib
import json
import re
import shlex
from pathlib import Path

import numpy as np

from tests.helpers.policy_fixtures import run_tool

PAGE = Path(__file__).parents[1] / "docs" / "walkthrough.md"
FROM_CSV, FROM_LEROBOT = PAGE.read_text().split("## From a LeRobot folder")
SHORTER = {  # Appended to the page's own flags.
    "iql": "--steps 400 --save-freq 200 --lr 0.003 --target-update-rate 0.1 --no-compile --threads 1 --device cpu",
    "tools.evaluate": "--fqe.steps 600 --fqe.seeds 1",
}


def run_command(line):
    python, *words = shlex.split(line)
    assert python == "python"
    module, words = (words[1], words[2:]) if words[0] == "-m" else (words[0].removesuffix(".py"), words[1:])
    expanded = [match for word in words for match in sorted(glob.glob(word)) or [word]]  # As a shell does.
    run_tool(importlib.import_module(module), *expanded, *SHORTER.get(module, "").split())


def run_blocks(text):
    variables = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, variables)
        else:
            for line in block.replace("\\\n", "").splitlines():
                run_command(line)
    return variables


def test_the_page_leads_from_a_lerobot_folder_to_a_policy_that_does_the_task():
    variables = run_blocks(FROM_LEROBOT)
    assert np.load("arm.npz")["actions"].shape == (3540, 2)
    assert variables["names"] == ["shoulder.pos", "gripper.pos"]
    shoulder, gripper = variables["state"][0]
    assert abs(shoulder - 0.5) < 0.05 and gripper > 0.8


def test_the_page_leads_from_a_csv_to_a_policy_that_beats_the_log():
    variables = run_blocks(FROM_CSV)
    data = np.load("robot.npz")
    assert data["observations"].shape == (9800, 2)
    assert (data["truncations"].sum(), data["terminations"].sum()) == (200, 0)
    ranking = json.loads(Path("ranking.json").read_text())
    assert len(ranking["policies"]) == 2
    assert ranking["policies"][-1]["value"] > ranking["log"]["value"]
    assert abs(variables["angle"]) < 0.2  # The ONNX policy brought it there from 0.8.
