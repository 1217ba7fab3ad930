"""Flags, their aliases, and settings from files."""

from pathlib import Path

import pytest

import iql
from tests.helpers.support import RECIPES, SCRIPTS, flags, module, run_main, small_options, small_run

# The spellings of the programs that the scripts descend from.
CLEANRL = {"learning-rate": "lr", "tau": "target_update_rate", "total-timesteps": "steps"}
ALIASES = {"iql": {"discount": "gamma", "num-iterations": "steps"}, "td3": CLEANRL, "ddpg": CLEANRL}


@pytest.mark.parametrize("name", ALIASES)
@pytest.mark.parametrize("dash", ["-", "_"])
def test_aliases(name, dash):
    for alias, field in ALIASES[name].items():
        assert getattr(module(name).parse_args([f"--{alias.replace('-', dash)}=1"]), field) == 1


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_flag_gives_the_defaults_of_args_and_the_help_explains_each(name, capsys):
    script = module(name)
    assert script.parse_args([]) == script.Args()
    with pytest.raises(SystemExit) as stop:
        script.parse_args(["--help"])
    shown = capsys.readouterr().out
    assert stop.value.code == 0 and "--config" in shown and "arXiv" in shown and "Discount per step" in shown


@pytest.mark.parametrize("words", ["--batch-size many", "--no-such-flag", "--steps 1.5", "--env-kwargs {g:3}"])
def test_a_flag_that_cannot_be_read_exits_2(words, capsys):
    with pytest.raises(SystemExit) as stop:
        iql.parse_args(words.split())
    assert stop.value.code == 2 and words.split()[0] in capsys.readouterr().err


def test_a_tilde_in_the_run_folder_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    small_run("iql", run_dir="~/a", eval_freq=0)
    assert Path("a/policy.pt2").exists() and not Path("~").exists()


def test_a_config_gives_way_to_flags_and_to_a_later_config():
    Path("a.toml").write_text(
        "tau = 0.9\nbeta = 10\nsteps = 1e6\nhidden_sizes = [8, 4]\ncompile = false\nreward-shift = -1.0\n"
        "action_low = [-1, -2.5e-7]\nenv_kwargs = { g = 3.0 }\nnormalize_returns = true\nlr = 1e-5",
        encoding="utf-8-sig",
    )
    Path("b.toml").write_text("beta = 5\nnormalize_returns = false")
    args = iql.parse_args(["--tau", "0.8", "--config", "a.toml", "--compile", "--config", "b.toml"])
    wanted = {"tau": 0.8, "beta": 5, "steps": 10**6, "hidden_sizes": (8, 4), "reward_shift": -1, "lr": 1e-5}
    assert args == iql.Args(**wanted, action_low=(-1, -2.5e-7), env_kwargs={"g": 3.0})


@pytest.mark.parametrize(
    "text, said",
    [
        ("batchsize = 3", "batchsize"),
        ("tau: 0.9", "TOML"),
        ("[iql]\ntau = 0.9", "--iql"),
        ('tau = "high"', "--tau"),
        ("tau = true", "--tau"),
        ('compile = "false"', "false"),
        (None, "cannot read"),
    ],
)
def test_a_wrong_config_is_named(text, said, monkeypatch, capsys):
    if text:
        Path("a.toml").write_text(text)
    monkeypatch.setattr("sys.argv", ["iql.py", "--config", "a.toml", *flags(small_options("iql"))])
    with pytest.raises(SystemExit) as stop:
        iql.main()
    assert stop.value.code == 2 and said in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize(
    "name, field",
    [
        *(("dql", name) for name in ("candidates", "denoising_steps", "horizon_steps", "cond_steps")),
        ("bcq_discrete", "n_step"),
        ("bcq_discrete", "num_actions"),
        ("ppo", "num_envs"),
        ("ppo", "num_steps"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_starts(name, field, monkeypatch, capsys):
    monkeypatch.setattr(module(name), "train", lambda args: pytest.fail("it began to train"))
    code, line = run_main(name, flags(small_options(name, **{field: 10**9})), monkeypatch, capsys)
    assert code == 2 and field.replace("_", "-") in line


@pytest.mark.parametrize("name", SCRIPTS + RECIPES)
def test_by_default_a_run_saves_at_least_as_often_as_it_evaluates(name):
    args = module(name).Args()
    assert args.save_freq > 0 and args.eval_freq % args.save_freq == 0
    assert args.save_freq < (args.steps or 10_000)  # Offline, 0 leaves the number to the script.
