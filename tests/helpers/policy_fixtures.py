"""Small saved policies and environments for the tests of collect, evaluate and export."""

import io
import json
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from plainrl import scripts
from plainrl.envs.making import Maker
from plainrl.errors import WARNED, exit_codes
from plainrl.runs.policies import snapshot
from plainrl.runs.stored import FORMAT_VERSION
from tests.helpers.commands import OWN, TINY, random_log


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
        self.even = seed is not None and seed % 2 == 0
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


class Unsorted(gym.Env):
    """A Dict whose own order is not that of its names. It pays the action, and so shows what a policy was fed."""

    observation_space = gym.spaces.Dict([("z", gym.spaces.Box(-9, 9, (1,))), ("a", gym.spaces.Box(-9, 9, (2,)))])
    action_space = gym.spaces.Box(-1, 1, (1,))

    def observe(self):
        values = np.float32(self.np_random.uniform(-1, 1, 3))
        return {"a": values[:2], "z": values[2:]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action[0]), False, False, {}


gym.register("PolicyTestUnsorted-v0", Unsorted, max_episode_steps=5)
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
    text = scripts.path(algorithm).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new, 1)
    Path(file).write_text(text)
    return scripts.load_file(file)


def spaces_for(script, args):
    """As the script finds them in the environment, and offline in a few random steps."""
    with script.open_env(args, Maker(args.env_id)) as env, redirect_stdout(io.StringIO()):
        if not hasattr(script, "read_log"):
            return script.find_spaces(env)
        data = script.random_steps(env, 0, count=50)
        log = script.read_log(args, data)
        if hasattr(args, "num_actions"):
            return script.find_spaces(args, log, data, env)
        return script.find_spaces(args, log, env)


def save_run(folder, algorithm, env_id, prepare=None, pt2=False, notes=None, **options):
    """What the tools read of a run, without the wait for training. Returns its small untrained policy."""
    script = scripts.load(algorithm) if isinstance(algorithm, str) else algorithm
    args = script.Args(**dict(env_id=env_id, run_dir=str(folder), steps=1, hidden_sizes=(8,), device="cpu") | options)
    spaces = spaces_for(script, args)
    torch.manual_seed(args.seed)
    agent = script.Agent(args, spaces)
    with torch.no_grad():
        for weight in agent.policy.parameters():  # Some policies start out all but constant.
            weight.add_(0.3 * torch.randn_like(weight))
        if prepare:
            prepare(agent.policy)
    settings = json.dumps({"algorithm": script.ALGORITHM, **asdict(args), "script_checksum": script.CHECKSUM})
    saved = {"format_version": FORMAT_VERSION, "settings": json.loads(settings), "spaces": asdict(spaces)}
    Path(folder, "checkpoints").mkdir(parents=True)
    Path(folder, "args.json").write_text(settings)
    Path(folder, "script.py").write_bytes(script.SOURCE)
    state = {"step": args.steps, "notes": notes or {}, "agent": agent.state_dict(), "parts": {}, "log": "[]"}
    torch.save(saved | state, Path(folder, "checkpoints", f"step_{args.steps}.pt"))
    policy = snapshot(agent.policy)
    if pt2:
        obs = torch.zeros(2, *getattr(policy, "obs_shape", [spaces.obs_dim]))
        program = torch.export.export(policy, (obs,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        about = json.dumps(state["notes"] | saved)
        torch.export.save(program, Path(folder, "policy.pt2"), extra_files={"policy.json": about})
    return policy


def constant(*outputs):
    """Prepares a TD3 policy whose network gives these outputs whatever it observes."""

    def prepare(policy):
        policy.actor[-1].weight.zero_()
        policy.actor[-1].bias.copy_(torch.tensor(outputs))

    return prepare


def run_tool(tool, *words):
    WARNED.clear()
    with exit_codes():
        assert tool.main([*map(str, words)]) is None


def refusal(capsys, tool, *words):
    """The one line with which a tool exits with 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run_tool(tool, *words)
    assert stop.value.code == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("Error: ")
    return line


def train(script, **changes):
    """A real run of 20 steps, of a stock script by its name or of an edited copy of iql.py."""
    name, script = (script, scripts.load(script)) if isinstance(script, str) else ("iql", script)
    options = TINY | {"steps": 20, "hidden_sizes": (16,)} | OWN[name] | changes
    if options.get("dataset") == "data.npz" and not Path("data.npz").exists():
        np.savez("data.npz", **(random_log(4, True) if name == "bcq_discrete" else random_log(episode=120)))
    return script.train(script.Args(**options))


def bandit(actions, rewards, obs=None):
    """A log in which every row is a whole episode."""
    obs, ends = np.zeros((len(actions), 1)) if obs is None else obs, np.ones(len(actions), bool)
    arrays = {"observations": obs, "actions": actions, "rewards": rewards, "next_observations": obs}
    return arrays | {"terminations": ends, "truncations": ~ends}


def exported(obs, file="run/policy.pt2"):
    """The actions of a policy file, as torch alone runs it."""
    return torch.export.load(file).module()(torch.as_tensor(obs, dtype=torch.float32)).numpy()


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
