"""Train on ordinary logs and tasks with no flag but the data and the seed, and score each final policy.

    python -m benchmarks.scores.defaults --data FOLDER

The offline scripts get no environment. Each script or recipe has smaller networks and fewer steps than by default, the
same for all its rows. Prints a row of the tables in docs/results.md for each task and script.
"""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.studies import arm, choices, franka, grasp
from plainrl import scripts
from plainrl.data.loader import load_dataset
from plainrl.errors import exit_codes, require
from plainrl.flags import parse_args

SIZES: dict[str, dict[str, Any]] = {
    "iql": {"hidden_sizes": (64, 64), "steps": 20_000},
    "dql": {"hidden_sizes": (64, 64), "steps": 8_000},
    "bcq_discrete": {"steps": 10_000},
    "bcq_pixels": {"steps": 10_000},
    "td3": {"hidden_sizes": (64, 64)},
    "ddpg": {"hidden_sizes": (64, 64)},
    "ppo": {},
    "sac": {"hidden_sizes": (128, 128)},
    "rebrac": {"hidden_sizes": (64, 64), "steps": 20_000},
    "fql": {"hidden_sizes": (64, 64), "steps": 8_000},
}
SEEDS = dict.fromkeys(SIZES, (11, 12, 13)) | dict.fromkeys(["dql", "rebrac"], (31, 32, 33))
QUIET = {"threads": 1, "log_freq": 0, "save_freq": 0, "eval_freq": 0, "eval_episodes": 1}  # These change no update.
Policy = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Args:
    data: Path  # Holds d3rlpy's replay datasets, as docs/results.md describes.
    tasks: tuple[str, ...] = ()  # By default all.
    scripts: tuple[str, ...] = tuple(SIZES)
    seeds: tuple[int, ...] = ()  # Of training, by default the published ones. A task's log is the same for all.
    settings: dict[str, Any] = field(default_factory=dict)  # Other settings to try, as JSON.


@dataclass
class Task:
    marks: dict[str, float]  # For each script, the score that every seed should reach.
    score: Callable[[Policy], float]
    log: Callable[[Path], dict[str, np.ndarray]] | None = None
    reward_factor: float = 1.0
    env: Callable[[], gym.Env] | None = None  # For the online scripts.
    settings: dict[str, Any] = field(default_factory=dict)


def play(make: Callable[[], gym.Env], episodes: int, policy: Policy) -> float:
    """The share of successes where the environment reports them, else the mean return. Episodes run side by side."""
    envs = dict(enumerate(make() for _ in range(episodes)))
    obs = {number: env.reset(seed=1_000_000 + number)[0] for number, env in envs.items()}
    scores = np.zeros(episodes)
    while obs:
        actions = policy(torch.tensor(np.array([*obs.values()]), dtype=torch.float32))
        for number, chunk in zip(
            [*obs], actions.numpy() if actions.ndim == 3 else actions[:, None].numpy(), strict=True
        ):
            for action in chunk:
                obs[number], reward, terminated, truncated, info = envs[number].step(action)
                scores[number] = info.get("is_success", scores[number] + float(reward))
                if terminated or truncated:
                    del obs[number]
                    break
    return float(scores.mean())


def in_ticks(reward_factor: float) -> gym.Env:
    """Pendulum as a machine reports it: in encoder ticks, and with a pressure sensor that never moves."""
    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    env = gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda x: np.append(500 * x + 2048, 101_325), space
    )
    return gym.wrappers.TransformReward(env, lambda reward: reward_factor * float(reward))


@cache
def random_pendulum(_: Path) -> dict[str, np.ndarray]:
    """The log of `python iql.py`."""
    iql = scripts.load("iql")
    return iql.random_steps(iql.open_env(iql.Args(env_id="Pendulum-v1"), None), seed=0)


def replay(name: str, folder: Path) -> dict[str, np.ndarray]:
    data = load_dataset(str(folder / f"d3rlpy1-{name}-replay" / f"{name}_v1.1.0.h5"))
    columns = {"observations": data.obs, "actions": data.action, "rewards": data.reward}
    return columns | {
        "next_observations": data.next_obs,
        "terminations": data.terminated,
        "truncations": data.truncated,
    }


def rungs_right(policy: Policy) -> float:
    rungs = torch.arange(choices.RUNGS)
    return float((policy(rungs[:, None].float()) == rungs).sum())


def lifting(policy: Policy) -> float:
    return franka.success_rate(lambda obs: policy(torch.as_tensor(obs, dtype=torch.float32)).numpy())


def spots_right(policy: Policy) -> float:
    log, sides = choices.spots(2000, seed=1)
    return float(np.mean(policy(torch.from_numpy(log["observations"])).numpy() == sides))


pendulum, cartpole = (partial(play, partial(gym.make, name), 100) for name in ("Pendulum-v1", "CartPole-v0"))
reaching, grasping = (partial(play, partial(gym.make, task.ENV_ID), 200) for task in (arm, grasp))
cheetah = partial(gym.make, "HalfCheetah-v5")
TASKS = {
    "pendulum-random-0.01": Task({"iql": -185, "dql": -200}, pendulum, random_pendulum, 0.01),
    "pendulum-random": Task({"iql": -185, "dql": -200}, pendulum, random_pendulum),
    "pendulum-random-1000": Task({"iql": -185, "dql": -200}, pendulum, random_pendulum, 1000),
    "pendulum-replay": Task(
        {"iql": -175, "dql": -175, "rebrac": -170, "fql": -185}, pendulum, partial(replay, "pendulum")
    ),
    "pendulum-chunks": Task({"dql": -175}, pendulum, partial(replay, "pendulum"), settings={"horizon_steps": 4}),
    "arm": Task({"iql": 0.9, "dql": 0.9, "fql": 0.8}, reaching, lambda _: arm.record(300)),
    "franka": Task({"iql": 0.6}, lifting, lambda _: franka.record()),  # This mark is for the seeds' mean.
    "grasp": Task({"iql": 0.9, "dql": 0.8}, grasping, lambda _: grasp.record(300)),
    "cartpole-replay": Task({"bcq_discrete": 190}, cartpole, partial(replay, "cartpole")),
    "cartpole-replay-1000": Task({"bcq_discrete": 190}, cartpole, partial(replay, "cartpole"), 1000),
    "ladder": Task({"bcq_discrete": 5}, rungs_right, lambda _: choices.ladder()),
    "spots": Task({"bcq_pixels": 0.95}, spots_right, lambda _: choices.spots()[0]),
    "pendulum-ticks": Task(
        dict.fromkeys(["td3", "ddpg", "ppo"], -200),
        partial(play, partial(in_ticks, 1), 100),
        env=partial(in_ticks, 1000),
    ),
    "pendulum": Task({"sac": -170}, pendulum, env=partial(gym.make, "Pendulum-v1")),
    "halfcheetah": Task({"sac": 5000}, partial(play, cheetah, 10), env=cheetah, settings={"steps": 100_000}),
}


def measure(task: Task, name: str, seed: int, args: Args) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        script = scripts.load(name)
        settings = script.Args(**SIZES[name] | QUIET | task.settings | args.settings, seed=seed, run_dir=folder)
        if task.log:
            log = task.log(args.data)
            script.train(settings, data=log | {"rewards": log["rewards"] * task.reward_factor})
        else:
            script.train(settings, env=task.env)
        policy = torch.export.load(Path(folder, "policy.pt2")).module()
    torch.manual_seed(0)
    return task.score(policy)


def main() -> None:
    with exit_codes():
        args = parse_args(Args, __doc__)
        require(set(args.tasks) <= set(TASKS), f"unknown --tasks; choose among {', '.join(TASKS)}.")
        print("| Task | Script | By seed | Mark | Reached |\n|---|---|---|---|---|")
        for label in args.tasks or TASKS:
            task = TASKS[label]
            for name in (name for name in task.marks if name in args.scripts):
                scores = [measure(task, name, seed, args) for seed in args.seeds or SEEDS[name]]
                shown, reached = ", ".join(f"{score:.4g}" for score in scores), min(scores) >= task.marks[name]
                print(
                    f"| `{label}` | `{name}.py` | {shown} | {task.marks[name]} | {'yes' if reached else 'no'} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
