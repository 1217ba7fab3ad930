"""Lost steps, missing values, clocks under any name, and costs."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers.converting import assert_same, command, ends, real_data, refusal, run
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.motions import point
from tests.helpers.recordings import episode_ids, frame, npz, save

POINT = point()
STEP = np.arange(800) % 20


def csv(table):
    return save(table, Path("log.csv"))


def counting(rows=60):
    """The observation tells the row."""
    row = np.arange(rows)
    return pd.DataFrame({"obs": 1.0 * row, "action": np.sin(row), "reward": np.cos(row)})


def pairs(found):
    return list(zip(found["observations"][:, 0].tolist(), found["next_observations"][:, 0].tolist(), strict=True))


def steps_from(*spans):
    return [(row, row + 1) for first, last in spans for row in range(first, last)]


def test_newest_first_with_a_clock_under_another_name():
    path = csv(frame(POINT).assign(episode=episode_ids(POINT), elapsed_ms=50 * np.arange(800))[::-1])
    assert re.search("elapsed_ms goes back.*--sort", refusal(path))
    assert sorted(pairs(run(path, sort=True))) == sorted(pairs(run(npz(trimmed(POINT)))))


def test_blank_lines_between_episodes():
    lines = frame(POINT).to_csv(index=False).splitlines(keepends=True)
    Path("log.csv").write_text("".join(line + "\n" * (at % 20 == 0) for at, line in enumerate(lines)))
    assert "--split-on-empty-rows" in refusal(Path("log.csv"))
    assert_same(run(Path("log.csv"), split_on_empty_rows=True), trimmed(POINT), 1e-6)


def test_blank_lines_that_a_clock_explains():
    lines = counting().assign(step=np.arange(60) % 10).to_csv(index=False).splitlines(keepends=True)
    Path("log.csv").write_text("".join(line + "\n" * (at % 10 == 0 or at == 3) for at, line in enumerate(lines)))
    assert pairs(run(Path("log.csv"))) == steps_from(*((first, first + 9) for first in range(0, 60, 10)))


@pytest.mark.parametrize("flags, terminals", [({}, 0), ({"time_limit": 20}, 0), ({"episode_ends": "terminal"}, 40)])
def test_skipped_steps_are_cut_and_never_terminals(flags, terminals):
    table = counting(800).assign(episode=episode_ids(POINT), step=STEP)
    found = run(csv(table[(STEP < 5) | (STEP >= 10)]), **flags)
    assert (found["next_observations"] - found["observations"] == 1)[~found["terminations"]].all()
    assert (len(found["rewards"]), ends(found).sum(), found["terminations"].sum()) == (520 + terminals, 80, terminals)


@pytest.mark.parametrize("name", ["Date", "Zeitpunkt"])
def test_dates_are_a_clock_under_any_name(name):
    days = ["3/14/2024", "3/20/2024", "9/25/2024"]
    table = counting().assign(**{name: [f"{day} 8:{minute:02}" for day in days for minute in range(20)]})
    assert pairs(run(csv(table))) == steps_from((0, 19), (20, 39), (40, 59))


def test_a_column_that_ticks_evenly_is_a_clock_but_a_running_total_is_not():
    ticks = 5 * np.arange(60) + 10 * (np.arange(60) >= 30)
    assert pairs(run(csv(counting().assign(n=ticks)))) == steps_from((0, 29), (30, 59))
    others = {"total_reward": ticks, "solve_time": np.random.default_rng(0).random(60)}
    assert pairs(run(csv(counting().assign(**others)))) == steps_from((0, 59))


def test_an_uneven_clock_is_asked_about():
    path = csv(counting(200).assign(time=np.random.default_rng(0).exponential(size=200).cumsum()))
    assert "--max-gap" in refusal(path)
    assert len(run(path, max_gap=100)["rewards"]) == 199


def test_a_building_systems_spellings():
    """The clocks go back an hour in these rows, and no step is lost."""
    times = pd.date_range("2024-11-03 05:00", periods=60, freq="15min", tz="UTC").tz_convert("America/Chicago")
    table = counting().assign(Timestamp=times.strftime("%d-%b-%y %I:%M:%S %p %Z"), obs_pump=["ON", "OFF"] * 30)
    path = csv(table.assign(obs_outside=np.where(table.index % 4, np.nan, table.index)).drop(40))
    assert re.search(
        r"row 3, column obs_outside.*in all: 45\).*--holes cut.*--holes hold", refusal(path, obs=("obs*",))
    )
    found = run(path, obs=("obs*",), holes="hold")
    assert pairs(found) == steps_from((0, 39), (44, 59))  # Nothing is held across the lost row.
    row, pump, outside = found["observations"].T
    assert (pump == 1 - row % 2).all() and (outside == row // 4 * 4).all()


@pytest.mark.parametrize("write", [csv, lambda table: npz(dict(table.items()))])
def test_holes_and_sentinels(write):
    table = counting()
    table.loc[10, "obs"] = np.nan
    table.loc[30, "obs"] = -999
    path = write(table)
    assert re.search("is -999.*--missing -999", refusal(path, holes="cut"))
    assert "in all: 2)" in refusal(path, missing=(-999,))
    assert not command(path, "out.npz", "--missing", "-999", "--holes", "cut")
    assert pairs(np.load("out.npz")) == steps_from((0, 9), (11, 29), (31, 59))
    held = run(path, missing=(-999,), holes="hold")["observations"][:, 0]
    assert len(held) == 59 and held[[10, 30]].tolist() == [9, 29]
    assert run(path, holes="hold", trust_rows=True)["observations"].min() == -999


def test_a_value_like_a_sentinel_among_its_neighbours_is_a_value():
    assert run(csv(counting().assign(obs=np.arange(940, 1000))))["next_observations"].max() == 999


def test_nothing_is_held_from_another_episode():
    table = counting().assign(done=np.arange(60) == 29)
    table.loc[[30, 31], "obs"] = np.nan
    found = run(csv(table), holes="hold")
    assert found["observations"][:, 0].tolist() == [*range(30), *range(32, 59)] and found["terminations"].sum() == 1


def test_a_lidar_without_an_echo():
    path = csv(counting().assign(obs=[1.5, np.inf, 2] * 20))
    assert re.search("row 3, column obs.*--infinity", refusal(path))
    assert run(path, infinity=4)["observations"][:3, 0].tolist() == [1.5, 4, 2]
    assert not command(path, "out.npz", "--missing", "inf", "--holes", "hold")
    assert np.load("out.npz")["observations"][:3, 0].tolist() == [1.5, 1.5, 2]


def test_a_closing_row_with_a_score_and_no_action():
    table = counting(21)
    table.loc[20, "action"] = np.nan
    assert pairs(run(csv(table))) == steps_from((0, 20))
    table.loc[20, "reward"] = 100
    assert "row 22 of log.csv has no action but an unusual reward" in refusal(csv(table))


@pytest.mark.parametrize("first", ["0,0,0.5", "0.1,0.2,0.5", "2024-01-31 12:00,0.2,0.5"])
def test_a_table_without_a_header(first):
    Path("log.csv").write_text(f"{first}\n" + "0.3,0.4,0.6\n" * 5)
    assert "has no header" in refusal(Path("log.csv"))
    assert "has no header" in refusal(Path("log.csv"), obs=("0",), action=("0.5",), reward="none")


@pytest.mark.parametrize("name", ["cost", "EnergyCost", "tracking_error", "Loss (kW)"])
@pytest.mark.parametrize("write", [csv, lambda table: npz(dict(table.items()))])
def test_a_cost_is_minimised(name, write):
    path = write(counting().rename(columns={"reward": name}))
    assert "--cost" in refusal(path) and f"--cost {name}" in refusal(path, reward=name)
    np.testing.assert_allclose(run(path, cost=name)["rewards"], -np.cos(range(59)), atol=1e-6)
    assert "give one of them" in refusal(path, cost=name, reward="none")


def test_a_plants_outages_are_cut_offs_whatever_their_length():
    table = counting(500).assign(timestamp=pd.date_range("2025-01-01", periods=500, freq="15min"))
    found = run(csv(table.drop([50, 100, 101, *range(150, 190), 250, *range(300, 400)])))
    assert pairs(found) == steps_from((0, 49), (51, 99), (102, 149), (190, 249), (251, 299), (400, 499))
    assert not found["terminations"].any()


def test_a_real_boiler(tmp_path):
    found = run(real_data("boiler-trend"), tmp_path, obs=("*HW*", "*Status*"), action=("*FireRate*",), reward="none")
    assert found["observations"].shape == (2975, 6) and ends(found).sum() == 1


HOURS = pd.date_range("2024-02-01", periods=120, freq="h")


@pytest.mark.parametrize(
    "clocks", [{"Date/Time": HOURS}, {"Date": HOURS.strftime("%d/%m/%Y"), "Time": HOURS.strftime("%H:%M")}]
)
def test_a_lost_day_shows_beside_a_row_counter_and_with_the_date_in_its_own_column(clocks):
    table = counting(120).assign(**clocks).drop(index=range(30, 54))
    table.insert(0, "No.", range(len(table)))
    assert pairs(run(csv(table))) == steps_from((0, 29), (54, 119))


def test_exports_that_overlap_give_no_step_from_a_row_to_itself():
    table = counting(120).assign(time=HOURS)
    found = pairs(run(csv(pd.concat([table[:60], table[55:]])), sort=True))
    assert len(found) > 100 and all(later == row + 1 for row, later in found)
