# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm>=4.66"]
# ///
"""Twin delayed DDPG (TD3): learn to act by trial and error, reusing old experience.

A critic Q learns what an action is worth from replayed transitions, and a deterministic actor mu climbs the critic's
gradient. The actor then exploits every overestimate of the critic, which TD3 answers with three ideas: the lower of
twin critics, noise on the target action, and an actor that is updated less often than the critics.

Fujimoto, van Hoof and Meger, "Addressing Function Approximation Error in Actor-Critic Methods", arXiv:1802.09477.

    (1) y = r + gamma (1 - terminated) min(Q1_target, Q2_target)(s', mu_target(s') + clipped noise)
    (2) each Q minimises  (y - Q(s, a))^2
    (3) mu maximises      Q1(s, mu(s))

With --n-step, r is the discounted sum of n rewards, and s' lies n steps on, discounted by gamma^n.

    python td3.py
    python td3.py --env-id CartPole-v1 --steps 100000 --hidden-sizes 64 64 --batch-size 128
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

ALGORITHM = "td3"  # Names the runs. Give a changed copy a name of its own.


@dataclass
class Args:
    policy_noise: float = 0.2  # Deviation of the noise on the target action, in half-ranges (or on the logits).
    noise_clip: float = 0.5  # Limit of that noise.
    policy_frequency: int = 2  # Critic updates per update of the actor and the targets.
    exploration_noise: float = 0.1  # Box actions: deviation of the noise added while training, in half-ranges.
    epsilon: float = 0.1  # Discrete actions: share of random ones while training.
    logit_penalty: float = 1e-3  # Discrete actions: weight of the squared logits in the actor's loss.
    gamma: float = 0.99  # Discount per step.
    lr: float = 1e-3  # Adam's learning rate.
    actor_lr: float | None = None  # The actor's, where it differs from --lr.
    critic_lr: float | None = None  # The critic's, where it differs from --lr.
    batch_size: int = 256  # Transitions per update.
    target_update_rate: float = 0.005  # How far the targets move towards their networks in each of their updates.
    buffer_size: int = 1_000_000  # Transitions kept for replay.
    learning_starts: int = 1_000  # Steps of random actions before the first update.
    hidden_sizes: tuple[int, ...] = (256, 256)  # Widths of the hidden layers of every network.
    orthogonal: bool = False  # Start from orthogonal weights, in place of torch's default.

    env_id: str = "Pendulum-v1"  # A Gymnasium environment, or module:Name-v0 for your own.
    steps: int = 15_000  # Environment steps.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA when present.
    threads: int = min(4, torch.get_num_threads())  # CPU threads; use 1 when several runs share the machine.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.
    log_freq: int = 1_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 50_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Options of the environment, as in '{"g": 3.0}'.
    single_env: bool = False  # Make one environment and evaluate on it between episodes, as a real machine needs.
    precision: Literal["float32", "mixed"] = "float32"  # mixed runs the hidden layers' products in bfloat16.
    n_step: int = 1  # Rewards summed before bootstrapping. Raise it where an action's effect shows only later.


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """The reward plus the discounted future. Only a true terminal has no future: a time limit is not one."""
    return reward + gamma * (1 - terminated) * next_value


def smoothing_noise(like: Tensor, std: float, clip: float) -> Tensor:
    """The noise of equation 1. Averaging over nearby actions keeps a narrow spike in Q out of the target."""
    return (std * torch.randn_like(like)).clamp(-clip, clip)


def _critic_loss(qs: Sequence[Tensor], target: Tensor) -> Tensor:
    """Each critic's squared error, summed over the critics."""
    return torch.stack([(q - target).square() for q in qs]).sum(0).mean()


def _lowest(qs: Sequence[Tensor]) -> Tensor:
    """Taking the lowest estimate curbs the optimism that bootstrapping feeds on."""
    return torch.stack(list(qs)).amin(0)


def _actor_loss(q: Tensor, penalty: Tensor | float) -> Tensor:
    """Equation 3. The gradient passes through the critic, whose weights stay as they are, and on into the actor."""
    return penalty - q.mean()


def soft_update(target: nn.Module, source: nn.Module, rate: float | Tensor) -> None:
    """Move each of the target's weights a little towards the source's, so that it follows with a lag."""
    with torch.no_grad():
        for old, new in zip(target.parameters(), source.parameters(), strict=True):
            old.lerp_(new, rate)


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, act_dim]
    reward: Tensor  # [batch]
    next_obs: Tensor  # [batch, obs_dim]
    terminated: Tensor  # [batch], 1.0 at a terminal


class ReplayBuffer:
    """The newest transitions, one per row of a ring on the device."""

    def __init__(self, capacity: int, obs_dim: int, act_size: int, device: str) -> None:
        self.widths, self.added = [obs_dim, act_size, 1, obs_dim, 1], 0
        check_memory(4 * capacity * sum(self.widths), device, "the replay buffer", "lower --buffer-size")
        self.rows = torch.empty(capacity, sum(self.widths), device=device)

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [terminated]], dtype=np.float32)
        self.rows[self.added % len(self.rows)].copy_(torch.from_numpy(row), non_blocking=True)
        self.added += 1

    def lengthen(self, count: int, gamma: float) -> None:
        """n-step returns: each of the `count` rows before the newest runs on through the newest step."""
        if count:
            age = torch.arange(count + 1, device=self.rows.device)
            at = (self.added - 1 - age) % len(self.rows)
            new, old, discount = at[:1], at[1:], gamma ** age[1:, None]
            *_, reward, next_obs, terminated = self.rows.split(self.widths, dim=1)
            reward[old] += discount * reward[new]
            next_obs[old] = next_obs[new]
            terminated[old] = 1 - discount * (1 - terminated[new])  # td_target then discounts by gamma^(age + 1).

    def draw(self, count: int) -> Tensor:
        return torch.randint(min(self.added, len(self.rows)), (count,), device=self.rows.device)

    def sample(self, count: int, chosen: Tensor | None = None) -> Batch:
        """A compiled update is given rows that were drawn outside it, since their range grows with every step."""
        chosen = self.draw(count) if chosen is None else chosen
        obs, action, reward, next_obs, terminated = self.rows.index_select(0, chosen).split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))

    def saved(self, folder: Path, step: int | None = None) -> AbstractContextManager[None]:
        return _saving_rows(self.rows[: self.added], folder, self.added if step is None else step)

    def resume(self, folder: Path, step: int) -> None:
        self.added = _load_rows(self.rows, folder, step)


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *args.hidden_sizes, outputs]):
        layer = nn.Linear(fan_in, fan_out)
        if args.orthogonal:
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])  # The output layer is linear.


class BoxActions(nn.Module):
    """Continuous actions, as in the paper. The networks see [-1, 1], so noise scales with each dimension's range."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.size, self.noise = spaces.act_dim, args.exploration_noise
        self.bounds = ActionBounds(spaces.low, spaces.high)

    def best(self, output: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        return (output.tanh() + noise).clamp(-1.0, 1.0)

    def random(self, output: Tensor) -> Tensor:
        """A uniform action; the actor's output only lends its shape."""
        return 2 * torch.rand_like(output) - 1

    def explore(self, output: Tensor) -> Tensor:
        return self.best(output, self.noise * torch.randn_like(output))

    def differentiable(self, output: Tensor) -> tuple[Tensor, Tensor | float]:
        """An action for the critic's gradient to flow through, and a penalty on the output."""
        return output.tanh(), 0.0

    def to_env(self, action: Tensor) -> Tensor:
        return self.bounds.from_unit(action)

    def from_env(self, action: Tensor) -> Tensor:
        return self.bounds.to_unit(action)


class DiscreteActions(nn.Module):
    """Discrete actions: the actor gives logits, and an action is a one-hot vector."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.first, self.size = int(spaces.low[0]), int(spaces.high[0] - spaces.low[0]) + 1
        self.epsilon, self.logit_penalty = args.epsilon, args.logit_penalty

    def best(self, logits: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        return (torch.arange(self.size, device=logits.device) == (logits + noise).argmax(-1, keepdim=True)).float()

    def random(self, logits: Tensor) -> Tensor:
        return self.best(torch.rand_like(logits))

    def explore(self, logits: Tensor) -> Tensor:
        return self.random(logits) if torch.rand(()) < self.epsilon else self.best(logits)

    def differentiable(self, logits: Tensor) -> tuple[Tensor, Tensor | float]:
        """A one-hot sample with a softmax's gradient. The penalty keeps the softmax from saturating and losing it."""
        return nn.functional.gumbel_softmax(logits, hard=True), self.logit_penalty * logits.square().mean()

    def to_env(self, action: Tensor) -> Tensor:
        return self.first + action.argmax(-1)

    def from_env(self, action: Tensor) -> Tensor:
        return nn.functional.one_hot(action - self.first, self.size).float()


class Critic(nn.Module):
    """Q(s, a), of shape [batch]."""

    def __init__(self, args: Args, spaces: Spaces, act_size: int) -> None:
        super().__init__()
        self.discrete = spaces.discrete
        self.net = mlp(spaces.obs_dim, act_size, args) if self.discrete else mlp(spaces.obs_dim + act_size, 1, args)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        if self.discrete:  # Linear in the one-hot, so the actor's gradient is exactly the differences between actions.
            return (self.net(obs) * action).sum(-1)
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)


class Policy(nn.Module):
    """A raw observation in, the greedy action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.actions = DiscreteActions(args, spaces) if spaces.discrete else BoxActions(args, spaces)
        self.actor = mlp(spaces.obs_dim, self.actions.size, args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.actions.to_env(self.actions.best(self.actor(obs.clamp(-1e20, 1e20))))  # No overflow, so no NaN.


class Agent(nn.Module):
    """Everything that learns: its state_dict holds the networks, the targets and the optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.critics = nn.ModuleList(Critic(args, spaces, self.policy.actions.size) for _ in range(2))
        self.target_actor = copy.deepcopy(self.policy.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = Adam(self.policy.actor.parameters(), args.actor_lr or args.lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.critic_lr or args.lr)

    def update(self, batch: Batch, update_actor: bool = True) -> dict[str, Tensor]:
        args, actor, actions = self.args, self.policy.actor, self.policy.actions

        # (1) The target: what followed, plus the lower of the two estimates of a slightly blurred next action.
        with torch.no_grad():
            output = self.target_actor(batch.next_obs)
            next_action = actions.best(output, smoothing_noise(output, args.policy_noise, args.noise_clip))
            next_q = _lowest([critic(batch.next_obs, next_action) for critic in self.target_critics])
            target = td_target(batch.reward, batch.terminated, next_q, args.gamma)

        # (2) Both critics regress on it.
        qs = [critic(batch.obs, batch.action) for critic in self.critics]
        q_loss = _critic_loss(qs, target)
        self.critic_optimizer.minimize(q_loss)
        if not update_actor:  # The delay lets the critics settle before the actor follows them.
            return means(q_loss=q_loss, q_mean=qs[0])

        # (3) The actor climbs the first critic.
        action, penalty = actions.differentiable(actor(batch.obs))
        actor_loss = _actor_loss(self.critics[0](batch.obs, action), penalty)
        self.actor_optimizer.minimize(actor_loss)

        soft_update(self.target_actor, actor, args.target_update_rate)
        soft_update(self.target_critics, self.critics, args.target_update_rate)
        return means(q_loss=q_loss, q_mean=qs[0], actor_loss=actor_loss)

    # What the tools ask, with raw observations and actions.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        return _lowest([critic(obs, self.policy.actions.from_env(action)) for critic in self.critics])

    def sample(self, obs: Tensor) -> Tensor:
        return self.policy.actions.to_env(self.policy.actions.explore(self.policy.actor(obs)))


def train(args: Args, env: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Train, write the run folder and return its summary. `env` makes an environment, in place of args.env_id."""
    args = prepare(args, env)
    train_env, eval_env = _two_envs(args, env)
    agent = Agent(args, bounded(eval_env.spaces)).to(args.device)
    actor, actions = agent.policy.actor, agent.policy.actions
    buffer = ReplayBuffer(min(args.buffer_size, args.steps), agent.spaces.obs_dim, actions.size, args.device)

    def explore(obs: Tensor, at_random: bool) -> tuple[Tensor, Tensor]:
        """An action for the buffer, and the same in the environment's units."""
        output = actor(obs)
        action = actions.random(output) if at_random else actions.explore(output)
        return action, actions.to_env(action)

    def learn(rows: Tensor, update_actor: bool) -> dict[str, Tensor]:
        return agent.update(buffer.sample(args.batch_size, rows), update_actor)

    def judge() -> None:
        run.log(evaluate(snapshot(agent.policy), eval_env, args.eval_episodes))

    act = _on_arrays(explore, args, agent.spaces)  # The same function, for NumPy arrays.
    update, compiled = compile_update(learn, args)
    with Run(args, agent, {"compiled": compiled}, judge) as run:
        (obs,) = _attach(run, [train_env], buffer)  # Checkpoints hold these too.
        episode_rows = len(train_env.actions)  # Above 0 where a run resumes within an episode.
        for step in run.steps():
            own_action, env_action = act(obs, step <= args.learning_starts)
            next_obs, reward, terminated, truncated, _ = train_env.step(env_action)
            new_obs = train_env.reset()[0] if terminated or truncated else next_obs
            buffer.add(obs, own_action, reward, next_obs, terminated)
            buffer.lengthen(min(episode_rows, args.n_step - 1), args.gamma)
            episode_rows = 0 if terminated or truncated else episode_rows + 1
            obs = new_obs

            if step > args.learning_starts:
                run.metrics |= update(buffer.draw(args.batch_size), step % args.policy_frequency == 0)

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log(run.metrics | episode_means(train_env.pop_episodes()))
            if run.due(args.eval_freq):
                run.evaluate()
            if run.should_save():
                run.save()

        return run.finish(buffer.sample(args.batch_size).obs)


# ======================================================================================================================
# The algorithm ends here. Below is plumbing, in this order: checks, scaling, speed, environments, the run
# folder, main(). It needs Args, and an Agent(args, spaces) with a policy; it assumes nothing else about the part above.
# ======================================================================================================================

import csv
import ctypes
import difflib
import hashlib
import importlib.util
import io
import json
import logging
import math
import os
import platform
import random
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import threading
import time
import timeit
import tomllib
import traceback
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from contextvars import ContextVar
from dataclasses import MISSING, asdict, fields, replace
from fractions import Fraction
from functools import cache, partial, wraps
from itertools import islice
from pathlib import Path
from typing import IO, get_args

import gymnasium as gym
import tyro
from torch.backends import mkldnn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

_OWN_CLASSES = [  # Those above, whose objects checkpoints look into. Named tuples hold data, not state.
    kind
    for kind in globals().values()
    if isinstance(kind, type) and kind.__module__ == __name__ and not issubclass(kind, tuple)
]


ACTION_SPACES: tuple[type[gym.Space], ...] = (gym.spaces.Box, gym.spaces.Discrete)
ALIASES = {
    "--tau": "--target-update-rate",
    "--total-timesteps": "--steps",
    "--learning-rate": "--lr",
    "--memory-capacity": "--buffer-size",
    "--eps": "--epsilon",
    "--update-freq": "--policy-frequency",
}
# TensorBoard also gets these, so that runs overlay with CleanRL's: a metric and a factor for each.
_CLEANRL_TAGS = {
    "charts/SPS": ("steps_per_second", 1),
    "charts/episodic_return": ("episodic_return", 1),
    "charts/episodic_length": ("episodic_length", 1),
    "losses/qf_loss": ("q_loss", 0.5),
    "losses/qf1_values": ("q_mean", 1),
    "losses/actor_loss": ("actor_loss", 1),
}


def prepare(args: Args, env: object = None) -> Args:
    """Check the arguments and set up torch."""
    check_range(args, "[0, inf)", "policy_noise", "noise_clip")
    check_range(args, "(0, inf)", "policy_frequency")
    check_range(args, "[0, inf)", "exploration_noise", "logit_penalty", "learning_starts")
    check_range(args, "(0, inf)", "actor_lr", "critic_lr", "buffer_size", "n_step")
    n_step = getattr(args, "n_step", 1)
    require(n_step <= getattr(args, "buffer_size", n_step), "--n-step exceeds --buffer-size; lower it.")
    if n_step == 1 and "football:" in str(getattr(args, "env_id", "")):
        warn("football shows a kick late, so one-step targets mislead. Use --config configs/td3_ddpg_football.toml.")
    check_range(args, "(0, 1]", "target_update_rate")
    check_range(args, "[0, 1]", "epsilon")
    if 0 < args.steps <= getattr(args, "learning_starts", 0):
        warn("the run ends within the random warm-up and learns nothing; raise --steps or lower --learning-starts.")
    return start_torch(_without_default_env(args) if env else args)


# Messages and checks


_WARNED: set[str] = set()  # By _warn_once, in this run.

_OPENED: ContextVar[ExitStack] = ContextVar("opened")  # Closes this run's environments.


class UsageError(Exception):
    """The user's input is wrong. The message names the cause and the remedy."""


class TrainingError(Exception):
    """Training cannot go on. The last checkpoint is intact."""


class Interrupted(BaseException):
    """A signal stopped the run. The arguments are its number and the run folder."""


def _write(stream: IO[str], message: str) -> None:
    try:
        tqdm.write(message, file=stream)
        stream.flush()
    except OSError:  # Nobody is listening any more, which is no reason to stop.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    _write(sys.stdout, message)


def warn(message: str) -> None:
    _write(sys.stderr, f"Warning: {message}")


def _warn_once(message: str) -> None:
    if message not in _WARNED:
        _WARNED.add(message)
        warn(message)


def _place(stack: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line of a stack that is not a library's, if there is one."""
    own = [line for line in stack if not re.search(r"(site|dist)-packages|lib/python3", line.filename)] or stack
    return f"{own[-1].filename}:{own[-1].lineno}" if own else "an unknown place"


def _fault(error: BaseException) -> str:
    """What was raised and where, in one line."""
    what = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__}: {what:.200} at {_place(traceback.extract_tb(error.__traceback__)[1:])}"


def _optional(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what only watches a run: it leaves the random numbers alone, and if an edit breaks it the run goes on."""

    @wraps(function)
    def attempt(*given: Any, **named: Any) -> Any:
        try:
            with torch.no_grad(), _own_randomness(0):
                return function(*given, **named)
        except Exception as error:
            _warn_once(f"going on without {function.__name__}, which does not fit this Agent ({_fault(error)}).")
            return {}

    return attempt


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(args: object, interval: str, *names: str) -> None:
    """Require each named argument that is set to lie in an interval such as "(0, 1]". NaN lies in none."""
    low, high = (float(bound) for bound in interval[1:-1].split(","))
    for name in names:
        given = getattr(args, name, None)
        for value in given if isinstance(given, Sequence) else [] if given is None else [given]:
            on_edge = (value == low and interval[0] == "[") or (value == high and interval[-1] == "]")
            require(low < value < high or on_edge, f"{flag(name)} is {value}; give a value in {interval}.")


def start_torch(args: Args) -> Args:
    """Check the arguments that every script has, choose the device, and seed torch."""
    for each in fields(args):  # From Python, 1e5 is a float.
        if each.type in ("int", "int | None") and isinstance(value := getattr(args, each.name), float):
            require(value.is_integer(), f"{flag(each.name)} is {value}; give a whole number.")
            args = replace(args, **{each.name: int(value)})  # type: ignore[arg-type]
        if re.fullmatch(r"Literal\[('[^']*'(, )?)+]", str(each.type)):
            choices, value = str(each.type).split("'")[1::2], getattr(args, each.name)
            require(value in choices, f"{flag(each.name)} is {value}; choose among {', '.join(choices)}.")
    check_range(args, "(0, inf)", "steps", "lr", "batch_size", "hidden_sizes", "eval_episodes")
    check_range(args, "[0, inf)", "log_freq", "save_freq", "eval_freq", "keep_checkpoints")
    check_range(args, "[0, 1]", "gamma")
    check_range(args, "[0, 4294967296)", "seed")
    check_range(args, f"[1, {max(256, os.cpu_count() or 1)}]", "threads")
    require(isinstance(args.env_kwargs, dict), """--env-kwargs must name its values, as in '{"g": 3.0}'.""")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else ["cpu"]
    device = ("cuda" if gpus else "cpu") if args.device == "auto" else args.device
    require(device in devices, f"--device {device} is not available here; use one of: {', '.join(devices)}.")
    widths = [*getattr(args, "hidden_sizes", ()), 1]  # At least two networks' activations, weights and Adam moments.
    floats = 2 * (getattr(args, "batch_size", 1) * sum(widths) + 4 * sum(a * b for a, b in pairwise(widths)))
    check_memory(4 * floats, device, "the update", "lower --batch-size or --hidden-sizes")
    check_memory(2e7 * args.threads, "cpu", "that number of threads", "lower --threads")
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)  # Or whatever names no GPU would touch the first.
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    paths: Any = {name: os.path.expanduser(path) for name in ("run_dir", "dataset") if (path := vars(args).get(name))}
    return replace(args, device=device, **paths)


def check_memory(size: float, device: str, what: str, remedy: str) -> None:
    """Refuse to allocate more bytes than the device has, or than a container or ulimit leaves this process."""
    limit = math.inf
    if device != "cpu":
        limit = torch.cuda.mem_get_info(device)[0]
    elif hasattr(os, "sysconf"):
        import resource

        limit, page = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        with suppress(OSError):
            if (allowed := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
                limit = min(limit, allowed - page * int(Path("/proc/self/statm").read_text().split()[0]))
    require(size < limit, f"{what} needs {size / 1e9:,.1f} GB of memory and {device} has {limit / 1e9:,.1f}; {remedy}.")


def optional_package(name: str, install: str) -> Any:
    spec = importlib.util.find_spec(name)  # A mere folder of that name, as wandb leaves behind, has no origin.
    require(spec and spec.origin, f"this needs the {name} package; run: pip install {install}")
    return importlib.import_module(name)


def _random_state() -> dict[str, Any]:
    """Of the generators that code draws from without naming one: torch's, Python's and NumPy's."""
    kind, key, *rest = np.random.get_state()
    state = {"rng": torch.get_rng_state(), "other_rngs": (random.getstate(), (kind, np.array(key).tolist(), *rest))}
    return state | {"cuda_rng": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None}


def _set_random_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["rng"])
    if state["cuda_rng"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda_rng"])
    if "other_rngs" in state:
        random.setstate(state["other_rngs"][0])
        np.random.set_state(state["other_rngs"][1])


@contextmanager
def _own_randomness(seed: int) -> Iterator[None]:
    """Draw the same numbers every time, and leave those of the caller as they were."""
    before = _random_state()
    for start in torch.default_generator.manual_seed, random.seed, np.random.seed:
        start(int(seed) % 2**32)
    try:
        yield
    finally:
        _set_random_state(before)


def _tidily(train: Callable[..., Any]) -> Callable[..., Any]:
    """Give each call its own random numbers, and close the environments that it made, however it ends."""

    @wraps(train)
    def tidy(args: Any, *given: Any, **named: Any) -> Any:
        _WARNED.clear()
        token = _OPENED.set(opened := ExitStack())
        try:
            with _own_randomness(args.seed):
                return train(args, *given, **named)
        except Interrupted as stop:
            if _in_env(traceback.walk_tb(stop.__traceback__)):  # What hangs in a step may hang on closing too.
                (closer := threading.Thread(target=opened.pop_all().close, daemon=True)).start()
                closer.join(_PATIENCE)
            raise
        finally:
            _OPENED.reset(token)
            opened.close()

    return tidy


# Scaling


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values that a checkpoint can hold."""

    obs_parts: list[dict[str, Any]]  # In order: key, size, and for a one-hot part its first id.
    low: list[float]  # Per action dimension; for discrete actions, the first id.
    high: list[float]  # For discrete actions, the last id.
    discrete: bool = False
    relative: dict[str, Any] | None = None  # For --relative-to: the observations, and the limits of the steps.
    unseen: list[int] = field(default_factory=list, compare=False)  # Action ids that the data never shows.

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)

    @property
    def act_dim(self) -> int:
        return len(self.low)


class ActionBounds(nn.Module):
    """Maps each action dimension between its bounds and [-1, 1]. An unbounded one keeps its scale."""

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__()
        exact = torch.tensor([low, high], dtype=torch.float64)
        lower, upper = exact.float()
        # Round inwards: the nearest float32 can lie just beyond a limit.
        self.low = nn.Buffer(torch.where(lower < exact[0], lower.nextafter(upper), lower))
        self.high = nn.Buffer(torch.where(upper > exact[1], upper.nextafter(lower), upper))
        bounded = (upper - lower).isfinite()
        self.center = nn.Buffer(torch.where(bounded, (upper + lower) / 2, torch.zeros_like(lower).clamp(lower, upper)))
        self.radius = nn.Buffer(torch.where(bounded, (upper - lower) / 2, 1.0))

    def to_unit(self, action: Tensor) -> Tensor:
        return ((action - self.center) / self.radius.clamp(min=1e-30)).clamp(-1.0, 1.0)

    def from_unit(self, action: Tensor) -> Tensor:
        return (self.center + self.radius * action).clamp(self.low, self.high)


def bounded(spaces: Spaces) -> Spaces:
    for index, (low, high) in enumerate(zip(spaces.low, spaces.high, strict=True)):
        problem = f"action dimension {index} has the bounds {low} and {high}"
        require(math.isfinite(high - low), f"{problem}; give the environment finite ones, or use ppo.py.")
    return spaces


# Optimisation and speed


class Adam(nn.Module):
    """torch.optim.Adam's rule, written out because torch.compile splits its graph at every torch.optim step."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, max_grad_norm: float = 0.0, eps: float = 1e-8) -> None:
        super().__init__()
        self.weights, self.max_grad_norm, self.eps = list(parameters), max_grad_norm, eps
        # Tensors, changed in place, since a compiled graph would freeze Python numbers.
        self.lr, self.count = nn.Buffer(torch.tensor(lr)), nn.Buffer(torch.tensor(0))
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))

    def minimize(self, loss: Tensor) -> None:
        """Take one step down the gradient of the loss, for this optimiser's parameters alone."""
        grads = torch.autograd.grad(loss, self.weights)
        with torch.no_grad():
            if self.max_grad_norm > 0:
                norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
                grads = tuple(grad * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0) for grad in grads)
            self.count.add_(1)
            # 1 - beta^count, by way of exp: the compiler would work out a power again for every weight.
            mean_bias, square_bias = (1 - (self.count * math.log(beta)).exp() for beta in (0.9, 0.999))
            step_size, correction = self.lr / mean_bias, square_bias.rsqrt()
            for index, (weight, grad) in enumerate(zip(self.weights, grads, strict=True)):
                mean = getattr(self, f"mean_{index}").lerp_(grad, 0.1)
                square = getattr(self, f"square_{index}").lerp_(grad.square(), 0.001)
                weight.sub_(step_size * mean / (square.sqrt() * correction + self.eps))


def means(**metrics: Tensor) -> dict[str, Tensor]:
    """Metrics stay tensors on the device: reading one would make the host wait for it."""
    return {name: values.detach().mean() for name, values in metrics.items()}


def compile_update(
    update: Callable[..., dict[str, Tensor]], args: Args
) -> tuple[Callable[..., dict[str, Tensor]], bool]:
    """Turn the losses, their gradients and the optimiser steps into one graph. Also returns whether it will try.

    Each call checks the Python values that the graph was made with, and compiles anew if one has changed. Where torch
    cannot compile, it fails before it runs anything: the update then goes on eager, and args.compile is switched off.
    """
    held = list(_reached(update, set()))
    if getattr(args, "precision", "") == "mixed":
        update = _in_mixed_precision(update, held, args)
    if not args.compile:
        return update, False
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    needs = {
        f"a C++ compiler ({compiler})": shutil.which(compiler),
        "Python's C headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "triton": args.device == "cpu" or importlib.util.find_spec("triton"),
    }
    if missing := [name for name, found in needs.items() if not found]:
        warn(f"compiling needs {missing[0]}, which was not found; running eager, which is slower.")
        return update, False
    say("The first update compiles: up to a minute, or seconds once cached. --no-compile skips this.")
    per_step = getattr(args, "update_epochs", 0) / getattr(args, "batch_size", 1) or 1
    if (args.steps or math.inf) * per_step - getattr(args, "learning_starts", 0) < 2_000:
        say("A run this short does not repay compiling, and would end sooner with --no-compile.")
    for value in (value for value in held if type(value) is Tensor):
        torch._dynamo.mark_static_address(value, guard=False)  # Or a CUDA graph would copy the dataset on each replay.
    torch._dynamo.config.trace_autograd_ops = True  # Lets Adam.minimize's gradient into the graph.
    torch._dynamo.config.record_runtime_overhead = False
    logging.getLogger("torch._dynamo").setLevel(logging.CRITICAL)  # _why_eager says it in one line.
    logging.getLogger("torch._subclasses").setLevel(logging.CRITICAL)

    def step(*inputs: object) -> tuple[Any, dict[str, Any]]:
        """Gives metrics in one tensor, since each output of a graph costs an allocation or a copy."""
        result = update(*inputs)
        plain = result and all(
            isinstance(v, Tensor) and v.ndim == 0 and v.dtype == torch.float32 for v in result.values()
        )
        return (torch.stack([*result.values()]), dict.fromkeys(result)) if plain else (None, result)

    def backend(graph: Any, inputs: list[Any]) -> Any:
        for read in graph.graph.find_nodes(op="call_method", target="item"):  # On a GPU each would wait for the device.
            file, line = re.findall(r'File "(.*)", line (\d+)', read.stack_trace)[-1]
            raise UsageError(f"{file}:{line} cannot be compiled (it reads a tensor's value).")
        options = cpu_options() if args.device == "cpu" else {"triton.cudagraphs": True} | _EAGER_DRAWS
        return importlib.import_module("torch._inductor").compile(graph, inputs, options)

    step.__code__ = step.__code__.replace()  # torch keeps graphs by code object, and these are this agent's alone.
    limit: dict[str, Any] = {"recompile_limit": 4} if torch.__version__ >= "2.13" else {}
    graph = torch.compile(step, fullgraph=True, dynamic=False, backend=backend, **limit)

    def replay(*inputs: object) -> dict[str, Tensor]:
        try:
            if args.compile:
                if args.device == "cpu":
                    values, result = graph(*inputs)
                else:  # The next replay overwrites its outputs.
                    torch.compiler.cudagraph_mark_step_begin()
                    values, result = tree_map_only(Tensor, Tensor.clone, graph(*inputs))
                return result if values is None else dict(zip(result, values.unbind(), strict=True))
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            args.compile = False
            warn(f"going on eager, which is slower: {_why_eager(error, step)}")
        return update(*inputs)

    return replay, True


def _reached(value: Any, seen: set[int]) -> Iterator[Any]:
    """A function, and everything of the algorithm's that it holds."""
    if id(value) not in seen:
        seen.add(id(value))
        yield value
        if isinstance(value, (nn.Module, *_OWN_CLASSES)):
            value = getattr(value, "__dict__", {})
        inside = list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [])
        for cell in getattr(value, "__closure__", None) or ():
            with suppress(ValueError):  # A variable that is set only later.
                inside.append(cell.cell_contents)
        for member in [*inside, getattr(value, "__self__", None)]:
            yield from _reached(member, seen)


def _in_mixed_precision(update: Callable[..., Any], held: list[Any], args: Args) -> Callable[..., Any]:
    """Hidden layers multiply in bfloat16 and hand on float32. A small input layer would only lose digits by it."""
    cpu = Path("/proc/cpuinfo")
    if args.device == "cpu" and not (cpu.exists() and "bf16" in cpu.read_text()):
        warn("found no bfloat16 instructions in this CPU, so --precision mixed will be slower than float32.")
    for net in (net for net in held if isinstance(net, nn.Sequential | nn.ModuleList)):
        layers: Any = [layer for layer in net if isinstance(layer, nn.Linear | nn.Conv2d)]
        if isinstance(net, nn.ModuleList):
            layers = [layer for layer in layers if len(layer.weight) in args.hidden_sizes]
        elif layers and not isinstance(net[-1], nn.ReLU):  # It ends in an output layer.
            layers.pop()
        for layer in layers[bool(layers) and layers[0].weight[0].numel() < 64 :]:
            layer.weight.in_bfloat16 = True

    class Mixed(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
            if function in (nn.functional.linear, torch.conv2d) and hasattr(given[1], "in_bfloat16"):
                return function(*(x.bfloat16() if isinstance(x, Tensor) else x for x in given), **named or {}).float()
            return function(*given, **named or {})

    def mixed(*inputs: object) -> Any:
        with mode:
            return update(*inputs)

    mode = Mixed()
    return mixed


def _why_eager(error: Exception, step: Callable[..., Any]) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        reasons = torch._dynamo.utils.guard_failures.get(step.__code__) or [""]
        value = re.search(r"([\w.]+)\W* == ", re.sub(r".*cell_contents\.|.*__self__\.", "", str(reasons[-1])))
        remedy = "Keep it in a tensor, as in self.x = nn.Buffer(torch.tensor(1.0)), and change it with x.fill_()."
        return f"{value[1] if value else 'a value'} keeps changing, and each change compiles anew. {remedy}"
    cause = getattr(error, "inner_exception", error)
    what = (str(cause).strip().splitlines() or [""])[0]
    if stack := getattr(error, "real_stack", None):
        return f"{_place(stack)} cannot be compiled ({what:.200})."
    return what if isinstance(cause, UsageError) else f"the compiler failed ({what:.200})."


def _graphs_acting(args: Args, spaces: Spaces) -> bool:
    """On a GPU one replay is cheaper than a launch for each layer. Discrete actions toss their coin on the host."""
    return args.compile and args.device != "cpu" and not spaces.discrete


def _on_arrays(act: Callable[..., Sequence[Tensor]], args: Args, spaces: Spaces) -> Callable[..., list[np.ndarray]]:
    """`act` with an array for its first input and for each output, and with no gradient."""

    def numbered(*inputs: object) -> dict[Any, Tensor]:
        return dict(enumerate(act(*inputs)))

    call = compile_update(numbered, replace(args, precision="float32"))[0] if _graphs_acting(args, spaces) else numbered

    def on_arrays(obs: np.ndarray, *others: object) -> list[np.ndarray]:
        with torch.inference_mode():
            values = [*call(torch.from_numpy(obs).to(args.device, non_blocking=True), *others).values()]
            copies = [value.to("cpu", non_blocking=n < len(values)) for n, value in enumerate(values, 1)]
        return [value.numpy() for value in copies]  # Copies arrive in order, so the host waits for the last alone.

    return on_arrays


def cpu_options() -> dict[str, Any]:
    """The compiler's settings on a CPU, where the cost of calling small operations rivals that of running them."""
    return {
        "cpp_wrapper": True,  # Call the kernels from C++, not from Python.
        "size_asserts": False,
        "cpp.vec_isa_ok": True,  # Trial builds and precompiled headers would double the wait for a single file.
        "cpp_cache_precompile_headers": False,
        "post_grad_custom_post_pass": onednn_products() if _uses_onednn() else None,
    } | _EAGER_DRAWS


_EAGER_DRAWS = {  # The same random numbers as in eager mode. Older versions of torch would reorder the draws.
    "fallback_random": True,
    "reorder_for_locality": torch.__version__ >= "2.13",
    "reorder_for_peak_memory": torch.__version__ >= "2.13",
}
_KEPT: dict[str, bool] = {}  # What a resumed run had chosen: the two libraries of matrix products round differently.


def _uses_onednn() -> bool:
    return mkldnn.is_available() and _KEPT.get("onednn", _onednn_is_faster())


@cache
def _onednn_is_faster() -> bool:
    """By a wide margin, so that a machine always gives the same answer. On AMD's Zen 5 it is twice as fast as MKL."""
    threads, x = torch.get_num_threads(), torch.ones(256, 256)
    torch.set_num_threads(1)  # A second thread would time the wait for a free core.
    products = [lambda: x @ x.T, lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], "")]
    usual, onednn = np.min([[timeit.timeit(product, number=1) for product in products] for _ in range(20)], axis=0)
    torch.set_num_threads(threads)
    return bool(usual > 1.4 * onednn)


def is_zen5() -> bool:
    """Where runs of format 1 used oneDNN."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD\ncpu family\t: 26" in info.read_text() and mkldnn.is_available()


def onednn_products() -> object:
    """A compiler pass that hands large matrix products to oneDNN."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
        bias = plus if plus is not None and plus.shape == b.shape[1:] else None
        result = torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, "none", [], "")
        return result if plus is None or plus is bias else result.add_(plus)

    if not hasattr(torch.ops.plainrl, "product"):
        torch.library.define("plainrl::product", "(Tensor a, Tensor b, Tensor? plus=None) -> Tensor")
        torch.library.impl("plainrl::product", "cpu", product)
        torch.library.register_fake("plainrl::product", lambda a, b, plus=None: a.new_empty(len(a), b.shape[1]))

    class UseOneDNN(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            for node in graph.nodes:
                if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not node.kwargs:
                    *plus, a, b = node.args
                    if min(*a.meta["val"].shape, *b.meta["val"].shape) >= 128:
                        node.target, node.args = torch.ops.plainrl.product.default, (a, b, *plus)

        def uuid(self) -> str:
            return "plainrl-onednn-1"  # Names this pass in the compile cache.

    return UseOneDNN()


# Environments


_NUMERIC = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


def leaves(tree: Any, name: str = "obs") -> dict[str, Any]:
    """The members of a nested observation or space, by names such as obs/arm/angle."""
    if not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {path: leaf for key, branch in branches for path, leaf in leaves(branch, f"{name}/{key}").items()}


def space_parts(space: gym.Space) -> list[dict[str, Any]]:
    """How observations become vectors: members sorted by name, Box ones flattened and discrete ones one-hot."""
    parts: list[dict[str, Any]] = []
    remedy = "wrap it as a Box" + ", or leave it out with --obs-keys" * hasattr(Args, "obs_keys")
    for key, leaf in sorted(leaves(space).items()):
        require(isinstance(leaf, _NUMERIC), f"the observation {key} is a {type(leaf).__name__}; {remedy}.")
        start = int(leaf.start) if isinstance(leaf, gym.spaces.Discrete) else None
        parts.append({"key": key, "size": int(gym.spaces.flatdim(leaf)), "one_hot_start": start})
        if isinstance(leaf, gym.spaces.MultiDiscrete):
            parts[-1] |= {"one_hot_start": leaf.start.ravel().tolist(), "counts": leaf.nvec.ravel().tolist()}
    return parts


def flatten_obs(members: Mapping[str, Any], parts: list[dict[str, Any]], rows: int) -> np.ndarray:
    """Join the members of some observations into float32 [rows, obs_dim]."""
    columns = []
    for part in parts:
        key, size, start = part["key"], part["size"], part["one_hot_start"]
        if key not in members:
            raise UsageError(f"the observations lack {key} and hold {', '.join(members)}; supply the same keys.")
        column = np.asarray(members[key], dtype=np.float32).reshape(rows, -1)
        if start is not None and column.shape[1] == len(counts := part.get("counts", [size])):
            ids = np.repeat(start, counts) + np.concatenate([np.arange(count) for count in counts])
            column = (column.repeat(counts, axis=1) == ids).astype(np.float32)
            require(
                column.sum() == rows * len(counts), f"{key} has an id outside {ids[0]} to {ids[-1]}; check --env-id."
            )
        if column.shape[1] != size:
            raise UsageError(f"{key} has {column.shape[1]} values where {size} are expected; check --env-id.")
        columns.append(column)
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)


def action_limits(space: Any) -> tuple[list[float], list[float]]:
    """The lowest and highest action per dimension. Bounds as large as float32's maximum mean no bound."""
    if isinstance(space, gym.spaces.Box):
        limits = np.array([space.low, space.high], dtype=float).reshape(2, -1)
        low, high = np.where(np.abs(limits) < 1e38, limits, np.copysign(np.inf, limits))
        return low.tolist(), high.tolist()
    if isinstance(space, gym.spaces.MultiBinary):
        return [0] * math.prod(space.shape), [1] * math.prod(space.shape)
    count = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return np.ravel(space.start).tolist(), np.ravel(space.start + count - 1).tolist()


class FlatEnv(gym.Wrapper):
    """Gives flat float32 observations, takes flat actions, checks both, and keeps the episode's score."""

    def __init__(self, env: gym.Env, parts: list[dict[str, Any]] | None = None) -> None:
        super().__init__(env)
        discrete = not isinstance(env.action_space, gym.spaces.Box)
        self.spaces = Spaces(parts or space_parts(env.observation_space), *action_limits(env.action_space), discrete)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.spaces.obs_dim,))
        self.flat_shape = self.observation_space.shape if isinstance(env.observation_space, gym.spaces.Box) else None
        self.action_type = env.action_space.dtype, env.action_space.shape
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        with suppress(AttributeError):  # An environment that was never registered has no spec.
            self.time_limit = self.time_limit or env.get_wrapper_attr("_max_episode_steps")
        self.episode_return, self.episode_length, self.closed = 0.0, 0, False
        self.another: Callable[[], Any] | None = None  # Makes a further instance, where that is known to be harmless.

    def flatten(self, obs: Any) -> np.ndarray:
        if not (isinstance(obs, np.ndarray) and obs.shape == self.flat_shape):
            obs = flatten_obs(leaves(obs), self.spaces.obs_parts, 1)[0]
        return obs.astype(np.float32)  # Always a copy, since some environments reuse their array.

    def _observe(self, obs: Any, info: Any, ended: bool | None = None) -> np.ndarray:
        return self.flatten(obs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        try:
            obs, info = self.env.reset(seed=seed, options=options)
            obs = self._observe(obs, info)
        except Exception as error:
            raise TrainingError(f"the environment's reset failed ({_fault(error)}); mend it.") from error
        if not np.isfinite(obs).all():
            raise TrainingError("the environment's observation is not finite after a reset; mend it.")
        self.episode_return, self.episode_length = 0.0, 0
        return obs, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        dtype, shape = self.action_type
        action = np.array(action, dtype).reshape(shape or ())[()]
        if shape and math.isnan(action.sum()):  # The environment may be a real machine.
            raise TrainingError(f"the policy chose the action {action}; lower --lr, or scale the rewards down.")
        try:
            result = self.env.step(action)
        except Exception as error:
            if not str(error).startswith("not enough values to unpack (expected 5"):  # A wrapper met the old API.
                raise TrainingError(f"the environment's step failed ({_fault(error)}); mend it.") from error
            result = None
        try:
            obs, reward, terminated, truncated, info = result  # type: ignore[misc]
            reward, terminated, truncated = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
            obs = self._observe(obs, info, terminated or truncated)
        except (TypeError, ValueError) as error:
            wanted = "five values: obs, reward (one number), terminated, truncated (one flag each), info"
            raise UsageError(f"the environment's step must follow Gymnasium's API and give {wanted}.") from error
        self.episode_return += reward
        self.episode_length += 1
        if not math.isfinite(reward + obs.sum()):
            what = "observation" if math.isfinite(reward) else "reward"
            raise TrainingError(f"the environment's {what} is not finite on step {self.episode_length}; mend it.")
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.env.close()


def _spec(env_id: Any) -> Any:
    """Import the module of module:Name-v0. If it has a plainrl_spec(name), ask that: others may use the same name."""
    if not (isinstance(env_id, str) and ":" in env_id):
        return env_id
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that the user's module is found wherever this script lies.
    module, _, name = env_id.partition(":")
    return getattr(importlib.import_module(module), "plainrl_spec", str)(name)


def make_env(env_id: Any, _flat: Callable[[Any], FlatEnv] = FlatEnv, **options: Any) -> FlatEnv:
    """From an id, a spec, or a function that makes an environment."""
    require(not isinstance(env_id, gym.Env), "env= takes a function that makes an environment, as in lambda: Arm().")
    name = "the environment" if callable(env_id) else getattr(env_id, "id", env_id)
    with ExitStack() as on_failure:
        try:
            make = env_id if callable(env_id) else partial(gym.make, _spec(env_id), disable_env_checker=True)
            on_failure.callback((env := make(**options)).close)
            first = env.reset(seed=0)
        except (gym.error.Error, ImportError) as error:
            remedy = "Check --env-id: its package must be installed, and may need naming, as in ale_py:ALE/Pong-v5."
            raise UsageError(f"cannot make {name}: {error} {remedy}") from error
        except Exception as error:
            remedy = "mend that or --env-kwargs. If it can be opened only once, add --single-env"
            raise UsageError(f"cannot start {name} ({_fault(error)}); {remedy}.") from error
        modern = isinstance(env, gym.Env) and isinstance(first, tuple) and len(first) == 2
        require(modern, f"{name} must follow Gymnasium's API: be a gymnasium.Env, whose reset gives obs, info.")
        space, wanted = env.action_space, " or ".join(kind.__name__ for kind in ACTION_SPACES)
        problem = f"the environment has {type(space).__name__} actions and {ALGORITHM} needs {wanted}"
        require(isinstance(space, ACTION_SPACES), f"{problem}; choose another --env-id or another script.")
        truncates = isinstance(space, gym.spaces.Box) and space.dtype.kind != "f"
        require(not truncates, f"{name} has a Box of integers for actions; make it floats, Discrete or MultiDiscrete.")
        flat = _flat(env)
        require(np.isfinite(flat._observe(*first)).all(), f"{name} resets to a NaN or infinite observation; mend it.")
        on_failure.pop_all()
    (opened := _OPENED.get(ExitStack())).callback(flat.close)
    in_use = [other.unwrapped for other in vars(opened).setdefault("envs", []) if not other.closed]
    remedy = "make a new one in each call, or if there is only one, set single_env"
    require(all(other is not env.unwrapped for other in in_use), f"env= gave the same environment twice; {remedy}.")
    vars(opened)["envs"] += [flat] * callable(env_id)
    simulated = type(env.unwrapped).__module__.startswith("gymnasium.envs") and not callable(env_id)
    if env.metadata.get("several_instances", simulated) and not env.render_mode:
        flat.another = lambda: type(flat)(make(**options), flat.spaces.obs_parts)
    return flat


def _open_env(args: Args, env: Callable[..., Any] | None, flat: Callable[[Any], FlatEnv] = FlatEnv) -> FlatEnv:
    require(env is None or not args.env_id, "give the environment once: as env=, or as env_id.")
    made = make_env(args.env_id if env is None else env, flat, **args.env_kwargs)
    made.another = None if getattr(args, "single_env", False) else made.another
    return made


def _in_env(frames: Iterable[tuple[Any, int]]) -> bool:
    """Whether a stack is inside an environment or an evaluation, so that no update is half done."""
    names = r"(FlatEnv|_\w+Envs)\.(step|reset)|_attach|evaluate"
    return any(re.fullmatch(names, frame.f_code.co_qualname) for frame, _ in frames)


def snapshot(policy: nn.Module) -> nn.Module:
    """A frozen copy on the CPU, for evaluation and export."""
    return copy.deepcopy(policy).cpu().eval().requires_grad_(False)


_LONG_EPISODE = 10_000  # Where there is no time limit and episodes never end, they are scored over this many steps.
_ENDLESS = 120_000  # An episode that outlasts this shows that they never end. Atari's games stop themselves before.


def _play(policy: Callable[[Tensor], Tensor], env: Any, seeds: Iterable[int]) -> list[tuple[float, int, Any]]:
    """The return and length of an episode for each seed, and its last report of success, if any.

    Where the policy takes batches and the environment may have several instances, up to 50 episodes run side by side.
    """
    scores, envs, limit, seeds = list[Any](), [env], env.time_limit or _ENDLESS, iter(seeds)
    together = getattr(policy, "takes_batches", isinstance(policy, nn.Module)) and getattr(env, "another", None)
    with ExitStack() as opened:
        while group := list(islice(seeds, 50 if together and env.time_limit else 1)):
            envs += [opened.enter_context(env.another()) for _ in group[len(envs) :]]
            obs = {each: each.reset(seed=seed)[0] for each, seed in zip(envs, group, strict=False)}
            success, so_far = dict.fromkeys(obs), None
            while obs:
                for each, action in zip(
                    [*obs], policy(torch.from_numpy(np.stack([*obs.values()]))).numpy(), strict=True
                ):
                    obs[each], _, terminated, truncated, info = each.step(action)
                    success[each] = (
                        info.get("is_success", info.get("success", success[each])) if info else success[each]
                    )
                    if (ended := terminated or truncated) or each.episode_length >= limit:
                        del obs[each]
                if not so_far and env.episode_length >= _LONG_EPISODE:
                    so_far = env.episode_return, env.episode_length, success[env]
            if so_far and not (ended or env.time_limit):
                limit, remedy = _LONG_EPISODE, """Give it one, as in --env-kwargs '{"max_episode_steps": 1000}'."""
                _warn_once(f"the environment has no time limit, so episodes are scored over {limit:,} steps. {remedy}")
                scores.append(so_far)
            else:
                scores += [(each.episode_return, each.episode_length, success[each]) for each in success]
    return scores


def evaluate(
    policy: Callable[[Tensor], Tensor], env: Any, episodes: int, reference_returns: Sequence[float] = ()
) -> dict[str, float]:
    """Play the same seeded episodes every time, leaving training's random numbers untouched."""
    with torch.inference_mode(), _own_randomness(0):
        returns, lengths, successes = zip(*_play(policy, env, range(1_000_000, 1_000_000 + episodes)), strict=True)
    result = {"eval_return": np.mean(returns), "eval_return_std": np.std(returns), "eval_length": np.mean(lengths)}
    if any(success is not None for success in successes):
        result["eval_success"] = np.mean([np.all(success) for success in successes], dtype=float)
    if reference_returns:
        worst, expert = reference_returns
        result["eval_score"] = 100 * (result["eval_return"] - worst) / (expert - worst)
    return {name: float(value) for name, value in result.items()}


def _without_default_env(args: Any) -> Any:
    """With env=, the run must not record an id that the tools would take for its environment."""
    return replace(args, env_id=None) if args.env_id == type(args).env_id else args


class ResumableEnv(gym.Wrapper):
    """Seeds every episode and remembers its actions, so that a checkpoint can rebuild it by playing them again."""

    env: FlatEnv

    def __init__(self, env: FlatEnv, seed: int, index: int = 0) -> None:
        super().__init__(env)
        self.run_seed, self.index, self.episode = seed, index, -1
        self.actions: list[list[float]] = []
        self.finished: list[tuple[float, int]] = []
        self.between_episodes: Callable[[], object] = lambda: None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self.between_episodes()
        self.episode, self.actions = self.episode + 1, []
        seed = int(np.random.SeedSequence([self.run_seed, self.index, self.episode]).generate_state(1)[0] >> 1)
        self.obs, _ = self.env.reset(seed=seed)
        return self.obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.actions.append(np.ravel(action).tolist())
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        if terminated or truncated:
            self.finished = [*self.finished, (self.env.episode_return, self.env.episode_length)]
        return self.obs, reward, terminated, truncated, {}

    def pop_episodes(self) -> list[tuple[float, int]]:
        """The return and length of each episode that ended since the last call."""
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> dict[str, Any]:
        """Stays true as the episode goes on: later actions join the list, beyond its `length`."""
        state = {"episode": self.episode, "obs": self.obs.tolist(), "finished": self.finished}
        return state | {"actions": self.actions, "length": len(self.actions)}

    def resume(self, states: Sequence[dict[str, Any]] | None, replay: bool = True) -> np.ndarray:
        """Start afresh, or from this environment's member of a list of saved states. Returns the observation."""
        if not states:
            return self.reset()[0]
        state = states[self.index]
        self.episode = state["episode"] - 1 if replay else state["episode"]
        self.reset()
        ended = replay and any(any(self.step(action)[2:4]) for action in state["actions"][: state.get("length")])
        self.finished = list(state["finished"])
        if not replay:
            say("With --single-env no action is replayed: a new episode starts, and the run goes on, not bit for bit.")
        elif ended or self.obs.tolist() != state["obs"]:
            warn("the environment did not replay its episode, so a new one starts: the run goes on, not bit for bit.")
            self.reset()
        return self.obs


def _two_envs(args: Args, env: Callable[..., Any] | None) -> tuple[ResumableEnv, FlatEnv]:
    """One to train in and one to evaluate in, which with --single-env are the same."""
    eval_env = _open_env(args, env)
    return ResumableEnv(eval_env if args.single_env else _open_env(args, env), args.seed), eval_env


def _attach(run: Run, envs: Sequence[Any], buffer: Any = None) -> np.ndarray:
    """Restore the environments and the buffer, and have the run save them. Returns the observations to go on from."""
    if buffer is not None:
        buffer.resume(run.folder, run.step)
    obs = np.vstack([env.resume(run.checkpoint.get("envs"), not run.args.single_env) for env in envs])
    run._env_states, run._buffer = lambda: {"envs": [env.state_dict() for env in envs]}, buffer
    if run.args.single_env and (judge := run.judge):
        envs[0].between_episodes = lambda: judge() if run.step < run.last_step and run._owes_evaluation() else None
    return obs


def episode_means(episodes: Sequence[tuple[float, int]]) -> dict[str, float]:
    if not episodes:
        return {}
    return dict(zip(["episodic_return", "episodic_length"], np.mean(episodes, axis=0).tolist(), strict=True))


@contextmanager
def _saving_rows(rows: Tensor, folder: Path, step: int) -> Iterator[None]:
    """Wraps the writing of a checkpoint, so that none exists without its replay buffer."""
    _write_sealed(folder / "checkpoints" / f"buffer_{step}.npy", lambda file: np.save(file, rows.cpu().numpy()))
    yield


def _load_rows(rows: Tensor, folder: Path, step: int) -> int:
    path = folder / "checkpoints" / f"buffer_{step}.npy"
    try:
        if step > 0:
            require(_intact(path), "its checksum differs")
            saved = torch.from_numpy(np.load(path, allow_pickle=False))
            rows[: len(saved)] = saved
    except (UsageError, RuntimeError) as error:
        problem = f"{path} is missing or damaged, and only the two newest checkpoints keep their replay buffers"
        raise UsageError(f"{problem}; restore it from a copy, or start a new run.") from error
    return step


# The run folder

FORMAT_VERSION = 2
MAY_CHANGE_ON_RESUME = re.compile(
    "steps|resume|run_dir|device|threads|compile|workers|track|wandb_project_name|wandb_entity|log_freq|save_freq"
    "|precision|eval_freq|eval_episodes|eval_epsilon|keep_checkpoints|wandb_id|script|script_checksum|versions"
)
_SOURCE = Path(__file__).read_bytes() if os.path.isfile(globals().get("__file__", "")) else b""  # As it is running.
_SEAL = b"\nPlainRL CRC-32 "
_PATIENCE = 5  # Seconds that a signal waits for an environment.


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that it appears whole or not at all, whenever the process dies."""
    unfinished = path.with_name(f".{path.name}.partial")
    try:
        with unfinished.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    with atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _checksum(file: IO[bytes], size: int) -> bytes:
    file.seek(checksum := 0)
    for start in range(0, size, 2**24):
        checksum = zlib.crc32(file.read(min(2**24, size - start)), checksum)
    return b"%08x" % checksum


def _write_sealed(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Append a checksum, which torch and NumPy pass over."""
    with atomic(path) as file:
        write(file)
        file.write(_SEAL + _checksum(file, file.tell()))


def _intact(path: Path) -> bool:
    """Whether a checkpoint or a buffer is as it was written. Without a seal, as in format 1, less can be told."""
    with suppress(Exception), path.open("rb") as file:  # A damaged file fails in as many ways as there are decoders.
        size = file.seek(-len(_SEAL) - 8, os.SEEK_END)
        if (end := file.read()).startswith(_SEAL):
            return end == _SEAL + _checksum(file, size)
        return zipfile.ZipFile(file).testzip() is None if path.suffix != ".npy" else np.load(path, "r") is not None
    return False


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        require(_intact(Path(path)), "its checksum differs")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format_version"]
    except Exception as error:
        raise UsageError(f"{path} is damaged or not a checkpoint; copy it again, or use an earlier one.") from error
    require(version <= FORMAT_VERSION, f"{path} has format version {version}; open it with a newer PlainRL.")
    return {"loose": {}, "metrics": {}, "probes": {}} | checkpoint  # Format 1 lacks these.


def _by_step(folder: Path, pattern: str = "step_*.pt") -> dict[int, Path]:
    """A run's checkpoints or buffers, oldest first."""
    found = {path.stem.partition("_")[2]: path for path in folder.glob(f"checkpoints/{pattern}")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def _loose_parts(holder: Any, seen: set[int], path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The name, holder and key of each thing in some modules, containers and objects of the algorithm's classes."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        name = path if key == "_modules" else f"{path}{key}."
        if _is_plain(value):
            yield name[:-1], holder, key
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict | list | tuple | deque):
                yield from _loose_parts(value, seen, name)
            elif isinstance(value, (nn.Module, *_OWN_CLASSES)) and not isinstance(value, torch.optim.Optimizer):
                yield from _loose_parts(getattr(value, "__dict__", {}), seen, name)
            else:
                yield name[:-1], holder, key


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _is_plain(value: object) -> bool:
    members = value if type(value) in (list, tuple) else [value]
    return all(isinstance(member, int | float | str | np.number | None) for member in members)  # type: ignore


class _LooseState:
    """What an edit may add and a state_dict leaves out: torch's optimisers and schedulers, generators, plain tensors
    and arrays, and any number or setting that has changed since the start."""

    def __init__(self, owners: dict[str, Any], saved_elsewhere: Sequence[object] = ()) -> None:
        self.owners, self.elsewhere = owners, saved_elsewhere
        self.start = {name: copy.copy(part[key]) for name, part, key in self.parts() if _is_plain(part[key])}

    def parts(self) -> Iterator[tuple[str, Any, Any]]:
        registered = self.owners["agent"].state_dict(keep_vars=True).values()
        return _loose_parts(self.owners, {id(value) for value in (*registered, *self.elsewhere)})

    def state_dict(self) -> dict[str, tuple[str, Any]]:
        state: dict[str, tuple[str, Any]] = {}
        for name, holder, key in self.parts():
            if _is_plain(value := holder[key]):
                state |= {} if self.start.get(name, ...) == value else {name: ("value", value)}
            elif isinstance(value, Tensor):
                state[name] = "tensor", value.detach().cpu()
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                state[name] = "array", torch.from_numpy(value.copy())
            elif isinstance(value, np.random.Generator):
                state[name] = "numpy", value.bit_generator.state
            elif isinstance(value, np.random.RandomState | torch.Generator):
                state[name] = "state", value.get_state()
            elif hasattr(value, "load_state_dict"):
                state[name] = "dict", value.state_dict()
        return tree_map_only((np.generic, np.ndarray), _as_python, state)  # weights_only=True refuses NumPy's types.

    def load_state_dict(self, state: Mapping[str, tuple[str, Any]]) -> None:
        found = {name: (holder, key) for name, holder, key in self.parts()}
        for name, (kind, saved) in state.items():
            try:
                (holder, key), _ = found[name], self.start.pop(name, None)
                if kind == "tensor" and isinstance(holder[key], Tensor) and holder[key].shape == saved.shape:
                    holder[key].data.copy_(saved)
                elif kind == "array" and np.shape(holder[key]) == saved.shape != ():
                    holder[key][...] = saved.numpy()
                elif kind in ("value", "tensor", "array"):  # It may have begun as a plain number, or as None.
                    device = next(self.owners["agent"].parameters()).device
                    holder[key] = saved if kind == "value" else saved.numpy() if kind == "array" else saved.to(device)
                elif kind == "numpy":
                    holder[key].bit_generator.state = saved
                else:
                    (holder[key].set_state if kind == "state" else holder[key].load_state_dict)(saved)
            except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
                what = re.sub(r"\.\d+\b.*", "", name)
                _warn_once(f"{what} could not be restored, and starts afresh; give it its full shape in __init__.")


@_optional
def _probe(model: Any, obs: Tensor) -> dict[str, list[float]]:
    """What a policy or an agent answers, and some outputs of each layer on the way, which no argmax or clip hides.
    A tool that rebuilds the networks from their weights checks them against this."""
    model, found = snapshot(model), {}

    def note(name: str, *given: Any) -> None:
        if isinstance(output := given[-1], Tensor):
            found[name] = output.flatten()[:: max(1, output.numel() // 16)].double().tolist()

    for name, layer in model.named_modules():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_hook(partial(note, f"layer {name}"))
    note("action", action := model.policy(obs) if hasattr(model, "spaces") and hasattr(model, "policy") else model(obs))
    for name, inputs in ("q_value", (obs, action)), ("state_value", (obs,)):
        if hasattr(model, name):
            note(name, getattr(model, name)(*inputs))
    return found


def _probe_obs(policy: nn.Module, spaces: Spaces) -> Tensor:
    """A few random observations, spread like the real ones where the policy knows how that is."""
    shape = getattr(policy, "obs_shape", (spaces.obs_dim,))
    obs = torch.randn(min(max(2, 1024 // math.prod(shape)), 16), *shape, generator=torch.Generator().manual_seed(0))
    scaler: Any = getattr(policy, "standardize", None)
    if hasattr(scaler, "examples"):
        return scaler.examples(obs)
    return scaler.mean.cpu() + scaler.std.cpu() * obs if getattr(scaler, "std", obs).shape == shape[-1:] else obs


def _as_given(policy: nn.Module, obs: Tensor) -> Any:
    """Flat observations as the exported file takes them, which differs only for pictures."""
    return getattr(getattr(policy, "standardize", None), "members", Tensor.clone)(obs.cpu())


def read_settings(folder: Path) -> dict[str, Any]:
    """From args.json or, if that is lost or damaged, from the newest checkpoint."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((folder / "args.json").read_text()))
    with suppress(UsageError, IndexError, KeyError):
        return load_checkpoint(list(_by_step(folder).values())[-1])["settings"]
    return {}


def choose_folder(args: Args, settings: dict[str, Any]) -> Path:
    """The folder of a new run, or of the one to resume if its settings agree. Writes nothing."""
    defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(args)}
    defaults = json.loads(json.dumps(defaults, default=_as_python))

    def changed(folder: Path, *ignored: str) -> list[str]:
        saved = defaults | read_settings(folder)
        fixed = [name for name in settings | saved if name not in ignored and not MAY_CHANGE_ON_RESUME.fullmatch(name)]
        return [name for name in fixed if saved.get(name) != settings.get(name)]

    if not args.resume:
        task = re.sub(r"[^\w.-]+", "-", args.env_id or Path(settings.get("dataset") or "own").stem)
        name = f"{ALGORITHM}_{task}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        folder = Path(args.run_dir or Path("runs", name))
        files = ["summary.json", "policy*.pt2", "checkpoints/*step_*.pt", "checkpoints/*.damaged"]
        if "algorithm" not in read_settings(folder):  # Else these are of a run that failed before it saved anything.
            files += ["args.json", "training_log.csv", "checkpoints", "script.py"]
        for path in (path for file in files for path in folder.glob(file)):
            raise UsageError(f"{folder} already holds a run ({path.name}); add --resume, or choose another --run-dir.")
        return folder
    if args.run_dir:
        folder = Path(args.run_dir)
    else:
        same = [file for file in Path("runs").glob("*/args.json") if not changed(file.parent, "data_checksum")]
        require(same, "no run under runs/ has these arguments; name one with --run-dir, or drop --resume.")
        folder = max(same, key=lambda file: (not changed(file.parent), file.stat().st_mtime_ns)).parent
    saved = read_settings(folder)
    require(saved, f"{folder} holds no run to resume, or its args.json is damaged; check --run-dir, or drop --resume.")
    for name in changed(folder, "dataset"):  # The data may move, as long as it is the same data.
        what = {"data_checksum": "the checksum of the --dataset", "algorithm": "the script"}.get(name, flag(name))
        then = saved[name] if name in saved else f"not yet a flag, which counts as {defaults.get(name)}"
        raise UsageError(f"{what} was {then}, not {settings.get(name, 'absent')}; restore it, or start a new run.")
    if new := [flag(name) for name in defaults if name not in saved]:
        say(f"New since this run began, and taken not to change it: {', '.join(new)}")
    return folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops this kind of lock when its process dies, and hands it to no child."""
    with (folder / ".lock").open("a") as file:
        try:
            if sys.platform == "win32":
                importlib.import_module("msvcrt").locking(file.fileno(), 2, 1)  # One byte, without waiting.
            else:
                import fcntl

                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UsageError(f"another process is still running {folder}; stop it, or wait for it to end.") from error
        except OSError:
            warn(f"this file system has no locks: make sure that no other process is running {folder}.")
        yield


@contextmanager
def start_tracking(folder: Path, settings: dict[str, Any]) -> Iterator[Any]:
    """With --track, a Weights & Biases run. Its id is kept in the settings, so that resuming goes on with it."""
    settings["wandb_id"] = read_settings(folder).get("wandb_id") if settings.get("resume") else None
    if not settings["track"]:
        yield None
        return
    wandb = optional_package("wandb", "wandb")
    place = {"project": settings["wandb_project_name"], "entity": settings["wandb_entity"], "id": settings["wandb_id"]}
    try:
        tracker = wandb.init(**place, name=folder.name, resume="allow")
    except wandb.Error as error:
        raise UsageError(f"--track failed ({error}); check the --wandb flags, and run wandb login.") from error
    settings["wandb_id"], code = tracker.id, 1
    try:
        tracker.config.update(settings, allow_val_change=True)
        yield tracker
        code = 0
    finally:
        tracker.finish(exit_code=code)


@contextmanager
def _sharing_cores(threads: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call between steps, which keeps the threads from stalling when other programs want the cores.

    There an OpenMP thread spends its turn spinning for a partner that is not running. Fewer threads would round sums
    differently, so they all stay, but sleep while they wait, and join the caller's core when only one is to be had.
    The caller itself is never pinned, since its child processes would inherit that.
    """

    def clocks() -> tuple[float, float, float]:
        """In seconds: the time, our CPU time, and our cores' idle time, which Linux counts in hundredths."""
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        idle = {row[0]: int(row[4]) / 100 for row in rows if row[0].startswith("cpu")}
        return time.monotonic(), time.process_time(), sum(idle.get(f"cpu{core}", 0) for core in cores)

    try:
        openmp, cores = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD), os.sched_getaffinity(0)
        before, free_cores = clocks(), deque([float(threads)], maxlen=2)
        counts_idling, placed_by_user = before[2] > 0, openmp.omp_get_proc_bind()
        possible = 1 < threads <= len(cores) and counts_idling and not placed_by_user
    except (AttributeError, OSError):  # Not Linux, or another OpenMP.
        possible = False

    def move_partners(together: bool) -> None:
        to = {openmp.sched_getcpu()} if together else os.sched_getaffinity(0)
        move = ctypes.CFUNCTYPE(None)(lambda: os.sched_setaffinity(0, to) if openmp.omp_get_thread_num() else None)
        openmp.GOMP_parallel(move, None, threads, 0)

    def adapt() -> None:
        nonlocal before
        if time.monotonic() > before[0] + 0.2:
            seconds, used, idle = np.subtract(now := clocks(), before)
            free_cores.append((used + idle) / seconds)  # What other programs left to us.
            before, free = now, max(free_cores)  # One short spell is not worth giving way for.
            try:
                if free < threads - 0.6:  # OpenMP hardly spins while it has more threads than cores: add idle ones.
                    idlers.submit(openmp.GOMP_parallel, openmp.omp_get_thread_num, None, len(cores) + 1, 0)
                else:
                    idlers.submit(openmp.omp_pause_resource_all, 1)  # Ends them.
            except RuntimeError:  # Python takes no such jobs once its main thread has ended.
                free = threads
            move_partners(together=free < 1.4)

    with ExitStack() as stack:
        if possible:
            idlers = stack.enter_context(ThreadPoolExecutor(1))  # Their threads end with its own.
            stack.callback(move_partners, together=False)
        yield adapt if possible else lambda: None


class Run:
    """Owns the run folder: the step count, logs, checkpoints and exported policies. Writes nothing before steps().

    `judge` evaluates the policy and logs the result. The run calls it by itself to make up for one that was cut short.
    """

    def __init__(
        self, args: Args, agent: Agent, facts: dict[str, Any], judge: Callable[[], None] | None = None
    ) -> None:
        self.args, self.agent, self.facts, self.judge = args, agent, facts, judge
        versions = {"python": platform.python_version(), "torch": torch.__version__, "gymnasium": gym.__version__}
        settings = {"algorithm": ALGORITHM, **asdict(args), "data_checksum": facts.get("data_checksum")}
        settings |= {"script": Path(globals().get("__file__", "")).name, "versions": versions}
        settings["script_checksum"] = hashlib.sha256(_SOURCE).hexdigest()[:16]
        self.settings = json.loads(json.dumps(settings, default=_as_python))
        self.folder = choose_folder(args, self.settings)
        self.step = self.previous_step = self.signal = 0
        self.last_step = args.steps
        self.rows: list[dict[str, float]] = []
        self.metrics: dict[str, Any] = {}  # The latest of each, which checkpoints keep for the next row.
        self.best_return, self.best_policy, self.best_is_saved = -math.inf, snapshot(agent.policy), False
        self._best = _LooseState({"agent": self.best_policy})
        self.checkpoint: dict[str, Any] = {}
        self.cleanup = ExitStack()
        self._caller: Any = sys._getframe(1)
        self._env_states: Callable[[], dict[str, Any]] = dict  # Online scripts set these two.
        self._buffer: Any = None
        self._made, self._over, self._deadline = False, threading.Event(), math.inf
        self._whole: dict[str, Any] = {}  # The last moment at which no step was under way.

        _KEPT.clear()
        self._found = _by_step(self.folder)
        buffers = _by_step(self.folder, "buffer_*.npy")
        for step, path in reversed(self._found.items()):
            if _intact(path) and (not buffers or (step in buffers and _intact(buffers[step]))):
                self.restore(load_checkpoint(path))
                break
        if self._found and not self.checkpoint:
            problem = f"{self._found[max(self._found)]} is damaged, or its replay buffer is, and no earlier one will do"
            raise UsageError(f"{problem}; restore it from a copy, or move the checkpoints away to start from step 0.")
        require(args.steps >= self.step, f"--steps is {args.steps}; the run has saved step {self.step}, so give that.")

    def restore(self, checkpoint: dict[str, Any]) -> None:
        same_spaces = type(self.agent.spaces)(**checkpoint["spaces"]) == self.agent.spaces
        require(same_spaces, "the observations or the action bounds have changed; restore them, or start a new run.")
        self.checkpoint, self.step, self.rows = checkpoint, checkpoint["step"], json.loads(checkpoint["log"])
        try:
            self.agent.load_state_dict(checkpoint["agent"])
        except RuntimeError as error:
            problem = f"the networks or optimisers have changed ({str(error).splitlines()[1].strip():.200})"
            raise UsageError(f"{problem}; resume with {self.folder / 'script.py'}, or start a new run.") from error
        self.best_return, self.metrics = checkpoint["best_return"], dict(checkpoint.get("metrics", {}))
        self.best_policy.load_state_dict(checkpoint["best_policy"])
        self._best.load_state_dict(checkpoint.get("best_loose", {}))
        _set_random_state(checkpoint)
        _KEPT["onednn"] = checkpoint.get("onednn", is_zen5())
        if self.step == self.last_step and not self._owes_evaluation():  # The score stays that of the old flags.
            scoring = [name for name in ("eval_episodes", "eval_epsilon") if name in checkpoint["settings"]]
            self.settings |= {name: checkpoint["settings"][name] for name in scoring}
        if (planned := checkpoint["settings"].get("steps", self.last_step)) != self.last_step:
            say(f"The run was to take {planned:,} steps, and will now take {self.last_step:,}.")
        for name in "device", "threads", "compile", "precision", "versions":
            if (then := checkpoint["settings"].get(name, "float32")) != self.settings.get(name, then):
                warn(f"{name} was {then}: the run goes on, but no longer bit for bit.")

    def __enter__(self) -> Run:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    self.cleanup.callback(signal.signal, number, signal.signal(number, self.request_stop))
        return self

    def request_stop(self, number: int, _: Any) -> None:
        """Let the step finish. A second Ctrl-C does not wait, and the other signals wait only so long."""
        urgent = (self.signal and number == signal.SIGINT) or time.monotonic() > self._deadline
        self.signal = self.signal or number
        if self._over.is_set() and number != signal.SIGINT:  # The last save is under way, and may take a while.
            return
        if not urgent and number == signal.SIGINT:
            with suppress(OSError):  # Not print: the signal may have come in the middle of one.
                os.write(2, b"\nFinishing the step. Press Ctrl-C again to stop at once.\n")
        if urgent and _in_env(traceback.walk_stack(_)):
            self._save_last_whole_step()
            raise Interrupted(self.signal, self.folder)
        if urgent and number == signal.SIGINT:
            raise Interrupted(self.signal, self.folder)
        if number != signal.SIGINT and self._deadline == math.inf:
            self._deadline = time.monotonic() + _PATIENCE
            threading.Thread(target=self._insist, args=[number], daemon=True).start()

    def _insist(self, number: int) -> None:
        while not self._over.wait(max(0.1, self._deadline - time.monotonic())):
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _mark(self, step: int) -> None:
        self._whole = {"step": step, "random": _random_state(), "envs": self._env_states()}

    def _save_last_whole_step(self) -> None:
        """From inside an environment or an evaluation: no weight has changed since the mark, so undo only the rest."""
        self._over.set()
        whole, self._whole = self._whole, {}
        if whole.get("step") and whole["step"] not in _by_step(self.folder):
            self.step, self._env_states = whole["step"], lambda: whole["envs"]
            self.rows = [row for row in self.rows if row["step"] <= self.step]
            _set_random_state(whole["random"])
            with suppress(TrainingError), torch.inference_mode(False):  # The weights may be what is wrong.
                self.save()
                say(f"Saved step {self.step:,}, from which --resume goes on.")

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        try:
            if _in_env(traceback.walk_tb(trace)):
                self._save_last_whole_step()
        finally:
            self._over.set()
            self.cleanup.__exit__(kind, error, trace)
        if self.signal and isinstance(error, Exception):  # Ctrl-C also reaches child processes, such as the compiler.
            raise Interrupted(self.signal, self.folder) from error
        if isinstance(error, UsageError) and self._made and not _by_step(self.folder):
            shutil.rmtree(self.folder)  # As after a step that does not follow the API: wrong input leaves no folder.

    def _open(self) -> None:
        """Take the folder, and bring it into line with the checkpoint."""
        folder, stack = self.folder, self.cleanup
        try:
            new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(folder))
            self._made = new
            require(_by_step(folder) == self._found, f"another process has just written to {folder}; try again.")
            self.tracker = stack.enter_context(start_tracking(folder, self.settings))
            write_file(folder / "args.json", json.dumps(self.settings, indent=2))
            (folder / "checkpoints").mkdir(exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {folder} ({error.strerror}); choose another --run-dir.") from error
        say(f"{'Resuming' if self.args.resume else 'Starting'} {folder} at step {self.step:,} on {self.args.device}")
        for path in (path for step, path in self._found.items() if step > self.step):
            warn(f"{path} or its replay buffer is damaged, and is set aside as {path.name}.damaged.")
            path.replace(f"{path}.damaged")
        loose = dict(self.checkpoint.get("loose", {}))
        if self.checkpoint.get("settings", {}).get("script_checksum") not in (None, self.settings["script_checksum"]):
            old = folder / f"script_until_{self.step}.py"
            warn(f"the script has changed since step {self.step:,}, and the run goes on with the new one.")
            if not old.exists() and (folder / "script.py").exists():
                (folder / "script.py").rename(old)
            loose.pop("agent.args.compile", None)  # Whatever kept the old one from compiling may be gone.
        if _SOURCE:
            write_file(folder / "script.py", _SOURCE)

        stateful = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, *_OWN_CLASSES)
        stateful += (torch.Generator, np.random.Generator)
        variables, self._caller = self._caller.f_locals.items(), None
        owners = {name: v for name, v in variables if isinstance(v, stateful) or getattr(v, "requires_grad", 0) is True}
        self._loose = _LooseState({"agent": self.agent} | owners, [getattr(self._buffer, "rows", None)])
        self._loose.load_state_dict(loose)
        if self.checkpoint:
            _set_random_state(self.checkpoint)  # Replaying an episode may have drawn from them.
            schedulers = any(kind == "dict" and "last_epoch" in state for kind, state in loose.values())
            if schedulers and self.checkpoint["settings"]["steps"] != self.settings["steps"]:
                warn("--steps has changed, but a scheduler goes on with the length that it began with.")

    def _notice_idle_settings(self) -> None:
        """A setting that changes in the loop does not reach a copy that was taken at the start."""
        for name, value in vars(self.agent.args).items():
            if isinstance(value, int | float) and value != self.settings.get(name, value):
                source = _SOURCE.decode(errors="replace").partition("# The algorithm ends here")[0]
                if re.search(rf"def __init__(.*\n {{8}})+.*args\.{name}\b", source):
                    _warn_once(f"args.{name} has changed, but not what an __init__ made from it; change that as well.")

    def steps(self, stride: int = 1) -> Iterator[int]:
        """Count the steps that are left. After each, write its log row, and stop if a signal came."""
        self._open()
        # The checkpoint holds the log up to its step, so writing that afresh leaves no step repeated or missing.
        for stale in self.folder.glob("events.out.tfevents.*.plainrl"):
            stale.unlink()
        self.board = self.cleanup.enter_context(SummaryWriter(self.folder, filename_suffix=".plainrl"))
        self.columns: list[str] = []
        self.started, self.lap = time.time() - self.latest().get("seconds", 0.0), (self.step, time.time())
        if self.step == self.last_step and self.latest().get("step") != self.step:
            self.log(self.metrics)
        self._evaluate_if_owed()
        self.write_rows(self.rows)
        self.lap = self.step, time.time()
        self.bar = self.cleanup.enter_context(tqdm(total=self.last_step, initial=self.step, unit="step", disable=None))
        share_cores = self.cleanup.enter_context(_sharing_cores(torch.get_num_threads()))
        while self.step < self.last_step:
            share_cores()
            if self._env_states is not dict:
                self._mark(self.step)
            self.previous_step, self.step = self.step, min(self.step + stride, self.last_step)
            yield self.step
            self._whole = {}
            self.bar.update(self.step - self.previous_step)
            if self.rows and self.rows[-1]["step"] == self.step:
                self.write_rows(self.rows[-1:])
                self.show_progress(self.rows[-1])
                self.lap = self.step, time.time()
            if self.signal:
                if not (self.folder / "checkpoints" / f"step_{self.step}.pt").exists():
                    continue  # It came after should_save(): take one more step, and save that.
                raise Interrupted(self.signal, self.folder)
        self.bar.close()

    def due(self, every: int) -> bool:
        return self.step == self.last_step or (every > 0 and self.step // every > self.previous_step // every)

    def should_save(self) -> bool:
        return bool(self.signal) or self.due(self.args.save_freq)

    def _owes_evaluation(self) -> bool:
        judged, every = next((row["step"] for row in self.rows[::-1] if "eval_return" in row), 0), self.args.eval_freq
        due = self.step == self.last_step or (every > 0 and self.step // every > judged // every)
        return self.judge is not None and judged < self.step and due

    def _evaluate_if_owed(self) -> None:
        if self._owes_evaluation():
            self.evaluate()

    def evaluate(self) -> None:
        """Call `judge` after a whole step. With --single-env that waits for the episode's end, or for the run's."""
        if self.judge and (self.step == self.last_step or not getattr(self.args, "single_env", False)):
            self._mark(self.step)
            self.judge()

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Add metrics to this step's row."""
        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise TrainingError(f"{name} is {value} at step {self.step:,}; lower --lr, or scale the rewards down.")
        if not self.rows or self.rows[-1]["step"] != self.step:
            rate = (self.step - self.lap[0]) / max(time.time() - self.lap[1], 1e-9)
            rate = rate or self.latest().get("steps_per_second", 0.0)
            self.rows.append({"step": self.step, **values, "steps_per_second": rate})
            self._notice_idle_settings()
        self.rows[-1] |= values | {"seconds": time.time() - self.started}
        if values.get("eval_return", -math.inf) > self.best_return:
            self.best_return, self.best_is_saved = values["eval_return"], False
            self.best_policy = self._best.owners["agent"] = snapshot(self.agent.policy)

    def latest(self) -> dict[str, float]:
        return {name: value for row in self.rows for name, value in row.items()}

    def write_rows(self, rows: list[dict[str, float]]) -> None:
        """Append to the logs. The table is written afresh when it gains a column."""
        new = {name: None for row in [{"step": 0.0}, *rows] for name in row if name not in self.columns}
        self.columns += new
        with (self.folder / "training_log.csv").open("w" if new else "a", newline="") as file:
            table = csv.DictWriter(file, self.columns)
            if new:
                table.writeheader()
            table.writerows(self.rows if new else rows)
        for row in rows:
            scalars = {name: value for name, value in row.items() if name != "step"}
            scalars |= {tag: row[name] * factor for tag, (name, factor) in _CLEANRL_TAGS.items() if name in row}
            for tag, value in scalars.items():
                self.board.add_scalar(tag, value, row["step"], walltime=self.started + row["seconds"])
            if self.tracker:  # It keeps what it got before a resume, but offline it cannot say how far that was.
                sent = self.folder / f".wandb_{self.tracker.id}"
                if row["step"] >= max(self.tracker.step, int(sent.read_text()) + 1 if sent.exists() else 0):
                    self.tracker.log(dict(row), step=row["step"], commit=True)
                    write_file(sent, str(row["step"]))
        self.board.flush()

    def show_progress(self, row: dict[str, float]) -> None:
        shown = ("eval_return", "eval_success", "episodic_return", "held_out_td_error", "held_out_action_error")
        latest = {name: value for old in self.rows[-100:] for name, value in old.items() if name in shown}
        scores = [f"{name} {value:.5g}" for name, value in latest.items()]
        self.bar.set_postfix_str(", ".join(scores))
        if self.bar.disable:
            rate = row["steps_per_second"]
            left = tqdm.format_interval((self.last_step - self.step) / rate)
            say(", ".join([f"step {self.step:,}/{self.last_step:,}", f"{rate:,.0f} steps/s", f"{left} left", *scores]))

    def _current_facts(self) -> dict[str, Any]:
        return self.facts | ({} if self.args.compile else {"compiled": False})

    def _export_best(self) -> None:
        if self.best_return > -math.inf and not self.best_is_saved:
            try:
                self.export(self.best_policy, "policy_best.pt2")
            except TrainingError as error:  # No reason to lose the checkpoint as well.
                _warn_once(str(error))
            self.best_is_saved = True

    def save(self, **extra: object) -> None:
        state = self.agent.state_dict()
        if any(tensor.isnan().any() for tensor in state.values() if isinstance(tensor, Tensor)):
            raise TrainingError(f"the weights are not finite at step {self.step:,}; lower --lr.")
        self._export_best()
        obs = _probe_obs(self.agent.policy, self.agent.spaces)
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "settings": self.settings,
            "facts": self._current_facts(),
            "onednn": _uses_onednn(),
            "spaces": asdict(self.agent.spaces),
            "agent": tree_map_only(Tensor, Tensor.cpu, dict(state)),
            "loose": self._loose.state_dict(),
            "probes": {"obs": obs, "policy": _probe(self.agent.policy, obs), "agent": _probe(self.agent, obs)},
            "best_return": self.best_return,
            "best_policy": self.best_policy.state_dict(),
            "best_loose": self._best.state_dict(),
            "log": json.dumps(self.rows),
            "metrics": {name: float(value) for name, value in self.metrics.items()},
        }
        torch.save(checkpoint | _random_state() | self._env_states() | extra, content := io.BytesIO())
        with nullcontext() if self._buffer is None else self._buffer.saved(self.folder, self.step):
            _write_sealed(self.folder / "checkpoints" / f"step_{self.step}.pt", lambda f: f.write(content.getbuffer()))
        for path in list(_by_step(self.folder).values())[: -self.args.keep_checkpoints or 0]:
            path.unlink()
        newest = list(_by_step(self.folder))[-2:]  # Two keep their buffers, in case one of them is damaged.
        buffers = [path for step, path in _by_step(self.folder, "buffer_*.npy").items() if step not in newest]
        for path in *buffers, *self.folder.glob("checkpoints/.*.partial"):
            path.unlink()

    def _deployed(self, policy: nn.Module) -> nn.Module:
        """Where tools.convert joined several columns into one action id, the file gives the columns again."""
        if table := self.facts.get("about", {}).get("action_table"):
            (policy := snapshot(policy)).register_forward_hook(lambda _, obs, ids: torch.tensor(table)[ids])
        return policy

    def export(self, policy: nn.Module, name: str) -> None:
        obs = _probe_obs(policy, self.agent.spaces)
        try:
            with _own_randomness(0), redirect_stderr(io.StringIO()):  # A batch of 1 would be baked in.
                example = (_as_given(policy, obs[:2]),)
                any_batch = tree_map_only(Tensor, lambda _: {0: torch.export.Dim.DYNAMIC}, example)
                program = torch.export.export(self._deployed(policy), example, dynamic_shapes=any_batch)
        except Exception as error:
            remedy = "Policy.forward may not read a tensor's values, as `if` and .item() do. Mend it, and add --resume"
            raise TrainingError(f"{name} cannot be exported ({_fault(error)}). {remedy}.") from error
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
            program.graph.erase_node(node)  # So that pictures may come as bytes or as floats.
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # These, and whole paths, would tell of this machine's folders.
        paths = {key: Path(path).name for key in ("dataset", "run_dir", "run") if (path := self.settings.get(key))}
        about = {"format_version": FORMAT_VERSION, "settings": self.settings | paths}
        about |= {"spaces": asdict(self.agent.spaces), "probes": {"obs": obs.tolist(), "policy": _probe(policy, obs)}}
        about |= self.facts.get("about", {})
        torch.export.save(program, content := io.BytesIO(), extra_files={"policy.json": json.dumps(about)})
        write_file(self.folder / name, content.getvalue())

    def finish(self, obs: Tensor) -> dict[str, Any]:
        """Export the policy, check the file against the live policy on some observations, and write the summary."""
        live = snapshot(self.agent.policy)
        self.export(live, "policy.pt2")
        self._export_best()
        actions = []
        for policy in self._deployed(live), torch.export.load(self.folder / "policy.pt2").module():
            with _own_randomness(0):
                actions.append(torch.cat([policy(_as_given(live, rows)).double() for rows in (obs[:7], obs[:1])]))
        if not torch.allclose(actions[0], actions[1], atol=1e-5):
            raise TrainingError("policy.pt2 does not give the live policy's actions; do not deploy it.")
        best = self.best_return if self.best_return > -math.inf else None
        summary = {"steps": self.step, "eval_return": None, "best_eval_return": best, **self._current_facts()}
        summary |= summary.pop("about", {}) | self.latest()  # type: ignore[operator]
        summary |= {"observations": self.agent.spaces.obs_parts, "run_dir": str(self.folder)}
        write_file(self.folder / "summary.json", json.dumps(summary, indent=2))
        say("policy.pt2 was reloaded and gives the live policy's actions.")
        lines = [f"The policy, checkpoints, logs and summary are in {self.folder}"]
        if best is not None:
            score = f", normalised score {summary['eval_score']:.1f}" if "eval_score" in summary else ""
            episodes = self.settings["eval_episodes"]
            lines.insert(0, f"Return {summary['eval_return']:.2f} over {episodes} episodes{score}; best {best:.2f}")
        self.cleanup.callback(say, "\n".join(lines))  # After any diagnostics.
        return summary


def _config_words(path: str, cls: Any, given: Sequence[str]) -> list[str]:
    """A TOML file's settings as flags, without those that the command line gives."""
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"cannot read --config {path} ({error}); give a TOML file, with lines such as lr = 1e-3."
        ) from error
    known, words = {flag(each.name): each.name for each in fields(cls)}, []
    for key, value in table.items():
        close = " or ".join(difflib.get_close_matches(key, list(known.values()), 2)) or "a field of Args"
        require(flag(key) in known, f"{path} has the unknown key {key}; remove it, or write {close}.")
        value = int(value) if isinstance(value, float) and value.is_integer() else value  # TOML's 1e6 is a float.
        if isinstance(value, bool):
            new = [flag(key if value else f"no-{key}")]
        elif isinstance(value, list):
            new = [flag(key), *map(str, value)]
        else:
            new = [f"{flag(key)}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]
        words += [] if flag(key) in given or flag(f"no-{key}") in given else new
    return words


def _spellings(info: Any) -> Any:
    """Teaches tyro JSON, whole numbers such as 1e6, and lists of them such as 256,256."""

    def whole(word: str) -> int:
        if not re.fullmatch(r"[-+]?(\d[\d_]*|\d+\.?\d*[eE]\+?\d\d?)", word) or Fraction(word).denominator > 1:
            raise ValueError(f"{word!r} is no whole number; write it as 100000 or 1e5")
        return int(Fraction(word))

    def several(words: list[str]) -> tuple[int, ...]:
        if re.search(r",0\d", text := " ".join(words)):
            raise ValueError(f"{text} may be one number or several; part numbers by spaces")
        return tuple(map(whole, re.findall(r"[^\s,()\[\]]+", text)))

    def json_object(words: list[str]) -> Any:
        with suppress(ValueError, RecursionError):
            return json.loads(words[0])
        raise ValueError("""it is not JSON; write it as '{"g": 3.0}', with both kinds of quotes""")

    spec = partial(tyro.constructors.PrimitiveConstructorSpec, is_instance=lambda value: value is not None)
    if info.type is int:
        return spec(1, "INT", lambda words: whole(words[0]), str_from_instance=lambda value: [str(value)])
    if get_args(info.type) == (int, ...):
        return spec("*", "[INT ...]", several, str_from_instance=lambda values: list(map(str, values)))
    if info.type == dict[str, Any]:
        return spec(1, "JSON", json_object, str_from_instance=lambda value: [json.dumps(value)])
    return None


# The command line


def parse_args(cls: Any, description: str | None, aliases: Mapping[str, str]) -> Any:
    """Parse with tyro, adding --config and other names for some flags, and turning its complaints into one line."""
    defaults = {flag(each.name): each.default for each in fields(cls)}
    aliases = {old: new for old, new in aliases.items() if old not in defaults and new in defaults}
    words: list[str] = []
    for word in sys.argv[1:]:
        name, equals, value = word.partition("=")
        name = aliases.get(name.replace("_", "-"), name.replace("_", "-")) if name.startswith("--") else name
        words += [name, value] if name == "--config" and equals else [name + equals + value]
    while "--config" in words and "--config" not in defaults:  # From the last file to the first, which gives way.
        at = len(words) - 1 - words[::-1].index("--config")
        path, words[at : at + 2] = os.path.expanduser("".join(words[at + 1 : at + 2])), []
        words += _config_words(path, cls, [word.partition("=")[0] for word in words])
    for name, value in re.findall(r"(?i)(--[\w-]+)[ =](true|false|yes|no|[01])(?= |$)", " ".join(words)):
        remedy = f"write {name}, or --no-{name[2:]} to switch it off"
        require(not isinstance(defaults.get(name), bool), f"{name} takes no value such as {value}; {remedy}.")
    words = [re.sub(r"^(--[\w-]+=)?(~.*)", lambda m: (m[1] or "") + os.path.expanduser(m[2]), word) for word in words]

    description = f"{description}\n--config FILE.toml reads settings from a file, and flags override them."
    if aliases:
        description += "\n\nAlso accepted: " + ", ".join(f"{old} for {new}" for old, new in aliases.items())
    (registry := tyro.constructors.ConstructorRegistry()).primitive_rule(_spellings)
    with redirect_stderr(io.StringIO()) as complaint:
        try:
            return tyro.cli(cls, args=words, description=description, registry=registry)
        except SystemExit as stop:
            if not stop.code:
                raise
    raise UsageError(re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]|-{3,}|\B[+|]\B", " ", complaint.getvalue()))


def exit_with(code: int, message: str) -> None:
    _write(sys.stderr, " ".join(message.splitlines()))
    sys.exit(code)


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turn each expected way of failing into one line and its exit code."""
    try:
        yield
    except UsageError as error:
        exit_with(2, "Error: " + " ".join(str(error).split()))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        exit_with(1, f"Failed: out of memory ({_fault(error)}); lower the sizes, or give less data.")
    except (TrainingError, OSError) as error:
        exit_with(1, f"Failed: {error}")
    except KeyboardInterrupt:
        exit_with(128 + signal.SIGINT, "Stopped.")
    except Interrupted as stop:
        number, folder = stop.args
        command = [word for word in sys.orig_argv if word != "--resume"]
        if not any(re.match("--run[-_]dir", word) for word in command):
            command += ["--run-dir", str(folder)]
        exit_with(128 + number, f"Stopped. To go on: {shlex.join([*command, '--resume'])}")


train = _tidily(train)


def main() -> None:
    with exit_codes():
        train(parse_args(Args, __doc__, ALIASES))


if __name__ == "__main__":
    main()
