"""The files in configs/, and the published commands that use them."""

import re
import shlex
import sys

import pytest

from benchmarks.experiments import TASKS
from tests.helpers.support import ROOT, SCRIPTS, module

CONFIGS = sorted(path.name for path in (ROOT / "configs").glob("*.toml"))
# The flags with which the figures in docs/results.md were measured.
MEASURED = {
    "ppo_cleanrl_mujoco": "--steps 1000000 --num-envs 1 --num-steps 2048 --lr 3e-4 --gae-lambda 0.95 --clip-vloss",
    "td3_ddpg_cartpole": "--env-id CartPole-v1 --steps 100000 --hidden-sizes 64 64 --batch-size 128",
    "td3_ddpg_football": "--env-id plainrl.envs.football:academy_empty_goal_close-v0 --hidden-sizes 64 64 --batch-size 128"
    " --n-step 10 --gamma 0.95 --lr 3e-4 --epsilon 0.2 --learning-starts 5000 --steps 20000",
    "ppo_taxi": "--env-id Taxi-v4 --action-mask --no-norm-obs --num-envs 16 --num-steps 128 --batch-size 256 --lr 3e-3"
    " --update-epochs 4 --ent-coef 0.02 --steps 200000 --eval-freq 50000 --eval-episodes 100 --log-freq 50000",
    "ppo_minatar": "--cnn --num-envs 32 --num-steps 64 --batch-size 256 --update-epochs 3 --lr 5e-3 --ent-coef 0.03"
    " --gae-lambda 0.95 --steps 1000000 --log-freq 50000 --eval-freq 200000 --eval-episodes 100 --hidden-sizes",
    "bcq_discrete_minatar": "--cnn --batch-size 128 --lr 1e-3 --steps 10000 --log-freq 2500 --eval-freq 2500"
    " --hidden-sizes",
    "bcq_discrete_replay": "--n-step 10 --steps 20000",
    "dql_chunks": "--eta 0 --candidates 10 --no-predict-epsilon --hidden-sizes 128 128 --lr 1e-3 --batch-size 128"
    " --steps 20000",
    "td3_paper": "--lr 3e-4 --learning-starts 25000 --steps 1000000 --eval-episodes 10",
    "td3_paper_2018": "--batch-size 100 --hidden-sizes 400 300 --steps 1000000 --eval-episodes 10",
    "ddpg_paper": "--actor-lr 1e-4 --critic-lr 1e-3 --batch-size 64 --target-update-rate 0.001 --learning-starts 25000"
    " --hidden-sizes 400 300 --steps 1000000",
    "iql_paper_locomotion": "--normalize-returns --steps 1000000 --eval-freq 5000 --eval-episodes 10",
    "dql_paper_locomotion": "--max-grad-norm 9 --steps 2000000 --eval-freq 50000 --eval-episodes 10",
    "iql_paper_adroit": "--beta 0.5 --dropout 0.1 --steps 1000000 --eval-episodes 10",
}


def scripts_of(config):
    return [name for name in SCRIPTS if f"_{name}_" in f"_{config}"]


@pytest.fixture
def prepared(monkeypatch):
    monkeypatch.chdir(ROOT)

    def prepared(name, words):
        script = module(name)
        monkeypatch.setattr(sys, "argv", [name, *shlex.split(words), "--threads", "1", "--device", "cpu"])
        return script.prepare(script.parse_args(script.Args, None, script.ALIASES))

    return prepared


@pytest.mark.parametrize("config", CONFIGS)
def test_each_config_is_accepted_by_the_scripts_in_its_name(config, prepared, capsys):
    assert scripts_of(config) and (ROOT / "configs" / config).read_text().startswith("# ")
    for name in scripts_of(config):
        assert prepared(name, f"--config configs/{config}") != prepared(name, "")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("config", MEASURED)
def test_a_config_behind_a_figure_holds_the_settings_that_it_was_measured_with(config, prepared):
    for name in scripts_of(config):
        assert prepared(name, f"--config configs/{config}.toml") == prepared(name, MEASURED[config])


def test_every_experiment_is_accepted_and_uses_only_configs_that_are_pinned_here(prepared):
    commands = [command.split(" ", 1) for runs in TASKS.values() for command in runs.values()]
    for script, words in commands:
        assert set(re.findall(r"configs/(\w+)", words)) <= set(MEASURED)
        assert "/" in script or prepared(script.removesuffix(".py"), words).steps > 0


def test_the_released_tasks_can_still_be_asked_for():
    released = "halfcheetah halfcheetah-mixed halfcheetah-ppo hopper-ppo door-human pendulum pendulum-random"
    released += " pendulum-replay pendulum-ppo cartpole cartpole-random cartpole-replay cartpole-ppo acrobot-ppo"
    assert set(released.split()) <= set(TASKS)


def test_the_docs_name_only_configs_that_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    named = {name for page in pages for name in re.findall(r"configs/(\w+\.toml)", page.read_text())}
    assert named and named <= set(CONFIGS)
