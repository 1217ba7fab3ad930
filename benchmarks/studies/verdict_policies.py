"""The policies of the verdict's benchmark, and what they really earn."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from plainrl import scripts
from plainrl.runs.policies import SavedPolicy, load_policy
from plainrl.training.launch import launch

from .rollouts import Arrays, Policy, Steps, roll_out
from .verdict_tasks import Run, Source, Task

TRIAL_SEED = 50_000  # Added to the benchmark's seed, so that the trials are not the logged episodes.


class Rule(torch.nn.Module):
    def __init__(self, rule: Policy) -> None:
        super().__init__()
        self.rule = rule

    def forward(self, obs: Tensor) -> Tensor:
        return torch.as_tensor(self.rule(obs))


def train(run: Run, log: Arrays, seed: int, folder: Path) -> list[Path]:
    """The run's checkpoints. It is trained unless the folder already has it."""
    if not (folder / "summary.json").exists():
        dataset = folder.with_suffix(".npz")
        rewards = -log["rewards"] if run.flipped else log["rewards"]
        np.savez(dataset, allow_pickle=False, **log | {"rewards": rewards})
        options = {"dataset": str(dataset), "run_dir": str(folder), "seed": seed, "device": "cpu"}
        options |= {"hidden_sizes": (64, 64), "batch_size": 128, "compile": False}
        options |= {"save_freq": run.options["steps"] // run.checkpoints}
        script = scripts.load(run.script)
        launch(script, script.Args(**options | run.options))
    return sorted(folder.glob("checkpoints/step_*.pt"), key=lambda path: int(path.stem[5:]))


def policies_of(task: Task, logs: dict[str, Arrays], seed: int, folder: Path) -> list[SavedPolicy]:
    policies = []
    for name, run in task.runs.items():
        for file in train(run, logs[run.log], seed, folder / name):
            policies.append(replace(load_policy(file), name=f"{name}, {file.stem}"))
    for name, rule in task.rules.items():
        policies.append(replace(policies[0], name=name, module=Rule(rule)))
    return policies


def step_by_step(policy: SavedPolicy) -> Policy:
    """Keeps the policy's history, and hands out its chunk one action at a time."""
    length = int(np.prod(policy.obs_shape[:-1]))
    history: list[Tensor] = []
    waiting: list[Tensor] = []

    def act(obs: Tensor) -> Tensor:
        history[:] = [*history[1:], obs] if history else [obs] * length
        if not waiting:
            chunk = policy.module(torch.stack(history, dim=1).reshape(-1, *policy.obs_shape))
            waiting.extend(chunk.reshape(len(obs), policy.act_steps, -1).unbind(1))
        return waiting.pop(0)

    return act


def trials(task: Task, policy: SavedPolicy, seed: int) -> Steps:
    torch.manual_seed(seed)
    return roll_out(task.system(task.trials, TRIAL_SEED + seed), step_by_step(policy), task.steps)


def controller_trials(task: Task, source: Source, seed: int) -> Steps:
    """The controller that made the log, from the same starts and with the same noise."""
    assert source.controller
    system = task.system(task.trials, TRIAL_SEED + seed)
    return roll_out(system, source.controller(system, seed), task.steps)


def is_near(task: Task, source: Source, played: Steps, log: Arrays, seed: int) -> bool:
    """Whether a policy is near the log in 90% of its real steps. This does not use evaluate's measure.

    A step is near if its observation is within the log's range, and its action within the range of
    200 that the log's controller gives for that observation.
    """
    assert source.controller
    rows = np.random.default_rng(seed).choice(played.reward.size, 200)
    obs = torch.from_numpy(np.concatenate(played.obs)[rows])
    action = np.concatenate(played.action)[rows]
    controller = source.controller(task.system(1, seed), seed)
    usual = np.array([controller(obs) for _ in range(200)]).reshape(-1, *action.shape)
    near = within(action, usual) & within(obs.numpy(), log["observations"])
    return bool(near.mean() >= 0.9)


def within(rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
    return (rows == rows.clip(examples.min(0), examples.max(0))).all(1)
