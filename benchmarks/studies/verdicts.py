"""How often is evaluate's verdict right? Compares `trusted`, which sees only a log, with returns in the environment.

Each task has a narrow log of a good, slightly noisy controller. The policies are checkpoints of short runs: on that
log, and with other experience. A policy holds up if its true return is no further below the log's than a quarter of the
way to a random policy's. A verdict is right if it trusts a policy that holds up, or distrusts one that does not.

    python -m benchmarks.studies.verdicts
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from plainrl import scripts
from plainrl.data.transitions import build_dataset
from plainrl.errors import check_range, exit_codes, say
from plainrl.evaluation import fqe
from plainrl.evaluation.log import Log
from plainrl.evaluation.play import play_policy
from plainrl.flags import parse_args
from plainrl.runs.fitting import env_for
from plainrl.runs.policies import load_policy

from . import arm


@dataclass
class Args:
    seeds: tuple[int, ...] = (1, 2)  # Each gives new logs and new runs.
    episodes: int = 20  # Episodes that measure a policy's true return.
    keep: Path | None = None  # Keep the runs in this folder, and use those that are already there.


def swing_up(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pumps in the energy that the pendulum lacks, and balances it near the top."""
    angle, speed = np.arctan2(obs[1], obs[0]), obs[2]
    lack = 15 * (1 - obs[0]) - speed**2 / 2
    torque = -10 * angle - 2 * speed if obs[0] > 0.85 else 0.5 * lack * np.sign(speed)
    return np.clip(np.clip([torque], -1.9, 1.9) + rng.normal(0, 0.2), -2, 2)


def balance(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Pushes the cart under the pole, with one random push in ten."""
    return int(rng.integers(2) if rng.random() < 0.1 else obs @ [0.1, 0.3, 5.0, 1.0] > 0)


class Task(NamedTuple):
    env_id: str
    time_limit: int
    controller: Callable[[np.ndarray, np.random.Generator], Any]
    runs: dict[str, tuple[str, str | None, dict[str, Any]]]  # The script, its data (the log, random or none), its Args.


ABSOLUTE, RELATIVE = {"relative_to": ("none",)}, {"relative_to": ("0", "1", "2")}
TASKS = {
    "arm": Task(
        arm.ENV_ID,
        arm.PATIENCE,
        arm.operator,
        {
            "IQL, absolute": ("iql", "log", {"steps": 3000} | ABSOLUTE),
            "IQL, relative": ("iql", "log", {"steps": 3000} | RELATIVE),
        },
    ),
    "arm, holding": Task(
        "benchmarks.studies.arm:Holding-v0",
        300,
        arm.operator,
        {
            "IQL, absolute": ("iql", "log", {"steps": 400} | ABSOLUTE),
            "IQL, relative": ("iql", "log", {"steps": 400} | RELATIVE),
            "IQL, hardly moving": ("iql", "log", {"steps": 40, "max_step": (0.001,)} | RELATIVE),
        },
    ),
    "Pendulum": Task(
        "Pendulum-v1",
        200,
        swing_up,
        {"IQL": ("iql", "log", {"steps": 1600}), "IQL, random data": ("iql", "random", {"steps": 3000, "tau": 0.9})},
    ),
    "CartPole": Task(
        "CartPole-v1",
        200,
        balance,
        {
            "BCQ": ("bcq_discrete", "log", {"steps": 1000}),
            "BCQ, unconstrained": ("bcq_discrete", "log", {"steps": 1000, "unlikely_action_threshold": 0.0}),
            "PPO": ("ppo", None, {"steps": 8192}),
        },
    ),
}
CHECKPOINTS, ROWS = 4, 10_000


def record(task: Task, seed: int, random: bool = False) -> dict[str, np.ndarray]:
    """Whole episodes of the task's controller, or of uniformly random actions."""
    env = gym.make(task.env_id, max_episode_steps=task.time_limit)
    rng, rows = np.random.default_rng(seed), list[tuple[Any, ...]]()
    env.action_space.seed(seed)
    while len(rows) < ROWS:
        obs, _ = env.reset(seed=int(rng.integers(1_000_000)))
        terminated = truncated = False
        while not (terminated or truncated):
            action = env.action_space.sample() if random else task.controller(obs, rng)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


class Case(NamedTuple):
    run: str
    value: float  # The true return, where a random policy's is 0 and the log's 1.
    off_log: float | None
    trusted: bool

    @property
    def holds_up(self) -> bool:
        return self.value >= 0.75


def checkpoints(task: Task, run: str, seed: int, logs: dict[str, Any], folder: Path) -> list[Path]:
    name, source, options = task.runs[run]
    if not (folder / "summary.json").exists():
        options = options | {"env_id": task.env_id, "seed": seed, "run_dir": str(folder), "hidden_sizes": (64, 64)}
        options |= {"device": "cpu", "threads": 1, "compile": False, "eval_freq": 0, "eval_episodes": 1}
        options |= {"save_freq": options["steps"] // CHECKPOINTS} | ({"lr": 1e-3, "batch_size": 128} if source else {})
        script = scripts.load(name)
        script.train(script.Args(**options), **({"data": logs[source]} if source else {}))
    return sorted(folder.glob("checkpoints/*.pt"), key=lambda path: int(path.stem[5:]))


def cases(task: Task, seed: int, episodes: int, folder: Path) -> Iterator[Case]:
    logs = {"log": record(task, seed), "random": record(task, seed, random=True)}
    data, random = (build_dataset(dict(arrays), None, None, "auto") for arrays in logs.values())
    assert data.returns is not None and random.returns is not None
    best, worst = data.returns.mean(), random.returns.mean()
    with closing(env_for(task.env_id, [], task.time_limit)) as env:
        data.discrete = env.spaces.discrete
        log = Log(data, fqe.Settings(), 0)
        for number, run in enumerate(task.runs):
            for file in checkpoints(task, run, seed, logs, folder / str(number)):
                policy = load_policy(file)
                returns = [episode.total for episode in play_policy(policy, env, episodes, seed)]
                value = (np.mean(returns) - worst) / (best - worst)
                yield Case(run, value, *log.verdict(policy)[:2])


def tally(name: str, found: list[Case]) -> str:
    good, bad = ([case for case in found if case.holds_up == holds] for holds in (True, False))
    alarms, misses = sum(not case.trusted for case in good), sum(case.trusted for case in bad)
    right = len(found) - alarms - misses
    return f"| {name} | {len(found)} | {right} | {alarms} of {len(good)} | {misses} of {len(bad)} |"


def main() -> None:
    with exit_codes(), tempfile.TemporaryDirectory() as temporary:
        args = parse_args(Args, __doc__)
        check_range(args, "(0, inf)", "episodes")
        found: dict[str, list[Case]] = {name: [] for name in TASKS}
        for seed, (name, task) in product(args.seeds, TASKS.items()):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                new = list(cases(task, seed, args.episodes, Path(args.keep or temporary, f"{name}_{seed}")))
            for case in new:
                verdict = "trusted" if case.trusted else "not trusted"
                say(f"{name}, seed {seed}, {case.run}: return {case.value:.2f}, {case.off_log:.1%} off log, {verdict}")
            found[name] += new
        say("\n| Task | Policies | Right | False alarms | Bad, but trusted |\n|---|---|---|---|---|")
        found["all"] = [case for each in found.values() for case in each]
        for name, each in found.items():
            say(tally(name, each))


if __name__ == "__main__":
    main()
