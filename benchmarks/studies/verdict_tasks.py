"""The verdict's benchmark: its logs, its short training runs, and what their checkpoints really earn."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from plainrl import scripts
from plainrl.data.dataset import Arrays

from . import arm, grasp

GAMMA, CHECKPOINTS = 0.99, 5
Controller = Callable[[np.ndarray, np.random.Generator], Any]


def swing_up(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pumps in the energy that the pendulum lacks, and balances it near the top."""
    angle, speed = np.arctan2(obs[1], obs[0]), obs[2]
    lack = 15 * (1 - obs[0]) - speed**2 / 2
    torque = -10 * angle - 2 * speed if obs[0] > 0.85 else 0.5 * lack * np.sign(speed)
    return np.clip(np.clip([torque], -1.9, 1.9) + rng.normal(0, 0.2), -2, 2)


def balance(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Pushes the cart under the pole, with one random push in ten."""
    return int(rng.integers(2) if rng.random() < 0.1 else obs @ [0.1, 0.3, 5.0, 1.0] > 0)


class Gripper(torch.nn.Module):
    """Grasps as the operator does, but closes `early` for this share of the goals, over a distance of about `blur`.

    These policies lie close to the log on both sides, where a verdict is hardest.
    """

    def __init__(self, early: float, blur: float) -> None:
        super().__init__()
        self.early, self.blur = early, blur

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        angles, grip, goal = obs[:, :3], obs[:, 6:7], obs[:, 7:]
        closes_at = torch.where(goal[:, :1] < 1.6 * self.early - 0.8, 0.25, 0.06)
        closing = ((closes_at - (goal - angles).norm(dim=1, keepdim=True)) / self.blur).sigmoid()
        return torch.cat([angles + (0.3 * (goal - angles)).clip(-0.08, 0.08), closing.where(grip < 0.5, 1.0)], dim=1)


def recorder(env_id: str, time_limit: int, controller: Controller | None = None) -> Callable[[int, int], Arrays]:
    """Makes a log of so many episodes from a seed: a controller's, or else of uniformly random actions."""

    def record(episodes: int, seed: int) -> Arrays:
        env, rng, rows = gym.make(env_id, max_episode_steps=time_limit), np.random.default_rng(seed), []
        env.action_space.seed(seed)
        for _ in range(episodes):
            obs, _ = env.reset(seed=int(rng.integers(1_000_000)))
            terminated = truncated = False
            while not (terminated or truncated):
                action = controller(obs, rng) if controller else env.action_space.sample()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                rows.append((obs, action, reward, next_obs, terminated, truncated))
                obs = next_obs
        names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
        return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))

    return record


class Source(NamedTuple):
    record: Callable[[int, int], Arrays]
    episodes: int


class Task(NamedTuple):
    env_id: str
    time_limit: int
    ideal: float  # The return of an episode that loses nothing.
    trials: int  # Episodes that measure a true return.
    logs: dict[str, Source]  # Every policy is judged against each.
    runs: dict[str, tuple[str, str | None, dict[str, Any]]]  # The script, the log that it learns from, and its Args.
    rules: dict[str, torch.nn.Module] = {}  # Policies that are written out.


HOLDING = "benchmarks.studies.arm:Holding-v0"
ABSOLUTE, RELATIVE = {"relative_to": ("none",)}, {"relative_to": ("0", "1", "2")}
OVERFITTED = ABSOLUTE | {"steps": 6000, "save_freq": 600, "hidden_sizes": (256, 256), "reward_scale": 1.0, "lr": 3e-4}
LONG = {"steps": 20_000, "save_freq": 2000, "batch_size": 256, "compile": True}
EARLY, BLURS = (0, 0.2, 0.4, 0.5, 0.6, 0.8, 1), {"firm": 1e-6, "wavering": 0.01}
TASKS = {
    "arm": Task(
        arm.ENV_ID,
        arm.PATIENCE,
        0,
        200,
        {"operator": Source(recorder(arm.ENV_ID, arm.PATIENCE, arm.operator), 300)},
        {
            "IQL, absolute": ("iql", "operator", {"steps": 1000} | ABSOLUTE),
            "IQL, relative": ("iql", "operator", {"steps": 2000, "save_freq": 200, "lr": 0.005} | RELATIVE),
        },
    ),
    "holding": Task(
        HOLDING,
        300,
        0,
        40,
        {"operator": Source(recorder(HOLDING, 300, arm.operator), 35)},
        {
            "IQL, absolute": ("iql", "operator", {"steps": 400} | ABSOLUTE),
            "IQL, relative": ("iql", "operator", {"steps": 400} | RELATIVE),
            "IQL, hardly moving": ("iql", "operator", {"steps": 40, "max_step": (0.001,)} | RELATIVE),
        },
    ),
    "Pendulum": Task(
        "Pendulum-v1",
        200,
        0,
        80,
        {
            "controller": Source(recorder("Pendulum-v1", 200, swing_up), 50),
            "random": Source(recorder("Pendulum-v1", 200), 500),
        },
        {
            "IQL": ("iql", "controller", {"steps": 1000}),
            "IQL, random data": ("iql", "random", LONG),
        },
    ),
    "CartPole": Task(
        "CartPole-v1",
        200,
        200,
        60,
        {
            "controller": Source(recorder("CartPole-v1", 200, balance), 50),
            "random": Source(recorder("CartPole-v1", 200), 400),
        },
        {
            "BCQ": ("bcq_discrete", "controller", {"steps": 1000}),
            "BCQ, unconstrained": ("bcq_discrete", "controller", {"steps": 1000, "unlikely_action_threshold": 0.0}),
            "PPO": ("ppo", None, {"steps": 5120}),
        },
    ),
    "grasp": Task(
        grasp.ENV_ID,
        grasp.PATIENCE,
        1,
        150,
        {"operator": Source(grasp.record, 300)},
        {
            "IQL, overfitted": ("iql", "operator", OVERFITTED),
            "IQL": ("iql", "operator", LONG | {"save_freq": 1000}),
        },
        {f"rule, {early:.0%} early, {name}": Gripper(early, blur) for early in EARLY for name, blur in BLURS.items()},
    ),
}


def checkpoints(task: Task, run: str, seed: int, logs: dict[str, Arrays], folder: Path) -> list[Path]:
    """Trains the run, unless the folder already holds it."""
    name, source, own = task.runs[run]
    if not (folder / "summary.json").exists():
        options = {"env_id": task.env_id, "seed": seed, "run_dir": str(folder), "hidden_sizes": (64, 64)}
        options |= {"device": "cpu", "threads": 1, "compile": False, "eval_freq": 0, "eval_episodes": 1}
        options |= {"save_freq": own["steps"] // CHECKPOINTS} | ({"batch_size": 128} if source else {})
        script = scripts.load(name)
        script.train(script.Args(**options | own), **({"data": logs[source]} if source else {}))
    return sorted(folder.glob("checkpoints/*.pt"), key=lambda path: int(path.stem[5:]))


@torch.no_grad()
def truth(task: Task, policy: Callable[[torch.Tensor], torch.Tensor], seed: int) -> dict[str, list[float]]:
    """Each episode's return within the time limit, and its discounted value, which goes on beyond that.

    An episode that is still running 50 steps after the limit is taken to earn for ever what it did in those.
    """
    torch.manual_seed(seed)
    envs = [gym.make(task.env_id).unwrapped for _ in range(task.trials)]
    running = {number: env.reset(seed=1_000_000 * seed + number)[0] for number, env in enumerate(envs)}
    rewards = np.zeros((task.trials, steps := task.time_limit + 50))
    for step in range(steps):
        for number, action in zip(list(running), policy(torch.tensor(np.array([*running.values()]))), strict=True):
            running[number], rewards[number, step], terminated, _, _ = envs[number].step(action.numpy())
            if terminated:
                del running[number]
        if not running:
            break
    values = rewards @ GAMMA ** np.arange(steps)
    values[[*running]] += GAMMA**steps / (1 - GAMMA) * rewards[[*running], -50:].mean(1)
    return {"returns": rewards[:, : task.time_limit].sum(1).tolist(), "values": values.tolist()}
