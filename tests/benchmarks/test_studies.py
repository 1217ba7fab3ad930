import numpy as np
import pytest
import torch

from benchmarks.studies import building, franka, reaching, verdicts
from benchmarks.studies.rollouts import roll_out
from benchmarks.studies.verdict_tasks import REPORTED, record


def test_the_tally_of_verdicts_counts_each_kind_of_mistake():
    found = [
        verdicts.Case("", "better", -0.05, True, 1, 2, False),
        verdicts.Case("", "worse", -0.5, True, 2, 1, True),
        verdicts.Case("", "unknown", -0.5, True, 0, None, False),
        verdicts.Case("", "unknown", -0.5, False, 0, None, False),
        verdicts.Case("", "worse", 0.05, True, 3, 3, True),
        verdicts.Case("", "better", 0.2, False, 4, 4, True),
        verdicts.Case("", "better", 0.3, True, 5, 5, True),
        verdicts.Case("", "unknown", 0.3, True, 0, None, False),
    ]
    wanted = ["task", "2 of 3", "1 of 2", "1 of 4", "1 of 4", "3 of 8", "4 of 5", "0.90"]  # 1 - 6 * 2 / (5 * 24)
    assert verdicts.tally("task", [found]) == wanted


def test_an_interval_covers_within_two_standard_errors():
    measured = np.array([0.0, 0.0, 2.0, 2.0])  # Their mean is 1, and its standard error 0.5.
    assert verdicts.covers((1.9, 3), measured) and not verdicts.covers((2.1, 3), measured)


def test_the_frankas_operators_succeed_in_about_half_of_their_episodes_and_a_still_arm_never():
    log = franka.record(100)
    assert 35 < log["terminations"].sum() == 100 - log["truncations"].sum() < 65
    assert log["observations"].shape[1] == len(log["obs_names"]) == 16
    assert franka.success_rate(lambda obs: obs[:, :9], episodes=10) == 0


def test_the_frankas_fingertips_are_where_its_drawing_has_them():
    tip, _ = franka.kinematics(np.zeros((1, 7)))
    assert tip[0] == pytest.approx([0.088, 0, 0.333 + 0.316 + 0.384 - 0.21])


def test_the_buildings_first_step_costs_its_energy_at_the_night_price():
    steps = roll_out(building.Building(1, 0), lambda obs: torch.tensor([21.0]), 1)
    assert steps.reward[0, 0] == pytest.approx(-9 * 0.25 * 0.10)


def test_a_log_with_gaps_is_cut_at_each():
    task = REPORTED["building"]
    log = record(task, task.logs["operator"]._replace(steps=500, gaps=5), 0)
    jumps = (log["observations"][1:] != log["next_observations"][:-1]).any(1)
    assert jumps.sum() == 5 and (jumps == log["truncations"][:-1]).all()


@pytest.mark.long
def test_iql_beats_the_controller_that_made_a_nine_joint_log(tmp_path):
    flags = "--steps 1500 --hidden-sizes 64 64 --lr 3e-3 --batch_size 128 --discount 0.9 --beta 10 --no-compile"
    result = reaching.train_and_score(tmp_path, *flags.split())
    assert result["within_limits"] and result["learnt"] > 0.45 * result["logged"]  # Returns are negative.
