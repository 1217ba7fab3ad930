"""--cnn, --frame-stack and --obs-keys in ppo.py and bcq_discrete.py."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import bcq_discrete as bcq
import picture_envs  # noqa: F401
import ppo
from tests.helpers.stopping import crash_at
from tests.helpers.support import learn, module, same_weights, small_run, trained_agent

DOT = {"env_id": "picture_envs:Dot-v0", "cnn": True}
BOTH = ["ppo", "bcq_discrete"]
MEMBERS = {"env_kwargs": {"members": True}, "obs_keys": ("camera", "angle")}


def flat(obs):
    """A picture stays as it is; members are joined as the policy takes them, the picture first."""
    return np.append(obs["camera"], obs["angle"]) if isinstance(obs, dict) else obs


def record(rows, **options):
    """Random play."""
    env, rng, log = gym.make("Dot-v0", **options), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for action in rng.integers(2, size=rows):
        following, reward, terminated, truncated, _ = env.step(action)
        row = {"obs": flat(obs), "next_obs": flat(following), "actions": action, "rewards": reward}
        log.append(row | {"terminated": terminated, "truncated": truncated})
        obs = env.reset()[0] if truncated else following
    return {name: np.array([row[name] for row in log]) for name in log[0]}


def train(name, options, long=1):
    if name == "ppo":
        rollouts = {"num_envs": 8, "num_steps": 32, "update_epochs": 4, "steps": 2048 * long}
        return learn(name, **options, **rollouts, gamma=0.0, lr=2e-3, eval_episodes=20)
    arrays = record(1000 * long, **options.get("env_kwargs", {}))
    return learn(name, arrays, **options, steps=150 * long, gamma=0.0, lr=2e-3, eval_episodes=20)


@pytest.mark.parametrize("name", [pytest.param("ppo", marks=pytest.mark.long), "bcq_discrete"])
def test_it_learns_from_a_picture_and_the_file_takes_that_as_it_comes(name, real_export):
    assert train(name, DOT)["eval_return"] >= 9  # Of 10; guessing gives 5.
    frames, exported = torch.from_numpy(record(7)["obs"]), torch.export.load("run/policy.pt2").module()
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
    summary = small_run(name, run_dir="whole", **options)
    crash_at(name, 30, monkeypatch, **options)
    small_run(name, resume=True, **options)
    assert same_weights("run", "whole")
    assert [(part["key"], part["size"]) for part in summary["observations"]] == [("obs/camera", 720), ("obs/angle", 3)]


@pytest.mark.parametrize("name", ["ppo", pytest.param("bcq_discrete", marks=pytest.mark.long)])
def test_members_and_stacks_export_as_a_dict(name, real_export):
    np.savez("data.npz", **(log := record(60, members=True)))
    small_run(name, **DOT, **MEMBERS, frame_stack=3, eval_freq=0)
    camera, angle = torch.from_numpy(log["obs"]).view(20, 3, -1).split([240, 1], 2)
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
    given = gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2), ppo.Args(cnn=True, frame_stack=frames)
    encoder, seen = ppo.Encoder(spaces := ppo.describe(*given)), []
    encoder.nets[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1:]))
    assert encoder(torch.zeros(1, spaces.obs_dim)).shape == (1, features) and seen == [planes]


def test_the_convolutions_see_each_pixel_in_its_place():
    space, picture = gym.spaces.Box(0, 200, (5, 7, 3), np.uint8), torch.zeros(1, 5, 7, 3, dtype=torch.uint8)
    acting, seen = ppo.Policy(args := ppo.Args(cnn=True), ppo.describe(space, gym.spaces.Discrete(2), args)), []
    acting.encoder.nets[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][0]))
    picture[0, 1, 4, 2] = 50
    acting(picture)
    assert seen[0][2, 1, 4] == seen[0].sum() == 0.25


def test_pictures_are_bytes_in_the_rollout_and_the_samples(monkeypatch):
    seen, assess = set(), ppo.Agent.assess

    def watched(agent, rollout):
        samples = assess(agent, rollout)
        seen.update([rollout.obs.dtype, rollout.next_obs.dtype, samples.obs.numpy().dtype])
        return samples

    monkeypatch.setattr(ppo.Agent, "assess", watched)
    small_run("ppo", **DOT, frame_stack=2)
    assert seen == {np.dtype(np.uint8)}


@pytest.mark.parametrize("with_next", [True, False])
def test_the_log_gives_the_stacks_that_the_environment_gives(with_next):
    args, arrays = bcq.Args(**DOT, **MEMBERS, frame_stack=3, n_step=1), record(30, members=True)
    log, spaces, _, _, env = bcq.load_data(
        args, {k: v for k, v in arrays.items() if with_next or "next" not in k}, None
    )
    batch = bcq.batches(log, torch.arange(len(log.obs)), args, spaces)
    pairs, obs = [], env.reset(seed=0)[0]
    for action in arrays["actions"]:
        following, _, _, truncated, _ = env.step(action)
        pairs += [[obs, following]] * (with_next or not truncated)
        obs = env.reset()[0] if truncated else following
    assert torch.equal(torch.stack([batch.obs, batch.next_obs], 1), torch.from_numpy(np.array(pairs)))


def test_pictures_that_are_handed_over_stay_bytes_and_are_not_copied():
    arrays = record(40)
    log = bcq.load_data(bcq.Args(cnn=True, frame_stack=4), arrays, None)[0]
    assert log.obs.dtype == torch.uint8 and np.shares_memory(log.obs.numpy(), arrays["obs"])


def test_other_frames_are_other_data_and_shuffled_ones_cannot_be_stacked():
    log = record(40)
    learn("bcq_discrete", log, cnn=True, steps=1)
    log["next_obs"][9, 0, 0, 0] += 1
    with pytest.raises(bcq.UsageError, match="data_checksum"):
        learn("bcq_discrete", log, cnn=True, steps=2, resume=True)
    with pytest.raises(bcq.UsageError, match="time order"):
        learn("bcq_discrete", {key: rows[::-1] for key, rows in log.items()}, cnn=True, frame_stack=2, run_dir="other")


@pytest.mark.parametrize("change", [lambda x: x.transpose(0, 3, 1, 2), lambda x: x / 255], ids=["axes", "scale"])
def test_data_that_differs_from_the_environments_pictures_is_refused(change):
    """It has as many values in a row, and would train a policy that sees something else when it acts."""
    log = {name: change(rows) if "obs" in name else rows for name, rows in record(20).items()}
    with pytest.raises(bcq.UsageError):
        learn("bcq_discrete", log, **DOT, steps=1)


@pytest.mark.parametrize("name", BOTH)
def test_without_the_flags_a_picture_is_flattened_and_text_gets_a_remedy(name):
    np.savez("data.npz", **record(40))
    summary = small_run(name, env_id=DOT["env_id"])
    assert summary["observations"] == [{"key": "obs", "size": 240, "one_hot_start": None}]
    refused = partial(pytest.raises, module(name).UsageError)
    with refused(match="obs/mission is a Text; leave it out with --obs-keys"):
        small_run(name, **DOT, env_kwargs={"members": True}, run_dir="other")
    with refused(match="choose among angle, camera, mission"):
        small_run(name, **DOT, env_kwargs={"members": True}, obs_keys=("camra",), run_dir="other")
    with refused(match="--cnn needs a picture"):
        small_run(name, env_id="CartPole-v1", cnn=True, run_dir="other")


def test_minigrid_trains_without_its_mission():
    pytest.importorskip("minigrid")
    summary = small_run("ppo", env_id="minigrid:MiniGrid-Empty-5x5-v0", cnn=True, obs_keys=("image", "direction"))
    assert [part["size"] for part in summary["observations"]] == [7 * 7 * 3, 4]
