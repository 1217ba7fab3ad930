# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm",
#     "filelock",
# ]
# ///
"""Data-parallel PPO: one run, shared among several processes, GPUs or machines.

Play for a while, work out which actions turned out better than expected, and make those likelier.
Each rollout is reused for several epochs; clipping the probability ratio removes the incentive to
move far from the policy that collected it.

Each of the N processes plays its share of the environments, and learns from those steps alone.
They start from the same weights and average their gradients, so the weights stay equal. The first
process evaluates and writes.

Schulman et al., "Proximal Policy Optimization Algorithms", arXiv:1707.06347.

    (1) delta_t = r_t + gamma (1 - terminated_t) V(s_t+1) - V(s_t)
    (2) A_t = delta_t + gamma lambda (1 - ended_t) A_t+1
    (3) pi maximises  min(rho A, clip(rho, 1 - eps, 1 + eps) A),  rho = pi(a | s) / pi_old(a | s)
    (4) V minimises   (V(s) - (A + V_old(s)))^2 / 2
    (5) g = (g_1 + ... + g_N) / N,  where g_i is the gradient of (3) and (4) in process i

    torchrun --standalone --nproc-per-node 2 ppo_distributed.py
    python ppo_distributed.py --env-id Pendulum-v1 --steps 200000
"""

from __future__ import annotations

import argparse
import atexit
import copy
import csv
import hashlib
import importlib.util
import io
import json
import logging
import math
import multiprocessing
import os
import random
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
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ppo_distributed"  # Names the runs. Give a changed copy a name of its own.
RANK = int(os.getenv("RANK", "0"))  # torchrun sets these two.
PROCESSES = int(os.getenv("WORLD_SIZE", "1"))


@dataclass
class Args:
    clip_coef: float = 0.2  # The ratio is clipped to 1 +- this: eps in equation 3.
    gamma: float = 0.99  # Discount per step.
    gae_lambda: float = 0.9  # 0 trusts V after one step; 1 trusts the rewards alone.
    ent_coef: float = 0.0  # Weight of the entropy bonus.
    vf_coef: float = 0.5  # Weight of the value loss.
    clip_vloss: bool = False  # Clip the value's change too, by --clip-coef.
    norm_adv: bool = True  # Standardise the advantages of each minibatch.
    norm_obs: bool = True  # Standardise observations by running statistics.
    norm_reward: bool = True  # Divide rewards by the return's deviation, and clip them to +-10.
    target_kl: float | None = None  # End a rollout's epochs once the KL exceeds this.
    max_grad_norm: float = 0.5  # Limit of the gradient's norm; 0 for none.
    lr: float = 1e-3  # Adam's learning rate.
    anneal_lr: bool = True  # Lower the learning rate linearly to 0.
    num_envs: int = 4  # Environments played side by side, over all processes.
    num_steps: int = 256  # Steps per environment in a rollout.
    update_epochs: int = 10  # Passes over each rollout.
    batch_size: int = 64  # Steps per minibatch, over all processes.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of both networks' hidden layers.
    activation: Literal["tanh", "relu"] = "tanh"  # Their activation.
    orthogonal: bool = True  # Start from orthogonal weights, in place of torch's default.

    env_id: str | None = None  # A Gymnasium id, or module:Name-v0; by default CartPole-v1.
    env_kwargs: JsonFlag = field(default_factory=dict)  # Its options, such as '{"g": 3.0}'.
    single_env: bool = False  # Open one environment, and evaluate on it between episodes.
    workers: bool = False  # Give each environment a process, which pays if a step is slow.
    action_mask: bool = False  # Choose only among the actions that info["action_mask"] marks.

    steps: int = 100_000  # Environment steps, over all environments.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu or cuda, where each process takes a GPU; auto picks CUDA if it can.
    threads: int = 1  # CPU threads; more pay only on idle cores.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    precision: Literal["float32", "mixed"] = "float32"  # mixed: TF32 products on a GPU.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint in --run-dir.
    log_freq: int = 5_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 25_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 25_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.

    def __post_init__(self) -> None:
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, 1e12, "ent_coef", "vf_coef", "max_grad_norm")
        check_range(self, 1e-12, 1e12, "lr", "clip_coef", "target_kl")
        check_range(self, 1, 1e5, "num_envs", "update_epochs")
        check_range(self, 1, 1e7 // self.num_envs, "num_steps")  # A rollout lies in memory.
        check_range(self, 1, 1e6, "batch_size", "hidden_sizes", "eval_episodes", "threads")
        check_range(self, 1, 1e12, "steps")
        check_range(self, 0, 1e12, "seed", "log_freq", "save_freq", "eval_freq", "keep_checkpoints")
        is_shared = self.num_envs % PROCESSES == self.batch_size % PROCESSES == 0
        require(is_shared, f"--num-envs and --batch-size must be multiples of {PROCESSES}.")
        require(self.batch_size > PROCESSES or not self.norm_adv, "raise --batch-size.")
        is_alone = self.single_env or ":" in self.device
        require(PROCESSES == 1 or not is_alone, "--single-env and cuda:N are for one process.")
        require(not (self.single_env and self.workers), "give --single-env or --workers, not both.")


class Rollout(NamedTuple):
    """What happened, as [steps, envs, ...]."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray  # The task ended.
    truncated: np.ndarray  # Only the time ran out.


class Samples(NamedTuple):
    """What the update learns from, as [batch, ...]. log_prob and value are from before it."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor


def gathered(value: Any) -> list:
    """Every process's value, in the order of their ranks. Each waits here for all the others."""
    values = [value] * PROCESSES
    if PROCESSES > 1:
        dist.all_gather_object(values, value)
    return values


def averaged(grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """(5), in one message."""
    if PROCESSES == 1:
        return grads
    joined = torch.cat([grad.flatten() for grad in grads]) / PROCESSES
    dist.all_reduce(joined)
    pieces = joined.split([grad.numel() for grad in grads])
    return tuple(piece.view_as(grad) for piece, grad in zip(pieces, grads, strict=True))


@contextmanager
def connected(device: str) -> Iterator[None]:
    """Join the other processes: over gloo, and for the gradients on GPUs over NCCL."""
    if PROCESSES > 1 and not dist.is_initialized():  # Joining a second time can hang.
        dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
        atexit.register(dist.destroy_process_group)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or re.search("gloo|c10d", str(error)):
            raise TrainingError(f"another process is lost ({error}); give --resume.") from None
        raise
    finally:
        torch.compiler.reset()  # NCCL hangs on closing while a CUDA graph holds its all-reduce.


def linear(inputs: int, outputs: int, args: Args, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    if args.orthogonal:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, args: Args, output_gain: float) -> nn.Sequential:
    activation = nn.Tanh if args.activation == "tanh" else nn.ReLU
    net = nn.Sequential()
    for width in args.hidden_sizes:
        net.extend([linear(inputs, width, args, math.sqrt(2)), activation()])
        inputs = width
    return net.append(linear(inputs, outputs, args, output_gain))


class Gaussian(nn.Module):
    """Box actions: the actor gives a mean, on a scale where the limits are -1 and 1."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.size = len(spaces.low)
        self.log_std = nn.Parameter(torch.zeros(self.size))
        self.low = nn.Buffer(torch.tensor(spaces.low))
        self.high = nn.Buffer(torch.tensor(spaces.high))
        is_bounded = self.high - self.low < 1e38  # An unbounded dimension keeps its own scale.
        near_zero = torch.zeros(self.size).clamp(self.low, self.high)
        self.center = nn.Buffer(torch.where(is_bounded, (self.high + self.low) / 2, near_zero))
        self.radius = nn.Buffer(torch.where(is_bounded, (self.high - self.low) / 2, 1.0))

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        z = (action - mean) * (-self.log_std).exp()
        log_prob = -0.5 * z.square() - self.log_std - 0.5 * math.log(2 * math.pi)
        entropy = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return log_prob.sum(-1), entropy.sum()

    def greedy(self, mean: Tensor) -> Tensor:
        return (self.center + self.radius * mean).clamp(self.low, self.high)

    def sampler(self, rng: np.random.Generator) -> Callable:
        """Draws an action to learn from, which stays unclipped, and one for the environment."""
        std = as_array(self.log_std.exp())
        center, radius, low, high = map(as_array, (self.center, self.radius, self.low, self.high))

        def sample(mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            action = mean + std * rng.standard_normal(mean.shape, dtype=np.float32)
            return action, (center + radius * action).clip(low, high)

        return sample


class Categorical(nn.Module):
    """Discrete actions: the actor gives a row of logits for each dimension, all equally long."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.first = nn.Buffer(torch.tensor(spaces.low).long())  # Each dimension's lowest id.
        counts = torch.tensor(spaces.high).long() - self.first + 1
        exists = torch.arange(int(counts.max())) < counts[:, None]
        self.padding = nn.Buffer(torch.where(exists, 0.0, -1e30))  # [act_dim, choices]
        self.size = self.padding.numel()

    def logits(self, output: Tensor) -> Tensor:
        return output.unflatten(-1, self.padding.shape) + self.padding

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits(output).log_softmax(-1)  # [batch, act_dim, choices]
        log_prob = log_probs.gather(-1, action[..., None])
        entropy = -(log_probs.exp() * log_probs)
        return log_prob.sum((-2, -1)), entropy.sum((-2, -1))

    def greedy(self, output: Tensor) -> Tensor:
        return (self.first + self.logits(output).argmax(-1)).squeeze(-1)

    def sampler(self, rng: np.random.Generator) -> Callable:
        """Draws an index to learn from, and the environment's id for it."""
        first = as_array(self.first)
        padding = as_array(self.padding)

        def sample(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            logits = output.reshape(-1, *padding.shape) + padding
            noise = rng.gumbel(size=logits.shape)  # With it, the argmax is a draw from the softmax.
            action = (logits + noise).argmax(-1)
            return action, first + action

        return sample


class Masked(nn.Module):
    """With --action-mask: an actor whose illegal actions have too low a logit to be drawn."""

    def __init__(self, actor: nn.Module, head: Any) -> None:
        super().__init__()
        self.actor = actor
        place = (head.padding.flatten() == 0).cumsum(0)
        # For each logit, the negative index of its mask's entry in the observation.
        self.columns = nn.Buffer(place - 1 - place[-1])

    def forward(self, obs: Tensor) -> Tensor:
        logits = self.actor(obs)
        logits = logits.where(logits == logits, 0.0)  # A NaN would upset the argmax.
        return logits.masked_fill(obs[:, self.columns] <= 0, -1e30)


class Policy(nn.Module):
    """A raw observation in, the greedy action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.standardize = Standardizer(spaces.obs_dim, limit=10.0 if args.norm_obs else 1e20)
        self.head = Categorical(spaces) if spaces.discrete else Gaussian(spaces)
        net = mlp(spaces.obs_dim, self.head.size, args, output_gain=0.01)  # No preference at first.
        # All the way from a raw observation to the head. Acting and learning both call this.
        self.actor: nn.Module = nn.Sequential(self.standardize, net)
        if args.action_mask:
            self.actor = Masked(self.actor, self.head)

    def forward(self, obs: Tensor) -> Tensor:
        return self.head.greedy(self.actor(obs))


def advantages(
    rollout: Rollout, value: np.ndarray, next_value: np.ndarray, args: Args
) -> np.ndarray:
    """Equations 1 and 2. A time limit ends the sum but, unlike a terminal, still bootstraps."""
    advantage = rollout.reward + args.gamma * (1 - rollout.terminated) * next_value - value
    ended = rollout.terminated | rollout.truncated
    carry = args.gamma * args.gae_lambda * (1 - ended)
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage.astype(np.float32)


class Agent(nn.Module):
    """Everything that learns. A checkpoint holds its state_dict."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        self.policy = Policy(args, spaces)
        self.value = mlp(spaces.obs_dim, 1, args, output_gain=1.0)
        self.obs_moments = RunningMoments(spaces.obs_dim)
        self.reward_scaler = RewardScaler(1 if args.single_env else args.num_envs, args.gamma)
        # This comes last, since it takes the parameters of everything above.
        self.optimizer = Adam(self.parameters(), args.lr, args.max_grad_norm, eps=1e-5)

    def explorer(self, rng: np.random.Generator) -> Callable:
        """Draws actions for an array of observations, from the policy as it is now."""
        sample = self.policy.head.sampler(rng)
        actor = on_arrays(self.policy.actor, self.args.device, use_numpy=self.args.num_envs <= 64)
        return lambda obs: sample(actor(obs))

    @torch.no_grad()
    def assess(self, rollout: Rollout) -> Samples:
        """Work out how much better than expected each action turned out."""
        policy = self.policy
        if self.args.norm_reward:
            rollout = rollout._replace(reward=self.reward_scaler(rollout))

        def rows(column: np.ndarray) -> Tensor:
            return torch.from_numpy(column).to(self.args.device).flatten(0, 1)

        def values(obs: Tensor) -> np.ndarray:
            return as_array(self.value(policy.standardize(obs))).reshape(rollout.reward.shape)

        obs = rows(rollout.obs)
        action = rows(rollout.action)
        log_prob, _ = policy.head.log_prob_and_entropy(policy.actor(obs), action)
        value = values(obs)
        advantage = advantages(rollout, value, values(rows(rollout.next_obs)), self.args)
        return Samples(obs, action, log_prob, rows(value), rows(advantage))

    def update(self, batch: Samples) -> dict[str, Tensor]:
        """The log gets the mean of each tensor that this returns."""
        args = self.args
        policy = self.policy
        clip = args.clip_coef

        # (3) Make the actions that turned out well likelier. The minimum ignores a gain beyond the
        # clip, but never a loss.
        output = policy.actor(batch.obs)
        log_prob, entropy = policy.head.log_prob_and_entropy(output, batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        advantage = batch.advantage
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()

        # (4) Move V towards what actually followed.
        value = self.value(policy.standardize(batch.obs)).squeeze(-1)
        target = batch.value + batch.advantage
        error = (value - target).square()
        if args.clip_vloss:
            clipped_value = batch.value + (value - batch.value).clamp(-clip, clip)
            error = torch.maximum(error, (clipped_value - target).square())
        value_loss = 0.5 * error.mean()

        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy.mean()
        self.optimizer.minimize(loss)
        return dict(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            old_approx_kl=-log_ratio,
            approx_kl=ratio - 1 - log_ratio,
            clipfrac=ratio != clipped_ratio,
        )

    def adapt(self, obs: np.ndarray | None) -> None:
        """Add obs to the statistics, and update the standardiser. None does only the latter."""
        moments = self.obs_moments
        if not self.args.norm_obs:
            return
        if obs is not None:
            moments.add(obs)
        size = self.spaces.obs_dim
        if self.args.action_mask:  # The mask is left as it is.
            size -= int((self.policy.head.get_buffer("padding") == 0).sum())
        self.policy.standardize.set(moments.mean[:size], moments.var[:size].sqrt())

    # For using a trained agent. These take raw observations, and give raw values and actions.

    def state_value(self, obs: Tensor) -> Tensor:
        return self.value(self.policy.standardize(obs)).squeeze(-1) * self.reward_scaler.scale()

    def sample(self, obs: Tensor) -> Tensor:
        explore = self.explorer(np.random.default_rng(int(torch.randint(2**31, ()))))
        _, action = explore(as_array(obs))
        return torch.from_numpy(action).view_as(self.policy(obs))


def minibatches(samples: Samples, size: int) -> Iterator[Samples]:
    """One shuffled pass. A short last minibatch is filled up from the first, to have one shape."""
    count = len(samples.obs)
    order = torch.randperm(count, device=samples.obs.device)
    if count % size > 0:
        order = order[torch.arange(count + -count % size, device=order.device) % count]
    return map(Samples, *(column[order].split(size) for column in samples))


def explained_variance(samples: Samples) -> Tensor:
    """1 if V predicted its targets, and 0 if a constant would have done as well."""
    target = samples.value + samples.advantage
    return 1 - samples.advantage.var(correction=0) / (target.var(correction=0) + 1e-8)


def make_env(args: Args, env: Callable | None = None) -> gym.Env:
    """Add your wrappers here. The tools call this too, so they see the same environment.

    Leave out NormalizeObservation and NormalizeReward: the policy would not keep their statistics.
    """
    if env is None:
        env = partial(gym.make, str(args.env_id), disable_env_checker=True)
    return env(**args.env_kwargs)


def train(
    args: Args, env: Callable | None = None, envs: Any = None, notes: dict | None = None
) -> dict:
    """Train, write the run folder and return its summary, which only the first process has.

    `env` makes an environment, in place of --env-id. `envs` is a ready batch to train on, with the
    methods of Envs. `notes` is any JSON to keep with the run.
    """
    require(PROCESSES == 1 or not envs, "a ready batch is for one process.")
    if env is None:
        args = replace(args, env_id=args.env_id or "CartPole-v1")
    eval_env = open_env(args, env)
    spaces = find_spaces(eval_env)
    count = 1 if args.single_env else args.num_envs
    args = replace(args, steps=count * math.ceil(args.steps / count))  # They all step together.

    with ExitStack() as stack:
        envs = stack.enter_context(closing(envs or Envs(args, env, eval_env)))
        args = set_up(args)  # Only now: workers cannot be forked once CUDA has started.
        stack.enter_context(connected(args.device))
        agent = Agent(args, spaces)
        agent.load_state_dict(gathered(agent.state_dict())[0])  # Another CPU may round otherwise.
        agent.to(args.device)
        agent.adapt(None)  # Until they have been measured, the policy ignores the observations.
        own_eval_env = eval_env if RANK == 0 else None
        run = stack.enter_context(Run(args, agent, own_eval_env, notes or {}, envs=envs))
        update = compiled(agent.update, run)
        is_evaluation_due = False

        for step in run.steps(stride=args.num_envs * args.num_steps):
            start = run.previous_step
            np.random.seed([args.seed % 2**32, step, RANK])  # For an environment that uses it.
            explore = agent.explorer(np.random.default_rng([args.seed, step, RANK]))
            rows = []
            with run.saving_on_failure(start):
                for _ in envs.steps((step - start) // count):
                    if is_evaluation_due and envs.ended:  # A --single-env is free only now.
                        run.evaluate(start)
                        is_evaluation_due = False
                    obs = envs.observe()
                    action, env_action = explore(obs)
                    next_obs, reward, terminated, truncated, infos = envs.step(env_action)
                    rows.append((obs, action, reward, next_obs, terminated, truncated))
            rollout = Rollout(*envs.stack(rows))
            if start == 0:  # There are no statistics yet, so measure them before learning.
                agent.adapt(rollout.obs)
            samples = agent.assess(rollout)

            lr = args.lr * (1 - start / args.steps) if args.anneal_lr else args.lr
            agent.optimizer.lr.fill_(lr)
            for _ in range(args.update_epochs):
                for batch in minibatches(samples, args.batch_size // PROCESSES):
                    metrics = update(batch)
                if args.target_kl:
                    kl = np.mean(gathered(metrics["approx_kl"].mean().item()))
                    if kl > args.target_kl:
                        break
            agent.adapt(rollout.obs)  # Only now, so that the update saw what the acting policy saw.

            if run.due(args.log_freq, args.eval_freq):
                metrics |= {"learning_rate": lr, "explained_variance": explained_variance(samples)}
                run.log(step, metrics | episode_means(envs.pop_episodes()))
                agent.policy.standardize.say_what_is_ignored()
            if run.due(args.eval_freq):
                is_evaluation_due = args.single_env
                if not args.single_env:
                    run.evaluate(step)
            if run.due(args.save_freq):
                run.save(step)
        return run.finish() if RANK == 0 else {}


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
    if RANK > 0:  # The first process speaks for all.
        return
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
        if device == "cuda":
            torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
        elif device != "cpu":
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

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, max_grad_norm: float = 0.0, eps: float = 1e-8
    ) -> None:
        super().__init__()
        self.weights = list(parameters)
        self.max_grad_norm = max_grad_norm
        self.eps = eps
        self.lr = nn.Buffer(torch.tensor(lr))  # Tensors, since a graph freezes Python numbers.
        self.count = nn.Buffer(torch.tensor(0))
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))

    def minimize(self, loss: Tensor) -> None:
        """Take one step down the loss's gradient, for these parameters alone. It fills no .grad."""
        grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        grads = averaged(grads)
        with torch.no_grad():
            if self.max_grad_norm > 0:
                norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
                shrink = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
                grads = tuple(grad * shrink for grad in grads)
            self.count.add_(1)
            step_size = self.lr / (1 - (self.count * math.log(0.9)).exp())  # 1 - 0.9^count
            correction = (1 - (self.count * math.log(0.999)).exp()).rsqrt()
            for index, weight in enumerate(self.weights):
                mean = getattr(self, f"mean_{index}").lerp_(grads[index], 0.1)
                square = getattr(self, f"square_{index}").lerp_(grads[index].square(), 0.001)
                weight.sub_(step_size * mean / (square.sqrt() * correction + self.eps))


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
    low: list[float]  # The lowest action in each dimension; for discrete ones, the first id.
    high: list[float]
    discrete: bool = False


def find_spaces(env: gym.Env) -> Spaces:
    obs_dim = gym.spaces.flatdim(env.observation_space)
    actions: Any = env.action_space
    if isinstance(actions, gym.spaces.Box):
        limits = np.array([actions.low, actions.high], float).reshape(2, -1)
        low, high = rounded_inwards(limits.clip(-3e38, 3e38))
        return Spaces(obs_dim, low.tolist(), high.tolist())
    counts = action_counts(actions)
    first = np.resize(getattr(actions, "start", 0), len(counts))
    last = first + counts - 1
    return Spaces(obs_dim, first.tolist(), last.tolist(), discrete=True)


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

    def set(self, mean: Tensor, std: Tensor) -> None:
        """For the first len(mean) columns. Any others, such as a mask, stay as they are."""
        moves = std > 1e-7 * mean.abs()  # By more than rounding.
        self.mean[: len(mean)] = mean
        self.std[: len(mean)] = std.where(moves, math.inf)

    def say_what_is_ignored(self) -> None:
        ignored = np.flatnonzero(self.std.isinf().cpu())
        if len(ignored) > 0:
            say_once(f"Ignoring the observations that have not moved so far: {ignored}")

    def forward(self, obs: Tensor) -> Tensor:
        """on_arrays calls this with NumPy arrays too."""
        return ((obs - self.mean) / self.std).clip(-self.limit, self.limit)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


class RunningMoments(nn.Module):
    """The mean and the variance of all rows so far, in all processes. Each must add as many."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.zeros(size))
        self.count = nn.Buffer(torch.tensor(0))

    def add(self, values: np.ndarray) -> None:
        rows = self.mean.new_tensor(values).flatten(0, -2)
        moments = torch.stack(torch.var_mean(rows, dim=0, correction=0))
        for theirs in gathered(as_array(moments)):
            var, mean = rows.new_tensor(theirs)
            share = len(rows) / self.count.add_(len(rows))
            shift = share * (1 - share) * (mean - self.mean).square()  # The two means differ.
            self.var.lerp_(var, share).add_(shift)
            self.mean.lerp_(mean, share)


class RewardScaler(nn.Module):
    """Divides rewards by the deviation of the discounted return, so that values stay near 1."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = RunningMoments(1)
        self.discounted = nn.Buffer(torch.zeros(num_envs))  # Each episode's return so far.

    def forward(self, rollout: Rollout) -> np.ndarray:
        returns = rollout.reward.astype(np.float32)
        goes_on = ~(rollout.terminated | rollout.truncated)
        carried = as_array(self.discounted.chunk(PROCESSES)[RANK])
        for t in range(len(returns)):
            returns[t] += self.gamma * carried
            carried = returns[t] * goes_on[t]
        carried = np.concatenate(gathered(carried))
        self.discounted.copy_(torch.from_numpy(carried))
        self.moments.add(returns[..., None])
        return (rollout.reward / self.scale()).clip(-10, 10)

    def scale(self) -> float:
        """The return's deviation, or a fifth of its mean, so steady rewards are not clipped."""
        floor = abs(float(self.moments.mean)) / 5
        return max(float(self.moments.var.sqrt()), floor) or 1.0


def on_arrays(module: Any, device: str, use_numpy: bool) -> Callable:
    """A module as a function on arrays, for as long as its weights stay as they are.

    On a few rows NumPy is five times as fast as torch, so it takes the layers that are named
    here. Any other module, such as one of yours, runs as it is.
    """
    kind: Any = type(module) if use_numpy else None
    if kind is nn.Sequential:
        return partial(in_turn, [on_arrays(layer, device, use_numpy) for layer in module])
    if kind is nn.Linear:
        weight = as_array(module.weight.T)
        bias = 0 if module.bias is None else as_array(module.bias)
        return lambda x: x.dot(weight) + bias
    if kind is nn.Tanh:
        return np.tanh
    if kind is nn.ReLU:
        return partial(np.maximum, 0)
    if kind is Standardizer:  # Its own forward, with arrays in the place of its buffers.
        buffers = {name: as_array(buffer) for name, buffer in module.named_buffers()}
        twin: Any = SimpleNamespace(**vars(module), **buffers)
        return partial(Standardizer.forward, twin)
    return lambda x: as_array(module(torch.from_numpy(x).to(device)))


def in_turn(functions: list[Callable], x: np.ndarray) -> np.ndarray:
    for function in functions:
        x = function(x)
    return x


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
    if args.action_mask:
        made = AppendMask(made)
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


class AppendMask(gym.Wrapper):
    """Puts info["action_mask"] at the end of each observation."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.counts = action_counts(env.action_space)
        size = gym.spaces.flatdim(env.observation_space) + self.counts.sum()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.reset(seed=0)  # A missing mask should show at once.

    def reset(self, **options: Any) -> tuple:
        obs, info = self.env.reset(**options)
        return np.append(obs, read_mask(info, self.counts, False)), info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = np.append(obs, read_mask(info, self.counts, terminated or truncated))
        return obs, reward, terminated, truncated, info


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


def training_env(args: Args, env: Callable | None, eval_env: Any, index: int) -> ResumableEnv:
    """A new one, unless there is only a --single-env. A worker is given no eval_env."""
    if multiprocessing.parent_process() and args.workers:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C must let the rollout finish.
        torch.manual_seed(args.seed * args.num_envs + index)  # Or all would draw the same numbers.
        random.seed(args.seed * args.num_envs + index)
    np.random.seed([args.seed % 2**32, index])  # For an environment that draws from this.
    if args.single_env:
        return ResumableEnv(eval_env, args)
    try:
        made = open_env(args, env)
    except UsageError as error:
        raise UsageError(f"{error} If it opens only once, add --single-env.") from error.__cause__
    require(args.workers or made.unwrapped is not eval_env.unwrapped, "env= must make new ones.")
    return ResumableEnv(made, args, index)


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

    def step_among(self, actions: np.ndarray) -> tuple:
        """All environments get the same message, and each takes its own part."""
        action = actions[self.index % len(actions)]  # Gymnasium fails on a % in a traceback's line.
        return self.step(action)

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

    def load_state_dict(self, states: Sequence[dict]) -> None:
        """Rebuild the unfinished episode: reset with its seed, and repeat its actions."""
        state = states[self.index]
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


class Envs:
    """This process's share of the training environments, which step together."""

    def __init__(self, args: Args, env: Callable | None, eval_env: gym.Env) -> None:
        def make(index: int) -> gym.Env:
            # By name, or a worker that is not forked would be sent copies of this file's classes.
            return importlib.import_module(__name__).training_env(args, env, shared, index)

        shared = None if args.workers else eval_env
        self.count = 1 if args.single_env else args.num_envs // PROCESSES
        makers: list = [partial(make, RANK * self.count + index) for index in range(self.count)]
        self.vector: Any
        if args.workers:
            self.vector = gym.vector.AsyncVectorEnv(makers, daemon=False, shared_memory=False)
        else:
            self.vector = gym.vector.SyncVectorEnv(makers)
        self.ended = True  # Whether some episode has just ended.
        self.finished: list[tuple[float, int]] = []
        self.states = self.vector.call("state_dict")

    def observe(self) -> np.ndarray:
        if self.ended:
            self.obs = np.array(self.vector.call("observe"))
        return self.obs

    def step(self, actions: np.ndarray) -> tuple:
        """next_obs is never a reset's, and each environment has an info of its own."""
        results = self.vector.call("step_among", actions)
        next_obs, reward, terminated, truncated, infos = zip(*results, strict=True)
        self.obs = np.array(next_obs)
        self.ended = any(terminated) or any(truncated)
        return self.obs, reward, terminated, truncated, infos

    def steps(self, count: int) -> Iterator[int]:
        """Count a rollout's steps. Then store each environment's state, in case a worker dies."""
        yield from range(count)
        for share in gathered(self.vector.call("pop_episodes")):
            self.finished += sum(share, [])
        self.states = sum(gathered(self.vector.call("state_dict")), ())

    def stack(self, rows: list[tuple]) -> list[np.ndarray]:
        """A rollout's rows as columns of [steps, envs, ...]."""
        return [np.array(column) for column in zip(*rows, strict=True)]

    def pop_episodes(self) -> list[tuple[float, int]]:
        finished = self.finished
        self.finished = []
        return finished

    def state_dict(self) -> dict:
        return {"envs": self.states, "finished": self.finished}

    def load_state_dict(self, state: dict) -> None:
        self.states = state["envs"]
        self.finished = state["finished"]
        self.vector.call("load_state_dict", self.states)

    def close(self) -> None:
        with suppress(Exception):  # A worker may have died, or hang.
            self.vector.close(timeout=5)
        self.vector.closed = True
        for process in getattr(self.vector, "processes", []):
            process.kill()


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
    "policy_loss": "losses/policy_loss",
    "learning_rate": "charts/learning_rate",
    "value_loss": "losses/value_loss",
    "entropy": "losses/entropy",
    "explained_variance": "losses/explained_variance",
    "clipfrac": "losses/clipfrac",
    "approx_kl": "losses/approx_kl",
    "old_approx_kl": "losses/old_approx_kl",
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
        is_agreed = len(set(gathered(self.step))) == 1
        require(is_agreed, f"the processes differ on what {self.folder} holds; give a shared one.")
        if RANK == 0:  # The others only count the steps.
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

    def steps(self, stride: int) -> Iterator[int]:
        """The step at each rollout's end. After a signal, it saves between two, and stops."""
        is_hidden = True if RANK > 0 else None
        bar = self.enter_context(tqdm(total=self.args.steps, initial=self.step, disable=is_hidden))
        while self.step < self.args.steps:
            self.previous_step = self.step
            self.step = min(self.step + stride, int(self.args.steps))
            yield self.step
            bar.update(self.step - self.previous_step)
            self.stop_signal = max(gathered(self.stop_signal))  # A signal to one stops them all.
            if self.stop_signal:
                self.save(self.step)
                self.stop_if_signalled()

    def due(self, *intervals: int) -> bool:
        """Whether this rollout is the last, or has passed a multiple of one of the intervals."""
        stride = self.step - self.previous_step
        return self.step == self.args.steps or any(n and self.step % n < stride for n in intervals)

    @contextmanager
    def saving_on_failure(self, whole_step: int) -> Iterator[None]:
        """For acting in an environment. No update is under way then, so the run can be saved."""
        try:
            yield
        except (Exception, SystemExit, Interrupted) as error:
            if whole_step > 0:
                self.save(whole_step)
            self.stop_if_signalled()
            if "gloo" in str(error):  # Another process is lost, through no fault of this one.
                raise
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
        if RANK > 0:  # The losses are the first process's.
            return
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
        if RANK > 0:
            return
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
        flags = f"--resume --run-dir {shlex.quote(str(folder))}"
        say(f"Stopped. To go on, start as many processes again, with: {flags}")
        sys.exit(128 + number)


if __name__ == "__main__":
    main()
