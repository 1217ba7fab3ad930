"""The tools carry a policy's memory through each episode, and refuse one that they cannot follow."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import plainrl
from plainrl import collect, evaluate, export, finetune
from tests.helpers.evaluating import results, save_log, uniform_actions
from tests.helpers.policy_fixtures import Counter, edited, refusal, run_tool, save_run

ENV, NAMED = "PolicyTestCounter-v0", ("--script", "copy.py")  # Five steps, each of which pays its first action value.
# The state counts the steps and sums the observations. The actions are 0.1, 0.2 and so on, and 10 more than that sum.
COUNTS = """
    state_size = 2

    def forward(self, obs, state):
        state = state + torch.cat([torch.ones_like(obs), obs], 1)
        return state * torch.tensor([0.1, 1]) + torch.tensor([0, 10]), state
"""
ACTIONS = [[0.1, 10], [0.2, 11], [0.3, 13], [0.4, 16], [0.5, 20]]
# Each of these gives one and the same action, so only its layers can show what it does.
HIDDEN = """
    def forward(self, obs):
        self.state = self.gru(obs, self.state if len(getattr(self, "state", ())) == len(obs) else None)
        return torch.ones_like(obs) * torch.tensor([1, 10])
"""
FORGETS = HIDDEN.replace(', self.state if len(getattr(self, "state", ())) == len(obs) else None', "")
UNSIZED = FORGETS.replace("(self, obs)", "(self, obs, state=None)")
READS_A_SEQUENCE = FORGETS.replace("self.gru(obs)", "self.gru(obs, self.gru(-obs))")


class Uneven(Counter):
    """Episode n lasts n steps, and always shows n / 10."""

    def reset(self, *, seed=None, options=None):
        self.ends_at = seed % 4 + 1
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([self.ends_at / 10])


gym.register("MemoryTestUneven-v0", Uneven, max_episode_steps=5)


def save_copy(methods):
    """A run of a copy whose Policy also has a GRU, and these methods."""
    policy = f"""class Policy(Policy):
    def __init__(self, *given):
        super().__init__(*given)
        self.gru = nn.GRUCell(1, 2)
{methods}

class Agent("""
    script = edited("iql", "class Agent(", policy)
    return save_run("run", script, ENV)


def test_each_episode_starts_from_zeros_and_carries_its_own_state():
    save_copy(COUNTS)
    (row,) = results("run", *NAMED, "--episodes", 53)["policies"]  # Side by side, in two groups.
    assert row["returns"] == pytest.approx([1.5] * 53)
    ends = "--env-id", "PolicyTestEndless-v0", "--env-kwargs", '{"ends_at": 3}'
    (row,) = results("run", *NAMED, "--episodes", 2, *ends)["policies"]
    assert row["returns"] == pytest.approx([0.6] * 2)
    run_tool(collect, "run", *NAMED, "--steps", 12, "--out", "log.npz")
    np.testing.assert_allclose(np.load("log.npz")["actions"], (ACTIONS * 3)[:12], rtol=1e-6)


def test_the_state_stays_with_its_episode_when_others_end():
    save_copy(COUNTS.replace("torch.ones_like(obs)", "obs"))
    (row,) = results("run", *NAMED, "--episodes", 4, "--env-id", "MemoryTestUneven-v0")["policies"]
    assert row["returns"] == pytest.approx([0.01, 0.06, 0.18, 0.4])  # 0.01 n (1 + ... + n)


def test_onnx_and_load_take_and_give_the_state():
    save_copy(COUNTS)
    run_tool(export, "run", *NAMED)
    session, agent = onnxruntime.InferenceSession("run/policy.onnx"), plainrl.load("run", "copy.py")
    states, state = np.zeros((1, 2), "f"), None
    for count, wanted in enumerate(ACTIONS):
        actions, states = session.run(["action", "next_state"], {"obs": np.float32([[count]]), "state": states})
        action, state = agent.act([count], state)
        np.testing.assert_allclose([actions[0], action], [wanted] * 2, rtol=1e-6)
    assert state.tolist() == states[0].tolist() == [5, 10] and (agent.state_size, agent.action_shape) == (2, (2,))
    assert agent.act([[1], [2]], [[0, 0], [1, 1]])[1].tolist() == [[1, 1], [2, 3]]
    for bad, cause in ([0, 0, 0], "state has shape"), ([0, 0], "2 observations and 1 states"):
        with pytest.raises(plainrl.UsageError, match=cause):
            agent.act([[1], [2]], bad)


def test_tools_that_cannot_follow_a_memory_say_so(capsys):
    save_copy(COUNTS)
    save_log(uniform_actions(20))
    for tool, *words in (evaluate, "--dataset", "log.npz"), (finetune,), (export, "--image-encoder", "any"):
        assert "has a memory" in refusal(capsys, tool, "run", *NAMED, *words)


@pytest.mark.parametrize(
    "methods, cause",
    [(HIDDEN, "keeps a memory inside"), (FORGETS, "GRUCell anew on every step"), (UNSIZED, "has no state_size")],
    ids=["hidden", "forgets", "unsized"],
)
def test_a_memory_outside_the_contract_is_refused(methods, cause, capsys):
    save_copy(methods)
    for tool, *words in (evaluate,), (export,), (collect, "--out", "log.npz"):
        line = refusal(capsys, tool, "run", *NAMED, *words)
        assert cause in line and "forward(obs, state)" in line
    assert "has a memory" in refusal(capsys, finetune, "run", *NAMED)
    with pytest.raises(plainrl.UsageError, match=cause):
        plainrl.load("run", "copy.py")
    assert plainrl.load_policy("run", "copy.py").module(torch.zeros(1, 1)).tolist() == [[1, 10]]


@pytest.mark.parametrize("methods", [READS_A_SEQUENCE, "\n    state_size = 1\n"], ids=["sequence", "name"])
def test_what_only_looks_like_a_memory_is_played(methods):
    save_copy(methods)
    assert len(results("run", *NAMED, "--episodes", 2)["policies"][0]["returns"]) == 2
