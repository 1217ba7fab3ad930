"""Go on training an IQL or DQL run online, on a mix of its dataset and new experience.

    python -m tools.finetune runs/iql_robot --steps 20000

The result is a new run folder; the offline run is left as it is.
"""

from __future__ import annotations

import json
import math
from contextlib import closing
from dataclasses import asdict, dataclass, fields, make_dataclass, replace
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

import dql
import iql
import td3
from iql import Batch, take

from .common import UsageError, check_memory, check_range, evaluate, load_checkpoint, parse_args, require, say, snapshot
from .scripts import exit_codes, load_agent, newest_checkpoint


@dataclass
class Args:
    run: tyro.conf.Positional[str]  # The run folder of iql.py or dql.py, or one of its checkpoints.
    steps: int = 20_000  # Environment steps.
    critic_warmup: int = 1_000  # Steps during which the critics learn and the policy stays as it is.
    updates_per_step: float = 1.0  # The update-to-data ratio; 0.25 is one update on every fourth step.
    online_share: float = 0.5  # Share of each batch that is new experience.
    exploration_std: float | None = None  # Floor on the policy's noise while exploring: 0.1 for DQL, none for IQL.
    lr: float | None = None  # A constant learning rate for all networks; by default the offline run's first ones.
    env_id: str | None = None  # The environment; by default the offline run's.
    dataset: str | None = None  # Where the offline run's dataset is now, if it has moved.

    seed: int = 0  # Seed of everything random.
    device: str = "auto"  # cpu, cuda or cuda:N; auto picks CUDA when present.
    threads: int = min(4, torch.get_num_threads())  # CPU threads; use 1 when several runs share the machine.
    compile: bool = True  # Compile the update: slower to start, faster to run.
    run_dir: str | None = None  # Where the new run's files go; by default a new folder under runs/.
    resume: bool = False  # Go on from the newest checkpoint of the new run.
    track: bool = False  # Mirror the log to Weights & Biases.
    wandb_project_name: str = "plainrl"  # The project there.
    wandb_entity: str | None = None  # The team there; by default your own.
    log_freq: int = 1_000  # Steps between log rows; 0 logs only the last.
    save_freq: int = 10_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.


class Experience(td3.ReplayBuffer):
    """Every online step in time order, with each row's episode, since chunks and histories must not leave it."""

    def __init__(self, steps: int, spaces: Any, device: str) -> None:
        check_memory(8 * steps * (spaces.obs_dim + spaces.act_dim), device, "the new experience", "lower --steps")
        super().__init__(steps, spaces.obs_dim, spaces.act_dim, device)
        obs, action, reward, next_obs, terminated = self.rows.split(self.widths, dim=1)
        self.log = Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))
        self.first, self.last = torch.zeros(2, steps, dtype=torch.long, device=device)
        self.starts = [0]

    def mark_episodes(self, starts: list[int]) -> None:
        for start, stop in pairwise([*starts, self.added]):
            self.first[start:stop], self.last[start:stop] = start, stop - 1

    def end_episode(self) -> None:
        if self.starts[-1] < self.added:
            self.starts.append(self.added)

    def history(self, obs: np.ndarray, length: int) -> Tensor:
        """The newest observations of this episode, ending with `obs`; at its start the first one repeats."""
        earlier = self.log.obs[max(self.starts[-1], self.added - length + 1) : self.added]
        known = torch.cat([earlier, torch.from_numpy(obs).to(earlier.device)[None]])
        return known[torch.arange(len(known) - length, len(known)).clamp(min=0)]


@torch.no_grad()
def explore(agent: Any, experience: Experience, obs: np.ndarray, floor: float | None) -> list[list[float]]:
    """The next actions to carry out: a draw from IQL's Gaussian, or a chunk from DQL's sampler."""
    policy = agent.policy
    if isinstance(agent, dql.Agent):
        history = experience.history(obs, agent.args.cond_steps)[None]
        action = policy.act(history, *policy.draw_noise(history), 0.1 if floor is None else floor)
    else:
        mean, log_std = policy.eval().gaussian(policy.standardize(experience.history(obs, 1)))
        action = policy.bounds.from_unit(mean + log_std.exp().clamp(min=floor or 0.0) * torch.randn_like(mean))
        policy.train()
    return action.reshape(-1, agent.spaces.act_dim).tolist()


def mixed_batch(agent: Any, sources: list[tuple[Any, Tensor, Tensor, int, int]]) -> Any:
    """One batch from several logs, each given as (log, first, last, filled rows, rows to draw)."""
    parts: list[Any] = []
    for log, first, last, filled, count in sources:
        rows = torch.randint(filled, (count,), device=first.device)
        chunked = isinstance(agent, dql.Agent)
        parts.append(dql.windows(log, first, last, rows, agent.args) if chunked else take(log, rows))
    return parts[0]._make(torch.cat(columns) for columns in zip(*parts, strict=True))


def set_learning_rates(agent: Any, args: Any, warming_up: bool) -> None:
    for name, optimizer in agent.named_children():
        if name.endswith("_optimizer"):
            acts = name in ("policy_optimizer", "actor_optimizer")
            rate = getattr(args, "actor_lr" if acts else "critic_lr", None) or args.lr
            optimizer.lr.fill_(0.0 if acts and warming_up else rate)


def open_source(args: Args) -> tuple[ModuleType, Any, dict[str, Any], Any]:
    """The offline run's script, agent and checkpoint, and the new run's settings: the script's, with ours on top."""
    path = Path(args.run)
    require(path.suffix != ".pt2", f"{path} holds only a policy; give its run folder.")
    checkpoint = load_checkpoint(path := path if path.is_file() else newest_checkpoint(path))
    script, agent = load_agent(checkpoint)
    require(script in (iql, dql), f"{args.run} is a run of {script.ALGORITHM}; give one of iql.py or dql.py.")
    ours = {name: value for name, value in asdict(args).items() if value is not None or name == "run_dir"}
    ours |= {"run": str(path.resolve()), "exploration_std": args.exploration_std}
    if args.lr and script is dql:
        ours |= {"actor_lr": None, "critic_lr": None}
    for name in "seed", "env_id":  # These shaped the offline data, and are needed to load the same again.
        ours[f"data_{name}"] = checkpoint["settings"].get(f"data_{name}", checkpoint["settings"][name])
    extra = [(name, Any, None) for name in ours if name not in {field.name for field in fields(agent.args)}]
    settings = make_dataclass("Settings", extra, bases=(script.Args,))(**asdict(agent.args) | ours)
    return script, agent, checkpoint, script.start_torch(settings)


def finetune(args: Args) -> dict[str, Any]:
    """Train, write the new run folder and return its summary."""
    check_range(args, "[0, inf)", "critic_warmup", "exploration_std")
    check_range(args, "(0, inf)", "updates_per_step", "lr")
    check_range(args, "(0, 1]", "online_share")
    script, agent, source, settings = open_source(args)
    offline_args = replace(agent.args, seed=settings.data_seed, env_id=settings.data_env_id, dataset=settings.dataset)
    try:
        data, offline_env = script.load_data(offline_args)
    except script.UsageError as error:
        raise UsageError(f"{error} If the offline run's data has moved, give it with --dataset.") from error
    same_data = data.facts()["data_checksum"] == source["facts"]["data_checksum"]
    require(same_data, f"this is not the data that {args.run} was trained on; give that with --dataset.")
    require(settings.env_id or offline_env, f"{args.run} has no environment; give one with --env-id.")
    env_id = settings.env_id or offline_env.env.spec
    env, eval_env = td3.ResumableEnv(script.make_env(env_id), args.seed), script.make_env(env_id)
    shapes = [(spaces.obs_dim, spaces.act_dim) for spaces in (agent.spaces, eval_env.spaces)]
    require(shapes[0] == shapes[1], "the policy has {} observations and actions, and --env-id {}.".format(*shapes))
    ours, allowed = (np.array([spaces.low, spaces.high]) for spaces in (agent.spaces, eval_env.spaces))
    inside = np.allclose(ours.clip(*allowed), ours)
    require(
        inside, f"the policy's action bounds exceed {allowed.tolist()}; train it with this --env-id, or its bounds."
    )
    if script is dql:
        eval_env = dql.ChunkedEnv(eval_env, agent.policy.obs_shape)

    # Old and new rewards share one scale, or the critics would learn to tell the two apart.
    device, scale, shift = settings.device, source["facts"]["reward_multiplier"], settings.reward_shift
    online_rows = math.ceil(args.online_share * settings.batch_size)
    log = script.to_device(data, device, scale, shift)
    offline = log, *dql.episode_rows(data, device), len(data.obs), settings.batch_size - online_rows
    new = Experience(args.steps, agent.spaces, device)
    agent.to(device).train()
    update, compiled = script.compile_update(agent.update, settings)

    with script.Run(settings, agent, source["facts"] | {"compiled": compiled}) as run, closing(env), closing(eval_env):
        obs = env.resume(run.checkpoint.get("envs"))
        new.resume(run.folder, run.step)
        new.starts, plan = run.checkpoint.get("starts", [0]), run.checkpoint.get("plan", [])
        new.mark_episodes(new.starts)
        if not env.actions:  # A fresh episode, also when the old one did not replay.
            new.end_episode()
            plan = []
        if returns := [row["eval_return"] for row in json.loads(source["log"]) if "eval_return" in row]:
            say(f"The return to beat, from the offline run's latest evaluation: {returns[-1]:.2f}")
        metrics: dict[str, Tensor] = {}
        for step in run.steps():
            action, *plan = plan or explore(agent, new, obs, args.exploration_std)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            new.add(obs, np.array(action), reward * scale + shift, next_obs, terminated)
            new.mark_episodes(new.starts[-1:])
            obs = next_obs
            if terminated or truncated:
                new.end_episode()
                obs, plan = env.reset()[0], []

            set_learning_rates(agent, settings, warming_up=step <= args.critic_warmup)
            for _ in range(int(step * args.updates_per_step) - int((step - 1) * args.updates_per_step)):
                metrics = update(mixed_batch(agent, [offline, (new.log, new.first, new.last, step, online_rows)]))

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log({**metrics, **td3.episode_means(env.pop_episodes())})
                if script is dql and metrics:
                    rewards = torch.cat([log.reward, new.log.reward[:step]])
                    dql.warn_if_diverged(float(metrics["q_mean"]), rewards, settings.gamma)
            if run.due(args.eval_freq):
                run.log(evaluate(snapshot(agent.policy), eval_env, args.eval_episodes, data.reference_returns))
            if run.should_save():
                with new.saved(run.folder):
                    run.save(envs=[env.state_dict()], starts=new.starts, plan=plan)

        history = new.history(obs, getattr(settings, "cond_steps", 1))
        return run.finish(history[None].squeeze(1))


def main() -> None:
    with exit_codes():
        finetune(parse_args(Args, __doc__, {}))


if __name__ == "__main__":
    main()
