"""Environments with odd habits either train as a tidy one does, or are refused with their own cause and remedy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Space, Tuple

from tests.helpers.support import SCRIPTS, SMALL, module, random_arrays, same_weights, small_options
from toy_envs import UNIT, Target, Toy


class Bytes(Target):
    """Gives floats, in a space that declares bytes."""

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space = Box(0, 255, (1,), np.uint8)


class Late(Target):
    """Learns its true space at the first reset."""

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space = Box(0, 1, (9,))

    def reset(self, **options):
        self.observation_space = Box(-1, 1, (1,))
        return super().reset(**options)


class Tensors(Target):
    """Gives everything as torch tensors with a batch of one."""

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space = Box(-1, 1, (1, 1))

    def observe(self):
        return torch.from_numpy(super().observe()[None])

    def step(self, action):
        obs, reward, _, _, _ = super().step(action)
        never = torch.tensor([False])
        return obs, torch.tensor([reward], dtype=torch.float64), never, never, {"success": ~never}


class Thrifty(Target):
    """Writes each observation into the same array, and scribbles on the action."""

    def __init__(self, **options):
        super().__init__(**options)
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[:] = super().observe()
        return self.array

    def step(self, action):
        result = super().step(action)
        action *= -50
        return result


class NoSeed(Target):
    def reset(self):
        return super().reset()


class MaskMethod(Target):
    """Tells the legal actions through a method, as sb3-contrib's environments do."""

    def action_masks(self):
        return np.array([True, False])


class Sentence(Space):
    """A space of its own kind, as MiniGrid's mission is."""


def train_in(name, env, run_dir="run", **changes):
    script, given = module(name), {}
    if "dataset" in SMALL[name]:
        given["data"] = random_arrays(obs_dim=1, discrete="bcq" in name)
        changes["dataset"] = None
    options = small_options(name, **{"steps": 12, "env_id": None, "run_dir": run_dir} | changes)
    return script.train(script.Args(**options), env=lambda: gym.wrappers.TimeLimit(env(), 5), **given)


@pytest.mark.parametrize("name", [*SCRIPTS, "ppo_pixels"])
def test_odd_habits_change_neither_the_weights_nor_the_score(name):
    discrete = "bcq" in name
    tidy = train_in(name, lambda: Target(discrete=discrete), "tidy")
    for habit in Bytes, Late, Tensors, Thrifty:
        summary = train_in(name, lambda habit=habit: habit(discrete=discrete), habit.__name__)
        assert same_weights(habit.__name__, "tidy") and summary["eval_return"] == tidy["eval_return"], habit
        assert summary.get("eval_success") == (1 if habit is Tensors else None)


MULTI = MultiDiscrete([3, 2])
INTEGERS = Box(-1, 1, (1,), np.int64)
HYBRID = Tuple([UNIT, Discrete(2)])


@pytest.mark.parametrize(
    "names, actions, said",
    [
        ("td3 ddpg sac", MULTI, "MultiDiscrete.*use ppo.py"),
        ("td3 ddpg sac ppo ppo_pixels", INTEGERS, "int64.*declare them as Discrete or floats"),
        ("td3 ddpg sac ppo ppo_pixels", HYBRID, "Tuple.*make them one Box in make_env"),
        *(("iql dql", each, "make them a Box of floats in make_env") for each in (MULTI, INTEGERS, HYBRID)),
        *(("bcq_discrete", each, "make them one Discrete in make_env") for each in (MULTI, INTEGERS, HYBRID)),
    ],
)
def test_actions_that_a_script_cannot_take_get_their_own_remedy(names, actions, said):
    for name in names.split():
        with pytest.raises(module(name).UsageError, match=f"^the actions are .*{said}") as refusal:
            train_in(name, lambda: Toy(actions))
        assert "--single-env" not in str(refusal.value)


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("member", [Sequence(UNIT), Sentence()], ids=["a sequence", "a space of its own"])
def test_an_observation_without_a_fixed_size_gets_its_own_remedy(name, member):
    actions = Discrete(2) if "bcq" in name else UNIT
    with pytest.raises(module(name).UsageError, match="goals.*no fixed size; filter or pad it in make_env.$"):
        train_in(name, lambda: Toy(actions, space=Dict(x=UNIT, goals=member)))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_reset_without_a_seed_gets_its_own_remedy(name):
    with pytest.raises(module(name).UsageError, match="unexpected keyword.*its reset must take a seed.$"):
        train_in(name, NoSeed)


@pytest.mark.parametrize("name", ["ppo", "ppo_pixels", "bcq_discrete"])
def test_a_mask_in_a_method_is_sent_to_the_package(name):
    with pytest.raises(module(name).UsageError, match=r"no action_mask.*`plainrl`, which also asks action_masks\(\)"):
        train_in(name, lambda: MaskMethod(discrete=True), action_mask=True)


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_an_action_whose_limits_are_equal_stays_at_them(name):
    """The environment checks each action against its space."""
    locked = Box(np.float32([-1, 0.5]), np.float32([1, 0.5]))
    assert train_in(name, lambda: Toy(locked, pay=lambda action: action[1]))["eval_return"] == 2.5
