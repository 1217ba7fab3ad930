"""Flags as people write them, settings from files, and sizes that no machine has."""

import json
import resource
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.support import SCRIPTS, flags, launch, module, run_main, small_options, small_run


@pytest.fixture
def parse(monkeypatch):
    def parsed(*words, name="iql"):
        monkeypatch.setattr(sys, "argv", ["script.py", *words])
        return module(name).parse_args(module(name).Args, "", module(name).ALIASES)

    return parsed


def test_numbers_as_people_write_them(parse):
    args = parse("--steps", "1e6", "--hidden-sizes", "256,256", "--time-limit=2.5e2")
    assert (args.steps, args.hidden_sizes, args.time_limit) == (1_000_000, (256, 256), 250)
    assert parse("--hidden-sizes", "[64,", "32]").hidden_sizes == (64, 32)
    for words in ["--steps", "1.5"], ["--steps", "1e-3"], ["--hidden-sizes", "1,024"]:
        with pytest.raises(module("iql").UsageError, match=words[0]):
            parse(*words)


@pytest.mark.parametrize("words", [["--compile", "False"], ["--compile=0"]])
def test_a_value_after_a_switch_names_the_other_switch(parse, words):
    with pytest.raises(module("iql").UsageError, match="--no-compile"):
        parse(*words)


def test_a_tilde_is_the_home_folder(monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("mine.toml").write_text('dataset = "~/data.npz"')
    words = flags(small_options("iql", eval_freq=0) | {"dataset": None, "run_dir": None})
    assert run_main("iql", [*words, "--run-dir=~/a", "--config=~/mine.toml"], monkeypatch, capsys)[0] == 0
    small_run("iql", run_dir="~/b", dataset="~/data.npz", eval_freq=0)
    assert Path("a/policy.pt2").exists() and Path("b/policy.pt2").exists() and not Path("~").exists()


def test_a_config_gives_way_to_flags_and_to_a_later_config(parse):
    Path("a.toml").write_text(
        "tau = 0.9\nbeta = 10\nsteps = 1e6\nhidden_sizes = [8, 4]\ncompile = false\nreward-shift = -1.0\n"
        "action_low = [-1, -2.5]\nenv_kwargs = { g = 3.0 }\nnormalize_returns = true\nlr = 1e-5",
        encoding="utf-8-sig",
    )
    Path("b.toml").write_text("beta = 5\nnormalize_returns = false")
    args = parse("--expectile", "0.8", "--config", "a.toml", "--compile", "--config", "b.toml")
    wanted = {"tau": 0.8, "beta": 5, "steps": 10**6, "hidden_sizes": (8, 4), "reward_shift": -1, "lr": 1e-5}
    assert args == module("iql").Args(**wanted, action_low=(-1, -2.5), env_kwargs={"g": 3.0})


@pytest.mark.parametrize(
    "text, said",
    [
        ("batchsize = 3", "unknown key batchsize.*batch_size"),
        ("tau: 0.9", "TOML"),
        ("[iql]\ntau = 0.9", "unknown key iql"),
        ('tau = "high"', "--tau"),
        ("tau = true", "tau"),
        ('compile = "false"', "compile"),
        (None, "cannot read"),
    ],
)
def test_a_wrong_config_is_named(parse, text, said):
    if text:
        Path("a.toml").write_text(text)
    with pytest.raises(module("iql").UsageError, match=said):
        parse("--config", "a.toml")


@pytest.mark.parametrize("name", ["iql", "td3", "ppo"])
def test_tensorboard_has_cleanrls_tags(name, without_export):
    summary = small_run(name, eval_freq=0, **({} if name == "iql" else {"env_id": "toy_envs:Forever-v0"}))
    board = EventAccumulator("run").Reload()
    for tag, (metric, factor) in module(name)._CLEANRL_TAGS.items():
        assert board.Scalars(tag)[-1].value == pytest.approx(summary[metric] * factor, rel=1e-5)


ABSURD = [
    *(("dql", name) for name in ("candidates", "denoising_steps", "horizon_steps", "cond_steps")),
    ("bcq_discrete", "n_step"),
    ("bcq_discrete", "num_actions"),
    ("ppo", "num_envs"),
    ("iql", "batch_size"),
]


@pytest.mark.parametrize("name, field", ABSURD)
def test_an_absurd_size_is_refused(name, field, monkeypatch, capsys):
    options = small_options(name, **{field: 10**9}) | ({"env_id": None} if field == "num_actions" else {})
    code, line = run_main(name, flags(options), monkeypatch, capsys)
    assert code == 2 and module(name).flag(field) in line and not Path("run").exists()


@pytest.mark.parametrize("name", SCRIPTS)
def test_absurd_threads_and_an_absurd_args_file_are_refused(name, monkeypatch, capsys):
    code, line = run_main(name, flags(small_options(name, threads=10_000)), monkeypatch, capsys)
    assert code == 2 and "--threads" in line and not Path("run").exists()
    Path("run").mkdir()
    Path("run/args.json").write_text("[" * 100_000 + "]" * 100_000)
    code, line = run_main(name, flags(small_options(name, resume=True)), monkeypatch, capsys)
    assert code == 2 and "args.json is damaged" in line


def test_the_memory_check_respects_ulimit():
    """3.6 GB would fit the machine, but not what is left of 4."""
    options = small_options("td3", buffer_size=10**8, steps=10**8)
    with launch("td3", options, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)) as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 2 and "--buffer-size" in line and not Path("run").exists()


def test_a_policy_file_names_no_folder_of_this_machine():
    small_run("iql", run_dir=str(Path("run").resolve()), eval_freq=0)
    content = Path("run/policy.pt2").read_bytes()
    for folder in Path.cwd(), Path(module("iql").__file__).parent, Path(sys.prefix):
        assert json.dumps(str(folder))[1:-1].encode() not in content
