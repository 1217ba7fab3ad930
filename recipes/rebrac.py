# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm", "filelock"]
# ///
"""Revisited behaviour-regularised actor-critic (ReBRAC): learn continuous control from logged data.

Q-learning on a fixed log goes wrong when it asks Q about actions that nobody took. TD3+BC keeps TD3's actor mu near the
logged action by a penalty. ReBRAC puts a second penalty, on the logged next action, into the critics' target, and gives
the critics LayerNorm, which bounds what they can make up about an unseen action.

Tarasov et al., "Revisiting the Minimalist Approach to Offline Reinforcement Learning", arXiv:2305.09836.
Fujimoto and Gu, "A Minimalist Approach to Offline Reinforcement Learning", arXiv:2106.06860.

With a' the logged next action, and a~ = mu_target(s') + clipped noise:

    (1) y = r + gamma (1 - terminated) (min(Q1_target, Q2_target)(s', a~) - critic_bc |a~ - a'|^2)
    (2) each Q minimises  (y - Q(s, a))^2
    (3) mu minimises      actor_bc |mu(s) - a|^2 - Q(s, mu(s)) / mean |Q|,  where Q = min(Q1, Q2)

    python rebrac.py --dataset robot.npz --action-low -1.5 --action-high 1.5
    plainrl train rebrac.py --dataset robot.npz --config rebrac_td3bc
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

ALGORITHM = "rebrac"  # Names the runs. Give a changed copy a name of its own.

# TensorBoard also gets these metrics under CleanRL's tags, so that runs overlay.
CLEANRL_TAGS = {"steps_per_second": "charts/SPS"} | {x: f"losses/{x}" for x in ("q_loss", "bc_loss", "actor_loss")}


@dataclass
class Args:
    actor_bc: float = 1.0  # Weight of the actor's penalty. A wide log bears less; the paper tunes it to 0.001 to 0.1.
    critic_bc: float = 0.01  # Weight of the penalty in the critics' target, in scaled rewards.
    td3_bc_alpha: float | None = None  # TD3+BC's loss, with this weight on Q, in place of equation 3 and --actor-bc.
    layer_norm: bool = True  # Normalise the critics' hidden layers.
    policy_noise: float = 0.2  # Deviation of the noise on the target action, in half-ranges.
    noise_clip: float = 0.5  # Limit of that noise.
    policy_frequency: int = 2  # Critic updates per update of the actor.
    gamma: Annotated[float, arg(aliases=["--discount"])] = 0.99  # Discount per step.
    lr: Annotated[float, arg(aliases=["--learning-rate"])] = 1e-3  # Adam's learning rate.
    anneal_lr: bool = True  # Lower the actor's along a cosine, so that the last policy settles; the papers do not.
    batch_size: int = 256  # Transitions per update.
    target_update_rate: float = 0.005  # How far the targets move in each update of the actor.
    hidden_sizes: tuple[int, ...] = (256, 256, 256)  # Widths of the hidden layers of every network.
    reward_scale: float | None = None  # Train on reward * scale + shift. By default 1 / the rewards' deviation.
    reward_shift: float | None = None  # With a shift, the scale is 1 unless it is given.
    normalize_returns: bool = False  # Also scale rewards by 1000 / (best - worst episode return).

    dataset: str | None = None  # An .npz or HDF5 file, or a Minari id or folder. Without one, random steps are used.
    env_id: str | None = None  # Environment to evaluate in, or module:Name-v0. Pendulum-v1 when there is no dataset.
    env_kwargs: Annotated[dict, JSON_FLAG] = field(default_factory=dict)  # Its options, as in '{"g": 3.0}'.
    action_low: tuple[float, ...] = ()  # One bound, or one per dimension. Else the environment's, else the data's.
    action_high: tuple[float, ...] = ()  # The upper bounds, likewise.
    # Per action, the observation (index or name) that it is a target position for, or none. By default they are found.
    relative_to: tuple[str, ...] = ()
    max_step: tuple[float, ...] = ()  # How far such a target may lie from that observation. Else as far as in the log.
    time_limit: int | None = None  # Steps after which logged episodes were cut off. Else the environment's limit.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.

    steps: int = 0  # Updates; 0 is 100,000 on a dataset, else 10,000.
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
    eval_episodes: int = 100  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values that a checkpoint can hold."""

    obs_parts: list[dict]  # An observation's members, in the order in which they are joined.
    low: list[float]  # The lowest action in each dimension.
    high: list[float]
    discrete: bool = False
    relative: dict | None = None  # For target positions: the observations ("to"), and a step's "low" and "high".

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)

    def limits(self) -> Tensor:
        """low and high in float32, rounded inwards: the nearest value can lie just beyond a limit."""
        exact = torch.tensor([self.low, self.high], dtype=torch.float64)
        near = exact.float()
        return near.where(near == near.clamp(*exact), near.nextafter(near.flip(0)))


class Log(NamedTuple):
    """The logged transitions, one to a row."""

    obs: Tensor  # [rows, obs_dim]
    action: Tensor  # [rows, act_dim]
    reward: Tensor  # [rows]
    next_obs: Tensor  # [rows, obs_dim]
    terminated: Tensor  # [rows], 1.0 where the task ended. A time limit is not such an end.
    episode: Tensor  # [rows], counted up from 0


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    next_action: Tensor
    has_next: Tensor  # False in an episode's last row, whose next action was never logged.


class Standardizer(nn.Module):
    """Centres and scales observations. A column that never moved is ignored, so a later drift in it does no harm."""

    def __init__(self, size: int, clip: float = 1e6) -> None:
        super().__init__()
        self.mean, self.std, self.clip = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size)), clip

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std.where(self.std > 0, math.inf)).clamp(-self.clip, self.clip)


class ActionScale(nn.Module):
    """Maps actions to [-1, 1] and back. For a target position, that spans only the steps around the present one."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        relative = spaces.relative or {"to": [-1] * len(spaces.low), "low": spaces.low, "high": spaces.high}
        low, high = torch.tensor([relative["low"], relative["high"]]).float()
        self.center, self.radius = nn.Buffer((high + low) / 2), nn.Buffer((high - low) / 2)
        self.columns = nn.Buffer(torch.tensor(relative["to"]))  # The observation behind each action; -1 for none.
        self.limits = nn.Buffer(spaces.limits())
        stated = torch.tensor(relative.get("stated", True))  # Where not, a limit is only the log's range.
        self.hard_limits = nn.Buffer(self.limits.where(stated, torch.tensor([[-1e30], [1e30]])))

    def middle(self, obs: Tensor) -> Tensor:
        return self.center + torch.where(self.columns < 0, 0.0, obs[:, self.columns])

    def to_unit(self, action: Tensor, obs: Tensor) -> Tensor:
        return ((action - self.middle(obs)) / self.radius.clamp(min=1e-30)).clamp(-1.0, 1.0)

    def from_unit(self, action: Tensor, obs: Tensor) -> Tensor:
        middle = self.middle(obs)
        target = (middle + self.radius * action).clamp(*self.limits).clamp(middle - self.radius, middle + self.radius)
        return target.clamp(*self.hard_limits)  # Into the log's range by steps, but into stated bounds at once.


def mlp(inputs: int, hidden_sizes: Sequence[int], outputs: int, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden_sizes, outputs]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(), nn.LayerNorm(fan_out) if layer_norm else nn.Identity()]
    return nn.Sequential(*layers[:-2])  # The output layer is linear.


class Critics(nn.Module):
    """Two Q networks, as [2, batch]. Taking the lower curbs the optimism that bootstrapping feeds on."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        inputs = spaces.obs_dim + len(spaces.low)
        self.nets = nn.ModuleList(mlp(inputs, args.hidden_sizes, 1, args.layer_norm) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        pair = torch.cat([obs, action], dim=-1)
        return torch.stack([net(pair).squeeze(-1) for net in self.nets])


class Policy(nn.Module):
    """A raw observation in, an action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.standardize, self.bounds = Standardizer(spaces.obs_dim), ActionScale(spaces)
        self.actor = mlp(spaces.obs_dim, args.hidden_sizes, len(spaces.low)).append(nn.Tanh())

    def forward(self, obs: Tensor) -> Tensor:
        return self.bounds.from_unit(self.actor(self.standardize(obs)), obs)


def batches(log: Log, rows: Tensor, args: Args) -> Batch:
    after = (rows + 1).clamp(max=len(log.obs) - 1)
    has_next = (after > rows) & (log.episode[after] == log.episode[rows])
    obs, action, reward, next_obs, terminated, _ = (column[rows] for column in log)
    return Batch(obs, action, reward, next_obs, terminated, log.action[after.where(has_next, rows)], has_next)


class Agent(nn.Module):
    """Everything that learns. Checkpoints hold its modules, parameters and buffers, and its optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.critics = Critics(args, spaces)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.target_actor = copy.deepcopy(self.policy.actor).requires_grad_(False)
        self.policy_optimizer = Adam(self.policy.parameters(), args.lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.lr)

    def update(self, batch: Batch, update_actor: bool = True) -> dict[str, Tensor]:
        args, obs = self.args, self.policy.standardize(batch.obs)
        action = self.policy.bounds.to_unit(batch.action, batch.obs)

        # (2) Both critics regress on the target.
        q = self.critics(obs, action)
        q_loss = (q - self.target(batch)).square().sum(0).mean()
        self.critic_optimizer.minimize(q_loss)
        if not update_actor:  # The delay lets the critics settle before the actor follows them.
            return means(q_loss=q_loss, q_mean=q[0])

        # (3) The gradient passes through the critics into the actor. Dividing by Q's size makes its units cancel.
        own = self.policy.actor(obs)
        own_qs, bc_loss = self.critics(obs, own), (own - action).square().sum(-1).mean()
        own_q = own_qs[0] if args.td3_bc_alpha else own_qs.amin(0)
        gain = own_q.mean() / own_q.detach().abs().mean().clamp(min=1e-6)
        if args.td3_bc_alpha:  # It asks only the first critic, and its penalty is a mean over the dimensions.
            actor_loss = bc_loss / own.shape[1] - args.td3_bc_alpha * gain
        else:
            actor_loss = args.actor_bc * bc_loss - gain
        self.policy_optimizer.minimize(actor_loss)

        with torch.no_grad():  # The targets follow with a lag.
            for target, source in (self.target_actor, self.policy.actor), (self.target_critics, self.critics):
                for old, new in zip(target.parameters(), source.parameters(), strict=True):
                    old.lerp_(new, args.target_update_rate)
        return means(q_loss=q_loss, q_mean=q[0], bc_loss=bc_loss, actor_loss=actor_loss)

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        """Equation 1. The noise keeps a narrow spike in Q out of it, and the penalty an action far from the log's."""
        args, next_obs = self.args, self.policy.standardize(batch.next_obs)
        noise = (args.policy_noise * torch.randn_like(batch.action)).clamp(-args.noise_clip, args.noise_clip)
        own = (self.target_actor(next_obs) + noise).clamp(-1.0, 1.0)
        penalty = batch.has_next * (own - self.policy.bounds.to_unit(batch.next_action, batch.next_obs)).square().sum(1)
        next_q = self.target_critics(next_obs, own).amin(0) - args.critic_bc * penalty
        return batch.reward + args.gamma * (1 - batch.terminated) * next_q

    def errors(self, batch: Batch) -> dict[str, Tensor]:
        """On transitions kept out of training, these show overfitting where there is no simulator."""
        own = self.policy.actor(self.policy.standardize(batch.obs))
        errors = means(held_out_action_error=(own - self.policy.bounds.to_unit(batch.action, batch.obs)).square())
        td_error = self.q_value(batch.obs, batch.action) - self.target(batch)
        return errors | means(held_out_td_error=td_error.square())

    # For using a trained agent. These take raw observations and actions.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics(self.policy.standardize(obs), self.policy.bounds.to_unit(action, obs)).amin(0)

    def sample(self, obs: Tensor, min_std: float = 0.1) -> Tensor:
        own = self.policy.actor(self.policy.standardize(obs))
        return self.policy.bounds.from_unit(own + min_std * torch.randn_like(own), obs)


def scale_rewards(args: Args, log: Log, return_range: float) -> tuple[Log, float]:
    """Unless a flag says otherwise, divide them by their deviation, so that their units do not matter."""
    reward, scale = log.reward.double(), float(args.reward_scale or 1)
    if args.normalize_returns:
        require(return_range, "--normalize-returns needs whole episodes whose returns differ; drop it.")
        scale *= 1000 / return_range
    elif args.reward_scale is None and args.reward_shift is None:  # With floors for constant and very sparse rewards.
        scale /= float(max(reward.std(correction=0), reward.mean().abs() / 5, reward.abs().max() / 100)) or 1
    return log._replace(reward=(reward * scale + (args.reward_shift or 0)).float()), scale


def train(args: Args, data: Mapping | None = None, env: Callable[..., gym.Env] | None = None) -> dict:
    """Train, write the run folder and return its summary. `data` holds arrays by name; `env` makes an environment."""
    if args.dataset is None and data is None:
        args = replace(args, env_id=args.env_id or (None if env else "Pendulum-v1"), steps=args.steps or 10_000)
    check_range(args, "[0, 1]", "gamma", "target_update_rate")
    check_range(args, "[0, inf)", "actor_bc", "critic_bc", "policy_noise", "noise_clip")
    check_range(args, "(0, inf)", "lr", "batch_size", "hidden_sizes", "reward_scale")
    check_range(args, "(0, inf)", "td3_bc_alpha", "policy_frequency")
    check_range(args, "(-inf, inf)", "reward_shift")
    args = set_up(replace(args, steps=args.steps or 100_000))

    log, spaces, statistics, facts, eval_env = load_data(args, data, env)
    require(not facts["about"].get("no_rewards"), "the data has no rewards; clone its actions with iql.py.")
    require(facts["episodes"] or not args.critic_bc, "shuffled rows do not show the next action; give --critic-bc 0.")
    agent = Agent(args, box_spaces(args, log, spaces, facts["about"])).to(args.device)
    agent.policy.standardize.load_state_dict(statistics)
    if eval_env:
        try_step(eval_env, agent)
    log, scale = scale_rewards(args, log, facts["return_range"])
    rows, held_out = split_rows(log, args.device, hold_out=eval_env is None)
    check_batch = batches(log, held_out, args)
    log = Log(*(column.to(args.device) for column in log))
    steps = torch.tensor(args.steps / args.policy_frequency, dtype=torch.float64, device=args.device)

    def learn(actor_too: bool) -> dict[str, Tensor]:
        optimizer = agent.policy_optimizer
        if args.anneal_lr:
            optimizer.lr.copy_(args.lr * (0.5 * (1 + torch.cos(math.pi * (optimizer.count / steps)))))
        chosen = rows[torch.randint(len(rows), (args.batch_size,), device=args.device)]
        return agent.update(batches(log, chosen, args), actor_too)

    update = compiled(learn, args, static=[steps, rows, *log])
    with Run(args, agent, eval_env, facts | {"reward_multiplier": scale}) as run:
        for step in run.steps():  # From the newest checkpoint on; it also saves them.
            run.metrics |= update(step % args.policy_frequency == 0)
            if run.due(args.log_freq, args.eval_freq):
                with frozen(agent) as cpu_copy:
                    run.log(run.metrics | ({} if eval_env else cpu_copy.errors(check_batch)))
            if run.due(args.eval_freq):
                run.evaluate()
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


class FlatEnv(gym.ObservationWrapper):
    """Gives each observation as one row, with Box members flattened and discrete ones one-hot. Takes flat actions."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.members, actions, parts = gym.spaces.Dict(members(env.observation_space)), env.action_space, []
        for key, space in self.members.items():
            start = np.array(getattr(space, "start", None)).tolist()
            parts.append({"key": key, "size": int(gym.spaces.flatdim(space)), "one_hot_start": start})
            parts[-1] |= {"counts": space.nvec.ravel().tolist()} if hasattr(space, "nvec") else {}
        if not isinstance(actions, gym.spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
            raise UsageError(f"its actions are {actions}, not a Box of floats; for Discrete ones use bcq_discrete.py")
        self.spaces = Spaces(parts, actions.low.ravel().tolist(), actions.high.ravel().tolist())

    def observation(self, obs: object) -> np.ndarray:
        return np.array(gym.spaces.flatten(self.members, members(obs)), np.float32)

    def step(self, action: np.ndarray) -> tuple:
        require(np.isfinite(action).all(), "the policy's action is not finite")  # This may be a real machine.
        return super().step(np.array(action, self.action_space.dtype).reshape(self.action_space.shape or ())[()])


def make_env(args: Args, env: Callable[..., gym.Env] | None) -> FlatEnv:
    sys.path.append(os.getcwd())  # For module:Name-v0.
    try:
        made = (env or partial(gym.make, str(args.env_id), disable_env_checker=True))(**args.env_kwargs)
        flat = FlatEnv(made)
        flat.close = weakref.finalize(flat, made.close)  # type: ignore  # Closes once, and at the latest on exit.
        require(len(flat.reset(seed=0)[0]) == flat.spaces.obs_dim, "its observations do not fit its space")
    except Exception as error:
        raise UsageError(f"cannot start the environment ({error!r}); check --env-id and --env-kwargs.") from error
    return flat


def try_step(env: FlatEnv, agent: Agent) -> None:
    """A wrong step should show now, and not at the first evaluation. The action is a central one, or staying put."""
    try:
        obs = torch.from_numpy(env.reset(seed=0)[0]).to(agent.args.device)
        env.step(agent.policy.bounds.from_unit(torch.zeros_like(obs[0]), obs[None])[0].cpu().numpy())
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
            obs, reward, terminated, truncated, info = env.step(agent.policy(torch.from_numpy(obs)[None])[0].numpy())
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
}
COLUMNS = "obs", "action", "reward", "next_obs", "terminated", "truncated"
OTHER_ENDS = "done|termin|trunc|time_?out|episode|traj|reset|^masks|(^|_)(ep|id|end|last|first|start)s?(_|$)"
WIDER = "`plainrl train rebrac.py` takes the same flags and reads more layouts, and `plainrl convert` other formats"


def load_data(args: Args, data: Mapping | None, env: Callable[..., gym.Env] | None) -> tuple:
    """The Log, its Spaces, the observations' statistics, facts for the summary, and any environment to evaluate in."""
    eval_env = make_env(args, env) if env or args.env_id else None
    source = os.path.expanduser(str(args.dataset)) if data is None else "the data"
    try:
        if data is None and eval_env and args.dataset is None:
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
    """A log to try the script on. Gaussian actions often reach the bounds, and so explore more than uniform ones."""
    say(f"No --dataset: collecting {count:,} steps of a random policy.")
    (low, high), rng = np.array([env.spaces.low, env.spaces.high]), np.random.default_rng(seed)
    rows, (obs, _) = [], env.reset(seed=seed)
    require((high - low < 1e38).all(), "random actions need finite bounds; give a --dataset.")
    for action in rng.normal((low + high) / 2, (high - low) / 2, (count, len(low))).clip(low, high):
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
    require(isinstance(recorded.action_space, gym.spaces.Box), f"{source} has discrete actions; use bcq_discrete.py.")
    notes: dict = {"spaces": {x: getattr(recorded.action_space, x).ravel().tolist() for x in ("low", "high")}}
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
    """The arrays that have a name in NAMES, checked, and as float32 [rows, width]."""
    keys, arrays = {key.lower(): key for key in data}, {}
    found = {role: keys[name] for role, names in NAMES.items() for name in reversed(names) if name in keys}
    for role in "obs", "action", "reward":
        require(role in found, f"the data has no array of {NAMES[role][0]}, only {', '.join(keys):.300}; {WIDER}.")
    unknown = [key for key in keys.values() if key not in found.values() and re.search(OTHER_ENDS, key.lower())]
    require(not unknown or set(COLUMNS) <= set(found), f"{unknown} may mark the episodes; {WIDER}.")
    for role, key in found.items():
        require(not isinstance(array := data[key], Mapping), f"{key} is a group of arrays; {WIDER}.")
        array = arrays[role] = np.ascontiguousarray(array, np.float32).reshape(len(array), -1)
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
    obs, action, reward, next_obs = arrays["obs"], arrays["action"], arrays["reward"][:, 0], arrays.get("next_obs")
    parts, size = [{"key": "obs", "size": obs.shape[1], "one_hot_start": None}], action.shape[1]
    spaces = replace(Spaces(parts, [-math.inf] * size, [math.inf] * size), **about.pop("spaces", {}))
    spaces = env.spaces if env else spaces
    ours, theirs = (obs.shape[1], action.shape[1]), (spaces.obs_dim, len(spaces.low))
    require(ours == theirs, f"a row has {ours} observations and actions, not {theirs}; check --env-id. {WIDER}.")
    if len(spaces.obs_parts) > 1:
        say(f"Taking the observations' columns as {', '.join(part['key'] for part in spaces.obs_parts)}")
    if about.pop("ends_assumed", False):  # The log that it was made from did not tell cut-offs from terminals.
        del arrays["truncated"]
    terminated, end, shuffled = find_ends(args, arrays, env)
    returns = np.bincount(np.cumsum(end) - end, reward)
    if next_obs is None:  # The following row holds it, except after a cut-off. After a terminal it is never used.
        keep = np.flatnonzero(terminated | ~end)
        require(len(keep), "no row has a successor, so there are no transitions; add next_observations.")
        next_obs = obs[np.where(end[keep], keep, keep + 1)]
        end = end[keep] | (np.diff(keep, append=len(end) + 1) > 1)
        obs, action, reward, terminated = obs[keep], action[keep], reward[keep], terminated[keep]
    log = Log(*map(torch.from_numpy, (obs, action, reward, next_obs, terminated.astype("f4"), np.cumsum(end) - end)))

    given = [np.asarray(data[key], np.float32).ravel() for key in ("state_mean", "state_std") if key in data]
    std, mean = torch.std_mean(log.obs, dim=0, correction=0)
    mean, std = (torch.from_numpy(each).expand_as(mean) for each in given) if given else (mean, std)
    moves = log.obs.amax(0) - log.obs.amin(0) > 1e-6 * mean.abs()  # By more than rounding.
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


def box_spaces(args: Args, log: Log, spaces: Spaces, about: dict) -> Spaces:
    """Each action bound comes from its flag, else from the environment, else from the log."""
    obs, action, size = log.obs.numpy(), log.action.numpy(), len(spaces.low)
    require(not spaces.discrete, "the actions are discrete; use bcq_discrete.py.")
    check_range(args, "(-inf, inf)", "action_low", "action_high")
    check_range(args, "(0, inf)", "max_step")
    lengths = {len(args.action_low), len(args.action_high), len(args.max_step)}
    require(lengths <= {0, 1, size}, f"give --action-low, --action-high and --max-step one value each, or {size}.")
    allowed, logged = np.array([spaces.low, spaces.high]), np.array([action.min(0), action.max(0)], float)
    bounds = np.where(stated := np.abs(allowed) < 1e38, allowed, logged)
    for side, given in enumerate([args.action_low, args.action_high]):
        bounds[side], stated[side] = given or bounds[side], stated[side] | bool(given)
    say(f"Action bounds: {bounds[0]} to {bounds[1]}. The log spans {logged[0]} to {logged[1]}, and is clipped to them.")
    fits = (bounds[0] <= bounds[1]).all() and np.allclose(bounds, bounds.clip(*allowed))
    require(fits, "keep --action-low below --action-high, and both within the environment's bounds.")
    spaces = replace(spaces, low=bounds[0].tolist(), high=bounds[1].tolist())

    known = {name: index for index, name in enumerate(about.get("obs_names", []))}
    known |= {"none": -1, "None": -1} | {str(index): index for index in range(spaces.obs_dim)}
    columns = np.array([known.get(str(word), -2) for word in args.relative_to] or find_targets(obs, action))
    if (columns == -1).all():
        require(not args.max_step, "--max-step limits position targets, and there are none; add --relative-to.")
        return spaces
    require(len(columns) == size and columns.min() > -2, f"give --relative-to {size} words of: {', '.join(known):.300}")
    say(f"Learning steps from the present position: --relative-to {' '.join(map(str, columns)).replace('-1', 'none')}")
    steps = np.outer([-1, 1], args.max_step) if args.max_step else step_range(action - obs[:, columns], action)
    low, high = np.where(columns < 0, bounds, steps)[:, None]
    relative = {"to": columns, "low": low, "high": high, "stated": stated}
    return replace(spaces, relative={key: value.tolist() for key, value in relative.items()})


def find_targets(obs: np.ndarray, action: np.ndarray) -> list[int]:
    """For each action, the observation that it nearly equals, as a target does a joint's angle; or -1."""
    rows, found = np.random.default_rng(0).integers(len(obs), size=2000), []
    for target in action[rows].T:
        gaps, (low, middle, high) = np.abs(obs[rows] - target[:, None]).mean(0), np.quantile(target, [0.01, 0.5, 0.99])
        is_switch = np.mean(np.abs(target - (low + high) / 2) < 0.3 * (high - low)) < 0.05  # As a gripper is.
        found.append(int(gaps.argmin()) if gaps.min() < np.abs(target - middle).mean() / 3 and not is_switch else -1)
    return found


def step_range(step: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The lowest and highest step in each column, leaving out those of a joint that wraps, and then stray leaps."""
    step = np.where(np.abs(step) > np.maximum(0.75 * np.ptp(target, 0), 4 * np.median(np.abs(step), 0)), np.nan, step)
    size, before = np.abs(step), np.roll(step, 1, axis=0)
    lasting = np.where(step * before > 0, np.minimum(size, np.abs(before)), 0)  # The same way in two rows running.
    tenth_largest = np.sort(lasting, axis=0)[-10:][0]  # A rare move is no leap if it lasts, and does so ten times.
    step = np.where(size > 4 * np.maximum(np.nanquantile(size, 0.99, axis=0), tenth_largest), np.nan, step)
    return np.array([np.nanmin(step, 0), np.nanmax(step, 0)])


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
    noise = torch.rand(count, len(policy.standardize.mean), generator=torch.Generator().manual_seed(0))
    return policy.standardize.mean + policy.standardize.std * (6 * noise - 3)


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
            obs = examples(agent.policy, 2)
            program = torch.export.export(agent.policy, (obs,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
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
