import numpy as np
import pytest

from benchmarks.studies import reaching, verdicts
from benchmarks.studies.fqe_ranking import rank_correlation


def test_rank_correlation():
    assert rank_correlation(np.array([1, 2, 3, 400]), np.array([1, 3, 2, 4])) == pytest.approx(1 - 6 * 2 / 60)
    assert rank_correlation(np.array([1, 2, 3]), np.array([5, 5, 9])) == pytest.approx(3**0.5 / 2)


def test_the_tally_of_verdicts_counts_false_alarms_and_misses():
    judged = [(1, True), (1, False), (0.8, False), (0, True)]
    found = [verdicts.Case("", value, 0.0, trusted) for value, trusted in judged]
    assert verdicts.tally("task", found) == "| task | 4 | 1 | 2 of 3 | 1 of 1 |"


@pytest.mark.long
def test_iql_beats_the_controller_that_made_a_nine_joint_log(tmp_path):
    flags = "--steps 1500 --hidden-sizes 64 64 --lr 3e-3 --batch_size 128 --discount 0.9 --beta 10 --no-compile"
    result = reaching.train_and_score(tmp_path, *flags.split())
    assert result["within_limits"] and result["learnt"] > 0.45 * result["logged"]  # Returns are negative.
