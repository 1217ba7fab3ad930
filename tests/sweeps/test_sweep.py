"""The sweep on one machine. Most tests use a stand-in script, which starts in milliseconds."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from plainrl.sweeps import sweep
from tests.helpers.commands import (
    ROOT,
    checkpoint,
    finish,
    plainrl,
    run_names,
    same_weights,
    script_words,
    start,
    wait_for,
)

STAND_IN = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[sys.argv.index("--run-dir") + 1])
folder.mkdir(exist_ok=True)
(folder / "args.json").write_text("{}")
with (folder / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
print("Given", os.environ["OMP_NUM_THREADS"], os.environ.get("CUDA_VISIBLE_DEVICES"))
if "bad" in sys.argv and not pathlib.Path("fixed").exists():
    sys.exit("Error: this value is bad.")
(folder / "summary.json").write_text("{}")
"""


@pytest.fixture
def run(capsys):
    Path("mine.py").write_text(STAND_IN)
    return lambda *words: (plainrl("sweep", "--out", "out", *words), *capsys.readouterr())


def calls(name):
    return [json.loads(line) for line in Path("out", name, "calls").read_text().splitlines()]


@pytest.mark.long
def test_a_sweep_killed_half_way_gives_the_same_policies():
    count, grid = 4, ["--seeds", 1, 2, "--grid", "lr=0.001,0.01", "--jobs", 1]
    words = [*grid, *script_words("bcq_discrete", steps=600, save_freq=50, log_freq=0, eval_freq=0, env_id=None)]
    finish(start("sweep", "--out", "whole", *words))

    def under_way():
        started = {path.parts[1] for path in Path("killed").glob("*/checkpoints/step_100.pt")}
        late = {path.parts[1] for path in Path("killed").glob("*/checkpoints/step_400.pt")}
        return started - late if len(run_names("killed")) >= count // 2 else set()

    process = start("sweep", "--out", "killed", *words)
    wait_for(under_way, process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    done = {log: log.read_text() for path in Path("killed/logs").glob("*.done") for log in [path.with_suffix(".log")]}
    finish(start("sweep", "--out", "killed", *words))

    assert len(run_names("whole")) == count and run_names("killed") == run_names("whole")
    assert 0 < len(done) < count and all(log.read_text() == text for log, text in done.items())
    logs = "".join(log.read_text() for log in Path("killed/logs").glob("*.log"))
    assert any(line.startswith("Running in") and " at step 0," not in line for line in logs.splitlines())
    for name in run_names("whole"):
        assert same_weights(f"whole/{name}", f"killed/{name}")
    biases = {checkpoint(f"whole/{name}")["agent"]["policy.q.0.bias"].sum().item() for name in run_names("whole")}
    assert len(biases) == count


@pytest.mark.long
@pytest.mark.parametrize(
    "number, send", [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGHUP, os.killpg)]
)
def test_a_signal_lets_the_runs_save(number, send):
    process = start("sweep", "--out", "out", "--jobs", 1, *script_words("td3", steps=10**6, save_freq=0, eval_freq=0))
    log = Path("out/td3_seed=1/training_log.csv")
    wait_for(lambda: log.exists() and log.stat().st_size > 50, process)
    send(process.pid, number)
    _, errors = finish(process, 128 + number)
    assert "same command again" in errors and "Traceback" not in errors
    assert checkpoint("out/td3_seed=1")["step"] >= 10 and not Path("out/td3_seed=2").exists()


def test_a_run_that_another_process_holds_is_waited_for_and_not_started_twice(run):
    with filelock.FileLock("out/mine_seed=1/.lock"):
        process = start("sweep", "--out", "out", "--seeds", 1, 2, "--", "mine.py", "--device", "cpu")
        assert "2 runs" in process.stdout.readline() and "mine_seed=1 is still going" in process.stdout.readline()
        assert "mine_seed=2 finished" in process.stdout.readline() and not Path("out/mine_seed=1/calls").exists()
    finish(process)
    assert len(calls("mine_seed=1")) == 1


def test_it_runs_where_there_is_no_fcntl_or_sighup_and_its_last_command_works(run):
    without = "import signal, sys; sys.modules['fcntl'] = None; del signal.SIGHUP; from plainrl.cli import main; main()"
    words = "sweep", "--out", "out", "--seeds", "1", "--", "mine.py", "--device", "cpu"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", without, *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and run_names("out") == ["mine_seed=1"]
    report = subprocess.run(done.stdout.rpartition("scores: ")[2], shell=True, capture_output=True, text=True)
    assert "out holds no run with a log" in report.stderr  # The stand-in writes none.


def test_one_failure_stops_nothing_else_and_is_tried_again(run):
    words = "--seeds", "1", "--grid", "mode=bad,good", "--jobs", "1", "--", "mine.py"
    code, _, errors = run(*words)
    assert code == 1 and run_names("out") == ["mine_mode=good_seed=1"]
    assert "mine_mode=bad_seed=1: Error: this value is bad." in errors and "logs/mine_mode=bad_seed=1.log" in errors
    Path("fixed").touch()
    assert run(*words)[0] == 0
    assert [len(calls(name)) for name in run_names("out")] == [2, 1]


def test_a_changed_command_or_a_deleted_run_is_not_skipped(run):
    for steps in "10", "10", "20":
        assert run("--seeds", "1", "--", "mine.py", "--steps", steps)[0] == 0
    assert [(call[1], "--resume" in call) for call in calls("mine_seed=1")] == [("10", False), ("20", True)]
    Path("out/mine_seed=1").rename("moved")
    assert run("--seeds", "1", "--", "mine.py", "--steps", "20")[0] == 0
    assert "--resume" not in calls("mine_seed=1")[0]


def test_a_changed_setting_is_refused_and_the_order_of_the_grid_is_none(run):
    assert run("--seeds", "1", "--grid", "a=1", "b=2", "--", "mine.py", "--gamma", "0.9")[0] == 0
    for changed in ["--gamma", "0.8"], []:
        code, _, errors = run("--seeds", "1", "--grid", "a=1", "b=2", "--", "mine.py", *changed)
        assert code == 2 and "another --gamma" in errors
    assert run("--seeds", "1", "--grid", "b=2", "a=1", "--", "mine.py", "--gamma", "0.9")[0] == 0
    assert [len(calls(name)) for name in run_names("out")] == [1]


def test_values_reach_the_script_as_text_and_stay_inside_the_folder(run):
    odd = "../a b; $(touch x)"
    grid = (
        "--grid",
        "hidden_sizes=8 8",
        "on=true",
        "--grid",
        "off=False",
        "shift=-1",
        f"dataset={odd},../a-b; $(touch x)",
    )
    assert run("--seeds", "7", "--threads", "3", *grid, "--", "mine.py")[0] == 0
    assert len(run_names("out")) == 2 and {path.name for path in Path().iterdir()} == {"mine.py", "out"}
    wanted = ["--dataset", odd, "--hidden-sizes", "8", "8", "--no-off", "--on", "--shift", "-1", "--seed", "7"]
    assert [*wanted, "--threads", "3"] in [calls(name)[0][:-2] for name in run_names("out")]


@pytest.mark.parametrize(
    "words, named",
    [
        ("", "no script"),
        ("-- nothing.py", "nothing.py is not a script"),
        ("--grid tau -- iql.py", "cannot read --grid tau"),
        ("--grid tau=0.7,,0.9 -- iql.py", "cannot read --grid"),
        ("--grid tau=0.7,0.7 -- iql.py", "repeats a value"),
        ("--grid tau=0.7 tau=0.9 -- iql.py", "--tau is given twice"),
        ("--grid batch-size=8 -- iql.py --batch_size=4", "--batch-size is given twice"),
        ("--grid tua=0.7 -- iql.py", "--tua"),
        ("--grid discount=0.7 gamma=0.8 -- iql.py", "--gamma is given twice"),
        ("--grid tau=0.7,0.9 -- iql.py --gamma 2", "--gamma is 2"),
        ("-- iql.py --dataset missing.npz", "missing.npz does not exist"),
        ("iql.py --steps 5", "two hyphens"),
        ("--grid tau=high -- iql.py", "--tau"),
        ("--grid seed=1,2 -- iql.py", "use --seeds"),
        ("-- iql.py --run-dir x", "use --out"),
        ("--seeds 1 1 -- iql.py", "--seeds"),
        ("--jobs 0 -- iql.py", "--jobs"),
        ("--threads 10000 -- iql.py", "--threads"),
        ("--grid hidden-sizes=256,256 -- iql.py", "in brackets"),
        ("--grid hidden-sizes=[8,8 -- iql.py", "cannot read --grid"),
        ("-- mine.py --config missing.toml", "cannot read --config missing.toml"),
        ("-- iql.py --device cuda:99", "cuda:99 is not among"),
        ("--slurm --slurm-gpus 1 -- iql.py --device cuda:1", "write --device cuda"),
        ("--slurm-gpus 1 -- iql.py", "need --slurm"),
        ("--slurm -- iql.py", "sbatch was not found"),
        ("--out mine.py/out -- iql.py", "--out"),
    ],
)
def test_bad_input_exits_2_and_starts_nothing(run, words, named, monkeypatch):
    monkeypatch.setenv("PATH", "")
    code, _, errors = run(*words.split())
    assert code == 2 and named in errors.splitlines()[-1] and not Path("out").exists()


def given():
    return [log.read_text().splitlines()[-1] for log in sorted(Path("out/logs").glob("*.log"))]


@pytest.mark.parametrize(
    "words, wanted",
    [("--threads 2 -- mine.py --device cpu", ["2 4,6"] * 3), ("--jobs 3 -- mine.py", ["1 4", "1 6", "1 4"])],
)
def test_threads_and_gpus_are_shared_out(run, words, wanted, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert run(*words.split())[0] == 0 and given() == [f"Given {each}" for each in wanted]


@pytest.mark.parametrize("words", ["-- mine.py --device cuda:1", "--grid device=cuda:0,cuda:1 -- mine.py"])
def test_a_gpu_that_is_named_stays_visible_under_its_number(run, words, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert run("--seeds", "1", *words.split())[0] == 0
    assert set(given()) == {"Given 1 4,6"}


def test_a_million_runs_are_refused_before_they_are_listed(run):
    values = ",".join(map(str, range(1, 101)))
    code, _, errors = run("--seeds", "1", "--grid", *(f"{name}={values}" for name in "abc"), "--", "mine.py")
    assert code == 2 and "1,000,000 runs" in errors and "10,000" in errors and not Path("out").exists()


def test_lists_and_json_in_the_grid_reach_the_script_whole(run):
    grid = "hidden-sizes=[8,8], (4, 4),16", 'env-kwargs={"g": 3.0, "x": [1, 2]},{}'
    assert run("--seeds", "1", "--jobs", "6", "--grid", *grid, "--", "mine.py")[0] == 0 and len(run_names("out")) == 6
    wanted = ["--env-kwargs", '{"g": 3.0, "x": [1, 2]}', "--hidden-sizes", "4", "4", "--seed"]
    assert wanted in [calls(name)[0][:6] for name in run_names("out")]


def test_another_spelling_is_not_another_setting(run):
    first = "--batch-size", "1000", "--hidden-sizes", "8", "8", "--env-kwargs", '{"g": 3, "m": 1}'
    assert run("--seeds", "1", "--", "mine.py", *first)[0] == 0
    second = "--seeds", "1", "--", "mine.py", "--batch_size=1e3", "--hidden-sizes", "8,8", "--env-kwargs"
    assert run(*second, '{"m":1,"g":3.0}')[0] == 0
    code, _, errors = run(*second, '{"m":1,"g":4}')
    assert code == 2 and "another --env-kwargs" in errors


def test_a_config_counts_by_what_it_holds(run):
    def sweep_with(text, name="a.toml"):
        Path(name).write_text(text)
        return run("--seeds", "1", "--", "mine.py", f"--config={name}", "--tau", "0.9")

    assert sweep_with("lr = 1e-3\nsteps = 10\ntau = 0.5")[0] == 0
    assert sweep_with("# Tidied.\nsteps = 10\ntau = 0.5\nlr = 0.001")[0] == 0 and len(calls("mine_seed=1")) == 1
    for changed in "lr = 2e-3\nsteps = 10", "steps = 10":
        code, _, errors = sweep_with(changed)
        assert code == 2 and "another --lr in the flags or the --config file" in errors
    assert sweep_with("lr = 1e-3\nsteps = 20\ntau = 0.5")[0] == 0 and calls("mine_seed=1")[1][-1] == "--resume"
    assert sweep_with("lr = 1e-3\nsteps = 20", "moved.toml")[0] == 0


def test_a_config_that_changes_during_the_sweep_starts_no_further_run(run):
    Path("a.toml").write_text("lr = 1")
    Path("mine.py").write_text(STAND_IN + "pathlib.Path('a.toml').write_text('lr = 2')")
    code, _, errors = run("--seeds", "1", "2", "--jobs", "1", "--", "mine.py", "--config", "a.toml")
    assert code == 1 and "a.toml has changed since the sweep began" in errors and run_names("out") == ["mine_seed=1"]


@pytest.mark.parametrize("name", ["data.npz", "me/arm-v0"])
def test_a_dataset_may_move_and_may_not_be_replaced(name, run, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
    file = Path(name) if name == "data.npz" else Path("minari", name, "data/metadata.json")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("first")
    words = "--seeds", "1", "--", "mine.py", "--dataset"
    assert run(*words, name)[0] == 0
    file.write_text("other")
    code, printed, errors = run(*words, name)
    assert code == 2 and "trained on other data" in errors and "All finished" not in printed
    Path("moved.npz").write_text("first")
    assert run(*words, "moved.npz")[0] == 0


def test_a_dataset_that_is_replaced_during_the_sweep_starts_no_further_run(run):
    Path("data.npz").write_text("first")
    Path("mine.py").write_text(STAND_IN + "pathlib.Path('data.npz').write_text('other')")
    code, _, errors = run("--seeds", "1", "2", "--jobs", "1", "--", "mine.py", "--dataset", "data.npz")
    assert code == 1 and "data.npz has changed since the sweep began" in errors and run_names("out") == ["mine_seed=1"]


# It passes the first SIGTERM over, and stops the sweep again. It then saves on the second, or never ends.
STUBBORN = """
import os, pathlib, signal, time

def first(*_):
    signal.signal(signal.SIGTERM, {})
    os.kill(os.getppid(), signal.SIGTERM)

pathlib.Path("pid").write_text(str(os.getpid()))
signal.signal(signal.SIGTERM, first)
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(120)
"""
SAVES = "lambda *_: (open('saved', 'w'), os._exit(143))"


@pytest.mark.parametrize(
    "second", [SAVES, pytest.param("signal.SIG_IGN", marks=pytest.mark.long)], ids=["saves", "hangs"]
)
def test_a_sweep_that_is_stopped_twice_leaves_no_run_alive(second, run):
    Path("mine.py").write_text(STUBBORN.format(second))
    assert run("--seeds", "1", "--", "mine.py", "--device", "cpu")[0] == 143
    assert Path("saved").exists() == (second == SAVES)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


@pytest.mark.long
def test_without_flock_a_killed_runs_lock_is_named_and_not_waited_for():
    Path("sitecustomize.py").write_text("import fcntl, tests.helpers.commands as c; fcntl.flock = c.no_flock")
    environment = {"PYTHONPATH": os.pathsep.join([os.getcwd(), str(ROOT)])}
    words = "sweep", "--out", "out", "--seeds", 1, *script_words("td3")
    lock = Path("out/td3_seed=1/.lock").resolve()
    lock.parent.mkdir(parents=True)
    lock.write_text("4242\nanother-node\n")
    assert f"delete {lock}" in finish(start(*words, environment=environment), 1)[1]
    lock.unlink()
    finish(start(*words, environment=environment))
    assert run_names("out") == ["td3_seed=1"]


def test_a_config_is_checked_before_anything_starts(run):
    Path("a.toml").write_text("tua = 0.7")
    code, _, errors = run("--", "iql.py", "--config", "a.toml")
    assert code == 2 and "unknown key tua" in errors and not Path("out").exists()


def test_a_tilde_is_the_home_folder_in_every_path(run, monkeypatch):
    Path("home").mkdir()
    Path("mine.py").rename("home/mine.py")
    for name in "ab":
        Path(f"home/{name}.toml").write_text("lr = 1")
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    words = "--seeds", "1", "--out=~/runs", "--grid", "config=~/a.toml", "--", "~/mine.py", "--config", "~/b.toml"
    assert run(*words)[0] == 0 and len(run_names("home/runs")) == 1
    assert not sweep.sweep(sweep.Args(Path("~/more"), (1,)), ["~/mine.py"])
    assert run_names("home/more") == ["mine_seed=1"] and os.listdir() == ["home"]


@pytest.mark.parametrize("handler, code", [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)])
def test_a_dropped_connection_lets_the_runs_save_and_under_nohup_stops_nothing(run, handler, code):
    saves = "import os, signal, time; signal.signal(15, lambda *_: (open('saved', 'w'), os._exit(143)))\n"
    Path("mine.py").write_text(
        saves + f"os.kill(os.getppid(), signal.SIGHUP); time.sleep({30 if code else 0})" + STAND_IN
    )
    before = signal.signal(signal.SIGHUP, handler)
    try:
        assert run("--seeds", "1", "--", "mine.py")[0] == code
        assert Path("saved").exists() == bool(code) and signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_run_that_saved_nothing_starts_afresh_with_any_flags_and_one_that_saved_resumes(run):
    Path("mine.py").write_text(STAND_IN.replace('"{}"', 'json.dumps({"script_checksum": "other"})'))
    assert run("--seeds", "1", "--", "mine.py", "--mode", "bad")[0] == 1
    assert run("--seeds", "1", "--", "mine.py", "--mode", "good")[::2] == (0, "")
    code, _, errors = run("--seeds", "1", "--", "mine.py", "--mode", "good", "--steps", "9")
    assert code == 0 and "mine.py has changed since 1 of the runs" in errors
    assert ["--resume" in call for call in calls("mine_seed=1")] == [False, False, True]


@pytest.mark.long
def test_an_edited_script_that_failed_before_saving_is_fixed_and_run_with_other_flags(run):
    source = (ROOT / "iql.py").read_text().replace('ALGORITHM = "iql"', 'ALGORITHM = "awac"')
    Path("awac.py").write_text(source.replace("update()", "update() + 1"))
    Path("a.toml").write_text("beta = 1.0")
    words = "--seeds", "1", "--", "awac.py", *script_words("iql", steps="4e1", hidden_sizes="8,8")[2:], "--config"
    words += "a.toml", "--env-kwargs", '{"g": 3.0}'
    code, _, errors = run(*words)
    assert code == 1 and "TypeError" in errors and Path("out/awac_seed=1/args.json").exists()

    Path("awac.py").write_text(source)
    Path("a.toml").write_text("beta = 2.0")
    assert run(*words)[::2] == (0, "")
    settings = checkpoint("out/awac_seed=1")["settings"]
    assert [settings[key] for key in ("beta", "steps", "hidden_sizes", "env_kwargs")] == [2, 40, [8, 8], {"g": 3}]

    Path("awac.py").write_text(source + "# Edited again.\n")
    code, _, errors = run(*words)
    assert code == 0 and "awac.py has changed since 1 of the runs" in errors
