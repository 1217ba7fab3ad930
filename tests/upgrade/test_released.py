"""Runs that earlier releases wrote open in every tool as they are, act as they did, and resume once upgraded."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from plainrl import load, load_policy, scripts
from plainrl.runs.stored import FORMAT_VERSION
from tests.helpers.commands import checkpoint, log_rows, plainrl, refusal
from tests.helpers.evaluating import results
from tests.helpers.make_archive import write_archive
from tests.helpers.policy_fixtures import files
from tests.helpers.released import FORMATS, assert_acts_as_recorded, enter

PLAIN = [f"{archive}/{name}" for archive in FORMATS for name in scripts.NAMES]
KINDS = ["kinds_1/dql_chunks", "kinds_1/ppo_valves", "kinds_1/ddpg_joint", "kinds_2/td3_ids", "kinds_2/ppo_native"]
KINDS += ["kinds_2/ppo_pictures", "kinds_2/bcq_pictures", "kinds_2/bcq_joined", "kinds_2/ppo_adapter"]
KINDS += ["kinds_2/dql_relative_chunks", "kinds_2/iql_relative_dict"]
TUNED, EDITED = "kinds_2/dql_tuned", ["kinds_2/iql_edited", "kinds_2/ddpg_edited"]
TUNE = "--steps", 3, "--no-compile", "--threads", 1, "--eval-episodes", 1, "--run-dir", "tuned"


def quick(cases, *chosen):
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.long) for case in cases]


def naming(case):
    """The script, and the same as flags."""
    return ("run/script.py", ["--script", "run/script.py"]) if case in EDITED else (None, [])


def test_every_format_has_its_archive():
    assert [f"format_{n + 1}" for n in range(FORMAT_VERSION)] == FORMATS


@pytest.mark.parametrize("case", [*PLAIN, *KINDS, TUNED, *EDITED])
def test_it_opens_as_it_is_and_acts_as_it_did(case, capsys):
    recorded, (script, words) = enter(case), naming(case)
    before = files("run")
    for path in "run", "run/checkpoints/step_20.pt":
        assert_acts_as_recorded(load_policy(path, script).module, recorded)
    agent = load("run", script)
    actions = agent.sample(recorded["obs"])
    assert actions.shape == agent.act(recorded["obs"]).shape
    assert np.isfinite(agent.state_value(recorded["obs"], steps_left=1)).all()
    env = ["--env-id", recorded["env_id"]] if case.endswith("joined") else []
    (row,) = results("run", "--episodes", 2, *env, *words)["policies"]
    assert row["returns"] == pytest.approx(recorded.get("returns", row["returns"]), abs=1e-3)
    assert plainrl("collect", "run", "--steps", 5, "--out", "log.npz", *env, *words) == 0
    assert files("run") == before and "another version" not in capsys.readouterr().err


@pytest.mark.parametrize("case", quick([*PLAIN, *KINDS, TUNED, *EDITED], "kinds_2/ddpg_edited"))
def test_it_exports(case):
    recorded, (_, words) = enter(case), naming(case)
    assert plainrl("export", "run", *words) == 0  # Which checks the model against the policy.
    session = onnxruntime.InferenceSession("run/policy.onnx")
    if len(session.get_inputs()) == 1 and "joined" not in case:
        (actions,) = session.run(None, {"obs": np.float32(recorded["obs"])})
        np.testing.assert_allclose(actions, recorded["actions"], atol=1e-4)


OFFLINE = [case for case in (*PLAIN, *KINDS) if "ql" in case]


@pytest.mark.parametrize("case", quick(OFFLINE, "format_1/iql"))
def test_it_is_fine_tuned_and_estimated_from_its_log(case, capsys):
    enter(case)
    assert plainrl("finetune", "run", *TUNE) == 0
    assert checkpoint("tuned")["step"] == 3
    assert 0 <= results("run", "--dataset", "data.npz", "--fqe.steps", 2)["policies"][0]["off_log"] <= 1
    assert "trained on" not in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("archive", FORMATS)
def test_it_is_reported(archive):
    enter(f"{archive}/td3")
    assert plainrl("report", "..") == 0
    page = next(Path("..").glob("report*.md")).read_text()
    assert all(name in page for name in scripts.NAMES)


RESUMED = "format_1/iql", "format_1/td3", "format_2/bcq_discrete", "format_3/dql", "format_3/ddpg"
RESUMED += "kinds_2/ppo_pictures", "kinds_2/iql_relative_dict"


@pytest.mark.parametrize("case", quick([*PLAIN, *KINDS], *RESUMED))
def test_it_upgrades_acts_as_it_did_and_resumes(case, capsys):
    recorded, old, rows = enter(case), checkpoint(), log_rows()
    name = old["settings"]["algorithm"]
    resume = name, "--resume", "--run-dir", "run", "--steps", 40
    if old["format_version"] < FORMAT_VERSION:
        assert "plainrl upgrade run" in refusal(capsys, *resume)
    assert plainrl("upgrade", "run") == 0
    for path in "run", "run/checkpoints/step_20.pt":
        assert_acts_as_recorded(load_policy(path).module, recorded)

    assert plainrl(*resume) == 0
    said = capsys.readouterr()
    assert "at step 20" in said.out and ("bit for bit" not in said.err or "native" in case)
    assert [{key: row[key] for key in rows[0]} for row in log_rows()[: len(rows)]] == rows
    new = checkpoint()
    assert new["step"] == 40
    if "kinds" in case and "adapter" not in case:  # Some of its pixels never change, which PPO now ignores.
        wanted = torch.load("weights_after_40.pt")
        torch.testing.assert_close({key: new["agent"][key] for key in wanted}, wanted, atol=1e-5, rtol=1e-4)


def resume_tuning(folder, source):
    assert plainrl("upgrade", folder) == 0
    flags = "--critic-warmup", checkpoint(folder)["settings"]["critic_warmup"], "--no-compile", "--threads", 1
    assert plainrl("finetune", source, "--resume", "--run-dir", folder, "--steps", 40, *flags) == 0
    wanted, found = torch.load("weights_after_40.pt"), checkpoint(folder)["agent"]
    wanted = {key: value for key, value in wanted.items() if ".bounds." not in key}
    torch.testing.assert_close({key: found[key] for key in wanted}, wanted, atol=1e-5, rtol=1e-4)


def test_a_fine_tuning_run_of_format_1_goes_on_as_it_would_have():
    enter("format_1/iql")
    source = Path("run").resolve()
    enter("finetune_1/iql")
    shutil.copy(source.with_name("data.npz"), "data.npz")
    resume_tuning("tuned", source)


@pytest.mark.long
def test_a_fine_tuning_run_goes_on_in_the_middle_of_a_chunk():
    enter(TUNED)
    resume_tuning("run", "offline")


@pytest.mark.long
def test_the_archive_of_todays_format_can_be_written(tmp_path):
    write_archive(tmp_path / "new.zip")
    shutil.unpack_archive("new.zip")
    for name in scripts.NAMES:
        assert_acts_as_recorded(load_policy(f"{name}/run").module, json.loads(Path(name, "actions.json").read_text()))
