# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm",
#     "filelock",
# ]
# ///
"""Soft actor-critic (SAC): learn continuous control, staying as random as the task allows.

A critic Q learns what an action is worth from replayed transitions, and the actor pi climbs the
critic's gradient. The actor is a Gaussian squashed by tanh, and is paid for its entropy as well,
so it explores by itself. The temperature alpha is that pay. It is learnt, so that the entropy
settles at -1 for each dimension of the action.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

With a' drawn from pi(s'), and b from pi(s):

    (1) y = r + gamma (1 - terminated) (min(Q1_target, Q2_target)(s', a') - alpha log pi(a' | s'))
    (2) each Q minimises  (y - Q(s, a))^2
    (3) pi minimises      alpha log pi(b | s) - min(Q1, Q2)(s, b)
    (4) alpha minimises   log(alpha) (-log pi(b | s) + dimensions)

With --n-step, r is the discounted sum of n rewards, and s' lies n steps on, discounted by gamma^n.
The entropy of the steps in between is left out.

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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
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


@dataclass
class Args:
    alpha: float = 1.0  # The temperature at the start: what entropy is worth, in scaled rewards.
    n_step: int = 1  # Rewards summed before bootstrapping. Raise it if actions pay only later.
    norm_obs: bool = True  # Standardise observations by those in the buffer.
    norm_reward: bool = True  # Divide rewards by their deviation. Reported returns stay raw.
    gamma: float = 0.99  # Discount per step.
    lr: Annotated[float, arg(aliases=["--learning-rate"])] = 1e-3  # Adam's learning rate.
    actor_lr: float | None = None  # The actor's, where it differs from --lr.
    critic_lr: float | None = None  # The critic's, where it differs from --lr.
    batch_size: int = 256  # Transitions per update.
    # How far the target networks move in each of their updates.
    target_update_rate: Annotated[float, arg(aliases=["--tau"])] = 0.005
    buffer_size: int = 1_000_000  # Transitions kept for replay.
    learning_starts: int = 1_000  # Steps of random actions before the first update.
    hidden_sizes: tuple[int, ...] = (256, 256)  # Widths of every network's hidden layers.
    orthogonal: bool = False  # Start from orthogonal weights, in place of torch's default.

    env_id: str | None = None  # A Gymnasium id, or module:Name-v0; by default Pendulum-v1.
    env_kwargs: JsonFlag = field(default_factory=dict)  # Its options, such as '{"g": 3.0}'.
    single_env: bool = False  # Open one environment, and evaluate on it between episodes.

    steps: Annotated[int, arg(aliases=["--total-timesteps"])] = 15_000  # Environment steps.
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
    eval_episodes: int = 20  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.

    def __post_init__(self) -> None:
        check_range(self, 0, 1, "gamma", "target_update_rate")
        check_range(self, 0, 1e12, "learning_starts")
        check_range(self, 1e-12, 1e12, "alpha", "lr", "actor_lr", "critic_lr")
        check_range(self, 1, 1e12, "buffer_size")
        check_range(self, 1, self.buffer_size, "n_step")
        check_range(self, 1, 1e6, "batch_size", "hidden_sizes", "eval_episodes", "threads")
        check_range(self, 1, 1e12, "steps")
        check_range(self, 0, 1e12, "seed", "log_freq", "save_freq", "eval_freq", "keep_checkpoints")


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, act_size], in [-1, 1]
    reward: Tensor  # [batch]
    next_obs: Tensor  # [batch, obs_dim]
    discount: Tensor  # [batch]: gamma (gamma^n after n steps), or 0 if the task terminated


class ReplayBuffer:
    """The newest transitions, one to a row. The oldest row is the next to be overwritten."""

    def __init__(self, args: Args, obs_dim: int, act_size: int) -> None:
        self.widths = [obs_dim, act_size, 1, obs_dim, 1]  # Of Batch's fields.
        self.added = 0
        try:
            self.rows = torch.empty(int(args.buffer_size), sum(self.widths), device=args.device)
        except RuntimeError:
            raise UsageError("the buffer does not fit in memory; lower --buffer-size.") from None

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, *fields: Any) -> None:
        """One transition, as arrays and numbers in the order of Batch's fields."""
        row = torch.from_numpy(np.concatenate(fields, axis=None, dtype=np.float32))
        self.rows[self.added % len(self.rows)].copy_(row, non_blocking=True)
        self.added += 1

    def lengthen(self, count: int) -> None:
        """For n-step returns: extend the `count` rows before the newest by the newest step."""
        rows = self.take(slice(None))
        new = (self.added - 1) % len(self.rows)
        old = (new - torch.arange(1, count + 1, device=self.rows.device)) % len(self.rows)
        rows.reward[old] += rows.discount[old] * rows.reward[new]
        rows.discount[old] *= rows.discount[new]
        rows.next_obs[old] = rows.next_obs[new].clone()

    def draw(self, count: int) -> Tensor:
        return torch.randint(len(self), (count,), device=self.rows.device)

    def take(self, chosen: Tensor | slice) -> Batch:
        obs, action, reward, next_obs, discount = self.rows[chosen].split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, discount.squeeze(1))

    def state_dict(self) -> dict:
        return {"rows": self.rows[: self.added].to("cpu", copy=True), "added": self.added}

    def load_state_dict(self, state: dict) -> None:
        self.added = state["added"]
        self.rows[: self.added] = state["rows"]


class BoxActions(nn.Module):
    """The actor gives a Gaussian's mean and log deviation. tanh squashes it into [-1, 1]."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.size = len(spaces.low)
        self.low = nn.Buffer(torch.tensor(spaces.low))
        self.high = nn.Buffer(torch.tensor(spaces.high))
        self.center = nn.Buffer((self.high + self.low) / 2)
        self.radius = nn.Buffer((self.high - self.low) / 2)

    def best(self, output: Tensor) -> Tensor:
        return output[..., : self.size].tanh()

    def random(self, output: Tensor) -> Tensor:
        """A uniform action. The actor's output only lends its shape."""
        return 2 * torch.rand_like(self.best(output)) - 1

    def explore(self, output: Tensor) -> Tensor:
        action, _ = self.draw(output)
        return action

    def draw(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """An action for the critic's gradient to flow through, and its log-probability."""
        mean, log_std = output.chunk(2, dim=-1)
        log_std = log_std.clamp(-20.0, 2.0)
        noise = torch.randn_like(mean)
        x = mean + log_std.exp() * noise
        log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # tanh squeezes the density by its slope. This is log(1 - tanh(x)^2), finite for any x.
        log_slope = 2 * (math.log(2) - x - nn.functional.softplus(-2 * x))
        return x.tanh(), (log_prob - log_slope).sum(-1)

    def to_env(self, action: Tensor) -> Tensor:
        return (self.center + self.radius * action).clamp(self.low, self.high)

    def from_env(self, action: Tensor) -> Tensor:
        return ((action - self.center) / self.radius.clamp(min=1e-30)).clamp(-1.0, 1.0)


def linear(inputs: int, outputs: int, args: Args) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    if args.orthogonal:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    net = nn.Sequential()
    for width in args.hidden_sizes:
        net.extend([linear(inputs, width, args), nn.ReLU()])
        inputs = width
    return net.append(linear(inputs, outputs, args))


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
        self.standardize = Standardizer(spaces.obs_dim, limit=10.0 if args.norm_obs else 1e20)
        self.actions = BoxActions(spaces)
        self.actor = mlp(spaces.obs_dim, 2 * self.actions.size, args)

    def forward(self, obs: Tensor) -> Tensor:
        output = self.actor(self.standardize(obs))
        return self.actions.to_env(self.actions.best(output))


class Agent(nn.Module):
    """Everything that learns. A checkpoint holds its state_dict."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        self.policy = Policy(args, spaces)
        act_size = self.policy.actions.size
        self.critics = nn.ModuleList(Critic(args, spaces, act_size) for _ in range(2))
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.critic_optimizer = Adam(self.critics.parameters(), args.critic_lr or args.lr)
        self.actor_optimizer = Adam(self.policy.actor.parameters(), args.actor_lr or args.lr)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.alpha_optimizer = Adam([self.log_alpha], args.lr)
        self.reward_scale = nn.Buffer(torch.tensor(1.0))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """The log gets the mean of each tensor that this returns."""
        args = self.args
        actions = self.policy.actions
        obs = self.policy.standardize(batch.obs)
        next_obs = self.policy.standardize(batch.next_obs)

        # (1) The target: the reward, plus the estimate of the next action.
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_log_prob = actions.draw(self.policy.actor(next_obs))
            # The lower of two estimates curbs their optimism.
            next_q = both(self.target_critics, next_obs, next_action).amin(0)
            next_q = next_q - alpha * next_log_prob  # Entropy counts as reward.
            target = self.reward_scale * batch.reward + batch.discount * next_q

        # (2) Both critics regress on it.
        q = both(self.critics, obs, batch.action)
        q_loss = (q - target).square().sum(0).mean()
        self.critic_optimizer.minimize(q_loss)

        # (3) The gradient passes through the critic, which stays as it is, and on into the actor.
        action, log_prob = actions.draw(self.policy.actor(obs))
        own_q = both(self.critics, obs, action).amin(0)
        actor_loss = (alpha * log_prob - own_q).mean()
        self.actor_optimizer.minimize(actor_loss)

        # (4) alpha falls while the entropy is above its aim, and rises while it is below.
        entropy = -log_prob.detach().mean()
        self.alpha_optimizer.minimize(self.log_alpha * (entropy + actions.size))

        soft_update(self.target_critics, self.critics, args.target_update_rate)
        return dict(q_loss=q_loss, q_mean=q[0], actor_loss=actor_loss, alpha=alpha, entropy=entropy)

    def adapt(self, seen: Batch) -> None:
        """Measure the units of observations and rewards, so that they do not matter."""
        if self.args.norm_obs:
            obs = seen.obs
            if len(obs) > 65_536:  # Sample at random: every nth row could miss a periodic signal.
                obs = obs[np.random.default_rng(0).integers(len(obs), size=65_536)]
            self.policy.standardize.fit(obs)
        if self.args.norm_reward:
            reward = seen.reward
            # Constant or sparse rewards have almost no deviation, so the unit has a floor.
            floor = max(reward.mean().abs() / 5, reward.abs().max() / 100)
            unit = max(reward.std(correction=0), floor)
            self.reward_scale.fill_(1 / unit if unit else 0)  # 0 while every reward so far is 0.

    def explore(self, obs: Tensor, at_random: bool = False) -> dict[str, Tensor]:
        """An action to try: as the networks see it, and as the environment takes it."""
        actions = self.policy.actions
        output = self.policy.actor(self.policy.standardize(obs))
        action = actions.random(output) if at_random else actions.explore(output)
        return {"own": action, "env": actions.to_env(action)}

    # For using a trained agent. These take raw observations and actions, and give raw values.

    def q_value(self, obs: Tensor, action: Tensor) -> Tensor:
        obs = self.policy.standardize(obs)
        action = self.policy.actions.from_env(action)
        return both(self.critics, obs, action).amin(0) / (self.reward_scale or 1)

    def sample(self, obs: Tensor) -> Tensor:
        return self.explore(obs)["env"]


def both(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
    return torch.stack([critic(obs, action) for critic in critics])  # [2, batch]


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


def train(args: Args, env: Callable | None = None, notes: dict | None = None) -> dict:
    """Train, write the run folder and return its summary.

    `env` makes an environment, in place of --env-id. `notes` is any JSON to keep with the run.
    """
    if env is None:
        args = replace(args, env_id=args.env_id or "Pendulum-v1")
    if args.steps <= args.learning_starts:
        say("Warning: the run ends within --learning-starts, and learns nothing; raise --steps.")
    args = set_up(args)

    eval_env = open_env(args, env)
    agent = Agent(args, find_spaces(eval_env)).to(args.device)
    buffer = ReplayBuffer(args, agent.spaces.obs_dim, agent.policy.actions.size)
    train_env = training_env(args, env, eval_env)

    def learn(rows: Tensor) -> dict[str, Tensor]:
        return agent.update(buffer.take(rows))

    notes = notes or {}
    with closing(train_env), Run(args, agent, eval_env, notes, env=train_env, buffer=buffer) as run:
        update = compiled(learn, run, static=[buffer.rows])
        explore: Callable = agent.explore
        if args.device != "cpu":  # On a GPU, it speeds up acting too.
            explore = compiled(explore, run)
        metrics = {}
        is_evaluation_due = False

        for step in run.steps():  # From the newest checkpoint on.
            with run.saving_on_failure(step - 1):
                obs = train_env.observe()
                with torch.inference_mode():
                    at_random = step <= args.learning_starts
                    action = explore(torch.from_numpy(obs).to(args.device), at_random)
                next_obs, reward, terminated, truncated, info = train_env.step(
                    as_array(action["env"])
                )

            discount = 0.0 if terminated else args.gamma
            buffer.add(obs, as_array(action["own"]), reward, next_obs, discount)
            if args.n_step > 1:
                buffer.lengthen(min(args.n_step, len(train_env.actions), buffer.added) - 1)
            is_round = step % 1000 == 0 or step.bit_count() == 1  # Also at each power of 2.
            # A run that lost its buffer keeps its units, unless it has yet to see a reward.
            if is_round and (buffer.added >= step or agent.reward_scale == 0):
                agent.adapt(buffer.take(slice(len(buffer))))

            if buffer.added > args.learning_starts:
                rows = buffer.draw(args.batch_size)  # Outside the graph, since their range grows.
                metrics = update(rows)

            if run.due(args.log_freq, args.eval_freq):
                run.log(step, metrics | episode_means(train_env.pop_episodes()))
                agent.policy.standardize.say_what_is_ignored()
                if agent.reward_scale == 0:
                    say_once("No reward so far, so their scale is 0. --no-norm-reward makes it 1.")
            is_evaluation_due |= run.due(args.eval_freq)
            if is_evaluation_due and (train_env.ended or not args.single_env):
                run.evaluate(step)
                is_evaluation_due = False
            if run.due(args.save_freq):
                run.save(step)
        return run.finish()


# ==================================================================================================
# The algorithm ends here. Below: the optimiser, environments, evaluation, the run folder, main().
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


say_once = cache(say)


# The optimiser and compiling

CPU_OPTIONS = {  # Call the kernels from C++, and skip the compiler's checks and trial builds.
    "cpp_wrapper": True,
    "size_asserts": False,
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
}


def set_up(args: Args) -> Args:
    """Choose the device, and seed everything."""
    say_once.cache_clear()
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


# Units


@dataclass
class Spaces:
    """What a policy takes and gives, as plain values that a checkpoint can hold."""

    obs_dim: int
    low: list[float]  # The lowest action in each dimension.
    high: list[float]


def find_spaces(env: gym.Env) -> Spaces:
    obs_dim = gym.spaces.flatdim(env.observation_space)
    actions: Any = env.action_space
    require(isinstance(actions, gym.spaces.Box), f"the actions are {actions}; use ppo.py.")
    limits = np.array([actions.low, actions.high], float).reshape(2, -1)
    require(np.abs(limits).max() < 1e38, f"the actions are {actions}; give them finite limits.")
    low, high = rounded_inwards(limits)
    return Spaces(obs_dim, low.tolist(), high.tolist())


def rounded_inwards(limits: np.ndarray) -> np.ndarray:
    """[low, high] in float32. The nearest float32 value may lie just beyond a limit."""
    nearest = limits.astype(np.float32)
    is_within = nearest == nearest.clip(*limits)
    return np.where(is_within, nearest, np.nextafter(nearest, nearest[::-1]))


class Standardizer(nn.Module):
    """Centres and scales observations. One that never moved is ignored: its std is infinite."""

    def __init__(self, size: int, limit: float) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))
        self.limit = limit

    def fit(self, obs: Tensor) -> None:
        std, mean = torch.std_mean(obs, dim=0, correction=0)
        moves = obs.amax(0) - obs.amin(0) > 2e-7 * mean.abs()  # By more than rounding.
        self.mean.copy_(mean)
        self.std.copy_(std.where(moves, math.inf))

    def say_what_is_ignored(self) -> None:
        ignored = np.flatnonzero(self.std.isinf().cpu())
        if len(ignored) > 0:
            say_once(f"Ignoring the observations that have not moved so far: {ignored}")

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std).clip(-self.limit, self.limit)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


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
    require(actions.shape is not None, f"the actions are {actions}; make them one Box in make_env.")
    is_integer_box = isinstance(actions, gym.spaces.Box) and actions.dtype.kind != "f"
    require(not is_integer_box, f"the actions are {actions}; declare them as Discrete or floats.")
    space = made.observation_space
    try:
        gym.spaces.flatdim(space)
    except (ValueError, NotImplementedError):
        raise UsageError(f"{space} has no fixed size; filter or pad it in make_env.") from None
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


def training_env(args: Args, env: Callable | None, eval_env: gym.Env) -> ResumableEnv:
    """A new one, unless there is only a --single-env."""
    if args.single_env:
        return ResumableEnv(eval_env, args)
    try:
        made = open_env(args, env)
    except UsageError as error:
        raise UsageError(f"{error} If it opens only once, add --single-env.") from error.__cause__
    require(made.unwrapped is not eval_env.unwrapped, "env= must make new ones.")
    return ResumableEnv(made, args)


class ResumableEnv(gym.Wrapper):
    """Seeds each episode and keeps its actions, so that a resumed run can play them again."""

    def __init__(self, env: gym.Env, args: Args, index: int = 0) -> None:
        super().__init__(env)
        self.args = args
        self.index = index  # Among the environments of this run.
        self.episode = -1
        self.ended = True
        self.obs = np.empty(0)
        self.score = 0.0
        self.actions: list[list[float]] = []
        self.finished: list[tuple[float, int]] = []  # Returns and lengths, not yet logged.

    def observe(self) -> np.ndarray:
        """The observation to act on, which after an episode's end is the first of a new one."""
        if self.ended:
            seeds = np.random.SeedSequence([self.args.seed, self.index, self.episode + 1])
            self.obs, _ = self.env.reset(seed=int(seeds.generate_state(1)[0]) // 2)
            self.episode += 1
            self.ended = False
            self.score = 0.0
            self.actions = []
        return self.obs

    def step(self, action: np.ndarray) -> tuple:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.ended = terminated or truncated
        self.score += float(reward)
        self.actions.append(action.tolist())
        if self.ended:
            self.finished.append((self.score, len(self.actions)))
        return self.obs, reward, terminated, truncated, info

    def pop_episodes(self) -> list[tuple[float, int]]:
        finished = self.finished
        self.finished = []
        return finished

    def state_dict(self) -> dict:
        return {
            "episode": self.episode,
            "ended": self.ended,
            "obs": self.obs.tolist(),
            "actions": list(self.actions),
            "finished": list(self.finished),
        }

    def load_state_dict(self, state: dict) -> None:
        """Rebuild the unfinished episode: reset with its seed, and repeat its actions."""
        self.episode = state["episode"]
        if not state["ended"] and not self.args.single_env:  # Never replay on a real machine.
            self.episode -= 1
            self.observe()
            for action in state["actions"]:
                if not self.ended:
                    self.step(np.array(action))
        is_replayed = not self.ended and self.obs.tolist() == state["obs"]
        if not state["ended"] and not is_replayed:
            say("Warning: the episode was not replayed, so the run does not go on bit for bit.")
            self.ended = True
        self.finished = list(state["finished"])


def episode_means(episodes: Sequence[tuple[float, int]]) -> dict[str, float]:
    if not episodes:
        return {}
    mean_return, mean_length = np.mean(episodes, axis=0)
    return {"episodic_return": mean_return, "episodic_length": mean_length}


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
    "episodic_return": "charts/episodic_return",
    "episodic_length": "charts/episodic_length",
    "actor_loss": "losses/actor_loss",
    "q_mean": "losses/qf1_values",
    "alpha": "losses/alpha",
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
        self.buffer = parts.pop("buffer")  # It gets files of its own.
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
            if name == "q_loss":  # CleanRL's is the mean over the two critics, and ours the sum.
                self.board.add_scalar("losses/qf_loss", value / 2, step)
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

    def buffer_path(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"buffer_{step}.pt"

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
        # The buffer is too large for every checkpoint. Two keep theirs, in case one is damaged.
        write_state(self.buffer_path(step), self.buffer.state_dict())
        write_state(self.folder / "checkpoints" / f"step_{step}.pt", checkpoint)
        saved = {other: path for other, path in self.checkpoints().items() if other <= step}
        keep = self.args.keep_checkpoints or len(saved)
        for age, other in enumerate(saved):
            if age >= keep:
                saved[other].unlink()
            if age >= min(keep, 2):
                self.buffer_path(other).unlink(missing_ok=True)

    def read_newest(self) -> dict:
        """The newest checkpoint that is intact. One that still has its buffer comes first."""
        for step, path in list(self.checkpoints().items())[:2]:
            checkpoint = read_state(path)
            buffer = read_state(self.buffer_path(step))
            if checkpoint and buffer:
                return checkpoint | {"buffer": buffer}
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
        if "buffer" in checkpoint:
            self.buffer.load_state_dict(checkpoint["buffer"])
        else:
            say("Warning: the replay buffer is lost. The weights go on, and wait for a new one.")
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
