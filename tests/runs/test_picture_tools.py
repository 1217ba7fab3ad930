"""evaluate, export and load with pictures, stacks and masks."""

from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch

import plainrl
from plainrl import evaluate, export
from tests.helpers.commands import tiny_run
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import refusal, run_tool

DOT = {"env_id": "picture_envs:Dot-v0", "cnn": True}
MEMBERS = {"env_kwargs": {"members": True}, "obs_keys": ("camera", "angle"), "frame_stack": 2}
DOORS = {"env_id": "picture_envs:Doors-v0", "action_mask": True}


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.long), MEMBERS], ids=["picture", "members"])
def test_a_picture_policy_goes_through_every_tool(options, capsys):
    summary = tiny_run("ppo", **DOT, **options, steps=20, eval_episodes=3, lr=0.01)
    (row,) = results("run", "--episodes", 3, "--seed", 0, "--video", "play.mp4")["policies"]
    assert row["return"] == summary["eval_return"] and len(imageio.mimread("play.mp4")) == 11

    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(10, 2, 8, 10, 3), dtype=np.uint8)
    given = {"camera": frames, "angle": np.float32(rng.normal(1000.5, 1, (10, 2)))} if options else frames[:, 0].copy()
    tensors = {name: torch.from_numpy(each) for name, each in given.items()} if options else torch.from_numpy(given)
    wanted = torch.export.load("run/policy.pt2").module()(tensors)
    session = onnxruntime.InferenceSession(export.export(export.Args(Path("run"))))
    (found,) = session.run(None, given if options else {"obs": given})
    assert found.tolist() == wanted.tolist() == plainrl.load("run").act(given).tolist()

    assert "drop --dataset" in refusal(capsys, evaluate, "run", "--dataset", "data.npz")
    for change, cause in [({"shape": [10, 8, 3]}, "takes pictures of"), ({"dtype": "float32"}, "pixels up to 255")]:
        with pytest.raises(plainrl.UsageError, match=cause):
            evaluate.evaluate(evaluate.Args((Path("run"),), env_kwargs=options.get("env_kwargs", {}) | change))


def test_the_tools_take_no_illegal_action():
    tiny_run("ppo", **DOORS)
    assert results("run", "--episodes", 5)["policies"][0]["return"] > 0
    session = onnxruntime.InferenceSession(export.export(export.Args(Path("run"))))
    assert session.run(None, {"obs": np.float32(np.c_[np.zeros(4), np.eye(4)])})[0].tolist() == [0, 1, 2, 3]
    run_tool(
        plainrl.collect, "random", "--env-id", DOORS["env_id"], "--action-mask", "--steps", 95, "--out", "data.npz"
    )
    tiny_run("bcq_discrete", **DOORS, run_dir="bcq", eval_epsilon=1.0)
    assert set(plainrl.load("bcq").sample(np.tile([0, 1, 0, 1, 0], (40, 1)), seed=0).tolist()) == {0, 2}


def test_an_environment_that_is_only_a_batch_can_be_evaluated():
    tiny_run("ppo", env_id="picture_envs:SameStep-v0", vector="native")
    assert results("run", "--episodes", 2)["policies"][0]["return"] == 3
