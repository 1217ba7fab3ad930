"""Push-T and the pen: their scores, and the logs that are made from their public files."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.scores import pen, pen_data, pusht, pusht_data


class Scripted(gym.Env):
    """Its reward and all of its observations are the action."""

    def reset(self, *, seed=None, options=None):
        return np.zeros(45), {}

    def step(self, action):
        return np.full(45, action), action, False, False, {}


def test_a_push_t_episodes_return_is_its_best_reward():
    env = pusht.BestReward(Scripted())
    env.reset()
    assert [env.step(reward)[1] for reward in (0.25, 0.125, 0.75, 0.5)] == [0.25, 0, 0.5, 0]
    env.reset()
    assert env.step(0.5)[1] == 0.5


def test_the_pens_episode_ends_when_it_falls():
    assert [pen.EndsOnDrop(Scripted()).step(height)[2] for height in (0.2, 0.076, 0.074)] == [False, False, True]


def test_a_demonstrations_action_earns_the_next_rows_reward_and_stays_in_its_episode():
    rows, episode = np.arange(7), np.array([0, 0, 0, 1, 1, 2, 2])
    log = pusht_data.transitions(rows, 10 * rows, 100 * rows, episode, kept=np.array([2, 0]))
    assert {name: column.tolist() for name, column in log.items()} == {
        "observations": [0, 1, 5],
        "actions": [0, 10, 50],
        "next_observations": [1, 2, 6],
        "rewards": [100, 200, 600],
        "terminations": [False, False, False],
        "truncations": [False, True, True],
    }


def test_the_experts_action_is_its_networks_mean_with_noise_and_clipped():
    weights = {"in_shift": 1.0, "in_scale": 2.0, "out_scale": 0.5, "out_shift": 0.1, "log_std": np.log(0.2)}
    weights |= {"w0": np.eye(2), "b0": 0.0, "w1": 2 * np.eye(2), "b1": 0.0, "w2": np.eye(2), "b2": -0.5}
    # x is 0.5 and 0, and tanh(2 tanh(0.5)) is 0.727894.
    action = pen_data.expert_action(weights, np.array([2.0, 1.0]), noise=np.array([1.0, -9.0]))
    assert action == pytest.approx([0.5 * (0.727894 - 0.5) + 0.1 + 0.2, -1], abs=1e-5)


@pytest.mark.long
def test_the_push_t_logs_have_the_known_size_and_score(real_data):
    pytest.importorskip("gym_pusht")
    pusht_data.make(Path(), real_data)
    log = np.load("pusht.npz")
    best = np.maximum.reduceat(log["rewards"], np.flatnonzero(np.roll(log["truncations"], 1)))
    assert log["observations"].shape == (25_444, 18) and best.mean() == pytest.approx(0.892, abs=0.001)
    assert np.load("pusht-90.npz")["truncations"].sum() == 90


@pytest.mark.long
def test_the_pens_expert_turns_the_pen(real_data):
    pytest.importorskip("gymnasium_robotics")
    pen_data.make(Path(), real_data, episodes=40)
    log = np.load("pen-expert.npz")
    assert 3_800 < len(log["rewards"]) <= 4_000 and log["rewards"].sum() / 40 > 2_000  # Random actions earn about 100.
