"""What the tools that take a run share: columns' names, joined actions, home folders and memory limits."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import plainrl
from plainrl import collect, evaluate, export, finetune, load_policy
from plainrl.evaluation.fqe import Settings
from plainrl.evaluation.matching import read_log
from tests.helpers.commands import ROOT, random_log, tiny_run
from tests.helpers.policy_fixtures import bandit, exported, refusal, run_tool, save_run, train

MULTI = "PolicyTestCounterMulti-v0"
NOTES = {"action_table": [[0, 1], [2, 0], [2, 1]], "action_columns": ["valve", "pump"], "categories": {"a": ["b"]}}


def save_joined(file, obs_name="count", **notes):
    arrays = random_log(obs_dim=1, episode=120) | {"actions": np.arange(120) % 3, "obs_names": [obs_name]}
    np.savez(file, **arrays | {"rewards": arrays["actions"] == 1}, plainrl=json.dumps(NOTES | notes))


def test_joined_actions_become_columns_again_and_names_reach_the_model_and_the_messages(capsys):
    save_joined("data.npz")
    train("bcq_discrete", env_id=None, steps=40, lr=0.03, gamma=0.0, n_step=1, unlikely_action_threshold=0.0)
    obs = np.float32([[0], [1], [-1]])
    for source in "run", "run/checkpoints/step_40.pt":
        run_tool(export, source, "--overwrite")
        session = onnxruntime.InferenceSession("run/policy.onnx")
        np.testing.assert_array_equal(session.run(None, {"obs": obs})[0], exported(obs), strict=True)
        about = json.loads(session.get_modelmeta().custom_metadata_map["plainrl"])
        assert about.items() >= (NOTES | {"obs_names": ["count"]}).items()
    assert "action: int64 [batch, 2] (valve, pump)" in capsys.readouterr().out
    agent = plainrl.load("run")
    assert agent.act(obs).tolist() == exported(obs).tolist() == [[2, 0]] * 3
    assert agent.q_value([0], NOTES["action_table"]).argmax() == 1

    run_tool(collect, "run", "--env-id", MULTI, "--steps", 5, "--out", "log.npz")
    log = np.load("log.npz")
    assert log["actions"].tolist() == exported(log["observations"]).tolist()
    results = evaluate.evaluate(evaluate.Args((Path("run"),), MULTI, episodes=1))
    assert results["policies"][0]["return"] == log["rewards"].sum()
    assert log["action_names"].tolist() == ["valve", "pump"]
    run_tool(collect, "run", "--env-id", MULTI, "--steps", 50, "--epsilon", 1, "--out", "wild.npz")
    data, _ = read_log("wild.npz", [load_policy("run")], None, "auto", None)
    columns, table = np.load("wild.npz")["actions"].tolist(), NOTES["action_table"]
    assert data.action[:, 0].clip(max=3).tolist() == [table.index(row) if row in table else 3 for row in columns]
    assert "observes obs[1] (count)" in refusal(capsys, evaluate, "run", "--env-id", "Pendulum-v1")
    assert "acts from [0, 0] to [2, 1]" in refusal(
        capsys, evaluate, "run", "--env-id", "PolicyTestCounterSmallMulti-v0"
    )

    save_joined("other.npz", action_table=[[0, 0], [0, 1], [2, 1]])
    assert "other combinations" in refusal(capsys, evaluate, "run", "--dataset", "other.npz")


def test_a_log_with_its_columns_in_another_order_is_refused(capsys):
    save_run("run", "td3", "Pendulum-v1", notes={"obs_names": ["x", "y", "speed"]})
    np.savez("log.npz", **random_log(), obs_names=["y", "x", "speed"])
    assert "(x, y, speed)" in refusal(capsys, evaluate, "run", "--dataset", "log.npz")


def test_one_hot_columns_are_read_by_their_values(capsys):
    def about(*cities):
        return {"obs_names": [f"city={city}" for city in cities], "categories": {"city": list(cities)}}

    save_run("run", "td3", "Pendulum-v1", notes=about("Oslo", "Paris", "Rome"))
    save_run("other", "td3", "Pendulum-v1", notes=about("Bern", "Oslo", "Paris"))
    for cities, wanted in [("Bern Oslo Paris", [[0, 0, 0], [1, 0, 0], [0, 1, 0]]), ("Rome", [[0, 0, 1]])]:
        notes, obs = about(*cities.split()), np.eye(len(wanted))
        arrays = bandit(obs[:, 0] / 2, obs[:, 0], obs)
        np.savez("log.npz", **arrays, obs_names=notes["obs_names"], plainrl=json.dumps(notes))
        data, _ = read_log("log.npz", [load_policy("run")], None, "auto", None)
        assert data.obs.tolist() == data.next_obs.tolist() == wanted
    assert "never saw city = Bern" in capsys.readouterr().err
    assert "same order" in refusal(capsys, evaluate, "run", "other", "--dataset", "log.npz")


def test_a_run_on_minari_data_keeps_the_recorded_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    recorded = "--env-id", "PolicyTestCounter-v0", "--env-kwargs", '{"bonus": 100}', "--time-limit", 3
    run_tool(collect, "random", *recorded, "--steps", 30, "--minari-id", "me/bonus-v0")
    tiny_run("iql", dataset="me/bonus-v0", env_id=None, steps=1)
    capsys.readouterr()
    assert 300 <= evaluate.evaluate(evaluate.Args((Path("run"),), episodes=1))["policies"][0]["return"] <= 303
    data = collect.collect(collect.Args(("run",), Path("more.npz"), steps=6))
    assert data.reward.min() >= 100 and data.truncated.sum() == 2 and "records" not in capsys.readouterr().err
    tuning = "--steps", 1, "--no-compile", "--threads", 1, "--eval-episodes", 1
    for tool, words in (evaluate, ("--episodes", 1)), (finetune, tuning):
        run_tool(tool, "run", *recorded[:2], *words)
        assert 'with {"bonus": 100, "max_episode_steps": 3}' in capsys.readouterr().err


def test_finetune_refuses_other_members_of_the_same_size(capsys):
    arrays = random_log(obs_dim=1) | {"actions": np.tile([0.5, 20.0], (120, 1))}
    for name in "observations", "next_observations":
        arrays |= {f"{name}/a": np.tile(arrays[name], 2), f"{name}/b": arrays.pop(name)}
    np.savez("data.npz", **arrays)
    tiny_run("iql", env_id=None, steps=1)
    line = refusal(capsys, finetune, "run", "--env-id", "PolicyTestCounterNested-v0", "--threads", 1)
    assert "observes obs/a[2], obs/b[1]" in line


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    np.savez(home / "data.npz", **random_log())
    train("iql", dataset=str(home / "data.npz"), run_dir="~/run", env_kwargs={"max_episode_steps": 3})
    run, script = Path("~/run"), Path("~/run/script.py")
    run_tool(collect, run, "--steps", 3, "--out=~/a.npz", "--script", script)
    collect.collect(collect.Args((str(run),), Path("~/b.npz"), steps=3))
    short = Settings(steps=1, seeds=1)
    evaluate.evaluate(evaluate.Args((run,), dataset="~/data.npz", fqe=short, json=Path("~/c.json"), script=script))
    export.export(export.Args(run, Path("~/d.onnx")))
    tuning = finetune.Args(str(run), 1, dataset="~/data.npz", run_dir="~/e", compile=False, threads=1, eval_episodes=1)
    finetune.finetune(tuning)
    assert plainrl.load("~/e", "~/e/script.py").step == 1
    assert sorted(path.name for path in home.iterdir()) == [
        "a.npz",
        "b.npz",
        "c.json",
        "d.onnx",
        "data.npz",
        "e",
        "run",
    ]
    assert list(tmp_path.iterdir()) == [home]


UNDER_A_LIMIT = """
import resource, sys
from plainrl.errors import exit_codes
from pathlib import Path
from plainrl import collect, evaluate, finetune

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 10**9, used + 10**9))
for line in sys.stdin:
    tool, *words = line.split()
    try:
        with exit_codes():
            globals()[tool].main(words)
    except SystemExit as stop:
        print("exit", stop.code)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sizes_that_a_ulimit_rules_out_get_one_line_each(monkeypatch):
    train("iql", steps=1)
    commands = ["evaluate run --threads 200", "evaluate run --dataset log.npz --fqe.batch-size 1e6"]
    commands += ["collect run --out a.npz --threads 200", "collect run --out a.npz --steps 2e7"]
    commands += ["finetune run --threads 200", "finetune run --steps 1e8"]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_LIMIT], input="\n".join(commands), text=True, capture_output=True
    )
    lines = done.stderr.splitlines()
    assert done.stdout.count("exit 2") == len(lines) == len(commands) and all("GB of memory" in line for line in lines)
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "run"]
