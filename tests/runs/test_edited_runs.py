"""An edited run opens only with the script that made it, and the tools then use its own make_env."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import plainrl
from plainrl import collect, evaluate, export, finetune, load_policy, scripts
from tests.helpers import commands
from tests.helpers.commands import checkpoint, random_log, same_weights, tiny_flags
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import edited, exported, files, refusal, run_tool, save_run, train

TANH, REMARK = ("nn.ReLU()", "nn.Tanh()"), ("ALGORITHM =", "# A remark.\nALGORITHM =")
TUNE = "--steps", 6, "--critic-warmup", 2, "--eval-episodes", 1, "--no-compile", "--threads", 1, "--device", "cpu"
TOOLS = {
    evaluate: ["--episodes", 1],
    export: [],
    collect: ["--steps", 5, "--out", "log.npz"],
    finetune: [*TUNE, "--run-dir", "tuned"],
}
SHORT = {"env_kwargs": {"max_episode_steps": 10}}
STEP = "run/checkpoints/step_1.pt"


def returns(*words):
    return [row["return"] for row in results(*words, "--episodes", 1, "--seed", 0)["policies"]]


def test_a_tanh_copy_is_refused_and_with_script_gives_its_own_score_and_actions(capsys):
    summary = train(edited("iql", *TANH), **SHORT)
    before = files("run")
    for tool, words in [*TOOLS.items(), (evaluate, ["--dataset", "data.npz"])]:
        for path in "run", "run/checkpoints/step_20.pt":
            line = refusal(capsys, tool, path, *words)
            assert "edited script" in line and "--script FILE" in line and "run/script.py" in line
    with pytest.raises(plainrl.UsageError, match="--script"):
        plainrl.load("run")
    assert "was not made by" in refusal(capsys, export, "run", "--script", scripts.path("iql"))

    assert returns("run", "--script", "run/script.py") == pytest.approx([summary["eval_return"]])
    assert files("run") == before  # Not even a __pycache__.
    run_tool(export, "run", "--script", "copy.py")
    obs = random_log()["observations"]
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(actions, exported(obs), rtol=0, atol=1e-5)
    np.testing.assert_allclose(plainrl.load("run", script="copy.py").act(obs), actions, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "name, env_id, change",
    [
        ("dql", "Pendulum-v1", ("def mish(x: Tensor) -> Tensor:", "def mish(x):\n    return x.relu()")),
        ("bcq_discrete", "CartPole-v1", ("nn.ReLU()", "nn.GELU()")),
        ("td3", "Pendulum-v1", ("(output.tanh() + noise)", "(output.sin() + noise)")),
        ("ddpg", "CartPole-v1", ("nn.ReLU()", "nn.LeakyReLU(0.01)")),
        ("ppo", "CartPole-v1", ("activation = nn.Tanh", "activation = nn.Softsign")),
    ],
)
def test_an_edit_of_each_other_script(name, env_id, change, capsys):
    options = {"denoising_steps": 2, "candidates": 2} if name == "dql" else {}
    trained = save_run("run", edited(name, *change), env_id, pt2=True, **options)
    shutil.copy("run/policy.pt2", "alone.pt2")
    for path in "run/policy.pt2", STEP, "alone.pt2":
        assert "--script" in refusal(capsys, evaluate, path)
        policy, actions = load_policy(path, "copy.py"), []
        obs = torch.randn(9, *policy.obs_shape)
        for module in trained, policy.module:
            torch.manual_seed(0)
            actions.append(module(obs))
        assert torch.equal(*actions)


def test_a_file_that_did_not_make_the_run_is_refused_and_not_run(capsys):
    save_run("run", edited("td3", *REMARK), "Pendulum-v1")
    Path("later.py").write_text(Path("copy.py").read_text() + 'open("ran", "w").close()')
    line = refusal(capsys, evaluate, "run", "--script", "later.py")
    assert "was not made by later.py" in line and "run/script.py" in line
    assert not Path("ran").exists()


def test_another_algorithm_goes_through_every_tool(capsys):
    field = "    beta: float", "    floor: float = 0.0\n    beta: float"
    train(edited("iql", 'ALGORITHM = "iql"', 'ALGORITHM = "awac"', *field), floor=0.5, **SHORT)
    for tool, words in TOOLS.items():
        assert "--script FILE" in refusal(capsys, tool, "run", *words)
        run_tool(tool, "run", *words, "--script", "copy.py")
    data = np.load("log.npz")
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": data["observations"]})
    np.testing.assert_allclose(actions, data["actions"], atol=1e-5)
    assert checkpoint("tuned")["settings"]["floor"] == 0.5 and len(returns("tuned", "--script", "copy.py")) == 1
    with pytest.raises(plainrl.UsageError, match="holds a run"):  # The copy has error classes of its own.
        finetune.main([*map(str, ["run", *TOOLS[finetune], "--script", "copy.py"])])


@pytest.mark.parametrize(
    "change", [("    batch_size:", "    alpha: float = 0.2\n    batch_size:"), ("nn.ReLU()", "nn.PReLU()")]
)
def test_new_settings_and_new_weights_come_back(change):
    save_run("run", edited("td3", *change), "Pendulum-v1", pt2=True)
    from_policy, from_checkpoint = returns("run", STEP, "--time-limit", 2, "--script", "copy.py")
    assert from_policy == from_checkpoint


def test_no_code_runs_from_a_run_folder_unless_it_is_named(capsys):
    save_run("run", edited("iql", *TANH, "ALGORITHM =", 'open("ran", "w").close()\nALGORITHM ='), "Pendulum-v1")
    Path("ran").unlink()
    for tool, words in TOOLS.items():
        refusal(capsys, tool, "run", *words)
    assert not Path("ran").exists()
    load_policy("run", "run/script.py")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        (None, "is no file"),
        ("def f(:", "SyntaxError"),
        ("\n1 / 0", "ZeroDivisionError: division by zero at"),
        ("import absent_package", "absent_package"),
        ("raise SystemExit", "SystemExit"),
        ("\0", "cannot be imported"),
        ("x = 1", "defines no ALGORITHM"),
    ],
)
def test_a_broken_script_gets_one_line(text, cause, capsys):
    if text:
        Path("broken.py").write_text(text)
    before = list(sys.path)
    assert cause in commands.refusal(capsys, "train", "broken.py")
    assert sys.path == before


def test_an_edited_run_can_be_compared_with_a_stock_one(capsys):
    runs = {"a": edited("iql", *TANH), "b": "iql"}
    scores = [train(script, run_dir=name, **SHORT)["eval_return"] for name, script in runs.items()]
    assert returns("a", "b", "--script", "copy.py") == pytest.approx(scores)
    assert "using iql.py for it" in capsys.readouterr().out
    assert "drop --script" in refusal(capsys, evaluate, "b", "--script", "copy.py")


def test_an_agents_buffers_and_torch_optimisers_come_back():
    held = "self.calls = nn.Buffer(torch.zeros(())); self.extra = torch.optim.SGD([torch.zeros(1)], 0.5); self.value = "
    step = "agent.calls += 1; agent.extra.param_groups[0]['lr'] = 0.25; metrics = update()"
    train(edited("iql", "self.value = ", held, "metrics = update()", step), env_id=None)
    agent = plainrl.load("run", "copy.py").module
    assert (agent.calls, agent.extra.param_groups[0]["lr"]) == (20, 0.25)


def with_wrapper(name, wrapper, *changes):
    return edited(
        name, "return env(**args.env_kwargs)", f"made = env(**args.env_kwargs)\n    return {wrapper}", *changes
    )


def test_evaluate_collect_and_finetune_use_the_runs_own_make_env(capsys):
    shifted = "gym.wrappers.TransformObservation(made, lambda obs: obs + 100, None)"
    script = with_wrapper("iql", f"gym.wrappers.TransformReward({shifted}, lambda reward: reward + 1000)")
    own = train(script, **SHORT)["eval_return"]
    stock = train("iql", run_dir="stock", **SHORT)["eval_return"]
    named = "--script", "copy.py"
    assert own > 0 > stock
    assert returns("run", *named) == pytest.approx([own])
    assert returns("stock", "run", "stock", *named) == pytest.approx([stock, own, stock])

    run_tool(collect, "run", *TOOLS[collect], *named)
    log = np.load("log.npz")
    assert log["observations"].min() > 90 and log["rewards"].min() > 900
    assert "apart" in refusal(capsys, collect, "run", "stock", "--out", "both.npz", *named)

    run_tool(finetune, "run", *TOOLS[finetune], *named)
    assert float(commands.log_rows("tuned")[0]["eval_return"]) == pytest.approx(own)
    assert np.load("tuned/checkpoints/buffer_6.npy")[:, :3].min() > 90


def test_a_copys_own_stack_of_frames_is_not_stacked_again():
    flag = "    batch_size:", "    frame_stack: int = 3\n    batch_size:"
    with_wrapper("td3", "gym.wrappers.FrameStackObservation(made, args.frame_stack)", *flag)
    assert commands.plainrl("train", "copy.py", *tiny_flags("td3", env_id="Pendulum-v1", **SHORT)) == 0
    own = float(commands.log_rows()[-1]["eval_return"])
    assert returns("run", "--script", "copy.py") == pytest.approx([own])


@pytest.mark.parametrize("through_plainrl", [True, False])
def test_a_make_env_that_flattens_an_unsorted_dict_gets_it_as_in_training(through_plainrl):
    script = with_wrapper("iql", "gym.wrappers.FlattenObservation(made)")
    words = tiny_flags("iql", env_id="PolicyTestUnsorted-v0", steps=2)
    if through_plainrl:
        assert commands.plainrl("train", "copy.py", *words) == 0
    else:
        script.train(script.parse_args(words))
    own = float(commands.log_rows()[-1]["eval_return"])
    assert returns("run", "--script", "copy.py") == pytest.approx([own])


def test_the_stock_script_does_not_take_over_an_edited_run(capsys):
    script = edited("iql", "clamp(max=100.0)", "clamp(max=0.01)")  # Its layers are the stock script's.
    train(script, run_dir="whole", env_id=None)
    shutil.copytree("whole", "run")
    before = files("run")
    line = commands.refusal(capsys, "iql", "--resume", "--run-dir", "run", "--steps", 30)
    assert files("run") == before
    assert line.endswith("train run/script.py --resume --run-dir run")
    assert commands.plainrl("train", "run/script.py", "--resume", "--run-dir", "run", "--steps", 30) == 0
    script.train(script.parse_args(["--resume", "--run-dir", "whole", "--steps", "30"]))
    assert same_weights("run", "whole")
