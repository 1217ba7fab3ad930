"""The commands and the data behind the published scores."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.scores import hopper_data, plots, results
from benchmarks.scores.experiments import COLLECTED, FROM_PUBLIC, PEER, TASKS
from plainrl import scripts
from plainrl.errors import TrainingError, UsageError
from plainrl.sweeps.records import Record, read_run
from plainrl.training import arguments, collect
from tests.helpers.support import ROOT, small_run


def test_the_medium_policy_is_the_first_that_is_neither_poor_nor_good():
    curves = [1, 2, 9, 4], [np.nan, 9, 5, 6], [8, 8, 8, 8]
    runs = [Record(Path(), {}, {"step": np.arange(1, 5), "eval_return": np.array(curve)}, True) for curve in curves]
    run, step = hopper_data.medium_policy(runs, 5, 8)
    assert run is runs[1] and step == 3
    with pytest.raises(TrainingError, match="no run scored 10 to 12"):
        hopper_data.medium_policy(runs, 10, 12)


def test_replay_data_is_the_start_of_the_buffer_with_its_time_limits_marked():
    small_run("td3", steps=500, learning_starts=490, buffer_size=500, eval_freq=0, save_freq=0, log_freq=200)
    run = read_run(Path("run"))
    data = hopper_data.experience(run, 450, obs_dim=3)
    assert np.flatnonzero(data.truncated).tolist() == [199, 399, 449] and not data.terminated.any()
    assert data.returns[:2] == pytest.approx(run.log["episodic_return"][:2]) and data.action.shape == (450, 1)
    run.settings["buffer_size"] = 499
    with pytest.raises(UsageError, match="overwrote its first steps"):
        hopper_data.experience(run, 450, obs_dim=3)


def test_a_stopped_collection_does_not_pass_for_the_dataset(monkeypatch):
    args, file, episodes = (
        collect.Args(("random",), env_id="Pendulum-v1", steps=600),
        Path("log.npz"),
        collect.play,
    )

    def stopped(*given):
        yield next(episodes(*given))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(collect, "play", stopped)
        results.collect_whole(file, args)
    assert not file.exists()
    results.collect_whole(file, args)
    assert len(np.load(file)["rewards"]) == 600


@pytest.mark.parametrize("task", COLLECTED)
def test_a_fault_in_making_a_tasks_data_is_one_line(task, monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setattr(sys, "argv", ["results.py", "--tasks", task, "--out", "file"])
    Path("configs").symlink_to(ROOT / "configs")
    with pytest.raises(SystemExit) as stop:
        results.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and "--out" in line


@pytest.mark.parametrize("task", FROM_PUBLIC)
@pytest.mark.parametrize("flags, cause", [([], "give --data"), (["--data", "empty"], "there is no empty/")])
def test_a_missing_public_file_is_one_line(task, flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["results.py", "--tasks", task, *flags])
    with pytest.raises(SystemExit) as stop:
        results.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in line


def test_a_peers_curve_is_kept_beside_the_curves_that_were_not_run_again(monkeypatch):
    monkeypatch.setattr(results, "CURVES", Path())
    header = "label,seed,step,seconds,eval_return,episodic_return"
    Path("hopper-peer.csv").write_text(f"{header}\nTD3,2,5,1.00,7.00,\nSB3,1,5,1.00,9.00,\n")
    Path("out/hopper-peer/sb3").mkdir(parents=True)
    Path("out/hopper-peer/sb3/seed=1.json").write_text(json.dumps([{"step": 10, "seconds": 2, "eval_return": 3.5}]))
    results.keep_curves("hopper-peer", Path("out"))
    assert Path("hopper-peer.csv").read_text().split() == [header, "TD3,2,5,1.00,7.00,", "SB3,1,10,2.00,3.50,"]


def test_every_experiment_is_accepted_by_its_script():
    Path("configs").symlink_to(ROOT / "configs")
    commands = [command.split() for runs in TASKS.values() for command in runs.values()]
    for name, *words in (command for command in commands if command[0] != PEER):
        script, args = arguments.parse(scripts.load(name), words)
        assert isinstance(args, script.Args)


def test_every_curve_has_its_command_and_every_plot_its_task():
    for path in plots.CURVES.iterdir():
        assert set(plots.read_curves(path.stem)) <= set(TASKS[path.stem])
    assert {task for titles in plots.PLOTS.values() for task in titles} <= set(TASKS)
