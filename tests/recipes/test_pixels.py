"""--cnn, --frame-stack and --obs-keys in the two recipes for pixels."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from picture_envs import record
from recipes import bcq_pixels as bcq
from recipes import ppo_pixels as ppo
from tests.helpers.editing import run, written
from tests.helpers.stopping import crash_at
from tests.helpers.support import checkpoint, learn, module, same_weights, small_run, trained_agent

DOT = {"env_id": "picture_envs:Dot-v0", "cnn": True}
BOTH = ["ppo_pixels", "bcq_pixels"]
MEMBERS = {"env_kwargs": {"members": True}, "obs_keys": ("camera", "angle")}


def members():
    return checkpoint()["spaces"]["members"]


def encoder_for(space, **options):
    return ppo.Encoder(ppo.describe_members(space, ppo.Args(**options), 0), limit=10.0)


def train(name, options, long=1):
    if name == "ppo_pixels":
        rollouts = {"num_envs": 8, "num_steps": 32, "update_epochs": 4, "steps": 2048 * long}
        return learn(name, **options, **rollouts, gamma=0.0, lr=2e-3, eval_episodes=20)
    arrays = record(1000 * long, **options.get("env_kwargs", {}))
    return learn(name, arrays, **options, steps=150 * long, gamma=0.0, lr=2e-3, eval_episodes=20)


@pytest.mark.parametrize("name", [pytest.param("ppo_pixels", marks=pytest.mark.long), "bcq_pixels"])
def test_it_learns_from_a_picture_and_the_file_takes_that_as_it_comes(name, real_export):
    assert train(name, DOT)["eval_return"] >= 9  # Of 10; guessing gives 5.
    frames, exported = torch.from_numpy(record(7)["observations"]), torch.export.load("run/policy.pt2").module()
    wanted = trained_agent(name).policy(frames.flatten(1))
    assert frames.dtype == torch.uint8 and len(wanted.unique()) == 2
    for given in frames, frames.float(), frames[:1]:
        assert torch.equal(exported(given), wanted[: len(given)])


@pytest.mark.long
@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "options",
    [
        MEMBERS,
        {"env_kwargs": {"late": True}, "frame_stack": 2},
        {"env_kwargs": {"shape": (1, 12, 8), "dtype": "float32"}, "compile": True},
        MEMBERS | {"compile": True, "frame_stack": 2},
    ],
    ids=["members", "stack", "floats", "compiled"],
)
def test_it_learns_from_members_stacks_and_floats(name, options):
    assert train(name, DOT | options, long=5)["eval_return"] >= 9


@pytest.mark.parametrize("name", BOTH)
def test_members_and_stacks_resume_exactly(name, monkeypatch):
    options = DOT | MEMBERS | {"frame_stack": 3, "eval_freq": 0}
    np.savez("data.npz", **record(60, members=True))
    small_run(name, run_dir="whole", **options)
    crash_at(name, 30, monkeypatch, **options)
    small_run(name, resume=True, **options)
    assert same_weights("run", "whole")
    assert [(part["key"], part["size"]) for part in members()] == [("obs/camera", 720), ("obs/angle", 3)]


@pytest.mark.parametrize("name", ["ppo_pixels", pytest.param("bcq_pixels", marks=pytest.mark.long)])
def test_members_and_stacks_export_as_a_dict(name, real_export):
    np.savez("data.npz", **(log := record(60, members=True)))
    small_run(name, **DOT, **MEMBERS, frame_stack=3, eval_freq=0)
    camera, angle = torch.from_numpy(log["observations"]).view(20, 3, -1).split([240, 1], 2)
    given = {"camera": camera.unflatten(2, (8, 10, 3)).byte(), "angle": angle.flatten(1)}
    wanted = trained_agent(name).policy(torch.cat([camera.flatten(1), angle.flatten(1)], dim=1))
    exported = torch.export.load("run/policy.pt2").module()
    assert torch.equal(exported(given), wanted) and torch.equal(exported(dict(reversed(given.items()))), wanted)


@pytest.mark.parametrize(
    "shape, frames, planes, features",
    [
        ((84, 84), 4, (4, 84, 84), 512),
        ((3, 40, 64), 1, (3, 40, 64), 512),
        ((36, 50, 3), 2, (6, 36, 50), 512),
        ((10, 10, 10), 1, (10, 10, 10), 128),
        ((8, 8, 12), 1, (12, 8, 8), 128),
        ((2, 35, 90, 3), 1, (6, 35, 90), 128),
    ],
)
def test_the_encoder_fits_the_picture(shape, frames, planes, features):
    encoder, seen = encoder_for(gym.spaces.Box(0, 255, shape, np.uint8), frame_stack=frames), []
    encoder.nets[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1:]))
    assert encoder(torch.zeros(1, frames * np.prod(shape))).shape == (1, features) and seen == [planes]


def test_the_convolutions_see_each_pixel_in_its_place():
    space, picture = gym.spaces.Box(0, 200, (5, 7, 3), np.uint8), torch.zeros(1, 5, 7, 3, dtype=torch.uint8)
    encoder, seen = encoder_for(space), []
    encoder.nets[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][0]))
    picture[0, 1, 4, 2] = 50
    encoder(encoder.join(picture))
    assert seen[0][2, 1, 4] == seen[0].sum() == 0.25


def test_pictures_are_bytes_in_the_rollout_and_the_samples(monkeypatch):
    seen, assess = set(), ppo.Agent.assess

    def watched(agent, rollout):
        samples = assess(agent, rollout)
        seen.update([rollout.obs.dtype, rollout.next_obs.dtype, samples.obs.numpy().dtype])
        return samples

    monkeypatch.setattr(ppo.Agent, "assess", watched)
    small_run("ppo_pixels", **DOT, frame_stack=2)
    assert seen == {np.dtype(np.uint8)}


def test_the_log_gives_the_stacks_that_the_environment_gives():
    args, arrays = bcq.Args(**DOT, **MEMBERS, frame_stack=3, n_step=1), record(30, members=True)
    env, log = bcq.open_env(args, None), bcq.read_log(args, arrays)
    batch = bcq.batches(log, torch.arange(30), args, bcq.find_spaces(args, log, arrays, env, {}))
    pairs, obs = [], env.reset(seed=0)[0]
    for action in arrays["actions"]:
        following, _, _, truncated, _ = env.step(action)
        pairs.append([obs, following])
        obs = env.reset()[0] if truncated else following
    assert torch.equal(torch.stack([batch.obs, batch.next_obs], 1), torch.from_numpy(np.array(pairs)))


def test_pictures_that_are_handed_over_stay_bytes_and_are_not_copied():
    arrays = record(40)
    log = bcq.read_log(bcq.Args(frame_stack=4), arrays)
    assert log.obs.dtype == torch.uint8 and np.shares_memory(log.obs.numpy(), arrays["observations"])


def test_other_frames_are_other_data_and_shuffled_ones_cannot_be_stacked():
    log = record(40)
    learn("bcq_pixels", log, cnn=True, steps=1)
    log["observations"][10, 0, 0, 0] += 1
    with pytest.raises(bcq.UsageError, match="data_checksum"):
        learn("bcq_pixels", log, cnn=True, steps=2, resume=True)
    with pytest.raises(bcq.UsageError, match="time order"):
        learn("bcq_pixels", {key: rows[::-1] for key, rows in log.items()}, cnn=True, frame_stack=2, run_dir="other")


@pytest.mark.parametrize("change", [lambda x: x.transpose(0, 3, 1, 2), lambda x: x / 255], ids=["axes", "scale"])
def test_data_that_differs_from_the_environments_pictures_is_refused(change):
    """It has as many values in a row, and would train a policy that sees something else when it acts."""
    log = {name: change(rows) if "obs" in name else rows for name, rows in record(20).items()}
    with pytest.raises(bcq.UsageError, match="the environment's shape and scale"):
        learn("bcq_pixels", log, **DOT, steps=1)


def test_a_log_whose_members_may_lie_in_another_order_is_left_to_the_package():
    with pytest.raises(bcq.UsageError, match="order of the log's members.*plainrl"):
        learn("bcq_pixels", record(20, members=True) | {"plainrl": "{}"}, **DOT, **MEMBERS, steps=1)


@pytest.mark.parametrize("change", [lambda x: x.transpose(2, 0, 1), lambda x: x / 255], ids=["axes", "scale"])
def test_a_wrapper_that_leaves_the_space_as_it_was_is_refused(change):
    def make():
        return gym.wrappers.TransformObservation(gym.make(DOT["env_id"]), change, None)

    with pytest.raises(ppo.UsageError, match="update the observation_space"):
        ppo.train(ppo.Args(steps=8, compile=False), env=make)


@pytest.mark.parametrize("name", BOTH)
def test_without_convolutions_a_picture_is_flattened_and_text_gets_a_remedy(name):
    np.savez("data.npz", **record(40))
    small_run(name, env_id=DOT["env_id"], cnn=False, steps=10)
    assert members() == [{"key": "obs", "size": 240, "frames": 1}]
    refused = partial(pytest.raises, module(name).UsageError)
    with refused(match="obs/mission has no shape; leave it out with --obs-keys"):
        small_run(name, **DOT, env_kwargs={"members": True}, run_dir="other")
    with refused(match="camra.*obs/angle.*obs/camera.*obs/mission"):
        small_run(name, **DOT, env_kwargs={"members": True}, obs_keys=("camra",), run_dir="other")


@pytest.mark.parametrize("name", BOTH)
def test_it_says_when_there_is_no_picture(name, capsys):
    run(written(name), steps=10)
    assert capsys.readouterr().out.count("no picture of 4 x 4 or more, so --cnn does nothing") == 1


def test_a_member_named_like_the_mask_is_not_taken_twice():
    space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(3), camera=gym.spaces.Box(0, 255, (8, 8), np.uint8))
    found = ppo.describe_members(space, ppo.Args(action_mask=True), 3)
    assert [member["key"] for member in found] == ["obs/camera", "action_mask"]


def test_minigrid_trains_without_its_mission():
    pytest.importorskip("minigrid")
    small_run("ppo_pixels", env_id="minigrid:MiniGrid-Empty-5x5-v0", cnn=True, obs_keys=("image", "direction"))
    assert [part["size"] for part in members()] == [7 * 7 * 3, 4]
