# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm",
#     "filelock",
# ]
# ///
"""Implicit Q-learning (IQL): learn continuous control from logged data.

Q-learning on a fixed log goes wrong when it asks Q about actions that nobody took. IQL never
asks. V learns an upper expectile of Q over the logged actions, which stands in for the maximum,
and the policy imitates the logged actions, the better ones more.

Kostrikov, Nair and Levine, "Offline Reinforcement Learning with Implicit Q-Learning",
arXiv:2110.06169.

With u = min(Q1_target, Q2_target)(s, a) - V(s), the advantage of a logged action:

    (1) V minimises       |tau - [u < 0]| u^2
    (2) pi minimises      -min(exp(beta u), 100) log pi(a | s)
    (3) each Q minimises  (r + gamma (1 - terminated) V(s') - Q(s, a))^2

    python iql.py --tau 0.9
    python iql.py --dataset robot.npz --action-low -1.5 --action-high 1.5
"""

from __future__ import annotations

import argparse
import copy
import csv
import hashlib
import importlib.util
import io
import json
import logging
import math
import os
import random
import shlex
import signal
import sys
import threading
import time
import tomllib
import traceback
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.conf import arg

ALGORITHM = "iql"  # Names the runs. Give a changed copy a name of its own.


@dataclass
class Args:
    tau: float = 0.7  # Expectile: 0.5 values the logged behaviour, near 1 its best actions.
    beta: float = 3.0  # How sharply advantages weight the actions; 0 is behaviour cloning.
    gamma: Annotated[float, arg(aliases=["--discount"])] = 0.99  # Discount per step.
    lr: float = 1e-3  # Adam's learning rate. The policy's decays along a cosine.
    batch_size: int = 256  # Transitions per update.
    target_update_rate: float = 0.005  # How far the target critics move in each update.
    hidden_sizes: tuple[int, ...] = (256, 256)  # Widths of every network's hidden layers.
    dropout: float = 0.0  # Dropout in the policy; the paper uses 0.1 on small datasets.
    state_dependent_std: bool = False  # Let the policy's deviation depend on the observation.
    reward_scale: float | None = None  # Multiplies the rewards; by default 1 / their deviation.
    reward_shift: float | None = None  # Added after scaling. It makes the default scale 1.
    normalize_returns: bool = False  # Scale by 1000 / (best - worst return) instead.

    dataset: str | None = None  # An NPZ or HDF5 file. Without one, random steps are used.
    env_id: str | None = None  # The environment to evaluate in; Pendulum-v1 without a dataset.
    env_kwargs: JsonFlag = field(default_factory=dict)  # Its options, such as '{"g": 3.0}'.
    action_low: tuple[float, ...] = ()  # By default the environment's limits, else the log's.
    action_high: tuple[float, ...] = ()  # Likewise. Give one value, or one for each action.
    relative_to: tuple[str, ...] = ()  # Per action: the observation that it sets, or none.
    max_step: tuple[float, ...] = ()  # Limit of |target - position|; by default as logged.
    time_limit: int | None = None  # The logged episodes of this length were cut off, not ended.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # What all ends are, timeouts too.

    # Updates; 0 means 100,000, or 10,000 without a dataset.
    steps: Annotated[int, arg(aliases=["--num-iterations"])] = 0
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA where there is one.
    threads: int = 1  # CPU threads; more pay only on idle cores.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    precision: Literal["float32", "mixed"] = "float32"  # mixed: TF32 products on a GPU.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint in --run-dir.
    log_freq: int = 1_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 5_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 100  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.

    def __post_init__(self) -> None:
        check_range(self, 0, 1, "tau", "gamma", "target_update_rate", "dropout")
        check_range(self, 0, 1e12, "beta")
        check_range(self, 1e-12, 1e12, "lr", "reward_scale", "max_step")
        check_range(self, -1e12, 1e12, "reward_shift", "action_low", "action_high")
        check_range(self, 1, 1e6, "batch_size", "hidden_sizes", "eval_episodes", "threads")
        check_range(self, 0, 1e12, "steps", "time_limit")
        check_range(self, 0, 1e12, "seed", "log_freq", "save_freq", "eval_freq", "keep_checkpoints")


class Log(NamedTuple):
    """Logged transitions, one to a row."""

    obs: Tensor  # [rows, obs_dim]
    action: Tensor  # [rows, act_dim]
    reward: Tensor  # [rows]
    next_obs: Tensor  # [rows, obs_dim]
    terminated: Tensor  # [rows], 1.0 where the task ended. A time limit is not such an end.
    episode: Tensor  # [rows], counted from 0


def batches(log: Log, rows: Tensor, args: Args) -> Log:
    """The batch for these rows of the log."""
    return Log(*(column.index_select(0, rows) for column in log))


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain=math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, args: Args, dropout: float = 0.0) -> nn.Sequential:
    net = nn.Sequential()
    for width in args.hidden_sizes:
        net.extend([linear(inputs, width), nn.ReLU(), nn.Dropout(dropout)])
        inputs = width
    return net.append(linear(inputs, outputs))


class Critics(nn.Module):
    """Two Q networks. Taking the lower curbs the optimism that bootstrapping feeds on."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(spaces.obs_dim + spaces.act_dim, 1, args) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        pair = torch.cat([obs, action], dim=-1)
        return torch.stack([net(pair).squeeze(-1) for net in self.nets])  # [2, batch]


class Policy(nn.Module):
    """A raw observation in, an action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.standardize = Standardizer(spaces.obs_dim)
        self.bounds = ActionScale(spaces)
        if args.state_dependent_std:
            self.net = mlp(spaces.obs_dim, 2 * spaces.act_dim, args, args.dropout)
            self.log_std = None
        else:
            self.net = mlp(spaces.obs_dim, spaces.act_dim, args, args.dropout)
            self.log_std = nn.Parameter(torch.zeros(spaces.act_dim))

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, in [-1, 1], and the log deviation at a standardised observation."""
        mean = self.net(obs)
        log_std = self.log_std
        if log_std is None:
            mean, log_std = mean.chunk(2, dim=-1)
        return mean.tanh(), log_std.clamp(-5.0, 2.0)

    def forward(self, obs: Tensor) -> Tensor:
        mean, _ = self.gaussian(self.standardize(obs))
        return self.bounds.from_unit(mean, obs)


class Agent(nn.Module):
    """Everything that learns. A checkpoint holds its state_dict."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        self.value = mlp(spaces.obs_dim, 1, args)
        self.policy = Policy(args, spaces)
        self.critics = Critics(args, spaces)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.value_optimizer = Adam(self.value.parameters(), args.lr)
        self.policy_optimizer = Adam(self.policy.parameters(), args.lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.lr)

    def update(self, batch: Log) -> dict[str, Tensor]:
        """The log gets the mean of each tensor that this returns."""
        args = self.args
        obs = self.policy.standardize(batch.obs)
        next_obs = self.policy.standardize(batch.next_obs)
        action = self.policy.bounds.to_unit(batch.action, batch.obs)
        action = action.clamp(-1 + 1e-5, 1 - 1e-5)  # Within the reach of tanh.
        if args.beta == 0:  # Cloning: every weight would be 1, so Q and V are not needed.
            return {"policy_loss": self.imitate(obs, action, weight=1.0)}

        # (1) With tau above 0.5, a V below Q costs more than a V above it, so V rises towards
        # the best logged actions.
        with torch.no_grad():
            logged_q = self.target_critics(obs, action).amin(0)
        v = self.value(obs).squeeze(-1)
        asymmetry = torch.where(logged_q > v, args.tau, 1 - args.tau)
        v_loss = (asymmetry * (logged_q - v).square()).mean()
        self.value_optimizer.minimize(v_loss)

        # (2) The policy imitates each logged action, weighted by its advantage. The cap keeps
        # lucky actions in check.
        with torch.no_grad():
            advantage = logged_q - self.value(obs).squeeze(-1)
            weight = (args.beta * advantage).exp().clamp(max=100.0)
        policy_loss = self.imitate(obs, action, weight)

        # (3) Q bootstraps from the new V, so it needs no next action.
        with torch.no_grad():
            next_v = self.value(next_obs).squeeze(-1)
            target = batch.reward + args.gamma * (1 - batch.terminated) * next_v
        q = self.critics(obs, action)
        q_loss = (q - target).square().sum(0).mean()
        self.critic_optimizer.minimize(q_loss)

        soft_update(self.target_critics, self.critics, args.target_update_rate)
        losses = dict(v_loss=v_loss, q_loss=q_loss, policy_loss=policy_loss)
        values = dict(v_mean=v, q_mean=q[0], advantage_mean=advantage, exp_advantage_mean=weight)
        return losses | values

    def imitate(self, obs: Tensor, action: Tensor, weight: Tensor | float) -> Tensor:
        mean, log_std = self.policy.gaussian(obs)
        z = (action - mean) * (-log_std).exp()
        log_prob = -0.5 * z.square() - log_std - 0.5 * math.log(2 * math.pi)
        loss = -(weight * log_prob.sum(-1)).mean()
        self.policy_optimizer.minimize(loss)
        return loss

    # For using a trained agent. These take raw observations and actions.

    def state_value(self, obs: Tensor) -> Tensor:
        return self.value(self.policy.standardize(obs)).squeeze(-1)

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        action = self.policy.bounds.to_unit(action, obs)
        return self.critics(self.policy.standardize(obs), action).amin(0)

    def sample(self, obs: Tensor, min_std: float = 0.0) -> Tensor:
        mean, log_std = self.policy.gaussian(self.policy.standardize(obs))
        noise = log_std.exp().clamp(min=min_std) * torch.randn_like(mean)
        return self.policy.bounds.from_unit(mean + noise, obs)


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, rate: float | Tensor) -> None:
    """Move the target's weights a little towards the source's, so that it follows with a lag."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, rate)


def make_env(args: Args, env: Callable | None = None) -> gym.Env:
    """Add your wrappers here. The tools call this too, so they see the same environment.

    Leave out NormalizeObservation and NormalizeReward: the policy would not keep their statistics.
    """
    if env is None:
        env = partial(gym.make, str(args.env_id), disable_env_checker=True)
    return env(**args.env_kwargs)


def train(
    args: Args, data: Mapping | None = None, env: Callable | None = None, notes: dict | None = None
) -> dict:
    """Train, write the run folder and return its summary.

    `data` holds arrays by name, in place of --dataset. `env` makes an environment, in place of
    --env-id. `notes` is any JSON to keep with the run.
    """
    is_demo = data is None and args.dataset is None
    if is_demo and env is None:
        args = replace(args, env_id=args.env_id or "Pendulum-v1")
    if args.steps == 0:
        args = replace(args, steps=10_000 if is_demo else 100_000)
    args = set_up(args)

    eval_env = open_env(args, env) if env or args.env_id else None
    if is_demo and eval_env:
        data = random_steps(eval_env, args.seed)
    elif data is None:
        data = open_arrays(str(args.dataset))
    log = read_log(args, data)
    notes = notes_on(log, data) | (notes or {})
    if not log.reward.any():
        say("The data has no rewards, so this is cloning: --beta 0")
        args = replace(args, beta=0.0)
    if args.tau < 0.5:
        say(f"Warning: at --tau {args.tau} V follows the worst actions. See --target-update-rate.")

    agent = Agent(args, find_spaces(args, log, eval_env)).to(args.device)
    agent.policy.standardize.fit(log.obs)
    scale = find_reward_scale(args, log)
    reward = log.reward.double() * scale + (args.reward_shift or 0)
    log = log._replace(reward=reward.float())
    log = Log(*(column.to(args.device) for column in log))
    notes["reward_multiplier"] = scale
    steps = torch.tensor(args.steps, dtype=torch.float64, device=args.device)

    def learn() -> dict[str, Tensor]:
        optimizer = agent.policy_optimizer
        share = 0.5 * (1 + torch.cos(math.pi * (optimizer.count / steps)))  # From 1 down to 0.
        optimizer.lr.copy_(args.lr * share)
        rows = torch.randint(len(log.obs), (args.batch_size,), device=args.device)
        return agent.update(batches(log, rows, args))

    with Run(args, agent, eval_env, notes) as run:
        update = compiled(learn, run, static=[steps, *log])
        for step in run.steps():  # From the newest checkpoint on.
            metrics = update()
            if run.due(args.log_freq, args.eval_freq):
                run.log(step, metrics)
            if run.due(args.eval_freq):
                run.evaluate(step)
            if run.due(args.save_freq):
                run.save(step)
        return run.finish()


# ==================================================================================================
# The algorithm ends here. Below: the optimiser, units, data, evaluation, the run folder, main().
# ==================================================================================================


class UsageError(Exception):
    """The user's input is wrong. The message names the cause and the remedy."""


class TrainingError(Exception):
    """Training cannot go on. The last checkpoint is intact."""


class Interrupted(BaseException):
    """A signal stopped the run. The arguments are its number and the run folder."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_package(name: str) -> None:
    found = importlib.util.find_spec(name)  # A mere folder of that name has no origin.
    require(found and found.origin, f"{name} is not installed; run: pip install {name}")


def check_range(args: Args, low: float, high: float, *names: str) -> None:
    """Each of these settings, where it is given, must lie from low to high. NaN does not."""
    for name in names:
        flag = "--" + name.replace("_", "-")
        for value in np.ravel(getattr(args, name)):
            is_valid = value is None or low <= value <= high
            require(is_valid, f"{flag} is {value}; give a value from {low:g} to {high:g}.")


def say(message: str) -> None:
    with suppress(OSError):  # A closed terminal is no reason to lose the run.
        tqdm.write(message)
        sys.stdout.flush()


# The optimiser and compiling

CPU_OPTIONS = {  # Call the kernels from C++, and skip the compiler's checks and trial builds.
    "cpp_wrapper": True,
    "size_asserts": False,
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
}


def set_up(args: Args) -> Args:
    """Choose the device, and seed everything."""
    device = args.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if device not in ("cpu", "cuda"):
            torch.cuda.set_device(device)  # First of all, or GPU 0 is opened too.
        torch.ones(1, device=device).item()
    except Exception as error:
        raise UsageError(f"--device {device} does not work ({error}); use cpu.") from None
    torch.backends.cuda.matmul.allow_tf32 = args.precision == "mixed"
    torch.backends.cudnn.allow_tf32 = args.precision == "mixed"
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed % 2**32)
    random.seed(args.seed)
    return replace(args, device=device)


class Adam(nn.Module):
    """torch.optim.Adam's rule, written out because torch.compile splits its graph at each step."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__()
        self.weights = list(parameters)
        self.lr = nn.Buffer(torch.tensor(lr))  # Tensors, since a graph freezes Python numbers.
        self.count = nn.Buffer(torch.tensor(0))
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))

    def minimize(self, loss: Tensor) -> None:
        """Take one step down the loss's gradient, for these parameters alone. It fills no .grad."""
        grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        with torch.no_grad():
            self.count.add_(1)
            step_size = self.lr / (1 - (self.count * math.log(0.9)).exp())  # 1 - 0.9^count
            correction = (1 - (self.count * math.log(0.999)).exp()).rsqrt()
            for index, weight in enumerate(self.weights):
                mean = getattr(self, f"mean_{index}").lerp_(grads[index], 0.1)
                square = getattr(self, f"square_{index}").lerp_(grads[index].square(), 0.001)
                weight.sub_(step_size * mean / (square.sqrt() * correction + 1e-8))


def compiled(update: Callable, run: Run, static: Iterable[Tensor] = ()) -> Callable:
    """The losses, gradients and Adam's steps as one graph, which a GPU replays in one launch.

    `update` returns tensors by name. They stay on the device, since reading one makes the host
    wait. On a GPU, each call overwrites those that the last call returned.
    """
    args = run.args

    def detached(*inputs: object) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in update(*inputs).items()}

    if not args.compile:
        return detached
    say("The first update compiles, for up to a minute. --no-compile skips this.")
    torch.compiler.reset()  # An earlier run's graphs would count against the limit on graphs.
    torch._dynamo.config.trace_autograd_ops = True  # Lets Adam's gradient into the graph.
    logging.getLogger("torch._inductor.scheduler").disabled = True  # Noisy if g++ is missing.
    for tensor in static:
        torch._dynamo.mark_static_address(tensor)  # Or a CUDA graph copies it on each replay.
    options: dict = {"fallback_random": True}  # Draw the same numbers as eager mode.
    if args.device == "cpu":
        options |= CPU_OPTIONS
    else:
        options["triton.cudagraphs"] = True
    errors = torch._dynamo.exc
    graph = torch.compile(detached, fullgraph=True, dynamic=False, options=options)

    def replay(*inputs: object) -> dict[str, Tensor]:
        if args.compile:
            try:
                torch.compiler.cudagraph_mark_step_begin()
                return graph(*inputs)
            except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
                run.stop_if_signalled()  # Ctrl-C also kills the C++ compiler.
                say(f"Warning: cannot compile, so running eager: {str(error).splitlines()[0]}")
                args.compile = False
        return detached(*inputs)

    return replay


# Units. The networks see standardised observations, actions in [-1, 1] and rewards near 1.


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values. Each list has an entry for each action."""

    obs_dim: int
    low: list[float]  # The action's limits.
    high: list[float]
    stated: list[list[float]]  # The limits from the flags or the environment; else +-1e30.
    is_switch: list[bool]  # Whether the log has only two values, as for a gripper.
    relative_to: list[int]  # The observation that the action is a target for, or -1.
    slope: list[float]  # That observation times this is the position, in the action's units.
    learnt_low: list[float]  # The range that [-1, 1] spans.
    learnt_high: list[float]  # For a target, it is measured from the position.

    @property
    def act_dim(self) -> int:
        return len(self.low)


class Standardizer(nn.Module):
    """Centres and scales observations. One that never moved is ignored: its std is infinite."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def fit(self, obs: Tensor) -> None:
        std, mean = torch.std_mean(obs, dim=0, correction=0)
        moves = obs.amax(0) - obs.amin(0) > 2e-7 * mean.abs()  # By more than rounding.
        self.mean.copy_(mean)
        self.std.copy_(std.where(moves, math.inf))
        if not moves.all():
            say(f"Ignoring the observations that never move: {np.flatnonzero(~moves)}")

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std


class ActionScale(nn.Module):
    """Maps actions to [-1, 1] and back.

    A robot's target position lies very near its present one, so that a small error in the
    target is a large one in the motion. For such an action, [-1, 1] spans only the step.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.limits = nn.Buffer(torch.tensor([spaces.low, spaces.high]))
        self.stated = nn.Buffer(torch.tensor(spaces.stated))
        self.is_switch = nn.Buffer(torch.tensor(spaces.is_switch))
        self.columns = nn.Buffer(torch.tensor(spaces.relative_to))
        self.slope = nn.Buffer(torch.tensor(spaces.slope))
        self.low = nn.Buffer(torch.tensor(spaces.learnt_low))
        self.high = nn.Buffer(torch.tensor(spaces.learnt_high))
        self.center = nn.Buffer((self.high + self.low) / 2)
        self.radius = nn.Buffer((self.high - self.low) / 2)

    def position(self, obs: Tensor) -> Tensor:
        """It is 0 for an action that is no target."""
        return self.slope * obs[:, self.columns]

    def to_unit(self, action: Tensor, obs: Tensor) -> Tensor:
        middle = self.position(obs) + self.center
        return ((action - middle) / self.radius.clamp(min=1e-30)).clamp(-1.0, 1.0)

    def from_unit(self, unit: Tensor, obs: Tensor) -> Tensor:
        position = self.position(obs)
        lowest = position + self.low
        highest = position + self.high
        action = position + self.center + self.radius * unit
        action = action.clamp(*self.limits)
        action = action.clamp(lowest, highest)  # From outside the limits, return by ordinary steps.
        action = torch.where(self.is_switch, highest.where(unit > 0, lowest), action)
        return action.clamp(*self.stated)  # Stated limits hold even if that takes a larger step.


def find_spaces(args: Args, log: Log, env: gym.Env | None) -> Spaces:
    """Find each action's limits, whether it is a switch or a target, and the range to learn."""
    obs = log.obs.numpy()
    action = log.action.numpy()
    check_fit(args, log, env)
    stated = np.outer([-1e30, 1e30], np.ones(action.shape[1]))  # [2, act_dim]: low, then high.
    stated[0] = args.action_low or stated[0]
    stated[1] = args.action_high or stated[1]
    require((stated[0] <= stated[1]).all(), "keep --action-low below --action-high.")
    if env:
        stated = stated.clip(*box_limits(env))
    logged = np.array([action.min(0), action.max(0)])
    if np.isclose(action, action.clip(*stated)).mean(0).min() < 0.5:
        say(f"Warning: clipping most logged actions, which span {logged[0]} to {logged[1]}.")
    logged = logged.clip(*stated)
    limits = np.where(np.abs(stated) < 1e30, stated, logged)
    is_switch = ((action == action.min(0)) | (action == action.max(0))).all(0)
    learnt = np.where(is_switch, logged, limits)

    named = [-1 if word == "none" else int(word) for word in args.relative_to]
    columns = np.where(is_switch, -1, named or [find_position(obs, target) for target in action.T])
    require(columns.max() >= 0 or not args.max_step, "--max-step needs targets; add --relative-to.")
    max_step = np.resize(args.max_step, len(columns))
    slopes = np.zeros(len(columns))
    for index in np.flatnonzero(columns >= 0):
        position = obs[:, columns[index]]
        target = action[:, index]
        slopes[index], offset = fit_line(position, target)
        say(f"Action {index} is a target position for observation {columns[index]}.")
        reach = step_range(target - slopes[index] * position - offset, target)
        if args.max_step:
            reach = max_step[index] * np.array([-1, 1])
        learnt[:, index] = offset + reach

    say(f"Action limits: {limits[0]} to {limits[1]}")
    for index in np.flatnonzero(is_switch):
        say(f"Action {index} is a switch: the policy gives only the values that the log has.")
    return Spaces(
        obs_dim=obs.shape[1],
        low=limits[0].tolist(),
        high=limits[1].tolist(),
        stated=rounded_inwards(stated).tolist(),
        is_switch=is_switch.tolist(),
        relative_to=columns.tolist(),
        slope=slopes.tolist(),
        learnt_low=learnt[0].tolist(),
        learnt_high=learnt[1].tolist(),
    )


def check_fit(args: Args, log: Log, env: gym.Env | None) -> None:
    """The flags and the environment must have the log's numbers of observations and actions."""
    obs_dim = log.obs.shape[1]
    act_dim = log.action.shape[1]
    for given in (args.action_low, args.action_high, args.max_step, args.relative_to):
        require(len(given) in (0, 1, act_dim), f"give one value, or {act_dim}, not {given}.")
    is_for_each = len(args.relative_to) == act_dim or set(args.relative_to) <= {"none"}
    require(is_for_each, f"give --relative-to an index or none for each of the {act_dim} actions.")
    is_known = set(args.relative_to) <= {"none", *map(str, range(obs_dim))}
    require(is_known, f"give --relative-to indices below {obs_dim}, or none. {USE_THE_PACKAGE}.")
    if env:
        widths = (gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space))
        problem = f"the environment has {widths} observations and actions, unlike the log"
        require(widths == (obs_dim, act_dim), f"{problem}. {USE_THE_PACKAGE}.")


def box_limits(env: Any) -> np.ndarray:
    """[2, act_dim]: the lowest action, then the highest."""
    return np.array([env.action_space.low, env.action_space.high], float).reshape(2, -1)


def rounded_inwards(limits: np.ndarray) -> np.ndarray:
    """[low, high] in float32. The nearest float32 value may lie just beyond a limit."""
    nearest = limits.astype(np.float32)
    is_within = nearest == nearest.clip(*limits)
    return np.where(is_within, nearest, np.nextafter(nearest, nearest[::-1]))


def find_position(obs: np.ndarray, target: np.ndarray) -> int:
    """The best-correlated observation, if it explains two thirds of the target's spread; or -1."""
    rows = np.random.default_rng(0).integers(len(obs), size=2000)
    obs = obs[rows].astype(float)
    target = target[rows]
    covariance = (target - target.mean()) @ (obs - obs.mean(0))
    column = int(np.argmax(np.abs(covariance) / (obs.std(0) + 1e-30)))
    slope, offset = fit_line(obs[:, column], target)
    rest = np.abs(target - slope * obs[:, column] - offset).mean()
    is_explained = rest < np.abs(target - target.mean()).mean() / 3
    counts, _ = np.histogram(target, bins=5, range=tuple(np.quantile(target, [0.01, 0.99])))
    is_gripper = counts[1:4].sum() < 0.05 * len(target)  # Nearly always at one of its two ends.
    return column if is_explained and not is_gripper else -1


def fit_line(position: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    """The slope and offset from a position's units to its target's, such as ticks to radians."""
    covariance = np.cov(position, target)
    slope = covariance[0, 1] / (covariance[0, 0] + 1e-30)
    is_poor_fit = slope * covariance[0, 1] < 0.8 * covariance[1, 1]  # A joint may barely move.
    is_near = np.median(np.abs(target - position)) < 10 * target.std()
    if abs(slope - 1) < 0.2 or (is_poor_fit and is_near):  # The units are the same.
        slope = 1.0
    offset = np.median(target - slope * position)
    if slope == 1 and abs(offset) < target.std():  # And so is the zero.
        offset = 0.0
    return slope, offset


def step_range(step: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The range of target - position, without an angle's wrap-arounds and one-row glitches."""
    step = step[np.abs(step) <= max(0.75 * np.ptp(target), 4 * np.median(np.abs(step)))]
    size = np.abs(step)
    lasting = np.minimum(size, np.roll(size, 1))  # A rare move lasts two rows, a glitch one.
    usual = max(np.quantile(size, 0.99), np.sort(lasting)[-10:].min())
    return np.quantile(step[size <= 4 * usual], [0, 1])


def find_reward_scale(args: Args, log: Log) -> float:
    """Unless a flag says otherwise, 1 / the rewards' deviation, so that units do not matter."""
    scale = args.reward_scale or 1.0
    if args.normalize_returns:
        require_time_order(log, "drop --normalize-returns")
        spread = np.ptp(np.bincount(log.episode, weights=log.reward))
        require(spread > 0, "--normalize-returns needs episodes whose returns differ; drop it.")
        return scale * (1000 / float(spread))
    if args.reward_scale or args.reward_shift is not None:
        return scale
    reward = log.reward.double()
    # Constant or sparse rewards have almost no deviation, so the unit has a floor.
    floor = max(reward.mean().abs() / 5, reward.abs().max() / 100)
    unit = float(max(reward.std(correction=0), floor))
    return 1 / (unit or 1)


# Data. The script reads whole transitions, one to a row.

USE_THE_PACKAGE = "`plainrl iql` takes the same flags and reads more kinds of data"


def open_arrays(path: str) -> Mapping:
    require(os.path.isfile(path), f"there is no file {path}. {USE_THE_PACKAGE}.")
    if path.lower().endswith((".h5", ".hdf5")):
        require_package("h5py")
        with suppress(OSError):
            return importlib.import_module("h5py").File(path)
    require(zipfile.is_zipfile(path), f"{path} is no whole NPZ or HDF5 file. {USE_THE_PACKAGE}.")
    return np.load(path)


def read_array(data: Mapping, *names: str) -> np.ndarray:
    """The first of these arrays that the data has, as float32 [rows, width]."""
    present = [name for name in names if name in data]
    require(present, f"the data has no array called {' or '.join(names)}. {USE_THE_PACKAGE}.")
    name = present[0]
    try:
        array = np.ascontiguousarray(data[name], np.float32)
        rows = array.reshape(len(array), -1)
    except Exception as error:  # A damaged file fails in many ways.
        raise UsageError(f"cannot read {name} ({error}). {USE_THE_PACKAGE}.") from None
    require(array.ndim <= 2, f"{name} has the shape {array.shape}. {USE_THE_PACKAGE}.")
    is_finite = np.isfinite(rows).all(1)
    require(is_finite.all(), f"{name} is not finite in row {is_finite.argmin()}; fix that row.")
    return rows


def read_log(args: Args, data: Mapping) -> Log:
    require(not np.any(data.get("discrete_action")), "the actions are ids; use bcq_discrete.py.")
    obs = read_array(data, "observations", "states")
    terminated, ends = read_ends(args, data)
    next_obs = obs  # If every row is a terminal, it is never used.
    if not terminated.all():
        next_obs = read_array(data, "next_observations", "next_states")
    action = read_array(data, "actions")
    reward = read_array(data, "rewards").ravel()
    columns = (obs, action, reward, next_obs, terminated.astype(np.float32))
    fits = obs.shape == next_obs.shape and len(set(map(len, columns))) == 1
    require(fits, f"the arrays do not all have one row for each step. {USE_THE_PACKAGE}.")
    is_copy = np.array_equal(obs, next_obs) and (obs != obs[0]).any() and not terminated.all()
    require(not is_copy, "each next observation equals its observation; log a copy of the array.")
    is_written = any(column[-2:].any() for column in columns)
    require(is_written, f"the data ends in rows of zeros. {USE_THE_PACKAGE}.")
    say(f"Training on {len(obs):,} transitions, of which {terminated.sum():,} are terminals")
    episode = np.cumsum(ends) - ends
    return Log(*map(torch.from_numpy, (*columns, episode)))


def read_ends(args: Args, data: Mapping) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are terminals, and which are flagged as an episode's end of either kind.

    After a time limit there is a future, and after a terminal none. Mixing them up biases values.
    """
    terminated = read_array(data, "terminations", "terminals", "dones").ravel() > 0
    truncated = np.zeros_like(terminated)
    if "truncations" in data or "timeouts" in data:
        truncated = read_array(data, "truncations", "timeouts").ravel() > 0
    require(len(truncated) == len(terminated), "the two end flags differ in length; fix the log.")
    ends = terminated | truncated
    if args.episode_ends != "auto":
        return ends & (args.episode_ends == "terminal"), ends
    if "terminations" in data and "truncations" in data:  # Only these two leave no doubt.
        return terminated, ends

    lengths = np.diff(np.flatnonzero(ends), prepend=-1)
    longest = lengths.max(initial=0)
    is_shared = longest > 1 and (lengths == longest).sum() > 1  # That suggests a time limit.
    remedy = "Give their --time-limit, or --episode-ends terminal if they are not"
    if args.time_limit:
        is_in_doubt = longest > args.time_limit or (is_shared and longest == args.time_limit - 1)
        terminated[ends] &= lengths < args.time_limit
    elif truncated.any():
        is_in_doubt = (terminated & truncated).any()
        remedy = "Save the true terminals as terminations, and the time limits as truncations"
    else:
        is_in_doubt = is_shared
    problem = f"the longest episode has {longest} steps, and some terminals may be time limits"
    require(not is_in_doubt, f"{problem}. {remedy}. {USE_THE_PACKAGE}.")
    return terminated, ends


def require_time_order(log: Log, remedy: str) -> None:
    """Within an episode, each row must start where the one before it led."""
    rounding = 0.05 * log.obs[:: 1 + len(log.obs) // 1000].float().std(0, correction=0)
    problem = "the rows are not in time order, or an episode's end has no flag"
    goes_on = torch.nonzero(log.episode[1:] == log.episode[:-1]).flatten()
    for rows in goes_on.split(1024):
        follows = (log.next_obs[rows].float() - log.obs[rows + 1]).abs() <= rounding
        require(follows.all(), f"{problem}; {remedy}. {USE_THE_PACKAGE}.")


def notes_on(log: Log, data: Mapping) -> dict:
    """What the run folder keeps about the data. `plainrl convert` wrote the notes and names."""
    notes = json.loads(str(data.get("plainrl", "{}")))
    for name in {"obs_names", "action_names"} & set(data):
        notes[name] = np.asarray(data[name], str).tolist()
    digest = hashlib.sha256()
    for column in (log.obs, log.action, log.reward, log.terminated):
        digest.update(column.numpy().data)
    return notes | {"transitions": len(log.obs), "data_checksum": digest.hexdigest()[:16]}


def random_steps(env: gym.Env, seed: int, count: int = 100_000) -> dict[str, np.ndarray]:
    """A log to try the script on. Gaussian actions explore more than uniform ones."""
    low, high = box_limits(env)
    require((high - low < 1e30).all(), "random actions need finite limits; give a --dataset.")
    rng = np.random.default_rng(seed)
    actions = rng.normal((low + high) / 2, (high - low) / 2, (count, len(low))).clip(low, high)
    say(f"No --dataset: collecting {count:,} steps of a random policy.")
    rows = []
    obs, _ = env.reset(seed=seed)
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = next_obs
        if terminated or truncated:
            obs, _ = env.reset()
    names = ("states", "actions", "rewards", "next_states", "terminations", "truncations")
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(names, columns, strict=True))


# Environments and evaluation


def open_env(args: Args, env: Callable | None) -> gym.Env:
    """make_env's environment, with flat observations and actions."""
    sys.path.append(os.getcwd())  # For --env-id module:Name-v0.
    try:
        made = make_env(args, env)
        made.reset(seed=0)  # Some set their spaces only then.
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"cannot make the environment ({error}); check --env-id.") from None
    except (Exception, SystemExit) as error:
        remedy = "It must take the --env-kwargs, and its reset must take a seed"
        raise UsageError(f"the environment failed to start ({error!r}). {remedy}.") from error

    actions = made.action_space
    is_float = isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f"
    remedy = "make them a Box of floats in make_env. A single Discrete needs bcq_discrete.py"
    require(is_float, f"the actions are {actions}; {remedy}.")
    space = made.observation_space
    try:
        gym.spaces.flatdim(space)
    except (ValueError, NotImplementedError):
        raise UsageError(f"{space} has no fixed size; filter or pad it in make_env.") from None
    if args.dataset and isinstance(space, gym.spaces.Dict):
        require(list(space) == sorted(space), f"{list(space)} is not sorted. {USE_THE_PACKAGE}.")
    if not isinstance(space, gym.spaces.Box):  # Flattening casts, so leave a Box as it is.
        made = gym.wrappers.FlattenObservation(made)
    flat: Any = FlatEnv(made)
    flat.close = weakref.finalize(flat, made.close)  # It closes once, even if the run is refused.
    return flat


class FlatEnv(gym.ObservationWrapper):
    """Takes flat actions, and gives flat arrays and plain numbers. All must be finite."""

    def observation(self, obs: Any) -> np.ndarray:
        row = np.asarray(obs, np.float32).flatten()  # A copy: some environments reuse their array.
        require(math.isfinite(row.sum()), "an observation is not finite")
        return row

    def step(self, action: np.ndarray) -> tuple:
        require(math.isfinite(sum(action.flat)), "an action is not finite")  # It may move a robot.
        space: Any = self.action_space
        action = np.array(action, space.dtype).reshape(space.shape)[()]
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(reward).item())
        require(math.isfinite(reward), "a reward is not finite")
        return self.observation(obs), reward, bool(terminated), bool(truncated), info


def frozen(policy: Policy) -> Policy:
    """A copy on the CPU, for evaluating and exporting."""
    return copy.deepcopy(policy).cpu().eval().requires_grad_(False)


def evaluate(agent: Agent, env: gym.Env, episodes: int) -> dict[str, float]:
    """Play the same seeded episodes every time."""
    policy = frozen(agent.policy)
    time_limit = getattr(env.spec, "max_episode_steps", None) or 30_000  # An episode may never end.
    returns = np.zeros(episodes)
    lengths = np.zeros(episodes)
    successes = {}
    for episode in range(episodes):
        obs, _ = env.reset(seed=1_000_000 + episode)
        for _ in range(time_limit):
            action = policy(torch.from_numpy(obs)[None])
            obs, reward, terminated, truncated, info = env.step(action.numpy())
            returns[episode] += reward
            lengths[episode] += 1
            success = info.get("is_success", info.get("success"))
            if success is not None:
                successes[episode] = np.asarray(success).all()
            if terminated or truncated:
                break
    scores = {
        "eval_return": returns.mean(),
        "eval_return_std": returns.std(),
        "eval_length": lengths.mean(),
    }
    if successes:
        scores["eval_success"] = sum(successes.values()) / episodes
    return scores


# The run folder

FORMAT_VERSION = 4
# Read now, since the file may be edited during the run. A notebook has none.
SOURCE = Path(__file__).read_bytes() if "__file__" in globals() else b""
CHECKSUM = hashlib.sha256(SOURCE).hexdigest()[:16]
MAY_CHANGE_ON_RESUME = {
    *("steps", "resume", "run_dir", "dataset", "device", "threads", "compile", "precision"),
    *("log_freq", "save_freq", "eval_freq", "eval_episodes", "eval_epsilon", "keep_checkpoints"),
    *("workers", "track", "wandb_project_name", "wandb_entity", "wandb_id"),
    *("script", "script_checksum", "script_libraries"),
}
START_ANEW = "start a new run with a lower --lr"
AS_BEGUN = "Resume with the same flags, data and script, and use `plainrl` if that started it"
CLEANRL_TAGS = {  # TensorBoard gets these metrics under CleanRL's names too, so that runs overlay.
    "steps_per_second": "charts/SPS",
    "v_loss": "losses/v_loss",
    "q_loss": "losses/q_loss",
    "policy_loss": "losses/policy_loss",
}


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the whole old file or the whole new one, whenever the process dies."""
    unfinished = path.with_name(".partial")
    with open(unfinished, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def write_state(path: Path, state: dict) -> None:
    """Loading never unpickles, so whatever would need that is refused now."""
    content = io.BytesIO()
    torch.save(state, content)
    content.seek(0)
    kinds = torch.serialization.get_unsafe_globals_in_checkpoint(content)
    require(not kinds, f"a checkpoint cannot hold {kinds}; use tensors, lists and numbers.")
    write_whole(path, content.getvalue())


def read_state(path: Path) -> dict:
    """Empty if the file is damaged. torch.save writes checksums, but torch.load ignores them."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return torch.load(path, map_location="cpu", weights_only=True)
    say(f"Warning: {path} is damaged or missing.")
    return {}


class Run(ExitStack):
    """Counts the steps, and keeps the settings, log, checkpoints and policies in one folder.

    A checkpoint holds the agent, and each of `parts`: anything with a state_dict.
    """

    def __init__(
        self, args: Args, agent: Agent, eval_env: gym.Env | None, notes: dict, **parts: Any
    ) -> None:
        super().__init__()
        self.args = args
        self.agent = agent
        self.eval_env = eval_env and self.enter_context(eval_env)
        self.notes = notes
        self.parts = parts
        for name, value in vars(agent).items():  # What the agent's own state_dict leaves out.
            is_bare = isinstance(value, Tensor | np.ndarray)
            require(not is_bare, f"agent.{name} would not be saved; make it an nn.Buffer.")
            if hasattr(value, "state_dict"):  # Such as an optimiser of torch.optim.
                self.parts[name] = value
        settings = {
            "algorithm": ALGORITHM,
            **asdict(args),
            "data_checksum": notes.get("data_checksum"),
            "script_checksum": CHECKSUM,
            "wandb_id": os.urandom(4).hex(),
        }
        self.settings = json.loads(json.dumps(settings, default=str))
        self.step = 0
        self.stop_signal = 0
        self.rows: dict[int, dict] = {}  # The log, by step.
        self.columns: list[str] = []  # Of the CSV file.

        name = f"{ALGORITHM}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.folder = Path(args.run_dir or f"runs/{name}").expanduser()
        self.check_folder()
        if self.checkpoints():
            self.restore(self.read_newest())
        self.open_folder()
        self.catch_signals()
        self.logged_step = self.step
        self.logged_time = time.time()
        self.start_time = time.time() - self.latest().get("seconds", 0.0)

    def check_folder(self) -> None:
        """Only a run that saved nothing may be overwritten."""
        has_begun = (self.folder / "checkpoints").exists()
        require(has_begun or not self.args.resume, "--resume needs the --run-dir of a run.")
        if self.checkpoints():
            require(self.args.resume, f"{self.folder} holds a run; add --resume to go on.")
        else:
            for name in ["policy.pt2"] if has_begun else ["policy.pt2", "script.py"]:
                path = self.folder / name
                require(not path.exists(), f"{path} would be lost; choose another --run-dir.")

    def open_folder(self) -> None:
        if self.args.track:
            require_package("wandb")
        (self.folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        lock = self.folder / ".lock"
        try:
            self.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise UsageError(f"another process has this run. If none does, delete {lock}") from None
        write_whole(self.folder / "args.json", json.dumps(self.settings, indent=2).encode())
        write_whole(self.folder / "script.py", SOURCE)
        write_whole(self.folder / f"checkpoints/script_{CHECKSUM}.py", SOURCE)  # It outlasts edits.
        if self.args.track:
            self.start_wandb()
        self.board = self.enter_context(SummaryWriter(self.folder, purge_step=self.step + 1))
        say(f"Running in {self.folder} at step {self.step:,}, on {self.args.device}")

    def start_wandb(self) -> None:
        tracker = importlib.import_module("wandb").init(
            project=self.args.wandb_project_name,
            entity=self.args.wandb_entity,
            name=self.folder.name,
            id=self.settings["wandb_id"],
            resume="allow",
            config=self.settings,
            sync_tensorboard=True,
        )
        self.enter_context(tracker)

    def catch_signals(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)  # Windows has no SIGHUP, and nohup ignores it.
            if number and signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, self.stop_soon)
                self.callback(signal.signal, number, previous)

    def stop_soon(self, number: int, frame: object) -> None:
        """The first signal lets the step finish. A second one does not wait."""
        if not self.stop_signal:
            self.stop_signal = number
            self.signal_time = time.time()
        elif time.time() > self.signal_time + 0.2:  # A closing terminal sends two at once.
            self.stop_if_signalled()

    def stop_if_signalled(self) -> None:
        if self.stop_signal:
            raise Interrupted(self.stop_signal, self.folder)

    def steps(self) -> Iterator[int]:
        """Each step that is left. After a signal, it saves between two steps, and stops."""
        with tqdm(total=self.args.steps, initial=self.step, disable=None) as bar:
            while self.step < self.args.steps:
                self.step += 1
                yield self.step
                bar.update()
                if self.stop_signal:
                    self.save(self.step)
                    self.stop_if_signalled()

    def due(self, *intervals: int) -> bool:
        """Whether this step is the last, or a multiple of one of the intervals."""
        return self.step == self.args.steps or any(n and self.step % n == 0 for n in intervals)

    @contextmanager
    def saving_on_failure(self, whole_step: int) -> Iterator[None]:
        """For acting in an environment. No update is under way then, so the run can be saved."""
        try:
            yield
        except (Exception, SystemExit, Interrupted) as error:
            if whole_step > 0:
                self.save(whole_step)
            self.stop_if_signalled()
            message = f"the environment or the policy failed ({error!r}); fix that, then --resume."
            raise TrainingError(message) from error

    def evaluate(self, step: int) -> None:
        """Score the weights of this step, with random numbers of its own. Keep the best policy."""
        if self.eval_env is None:
            return
        with self.saving_on_failure(step):
            with torch.random.fork_rng([]), torch.inference_mode():
                torch.default_generator.manual_seed(0)
                scores = evaluate(self.agent, self.eval_env, self.args.eval_episodes)
            if scores["eval_return"] > self.best_return():
                self.export("policy_best.pt2")
        self.log(step, scores)

    def best_return(self) -> float:
        returns = [row["eval_return"] for row in self.rows.values() if "eval_return" in row]
        return max(returns, default=-math.inf)

    def latest(self) -> dict[str, float]:
        """Each metric's last value."""
        return {name: value for row in self.rows.values() for name, value in row.items()}

    def log(self, step: int, metrics: Mapping) -> None:
        """Add to a step's row, in TensorBoard, on the screen and in the CSV file."""
        values = {}
        for name, value in metrics.items():
            values[name] = torch.as_tensor(value, dtype=torch.float64).mean().item()
            if name.endswith("loss") and not math.isfinite(values[name]):
                raise TrainingError(f"{name} is not finite at step {step:,}; {START_ANEW}.")
        is_new_row = step not in self.rows
        if is_new_row:
            now = time.time()
            values["seconds"] = now - self.start_time
            values["steps_per_second"] = (step - self.logged_step) / (now - self.logged_time + 1e-9)
            self.rows[step] = {"step": step}
        self.rows[step].update(values)

        for name, value in values.items():
            self.board.add_scalar(name, value, step)
            if name in CLEANRL_TAGS:
                self.board.add_scalar(CLEANRL_TAGS[name], value, step)
        self.board.flush()
        cells = [f"{name} {value:.5g}" for name, value in values.items()]
        say(f"step {step:,}: {', '.join(cells)}")
        if is_new_row and set(values) <= set(self.columns):
            with open(self.folder / "training_log.csv", "a", newline="") as file:
                csv.DictWriter(file, self.columns).writerow(self.rows[step])
        else:
            self.write_whole_log()
        self.logged_step = step
        self.logged_time = time.time()

    def write_whole_log(self) -> None:
        self.columns = list(self.latest())
        text = io.StringIO()
        table = csv.DictWriter(text, self.columns)
        table.writeheader()
        table.writerows(self.rows.values())
        write_whole(self.folder / "training_log.csv", text.getvalue().encode())

    def checkpoints(self) -> dict[int, Path]:
        """By step, the newest first."""
        paths = self.folder.glob("checkpoints/step_*.pt")
        steps = [(int(path.stem[5:]), path) for path in paths if path.stem[5:].isdecimal()]
        return dict(sorted(steps, reverse=True))

    def identity(self) -> dict:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "spaces": asdict(self.agent.spaces),
            "layers": str(self.agent),
        }

    def save(self, step: int) -> None:
        if any(weight.isnan().any() for weight in self.agent.parameters()):
            raise TrainingError(f"a weight is NaN at step {step:,}; {START_ANEW}.")
        checkpoint = self.identity() | {
            "step": step,
            "agent": {name: tensor.cpu() for name, tensor in self.agent.state_dict().items()},
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "notes": self.notes,
            "log": json.dumps(list(self.rows.values())),
            "rng": torch.get_rng_state(),
        }
        if self.args.device != "cpu":
            checkpoint["cuda_rng"] = torch.cuda.get_rng_state()
        write_state(self.folder / "checkpoints" / f"step_{step}.pt", checkpoint)
        if self.args.keep_checkpoints:
            saved = [path for other, path in self.checkpoints().items() if other <= step]
            for path in saved[self.args.keep_checkpoints :]:
                path.unlink()

    def read_newest(self) -> dict:
        """The newest checkpoint that is intact."""
        for checkpoint in map(read_state, self.checkpoints().values()):
            if checkpoint:
                return checkpoint
        raise UsageError(f"every checkpoint in {self.folder} is damaged; start a new run.")

    def restore(self, checkpoint: dict) -> None:
        is_current = checkpoint["format_version"] == FORMAT_VERSION
        require(is_current, f"another release made this run; run: plainrl upgrade {self.folder}")
        for name, then in checkpoint["settings"].items():
            fits = self.settings.get(name) == then or name in MAY_CHANGE_ON_RESUME
            require(fits, f"{name} was {then}, not {self.settings.get(name)}. {AS_BEGUN}.")
        has_layers = checkpoint["layers"] == self.identity()["layers"]
        require(has_layers, f"the run's agent had other layers. {AS_BEGUN}.")
        self.step = checkpoint["step"]
        require(self.step <= self.args.steps, f"the run is at step {self.step}; raise --steps.")
        if checkpoint["settings"].get("script_checksum") != CHECKSUM:
            say("Warning: the run goes on with another script. Its earlier one is in checkpoints/.")
        self.agent.load_state_dict(checkpoint["agent"])
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint["parts"][name])
        self.agent.spaces = Spaces(**checkpoint["spaces"])
        self.notes = checkpoint["notes"] | self.notes
        self.settings["wandb_id"] = checkpoint["settings"]["wandb_id"]
        self.rows = {row["step"]: row for row in json.loads(checkpoint["log"])}
        torch.set_rng_state(checkpoint["rng"])
        if "cuda_rng" in checkpoint and self.args.device != "cpu":
            torch.cuda.set_rng_state(checkpoint["cuda_rng"])

    def export(self, name: str) -> None:
        """A file that acts on any batch of raw observations, and needs only torch."""
        policy = frozen(self.agent.policy)
        any_batch = {0: torch.export.Dim("batch")}
        obs = torch.zeros(2, self.agent.spaces.obs_dim)
        program = torch.export.export(policy, (obs,), dynamic_shapes=[any_batch])
        for node in program.graph.nodes:  # A policy that is handed on names none of your folders.
            node.meta.pop("stack_trace", None)
        settings = dict(self.settings)
        for key in ("dataset", "run_dir", "run"):
            if settings.get(key):
                settings[key] = Path(settings[key]).name
        about = self.notes | self.identity() | {"settings": settings}
        content = io.BytesIO()
        torch.export.save(program, content, extra_files={"policy.json": json.dumps(about)})
        write_whole(self.folder / name, content.getvalue())

    def finish(self) -> dict:
        if "eval_return" not in self.rows.get(self.step, {}):
            self.evaluate(self.step)
        self.export("policy.pt2")
        self.write_whole_log()  # A resumed run may end before rows that an earlier try wrote.
        summary = {"steps": self.step, "run_dir": str(self.folder), "compiled": self.args.compile}
        if self.eval_env:
            summary["best_eval_return"] = self.best_return()
        summary |= self.latest() | self.notes
        write_whole(self.folder / "summary.json", json.dumps(summary, indent=2).encode())
        say(f"The policy, checkpoints, logs and summary are in {self.folder}")
        return summary


# The command line

JsonFlag = Annotated[
    dict,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    ),
]


def as_flags(settings: Mapping) -> list[str]:
    """Settings from a file as the words of a command line, so that tyro checks them too."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif isinstance(value, dict):
            words.append(f"--{name}={json.dumps(value)}")
        elif isinstance(value, float) and value.is_integer():  # TOML's 1e6 is a float.
            words.append(f"--{name}={int(value)}")
        else:
            words.append(f"--{name}={value}")
    return words


def check_import(env_id: str, folder: Path) -> None:
    """Refuse a saved env_id whose module lies in the run's folder: importing runs its code."""
    module = env_id.rpartition(":")[0].replace(".", "/")
    for root in {".", *sys.path} - {str(folder)}:  # Whoever starts RUN/script.py trusts RUN.
        is_inside = module and Path(root, module).resolve().is_relative_to(folder)
        require(not is_inside, f"{env_id} may lie in the run; if you trust it, give that --env-id.")


def parse_args(words: list[str]) -> Args:
    """Flags override --config files, which override a resumed run's saved settings."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", default=[])
    known, words = parser.parse_known_args(words)
    for path in reversed(known.config):
        try:
            words = as_flags(tomllib.loads(Path(path).read_text("utf-8-sig"))) + words
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read --config {path} ({error}); give a TOML file.") from None
    description = f"{__doc__}\n--config FILE.toml reads settings from a file."
    args = tyro.cli(Args, args=words, description=description)
    if args.resume and args.run_dir:
        with suppress(OSError, ValueError):  # Then the checkpoint names any setting that differs.
            saved = json.loads(Path(args.run_dir, "args.json").read_text())
            own = {name: saved[name] for name in asdict(args) if name in saved}
            resumed = tyro.cli(Args, args=as_flags(own) + words)
            if not args.env_id:
                check_import(str(resumed.env_id), Path(args.run_dir).resolve())
            return resumed
    return args


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except (UsageError, TrainingError, OSError) as error:
        if error.__cause__:  # It came from the user's own environment.
            traceback.print_exception(error.__cause__)
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Interrupted as stop:
        number, folder = stop.args
        say(f"Stopped. To go on, give: --resume --run-dir {shlex.quote(str(folder))}")
        sys.exit(128 + number)


if __name__ == "__main__":
    main()
