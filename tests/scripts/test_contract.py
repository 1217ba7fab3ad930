"""What all six scripts promise about exits and the run folder."""

import csv
import io
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.support import (
    OFFLINE,
    SCRIPTS,
    checkpoint,
    files,
    flags,
    log_rows,
    module,
    policy,
    policy_json,
    random_arrays,
    run_main,
    same_weights,
    small_options,
    small_run,
    trained_agent,
)
from toy_envs import Toy

every_script = pytest.mark.parametrize("name", SCRIPTS)


@every_script
def test_the_run_folder(name):
    returned = small_run(name)
    settings, summary = (json.loads(Path("run", file).read_text()) for file in ("args.json", "summary.json"))
    assert summary == returned and (settings["algorithm"], settings["steps"]) == (name, 40)
    rows = log_rows()
    last = {key: float(value) for key, value in rows[-1].items() if value}
    assert {key: summary[key] for key in last} == last
    assert summary["best_eval_return"] == max(float(row["eval_return"]) for row in rows[1::2])
    assert (summary["steps"], summary["compiled"]) == (40, False) and summary["steps_per_second"] > 0
    if name in OFFLINE:
        assert summary["transitions"] == 120
    assert sorted(path.name for path in Path("run").glob("checkpoints/step_*")) == ["step_20.pt", "step_40.pt"]
    assert checkpoint()["format_version"] == 4 and Path("run/policy_best.pt2").exists()


@every_script
@pytest.mark.parametrize(
    "words, named",
    [
        ("--lr nan", "--lr"),
        ("--gamma 1.5", "--gamma"),
        ("--steps -4", "--steps"),
        ("--batch_size 0", "--batch-size"),
        ("--hidden-sizes 8 0", "--hidden-sizes"),
        ("--seed -1", "--seed"),
        ("--device tpu", "--device"),
        ("--env-id Nowhere-v0", "Nowhere"),
        ("--env-id no_such_module:Arm-v0", "no_such_module"),
        ("--resume", "--run-dir"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(name, words, named, monkeypatch, capsys):
    command = flags(small_options(name)) + words.split()
    before = set(Path().rglob("*"))
    code, line = run_main(name, command, monkeypatch, capsys)
    assert code == 2 and line.startswith("Error: ") and named in line
    assert set(Path().rglob("*")) == before


@every_script
def test_no_setting_may_be_nan(name):
    """The command line lets nan through for any float."""
    script = module(name)
    names = [key for key, field in script.Args.__dataclass_fields__.items() if re.search(r"float\b", field.type)]
    assert len(names) > 5
    accepted = []
    for key in names:
        value = (np.nan,) if "tuple" in script.Args.__dataclass_fields__[key].type else np.nan
        try:
            small_run(name, run_dir=key, **{key: value})
        except script.UsageError as error:
            assert key.replace("_", "-") in str(error)
            continue
        except script.TrainingError:
            pass
        accepted.append(key)
    assert not accepted


@every_script
def test_only_the_seed_changes_the_weights(name):
    small_run(name, run_dir="a", seed=1, eval_freq=0)
    small_run(name, run_dir="b", seed=1, eval_freq=23, log_freq=3, save_freq=17)
    small_run(name, run_dir="c", seed=2, eval_freq=0)
    assert same_weights("a", "b") and not same_weights("a", "c")


@every_script
def test_divergence_exits_1_and_keeps_the_last_checkpoint(name, monkeypatch, capsys):
    script, update = module(name), module(name).Agent.update

    def diverging(agent, *inputs):
        metrics = update(agent, *inputs)
        if Path("run/checkpoints/step_20.pt").exists():
            for weight in agent.parameters():
                weight.data.fill_(np.nan)
        return metrics

    monkeypatch.setattr(script.Agent, "update", diverging)
    code, line = run_main(name, flags(small_options(name, eval_freq=0)), monkeypatch, capsys)
    assert code == 1 and re.search("not finite|NaN", line) and "--lr" in line
    assert checkpoint()["step"] == 20 and not any(value.isnan().any() for value in checkpoint()["agent"].values())


def test_a_run_is_never_overwritten(monkeypatch, capsys):
    small_run("iql")
    before = files()
    code, line = run_main("iql", flags(small_options("iql")), monkeypatch, capsys)
    assert code == 2 and "--resume" in line and files() == before


def test_a_run_folder_that_cannot_be_made_is_named_in_one_line(monkeypatch, capsys):
    Path("a_file").touch()
    code, line = run_main("td3", flags(small_options("td3", run_dir="a_file/run")), monkeypatch, capsys)
    assert code == 1 and line.startswith("Error: ") and "a_file/run" in line


@pytest.mark.parametrize("file", ["script.py", "policy.pt2"])
def test_a_users_own_files_are_never_overwritten(file):
    Path(file).write_text("mine")
    with pytest.raises(module("ppo").UsageError, match="another --run-dir"):
        small_run("ppo", run_dir=".")
    assert Path(file).read_text() == "mine"


def test_an_environment_module_is_found_in_the_working_folder_and_the_runs_name_is_one_word(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    entry_point = "gymnasium.envs.classic_control:PendulumEnv"
    Path("my_arm.py").write_text(
        f"import gymnasium\ngymnasium.register('me/Arm-v0', '{entry_point}', max_episode_steps=9)"
    )
    folder = Path(small_run("td3", env_id="my_arm:me/Arm-v0", run_dir=None)["run_dir"])
    assert folder.parent == Path("runs") and re.fullmatch(r"td3_[\w.-]+", folder.name)


@pytest.mark.long
def test_a_policy_file_needs_only_torch_holds_its_normaliser_and_names_no_folder(real_export):
    small_run("ppo", env_id="toy_envs:FarTarget-v0", steps=200, eval_freq=0, run_dir=str(Path("run").resolve()))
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

    assert policy_json()["spaces"] == checkpoint()["spaces"] and policy_json()["settings"]["run_dir"] == "run"
    for folder in Path.cwd(), Path(module("ppo").__file__).parent, Path(sys.prefix):
        assert str(folder).encode() not in Path("run/policy.pt2").read_bytes()


def test_the_best_policy_is_the_one_of_the_best_evaluation():
    """The environment pays less once the first checkpoint is there."""
    script = module("td3")

    def env():
        return Toy(pay=lambda _: 1.0 if Path("run/checkpoints/step_20.pt").exists() else 5.0, ends_at=1)

    summary = script.train(script.Args(**small_options("td3")), env=env)
    assert (summary["best_eval_return"], summary["eval_return"]) == (5, 1)
    Path("run/checkpoints/step_40.pt").unlink()
    at_step_20 = trained_agent("td3").policy(torch.ones(1, 1)).item()
    assert policy(name="policy_best.pt2")([[1]]).item() == pytest.approx(at_step_20) != policy()([[1]]).item()


ONLINE_TAGS = {f"charts/{name}": name for name in ("episodic_return", "episodic_length")}
TAGS = {
    "iql": {f"losses/{name}": name for name in ("v_loss", "q_loss", "policy_loss")},
    "dql": {"losses/bc_loss": "bc_loss"},
    "bcq_discrete": {"losses/q_loss": "q_loss"},
    "td3": ONLINE_TAGS | {"losses/qf1_values": "q_mean", "losses/actor_loss": "actor_loss"},
    "ddpg": ONLINE_TAGS | {"losses/qf1_loss": "q_loss"},
    "ppo": ONLINE_TAGS | {f"losses/{name}": name for name in ("value_loss", "approx_kl", "explained_variance")},
}


@every_script
def test_tensorboard_has_cleanrls_tags(name):
    summary = small_run(name, eval_freq=0, **({} if name in OFFLINE else {"env_id": "toy_envs:Forever-v0"}))
    board = EventAccumulator("run").Reload()
    for tag, metric in (TAGS[name] | {"charts/SPS": "steps_per_second", "eval_return": "eval_return"}).items():
        assert board.Scalars(tag)[-1].value == pytest.approx(summary[metric], rel=1e-5)
    if name == "td3":  # CleanRL logs the mean of the two critics' losses.
        assert board.Scalars("losses/qf_loss")[-1].value == pytest.approx(summary["q_loss"] / 2, rel=1e-5)


def test_the_csv_is_current_while_the_run_goes_on():
    script, seen = module("td3"), set()

    def pay(_):
        if Path("run/training_log.csv").exists():
            seen.add(log_rows()[-1]["step"])
        return 0.0

    options = small_options("td3", eval_freq=0, save_freq=0)
    script.train(script.Args(**options), env=lambda: gym.wrappers.TimeLimit(Toy(pay=pay), 5))
    assert seen == {"10", "20", "30", "40"}


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    small_run("ppo")
    assert "40/40" in terminal.getvalue()


def test_a_row_of_the_log_costs_the_same_however_many_came_before(monkeypatch):
    """Only a new column, or an evaluation, makes it write the file anew."""
    written, write_row = [], csv.DictWriter.writerow
    monkeypatch.setattr(csv.DictWriter, "writerow", lambda table, row: written.append(row) or write_row(table, row))
    monkeypatch.setattr(csv.DictWriter, "writerows", lambda table, rows: [table.writerow(row) for row in rows])
    small_run("td3", steps=100, log_freq=1, eval_freq=0, save_freq=0)
    assert [row["step"] for row in log_rows()] == [str(step) for step in range(1, 101)]
    assert len(written) < 500  # Writing them all each time takes 5,050.


def test_the_rate_leaves_out_evaluation_and_the_seconds_count_on_after_resuming(monkeypatch):
    """On a clock that an update moves by 1 second, and an evaluation by 1,000."""
    script, clock = module("iql"), [1e9]
    update = script.Agent.update

    def passing(seconds):
        clock[0] += seconds
        return 0.0

    def env():
        return Toy(pay=lambda _: passing(1000), ends_at=1)

    monkeypatch.setattr(script, "time", SimpleNamespace(time=lambda: clock[0], strftime=time.strftime))
    monkeypatch.setattr(script.Agent, "update", lambda *given: passing(1) or update(*given))
    for steps in 30, 40:
        options = small_options("iql", env_id=None, steps=steps, resume=steps == 40)
        script.train(script.Args(**options), data=random_arrays(obs_dim=1), env=env)
        passing(50_000)
    assert [float(row["steps_per_second"]) for row in log_rows()] == pytest.approx([1] * 4)
    seconds = [float(row["seconds"]) for row in log_rows()]
    assert seconds[:3] == [10, 20, 1030] and 1040 <= seconds[3] <= 2040


@every_script
def test_notes_stay_with_the_run(name):
    script, notes = module(name), {"robot": {"arm": "left", "joints": [1, 2]}}
    script.train(script.Args(**small_options(name, steps=10)), notes=notes)
    assert small_run(name, steps=20, resume=True)["robot"] == checkpoint()["notes"]["robot"] == notes["robot"]


@pytest.mark.parametrize("name", ["iql", "td3", "ppo"])
def test_it_trains_outside_the_main_thread(name):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(small_run, name, steps=20).result()["steps"] == 20
