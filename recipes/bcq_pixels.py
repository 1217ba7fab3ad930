# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm",
#     "filelock",
# ]
# ///
"""Discrete BCQ on pictures: learn to choose among a few actions from logged pixels.

Q-learning on a fixed log overrates actions that the log rarely shows. BCQ learns how likely the
logged behaviour was to take each action, and lets Q choose only among those that are likely enough.
Each picture goes through convolutions of its own. Q and p share the features that come out.

Fujimoto, Conti, Ghavamzadeh and Pineau, "Benchmarking Batch Deep Reinforcement Learning
Algorithms", arXiv:1910.01708.

    (1) pi(s) = the a with the highest Q(s, a), of those where p(a|s) / max_b p(b|s) >= threshold
    (2) y = r_0 + ... + gamma^(n-1) r_(n-1) + gamma^n (1 - terminated) Q_target(s_n, pi(s_n))
    (3) Q and p minimise  huber(Q(s, a) - y) - log p(a | s) + penalty * logits^2

One addition: p can learn a small log by heart, and then bars good actions. So a tenth of the rows
are kept from p, and used to fit its temperature, called the doubt. The worse p predicts those rows,
the flatter it becomes.

    python bcq_pixels.py --dataset frames.npz --frame-stack 4
    python bcq_pixels.py --dataset breakout.npz --env-id plainrl.envs.minatar:Breakout-v0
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
from collections import deque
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

ALGORITHM = "bcq_pixels"  # Names the runs. Give a changed copy a name of its own.


@dataclass
class Args:
    cnn: bool = True  # Send pictures through convolutions, in place of flattening them.
    frame_stack: int = 1  # How many of the latest observations the policy sees, oldest first.
    obs_keys: tuple[str, ...] = ()  # The members of a Dict observation to use; by default all.
    unlikely_action_threshold: float = 0.3  # 0 allows every action (Double DQN); 1 only clones.
    imitation_logits_penalty: float = 0.01  # Weight of the squared logits in the loss.
    calibrate: bool = True  # Trust p only as far as it predicts rows that it did not train on.
    n_step: int = 10  # Rewards summed before bootstrapping. Shuffled rows allow only 1.
    target_update_freq: int = 320  # Updates between copies of Q to its target.
    gamma: float = 0.99  # Discount per step.
    lr: float = 1e-3  # Adam's learning rate.
    anneal_lr: bool = True  # Lower it linearly to 0, so that the last policy settles.
    batch_size: int = 64  # Transitions per update.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of both networks' hidden layers.
    reward_scale: float | None = None  # Multiplies the rewards; by default the largest becomes 1.
    reward_shift: float | None = None  # Added after scaling. It makes the default scale 1.

    dataset: str | None = None  # An NPZ or HDF5 file. Without one, random steps are used.
    env_id: str | None = None  # The environment to evaluate in; CartPole-v1 without a dataset.
    env_kwargs: JsonFlag = field(default_factory=dict)  # Its options, such as '{"g": 3.0}'.
    num_actions: int | None = None  # How many there are, if there is no environment to say.
    time_limit: int | None = None  # The logged episodes of this length were cut off, not ended.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # What all ends are, timeouts too.
    action_mask: bool = False  # Choose only among the actions that action_mask marks with 1.

    steps: int = 0  # Updates; 0 means 100,000, or 10,000 without a dataset.
    stop_return: float | None = None  # End the run once an evaluation reaches this mean return.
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
    eval_epsilon: float = 0.001  # Share of random actions in evaluation. The export has none.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.

    def __post_init__(self) -> None:
        check_range(self, 1, 1e3, "frame_stack")
        check_range(self, 0, 1, "gamma", "unlikely_action_threshold", "eval_epsilon")
        check_range(self, 0, 1e12, "imitation_logits_penalty")
        check_range(self, 1e-12, 1e12, "lr", "reward_scale", "target_update_freq")
        check_range(self, -1e12, 1e12, "reward_shift", "stop_return")
        check_range(self, 1, 1e5, "n_step", "num_actions")
        check_range(self, 1, 1e6, "batch_size", "hidden_sizes", "eval_episodes", "threads")
        check_range(self, 0, 1e12, "steps", "time_limit")
        check_range(self, 0, 1e12, "seed", "log_freq", "save_freq", "eval_freq", "keep_checkpoints")


class Log(NamedTuple):
    """Logged transitions, one to a row."""

    obs: Tensor  # [rows, obs_dim]
    action: Tensor  # [rows, 1]
    reward: Tensor  # [rows]
    next_obs: Tensor  # [rows, obs_dim]
    terminated: Tensor  # [rows], 1.0 where the task ended. A time limit is not such an end.
    episode: Tensor  # [rows], counted from 0


class Batch(NamedTuple):
    """Transitions that span up to n steps."""

    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch], counted from 0
    reward: Tensor  # [batch], the discounted sum
    next_obs: Tensor  # [batch, obs_dim], after the last of the steps
    discount: Tensor  # [batch], of what follows
    calibrates: Tensor  # [batch], true for the rows that train the doubt


def look_ahead(log: Log, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n rows from each row on, as [batch, n], and which of them lie within its episode.

    Beyond the episode's end, its last row repeats.
    """
    ahead = rows[:, None] + torch.arange(n, device=rows.device)
    last = torch.searchsorted(log.episode, log.episode[rows, None], right=True) - 1
    return torch.minimum(ahead, last), ahead <= last


def n_step_return(log: Log, rows: Tensor, n: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted sum of up to n rewards, the row of the last, and the discount of the rest."""
    ahead, is_real = look_ahead(log, rows, n)
    weights = gamma ** torch.arange(n, device=rows.device) * is_real
    reward = (weights * log.reward[ahead]).sum(1)
    last = ahead[:, -1]
    discount = gamma ** is_real.sum(1) * (1 - log.terminated[last])  # 0 after a terminal.
    return reward, last, discount


def histories(log: Log, rows: Tensor, last: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n observations up to each of `rows`, and the n up to the next_obs of each of `last`.

    At an episode's start, its first observation repeats.
    """
    back = torch.arange(1 - n, 1, device=rows.device)
    first = torch.searchsorted(log.episode, log.episode[rows, None])
    obs = log.obs[torch.maximum(rows[:, None] + back, first)]
    older = log.obs[torch.maximum(last[:, None] + back[1:], first)]
    return obs, torch.cat([older, log.next_obs[last, None]], dim=1)


def is_in_tenth(rows: Tensor) -> Tensor:
    """Picks a fixed tenth of the rows, spread evenly through the log.

    Each row lies 0.618 of the way around a circle from the one before. The golden ratio never
    falls into step with the episodes, as every tenth row could.
    """
    place = rows * 6180 % 10_007  # On a circle of 10,007 places.
    return place > 9000


def join_frames(history: Tensor, members: list[dict]) -> Tensor:
    """Flatten [batch, frames, width] member by member. A mask keeps only its newest frame."""
    widths = [member["size"] // member.get("frames", 1) for member in members]
    columns = []
    for member, frames in zip(members, history.split(widths, dim=2), strict=True):
        columns.append(frames.flatten(1) if "frames" in member else frames[:, -1])
    return torch.cat(columns, dim=1)


def batches(log: Log, rows: Tensor, args: Args, spaces: Spaces) -> Batch:
    reward, last, discount = n_step_return(log, rows, args.n_step, args.gamma)
    action = log.action[rows, 0].long() - spaces.low[0]
    history, next_history = histories(log, rows, last, args.frame_stack)
    obs = join_frames(history, spaces.members)
    next_obs = join_frames(next_history, spaces.members)
    return Batch(obs, action, reward, next_obs, discount, is_in_tenth(rows))


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    net = nn.Sequential()
    for width in args.hidden_sizes:
        net.extend([nn.Linear(inputs, width), nn.ReLU()])
        inputs = width
    return net.append(nn.Linear(inputs, outputs))


def convolutions(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """The Nature DQN's encoder (Mnih et al., 2015) if it fits, else MinAtar's; and its width."""
    is_large = min(height, width) >= 36
    layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 3, 1)]
    features = 512 if is_large else 128
    net = nn.Sequential()
    for filters, kernel, stride in layers:
        net.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])
        channels = filters
        height = (height - kernel) // stride + 1
        width = (width - kernel) // stride + 1
    net.extend([nn.Flatten(), nn.Linear(channels * height * width, features), nn.ReLU()])
    for name, parameter in net.named_parameters():
        if name.endswith("weight"):
            nn.init.orthogonal_(parameter, gain=math.sqrt(2))
        else:
            nn.init.zeros_(parameter)
    return net, features


def as_picture(pixels: Tensor, member: dict) -> Tensor:
    """As floats up to 1, in [batch, channels, height, width]. Stacked frames become channels."""
    picture = pixels.unflatten(1, [1, *member["shape"]])
    if member["channels_last"]:
        picture = picture.movedim(-1, -3)
    return picture.flatten(1, -3) / member["high"]


class Encoder(nn.Module):
    """Rows in, features out. A row has the pictures first, and then the other numbers."""

    def __init__(self, members: list[dict]) -> None:
        super().__init__()
        self.members = members
        self.pictures = [member for member in members if "shape" in member]
        self.numbers = sum(member["size"] for member in members if "shape" not in member)
        self.standardize = Standardizer(self.numbers)
        self.nets = nn.ModuleList()
        self.size = self.numbers  # Of the features.
        for member in self.pictures:
            example = as_picture(torch.zeros(1, member["size"]), member)
            net, features = convolutions(*example.shape[1:])
            self.nets.append(net)
            self.size += features

    def forward(self, rows: Tensor) -> Tensor:
        sizes = [member["size"] for member in self.pictures]
        *pixels, numbers = rows.split([*sizes, self.numbers], dim=1)
        features = []
        for index, member in enumerate(self.pictures):
            features.append(self.nets[index](as_picture(pixels[index], member)))
        if self.numbers > 0:
            features.append(self.standardize(numbers))
        return torch.cat(features, dim=1)

    def join(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        """Flatten a picture, or a dict of members, into the rows that forward takes."""
        if not isinstance(obs, dict):
            return obs.flatten(1)
        names = [member["key"].removeprefix("obs/") for member in self.members]
        return torch.cat([obs[name].flatten(1) for name in names], dim=1)

    def example(self) -> Tensor | dict[str, Tensor]:
        """Two observations in that form."""
        if not self.pictures:
            return torch.zeros(2, self.numbers)
        examples = {}
        for member in self.members:
            shape = member.get("shape", [member["size"]])
            examples[member["key"].removeprefix("obs/")] = torch.zeros(2, *shape)
        if len(examples) > 1:
            return examples
        return torch.zeros(2, *self.pictures[0]["shape"])


class Policy(nn.Module):
    """A raw observation in, an action's id out. Any mask is the observation's last columns."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.first_id = spaces.low[0]
        self.count = spaces.high[0] - self.first_id + 1
        self.threshold = args.unlikely_action_threshold
        self.has_mask = args.action_mask
        self.encoder = Encoder(spaces.members)
        self.q = mlp(self.encoder.size, self.count, args)
        self.behavior = mlp(self.encoder.size, self.count, args)  # The logits of p(a | s).
        self.doubt = nn.Parameter(torch.tensor(0.0)) if args.calibrate else None
        self.unknown = nn.Buffer(torch.zeros(self.count))
        for unseen_id in spaces.unseen:
            self.unknown[unseen_id - self.first_id] = -1e30

    def calibrated(self, logits: Tensor) -> Tensor:
        """The doubt is a log temperature. The factor 10 lets it keep up with the networks."""
        if self.doubt is None:
            return logits
        return logits * (-10 * self.doubt).exp()

    def barred(self, obs: Tensor) -> Tensor:
        """To add to each action's score: far below 0 if never logged, and -inf if illegal."""
        if self.has_mask:
            return torch.where(obs[:, -self.count :] <= 0, -math.inf, self.unknown)
        return self.unknown

    def choose(self, obs: Tensor) -> Tensor:
        """Equation 1, as an index. The likeliest action has ratio 1, so one is always allowed."""
        features = self.encoder(obs)
        barred = self.barred(obs)
        logits = self.calibrated(self.behavior(features)) + barred
        ratio = (logits - logits.amax(-1, keepdim=True)).exp()
        q = self.q(features).nan_to_num().clamp(-1e20, 1e20)  # So that a bar holds for any input.
        return (q + barred).masked_fill(ratio < self.threshold, -math.inf).argmax(-1)

    def forward(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        return self.first_id + self.choose(self.encoder.join(obs))

    def sample(self, obs: Tensor, epsilon: float) -> Tensor:
        """The policy's action or, with probability epsilon, any that is logged and legal."""
        noise = torch.rand(len(obs), self.count + 1, device=obs.device)
        any_action = self.first_id + (noise[:, 1:] + self.barred(obs)).argmax(1)
        return torch.where(noise[:, 0] < epsilon, any_action, self(obs))


def pick(values: Tensor, index: Tensor) -> Tensor:
    """One of each row's values."""
    return values.gather(1, index[:, None]).squeeze(1)


class Agent(nn.Module):
    """Everything that learns. A checkpoint holds its state_dict."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        self.policy = Policy(args, spaces)
        self.target_q = copy.deepcopy(self.policy.q).requires_grad_(False)
        self.target_encoder = copy.deepcopy(self.policy.encoder).requires_grad_(False)
        self.optimizer = Adam(self.policy.parameters(), args.lr)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """The log gets the mean of each tensor that this returns."""
        args = self.args
        policy = self.policy
        is_cloning = args.unlikely_action_threshold == 1
        features = policy.encoder(batch.obs)

        # (3) p learns how likely the logged action was. Calibrating rows train only the doubt.
        logits = policy.behavior(features)
        judged = logits
        if args.calibrate and not is_cloning:
            doubted = policy.calibrated(logits.detach())
            judged = torch.where(batch.calibrates[:, None], doubted, logits)
        imitation_loss = nn.functional.cross_entropy(judged, batch.action)
        logit_size = logits.square().mean()
        loss = imitation_loss + args.imitation_logits_penalty * logit_size
        metrics = dict(imitation_loss=imitation_loss, logit_size=logit_size)

        if not is_cloning:  # If only the likeliest action is allowed, Q is not needed.
            # (2) The policy chooses the next action, and the target network values it.
            with torch.no_grad():
                next_values = self.target_q(self.target_encoder(batch.next_obs))
                next_q = pick(next_values, policy.choose(batch.next_obs))
                target = batch.reward + batch.discount * next_q

            # (3) Q learns what the logged action was worth.
            q = pick(policy.q(features), batch.action)
            q_loss = nn.functional.huber_loss(q, target)
            loss = loss + q_loss
            metrics |= dict(q_loss=q_loss, q_mean=q)

        self.optimizer.minimize(loss)
        return metrics | {"loss": loss}

    # For using a trained agent. These take raw observations and action ids.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        values = self.policy.q(self.policy.encoder(obs))
        return pick(values, action - self.policy.first_id)

    def sample(self, obs: Tensor) -> Tensor:
        return self.policy.sample(obs, self.args.eval_epsilon)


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
        args = replace(args, env_id=args.env_id or "CartPole-v1")
    if args.steps == 0:
        args = replace(args, steps=10_000 if is_demo else 100_000)
    args = set_up(args)

    eval_env = open_env(args, env) if env or args.env_id else None
    if is_demo and eval_env:
        is_simple = args.frame_stack == 1 and not args.action_mask
        require(is_simple, f"a stack or a mask needs a --dataset. {USE_THE_PACKAGE}.")
        data = random_steps(eval_env, args.seed)
    elif data is None:
        data = open_arrays(str(args.dataset))
    require(eval_env or args.stop_return is None, "--stop-return needs an --env-id.")
    log = read_log(args, data)
    notes = notes_on(log, data) | (notes or {})
    if args.n_step > 1 or args.frame_stack > 1:
        require_time_order(log, "give --n-step 1 and --frame-stack 1")
    if not log.reward.any():
        say("The data has no rewards, so this is cloning: --unlikely-action-threshold 1")
        args = replace(args, unlikely_action_threshold=1.0)

    agent = Agent(args, find_spaces(args, log, data, eval_env, notes)).to(args.device)
    fit_numbers(agent.policy.encoder, log)
    agent.target_encoder.load_state_dict(agent.policy.encoder.state_dict())
    scale = find_reward_scale(args, log)
    reward = log.reward.double() * scale + (args.reward_shift or 0)
    log = log._replace(reward=reward.float())
    log = Log(*(column.to(args.device) for column in log))
    notes["reward_multiplier"] = scale
    steps = torch.tensor(args.steps, device=args.device)
    stop_return = math.inf if args.stop_return is None else args.stop_return

    def learn() -> dict[str, Tensor]:
        if args.anneal_lr:
            agent.optimizer.lr.copy_(args.lr * (1 - agent.optimizer.count / steps))
        rows = torch.randint(len(log.obs), (args.batch_size,), device=args.device)
        return agent.update(batches(log, rows, args, agent.spaces))

    with Run(args, agent, eval_env, notes) as run:
        if run.best_return() >= stop_return:  # Before it was resumed.
            return run.finish()
        update = compiled(learn, run, static=[steps, *log])
        for step in run.steps():  # From the newest checkpoint on.
            metrics = update()
            if step % args.target_update_freq == 0:
                agent.target_q.load_state_dict(agent.policy.q.state_dict())
                agent.target_encoder.load_state_dict(agent.policy.encoder.state_dict())

            if run.due(args.log_freq, args.eval_freq):
                run.log(step, metrics)
            if run.due(args.eval_freq):
                run.evaluate(step)
                if run.best_return() >= stop_return:
                    args.steps = step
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
    torch.backends.cudnn.deterministic = True  # Or a resumed run would round differently.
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


# Units. The networks see standardised observations, ids from 0, and rewards up to 1.


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values that a checkpoint can hold."""

    obs_dim: int
    low: list[int]  # The first id, as a list of one.
    high: list[int]  # The last id.
    unseen: list[int] = field(default_factory=list)  # The ids that the log never shows.
    discrete: bool = True
    members: list[dict] = field(default_factory=list)  # Of an observation: see describe_members.


class Standardizer(nn.Module):
    """Centres and scales observations. One that never moved is ignored: its std is infinite."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def fit(self, obs: Tensor) -> None:
        """Fit as many columns as obs has. Any later ones, such as a mask, stay unscaled."""
        std, mean = torch.std_mean(obs, dim=0, correction=0)
        moves = obs.amax(0) - obs.amin(0) > 2e-7 * mean.abs()  # By more than rounding.
        self.mean[: len(mean)] = mean
        self.std[: len(mean)] = std.where(moves, math.inf)
        if not moves.all():
            say(f"Ignoring the observations that never move: {np.flatnonzero(~moves)}")

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std


def action_ids(env: Any) -> range:
    return range(env.action_space.start, env.action_space.start + env.action_space.n)


def find_ids(args: Args, log: Log, data: Mapping, env: gym.Env | None) -> range:
    """The environment's. Without one they start at 0, or at the lowest that is negative."""
    if env:
        return action_ids(env)
    first = min(0, int(log.action.min()))
    if args.action_mask:
        return range(first, first + data["action_mask"].shape[1])
    count = args.num_actions or int(log.action.max()) - first + 1
    require(args.num_actions or count <= 10_000, f"there are {count} ids; number them from 0.")
    return range(first, first + count)


def find_spaces(args: Args, log: Log, data: Mapping, env: gym.Env | None, notes: dict) -> Spaces:
    ids = find_ids(args, log, data, env)
    require(args.num_actions in (None, len(ids)), f"there are {len(ids)} ids; drop --num-actions.")
    logged = log.action.unique().tolist()
    is_valid = log.action.shape[1] == 1 and set(logged) <= set(ids)
    remedy = "check --num-actions and --env-id. For continuous actions, use iql.py"
    require(is_valid, f"not every action is one id from {ids[0]} to {ids[-1]}; {remedy}.")
    members = find_members(args, data, env, notes, len(ids))
    width = sum(member["size"] // member.get("frames", 1) for member in members)
    problem = f"an observation should have {width} values, and the log's has {log.obs.shape[1]}"
    require(width == log.obs.shape[1], f"{problem}. {USE_THE_PACKAGE}.")
    if args.action_mask:
        masks = log.obs[:, -len(ids) :]
        is_legal = masks.gather(1, log.action.long() - ids[0]).flatten() > 0
        row = is_legal.int().argmin()
        require(is_legal.all(), f"the action_mask forbids the action of row {row}; 1 means legal.")
    unseen = sorted(set(ids) - set(logged))
    if unseen:
        say(f"Warning: these ids never occur in the data, and are never chosen: {unseen[:20]}")
    obs_dim = sum(member["size"] for member in members)
    return Spaces(obs_dim, [ids[0]], [ids[-1]], unseen, members=members)


def find_members(args: Args, data: Mapping, env: Any, notes: dict, choices: int) -> list[dict]:
    """An observation's layout: by the environment, the package's notes, or the log's shape."""
    if not env and "observations" in notes:
        return notes["observations"]
    obs = np.asarray(data["observations" if "observations" in data else "states"])
    if not env:
        dtype: Any = np.uint8 if obs.dtype in (np.uint8, bool) else np.float32
        space = gym.spaces.Box(0, max(obs.max(), 0) or 1, obs.shape[1:], dtype)
        return describe_members(space, args, choices)
    members = env.get_wrapper_attr("members")
    has_several = len(members) - args.action_mask > 1
    is_in_doubt = args.dataset and has_several and "observations" not in notes
    require(not is_in_doubt, f"the order of the log's members is unknown. {USE_THE_PACKAGE}.")
    if obs.ndim > 2 and "shape" in members[0]:
        has_shape = list(obs.shape[1:]) == members[0]["shape"][1 - obs.ndim :]
        has_scale = (obs.max() > 1) == (members[0]["high"] > 1)
        require(has_shape and has_scale, "save the pictures in the environment's shape and scale.")
    return members


def find_reward_scale(args: Args, log: Log) -> float:
    """Unless a flag says otherwise, the largest becomes 1: Huber's loss underrates larger ones."""
    if args.reward_scale or args.reward_shift is not None:
        return args.reward_scale or 1.0
    return 1 / (float(log.reward.abs().max()) or 1)


def fit_numbers(encoder: Encoder, log: Log) -> None:
    """Standardise what is neither a picture nor a mask. Each frame of a stack is treated alike."""
    numbers = [member for member in encoder.members if "shape" not in member]
    start = sum(member["size"] // member.get("frames", 1) for member in encoder.pictures)
    columns = []
    for member in numbers:
        if member["key"] != "action_mask":
            frames = member.get("frames", 1)
            width = member["size"] // frames
            columns += list(range(start, start + width)) * frames
            start += width
    if columns:
        encoder.standardize.fit(log.obs[:, columns].float())


# Data. The script reads whole transitions, one to a row.

USE_THE_PACKAGE = "`plainrl bcq-pixels` takes the same flags and reads more kinds of data"


def open_arrays(path: str) -> Mapping:
    require(os.path.isfile(path), f"there is no file {path}. {USE_THE_PACKAGE}.")
    if path.lower().endswith((".h5", ".hdf5")):
        require_package("h5py")
        with suppress(OSError):
            return importlib.import_module("h5py").File(path)
    require(zipfile.is_zipfile(path), f"{path} is no whole NPZ or HDF5 file. {USE_THE_PACKAGE}.")
    return np.load(path)


def read_array(data: Mapping, *names: str) -> np.ndarray:
    """The first of these arrays that the data has, as [rows, width] of bytes or of float32."""
    present = [name for name in names if name in data]
    require(present, f"the data has no array called {' or '.join(names)}. {USE_THE_PACKAGE}.")
    name = present[0]
    try:
        array = np.ascontiguousarray(data[name])
        if array.dtype in (np.uint8, bool):
            return array.view(np.uint8).reshape(len(array), -1)
        array = array.astype(np.float32, copy=False)
        rows = array.reshape(len(array), -1)
    except Exception as error:  # A damaged file fails in many ways.
        raise UsageError(f"cannot read {name} ({error}). {USE_THE_PACKAGE}.") from None
    is_finite = np.isfinite(rows).all(1)
    require(is_finite.all(), f"{name} is not finite in row {is_finite.argmin()}; fix that row.")
    return rows


def read_log(args: Args, data: Mapping) -> Log:
    obs = read_array(data, "observations", "states")
    terminated, ends = read_ends(args, data)
    next_obs = obs  # If every row is a terminal, it is never used.
    if not terminated.all():
        next_obs = read_array(data, "next_observations", "next_states")
    if "action_mask" in data and not args.action_mask:
        say("Warning: the data's action_mask is used only with --action-mask.")
    if args.action_mask:  # The mask travels at the end of the observation.
        obs = np.hstack([obs, read_array(data, "action_mask") > 0])
        next_obs = np.hstack([next_obs, read_array(data, "next_action_mask") > 0])
    action = read_array(data, "actions").astype(np.float32)
    reward = read_array(data, "rewards").astype(np.float32).ravel()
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
    """A log to try the script on."""
    ids = action_ids(env)
    actions = np.random.default_rng(seed).integers(ids.start, ids.stop, (count, 1))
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
    is_discrete = isinstance(actions, gym.spaces.Discrete)
    remedy = "make them one Discrete in make_env. A Box of floats needs iql.py"
    require(is_discrete, f"the actions are {actions}; {remedy}.")
    made = JoinMembers(made, args)
    flat: Any = FlatEnv(made)
    flat.close = weakref.finalize(flat, made.close)  # It closes once, even if the run is refused.
    return flat


def action_counts(space: Any) -> np.ndarray:
    """How many ids each dimension of a discrete action has."""
    require(not isinstance(space, gym.spaces.Box), "--action-mask needs discrete actions; drop it.")
    if isinstance(space, gym.spaces.MultiBinary):
        return np.full(space.shape, 2).ravel()
    return np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)


def read_mask(info: dict, counts: np.ndarray, has_ended: bool) -> np.ndarray:
    """1 for each legal id. After an episode's end no action follows, so any mask will do."""
    if has_ended and "action_mask" not in info:
        return np.ones(counts.sum(), bool)
    remedy = "put it there, or train through `plainrl`, which also asks action_masks()"
    require("action_mask" in info, f"info has no action_mask; {remedy}.")
    mask = np.hstack(info["action_mask"]) > 0
    require(len(mask) == counts.sum(), f"the action_mask must have {counts.sum()} values.")
    has_choice = np.logical_or.reduceat(mask, counts.cumsum() - counts)  # In each dimension.
    require(has_ended or has_choice.all(), "the action_mask allows no action; end the episode.")
    return mask


def leaves(tree: object, name: str = "obs") -> dict:
    """The members of a nested observation or space, by names such as obs/arm/angle."""
    if not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    found: dict = {}
    for key, branch in branches:
        found |= leaves(branch, f"{name}/{key}")
    return found


def describe_picture(space: Any, frames: int) -> dict:
    """How convolutions read this member, or nothing if it is no picture of 4 x 4 or more."""
    shape = space.shape
    if len(shape) < 2 or isinstance(space, gym.spaces.MultiDiscrete):
        return {}
    channels_last = False
    if len(shape) > 2:  # They are last in 84 x 84 x 3 and in 10 x 10 x 4, and first in 3 x 84 x 84.
        first, middle, last = shape[-3:]
        channels_first = first < min(middle, last) or (middle == last and first != last)
        channels_last = not channels_first
    if min(shape[-3:-1] if channels_last else shape[-2:]) < 4:
        return {}
    high = float(np.max(getattr(space, "high", 1)))
    return {
        "shape": [frames, *shape] if frames > 1 else list(shape),
        "channels_last": channels_last,
        "high": high if 0 < high < 2**16 else 1.0,
        "dtype": str(space.dtype) if space.dtype in (bool, np.uint8) else "float32",
    }


def describe_members(space: gym.Space, args: Args, choices: int) -> list[dict]:
    """The layout of a row: the pictures, the other members by name, and a mask of `choices` ids."""
    spaces = leaves(space)
    keys = set() if args.obs_keys else set(spaces)
    for name in args.obs_keys:
        named = {key for key in spaces if f"{key}/".startswith(f"obs/{name}/")}
        require(named, f"--obs-keys has {name}, which is not among {list(spaces)}, without obs/.")
        keys |= named
    if args.action_mask:
        keys.discard("obs/action_mask")

    members = []
    for key in sorted(keys):
        require(spaces[key].shape is not None, f"{key} has no shape; leave it out with --obs-keys.")
        size = args.frame_stack * int(gym.spaces.flatdim(spaces[key]))
        member = {"key": key, "size": size, "frames": args.frame_stack}
        if args.cnn:
            member |= describe_picture(spaces[key], args.frame_stack)
        members.append(member)
    members.sort(key=lambda member: "shape" not in member)
    if args.cnn and "shape" not in members[0]:
        say("Warning: the observation has no picture of 4 x 4 or more, so --cnn does nothing.")
    if args.action_mask:
        members.append({"key": "action_mask", "size": choices})
    return members


def check_box(value: np.ndarray, space: Any) -> None:
    """A wrapper may scale or transpose a picture, and leave the space as it was."""
    is_scaled = value.dtype.kind == "f" and space.dtype == np.uint8 and (value % 1).any()
    if value.ndim > 1 and (value.shape != space.shape or is_scaled):
        raise UsageError(f"an observation does not fit {space}; update the observation_space.")


class JoinMembers(gym.Wrapper):
    """Gives each observation as one row: each member with its latest frames, and then any mask."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.counts = action_counts(env.action_space) if args.action_mask else np.zeros(0, int)
        self.spaces = leaves(env.observation_space)
        self.members = describe_members(env.observation_space, args, int(self.counts.sum()))
        self.seen = [member for member in self.members if member["key"] != "action_mask"]
        is_bytes = all(member.get("dtype") in ("bool", "uint8") for member in self.seen)
        self.dtype = np.uint8 if is_bytes else np.float32
        size = sum(member["size"] for member in self.members)
        self.observation_space = gym.spaces.Box(0, 1, (size,), self.dtype)
        self.frames = {member["key"]: deque[np.ndarray]() for member in self.seen}
        self.reset(seed=0)  # A missing mask should show at once.

    def join(self, obs: Any, info: dict, has_ended: bool) -> np.ndarray:
        given = leaves(obs)
        columns: list[np.ndarray] = []
        for key, frames in self.frames.items():
            if isinstance(self.spaces[key], gym.spaces.Box):
                check_box(np.asarray(given[key]), self.spaces[key])
                frame = np.asarray(given[key]).flatten()
            else:
                frame = np.asarray(gym.spaces.flatten(self.spaces[key], given[key]))
            if frames:
                frames.popleft()
            while len(frames) < self.args.frame_stack:  # At an episode's start it repeats.
                frames.append(frame)
            columns += frames
        if self.args.action_mask:
            columns.append(read_mask(info, self.counts, has_ended))
        return np.concatenate(columns, dtype=self.dtype, casting="unsafe")

    def reset(self, **options: Any) -> tuple:
        obs, info = self.env.reset(**options)
        for frames in self.frames.values():
            frames.clear()
        return self.join(obs, info, False), info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.join(obs, info, terminated or truncated), reward, terminated, truncated, info


class FlatEnv(gym.ObservationWrapper):
    """Takes flat actions, and gives flat arrays and plain numbers. All must be finite."""

    def observation(self, obs: Any) -> np.ndarray:
        row = obs  # JoinMembers has made it. Pictures of bytes stay bytes.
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
            action = policy.sample(torch.from_numpy(obs)[None], agent.args.eval_epsilon)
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
    "q_loss": "losses/q_loss",
    "imitation_loss": "losses/imitation_loss",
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
        if "action_table" in self.notes:  # `plainrl convert` joined several columns into one id.
            table = torch.tensor(self.notes["action_table"])
            policy.register_forward_hook(lambda module, obs, ids: table[ids])
        any_batch = {0: torch.export.Dim("batch")}
        obs = policy.encoder.example()
        sizes = dict.fromkeys(obs, any_batch) if isinstance(obs, dict) else any_batch
        program = torch.export.export(policy, (obs,), dynamic_shapes=[sizes])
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
