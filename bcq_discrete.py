# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm>=4.66"]
# ///
"""Discrete batch-constrained Q-learning (BCQ): learn to choose among a few actions from logged data.

Q-learning on a fixed log overrates actions that the log rarely shows. BCQ learns how likely the logged behaviour was to
take each action, and lets Q choose only among those that are likely enough.

Fujimoto, Conti, Ghavamzadeh and Pineau, "Benchmarking Batch Deep Reinforcement Learning Algorithms", arXiv:1910.01708.

    (1) pi(s) = the a with the highest Q(s, a) among those with p(a | s) / max_b p(b | s) >= threshold
    (2) y = r_0 + gamma r_1 + ... + gamma^(n-1) r_(n-1) + gamma^n (1 - terminated) Q_target(s_n, pi(s_n))
    (3) Q and p minimise  huber(Q(s, a) - y) - log p(a | s) + penalty * logits^2

    python bcq_discrete.py
    python bcq_discrete.py --dataset logs.npz --num-actions 5
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

ALGORITHM = "bcq_discrete"  # Names the runs. Give a changed copy a name of its own.


@dataclass
class Args:
    unlikely_action_threshold: float = 0.3  # 0 allows every action (Double DQN); 1 only the likeliest (cloning).
    imitation_logits_penalty: float = 0.01  # Weight of the squared logits in the loss.
    n_step: int | None = None  # Rewards summed before bootstrapping: 3, or 1 when the rows are shuffled.
    target_update_freq: int = 320  # Updates between copies of Q to its target.
    gamma: float = 0.99  # Discount per step.
    lr: float = 3e-4  # Adam's learning rate.
    batch_size: int = 64  # Transitions per update.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of the hidden layers of both networks.
    reward_scale: float = 1.0  # Train on reward * scale + shift. Reported returns stay raw.
    reward_shift: float = 0.0  # See --reward-scale.

    dataset: str | None = None  # An .npz or HDF5 file, or a Minari id or folder. Without one, random steps are used.
    env_id: str | None = None  # Environment to evaluate in, or module:Name-v0. CartPole-v1 when there is no dataset.
    num_actions: int | None = None  # How many actions exist. Else the environment's, else up to the highest logged id.
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.

    steps: int = 0  # Gradient updates; 0 picks 100,000 with a dataset and 10,000 without.
    stop_return: float | None = None  # End the run once an evaluation reaches this mean return.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA when present.
    threads: int = 1  # CPU threads; more pay only for large networks.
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
    eval_epsilon: float = 0.001  # Share of random actions in evaluation. The exported policy is greedy.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Options of the environment, as in '{"g": 3.0}'.
    cnn: bool = False  # Send pictures through a convolutional encoder, in place of flattening them.
    frame_stack: int = 1  # How many of the latest observations the policy sees, oldest first.
    obs_keys: tuple[str, ...] = ()  # The members of a Dict observation to use; by default all.
    action_mask: bool = False  # Choose only among the actions that the array action_mask, or the info's, marks with 1.
    precision: Literal["float32", "mixed"] = "float32"  # mixed runs the hidden layers' products in bfloat16.


def constrained_argmax(q: Tensor, logits: Tensor, threshold: float) -> Tensor:
    """Equation 1: [batch, actions] -> [batch]. The likeliest action has ratio 1, so one is always allowed."""
    ratio = (logits - logits.amax(-1, keepdim=True)).exp()
    return q.masked_fill(ratio < threshold, -math.inf).argmax(-1)


def _losses(q: Tensor, target: Tensor, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three terms of equation 3: Q's error, how unlikely p finds the logged action, and the size of p's logits."""
    return nn.functional.huber_loss(q, target), nn.functional.cross_entropy(logits, action), logits.square().mean()


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, act_dim]
    reward: Tensor  # [batch]
    next_obs: Tensor  # [batch, obs_dim]
    terminated: Tensor  # [batch], 1.0 at a terminal


def sample_rows(rows: Tensor, count: int) -> Tensor:
    """Some of these row numbers, drawn uniformly with replacement."""
    return rows.index_select(0, torch.randint(len(rows), (count,), device=rows.device))


def take(table: Any, rows: Tensor) -> Any:
    """Some rows of a named tuple of tensors."""
    return table._make(column.index_select(0, rows) for column in table)


def look_ahead(rows: Tensor, last: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n rows from each row on, as [batch, n], held at the episode's last row; and which of them are real."""
    ahead, last = rows[:, None] + torch.arange(n, device=rows.device), last[rows, None]
    return torch.minimum(ahead, last), ahead <= last


def n_step_return(log: Batch, ahead: Tensor, real: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The discounted rewards of those rows, and the discount of what follows them: 0 only after a true terminal."""
    discounts = gamma ** torch.arange(ahead.shape[1], device=ahead.device)
    return (discounts * real * log.reward[ahead]).sum(1), gamma ** real.sum(1) * (1 - log.terminated[ahead[:, -1]])


class Jumps(NamedTuple):
    """Transitions that span up to n steps."""

    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch], counted from 0
    reward: Tensor  # [batch], the discounted sum
    next_obs: Tensor  # [batch, obs_dim], after the last of the steps
    discount: Tensor  # [batch]


def n_step_jumps(log: Batch, last: Tensor, n: int, gamma: float, first_id: int) -> Jumps:
    ahead, real = look_ahead(torch.arange(len(last), device=last.device), last, n)
    reward, discount = n_step_return(log, ahead, real, gamma)
    return Jumps(log.obs, log.action[:, 0].long() - first_id, reward, log.next_obs[ahead[:, -1]], discount)


def mlp(inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden_sizes, outputs]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])  # The output layer is linear.


def convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    """The Nature DQN's encoder (Mnih et al., 2015) where it fits, and MinAtar's for smaller pictures."""
    large, net = min(height, width) >= 36, nn.Sequential()
    for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1)]:
        net.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    net.extend([nn.Flatten(), nn.Linear(channels * height * width, 512 if large else 128), nn.ReLU()])
    for name, weight in net.named_parameters():
        nn.init.orthogonal_(weight, gain=math.sqrt(2)) if "weight" in name else nn.init.zeros_(weight)
    return net


class Encoder(nn.Module):
    """With --cnn, turns each picture into features, which the other observations then join. Else it does nothing."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.layout = _Layout(spaces)  # Knows where the pictures, the numbers and the mask lie in an observation.
        self.nets = nn.ModuleList(convolutions(*shape) for shape in self.layout.shapes)
        with torch.no_grad():
            self.size = self(torch.zeros(2, spaces.obs_dim)).shape[1]

    def forward(self, obs: Tensor) -> Tensor:
        # `scaled` gives one picture as floats up to 1, [batch, channels, height, width], a few hundred rows at a time.
        features = [torch.cat([*map(net, self.layout.scaled(obs, index))]) for index, net in enumerate(self.nets)]
        return torch.cat([*features, self.layout.numbers(obs)], dim=1) if features else obs


class Policy(nn.Module):
    """A raw observation in, the id of an action out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.first_id, self.count = int(spaces.low[0]), int(spaces.high[0] - spaces.low[0]) + 1
        self.threshold = args.unlikely_action_threshold
        self.standardize, self.encoder = _InputScale(spaces), Encoder(spaces)
        self.q = mlp(self.encoder.size, args.hidden_sizes, self.count)
        self.behavior = mlp(self.encoder.size, args.hidden_sizes, self.count)  # The logits of p(a | s).
        unseen = torch.tensor(spaces.unseen).long() - self.first_id  # Nothing is known of an id that was never logged.
        self.barred = nn.Buffer(torch.zeros(self.count).index_fill(0, unseen, -1e30), persistent=False)

    def choose(self, obs: Tensor) -> Tensor:
        """The index of the best allowed action at a standardised observation."""
        features = self.encoder(obs)
        barred = self.encoder.layout.masked(self.barred, obs, -math.inf)  # Illegal is worse than never logged.
        return constrained_argmax(self.q(features) + barred, self.behavior(features) + barred, self.threshold)

    def forward(self, obs: Tensor) -> Tensor:
        return self.first_id + self.choose(self.standardize(obs))


class Agent(nn.Module):
    """Everything that learns: its state_dict holds the networks, the target and the optimiser."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.target_q = copy.deepcopy(self.policy.q).requires_grad_(False)
        self.target_encoder = copy.deepcopy(self.policy.encoder).requires_grad_(False)
        self.optimizer = Adam(self.policy.parameters(), args.lr)

    @torch.no_grad()
    def target(self, batch: Jumps) -> Tensor:
        """Equation 2. The online networks choose the next action, and the target network values it."""
        next_obs = self.policy.standardize(batch.next_obs)
        next_q = (
            self.target_q(self.target_encoder(next_obs)).gather(1, self.policy.choose(next_obs)[:, None]).squeeze(1)
        )
        return batch.reward + batch.discount * next_q

    def update(self, batch: Jumps) -> dict[str, Tensor]:
        policy = self.policy
        features = policy.encoder(policy.standardize(batch.obs))

        # (3) Q learns what the logged action is worth, and p how likely it was.
        q = policy.q(features).gather(1, batch.action[:, None]).squeeze(1)
        q_loss, imitation_loss, logit_size = _losses(q, self.target(batch), policy.behavior(features), batch.action)
        loss = q_loss + imitation_loss + self.args.imitation_logits_penalty * logit_size
        self.optimizer.minimize(loss)

        return means(loss=loss, q_loss=q_loss, imitation_loss=imitation_loss, logit_size=logit_size, q_mean=q)

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        """What the diagnostics and the tools ask, with raw observations and action ids."""
        q = self.policy.q(self.policy.encoder(self.policy.standardize(obs)))
        return q.gather(1, action[:, None] - self.policy.first_id).squeeze(1)


def train(args: Args, data: Mapping[str, Any] | None = None, env: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Train, write the run folder and return its summary. `data` holds arrays by name; `env` makes an environment."""
    args = prepare(args, data, env)
    dataset, eval_env = _load_viewed(args, data, env)
    args = _cloning_without_rewards(args, dataset)
    require(eval_env or args.stop_return is None, "--stop-return needs evaluations; give an --env-id, or drop it.")
    args = replace(args, n_step=choose_n_step(args, dataset))
    agent = Agent(args, _id_spaces(args, dataset))
    agent.policy.standardize.set(*obs_statistics(dataset))
    agent.to(args.device)
    log = to_device(dataset, args.device, args.reward_scale, args.reward_shift)
    _, last = episode_rows(dataset, args.device)
    jumps = n_step_jumps(log, last, args.n_step or 1, args.gamma, agent.policy.first_id)
    train_rows, check_rows = split_rows(dataset, args.device, hold_out=eval_env is None)
    fill_in = _picture_filler(dataset, args.device)  # With --cnn the log holds frames by their numbers.
    check_batch = fill_in(take(jumps, check_rows[:128] if args.cnn else check_rows))

    def learn() -> dict[str, Tensor]:
        return agent.update(fill_in(take(jumps, sample_rows(train_rows, args.batch_size))))

    def judge() -> None:
        run.log(evaluate(epsilon_greedy(agent), eval_env, args.eval_episodes, dataset.reference_returns))
        stop_if_reached(run, args.stop_return)

    update, compiled = compile_update(learn, args)
    with Run(args, agent, dataset.facts() | {"compiled": compiled}, judge if eval_env else None) as run:
        stop_if_reached(run, args.stop_return)
        for step in run.steps():
            run.metrics = update()
            if step % args.target_update_freq == 0:
                agent.target_q.load_state_dict(agent.policy.q.state_dict())
                agent.target_encoder.load_state_dict(agent.policy.encoder.state_dict())

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log(run.metrics | ({} if eval_env else held_out_errors(agent, check_batch)))
            if run.due(args.eval_freq):
                run.evaluate()
            if run.should_save():
                run.save()

        summary = run.finish(check_batch.obs)
        print_diagnostics(agent, check_batch)
    return summary


# ======================================================================================================================
# The algorithm ends here. Below is plumbing, in this order: checks, scaling, speed, environments, data, the run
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
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from contextvars import ContextVar
from dataclasses import MISSING, asdict, fields
from fractions import Fraction
from functools import cache, partial, wraps
from itertools import islice
from pathlib import Path
from typing import IO, get_args

import gymnasium as gym
import numpy as np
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


ACTION_SPACES: tuple[type[gym.Space], ...] = (gym.spaces.Discrete,)
_CLONING = {"unlikely_action_threshold": 1.0}  # The settings with which this script only imitates.
ALIASES = {
    "--task": "--env-id",
    "--load-buffer-name": "--dataset",
    "--test-num": "--eval-episodes",
    "--eps-test": "--eval-epsilon",
    "--eval-eps": "--eval-epsilon",
    "--estimation-step": "--n-step",
    "--discount-factor": "--gamma",
    "--learning-rate": "--lr",
}
# TensorBoard also gets these, so that runs overlay with CleanRL's: a metric and a factor for each.
_CLEANRL_TAGS = {"charts/SPS": ("steps_per_second", 1)} | {
    f"losses/{name}": (name, 1) for name in ("q_loss", "imitation_loss")
}


def prepare(args: Args, data: object = None, env: object = None) -> Args:
    """Check the arguments, fill in the defaults that depend on others, and set up torch."""
    check_range(args, "[0, 1]", "unlikely_action_threshold", "eval_epsilon")
    check_range(args, "[0, inf)", "imitation_logits_penalty")
    check_range(args, "(0, inf)", "n_step", "target_update_freq", "num_actions", "reward_scale", "time_limit")
    check_range(args, "(-inf, inf)", "reward_shift", "stop_return")
    check_range(args, "[1, 1000]", "frame_stack")
    if args.dataset is None and data is None:
        args = replace(args, env_id=args.env_id or (None if env else "CartPole-v1"), steps=args.steps or 10_000)
    return start_torch(replace(args, steps=args.steps or 100_000))


def choose_n_step(args: Args, data: Dataset) -> int:
    if data.returns is not None:
        check_memory(16 * len(data.obs) * (args.n_step or 3), args.device, "summing the rewards", "lower --n-step")
        return args.n_step or 3
    require(args.n_step in (None, 1), f"--n-step {args.n_step} needs rows in time order, not shuffled; use --n-step 1.")
    say("n-step returns need rows in time order: using one step.")
    return 1


def stop_if_reached(run: Run, goal: float | None) -> None:
    if goal is not None and run.best_return >= goal:
        say(f"An evaluation reached --stop-return {goal:g}.")
        run.last_step = run.step


def epsilon_greedy(agent: Agent) -> Callable[[Tensor], Tensor]:
    greedy, spaces, layout = snapshot(agent.policy), agent.spaces, _Layout(agent.spaces)
    ids = torch.arange(int(spaces.low[0]), int(spaces.high[0]) + 1)
    seen = torch.from_numpy(np.isin(ids, spaces.unseen, invert=True)).float()

    def choose(obs: Tensor) -> Tensor:
        action = greedy(obs)
        for row in np.flatnonzero(torch.rand(len(obs)) < agent.args.eval_epsilon):
            if len(allowed := ids[layout.masked(seen, obs[row, None], 0.0).ravel() > 0]):
                action[row] = allowed[torch.randint(len(allowed), ())]
        return action

    choose.takes_batches = True  # type: ignore[attr-defined]
    return choose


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


class _Layout:
    """Where things lie in a flat observation: first the pictures, then the numbers, of which a mask's are the last.

    Where the pictures are bytes, so is the row, and each number takes four. A row of floats will also do.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.parts, self.pictures = spaces.obs_parts, [part for part in spaces.obs_parts if "shape" in part]
        self.pixels = sum(part["size"] for part in self.pictures)
        self.shapes = [next(self.scaled(torch.zeros(1, self.pixels), i)).shape[1:] for i in range(len(self.pictures))]
        has_mask = any(part["key"] == "action_mask" for part in self.parts)
        self.choices = [int(high - low) + 1 for low, high in zip(spaces.low, spaces.high, strict=True) if has_mask]

    def scaled(self, obs: Tensor, index: int) -> Iterator[Tensor]:
        """One of the pictures, as floats up to 1 in [batch, channels, height, width], and a few hundred at a time."""
        start, part = sum(part["size"] for part in self.pictures[:index]), self.pictures[index]
        for rows in [obs] if torch.compiler.is_compiling() else obs.split(512):
            picture = rows[:, start : start + part["size"]].unflatten(1, [1, *part["shape"]])
            yield (picture.movedim(-1, -3) if part["channels_last"] else picture).flatten(1, -3).float() / part["high"]

    def numbers(self, obs: Tensor) -> Tensor:
        rest = obs[..., self.pixels :]
        packed = self.pixels and rest.dtype == torch.uint8 and rest.shape[-1]
        return rest.clone(memory_format=torch.contiguous_format).view(torch.float32) if packed else rest.float()

    def masked(self, scores: Tensor, obs: Tensor, illegal: float) -> Tensor:
        """Overwrites the scores of illegal actions. Each dimension's scores are padded to the longest."""
        if not self.choices:
            return scores
        masks = self.numbers(obs)[:, -sum(self.choices) :].split(self.choices, dim=1)
        legal = torch.cat([nn.functional.pad(mask, (0, max(self.choices) - mask.shape[1])) for mask in masks], dim=1)
        return torch.where(legal > 0, scores, illegal)


class _InputScale(Standardizer):
    """Standardises an observation's numbers, and leaves its pictures and its mask as they are."""

    def __init__(self, spaces: Spaces, clip: float = 1e6) -> None:
        super().__init__(spaces.obs_dim - (layout := _Layout(spaces)).pixels, clip)
        self.layout = layout

    def set(self, mean: Tensor, std: Tensor) -> None:
        mean, std = torch.atleast_1d(mean, std)
        super().set(mean[len(mean) - len(self.mean) :], std[len(mean) - len(self.mean) :])
        mask = slice(len(self.mean) - sum(self.layout.choices), None)
        self.mean[mask], self.std[mask] = 0.0, 1.0

    def follow(self, moments: Any, obs: np.ndarray) -> None:
        """Add some observations to the running moments, and standardise by those from now on."""
        if len(self.mean):
            self.set(*moments.add(self.layout.numbers(torch.from_numpy(obs))))

    def forward(self, obs: Any) -> Tensor:
        """With pictures it takes flat rows, or what `members` makes of them."""
        if not self.layout.pixels:
            return super().forward(obs)
        if isinstance(obs, Mapping):
            obs = torch.cat([obs[part["key"].removeprefix("obs/")].flatten(1).float() for part in self.layout.parts], 1)
        if not len(self.mean):
            return obs.flatten(1)
        numbers = super().forward(self.layout.numbers(obs))
        return torch.cat([obs[:, : self.layout.pixels], numbers.view(obs.dtype) if obs.itemsize == 1 else numbers], 1)

    def members(self, obs: Tensor) -> Any:
        """A picture as the environment gives it; where there is more to an observation, a dict."""
        layout, found = self.layout, {}
        if not layout.pixels:
            return obs.clone()
        floats = torch.cat([obs[:, : layout.pixels].float(), layout.numbers(obs)], dim=1)
        for part, piece in zip(layout.parts, floats.split([part["size"] for part in layout.parts], 1), strict=True):
            piece = piece.unflatten(1, part["shape"]).to(getattr(torch, part["dtype"])) if "shape" in part else piece
            found[part["key"].removeprefix("obs/")] = piece.contiguous()
        return found if len(found) > 1 else found.popitem()[1]

    def examples(self, noise: Tensor) -> Tensor:
        """Observations of the usual size, from standard normal ones."""
        *pictures, numbers = noise.split([*(part["size"] for part in self.layout.pictures), len(self.mean)], dim=1)
        highs = (part["high"] for part in self.layout.pictures)
        pixels = [(high * picture.sigmoid()).round() for high, picture in zip(highs, pictures, strict=True)]
        return torch.cat([*pixels, self.mean.cpu() + self.std.cpu() * numbers], dim=1)


def action_ids(args: Args, data: Dataset) -> tuple[list[float], list[float]]:
    """The first and last id: from the environment, else from --num-actions, else from the data."""
    continuous = "bcq_discrete needs one id per step. Save one-hots as their argmax; for continuous ones use iql.py."
    require(not isinstance(data.action_space, gym.spaces.Box), f"the recorded action space is a Box; {continuous}")
    require(data.action.shape[1] == 1, f"the actions have {data.action.shape[1]} columns; {continuous}")
    ids = data.action[:, 0]
    row = np.argmax(ids != ids.round())
    require(ids[row] == ids[row].round(), f"the action in row {row} is {ids[row]:g}; {continuous}")
    if data.action_space is not None:
        (first,), (last,) = action_limits(data.action_space)
        problem = f"--num-actions is {args.num_actions} but the environment has {last - first + 1}"
        require(args.num_actions in (None, last - first + 1), f"{problem}; drop the flag.")
    else:
        first = min(0, int(ids.min()))
        last = first + args.num_actions - 1 if args.num_actions else int(ids.max())
        require(args.num_actions or last - first < 10_000, f"the action ids reach {last}; number them from 0.")
    row = np.argmax((ids < first) | (ids > last))
    problem = f"the action in row {row} is {ids[row]:g}, outside the ids {first} to {last}"
    require(first <= ids[row] <= last, f"{problem}; check --num-actions and --env-id.")
    guessed = data.action_space is None and args.num_actions is None
    say(f"Actions: ids {first} to {last}" + (", going by the data (--num-actions overrules this)" if guessed else ""))
    floats = (last - first + 1) * (4 * [*args.hidden_sizes, data.obs.shape[1]][0] + args.batch_size)
    check_memory(8 * floats, "cpu", f"a choice of {last - first + 1:,} actions", "lower --num-actions")
    if unseen := np.setdiff1d(np.arange(first, last + 1), ids).tolist():
        warn(f"these action ids never occur in the data, and are never chosen: {str(unseen[:20])[1:-1]}")
    return [first], [last]


def _id_spaces(args: Args, data: Dataset) -> Spaces:
    first, last = action_ids(args, data)
    seen, rows, counts = np.unique(data.action.astype(int), return_index=True, return_counts=True)
    unseen = np.setdiff1d(np.arange(int(first[0]), int(last[0]) + 1), seen).tolist()
    gaps = np.diff(seen, prepend=-1 if seen[0] >= 0 else -math.inf, append=math.inf) > 1
    for stray in np.flatnonzero(gaps[:-1] & gaps[1:] & (counts <= max(1, len(data.obs) / 1000)))[:3]:
        warn(f"the action {seen[stray]} in row {rows[stray]} is rare and has no neighbours. If it is a slip, mend it.")
    return Spaces(data.obs_parts, first, last, discrete=True, unseen=unseen)


def obs_statistics(data: Dataset) -> tuple[Tensor, Tensor]:
    """The file's mean and standard deviation, else the data's. A column that only rounding moves has deviation 0."""
    obs = torch.from_numpy(data.obs)
    std, mean = torch.std_mean(obs, dim=0, correction=0)
    if data.statistics is not None:
        mean, std = torch.from_numpy(data.statistics)
    low, high = obs.aminmax(dim=0)
    return mean, torch.where(high - low > 1e-6 * high.abs() + 1e-12, std, 0.0)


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


def _parts_seen(members: Mapping[str, Any], args: Args, choices: int) -> list[dict[str, Any]]:
    """space_parts for some members' spaces under --obs-keys, --cnn, --frame-stack and --action-mask."""
    names = {key: key.removeprefix("obs/") for key in members}
    wanted = [[key for key in members if f"{key}/".startswith(f"obs/{name}/")] for name in args.obs_keys]
    usable = " ".join(name for key, name in names.items() if isinstance(members[key], _NUMERIC))
    remedy = f"choose with --obs-keys among: {usable}" if usable and len(members) > 1 else "wrap it as a Box"
    for name in (name for name, found in zip(args.obs_keys, wanted, strict=True) if not found):
        raise UsageError(
            f"the observation has no member {name}; {remedy if 'obs' not in members else 'drop --obs-keys'}."
        )
    parts, stack = list[dict[str, Any]](), [args.frame_stack] * (args.frame_stack > 1)
    twice = {"obs/action_mask"} if args.action_mask else set()  # The mask joins below, from the info.
    for key in sorted(({key for found in wanted for key in found} or set(members)) - twice):
        space = members[key]
        require(isinstance(space, _NUMERIC), f"the observation {key} is a {type(space).__name__}; {remedy}.")
        part, shape = space_parts(space)[0] | {"key": key}, space.shape
        parts.append(part := part | ({"size": part["size"] * stack[0], "frames": stack[0]} if stack else {}))
        last = len(shape) > 2 and not (shape[-3] < min(shape[-2:]) or shape[-3] != shape[-2] == shape[-1])
        if part["one_hot_start"] is not None or len(shape) < 2 or min(shape[-3:-1] if last else shape[-2:]) < 4:
            continue
        if args.cnn:
            high = float(np.max(getattr(space, "high", 1)))
            part |= {"shape": [*stack, *shape], "channels_last": last, "high": high if 0 < high < 2**16 else 1.0}
            is_bytes = space.dtype.kind in "biu" and np.min(getattr(space, "low", 0)) >= 0 and high < 256
            part["dtype"] = "bool" if space.dtype == bool else "uint8" if is_bytes else "float32"
            say(f"{names[key]} is a picture of {shape}, with channels {'last' if last else 'first, or none'}")
            if part["high"] != high:
                _warn_once(
                    f"{names[key]} has the bound {high:g}, so its pixels stay unscaled; give its Box a true one."
                )
        elif len(shape) > 2 or space.dtype.itemsize == 1:
            _warn_once(f"{names[key]} looks like a picture of {shape}, and is flattened. Consider --cnn.")
    shapes = ", ".join(str(members[part["key"]].shape) for part in parts)
    problem = f"--cnn needs a picture of 4 x 4 or more, and the observation has the shape {shapes}"
    require(not args.cnn or any("shape" in part for part in parts), f"{problem}; drop the flag.")
    require(choices or not args.action_mask, "--action-mask needs discrete actions; drop it.")
    mask = [{"key": "action_mask", "size": choices, "one_hot_start": None}] * args.action_mask
    return sorted(parts, key=lambda part: "shape" not in part) + mask


def _rows(members: Mapping[str, Any], parts: list[dict[str, Any]], count: int, before: Any = None) -> np.ndarray:
    """flatten_obs as _Layout describes it. A stack goes on from the rows `before`; else it repeats this frame."""
    kinds, columns, start = {part["dtype"] for part in parts if "shape" in part}, list[np.ndarray](), 0
    as_bytes = kinds and "float32" not in kinds
    for part in parts:
        key, frames = part["key"], part.get("frames", 1)
        if as_bytes and "shape" in part:
            column = np.reshape(members[key], (count, -1))
            if column.dtype.kind == "f" or column.shape[1] * frames != part["size"]:
                raise UsageError(f"{key} is not the picture of whole numbers that its space declares; mend either.")
            column = column.astype(np.uint8, copy=False)
        else:
            column = np.ascontiguousarray(flatten_obs(members, [part | {"size": part["size"] // frames}], count))
            if not np.isfinite(column).all():
                raise TrainingError(f"the environment's observation {key} is not finite; mend it.")
            column = column.view(np.uint8) if as_bytes else column
        end = start + frames * column.shape[1]
        columns += [column] * frames if before is None else [before[:, start + column.shape[1] : end], column]
        start = end
    return np.concatenate(columns, axis=1)


def _mask(info: Any, spaces: Spaces, ended: np.ndarray, steps: Any) -> dict[str, np.ndarray]:
    """The checked masks of some environments, as a member of their observations. After an end, any mask will do."""
    if (part := spaces.obs_parts[-1])["key"] != "action_mask":
        return {}
    require(
        "action_mask" in info or ended.all(), "the environment's info has no action_mask; add it, or drop the flag."
    )
    mask = info.get("action_mask", np.ones((len(ended), part["size"])))
    mask = np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)  # Gymnasium's way for MultiDiscrete.
    valid = mask.size == len(ended) * part["size"] and ((mask == 0) | (mask == 1)).all()
    require(valid, f"the action_mask must be {part['size']} values, 1 for a legal action and 0 for another; mend it.")
    mask, counts = mask.reshape(len(ended), -1) == 1, np.subtract(spaces.high, spaces.low).astype(int) + 1
    stuck = ~np.logical_or.reduceat(mask, counts.cumsum() - counts, axis=1).all(1)
    for index in np.flatnonzero(stuck & ~ended):
        problem = f"the action_mask allows no action after step {steps[index]} of an episode"
        raise TrainingError(f"{problem}; allow one there, or end the episode.")
    return {"action_mask": mask | np.reshape(stuck, (-1, 1))}


class _ViewedEnv(FlatEnv):
    """For parts with pictures, stacks or a mask."""

    def _observe(self, obs: Any, info: Any, ended: bool | None = None) -> np.ndarray:
        step = 0 if ended is None else self.episode_length + 1
        self.members = leaves(obs) | _mask(info, self.spaces, np.array([bool(ended)]), [step])
        self.row: np.ndarray = _rows(self.members, self.spaces.obs_parts, 1, None if ended is None else self.row)
        return self.row[0]


def _has_view(args: Args) -> bool:
    return bool(args.cnn or args.frame_stack > 1 or args.obs_keys or args.action_mask)


def _viewed(args: Args, parts: list[dict[str, Any]] | None, env: gym.Env) -> FlatEnv:
    low, high = action_limits(env.action_space)
    choices = 0 if isinstance(env.action_space, gym.spaces.Box) else int(sum(high) - sum(low)) + len(low)
    parts = parts or _parts_seen(leaves(env.observation_space), args, choices)
    return (_ViewedEnv if _has_view(args) else FlatEnv)(env, parts)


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


# Data

KEYS = {  # Each role's usual names, in any letter case; the first one present is used.
    "obs": ("observations", "states", "obs", "observation", "state"),
    "action": ("actions", "action", "act"),
    "reward": ("rewards", "reward", "rew"),
    "next_obs": ("next_observations", "next_states", "next_obs", "obs_next", "next_observation", "next_state"),
    "terminated": ("terminations", "terminated", "terminateds", "is_terminal"),
    "truncated": ("truncations", "truncated", "truncateds", "timeouts", "timeout"),
    "done": ("terminals", "terminal", "dones", "done"),  # May or may not include time limits.
    "end": ("episode_terminals", "dones_float", "is_last", "dones", "done"),  # The last two beside `terminals`.
    "start": ("episode_starts", "is_first"),
    "bootstrap": ("masks", "not_done"),
}
_TEXTS = ("obs_names", "action_names", "plainrl")  # The last is JSON from tools.convert, with these keys:
_NOTES = ("no_rewards", "categories", "action_table", "action_columns", "image_encoder")
_LIKE_A_FLAG = re.compile("done|termin|trunc|time_?out|episode|traj|reset|(^|_)(ep|id|end|last|first|start)s?(_|$)")
EXTRA_KEYS = ("state_mean", "state_std", "discrete_action")
CONVERT = "For other formats, run in a PlainRL clone: python -m tools.convert {} converted.npz"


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
    about: dict[str, Any] = field(default_factory=dict)  # The columns' names and convert's notes, for the policy.

    def facts(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        columns = self.obs, self.action, self.reward, self.next_obs, self.terminated, self.truncated
        for array in *columns, self.statistics:
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        episodes = None if self.returns is None else len(self.returns)
        facts = {"transitions": len(self.obs), "episodes": episodes, "data_checksum": digest.hexdigest()[:16]}
        return facts | ({"about": self.about} if self.about else {})


def load_data(
    args: Args, data: Mapping[str, Any] | None = None, env: Callable[..., Any] | None = None
) -> tuple[Dataset, FlatEnv | None]:
    require(data is None or args.dataset is None, "give the data once: as data=, or as dataset.")
    made, recorded = _open_env(args, env) if env or args.env_id else None, None
    if data is not None:
        require(isinstance(data, Mapping), "data= takes a dict of arrays, under the names that a file may use.")
        given = {name[1:]: array for name, array in leaves(data, "").items()}
        arrays = _read_arrays("data=", {name: _header(name, array) for name, array in given.items()}, given)
    elif args.dataset is None:
        assert made is not None
        say(f"No --dataset: collecting 100,000 steps of a random policy in {args.env_id or 'the environment'}.")
        arrays = collect_random(made, 100_000, args.seed)
    elif Path(args.dataset).is_file():
        arrays = read_file(Path(args.dataset))
    else:
        arrays, recorded = read_minari(args.dataset)
        made = made or recorded_env(recorded, **args.env_kwargs)
    require(made or not args.env_kwargs, "--env-kwargs needs an environment; give an --env-id, or drop the flag.")
    parts = made.spaces.obs_parts if made else _recorded_parts(recorded) if recorded else None
    limit = args.time_limit or (made.time_limit if made else None)
    dataset = build_dataset(arrays, parts, limit, args.episode_ends)
    if source := made or recorded:
        dataset.action_space = source.action_space
        dataset.discrete = not isinstance(source.action_space, gym.spaces.Box)
        found, wanted = dataset.action.shape[1], len(action_limits(source.action_space)[0])
        require(found == wanted, f"the data has {found} action values and the environment {wanted}; check --env-id.")
    if recorded and "ref_max_score" in (metadata := recorded.storage.metadata) and not (env or args.env_id):
        dataset.reference_returns = (metadata["ref_min_score"], metadata["ref_max_score"])
    return dataset, made


@dataclass
class _Viewed(Dataset):
    """In place of each picture, its observations hold the number of a frame."""

    albums: list[np.ndarray] = field(default_factory=list)  # For each picture, its frames as [frames, size].

    def facts(self) -> dict[str, Any]:
        digest = hashlib.sha256((facts := super().facts())["data_checksum"].encode())
        for album in self.albums:
            digest.update(album.data)
        return facts | {"data_checksum": digest.hexdigest()[:16]}


def _load_viewed(args: Args, data: Any, env: Callable[..., Any] | None) -> tuple[Dataset, FlatEnv | None]:
    """load_data, under --obs-keys, --cnn, --frame-stack and --action-mask."""
    if not _has_view(args):
        dataset, made = load_data(args, data, env)
        if made:
            _parts_seen(leaves(made.env.observation_space), args, 0)  # It may suggest --cnn.
        return dataset, made
    require(data is None or args.dataset is None, "give the data once: as data=, or as dataset.")
    flat = partial(_viewed, args, None)
    made, recorded = _open_env(args, env, flat) if env or args.env_id else None, None
    if data is None and args.dataset is None:
        say("No --dataset: collecting 100,000 steps of a random policy.")
        data = _random_members(made, 100_000, args.seed)
    elif data is None and not Path(args.dataset or "").is_file():
        data, recorded = read_minari(args.dataset or "")
        made = made or recorded_env(recorded, _flat=flat, **args.env_kwargs)
    require(made or not args.env_kwargs, "--env-kwargs needs an environment; give an --env-id, or drop the flag.")
    reader = _ViewReader(args, made.spaces.obs_parts if made else None)
    if data is None:
        arrays = read_file(Path(args.dataset or ""), reader.read)
    else:
        given = {name[1:]: array for name, array in leaves(data, "").items()}
        arrays = reader.read("data=", {name: _header(name, array) for name, array in given.items()}, given)
    limit = args.time_limit or (made.time_limit if made else None)
    dataset = _Viewed(**vars(build_dataset(arrays, reader.stored, limit, args.episode_ends)), albums=reader.albums)
    dataset.action_space = source.action_space if (source := made or recorded) else None
    if args.action_mask:
        dataset.action_space = dataset.action_space or gym.spaces.Discrete(reader.parts[-1]["size"])
        _check_masks(dataset, reader.knows_next_mask)
    if args.frame_stack > 1:
        _stack_frames(dataset, args.frame_stack)
    dataset.obs_parts = reader.parts
    return dataset, made


def _random_members(env: Any, steps: int, seed: int) -> dict[str, np.ndarray]:
    """collect_random, with only legal actions, and with the members as the environment gives them."""
    check_memory(4 * steps * env.reset(seed=seed)[0].nbytes, "cpu", "the random data", "give a smaller --dataset")
    rng, rows, keys = np.random.default_rng(seed), [], [part["key"] for part in env.spaces.obs_parts]
    for _ in tqdm(range(steps), leave=False, disable=None):
        row = {key: np.array(env.members[key]) for key in keys}
        legal = np.flatnonzero(row.get("action_mask", np.ones(env.action_space.n)))
        row["action"] = env.action_space.start + rng.choice(legal)
        _, row["reward"], row["terminated"], row["truncated"], _ = env.step(row["action"])
        rows.append(row | {f"next_{key}": np.array(env.members[key]) for key in keys})
        if row["terminated"] or row["truncated"]:
            env.reset()
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class _ViewReader:
    """Stands before _read_arrays: drops unwanted members, numbers the frames, and makes the mask a member."""

    def __init__(self, args: Args, parts: Any) -> None:
        self.args, self.parts = args, parts
        self.stored: list[dict[str, Any]] = []  # The parts of what `read` returns.
        self.albums: list[np.ndarray] = []

    def read(self, source: Any, headers: dict[str, Any], file: Any) -> dict[str, np.ndarray]:
        roots, headers = {name.split("/")[0].lower(): name.split("/")[0] for name in headers}, dict(headers)
        now, then = (next((roots[name] for name in KEYS[role] if name in roots), "") for role in ("obs", "next_obs"))
        members = {name: headers.pop(name) for name in list(headers) if name.split("/")[0] in (now, then)}
        masks = [roots[name] for name in ("action_mask", "next_action_mask") if name in roots and self.args.action_mask]
        require(now, f"{source} holds no observations; name them observations, obs or states.")
        require(
            "action_mask" in roots or not self.args.action_mask,
            f"{source} has no action_mask; add it, or drop the flag.",
        )
        spaces = {
            "obs" + name[len(now) :]: gym.spaces.Box(0, 1, shape[1:], np.uint8 if dtype in ("u1", "?") else np.float32)
            for name, (shape, dtype) in members.items()
            if name.split("/")[0] == now and dtype.kind in "biuf"
        }
        own = self.parts is None
        self.parts = self.parts or _parts_seen(spaces, self.args, math.prod(headers[masks[0]][0][1:]) if masks else 0)
        new, self.knows_next_mask = dict[str, Any](), not then or len(masks) == 2
        sizes = [part["size"] // part.get("frames", 1) for part in self.parts]
        width = sum(sizes[: len(sizes) - self.args.action_mask])
        joined = not self.args.cnn and "obs" in spaces and spaces["obs"].shape == (width,)  # All members in one array.
        for part, size in zip(self.parts, sizes, strict=True):
            key = "obs/~mask" if part["key"] == "action_mask" else part["key"]
            names = [root + key[3:] for root in (now, then) if root]
            if part["key"] == "action_mask":  # The following row's, where no next mask is given.
                arrays = [np.asarray(file[name]) for name in masks if headers.pop(name)]
                arrays += [np.roll(arrays[0], -1, axis=0)]
            elif joined and key != "obs":
                start = sum(sizes[: len(self.stored)])
                arrays = [np.asarray(file[root])[:, start : start + size] for root in (now, then) if root]
            elif missing := [name for name in names if name not in members]:
                remedy = "save each member as an array of its own, or check --obs-keys"
                raise UsageError(f"{source} lacks {missing[0]} and holds {', '.join(members)}; {remedy}.")
            elif "shape" in part:
                shape, found = tuple(part["shape"]["frames" in part :]), {members[name][0] for name in names}
                fits = len(found) == 1 and min(found)[1:] in (shape, (size,))
                require(fits, f"{' and '.join(names)} must be [rows, *{shape}], not {sorted(found)}; mend the data.")
                album, arrays = _numbered_frames(file, names, min(found)[0], size, part["dtype"])
                peak = float(album.max())
                part |= {"high": peak or 1.0} if own else {}
                problem = f"{names[0]} reaches {peak:g}, and the environment's pictures only {part['high']:g}"
                require(peak <= 2 * part["high"], f"{problem}; save them on its scale, or mend the bound of its Box.")
                self.albums, size = [*self.albums, album], 1
            else:
                arrays = [np.asarray(file[name]) for name in names]
            new |= dict(zip(names, arrays, strict=False))
            self.stored.append(part | {"key": key, "size": size})
        headers |= {name: (array.shape, array.dtype) for name, array in new.items()}
        return _read_arrays(source, headers, ChainMap(new, file))


def _blocks(file: Any, name: str, size: int, dtype: Any) -> Iterator[np.ndarray]:
    """An array as [rows, size], a few megabytes at a time."""
    rows = max(1, 2**22 // size)
    with file.zip.open(f"{name}.npy") if hasattr(file, "zip") else nullcontext() as member:
        header = member and np.lib.format.read_magic(member) == (1, 0) and np.lib.format.read_array_header_1_0(member)
        if member and header and not header[1]:  # NumPy would read all of it at once.
            raw = iter(partial(member.read, rows * size * header[2].itemsize), b"")
            blocks: Iterator[np.ndarray] = (np.frombuffer(content, header[2]) for content in raw)
        else:
            array = file[name]
            blocks = (np.asarray(array[start : start + rows]) for start in range(0, len(array), rows))
        for block in blocks:
            cast = as_float32(name, block) if dtype == np.float32 else block.astype(dtype, copy=False)
            same = cast is block or dtype == np.float32 or (cast == block).all()
            require(same, f"{name} holds other values than the environment's bytes; save the pictures unscaled.")
            yield cast.reshape(-1, size)


def _numbered_frames(file: Any, names: list[str], rows: int, size: int, kind: str) -> tuple[np.ndarray, list[Any]]:
    """The frames of a picture, and each row's number among them. A next frame that the following row shows is not kept
    again, so a log in time order holds each frame once. Blank frames have the number 0."""
    dtype = np.dtype(np.float32 if kind == "float32" else np.uint8)
    check_memory(rows * size * dtype.itemsize, "cpu", f"loading {names[0]}", "train on a part of it")
    require(rows < 2**23, f"{names[0]} has {rows:,} frames; train on up to 8 million.")  # Numbers must fit float32.
    used = rows + 2
    album, start = np.zeros((used + rows // 8, size), dtype), 1  # Room for episodes' last frames: growing may copy.
    for block in _blocks(file, names[0], size, dtype):
        album[start : (start := start + len(block))] = block
    numbers = np.arange(used) * album[:used].any(1)
    following, start = numbers[2:].copy(), 0
    for block in _blocks(file, names[1], size, dtype) if names[1:] else ():
        new = np.flatnonzero((block != album[2 + start : 2 + start + len(block)]).any(1))
        following[start + new], start = (used + np.arange(len(new))) * block[new].any(1), start + len(block)
        album.resize((max(len(album), used + len(new)), size), refcheck=False)
        album[used : (used := used + len(new))] = block[new]
    return album[:used], [numbers[1:-1], following]


def _check_masks(data: Dataset, knows_next: bool) -> None:
    (first,), (last,) = action_limits(data.action_space)
    mask, following = (obs[:, -int(last - first + 1) :] for obs in (data.obs, data.next_obs))
    taken = (np.arange(first, last + 1) == data.action[:, :1]) & (mask == 1)
    problems = {
        "is neither 0 nor 1": ((mask != 0) & (mask != 1)).any(1),
        "allows no action": ~mask.any(1),
        "forbids the logged action": ~taken.any(1),
        "allows no next action": ~following.any(1) & ~data.terminated,
    }
    for problem, rows in problems.items():
        require(not rows.any(), f"the action_mask {problem} in row {rows.argmax()}; mend it. 1 marks a legal action.")
    if not knows_next and not data.terminated.all():
        keep = ~data.truncated
        require(data.returns is not None and keep.any(), "no row follows on from another; add a next_action_mask.")
        say(f"Without a next_action_mask, leaving out the last rows of the {(~keep).sum():,} cut-off episodes.")
        data.truncated = np.roll(data.truncated, -1) & ~data.terminated
        for name in "obs", "action", "reward", "next_obs", "terminated", "truncated":
            setattr(data, name, getattr(data, name)[keep])


def _stack_frames(data: Dataset, count: int) -> None:
    """Give each part but the mask its history, in which an episode's first observation stands for those before it."""
    require(data.returns is not None, "--frame-stack needs rows in time order, not shuffled; use 1.")
    check_memory(32 * count * data.obs.size, "cpu", "stacking the observations", "lower --frame-stack")
    ends = np.cumsum([part["size"] for part in data.obs_parts])
    spans = [
        (part.get("frames", 1), range(end - part["size"], end)) for part, end in zip(data.obs_parts, ends, strict=True)
    ]
    age, column = np.array([(age, at) for frames, span in spans for age in range(frames)[::-1] for at in span]).T
    rows, first = np.arange(len(data.obs))[:, None], episode_rows(data, "cpu")[0].numpy()[:, None]
    older = data.obs[np.clip(rows + 1 - age, first, rows), column]
    data.next_obs = np.where(age == 0, data.next_obs[:, column], older)
    data.obs = data.obs[np.maximum(rows - age, first), column]
    data.statistics = None if data.statistics is None else data.statistics[:, column]
    data.about.pop("obs_names", None)


def _picture_filler(data: Dataset, device: str) -> Callable[[Any], Any]:
    """Gives a batch its pictures in place of their numbers."""
    albums = getattr(data, "albums", [])
    if device != "cpu":
        check_memory(sum(album.nbytes for album in albums), device, "the frames", "use --device cpu, or a part of them")
    albums = [torch.from_numpy(album).to(device) for album in albums]
    widths = [part.get("frames", 1) for part in data.obs_parts[: len(albums)]]

    def filled(obs: Tensor) -> Tensor:
        *numbers, rest = obs.split([*widths, obs.shape[1] - sum(widths)], dim=1)
        pictures = [album[rows.long()].flatten(1).float() for album, rows in zip(albums, numbers, strict=True)]
        return torch.cat([*pictures, rest], dim=1)

    return lambda batch: batch._replace(obs=filled(batch.obs), next_obs=filled(batch.next_obs)) if albums else batch


def _cloning_without_rewards(args: Args, data: Dataset) -> Args:
    if not data.about.get("no_rewards"):
        return args
    changes: Any = {name: value for name, value in _CLONING.items() if hasattr(args, name)}
    say(f"The data has no rewards, so this is cloning: {', '.join(f'{flag(k)} {v:g}' for k, v in changes.items())}")
    return replace(args, **changes)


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


def read_file(path: Path, _read: Callable[..., Any] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an NPZ or HDF5 file that have a known name. Their sizes are checked first; nothing is unpickled."""
    read = _read or _read_arrays
    try:
        with path.open("rb") as stream, ExitStack() as stack:
            if stream.read(2) == b"PK":
                file = stack.enter_context(np.load(path, allow_pickle=False))
                headers = {name: npy_header(file.zip, name) for name in file if f"{name}.npy" in file.zip.namelist()}
                return read(path, headers, file)
            starts = [0, *(2**power for power in range(9, 31))]  # HDF5 may begin after a block of the user's own.
            if not any(stream.seek(start) >= 0 and stream.read(4) == b"\x89HDF" for start in starts):
                what = "neither NPZ nor HDF5" if path.stat().st_size else "empty"
                raise UsageError(f"{path} is {what}. {CONVERT.format(shlex.quote(str(path)))}")
            file = stack.enter_context(optional_package("h5py", "h5py").File(path))
            items = leaves({name: file.get(name) for name in file}, "").items()
            return read(path, {name[1:]: (a.shape, a.dtype) for name, a in items if hasattr(a, "dtype")}, file)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in as many ways as there are decoders.
        raise UsageError(f"cannot read {path} ({error}); if it is cut off or damaged, copy it again.") from error


def _header(name: str, array: Any) -> tuple[tuple[int, ...], np.dtype]:
    try:
        return np.shape(array), np.asarray(array).dtype
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{name} in data= is no array ({error}); give one with a row per step.") from error


def _read_arrays(source: Path | str, headers: Mapping[str, tuple[Any, np.dtype]], file: Any) -> dict[str, np.ndarray]:
    """Choose among some arrays by their names, shapes and types, and only then read them."""
    convert = CONVERT.format(shlex.quote(str(source))) if isinstance(source, Path) else ""
    root_of = {name: re.split(r"/(?![^(]*\))", name)[0] for name in headers}  # The slash of "Done (0/1)" is no group's.
    roots = sorted(set(root_of.values()))
    usual = {root: re.sub(r"\s*\(.*", "", root).strip().lower().replace(" ", "_") for root in roots}
    chosen = [next((name for name in names if name in usual.values()), None) for names in KEYS.values()]
    if {"traj_lengths", "valids"} & set(roots) or not all(chosen[:3]):  # DPPO and OGBench mean other things by them.
        found = ", ".join(roots[:20]) + (", ..." if len(roots) > 20 else "")
        wanted = "observations (or states), actions, rewards and end flags such as terminals and timeouts"
        raise UsageError(f"{source} holds {found or 'no arrays'}; wanted are {wanted}, in raw units. {convert}")
    used = [root for root in roots if usual[root] in (*chosen, *EXTRA_KEYS) and usual[root] not in set(roots) - {root}]
    require(len(used) == len({usual[root] for root in used}), f"{source} has one name twice among {used}; rename one.")
    texts = {
        name: np.asarray(file[name]).astype(str) for name in _TEXTS if name in headers and headers[name][1].kind in "US"
    }
    if unused := [root for root in roots if root not in (*used, *texts, "version")]:
        hint = ". bcq_discrete.py obeys a mask with --action-mask." * ("action_mask" in unused)
        say(f"Not using these arrays: {', '.join(unused)}{hint}")
    headers, skipped = ({n: h for n, h in headers.items() if root_of[n] in each} for each in (used, unused))
    for name, (shape, dtype) in headers.items():
        require(dtype.kind in "biuf", f"{name} in {source} holds {dtype} values; save it as an array of numbers.")
        if usual[root_of[name]] == chosen[0] and len(shape) > 2 + (dtype.itemsize > 1) and math.prod(shape[1:]) >= 25:
            warn(f"{name} looks like pictures; add --cnn in bcq_discrete.py, or convert with --image-encoder.")
        if usual.get(name) == chosen[2]:
            require(math.prod(shape[1:]) == 1, f"{name} has shape {shape}; give it one number per row. {convert}")
            for other in (n for n, (own, _) in skipped.items() if own in (shape[:1], (*shape[:1], 1))):
                if _LIKE_A_FLAG.search(other.lower()) and usual.get(other) not in KEYS["done"]:
                    remedy = f"name it to tools.convert, as in --done or --episode {shlex.quote(other)}"
                    warn(f"{other} looks like an end flag or an episode's id, and is not used. If it is one, {remedy}.")
    size = sum(math.prod(shape) * max(8, dtype.itemsize) for shape, dtype in headers.values())
    check_memory(size, "cpu", f"loading {source}", "train on a part of it")
    arrays = {name.replace(root_of[name], usual[root_of[name]], 1): as_float32(name, file[name]) for name in headers}
    if {"discrete_action", "episode_terminals"} <= set(roots) and "version" not in roots:
        say("This looks like d3rlpy 1.0 or older: taking each step's reward and terminal from the next row.")
        arrays["rewards_lag"] = np.array(True)
    return arrays | texts


def npy_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(f"{name}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
    return shape, dtype


def as_float32(name: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.asarray(exact := np.asarray(array), dtype=np.float32, order="C")
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise UsageError(f"{name} is NaN, infinite or too large for float32 in row {row}; mend or remove that row.")
    if exact.dtype != np.float32 and exact.dtype.itemsize > 2 and exact.ndim and exact.size:
        some = exact[:: 1 + len(exact) // 1000].reshape(-1, exact[0].size).astype(float)
        lost, spread = np.abs(some - some.astype(np.float32)).max(0), some.std(0)
        for column in np.flatnonzero((lost > 0.005 * spread) & (spread > 1e-7))[:3]:
            problem = f"column {column} of {name} varies by {spread[column]:.3g} around {some[0, column]:.6g}"
            warn(f"{problem}, which float32 flattens. Subtract its first value, or leave it out if it is a clock.")
    return array


def _recorded_parts(dataset: Any) -> list[dict[str, Any]]:
    """A Minari dataset's observation, without its members of text."""
    members = {key: leaf for key, leaf in leaves(dataset.observation_space).items() if leaf.dtype.kind != "U"}
    return [part | {"key": key} for key in sorted(members) for part in space_parts(members[key])]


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
        sizes = {part["key"]: part["size"] for part in _recorded_parts(dataset)}
        if words := sorted(leaves(dataset.observation_space).keys() - sizes):
            require(sizes, f"{source} observes only text; record numbers instead.")
            say(f"Leaving out these observations, which are text: {', '.join(words)}")
        size = 24 * dataset.total_steps * sum(sizes.values())
        check_memory(size, "cpu", f"loading {source}", "train on a part of it")
        columns: dict[str, list[np.ndarray]] = {}
        for episode in dataset.iterate_episodes():
            cut = np.array(episode.truncations, dtype=bool)
            cut[-1:] |= episode.terminations[-1:] == 0
            row = {"action": episode.actions, "reward": episode.rewards}
            row |= {"terminated": episode.terminations, "truncated": cut}
            for key, obs in leaves(episode.observations).items():  # An episode of T steps has T + 1 observations.
                row |= {key: obs[:-1], f"next_{key}": obs[1:]} if key in sizes else {}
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


def recorded_env(dataset: Any, **options: Any) -> FlatEnv | None:
    """The environment that a Minari dataset names, provided that it names only environment and wrapper classes."""
    if not (spec := getattr(dataset, "_eval_env_spec", None) or dataset.env_spec):  # As Minari has mended them.
        return None
    try:
        for entry_point in spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers):
            creator: Any = gym.envs.registration.load_env_creator(str(entry_point))
            require(isinstance(creator, type) and issubclass(creator, gym.Env), f"{entry_point} is no environment")
        return make_env(spec, **options)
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

    blank = _blank_rows([array for members in columns.values() for array in members.values()])
    if blank > 1 and any(array[:-blank].any() for array in columns["obs"].values()):
        warn(f"the last {blank:,} of the {rows:,} rows hold only zeros, as if never written, and are left out.")
        rows, columns = rows - blank, {r: {key: a[:-blank] for key, a in each.items()} for r, each in columns.items()}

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
        telling = np.abs(reward - np.median(reward[keep]))
        if telling[keep].sum() < 0.5 * telling.sum():
            problem = "most reward lies on the last rows of cut-off episodes, which have no successor and are dropped"
            warn(f"{problem}. If the task ends there, add --episode-ends terminal; else log next_observations.")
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
    for name, size in ("obs_names", obs.shape[1]), ("action_names", action.shape[1]):
        data.about |= {name: arrays[name].tolist()} if name in arrays and arrays[name].shape == (size,) else {}
    with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
        data.about |= {key: value for key, value in json.loads(str(arrays["plainrl"])).items() if key in _NOTES}
    lengths_matter = reward[0] != 0 and 0 < terminated.sum() < len(terminated)
    if np.ptp(reward) == 0 and not (lengths_matter or data.about.get("no_rewards")):
        remedy = "Check the reward column and the end flags; for cloning, convert with --reward none"
        warn(f"every reward is {reward[0]:g}, so no action is better than another. {remedy}.")

    episodes, mean = ("unknown", "unknown") if returns is None else (f"{len(returns):,}", f"{returns.mean():,.1f}")
    say(
        f"Data: {len(obs):,} transitions, {episodes} episodes, {terminated.sum():,} terminals, "
        f"{data.truncated.sum():,} cut-offs, {rows - len(obs):,} dropped rows, mean return {mean}"
    )
    return data


def _blank_rows(arrays: Sequence[np.ndarray]) -> int:
    """How many of the last rows are zero in every array, as in a file that was made larger than its recording."""
    if any(array[-1].any() for array in arrays):
        return 0
    return int(np.any([array.reshape(len(array), -1).any(1) for array in arrays], axis=0)[::-1].argmax())


def episode_starts(end: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, end[:-1]))


def read_flags(flags: dict[str, np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a file presents as terminals, and those that it presents as ending an episode for any reason."""
    never = np.zeros(rows, dtype=bool)
    done, truncated = flags.get("done", never), flags.get("truncated", never)
    end = truncated | flags.get("end", done | np.roll(flags.get("start", never), -1))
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


def _refuse_contradictions(flags: dict[str, np.ndarray]) -> None:
    """Only what no convention explains: libraries differ on whether a time limit is also done, or has a mask of 0."""
    terminated, done, masks = (flags.get(role) for role in ("terminated", "done", "bootstrap"))
    cut, odd = flags.get("truncated", np.False_), {}
    if terminated is not None and done is not None:
        odd["terminations and terminals (or dones)"] = (terminated & ~done) | (
            done & ~terminated & ~cut & ("truncated" in flags)
        )
    if terminated is not None and masks is not None:
        odd["terminations and masks"] = (terminated == masks) & ~cut
    elif done is not None and masks is not None and masks.all():
        odd["terminals (or dones) and masks, which is 1 throughout,"] = done & ~cut
    for names, rows in odd.items():
        remedy = "remove the wrong array, or say what the ends are with --episode-ends"
        require(not rows.any(), f"{names} contradict each other in row {rows.argmax()}; {remedy}.")


def _jumps(obs: np.ndarray, next_obs: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Where a row's next observation is not the following row's observation, on each column's own scale."""
    some = obs[:: 1 + len(obs) // 10_000]
    size, spread = np.abs(some).max(0), some.std(0, dtype=float)
    tight = np.minimum(1e-6 * size, 0.5)
    loose = np.clip(np.where(spread > tight, 0.05 * spread, 0.01 * size), tight, 0.5)
    gaps = (
        np.abs(obs[1:][row : row + 20_000] - next_obs[:-1][row : row + 20_000]) for row in range(0, len(obs), 20_000)
    )
    differs, jumps = np.concatenate([[(gap > tight).any(1), (gap > loose).any(1)] for gap in gaps], axis=1)
    if (differs & ~jumps & ~end[:-1]).sum() <= len(obs) / 10:
        return differs
    say("The next observations are rounded differently: only a twentieth of a column's deviation counts as a jump.")
    return jumps


def find_ends(
    flags: dict[str, np.ndarray], obs: np.ndarray, next_obs: np.ndarray | None, limit: int | None, episode_ends: str
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Which rows are true terminals, which end an episode for any reason, and whether the rows are in time order."""
    if episode_ends == "auto":
        _refuse_contradictions(flags)
    terminated, end = read_flags(flags, len(obs))
    marks_cuts = {"terminated", "truncated"} <= set(flags) or (end & ~terminated).any()

    # Ends that no flag marks: a jump between one row's next observation and the following row, or else the time limit.
    if next_obs is not None:
        jump = _jumps(obs, next_obs, end)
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


@_optional
def held_out_errors(agent: Agent, batch: Jumps) -> dict[str, Tensor]:
    """On transitions that training never saw: the mean squared TD error, and the share of differing actions."""
    logged = batch.action + int(agent.spaces.low[0])
    error, differs = agent.q_value(batch.obs, logged) - agent.target(batch), agent.policy(batch.obs) != logged
    return means(held_out_td_error=error.square(), held_out_action_error=differs.float())


@_optional
def print_diagnostics(agent: Agent, batch: Jumps) -> None:
    logged = batch.action + int(agent.spaces.low[0])
    for name, actions in ("Logged", logged), ("Chosen", agent.policy(batch.obs)):
        counts = zip(*actions.unique(return_counts=True), strict=True)
        say(f"{name} actions: " + ", ".join(f"{action}: {count / len(actions):.0%}" for action, count in counts))
    q = agent.q_value(batch.obs, logged)
    say(f"Q: {q.min():.4g} to {q.max():.4g}, mean {q.mean():.4g}")
    if agent.policy.count > 1 and 1 < (agent.args.n_step or 1) < 10 and agent.args.unlikely_action_threshold < 1:
        policy, obs = agent.policy, agent.policy.standardize(batch.obs)
        best = (policy.q(policy.encoder(obs)) + policy.encoder.layout.masked(policy.barred, obs, -1e30)).topk(2).values
        if (gap := (best[:, 0] - best[:, 1]).median() / q.abs().median()) < 0.02:
            remedy = "Try --n-step 10, as in configs/bcq_discrete_replay.toml"
            warn(f"the best two actions differ by {gap:.1%} of Q, so its drift can turn the last policy. {remedy}.")


def episode_rows(data: Dataset, device: str) -> tuple[Tensor, Tensor]:
    """For every row, the first and the last row of its episode. A shuffled row stands alone."""
    starts = episode_starts(data.terminated | data.truncated | (data.returns is None))
    lengths = np.diff(starts, append=len(data.obs))
    first, last = (torch.from_numpy(np.repeat(rows, lengths)).to(device) for rows in (starts, starts + lengths - 1))
    return first, last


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
