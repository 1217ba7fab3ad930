"""The one command, and flags as people write them."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

import plainrl
from plainrl.flags import command, parse_args
from tests.helpers.converting import plainrl as run
from tests.helpers.support import ROOT

TOOLS = ["new", "convert", "describe", "collect", "evaluate", "export", "finetune", "sweep", "report", "upgrade"]
SCRIPTS = ["iql", "dql", "bcq-discrete", "td3", "ddpg", "ppo"]
RECIPES = ["sac", "rebrac", "fql", "ppo-gru", "ppo-distributed", "ppo-pixels", "bcq-pixels"]


@dataclass
class Args:
    steps: int = 1
    hidden_sizes: tuple[int, ...] = ()
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] | None = None
    out: str = ""
    compile: bool = True


def test_the_help_lists_every_command(capsys):
    assert not run("--help")
    printed = capsys.readouterr().out
    listed = [line.split()[0] for line in printed.splitlines() if line.startswith("  ")]
    assert sorted(listed) == sorted([*TOOLS, *SCRIPTS, "train"])
    assert all(name in printed for name in RECIPES)


def test_a_scripts_help_explains_its_own_flags_and_the_packages(capsys):
    assert not run("ppo", "--help")
    printed = " ".join(re.findall(r"[\w'-]+", capsys.readouterr().out))
    assert "Discount per step" in printed and "the environment's own batch" in printed


@pytest.mark.parametrize("name", TOOLS + SCRIPTS + RECIPES)
def test_each_command_has_help_and_refuses_an_unknown_flag(name, capsys):
    assert not run(name, "--help") and "--help" in capsys.readouterr().out
    assert run(name, "--no-such-flag") == 2 and "Error" in capsys.readouterr().err


def test_a_misspelt_command_gets_the_right_one(capsys):
    assert run("covert") == 2 and "write convert" in capsys.readouterr().err


def test_the_names_for_python():
    for name in TOOLS:
        tool = getattr(plainrl, name)
        assert callable(getattr(tool, name)) and tool.Args.__dataclass_fields__
    for function in plainrl.load, plainrl.load_policy:
        with pytest.raises(plainrl.UsageError, match="nowhere"):
            function("nowhere")


@pytest.mark.parametrize("folder", [".", ROOT])
def test_a_printed_command_works_as_printed(folder, monkeypatch):
    monkeypatch.chdir(folder)
    done = subprocess.run(command("it's $HOME"), shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and "no command it's $HOME" in done.stderr


def test_spellings_and_configs(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    Path("mine.toml").write_text('steps = 1e3\ncompile = false\nenv_kwargs = {g = 3.0}\nout = "a"')
    found = parse_args(Args, "", ["--hidden_sizes", "256,256", "--config", "mine.toml", "--out=~/b", "--options", "{}"])
    assert found == Args(1000, (256, 256), {"g": 3.0}, {}, "/home/me/b", False)


@pytest.mark.parametrize("name", ["iql_paper_antmaze", "iql_paper_antmaze.toml", "configs/iql_paper_antmaze.toml"])
def test_a_shipped_config_is_found_from_any_folder(name):
    import iql

    assert parse_args(iql.Args, "", ["--config", name]).tau == 0.9


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--steps", "1.5"], "no whole number"),
        (["--compile", "false"], "--no-compile"),
        (["--env-kwargs", "{g: 3}"], "not JSON"),
        (["--env-kwargs", "[3]"], "not JSON"),
        (["--env-kwargs", '{"a":' * 600 + "1" + "}" * 600], "nested"),
        (["--env-kwargs", '{"a":' + "[" * 5000 + "]" * 5000 + "}"], "nested"),
        (["--config", "iql_paper_antmase"], "iql_paper_antmaze"),
        (["--config", "deep.toml"], "nested"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(words, cause):
    Path("deep.toml").write_text("[env_kwargs" + ".a" * 600 + "]\nb = 1")
    with pytest.raises(plainrl.UsageError, match=cause):
        parse_args(Args, "", words)
