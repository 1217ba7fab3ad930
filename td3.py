# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.18", "gymnasium>=1.1", "tqdm>=4.66"]
# ///
"""Twin delayed DDPG (TD3): learn to act by trial and error, reusing old experience.

A critic Q learns what an action is worth from replayed transitions, and a deterministic actor mu climbs the critic's
gradient. The actor then exploits every overestimate of the critic, which TD3 answers with three ideas: the lower of
twin critics, noise on the target action, and an actor that is updated less often than the critics.

Fujimoto, van Hoof and Meger, "Addressing Function Approximation Error in Actor-Critic Methods", arXiv:1802.09477.

    (1) y = r + gamma (1 - terminated) min(Q1_target, Q2_target)(s', mu_target(s') + clipped noise)
    (2) each Q minimises  (y - Q(s, a))^2
    (3) mu maximises      Q1(s, mu(s))

    python td3.py
    python td3.py --env-id CartPole-v1 --steps 100000 --hidden-sizes 64 64 --batch-size 128
"""

from __future__ import annotations

import copy
import csv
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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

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


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """The reward plus the discounted future. Only a true terminal has no future: a time limit is not one."""
    return reward + gamma * (1 - terminated) * next_value


def smoothing_noise(like: Tensor, std: float, clip: float) -> Tensor:
    """The noise of equation 1. Averaging over nearby actions keeps a narrow spike in Q out of the target."""
    return (std * torch.randn_like(like)).clamp(-clip, clip)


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
        output = self.target_actor(batch.next_obs)
        next_action = actions.best(output, smoothing_noise(output, args.policy_noise, args.noise_clip))
        next_q = torch.minimum(*(critic(batch.next_obs, next_action) for critic in self.target_critics))
        target = td_target(batch.reward, batch.terminated, next_q, args.gamma)

        # (2) Both critics regress on it.
        q1, q2 = (critic(batch.obs, batch.action) for critic in self.critics)
        q_loss = ((q1 - target).square() + (q2 - target).square()).mean()
        self.critic_optimizer.minimize(q_loss)
        if not update_actor:  # The delay lets the critics settle before the actor follows them.
            return means(q_loss=q_loss, q_mean=q1)

        # (3) The actor climbs the first critic.
        action, penalty = actions.differentiable(actor(batch.obs))
        actor_loss = penalty - self.critics[0](batch.obs, action).mean()
        self.actor_optimizer.minimize(actor_loss)

        soft_update(self.target_actor, actor, args.target_update_rate)
        soft_update(self.target_critics, self.critics, args.target_update_rate)
        return means(q_loss=q_loss, q_mean=q1, actor_loss=actor_loss)


def train(args: Args) -> dict[str, Any]:
    """Train, write the run folder and return its summary."""
    args = prepare(args)
    env, eval_env = ResumableEnv(make_env(args.env_id), args.seed), make_env(args.env_id)
    agent = Agent(args, bounded(eval_env.spaces)).to(args.device)
    actor, actions = agent.policy.actor, agent.policy.actions
    buffer = ReplayBuffer(min(args.buffer_size, args.steps), agent.spaces.obs_dim, actions.size, args.device)
    update, compiled = compile_update(agent.update, args)

    with Run(args, agent, {"compiled": compiled}) as run, closing(env), closing(eval_env):
        obs = env.resume(run.checkpoint.get("envs"))
        buffer.resume(run.folder, run.step)
        metrics: dict[str, Tensor] = {}
        for step in run.steps():
            with torch.inference_mode():
                output = actor(torch.from_numpy(obs).to(args.device))
                action = actions.random(output) if step <= args.learning_starts else actions.explore(output)
                env_action = actions.to_env(action).cpu().numpy()
            next_obs, reward, terminated, truncated, _ = env.step(env_action)
            buffer.add(obs, action.cpu().numpy(), reward, next_obs, terminated)
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step > args.learning_starts:
                metrics |= update(buffer.sample(args.batch_size), step % args.policy_frequency == 0)

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log({**metrics, **episode_means(env.pop_episodes())})
            if run.due(args.eval_freq):
                run.log(evaluate(snapshot(agent.policy), eval_env, args.eval_episodes))
            if run.should_save():
                with buffer.saved(run.folder):
                    run.save(envs=[env.state_dict()])

        return run.finish(buffer.sample(args.batch_size).obs)


# ======================================================================================================================
# The algorithm ends here. Below is plumbing: checks, scaling, speed, environments, data, the run folder, main().
# ======================================================================================================================

ALGORITHM = "td3"
ACTION_SPACES: tuple[type[gym.Space], ...] = (gym.spaces.Box, gym.spaces.Discrete)
ALIASES = {
    "--tau": "--target-update-rate",
    "--total-timesteps": "--steps",
    "--learning-rate": "--lr",
    "--memory-capacity": "--buffer-size",
    "--eps": "--epsilon",
    "--update-freq": "--policy-frequency",
}


def prepare(args: Args) -> Args:
    """Check the arguments and set up torch."""
    check_range(args, "[0, inf)", "policy_noise", "noise_clip")
    check_range(args, "(0, inf)", "policy_frequency")
    check_range(args, "[0, inf)", "exploration_noise", "logit_penalty", "learning_starts")
    check_range(args, "(0, inf)", "actor_lr", "critic_lr", "buffer_size")
    check_range(args, "(0, 1]", "target_update_rate")
    check_range(args, "[0, 1]", "epsilon")
    if 0 < args.steps <= args.learning_starts:
        warn("the run ends within the random warm-up and learns nothing; raise --steps or lower --learning-starts.")
    return start_torch(args)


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


class ResumableEnv(gym.Wrapper):
    """Seeds every episode and remembers its actions, so that a checkpoint can rebuild it by playing them again."""

    env: FlatEnv

    def __init__(self, env: FlatEnv, seed: int, index: int = 0) -> None:
        super().__init__(env)
        self.run_seed, self.index, self.episode = seed, index, -1
        self.actions: list[list[float]] = []
        self.finished: list[tuple[float, int]] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self.episode, self.actions = self.episode + 1, []
        seed = int(np.random.SeedSequence([self.run_seed, self.index, self.episode]).generate_state(1)[0] >> 1)
        self.obs, _ = self.env.reset(seed=seed)
        return self.obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.actions.append(np.ravel(action).tolist())
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        if terminated or truncated:
            self.finished.append((self.env.episode_return, self.env.episode_length))
        return self.obs, reward, terminated, truncated, {}

    def pop_episodes(self) -> list[tuple[float, int]]:
        """The return and length of each episode that ended since the last call."""
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> dict[str, Any]:
        return {"episode": self.episode, "actions": self.actions, "obs": self.obs.tolist(), "finished": self.finished}

    def resume(self, states: Sequence[dict[str, Any]] | None) -> np.ndarray:
        """Start afresh, or from this environment's member of a list of saved states. Returns the observation."""
        if not states:
            return self.reset()[0]
        state = states[self.index]
        self.episode = state["episode"] - 1
        self.reset()
        ended = any(any(self.step(action)[2:4]) for action in state["actions"])
        self.finished = list(state["finished"])
        if ended or self.obs.tolist() != state["obs"]:
            warn("the environment did not replay its episode, so a new one starts: the run goes on, not bit for bit.")
            self.reset()
        return self.obs


def episode_means(episodes: Sequence[tuple[float, int]]) -> dict[str, float]:
    if not episodes:
        return {}
    return dict(zip(["episodic_return", "episodic_length"], np.mean(episodes, axis=0).tolist(), strict=True))


# The replay buffer


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, act_dim]
    reward: Tensor  # [batch]
    next_obs: Tensor  # [batch, obs_dim]
    terminated: Tensor  # [batch], 1.0 or 0.0


class ReplayBuffer:
    """The newest transitions, one per row of a ring on the device."""

    def __init__(self, capacity: int, obs_dim: int, act_size: int, device: str) -> None:
        self.widths, self.added = [obs_dim, act_size, 1, obs_dim, 1], 0
        check_memory(4 * capacity * sum(self.widths), device, "the replay buffer", "lower --buffer-size")
        self.rows = torch.empty(capacity, sum(self.widths), device=device)

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [terminated]], dtype=np.float32)
        self.rows[self.added % len(self.rows)] = torch.from_numpy(row)
        self.added += 1

    def sample(self, count: int) -> Batch:
        chosen = torch.randint(min(self.added, len(self.rows)), (count,), device=self.rows.device)
        obs, action, reward, next_obs, terminated = self.rows.index_select(0, chosen).split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))

    @contextmanager
    def saved(self, folder: Path) -> Iterator[None]:
        """Wraps the writing of a checkpoint, so that the newest one always has its buffer and older ones have none."""
        path = folder / "checkpoints" / f"buffer_{self.added}.npy"
        with atomic(path) as file:
            np.save(file, self.rows[: self.added].cpu().numpy())
        yield
        for old in {*path.parent.glob("buffer_*.npy"), *path.parent.glob(".buffer_*.partial")} - {path}:
            old.unlink()

    def resume(self, folder: Path, step: int) -> None:
        path, self.added = folder / "checkpoints" / f"buffer_{step}.npy", step
        try:
            if step > 0:
                self.rows[:step] = torch.from_numpy(np.load(path, allow_pickle=False))
        except (OSError, ValueError, EOFError, RuntimeError) as error:
            problem = f"{path} is missing or damaged, and only the newest checkpoint keeps its replay buffer"
            raise UsageError(f"{problem}; restore both from a copy, or start a new run.") from error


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
