"""What all six scripts promise about flags, exits and the run folder."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.support import (
    OFFLINE,
    ROOT,
    SCRIPTS,
    checkpoint,
    files,
    flags,
    log_rows,
    module,
    policy,
    run_main,
    same_weights,
    small_options,
    small_run,
    trained_agent,
)

every_script = pytest.mark.parametrize("name", SCRIPTS)


@pytest.mark.smoke
@every_script
def test_a_lone_copy_writes_a_whole_run_folder(name):
    shutil.copy(ROOT / f"{name}.py", "mine.py")
    words = flags(small_options(name, run_dir=None))
    done = subprocess.run([sys.executable, "-I", "mine.py", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "step 40/40" in done.stdout and "\r" not in done.stdout + done.stderr
    (run,) = Path("runs").iterdir()

    settings, summary = (json.loads((run / file).read_text()) for file in ("args.json", "summary.json"))
    assert settings["steps"] == 40 and settings["versions"]["torch"] == torch.__version__
    rows = log_rows(run)
    assert [row["step"] for row in rows] == ["10", "20", "30", "40"]
    assert {key: summary[key] for key, value in rows[-1].items() if value} == {
        key: float(value) for key, value in rows[-1].items() if value
    }
    assert summary["best_eval_return"] == max(float(row["eval_return"]) for row in rows[1::2])
    assert (summary["steps"], summary["compiled"]) == (40, False) and summary["steps_per_second"] > 0
    if name in OFFLINE:
        assert (summary["transitions"], summary["episodes"]) == (120, 6)
    assert sorted(path.name for path in run.glob("checkpoints/step_*")) == ["step_20.pt", "step_40.pt"]
    assert checkpoint(run)["format_version"] == 2

    live = trained_agent(name, run).policy
    for batch in 1, 7:
        obs = torch.randn(batch, summary["observations"][0]["size"])
        exported, best = policy(run), policy(run, "policy_best.pt2")
        torch.manual_seed(0)
        action = exported(obs.numpy())
        torch.manual_seed(0)
        np.testing.assert_allclose(action, live(obs), atol=1e-6)
        assert action.shape == best(obs.numpy()).shape == ((batch,) if name in ("ppo", "bcq_discrete") else (batch, 1))
    assert (np.abs(exported(np.sign(obs.numpy()) * 3e38)) <= 2).all()


@every_script
@pytest.mark.parametrize(
    "words, named",
    [
        ("--lr nan", "--lr"),
        ("--gamma 1.5", "--gamma"),
        ("--steps -3", "--steps"),
        ("--batch_size 0", "--batch-size"),
        ("--batch-size many", "--batch-size"),
        ("--hidden-sizes 8 0", "--hidden-sizes"),
        ("--batch-size 10000000000000", "--batch-size"),
        ("--hidden-sizes 10000000 10000000", "--hidden-sizes"),
        ("--seed -1", "--seed"),
        ("--device tpu", "--device"),
        ("--no-such-flag", "--no-such-flag"),
        ("--env-id Nowhere-v0", "Nowhere"),
        ("--env-id no_such_module:Arm-v0", "no_such_module"),
        ("--resume", "no run"),
        ("--run-dir a_file/run", "--run-dir"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(name, words, named, monkeypatch, capsys):
    Path("a_file").touch()
    command = flags(small_options(name)) + words.split()
    before = set(Path().rglob("*"))
    code, line = run_main(name, command, monkeypatch, capsys)
    assert code == 2 and line.startswith("Error: ") and named in line
    assert set(Path().rglob("*")) == before


@every_script
def test_no_number_may_be_nan(name):
    script = module(name)
    names = [field.name for field in dataclasses.fields(script.Args) if re.search("float|int", field.type)]
    assert len(names) > 15
    for field in names:
        with pytest.raises(script.UsageError, match=field.replace("_", "-")):
            script.prepare(script.Args(**{field: float("nan")}))


@every_script
def test_aliases_name_real_flags(name, monkeypatch):
    script = module(name)
    for alias, flag in script.ALIASES.items():
        value = "cosine" if flag == "--schedule" else "7"
        monkeypatch.setattr(sys, "argv", [name, f"--{alias[2:].replace('-', '_')}={value}"])
        args = script.parse_args(script.Args, "", script.ALIASES)
        assert getattr(args, flag[2:].replace("-", "_")) in (value, 7)


@pytest.mark.smoke
@every_script
def test_only_the_seed_changes_the_weights(name):
    small_run(name, run_dir="a", seed=1, eval_freq=0)
    small_run(name, run_dir="b", seed=1, eval_freq=13, log_freq=3, save_freq=17)
    small_run(name, run_dir="c", seed=2, eval_freq=0)
    assert same_weights("a", "b") and not same_weights("a", "c")


@every_script
def test_divergence_exits_1_and_keeps_the_last_checkpoint(name, monkeypatch, capsys):
    script, save = module(name), module(name).Run.save

    def save_then_break(run, **extra):
        save(run, **extra)
        next(run.agent.policy.parameters()).data.fill_(float("nan"))

    monkeypatch.setattr(script.Run, "save", save_then_break)
    code, line = run_main(name, flags(small_options(name)), monkeypatch, capsys)
    assert code == 1 and "nan" in line and "--lr" in line
    assert checkpoint()["step"] == 20 and all(value.isfinite().all() for value in checkpoint()["agent"].values())


@pytest.mark.parametrize("name", ["iql", "td3"])
def test_a_full_disk_exits_1_and_leaves_no_half_file(name, monkeypatch, capsys):
    def fsync(_):
        if Path("run/checkpoints/step_20.pt").exists():
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    code, line = run_main(name, flags(small_options(name)), monkeypatch, capsys)
    assert code == 1 and "No space left" in line
    assert checkpoint()["step"] == 20 and not list(Path("run").rglob("*partial"))


def test_a_run_is_never_overwritten(monkeypatch, capsys):
    small_run("iql")
    before = files()
    code, line = run_main("iql", flags(small_options("iql")), monkeypatch, capsys)
    assert code == 2 and "--resume" in line and files() == before


@pytest.mark.parametrize("env_id", ["toy_envs:Target-v0", "ALE/Pong-v5"])
def test_the_folder_name_is_one_plain_word(env_id):
    script = module("ppo")
    folder = script.choose_folder(script.Args(env_id=env_id), {})
    assert folder.parent == Path("runs") and re.fullmatch(r"ppo_[\w.-]+", folder.name)


def test_an_environment_module_is_found_in_the_working_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    entry_point = "gymnasium.envs.classic_control:PendulumEnv"
    Path("my_arm.py").write_text(f"import gymnasium\ngymnasium.register('MyArm-v0', '{entry_point}')")
    assert module("td3").make_env("my_arm:MyArm-v0").spaces.obs_dim == 3


def test_a_policy_file_needs_only_torch_and_holds_its_normaliser():
    small_run("ppo", env_id="toy_envs:FarTarget-v0", steps=200, eval_freq=0, save_freq=0)
    obs = 1000 + 50 * torch.randn(7, 1)
    code = (
        "import sys, torch; sys.modules.update(gymnasium=None, tyro=None, ppo=None)\n"
        f"act, obs = torch.export.load('run/policy.pt2').module(), torch.tensor({obs.tolist()})\n"
        "print(act(obs[:1]).tolist() + act(obs).tolist())"
    )
    printed = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True, check=True).stdout
    live = trained_agent("ppo").policy
    assert live.standardize.mean.item() == pytest.approx(1000, abs=15)
    np.testing.assert_allclose(json.loads(printed), live(torch.cat([obs[:1], obs])), atol=1e-6)


def test_the_best_policy_is_the_one_of_the_best_evaluation(monkeypatch):
    script, scores = module("iql"), iter([5.0, 1.0])
    monkeypatch.setattr(script, "evaluate", lambda *_: {"eval_return": next(scores)})
    summary = small_run("iql")
    assert (summary["best_eval_return"], summary["eval_return"]) == (5, 1)
    Path("run/checkpoints/step_40.pt").unlink()
    obs = np.ones((1, 3), "f")
    at_step_20 = trained_agent("iql").policy(torch.from_numpy(obs)).item()
    assert policy(name="policy_best.pt2")(obs).item() == pytest.approx(at_step_20) != policy()(obs).item()
