# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm", "filelock"]
# ///
"""Discrete batch-constrained Q-learning (BCQ): learn to choose among a few actions from logged data.

Q-learning on a fixed log overrates actions that the log rarely shows. BCQ learns how likely the logged behaviour was to
take each action, and lets Q choose only among those that are likely enough.

Fujimoto, Conti, Ghavamzadeh and Pineau, "Benchmarking Batch Deep Reinforcement Learning Algorithms", arXiv:1910.01708.

    (1) pi(s) = the a with the highest Q(s, a) among those with p(a | s) / max_b p(b | s) >= threshold
    (2) y = r_0 + gamma r_1 + ... + gamma^(n-1) r_(n-1) + gamma^n (1 - terminated) Q_target(s_n, pi(s_n))
    (3) Q and p minimise  huber(Q(s, a) - y) - log p(a | s) + penalty * logits^2

One addition: p can learn a small log by heart, and then bars good actions. So it does not train on a tenth of the rows.
Those train one number instead, its doubt, which flattens p as far as it fails to predict them.

    python bcq_discrete.py
    python bcq_discrete.py --dataset logs.npz --num-actions 5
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
import re
import shlex
import signal
import sys
import threading
import time
import tomllib
import traceback
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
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

ALGORITHM = "bcq_discrete"  # Names the runs. Give a changed copy a name of its own.

# TensorBoard also gets these metrics under CleanRL's tags, so that runs overlay.
CLEANRL_TAGS = {"steps_per_second": "charts/SPS", "q_loss": "losses/q_loss", "imitation_loss": "losses/imitation_loss"}


@dataclass
class Args:
    unlikely_action_threshold: float = 0.3  # 0 allows every action (Double DQN); 1 only the likeliest (cloning).
    imitation_logits_penalty: float = 0.01  # Weight of the squared logits in the loss.
    calibrate: bool = True  # Trust the behaviour model only as far as it predicts rows that it was not trained on.
    # Rewards summed before bootstrapping: 10, or 1 when the rows are shuffled.
    n_step: Annotated[int | None, arg(aliases=["--estimation-step"])] = None
    target_update_freq: int = 320  # Updates between copies of Q to its target.
    gamma: Annotated[float, arg(aliases=["--discount-factor"])] = 0.99  # Discount per step.
    lr: Annotated[float, arg(aliases=["--learning-rate"])] = 1e-3  # Adam's learning rate.
    anneal_lr: bool = True  # Lower it linearly to 0, so that the last policy settles.
    batch_size: int = 64  # Transitions per update.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of the hidden layers of both networks.
    reward_scale: float | None = None  # Train on reward * scale + shift. By default the largest becomes 1.
    reward_shift: float | None = None  # With a shift, the scale is 1 unless it is given.

    # An .npz or HDF5 file, or a Minari id or folder. Without one, random steps are used.
    dataset: Annotated[str | None, arg(aliases=["--load-buffer-name"])] = None
    # Environment to evaluate in, or module:Name-v0. CartPole-v1 when there is no dataset.
    env_id: Annotated[str | None, arg(aliases=["--task"])] = None
    env_kwargs: Annotated[dict, JSON_FLAG] = field(default_factory=dict)  # Its options, as in '{"g": 3.0}'.
    num_actions: int | None = None  # How many actions exist. Else the environment's, else up to the highest logged id.
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.
    cnn: bool = False  # Send pictures through a convolutional encoder, in place of flattening them.
    frame_stack: int = 1  # How many of the latest observations the policy sees, oldest first.
    obs_keys: tuple[str, ...] = ()  # The members of a Dict observation to use; by default all.
    action_mask: bool = False  # Choose only among the actions that the array action_mask, or the info's, marks with 1.

    steps: int = 0  # Updates; 0 is 100,000 on a dataset, else 10,000.
    stop_return: float | None = None  # End the run once an evaluation reaches this mean return.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA where it works.
    threads: int = 1  # CPU threads; more pay only on cores that nothing else uses.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    precision: Literal["float32", "mixed"] = "float32"  # mixed lets matrix products use bfloat16 or TF32.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint.
    log_freq: int = 1_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 10_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: Annotated[int, arg(aliases=["--test-num"])] = 100  # Episodes per evaluation.
    # Share of random actions in evaluation. The exported policy is greedy.
    eval_epsilon: Annotated[float, arg(aliases=["--eps-test", "--eval-eps"])] = 0.001
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values that a checkpoint can hold."""

    obs_parts: list[dict]  # An observation's members, in the order in which they are joined: pictures, numbers, mask.
    low: list[float]  # The lowest action in each dimension; for discrete ones, the first id.
    high: list[float]
    discrete: bool = False
    unseen: list[int] = field(default_factory=list)  # Action ids that the log never shows.

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)


class Log(NamedTuple):
    """The logged transitions, one to a row."""

    obs: Tensor  # [rows, obs_dim]
    action: Tensor  # [rows, act_dim]
    reward: Tensor  # [rows]
    next_obs: Tensor  # [rows, obs_dim]
    terminated: Tensor  # [rows], 1.0 where the task ended. A time limit is not such an end.
    episode: Tensor  # [rows], counted up from 0


class Batch(NamedTuple):
    """Transitions that span up to n steps."""

    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch], counted from 0
    reward: Tensor  # [batch], the discounted sum
    next_obs: Tensor  # [batch, obs_dim], after the last of the steps
    discount: Tensor  # [batch], of what follows
    calibrates: Tensor  # [batch], true for a fixed, scattered tenth of the log


def look_ahead(log: Log, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n rows from each row on, as [batch, n], held at the episode's last row; and which of them are real."""
    ahead = rows[:, None] + torch.arange(n, device=rows.device)
    last = torch.searchsorted(log.episode, log.episode[rows, None], right=True) - 1
    return torch.minimum(ahead, last), ahead <= last


def n_step_return(log: Log, rows: Tensor, n: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted sum of up to n rewards, the row of the last, and the discount of what follows: 0 at a terminal."""
    ahead, real = look_ahead(log, rows, n)
    reward = (gamma ** torch.arange(n, device=rows.device) * real * log.reward[ahead]).sum(1)
    return reward, ahead[:, -1], gamma ** real.sum(1) * (1 - log.terminated[ahead[:, -1]])


def histories(log: Log, rows: Tensor, ends: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The latest n observations at `rows`, and after the steps `ends`. At an episode's start the first one repeats."""
    back, first = torch.arange(1 - n, 1, device=rows.device), torch.searchsorted(log.episode, log.episode[rows, None])
    before_end = log.obs[torch.maximum(ends[:, None] + back[1:], first)]
    return log.obs[torch.maximum(rows[:, None] + back, first)], torch.cat([before_end, log.next_obs[ends, None]], 1)


def join_frames(history: Tensor, parts: list[dict]) -> Tensor:
    """[batch, frames, width] as [batch, obs_dim]: each member with its frames, and of a mask only the newest."""
    pieces = history.split([part["size"] // part.get("frames", 1) for part in parts], dim=2)
    return torch.cat([x.flatten(1) if "frames" in part else x[:, -1] for part, x in zip(parts, pieces, strict=True)], 1)


def batches(log: Log, rows: Tensor, args: Args, spaces: Spaces) -> Batch:
    reward, ends, discount = n_step_return(log, rows, args.n_step or 1, args.gamma)
    obs, next_obs = (join_frames(each, spaces.obs_parts) for each in histories(log, rows, ends, args.frame_stack))
    action = log.action[rows, 0].long() - int(spaces.low[0])
    return Batch(obs, action, reward, next_obs, discount, calibrates=rows * 6180 % 10007 > 9000)  # A hash.


class Standardizer(nn.Module):
    """Centres and scales observations. A column that never moved is ignored, so a later drift in it does no harm."""

    def __init__(self, size: int, clip: float = 1e6) -> None:
        super().__init__()
        self.mean, self.std, self.clip = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size)), clip

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std.where(self.std > 0, math.inf)).clamp(-self.clip, self.clip)


def mlp(inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden_sizes, outputs]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])  # The output layer is linear.


def convolutions(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """The Nature DQN's encoder (Mnih et al., 2015) where it fits, else MinAtar's; and its number of features."""
    large, net = min(height, width) >= 36, nn.Sequential()
    for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1)]:
        net.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    net.extend([nn.Flatten(), nn.Linear(channels * height * width, features := 512 if large else 128), nn.ReLU()])
    for layer in (layer for layer in net if isinstance(layer, nn.Conv2d | nn.Linear)):
        nn.init.orthogonal_(layer.weight, gain=math.sqrt(2))
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return net, features


class Encoder(nn.Module):
    """A raw observation in, features out. Numbers are standardised; with --cnn, pictures go through convolutions."""

    def __init__(self, spaces: Spaces, clip: float = 1e6) -> None:
        super().__init__()
        self.parts, pixels = spaces.obs_parts, [part["size"] for part in spaces.obs_parts if "shape" in part]
        self.sizes = [*pixels, spaces.obs_dim - sum(pixels)]  # Of each picture, and of all the numbers after them.
        self.mask_size = self.parts[-1]["size"] if self.parts[-1]["key"] == "action_mask" else 0
        self.standardize, self.nets, self.size = Standardizer(self.sizes[-1], clip), nn.ModuleList(), self.sizes[-1]
        for index, size in enumerate(pixels):
            net, features = convolutions(*self.picture(torch.zeros(1, size), index).shape[1:])
            self.nets.append(net)
            self.size += features

    def adapt(self, mean: Tensor, std: Tensor) -> None:
        """Standardise the numbers by these from now on. A mask stays as it is."""
        is_mask = torch.arange(len(mean), device=mean.device) >= len(mean) - self.mask_size
        self.standardize.load_state_dict({"mean": mean.masked_fill(is_mask, 0), "std": std.masked_fill(is_mask, 1)})

    def picture(self, pixels: Tensor, index: int) -> Tensor:
        """As floats up to 1, in [batch, channels, height, width]. Stacked frames become channels."""
        part = self.parts[index]
        picture = pixels.unflatten(1, [1, *part["shape"]])
        return (picture.movedim(-1, -3) if part["channels_last"] else picture).flatten(1, -3) / part["high"]

    def forward(self, obs: Tensor) -> Tensor:
        *pictures, numbers = obs.split(self.sizes, dim=1)
        features = [net(self.picture(pictures[index], index)) for index, net in enumerate(self.nets)]
        return torch.cat([*features, self.standardize(numbers)] if self.sizes[-1] else features, dim=1)

    def flatten(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        """An exported policy takes a picture as the environment gives it, and a dict where there is more than that."""
        if isinstance(obs, dict):
            return torch.cat([obs[part["key"].removeprefix("obs/")].flatten(1) for part in self.parts], dim=1)
        return obs.flatten(1)

    def unflatten(self, obs: Tensor) -> Tensor | dict[str, Tensor]:
        pieces = zip(self.parts, obs.split([part["size"] for part in self.parts], dim=1), strict=True)
        named = {p["key"].removeprefix("obs/"): x.unflatten(1, p.get("shape", [-1])).clone() for p, x in pieces}
        return obs if not self.nets else named if len(named) > 1 else named.popitem()[1]


class Policy(nn.Module):
    """A raw observation in, the id of an action out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.first_id, self.count = int(spaces.low[0]), int(spaces.high[0] - spaces.low[0]) + 1
        self.threshold, self.encoder = args.unlikely_action_threshold, Encoder(spaces)
        self.q = mlp(self.encoder.size, args.hidden_sizes, self.count)
        self.behavior = mlp(self.encoder.size, args.hidden_sizes, self.count)  # The logits of p(a | s).
        self.doubt = nn.Parameter(torch.tensor(0.0)) if args.calibrate else None
        unseen = torch.tensor(spaces.unseen).long() - self.first_id  # Nothing is known of an id that was never logged.
        self.unknown = nn.Buffer(torch.zeros(self.count).index_fill(0, unseen, -1e30), persistent=False)

    def calibrated(self, logits: Tensor) -> Tensor:
        """The doubt is a log temperature. The factor 10 lets it keep up with the networks."""
        return logits if self.doubt is None else logits * (-10 * self.doubt).exp()

    def barred(self, obs: Tensor) -> Tensor:
        """To add to a score of each action: far below 0 for one that was never logged, and lower yet if illegal."""
        return self.unknown.where(obs[:, -self.count :] > 0, -math.inf) if self.encoder.mask_size else self.unknown

    def choose(self, obs: Tensor) -> Tensor:
        """Equation 1, as an index. The likeliest action has ratio 1, so one is always allowed."""
        features, barred = self.encoder(obs), self.barred(obs)
        logits = self.calibrated(self.behavior(features)) + barred
        ratio = (logits - logits.amax(-1, keepdim=True)).exp()
        return (self.q(features) + barred).masked_fill(ratio < self.threshold, -math.inf).argmax(-1)

    def forward(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        return self.first_id + self.choose(self.encoder.flatten(obs))


class Agent(nn.Module):
    """Everything that learns. Checkpoints hold its modules, parameters and buffers, and its optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.target_q = copy.deepcopy(self.policy.q).requires_grad_(False)
        self.target_encoder = copy.deepcopy(self.policy.encoder).requires_grad_(False)
        self.optimizer = Adam(self.policy.parameters(), args.lr)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        args, policy = self.args, self.policy
        features = policy.encoder(batch.obs)

        # (3) p learns how likely the logged action was. The rows that calibrate it train only the doubt.
        judged = logits = policy.behavior(features)
        if not (cloning := args.unlikely_action_threshold == 1) and args.calibrate:
            judged = torch.where(batch.calibrates[:, None], policy.calibrated(logits.detach()), logits)
        imitation_loss, logit_size = nn.functional.cross_entropy(judged, batch.action), logits.square().mean()
        loss = imitation_loss + args.imitation_logits_penalty * logit_size
        if cloning:  # Only the likeliest action is allowed, so there is no need for Q.
            self.optimizer.minimize(loss)
            return means(loss=loss, imitation_loss=imitation_loss, logit_size=logit_size)

        # Q learns what the action was worth.
        q = policy.q(features).gather(1, batch.action[:, None]).squeeze(1)
        q_loss = nn.functional.huber_loss(q, self.target(batch))
        self.optimizer.minimize(loss := loss + q_loss)
        return means(loss=loss, q_loss=q_loss, imitation_loss=imitation_loss, logit_size=logit_size, q_mean=q)

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        """Equation 2. The policy chooses the next action, and the target network values it."""
        next_q = self.target_q(self.target_encoder(batch.next_obs))
        return batch.reward + batch.discount * next_q.gather(1, self.policy.choose(batch.next_obs)[:, None]).squeeze(1)

    def errors(self, batch: Batch) -> dict[str, Tensor]:
        """On transitions kept out of training, these show overfitting where there is no simulator."""
        td_error = self.q_value(batch.obs, batch.action + self.policy.first_id) - self.target(batch)
        errors = means(held_out_action_error=(self.policy.choose(batch.obs) != batch.action).float())
        return errors | (means(held_out_td_error=td_error.square()) if self.args.unlikely_action_threshold < 1 else {})

    # For using a trained agent. These take raw observations and action ids.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.policy.q(self.policy.encoder(obs)).gather(1, action[:, None] - self.policy.first_id).squeeze(1)

    def sample(self, obs: Tensor) -> Tensor:
        """The policy's action or, with probability --eval-epsilon, any that is logged and legal."""
        noise = torch.rand(len(obs), self.policy.count + 1, device=obs.device)
        any_action = self.policy.first_id + (noise[:, 1:] + self.policy.barred(obs)).argmax(1)
        return torch.where(noise[:, 0] < self.args.eval_epsilon, any_action, self.policy(obs))


def scale_rewards(args: Args, log: Log) -> tuple[Log, float]:
    """Unless a flag says otherwise, the largest becomes 1: the Huber loss would underrate rare ones beyond that."""
    reward, scale = log.reward.double(), float(args.reward_scale or 1)
    if args.reward_scale is None and args.reward_shift is None:
        scale /= float(reward.abs().max()) or 1
    return log._replace(reward=(reward * scale + (args.reward_shift or 0)).float()), scale


def train(args: Args, data: Mapping | None = None, env: Callable[..., gym.Env] | None = None) -> dict:
    """Train, write the run folder and return its summary. `data` holds arrays by name; `env` makes an environment."""
    if args.dataset is None and data is None:
        args = replace(args, env_id=args.env_id or (None if env else "CartPole-v1"), steps=args.steps or 10_000)
    check_range(args, "[0, 1]", "gamma", "unlikely_action_threshold", "eval_epsilon")
    check_range(args, "[0, inf)", "imitation_logits_penalty")
    check_range(args, "(0, inf)", "lr", "batch_size", "hidden_sizes", "target_update_freq", "reward_scale")
    check_range(args, "(-inf, inf)", "reward_shift", "stop_return")
    check_range(args, "[1, 100000]", "n_step", "frame_stack", "num_actions")
    args = set_up(replace(args, steps=args.steps or 100_000))

    log, spaces, statistics, facts, eval_env = load_data(args, data, env)
    require(eval_env or args.stop_return is None, "--stop-return needs evaluations; give an --env-id, or drop it.")
    args = replace(args, n_step=args.n_step or (10 if facts["episodes"] else 1))
    one_step = args.n_step == args.frame_stack == 1
    require(one_step or facts["episodes"], "--n-step and --frame-stack need rows in time order; use 1.")
    if facts["about"].get("no_rewards"):
        say("The data has no rewards, so this is cloning: --unlikely-action-threshold 1")
        args = replace(args, unlikely_action_threshold=1.0)
    agent = Agent(args, spaces := id_spaces(args, log, spaces)).to(args.device)
    if numbers := [part for part in spaces.obs_parts if "shape" not in part]:
        mean, std = (join_frames(each.expand(1, args.frame_stack, -1), numbers)[0] for each in statistics.values())
        agent.policy.encoder.adapt(mean, std)
        agent.target_encoder.adapt(mean, std)
    if eval_env:
        try_step(eval_env, agent)
    log, scale = scale_rewards(args, log)
    rows, held_out = split_rows(log, args.device, hold_out=eval_env is None)
    check_batch = batches(log, held_out, args, spaces)
    log = Log(*(column.to(args.device) for column in log))
    steps = torch.tensor(args.steps, device=args.device)

    def learn() -> dict[str, Tensor]:
        if args.anneal_lr:
            agent.optimizer.lr.copy_(args.lr * (1 - agent.optimizer.count / steps))
        chosen = rows[torch.randint(len(rows), (args.batch_size,), device=args.device)]
        return agent.update(batches(log, chosen, args, spaces))

    def stop_if_reached() -> None:
        if args.stop_return is not None and run.best() >= args.stop_return:
            args.steps = run.step

    update = compiled(learn, args, static=[steps, rows, *log])
    with Run(args, agent, eval_env, facts | {"reward_multiplier": scale}) as run:
        stop_if_reached()
        for step in run.steps():  # From the newest checkpoint on; it also saves them.
            run.metrics = update()
            if step % args.target_update_freq == 0:
                agent.target_q.load_state_dict(agent.policy.q.state_dict())
                agent.target_encoder.load_state_dict(agent.policy.encoder.state_dict())

            if run.due(args.log_freq, args.eval_freq):
                with frozen(agent) as cpu_copy:
                    run.log(run.metrics | ({} if eval_env else cpu_copy.errors(check_batch)))
            if run.due(args.eval_freq):
                run.evaluate()
                stop_if_reached()
        return run.finish()


# ======================================================================================================================
# The algorithm ends here. Below: the optimiser and compiling, environments and data, the run folder, main().
# ======================================================================================================================


class UsageError(Exception):
    """The user's input is wrong. The message names the cause and the remedy."""


class TrainingError(Exception):
    """Training cannot go on. The last checkpoint is intact."""


class Interrupted(BaseException):
    """A signal stopped the run. The arguments are its number and the run folder."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def check_range(args: Args, interval: str, *names: str) -> None:
    """Require each named setting, where it is given, to lie in an interval such as "(0, 1]". NaN lies in none."""
    low, high = map(float, interval[1:-1].split(","))
    for name in (name for name in names if vars(args).get(name) is not None):
        for x in np.ravel(vars(args)[name]):
            inside = low < x < high or (x == low and interval[0] == "[") or (x == high and interval[-1] == "]")
            require(inside, f"--{name.replace('_', '-')} is {x}; give a value in {interval}.")


def say(message: str) -> None:
    with suppress(OSError):  # If nobody is listening any more, that is no reason to stop.
        tqdm.write(message, sys.stderr if message.startswith(("Warning:", "Error:", "Stopped.")) else sys.stdout)
        sys.stdout.flush()


# The optimiser and compiling


def set_up(args: Args) -> Args:
    """Choose the device, and seed everything."""
    check_range(args, "(0, inf)", "steps", "eval_episodes", "threads")
    check_range(args, "[0, 4294967296)", "seed", "log_freq", "save_freq", "eval_freq", "keep_checkpoints")
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", args.device), f"--device is {args.device}; use cpu, cuda or cuda:N.")
    device = args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.ones(1, device=device).add(1).item()  # A GPU can be present, and too old or too new for this torch.
    except (AssertionError, RuntimeError) as error:
        require(args.device == "auto", f"--device {args.device} does not work here ({error!s:.100}); use cpu.")
        device = "cpu"
    torch.backends.cudnn.deterministic = True  # Or a resumed run's convolutions would round differently.
    torch.set_float32_matmul_precision("medium" if args.precision == "mixed" else "highest")
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    return replace(args, device=device, steps=int(args.steps))


class Adam(nn.Module):
    """torch.optim.Adam's rule, written out because torch.compile splits its graph at every torch.optim step."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, max_grad_norm: float = 0.0, eps: float = 1e-8) -> None:
        super().__init__()
        self.weights, self.max_grad_norm, self.eps = list(parameters), max_grad_norm, eps
        self.lr, self.count = nn.Buffer(torch.tensor(lr)), nn.Buffer(torch.tensor(0))  # A graph freezes Python numbers.
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))

    def minimize(self, loss: Tensor) -> None:
        """Take one step down the gradient of the loss, for this optimiser's parameters alone."""
        grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        with torch.no_grad():
            if self.max_grad_norm > 0:
                norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
                grads = tuple(grad * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0) for grad in grads)
            self.count.add_(1)
            mean_bias, square_bias = (1 - (self.count * math.log(beta)).exp() for beta in (0.9, 0.999))  # beta^count
            step_size, correction = self.lr / mean_bias, square_bias.rsqrt()
            for index, (weight, grad) in enumerate(zip(self.weights, grads, strict=True)):
                mean = getattr(self, f"mean_{index}").lerp_(grad, 0.1)
                square = getattr(self, f"square_{index}").lerp_(grad.square(), 0.001)
                weight.sub_(step_size * mean / (square.sqrt() * correction + self.eps))


def means(**metrics: Tensor) -> dict[str, Tensor]:
    """Metrics stay tensors on the device: reading one would make the host wait for it."""
    return {name: values.detach().mean() for name, values in metrics.items()}


def compiled(update: Callable[..., dict], args: Args, static: Iterable[Tensor] = ()) -> Callable[..., dict]:
    """The losses, their gradients and the optimisers' steps as one graph, which a GPU replays in one launch."""
    if not args.compile:
        return update
    say("The first update compiles: up to a minute, or seconds once cached. --no-compile skips this.")
    torch.compiler.reset()  # An earlier run's graphs would count against the limit on recompiling.
    torch._dynamo.config.trace_autograd_ops = True  # Lets Adam.minimize's gradient into the graph.
    logging.getLogger("torch._inductor.scheduler").disabled = True  # Without a compiler it prints pages.
    for tensor in static:
        torch._dynamo.mark_static_address(tensor, guard=False)  # Or a CUDA graph would copy it on each replay.
    # On a CPU: call the kernels from C++, and skip checks and trial builds. Everywhere: draw as eager mode does.
    on_cpu = {"cpp_wrapper": True, "size_asserts": False, "cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
    options: dict = {"fallback_random": True} | (on_cpu if args.device == "cpu" else {"triton.cudagraphs": True})

    @torch.compile(fullgraph=True, dynamic=False, options=options)
    def graph(*inputs: object) -> tuple[list[str], Tensor]:
        results = update(*inputs)
        return list(results), torch.stack(list(results.values()))

    def replay(*inputs: object) -> dict:
        try:
            if args.compile:
                torch.compiler.cudagraph_mark_step_begin()
                names, values = graph(*inputs)
                return dict(zip(names, values.clone().unbind(), strict=True))  # The next replay overwrites its output.
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            args.compile = False
            say(f"Warning: cannot compile, so the update runs eager, and slower: {str(error).splitlines()[0]}")
        return update(*inputs)

    return replay


# Environments


def members(tree: object, name: str = "obs") -> dict:
    """The members of a nested observation or space, by sorted names such as obs/arm/angle."""
    if not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {name: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return dict(sorted(item for key, branch in branches for item in members(branch, f"{name}/{key}").items()))


def describe(obs_space: gym.Space, actions: gym.Space, args: Args) -> Spaces:
    """An observation becomes one row: Box members flattened and discrete ones one-hot, each with its latest frames."""
    parts, found, stack = [], members(obs_space), [args.frame_stack] * (args.frame_stack > 1)
    wanted = tuple(f"obs/{name}/" for name in args.obs_keys) or ("obs/",)
    known = all(any(f"{key}/".startswith(name) for key in found) for name in wanted)
    require(known, f"--obs-keys names no member; choose among {', '.join(key[4:] for key in found)}.")
    for key, space in found.items():
        if not f"{key}/".startswith(wanted) or (args.action_mask and key == "obs/action_mask"):
            continue
        require(space.shape is not None, f"{key} is a {type(space).__name__}; leave it out with --obs-keys.")
        part = {"key": key, "size": args.frame_stack * int(gym.spaces.flatdim(space))}
        part["one_hot_start"] = np.array(getattr(space, "start", None)).tolist()
        part |= {"counts": space.nvec.ravel().tolist()} if hasattr(space, "nvec") else {}
        shape, high = space.shape, float(np.max(getattr(space, "high", 1)))
        # Channels are last in 84 x 84 x 3 and in 10 x 10 x 4, and first in 3 x 84 x 84.
        last = len(shape) > 2 and not (shape[-3] < min(shape[-2:]) or shape[-3] != shape[-2] == shape[-1])
        if args.cnn and len(shape) > 1 and min(shape[-3:-1] if last else shape[-2:]) >= 4:  # A picture.
            part |= {"shape": [*stack, *shape], "channels_last": last, "high": high if 0 < high < 2**16 else 1.0}
            part["dtype"] = str(space.dtype) if space.dtype in (bool, np.uint8) else "float32"
        parts.append(part | ({"frames": args.frame_stack} if stack else {}))
    require(not args.cnn or any("shape" in part for part in parts), "--cnn needs a picture of 4 x 4 or more; drop it.")
    parts.sort(key=lambda part: "shape" not in part)
    if not isinstance(actions, gym.spaces.Discrete):
        raise UsageError(f"the actions are {actions}, not Discrete; for continuous ones use iql.py.")
    mask = [{"key": "action_mask", "size": int(actions.n), "one_hot_start": None}] * args.action_mask
    return Spaces(parts + mask, [int(actions.start)], [int(actions.start + actions.n - 1)], discrete=True)


class FlatEnv(gym.Wrapper):
    """Gives each observation as one row, in which pictures stay bytes if they can, and takes flat actions."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.spaces, self.args = describe(env.observation_space, env.action_space, args), args
        found, parts = members(env.observation_space), self.spaces.obs_parts[: -1 if args.action_mask else None]
        self.members = {part["key"]: found[part["key"]] for part in parts}
        is_box = isinstance(env.observation_space, gym.spaces.Box)
        self.plain = is_box and args.frame_stack == 1 and not args.action_mask
        self.dtype = np.uint8 if all(part.get("dtype") in ("bool", "uint8") for part in parts) else np.float32
        self.observation_space = gym.spaces.Box(0, 1, (self.spaces.obs_dim,), self.dtype)
        self.action_type = env.action_space.dtype, env.action_space.shape or ()

    def flatten(self, obs: object, info: dict, ended: bool) -> np.ndarray:
        if self.plain:
            return np.array(obs, self.dtype).ravel()
        frame = [np.array(gym.spaces.flatten(space, members(obs)[key])) for key, space in self.members.items()]
        self.frames: list = [*self.frames[1:], frame] if self.frames else [frame] * self.args.frame_stack
        columns = [column for history in zip(*self.frames, strict=True) for column in history]
        if self.args.action_mask:
            counts = np.subtract(self.spaces.high, self.spaces.low) + 1
            columns.append(np.hstack(info.get("action_mask", [1] * counts.sum()) if ended else info["action_mask"]) > 0)
            legal = ended or np.logical_or.reduceat(columns[-1], counts.cumsum() - counts).all()
            require(legal, "the action_mask allows no action, and the episode has not ended")
        return np.concatenate(columns, dtype=self.dtype, casting="unsafe")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.frames = []
        return self.flatten(obs, info, False), info

    def step(self, action: np.ndarray) -> tuple:
        dtype, shape = self.action_type
        obs, reward, terminated, truncated, info = self.env.step(np.array(action, dtype).reshape(shape)[()])
        return self.flatten(obs, info, terminated or truncated), reward, terminated, truncated, info


def make_env(args: Args, env: Callable[..., gym.Env] | None) -> FlatEnv:
    sys.path.append(os.getcwd())  # For module:Name-v0.
    try:
        made = (env or partial(gym.make, str(args.env_id), disable_env_checker=True))(**args.env_kwargs)
        flat = FlatEnv(made, args)
        flat.close = weakref.finalize(flat, made.close)  # type: ignore  # Closes once, and at the latest on exit.
        require(len(flat.reset(seed=0)[0]) == flat.spaces.obs_dim, "its observations do not fit its space")
    except Exception as error:
        raise UsageError(f"cannot start the environment ({error!r}); check --env-id and --env-kwargs.") from error
    return flat


def try_step(env: FlatEnv, agent: Agent) -> None:
    """A wrong step should show now, and not at the first evaluation. The action is the first legal one."""
    try:
        env.step(np.add(agent.spaces.low, np.argmax(env.reset(seed=0)[1].get("action_mask", 0))))
    except Exception as error:
        raise UsageError(f"the environment's step does not follow Gymnasium's API ({error!r}); mend it.") from error


@contextmanager
def frozen(agent: Agent) -> Iterator[Agent]:
    """A copy on the CPU, with random numbers of its own: watching a run must not change it."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield copy.deepcopy(agent).cpu().eval().requires_grad_(False)


def evaluate(agent: Agent, env: FlatEnv, episodes: int) -> dict:
    """Play the same seeded episodes every time. One that has no time limit is scored over 30,000 steps."""
    longest = (env.spec and env.spec.max_episode_steps) or 30_000
    (returns, lengths), success = np.zeros((2, episodes)), np.full(episodes, math.nan)
    for episode in range(episodes):
        (obs, _), ended = env.reset(seed=1_000_000 + episode), False
        while not ended:
            obs, reward, terminated, truncated, info = env.step(agent.sample(torch.from_numpy(obs)[None])[0].numpy())
            returns[episode], lengths[episode] = returns[episode] + np.sum(reward), lengths[episode] + 1
            success[episode] = np.min(info.get("is_success", info.get("success", success[episode])))
            ended = terminated or truncated or lengths[episode] == longest
    scores = {"eval_return": returns.mean(), "eval_return_std": returns.std(), "eval_length": lengths.mean()}
    return scores | ({} if np.isnan(success).all() else {"eval_success": np.mean(success > 0)})


# Data

NAMES = {  # What files call each array, in any letter case. The first name that is present is used.
    "obs": ["observations", "states", "obs", "observation", "state"],
    "action": ["actions", "action", "act"],
    "reward": ["rewards", "reward", "rew"],
    "next_obs": ["next_observations", "next_states", "next_obs", "obs_next", "next_observation", "next_state"],
    "terminated": ["terminations", "terminated", "terminateds", "is_terminal"],
    "truncated": ["truncations", "truncated", "truncateds", "timeouts", "timeout"],
    "done": ["terminals", "terminal", "dones", "done"],  # Either kind of end.
    "mask": ["action_mask"],
    "next_mask": ["next_action_mask"],
}
COLUMNS = "obs", "action", "reward", "next_obs", "terminated", "truncated"
OTHER_ENDS = "done|termin|trunc|time_?out|episode|traj|reset|^masks|(^|_)(ep|id|end|last|first|start)s?(_|$)"
WIDER = "`plainrl bcq-discrete` takes the same flags and reads more layouts, and `plainrl convert` other formats"


def load_data(args: Args, data: Mapping | None, env: Callable[..., gym.Env] | None) -> tuple:
    """The Log, its Spaces, the observations' statistics, facts for the summary, and any environment to evaluate in."""
    eval_env = make_env(args, env) if env or args.env_id else None
    source = os.path.expanduser(str(args.dataset)) if data is None else "the data"
    try:
        if data is None and eval_env and args.dataset is None:
            require(args.frame_stack == 1 and not args.action_mask, "give a --dataset for a stack or a mask.")
            data = random_steps(eval_env, args.seed)
        elif data is None and (os.path.isdir(source) or re.search(r"-v\d+$", source)):
            data, eval_env = read_minari(args, source, eval_env)
        elif data is None:
            is_hdf5 = source.lower().endswith((".h5", ".hdf5"))
            require(os.path.exists(source), f"there is no {source}; give its path with --dataset.")
            require(is_hdf5 or zipfile.is_zipfile(source), f"{source} is no whole NPZ or HDF5 file; {WIDER}.")
            data = importlib.import_module("h5py").File(source) if is_hdf5 else np.load(source)
        log, spaces, statistics, facts = make_log(args, data, eval_env)
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in as many ways as there are decoders.
        remedy = "run: pip install h5py 'minari[hdf5,arrow]' pillow" if isinstance(error, ImportError) else WIDER
        raise UsageError(f"cannot read {source} ({error}); {remedy}.") from error
    return log, spaces, statistics, facts, eval_env


def random_steps(env: FlatEnv, seed: int, count: int = 100_000) -> dict[str, np.ndarray]:
    """A log to try the script on."""
    say(f"No --dataset: collecting {count:,} steps of a random policy.")
    (low, high), rng = np.array([env.spaces.low, env.spaces.high]), np.random.default_rng(seed)
    rows, (obs, _) = [], env.reset(seed=seed)
    for action in rng.integers(low, high + 1, (count, 1)):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def read_minari(args: Args, source: str, env: FlatEnv | None) -> tuple[dict, FlatEnv | None]:
    """A Minari dataset as flat arrays, and its environment. Of the code that it names, only gym.Env classes run."""
    minari = importlib.import_module("minari")
    folder = Path(source if os.path.isdir(source) else minari.storage.get_dataset_path(source), "data")
    metadata = json.loads((folder / "metadata.json").read_text())
    require({"observation_space", "action_space"} <= set(metadata), f"{source} records no spaces; save it again.")
    recorded, rows = minari.MinariDataset(folder), []
    require(isinstance(recorded.observation_space, gym.spaces.Box), f"{source} observes no single Box; {WIDER}.")
    notes: dict = {"spaces": asdict(describe(recorded.observation_space, recorded.action_space, args))}
    for each in recorded.iterate_episodes():
        obs, cut = each.observations, np.append(each.truncations[:-1], True)
        rows.append((obs[:-1], each.actions, each.rewards, obs[1:], each.terminations, cut))
    try:
        if not env and (spec := recorded.env_spec):
            makers = [gym.envs.registration.load_env_creator(x.entry_point) for x in (spec, *spec.additional_wrappers)]
            require(all(isinstance(x, type) and issubclass(x, gym.Env) for x in makers), "it names other code")
            env = make_env(args, partial(gym.make, spec))
            notes["reference_returns"] = [metadata[x] for x in ("ref_min_score", "ref_max_score") if x in metadata]
    except Exception as error:
        say(f"Warning: training without the dataset's environment ({error}). Give an --env-id.")
    arrays = dict(zip(COLUMNS, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return arrays | {"plainrl": json.dumps(notes)}, env


def read_arrays(data: Mapping) -> dict[str, np.ndarray]:
    """The arrays that have a name in NAMES, checked, and as float32. Pictures of bytes stay bytes."""
    keys, arrays = {key.lower(): key for key in data}, {}
    found = {role: keys[name] for role, names in NAMES.items() for name in reversed(names) if name in keys}
    for role in "obs", "action", "reward":
        require(role in found, f"the data has no array of {NAMES[role][0]}, only {', '.join(keys):.300}; {WIDER}.")
    unknown = [key for key in keys.values() if key not in found.values() and re.search(OTHER_ENDS, key.lower())]
    require(not unknown or set(COLUMNS) <= set(found), f"{unknown} may mark the episodes; {WIDER}.")
    for role, key in found.items():
        require(not isinstance(array := data[key], Mapping), f"{key} is a group of arrays; {WIDER}.")
        is_bytes = "obs" in role and (array := np.asarray(array)).dtype in (np.uint8, bool)
        arrays[role] = array.view(np.uint8) if is_bytes else np.ascontiguousarray(array, np.float32)
        array = arrays[role].reshape(len(array), -1)
        rows, is_flag = len(arrays["obs"]), role in ("terminated", "truncated", "done")
        fits = len(array) == rows and (array.size == rows or not (is_flag or role == "reward"))
        require(fits, f"{key} has the shape {array.shape}, which does not fit {rows} observations; {WIDER}.")
        good = np.isin(array[:, 0], (0, 1)) if is_flag else np.isfinite([array.min(1), array.max(1)]).all(0)
        require(good.all(), f"{key} is not {'0 or 1' if is_flag else 'finite'} in row {good.argmin()}; mend that row.")
    return arrays


def find_ends(args: Args, arrays: dict[str, np.ndarray], env: FlatEnv | None) -> tuple[np.ndarray, np.ndarray, bool]:
    """Which rows are terminals, which end an episode for any reason, and whether the rows are shuffled."""
    obs, rows = arrays["obs"], np.arange(len(arrays["obs"]))
    truncated, done = (arrays.get(role, 0 * rows).ravel() > 0 for role in ("truncated", "done"))
    terminated = done & ~truncated if done[truncated].all() else done  # Some libraries call every time-out done.
    terminated = arrays.get("terminated", terminated).ravel() > 0
    flagged = terminated | truncated | done
    marks_cuts = {"terminated", "truncated"} <= set(arrays) or (flagged & ~terminated).any()
    end = flagged.copy()
    if "next_obs" in arrays:  # An episode also ends where the following row is not what came next.
        slack, blocks = 0.05 * obs[:: 1 + len(obs) // 1000].std(0), np.array_split(rows[:-1], 1 + obs.size // 10**7)
        end[:-1] |= ~np.concatenate([np.isclose(arrays["next_obs"][i], obs[i + 1], 1e-6, slack).all(1) for i in blocks])
    shuffled = (end & ~flagged).sum() > (~flagged).sum() / 2
    require(marks_cuts or not (shuffled and args.time_limit), "--time-limit needs rows in time order; add truncations.")

    age = rows - np.maximum.accumulate(rows * np.roll(end, 1)) + 1  # Steps since the episode began.
    if not marks_cuts and (limit := args.time_limit or (env and env.spec and env.spec.max_episode_steps)):
        terminated &= age % limit > 0  # Taking a time limit for a terminal would bias every value.
        end |= (age % limit == 0) & ("next_obs" not in arrays)
    has_flags = {"terminated", "truncated", "done"} & set(arrays)
    require(has_flags and (marks_cuts or end.any()), f"the data marks no episode's end; {WIDER}.")
    if args.episode_ends != "auto":
        terminated = (flagged if shuffled else end) & (args.episode_ends == "terminal")
    elif not marks_cuts and age.max() > 1 and (age[terminated] == age.max()).sum() >= max(2, end.sum() / 10):
        raise UsageError(f"many episodes last {age.max()} steps; give that --time-limit, or --episode-ends terminal.")
    return terminated, end | (rows == rows[-1]), shuffled


def make_log(args: Args, data: Mapping, env: FlatEnv | None) -> tuple[Log, Spaces, dict[str, Tensor], dict]:
    check_range(args, "(0, inf)", "time_limit")
    arrays = read_arrays(data)
    about = json.loads(str(np.asarray(data.get("plainrl", "{}"))))  # The notes of `plainrl convert`.
    about |= {key: np.asarray(data[key]).astype(str).tolist() for key in ("obs_names", "action_names") if key in data}
    stated = about.pop("spaces", None)
    spaces = env.spaces if env else Spaces(**stated) if stated else guess_spaces(args, arrays)
    if (picture := spaces.obs_parts[0].get("shape")) and (obs := arrays["obs"]).ndim > 2:
        same = list(obs.shape[1:]) == picture[1 - obs.ndim :] and (obs.max() > 1) == (spaces.obs_parts[0]["high"] > 1)
        require(same, "the pictures differ from the environment's in shape or scale; save them as it gives them.")
    arrays = {role: array.reshape(len(array), -1) for role, array in arrays.items()}
    obs, action, reward, next_obs = arrays["obs"], arrays["action"], arrays["reward"][:, 0], arrays.get("next_obs")
    sizes = [part["size"] // args.frame_stack for part in spaces.obs_parts if part["key"] != "action_mask"]
    ours, theirs = (obs.shape[1], action.shape[1]), (sum(sizes), 1)
    require(ours == theirs, f"a row has {ours} observations and actions, not {theirs}; check --env-id. {WIDER}.")
    if len(spaces.obs_parts) > 1:
        say(f"Taking the observations' columns as {', '.join(part['key'] for part in spaces.obs_parts)}")
    if about.pop("ends_assumed", False):  # The log that it was made from did not tell cut-offs from terminals.
        del arrays["truncated"]
    terminated, end, shuffled = find_ends(args, arrays, env)
    returns = np.bincount(np.cumsum(end) - end, reward)
    if args.action_mask:
        require("mask" in arrays, "the data has no action_mask; add it, or drop --action-mask.")
        obs, known = np.hstack([obs, arrays["mask"] > 0]), {"next_obs", "next_mask"} <= set(arrays)
        next_obs = np.hstack([arrays["next_obs"], arrays["next_mask"] > 0]) if known else None
    if next_obs is None:  # The following row holds it, except after a cut-off. After a terminal it is never used.
        keep = np.flatnonzero(terminated | ~end)
        require(len(keep) and not shuffled, "few rows have a successor; add next_observations or next_action_mask.")
        next_obs = obs[np.where(end[keep], keep, keep + 1)]
        end = end[keep] | (np.diff(keep, append=len(end) + 1) > 1)
        obs, action, reward, terminated = obs[keep], action[keep], reward[keep], terminated[keep]
    log = Log(*map(torch.from_numpy, (obs, action, reward, next_obs, terminated.astype("f4"), np.cumsum(end) - end)))

    given = [np.asarray(data[key], np.float32).ravel() for key in ("state_mean", "state_std") if key in data]
    numbers = log.obs[
        :, sum(part["size"] for part in spaces.obs_parts if "shape" in part) // args.frame_stack :
    ].float()
    given = [] if args.cnn or args.action_mask else given
    std, mean = torch.std_mean(numbers, dim=0, correction=0) if numbers.numel() else numbers[[0, 0]]
    mean, std = (torch.from_numpy(each).expand_as(mean) for each in given) if given else (mean, std)
    moves = numbers.amax(0) - numbers.amin(0) > 1e-6 * mean.abs()  # By more than rounding.
    digest = hashlib.sha256()
    for array in obs, action, reward, next_obs, terminated, end & ~terminated, *given:
        digest.update(np.ascontiguousarray(array).data)
    facts = {"transitions": len(obs), "episodes": None if shuffled else len(returns), "about": about}
    facts |= {"return_range": 0.0 if shuffled else float(np.ptp(returns)), "data_checksum": digest.hexdigest()[:16]}
    counts = f"{terminated.sum():,} terminals, {(end & ~terminated).sum():,} cut-offs"
    episodes = "shuffled" if shuffled else f"{len(returns):,} episodes with a mean return of {returns.mean():,.1f}"
    if not about.pop("described", False):  # By the package.
        say(f"Data: {len(obs):,} transitions, {episodes}, {counts}, {len(arrays['obs']) - len(obs):,} dropped rows")
    return log, spaces, {"mean": mean, "std": std * moves}, facts


def split_rows(log: Log, device: str, hold_out: bool) -> tuple[Tensor, Tensor]:
    """Rows to train on, and some to check on: 5% of the episodes or, with few of those, of the rows."""
    rng, rows = np.random.default_rng(0), np.arange(len(log.obs))
    group = log.episode.numpy() if log.episode[-1] + 1 >= 20 else rows
    held = np.isin(group, rng.choice(group[-1] + 1, (group[-1] + 1) // 20 if hold_out else 0, replace=False))
    check = rng.permutation(rows[held] if held.any() else rows[:20])[:2048]  # Under 20 rows, none can be spared.
    return torch.from_numpy(rows[~held]).to(device), torch.from_numpy(check)


def guess_spaces(args: Args, arrays: dict[str, np.ndarray]) -> Spaces:
    """Without an environment. Ids start at 0, or at the lowest negative one."""
    obs, first, last = arrays["obs"], min(0, int(arrays["action"].min())), int(arrays["action"].max())
    count = args.num_actions or (arrays["mask"].shape[1] if args.action_mask and "mask" in arrays else last - first + 1)
    require(args.num_actions or count <= 10_000, f"the action ids reach {last}; number them from 0.")
    box = gym.spaces.Box(0, max(obs.max(), 0) or 1, obs.shape[1:], obs.dtype.type)
    return describe(box, gym.spaces.Discrete(count, start=first), args)


def id_spaces(args: Args, log: Log, spaces: Spaces) -> Spaces:
    """Check the logged actions against the ids that exist, and against their masks."""
    ids = torch.arange(int(spaces.low[0]), int(spaces.high[0]) + 1)
    require(args.num_actions in (None, len(ids)), f"the task has {len(ids)} actions; drop --num-actions.")
    row = (valid := torch.isin(log.action[:, 0], ids)).int().argmin()
    problem = f"the action in row {row} is {log.action[row, 0]:g}, which is no id from {ids[0]} to {ids[-1]}"
    require(valid.all(), f"{problem}; check --num-actions and --env-id, or for continuous actions use iql.py.")
    if args.action_mask:
        valid = log.obs[:, -len(ids) :].gather(1, log.action.long() - ids[0])[:, 0] > 0
        valid &= (log.next_obs[:, -len(ids) :] > 0).any(1) | (log.terminated > 0)
        problem = f"in row {valid.int().argmin()} the action_mask forbids the logged action, or every next one"
        require(valid.all(), f"{problem}; mend it. 1 marks a legal action.")
    if unseen := ids[~torch.isin(ids, log.action)].tolist():
        say(f"Warning: these action ids never occur in the data, and are never chosen: {unseen[:20]}")
    return replace(spaces, unseen=unseen)


# The run folder

FORMAT_VERSION = 3
SOURCE = Path(__file__).read_bytes() if "__file__" in globals() else b""  # Read now, since it may be edited meanwhile.
MAY_CHANGE = "steps|resume|run_dir|dataset|device|threads|compile|precision|workers|track|wandb_.*|keep_checkpoints"
MAY_CHANGE += "|log_freq|save_freq|eval_.*|script.*"  # The settings that may change on resuming.


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, whenever the process dies."""
    try:
        with open(unfinished := path.with_name(".partial"), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise TrainingError(f"cannot write {path} ({error.strerror}); make room, and go on with --resume.") from error


def read_checkpoint(path: Path) -> dict | None:
    """None if it is damaged. torch.save writes checksums, but torch.load does not look at them."""
    try:
        with zipfile.ZipFile(path) as archive:
            require(not archive.testzip(), "its checksum differs")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        say(f"Warning: {path} is damaged, or cannot be read ({error}); trying the one before.")
        return None


def examples(policy: Policy, count: int) -> Tensor:
    """Fixed random observations, spread like the real ones."""
    encoder, generator = policy.encoder, torch.Generator().manual_seed(0)
    *pictures, noise = torch.rand(count, sum(encoder.sizes), generator=generator).split(encoder.sizes, 1)
    pictures = [(part["high"] * picture).round() for part, picture in zip(encoder.parts, pictures, strict=False)]
    return torch.cat([*pictures, encoder.standardize.mean.cpu() + encoder.standardize.std.cpu() * (6 * noise - 3)], 1)


def probe(agent: Agent) -> dict[str, list]:
    """Some of the agent's answers. Weights alone do not say what computed with them, so tools check against these."""
    with frozen(agent) as agent:
        action = agent.policy(obs := examples(agent.policy, 64))
        answers = {"action": action.tolist()}
        with suppress(AttributeError, TypeError, RuntimeError):  # Training does not need it, so an edit may break it.
            answers["value"] = agent.q_value(obs, action).tolist()
    return answers


class Run(ExitStack):
    """Counts the steps, and keeps the log, checkpoints and policies in one folder. Checkpoints also hold `parts`."""

    def __init__(self, args: Args, agent: Agent, eval_env: FlatEnv | None, facts: dict, **parts: Any) -> None:
        super().__init__()
        self.args, self.agent, self.eval_env, self.facts = args, agent, eval_env, facts
        self.parts = parts | {name: part for name, part in vars(agent).items() if hasattr(part, "state_dict")}
        if bare := [nn.Parameter(part, False) for part in vars(agent).values() if isinstance(part, Tensor)]:
            self.parts["tensors"] = nn.ParameterList(bare)  # These share memory with the agent's plain tensors.
        self.step = self.previous_step = self.signal = 0
        self.rows: dict[int, dict] = {}  # The log, by step.
        self.metrics: dict = {}  # The update's newest.
        settings = {"algorithm": ALGORITHM, **asdict(args), "data_checksum": facts.get("data_checksum")}
        settings |= {"script_checksum": hashlib.sha256(SOURCE).hexdigest()[:16], "wandb_id": os.urandom(4).hex()}
        self.settings = json.loads(json.dumps(settings, default=str))

        name = f"{ALGORITHM}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        folder = self.folder = Path(args.run_dir or f"runs/{name}").expanduser()
        begun = (folder / "checkpoints").is_dir()  # A run that saved nothing may be overwritten, and nothing else.
        files = ["checkpoints/step_*", "*.pt2"] if begun else ["args.json", "script.py", "summary.json", "*.pt2"]
        used = any(path for file in files for path in folder.glob(file))
        require(args.resume or not used, f"{folder} already holds a run; add --resume, or choose another --run-dir.")
        require(begun or not args.resume, "--resume needs the --run-dir of a run that has begun.")
        wandb = importlib.util.find_spec("wandb")  # The folder that it leaves behind has no origin.
        require(not args.track or (wandb and wandb.origin), "--track needs wandb; run: pip install wandb")
        self.restore()
        try:
            (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except OSError as error:
            problem = "another process is running it" if isinstance(error, filelock.Timeout) else error.strerror
            raise UsageError(f"cannot use {folder} ({problem}); choose another --run-dir.") from error

        if self.step and (old := folder / "script.py").exists() and old.read_bytes() != SOURCE:
            say(f"Warning: the script has changed since step {self.step:,}, and the run goes on with it.")
            old.replace(folder / f"script_until_{self.step}.py")
        write_whole(folder / "script.py", SOURCE)
        write_whole(folder / "args.json", json.dumps(self.settings, indent=2).encode())
        if args.track:
            options = {"id": self.settings["wandb_id"], "name": folder.name, "config": self.settings, "resume": "allow"}
            options |= {"project": args.wandb_project_name, "entity": args.wandb_entity, "sync_tensorboard": True}
            self.enter_context(importlib.import_module("wandb").init(**options))
        self.board = self.enter_context(SummaryWriter(str(folder), purge_step=self.step + 1))
        for number in {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                self.callback(signal.signal, number, signal.signal(number, self.stop_soon))
        if eval_env:
            self.enter_context(eval_env)
        self.clock = self.step, time.time()
        say(f"{'Resuming' if args.resume else 'Starting'} {folder} at step {self.step:,} on {args.device}")

    def checkpoints(self) -> list[Path]:
        paths = (path for path in self.folder.glob("checkpoints/step_*.pt") if path.stem[5:].isdigit())
        return sorted(paths, key=lambda path: int(path.stem[5:]))

    def restore(self) -> None:
        for path in reversed(self.checkpoints()):
            if saved := read_checkpoint(path):
                break
        else:
            require(not self.checkpoints(), f"every checkpoint in {self.folder} is damaged; start a new run.")
            return
        upgrade = shlex.join(["plainrl", "upgrade", str(self.folder)])
        require(saved["format_version"] == FORMAT_VERSION, f"another version made this run; first run: {upgrade}")
        for name, then in saved["settings"].items():
            same = self.settings.get(name) == then or re.fullmatch(MAY_CHANGE, name)
            require(same, f"{name} was {then}, not {self.settings.get(name)}; restore it, or start a new run.")
        require(self.args.steps >= saved["step"], f"the run is at step {saved['step']}; give at least as many --steps.")
        try:
            for name, part in ({"agent": self.agent} | self.parts).items():
                part.load_state_dict((saved | saved["parts"])[name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise UsageError(f"the agent has changed ({error!r:.300}); resume with the run's own script.py.") from error
        self.step, self.metrics = saved["step"], saved["metrics"]
        self.settings["wandb_id"] = saved["settings"].get("wandb_id") or self.settings["wandb_id"]
        self.rows = {row["step"]: row for row in json.loads(saved["log"])}
        torch.set_rng_state(saved["rng"])
        np.random.set_state(saved["numpy_rng"])
        if saved["cuda_rng"] is not None and self.args.device != "cpu":
            torch.cuda.set_rng_state(saved["cuda_rng"], self.args.device)

    def stop_soon(self, number: int, _: object) -> None:
        if self.signal and number == signal.SIGINT:  # A second Ctrl-C does not wait for the step's end.
            raise Interrupted(number, self.folder)
        self.signal = number

    def steps(self, stride: int = 1) -> Iterator[int]:
        """Each step that is left. Checkpoints are made between two, so a resumed run repeats the original exactly."""
        bar = self.enter_context(tqdm(total=self.args.steps, initial=self.step, unit="step", disable=None))
        while self.step < self.args.steps:
            self.previous_step, self.step = self.step, min(self.step + stride, self.args.steps)
            yield self.step
            bar.update(self.step - self.previous_step)
            if (stop := self.signal) or self.due(self.args.save_freq):
                self.save()
            if stop:
                raise Interrupted(stop, self.folder)

    def due(self, *intervals: int) -> bool:
        return self.step == self.args.steps or any(n and self.step // n > self.previous_step // n for n in intervals)

    @contextmanager
    def saving_on_failure(self, whole_step: int) -> Iterator[None]:
        """For acting in an environment. No update is under way then, so the run can be saved as it stands."""
        try:
            yield
        except (Exception, Interrupted) as error:
            if whole_step:
                self.step = whole_step
                self.save()
            if self.signal:  # A signal can also break an environment.
                raise Interrupted(self.signal, self.folder) from error
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"the environment or the policy failed ({error!r} at {place.filename}:{place.lineno})"
            raise TrainingError(f"{problem}; mend it, and go on with --resume.") from error

    def evaluate(self) -> None:
        if self.eval_env and "eval_return" not in self.rows.get(self.step, {}):
            with self.saving_on_failure(self.step), frozen(self.agent) as agent:
                scores = evaluate(agent, self.eval_env, self.args.eval_episodes)
                require(math.isfinite(scores["eval_return"]), "a reward is not finite")
                if scores["eval_return"] > self.best():
                    self.export("policy_best.pt2")
            if scale := self.facts["about"].get("reference_returns"):  # Those of a random policy and of an expert.
                scores["eval_score"] = 100 * (scores["eval_return"] - scale[0]) / (scale[1] - scale[0])
            self.log(scores)

    def best(self) -> float:
        return max((row.get("eval_return", -math.inf) for row in self.rows.values()), default=-math.inf)

    def latest(self) -> dict[str, float]:
        return {name: value for row in self.rows.values() for name, value in row.items()}

    def log(self, metrics: Mapping) -> None:
        """Add to this step's row of the log."""
        values = {name: float(value) for name, value in metrics.items()}
        if bad := [name for name, value in values.items() if not math.isfinite(value)]:
            raise TrainingError(f"{bad[0]} is not finite at step {self.step:,}; start anew with a lower --lr.")
        (step, then), self.clock = self.clock, (self.step, time.time())
        values["seconds"] = self.latest().get("seconds", 0.0) + self.clock[1] - then
        if self.step not in self.rows:
            values["steps_per_second"] = (self.step - step) / max(self.clock[1] - then, 1e-9)
        new = {name: value for name, value in values.items() if name not in self.rows.get(self.step, {})}
        self.rows.setdefault(self.step, {"step": self.step}).update(values)
        table = csv.DictWriter(text := io.StringIO(), list(self.latest()))
        table.writeheader()
        table.writerows(self.rows.values())
        write_whole(self.folder / "training_log.csv", text.getvalue().encode())
        for name, value in new.items():
            self.board.add_scalar(name, value, self.step)
            if tag := CLEANRL_TAGS.get(name):
                self.board.add_scalar(tag, value, self.step)
        self.board.flush()
        say(f"step {self.step:,}: " + ", ".join(f"{name} {value:.5g}" for name, value in values.items()))

    def identity(self) -> dict:
        about = {"format_version": FORMAT_VERSION, "settings": self.settings, "spaces": asdict(self.agent.spaces)}
        return about | {"probe": probe(self.agent)}

    def save(self) -> None:
        weights = {name: tensor.cpu() for name, tensor in self.agent.state_dict().items()}
        if any(tensor.isnan().any() for tensor in weights.values()):
            raise TrainingError(f"a weight is NaN at step {self.step:,}; start anew with a lower --lr.")
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        kind, key, *rest = np.random.get_state()
        state = self.identity() | {
            "step": self.step,
            "agent": weights,
            "parts": parts,
            "facts": self.facts,
            "log": json.dumps(list(self.rows.values())),
            "metrics": {name: float(value) for name, value in self.metrics.items()},
            "rng": torch.get_rng_state(),
            "cuda_rng": None if self.args.device == "cpu" else torch.cuda.get_rng_state(self.args.device),
            "numpy_rng": (kind, np.array(key).tolist(), *rest),
        }
        torch.save(state, content := io.BytesIO())
        write_whole(self.folder / "checkpoints" / f"step_{self.step}.pt", content.getvalue())
        newest_first = [path for path in reversed(self.checkpoints()) if int(path.stem[5:]) <= self.step]
        keep = self.args.keep_checkpoints or len(newest_first)
        for path in newest_first[keep:]:
            path.unlink()

    def export(self, name: str) -> None:
        """A file that acts on any batch of raw observations, and needs only torch."""
        with frozen(self.agent) as agent:
            if table := self.facts["about"].get("action_table"):  # The log had several columns for each id.
                agent.policy.register_forward_hook(lambda _, obs, ids: torch.tensor(table)[ids])
            obs, batch = agent.policy.encoder.unflatten(examples(agent.policy, 2)), {0: torch.export.Dim("batch")}
            shapes = dict.fromkeys(obs, batch) if isinstance(obs, dict) else batch
            program = torch.export.export(agent.policy, (obs,), dynamic_shapes=[shapes])
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # These, and whole paths, would tell of this machine's folders.
        paths = {key: Path(path).name for key in ("dataset", "run_dir", "run") if (path := self.settings.get(key))}
        about = self.facts.get("about", {}) | self.identity() | {"settings": self.settings | paths}
        torch.export.save(program, content := io.BytesIO(), extra_files={"policy.json": json.dumps(about)})
        write_whole(self.folder / name, content.getvalue())

    def finish(self) -> dict:
        self.evaluate()  # Unless the last step has been evaluated.
        self.export("policy.pt2")
        best = self.best() if self.eval_env else None
        summary: dict = {"steps": self.step, "eval_return": None, "best_eval_return": best}
        summary |= {"compiled": self.args.compile, "observations": self.agent.spaces.obs_parts, **self.latest()}
        summary |= self.facts | self.facts.get("about", {}) | {"run_dir": str(self.folder)}
        write_whole(self.folder / "summary.json", json.dumps(summary, indent=2).encode())
        say(f"The policy, checkpoints, logs and summary are in {self.folder}")
        return summary


# The command line

JSON_FLAG = tyro.constructors.PrimitiveConstructorSpec(
    1, "JSON", lambda words: json.loads(words[0]), lambda value: True, lambda value: [json.dumps(value)]
)


def as_flags(settings: Mapping) -> Iterator[str]:
    for name, value in settings.items():
        value = int(value) if isinstance(value, float) and value.is_integer() else value  # TOML's 1e6 is a float.
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, list):
            yield from [f"--{name}", *map(str, value)]
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def parse_args(words: Sequence[str]) -> Args:
    """Flags override each --config FILE.toml, which override a resumed run's own settings, and those the defaults."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--config", action="append", default=[])
    given, words = early.parse_known_args(words)
    for path in reversed(given.config):
        try:
            words = [*as_flags(tomllib.loads(Path(path).read_text("utf-8-sig"))), *words]
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read --config {path} ({error}); give TOML, such as lr = 1e-3.") from error
    args = tyro.cli(Args, args=words, description=f"{__doc__}\n--config FILE.toml reads settings from a file.")
    if args.resume and args.run_dir:
        with suppress(OSError, ValueError):  # Then the checkpoint names any setting that is missing.
            saved = json.loads(Path(args.run_dir, "args.json").read_text())
            args = tyro.cli(Args, args=[*as_flags({x: saved[x] for x in vars(args) if x in saved}), *words])
    return args


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except (UsageError, TrainingError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:  # Before the run had begun.
        sys.exit(128 + signal.SIGINT)
    except Interrupted as stop:
        command = shlex.join([sys.executable, sys.argv[0], "--resume", "--run-dir", str(stop.args[1])])
        say(f"Stopped. To go on: {command}")
        sys.exit(128 + stop.args[0])


if __name__ == "__main__":
    main()
