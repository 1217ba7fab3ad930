"""--cnn, --frame-stack and --obs-keys in ppo.py and bcq_discrete.py."""

import tracemalloc
from functools import partial

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch

import bcq_discrete as bcq
import picture_envs  # noqa: F401
import ppo
from tests.helpers.support import learn, module, same_weights, small_run, trained_agent
from tests.scripts.test_resume import crash_at

DOT = {"env_id": "picture_envs:Dot-v0", "cnn": True}
BOTH = ["ppo", "bcq_discrete"]
MEMBERS = {"env_kwargs": {"members": True}, "obs_keys": ("camera", "angle")}


def record(rows, **options):
    """Random play, with the members as the environment gives them."""
    env, rng, log = gym.make("Dot-v0", **options), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for action in rng.integers(2, size=rows):
        following, reward, terminated, truncated, _ = env.step(action)
        row = ppo.leaves(obs) | ppo.leaves(following, "next_obs") | {"actions": action, "rewards": reward}
        log.append(row | {"terminated": terminated, "truncated": truncated})
        obs = env.reset()[0] if truncated else following
    return {name: np.array([row[name] for row in log]) for name in log[0]}


def train(name, options, long=1):
    if name == "ppo":
        rollouts = {"num_envs": 8, "num_steps": 32, "update_epochs": 4, "steps": 2048 * long}
        return learn(name, **options, **rollouts, gamma=0.0, lr=2e-3, eval_episodes=20)
    arrays = record(1000 * long, **options.get("env_kwargs", {}))
    return learn(name, arrays, **options, steps=150 * long, gamma=0.0, lr=2e-3, eval_episodes=20)


@pytest.mark.parametrize("name", BOTH)
def test_it_learns_from_a_picture_and_the_file_takes_that_as_it_comes(name):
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
def test_it_learns_from_members_stacks_and_floats(name, options, without_export):
    assert train(name, DOT | options, long=5)["eval_return"] >= 9


@pytest.mark.parametrize("name", BOTH)
def test_members_and_stacks_resume_exactly_and_export_as_a_dict(name, monkeypatch):
    options = DOT | MEMBERS | {"frame_stack": 3, "eval_freq": 0}
    np.savez("data.npz", **(log := record(60, members=True)))
    with monkeypatch.context() as patch:
        patch.setattr(module(name).Run, "_export_best", lambda run: None)
        summary = small_run(name, run_dir="whole", **options)
        crash_at(name, 30, monkeypatch, **options)
        small_run(name, resume=True, **options)
    assert same_weights("run", "whole")
    assert [(part["key"], part["size"]) for part in summary["observations"]] == [("obs/camera", 720), ("obs/angle", 3)]
    given = {key: torch.from_numpy(log[f"obs/{key}"].reshape(20, 3, -1)) for key in ("angle", "camera")}
    flat = torch.cat([given["camera"].flatten(1), given["angle"].flatten(1)], dim=1)
    given = {"angle": given["angle"].flatten(1), "camera": given["camera"].unflatten(2, (8, 10, 3))}
    assert torch.equal(torch.export.load("run/policy.pt2").module()(given), trained_agent(name).policy(flat))


def viewed(space, **options):
    parts = ppo._parts_seen(ppo.leaves(space), ppo.Args(**options), 2)
    return ppo.Spaces(parts, [0], [1], True)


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
    encoder = ppo.Encoder(viewed(gym.spaces.Box(0, 255, shape, np.uint8), cnn=True, frame_stack=frames))
    assert (encoder.layout.shapes, encoder.size) == ([planes], features)


def test_a_row_of_bytes_holds_each_pixel_in_its_place_and_the_numbers_exactly():
    space = gym.spaces.Dict(a=gym.spaces.Box(0, 1, (2,)), b=gym.spaces.Box(0, 200, (5, 7, 3), np.uint8))
    spaces, picture = viewed(space, cnn=True), np.zeros((5, 7, 3), np.uint8)
    picture[1, 4, 2] = 50
    row = torch.from_numpy(ppo._rows({"obs/a": [0.1, -3e9], "obs/b": picture}, spaces.obs_parts, 1))
    layout = ppo._Layout(spaces)
    (planes,) = layout.scaled(row, 0)
    assert row.dtype == torch.uint8 and planes[0, 2, 1, 4] == planes.sum() == 0.25
    assert torch.equal(layout.numbers(row), torch.tensor([[0.1, -3e9]]))


def test_pictures_are_bytes_in_the_rollout_and_the_samples(monkeypatch, without_export):
    seen, assess = set(), ppo.Agent.assess

    def watched(agent, rollout):
        samples = assess(agent, rollout)
        seen.update([rollout.obs.dtype, rollout.next_obs.dtype, samples.obs.numpy().dtype])
        return samples

    monkeypatch.setattr(ppo.Agent, "assess", watched)
    small_run("ppo", **DOT, **MEMBERS)
    assert seen == {np.dtype(np.uint8)}


@pytest.mark.parametrize("with_next", [True, False])
def test_the_log_gives_the_stacks_that_the_environment_gives(with_next):
    args = bcq.Args(**DOT, **MEMBERS, frame_stack=3)
    log = record(30, members=True)
    data, env = bcq._load_viewed(args, {k: v for k, v in log.items() if with_next or "next" not in k}, None)
    batch = bcq._picture_filler(data, "cpu")(bcq.to_device(data, "cpu", 1, 0))
    pairs, obs = [], env.reset(seed=0)[0]
    for action in log["actions"]:
        following, _, _, truncated, _ = env.step(action)
        pairs += [[obs, following]] * (with_next or not truncated)
        obs = env.reset()[0] if truncated else following
    scale = bcq._InputScale(env.spaces)
    for stored, live in zip((batch.obs, batch.next_obs), torch.from_numpy(np.array(pairs)).unbind(1), strict=True):
        torch.testing.assert_close(scale.members(stored), scale.members(live), rtol=0, atol=0)
    first = scale.members(batch.obs)["camera"][10 if with_next else 9]  # Of the second episode.
    assert (first == torch.from_numpy(log["obs/camera"][10])).all()


@pytest.mark.parametrize("kind", ["npz", "h5"])
def test_a_log_in_time_order_holds_each_frame_once(kind):
    frames = np.random.default_rng(0).integers(1, 3, (4001, 100, 100), np.uint8)
    log = {"obs": frames[:-1], "next_obs": frames[1:].copy(), "actions": np.arange(4000) % 2}
    log |= {"rewards": np.arange(4000.0), "timeouts": np.arange(4000) % 1000 == 999}
    log["next_obs"][999::1000] = 7
    if kind == "h5":
        with h5py.File("data.npz", "w") as file:
            file.update(log)
    else:
        np.savez("data.npz", **log)
    tracemalloc.start()
    data, _ = bcq._load_viewed(bcq.Args(dataset="data.npz", cnn=True), None, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (album,) = data.albums
    assert album.dtype == np.uint8 and len(album) <= 4000 + 4 + 2 and peak < frames.nbytes + 25e6
    assert (
        len(data.returns) == 4 and (album[data.next_obs[:, 0].astype(int)] == log["next_obs"].reshape(4000, -1)).all()
    )


def test_other_frames_are_other_data_and_shuffled_ones_cannot_be_stacked():
    log = record(40)
    changed = log | {"next_obs": log["next_obs"].copy()}
    changed["next_obs"][9, 0, 0, 0] += 1
    sums = {bcq._load_viewed(bcq.Args(cnn=True), each, None)[0].facts()["data_checksum"] for each in (log, changed)}
    assert len(sums) == 2
    with pytest.raises(bcq.UsageError, match="time order"):
        bcq._load_viewed(bcq.Args(cnn=True, frame_stack=2), {key: rows[::-1] for key, rows in log.items()}, None)


@pytest.mark.parametrize(
    "change, said",
    [(lambda frames: frames.transpose(0, 3, 1, 2), r"must be \[rows"), (lambda frames: frames / 255, "unscaled")],
)
def test_data_that_differs_from_the_environments_pictures_is_refused(change, said):
    log = {name: change(rows) if "obs" in name else rows for name, rows in record(20).items()}
    with pytest.raises(bcq.UsageError, match=said):
        bcq._load_viewed(bcq.Args(**DOT), log, None)


@pytest.mark.parametrize("name", BOTH)
def test_without_the_flags_a_picture_gets_a_line_and_text_a_remedy(name, capsys, without_export):
    np.savez("data.npz", **record(40))
    summary = small_run(name, env_id=DOT["env_id"])
    assert summary["observations"] == [{"key": "obs", "size": 240, "one_hot_start": None}]
    assert "--cnn" in capsys.readouterr().err
    refused = partial(pytest.raises, module(name).UsageError)
    with refused(match="obs/mission is a Text; choose with --obs-keys among: angle camera"):
        small_run(name, **DOT, env_kwargs={"members": True}, run_dir="other")
    with refused(match="no member camra; choose with"):
        small_run(name, **DOT, env_kwargs={"members": True}, obs_keys=("camra",), run_dir="other")
    with refused(match=r"--cnn needs a picture.*\(4,\)"):
        small_run(name, env_id="CartPole-v1", cnn=True, run_dir="other")


def test_minigrid_trains_without_its_mission(without_export):
    pytest.importorskip("minigrid")
    summary = small_run("ppo", env_id="minigrid:MiniGrid-Empty-5x5-v0", cnn=True, obs_keys=("image", "direction"))
    assert [part["size"] for part in summary["observations"]] == [7 * 7 * 3, 4]
