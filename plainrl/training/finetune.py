"""Go on training an IQL or DQL run online, on a mix of its dataset and new experience.

    python -m tools.finetune runs/iql_robot --steps 20000

The result is a new run folder; the offline run is left as it is.
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, make_dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from torch import Tensor

import dql
import iql
import td3
from iql import _tidily, evaluate, snapshot
from plainrl.envs import recorded
from plainrl.errors import UsageError, check_memory, check_range, exit_codes, require, say, warn
from plainrl.files import at_home
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs import rebuild
from plainrl.runs.policies import SavedPolicy, _choose_env_kwargs, _EnvKwargs, check_fit
from plainrl.scripts import _open_checkpoint, load_agent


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
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    env_kwargs: _EnvKwargs = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.
    single_env: bool = False  # Make one environment and evaluate on it between episodes, as a real machine needs.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.


class Experience(td3.ReplayBuffer):
    """Every online step in time order, with each row's episode, since chunks and histories must not leave it."""

    def __init__(self, steps: int, spaces: Any, device: str) -> None:
        check_memory(8 * steps * (spaces.obs_dim + spaces.act_dim), device, "the new experience", "lower --steps")
        super().__init__(steps, spaces.obs_dim, spaces.act_dim, device)
        obs, action, reward, next_obs, terminated = self.rows.split(self.widths, dim=1)
        self.log = td3.Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))
        self.first, self.last = torch.zeros(2, steps, dtype=torch.long, device=device)
        self.starts = [0]

    def mark_episodes(self, starts: list[int]) -> None:
        for start, stop in pairwise([*starts, self.added]):
            self.first[start:stop], self.last[start:stop] = start, stop - 1

    def end_episode(self) -> None:
        if self.starts[-1] < self.added:
            self.starts = [*self.starts, self.added]  # A new list: the run may hold the old one, for a last save.

    def history(self, obs: np.ndarray, length: int) -> Tensor:
        """The newest observations of this episode, ending with `obs`; at its start the first one repeats."""
        earlier = self.log.obs[max(self.starts[-1], self.added - length + 1) : self.added]
        known = torch.cat([earlier, torch.from_numpy(obs).to(earlier.device)[None]])
        return known[torch.arange(len(known) - length, len(known)).clamp(min=0)]


def _script_of(agent: Any) -> Any:
    return sys.modules[type(agent).__module__]


def _chunked(script: ModuleType) -> bool:
    """Whether its batches are windows of a log, as in dql.py, and not single rows."""
    return hasattr(script, "windows")


@torch.no_grad()
def explore(agent: Any, experience: Experience, obs: np.ndarray, floor: float | None) -> list[list[float]]:
    """The next actions to carry out: a draw from IQL's Gaussian, or a chunk from DQL's sampler."""
    shape = getattr(agent.policy, "obs_shape", obs.shape)
    history = experience.history(obs, math.prod(shape[:-1])).reshape(1, *shape)
    default = 0.1 if hasattr(agent.policy, "draw_noise") else 0.0
    agent.policy.eval()
    action = agent.sample(history, default if floor is None else floor)
    agent.policy.train()
    return action.reshape(-1, agent.spaces.act_dim).tolist()


def mixed_batch(agent: Any, sources: list[tuple[Any, Tensor, Tensor, int, int]]) -> Any:
    """One batch from several logs, each given as (log, first, last, filled rows, rows to draw)."""
    script, parts = _script_of(agent), []
    for log, first, last, filled, count in sources:
        rows = torch.randint(filled, (count,), device=first.device)
        if _chunked(script):
            parts.append(script.windows(log, first, last, rows, agent.args))
        else:
            parts.append(log._make(column.index_select(0, rows) for column in log))
    return parts[0]._make(torch.cat(columns) for columns in zip(*parts, strict=True))


def _groups(agent: Any) -> Iterator[dict[str, Any]]:
    """Each set of parameters with a learning rate, of the scripts' Adam and of torch.optim alike, in torch's form."""
    adam = _script_of(agent).Adam
    for module in agent.modules():
        if isinstance(module, adam):
            yield {"params": module.weights, "lr": module.lr}
        for value in vars(module).values():
            for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
                yield from each.param_groups if isinstance(each, torch.optim.Optimizer) else ()


class _Rate(NamedTuple):
    group: dict[str, Any]
    value: float
    of_policy: set[bool]  # Whether each of the group's parameters is the policy's.


def _rates(agent: Any, args: Any, lr: float | None = None) -> list[_Rate]:
    """The rates with which such an agent starts out, unless one is given for all."""
    with own_randomness(0):
        fresh = type(agent)(args, agent.spaces)
    policy = {id(weight) for weight in agent.policy.parameters()}
    return [
        _Rate(group, lr or float(new.get("initial_lr", new["lr"])), {id(each) in policy for each in group["params"]})
        for group, new in zip(_groups(agent), _groups(fresh), strict=True)
    ]


def set_learning_rates(agent: Any, args: Any, warming_up: bool, rates: Sequence[_Rate] | None = None) -> None:
    for group, value, of_policy in rates or _rates(agent, args):
        value = 0.0 if warming_up and True in of_policy else value
        group["lr"] = group["lr"].fill_(value) if isinstance(group["lr"], Tensor) else value


def _check_script(script: ModuleType, agent: Any, file: Path, settings: dict[str, Any]) -> None:
    """The probes vouch for the networks, and say nothing about the update."""
    name, offline = rebuild.file_name(script), hasattr(script, "load_data") and not agent.spaces.discrete
    require(offline, f"{file} is from a run of {script.ALGORITHM}; give one of iql.py or dql.py, or of a copy.")
    require(hasattr(script, "_tidily"), f"{name} is of an older PlainRL; paste today's part below its divider.")
    needs = "update(batch) and sample(obs, min_std)"
    require(hasattr(agent, "update") and hasattr(agent, "sample"), f"give the Agent of {name} the methods {needs}.")
    same = "script_checksum" not in settings or rebuild.same_algorithm(script, file, settings)
    if script not in rebuild.IMPORTED:
        problem = f"{file} was trained by another version of {name}, whose update may differ"
        require(same, f"{problem}; {rebuild.advice(file, settings)}, or choose today's by --script {script.__file__}")
        return
    if not same:
        warn(f"{name} is not the script that trained {file}; the run goes on with its update.")
    loops = [rebuild.algorithm_parts(each._SOURCE).get("train") for each in (script, dql if _chunked(script) else iql)]
    if loops[0] != loops[1]:
        warn(f"fine-tuning has a loop of its own: it calls the Agent of {name}, and leaves out its changes to train().")


def open_source(args: Args) -> tuple[ModuleType, Any, dict[str, Any], Any]:
    """The offline run's script, agent and checkpoint, and the new run's settings: the script's, with ours on top."""
    path, checkpoint = _open_checkpoint(args.run)
    script, agent = load_agent(checkpoint, args.script, path)
    old = {"env_kwargs": {}} | checkpoint["settings"]
    _check_script(script, agent, path, old)
    ours = {name: value for name, value in asdict(args).items() if value is not None and name != "script"}
    ours |= {"run": str(path.resolve()), "run_dir": args.run_dir, "exploration_std": args.exploration_std}
    ours["env_kwargs"] = _choose_env_kwargs(args.env_kwargs, args.env_id or old["env_id"], [old])
    own = {each.name for each in fields(agent.args)}
    ours |= {name: None for name in ("actor_lr", "critic_lr") if args.lr and name in own}
    for name in "seed", "env_id", "env_kwargs":  # These shaped the offline data, and are needed to load the same again.
        ours[f"data_{name}"] = old.get(f"data_{name}", old[name])
    evaluated = any("eval_return" in row for row in json.loads(checkpoint["log"]))
    dataset = ours.get("dataset", old["dataset"])
    if evaluated and not old["env_id"] and (not dataset or Path(dataset).is_file()):  # It was given as env=.
        require(args.env_id, f"{args.run} got its environment as env=; name it with --env-id module:Name-v0.")
        ours["data_env_id"] = args.env_id

    defaults = {"single_env": False, "data_env_kwargs": {}}  # What a run that is older than a setting went by.
    extra = [(name, Any, field(default_factory=partial(defaults.get, name))) for name in ours if name not in own]
    settings = make_dataclass("Settings", extra, bases=(script.Args,))(**asdict(agent.args) | ours)
    return script, agent, checkpoint, script.start_torch(settings)


def _offline_data(script: Any, agent: Any, source: dict[str, Any], settings: Any) -> tuple[Any, Any]:
    """The offline run's dataset and environment, made as it made them."""
    collected = settings.data_env_id and source["facts"]["transitions"] == 100_000  # The random steps of a demo.
    remedy = "save the same arrays with numpy.savez, and give that file with --dataset"
    require(settings.dataset or collected, f"{settings.run} got its data as data=; {remedy}.")
    given = {name: getattr(settings, f"data_{name}") for name in ("seed", "env_id", "env_kwargs")}
    try:
        data, env = script.load_data(replace(agent.args, dataset=settings.dataset, **given))
    except script.UsageError as error:
        raise UsageError(f"{error} If the offline run's data has moved, give it with --dataset.") from error
    same_data = data.facts()["data_checksum"] == source["facts"]["data_checksum"]
    require(same_data, f"this is not the data that {settings.run} was trained on; give that with --dataset.")
    problem = "the offline data has no rewards, and the critics would take them to be 0 beside the environment's"
    require(not data.about.get("no_rewards"), f"{problem}; convert it with --reward-from, and train on that.")
    return data, env


def _environments(script: Any, agent: Any, settings: Any, offline_env: Any) -> tuple[td3.ResumableEnv, Any]:
    """One to train in and one to evaluate in, which with --single-env are the same."""
    require(settings.env_id or offline_env, f"{settings.run} has no environment; give one with --env-id.")
    env_id, eval_env = settings.env_id or offline_env.env.spec, offline_env
    if (settings.env_id, settings.env_kwargs) != (settings.data_env_id, settings.data_env_kwargs):
        if offline_env:
            offline_env.close()
        eval_env = script.make_env(env_id, **settings.env_kwargs)
        if offline_env and not settings.data_env_id:
            recorded.warn_of_other_options(eval_env.env.spec, offline_env.env.spec, settings.env_kwargs)
    shapes = [(spaces.obs_dim, spaces.act_dim) for spaces in (agent.spaces, eval_env.spaces)]
    require(shapes[0] == shapes[1], "the policy has {} observations and actions, and --env-id {}.".format(*shapes))
    policy, theirs = SavedPolicy("the policy", Path(settings.run), agent.policy, {}, agent.spaces), eval_env.spaces
    check_fit(policy, theirs.obs_parts, theirs.act_dim, settings.env_id or "the environment", "check --env-id")
    ours, allowed = (np.array([spaces.low, spaces.high]) for spaces in (agent.spaces, eval_env.spaces))
    problem = f"the policy's action bounds exceed {allowed.tolist()}"
    require(np.allclose(ours.clip(*allowed), ours), f"{problem}; train it with this --env-id, or its bounds.")
    env = td3.ResumableEnv(
        eval_env if settings.single_env else script.make_env(env_id, **settings.env_kwargs), settings.seed
    )
    return env, dql.ChunkedEnv(eval_env, getattr(agent.policy, "obs_shape", (agent.spaces.obs_dim,)))


@_tidily
def finetune(args: Args) -> dict[str, Any]:
    """Train, write the new run folder and return its summary."""
    check_range(args, "[0, inf)", "critic_warmup", "exploration_std")
    check_range(args, "(0, 1e18)", "steps")
    check_range(args, "(0, 10000]", "updates_per_step")
    check_range(args, "(0, inf)", "lr")
    check_range(args, "(0, 1]", "online_share")
    script, agent, source, settings = open_source(at_home(args, "dataset"))
    return script._tidily(_train)(settings, script, agent, source, args.lr)  # It closes the script's environments.


def _train(args: Any, script: Any, agent: Any, source: dict[str, Any], lr: float | None) -> dict[str, Any]:
    new = Experience(args.steps, agent.spaces, args.device)
    data, offline_env = _offline_data(script, agent, source, args)
    env, eval_env = _environments(script, agent, args, offline_env)

    # Old and new rewards share one scale, or the critics would learn to tell the two apart.
    scale, shift = source["facts"].get("reward_multiplier", 1.0), getattr(args, "reward_shift", 0.0)
    online_rows = math.ceil(args.online_share * args.batch_size)
    log = script.to_device(data, args.device, scale, shift)
    offline = log, *dql.episode_rows(data, args.device), len(data.obs), args.batch_size - online_rows
    agent.args.device = args.device
    agent.to(args.device).train()
    joint = any(len(rate.of_policy) > 1 for rate in _rates(agent, args))
    problem = "one optimiser trains both the policy and the critics, so the policy cannot wait for them"
    require(not (joint and args.critic_warmup), f"{problem}; give --critic-warmup 0.")

    def judge() -> None:
        run.log(evaluate(snapshot(agent.policy), eval_env, args.eval_episodes, data.reference_returns))

    update, compiled = script.compile_update(agent.update, args)
    with script.Run(args, agent, source["facts"] | {"compiled": compiled}, judge) as run:
        if not run.checkpoint:  # Step 0 is the offline policy, on the episodes that will judge the later ones.
            run.started, run.lap = time.time(), (0, time.time())
            judge()
            say(f"The return to beat, that of the offline policy: {run.best_return:.2f}")
        (obs,) = td3._attach(run, [env], new)
        new.starts, plan = run.checkpoint.get("starts", [0]), run.checkpoint.get("plan", [])
        new.mark_episodes(new.starts)
        if not env.actions:  # A fresh episode, also when the old one did not replay.
            new.end_episode()
            plan = []
        env_states, rates = run._env_states, None
        run._env_states = lambda: env_states() | {"starts": new.starts, "plan": plan}

        for step in run.steps():
            if rates is None:  # Only now has the run restored torch's optimisers, which replaces their groups.
                rates = _rates(agent, args, lr)
                for name in source["loose"]:  # What the offline run changed is no default, and must be saved again.
                    run._loose.start.pop(name, None)
            action, *plan = plan or explore(agent, new, obs, args.exploration_std)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            new_obs = env.reset()[0] if terminated or truncated else next_obs
            new.add(obs, np.array(action), reward * scale + shift, next_obs, terminated)
            new.mark_episodes(new.starts[-1:])
            obs = new_obs
            if terminated or truncated:
                new.end_episode()
                plan = []

            for _ in range(int(step * args.updates_per_step) - int((step - 1) * args.updates_per_step)):
                set_learning_rates(agent, args, step <= args.critic_warmup, rates)
                run.metrics = update(mixed_batch(agent, [offline, (new.log, new.first, new.last, step, online_rows)]))

            if run.due(args.log_freq) or run.due(args.eval_freq):
                run.log(run.metrics | td3.episode_means(env.pop_episodes()))
                if hasattr(script, "warn_if_diverged") and "q_mean" in run.metrics:
                    rewards = torch.cat([log.reward, new.log.reward[:step]])
                    script.warn_if_diverged(float(run.metrics["q_mean"]), rewards, args.gamma)
            if run.due(args.eval_freq):
                run.evaluate()
            if run.should_save():
                run.save()

        return run.finish(new.history(obs, math.prod(eval_env.obs_shape[:-1])).reshape(1, *eval_env.obs_shape))


def main() -> None:
    with exit_codes():
        finetune(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
