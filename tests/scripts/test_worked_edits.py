"""The edits that the docs show do what they say, resume exactly, and compile."""

import numpy as np
import pytest

from tests.helpers.editing import edited, resumes_exactly, run
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.support import buffer_rows, checkpoint, log_rows, policy
from tests.helpers.worked_edits import PPO_COST, TD3_COST, TD3_PRIORITIES, WRAPPER
from toy_envs import Toy

COSTLY = {"env_id": "toy_envs:Costly-v0"}
EDITS = {
    "a wrapper in ppo": ("ppo", WRAPPER, {}),
    "a wrapper in td3": ("td3", WRAPPER, {}),
    "a cost in ppo": ("ppo", PPO_COST, COSTLY | {"cost_weight": 0.5}),
    "a cost in td3": ("td3", TD3_COST, COSTLY | {"cost_weight": 0.5}),
    "priorities in td3": ("td3", TD3_PRIORITIES, {}),
}


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("edit", EDITS)
def test_it_resumes_exactly_and_never_falls_back_to_eager(edit, compile, monkeypatch, capsys):
    name, changes, options = EDITS[edit]
    summary = resumes_exactly(edited(name, *changes), monkeypatch, compile=compile, **options)
    assert summary["compiled"] == compile and "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("edit", EDITS)
def test_it_keeps_to_the_device_and_to_100_columns(edit):
    name, changes, options = EDITS[edit]
    script = edited(name, *changes)
    with fake_gpu():
        assert run(script, device="cuda", steps=12, **options)["steps"] == 12
    assert max(map(len, script.SOURCE.splitlines())) <= 100


def test_a_wrapper_changes_what_is_trained_on_and_what_the_policy_takes():
    run(edited("td3", *WRAPPER), env_id="toy_envs:Counter-v0")
    assert {tuple(row[:2]) for row in buffer_rows(40)} == {(0, 0), (0, 1), (1, 2)}
    assert policy()([[0, 1]]).shape == (1, 1)


@pytest.mark.parametrize(
    "name, changes, options",
    [("ppo", PPO_COST, {"steps": 400, "num_steps": 50}), ("td3", TD3_COST, {"steps": 100, "buffer_size": 100})],
)
@pytest.mark.parametrize("cost_weight, side", [(0.0, 1), (2.0, -1)])
def test_a_cost_that_outweighs_the_reward_turns_the_policy_round(name, changes, options, cost_weight, side):
    quick = {"lr": 0.02, "gamma": 0.0, "eval_freq": 0, "log_freq": 0, "save_freq": 0}
    summary = run(edited(name, *changes), cost_weight=cost_weight, **COSTLY, **options, **quick)
    action = policy()([[0]]).item()
    assert side * action > 0.5 and summary["eval_return"] == pytest.approx(5 * action)


def test_priorities_replay_the_rows_that_cannot_be_predicted(monkeypatch):
    """One step in ten pays, and nothing shows which."""
    script, replayed = edited("td3", *TD3_PRIORITIES), []
    update = script.Agent.update

    def watched(agent, batch, update_actor):
        replayed.append(batch.reward.mean().item())
        return update(agent, batch, update_actor)

    def env():
        pays = iter(np.resize([1.0] + [0.0] * 9, 1000))
        return Toy(pay=lambda _: next(pays), ends_at=1)

    monkeypatch.setattr(script.Agent, "update", watched)
    options = {"steps": 100, "learning_starts": 50, "buffer_size": 200, "batch_size": 64, "eval_episodes": 1}
    script.train(script.Args(**options, hidden_sizes=(), compile=False, device="cpu", run_dir="run"), env=env)
    priority, paid = checkpoint()["agent"]["priority"][:100], buffer_rows(100)[:, 2] > 0
    assert np.mean(replayed[-20:]) > 0.2 and priority[paid].min() > priority[~paid].median()
    assert float(log_rows()[-1]["td_error"]) < 0
