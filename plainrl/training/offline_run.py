"""What fine-tuning takes over from an offline run: its script, its settings, its data and its environment."""

import ast
import json
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from plainrl import scripts
from plainrl.data.dataset import named_arrays
from plainrl.envs.imports import check_import
from plainrl.envs.recorded import warn_of_other_options
from plainrl.errors import UsageError, require, say, warn
from plainrl.runs.agents import only_cloned
from plainrl.runs.environments import check_fit, choose_env_kwargs
from plainrl.runs.memory import state_size, stray_memory
from plainrl.runs.policies import SavedPolicy, snapshot, spaces_of
from plainrl.runs.rebuild import Opened
from plainrl.runs.stored import FORMAT_VERSION, checkpoints, run_folder, saved_settings
from plainrl.training import offline
from plainrl.training.arguments import extended

DATA_SETTINGS = "seed", "env_id", "env_kwargs"  # These shaped the offline data, and are needed to load it again.
RATES = "lr", "actor_lr", "critic_lr"


def loop_of(file: Path) -> list[str]:
    return [ast.dump(node) for node in ast.parse(file.read_bytes()).body if getattr(node, "name", "") == "train"]


def check_script(source: Opened) -> None:
    file, script, agent, saved = source
    name = scripts.label(script)
    is_offline = "dataset" in saved["settings"] and not spaces_of(saved).discrete
    require(is_offline, f"{file} is from a run of {script.ALGORITHM}; give one of iql.py or dql.py, or of a copy.")
    remedy = "make its edits in a copy of today's script, and give that to plainrl upgrade as --script"
    require(script.FORMAT_VERSION == FORMAT_VERSION, f"{name} is of an earlier release; {remedy}.")
    remembers = state_size(agent.policy) or stray_memory(snapshot(agent.policy), agent.spaces.obs_dim)
    require(not remembers, f"{file} has a memory, which fine-tuning cannot follow; give a run of a policy without one.")
    needs = "update(batch) and sample(obs, min_std)"
    require(hasattr(agent, "update") and hasattr(agent, "sample"), f"give the Agent of {name} the methods {needs}.")
    problem = f"{file} only cloned its data and has no critics, so it could only go on to copy itself"
    require(not only_cloned(saved), f"{problem}; train it on rewards, without the flags for cloning.")
    if scripts.is_named(script) and loop_of(Path(name)) not in map(loop_of, map(scripts.path, scripts.STOCK)):
        warn(f"fine-tuning has a loop of its own: it calls the Agent of {name}, and leaves out its changes to train().")


def new_settings(args: Any, source: Opened) -> Any:
    """The offline run's Args, with those of fine-tuning on top."""
    old = source.checkpoint["settings"]
    ours = {name: value for name, value in asdict(args).items() if value is not None and name != "script"}
    ours |= {"run": str(source.file.resolve()), "run_dir": args.run_dir, "exploration_std": args.exploration_std}
    rates = [name for name in RATES if hasattr(source.agent.args, name)]
    if args.lr:
        ours |= dict.fromkeys(rates[1:])
    begun = saved_settings(Path(args.run_dir)) if args.resume and args.run_dir else {}
    if "run" in begun and checkpoints(Path(args.run_dir)):  # It has weights of its own, and its source may have moved.
        if args.run and begun["run"] != ours["run"]:
            say(f"{args.run_dir} began from {begun['run']}. It takes only settings and data from {args.run}.")
        ours["run"] = begun["run"]
    if not args.lr:
        ours |= {name: begun[name] for name in rates if name in begun}

    ours["env_kwargs"] = choose_env_kwargs(args.env_kwargs, args.env_id or old["env_id"], [old])
    ours |= {f"data_{name}": old.get(f"data_{name}", old[name]) for name in DATA_SETTINGS}
    if old.get("sorted_members"):
        ours["sorted_members"] = True
    for env_id in {old["env_id"], ours["data_env_id"]} - {args.env_id}:
        check_import(env_id, run_folder(source.file))
    evaluated = any("eval_return" in row for row in json.loads(source.checkpoint["log"]))
    dataset = ours.get("dataset", old["dataset"])
    if evaluated and not old["env_id"] and (not dataset or Path(dataset).is_file()):  # It was given as env=.
        require(args.env_id, f"{source.file} got its environment as env=; name it with --env-id module:Name-v0.")
        ours["data_env_id"] = args.env_id
    return extended(source.agent.args, ours)


def offline_settings(args: Any) -> Any:
    return replace(args, **{name: getattr(args, f"data_{name}") for name in DATA_SETTINGS})


def offline_log(source: Opened, args: Any, env: offline.Opened | None) -> tuple[Any, dict[str, Any]]:
    """The offline run's Log, and the notes for the new run."""
    file, script, _, saved = source
    then = offline_settings(args)
    notes = saved["notes"]
    is_random = env and not then.dataset and notes["transitions"] == 100_000
    remedy = "save the same arrays with numpy.savez, and give that file with --dataset"
    require(then.dataset or is_random, f"{file} got its data as data=; {remedy}.")

    def read(data: Any) -> tuple[Any, dict[str, Any]]:
        with scripts.own_errors(script):
            log = script.read_log(then, data)
        found = script.notes_on(log, data)
        checksum = saved["settings"].get("data_checksum") or found["data_checksum"]  # Earlier formats have another.
        is_same = (found["data_checksum"], found["transitions"]) == (checksum, notes["transitions"])
        require(is_same, f"this is not the data that {file} was trained on.")
        return log, notes | found

    if env and is_random:
        return read(script.random_steps(script.open_env(then, env.lend), then.seed))
    try:
        return read(named_arrays(offline.load(then.dataset, replace(then, resume=True), env, notes)))
    except UsageError as error:
        if "observations" in notes:
            raise UsageError(f"{error} If the offline run's data has moved, give it with --dataset.") from error
    return read(script.open_arrays(then.dataset))  # The script read it by itself, which may give other rows.


def load_offline(stack: ExitStack, source: Opened, args: Any) -> tuple[Any, dict[str, Any], offline.Opened]:
    """The Log, its notes, and the environment to go on in, which is the offline run's unless the flags say another."""
    with ExitStack() as offline_stack:
        before = offline.evaluation_env(offline_stack, source.script, offline_settings(args), run_folder(source.file))
        log, notes = offline_log(source, args, before)
        problem = "the offline data has no rewards, and the critics would take them to be 0 beside the environment's"
        require(not notes.get("no_rewards"), f"{problem}; convert it with --reward-from, and train on that.")
        if before and (args.env_id, args.env_kwargs) == (args.data_env_id, args.data_env_kwargs):
            stack.enter_context(offline_stack.pop_all())
            return log, notes, before
    env_id: Any = args.env_id or (before and before.maker.env_id)
    require(env_id, f"{source.file} has no environment; give one with --env-id.")
    env = offline.Opened(stack, env_id, source.script, args)
    if before and not args.data_env_id:
        warn_of_other_options(env.flat.env.spec, before.flat.env.spec, args.env_kwargs)
    notes.pop("reference_returns", None)  # They were those of the dataset's own environment.
    return log, notes, env


def check_env(source: Opened, env: offline.Opened) -> None:
    ours = spaces_of(source.checkpoint)
    theirs = env.flat.spaces
    name = env.maker.name
    policy = SavedPolicy("the policy", source.file, source.agent.policy, {}, ours)
    check_fit(policy, theirs.obs_parts, theirs.act_dim, name, "check --env-id")
    require(not theirs.discrete, f"the policy gives continuous actions and {name} takes discrete ones; check --env-id.")
    bounds = np.array([ours.low, ours.high])
    allowed = np.array([theirs.low, theirs.high])
    problem = f"the policy's action bounds exceed {allowed.tolist()}"
    require(np.allclose(bounds.clip(*allowed), bounds), f"{problem}; train it with this --env-id, or its bounds.")
