# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm", "filelock"]
# ///
"""Soft actor-critic (SAC): learn continuous control by trial and error, staying as random as the task allows.

A critic Q learns what an action is worth from replayed transitions, and the actor pi climbs the critic's gradient. The
actor is a Gaussian squashed by tanh, and is paid for its entropy as well, so it explores by itself. The temperature
alpha is that pay. It is learnt, so that the entropy settles at -1 for each dimension of the action.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    (1) y = r + gamma (1 - terminated) (min(Q1_target, Q2_target)(s', a') - alpha log pi(a' | s')),  a' ~ pi(s')
    (2) each Q minimises  (y - Q(s, a))^2
    (3) pi minimises      alpha log pi(a~ | s) - min(Q1, Q2)(s, a~),  a~ ~ pi(s)
    (4) alpha minimises   log(alpha) (-log pi(a~ | s) + dimensions)

With --n-step, r is the discounted sum of n rewards, and s' lies n steps on, discounted by gamma^n. The entropy of
the steps in between is left out.

    python sac.py
    python sac.py --env-id HalfCheetah-v5 --steps 100000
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
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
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

ALGORITHM = "sac"  # Names the runs. Give a changed copy a name of its own.

# TensorBoard also gets these metrics under CleanRL's tags, so that runs overlay.
CLEANRL_TAGS = {"episodic_return": "charts/episodic_return", "episodic_length": "charts/episodic_length"}
CLEANRL_TAGS |= {"steps_per_second": "charts/SPS", "q_mean": "losses/qf1_values", "actor_loss": "losses/actor_loss"}
CLEANRL_TAGS |= {"q_loss": "losses/qf_loss", "alpha": "losses/alpha"}


@dataclass
class Args:
    alpha: float = 1.0  # The temperature at the start: what a unit of entropy is worth, in scaled reward.
    n_step: int = 1  # Rewards summed before bootstrapping. Raise it where an action's effect shows only later.
    norm_obs: bool = True  # Standardise observations by those in the buffer. The policy keeps the statistics.
    norm_reward: bool = True  # Divide rewards by their deviation in the buffer. Reported returns stay raw.
    gamma: float = 0.99  # Discount per step.
    lr: Annotated[float, arg(aliases=["--learning-rate"])] = 1e-3  # Adam's learning rate.
    actor_lr: float | None = None  # The actor's, where it differs from --lr.
    critic_lr: float | None = None  # The critic's, where it differs from --lr.
    batch_size: int = 256  # Transitions per update.
    target_update_rate: Annotated[float, arg(aliases=["--tau"])] = 0.005  # How far the targets move in an update.
    buffer_size: Annotated[int, arg(aliases=["--memory-capacity"])] = 1_000_000  # Transitions kept for replay.
    learning_starts: int = 1_000  # Steps of random actions before the first update.
    hidden_sizes: tuple[int, ...] = (256, 256)  # Widths of the hidden layers of every network.
    orthogonal: bool = False  # Start from orthogonal weights, in place of torch's default.

    env_id: str | None = None  # A Gymnasium environment, or module:Name-v0 for your own; by default Pendulum-v1.
    env_kwargs: Annotated[dict, JSON_FLAG] = field(default_factory=dict)  # Its options, as in '{"g": 3.0}'.
    single_env: bool = False  # Make one environment and evaluate on it between episodes, as a real machine needs.

    steps: Annotated[int, arg(aliases=["--total-timesteps"])] = 15_000  # Environment steps.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA where it works.
    threads: int = 1  # CPU threads; more pay only on cores that nothing else uses.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    precision: Literal["float32", "mixed"] = "float32"  # mixed lets matrix products use bfloat16 or TF32.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint.
    log_freq: int = 1_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 50_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.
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

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)

    def limits(self) -> Tensor:
        """low and high in float32, rounded inwards: the nearest value can lie just beyond a limit."""
        exact = torch.tensor([self.low, self.high], dtype=torch.float64)
        near = exact.float()
        return near.where(near == near.clamp(*exact), near.nextafter(near.flip(0)))


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, act_size], in [-1, 1]
    reward: Tensor  # [batch]
    next_obs: Tensor  # [batch, obs_dim]
    terminated: Tensor  # [batch], 1.0 where the task ended, which a time limit is not. With --n-step, see `lengthen`.


class ReplayBuffer:
    """The newest transitions, one per row of a ring on the device. On a CPU, rows take memory only once written."""

    def __init__(self, capacity: int, obs_dim: int, act_size: int, device: str) -> None:
        self.widths, self.added = [obs_dim, act_size, 1, obs_dim, 1], 0
        try:
            self.rows = torch.empty(int(capacity), sum(self.widths), device=device)
        except RuntimeError as error:
            size = 4e-9 * capacity * sum(self.widths)
            raise UsageError(f"the replay buffer needs {size:,.1f} GB of memory; lower --buffer-size.") from error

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
            terminated[old] = 1 - discount * (1 - terminated[new])  # Equation 1 then discounts by gamma^(age + 1).

    def draw(self, count: int) -> Tensor:
        return torch.randint(min(self.added, len(self.rows)), (count,), device=self.rows.device)

    def take(self, chosen: Tensor | slice) -> Batch:
        obs, action, reward, next_obs, terminated = self.rows[chosen].split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))

    def state_dict(self) -> dict:
        return {"rows": self.rows[: self.added].cpu().numpy(), "added": self.added}

    def load_state_dict(self, state: dict) -> None:
        self.rows[: len(state["rows"])], self.added = torch.from_numpy(state["rows"]), state["added"]


class Standardizer(nn.Module):
    """Centres and scales observations. A column that never moved is ignored, so a later drift in it does no harm."""

    def __init__(self, size: int, clip: float = 1e6) -> None:
        super().__init__()
        self.mean, self.std, self.clip = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size)), clip

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std.where(self.std > 0, math.inf)).clamp(-self.clip, self.clip)


class BoxActions(nn.Module):
    """The actor gives a Gaussian's mean and log deviation. tanh squashes it into [-1, 1], which spans the bounds."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.size = len(spaces.low)
        self.low, self.high = (nn.Buffer(limit.clone()) for limit in spaces.limits())
        self.center, self.radius = nn.Buffer((self.high + self.low) / 2), nn.Buffer((self.high - self.low) / 2)
        require(self.radius.isfinite().all(), f"the action bounds are {spaces.low} to {spaces.high}; give finite ones.")

    def best(self, output: Tensor) -> Tensor:
        return output[..., : self.size].tanh()

    def random(self, output: Tensor) -> Tensor:
        """A uniform action; the actor's output only lends its shape."""
        return 2 * torch.rand_like(self.best(output)) - 1

    def draw(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """An action for the critic's gradient to flow through, and its log-probability."""
        mean, log_std = output[..., : self.size], output[..., self.size :].clamp(-20.0, 2.0)
        noise = torch.randn_like(mean)
        x = mean + log_std.exp() * noise
        log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - x - nn.functional.softplus(-2 * x))  # log(1 - tanh(x)^2), finite for any x.
        return x.tanh(), (log_prob - log_slope).sum(-1)

    def to_env(self, action: Tensor) -> Tensor:
        return (self.center + self.radius * action).clamp(self.low, self.high)

    def from_env(self, action: Tensor) -> Tensor:
        return ((action - self.center) / self.radius.clamp(min=1e-30)).clamp(-1.0, 1.0)


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *args.hidden_sizes, outputs]):
        layer = nn.Linear(fan_in, fan_out)
        if args.orthogonal:
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])  # The output layer is linear.


class Critic(nn.Module):
    """Q(s, a), of shape [batch]."""

    def __init__(self, args: Args, spaces: Spaces, act_size: int) -> None:
        super().__init__()
        self.net = mlp(spaces.obs_dim + act_size, 1, args)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)


class Policy(nn.Module):
    """A raw observation in, the greedy action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.standardize = Standardizer(spaces.obs_dim, clip=10.0 if args.norm_obs else 1e20)
        self.actions = BoxActions(spaces)
        self.actor = mlp(spaces.obs_dim, 2 * self.actions.size, args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.actions.to_env(self.actions.best(self.actor(self.standardize(obs))))


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, rate: float | Tensor) -> None:
    """Move each of the target's weights a little towards the source's, so that it follows with a lag."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, rate)


class Agent(nn.Module):
    """Everything that learns. Checkpoints hold its modules, parameters and buffers, and its optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.critics = nn.ModuleList(Critic(args, spaces, self.policy.actions.size) for _ in range(2))
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.critic_optimizer = Adam(self.critics.parameters(), args.critic_lr or args.lr)
        self.actor_optimizer = Adam(self.policy.actor.parameters(), args.actor_lr or args.lr)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.alpha_optimizer = Adam([self.log_alpha], args.lr)
        self.reward_scale = nn.Buffer(torch.tensor(1.0))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        args, actor, actions = self.args, self.policy.actor, self.policy.actions
        obs, next_obs = self.policy.standardize(batch.obs), self.policy.standardize(batch.next_obs)

        # (1) The target: the reward, plus the estimate of the next action. Only a true terminal has no future.
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_log_prob = actions.draw(actor(next_obs))
            # The lower of two estimates curbs their optimism, and the next action's entropy counts as reward.
            next_q = torch.stack([critic(next_obs, next_action) for critic in self.target_critics]).amin(0)
            next_q = next_q - alpha * next_log_prob
            target = self.reward_scale * batch.reward + args.gamma * (1 - batch.terminated) * next_q

        # (2) Both critics regress on it.
        q = torch.stack([critic(obs, batch.action) for critic in self.critics])
        q_loss = (q - target).square().sum(0).mean()
        self.critic_optimizer.minimize(q_loss)

        # (3) The gradient passes through the critics, whose weights stay as they are, and on into the actor.
        action, log_prob = actions.draw(actor(obs))
        own_q = torch.stack([critic(obs, action) for critic in self.critics]).amin(0)
        actor_loss = (alpha * log_prob - own_q).mean()
        self.actor_optimizer.minimize(actor_loss)

        # (4) alpha falls while the entropy is above its aim, and rises while it is below.
        entropy = -log_prob.detach().mean()
        self.alpha_optimizer.minimize(self.log_alpha * (entropy + actions.size))

        soft_update(self.target_critics, self.critics, args.target_update_rate)
        return means(q_loss=q_loss, q_mean=q[0], actor_loss=actor_loss, alpha=alpha, entropy=entropy)

    def adapt(self, seen: Batch) -> None:
        """Measure the units of observations and rewards, so that learning does not depend on them."""
        if self.args.norm_obs:
            std, mean = torch.std_mean(seen.obs, dim=0, correction=0)
            self.policy.standardize.load_state_dict({"mean": mean, "std": std * (std > 1e-6 * mean.abs())})
        if self.args.norm_reward:  # The floors are for nearly constant rewards, and for very sparse ones.
            unit = max(seen.reward.std(correction=0), seen.reward.mean().abs() / 5, seen.reward.abs().max() / 100)
            self.reward_scale.fill_(1 / unit if unit else 0)  # At 0, a first reward waits to be measured.

    def explore(self, obs: Tensor, at_random: bool = False) -> dict[str, Tensor]:
        """An action to try: as the networks see it, and as the environment takes it."""
        output, actions = self.policy.actor(self.policy.standardize(obs)), self.policy.actions
        action = actions.random(output) if at_random else actions.draw(output)[0]
        return {"own": action, "env": actions.to_env(action)}

    # For using a trained agent. These take raw observations and actions. Q is in raw rewards, plus the pay for entropy.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        obs, action = self.policy.standardize(obs), self.policy.actions.from_env(action)
        return torch.stack([critic(obs, action) for critic in self.critics]).amin(0) / (self.reward_scale or 1)

    def sample(self, obs: Tensor) -> Tensor:
        return self.explore(obs)["env"]


def train(args: Args, env: Callable[..., gym.Env] | None = None) -> dict:
    """Train, write the run folder and return its summary. `env` makes an environment, in place of --env-id."""
    check_range(args, "[0, 1]", "gamma", "target_update_rate")
    check_range(args, "[0, inf)", "learning_starts")
    check_range(args, "(0, inf)", "alpha", "lr", "actor_lr", "critic_lr", "batch_size", "hidden_sizes", "buffer_size")
    check_range(args, f"[1, {args.buffer_size}]", "n_step")
    if args.steps <= args.learning_starts:
        say("Warning: the run ends within --learning-starts, and learns nothing; raise --steps.")
    args = set_up(replace(args, env_id=args.env_id or (None if env else "Pendulum-v1")))

    eval_env = make_env(args, env)
    train_env = ResumableEnv(eval_env if args.single_env else make_env(args, env), args)
    require(args.single_env or train_env.unwrapped is not eval_env.unwrapped, "env= must make new ones.")
    agent = Agent(args, eval_env.spaces).to(args.device)
    buffer = ReplayBuffer(args.buffer_size, agent.spaces.obs_dim, agent.policy.actions.size, args.device)

    # Rows are drawn outside the graph, since their range grows. On a GPU it pays to make a graph of acting too.
    update = compiled(lambda rows: agent.update(buffer.take(rows)), args, static=[buffer.rows])
    explore = agent.explore if args.device == "cpu" else compiled(agent.explore, args)

    with closing(train_env), Run(args, agent, eval_env, {}, env=train_env, buffer=buffer) as run:
        evaluation_due = False
        for step in run.steps():  # From the newest checkpoint on; it also saves them.
            with run.saving_on_failure(step - 1):
                obs = train_env.observe()
                with torch.inference_mode():
                    action = explore(torch.from_numpy(obs).to(args.device), step <= args.learning_starts)
                next_obs, reward, terminated, _, _ = train_env.step(action["env"].cpu().numpy())
            buffer.add(obs, action["own"].cpu().numpy(), reward, next_obs, terminated)
            buffer.lengthen(min(len(train_env.actions), args.n_step) - 1, args.gamma)
            if step % 1000 == 0 or step.bit_count() == 1:  # Early on, at each power of 2.
                agent.adapt(buffer.take(slice(buffer.added)))

            if step > args.learning_starts:
                run.metrics = update(buffer.draw(args.batch_size))

            if run.due(args.log_freq, args.eval_freq):
                run.log(run.metrics | episode_means(train_env.pop_episodes()))
            evaluation_due |= run.due(args.eval_freq)
            if evaluation_due and (train_env.ended or not args.single_env):  # A single one first ends its episode.
                run.evaluate()
                evaluation_due = False
        return run.finish()


# ======================================================================================================================
# The algorithm ends here. Below: the optimiser and compiling, environments, the run folder, main().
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
            raise UsageError(f"its actions are {actions}, not a Box of floats; try ppo.py")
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
        remedy = "check --env-id and --env-kwargs. If it opens only once, add --single-env"
        raise UsageError(f"cannot start the environment ({error!r}); {remedy}.") from error
    return flat


class ResumableEnv(gym.Wrapper):
    """Seeds every episode and remembers its actions, so that a checkpoint can rebuild it by playing them again."""

    def __init__(self, env: FlatEnv, args: Args, index: int = 0) -> None:
        super().__init__(env)
        self.args, self.index, self.episode, self.ended, self.obs = args, index, -1, True, np.empty(0)
        self.actions: list[list[float]] = []
        self.finished: list[tuple[float, int]] = []  # The return and length of each episode not yet logged.

    def observe(self) -> np.ndarray:
        """The observation to act on, which after an episode's end is the first of a new one."""
        if self.ended:
            seed = np.random.SeedSequence([self.args.seed, self.index, self.episode + 1]).generate_state(1)[0] >> 1
            self.obs, _ = self.env.reset(seed=int(seed))
            require(np.isfinite(self.obs).all(), "its observation is not finite after a reset")
            self.episode, self.actions, self.score, self.ended = self.episode + 1, [], 0.0, False
        return self.obs

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        reward = float(np.asarray(reward).item())
        require(math.isfinite(reward + obs.sum()), "its observation or reward is not finite")
        self.obs, self.score, self.ended = obs, self.score + reward, bool(terminated or truncated)
        self.actions.append(action.tolist())
        if self.ended:
            self.finished.append((self.score, len(self.actions)))
        return obs, reward, bool(terminated), bool(truncated), {}

    def pop_episodes(self) -> list[tuple[float, int]]:
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> dict:
        state = {"episode": self.episode, "ended": self.ended, "finished": list(self.finished)}
        return state | {"actions": list(self.actions), "obs": self.obs.tolist()}

    def load_state_dict(self, state: dict) -> None:
        self.episode = state["episode"]
        if not state["ended"] and not self.args.single_env:  # A real machine is never made to repeat its actions.
            self.episode -= 1
            self.observe()
            for action in (action for action in state["actions"] if not self.ended):
                self.step(np.array(action))
        if not state["ended"] and (self.ended or self.obs.tolist() != state["obs"]):
            say("Warning: the episode was not replayed. A new one starts, so the run is not bit for bit.")
            self.ended = True
        self.finished = list(state["finished"])


def episode_means(episodes: Sequence[tuple[float, int]]) -> dict[str, float]:
    return dict(zip(["episodic_return", "episodic_length"], np.mean(episodes, 0), strict=True)) if episodes else {}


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
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if buffer := saved.get("parts", {}).get("buffer"):  # Its rows lie beside it.
            buffer["rows"] = np.load(path.with_name(f"buffer_{saved['step']}.npy"))
            require(zlib.crc32(buffer["rows"]) == buffer["checksum"], "its buffer's checksum differs")
        return saved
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
                self.board.add_scalar(tag, value / 2 if tag == "losses/qf_loss" else value, self.step)  # A mean there.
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
        np.save(content := io.BytesIO(), rows := parts["buffer"].pop("rows"))  # Too large to keep in every checkpoint.
        write_whole(self.folder / "checkpoints" / f"buffer_{self.step}.npy", content.getvalue())
        parts["buffer"]["checksum"] = zlib.crc32(rows)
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
        for path in newest_first[min(keep, 2) :]:  # Two keep their buffers, in case one of them is damaged.
            path.with_name(f"buffer_{path.stem[5:]}.npy").unlink(missing_ok=True)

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
