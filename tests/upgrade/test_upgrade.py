"""An upgrade loses nothing, whatever goes wrong, and never gives an edited run another update."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch

from plainrl import load, load_policy, scripts
from plainrl.runs.migrate import todays_settings
from plainrl.runs.stored import FORMAT_VERSION
from tests.helpers.commands import checkpoint, finish, no_flock, plainrl, refusal, start
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import edited, files, train
from tests.helpers.released import assert_acts_as_recorded, enter

RESUME = "--resume", "--run-dir", "run", "--steps", 30


def contents():
    return {path: content for path, content in files("run").items() if path.name != ".lock"}


def flip_a_bit(file, at):
    content = bytearray(Path(file).read_bytes())
    content[at] ^= 1
    Path(file).write_bytes(content)


def test_only_the_checkpoints_and_the_settings_are_rewritten_and_only_once(capsys):
    enter("kinds_2/td3_ids")
    before, old = contents(), [torch.load(f"run/checkpoints/step_{step}.pt") for step in (10, 20)]
    assert plainrl("upgrade", "run") == 0
    after = contents()
    changed = {path.stem for path in after | before if after.get(path) != before.get(path)}
    assert changed == {"step_10", "step_20", "buffer_10", "buffer_20", "args"} and len(after) == len(before)
    for then in old:
        now = torch.load(f"run/checkpoints/step_{then['step']}.pt")
        assert (
            now["format_version"] == FORMAT_VERSION
            and now["log"] == then["log"]
            and torch.equal(now["rng"], then["rng"])
        )
        del then["settings"]["versions"]
        assert {name: now["settings"].get(name) for name in then["settings"]} == then["settings"]
        assert all(torch.equal(now["agent"][key], value) for key, value in then["agent"].items())
    assert plainrl("upgrade", "run") == 0
    assert contents() == after and "needs no upgrade" in capsys.readouterr().out


@pytest.mark.parametrize("flag, value", [("--action-gain", 5), ("--dropout", 0.25)])
def test_a_setting_that_is_newer_than_the_run_cannot_change_on_resuming(flag, value, capsys):
    enter("format_2/dql")
    assert plainrl("upgrade", "run") == 0
    assert f"{flag[2:].replace('-', '_')} was" in refusal(capsys, "dql", *RESUME, flag, value)


def test_a_run_of_today_is_left_alone():
    train("td3")
    before, settings = contents(), json.loads(Path("run/args.json").read_text())
    assert plainrl("upgrade", "run") == 0
    assert contents() == before and todays_settings(settings) == settings


@pytest.mark.parametrize("writes", [0, 1, 4])
def test_a_full_disk_changes_nothing(writes, monkeypatch, capsys):
    enter("kinds_2/td3_ids")
    before, room = contents(), iter(range(writes))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    assert plainrl("upgrade", "run") == 1
    assert contents() == before and "No space left" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.long
def test_a_write_that_is_cut_short_gets_one_line_and_changes_nothing():
    enter("kinds_3/td3_n_step")
    before = contents()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    Path("sitecustomize.py").write_text(limit)
    environment = {"PYTHONPATH": os.getcwd(), "PYTHONDONTWRITEBYTECODE": "1"}
    _, errors = finish(start("upgrade", "run", environment=environment), 1)
    assert errors.startswith("Failed: cannot upgrade run") and len(errors.splitlines()) == 1
    assert contents() == before


def test_an_upgrade_that_is_stopped_among_its_renames_is_finished_by_the_next(monkeypatch, capsys):
    recorded, replace = enter("kinds_2/td3_ids"), os.replace

    def stop_at_the_last(source, target):
        if Path(target) == Path("run/checkpoints/step_20.pt"):
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stop_at_the_last)
        assert plainrl("upgrade", "run") == 130
    assert load("run/checkpoints/step_10.pt").step == 10
    assert_acts_as_recorded(load_policy("run/checkpoints/step_20.pt").module, recorded)
    assert "plainrl upgrade" in refusal(capsys, "td3", *RESUME)
    assert plainrl("upgrade", "run") == plainrl("td3", *RESUME) == 0


@pytest.mark.parametrize("file, at", [("buffer_20.npy", 300), ("step_20.pt", 300)])
def test_a_damaged_file_is_not_made_to_look_whole(file, at, capsys):
    enter("kinds_2/td3_ids")
    flip_a_bit(f"run/checkpoints/{file}", at)
    assert plainrl("upgrade", "run") == 0
    assert f"{file} is damaged" in capsys.readouterr().err
    assert plainrl("td3", *RESUME) == 0
    assert "at step 10" in capsys.readouterr().out


def test_a_lost_args_json_comes_back_from_the_checkpoint():
    enter("format_1/ppo")
    Path("run/args.json").write_text("{")
    assert plainrl("upgrade", "run") == plainrl("ppo", *RESUME) == 0


OLD_LOCK = "import fcntl; f = open('run/.lock', 'a'); fcntl.lockf(f, fcntl.LOCK_EX); print(flush=True); input()"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
def test_a_live_run_is_refused(capsys):
    enter("format_2/ddpg")
    before = contents()
    with subprocess.Popen([sys.executable, "-c", OLD_LOCK], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old:
        old.stdout.readline()
        assert "still running" in refusal(capsys, "upgrade", "run")
        old.stdin.write(b"\n")
    with filelock.FileLock("run/.lock"):
        assert "still running" in refusal(capsys, "upgrade", "run")
    assert contents() == before


def test_what_is_no_run_is_refused_before_any_is_changed(capsys):
    enter("format_2/ddpg")
    before = contents()
    assert "no run was given" in refusal(capsys, "upgrade")
    for path in "absent", "run/policy.pt2", ".":
        assert "holds no checkpoints" in refusal(capsys, "upgrade", "run", path)
    assert contents() == before


def test_an_edited_run_is_upgraded_only_for_a_copy_of_todays_script_that_fits(capsys):
    recorded = enter("kinds_2/ddpg_edited")
    before = contents()
    assert "--script" in refusal(capsys, "evaluate", "run")
    assert "edited script" in refusal(capsys, "upgrade", "run")
    assert "earlier release" in refusal(capsys, "upgrade", "run", "--script", "run/script.py")
    edited("ddpg", "nn.ReLU()", "nn.LeakyReLU(0.1)")
    assert "other outputs" in refusal(capsys, "upgrade", "run", "--script", "copy.py")
    assert contents() == before

    edited("ddpg", "nn.ReLU()", "nn.LeakyReLU(0.05)")
    assert plainrl("upgrade", "run", "--script", "copy.py") == 0
    (earlier,) = Path("run/checkpoints").glob("script_*.py")
    assert earlier.read_bytes() == before[Path("run/script.py")]
    for path in "run", "run/checkpoints/step_20.pt":
        assert_acts_as_recorded(load_policy(path, "run/script.py").module, recorded)
        assert "--script" in refusal(capsys, "evaluate", path)
    assert plainrl("train", "copy.py", *RESUME[:-1], 40) == 0
    wanted = torch.load("weights_after_40.pt")
    torch.testing.assert_close({key: checkpoint()["agent"][key] for key in wanted}, wanted, atol=1e-5, rtol=1e-4)


def test_a_run_with_a_wrapper_goes_on_with_a_copy_that_has_it():
    recorded = enter("kinds_3/td3_wrapped")
    wrapper = "gym.wrappers.TransformObservation(env(**args.env_kwargs), lambda obs: 1 - 3 * obs, None)"
    edited("td3", "return env(**args.env_kwargs)", f"return {wrapper}")
    assert plainrl("upgrade", "run", "--script", "copy.py") == 0
    (row,) = results("run", "--script", "copy.py", "--episodes", 2, "--seed", 0)["policies"]
    assert row["return"] == pytest.approx(recorded["mean_return"], abs=1e-4)
    assert plainrl("train", "copy.py", *RESUME[:-1], 40) == 0
    wanted = torch.load("weights_after_40.pt")
    torch.testing.assert_close({key: checkpoint()["agent"][key] for key in wanted}, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    "case, name",
    [(f"format_{version}/{name}", name) for version in (2, 3) for name in scripts.NAMES]
    + [("kinds_3/ppo_pictures", "ppo_pixels"), ("kinds_3/bcq_pictures", "bcq_pixels"), ("kinds_3/dql_chunks", "dql")]
    + [("kinds_3/ppo_mask", "ppo"), ("kinds_3/bcq_mask", "bcq_discrete"), ("kinds_3/iql_named_targets", "iql")]
    + [(f"kinds_3/{name}", name) for name in ("sac", "rebrac", "fql", "ppo_gru")],
)
def test_a_copy_that_computes_the_same_takes_over_a_run(case, name):
    enter(case)
    edited(name, "ALGORITHM =", "# A remark.\nALGORITHM =")
    assert plainrl("upgrade", "run", "--script", "copy.py") == 0
    assert plainrl("train", "copy.py", *RESUME) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
def test_without_flock_a_run_is_upgraded_and_a_lock_that_was_left_is_named(monkeypatch, capsys):
    enter("format_3/ppo")
    monkeypatch.setattr("fcntl.flock", no_flock)
    Path("run/.lock").write_text("4242\nanother-node\n")
    assert refusal(capsys, "upgrade", "run").endswith("delete run/.lock")
    Path("run/.lock").unlink()
    assert plainrl("upgrade", "run") == 0
    assert checkpoint()["format_version"] == FORMAT_VERSION
