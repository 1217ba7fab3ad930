"""Signals that each have their own rate: a table for each, or a ROS bag."""

import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers.bags import robot, write_bag
from tests.helpers.converting import command, ends, plainrl, real_data, refusal, run
from tests.helpers.support import TINY, checkpoint, flags

JOIN = {"obs": ("speed",), "action": ("command",), "reward": "none", "rate": 10}
SENSED = np.arange(200) / 20


def folder(clock="Time", spell=lambda times: times, **signals):
    """A table for each signal, whose value is its time."""
    Path("points").mkdir(exist_ok=True)
    for name, times in ({"speed": SENSED, "command": SENSED[::4]} | signals).items():
        table = pd.DataFrame({clock: spell(times), "value": times, "frame": "base"})
        table.to_csv(f"points/{name}.csv", index=False)
    return Path("points")


@pytest.mark.parametrize(
    "clock, spell",
    [
        ("Time", lambda times: times),
        ("Time (ms)", lambda times: 1000 * times),
        ("%time", lambda times: np.int64(1e9 * times) + 1_700_000_000 * 10**9),
        ("Zeit", lambda times: pd.Timestamp("2024-02-05") + pd.to_timedelta(times, "s")),
    ],
)
def test_tables_are_joined_by_time(clock, spell):
    found = run(folder(clock, spell), **JOIN)
    assert (found["obs_names"].tolist(), found["action_names"].tolist()) == (["speed.value"], ["command.value"])
    np.testing.assert_allclose(found["observations"][:, 0], np.arange(99) / 10, atol=1e-6)
    np.testing.assert_allclose(found["actions"][:, 0], np.arange(99) // 2 / 5, atol=1e-6)


def test_without_a_rate_the_message_names_it():
    assert "--rate" in refusal(folder(), obs=("speed",), action=("command",), reward="none")


def test_no_observation_comes_from_the_future_and_a_late_command_starts_the_log():
    found = run(folder(speed=np.arange(10) + 0.03, command=np.array([2.0, 7.0])), **JOIN)
    moments = 2 + np.arange(len(found["actions"])) / 10
    age = moments - found["observations"][:, 0]
    assert age.min() > 0 and age.max() < 1
    assert (found["actions"].ravel() == np.where(moments < 6.99, 2, 7)).all()


def test_jitter_neither_repeats_a_reading_nor_shifts_the_commands():
    jitter = np.random.default_rng(0).uniform(0, 0.01, (2, 100))
    times = np.arange(100) / 10
    found = run(folder(speed=times + jitter[0], command=times + jitter[1]), **JOIN)
    for name in "observations", "actions":
        np.testing.assert_allclose(found[name][:, 0], times[: len(found[name])], atol=0.011)


@pytest.mark.parametrize("rate, lost", [(10, range(100, 140)), (20, [100])])
def test_a_stale_sensor_ends_the_episode(rate, lost):
    source = folder(speed=np.delete(SENSED, lost))
    found = run(source, **JOIN | {"rate": rate})
    assert ends(found).sum() == 2 and not found["terminations"].any()
    change = found["next_observations"] - found["observations"]
    assert change.min() > 0.04 and change.max() < 1 / rate + 1e-5
    assert ends(run(source, **JOIN | {"rate": rate}, max_gap=5)).sum() == 1


def test_a_plant_every_quarter_of_an_hour_with_a_cost():
    quarters = 900.0 * np.arange(40)
    start = pd.Timestamp("2024-02-05")
    times = {"speed": quarters, "command": quarters[::4], "bill": quarters}
    source = folder("When", lambda each: (start + pd.to_timedelta(each, "s")).strftime("%d-%b-%y %H:%M CET"), **times)
    words = "--obs speed.value --action command --cost bill --every 15min"
    assert not command(source, "out.npz", *words.split())
    found = np.load("out.npz")
    assert found["observations"][:, 0].tolist() == (-found["rewards"]).tolist() == quarters[:-1].tolist()


@pytest.mark.parametrize(
    "signals, change, cause",
    [
        ({}, {"obs": ()}, "needs --obs"),
        ({}, {"obs": ("sped",)}, "match --obs sped.*speed"),
        ({}, {"reward": None}, "--reward none"),
        ({}, {"action": ("speed",)}, "both match"),
        ({}, {"rate": None, "every": "15"}, "such as 15min"),
        ({}, {"rate": 0.01}, "less than a step"),
        ({}, {"done": "speed"}, "--done does not apply"),
        ({"command": SENSED + 1e9}, {}, "same clock"),
        ({"speed": 1000 * SENSED}, {}, "not in seconds"),
        ({"speed": SENSED[::-1]}, {}, "row 3, column Time .*--sort"),
    ],
)
def test_what_cannot_be_joined_is_named(signals, change, cause):
    assert re.search(cause, refusal(folder(**signals), **JOIN | change))


def test_a_hole_in_a_signal():
    path = folder() / "speed.csv"
    path.write_text(path.read_text().replace("5.0,5.0,", "5.0,,"))
    assert "--holes" in refusal(path.parent, **JOIN)
    assert ends(run(path.parent, **JOIN, holes="cut")).sum() == 2


def test_text_is_listed_as_unused_but_numbers_that_cannot_be_read_are_refused(capsys):
    run(folder(), **JOIN)
    assert "Not used: command.frame, speed.frame" in capsys.readouterr().out
    path = Path("points/speed.csv")
    path.write_text(path.read_text().replace("base", '"1,200.5"'))
    assert "thousands" in refusal(path.parent, **JOIN)


def test_clocks_with_and_without_a_zone_are_not_mixed():
    source = folder("Time", lambda times: pd.Timestamp("2024-02-05") + pd.to_timedelta(times, "s"))
    path = source / "speed.csv"
    path.write_text(re.sub(r"(\.\d{3}),", r"\1Z,", path.read_text()))
    assert "time zone" in refusal(source, **JOIN)


QUARTERS = pd.date_range("2024-02-01", periods=300, freq="15min")
PLANT = {"obs": ("speed", "other"), "action": ("command",), "reward": "none", "every": "15min"}


def plant(usual=lambda times: {"time": times}, other=None, rows=slice(None)):
    """Each value is its row's number. The signal `other` has only some rows, and may write its times otherwise."""
    Path("points").mkdir(exist_ok=True)
    for name, spell, kept in (
        ("speed", usual, slice(None)),
        ("command", usual, slice(None)),
        ("other", other or usual, rows),
    ):
        value = np.arange(300.0) if name != "command" else np.sin(np.arange(300.0) ** 2)
        pd.DataFrame(spell(QUARTERS) | {"value": value}).iloc[kept].to_csv(f"points/{name}.csv", index=False)
    return Path("points")


def in_zone(suffix, hours):
    return lambda times: {"time": (times + pd.Timedelta(hours=hours)).strftime(f"%Y-%m-%d %H:%M:%S{suffix}")}


@pytest.mark.parametrize(
    "suffix, hours", [("+00:00", 0), ("-05:00", -5), (" GMT+2", 2), (" UTC+05:30", 5.5), (" GMT-0300", -3), (" CET", 1)]
)
def test_zones_are_brought_to_one_clock(suffix, hours):
    obs = run(plant(in_zone("Z", 0), in_zone(suffix, hours)), **PLANT)["observations"]
    assert len(obs) == 299 and (obs[:, 0] == obs[:, 1]).all()


@pytest.mark.parametrize("usual, other, said", [("", "-05:00", "local times"), ("Z", " IST", "unknown zone IST")])
def test_clocks_that_cannot_be_compared_are_refused(usual, other, said):
    assert said in refusal(plant(in_zone(usual, 0), in_zone(other, 0)), **PLANT)


@pytest.mark.parametrize(
    "spell",
    [
        lambda times: {"Date": times.strftime("%Y-%m-%d"), "Time": times.strftime("%H:%M")},
        lambda times: {"time_minutes": 15 * np.arange(300)},
    ],
)
def test_a_signal_that_starts_a_day_later(spell):
    obs = run(plant(spell, rows=slice(96, None)), **PLANT)["observations"]
    assert len(obs) == 203 and (obs[:, 0] == obs[:, 1]).all()


def test_a_sensor_that_loses_many_readings_is_not_held():
    found = run(plant(rows=np.arange(300) % 5 != 3), **PLANT)
    assert (found["observations"] == found["next_observations"] - 1).all()


def test_a_steady_sensor_that_reports_just_after_the_step_is_read_in_the_next():
    def late(times):
        return {"time": times - pd.Timedelta("12min")}

    obs = run(plant(other=late), **PLANT)["observations"]
    assert (obs[:, 0] == obs[:, 1]).all()


def test_sorting_does_not_mix_the_two_hours_of_a_clock_that_is_set_back():
    def set_back(times):
        return {"time": times - pd.to_timedelta(1 * (np.arange(300) >= 100), "h")}

    assert "set back" in refusal(plant(set_back), **PLANT, sort=True)


BAG = {"obs": ("/joint_states", "/point"), "action": ("/cmd_vel.linear.x", "/cmd_vel.angular"), "reward": "none"}


@pytest.mark.parametrize("kind", ["ros1", "sqlite3", "mcap"])
def test_a_bag(kind):
    found = run(write_bag(kind, robot), **BAG, rate=10)
    joints = [f"/joint_states.position.{joint}" for joint in ("claw", "elbow", "wrist")]
    assert found["obs_names"].tolist() == [*joints, *(f"/point.point.{axis}" for axis in "xyz")]
    times = np.arange(39) / 10
    np.testing.assert_allclose(found["observations"], [[1, t, -t, 1, 2, 3] for t in times], atol=1e-6)
    np.testing.assert_allclose(found["actions"], [[row // 5 / 2, 0, 0, 0.5] for row in range(39)])


def test_a_bag_lists_its_topics_and_names_what_is_missing(capsys, monkeypatch):
    bag = write_bag("mcap", robot)
    assert "--obs and --action" in refusal(bag)
    assert "/cmd_vel: geometry_msgs/msg/Twist, 8 messages, 2.01 a second" in capsys.readouterr().out
    assert "--rate" in refusal(bag, **BAG)
    assert "no numbers" in refusal(bag, **BAG | {"obs": ("/camera",)}, rate=10)
    monkeypatch.setitem(sys.modules, "rosbags.highlevel", None)
    assert "pip install rosbags" in refusal(bag)


def test_an_older_bag_that_does_not_define_its_types():
    bag = write_bag("sqlite3", robot)
    with closing(sqlite3.connect(bag / "robot.db3")) as database, database:
        database.execute("delete from message_definitions")
    assert len(run(bag, **BAG, rate=10)["actions"]) == 39


@pytest.mark.parametrize("kind, name", [("ros1", "robot.bag"), ("mcap", "robot/robot.mcap")])
def test_a_bag_that_is_cut_off(kind, name):
    bag = write_bag(kind, robot)
    Path(name).write_bytes(Path(name).read_bytes()[:20_000])
    assert "cut off" in refusal(bag, **BAG, rate=10)


def test_a_folder_of_bags_has_an_episode_for_each():
    Path("bags").mkdir()
    for name in "monday.bag", "tuesday.bag":
        write_bag("ros1", robot).rename(f"bags/{name}")
    assert ends(run(Path("bags"), **BAG, rate=10)).sum() == 2


@pytest.mark.parametrize(
    "name, words, transitions",
    [
        ("turtlesim-mcap/subset", "--obs /turtle1/pose --action /turtle1/cmd_vel --rate 10", 196),
        ("catvehicle-topics/topics", "--obs catvehicle-vel *dist --action *cmd_vel.linear.x --rate 10", 525),
        ("boiler-trend/boiler.csv", "--obs *HW* *Flow* *Status* --action *FireRate*", 2975),
    ],
)
def test_real_recordings_train_in_two_commands(name, words, transitions, without_export):
    assert not command(real_data(name), "data.npz", *words.split(), "--reward", "none")
    assert not plainrl("iql", "--dataset", "data.npz", *flags(TINY | {"steps": 2, "run_dir": "run"}))
    assert len(np.load("data.npz")["actions"]) == transitions and checkpoint()["step"] == 2
