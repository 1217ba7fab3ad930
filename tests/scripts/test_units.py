"""With the defaults, the units of rewards, observations and actions never matter."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.helpers.support import (
    OFFLINE,
    SCRIPTS,
    arrays_for,
    checkpoint,
    module,
    policy,
    small_options,
    small_run,
    trained_agent,
)
from toy_envs import Toy


class Units:
    """A random scale and shift for each column. The last of the four observations never moves."""

    def __init__(self, seed=None):
        rng = np.random.default_rng(seed)
        scales = np.ones(7) if seed is None else 10 ** rng.uniform(-4, 4, 7)
        shifts = scales * (0 if seed is None else rng.uniform(-10, 10, 7))
        self.obs_scale, self.action_scale, (self.reward,) = np.split(scales, [4, 6])
        self.obs_shift, self.action_shift, _ = np.split(shifts, [4, 6])

    def obs(self, plain):
        return plain * self.obs_scale + self.obs_shift

    def action(self, plain):
        return plain * self.action_scale + self.action_shift

    def plain_action(self, action):
        return (action - self.action_shift) / self.action_scale


class Drifting(gym.Env):
    """Pays for actions near the first two observations, and ends when the third is high."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), float)

    def __init__(self, units, discrete):
        self.units, self.discrete = units, discrete
        box = gym.spaces.Box(*(units.action(side * np.ones(2)) for side in (-1, 1)), dtype=float)
        self.action_space = gym.spaces.Discrete(3) if discrete else box

    def observe(self):
        self.state = np.append(self.np_random.uniform(-1, 1, 3), 0.7)
        return self.units.obs(self.state)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        plain = action - 1 if self.discrete else self.units.plain_action(action)
        reward = -np.abs(plain - self.state[:2]).sum() * self.units.reward
        return self.observe(), reward, self.state[2] > 0.8, False, {}


def random_log(env, rows=200):
    rng, log, (obs, _) = np.random.default_rng(0), [], env.reset(seed=0)
    for _ in range(rows):
        action = rng.integers(3) if env.unwrapped.discrete else env.unwrapped.units.action(rng.uniform(-1, 1, 2))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        log.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = "states", "actions", "rewards", "next_states", "terminations", "truncations"
    return dict(zip(names, map(np.array, zip(*log, strict=True)), strict=True))


def learnt(name, units):
    """What the policy does at fixed observations, in plain units."""
    script, discrete = module(name), name == "bcq_discrete"

    def env():
        return gym.wrappers.TimeLimit(Drifting(units, discrete), 7)

    options = small_options(name, env_id=None, run_dir=None, eval_freq=0, save_freq=0, lr=3e-3)
    if name in OFFLINE:
        summary = script.train(script.Args(**options | {"dataset": None}), data=random_log(env()))
    else:
        summary = script.train(script.Args(**options), env=env)
    torch.manual_seed(0)
    actions = policy(summary["run_dir"])(
        units.obs(np.c_[np.random.default_rng(1).uniform(-1, 1, (200, 3)), [0.7] * 200])
    )
    return actions if discrete else units.plain_action(actions)


@pytest.mark.parametrize("name", SCRIPTS)
def test_other_units_give_the_same_policy(name):
    plain = learnt(name, Units())
    assert plain.std(0).min() > 0.01
    for seed in range(2):
        assert (np.abs(learnt(name, Units(seed)) - plain) < 2e-3).mean() > 0.98  # Rounding can tip a close choice.


@pytest.mark.parametrize("name", ["iql", "dql"])
@pytest.mark.parametrize(
    "rewards, scale",
    [
        (np.resize([-3.0, 3.0], 120), 1 / 3),
        (np.zeros(120), 1),
        (np.full(120, 1000.0), 5 / 1000),
        (np.resize([1000.0, 1000.001], 120), 5 / 1000),
        (7.0 * (np.arange(100_000) == 5), 100 / 7),  # Its deviation alone would make that reward 316.
    ],
    ids=["usual", "zero", "constant", "nearly constant", "very sparse"],
)
def test_the_automatic_reward_scale(name, rewards, scale):
    np.savez("data.npz", **arrays_for(name, rows=len(rewards)) | {"rewards": rewards})
    assert small_run(name, steps=1, env_id=None)["reward_multiplier"] == pytest.approx(scale, rel=1e-4)


@pytest.mark.parametrize(
    "rewards, scale", [([-8.0, 2.0], 1 / 8), ([0.0], 1), ([1000.0], 1 / 1000), ([7.0] + [0] * 119, 1 / 7)]
)
def test_bcq_makes_the_largest_reward_1(rewards, scale):
    np.savez("data.npz", **arrays_for("bcq_discrete") | {"rewards": np.resize(rewards, 120)})
    assert small_run("bcq_discrete", steps=1, env_id=None)["reward_multiplier"] == pytest.approx(scale)


@pytest.mark.parametrize("name", OFFLINE)
@pytest.mark.parametrize("given, scale", [({"reward_scale": 3.0}, 3), ({"reward_shift": 0.0}, 1)])
def test_a_given_scale_or_shift_switches_that_off(name, given, scale):
    assert small_run(name, steps=1, env_id=None, **given)["reward_multiplier"] == scale


@pytest.mark.parametrize("name", ["td3", "ddpg"])
def test_reported_returns_and_values_stay_raw(name):
    def value(factor):
        units = Units()
        units.reward, options = factor, small_options(name, run_dir=str(factor), eval_freq=0)
        summary = module(name).train(module(name).Args(**options), env=lambda: Drifting(units, False))
        q = trained_agent(name, str(factor)).q_value(torch.zeros(1, 4), torch.zeros(1, 2))
        return np.array([summary["eval_return"], summary["episodic_return"], q.item()])

    np.testing.assert_allclose(value(1000.0), 1000 * value(1.0), rtol=1e-3)


@pytest.mark.parametrize(
    "name, cloning, critics",
    [
        ("iql", {"beta": 0.0}, ("value.", "critics.", "target_critics.")),
        ("dql", {"eta": 0.0, "candidates": 1}, ("critics.", "policy.target_critics.")),
        ("bcq_discrete", {"unlikely_action_threshold": 1.0}, ("policy.q.", "target_q.")),
    ],
)
def test_cloning_trains_no_critic_and_reports_no_value(name, cloning, critics):
    summary = small_run(name, env_id=None, **cloning)
    early, late = torch.load("run/checkpoints/step_20.pt")["agent"], checkpoint()["agent"]
    moved = {key for key in late if not torch.equal(early[key], late[key])}
    assert any(key.startswith("policy.") for key in moved) and any(key.startswith(critics) for key in late)
    assert not any(key.startswith(critics) for key in moved)
    assert not {"q_mean", "q_loss"} & set(summary)


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_a_large_observation_that_moves_a_little_is_not_ignored(name):
    """float32 holds it in steps of 0.5."""
    script = module(name)
    env = partial(Toy, observe=lambda t: [8e6 + t - 3], ends_at=7)
    script.train(script.Args(**small_options(name)), env=env)
    assert trained_agent(name).policy.standardize(torch.tensor([8e6 + 3])).item() == pytest.approx(1.5, abs=0.5)
