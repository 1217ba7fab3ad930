"""What keeps the scripts fast on a GPU, counted without one."""

import pytest

from benchmarks import launches
from plainrl import scripts

MOST = {"td3": (2, 2, 2), "ddpg": (2, 2, 2), "ppo": (1, 0.9, 5)}  # Replays, other operations and copies.


@pytest.mark.long
@pytest.mark.parametrize("name", scripts.NAMES)
def test_a_step_needs_few_launches(name):
    counted = launches.count(name)
    assert counted["replays"] and all(map(float.__le__, counted.values(), MOST.get(name, (1, 0, 0))))
