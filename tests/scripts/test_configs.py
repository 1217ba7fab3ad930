"""The files in configs/."""

import re
import tomllib
from dataclasses import replace

import pytest

from plainrl.scripts import FOR_PIXELS
from tests.helpers.support import RECIPES, ROOT, SCRIPTS, module

CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.toml"))
UNSCALED = "--no-norm-obs --no-norm-reward"
# The flags with which the figures in docs/results.md were measured.
MEASURED = {
    "ppo_cleanrl_mujoco": "--steps 1000000 --num-envs 1 --num-steps 2048 --lr 3e-4 --gae-lambda 0.95 --clip-vloss",
    "td3_ddpg_cartpole": "--env-id CartPole-v1 --steps 100000 --hidden-sizes 64 64 --batch-size 128",
    "td3_ddpg_football": "--env-id plainrl.envs.football:academy_empty_goal_close-v0 --hidden-sizes 64 64 --n-step 10"
    f" --batch-size 128 --gamma 0.95 --lr 3e-4 --epsilon 0.2 --learning-starts 5000 --steps 20000 {UNSCALED}",
    "ppo_taxi": "--env-id Taxi-v4 --action-mask --no-norm-obs --num-envs 16 --num-steps 128 --batch-size 256 --lr 3e-3"
    " --update-epochs 4 --ent-coef 0.02 --steps 200000 --eval-freq 50000 --eval-episodes 100 --log-freq 50000",
    "ppo_minatar": "--cnn --num-envs 32 --num-steps 64 --batch-size 256 --update-epochs 3 --lr 5e-3 --ent-coef 0.03"
    " --gae-lambda 0.95 --steps 1000000 --log-freq 50000 --eval-freq 200000 --eval-episodes 100 --hidden-sizes",
    "bcq_discrete_minatar": "--cnn --batch-size 128 --lr 1e-3 --steps 10000 --log-freq 2500 --eval-freq 2500"
    " --n-step 3 --no-anneal-lr --no-calibrate --reward-scale 1 --hidden-sizes",
    "td3_paper": f"--lr 3e-4 --learning-starts 25000 --steps 1000000 --eval-episodes 10 {UNSCALED}",
    "td3_paper_2018": f"--batch-size 100 --hidden-sizes 400 300 --steps 1000000 --eval-episodes 10 {UNSCALED}",
    "ddpg_paper": "--actor-lr 1e-4 --critic-lr 1e-3 --batch-size 64 --target-update-rate 0.001 --learning-starts 25000"
    f" --hidden-sizes 400 300 --steps 1000000 {UNSCALED}",
    "iql_paper_locomotion": "--normalize-returns --steps 1000000 --eval-episodes 10 --lr 3e-4 --relative-to none",
    "dql_paper_locomotion": "--max-grad-norm 9 --steps 2000000 --eval-freq 50000 --eval-episodes 10 --eta 1 --lr 3e-4"
    " --candidates 50 --softmax-pick --predict-epsilon --no-max-q-backup --reward-scale 1 --relative-to none"
    " --mish-critics",
    "dql_pusht": "--cond-steps 2 --horizon-steps 16 --act-steps 4 --action-gain 5 --schedule cosine --dropout 0.25"
    " --anneal-lr --actor-lr 2e-3 --lr 1e-3 --episode-ends terminal --reward-shift -1 --candidates 4 --steps 20000"
    " --no-max-q-backup --batch-size 256 --hidden-sizes 256 256 256 --denoising-steps 5 --eval-episodes 100",
    "iql_paper_adroit": "--beta 0.5 --dropout 0.1 --steps 1000000 --eval-episodes 10 --reward-scale 1",
}


class Accepted(BaseException):
    pass


def scripts_of(config):
    """For pictures, `plainrl` takes a recipe in the script's place."""
    names = [name for name in [*SCRIPTS, *RECIPES] if f"_{name}_" in f"_{config}"]
    has_pictures = tomllib.loads((ROOT / "configs" / f"{config}.toml").read_text()).get("cnn")
    return [FOR_PIXELS.get(name, name) for name in names] if has_pictures else names


def parsed(script, config, words=""):
    return script.parse_args(["--config", str(ROOT / "configs" / f"{config}.toml"), *words.split()])


@pytest.mark.parametrize("config", CONFIGS)
def test_each_config_is_accepted_by_the_scripts_in_its_name(config, capsys):
    def accept(**_):
        raise Accepted  # A script checks its settings before it makes an environment.

    assert scripts_of(config) and (ROOT / "configs" / f"{config}.toml").read_text().startswith("# ")
    for name in scripts_of(config):
        script = module(name)
        assert parsed(script, config) != script.Args()
        with pytest.raises(Accepted):
            script.train(replace(parsed(script, config), device="cpu", threads=1), env=accept)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("config", MEASURED)
def test_a_config_behind_a_figure_holds_the_settings_that_it_was_measured_with(config):
    for script in map(module, scripts_of(config)):
        assert parsed(script, config) == parsed(script, config, MEASURED[config])


@pytest.mark.parametrize(
    "config", [config for config in CONFIGS if re.match("(?!ppo|rebrac).*(paper|cleanrl|tianshou)", config)]
)
def test_a_reference_config_switches_off_the_scripts_own_scaling_and_targets(config):
    (name,) = scripts_of(config)
    args = parsed(module(name), config)
    if name in ("td3", "ddpg"):
        assert not args.norm_obs and not args.norm_reward
    elif "bcq" in name:
        assert args.reward_scale == 1 and not args.calibrate and not args.anneal_lr
    else:
        assert args.reward_scale or args.reward_shift is not None or args.normalize_returns
        assert args.relative_to == ("none",) and (name == "iql" or (args.softmax_pick and args.predict_epsilon))
        assert name == "iql" or args.mish_critics


def test_the_docs_name_only_configs_that_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    named = {name for page in pages for name in re.findall(r"configs/(\w+)\.toml", page.read_text())}
    assert named <= set(CONFIGS)
