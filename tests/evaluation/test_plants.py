"""Logs without terminals, on which policies are played in a learnt simulator."""

import numpy as np
import pytest
import torch

from benchmarks.studies import reactor
from benchmarks.studies.rollouts import roll_out
from benchmarks.studies.verdict_tasks import REPORTED, record
from tests.helpers.evaluating import always, as_arrays, covers, judge, verdicts


def room(steps=2000, ids=False, inertia=0.8, sensor_noise=0.0, length=None, lost=()):
    """A room that settles at the heater's power, plus a tenth of the weather. It pays its temperature.

    The power is held for 5 steps at a time, and has a mean of 0. With ids it is 2 id - 1. Given a
    length, the room starts again at 3 degrees after so many steps.
    """
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=steps) if ids else rng.uniform(-1, 1, steps)
    actions = actions[np.arange(steps) // 5]
    state = np.zeros(2)
    rows = []
    for step, action in enumerate(actions):
        if step == 0 or (length and step % length == 0):
            state[0] = 3 if length else 0
            obs = state.copy()
        inside, weather = state
        power = 2 * action - 1 if ids else action
        state[0] += (1 - inertia) * (power + 0.1 * weather - inside)
        state[1] = rng.normal(0.95 * weather, 0.3)
        next_obs = rng.normal(state, [sensor_noise, 0])
        cut = step + 1 in lost or bool(length and (step + 1) % length == 0)
        if step not in lost:
            rows.append((obs, [action], inside, next_obs, False, cut))
        obs = next_obs
    return as_arrays(rows) | {"obs_names": np.array(["inside", "weather"]), "action_names": np.array(["power"])}


def from_weather(log):
    return 0.1 * log["observations"][:, 1].mean()


def test_one_recording_gives_each_policys_mean_reward_and_says_why_it_cannot_tell():
    log = room()
    rows, own = judge(log, always(0.4), always(-0.4), always(log["actions"].mean()), always(3.0))
    warm, cold, same, far = rows
    assert verdicts(rows) == ["better", "worse", "unknown", "unknown"]
    assert own["value"] == pytest.approx(log["rewards"].mean(), abs=1e-6)
    assert [warm["value"], cold["value"]] == pytest.approx(from_weather(log) + np.array([0.4, -0.4]), abs=0.03)
    assert covers(warm, 0.4) and covers(cold, -0.4) and covers(own, 0)
    assert [row["rank"] for row in rows] == [1, 2, None, None]
    assert "within the error" in same["reason"] and "leaves the log in 100% of its steps" in far["reason"]
    for row in same, far:
        assert (row["value"], row["value_interval"], row["gain_interval"], row["values"]) == (None, None, None, [])

    assert warm["actions"]["power"] == {"mean": pytest.approx(0.4), "range": pytest.approx([0.4, 0.4])}
    assert warm["observations"]["inside"]["mean"] == pytest.approx(warm["value"], abs=0.01)
    assert own["actions"]["power"]["range"] == pytest.approx([-0.98, 0.98], abs=0.02)
    assert "actions" in same and "actions" not in far
    assert own["uninfluenced"] == ["weather"]
    assert warm["observations"]["weather"]["range"] == pytest.approx(own["observations"]["weather"]["range"], abs=0.02)


def test_a_clock_that_the_actions_follow_is_not_taken_to_follow_them():
    log = room(4000)
    hour = np.arange(4001) % 48 / 2
    price = 1.0 + ((hour >= 7) & (hour < 19))
    log["actions"] += 2 * price[:-1, None]
    log["observations"] = np.column_stack([log["observations"], hour[:-1], price[:-1]])
    log["next_observations"] = np.column_stack([log["next_observations"], hour[1:], price[1:]])
    _, own = judge(log | {"obs_names": np.array(["inside", "weather", "hour", "price"])}, steps=200)
    assert own["uninfluenced"] == ["weather", "hour", "price"]


def test_ids_are_played_too():
    log = room(ids=True)
    rows, _ = judge(log, always(1), always(0), always(2), discrete=True)
    assert verdicts(rows) == ["better", "worse", "unknown"]
    assert [row["value"] for row in rows[:2]] == pytest.approx(from_weather(log) + np.array([0.975, -0.975]), abs=0.04)


def test_a_chunk_is_carried_out_whole_and_a_history_has_its_newest_step_last():
    seen = []

    def chunks(history):
        seen.append(history)
        return torch.tensor([0.9, 0.6, -0.3]).expand(len(history), 3)

    log = room()
    (row,), _ = judge(log, chunks, act_steps=3, obs_shape=(2, 2))
    assert row["value"] == pytest.approx(0.4 + from_weather(log), abs=0.03)
    assert row["actions"]["power"]["range"] == pytest.approx([-0.3, 0.9])
    weather = log["observations"][:, 1]
    assert seen[0][0, :, 1].tolist() == pytest.approx(weather[[0, 0]])
    assert seen[1][0, :, 1].tolist() == pytest.approx(weather[[2, 3]])


def test_episodes_are_played_from_their_starts():
    log = room(length=10)
    (row,), own = judge(log, always(0.5))
    left_of_start = (1 - 0.8**10) / (1 - 0.8) / 10
    settled = (1 - left_of_start) * (0.5 + from_weather(log))
    assert row["value"] == pytest.approx(3 * left_of_start + settled, abs=0.03)
    assert own["trial"] == {"episodes": 100, "time_limit": 10, "return": pytest.approx(10 * own["value"])}


def test_a_recording_with_gaps_is_played_through_them():
    log = room(lost=range(10, 2000, 10))
    (row,), _ = judge(log, always(0.5))
    assert row["value"] == pytest.approx(0.5 + from_weather(log), abs=0.05)  # Starting again at each gives 0.26.


def test_a_noisy_sensor_does_not_hide_what_a_slow_plant_remembers():
    log = room(4000, inertia=0.95, sensor_noise=0.05)
    (row,), _ = judge(log, always(0.25))
    truth = 0.25 * (1 - 20 / 400) + from_weather(log)  # Each stretch of 400 takes 20 steps to settle.
    assert row["value"] == pytest.approx(truth, abs=0.03)


def test_a_worse_policy_near_the_edge_of_the_log_is_not_called_better():
    """The reactor's flow multiplies its concentration, which a network alone gets wrong there."""

    def low_flow(obs):
        return torch.from_numpy(reactor.recipe(obs, temperature=72, flow=0.3))

    task = REPORTED["reactor"]
    log = record(task, task.logs["operator"], 100)
    truth = roll_out(task.system(1, 100), low_flow, len(log["rewards"])).reward.mean()  # With the log's weather.
    (row,), own = judge(log, low_flow, steps=1000)
    assert truth < own["value"] and row["off_log"] < 0.01
    assert row["verdict"] != "better"


def test_a_policy_that_takes_the_plant_where_it_never_was_gets_no_verdict():
    (row,), _ = judge(room(inertia=0.98), always(0.8))  # The log never keeps that power up for long.
    assert row["verdict"] == "unknown" and "taking inside out of its logged range" in row["reason"]


def test_a_delay_that_the_simulator_cannot_follow_gives_no_verdict():
    """The heater takes 60 steps to act, which is more than the simulator remembers."""
    rng = np.random.default_rng(0)
    power = np.repeat(rng.uniform(-1, 1, 80), 50)
    arriving = np.roll(power, 60)
    inside = np.convolve(arriving, 0.05 * 0.95 ** np.arange(200))[: len(power), None]
    log = {"obs": inside[:-1], "next_obs": inside[1:], "actions": power[1:], "rewards": inside[1:, 0] - power[1:] / 2}
    rows, _ = judge(log, always(0.3), always(-0.3))  # The first is better, and the first steps say the opposite.
    assert verdicts(rows) == ["unknown", "unknown"] and "later than the 32 steps" in rows[0]["reason"]
    assert "actions" not in rows[0]


def test_a_simulator_that_fails_its_replay_gives_no_verdict():
    """Only feedback keeps this pendulum up, so it falls when the logged actions are replayed."""
    task = REPORTED["Pendulum"]
    log = record(task, task.logs["controller"]._replace(episodes=20), 0)
    (row,), _ = judge(log, always(0.0), steps=200)
    assert row["verdict"] == "unknown" and "wrong in a replay of rows that it never saw" in row["reason"]


@pytest.mark.parametrize("luck", [-0.8, 0.8])
def test_one_long_recordings_lucky_start_does_not_decide(luck):
    """The reward is the action, which averages 0, so a policy that always gives 0 is the log's equal."""
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(801, 1))
    actions = rng.uniform(-1, 1, (800, 1))
    actions[:2] = luck
    (row,), own = judge({"obs": obs[:-1], "next_obs": obs[1:], "actions": actions, "rewards": actions}, always(0.0))
    assert row["verdict"] == "unknown" and covers(own, 0.0)


def test_a_log_that_no_simulator_can_judge_by_says_so():
    (row,), own = judge(room(199), always(0.5))
    assert own is None and "fewer than 200 rows" in row["reason"]
    (row,), own = judge(room(300) | {"rewards": np.ones(300)}, always(0.5))  # As where a pole never fell.
    assert own is None and "every logged reward is 1" in row["reason"]
