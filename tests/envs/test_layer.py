"""Flat rows, views, masks and chunks."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text

from picture_envs import Counter
from plainrl.envs.chunks import ChunkedEnv
from plainrl.envs.flat import FlatEnv
from plainrl.envs.making import open_env
from plainrl.envs.views import seen_by
from plainrl.errors import TrainingError, UsageError

FLAT = [{"key": "obs"}]


def observing(space, function):
    return FlatEnv(gym.wrappers.TransformObservation(Counter(limit=5), function, space))


def test_members_join_by_name_with_ids_one_hot_and_without_text():
    space = Dict([("z", Box(0, 9, (1,))), ("say", Text(3)), ("id", Discrete(3, start=-1)), ("b", MultiDiscrete([2]))])
    env = observing(space, lambda count: {"z": count + 7, "say": "go", "id": 1, "b": [0]})
    assert env.reset()[0].tolist() == [1, 0, 0, 0, 1, 7]


@pytest.mark.parametrize("keys, row", [(["obs/a", "obs/b"], [0, 1, 10, 20, 11, 21]), (["obs"], [0, 10, 20, 1, 11, 21])])
def test_frames_stack_as_the_run_stacked_them_by_member_or_as_one_flat_row(keys, row):
    space = Dict(a=Box(0, 99, (1,)), b=Box(0, 99, (2,)))
    env = observing(space, lambda count: {"a": count, "b": count + [10, 20]})
    view = seen_by(env, [{"key": key} for key in keys], {"frame_stack": 2}, "it")
    for _ in range(2):  # A new episode forgets the last.
        view.reset()
        assert view.step(0)[0].tolist() == row
        view.step(0)


class Masked(Counter):
    """Allows only the action that the step's parity names, and says so in one place."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        if place == "obs":
            self.observation_space = Dict(count=Counter.observation_space, action_mask=gym.spaces.MultiBinary(2))
        if place == "method":
            self.action_masks = lambda: [self.t % 2 == 0, self.t % 2 == 1]

    def show(self, obs):
        mask = np.eye(2)[self.t % 2]
        return {"count": obs, "action_mask": mask} if self.place == "obs" else obs, {self.place: mask}

    def reset(self, *, seed=None, options=None):
        return self.show(super().reset()[0])

    def step(self, action):
        obs, *outcome, _ = super().step(action)
        obs, info = self.show(obs)
        return obs, *outcome, info


@pytest.mark.parametrize("place", ["action_mask", "legal_action_mask", "obs", "method"])
def test_a_mask_is_found_wherever_the_environment_keeps_it(place):
    settings = {"action_mask": True, "sorted_members": True}
    view = seen_by(FlatEnv(gym.wrappers.TimeLimit(Masked(place), 9)), FLAT, settings, "it")
    assert [view.reset()[0].tolist(), view.step(0)[0].tolist()] == [[0, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    "env_id, options, error, said",
    [
        ("picture_envs:Doors-v0", {"stuck_at": 1}, TrainingError, "allows no action after step 1"),
        ("picture_envs:Doors-v0", {"mask": [1, 1]}, UsageError, "must be 4 values"),
        ("picture_envs:Doors-v0", {"mask": [0, 0, -1e9, 0]}, UsageError, "1 for a legal action"),
        ("CartPole-v1", {}, UsageError, "has no action_mask"),
        ("Pendulum-v1", {}, UsageError, "needs discrete actions"),
    ],
)
def test_a_wrong_mask_is_named(env_id, options, error, said):
    with pytest.raises(error, match=said):
        view = seen_by(open_env(env_id, options), FLAT, {"action_mask": True}, "it")
        view.step(view.reset(seed=0)[0][1:].argmax())


def test_a_chunk_stops_at_the_episodes_end_and_the_history_starts_by_repeating():
    env = ChunkedEnv(FlatEnv(Counter(limit=3)), (3, 1))
    assert env.reset()[0].ravel().tolist() == [0, 0, 0]
    obs, reward, _, truncated, _ = env.step([[0], [0]])
    assert (obs.ravel().tolist(), reward, truncated) == ([0, 1, 2], 2, False)
    obs, reward, _, truncated, _ = env.step([[0], [0]])
    assert (obs.ravel().tolist(), reward, truncated, env.episode_length) == ([1, 2, 3], 1, True, 3)


@pytest.mark.parametrize(
    "result, error, said",
    [
        (lambda: 1 / 0, TrainingError, r"step failed \(ZeroDivisionError.*test_layer.py"),
        (lambda: ([0], 1.0, False, {}), UsageError, "five values"),
        (lambda: ([0], np.nan, False, False, {}), TrainingError, "reward is not finite on step 1"),
        (lambda: ([np.inf], 0.0, False, False, {}), TrainingError, "observation is not finite"),
    ],
)
def test_a_wrong_step_is_named(result, error, said):
    env = FlatEnv(Counter())
    env.reset()
    env.env.step = lambda _: result()
    with pytest.raises(error, match=said):
        env.step(0)


def test_a_nan_action_is_never_sent():
    env = open_env("Pendulum-v1")
    state = env.unwrapped.state.copy()
    with pytest.raises(TrainingError, match="nan"):
        env.step([np.nan])
    assert (env.unwrapped.state == state).all()


@pytest.mark.parametrize(
    "env_id, options, said",
    [
        ("Nothing-v0", {}, "cannot make Nothing-v0"),
        ("absent:Arm-v0", {}, "No module named 'absent'"),
        ("Pendulum-v1", {"mass": 1}, "--env-kwargs"),
    ],
)
def test_what_cannot_be_made_is_named(env_id, options, said):
    with pytest.raises(UsageError, match=said):
        open_env(env_id, options)
