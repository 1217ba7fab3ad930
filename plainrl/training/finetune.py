"""Go on training an IQL or DQL run online, on a mix of its dataset and new experience.

    plainrl finetune runs/iql_robot --steps 20000

The result is a new run folder; the offline run is left as it is.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import tyro

from plainrl import scripts
from plainrl.errors import UsageError, check_range, require, say, warn_once
from plainrl.files import at_home
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.rebuild import Opened, open_agent
from plainrl.runs.threads import use_threads
from plainrl.training import offline
from plainrl.training.experience import Experience, set_aside_damaged
from plainrl.training.rates import Rates
from plainrl.training.sources import check_env, check_script, load_offline, new_settings
from plainrl.training.starting import started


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
    threads: int = 1  # CPU threads; more pay only on cores that nothing else uses.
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
    env_kwargs: dict[str, Any] | None = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.
    single_env: bool = False  # Make one environment and evaluate on it between episodes, as a real machine needs.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.


def finetune(args: Args) -> dict[str, Any]:
    """Train, write the new run folder and return its summary."""
    check_range(args, "[0, inf)", "critic_warmup", "exploration_std")
    check_range(args, "(0, 1e18)", "steps")
    check_range(args, "(0, 10000]", "updates_per_step")
    check_range(args, "(0, inf)", "lr")
    check_range(args, "(0, 1]", "online_share")
    use_threads(args)
    source = open_agent(args.run, args.script)
    check_script(source)
    settings = new_settings(at_home(args, "dataset", "run_dir"), source)
    with scripts.own_errors(), own_randomness(args.seed), ExitStack() as stack:
        settings = source.script.set_up(stack.enter_context(started(source.script, settings)))
        return train(stack, source, settings, args.lr)


@torch.no_grad()
def explore(agent: Any, experience: Experience, obs: np.ndarray, floor: float | None) -> list[list[float]]:
    """The next actions to carry out: a draw from IQL's Gaussian, or a chunk from DQL's sampler."""
    shape = getattr(agent.policy, "obs_shape", obs.shape)
    history = experience.history(obs, math.prod(shape[:-1])).reshape(1, *shape)
    default = 0.1 if hasattr(agent.policy, "draw_noise") else 0.0
    agent.policy.eval()
    action = agent.sample(history, default if floor is None else floor)
    agent.policy.train()
    return action.reshape(-1, len(agent.spaces.low)).tolist()


def second_env(stack: ExitStack, script: ModuleType, first: offline.Opened, args: Any) -> Any:
    try:
        return script.make_env(args, offline.Opened(stack, first.maker.env_id, asdict(args)).lend())
    except UsageError as error:
        raise UsageError(f"{error} If it opens only once, add --single-env.") from error


def train(stack: ExitStack, source: Opened, args: Any, lr: float | None) -> dict[str, Any]:
    script, agent, device, td3 = source.script, source.agent, args.device, scripts.load("td3")
    new = Experience(args.steps, agent.spaces.obs_dim, len(agent.spaces.low), device, Path(args.run_dir or ""))
    old, facts, opened = load_offline(stack, source, args)
    check_env(source, opened)
    eval_env = script.make_env(args, opened.lend())
    env = td3.ResumableEnv(eval_env if args.single_env else second_env(stack, script, opened, args), args)

    # Old and new rewards share one scale, or the critics would learn to tell the two apart.
    scale, shift = source.checkpoint["facts"].get("reward_multiplier", 1.0), args.reward_shift or 0.0
    old = old._replace(reward=(old.reward.double() * scale + shift).float())
    old, online = old._make(column.to(device) for column in old), script.Log(*new.columns)
    online_rows = math.ceil(args.online_share * args.batch_size)

    def mixed_batch() -> Any:
        draws = (old, len(old.obs), args.batch_size - online_rows), (online, new.added, online_rows)
        parts = [script.batches(log, torch.randint(rows, (count,), device=device), args) for log, rows, count in draws]
        return parts[0]._make(map(torch.cat, zip(*parts, strict=True)))

    agent.args.device = device
    agent.to(device).train()
    for name, state in source.checkpoint.get("parts", {}).items():  # An edited copy's torch.optim optimisers.
        if hasattr(vars(agent).get(name), "load_state_dict"):
            vars(agent)[name].load_state_dict(state)
    rates = Rates(script, agent, args, lr)
    problem = "one optimiser trains both the policy and the critics, so the policy cannot wait for them"
    require(not (rates.joint and args.critic_warmup), f"{problem}; give --critic-warmup 0.")
    update = script.compiled(agent.update, args)
    delay = getattr(args, "policy_frequency", 0) if "update_actor" in inspect.signature(agent.update).parameters else 0

    if args.resume:
        set_aside_damaged(new.folder)
    facts |= {"reward_multiplier": scale}
    with script.Run(args, agent, eval_env, facts, env=env, episodes=new.episodes, buffer=new) as run:
        new.folder, owed = run.folder, False  # Whether an evaluation is.
        if run.step == 0:  # The offline policy, on the episodes that will judge the later ones.
            run.evaluate()
            say(f"The return to beat, that of the offline policy: {run.best():.2f}")
        rates.set(policy_waits=run.step < args.critic_warmup)
        for step in run.steps():
            with run.saving_on_failure(step - 1):
                if env.ended:
                    new.episodes.begin(new.added)
                obs = env.observe()
                plan = new.episodes.plan = new.episodes.plan or explore(agent, new, obs, args.exploration_std)
                next_obs, reward, terminated, _, _ = env.step(np.array(plan[0]))
            new.add(obs, np.array(plan.pop(0)), reward * scale + shift, next_obs, terminated)

            if step == args.critic_warmup + 1:
                rates.set(policy_waits=False)
            for done in range(int((step - 1) * args.updates_per_step), int(step * args.updates_per_step)):
                batch = mixed_batch()
                run.metrics |= update(batch, (done + 1) % delay == 0) if delay else update(batch)

            if run.due(args.log_freq, args.eval_freq):
                run.log(run.metrics | td3.episode_means(env.pop_episodes()))
                largest = max(old.reward.abs().max(), online.reward[:step].abs().max())
                if abs(run.metrics.get("q_mean", 0)) * (1 - args.gamma) > 1.1 * largest + 1:
                    warn_once("the critic has diverged, beyond what the rewards allow. Lower --lr.")
            owed |= run.due(args.eval_freq)
            if owed and (env.ended or not args.single_env):  # A single environment first ends its episode.
                run.evaluate()
                owed = False
        return run.finish()


def main(words: Sequence[str]) -> None:
    finetune(parse_args(Args, __doc__, words))
