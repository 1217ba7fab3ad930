"""Runs that earlier releases wrote open in every tool as they are, act as they did, and resume once upgraded."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from plainrl import load, load_policy, scripts
from plainrl.runs.migrate import todays_weights
from plainrl.runs.stored import FORMAT_VERSION
from tests.helpers.commands import checkpoint, log_rows, plainrl, refusal
from tests.helpers.evaluating import results
from tests.helpers.make_archive import add_checksums, write_archive
from tests.helpers.policy_fixtures import files
from tests.helpers.released import FORMATS, assert_acts_as_recorded, enter

PLAIN = [f"{archive}/{name}" for archive in FORMATS for name in scripts.NAMES]
KINDS = ["kinds_1/dql_chunks", "kinds_1/ppo_valves", "kinds_1/ddpg_joint", "kinds_2/td3_ids", "kinds_2/ppo_native"]
KINDS += ["kinds_2/ppo_pictures", "kinds_2/bcq_pictures", "kinds_2/bcq_joined", "kinds_2/ppo_adapter"]
KINDS += ["kinds_2/dql_relative_chunks", "kinds_2/iql_relative_dict"]
KINDS += [f"kinds_3/ppo_{name}" for name in ("pictures", "mask", "stack", "dict", "gru", "distributed")]
KINDS += [f"kinds_3/bcq_{name}" for name in ("pictures", "mask", "stack")]
KINDS += [f"kinds_3/iql_{name}" for name in ("dict", "named_targets", "statistics", "no_env", "shuffled")]
KINDS += [f"kinds_3/{name}" for name in ("ddpg_dict", "dql_chunks", "td3_n_step", "sac", "rebrac", "fql")]
TUNED = ["kinds_2/dql_tuned", "kinds_3/iql_tuned"]
EDITED = ["kinds_2/iql_edited", "kinds_2/ddpg_edited", "kinds_3/td3_wrapped"]
ALL = [*PLAIN, *KINDS, *TUNED, *EDITED]
TUNE = "--steps", 3, "--no-compile", "--threads", 1, "--eval-episodes", 1, "--run-dir", "tuned"


def quick(cases, *chosen):
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.long) for case in cases]


def naming(case):
    """The script, and the same as flags."""
    return ("run/script.py", ["--script", "run/script.py"]) if case in EDITED else (None, [])


def in_env(recorded):
    """The flags for a run that had no environment."""
    if "env_id" not in recorded or checkpoint()["settings"]["env_id"]:
        return []
    return ["--env-id", recorded["env_id"], "--env-kwargs", json.dumps(recorded.get("env_kwargs", {}))]


def assert_scores_as_recorded(recorded, *words):
    (row,) = results("run", "--episodes", 2, "--seed", 0, *in_env(recorded), *words)["policies"]
    assert row["returns"] == pytest.approx(recorded.get("returns", row["returns"]), abs=1e-3)
    assert row["return"] == pytest.approx(recorded.get("mean_return", row["return"]), abs=1e-3)


def test_every_format_has_its_archive():
    assert [f"format_{n + 1}" for n in range(FORMAT_VERSION)] == FORMATS


@pytest.mark.parametrize("case", ALL)
def test_it_opens_as_it_is_and_acts_as_it_did(case):
    recorded = enter(case)
    script, words = naming(case)
    before = files("run")
    for path in "run", "run/checkpoints/step_20.pt":
        assert_acts_as_recorded(load_policy(path, script).module, recorded)
    agent = load("run", script)
    obs = recorded["obs"]
    if agent.state_size:
        state = np.zeros((len(obs), agent.state_size))
        assert agent.sample(obs, state)[0].shape == agent.act(obs, state)[0].shape
        assert np.isfinite(agent.state_value(obs, state)).all()
    else:
        assert agent.sample(obs).shape == agent.act(obs).shape
        assert np.isfinite(agent.state_value(obs, steps_left=1)).all()
    assert_scores_as_recorded(recorded, *words)
    assert plainrl("collect", "run", "--steps", 5, "--out", "log.npz", *in_env(recorded), *words) == 0
    assert files("run") == before


@pytest.mark.parametrize("case", quick(ALL, "kinds_2/ddpg_edited"))
def test_it_exports(case):
    recorded = enter(case)
    _, words = naming(case)
    assert plainrl("export", "run", *words) == 0  # Which checks the model against the policy.
    session = onnxruntime.InferenceSession("run/policy.onnx")
    if len(session.get_inputs()) == 1 and "joined" not in case:
        (actions,) = session.run(None, {"obs": np.float32(recorded["obs"])})
        np.testing.assert_allclose(actions, recorded["actions"], atol=1e-4)


OFFLINE = [case for case in (*PLAIN, *KINDS) if "ql" in case or "rebrac" in case]


@pytest.mark.parametrize("case", quick(OFFLINE, "format_1/iql"))
def test_it_is_fine_tuned_and_estimated_from_its_log(case, capsys):
    recorded = enter(case)
    assert plainrl("finetune", "run", *TUNE, *in_env(recorded)) == 0
    assert checkpoint("tuned")["step"] == 3
    if "returns" in recorded and "/iql" in case:  # The other policies are random.
        assert float(log_rows("tuned")[0]["eval_return"]) == pytest.approx(recorded["returns"][0], abs=1e-3)
    assert plainrl("finetune", "--resume", "--run-dir", "tuned", "--steps", 4) == 0
    assert 0 <= results("run", "--dataset", "data.npz", "--fqe.steps", 2)["policies"][0]["off_log"] <= 1
    assert "trained on" not in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("archive", FORMATS)
def test_it_is_reported(archive):
    enter(f"{archive}/td3")
    assert plainrl("report", "..") == 0
    page = next(Path("..").glob("report*.md")).read_text()
    assert all(name in page for name in scripts.NAMES)


@pytest.mark.long
def test_every_kind_is_reported(capsys):
    enter("kinds_3/sac")
    shutil.rmtree("../iql_tuned/offline")  # It repeats another run.
    assert plainrl("report", "..", "--x-axis", "step", "--format") == 0
    page = Path("../report.md").read_text()
    assert all(name in page for name in scripts.RECIPES) and "left out" not in capsys.readouterr().err


def assert_goes_on_as_it_would_have(folder="run"):
    """The recorded weights are under an earlier format's names."""
    agent = load(folder)
    wanted = todays_weights(torch.load("weights_after_40.pt"), agent.module)
    found = agent.module.state_dict()
    assert agent.step == 40
    torch.testing.assert_close({key: found[key] for key in wanted}, wanted, atol=1e-5, rtol=1e-4)


# PPO now ignores the pixels that never change, and a run without an environment no longer holds rows out.
GO_ON_OTHERWISE = "kinds_2/ppo_adapter", "kinds_2/bcq_joined", "kinds_3/iql_no_env"
RESUMED = "format_1/iql", "format_1/td3", "format_2/bcq_discrete", "format_3/dql", "format_3/ddpg"
RESUMED += "kinds_2/ppo_pictures", "kinds_2/iql_relative_dict", "kinds_3/ppo_dict", "kinds_3/td3_n_step"
RESUME = "--resume", "--run-dir", "run", "--steps", "40"


@pytest.mark.parametrize("case", quick([*PLAIN, *KINDS], *RESUMED))
def test_it_upgrades_acts_as_it_did_and_resumes(case, capsys):
    recorded = enter(case)
    old = checkpoint()
    rows = log_rows()
    name = old["settings"]["algorithm"]
    if old["format_version"] < FORMAT_VERSION:
        assert "plainrl upgrade run" in refusal(capsys, name, *RESUME)
    assert plainrl("upgrade", "run") == 0
    for path in "run", "run/checkpoints/step_20.pt":
        assert_acts_as_recorded(load_policy(path).module, recorded)

    assert plainrl(name, *RESUME) == 0
    said = capsys.readouterr()
    assert "at step 20" in said.out and ("bit for bit" not in said.out + said.err or "native" in case)
    assert [{key: row[key] for key in rows[0]} for row in log_rows()[: len(rows)]] == rows
    assert checkpoint()["step"] == 40
    if "kinds" in case and case not in GO_ON_OTHERWISE:
        assert_goes_on_as_it_would_have()
    if "kinds_3" in case and name not in ("dql", "fql") and "env_id" not in recorded:  # Those two act at random.
        (row,) = results("run", "--episodes", 2, "--seed", 0)["policies"]
        assert row["return"] == pytest.approx(float(log_rows()[-1]["eval_return"]), abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("case", [case for case in KINDS if "kinds_3" in case])
def test_a_lone_script_resumes_an_upgraded_run_or_names_the_package(case):
    enter(case)
    assert plainrl("upgrade", "run") == 0
    script = scripts.load(checkpoint()["settings"]["algorithm"])
    try:
        script.train(script.parse_args(list(RESUME)))
    except script.UsageError as error:
        assert "`plainrl" in str(error) and checkpoint()["step"] == 20
        return
    assert checkpoint()["step"] == 40
    if case not in GO_ON_OTHERWISE:
        assert_goes_on_as_it_would_have()


WITH_DATA = [
    "format_1/iql",
    "format_3/bcq_discrete",
    "kinds_3/iql_statistics",
    "kinds_3/iql_shuffled",
    "kinds_3/iql_no_env",
]
WITH_DATA += ["kinds_3/dql_chunks", "kinds_3/bcq_mask", "kinds_3/bcq_stack", "kinds_3/bcq_pictures"]


@pytest.mark.parametrize("case", WITH_DATA)
def test_a_changed_dataset_is_refused(case, capsys):
    recorded = enter(case)
    arrays = dict(np.load("data.npz"))
    arrays["rewards"][3] += 1
    np.savez("data.npz", **arrays)
    if "ql" in case:
        assert "not the data" in refusal(capsys, "finetune", "run", *TUNE, *in_env(recorded))
    assert plainrl("upgrade", "run") == 0
    assert "not the data" in refusal(capsys, checkpoint()["settings"]["algorithm"], *RESUME)


def resume_tuning(folder, *words):
    assert plainrl("upgrade", folder) == 0
    assert plainrl("finetune", *words, "--resume", "--run-dir", folder, "--steps", 40) == 0
    assert_goes_on_as_it_would_have(folder)


def test_a_fine_tuning_run_of_format_1_goes_on_as_it_would_have():
    enter("format_1/iql")
    source = Path("run").resolve()
    enter("finetune_1/iql")
    shutil.copy(source.with_name("data.npz"), "data.npz")
    resume_tuning("tuned", source)


@pytest.mark.long
@pytest.mark.parametrize("source", [[], ["offline"]])
@pytest.mark.parametrize("case", TUNED)
def test_a_fine_tuning_run_goes_on_as_it_would_have_also_in_the_middle_of_a_chunk(case, source):
    enter(case)
    resume_tuning("run", *source)


@pytest.mark.long
def test_the_archive_of_todays_format_can_be_written(tmp_path):
    write_archive(tmp_path / "new.zip")
    shutil.unpack_archive("new.zip")
    for name in scripts.NAMES:
        assert_acts_as_recorded(load_policy(f"{name}/run").module, json.loads(Path(name, "actions.json").read_text()))
    with pytest.raises(AssertionError, match="exists"):
        write_archive(tmp_path / "new.zip")


def test_a_release_adds_the_checksum_of_every_script_and_recipe_once():
    file = Path("released.txt")
    file.write_text("earlier\n")
    add_checksums(file)
    add_checksums(file)
    first, *added = file.read_text().split()
    assert first == "earlier" and len(added) == 2 * 13
    assert scripts.load("ppo_pixels").CHECKSUM in added
