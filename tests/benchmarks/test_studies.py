import pytest

from benchmarks.studies import reaching, verdicts


def test_the_tally_of_verdicts_counts_each_kind_of_mistake():
    judged = [("better", -1, False), ("worse", -1, True), ("unknown", -1, True), ("worse", 0, True)]
    judged += [("better", 9, True), ("unknown", 9, False)]
    found = [verdicts.Case("", verdict, gain, gain > 5, covered) for verdict, gain, covered in judged]
    assert verdicts.tally("task", found) == "| task | 1 of 3 | 1 of 2 | 1 of 3 | 1 of 3 | 2 of 6 | 4 of 6 |"


@pytest.mark.long
def test_iql_beats_the_controller_that_made_a_nine_joint_log(tmp_path):
    flags = "--steps 1500 --hidden-sizes 64 64 --lr 3e-3 --batch_size 128 --discount 0.9 --beta 10 --no-compile"
    result = reaching.train_and_score(tmp_path, *flags.split())
    assert result["within_limits"] and result["learnt"] > 0.45 * result["logged"]  # Returns are negative.
