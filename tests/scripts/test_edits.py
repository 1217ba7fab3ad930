"""Scripts stay right when the part above the divider is edited. Under `long`, every edit also runs compiled."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from plainrl.evaluation import evaluate
from tests.helpers.editing import crash, edited, run
from tests.helpers.support import checkpoint, files, log_rows, policy, same_weights, small_run

both_modes = pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.long)])
IQL_LOOP = "            run.metrics = update()\n"
ACTIVATION = 'nn.Tanh() if args.activation == "tanh" else nn.ReLU()]'
LAST_FIELD = "    eval_episodes: int"


def lines(capsys, *words):
    output = capsys.readouterr()
    return [line for line in (output.out + output.err).splitlines() if all(word in line for word in words)]


def resumes_exactly(script, monkeypatch, **options):
    run(script, run_dir="whole", **options)
    crash(script, 30, monkeypatch, **options)
    summary = run(script, resume=True, **options)
    assert same_weights("run", "whole")
    return summary


@both_modes
@pytest.mark.parametrize(
    "change",
    [
        (ACTIVATION, "nn.ELU()]"),
        ("return nn.Sequential(*layers[:-1])", "return nn.Sequential(layers[0], nn.LayerNorm(16), *layers[1:-1])"),
        ("self.actor(features)", "self.actor(features) * 1"),
    ],
    ids=["elu", "layer_norm", "harmless"],
)
def test_ppo_acts_with_the_network_that_it_trains(change, compile, monkeypatch, capsys):
    script, gaps = edited("ppo", change), []
    fast = script.numpy_actor

    def watched(module, obs):
        actor = fast(module, obs)
        gaps.append(
            np.abs(actor(obs) - module.output(module.standardize(torch.from_numpy(obs)))[0].detach().numpy()).max()
        )
        return actor

    monkeypatch.setattr(script, "numpy_actor", watched)
    assert run(script, compile=compile)["compiled"] == compile
    assert len(gaps) == 4 and max(gaps) < 1e-6
    assert len(lines(capsys, "numpy_actor")) == ("* 1" not in change[1])


def test_ppos_fast_actor_steps_aside_once_the_weights_show_a_difference(capsys):
    """The gain starts at 1, where the copy agrees."""
    script = edited(
        "ppo",
        ("self.actor(features)", "self.actor(features) * self.gain"),
        ("        self.head = Cat", "        self.gain = nn.Parameter(torch.ones(()))\n        self.head = Cat"),
    )
    run(script, steps=10, run_dir="one_rollout")
    assert not lines(capsys, "numpy_actor")
    run(script, lr=0.01)
    assert len(lines(capsys, "numpy_actor")) == 1


@pytest.mark.long
def test_a_setting_changed_in_the_loop_takes_effect(monkeypatch):
    script = edited("iql", (IQL_LOOP, "            agent.args.beta = 0.0 if run.step > 15 else 3.0\n" + IQL_LOOP))
    assert resumes_exactly(script, monkeypatch, compile=True)["compiled"]
    assert [float(row["exp_advantage_mean"]) == 1 for row in log_rows()] == [False, True, True, True]


@pytest.mark.long
def test_a_setting_that_keeps_changing_gets_one_line(capsys):
    script = edited("iql", (IQL_LOOP, "            agent.args.beta = run.step / 10\n" + IQL_LOOP))
    assert not run(script, compile=True)["compiled"]
    (line,) = lines(capsys, "keeps changing")
    assert "beta" in line and "nn.Buffer" in line
    run(script, run_dir="eager")
    torch.testing.assert_close(checkpoint()["agent"], checkpoint("eager")["agent"], atol=1e-4, rtol=1e-3)


def test_the_compiled_update_follows_a_changed_value():
    script = edited("iql")
    args = script.Args(device="cpu")
    update, _ = script.compile_update(lambda x: {"sum": args.beta * x.sum()}, args)
    before = update(torch.ones(4))["sum"].item()
    args.beta = 2.0
    assert (before, update(torch.ones(4))["sum"].item(), args.compile) == (12, 8, True)


@pytest.mark.long
def test_the_documented_tensor_varies_without_compiling_again():
    script = edited(
        "iql",
        (
            "        self.value = mlp",
            "        self.beta = nn.Buffer(torch.tensor(args.beta))\n        self.value = mlp",
        ),
        ("advantage_weights(advantage, args.beta)", "advantage_weights(advantage, self.beta)"),
        (IQL_LOOP, "            agent.beta.fill_(args.beta * (1 - run.step / args.steps))\n" + IQL_LOOP),
    )
    summary = run(script, compile=True)
    assert summary["compiled"] and summary["exp_advantage_mean"] == 1


@pytest.mark.parametrize(
    "statement", ["self.last = v_loss.item()", "print(v_loss)", "breakpoint()", "v = v + 0 if v_loss > 1 else v"]
)
def test_what_cannot_be_compiled_is_named_and_runs_eager(statement, monkeypatch, capsys):
    """The statement comes after V's step, which must be neither lost nor taken twice."""
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    step = "        self.value_optimizer.minimize(v_loss)\n"
    script = edited("iql", (step, f"{step}        {statement}\n"))
    assert not run(script, compile=True)["compiled"]
    number = Path("mine.py").read_text().splitlines().index(f"        {statement}") + 1
    errors = [line for line in capsys.readouterr().err.splitlines() if "cut-off" not in line]
    assert len(errors) == 1 and f"mine.py:{number} " in errors[0] and "eager" in errors[0], errors
    small_run("iql", run_dir="stock")
    assert same_weights("run", "stock")


TORCH_OPTIM = (
    ("Adam(self.policy.parameters(), args.lr)", "torch.optim.AdamW(self.policy.parameters(), args.lr)"),
    (
        "self.policy_optimizer.minimize(policy_loss)",
        "self.policy_optimizer.zero_grad()\n        policy_loss.backward()\n        self.policy_optimizer.step()",
    ),
    ("        agent.policy_optimizer.lr.copy_(args.lr * cosine_decay(agent.policy_optimizer.count / steps))\n", ""),
)
SCHEDULER = "torch.optim.lr_scheduler.StepLR({}.policy_optimizer, 7, 0.5)"


@pytest.mark.parametrize(
    "where, scheduler, step",
    [
        ("    def learn()", f"    scheduler = {SCHEDULER.format('agent')}\n", "scheduler.step()"),
        ("        self.critic_optimizer =", f"        self.slow = {SCHEDULER.format('self')}\n", "agent.slow.step()"),
    ],
    ids=["in_train", "in_agent"],
)
def test_torchs_optimiser_and_scheduler_resume_exactly(where, scheduler, step, monkeypatch):
    script = edited("iql", *TORCH_OPTIM, (where, scheduler + where), (IQL_LOOP, f"{IQL_LOOP}            {step}\n"))
    resumes_exactly(script, monkeypatch, compile=True)
    (optimizer,) = [state for _, state in checkpoint()["loose"].values() if "param_groups" in str(state)]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(3e-4 / 2**5)
    assert optimizer["state"][0]["step"] == 40


@both_modes
@pytest.mark.parametrize("name", ["iql", "td3", "dql"])
def test_ten_critics(name, compile, capsys):
    assert run(edited(name, ("in range(2)", "in range(10)")), compile=compile)["compiled"] == compile
    assert not lines(capsys, "going on")
    assert any(".9." in key for key in checkpoint()["agent"]) and policy()(np.zeros((2, 3))).shape == (2, 1)


def test_a_diagnostic_that_an_edit_breaks_costs_nothing_else(capsys):
    run(edited("iql", ("def q_value(", "def worth(")), env_id=None)
    assert len(lines(capsys, "going on without")) == 2 and policy()(np.zeros((2, 3))).shape == (2, 1)


@both_modes
def test_a_new_field_at_its_default_resumes(compile, monkeypatch, capsys):
    small_run("iql", run_dir="whole", compile=compile)
    crash(edited("iql"), 30, monkeypatch, compile=compile)
    script = edited("iql", (LAST_FIELD, f"    alpha: float = 0.0\n{LAST_FIELD}"))
    with pytest.raises(script.UsageError, match="--alpha was not yet a flag, which counts as 0.0, not 0.5"):
        run(script, resume=True, alpha=0.5, compile=compile)
    capsys.readouterr()
    run(script, resume=True, compile=compile)
    said = "".join(capsys.readouterr())
    assert "New since this run began" in said and "--alpha" in said and "the script has changed" in said
    assert same_weights("run", "whole")
    assert "alpha" in Path("run/script.py").read_text() and "alpha" not in Path("run/script_until_20.py").read_text()


@pytest.mark.parametrize("field", ["log_std_min", "eval_noise", "save_rate", "steps_ahead", "wandb_x"])
def test_only_the_listed_flags_may_change_on_resume(field):
    script = edited("iql", (LAST_FIELD, f"    {field}: float = 1.0\n{LAST_FIELD}"))
    run(script, steps=20)
    before = files("run")
    with pytest.raises(script.UsageError, match=f"{script.flag(field)} was 1.0"):
        run(script, resume=True, **{field: 2.0})
    assert files("run") == before


@both_modes
def test_a_bug_on_the_first_step_does_not_block_the_folder(compile):
    with pytest.raises(NameError, match="typo"):
        run(edited("iql", ("expectile_loss(logged_q - v,", "expectile_loss(typo - v,")), compile=compile)
    assert run(edited("iql"), compile=compile)["steps"] == 40
    assert "typo" not in Path("run/script.py").read_text()


@both_modes
def test_another_name_works_through_script(compile):
    summary = run(edited("iql", ('ALGORITHM = "iql"', 'ALGORITHM = "awac"')), run_dir=None, compile=compile)
    folder = Path(summary["run_dir"])
    assert folder.name.startswith("awac_")
    with pytest.raises(Exception, match="--script"):
        evaluate.evaluate(evaluate.Args((folder,), episodes=1))
    results = evaluate.evaluate(evaluate.Args((folder,), episodes=1, script=folder / "script.py"))
    assert results["policies"][0]["return"] == pytest.approx(summary["eval_return"])


# Further edits, each of a kind that a paper has made.
FURTHER = {
    "td3 with dropout and layer norm in its networks": (
        "td3",
        ("layers += [layer, nn.ReLU()]", "layers += [layer, nn.Dropout(0.1), nn.LayerNorm(fan_out), nn.ReLU()]"),
        ("*layers[:-1]", "*layers[:-3]"),
    ),
    "ddpg with Ornstein-Uhlenbeck noise from NumPy, kept in an array": (
        "ddpg",
        ("        self.bounds = Act", "        self.drift = np.zeros(spaces.act_dim)\n        self.bounds = Act"),
        (
            "return self.best(output, self.noise * torch.randn_like(output))",
            "self.drift += 0.2 * np.random.randn(self.size) - 0.15 * self.drift\n"
            "        return self.best(output, torch.from_numpy(self.drift).float())",
        ),
    ),
    "ppo with a weight that adapts to the KL": (
        "ppo",
        ("        self.value = mlp", "        self.weight = nn.Buffer(torch.tensor(1.0))\n        self.value = mlp"),
        ("minimize(policy_loss +", "minimize(self.weight * log_ratio.square().mean() + policy_loss +"),
        (
            "            if args.norm_obs:  #",
            "            agent.weight *= 2 if run.metrics['approx_kl'] > 0.01 else 0.5\n"
            "            if args.norm_obs:  #",
        ),
    ),
    "bcq with a soft target and a counter on the agent": (
        "bcq_discrete",
        ("        self.optimizer = Adam", "        self.copies = 0\n        self.optimizer = Adam"),
        (
            "agent.target_q.load_state_dict(agent.policy.q.state_dict())",
            "agent.copies += 1\n"
            "                for old, new in zip(agent.target_q.parameters(), agent.policy.q.parameters()):\n"
            "                    old.lerp_(new.detach(), 1 / agent.copies)",
        ),
    ),
    "dql with residual layers and a new metric": (
        "dql",
        ("x = mish(layer(x))", "x = (y := nn.functional.gelu(layer(x))) + y.roll(1, -1)"),
        ("means(q_mean=qs[0],", "means(gap=(qs[0] - qs[1]).abs(), q_mean=qs[0],"),
    ),
    "td3 with a number that becomes a tensor, a reversed array and an old generator": (
        "td3",
        (
            "        self.policy = Policy",
            "        self.level, self.gains, self.rng = 0.0, np.arange(3.0)[::-1], np.random.RandomState(0)\n"
            "        self.policy = Policy",
        ),
        (
            "            obs = new_obs\n",
            "            obs = new_obs\n"
            "            agent.level = 0.9 * agent.level + torch.tensor(reward) * agent.gains[0] * agent.rng.rand()\n"
            "            buffer.rows[(buffer.added - 1) % len(buffer.rows), 4] -= agent.level\n",
        ),
    ),
    "td3 with an object of its own in train": (
        "td3",
        ("def mlp(", "class Mean:\n    def __init__(self):\n        self.value = 0.0\n\n\ndef mlp("),
        ("    def judge()", "    mean = Mean()\n\n    def judge()"),
        (
            "buffer.add(obs, own_action, reward,",
            "mean.value += 0.1 * (reward - mean.value)\n            buffer.add(obs, own_action, reward - mean.value,",
        ),
    ),
}


@both_modes
@pytest.mark.parametrize("edit", FURTHER)
def test_a_further_edit_resumes_exactly_and_keeps_its_score(edit, compile, monkeypatch):
    name, *changes = FURTHER[edit]
    summary = resumes_exactly(edited(name, *changes), monkeypatch, compile=compile)
    assert summary["compiled"] == compile
    results = evaluate.evaluate(evaluate.Args((Path("run"),), episodes=1, script=Path("mine.py")))
    assert results["policies"][0]["return"] == pytest.approx(summary["eval_return"])


def test_the_best_policy_keeps_its_plain_values_over_a_resume():
    script = edited(
        "iql",
        ("        heads = 2", "        self.gain = 0.0\n        heads = 2"),
        ("return self.bounds.from_unit(mean, obs)", "return self.bounds.from_unit(mean * self.gain, obs)"),
        (IQL_LOOP, f"{IQL_LOOP}            agent.policy.gain = 1.0\n"),
    )
    run(script, steps=20)
    before = policy(name="policy_best.pt2")([[1, 0, 0]])
    run(script, steps=20, resume=True)
    assert policy(name="policy_best.pt2")([[1, 0, 0]]) == before != 0


def test_a_changed_setting_that_was_copied_at_the_start_is_named(capsys):
    change = "            obs = new_obs\n"
    run(edited("td3", (change, f"{change}            args.exploration_noise, args.policy_noise = 0.9, 0.3\n")))
    (line,) = lines(capsys, "has changed")
    assert "args.exploration_noise" in line


def test_a_policy_that_cannot_be_exported_is_named_and_loses_no_training():
    branch = "        mean = mean * 2 if mean.sum() > 0 else mean\n        return self.bounds.from_unit(mean, obs)"
    script = edited("iql", ("        return self.bounds.from_unit(mean, obs)", branch))
    with pytest.raises(script.TrainingError, match=r"cannot be exported .*mine.py:\d+.*--resume"):
        run(script)
    run(edited("iql"), resume=True)
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 40


@pytest.mark.parametrize("name", ["iql", "dql", "bcq_discrete", "td3", "ddpg", "ppo"])
def test_the_algorithm_comes_first(name):
    text = Path(edited(name).__file__).read_text().splitlines()
    assert next(n for n, line in enumerate(text) if re.match(r"def \w*loss", line)) < 150
    assert next(n for n, line in enumerate(text) if line.startswith("# =====")) < 450
