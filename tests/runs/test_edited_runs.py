"""The tools check what they rebuild, and take an edited copy with --script."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import plainrl
from plainrl import collect, evaluate, export, finetune, load_policy, scripts
from tests.helpers.commands import checkpoint, random_log
from tests.helpers.evaluating import results
from tests.helpers.policy_fixtures import constant, edited, exported, files, refusal, run_tool, save_run, train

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
    return [row["return"] for row in results(*words, "--episodes", 1)["policies"]]


def test_a_tanh_copy_is_refused_and_with_script_gives_its_own_score_and_actions(capsys):
    summary = train(edited("iql", *TANH), **SHORT)
    before = files("run")
    for tool, words in [*TOOLS.items(), (evaluate, ["--dataset", "data.npz"])]:
        for path in "run", "run/checkpoints/step_20.pt":
            line = refusal(capsys, tool, path, *words)
            assert "other outputs" in line and "--script FILE" in line and "run/script.py" in line
    with pytest.raises(plainrl.UsageError, match="--script"):
        plainrl.load("run")
    assert "other outputs" in refusal(capsys, export, "run", "--script", scripts.path("iql"))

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
        ("dql", "Pendulum-v1", ("else mish(layer(x))", "else layer(x).relu()")),
        ("bcq_discrete", "CartPole-v1", ("nn.ReLU()", "nn.GELU()")),
        ("td3", "Pendulum-v1", ("(output.tanh() + noise)", "(output.sin() + noise)")),
        ("ddpg", "CartPole-v1", ("nn.ReLU()", "nn.LeakyReLU(0.01)")),
        ("ppo", "CartPole-v1", ('"tanh": nn.Tanh', '"tanh": nn.Softsign')),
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


def test_an_edit_of_the_critics_alone_matters_only_where_they_are_rebuilt(capsys):
    summary = train(edited("iql", "torch.cat([obs, action], dim=-1)", "torch.cat([action, obs], dim=-1)"), **SHORT)
    assert "other outputs" in refusal(capsys, finetune, "run", *TUNE)
    assert "--script" in refusal(capsys, evaluate, "run/checkpoints/step_20.pt")
    assert returns("run") == pytest.approx([summary["eval_return"]])
    assert "another version of iql.py" in capsys.readouterr().err


def test_ids_vouch_for_another_script_only_if_they_vary_and_the_values_agree(capsys):
    def by_sign(policy):  # The action is whether the first observation is positive.
        constant(0.5, 0.0)(policy)
        policy.actor[0].weight[0], policy.actor[0].bias[0] = torch.eye(4)[0], 0.0
        policy.actor[-1].weight[1, 0] = 100.0

    save_run("remark", edited("ddpg", *REMARK), "CartPole-v1", by_sign, pt2=True)
    assert load_policy("remark/policy.pt2").module(torch.eye(4)).tolist() == [1, 0, 0, 0]
    assert "another version" in capsys.readouterr().err
    shutil.copy("remark/policy.pt2", "alone.pt2")
    assert "ids cannot show" in refusal(capsys, export, "alone.pt2")

    save_run("leaky", edited("ddpg", "nn.ReLU()", "nn.LeakyReLU(0.05)"), "CartPole-v1", by_sign, pt2=True)
    assert "(value)" in refusal(capsys, export, "leaky")
    save_run("run", edited("ddpg", *REMARK), "CartPole-v1", constant(0.0, 1.0))
    assert "ids cannot show" in refusal(capsys, export, STEP)
    assert load_policy(STEP, "run/script.py").module(torch.eye(4)).tolist() == [1] * 4


def test_another_algorithm_goes_through_every_tool(capsys):
    field = "    beta: float", "    floor: float = 0.0\n    beta: float"
    train(edited("iql", 'ALGORITHM = "iql"', 'ALGORITHM = "awac"', *field), floor=0.5, **SHORT)
    for tool, words in TOOLS.items():
        assert "written by 'awac'" in (line := refusal(capsys, tool, "run", *words)) and "--script" in line
        run_tool(tool, "run", *words, "--script", "copy.py")
    data = np.load("log.npz")
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": data["observations"]})
    np.testing.assert_allclose(actions, data["actions"], atol=1e-5)
    assert checkpoint("tuned")["settings"]["floor"] == 0.5 and len(returns("tuned", "--script", "copy.py")) == 1
    with pytest.raises(plainrl.UsageError, match="already holds a run"):  # The copy has error classes of its own.
        finetune.main([*map(str, ["run", *TOOLS[finetune], "--script", "copy.py"])])


@pytest.mark.parametrize(
    "change, cause",
    [
        (("    batch_size:", "    alpha: float = 0.2\n    batch_size:"), "has the setting --alpha"),
        (("nn.ReLU()", "nn.PReLU()"), "does not fit"),
    ],
)
def test_new_settings_and_new_weights_name_the_flag(change, cause, capsys):
    save_run("run", edited("td3", *change), "Pendulum-v1", pt2=True)
    for path in "run", STEP:
        assert cause in (line := refusal(capsys, export, path)) and "--script" in line
    assert len(returns("run", "--time-limit", 2, "--script", "copy.py")) == 1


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
    save_run("run", "td3", "Pendulum-v1")
    if text:
        Path("broken.py").write_text(text)
    before = list(sys.path)
    assert cause in refusal(capsys, evaluate, "run", "--script", "broken.py")
    assert sys.path == before


def test_an_edited_run_can_be_compared_with_a_stock_one(capsys):
    runs = {"a": edited("iql", *TANH), "b": "iql"}
    scores = [train(script, run_dir=name, **SHORT)["eval_return"] for name, script in runs.items()]
    assert returns("a", "b", "--script", "copy.py") == pytest.approx(scores)
    assert "using iql.py for it" in capsys.readouterr().out
    assert "other outputs" in refusal(capsys, evaluate, "b", "--script", "copy.py")


def test_a_value_that_training_changed_outside_the_state_dict_is_not_passed_over(capsys):
    changes = "self.net = mlp(", "self.gain, self.net = 1.0, mlp(", "= self.net(obs)", "= self.gain * self.net(obs)"
    save_run("run", edited("iql", *changes), "Pendulum-v1", lambda policy: setattr(policy, "gain", 3.0))
    assert "nn.Buffer" in refusal(capsys, evaluate, "run", "--script", "copy.py")


@pytest.mark.parametrize("text", ["stock", "other"])
def test_rounding_raises_no_alarm_and_a_near_tie_none_in_the_runs_own_script(text, capsys):
    save_run("run", "td3" if text == "stock" else edited("td3", *REMARK), "Pendulum-v1")
    saved = checkpoint()

    def recorded_elsewhere(rows, factor):
        probe = {name: torch.tensor(values) for name, values in saved["probe"].items()}
        probe["value"][:rows] *= factor
        torch.save(saved | {"probe": {name: values.tolist() for name, values in probe.items()}}, "moved.pt")
        return "moved.pt"

    assert plainrl.load(recorded_elsewhere(None, 1.0002)).step == 1
    assert "other outputs" in refusal(capsys, export, recorded_elsewhere(None, 1.01))
    if text == "stock":
        assert plainrl.load(recorded_elsewhere(1, -5)).step == 1
    else:
        assert "other outputs" in refusal(capsys, export, recorded_elsewhere(1, -5))


def test_an_agents_plain_tensors_and_torch_optimisers_come_back():
    held = "self.calls, self.extra = torch.zeros(()), torch.optim.SGD([torch.zeros(1)], 0.5)\n        self.value = "
    step = "agent.calls += 1\n            agent.extra.param_groups[0]['lr'] = 0.25\n            run.metrics = update()"
    train(edited("iql", "self.value = ", held, "run.metrics = update()", step), env_id=None)
    agent = plainrl.load("run", "copy.py").module
    assert (agent.calls, agent.extra.param_groups[0]["lr"]) == (20, 0.25)
