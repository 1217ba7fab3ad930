"""The adapters, through the package and through a plain gymnasium.make."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from plainrl.envs.making import open_env
from plainrl.envs.recorded import check_entry_points, spec_in
from plainrl.envs.views import seen_by
from plainrl.errors import UsageError
from tests.helpers.commands import ROOT, plainrl

SORTED_WITH_MASK = {"action_mask": True, "sorted_members": True}


@pytest.mark.parametrize(
    "package, env_id, shape",
    [
        ("ale_py", "plainrl.envs.atari:Breakout-v0", (84, 84)),
        pytest.param("minatar", "plainrl.envs.minatar:Breakout-v0", (10, 10, 4), marks=pytest.mark.long),
    ],
)
def test_a_game_repeats_by_its_seed(package, env_id, shape):
    pytest.importorskip(package)
    env = open_env(env_id, {"repeat_action_probability": 0.25} if package == "ale_py" else {})

    def frames(seed):
        return np.array([env.reset(seed=seed)[0], *(env.step(step % 4)[0] for step in range(39))])

    first, other, again = frames(1), frames(2), frames(1)
    assert env.env.observation_space.shape == shape and np.array_equal(first, again) and (first != other).any()
    with pytest.raises(UsageError, match="the games are .*Breakout-v0"):
        open_env(env_id.replace("Breakout", "Brekout"))


@pytest.mark.long
def test_each_id_gives_its_own_packages_environment_whatever_came_before():
    for package in "ale_py", "minatar", "envpool":
        pytest.importorskip(package)
    shapes = {
        "plainrl.envs.minatar:Breakout-v0": (10, 10, 4),
        "plainrl.envs.atari:Breakout-v0": (84, 84),
        "ale_py:Breakout-v0": (210, 160, 3),
    }
    assert {env_id: open_env(env_id).env.observation_space.shape for env_id in shapes} == shapes
    assert "envpool" in type(open_env("plainrl.envs.envpool:CartPole-v1").unwrapped).__module__
    assert type(gym.make("CartPole-v1").unwrapped).__module__.startswith("gymnasium")


def test_a_plain_gymnasium_make_gives_the_adapters_game_or_refuses():
    for package in "ale_py", "minatar":
        pytest.importorskip(package)
    program = """
import gymnasium as gym
for name in "minatar:Breakout-v0", "minatar:Breakout-v0", "atari:Pong-v0", "minatar:Breakout-v0", "envpool:CartPole-v1":
    try:
        print(gym.make("plainrl.envs." + name).observation_space.shape)
    except (gym.error.Error, ImportError) as error:
        print(error)
    import ale_py
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert "out of date" not in done.stderr
    assert lines[:3] == ["(10, 10, 4)", "(10, 10, 4)", "(84, 84)"]
    assert "two adapters" in lines[3] and "plainrl ppo" in lines[4]


@pytest.mark.parametrize("name, board", [("Game2048-v1", 16), ("Play2048-v1", 496)])
def test_envpools_masks_are_found_in_the_observation_and_in_the_info(name, board):
    pytest.importorskip("envpool")
    env = seen_by(open_env(f"plainrl.envs.envpool:{name}"), [{"key": "obs"}], SORTED_WITH_MASK, "it")
    rows = [env.reset(seed=0)[0]]
    for _ in range(30):
        rows.append(env.step(rows[-1][board:].argmax())[0])
    rows = np.array(rows)
    assert rows.shape[1] == board + 4 and not rows[:, board:].all()
    assert (np.diff(rows[:, :board], axis=0) != 0).any(1).all()  # A legal move always changes the board.


def test_a_game_of_two_players_is_refused():
    pytest.importorskip("envpool")
    with pytest.raises(UsageError, match="has 2 players"):
        open_env("plainrl.envs.envpool:TicTacToe-v1")


@pytest.mark.parametrize("stored", ["plainrl_tools.envpool:_", "plainrl.envs.adapters.envpool:"])
def test_a_minari_dataset_that_records_an_adapter_of_an_earlier_release_finds_it(stored, monkeypatch):
    pytest.importorskip("envpool")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    words = "random", "--env-id", "plainrl.envs.envpool:CartPole-v1", "--steps", 5, "--minari-id", "old-v0"
    assert plainrl("collect", *words) == 0
    text = (file := Path("old-v0/data/metadata.json")).read_text()
    file.write_text(text.replace("plainrl.envs.envpool:", stored))
    spec = spec_in("old-v0")
    check_entry_points(spec, "old-v0")
    assert file.read_text() != text and "envpool" in type(open_env(spec).unwrapped).__module__
