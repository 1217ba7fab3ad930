"""collect, evaluate, export and agents with pictures, stacks and masks."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from picture_envs import Counter
from tests.helpers.support import small_run
from tests.helpers.support import trained_agent
from tests.scripts.test_masks import DOORS
from tests.scripts.test_masks import PAIRS
from tests.scripts.test_pictures import DOT
from tests.scripts.test_pictures import MEMBERS
from tests.scripts.test_pictures import record

import bcq_discrete as bcq
from plainrl.runs import agents
from plainrl.training import collect
from plainrl.data import describe
from plainrl.evaluation import evaluate
from plainrl.export import export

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


def test_pictures_on_another_scale_are_refused(without_export):
    np.savez("data.npz", **record(60))
    with pytest.raises(bcq.UsageError, match="reaches 255, and the environment's pictures only 1;"):
        small_run("bcq_discrete", **DOT, env_kwargs={"dtype": "float32"})
    small_run("bcq_discrete", **DOT, run_dir="bytes", eval_freq=0)
    args = evaluate.Args((Path("bytes/checkpoints/step_40.pt"),), env_kwargs={"dtype": "float32"}, episodes=1)
    with pytest.raises(Exception, match="takes pixels up to 255 and the environment's go to 1;"):
        evaluate.evaluate(args)


def test_members_that_were_saved_in_one_array_stack_as_those_saved_apart():
    def env():
        space = gym.spaces.Dict(a=gym.spaces.Box(-9, 99, (1,)), b=gym.spaces.Box(-9, 99, (2,)))
        return gym.wrappers.TransformObservation(Counter(), lambda t: {"a": t, "b": np.r_[t, t]}, space)

    obs, steps = np.float32([[0, 10, 20], [1, 11, 21], [2, 12, 22]]), {"actions": [0, 1], "rewards": [0, 1]}
    arrays = {name: np.array(a) for name, a in steps.items()} | {"obs": obs[:2], "next_obs": obs[1:]}
    data, _ = bcq._load_viewed(bcq.Args(frame_stack=2), arrays, env)
    assert data.obs.tolist() == [[0, 0, 10, 20, 10, 20], [0, 1, 10, 20, 11, 21]]


def test_describe_suggests_the_flags_for_pictures_and_masks(capsys):
    np.savez("data.npz", **record(60), action_mask=np.ones((60, 2)))
    describe.describe(describe.Args("data.npz"))
    assert "--dataset data.npz --cnn --action-mask\n" in capsys.readouterr().out
