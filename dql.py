# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm>=4.66"]
# ///
"""Diffusion Q-learning (Diffusion-QL): learn continuous control from logged data that holds several ways to act.

A Gaussian policy fitted to two good ways of doing something does the average of them, which may be a bad one. Here the
policy is a diffusion model, which can keep both: it learns to remove noise from the logged actions, and a Q term pulls
its samples towards the better ones.

Wang, Hunt and Zhou, "Diffusion Policies as an Expressive Policy Class for Offline RL", arXiv:2208.06193.

With alpha_k = 1 - beta_k, and abar_k the product of alpha_0 to alpha_k:

    (1) adding noise      x_k = sqrt(abar_k) a + sqrt(1 - abar_k) eps
    (2) removing it       x_k-1 ~ Normal(mean, variance), where a^ is the network's guess of a, clipped to [-1, 1]:
                          mean     = (beta_k sqrt(abar_k-1) a^ + sqrt(alpha_k) (1 - abar_k-1) x_k) / (1 - abar_k)
                          variance = beta_k (1 - abar_k-1) / (1 - abar_k)
    (3) each Q minimises  (r + gamma (1 - terminated) min(Q1_target, Q2_target)(s', a') - Q(s, a))^2,  a' ~ pi(s')
    (4) pi minimises      (eps - network(x_k, k, s))^2 - eta Q(s, a~) / mean |Q|,  a~ ~ pi(s)

An "action" may be a chunk of several steps' actions, and an "observation" a history of several. On a first reading take
both as one step, which is the default: read posterior, guidance_loss, Actor, Policy.act, Agent.update and train, and
skip look_ahead, n_step_return and windows, which then only pick rows of the log.

    python dql.py          (a demonstration, which prints the four settings that it changes)
    python dql.py --dataset robot.npz --horizon-steps 4 --cond-steps 2
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

ALGORITHM = "dql"  # Names the runs. Give a changed copy a name of its own.


@dataclass
class Args:
    eta: float = 1.0  # Weight of the Q term in the actor's loss; 0 with --candidates 1 is plain diffusion cloning.
    denoising_steps: int = 5  # Steps from pure noise to an action.
    schedule: Literal["vp", "cosine"] = "vp"  # How the noise grows over those steps.
    predict_epsilon: bool = True  # The network predicts the noise; otherwise the action.
    candidates: int = 50  # Actions drawn when acting, of which Q picks one.
    max_q_backup: bool = False  # Bootstrap from the best of 10 next actions, as the paper does for AntMaze.
    gamma: float = 0.99  # Discount per step.
    lr: float = 3e-4  # Adam's learning rate.
    actor_lr: float | None = None  # The actor's, where it differs from --lr.
    critic_lr: float | None = None  # The critics', where it differs from --lr.
    max_grad_norm: float = 5.0  # Limit of each gradient's norm; 0 for none.
    batch_size: int = 256  # Transitions per update.
    target_update_rate: float = 0.005  # How far the target critics move towards the critics in each update.
    ema_start: int = 1_000  # Updates before the averaged actor starts to average; until then it is a copy.
    ema_decay: float = 0.995  # How much of itself it keeps on every fifth update.
    hidden_sizes: tuple[int, ...] = (256, 256, 256)  # Widths of the hidden layers of every network.
    horizon_steps: int = 1  # Actions generated at once, as a chunk.
    act_steps: int | None = None  # How many of those are carried out and valued by Q; by default all.
    cond_steps: int = 1  # Observations that the policy sees, newest last.
    min_sampling_std: float = 0.0  # Floor on the noise of each denoising step while training.
    noise_clip: float = 10.0  # Limit of that noise, in standard deviations.
    reward_scale: float = 1.0  # Train on reward * scale + shift. Reported returns stay raw.
    reward_shift: float = 0.0  # See --reward-scale.
    normalize_returns: bool = False  # Also scale rewards by 1000 / (best - worst episode return).

    dataset: str | None = None  # An .npz or HDF5 file, or a Minari id or folder. Without one, random steps are used.
    env_id: str | None = None  # Environment to evaluate in, or module:Name-v0. Pendulum-v1 when there is no dataset.
    action_low: tuple[float, ...] = ()  # One bound, or one per dimension. Else the environment's, else the data's.
    action_high: tuple[float, ...] = ()  # The upper bounds, likewise.
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.

    steps: int = 0  # Gradient updates; 0 picks 100,000 with a dataset and 5,000 without.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA when present.
    threads: int = min(4, torch.get_num_threads())  # CPU threads; use 1 when several runs share the machine.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.
    log_freq: int = 500  # Steps between log rows; 0 logs only the last.
    save_freq: int = 10_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 2_500  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Options of the environment, as in '{"g": 3.0}'.
    relative_to: tuple[str, ...] = ()  # Per action, the observation (index or name) that it is a target for, or none.
    max_step: tuple[float, ...] = ()  # How far such a target may lie from that observation. Else as far as in the log.
    precision: Literal["float32", "mixed"] = "float32"  # mixed runs the hidden layers' products in bfloat16.


def noise_schedule(name: str, steps: int) -> np.ndarray:
    """beta_k: the share of variance that step k replaces with noise."""
    k = np.arange(steps)
    if name == "vp":
        return 1 - np.exp(-0.1 / steps - 4.95 * (2 * k + 1) / steps**2)  # A rate that rises from 0.1 to 10.
    kept = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - kept[k + 1] / kept[k], 0.999)


def posterior(betas: np.ndarray) -> list[list[float]]:
    """Equation 2. For each k: the weights of the guess and of x_k in the mean, and the standard deviation."""
    abar = np.cumprod(1 - betas)
    before = np.append(1.0, abar[:-1])
    weights = np.stack([betas * np.sqrt(before), np.sqrt(1 - betas) * (1 - before)]) / (1 - abar)
    return np.column_stack([*weights, np.sqrt(betas * (1 - before) / (1 - abar))]).tolist()


def guidance_loss(qs: Sequence[Tensor], coin: Tensor) -> Tensor:
    """The Q term of equation 4, from the critic that a coin picks. Dividing by the other's size frees eta of units."""
    q, other = torch.where(coin, qs[0], qs[1]), torch.where(coin, qs[1], qs[0])
    return -q.mean() / other.detach().abs().mean().clamp(min=1e-6)


def _critic_loss(qs: Sequence[Tensor], target: Tensor) -> Tensor:
    """Each critic's squared error, summed over the critics."""
    return torch.stack([(q - target).square() for q in qs]).sum(0).mean()


def _lowest(qs: Sequence[Tensor]) -> Tensor:
    """Taking the lowest estimate curbs the optimism that bootstrapping feeds on."""
    return torch.stack(list(qs)).amin(0)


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


def sample_rows(rows: Tensor, count: int) -> Tensor:
    """Some of these row numbers, drawn uniformly with replacement."""
    return rows.index_select(0, torch.randint(len(rows), (count,), device=rows.device))


class MLP(nn.Module):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes[:-1]))
        self.output = nn.Linear(sizes[-2], sizes[-1])

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=-1)
        for layer in self.hidden:
            x = mish(layer(x))
        return self.output(x)


class Actor(nn.Module):
    """The diffusion model over actions in [-1, 1]."""

    def __init__(self, args: Args, obs_size: int, size: int) -> None:
        super().__init__()
        self.size, self.steps = size, args.denoising_steps
        self.predict_epsilon, self.noise_clip = args.predict_epsilon, args.noise_clip
        betas = noise_schedule(args.schedule, self.steps)
        self.abar, self.posterior = nn.Buffer(torch.tensor(np.cumprod(1 - betas)).float()), posterior(betas)
        angles = torch.arange(self.steps)[:, None] * 10_000 ** (-torch.arange(8) / 7)
        self.clock = nn.Buffer(torch.cat([angles.sin(), angles.cos()], dim=-1))  # Row k tells the network the step.
        self.time = MLP(16, 32, 16)
        self.net = MLP(size + 16 + obs_size, *args.hidden_sizes, size)

    def denoising_loss(self, obs: Tensor, action: Tensor, real: Tensor) -> Tensor:
        """The first term of equation 4: add noise to logged actions (1) and learn to undo it. Padding is left out."""
        k, noise = torch.randint(self.steps, (len(obs),), device=obs.device), torch.randn_like(action)
        x = self.abar[k, None].sqrt() * action + (1 - self.abar[k, None]).sqrt() * noise
        error = self.net(x, self.time(self.clock[k]), obs) - (noise if self.predict_epsilon else action)
        return (real * error.square()).sum() / real.sum()

    def draw_noise(self, obs: Tensor, *copies: int) -> Tensor:
        return torch.randn(obs.shape[0], *copies, self.steps + 1, self.size, device=obs.device)

    def sample(self, obs: Tensor, noise: Tensor, min_std: float = 0.0) -> Tensor:
        """Turn noise into an action by equation 2. Gradients flow through every step."""
        x, times = noise[:, -1], self.time(self.clock)
        for k in reversed(range(self.steps)):
            guess = self.net(x, times[k].expand(obs.shape[0], -1), obs)
            if self.predict_epsilon:  # Equation 1, solved for the action.
                guess = (x - (1 - self.abar[k]).sqrt() * guess) / self.abar[k].sqrt()
            of_guess, of_x, std = self.posterior[k]
            z = noise[:, k].clamp(-self.noise_clip, self.noise_clip)
            x = of_guess * guess.clamp(-1.0, 1.0) + of_x * x + max(std, min_std) * z
        return x.clamp(-1.0, 1.0)


class Critics(nn.Module):
    """Two Q networks, which see the part of a chunk that is carried out."""

    def __init__(self, args: Args, obs_size: int, movable: Tensor) -> None:
        super().__init__()
        self.movable = nn.Buffer(movable)  # Where the bounds leave no choice, the actor could only exploit errors.
        self.nets = nn.ModuleList(MLP(obs_size + len(movable), *args.hidden_sizes, 1) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        action = action[:, : len(self.movable)] * self.movable
        return tuple(net(obs, action).squeeze(-1) for net in self.nets)  # Each [batch].


def repeat_rows(obs: Tensor, copies: int) -> Tensor:
    return obs[:, None].expand(-1, copies, -1).flatten(0, 1)


class Policy(nn.Module):
    """Raw observations in, an action in the user's units out: draw several, and pick one by softmax(Q)."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.candidates, self.act_steps = args.candidates, args.act_steps or args.horizon_steps
        self.obs_shape = (args.cond_steps, spaces.obs_dim) if args.cond_steps > 1 else (spaces.obs_dim,)
        self.act_shape = (self.act_steps, spaces.act_dim) if args.horizon_steps > 1 else (spaces.act_dim,)
        self.standardize = Standardizer(spaces.obs_dim)
        self.bounds = _ActionScale(spaces)  # Between the user's units and [-1, 1].
        self.actor = Actor(args, math.prod(self.obs_shape), args.horizon_steps * spaces.act_dim)
        movable = (self.bounds.radius > 0).repeat(self.act_steps)
        self.target_critics = Critics(args, math.prod(self.obs_shape), movable).requires_grad_(False)

    def draw_noise(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor.draw_noise(obs, self.candidates), torch.rand(obs.shape[0], self.candidates, device=obs.device)

    def act(self, obs: Tensor, noise: Tensor, uniform: Tensor, min_std: float = 0.0) -> Tensor:
        copies = repeat_rows(self.standardize(obs).flatten(1), self.candidates)
        actions = self.actor.sample(copies, noise.flatten(0, 1), min_std)[:, : math.prod(self.act_shape)]
        q = _lowest(self.target_critics(copies, actions)).view_as(uniform)
        choice = (q - (-uniform.log()).log()).argmax(1)  # With Gumbel noise added, argmax is a draw from softmax(q).
        actions = actions.unflatten(0, (-1, self.candidates))
        chosen = actions.gather(1, choice[:, None, None].expand(-1, 1, actions.shape[2]))
        return self.bounds.from_unit(chosen.reshape(-1, *self.act_shape), obs)

    def forward(self, obs: Tensor) -> Tensor:
        return self.act(obs, *self.draw_noise(obs))


class Windows(NamedTuple):
    """Transitions that span a chunk."""

    obs: Tensor  # [batch, cond_steps, obs_dim]
    action: Tensor  # [batch, horizon_steps, act_dim], the last one repeated beyond the episode's end
    real: Tensor  # [batch, horizon_steps, act_dim], false for those repeats
    reward: Tensor  # [batch], the discounted sum over act_steps
    next_obs: Tensor  # [batch, cond_steps, obs_dim], after act_steps
    discount: Tensor  # [batch], of what follows


class Agent(nn.Module):
    """Everything that learns: its state_dict holds the networks, the targets and the optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.averaged_actor = copy.deepcopy(self.policy.actor).requires_grad_(False)  # Acts only in the targets.
        self.critics = copy.deepcopy(self.policy.target_critics).requires_grad_(True)
        self.actor_optimizer = Adam(self.policy.actor.parameters(), args.actor_lr or args.lr, args.max_grad_norm)
        self.critic_optimizer = Adam(self.critics.parameters(), args.critic_lr or args.lr, args.max_grad_norm)

    def target(self, batch: Windows) -> Tensor:
        """The target of equation 3. With max-Q backup, each critic first picks the best of several next actions."""
        tries, actor = 10 if self.args.max_q_backup else 1, self.averaged_actor
        with torch.no_grad():
            next_obs = repeat_rows(self.policy.standardize(batch.next_obs).flatten(1), tries)
            next_action = actor.sample(next_obs, actor.draw_noise(next_obs), self.args.min_sampling_std)
            next_qs = [q.view(-1, tries).amax(1) for q in self.policy.target_critics(next_obs, next_action)]
            return batch.reward + batch.discount * _lowest(next_qs)

    def update(self, batch: Windows) -> dict[str, Tensor]:
        args, policy, actor = self.args, self.policy, self.policy.actor
        obs, action = (
            policy.standardize(batch.obs).flatten(1),
            policy.bounds.to_unit(batch.action, batch.obs).flatten(1),
        )

        # (3) The critics learn what the logged action is worth if the averaged actor takes over after it.
        target, qs = self.target(batch), self.critics(obs, action)
        q_loss = _critic_loss(qs, target)
        self.critic_optimizer.minimize(q_loss)

        # (4) The actor learns to denoise the logged actions, and to make its own samples worth more. That gradient
        # passes through the critics, whose weights stay as they are, and back through every denoising step.
        bc_loss = actor.denoising_loss(obs, action, batch.real.flatten(1))
        own_action = actor.sample(obs, actor.draw_noise(obs), args.min_sampling_std)
        ql_loss = guidance_loss(self.critics(obs, own_action), coin=torch.rand((), device=obs.device) < 0.5)
        actor_loss = bc_loss + args.eta * ql_loss
        self.actor_optimizer.minimize(actor_loss)

        step = self.actor_optimizer.count
        ema_rate = torch.where(step < args.ema_start, 1.0, (step % 5 == 0) * (1 - args.ema_decay))
        soft_update(self.averaged_actor, actor, ema_rate)
        soft_update(policy.target_critics, self.critics, args.target_update_rate)
        losses = means(q_loss=q_loss, bc_loss=bc_loss, ql_loss=ql_loss, actor_loss=actor_loss)
        return losses | means(q_mean=qs[0], target_q=target)

    # What the diagnostics and the tools ask, with raw observations and actions.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        obs, action = self.policy.standardize(obs), self.policy.bounds.to_unit(action, obs)
        return _lowest(self.critics(obs.flatten(1), action.flatten(1)))

    def sample(self, obs: Tensor, min_std: float = 0.0) -> Tensor:
        return self.policy.act(obs, *self.policy.draw_noise(obs), min_std)


def look_ahead(rows: Tensor, last: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n rows from each row on, as [batch, n], held at the episode's last row; and which of them are real."""
    ahead, last = rows[:, None] + torch.arange(n, device=rows.device), last[rows, None]
    return torch.minimum(ahead, last), ahead <= last


def n_step_return(log: Batch, ahead: Tensor, real: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The discounted rewards of those rows, and the discount of what follows them: 0 only after a true terminal."""
    discounts = gamma ** torch.arange(ahead.shape[1], device=ahead.device)
    return (discounts * real * log.reward[ahead]).sum(1), gamma ** real.sum(1) * (1 - log.terminated[ahead[:, -1]])


def windows(log: Batch, first: Tensor, last: Tensor, rows: Tensor, args: Args) -> Windows:
    """Chunks and histories around some rows of the log. `first` and `last` keep each inside its own episode."""
    ahead, real = look_ahead(rows, last, args.horizon_steps)
    carried_out = args.act_steps or args.horizon_steps
    reward, discount = n_step_return(log, ahead[:, :carried_out], real[:, :carried_out], args.gamma)
    end, back = ahead[:, carried_out - 1], torch.arange(1 - args.cond_steps, 1, device=rows.device)
    obs, before_end = (log.obs[torch.maximum(row[:, None] + back, first[rows, None])] for row in (rows, end))
    next_obs = torch.cat([before_end[:, 1:], log.next_obs[end, None]], dim=1)
    action = log.action[ahead]
    return Windows(obs, action, real[..., None].expand_as(action), reward, next_obs, discount)


def train(args: Args, data: Mapping[str, Any] | None = None, env: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Train, write the run folder and return its summary. `data` holds arrays by name; `env` makes an environment."""
    args = prepare(args, data, env)
    dataset, eval_env = load_data(args, data, env)
    args = _cloning_without_rewards(args, dataset)
    check_order(args, dataset)
    agent = Agent(args, _box_spaces(args, dataset))
    agent.policy.standardize.set(*obs_statistics(dataset))
    agent.to(args.device)
    scale = args.reward_scale * (return_range_scale(dataset) if args.normalize_returns else 1.0)
    log, (first, last) = to_device(dataset, args.device, scale, args.reward_shift), episode_rows(dataset, args.device)
    train_rows, check_rows = split_rows(dataset, args.device, hold_out=eval_env is None)
    check_batch = windows(log, first, last, check_rows, args)

    def learn() -> dict[str, Tensor]:
        return agent.update(windows(log, first, last, sample_rows(train_rows, args.batch_size), args))

    def judge() -> None:
        chunked = ChunkedEnv(eval_env, agent.policy.obs_shape)
        run.log(evaluate(snapshot(agent.policy), chunked, args.eval_episodes, dataset.reference_returns))

    update, compiled = compile_update(learn, args)
    facts = dataset.facts() | {"compiled": compiled, "reward_multiplier": scale}
    with Run(args, agent, facts, judge if eval_env else None) as run:
        for _ in run.steps():
            run.metrics = update()

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log(run.metrics | ({} if eval_env else held_out_errors(agent, check_batch)))
                warn_if_diverged(float(run.metrics["q_mean"]), log.reward, args.gamma)
            if run.due(args.eval_freq):
                run.evaluate()
            if run.should_save():
                run.save()

        summary = run.finish(check_batch.obs.view(-1, *agent.policy.obs_shape))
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
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from contextvars import ContextVar
from dataclasses import MISSING, asdict, fields, make_dataclass, replace
from fractions import Fraction
from functools import cache, partial, wraps
from itertools import islice
from pathlib import Path
from typing import IO, get_args, get_type_hints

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


ACTION_SPACES: tuple[type[gym.Space], ...] = (gym.spaces.Box,)
_CLONING = {"eta": 0.0, "candidates": 1}  # The settings with which this script only imitates.
_DEMONSTRATION = {  # Each default, and what suits random Pendulum steps, whose actions are worth much the same.
    "eta": (1.0, 10.0),
    "reward_scale": (1.0, 10.0),
    "lr": (3e-4, 1e-3),
    "hidden_sizes": ((256, 256, 256), (128, 128)),
}
ALIASES = {
    "--tau": "--target-update-rate",
    "--target-ema-rate": "--target-update-rate",
    "--discount": "--gamma",
    "--learning-rate": "--lr",
    "--beta-schedule": "--schedule",
    "--min-sampling-denoising-std": "--min-sampling-std",
    "--randn-clip-value": "--noise-clip",
    "--scale-reward-factor": "--reward-scale",
}
# TensorBoard also gets these, so that runs overlay with CleanRL's: a metric and a factor for each.
_CLEANRL_TAGS = {"charts/SPS": ("steps_per_second", 1)} | {
    f"losses/{name}": (name, 1) for name in ("q_loss", "bc_loss", "ql_loss", "actor_loss")
}


def prepare(args: Args, data: object = None, env: object = None) -> Args:
    """Check the arguments, fill in the defaults that depend on others, and set up torch."""
    check_range(args, "[0, inf)", "eta", "max_grad_norm", "ema_start", "min_sampling_std")
    check_range(args, "(0, inf)", "denoising_steps", "candidates", "actor_lr", "critic_lr", "noise_clip")
    check_range(args, "(0, inf)", "horizon_steps", "act_steps", "cond_steps", "reward_scale", "time_limit", "max_step")
    check_range(args, "(0, 1]", "target_update_rate")
    check_range(args, "[0, 1)", "ema_decay")
    check_range(args, "(-inf, inf)", "reward_shift", "action_low", "action_high")
    fits = (args.act_steps or 1) <= args.horizon_steps
    require(fits, f"--act-steps is {args.act_steps}; keep it at or below --horizon-steps ({args.horizon_steps}).")
    if args.dataset is None and data is None:
        args = replace(args, env_id=args.env_id or (None if env else "Pendulum-v1"), steps=args.steps or 5_000)
    args = start_torch(replace(args, steps=args.steps or 100_000))
    for name in "denoising_steps", "candidates", "horizon_steps", "cond_steps":  # Each multiplies 256 rows of a layer.
        check_memory(1024 * 16 * getattr(args, name), args.device, f"{flag(name)} {getattr(args, name):,}", "lower it")
    return args


def _demonstration(args: Args) -> Args:
    """The command line with no --dataset: _DEMONSTRATION replaces the defaults that no flag or edit has touched."""
    if args.dataset or args.env_id not in (None, "Pendulum-v1") or getattr(args, "horizon_steps", 1) > 1:
        return args
    better = {name: new for name, (old, new) in _DEMONSTRATION.items() if getattr(args, name, None) == old}
    types = get_type_hints(Args)
    kind = make_dataclass("Args", [(name, types[name], new) for name, new in better.items()], bases=(Args,))
    chosen = {
        name: new for name, new in asdict(parse_args(kind, __doc__, ALIASES)).items() if (name, new) in better.items()
    }

    def begun(args: Args) -> bool:
        saved = _resumed(replace(args, env_id="Pendulum-v1"))
        return all(np.array_equal(saved.get(name, ()), getattr(args, name)) for name in chosen)

    if begun(args) and not (chosen and begun(replace(args, **chosen))):
        return args
    flags = (" ".join(map(str, [flag(name), *np.ravel(value)])) for name, value in chosen.items())
    say(f"With no --dataset, this is a demonstration with settings of its own: {' '.join(flags)}")
    return replace(args, **chosen)


def _resumed(args: Args) -> dict[str, Any]:
    """The settings of the run that --resume will go on with, so that a demonstration of format 1 keeps its own."""
    files = Path("runs").glob("*/args.json") if args.resume and not args.run_dir else []
    ours = json.loads(json.dumps({"algorithm": ALGORITHM, **asdict(args)}, default=_as_python))
    fixed = [name for name in ours if not MAY_CHANGE_ON_RESUME.fullmatch(name)]
    for saved in (read_settings(file.parent) for file in sorted(files, key=os.path.getmtime, reverse=True)):
        if saved and all(saved.get(name, ours[name]) == ours[name] for name in fixed):
            return saved
    return read_settings(Path(args.run_dir)) if args.resume and args.run_dir else {}


def check_order(args: Args, data: Dataset) -> None:
    for name in "horizon_steps", "cond_steps":
        in_order = data.returns is not None
        require(in_order or getattr(args, name) == 1, f"{flag(name)} needs rows in time order, not shuffled; use 1.")


def warn_if_diverged(q: float, rewards: Tensor, gamma: float) -> None:
    """No policy can earn more than the best reward for ever, or less than the worst. This method can collapse late."""
    low, high = (float(reward) / max(1 - gamma, 1e-9) for reward in (rewards.min().clamp(max=0), rewards.max().relu()))
    slack = 1 + 0.1 * (high - low)
    if not low - slack <= q <= high + slack:
        problem = f"Q averages {q:.4g}, and the rewards allow {low:.4g} to {high:.4g}"
        remedy = "Lower --eta, for chunks to 0 as in configs/dql_chunks.toml, or use an earlier checkpoint"
        warn(f"the critic has diverged: {problem}. {remedy}.")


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


class _ActionScale(ActionBounds):
    """With --relative-to, [-1, 1] spans only the short steps around the present position, and so resolves them."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces.low, spaces.high)
        relative: Any = spaces.relative or {"low": [], "high": []}
        self.steps: Any = nn.ModuleList(map(ActionBounds, relative["low"], relative["high"]))  # One per row of a chunk.
        if self.steps:
            self.columns = nn.Buffer(torch.tensor([-1 if column is None else column for column in relative["to"]]))
            self.change = nn.Buffer(torch.tensor(relative["change"]))  # From one target of a chunk to the next.
            self.stated = nn.Buffer(torch.tensor(relative["stated"]))  # Which bounds are more than the log's range.

    def around(self, obs: Tensor | None, action: Tensor) -> tuple[Tensor, Iterable[tuple[ActionBounds, Tensor]]]:
        """The position in the newest raw observation, and each row of a chunk with its bounds."""
        assert obs is not None, "with --relative-to, give to_unit and from_unit the raw observation as well"
        position = (obs if obs.ndim == 2 else obs[:, -1]).index_select(1, self.columns.relu())
        rows = action.unbind(1) if action.ndim == 3 else [action]
        return torch.where(self.columns < 0, 0.0, position), zip(self.steps, rows, strict=False)

    def to_unit(self, action: Tensor, obs: Tensor | None = None) -> Tensor:
        if not self.steps:
            return super().to_unit(action)
        position, rows = self.around(obs, action)
        return torch.stack([bounds.to_unit(target - position) for bounds, target in rows], 1).view_as(action)

    def from_unit(self, action: Tensor, obs: Tensor | None = None) -> Tensor:
        if not self.steps:
            return super().from_unit(action)
        position, rows = self.around(obs, action)
        targets: list[Tensor] = []
        for bounds, unit in rows:
            target = (position + bounds.from_unit(unit)).clamp(self.low, self.high)
            target = target.clamp(position + bounds.low, position + bounds.high)  # From outside, come back by steps.
            targets.append(target.clamp(targets[-1] - self.change, targets[-1] + self.change) if targets else target)
        chunk = torch.stack(targets, 1).view_as(action)
        return chunk.clamp(self.low.where(self.stated[0], -1e30), self.high.where(self.stated[1], 1e30))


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
        name = data.about.get("action_names", range(size))[i]
        warn(f"action {name} spans {logged[0, i]:.4g} to {logged[1, i]:.4g} in the data and is clipped to its bounds.")
    return low.tolist(), high.tolist()


def _tracked(data: Dataset) -> list[int | None]:
    """For each action, the observation that it nearly equals, as a target does a joint's angle. Switches have none."""
    rows, found = np.random.default_rng(0).integers(len(data.obs), size=1000), []
    for action in data.action[rows].T.astype(float):
        gaps = np.square(data.obs[rows] - action[:, None]).mean(0)
        found.append(int(gaps.argmin()) if gaps.min() < action.var() / 16 and len(set(action)) > 4 else None)
    return found


def _box_spaces(args: Args, data: Dataset) -> Spaces:
    """The action bounds and, with --relative-to, how far the log's targets lie from the position at a chunk's start."""
    spaces = Spaces(data.obs_parts, *action_bounds(args, data))
    names, given, limit = data.about.get("obs_names", []), vars(args).get("relative_to"), vars(args).get("max_step")
    known: dict[str, int | None] = {n: i for i, n in enumerate(names) if names.count(n) == 1 and n[:1] != "-"}
    known |= {"none": None, "None": None} | {str(index): index for index in range(spaces.obs_dim)}
    if not given:
        require(not limit, "--max-step limits relative actions; add --relative-to, or drop it.")
        if set(columns := _tracked(data)) != {None}:
            words = shlex.join([word for word in known if known[word] == column][0] for column in columns)
            problem = "some actions nearly equal an observation, so a small error in them is a large one in the step"
            warn(f"{problem}. If they are target positions, add: --relative-to {words}")
        return spaces
    size = spaces.act_dim
    require(len(given) == size, f"--relative-to has {len(given)} values; give {size}, with none for absolute ones.")
    for word in given:
        choices = f"an index below {spaces.obs_dim}" + (f", or one of {', '.join(names[:40])}" if names else "")
        require(str(word) in known, f"--relative-to names {word}, which is no observation; give none, {choices}.")
    require(len(limit or ()) in (0, 1, size), f"--max-step has {len(limit or ())} values; give one, or all {size}.")
    columns = [known[str(word)] for word in given]
    moves = np.array([column is not None for column in columns])
    require(moves.any(), "--relative-to is none throughout; name an observation, or drop it.")

    rows, last = np.arange(len(data.obs)), episode_rows(data, "cpu")[1].numpy()
    position, low, high = data.obs[:, [column or 0 for column in columns]].astype(float), [], []
    for ahead in range(getattr(args, "horizon_steps", 1)):
        step = data.action[np.minimum(rows + ahead, last)] - position
        low.append(np.where(moves, -(ahead + 1) * np.array(limit) if limit else step.min(0), spaces.low).tolist())
        high.append(np.where(moves, (ahead + 1) * np.array(limit) if limit else step.max(0), spaces.high).tolist())
    change = np.where(moves, limit or np.abs(data.action[np.minimum(rows + 1, last)] - data.action).max(0), 1e30)
    step, labels = np.abs(data.action - position), data.about.get("action_names", range(size))
    for i in np.flatnonzero(moves):
        usual, most = np.quantile(step[:, i], [0.99, 1])
        say(f"Action {labels[i]} steps by {low[0][i]:.4g} to {high[0][i]:.4g} from observation {given[i]}")
        if not limit and most > 4 * usual:
            warn(f"row {step[:, i].argmax()} steps by {most:.4g}, and 99% by {usual:.4g} or less. Consider --max-step.")
        elif step[:, i].mean() > data.action[:, i].std():
            warn(f"action {labels[i]} lies far from observation {given[i]}; check --relative-to, and their units.")
    stated = np.isfinite(action_limits(data.action_space)) if data.action_space else np.zeros((2, size), bool)
    stated |= [[bool(args.action_low)], [bool(args.action_high)]]
    relative = {"to": columns, "low": low, "high": high, "change": change.tolist(), "stated": stated.tolist()}
    return replace(spaces, relative=relative)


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


def mish(x: Tensor) -> Tensor:
    """x tanh(log(1 + e^x)), rearranged to need one exponential. As three, they cost as much as the layer itself."""
    e = x.clamp(max=20.0).exp()
    return x * (1 - 2 / (e * (e + 2) + 2))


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


class ChunkedEnv(gym.Wrapper):
    """The control loop around a policy: shows it the latest observations, and carries out its whole chunk."""

    env: FlatEnv

    def __init__(self, env: Any, obs_shape: tuple[int, ...]) -> None:
        super().__init__(env)
        self.obs_shape, self.time_limit = obs_shape, env.time_limit
        self.another = getattr(env, "another", None) and (lambda: ChunkedEnv(env.another(), obs_shape))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.history = [obs] * math.prod(self.obs_shape[:-1])
        self.episode_return, self.episode_length = 0.0, 0
        return np.reshape(self.history, self.obs_shape), info

    def step(self, chunk: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        before = self.episode_return
        for action in np.atleast_2d(chunk):
            obs, _, terminated, truncated, info = self.env.step(action)
            self.history = [*self.history[1:], obs]
            if terminated or truncated:
                break
        self.episode_return, self.episode_length = self.env.episode_return, self.env.episode_length
        return np.reshape(self.history, self.obs_shape), self.episode_return - before, terminated, truncated, info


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


def episode_rows(data: Dataset, device: str) -> tuple[Tensor, Tensor]:
    """For every row, the first and the last row of its episode. A shuffled row stands alone."""
    starts = episode_starts(data.terminated | data.truncated | (data.returns is None))
    lengths = np.diff(starts, append=len(data.obs))
    first, last = (torch.from_numpy(np.repeat(rows, lengths)).to(device) for rows in (starts, starts + lengths - 1))
    return first, last


def print_actions(action: Tensor, spaces: Spaces) -> None:
    action = action.reshape(-1, spaces.act_dim)
    for index, (values, low, high) in enumerate(zip(action.T, spaces.low, spaces.high, strict=True)):
        say(f"Action {index}: {values.min():.4g} to {values.max():.4g} on logged data; limits {low:.4g} to {high:.4g}")


@_optional
def held_out_errors(agent: Agent, batch: Windows) -> dict[str, Tensor]:
    """Mean squared errors on transitions that training never saw. Actions are compared on the [-1, 1] scale."""
    policy = agent.policy
    obs, action = policy.standardize(batch.obs).flatten(1), policy.bounds.to_unit(batch.action, batch.obs).flatten(1)
    td_error = agent.q_value(batch.obs, batch.action) - agent.target(batch)
    action_error = (policy.actor.sample(obs, policy.actor.draw_noise(obs)) - action)[batch.real.flatten(1)]
    return means(held_out_td_error=td_error.square(), held_out_action_error=action_error.square())


@_optional
def print_diagnostics(agent: Agent, batch: Windows) -> None:
    obs, bounds = batch.obs.cpu(), _ActionScale(agent.spaces)
    print_actions(action := snapshot(agent.policy)(obs[:256]), agent.spaces)
    q = agent.q_value(batch.obs, batch.action)
    say(f"Q: {q.min():.4g} to {q.max():.4g}, mean {q.mean():.4g}")

    # The log's spread in a state is at most what a fit on random features leaves unexplained.
    logged = bounds.to_unit(batch.action.cpu(), obs)[:, 0].double()
    gap = bounds.to_unit(action.view(len(action), -1, logged.shape[1]), obs[:256])[:, 0] - logged[:256]
    x = torch.cat([(obs[:, -1] - obs.mean((0, 1))) / (obs.std((0, 1)) + 1e-12), torch.ones(len(obs), 1)], 1)
    x = torch.cat([x, (x @ torch.randn(x.shape[1], len(x) // 8)).relu()], 1).double()
    spread = logged - x @ torch.linalg.lstsq(x, logged, driver="gelsd").solution
    ratio = (gap.square().mean() / (spread.square().mean() + 1e-4)).sqrt()
    if ratio > 2.5 and len(x) > 3 * x.shape[1]:  # A second draw from the log itself would give 1.4.
        remedy = "Try --eta 0.1 --no-predict-epsilon, as in configs/dql_narrow.toml, or train longer"
        remedy += ". For chunks see configs/dql_chunks.toml" if agent.args.horizon_steps > 1 else ""
        warn(f"the policy has left the logged actions, by {ratio:.1f} times their spread. {remedy}.")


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
        train(_demonstration(parse_args(Args, __doc__, ALIASES)))


if __name__ == "__main__":
    main()
