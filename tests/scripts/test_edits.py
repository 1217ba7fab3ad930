"""Scripts stay right when the part above the divider is edited."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.editing import crash, edited, imported, resumes_exactly, run
from tests.helpers.support import (
    OFFLINE,
    ROOT,
    SCRIPTS,
    arrays_for,
    buffer_rows,
    checkpoint,
    files,
    flags,
    log_rows,
    policy,
    run_main,
    same_weights,
    small_options,
    small_run,
)

long = pytest.mark.long
IQL_LOOP = "            metrics = update()\n"
LAST_FIELD = "    eval_episodes: int"


@pytest.mark.parametrize(
    "changes",
    [
        [("activation()])", "nn.ELU()])")],
        [("activation()])", "nn.LayerNorm(width), activation()])")],
        [("nn.Linear(inputs, outputs)", "nn.Linear(inputs, outputs, bias=False)"), ("nn.init.zeros_(layer.bias)", "")],
        [
            ("layer = nn.Linear(", "layer = Gained("),
            (
                "def linear(",
                "class Gained(nn.Linear):\n"
                "    def forward(self, x):\n"
                "        return super().forward(x) * (1 + 10 * self.bias)\n\n\n"
                "def linear(",
            ),
        ],
    ],
    ids=["elu", "layer norm", "no bias", "a gain that starts at 1"],
)
def test_ppo_acts_with_the_network_that_it_trains(changes, monkeypatch):
    script, gaps = edited("ppo", *changes), []
    explorer = script.Agent.explorer

    def watched(agent, rng):
        obs = torch.randn(5, 3)
        drawn, _ = explorer(agent, np.random.default_rng(0))(obs.numpy())
        wanted, _ = agent.policy.head.sampler(np.random.default_rng(0))(agent.policy.actor(obs).detach().numpy())
        gaps.append(np.abs(drawn - wanted).max())
        return explorer(agent, rng)

    monkeypatch.setattr(script.Agent, "explorer", watched)
    run(script, env_id="Pendulum-v1", lr=0.01, eval_freq=0)
    assert len(gaps) == 4 and max(gaps) < 1e-5


@pytest.mark.parametrize("beside", ["self.policy = Policy(", "self.obs_moments =", "self.optimizer = Adam("])
def test_a_network_that_is_added_to_ppo_trains(beside):
    script = edited(
        "ppo",
        (beside, f"self.cost_value = mlp(spaces.obs_dim, 1, args, 1.0)\n        {beside}"),
        ("minimize(loss)", "minimize(loss + (self.cost_value(batch.obs) - 1).square().mean())"),
    )
    run(script, steps=10)
    assert checkpoint()["agent"]["cost_value.2.bias"] > 0


@pytest.mark.parametrize(
    "name, loop, seen",
    [
        ("td3", "            discount = 0.0", "            notes['seen'] = [info]\n"),
        ("ddpg", "            discount = 0.0", "            notes['seen'] = [info]\n"),
        ("ppo", "                    rows.append(", "                    run.notes['seen'] = list(infos)\n"),
    ],
)
def test_info_reaches_the_loop(name, loop, seen):
    for workers in [{}, {"workers": True}][: 1 + (name == "ppo")]:
        summary = run(edited(name, (loop, seen + loop)), env_id="toy_envs:Costly-v0", run_dir=None, **workers)
        assert [list(info) for info in summary["seen"]] == [["cost"]] * (2 if name == "ppo" else 1)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_wrapper_in_make_env_reaches_every_environment(name):
    made = "env(**args.env_kwargs)"
    script = edited(name, (made, f"gym.wrappers.TransformReward({made}, lambda _: 7.0)"))
    summary = run(script, env_kwargs={"max_episode_steps": 3}, eval_freq=0)
    assert summary["eval_return"] == 21 and (name in OFFLINE or summary["episodic_return"] == 21)


def test_only_a_loss_that_is_not_finite_stops_a_run():
    def returning(metric):
        return edited("iql", ("dict(v_mean=v,", f"dict({metric}=v * math.nan, v_mean=v,"))

    assert np.isnan(run(returning("ratio"), steps=20)["ratio"])
    assert run(returning("ratio"), resume=True)["steps"] == 40
    script = returning("own_loss")
    with pytest.raises(script.TrainingError, match="own_loss is not finite at step 10"):
        run(script, run_dir="other")


@pytest.mark.parametrize("state", ["np.zeros(3)", "torch.zeros(3)"])
def test_state_that_a_checkpoint_would_leave_out_is_refused_at_the_start(state):
    script = edited("td3", ("self.policy = Policy(", f"self.drift = {state}\n        self.policy = Policy("))
    with pytest.raises(script.UsageError, match="agent.drift would not be saved; make it an nn.Buffer"):
        run(script)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "change",
    [
        ('"added": self.added}', '"added": self.added, "priority": np.ones(3)}'),
        ("notes = notes or {}", "notes = {'scale': np.float32(2)}"),
    ],
    ids=["in the buffer", "in the notes"],
)
def test_state_that_could_not_be_loaded_again_is_refused_at_the_first_save(change):
    script = edited("td3", change)
    with pytest.raises(script.UsageError, match="cannot hold .*numpy.*; use tensors"):
        run(script)
    assert log_rows()[-1]["step"] == "20" and not list(Path("run").glob("checkpoints/step_*"))


@long
def test_a_setting_changed_in_the_loop_takes_effect(monkeypatch):
    script = edited("iql", (IQL_LOOP, "            agent.args.beta = 1e-30 if run.step > 15 else 3.0\n" + IQL_LOOP))
    assert resumes_exactly(script, monkeypatch, compile=True)["compiled"]
    assert [float(row["exp_advantage_mean"]) == 1 for row in log_rows()] == [False, True, True, True]


@long
def test_a_tensor_varies_without_compiling_again():
    script = edited(
        "iql",
        (
            "        self.value = mlp",
            "        self.beta = nn.Buffer(torch.tensor(args.beta))\n        self.value = mlp",
        ),
        ("(args.beta * advantage)", "(self.beta * advantage)"),
        (IQL_LOOP, "            agent.beta.fill_(args.beta * (1 - run.step / args.steps))\n" + IQL_LOOP),
    )
    summary = run(script, compile=True)
    assert summary["compiled"] and summary["exp_advantage_mean"] == 1


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=long)])
def test_torchs_optimiser_and_scheduler_on_the_agent_resume_exactly(compile, monkeypatch):
    script = edited(
        "iql",
        (
            "Adam(self.value.parameters(), args.lr)",
            "torch.optim.AdamW(self.value.parameters(), args.lr)\n"
            "        self.slow = torch.optim.lr_scheduler.StepLR(self.value_optimizer, 7, 0.5)",
        ),
        (
            "self.value_optimizer.minimize(v_loss)",
            "self.value_optimizer.zero_grad()\n        v_loss.backward()\n        self.value_optimizer.step()",
        ),
        (IQL_LOOP, f"{IQL_LOOP}            agent.slow.step()\n"),
    )
    resumes_exactly(script, monkeypatch, compile=compile, lr=0.01)
    optimizer = checkpoint()["parts"]["value_optimizer"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.01 / 2**5) and optimizer["state"][0]["step"] == 40


@pytest.mark.parametrize(
    "name, field",
    [("iql", "tau"), ("iql", "beta"), ("dql", "candidates"), ("bcq_discrete", "target_update_freq"), ("td3", "gamma")],
)
def test_a_field_can_go_with_its_uses_above_the_divider(name, field):
    """Its default takes the place of each use."""
    above, divider, below = (ROOT / f"{name}.py").read_text().partition("\n# =====")
    default = re.search(rf"\n    {field}: .*? = ([\d.]+).*", above)
    above = above.replace(default[0], "").replace(f', "{field}"', "").replace(f", {field}=", ", seed=")
    Path("mine.py").write_text(re.sub(rf"(self\.)?args\.{field}\b", default[1], above) + divider + below)
    script, options = imported("mine.py", name), small_options(name, **{field: None}, eval_freq=0)
    assert not hasattr(script.Args, field)
    script.train(script.parse_args(flags(options | {"steps": 20})))
    assert script.train(script.parse_args(["--resume", "--run-dir", "run", "--steps", "30"]))["steps"] == 30


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_plumbing_names_no_field_of_the_algorithm(name):
    """Those come first in Args, down to the first empty line."""
    above, _, below = (ROOT / f"{name}.py").read_text().partition("\n# =====")
    fields = re.findall(r"^    (\w+): ", above.partition("class Args:")[2].partition("\n\n")[0], re.MULTILINE)
    allowed = {"num_envs", "cond_steps", "horizon_steps"}  # The shape of what environments give and take.
    allowed |= {"reward_scale", "reward_shift", "normalize_returns"}  # Units.
    named = {field for field in fields if re.search(rf'args\.{field}\b|"{field}"', below)}
    assert len(fields) > 5 and named <= allowed


@pytest.mark.parametrize("name", ["iql", "bcq_discrete"])
def test_a_copy_without_cloning_does_not_claim_to_clone(name, capsys):
    np.savez("data.npz", **arrays_for(name) | {"rewards": np.zeros(120)})
    run(edited(name, ("if not log.reward.any():", "if False:")), steps=1)
    assert "cloning" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["td3", "ddpg"])
def test_a_copy_that_adds_several_rows_a_step_keeps_them_all_and_samples_no_others(name, monkeypatch):
    """As hindsight relabelling does. Every row pays 1, and memory that was never written holds nan."""
    add = '            buffer.add(obs, as_array(action["own"]), reward, next_obs, discount)\n'
    script, empty, seen = edited(name, (add, 3 * add)), torch.empty, set()
    monkeypatch.setattr(torch, "empty", lambda *size, **options: empty(*size, **options).fill_(torch.tensor(0.0) / 0))
    update = script.Agent.update

    def watched(agent, batch, *others):
        seen.update(batch.reward.tolist())
        return update(agent, batch, *others)

    monkeypatch.setattr(script.Agent, "update", watched)
    options = {"env_id": "toy_envs:Forever-v0", "buffer_size": 1000, "batch_size": 64}
    run(script, steps=20, **options)
    run(script, steps=60, resume=True, **options)
    run(script, steps=60, run_dir="whole", **options)
    assert seen == {1} and len(buffer_rows(60)) == 180 and same_weights("run", "whole")
    assert checkpoint()["agent"]["reward_scale"] == pytest.approx(5)  # Their units are measured, too.


def test_a_new_field_resumes_and_the_earlier_script_is_kept(monkeypatch, capsys):
    small_run("iql", run_dir="whole")
    crash(edited("iql"), 30, monkeypatch)
    run(edited("iql", (LAST_FIELD, f"    omega: float = 0.0\n{LAST_FIELD}")), resume=True)
    assert "another script" in capsys.readouterr().out and same_weights("run", "whole")
    earlier = torch.load("run/checkpoints/step_20.pt")["settings"]["script_checksum"]
    assert Path(f"run/checkpoints/script_{earlier}.py").read_text() == (ROOT / "iql.py").read_text()
    assert "omega" in Path("run/script.py").read_text()


@pytest.mark.parametrize("field", ["log_std_min", "save_rate", "steps_ahead"])
def test_a_new_field_may_not_change_on_resuming(field):
    script = edited("iql", (LAST_FIELD, f"    {field}: float = 1.0\n{LAST_FIELD}"))
    run(script, steps=2)
    before = files("run")
    with pytest.raises(script.UsageError, match=f"{field} was 1.0"):
        run(script, resume=True, **{field: 2.0})
    assert files("run") == before


@pytest.mark.parametrize(
    "name, change",
    [("iql", ("for _ in range(2)", "for _ in range(10)")), ("td3", ("nn.ReLU()", "nn.ELU()"))],
    ids=["other weights", "the same weights"],
)
def test_the_stock_script_refuses_the_run_of_a_copy_with_other_layers(name, change, monkeypatch, capsys):
    run(edited(name, change), steps=20)
    before = files("run")
    code, line = run_main(name, ["--resume", "--run-dir", "run", "--steps", "40"], monkeypatch, capsys)
    assert code == 2 and "other layers" in line and "script" in line and files("run") == before


def test_a_bug_on_the_first_step_does_not_block_the_folder():
    with pytest.raises(NameError, match="typo"):
        run(edited("iql", ("(logged_q - v).square()", "(typo - v).square()")))
    assert run(edited("iql"))["steps"] == 40
    assert "typo" not in Path("run/script.py").read_text()


def test_another_name_names_the_run():
    summary = run(edited("iql", ('ALGORITHM = "iql"', 'ALGORITHM = "awac"')), run_dir=None, steps=2)
    assert Path(summary["run_dir"]).name.startswith("awac_")
    assert checkpoint(summary["run_dir"])["settings"]["algorithm"] == "awac"


# Further edits, each of a kind that a paper has made.
FURTHER = {
    "iql with ten critics": ("iql", ("for _ in range(2)", "for _ in range(10)")),
    "iql with the next action in a batch of its own": (
        "iql",
        (
            "def batches(log: Log, rows: Tensor, args: Args) -> Log:\n"
            '    """The batch for these rows of the log."""\n'
            "    return Log(*(column.index_select(0, rows) for column in log))",
            'Batch = NamedTuple("Batch", [(name, Tensor) for name in (*Log._fields[:5], "next_action")])\n\n\n'
            "def batches(log: Log, rows: Tensor, args: Args) -> Batch:\n"
            "    return Batch(*(x[rows] for x in log[:5]), log.action[(rows + 1).clamp(max=len(log.obs) - 1)])",
        ),
        ("self.value(next_obs).squeeze(-1)", "self.q_value(batch.next_obs, batch.next_action)"),
    ),
    "td3 with a weight in its batch": (
        "td3",
        ("class Batch(NamedTuple):\n", "class Batch(NamedTuple):\n    weight: Tensor\n"),
        ("return Batch(obs,", "return Batch(1 + reward.abs().squeeze(1), obs,"),
        ("self.critic_optimizer.minimize(q_loss)", "self.critic_optimizer.minimize(batch.weight.mean() * q_loss)"),
    ),
    "td3 with dropout and layer norm in its networks": (
        "td3",
        ("nn.ReLU()])", "nn.Dropout(0.1), nn.LayerNorm(width), nn.ReLU()])"),
    ),
    "ddpg with Ornstein-Uhlenbeck noise": (
        "ddpg",
        (
            "        self.low = ",
            "        self.drift = nn.Buffer(torch.zeros(self.size))\n        self.low = ",
        ),
        ("self.noise * torch.randn_like(output)", "self.drift.mul_(0.85).add_(0.2 * torch.randn_like(output))"),
    ),
    "ppo with a weight that adapts to the KL": (
        "ppo",
        ("        self.value = mlp", "        self.weight = nn.Buffer(torch.tensor(1.0))\n        self.value = mlp"),
        ("minimize(loss)", "minimize(loss + self.weight * log_ratio.square().mean())"),
        (
            "            if run.due(args.log_freq",
            "            agent.weight *= 2 if metrics['approx_kl'].mean() > 0.01 else 0.5\n"
            "            if run.due(args.log_freq",
        ),
    ),
    "bcq with a soft target": (
        "bcq_discrete",
        (
            "agent.target_q.load_state_dict(agent.policy.q.state_dict())",
            "for old, new in zip(agent.target_q.parameters(), agent.policy.q.parameters()):\n"
            "                    old.lerp_(new.detach(), 0.5)",
        ),
    ),
    "dql with another activation and a new metric": (
        "dql",
        ("else mish(x)", "else nn.functional.gelu(x)"),
        ("dict(q_mean=q[0],", "dict(gap=(q[0] - q[1]).abs(), q_mean=q[0],"),
    ),
}


@pytest.mark.parametrize("edit", FURTHER)
def test_a_further_edit_trains_and_resumes_exactly(edit, monkeypatch):
    name, *changes = FURTHER[edit]
    assert resumes_exactly(edited(name, *changes), monkeypatch)["steps"] == 40


@long
@pytest.mark.parametrize("edit", FURTHER)
def test_a_further_edit_compiles_and_exports(edit, monkeypatch, real_export):
    name, *changes = FURTHER[edit]
    summary = resumes_exactly(edited(name, *changes), monkeypatch, compile=True)
    assert summary["compiled"] and len(policy()(np.zeros((3, checkpoint()["spaces"]["obs_dim"])))) == 3


def test_a_policy_that_cannot_be_exported_loses_no_training(real_export):
    branch = "        mean = mean * 2 if mean.sum() > 0 else mean\n        return self.bounds.from_unit(mean, obs)"
    script = edited("iql", ("        return self.bounds.from_unit(mean, obs)", branch))
    with pytest.raises(script.TrainingError, match="policy failed.*mine.py"):
        run(script, save_freq=0, eval_freq=0)
    assert checkpoint()["step"] == 40
    run(edited("iql"), resume=True)
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 40
