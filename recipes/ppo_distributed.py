# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2", "tyro>=1", "tensorboard>=2.21", "gymnasium>=1.1", "tqdm", "filelock"]
# ///
"""Data-parallel PPO: one run, shared among several processes, GPUs or machines.

Play for a while, work out which actions turned out better than expected, and make those likelier. Each rollout is
reused for several epochs; clipping the probability ratio removes the incentive to move far from the policy that
collected it. Each of the N processes plays its share of the environments, and learns from those steps alone. They start
from the same weights and average their gradients, so the weights stay equal. The first process evaluates and writes.

Schulman et al., "Proximal Policy Optimization Algorithms", arXiv:1707.06347.

    (1) delta_t = r_t + gamma (1 - terminated_t) V(s_t+1) - V(s_t)
    (2) A_t = delta_t + gamma lambda (1 - ended_t) A_t+1
    (3) pi maximises  min(rho A, clip(rho, 1 - eps, 1 + eps) A),  where rho = pi(a | s) / pi_old(a | s)
    (4) V minimises   (V(s) - (A + V_old(s)))^2 / 2
    (5) g = (g_1 + ... + g_N) / N,  where g_i is the gradient of (3) and (4) on process i's share of a minibatch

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
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.conf import arg

ALGORITHM = "ppo_distributed"  # Names the runs. Give a changed copy a name of its own.
RANK, PROCESSES = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))  # torchrun sets these.
Value = TypeVar("Value")

# TensorBoard also gets these metrics under CleanRL's tags, so that runs overlay.
CLEANRL_TAGS = {x: f"charts/{x}" for x in ("episodic_return", "episodic_length", "learning_rate")}
CLEANRL_TAGS |= {x: f"losses/{x}" for x in ("policy_loss", "value_loss", "entropy", "explained_variance", "clipfrac")}
CLEANRL_TAGS |= {x: f"losses/{x}" for x in ("approx_kl", "old_approx_kl")} | {"steps_per_second": "charts/SPS"}


@dataclass
class Args:
    clip_coef: Annotated[float, arg(aliases=["--clip"])] = 0.2  # How far the ratio may leave 1 before it stops paying.
    gamma: float = 0.99  # Discount per step.
    gae_lambda: Annotated[float, arg(aliases=["--lamda"])] = 0.9  # 0 trusts V after one step; 1 the rewards alone.
    ent_coef: Annotated[float, arg(aliases=["--loss-coeff-entropy"])] = 0.0  # Weight of the entropy bonus.
    vf_coef: float = 0.5  # Weight of the value loss.
    clip_vloss: bool = False  # Clip the value's change too, by --clip-coef.
    norm_adv: bool = True  # Standardise the advantages of each minibatch.
    norm_obs: bool = True  # Standardise observations by running statistics, which the policy keeps.
    norm_reward: bool = True  # Divide rewards by the deviation of the discounted return. Reported returns stay raw.
    target_kl: float | None = None  # End a rollout's epochs once the KL of an epoch's last batch exceeds this.
    max_grad_norm: Annotated[float, arg(aliases=["--clip-grad-norm"])] = 0.5  # Limit of the gradient's norm, or 0.
    lr: Annotated[float, arg(aliases=["--learning-rate"])] = 1e-3  # Adam's learning rate.
    anneal_lr: bool = True  # Lower the learning rate linearly to 0.
    num_envs: int = 4  # Environments played side by side, over all processes.
    num_steps: int = 256  # Steps per environment in a rollout.
    update_epochs: Annotated[int, arg(aliases=["--optim-epoch"])] = 10  # Passes over each rollout.
    batch_size: int = 64  # Steps per minibatch, over all processes.
    hidden_sizes: tuple[int, ...] = (64, 64)  # Widths of the hidden layers of both networks.
    activation: Literal["tanh", "relu"] = "tanh"  # Their activation.
    orthogonal: bool = True  # Start from orthogonal weights, in place of torch's default.

    env_id: str | None = None  # A Gymnasium environment, or module:Name-v0 for your own; by default CartPole-v1.
    env_kwargs: Annotated[dict, JSON_FLAG] = field(default_factory=dict)  # Its options, as in '{"g": 3.0}'.
    single_env: bool = False  # Make one environment and evaluate on it between episodes, as a real machine needs.
    workers: bool = False  # Step each environment in a process of its own, which pays when a step is slow.
    vector: Literal["copies", "native"] = "copies"  # native is the environment's own batch, through `plainrl train`.
    cnn: bool = False  # Send pictures through a convolutional encoder, in place of flattening them.
    frame_stack: int = 1  # How many of the latest observations the policy sees, oldest first.
    obs_keys: tuple[str, ...] = ()  # The members of a Dict observation to use; by default all.
    action_mask: bool = False  # Choose only among the actions that info["action_mask"] marks with 1.

    steps: Annotated[int, arg(aliases=["--total-timesteps"])] = 100_000  # Environment steps, over all environments.
    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA where it works. Each process takes its own GPU.
    threads: int = 1  # CPU threads; more pay only on cores that nothing else uses.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    precision: Literal["float32", "mixed"] = "float32"  # mixed lets matrix products use bfloat16 or TF32.
    run_dir: str | None = None  # Where the run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint.
    log_freq: int = 5_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 100_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 25_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.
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

    @property
    def obs_dim(self) -> int:
        return sum(part["size"] for part in self.obs_parts)

    def limits(self) -> Tensor:
        """low and high in float32, rounded inwards: the nearest value can lie just beyond a limit."""
        exact = torch.tensor([self.low, self.high], dtype=torch.float64)
        near = exact.float()
        return near.where(near == near.clamp(*exact), near.nextafter(near.flip(0)))


class Rollout(NamedTuple):
    """What happened, as [steps, envs, ...]."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray  # The task ended.
    truncated: np.ndarray  # Only the time ran out.


class Samples(NamedTuple):
    """What the update learns from, as [batch, ...]. The log-probabilities and values are those from before it."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().cpu().numpy() for tensor in tensors]


def gathered(value: Value) -> list[Value]:
    """Every process's value, in the order of their ranks. Each waits here for all the others."""
    values = [value] * PROCESSES
    if PROCESSES > 1:
        dist.all_gather_object(values, value)
    return values


def averaged(grads: Sequence[Tensor]) -> Sequence[Tensor]:
    """(5), in one message."""
    if PROCESSES == 1:
        return grads
    dist.all_reduce(joined := torch.cat([grad.flatten() for grad in grads]) / PROCESSES)
    return [part.view_as(grad) for part, grad in zip(joined.split([x.numel() for x in grads]), grads, strict=True)]


class Standardizer(nn.Module):
    """Centres and scales observations. A column that never moved is ignored, so a later drift in it does no harm."""

    def __init__(self, size: int, clip: float = 1e6) -> None:
        super().__init__()
        self.mean, self.std, self.clip = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size)), clip

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std.where(self.std > 0, math.inf)).clamp(-self.clip, self.clip)


def mlp(inputs: int, outputs: int, args: Args, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for depth, (fan_in, fan_out) in enumerate(pairwise([inputs, *args.hidden_sizes, outputs])):
        layer = nn.Linear(fan_in, fan_out)
        if args.orthogonal:
            nn.init.orthogonal_(layer.weight, gain=math.sqrt(2) if depth < len(args.hidden_sizes) else output_gain)
            nn.init.zeros_(layer.bias)
        layers += [layer, {"tanh": nn.Tanh, "relu": nn.ReLU}[args.activation]()]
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


class Gaussian(nn.Module):
    """Box actions: the actor gives a mean, on a scale where the bounds are -1 and 1."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.size = len(spaces.low)
        self.log_std = nn.Parameter(torch.zeros(self.size))
        self.low, self.high = (nn.Buffer(limit.clone()) for limit in spaces.limits())
        bounded = (self.high - self.low).isfinite()  # An unbounded dimension keeps its own scale.
        self.center = nn.Buffer(((self.high + self.low) / 2).where(bounded, self.low.relu().minimum(self.high)))
        self.radius = nn.Buffer(((self.high - self.low) / 2).where(bounded, 1.0))

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        z = (action - mean) * (-self.log_std).exp()
        log_prob = (-0.5 * z.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)
        return log_prob, (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()

    def greedy(self, mean: Tensor) -> Tensor:
        return (self.center + self.radius * mean).clamp(self.low, self.high)

    def sampler(self, rng: np.random.Generator) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Draws an action to learn from, which stays unclipped, and the same in the environment's units."""
        std, center, radius, low, high = arrays(self.log_std.exp(), self.center, self.radius, self.low, self.high)

        def sample(mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            action = mean + std * rng.standard_normal(mean.shape, dtype=np.float32)
            return action, np.minimum(np.maximum(center + radius * action, low), high)

        return sample


class Categorical(nn.Module):
    """Discrete actions, in one or more dimensions: the actor gives a row of logits for each, padded to the longest."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.first = nn.Buffer(torch.tensor(spaces.low).long())
        counts = torch.tensor(spaces.high).long() - self.first + 1
        self.padding = nn.Buffer(torch.where(torch.arange(int(counts.max())) < counts[:, None], 0.0, -1e30))
        self.place = nn.Buffer((self.padding.flatten() == 0).cumsum(0) - 1, persistent=False)  # Of a logit, in a mask.
        self.size = self.padding.numel()

    def logits(self, output: Tensor) -> Tensor:
        return output.unflatten(-1, self.padding.shape) + self.padding  # [batch, act_dim, choices]

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits(output).log_softmax(-1)
        return log_probs.gather(-1, action[..., None]).sum((-2, -1)), -(log_probs.exp() * log_probs).sum((-2, -1))

    def greedy(self, output: Tensor) -> Tensor:
        return (self.first + self.logits(output).argmax(-1)).squeeze(-1)

    def sampler(self, rng: np.random.Generator) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Draws an index to learn from, and the environment's id for it."""
        first, padding = arrays(self.first, self.padding)

        def sample(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            logits = output.reshape(-1, *padding.shape) + padding
            action = (logits + rng.gumbel(size=logits.shape)).argmax(-1)  # Exactly a draw from softmax(logits).
            return action, first + action

        return sample


class Policy(nn.Module):
    """A raw observation in, the greedy action in the user's units out."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.encoder = Encoder(spaces, clip=10.0 if args.norm_obs else 1e20)
        self.head = Categorical(spaces) if spaces.discrete else Gaussian(spaces)
        self.actor = mlp(self.encoder.size, self.head.size, args, output_gain=0.01)  # Starts out with no preference.

    def output(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """What the head turns into a distribution, and the features, which V shares."""
        output = self.actor(features := self.encoder(obs))
        if (size := self.encoder.mask_size) and isinstance(self.head, Categorical):  # Illegal actions are never drawn.
            output = output.where(obs[:, -size:][:, self.head.place] > 0, -1e30)
        return output, features

    def forward(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        return self.head.greedy(self.output(self.encoder.flatten(obs))[0])


class RunningMoments(nn.Module):
    """The mean and standard deviation of all rows so far, in all processes. Each must add as many."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.zeros(size))
        self.count = nn.Buffer(torch.tensor(0))

    def add(self, values: np.ndarray) -> None:
        rows = torch.as_tensor(values, dtype=torch.float32, device=self.mean.device).reshape(-1, len(self.mean))
        for moments in gathered(arrays(*torch.var_mean(rows, dim=0, correction=0))):
            var, mean = map(rows.new_tensor, moments)
            share = len(rows) / self.count.add_(len(rows))
            self.var.lerp_(var, share).add_(share * (1 - share) * (mean - self.mean).square())
            self.mean.lerp_(mean, share)

    def std(self) -> Tensor:
        """0 where only rounding moves a column."""
        return torch.where(self.var > (1e-6 * self.mean).square(), self.var.sqrt(), 0.0)


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return, so that values stay near 1 in any task."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma, self.moments, self.discounted = gamma, RunningMoments(1), nn.Buffer(torch.zeros(num_envs))

    def forward(self, rollout: Rollout) -> np.ndarray:
        returns, (carried,) = rollout.reward.astype(np.float32), arrays(self.discounted.chunk(PROCESSES)[RANK])
        for row, going_on in zip(returns, ~(rollout.terminated | rollout.truncated), strict=True):
            row += self.gamma * carried
            carried = row * going_on
        self.discounted.copy_(torch.from_numpy(np.concatenate(gathered(carried))))
        self.moments.add(returns)
        return (rollout.reward / self.scale()).clip(-10, 10)

    def scale(self) -> float:
        """Never far below the mean, or rewards of 20 and 21 would both be clipped to 10."""
        return max(float(self.moments.std()), abs(float(self.moments.mean)) / 5) or 1.0


def advantages(rollout: Rollout, value: np.ndarray, next_value: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Equations 1 and 2, on [steps, envs]. A time limit ends the sum but, unlike a terminal, still bootstraps."""
    advantage = rollout.reward + gamma * (1 - rollout.terminated) * next_value - value
    carry = gamma * lam * (1 - (rollout.terminated | rollout.truncated))
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage.astype(np.float32)


class Agent(nn.Module):
    """Everything that learns. Checkpoints hold its modules, parameters and buffers, and its optimisers."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.policy = Policy(args, spaces)
        self.value = mlp(self.policy.encoder.size, 1, args, output_gain=1.0)
        self.optimizer = Adam(self.parameters(), args.lr, args.max_grad_norm, eps=1e-5)
        self.obs_moments = RunningMoments(self.policy.encoder.sizes[-1])
        self.reward_scaler = RewardScaler(1 if args.single_env else args.num_envs, args.gamma)

    @torch.no_grad()
    def assess(self, rollout: Rollout) -> Samples:
        """Work out how much better than expected each action turned out. No gradient flows through any of it."""
        args, policy = self.args, self.policy
        if args.norm_reward:
            rollout = rollout._replace(reward=self.reward_scaler(rollout))
        columns = rollout.obs, rollout.next_obs, rollout.action
        obs, next_obs, action = (torch.from_numpy(column).to(args.device).flatten(0, 1) for column in columns)
        output, features = policy.output(obs)
        log_prob, _ = policy.head.log_prob_and_entropy(output, action)
        value, next_value = (self.value(x).view(rollout.reward.shape) for x in (features, policy.encoder(next_obs)))
        now, after = arrays(value, next_value)
        advantage = advantages(rollout, now, after, args.gamma, args.gae_lambda)
        return Samples(obs, action, log_prob, value.flatten(), torch.from_numpy(advantage.ravel()).to(args.device))

    def update(self, batch: Samples) -> dict[str, Tensor]:
        args, policy, clip = self.args, self.policy, self.args.clip_coef

        # (3) Make the actions that turned out well likelier. The minimum ignores a gain beyond the clip, never a loss.
        output, features = policy.output(batch.obs)
        log_prob, entropy = policy.head.log_prob_and_entropy(output, batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio, advantage = log_ratio.exp(), batch.advantage
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()

        # (4) Move V towards what actually followed.
        value, target = self.value(features).squeeze(-1), batch.value + batch.advantage
        error = (value - target).square()
        if args.clip_vloss:
            error = torch.maximum(error, (batch.value + (value - batch.value).clamp(-clip, clip) - target).square())
        value_loss = 0.5 * error.mean()

        self.optimizer.minimize(policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy.mean())
        losses = means(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        clipped = (ratio - 1).abs() > clip
        return losses | means(old_approx_kl=-log_ratio, approx_kl=ratio - 1 - log_ratio, clipfrac=clipped.float())

    def adapt(self, obs: np.ndarray) -> None:
        """Add a rollout's observations to the running statistics, and standardise by those from now on."""
        if self.args.norm_obs and (size := len(self.obs_moments.mean)):
            self.obs_moments.add(obs[..., -size:])
            self.policy.encoder.adapt(self.obs_moments.mean, self.obs_moments.std())

    # For using a trained agent. These take raw observations, and give raw values and actions.

    def state_value(self, obs: Tensor) -> Tensor:
        return self.value(self.policy.encoder(obs)).squeeze(-1) * self.reward_scaler.scale()

    def sample(self, obs: Tensor) -> Tensor:
        draw = self.policy.head.sampler(np.random.default_rng(int(torch.randint(2**31, ()))))
        return torch.from_numpy(draw(*arrays(self.policy.output(obs)[0]))[1]).view_as(self.policy(obs))


def acting(policy: Policy, rng: np.random.Generator) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Draws actions from the policy as it is now. numpy_actor is policy.output on arrays, made fast."""
    output, sample = numpy_actor(policy), policy.head.sampler(rng)
    return lambda obs: sample(output(obs))


def minibatches(samples: Samples, size: int) -> Iterator[Samples]:
    """One shuffled pass. A short last minibatch is filled up from the first, so that all have one shape."""
    count, device = len(samples.obs), samples.obs.device
    order = torch.randperm(count, device=device)
    if count % size:
        order = order[torch.arange(size * math.ceil(count / size), device=device) % count]
    return map(Samples, *(column[order].split(size) for column in samples))


def train(args: Args, env: Callable[..., gym.Env] | None = None, envs: Envs | None = None) -> dict:
    """Train, write the run folder and return its summary, which is empty in all processes but the first.

    `env` makes an environment; `envs` is a ready batch.
    """
    check_range(args, "[0, 1]", "gamma", "gae_lambda")
    check_range(args, "[0, inf)", "ent_coef", "vf_coef", "max_grad_norm")
    check_range(args, "(0, inf)", "lr", "clip_coef", "target_kl", "num_steps", "update_epochs", "hidden_sizes")
    check_range(args, "[1, 100000]", "num_envs", "frame_stack")
    check_range(args, f"[{(2 if args.norm_adv else 1) * PROCESSES}, inf)", "batch_size")
    shared = args.num_envs % PROCESSES == args.batch_size % PROCESSES == 0
    require(shared, f"{PROCESSES} processes share --num-envs and --batch-size; give multiples of {PROCESSES}.")
    alone = args.single_env or args.vector == "native" or envs or ":" in args.device
    require(PROCESSES == 1 or not alone, "--single-env, --vector native and --device cuda:N are for one process.")
    require(envs or args.vector == "copies", "--vector native needs the package; use `plainrl train` on this file.")
    require(not (args.single_env and args.workers), "--single-env runs in this process; drop --workers.")
    count = 1 if args.single_env else args.num_envs  # A single environment plays the whole rollout.
    args = replace(args, env_id=args.env_id or (None if env else "CartPole-v1"))
    args = replace(args, steps=args.steps + -args.steps % count)  # Rounded up, as they step together.

    with ExitStack() as stack:
        eval_env = make_env(args, env)
        envs = stack.enter_context(closing(envs or Envs(args, env, eval_env)))  # Workers must start before CUDA does.
        args = set_up(args)
        stack.enter_context(connected(args.device))
        agent = Agent(args, eval_env.spaces)
        agent.load_state_dict(gathered(agent.state_dict())[0])  # Another CPU may round the first weights otherwise.
        agent.to(args.device)
        if args.norm_obs:  # Until their units have been measured, the policy ignores the observations.
            agent.policy.encoder.adapt(agent.obs_moments.mean, agent.obs_moments.std())
        update = compiled(agent.update, args)
        run = stack.enter_context(Run(args, agent, None if RANK else eval_env, {"processes": PROCESSES}, envs=envs))

        for step in run.steps(stride=args.num_envs * args.num_steps):
            np.random.seed([args.seed, step, RANK])  # For an environment that draws from NumPy's own generator.
            act = acting(agent.policy, np.random.default_rng([args.seed, step, RANK]))
            if args.single_env and run.due(args.eval_freq):  # It waits for an episode's end, or for the run's.
                envs.at_next_end = partial(run.evaluate, in_rollout=True) if step < args.steps else None
            with run.saving_on_failure(run.previous_step):
                rollout = Rollout(*envs.play(act, (step - run.previous_step) // count))
            if run.previous_step == 0:
                agent.adapt(rollout.obs)
            samples = agent.assess(rollout)

            lr = args.lr * (1 - run.previous_step / args.steps if args.anneal_lr else 1)
            agent.optimizer.lr.fill_(lr)
            for _ in range(args.update_epochs):
                for batch in minibatches(samples, args.batch_size // PROCESSES):
                    run.metrics = update(batch)
                if args.target_kl is not None and np.mean(gathered(run.metrics["approx_kl"].item())) > args.target_kl:
                    break
            agent.adapt(rollout.obs)  # Only now, so that the update saw the observations as the acting policy did.

            if run.due(args.log_freq, args.eval_freq):
                errors, targets = (x.var(correction=0) for x in (samples.advantage, samples.value + samples.advantage))
                progress = {"explained_variance": 1 - errors / (targets + 1e-8), "learning_rate": lr}
                run.log(run.metrics | progress | episode_means(envs.pop_episodes()))
            if run.due(args.eval_freq) and not args.single_env:
                run.evaluate()
        return {} if RANK else run.finish()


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
    if RANK and not message.startswith(("Warning:", "Error:")):
        return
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


@contextmanager
def connected(device: str) -> Iterator[None]:
    """Join the other processes: over gloo, and for the gradients on GPUs over NCCL."""
    if PROCESSES > 1 and not dist.is_initialized():  # Once: joining again can hang on the first time's addresses.
        if device == "cuda":
            gpu = int(os.environ["LOCAL_RANK"])
            require(gpu < torch.cuda.device_count(), "each process needs a GPU; start fewer, or give --device cpu.")
            torch.cuda.set_device(gpu)
        dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
        atexit.register(dist.destroy_process_group)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or re.search("gloo|c10d", str(error)):  # Eager, or compiled.
            raise TrainingError(f"another process is lost ({error!s:.200}); go on with --resume.") from error
        raise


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
        grads = averaged(torch.autograd.grad(loss, self.weights, materialize_grads=True))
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


def numpy_actor(policy: Policy) -> Callable[[np.ndarray], np.ndarray]:
    """policy.output on arrays. On a few rows torch's overhead would outweigh the simulator, so NumPy does the work."""
    scaler, simple = policy.encoder.standardize, {nn.Tanh: np.tanh, nn.ReLU: partial(np.maximum, 0)}
    (mean, std), layers = arrays(scaler.mean, scaler.std.where(scaler.std > 0, math.inf)), list[Any]()

    @torch.no_grad()
    def plain(obs: np.ndarray) -> np.ndarray:
        return policy.output(torch.from_numpy(obs).to(scaler.mean.device))[0].cpu().numpy()

    def fast(obs: np.ndarray) -> np.ndarray:
        x = np.minimum(np.maximum((obs - mean) / std, -scaler.clip), scaler.clip)  # Quicker than np.clip.
        for layer in layers:
            x = x.dot(layer[0]) + layer[1] if type(layer) is list else layer(x)
        return x

    if not (policy.encoder.nets or policy.encoder.mask_size):
        with suppress(KeyError, TypeError, ValueError, AttributeError):  # After an edit, only if the two still agree.
            for layer in policy.actor:
                layers.append(arrays(layer.weight.T, layer.bias) if type(layer) is nn.Linear else simple[type(layer)])
            (obs,) = arrays(examples(policy, 16))
            if np.abs(fast(obs) - (wanted := plain(obs))).max() <= 1e-4 * np.abs(wanted).max():
                return fast
    return plain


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
    if isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        require(not args.action_mask, "--action-mask needs discrete actions; drop it.")
        limits = np.array([actions.low, actions.high], float).reshape(2, -1)
        return Spaces(parts, *np.where(np.abs(limits) < 1e38, limits, np.copysign(np.inf, limits)).tolist())
    if isinstance(actions, gym.spaces.Discrete):
        actions = gym.spaces.MultiDiscrete([int(actions.n)], start=[int(actions.start)])
    if isinstance(actions, gym.spaces.MultiBinary):
        actions = gym.spaces.MultiDiscrete(np.full(actions.shape, 2))
    if not isinstance(actions, gym.spaces.MultiDiscrete):
        raise UsageError(f"the actions are {actions}; wrap them as a Box of floats, Discrete or MultiDiscrete.")
    first, counts = actions.start.ravel(), actions.nvec.ravel()
    mask = [{"key": "action_mask", "size": int(counts.sum()), "one_hot_start": None}] * args.action_mask
    return Spaces(parts + mask, first.tolist(), (first + counts - 1).tolist(), discrete=True)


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
        require(self.spaces.discrete or math.isfinite(sum(action.tolist())), "the policy's action is not finite")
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

    def load_state_dict(self, states: Sequence[dict]) -> None:
        state = states[self.index]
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


def training_env(args: Args, env: Callable[..., gym.Env] | None, index: int, parent: int) -> ResumableEnv:
    if os.getpid() != parent:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, and the rollout must finish.
    np.random.seed([args.seed % 2**32, index])  # For an environment that draws from NumPy's own generator.
    return ResumableEnv(make_env(args, env), args, index)


class Envs:
    """This process's share of the environments, which step together: here, or with --workers each in its own."""

    def __init__(self, args: Args, env: Callable[..., gym.Env] | None, eval_env: FlatEnv) -> None:
        def make(index: int, parent: int) -> ResumableEnv:
            """By name, or a worker that is not forked would be sent copies of this file's classes."""
            return importlib.import_module(__name__).training_env(args, env, index, parent)

        share = args.num_envs // PROCESSES
        makers = [partial(make, RANK * share + index, os.getpid()) for index in range(share)]
        self.workers = None
        if args.workers:
            self.workers = gym.vector.AsyncVectorEnv(makers, daemon=False, autoreset_mode="Disabled")
        else:
            self.local = [ResumableEnv(eval_env, args)] if args.single_env else [each() for each in makers]
            require(args.single_env or self.local[0].unwrapped is not eval_env.unwrapped, "env= must make new ones.")
        self.at_next_end: Callable[[], None] | None = None  # Called once, between two episodes.
        self.states, self.finished = self.call("state_dict"), list[tuple[float, int]]()

    def call(self, name: str, *inputs: object) -> Sequence:
        return self.workers.call(name, *inputs) if self.workers else [getattr(x, name)(*inputs) for x in self.local]

    def play(self, act: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], steps: int) -> list[np.ndarray]:
        """The columns of a Rollout. At an episode's end, next_obs is the true last one, from before the reset."""
        rows, obs = [], np.array(self.call("observe"))
        for _ in range(steps):
            action, env_action = act(obs)
            if self.workers:
                next_obs, reward, terminated, truncated, _ = self.workers.step(env_action)
            else:  # SyncVectorEnv's bookkeeping would cost as much as a simple step.
                results = map(ResumableEnv.step, self.local, env_action)
                next_obs, reward, terminated, truncated, _ = zip(*results, strict=True)
            next_obs = np.array(next_obs)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            if (ended := any(terminated) or any(truncated)) and self.at_next_end:
                self.at_next_end()
                self.at_next_end = None
            obs = np.array(self.call("observe")) if ended else next_obs
        # Those of all processes are kept here, so that a run can still be saved when a worker or a process dies.
        shares = gathered(list(zip(self.call("pop_episodes"), self.call("state_dict"), strict=True)))
        self.finished += [episode for share in shares for episodes, _ in share for episode in episodes]
        self.states = [state for share in shares for _, state in share]
        return [np.array(column) for column in zip(*rows, strict=True)]

    def pop_episodes(self) -> list[tuple[float, int]]:
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> dict:
        return {"envs": self.states, "finished": self.finished}

    def load_state_dict(self, state: dict) -> None:
        self.states, self.finished = state["envs"], state["finished"]
        self.call("load_state_dict", self.states)

    def close(self) -> None:
        if not self.workers:
            self.call("close")
            return
        with suppress(Exception):  # A worker may have died, or hang.
            self.workers.close(timeout=5)
        self.workers.closed = True
        for process in self.workers.processes:
            process.kill()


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
            answers["value"] = agent.state_value(obs).tolist()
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
        require(len(set(gathered(self.step))) == 1, f"the processes differ on what {folder} holds; give a shared one.")
        for number in {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                self.callback(signal.signal, number, signal.signal(number, self.stop_soon))
        if RANK:  # The others only count the steps.
            return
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
        hidden = True if RANK else None
        bar = self.enter_context(tqdm(total=self.args.steps, initial=self.step, unit="step", disable=hidden))
        while self.step < self.args.steps:
            self.previous_step, self.step = self.step, min(self.step + stride, self.args.steps)
            yield self.step
            bar.update(self.step - self.previous_step)
            if (stop := max(gathered(self.signal))) or self.due(self.args.save_freq):  # A signal to one stops all.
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
            if "gloo" in str(error):  # No fault of this process's environments.
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"the environment or the policy failed ({error!r} at {place.filename}:{place.lineno})"
            raise TrainingError(f"{problem}; mend it, and go on with --resume.") from error

    def evaluate(self, in_rollout: bool = False) -> None:
        if self.eval_env and "eval_return" not in self.rows.get(self.step, {}):
            with self.saving_on_failure(0 if in_rollout else self.step), frozen(self.agent) as agent:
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
        """Add to this step's row of the log. The losses are the first process's."""
        if RANK:
            return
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
        if RANK:
            return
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
        start = ["torchrun", "--standalone", f"--nproc-per-node={PROCESSES}"] if PROCESSES > 1 else [sys.executable]
        command = shlex.join([*start, sys.argv[0], "--resume", "--run-dir", str(stop.args[1])])
        one_machine = int(os.getenv("LOCAL_WORLD_SIZE", "1")) == PROCESSES
        say(f"Stopped. To go on: {command if one_machine else 'start the same job with --resume and this --run-dir'}")
        sys.exit(128 + stop.args[0])


if __name__ == "__main__":
    main()
