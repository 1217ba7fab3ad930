"""The tools check what they rebuild, and take an edited copy with --script."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from tests.helpers.policy_fixtures import constant
from tests.helpers.policy_fixtures import edited
from tests.helpers.policy_fixtures import refusal
from tests.helpers.policy_fixtures import run_tool
from tests.helpers.policy_fixtures import save_run
from tests.helpers.support import checkpoint
from tests.helpers.support import files
from tests.helpers.support import policy
from tests.helpers.support import random_arrays
from tests.helpers.support import same_weights
from tests.helpers.support import small_options

import iql
from plainrl.runs import rebuild as _rebuild
from plainrl.runs import agents
from plainrl.training import collect
from plainrl.evaluation import evaluate
from plainrl.export import export
from plainrl.training import finetune
from plainrl.runs.policies import load_policy

TANH = "nn.ReLU()", "nn.Tanh()"
TUNE = "--steps", 6, "--critic-warmup", 2, "--eval-episodes", 1, "--no-compile", "--threads", 1, "--device", "cpu"
TOOLS = {
    evaluate: ["--episodes", 1],
    export: [],
    collect: ["--steps", 5, "--out", "log.npz"],
    finetune: [*TUNE, "--run-dir", "tuned"],
}
SHORT = {"max_episode_steps": 10}


def train(script, **changes):
    np.savez("data.npz", **random_arrays(episode=120))
    return script.train(script.Args(**small_options("iql", steps=20, env_kwargs=SHORT, **changes)))


def returns(*words):
    run_tool(evaluate, *words, "--episodes", 1, "--json", "results.json", "--overwrite")
    return [row["return"] for row in json.loads(Path("results.json").read_text())["policies"]]


def test_a_tanh_copy_is_refused_and_with_script_gives_its_own_score_and_actions(capsys):
    summary = train(edited("iql", *TANH))
    before = files()
    for tool, words in [*TOOLS.items(), (evaluate, ["--dataset", "data.npz"])]:
        for path in "run", "run/checkpoints/step_20.pt":
            line = refusal(capsys, tool, path, *words)
            assert "other outputs" in line and "--script FILE" in line and "run/script.py" in line
    with pytest.raises(iql.UsageError, match="--script"):
        agents.load("run")
    assert "other outputs" in refusal(capsys, export, "run", "--script", iql.__file__)

    assert returns("run", "--script", "run/script.py") == [summary["eval_return"]]
    assert files("run").items() <= before.items()  # Not even a __pycache__.
    run_tool(export, "run", "--script", "copy.py")
    obs = random_arrays()["observations"]
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(actions, policy()(obs), rtol=0, atol=1e-5)
    np.testing.assert_allclose(agents.load("run", script="copy.py").act(obs), actions, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "name, env_id, change",
    [
        ("dql", "Pendulum-v1", ("x = mish(layer(x))", "x = layer(x).relu()")),
        ("bcq_discrete", "CartPole-v1", ("nn.ReLU()", "nn.GELU()")),
        ("td3", "Pendulum-v1", ("(output.tanh() + noise)", "(output.sin() + noise)")),
        ("ddpg", "CartPole-v1", ("nn.ReLU()", "nn.LeakyReLU(0.05)")),
        ("ppo", "CartPole-v1", ("layers += [layer, ", "layers += [layer, nn.Softsign(), ")),
    ],
)
def test_an_edit_of_each_other_script(name, env_id, change, capsys):
    trained = save_run("run", edited(name, *change), env_id, pt2=True)
    for path in "run", "run/checkpoints/step_1.pt":
        assert "--script" in refusal(capsys, evaluate, path)
        obs, actions = torch.randn(9, *load_policy(Path(path), "copy.py").obs_shape), []
        for module in trained, load_policy(Path(path), "copy.py").module:
            torch.manual_seed(0)
            actions.append(module(obs))
        assert torch.equal(*actions)


def test_an_edit_of_the_critics_alone_matters_only_where_they_are_rebuilt(capsys):
    summary = train(edited("iql", "torch.cat([obs, action], dim=-1)", "torch.cat([action, obs], dim=-1)"))
    assert "the agent's layer critics" in refusal(capsys, finetune, "run", *TUNE)
    assert "--script" in refusal(capsys, evaluate, "run/checkpoints/step_20.pt")
    with pytest.raises(iql.UsageError, match="--script"):
        agents.load("run")
    assert returns("run") == [summary["eval_return"]]
    assert "another version of iql.py" in capsys.readouterr().err


def test_another_algorithm_goes_through_every_tool(capsys):
    field = "    beta: float", "    floor: float = 0.0\n    beta: float"
    awac = edited("iql", 'ALGORITHM = "iql"', 'ALGORITHM = "awac"', *field, "-(weights *", "-((weights + args.floor) *")
    train(awac, floor=0.5)
    for tool, words in TOOLS.items():
        assert "written by 'awac'" in (line := refusal(capsys, tool, "run", *words)) and "--script" in line
        run_tool(tool, "run", *words, "--script", "copy.py")
    assert not capsys.readouterr().err
    data = np.load("log.npz")
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": data["observations"]})
    np.testing.assert_allclose(actions, data["actions"], atol=1e-5)
    assert checkpoint("tuned")["settings"]["floor"] == 0.5 and len(returns("tuned", "--script", "copy.py")) == 1
    # The copy's errors are of classes of its own.
    assert "already holds a run" in refusal(capsys, finetune, "run", *TOOLS[finetune], "--script", "copy.py")


@pytest.mark.parametrize(
    "change, cause",
    [
        (("    gamma: float", "    alpha: float = 0.2\n    gamma: float"), "has the setting --alpha"),
        (("[layer, nn.ReLU()]", "[layer, nn.PReLU()]"), "does not fit"),
    ],
)
def test_new_settings_and_new_weights_name_the_flag(change, cause, capsys):
    save_run("run", edited("td3", *change), "Pendulum-v1", pt2=True)
    for path in "run", "run/checkpoints/step_1.pt":
        assert cause in (line := refusal(capsys, export, path)) and "--script" in line
    assert len(returns("run", "--time-limit", 2, "--script", "copy.py")) == 1


def test_no_code_runs_from_a_run_folder_unless_it_is_named(capsys):
    train(edited("iql", *TANH, "ALGORITHM =", 'open("ran", "w").close()\nALGORITHM ='))
    Path("ran").unlink()
    for tool, words in TOOLS.items():
        refusal(capsys, tool, "run", *words)
    assert not Path("ran").exists()
    load_policy(Path("run"), "run/script.py")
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
    scores = [
        train(script, run_dir=name)["eval_return"] for name, script in {"a": edited("iql", *TANH), "b": iql}.items()
    ]
    assert returns("a", "b", "--script", "copy.py") == scores
    assert "using iql.py for it" in capsys.readouterr().out
    assert "other outputs" in refusal(capsys, evaluate, "b", "--script", "copy.py")


def test_values_outside_the_state_dict_are_restored_and_survive_fine_tuning(capsys):
    script = edited(
        "iql",
        *("self.standardize = ", "self.gain = 1.0\n        self.standardize = "),
        *("output = self.net(obs)", "output = self.gain * self.net(obs)"),
        *("run.metrics = update()", "run.metrics, agent.policy.gain = update(), 1 + run.step / 10"),
    )
    summary = train(script)
    assert returns("run", "--script", "copy.py") == [summary["eval_return"]]
    assert "outside the state_dict" in capsys.readouterr().out
    run_tool(finetune, "run", *TOOLS[finetune], "--script", "copy.py")
    assert "leaves out its changes to train()" in capsys.readouterr().err
    assert agents.load("tuned", "copy.py").module.policy.gain == 3


def test_fine_tuning_never_swaps_an_edited_update_for_the_stock_one(capsys):
    train(edited("iql", "clamp(max=100.0)", "clamp(max=0.01)"))
    line = refusal(capsys, finetune, "run", *TUNE)
    assert "update may differ" in line and "run/script.py" in line
    run_tool(finetune, "run", *TUNE, "--run-dir", "own", "--script", "run/script.py")
    assert checkpoint("own")["metrics"]["exp_advantage_mean"] <= 0.0101 and not capsys.readouterr().err
    run_tool(finetune, "run", *TUNE, "--run-dir", "stock", "--script", iql.__file__)
    assert checkpoint("stock")["metrics"]["exp_advantage_mean"] > 0.02
    assert "is not the script that trained" in capsys.readouterr().err
    Path("run/script.py").unlink()
    assert "update may differ" in refusal(capsys, finetune, "run", *TUNE)


def test_comments_and_plumbing_are_no_edit(capsys):
    edited("iql", "ALGORITHM =", "# A remark.\nALGORITHM =")
    Path("copy.py").write_text(Path("copy.py").read_text() + "\nOTHER_PLUMBING = 1\n")
    train(_rebuild.import_script("copy.py"))
    run_tool(finetune, "run", *TOOLS[finetune])
    assert checkpoint("tuned")["step"] == 6 and not capsys.readouterr().err


def test_torchs_optimisers_warm_up_keep_their_rates_and_resume():
    step = "self.policy_optimizer.zero_grad()\n        policy_loss.backward()\n        self.policy_optimizer.step()"
    script = edited(
        "iql",
        *("Adam(self.policy.parameters(), args.lr)", "torch.optim.AdamW(self.policy.parameters(), 7 * args.lr)"),
        *("self.policy_optimizer.minimize(policy_loss)", step),
        *("agent.policy_optimizer.lr.copy_(args.lr", 'agent.policy_optimizer.param_groups[0]["lr"] = (args.lr'),
        *("agent.policy_optimizer.count / steps", "(run.step - 1) / args.steps"),
    )
    train(script)
    words = "run", *TUNE, "--script", "copy.py", "--run-dir"
    run_tool(finetune, *words, "whole", "--save-freq", 2)
    start, warm, end = (agents.load(f, "copy.py").module for f in ("run", "whole/checkpoints/step_2.pt", "whole"))
    weights = [agent.policy.net[0].weight for agent in (start, warm, end)]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])
    assert end.policy_optimizer.param_groups[0]["lr"] == 7 * end.args.lr
    assert end.policy_optimizer.state[weights[2]]["step"] == 26
    shutil.copytree("whole", "parts", ignore=shutil.ignore_patterns("*_6.*"))
    run_tool(finetune, *words, "parts", "--resume")
    assert same_weights("parts", "whole")


def test_a_policy_with_one_tensor_of_noise_exports_unless_forward_does_more(capsys):
    forward = "    def forward(self, obs: Tensor) -> Tensor:\n        return self.actions.to_env("
    noisy = """    def draw_noise(self, obs):
        return torch.randn(obs.shape[0], 1)

    def act(self, obs, noise):
        return self.actor(obs) + noise

    def forward(self, obs):
        return {} * self.act(obs, self.draw_noise(obs))

    def greedy(self, obs):
        return self.actions.to_env("""
    trained = save_run("run", edited("td3", forward, noisy.format(1)), "Pendulum-v1")
    run_tool(export, "run", "--script", "copy.py")
    inputs = {"obs": torch.randn(3, 3), "noise": torch.randn(3, 1)}
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    np.testing.assert_allclose(actions, trained.act(**inputs), atol=1e-5)
    save_run("half", edited("td3", forward, noisy.format(0.5)), "Pendulum-v1")
    assert "forward(obs) must equal" in refusal(capsys, export, "half", "--script", "copy.py")


def test_rounding_and_a_near_tie_raise_no_alarm_but_another_choice_does(capsys):
    def recorded_elsewhere(logits, change):
        shutil.rmtree("run", ignore_errors=True)
        save_run("run", "td3", "CartPole-v1", constant(*logits))
        saved = checkpoint()
        change(saved)
        torch.save(saved, "moved.pt")

    def other_action(saved):  # With the Q values that follow from it.
        agent = agents.load("run").module
        agent.policy.actor[-1].bias.copy_(agent.policy.actor[-1].bias.flip(0))
        for role, model in ("policy", agent.policy), ("agent", agent):
            found = iql._probe(model, saved["probes"]["obs"])
            assert found["action"] != saved["probes"][role]["action"]
            saved["probes"][role] |= {key: found[key] for key in ("action", "q_value") if key in found}

    def scale(factor):
        return lambda saved: saved["probes"]["agent"].update(
            q_value=[factor * q for q in saved["probes"]["agent"]["q_value"]]
        )

    for logits, change in ((1.0, 1.0000001), other_action), ((0.0, 1.0), scale(1.0002)):
        recorded_elsewhere(logits, change)
        assert load_policy(Path("moved.pt")).module(torch.zeros(1, 4)) == 1
    for logits, change in ((1.0, 1.01), other_action), ((0.0, 1.0), scale(1.002)):
        recorded_elsewhere(logits, change)
        assert "other outputs" in refusal(capsys, export, "moved.pt")
