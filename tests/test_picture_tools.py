"""collect, evaluate, export and agents with pictures, stacks and masks."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import small_run, trained_agent
from test_masks import DOORS, PAIRS
from test_pictures import DOT, MEMBERS, record

from tools import agents, collect, evaluate, export

RUN = Path("run")


@pytest.mark.parametrize("options", [{}, MEMBERS | {"frame_stack": 2}], ids=["picture", "members"])
def test_a_picture_policy_goes_through_every_tool(options):
    import imageio.v2 as imageio

    summary = small_run("ppo", **DOT, **options, steps=20, eval_freq=0, eval_episodes=3, lr=0.01)
    (row,) = evaluate.evaluate(evaluate.Args((RUN,), episodes=3, video=Path("play.mp4")))["policies"]
    assert row["return"] == summary["eval_return"] and len(imageio.mimread("play.mp4")) == 11

    log = record(20, **options.get("env_kwargs", {}))
    given = {"obs": log["obs"]} if not options else {key: log[f"obs/{key}"] for key in ("camera", "angle")}
    if options:
        given = {"camera": given["camera"].reshape(10, 2, 8, 10, 3), "angle": given["angle"].reshape(10, 2)}
    wanted = trained_agent("ppo").policy(torch.cat([torch.from_numpy(x).flatten(1) for x in given.values()], 1))
    (found,) = onnxruntime.InferenceSession(export.export(export.Args(RUN))).run(None, given)
    agent = agents.load(RUN)
    assert found.tolist() == wanted.tolist() == agent.act(given if options else given["obs"]).tolist()

    collect.collect(collect.Args(("run", "random"), Path("data.npz"), steps=40, epsilon=0.3))
    frames = np.load("data.npz")["observations/camera" if options else "observations"]
    assert frames.dtype == np.uint8 and frames.shape == (40, 8, 10, 3)
    with pytest.raises(Exception, match="drop --dataset"):
        evaluate.evaluate(evaluate.Args((RUN,), dataset="data.npz"))
    with pytest.raises(Exception, match="takes pictures of"):
        evaluate.evaluate(evaluate.Args((RUN,), env_kwargs=options.get("env_kwargs", {}) | {"shape": [10, 8, 3]}))


def test_bcq_learns_from_collected_pictures_without_an_environment(without_export):
    collect.collect(collect.Args(("random",), Path("data.npz"), env_id=DOT["env_id"], steps=60))
    summary = small_run("bcq_discrete", cnn=True, frame_stack=2, env_id=None)
    assert summary["episodes"] == 6 and summary["observations"][0]["shape"] == [2, 8, 10, 3]
    assert np.isfinite(summary["held_out_td_error"])


def test_the_tools_take_no_illegal_action():
    small_run("ppo", **DOORS, eval_freq=0)
    assert evaluate.evaluate(evaluate.Args((RUN,), episodes=5))["policies"][0]["return"] > 0
    session = onnxruntime.InferenceSession(export.export(export.Args(RUN)))
    assert session.run(None, {"obs": np.float32(np.c_[np.zeros(4), np.eye(4)])})[0].tolist() == [0, 1, 2, 3]
    collect.collect(collect.Args(("run", "random"), Path("data.npz"), steps=95, epsilon=0.5))
    log = np.load("data.npz")
    assert log["action_mask"][np.arange(95), log["actions"]].all() and set(log["actions"]) == {0, 1, 2, 3}
    assert (log["next_action_mask"][:9] == log["action_mask"][1:10]).all()
    small_run("bcq_discrete", **DOORS, run_dir="bcq", eval_freq=0)
    agent = agents.load("bcq")
    agent.args.eval_epsilon = 1.0
    drawn = agent.sample(np.tile(np.r_[0, PAIRS[1]], (40, 1)))
    assert set(drawn.tolist()) == {0, 2}


def test_an_environment_that_is_only_a_batch_can_be_evaluated():
    small_run("ppo", env_id="picture_envs:SameStep-v0", vector="native", eval_freq=0)
    assert evaluate.evaluate(evaluate.Args((RUN,), episodes=2))["policies"][0]["return"] == 3
