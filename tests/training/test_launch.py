"""plainrl iql and its siblings: what the package adds to a script, and that it changes nothing else."""

import json
import os
import shlex
import signal
import subprocess
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv

from plainrl import scripts
from plainrl.data.loader import load_dataset
from plainrl.errors import UsageError
from plainrl.training import onednn
from plainrl.training.launch import launch
from tests.helpers.commands import (
    ROOT,
    checkpoint,
    finish,
    plainrl,
    random_log,
    refusal,
    same_weights,
    start,
    tiny_flags,
    tiny_run,
    wait_for,
)
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import Port


def settings(folder="run"):
    return json.loads(Path(folder, "args.json").read_text())


def alone(name, *words):
    script = scripts.load(name)
    return script.train(script.parse_args(words))


@pytest.mark.parametrize(
    "name", ["iql", "bcq_discrete", "ppo", *(pytest.param(x, marks=pytest.mark.long) for x in ("dql", "td3", "ddpg"))]
)
def test_it_trains_what_the_script_alone_does_and_each_resumes_the_others_run(name):
    alone(name, *tiny_flags(name, run_dir="alone", steps=10))
    tiny_run(name, steps=10)
    assert plainrl(name, "--resume", "--run-dir", "alone", "--steps", 20) == 0
    alone(name, "--resume", "--run-dir", "run", "--steps", "20")
    assert same_weights("alone", "run") and checkpoint("alone")["step"] == 20


def test_flags_are_read_as_people_write_them(monkeypatch):
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    np.savez("home/log.npz", **random_log())
    Path("home/mine.toml").write_text("beta = 5\ndropout = 0.25\nsave_freq = 1e3")
    words = tiny_flags("iql", dataset=None, run_dir=None, steps=None, hidden_sizes=None, save_freq=None)
    words += ["--config", "configs/iql_paper_antmaze.toml", "--config=~/mine.toml", "--num_iterations=1e1"]
    words += ["--hidden-sizes", "8,4", "--dataset=~/log.npz", "--run-dir", "~/run", "--time-limit", "2e1"]
    assert plainrl("iql", *words, "--dropout", "0", "--reward-shift", "-1e-2") == 0
    wanted = {"tau": 0.9, "beta": 5, "dropout": 0, "steps": 10, "hidden_sizes": [8, 4], "save_freq": 1000}
    wanted |= {"time_limit": 20, "reward_shift": -0.01, "script": "iql.py"}
    assert {name: settings("home/run")[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    "words, named",
    [
        ("iql --steps 1.5", "no whole number"),
        ("iql --hidden-sizes 1,000", "one number or several"),
        ("iql --env-kwargs [1]", "JSON"),
        ("iql --compile true", "--no-compile"),
        ("iql --tua 1", "--tua"),
        ("iql --config iql_paper_antmace", "iql_paper_antmaze"),
        ("iql --dataset absent.npz --gamma 2", "--gamma is 2"),
        ("iql --dataset absent.npz", "absent.npz"),
        ("iql --threads 10000", "--threads"),
        ("iql --resume", "no run under runs/"),
        ("iql --resume --run-dir nowhere --steps 1 --dataset data.npz", "--resume"),
        ('iql --dataset data.npz --env-kwargs {"g":1}', "needs an environment"),
        ("iql --dataset data.npz --env-id CartPole-v1", "--env-id"),
        ("bcq-discrete --dataset data.npz", "iql.py"),
        ("td3 --env-id plainrl.envs.atari:Pogn-v0", "the games are"),
        ("td3 --action-low 1 --action-high -1", "keep --action-low below"),
        ("td3 --action-low nan", "keep --action-low below"),
        ("ddpg --action-high 1 1", "has 2 values; give one, or 1"),
        ("ppo --action-low 0", "the actions are discrete"),
        ("ppo --num-steps 1000000000", "--num-steps"),
        ("train", "FILE.py"),
        ("train absent.py", "absent.py is no file"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(words, named, capsys):
    np.savez("data.npz", **random_log())
    assert named in refusal(capsys, *words.split()) and os.listdir() == ["data.npz"]


def test_layouts_that_the_script_refuses_train_as_their_plain_twins():
    log = random_log()
    obs, following, ends = log.pop("observations"), log.pop("next_observations"), log.pop("truncations")
    groups = {"observations/b": obs[:, 1:], "observations/a": obs[:, :1]}
    groups |= {"next_observations/b": following[:, 1:], "next_observations/a": following[:, :1]}
    np.savez("groups.npz", **groups, actions=log["actions"], rewards=log["rewards"], masks=np.ones(120), is_last=ends)
    with pytest.raises(scripts.load("iql").UsageError, match="plainrl iql"):
        alone("iql", *tiny_flags("iql", dataset="groups.npz", env_id=None))
    summary = tiny_run("iql", dataset="groups.npz", env_id=None)
    tiny_run("iql", env_id=None, run_dir="plain")
    assert same_weights("run", "plain") and [part["key"] for part in summary["observations"]] == ["obs/a", "obs/b"]


def test_a_hidden_time_limit_is_asked_about(capsys):
    log = random_log()
    del log["terminations"]
    np.savez("data.npz", dones=log.pop("truncations"), **log)
    assert "--time-limit" in refusal(capsys, "iql", *tiny_flags("iql", env_id=None))
    assert tiny_run("iql", env_id=None, time_limit=20, steps=1)["episodes"] == 6


def test_ids_become_one_hot_and_the_mask_is_obeyed():
    (taxi,) = [name for name in gym.registry if name.startswith("Taxi-")]
    assert plainrl("collect", "random", "--env-id", taxi, "--action-mask", "--steps", 60, "--out", "data.npz") == 0
    log = dict(np.load("data.npz"))
    np.savez("data.npz", **log | {name: log[name].argmax(1) for name in ("observations", "next_observations")})
    summary = tiny_run("bcq_discrete", env_id=taxi, action_mask=True, steps=2)
    assert [part["size"] for part in summary["observations"]] == [500, 6]
    assert summary["eval_return"] >= -200  # An illegal pick-up costs 10.


def test_bcq_learns_from_collected_pictures_without_an_environment():
    assert plainrl("collect", "random", "--env-id", "picture_envs:Dot-v0", "--steps", 60, "--out", "data.npz") == 0
    summary = tiny_run("bcq_discrete", cnn=True, frame_stack=2, env_id=None, steps=2)
    assert summary["episodes"] == 6 and summary["observations"][0]["shape"] == [2, 8, 10, 3]
    assert np.isfinite(summary["q_loss"]) and checkpoint()["spaces"]["high"] == [1]


@pytest.mark.long
def test_bcq_makes_its_own_random_log_with_a_stack_and_a_mask():
    options = {"env_id": "picture_envs:Doors-v0", "action_mask": True, "frame_stack": 2}  # Doors raises if ignored.
    assert tiny_run("bcq_discrete", dataset=None, **options)["transitions"] == 100_000


def test_minari_data_is_evaluated_in_the_environment_that_it_records(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    words = "random", "--env-id", "PolicyTestCounterNested-v0", "--steps", 20, "--minari-id", "nested-v0"
    assert plainrl("collect", *words) == 0
    summary = tiny_run("iql", dataset="nested-v0", env_id=None, steps=2)
    assert summary["eval_length"] == 5 and settings()["env_id"] is None and checkpoint()["spaces"]["high"] == [1, 30]
    assert summary["transitions"] == len(load_dataset("nested-v0").obs) == 20


def test_an_offline_run_opens_a_real_machine_once_and_closes_it(monkeypatch, capsys):
    monkeypatch.setattr(Port, "opened", 0)
    np.savez("data.npz", **random_log(obs_dim=1) | {"actions": np.tile([0.5, 20], (120, 1))})
    tiny_run("iql", env_id="PolicyTestPort-v0", steps=2)
    assert (Port.opened, Port.is_open) == (1, False)
    assert "holds a run" in refusal(capsys, "iql", *tiny_flags("iql", env_id="PolicyTestPort-v0"))
    assert not Port.is_open


def test_a_mask_from_an_action_masks_method_reaches_ppo():
    Path("doors.py").write_text(
        "import gymnasium as gym, picture_envs\n"
        "class Doors(picture_envs.Doors):\n"
        "    def observe(self): return super().observe()[0], {}\n"
        "    def action_masks(self): return self.masks[0] == 1\n"
        "gym.register('MethodDoors-v0', Doors, max_episode_steps=10)\n"
    )
    assert tiny_run("ppo", env_id="doors:MethodDoors-v0", action_mask=True)["eval_length"] == 10  # It raises otherwise.


def test_a_mask_that_is_a_member_of_the_observation_reaches_ppo_and_the_tools():
    Path("members.py").write_text(
        "import gymnasium as gym, picture_envs\n"
        "class Doors(picture_envs.Doors):\n"
        "    members = [('x', picture_envs.Doors.observation_space), ('action_mask', gym.spaces.MultiBinary(4))]\n"
        "    observation_space = gym.spaces.Dict(members)\n"
        "    def observe(self): return {'x': super().observe()[0], 'action_mask': self.masks[0]}, {}\n"
        "gym.register('MemberDoors-v0', Doors, max_episode_steps=10)\n"
    )
    summary = tiny_run("ppo", env_id="members:MemberDoors-v0", action_mask=True)  # An illegal action raises.
    (row,) = results("run/checkpoints/step_40.pt", "--episodes", 1, "--seed", 0)["policies"]
    assert row["return"] == summary["eval_return"]


@pytest.mark.parametrize("name, env_id", [("td3", None), ("ddpg", "Pendulum-v1"), ("ppo", "Pendulum-v1")])
def test_narrower_limits_hold_in_training_on_resuming_and_in_collect(name, env_id, monkeypatch, capsys):
    sent = []
    step = PendulumEnv.step
    monkeypatch.setattr(PendulumEnv, "step", lambda env, action: sent.append(action[0]) or step(env, action))
    options = {"env_id": env_id, "env_kwargs": {"max_episode_steps": 6}, "action_low": [0.25], "action_high": [0.5]}
    tiny_run(name, steps=20, **options)
    resume = name, "--resume", "--run-dir", "run", "--steps", 30
    assert "action_high was [0.5]" in refusal(capsys, *resume, "--action-high", 1)
    assert plainrl(*resume) == 0
    assert (checkpoint()["step"], checkpoint()["spaces"]["low"], checkpoint()["spaces"]["high"]) == (30, [0.25], [0.5])
    assert plainrl("collect", "run/checkpoints/step_30.pt", "--steps", 30, "--epsilon", 1, "--out", "log.npz") == 0
    assert 0.25 <= min(sent) < 0.3 and 0.45 < max(sent) <= 0.5
    with pytest.raises(scripts.load(name).UsageError, match="use `plainrl` if that started it"):
        alone(name, "--resume", "--run-dir", "run", "--steps", "40")


def test_limits_make_unbounded_actions_fit_for_td3():
    tiny_run("td3", env_id="PolicyTestCounterUnbounded-v0", action_low=[-1, 0], action_high=[3], steps=12)
    assert (checkpoint()["spaces"]["low"], checkpoint()["spaces"]["high"]) == ([-1, 0], [3, 3])


@pytest.mark.parametrize("method", ["__init__", "step"])
@pytest.mark.parametrize("tool", ["td3", "iql", "evaluate", "collect", "finetune"])
def test_an_environments_own_traceback_is_shown(tool, method, monkeypatch, capsys):
    def read_the_encoder(*_, **__):
        raise KeyError("no answer")

    training = {name: tiny_flags(name, run_dir="new", env_id="Pendulum-v1", steps=2) for name in ("td3", "iql")}
    step = "run/checkpoints/step_1.pt"
    words = training | {"evaluate": [step], "collect": [step, "--out", "log.npz"], "finetune": [step, "--no-compile"]}
    tiny_run("iql", steps=1, env_kwargs={"max_episode_steps": 1})
    monkeypatch.setattr(PendulumEnv, method, read_the_encoder)
    assert plainrl(tool, *words[tool]) == (1 if method == "step" else 2)
    *traceback, last = capsys.readouterr().err.splitlines()
    assert any("in read_the_encoder" in line for line in traceback) and "no answer" in last


@pytest.mark.parametrize(
    "options, recipe", [({"cnn": True}, "ppo_pixels"), ({"frame_stack": 2}, "ppo_pixels"), ({}, "ppo")]
)
def test_pictures_and_stacks_go_to_the_recipe_also_on_resuming(options, recipe):
    tiny_run("ppo", env_id="picture_envs:Dot-v0", steps=10, **options)
    assert plainrl("ppo", "--resume", "--run-dir", "run", "--steps", 20) == 0
    assert (settings()["algorithm"], checkpoint()["step"]) == (recipe, 20)
    assert settings().get("cnn", False) == options.get("cnn", False)


def test_from_python_the_packages_flags_are_keywords():
    ppo = scripts.load("ppo")
    args = ppo.parse_args(tiny_flags("ppo", steps=10))
    launch(ppo, args, vector="native", frame_stack=2)
    assert (settings()["vector"], settings()["algorithm"]) == ("native", "ppo_pixels")
    with pytest.raises(UsageError, match="has no --vectr"):
        launch(ppo, args, vectr="native")


def test_resume_alone_takes_the_newest_run_with_these_settings(capsys):
    def words(**changes):
        return tiny_flags("td3", run_dir=None, **changes)

    for changes in {}, {}, {"gamma": 0.5}:
        assert plainrl("td3", *words(steps=2, **changes)) == 0
    runs = sorted(Path("runs").iterdir(), key=lambda run: (run / "args.json").stat().st_mtime_ns)
    assert plainrl("td3", *words(steps=3), "--resume") == 0
    assert [checkpoint(run)["step"] for run in runs] == [2, 3, 2]
    assert "gamma was" in refusal(capsys, "td3", *words(gamma=0.7), "--resume")


def copy_of(name):
    Path("my copies").mkdir()
    text = scripts.path(name).read_text().replace(f'ALGORITHM = "{name}"', "from naming import ALGORITHM")
    Path("my copies/naming.py").write_text('ALGORITHM = "mine"')
    Path("my copies/mine.py").write_text(text.replace("class Args:\n", "class Args:\n    heads: int = 1\n"))
    return "my copies/mine.py"


def test_a_copy_trains_with_a_flag_and_a_module_of_its_own():
    assert plainrl("train", copy_of("iql"), *tiny_flags("iql", steps=2), "--heads=1e2") == 0
    assert [settings()[name] for name in ("algorithm", "heads", "script")] == ["mine", 100, "mine.py"]


@pytest.mark.long
def test_a_signal_prints_the_command_that_resumes():
    process = start("train", copy_of("iql"), *tiny_flags("iql", steps=10**6, save_freq=0, env_id=None), "--heads=1e2")
    wait_for(Path("run/training_log.csv").exists, process)
    process.send_signal(signal.SIGTERM)
    command = finish(process, 143)[1].rpartition("To go on: ")[2]
    steps = checkpoint()["step"] + 5
    assert subprocess.run([*shlex.split(command), "--steps", str(steps)], capture_output=True).returncode == 0
    assert (checkpoint()["step"], settings()["heads"]) == (steps, 100)


@pytest.mark.long
@pytest.mark.parametrize("copied", [False, True])
def test_workers_that_are_not_forked_find_the_script_and_the_adapter(copied):
    pytest.importorskip("minatar")
    Path("sitecustomize.py").write_text("import multiprocessing; multiprocessing.set_start_method('spawn')")
    options = {"env_id": "plainrl.envs.minatar:Breakout-v0", "cnn": True, "steps": 20}
    words = ["train", copy_of("ppo_pixels")] if copied else ["ppo"]
    process = start(*words, *tiny_flags("ppo", **options, workers=True), environment={"PYTHONPATH": os.getcwd()})
    finish(process)
    tiny_run("ppo", **options, run_dir="here")
    assert same_weights("run", "here")


def test_an_earlier_releases_run_is_sent_to_upgrade_before_its_data_is_looked_for(capsys):
    with zipfile.ZipFile(ROOT / "tests" / "upgrade" / "released" / "format_2.zip") as archive:
        archive.extractall(members=[name for name in archive.namelist() if name.startswith("iql/run/")])
    assert refusal(capsys, "iql", "--resume", "--run-dir", "iql/run").endswith("upgrade iql/run")


def test_a_copy_of_an_earlier_releases_script_is_sent_to_python(capsys):
    Path("old.py").write_text("ALGORITHM = Args = Agent = Spaces = train = None")
    assert "start it with python" in refusal(capsys, "train", "old.py")


@pytest.mark.long
def test_onednn_gives_the_usual_products_and_a_resumed_run_keeps_its_choice(monkeypatch):
    def used_onednn(*words):
        with torch.profiler.profile() as profile:
            assert plainrl("iql", *words) == 0
        return any(event.name == "plainrl::linear" for event in profile.events())

    def words(folder):
        return tiny_flags("iql", compile=True, hidden_sizes=[128, 128], batch_size=128, steps=3, run_dir=folder)

    for pays in True, False:
        monkeypatch.setattr(onednn, "pays", lambda pays=pays: pays)
        assert used_onednn(*words(str(pays))) == pays
    torch.testing.assert_close(checkpoint("True")["agent"], checkpoint("False")["agent"], atol=1e-4, rtol=1e-3)
    assert used_onednn("--resume", "--run-dir", "True", "--steps", 4)
    monkeypatch.setattr(onednn, "pays", lambda: True)
    assert not used_onednn("--resume", "--run-dir", "False", "--steps", 4)


@pytest.mark.long
def test_onednn_gives_a_networks_usual_outputs_and_gradients():
    """With a narrow input, a fused ReLU, a thin layer and a value head."""
    widths = [20, 160, 128, 6, 32, 1]
    layers = [torch.nn.Linear(*pair) for pair in zip(widths, widths[1:], strict=False)]
    net = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.ReLU())))[:-1]
    x = torch.randn(192, 20, requires_grad=True)

    def outputs(x):
        y = net(x)
        return [each.detach() for each in (y, *torch.autograd.grad(y.square().sum(), [x, *net.parameters()]))]

    with onednn.in_use("float32"), torch._dynamo.config.patch(trace_autograd_ops=True):
        compiled = torch.compile(outputs, fullgraph=True)(x)
    torch.testing.assert_close(compiled, outputs(x), atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_mixed_precision_rounds_large_products_and_their_gradients_to_bfloat16():
    layer, x = torch.nn.Linear(128, 256), torch.randn(192, 128, requires_grad=True)

    def outputs(x):
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, layer.weight])

    with onednn.in_use("mixed"), torch._dynamo.config.patch(trace_autograd_ops=True):
        rounded = torch.compile(lambda x: [each.detach() for each in outputs(x)], fullgraph=True)(x)
    for ours, exact in zip(rounded, outputs(x), strict=True):
        assert ours.dtype == torch.float32 and 1e-4 < (ours - exact).norm() / exact.norm() < 1e-2
