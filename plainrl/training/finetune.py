"""Go on training an IQL or DQL run online, on a mix of its dataset and new experience.

    plainrl finetune runs/iql_robot --steps 20000 --run-dir runs/online
    plainrl finetune --resume --run-dir runs/online

The result is a new run folder; the offline run is left as it is.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

from plainrl import scripts
from plainrl.errors import UsageError, check_range, require, say, warn_once
from plainrl.files import at_home
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.rebuild import Opened, open_agent
from plainrl.runs.stored import checkpoints, saved_settings
from plainrl.runs.threads import use_threads
from plainrl.training import offline, resuming
from plainrl.training.experience import Experience, set_aside_damaged
from plainrl.training.launch import showing_how_to_resume, with_score
from plainrl.training.libraries import chosen_libraries
from plainrl.training.offline_run import check_env, check_script, load_offline, new_settings
from plainrl.training.playing import Player
from plainrl.training.rates import Rates


@dataclass
class Args:
    run: tyro.conf.Positional[str] = ""  # A run folder of iql.py or dql.py, or a checkpoint. --resume needs none.
    steps: int = 20_000  # Environment steps.
    critic_warmup: int = 1_000  # Steps during which the critics learn and the policy stays as it is.
    updates_per_step: float = 1.0  # The update-to-data ratio; 0.25 is one update on every fourth step.
    online_share: float = 0.5  # Share of each batch that is new experience.
    exploration_std: float | None = None  # The least noise while exploring; by default 0.1 for DQL, and 0 for IQL.
    lr: float | None = None  # A constant learning rate for all networks; by default the offline run's initial rates.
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
    save_freq: int = 5_000  # Steps between checkpoints; 0 saves only the last.
    eval_freq: int = 5_000  # Steps between evaluations; 0 evaluates only the last.
    eval_episodes: int = 20  # Episodes per evaluation.
    keep_checkpoints: int = 0  # How many of the newest checkpoints to keep; 0 keeps all.
    env_kwargs: dict[str, Any] | None = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.
    single_env: bool = False  # Make one environment and evaluate on it between episodes, as a real machine needs.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.


def finetune(args: Args) -> dict[str, Any]:
    """Train, write the new run folder and return its summary."""
    check_range(args, "[0, inf)", "critic_warmup", "exploration_std")
    check_range(args, "(0, 1e12]", "steps")
    check_range(args, "(0, 10000]", "updates_per_step")
    check_range(args, "(0, inf)", "lr")
    check_range(args, "(0, 1]", "online_share")
    use_threads(args)
    args = at_home(args, "dataset", "run_dir")
    if args.resume and args.run_dir:
        resuming.check_format(Path(args.run_dir))
        set_aside_damaged(Path(args.run_dir))
    source = open_agent(args.run or own_source(args), args.script)
    check_script(source)
    with scripts.own_errors(source.script), own_randomness(args.seed), ExitStack() as stack:
        settings = new_settings(args, source)
        if args.resume and not args.run_dir:
            return finetune(replace(args, run_dir=resuming.find_run(source.script, settings)))
        settings = source.script.set_up(stack.enter_context(chosen_libraries(source.script, settings)))
        return with_score(train(stack, source, settings, args.lr))


def own_source(args: Args) -> str:
    """A run that has saved has all its settings itself. One that has not starts from its offline run again."""
    require(args.resume and args.run_dir, "name the offline run, or give --resume and the --run-dir to go on with.")
    folder = Path(str(args.run_dir))
    settings = saved_settings(folder)
    require("run" in settings, f"{folder} holds no run of plainrl finetune; check --run-dir.")
    return str(folder) if checkpoints(folder) else settings["run"]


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


def training_env(stack: ExitStack, script: ModuleType, first: offline.Opened, args: Any) -> gym.Env:
    try:
        return script.open_env(args, offline.Opened(stack, first.maker.env_id, script, args).lend)
    except UsageError as error:
        raise UsageError(f"{error} If it opens only once, add --single-env.") from error


def on_device(source: Opened, device: str) -> Any:
    """The agent, ready to learn there."""
    agent = source.agent
    agent.args.device = device
    agent.to(device).train()
    for name, state in source.checkpoint["parts"].items():  # An edited copy's optimisers of torch.optim.
        if hasattr(vars(agent).get(name), "load_state_dict"):
            vars(agent)[name].load_state_dict(state)
    return agent


def train(stack: ExitStack, source: Opened, args: Any, lr: float | None) -> dict[str, Any]:
    script = source.script
    device = args.device
    spaces = source.agent.spaces
    new = Experience(args.steps, spaces.obs_dim, len(spaces.low), device, Path(args.run_dir or ""))
    old, notes, opened = load_offline(stack, source, args)
    check_env(source, opened)
    eval_env = script.open_env(args, opened.lend)
    env = eval_env if args.single_env else training_env(stack, script, opened, args)
    player = Player(env, args.seed, args.single_env)

    # Old and new rewards share one scale, or the critics would learn to tell the two apart.
    scale = notes["reward_multiplier"]
    shift = args.reward_shift or 0.0
    old = old._replace(reward=(old.reward.double() * scale + shift).float())
    old = old._make(column.to(device) for column in old)
    online = script.Log(*new.columns)
    online_rows = math.ceil(args.online_share * args.batch_size)

    def mixed_batch() -> Any:
        logged = script.batches(old, torch.randint(len(old.obs), (args.batch_size - online_rows,), device=device), args)
        played = script.batches(online, torch.randint(new.added, (online_rows,), device=device), args)
        return logged._make(map(torch.cat, zip(logged, played, strict=True)))

    agent = on_device(source, device)
    rates = Rates(script, agent, args, lr)
    problem = "one optimiser trains both the policy and the critics, so the policy cannot wait for them"
    require(not (rates.joint and args.critic_warmup), f"{problem}; give --critic-warmup 0.")
    has_delay = "update_actor" in inspect.signature(agent.update).parameters
    delay = getattr(args, "policy_frequency", 0) if has_delay else 0

    with script.Run(args, agent, eval_env, notes, env=player, episodes=new.episodes, buffer=new) as run:
        new.folder = run.folder
        update = script.compiled(agent.update, run)
        metrics = {}
        is_evaluation_due = False
        if run.step == 0:  # The offline policy, on the episodes that will judge the later ones.
            run.evaluate(0)
            say(f"The return to beat, that of the offline policy: {run.best_return():.2f}")
        rates.set(policy_waits=run.step < args.critic_warmup)
        for step in run.steps():
            with run.saving_on_failure(step - 1):
                if player.ended:
                    new.episodes.begin(new.added)
                obs = player.observe()
                if not new.episodes.plan:
                    new.episodes.plan = explore(agent, new, obs, args.exploration_std)
                next_obs, reward, terminated = player.step(new.episodes.plan[0])
            action = np.array(new.episodes.plan.pop(0))
            new.add(obs, action, reward * scale + shift, next_obs, terminated)

            if step == args.critic_warmup + 1:
                rates.set(policy_waits=False)
            for done in range(int((step - 1) * args.updates_per_step), int(step * args.updates_per_step)):
                batch = mixed_batch()
                metrics = update(batch, (done + 1) % delay == 0) if delay else update(batch)

            if run.due(args.log_freq, args.eval_freq):
                run.log(step, metrics | player.pop_means())
                largest = max(old.reward.abs().max(), online.reward[:step].abs().max())
                if abs(run.rows[step].get("q_mean", 0)) * (1 - args.gamma) > 1.1 * largest + 1:
                    warn_once("the critic has diverged, beyond what the rewards allow. Lower --lr.")
            is_evaluation_due |= run.due(args.eval_freq)
            if is_evaluation_due and (player.ended or not args.single_env):  # A single one first ends its episode.
                run.evaluate(step)
                is_evaluation_due = False
            if run.due(args.save_freq):
                run.save(step)
        return run.finish()


def main(words: Sequence[str]) -> None:
    args = parse_args(Args, __doc__, words)
    if args.resume and args.run_dir:  # The run's own settings are the defaults.
        saved = resuming.flags_of_run(Path(args.run_dir), args, but=("run", "script", "lr"))
        args = parse_args(Args, __doc__, [*saved, *words])
    with showing_how_to_resume("finetune", *(["--script", str(args.script)] if args.script else [])):
        finetune(args)
