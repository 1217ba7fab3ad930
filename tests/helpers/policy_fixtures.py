"""Small saved policies and environments for the tests of collect, evaluate and export."""

import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from plainrl.runs.rebuild import import_script
from plainrl.scripts import SCRIPTS


class Counter(gym.Env):
    """Observes its step count and pays its action, so that every logged row can be checked."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, actions=None, nested=False, ends_at=None, render_mode=None, bonus=0.0, cut_at=None):
        self.bonus, self.cut_at = bonus, cut_at
        self.action_space = actions or gym.spaces.Box(np.float32([0, 10]), np.float32([1, 30]))
        count = gym.spaces.Box(0, np.inf, (1,))
        self.observation_space = gym.spaces.Dict(count=count, odd=gym.spaces.Discrete(2)) if nested else count
        self.nested, self.ends_at, self.render_mode = nested, ends_at, render_mode
        self.count = np.zeros(1, np.float32)  # Reused, as some simulators do.

    def observe(self):
        return {"count": self.count, "odd": int(self.count[0]) % 2} if self.nested else self.count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        reward, steps = float(np.ravel(action)[0]) + self.bonus, self.count[0]
        return self.observe(), reward, steps == self.ends_at, steps == self.cut_at, {}

    def render(self):
        return np.full((31, 45, 3), 40 * self.count[0], np.uint8)  # Odd sides, which H.264 cannot hold.


class Unseen(Counter):
    metadata = {"render_modes": []}


class Goal(Counter):
    """Succeeds in the episodes with an even seed."""

    def reset(self, *, seed=None, options=None):
        self.even = seed % 2 == 0
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.even and self.count[0] == 5}


class Port(Counter):
    """Can be open only once at a time."""

    opened, is_open = 0, False

    def __init__(self, render_mode=None):
        if Port.is_open:
            raise OSError("the port is busy")
        super().__init__(render_mode=render_mode)
        Port.opened, Port.is_open = Port.opened + 1, True

    def close(self):
        Port.is_open = False


gym.register("PolicyTestGoal-v0", Goal, max_episode_steps=5)
gym.register("PolicyTestPort-v0", Port, max_episode_steps=5)
for name, options in {
    "Counter": {},
    "CounterNested": {"nested": True},
    "CounterTerminal": {"ends_at": 3},
    "CounterIds": {"actions": gym.spaces.Discrete(3, start=-1)},
    "CounterMulti": {"actions": gym.spaces.MultiDiscrete([3, 2])},
    "CounterSmallMulti": {"actions": gym.spaces.MultiDiscrete([2, 2])},
    "CounterUnbounded": {"actions": gym.spaces.Box(-np.inf, np.inf, (2,))},
}.items():
    gym.register(f"PolicyTest{name}-v0", f"{__name__}:Counter", max_episode_steps=5, kwargs=options)
gym.register("PolicyTestEndless-v0", f"{__name__}:Counter")
gym.register("PolicyTestUnseen-v0", f"{__name__}:Unseen", max_episode_steps=5)


def edited(algorithm, *changes, file="copy.py"):
    """A copy of a script with pairs of old and new text replaced, as a module."""
    text = Path(SCRIPTS[algorithm].__file__).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert -1 < text.find(old) < text.index("# The algorithm ends here"), old
        text = text.replace(old, new, 1)
    Path(file).write_text(text)
    return import_script(file)


def save_run(folder, algorithm, env_id, prepare=None, pt2=False, facts=None, **options):
    """A run folder as the script, or an edited one, writes it, with a small untrained policy. Returns that policy."""
    script = SCRIPTS.get(algorithm, algorithm)
    args = script.Args(env_id=env_id, run_dir=str(folder), steps=1, hidden_sizes=(8,), device="cpu")
    args = replace(args, **options)
    torch.manual_seed(args.seed)
    agent = script.Agent(args, script.make_env(env_id).spaces)
    with torch.no_grad():
        for weight in agent.policy.parameters():  # Some policies start out all but constant.
            weight.add_(0.3 * torch.randn_like(weight))
        if prepare:
            prepare(agent.policy)
    policy = script.snapshot(agent.policy)
    with script.Run(args, agent, facts or {}) as run:
        for _ in run.steps():
            run.save()
        if pt2:
            run.export(policy, "policy.pt2")
    return policy


def constant(*outputs):
    """Prepares a TD3 policy whose network gives these outputs whatever it observes."""

    def prepare(policy):
        policy.actor[-1].weight.zero_()
        policy.actor[-1].bias.copy_(torch.tensor(outputs))

    return prepare


def run_tool(tool, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [tool.__name__, *map(str, words)])
        assert tool.main() is None


def refusal(capsys, tool, *words):
    """The one line with which a tool exits with 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run_tool(tool, *words)
    assert stop.value.code == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("Error: ")
    return line
