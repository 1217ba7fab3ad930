"""What fine-tuning takes over from an offline run: its script, its settings, its data and its environment."""

import ast
import json
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from plainrl import scripts
from plainrl.envs.recorded import warn_of_other_options
from plainrl.errors import UsageError, require, say, warn
from plainrl.runs.agents import only_cloned
from plainrl.runs.fitting import check_fit, choose_env_kwargs
from plainrl.runs.memory import state_size, stray_memory
from plainrl.runs.policies import SavedPolicy, snapshot
from plainrl.runs.rebuild import Opened, advice, trained_by
from plainrl.runs.stored import checkpoints
from plainrl.training import offline
from plainrl.training.arguments import extended
from plainrl.training.starting import saved_settings

DATA_SETTINGS = "seed", "env_id", "env_kwargs"  # These shaped the offline data, and are needed to load it again.


def loop_of(file: Path) -> list[str]:
    return [ast.dump(node) for node in ast.parse(file.read_bytes()).body if getattr(node, "name", "") == "train"]


def check_script(source: Opened) -> None:
    """A run's recorded outputs vouch for the networks, and say nothing about the update."""
    file, script, agent, settings = source.file, source.script, source.agent, source.checkpoint["settings"]
    name, is_offline = scripts.label(script), hasattr(script, "load_data") and not agent.spaces.discrete
    require(is_offline, f"{file} is from a run of {script.ALGORITHM}; give one of iql.py or dql.py, or of a copy.")
    require(hasattr(script, "probe"), f"{name} is of an older PlainRL; make its edits in a copy of today's script.")
    remembers = state_size(agent.policy) or stray_memory(snapshot(agent.policy), agent.spaces.obs_dim)
    require(not remembers, f"{file} has a memory, which fine-tuning cannot follow; give a run of a policy without one.")
    needs = "update(batch) and sample(obs, min_std)"
    require(hasattr(agent, "update") and hasattr(agent, "sample"), f"give the Agent of {name} the methods {needs}.")
    problem = f"{file} only cloned its data and has no critics, so it could only go on to copy itself"
    require(not only_cloned(source.checkpoint), f"{problem}; train it on rewards, without the flags for cloning.")
    if not scripts.is_named(script):
        problem = f"{file} was trained by another version of {name}, whose update may differ"
        remedy = f"{advice(file, settings)}, or choose today's by --script {script.__file__}"
        return require(trained_by(script, settings), f"{problem}; {remedy}")
    if not trained_by(script, settings):
        warn(f"{name} is not the script that trained {file}; the run goes on with its update.")
    if loop_of(Path(name)) not in [loop_of(scripts.path(stock)) for stock in ("iql", "dql")]:
        warn(f"fine-tuning has a loop of its own: it calls the Agent of {name}, and leaves out its changes to train().")


def origin(args: Any, source: Opened) -> str:
    """The checkpoint that the run began from, which may since have moved, or been followed by newer ones.

    A resumed run has weights of its own, and needs only the same settings and data, which are checked apart.
    """
    given, folder = str(source.file.resolve()), Path(args.run_dir or "")
    first = args.resume and args.run_dir and checkpoints(folder) and saved_settings(folder).get("run")
    if first and first != given:
        say(f"{folder} began from {first}. It keeps its weights, and takes only settings and data from {args.run}.")
    return first or given


def new_settings(args: Any, source: Opened) -> Any:
    """The offline run's Args, with those of fine-tuning on top."""
    old = source.checkpoint["settings"]
    ours = {name: value for name, value in asdict(args).items() if value is not None and name != "script"}
    ours |= {"run": origin(args, source), "run_dir": args.run_dir, "exploration_std": args.exploration_std}
    ours["env_kwargs"] = choose_env_kwargs(args.env_kwargs, args.env_id or old["env_id"], [old])
    ours |= {name: None for name in ("actor_lr", "critic_lr") if args.lr and hasattr(source.agent.args, name)}
    ours |= {f"data_{name}": old.get(f"data_{name}", old[name]) for name in DATA_SETTINGS}
    evaluated = any("eval_return" in row for row in json.loads(source.checkpoint["log"]))
    dataset = ours.get("dataset", old["dataset"])
    if evaluated and not old["env_id"] and (not dataset or Path(dataset).is_file()):  # It was given as env=.
        require(args.env_id, f"{args.run} got its environment as env=; name it with --env-id module:Name-v0.")
        ours["data_env_id"] = args.env_id
    return extended(source.agent.args, ours)


def offline_settings(args: Any) -> Any:
    return replace(args, **{name: getattr(args, f"data_{name}") for name in DATA_SETTINGS})


def offline_log(source: Opened, args: Any, env: offline.Opened | None) -> tuple[Any, dict[str, Any]]:
    """The offline run's Log and its facts. The wide loader may have read it, or the script by itself."""
    script, then, saved = source.script, offline_settings(args), source.checkpoint
    collected = then.env_id and saved["facts"]["transitions"] == 100_000  # The random steps of a demonstration.
    remedy = "save the same arrays with numpy.savez, and give that file with --dataset"
    require(then.dataset or collected, f"{args.run} got its data as data=; {remedy}.")

    def read(settings: Any, data: Any, make: offline.Factory | None) -> tuple[Any, dict[str, Any]]:
        with scripts.own_errors():
            log, _, _, facts, _ = script.load_data(settings, data, make)
        checksum = saved["settings"].get("data_checksum") or facts["data_checksum"]  # An upgrade may have dropped it.
        same = (facts["data_checksum"], facts["transitions"]) == (checksum, saved["facts"]["transitions"])
        require(same, f"this is not the data that {args.run} was trained on.")
        return log, facts

    if not then.dataset:
        return read(then, None, env.lend() if env else None)
    try:
        data = offline.load(then.dataset, asdict(then) | {"resume": True}, env)  # The run has settled any doubts.
        return read(replace(then, env_id=None), data, None)
    except UsageError as error:
        with suppress(UsageError):
            return read(then, None, env.lend() if env else None)
        raise UsageError(f"{error} If the offline run's data has moved, give it with --dataset.") from error


def load_offline(stack: ExitStack, source: Opened, args: Any) -> tuple[Any, dict[str, Any], offline.Opened]:
    """The Log, its facts, and the environment to go on in, which is the offline run's unless the flags say another."""
    with ExitStack() as offline_stack:
        before = offline.evaluation_env(offline_stack, asdict(offline_settings(args)))
        log, facts = offline_log(source, args, before)
        problem = "the offline data has no rewards, and the critics would take them to be 0 beside the environment's"
        require(not facts["about"].get("no_rewards"), f"{problem}; convert it with --reward-from, and train on that.")
        if before and (args.env_id, args.env_kwargs) == (args.data_env_id, args.data_env_kwargs):
            stack.enter_context(offline_stack.pop_all())
            return log, facts, before
    env_id = args.env_id or (before and before.maker.env_id)
    require(env_id, f"{args.run} has no environment; give one with --env-id.")
    env = offline.Opened(stack, env_id, asdict(args))
    if before and not args.data_env_id:
        warn_of_other_options(env.flat.env.spec, before.flat.env.spec, args.env_kwargs)
    facts["about"].pop("reference_returns", None)  # They were those of the dataset's own environment.
    return log, facts, env


def check_env(source: Opened, env: offline.Opened) -> None:
    ours, theirs, name = source.agent.spaces, env.flat.spaces, env.maker.name
    policy = SavedPolicy("the policy", source.file, source.agent.policy, {}, ours)
    check_fit(policy, theirs.obs_parts, theirs.act_dim, name, "check --env-id")
    require(not theirs.discrete, f"the policy gives continuous actions and {name} takes discrete ones; check --env-id.")
    bounds, allowed = (np.array([spaces.low, spaces.high]) for spaces in (ours, theirs))
    problem = f"the policy's action bounds exceed {allowed.tolist()}"
    require(np.allclose(bounds.clip(*allowed), bounds), f"{problem}; train it with this --env-id, or its bounds.")
