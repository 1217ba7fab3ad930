# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.18", "gymnasium>=1.1", "tqdm>=4.66"]
# ///
"""Implicit Q-learning (IQL): learn continuous control from logged data.

Q-learning on a fixed log goes wrong when it asks Q about actions that nobody took. IQL never asks. V learns an upper
expectile of Q over the logged actions, which stands in for the maximum, and the policy imitates the logged actions,
the better ones more.

Kostrikov, Nair and Levine, "Offline Reinforcement Learning with Implicit Q-Learning", arXiv:2110.06169.

With u = min(Q1_target, Q2_target)(s, a) - V(s), the advantage of a logged action:

    (1) V minimises       |tau - [u < 0]| u^2
    (2) pi minimises      -min(exp(beta u), 100) log pi(a | s)
    (3) each Q minimises  (r + gamma (1 - terminated) V(s') - Q(s, a))^2

    python iql.py --tau 0.9
    python iql.py --dataset robot.npz --action-low -1.5 --action-high 1.5
"""

from __future__ import annotations

import copy
import csv
import hashlib
import importlib
import importlib.util
import io
import json
import math
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import threading
import time
import traceback
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stderr
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.backends import mkldnn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    tau: float = 0.7  # Expectile: at 0.5 V is the value of the logged behaviour, near 1 that of its best actions.
    beta: float = 3.0  # Inverse temperature of the advantage weights; 0 is plain behaviour cloning.
    gamma: float = 0.99  # Discount per step.
    lr: float = 3e-4  # Adam's learning rate; the policy's decays to 0 along a cosine.
    batch_size: int = 256  # Transitions per update.
    target_update_rate: float = 0.005  # How far the target critics move towards the critics in each update.
    hidden_sizes: tuple[int, ...] = (256, 256)  # Widths of the hidden layers of every network.
    dropout: float = 0.0  # Dropout in the policy; the paper uses 0.1 on small datasets.
    state_dependent_std: bool = False  # Let the policy's standard deviation depend on the observation.
    reward_scale: float = 1.0  # Train on reward * scale + shift. Reported returns stay raw.
    reward_shift: float = 0.0  # See --reward-scale; the paper uses -1 for AntMaze.
    normalize_returns: bool = False  # Also scale rewards by 1000 / (best - worst episode return), as for locomotion.

    dataset: str | None = None  # An .npz or HDF5 file, or a Minari id or folder. Without one, random steps are used.
    env_id: str | None = None  # Environment to evaluate in, or module:Name-v0. Pendulum-v1 when there is no dataset.
    action_low: tuple[float, ...] = ()  # One bound, or one per dimension. Else the environment's, else the data's.
    action_high: tuple[float, ...] = ()  # The upper bounds, likewise.
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.

    steps: int = 0  # Gradient updates; 0 picks 100,000 with a dataset and 10,000 without.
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
    save_freq: int = 10_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 100  # Episodes per evaluation.


def expectile_loss(advantage: Tensor, tau: float) -> Tensor:
    """Equation 1. With tau above 0.5, a V below Q costs more than a V above it, so V rises towards the best actions."""
    return (torch.where(advantage > 0, tau, 1 - tau) * advantage.square()).mean()


def advantage_weights(advantage: Tensor, beta: float) -> Tensor:
    """The weights of equation 2, capped so that a few lucky transitions cannot take over a batch."""
    return (beta * advantage).exp().clamp(max=100.0)


def gaussian_log_prob(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """log pi(a | s) of a diagonal Gaussian: [batch, act_dim] -> [batch]."""
    z = (action - mean) * (-log_std).exp()
    return (-0.5 * z.square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """The reward plus the discounted future. Only a true terminal has no future: a time limit is not one."""
    return reward + gamma * (1 - terminated) * next_value


def cosine_decay(progress: float) -> float:
    """Falls from 1 to 0 as progress goes from 0 to 1."""
    return 0.5 * (1 + math.cos(math.pi * progress))


def mlp(inputs: int, hidden_sizes: Sequence[int], outputs: int, dropout: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden_sizes, outputs]):
        layer = nn.Linear(fan_in, fan_out)
        nn.init.orthogonal_(layer.weight, gain=math.sqrt(2))
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers[:-2])  # The output layer is linear.


class Critics(nn.Module):
    """Two Q networks. Taking the lower estimate curbs the optimism that bootstrapping feeds on."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(spaces.obs_dim + spaces.act_dim, args.hidden_sizes, 1) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        pair = torch.cat([obs, action], dim=-1)
        q1, q2 = (net(pair).squeeze(-1) for net in self.nets)
        return q1, q2  # Each [batch].


class Policy(nn.Module):
    """A raw observation in, an action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.standardize = Standardizer(spaces.obs_dim)
        self.bounds = ActionBounds(spaces.low, spaces.high)
        heads = 2 if args.state_dependent_std else 1
        self.net = mlp(spaces.obs_dim, args.hidden_sizes, heads * spaces.act_dim, args.dropout)
        self.log_std = None if args.state_dependent_std else nn.Parameter(torch.zeros(spaces.act_dim))

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, in [-1, 1], and log standard deviation at a standardised observation."""
        output = self.net(obs)
        mean, log_std = output.chunk(2, dim=-1) if self.log_std is None else (output, self.log_std)
        return mean.tanh(), log_std.clamp(-5.0, 2.0)

    def forward(self, obs: Tensor) -> Tensor:
        mean, _ = self.gaussian(self.standardize(obs))
        return self.bounds.from_unit(mean)


class Agent(nn.Module):
    """Everything that learns: its state_dict holds the networks, the targets and the optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.value = mlp(spaces.obs_dim, args.hidden_sizes, 1)
        self.policy = Policy(args, spaces)
        self.critics = Critics(args, spaces)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.value_optimizer = Adam(self.value.parameters(), args.lr)
        self.policy_optimizer = Adam(self.policy.parameters(), args.lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.lr)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        args = self.args
        obs, next_obs = self.policy.standardize(batch.obs), self.policy.standardize(batch.next_obs)
        action = self.policy.bounds.to_unit(batch.action).clamp(-1 + 1e-5, 1 - 1e-5)  # tanh never reaches 1.
        logged_q = torch.minimum(*self.target_critics(obs, action))

        # (1) V moves towards an upper expectile of the logged actions' Q.
        v = self.value(obs).squeeze(-1)
        v_loss = expectile_loss(logged_q - v, args.tau)
        self.value_optimizer.minimize(v_loss)

        # (2) The policy imitates each logged action, weighted by its advantage under the new V.
        advantage = logged_q - self.value(obs).squeeze(-1).detach()
        weights = advantage_weights(advantage, args.beta)
        policy_loss = -(weights * gaussian_log_prob(action, *self.policy.gaussian(obs))).mean()
        self.policy_optimizer.minimize(policy_loss)

        # (3) Q bootstraps from the new V, so it needs no next action.
        target = td_target(batch.reward, batch.terminated, self.value(next_obs).squeeze(-1).detach(), args.gamma)
        q1, q2 = self.critics(obs, action)
        q_loss = ((q1 - target).square() + (q2 - target).square()).mean()
        self.critic_optimizer.minimize(q_loss)

        soft_update(self.target_critics, self.critics, args.target_update_rate)
        return means(
            v_loss=v_loss,
            q_loss=q_loss,
            policy_loss=policy_loss,
            v_mean=v,
            q_mean=q1,
            advantage_mean=advantage,
            exp_advantage_mean=weights,
        )


def train(args: Args) -> dict[str, Any]:
    """Train, write the run folder and return its summary."""
    args = prepare(args)
    data, env = load_data(args)
    agent = Agent(args, Spaces(data.obs_parts, *action_bounds(args, data)))
    agent.policy.standardize.set(*obs_statistics(data))
    agent.to(args.device)
    scale = args.reward_scale * (return_range_scale(data) if args.normalize_returns else 1.0)
    transitions = to_device(data, args.device, scale, args.reward_shift)
    train_rows, check_rows = split_rows(data, args.device, hold_out=env is None)
    update, compiled = compile_update(agent.update, args)

    facts = data.facts() | {"compiled": compiled, "reward_multiplier": scale}
    with Run(args, agent, facts) as run, closing(env) if env else nullcontext():
        for step in run.steps():
            agent.policy_optimizer.lr.fill_(args.lr * cosine_decay((step - 1) / args.steps))
            metrics = update(take(transitions, sample_rows(train_rows, args.batch_size)))

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log(metrics)
                if env is None:
                    run.log(held_out_errors(agent, take(transitions, check_rows)))
            if run.due(args.eval_freq) and env is not None:
                run.log(evaluate(snapshot(agent.policy), env, args.eval_episodes, data.reference_returns))
            if run.should_save():
                run.save()

        batch = take(transitions, check_rows)
        print_diagnostics(agent, batch)
        return run.finish(batch.obs)


# ======================================================================================================================
# The algorithm ends here. Below is plumbing: checks, scaling, speed, environments, data, the run folder, main().
# ======================================================================================================================

ALGORITHM = "iql"
ACTION_SPACES: tuple[type[gym.Space], ...] = (gym.spaces.Box,)
ALIASES = {"--num-iterations": "--steps", "--discount": "--gamma", "--learning-rate": "--lr", "--expectile": "--tau"}


def prepare(args: Args) -> Args:
    """Check the arguments, fill in the defaults that depend on others, and set up torch."""
    check_range(args, "(0, 1)", "tau")
    check_range(args, "(0, 1]", "target_update_rate")
    check_range(args, "[0, 1)", "dropout")
    check_range(args, "[0, inf)", "beta")
    check_range(args, "(0, inf)", "reward_scale", "time_limit")
    check_range(args, "(-inf, inf)", "reward_shift", "action_low", "action_high")
    if args.tau < 0.5:
        warn(f"--tau is the expectile, and {args.tau} makes V follow the worst actions. Meant --target-update-rate?")
    if args.dataset is None:
        args = replace(args, env_id=args.env_id or "Pendulum-v1", steps=args.steps or 10_000)
    return start_torch(replace(args, steps=args.steps or 100_000))


@torch.no_grad()
def held_out_errors(agent: Agent, batch: Batch) -> dict[str, Tensor]:
    """Mean squared errors on transitions that training never saw. Actions are compared on the [-1, 1] scale."""
    policy = agent.policy
    action = policy.bounds.to_unit(batch.action)
    q1, _ = agent.critics(policy.standardize(batch.obs), action)
    next_value = agent.value(policy.standardize(batch.next_obs)).squeeze(-1)
    target = td_target(batch.reward, batch.terminated, next_value, agent.args.gamma)
    chosen = policy.bounds.to_unit(snapshot(policy)(batch.obs.cpu()).to(action.device))
    return means(held_out_td_error=(q1 - target).square(), held_out_action_error=(chosen - action).square())


@torch.no_grad()
def print_diagnostics(agent: Agent, batch: Batch) -> None:
    obs = agent.policy.standardize(batch.obs)
    q = torch.minimum(*agent.target_critics(obs, agent.policy.bounds.to_unit(batch.action)))
    v = agent.value(obs).squeeze(-1)
    print_actions(snapshot(agent.policy)(batch.obs.cpu()), agent.spaces)
    for name, values in ("Q", q), ("V", v):
        say(f"{name}: {values.min():.4g} to {values.max():.4g}, mean {values.mean():.4g}")
    weights = advantage_weights(q - v, agent.args.beta)
    if agent.args.beta > 0 and weights.std(correction=0) <= 0.1 * weights.mean():
        warn("the advantage weights are nearly equal, so this is plain cloning. Raise --beta or --reward-scale.")


# Messages and checks


class UsageError(Exception):
    """The user's input is wrong. The message names the cause and the remedy."""


class TrainingError(Exception):
    """Training cannot go on. The last checkpoint is intact."""


class Interrupted(BaseException):
    """A signal stopped the run. The arguments are its number and the run folder."""


def say(message: str) -> None:
    tqdm.write(message)
    sys.stdout.flush()


def warn(message: str) -> None:
    tqdm.write(f"Warning: {message}", file=sys.stderr)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(args: object, interval: str, *names: str) -> None:
    """Require each named argument, if set, to lie in an interval such as "(0, 1]". NaN lies in none."""
    low, high = (float(bound) for bound in interval[1:-1].split(","))
    for name in names:
        given = getattr(args, name)
        for value in given if isinstance(given, Sequence) else [] if given is None else [given]:
            on_edge = (value == low and interval[0] == "[") or (value == high and interval[-1] == "]")
            require(low < value < high or on_edge, f"{flag(name)} is {value}; give a value in {interval}.")


def start_torch(args: Args) -> Args:
    """Check the arguments that every script has, choose the device, and seed torch."""
    check_range(args, "(0, inf)", "steps", "lr", "batch_size", "hidden_sizes", "threads", "eval_episodes")
    check_range(args, "[0, inf)", "log_freq", "save_freq", "eval_freq")
    check_range(args, "[0, 1]", "gamma")
    check_range(args, "[0, 4294967296)", "seed")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else ["cpu"]
    device = ("cuda" if gpus else "cpu") if args.device == "auto" else args.device
    require(device in devices, f"--device {device} is not available here; use one of: {', '.join(devices)}.")
    widths = [*args.hidden_sizes, 1]  # A lower bound: two networks' activations, weights, gradients and Adam moments.
    floats = 2 * (args.batch_size * sum(widths) + 4 * sum(a * b for a, b in pairwise(widths)))
    check_memory(4 * floats, device, "the update", "lower --batch-size or --hidden-sizes")
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    return replace(args, device=device)


def check_memory(size: float, device: str, what: str, remedy: str) -> None:
    """Refuse to allocate more bytes than the device has, or than this process's container may use."""
    limit = math.inf
    if device != "cpu":
        limit = torch.cuda.mem_get_info(device)[0]
    elif hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        container = Path("/sys/fs/cgroup/memory.max")
        if container.exists() and container.read_text().strip().isdigit():
            limit = min(limit, int(container.read_text()))
    require(size < limit, f"{what} needs {size / 1e9:,.1f} GB of memory and {device} has {limit / 1e9:,.1f}; {remedy}.")


def optional_package(name: str, install: str) -> Any:
    require(importlib.util.find_spec(name), f"this needs the {name} package; run: pip install {install}")
    return importlib.import_module(name)


# Scaling


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values that a checkpoint can hold."""

    obs_parts: list[dict[str, Any]]  # In order: key, size, and for a one-hot part its first id.
    low: list[float]  # Per action dimension; for discrete actions, the first id.
    high: list[float]  # For discrete actions, the last id.
    discrete: bool = False

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)

    @property
    def act_dim(self) -> int:
        return len(self.low)


class Standardizer(nn.Module):
    """Centres and scales observations. The clip keeps an absurd reading from overflowing into a NaN action."""

    def __init__(self, size: int, clip: float = 1e6) -> None:
        super().__init__()
        self.mean, self.std, self.clip = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size)), clip

    def set(self, mean: Tensor, std: Tensor) -> None:
        """A constant column gets scale 1: a small floor would magnify any later drift in that sensor."""
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 0, std, 1.0))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std).clamp(-self.clip, self.clip)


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


def action_bounds(args: Args, data: Dataset) -> tuple[list[float], list[float]]:
    """Each bound comes from its flag, else from the environment, else from the data."""
    require(not data.discrete, "the dataset's actions are discrete; train on it with bcq_discrete.py.")
    size = data.action.shape[1]
    logged = np.stack([data.action.min(0), data.action.max(0)]).astype(float)
    allowed = np.array(action_limits(data.action_space) if data.action_space else [[-np.inf] * size, [np.inf] * size])
    low, high = bounds = np.where(np.isfinite(allowed), allowed, logged)
    for side, name in enumerate(["action_low", "action_high"]):
        if given := getattr(args, name):
            require(len(given) in (1, size), f"{flag(name)} has {len(given)} values; give one, or all {size}.")
            bounds[side] = given
    slack = 1e-6 * np.abs(bounds).max(0)
    shown = ", ".join(f"[{a:.4g}, {b:.4g}]" for a, b in bounds.T)
    require((low <= high).all(), f"the action bounds are {shown}; keep --action-low below --action-high.")
    inside = (low >= allowed[0] - slack) & (high <= allowed[1] + slack)
    require(inside.all(), f"the action bounds {shown} exceed the environment's; narrow --action-low or --action-high.")
    say(f"Action bounds: {shown}")
    for i in np.flatnonzero((logged[0] < low - slack) | (logged[1] > high + slack)):
        warn(f"action {i} spans {logged[0, i]:.4g} to {logged[1, i]:.4g} in the data and is clipped to its bounds.")
    return low.tolist(), high.tolist()


def obs_statistics(data: Dataset) -> tuple[Tensor, Tensor]:
    """The file's mean and standard deviation, else the data's. A column that only rounding moves has deviation 0."""
    obs = torch.from_numpy(data.obs)
    std, mean = torch.std_mean(obs, dim=0, correction=0)
    if data.statistics is not None:
        mean, std = torch.from_numpy(data.statistics)
    low, high = obs.aminmax(dim=0)
    return mean, torch.where(high - low > 1e-6 * high.abs() + 1e-12, std, 0.0)


def return_range_scale(data: Dataset) -> float:
    if data.returns is None:
        raise UsageError("--normalize-returns needs episode returns, but the rows are shuffled; use --reward-scale.")
    if np.ptp(data.returns) <= 1e-6 * np.abs(data.returns).max():
        warn("every episode has the same return, so --normalize-returns leaves the rewards as they are.")
        return 1.0
    return 1000 / float(np.ptp(data.returns))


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


def soft_update(target: nn.Module, source: nn.Module, rate: float | Tensor) -> None:
    with torch.no_grad():
        for old, new in zip(target.parameters(), source.parameters(), strict=True):
            old.lerp_(new, rate)


def means(**metrics: Tensor) -> dict[str, Tensor]:
    """Metrics stay tensors on the device: reading one would make the host wait for it."""
    return {name: values.detach().mean() for name, values in metrics.items()}


def compile_update(
    update: Callable[..., dict[str, Tensor]], args: Args
) -> tuple[Callable[..., dict[str, Tensor]], bool]:
    """Turn the losses, their gradients and the optimiser steps into one graph. Also returns whether it could."""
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
    torch._dynamo.config.trace_autograd_ops = True  # Lets Adam.minimize's gradient into the graph.

    def step(*inputs: object) -> dict[str, Tensor]:
        return update(*inputs)

    step.__code__ = step.__code__.replace()  # torch keeps graphs by code object, and these are this agent's alone.
    if args.device == "cpu":
        return torch.compile(step, fullgraph=True, dynamic=False, options=cpu_options()), True
    graph = torch.compile(step, fullgraph=True, dynamic=False, mode="reduce-overhead")

    def replay(*inputs: object) -> dict[str, Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return {name: value.clone() for name, value in graph(*inputs).items()}  # The next replay overwrites them.

    return replay, True


def cpu_options() -> dict[str, Any]:
    """The compiler's settings on a CPU, where the cost of calling small operations rivals that of running them."""
    may_reorder = torch.__version__ >= "2.13"  # Older versions would also reorder the random draws.
    return {
        "cpp_wrapper": True,  # Call the kernels from C++, not from Python.
        "size_asserts": False,
        # Check only step's inputs before each call. The agent's layers and settings stay as they are during a run.
        "guard_filter_fn": lambda guards: [not guard.name or "inputs" in guard.name for guard in guards],
        "fallback_random": True,  # The same random numbers as in eager mode.
        "reorder_for_locality": may_reorder,
        "reorder_for_peak_memory": may_reorder,
        "post_grad_custom_post_pass": onednn_products() if is_zen5() else None,
    }


def is_zen5() -> bool:
    """On these AMD CPUs torch's usual library, MKL, leaves half of the vector units idle, and oneDNN does not."""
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


def leaves(tree: Any, name: str = "obs") -> dict[str, Any]:
    """The members of a nested observation or space, by names such as obs/arm/angle."""
    if not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {path: leaf for key, branch in branches for path, leaf in leaves(branch, f"{name}/{key}").items()}


def space_parts(space: gym.Space) -> list[dict[str, Any]]:
    """How observations become vectors: members sorted by name, Box ones flattened and Discrete ones one-hot."""
    parts: list[dict[str, Any]] = []
    for key, leaf in sorted(leaves(space).items()):
        supported = isinstance(leaf, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiBinary)
        require(supported, f"the observation {key} is a {type(leaf).__name__}; wrap it as a Box, Discrete or Dict.")
        start = int(leaf.start) if isinstance(leaf, gym.spaces.Discrete) else None
        parts.append({"key": key, "size": int(gym.spaces.flatdim(leaf)), "one_hot_start": start})
    return parts


def flatten_obs(members: Mapping[str, Any], parts: list[dict[str, Any]], rows: int) -> np.ndarray:
    """Join the members of some observations into float32 [rows, obs_dim]."""
    columns = []
    for part in parts:
        key, size, start = part["key"], part["size"], part["one_hot_start"]
        if key not in members:
            raise UsageError(f"the observations lack {key} and hold {', '.join(members)}; supply the same keys.")
        column = np.asarray(members[key], dtype=np.float32).reshape(rows, -1)
        if start is not None and column.shape[1] == 1:
            column = (column == start + np.arange(size)).astype(np.float32)
            require(column.any(1).all(), f"{key} has an id outside {start} to {start + size - 1}; check --env-id.")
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
    count = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return np.ravel(space.start).tolist(), np.ravel(space.start + count - 1).tolist()


class FlatEnv(gym.Wrapper):
    """Gives flat float32 observations, takes flat actions, and keeps the episode's score."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        discrete = not isinstance(env.action_space, gym.spaces.Box)
        self.spaces = Spaces(space_parts(env.observation_space), *action_limits(env.action_space), discrete)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.spaces.obs_dim,))
        self.flat_shape = self.observation_space.shape if isinstance(env.observation_space, gym.spaces.Box) else None
        self.action_type = env.action_space.dtype, env.action_space.shape
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self.episode_return, self.episode_length = 0.0, 0

    def flatten(self, obs: Any) -> np.ndarray:
        if not (isinstance(obs, np.ndarray) and obs.shape == self.flat_shape):
            obs = flatten_obs(leaves(obs), self.spaces.obs_parts, 1)[0]
        return obs.astype(np.float32)  # Always a copy, since some environments reuse their array.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.episode_return, self.episode_length = 0.0, 0
        return self.flatten(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        dtype, shape = self.action_type
        action = np.array(action, dtype).reshape(shape or ())[()]
        if shape and math.isnan(action.sum()):  # The environment may be a real machine.
            raise TrainingError(f"the policy chose the action {action}; lower --lr, or scale the rewards down.")
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, reward = self.flatten(obs), float(np.asarray(reward).item())
        self.episode_return += reward
        self.episode_length += 1
        if not math.isfinite(reward + obs.sum()):
            what = "observation" if math.isfinite(reward) else "reward"
            raise TrainingError(f"the environment's {what} is not finite on step {self.episode_length}; mend it.")
        return obs, reward, bool(terminated), bool(truncated), info


def make_env(env_id: Any, **options: Any) -> FlatEnv:
    if isinstance(env_id, str) and ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that module:Name-v0 finds the user's module wherever this script lies.
    name = getattr(env_id, "id", env_id)
    try:
        env = gym.make(env_id, disable_env_checker=True, **options)
        first = env.reset(seed=0)
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"cannot make {name}: {error} Check --env-id, and that its package is installed.") from error
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise UsageError(f"cannot start {name}: {error!r} in {where.filename}:{where.lineno}; mend that.") from error
    require(isinstance(first, tuple) and len(first) == 2, f"{name} must follow Gymnasium's API: reset gives obs, info.")
    space, wanted = env.action_space, " or ".join(kind.__name__ for kind in ACTION_SPACES)
    problem = f"the environment has {type(space).__name__} actions and {ALGORITHM} needs {wanted}"
    require(isinstance(space, ACTION_SPACES), f"{problem}; choose another --env-id or another script.")
    truncates = isinstance(space, gym.spaces.Box) and space.dtype.kind != "f"
    require(not truncates, f"{name} has a Box of integers for actions; make it floats, Discrete or MultiDiscrete.")
    flat = FlatEnv(env)
    flat.flatten(first[0])  # An observation that does not match its space fails here, before any file is written.
    return flat


def snapshot(policy: nn.Module) -> nn.Module:
    """A frozen copy on the CPU, for evaluation and export."""
    return copy.deepcopy(policy).cpu().eval().requires_grad_(False)


def evaluate(
    policy: Callable[[Tensor], Tensor], env: Any, episodes: int, reference_returns: Sequence[float] = ()
) -> dict[str, float]:
    """Play the same seeded episodes every time, leaving training's random numbers untouched."""
    limit = env.time_limit or 10_000
    returns, lengths = [], []
    with torch.inference_mode(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for episode in range(episodes):
            obs, _ = env.reset(seed=1_000_000 + episode)
            terminated = truncated = False
            while not (terminated or truncated) and env.episode_length < limit:
                obs, _, terminated, truncated, _ = env.step(policy(torch.from_numpy(obs)[None])[0].numpy())
            returns.append(env.episode_return)
            lengths.append(env.episode_length)
    if not env.time_limit and max(lengths) >= limit:
        warn(f"the environment has no time limit, so evaluation stops each episode after {limit:,} steps.")
    result = {"eval_return": np.mean(returns), "eval_return_std": np.std(returns), "eval_length": np.mean(lengths)}
    if reference_returns:
        worst, expert = reference_returns
        result["eval_score"] = 100 * (result["eval_return"] - worst) / (expert - worst)
    return {name: float(value) for name, value in result.items()}


# Data

KEYS = {  # Each role's usual names; the first one present is used.
    "obs": ("observations", "states", "obs", "observation", "state"),
    "action": ("actions", "action", "act"),
    "reward": ("rewards", "reward", "rew"),
    "next_obs": ("next_observations", "next_states", "next_obs", "obs_next", "next_observation", "next_state"),
    "terminated": ("terminations", "terminated", "terminateds"),
    "truncated": ("truncations", "truncated", "truncateds", "timeouts", "timeout"),
    "done": ("terminals", "terminal", "dones", "done"),  # May or may not include time limits.
    "end": ("episode_terminals", "dones_float", "dones", "done"),  # The last two where `terminals` stands beside them.
    "start": ("episode_starts",),
    "bootstrap": ("masks", "not_done"),
}
EXTRA_KEYS = ("state_mean", "state_std", "discrete_action")
CONVERT = "For other formats, run in a PlainRL clone: python -m tools.convert {} data.npz"


@dataclass
class Dataset:
    """Transitions in the user's units: float32 [rows, ...], with boolean flags."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    returns: np.ndarray | None  # One per episode; None when the rows are shuffled.
    obs_parts: list[dict[str, Any]]
    discrete: bool  # Whether the file or its environment says that actions are ids.
    statistics: np.ndarray | None = None  # The file's [state_mean, state_std].
    action_space: gym.Space | None = None
    reference_returns: Sequence[float] = ()  # Those of a random and an expert policy.

    def facts(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        columns = self.obs, self.action, self.reward, self.next_obs, self.terminated, self.truncated
        for array in *columns, self.statistics:
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        episodes = None if self.returns is None else len(self.returns)
        return {"transitions": len(self.obs), "episodes": episodes, "data_checksum": digest.hexdigest()[:16]}


def load_data(args: Args) -> tuple[Dataset, FlatEnv | None]:
    env = make_env(args.env_id) if args.env_id else None
    recorded = None
    if args.dataset is None:
        assert env is not None
        say(f"No --dataset: collecting 100,000 steps of a random policy in {args.env_id}.")
        arrays = collect_random(env, 100_000, args.seed)
    elif Path(args.dataset).is_file():
        arrays = read_file(Path(args.dataset))
    else:
        arrays, recorded = read_minari(args.dataset)
        env = env or recorded_env(recorded)
    parts = env.spaces.obs_parts if env else space_parts(recorded.observation_space) if recorded else None
    limit = args.time_limit or (env.time_limit if env else None)
    data = build_dataset(arrays, parts, limit, args.episode_ends)
    if source := env or recorded:
        data.action_space, data.discrete = source.action_space, not isinstance(source.action_space, gym.spaces.Box)
        found, wanted = data.action.shape[1], len(action_limits(source.action_space)[0])
        require(found == wanted, f"the data has {found} action values and the environment {wanted}; check --env-id.")
    if recorded and "ref_max_score" in (metadata := recorded.storage.metadata) and not args.env_id:
        data.reference_returns = (metadata["ref_min_score"], metadata["ref_max_score"])
    return data, env


def collect_random(env: FlatEnv, steps: int, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    low, high = np.array([env.spaces.low, env.spaces.high])
    require(np.isfinite(high - low).all(), "random actions need finite action bounds; give a --dataset.")
    check_memory(16 * steps * env.spaces.obs_dim, "cpu", "the random data", "give a smaller --dataset")
    if env.spaces.discrete:
        actions = rng.integers(low, high + 1, (steps, len(low)))
    else:  # Uniform actions average out; these often sit at the bounds, and so explore further.
        actions = rng.normal((low + high) / 2, (high - low) / 2, (steps, len(low))).clip(low, high)
    rows = []
    obs, _ = env.reset(seed=seed)
    for action in tqdm(actions, leave=False, disable=None):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def read_file(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an NPZ or HDF5 file that have a known name. Their sizes are checked first; nothing is unpickled."""
    convert = CONVERT.format(shlex.quote(str(path)))
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb"))
            magic = stream.read(4)
            headers: dict[str, tuple[Any, np.dtype]] = {}
            if magic.startswith(b"PK"):
                file = stack.enter_context(np.load(path, allow_pickle=False))
                headers = {name: npy_header(file.zip, name) for name in file if f"{name}.npy" in file.zip.namelist()}
            else:
                require(magic == b"\x89HDF", f"{path} is {'neither NPZ nor HDF5' if magic else 'empty'}. {convert}")
                file = stack.enter_context(optional_package("h5py", "h5py").File(path))
                items = leaves({name: file.get(name) for name in file}, "").items()
                headers = {name[1:]: (item.shape, item.dtype) for name, item in items if hasattr(item, "dtype")}
            roots = sorted({name.split("/")[0] for name in headers})
            chosen = {role: next((name for name in names if name in roots), None) for role, names in KEYS.items()}
            lookalike = {"traj_lengths", "valids"} & set(roots)  # DPPO and OGBench mean other things by these names.
            if lookalike or not (chosen["obs"] and chosen["action"] and chosen["reward"]):
                found = ", ".join(roots[:20]) + (", ..." if len(roots) > 20 else "")
                wanted = "observations (or states), actions, rewards and end flags such as terminals and timeouts"
                raise UsageError(f"{path} holds {found or 'no arrays'}; wanted are {wanted}, in raw units. {convert}")
            headers = {name: h for name, h in headers.items() if name.split("/")[0] in (*chosen.values(), *EXTRA_KEYS)}
            if unused := [name for name in roots if name not in (*chosen.values(), *EXTRA_KEYS, "version")]:
                say(f"Not using these arrays: {', '.join(unused)}")
            for name, (_, dtype) in headers.items():
                require(dtype.kind in "biuf", f"{name} in {path} holds {dtype} values; save it as an array of numbers.")
            size = sum(math.prod(shape) * max(8, dtype.itemsize) for shape, dtype in headers.values())
            check_memory(size, "cpu", f"loading {path}", "train on a part of it")
            arrays = {name: as_float32(name, file[name][()]) for name in headers}
            if {"discrete_action", "episode_terminals"} <= set(roots) and "version" not in roots:
                say("This looks like d3rlpy 1.0 or older: taking each step's reward and terminal from the next row.")
                arrays["rewards_lag"] = np.array(True)
            return arrays
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in as many ways as there are decoders.
        raise UsageError(f"cannot read {path} ({error}); if it is cut off or damaged, copy it again.") from error


def npy_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(f"{name}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
    return shape, dtype


def as_float32(name: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.asarray(array, dtype=np.float32, order="C")
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise UsageError(f"{name} is NaN, infinite or too large for float32 in row {row}; mend or remove that row.")
    return array


def read_minari(source: str) -> tuple[dict[str, np.ndarray], Any]:
    """A local Minari dataset, by id or folder, as flat arrays; and the dataset itself."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    folders = [Path(source, "data"), Path(source), root / source / "data"]
    folder = next((folder for folder in folders if (folder / "metadata.json").is_file()), None)
    if folder is None:
        remedy = f"check the path, or for a Minari id run: minari download {shlex.quote(source)}"
        if Path(source).is_dir():
            remedy = f"name a file in it. {CONVERT.format(shlex.quote(source))}"
        raise UsageError(f"'{source}' is not a file or a Minari dataset; {remedy}")
    minari = optional_package("minari", "'minari[hdf5,arrow]' pillow")
    try:
        metadata = json.loads((folder / "metadata.json").read_text())
        # Without recorded spaces, Minari would run the code that the metadata names in order to find them.
        require({"observation_space", "action_space"} <= set(metadata), f"{source} records no spaces; save it again.")
        dataset = minari.MinariDataset(folder)
        flat_actions = isinstance(dataset.action_space, gym.spaces.Box | gym.spaces.Discrete)
        require(flat_actions, f"{source} has {type(dataset.action_space).__name__} actions; use Box or Discrete ones.")
        size = 24 * dataset.total_steps * gym.spaces.flatdim(dataset.observation_space)
        check_memory(size, "cpu", f"loading {source}", "train on a part of it")
        columns: dict[str, list[np.ndarray]] = {}
        for episode in dataset.iterate_episodes():
            cut = episode.truncations.copy()
            cut[-1:] |= ~episode.terminations[-1:]
            row = {"action": episode.actions, "reward": episode.rewards}
            row |= {"terminated": episode.terminations, "truncated": cut}
            for key, obs in leaves(episode.observations).items():  # An episode of T steps has T + 1 observations.
                row |= {key: obs[:-1], f"next_{key}": obs[1:]}
            for key, values in row.items():
                columns.setdefault(key, []).append(values)
        require(columns, f"{source} holds no episodes; record some first.")
        return {key: as_float32(key, np.concatenate(values)) for key, values in columns.items()}, dataset
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(f"cannot read {source} ({error}); run: pip install 'minari[hdf5,arrow]' pillow") from error
    except Exception as error:
        raise UsageError(f"cannot read {source} ({error!r}); if it is damaged, download it again.") from error


def recorded_env(dataset: Any) -> FlatEnv | None:
    """The environment that a Minari dataset names, provided that it names only environment and wrapper classes."""
    recorded = dataset.storage.metadata.get("eval_env_spec") or dataset.storage.metadata.get("env_spec")
    if not recorded:
        return None
    try:
        spec = gym.envs.registration.EnvSpec.from_json(recorded)
        for entry_point in spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers):
            creator: Any = gym.envs.registration.load_env_creator(str(entry_point))
            require(isinstance(creator, type) and issubclass(creator, gym.Env), f"{entry_point} is no environment")
        return make_env(spec)
    except Exception as error:
        warn(f"cannot make the dataset's environment ({error}); training without it. Install it, or give --env-id.")
        return None


def build_dataset(
    arrays: dict[str, np.ndarray], parts: list[dict[str, Any]] | None, time_limit: int | None, episode_ends: str
) -> Dataset:
    """Check arrays named as in KEYS, make transitions of them, and print what they hold. Empties `arrays`."""
    columns: dict[str, dict[str, np.ndarray]] = {}  # By role; the members of a Dict observation share one.
    for role, names in KEYS.items():
        name = next((name for name in names for key in arrays if key.split("/")[0] == name), None)
        if name:
            columns[role] = {key: as_float32(key, arrays.pop(key)) for key in list(arrays) if key.split("/")[0] == name}
    first_key, rows = next((key, len(np.atleast_1d(array))) for key, array in columns["obs"].items())
    require(rows, f"{first_key} has 0 rows; record some steps first.")
    for role, key, array in [(kind, *item) for kind, members in columns.items() for item in members.items()]:
        problem = f"{key} has shape {array.shape} and {first_key} {rows} rows"
        require(array.shape[:1] == (rows,) and array.size > 0, f"{problem}; give each array one row per step.")
        require("obs" in role or "/" not in key, f"{key} is part of a group; save one array instead.")
        if role not in ("obs", "next_obs", "action"):
            require(array.size == rows, f"{key} has shape {array.shape}; give it one number per row.")
            odd = (array != 0) & (array != 1) & (role != "reward")
            require(not odd.any(), f"{key} is neither 0 nor 1 in row {odd.argmax()}; save it as true or false.")

    def join(role: str) -> np.ndarray:
        nonlocal parts
        members = {re.sub("^[^/]*", "obs", key): array for key, array in columns.pop(role).items()}
        own = [{"key": key, "size": members[key][0].size, "one_hot_start": None} for key in sorted(members)]
        parts = parts or own
        flat_already = [(part["key"], part["size"]) for part in own] == [("obs", sum(part["size"] for part in parts))]
        if flat_already and len(parts) > 1 and role == "obs":
            warn(f"assuming that the flat observations are in the order {', '.join(part['key'] for part in parts)}.")
        return flatten_obs(members, own if flat_already else parts, rows)

    obs, next_obs = join("obs"), join("next_obs") if "next_obs" in columns else None
    flat = {role: array.reshape(rows, -1) for role, members in columns.items() for array in members.values()}
    action, reward = flat.pop("action"), flat.pop("reward")[:, 0]
    flags = {role: array[:, 0] == 1 for role, array in flat.items()}
    terminated, end, ordered = find_ends(flags, obs, next_obs, time_limit, episode_ends)
    returns = np.add.reduceat(reward, episode_starts(end), dtype=float) if ordered else None

    if next_obs is None:  # The following row holds it, except after a cut. After a terminal it is never used.
        keep = np.flatnonzero(terminated | ~end)
        if "rewards_lag" in arrays:
            keep, reward, terminated = np.flatnonzero(~end), np.roll(reward, -1), np.roll(terminated, -1)
        require(len(keep), "no row has a successor, so there are no transitions; add next_observations.")
        next_obs = obs[np.where(end[keep], keep, keep + 1)]
        obs, action, reward, terminated = obs[keep], action[keep], reward[keep], terminated[keep]
        end = end[keep] | (np.diff(keep, append=rows + 1) > 1)
    discrete = bool(np.any(arrays.get("discrete_action", False)))
    data = Dataset(obs, action, reward, next_obs, terminated, end & ~terminated, returns, parts or [], discrete)
    if "state_mean" in arrays or "state_std" in arrays:
        given = [arrays.get(key, np.empty(0)).ravel() for key in ("state_mean", "state_std")]
        valid = all(len(values) in (1, obs.shape[1]) for values in given) and (given[1] >= 0).all()
        require(valid, f"state_mean and state_std (0 or more) each need {obs.shape[1]} values; mend or remove both.")
        data.statistics = np.stack([np.broadcast_to(values, obs.shape[1]) for values in given])

    episodes, mean = ("unknown", "unknown") if returns is None else (f"{len(returns):,}", f"{returns.mean():,.1f}")
    say(
        f"Data: {len(obs):,} transitions, {episodes} episodes, {terminated.sum():,} terminals, "
        f"{data.truncated.sum():,} cut-offs, {rows - len(obs):,} dropped rows, mean return {mean}"
    )
    return data


def episode_starts(end: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, end[:-1]))


def read_flags(flags: dict[str, np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a file presents as terminals, and those that it presents as ending an episode for any reason."""
    never = np.zeros(rows, dtype=bool)
    done, truncated = flags.get("done", never), flags.get("truncated", never)
    end = flags.get("end", done | truncated | np.roll(flags.get("start", never), -1))
    if "terminated" in flags:
        return flags["terminated"], end | flags["terminated"]
    terminated = end & ~truncated
    if "bootstrap" in flags:
        terminated = ~flags["bootstrap"]
    elif "done" in flags:
        terminated = done & end  # d3rlpy 1.x also sets `terminals` one row early.
    if truncated.any() and terminated[truncated].all():
        say("Every time-out is also flagged done: assuming that those are cut-offs (--episode-ends overrules this).")
        terminated = terminated & ~truncated
    return terminated, end | terminated


def find_ends(
    flags: dict[str, np.ndarray], obs: np.ndarray, next_obs: np.ndarray | None, limit: int | None, episode_ends: str
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Which rows are true terminals, which end an episode for any reason, and whether the rows are in time order."""
    terminated, end = read_flags(flags, len(obs))
    marks_cuts = {"terminated", "truncated"} <= set(flags) or (end & ~terminated).any()

    # Ends that no flag marks: a jump between one row's next observation and the following row, or else the time limit.
    if next_obs is not None:
        blocks = (slice(row, row + 100_000) for row in range(0, len(obs), 100_000))
        jump = np.concatenate([(np.abs(obs[1:][rows] - next_obs[:-1][rows]) > 1e-6).any(1) for rows in blocks])
        if jump[~end[:-1]].sum() > (~end[:-1]).sum() / 2:
            say("The rows are shuffled: episode returns are left out, and no time limit can be applied.")
            return terminated if episode_ends == "auto" else end & (episode_ends == "terminal"), end, False
        if len(cuts := np.flatnonzero((end & ~terminated)[:-1])) > 1 and not jump[cuts].any():
            warn("each cut-off leads to the next episode's start. If there was a reset, log the observation before it.")
        end[:-1] |= jump
    starts = episode_starts(end)
    age = np.arange(1, len(obs) + 1) - np.repeat(starts, np.diff(starts, append=len(obs)))
    if limit is None and end.any() and not {"done", "terminated", "bootstrap"} & set(flags):
        limit = int(age.max())  # The file marks no terminals at all, so its longest episodes were most likely cut.
    at_limit = age % limit == 0 if limit and not marks_cuts else np.zeros_like(end)
    if next_obs is None:
        end |= at_limit

    # Which of the ends are terminals.
    if episode_ends != "auto":
        terminated = end & (episode_ends == "terminal")
    else:
        remedy = "--episode-ends" if marks_cuts else "--time-limit or --episode-ends"
        if not marks_cuts:
            assumed = f"ends after {limit:,} steps are cut-offs, and other" if limit else "all"
            assumed = f"{assumed} flagged ends are terminals" if terminated.any() else "there are no terminals"
            say(f"Found no marked time limits: assuming that {assumed} ({remedy} overrules this).")
        terminated = terminated & ~at_limit
        if (longest := age.max()) > 1 and (age[terminated] == longest).sum() >= max(2, len(starts) / 10):
            warn(f"terminals come at a fixed interval of {longest:,} steps. If that is a time limit, use {remedy}.")
    end[-1] = True
    return terminated, end, True


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, act_dim]
    reward: Tensor  # [batch]
    next_obs: Tensor  # [batch, obs_dim]
    terminated: Tensor  # [batch], 1.0 or 0.0


def to_device(data: Dataset, device: str, reward_scale: float, reward_shift: float) -> Batch:
    reward = as_float32("the scaled reward", data.reward * np.float64(reward_scale) + reward_shift)
    arrays = data.obs, data.action, reward, data.next_obs, data.terminated.astype(np.float32)
    check_memory(sum(array.nbytes for array in arrays), device, "the dataset", "use --device cpu, or a part of it")
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


def split_rows(data: Dataset, device: str, hold_out: bool) -> tuple[Tensor, Tensor]:
    """Rows to train on, and up to 2,048 to check on. Holding out keeps 5% of the episodes from training."""
    rng, rows = np.random.default_rng(0), np.arange(len(data.obs))
    train = check = rows
    if hold_out and len(rows) < 20:
        warn("too few transitions to hold any out: the held-out errors are measured on the training data.")
    elif hold_out:
        end = data.terminated | data.truncated
        group = np.cumsum(end) - end if data.returns is not None and end.sum() >= 20 else rows
        held = np.isin(group, rng.choice(group[-1] + 1, (group[-1] + 1) // 20, replace=False))
        train, check = rows[~held], rows[held]
        say(f"No environment: holding out {len(check):,} transitions to measure errors on.")
    check = rng.choice(check, min(len(check), 2048), replace=False)
    return torch.from_numpy(train).to(device), torch.from_numpy(check).to(device)


def sample_rows(rows: Tensor, count: int) -> Tensor:
    return rows.index_select(0, torch.randint(len(rows), (count,), device=rows.device))


def take(table: Any, rows: Tensor) -> Any:
    """Some rows of a named tuple of tensors."""
    return table._make(column.index_select(0, rows) for column in table)


def print_actions(action: Tensor, spaces: Spaces) -> None:
    action = action.reshape(-1, spaces.act_dim)
    for index, (values, low, high) in enumerate(zip(action.T, spaces.low, spaces.high, strict=True)):
        say(f"Action {index}: {values.min():.4g} to {values.max():.4g} on logged data; limits {low:.4g} to {high:.4g}")


# The run folder

FORMAT_VERSION = 1
MAY_CHANGE_ON_RESUME = re.compile(
    r"steps|resume|run_dir|device|threads|compile|workers|script|versions|track|(log|save|eval|wandb)_.*"
)


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that it appears whole or not at all, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    with atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format_version"]
    except Exception as error:
        raise UsageError(f"{path} is damaged or not a checkpoint; move it away to use the one before.") from error
    require(version <= FORMAT_VERSION, f"{path} has format version {version}; open it with a newer PlainRL.")
    return checkpoint


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "args.json").read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def choose_folder(args: Args, settings: dict[str, Any]) -> Path:
    """The folder of a new run, or of the one to resume if its settings agree. Writes nothing."""

    def changed(folder: Path, *ignored: str) -> list[str]:
        saved = read_settings(folder)
        fixed = [name for name in settings | saved if name not in ignored and not MAY_CHANGE_ON_RESUME.fullmatch(name)]
        return [name for name in fixed if saved.get(name) != settings.get(name)]

    if not args.resume:
        task = re.sub(r"[^\w.-]+", "-", args.env_id or Path(settings.get("dataset") or "data").stem)
        name = f"{ALGORITHM}_{task}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        folder = Path(args.run_dir or Path("runs", name))
        files = "args.json", "summary.json", "training_log.csv", "checkpoints", "policy.pt2", "policy_best.pt2"
        taken = any((folder / file).exists() for file in files)
        require(not taken, f"{folder} already holds a run; add --resume, or choose another --run-dir.")
        return folder
    if args.run_dir:
        folder = Path(args.run_dir)
    else:
        same = [file for file in Path("runs").glob("*/args.json") if not changed(file.parent, "data_checksum")]
        require(same, "no run under runs/ has these arguments; name one with --run-dir, or drop --resume.")
        folder = max(same, key=lambda file: file.stat().st_mtime_ns).parent
    saved = read_settings(folder)
    require(saved, f"{folder} holds no run to resume; check --run-dir, or drop --resume.")
    for name in changed(folder, "dataset"):  # The data may move, as long as it is the same data.
        what = {"data_checksum": "the checksum of the --dataset", "algorithm": "the script"}.get(name, flag(name))
        raise UsageError(f"{what} was {saved.get(name)}, not {settings.get(name)}; restore it, or start a new run.")
    require(args.steps >= saved["steps"], f"--steps was {saved['steps']}; give at least that many to resume.")
    return folder


@contextmanager
def start_tracking(folder: Path, settings: dict[str, Any]) -> Iterator[Any]:
    """With --track, a Weights & Biases run. Its id is kept in the settings, so that resuming goes on with it."""
    settings["wandb_id"] = read_settings(folder).get("wandb_id")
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


class Run:
    """Owns the run folder: the step count, logs, checkpoints and exported policies. Writes nothing before steps()."""

    def __init__(self, args: Args, agent: Agent, facts: dict[str, Any]) -> None:
        self.args, self.agent, self.facts = args, agent, facts
        versions = {"python": platform.python_version(), "torch": torch.__version__, "gymnasium": gym.__version__}
        settings = {"algorithm": ALGORITHM, **asdict(args), "data_checksum": facts.get("data_checksum")}
        settings |= {"script": Path(globals().get("__file__", "")).name, "versions": versions}
        self.settings = json.loads(json.dumps(settings, default=str))
        self.folder = choose_folder(args, self.settings)
        self.step = self.previous_step = self.signal = 0
        self.last_step = args.steps
        self.rows: list[dict[str, float]] = []
        self.best_return, self.best_policy, self.best_is_saved = -math.inf, snapshot(agent.policy), False
        self.checkpoint: dict[str, Any] = {}
        self.cleanup = ExitStack()
        if saved := [path for path in self.folder.glob("checkpoints/step_*.pt") if path.stem[5:].isdigit()]:
            self.restore(load_checkpoint(max(saved, key=lambda path: int(path.stem[5:]))))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        same_spaces = checkpoint["spaces"] == asdict(self.agent.spaces)
        require(same_spaces, "the observations or the action bounds have changed; restore them, or start a new run.")
        self.checkpoint, self.step, self.rows = checkpoint, checkpoint["step"], json.loads(checkpoint["log"])
        self.agent.load_state_dict(checkpoint["agent"])
        self.best_return = checkpoint["best_return"]
        self.best_policy.load_state_dict(checkpoint["best_policy"])
        torch.set_rng_state(checkpoint["rng"])
        if checkpoint["cuda_rng"] is not None and self.args.device != "cpu":
            torch.cuda.set_rng_state(checkpoint["cuda_rng"], self.args.device)
        if self.step == self.last_step:  # No evaluation is left, so the score stays that of the old flags.
            self.settings |= {name: value for name, value in checkpoint["settings"].items() if name.startswith("eval_")}
        for name in "device", "threads", "compile", "versions":
            if checkpoint["settings"][name] != self.settings[name]:
                warn(f"{name} was {checkpoint['settings'][name]}: the run goes on, but no longer bit for bit.")

    def __enter__(self) -> Run:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self.cleanup.callback(signal.signal, number, signal.signal(number, self.request_stop))
        return self

    def request_stop(self, number: int, _: object) -> None:
        if self.signal and number == signal.SIGINT:  # A second Ctrl-C does not wait for the step to finish.
            raise Interrupted(number, self.folder)
        self.signal = self.signal or number

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.cleanup.__exit__(kind, error, trace)
        if self.signal and isinstance(error, Exception):  # Ctrl-C also reaches child processes, such as the compiler.
            raise Interrupted(self.signal, self.folder) from error

    def steps(self, stride: int = 1) -> Iterator[int]:
        """Count the steps that are left. After each, write its log row, and stop if a signal came."""
        self.tracker = self.cleanup.enter_context(start_tracking(self.folder, self.settings))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_file(self.folder / "args.json", json.dumps(self.settings, indent=2))
            (self.folder / "checkpoints").mkdir(exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder} ({error.strerror}); choose another --run-dir.") from error
        verb = "Resuming" if self.args.resume else "Starting"
        say(f"{verb} {self.folder} at step {self.step:,} on {self.args.device}")
        # The checkpoint holds the log up to its step, so writing that afresh leaves no step repeated or missing.
        for stale in self.folder.glob("events.out.tfevents.*.plainrl"):
            stale.unlink()
        self.board = self.cleanup.enter_context(SummaryWriter(self.folder, filename_suffix=".plainrl"))
        self.columns: list[str] = []
        self.started = time.time() - self.latest().get("seconds", 0.0)
        self.write_rows(self.rows)
        self.lap = self.step, time.time()
        self.bar = self.cleanup.enter_context(tqdm(total=self.last_step, initial=self.step, unit="step", disable=None))
        while self.step < self.last_step:
            self.previous_step, self.step = self.step, min(self.step + stride, self.last_step)
            yield self.step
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

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Add metrics to this step's row."""
        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise TrainingError(f"{name} is {value} at step {self.step:,}; lower --lr, or scale the rewards down.")
        if not self.rows or self.rows[-1]["step"] != self.step:
            rate = (self.step - self.lap[0]) / max(time.time() - self.lap[1], 1e-9)
            self.rows.append({"step": self.step, **values, "steps_per_second": rate})
        self.rows[-1] |= values | {"seconds": time.time() - self.started}
        if values.get("eval_return", -math.inf) > self.best_return:
            self.best_return, self.best_is_saved = values["eval_return"], False
            self.best_policy = snapshot(self.agent.policy)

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
            for name in row.keys() - {"step"}:
                self.board.add_scalar(name, row[name], row["step"], walltime=self.started + row["seconds"])
            if self.tracker and row["step"] >= self.tracker.step:  # It keeps what it got before a resume.
                self.tracker.log(dict(row), step=row["step"], commit=True)
        self.board.flush()

    def show_progress(self, row: dict[str, float]) -> None:
        shown = ("eval_return", "episodic_return", "held_out_td_error", "held_out_action_error")
        latest = {name: value for old in self.rows[-100:] for name, value in old.items() if name in shown}
        scores = [f"{name} {value:.5g}" for name, value in latest.items()]
        self.bar.set_postfix_str(", ".join(scores))
        if self.bar.disable:
            rate = row["steps_per_second"]
            left = tqdm.format_interval((self.last_step - self.step) / rate)
            say(", ".join([f"step {self.step:,}/{self.last_step:,}", f"{rate:,.0f} steps/s", f"{left} left", *scores]))

    def save(self, **extra: object) -> None:
        state = self.agent.state_dict()
        if any(tensor.isnan().any() for tensor in state.values()):
            raise TrainingError(f"the weights are not finite at step {self.step:,}; lower --lr.")
        if self.best_return > -math.inf and not self.best_is_saved:
            self.export(self.best_policy, "policy_best.pt2")
            self.best_is_saved = True
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "settings": self.settings,
            "facts": self.facts,
            "spaces": asdict(self.agent.spaces),
            "agent": {name: tensor.cpu() for name, tensor in state.items()},
            "rng": torch.get_rng_state(),
            "cuda_rng": None if self.args.device == "cpu" else torch.cuda.get_rng_state(self.args.device),
            "best_return": self.best_return,
            "best_policy": self.best_policy.state_dict(),
            "log": json.dumps(self.rows),
        }
        torch.save(checkpoint | extra, content := io.BytesIO())
        write_file(self.folder / "checkpoints" / f"step_{self.step}.pt", content.getvalue())

    def export(self, policy: nn.Module, name: str) -> None:
        example = torch.zeros(2, *getattr(policy, "obs_shape", [self.agent.spaces.obs_dim]))  # A 1 would be baked in.
        with torch.random.fork_rng(devices=[]):
            program = torch.export.export(policy, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
        about = {"format_version": FORMAT_VERSION, "settings": self.settings, "spaces": asdict(self.agent.spaces)}
        torch.export.save(program, content := io.BytesIO(), extra_files={"policy.json": json.dumps(about)})
        write_file(self.folder / name, content.getvalue())

    def finish(self, obs: Tensor) -> dict[str, Any]:
        """Export the policy, check the file against the live policy on some observations, and write the summary."""
        live = snapshot(self.agent.policy)
        self.export(live, "policy.pt2")
        actions = []
        for policy in live, torch.export.load(self.folder / "policy.pt2").module():
            with torch.random.fork_rng(devices=[]):
                actions.append(policy(obs[:7].cpu()).double())
        if not torch.allclose(actions[0], actions[1], atol=1e-5):
            raise TrainingError("policy.pt2 does not give the live policy's actions; do not deploy it.")
        best = self.best_return if self.best_return > -math.inf else None
        summary = {"steps": self.step, "eval_return": None, "best_eval_return": best, **self.facts, **self.latest()}
        summary["observations"] = self.agent.spaces.obs_parts
        write_file(self.folder / "summary.json", json.dumps(summary, indent=2))
        say("policy.pt2 was reloaded and gives the live policy's actions.")
        if best is not None:
            score = f", normalised score {summary['eval_score']:.1f}" if "eval_score" in summary else ""
            episodes = self.settings["eval_episodes"]
            say(f"Return {summary['eval_return']:.2f} over {episodes} episodes{score}; best {best:.2f}")
        say(f"The policy, checkpoints, logs and summary are in {self.folder}")
        return summary


# The command line


def parse_args(cls: Any, description: str | None, aliases: Mapping[str, str]) -> Any:
    """Parse with tyro, accepting other names for some flags and turning its complaints into one line."""
    words = []
    for word in sys.argv[1:]:
        name, equals, value = word.partition("=")
        words.append(aliases.get(name.replace("_", "-"), name) + equals + value)
    if aliases:
        description = f"{description}\nAlso accepted: " + ", ".join(f"{old} for {new}" for old, new in aliases.items())
    with redirect_stderr(io.StringIO()) as complaint:
        try:
            return tyro.cli(cls, args=words, description=description)
        except SystemExit as stop:
            if not stop.code:
                raise
    raise UsageError(re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]|-{3,}|\B[+|]\B", " ", complaint.getvalue()))


def exit_with(code: int, message: str) -> None:
    print(" ".join(message.splitlines()), file=sys.stderr)
    sys.exit(code)


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turn each expected way of failing into one line and its exit code."""
    try:
        yield
    except UsageError as error:
        exit_with(2, "Error: " + " ".join(str(error).split()))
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


def main() -> None:
    with exit_codes():
        train(parse_args(Args, __doc__, ALIASES))


if __name__ == "__main__":
    main()
