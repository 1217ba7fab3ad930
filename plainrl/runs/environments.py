"""Choose and open an environment that saved policies can act in."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from torch import nn

from plainrl.envs.flat import FlatEnv
from plainrl.envs.imports import check_import
from plainrl.envs.making import Maker, open_env
from plainrl.envs.recorded import check_entry_points, recorded_dataset, recorded_spec, warn_of_other_options
from plainrl.envs.spaces import Part, Spaces
from plainrl.envs.views import seen_by
from plainrl.errors import require, say, warn_once
from plainrl.runs.policies import Columns, SavedPolicy
from plainrl.runs.stored import run_folder

Options = dict[str, Any]


def choose_env(
    given: str | None, options: Options | None, policies: Sequence[SavedPolicy]
) -> tuple[str | EnvSpec, Options]:
    """The given environment, else the policies' own, which for Minari data is the recorded one; and its options."""
    runs = [policy.settings for policy in policies]
    ids = [given] if given else sorted({settings["env_id"] for settings in runs if settings.get("env_id")})
    if ids:
        require(len(ids) == 1, f"the policies were trained for {' and '.join(ids)}; choose one with --env-id.")
        for policy in [] if given else policies:
            check_import(ids[0], run_folder(policy.file))
        return ids[0], choose_env_kwargs(options, ids[0], runs)
    specs = [spec for policy in policies if (spec := recorded_spec(policy.file, policy.settings))]
    require(specs, "no environment is known; name one with --env-id, as module:Name-v0 if it is your own.")
    problem = "the policies' datasets record different environments"
    require(all(spec == specs[0] for spec in specs), f"{problem}; choose one with --env-id and --env-kwargs.")
    for policy in policies:
        source = recorded_dataset(policy.file, policy.settings)
        if source:
            check_entry_points(specs[0], source, run_folder(policy.file))
    return specs[0], choose_env_kwargs(options, specs[0].id, runs)


def choose_env_kwargs(given: Options | None, env_id: str | None, runs: Sequence[Mapping[str, Any]]) -> Options:
    """The given options, else those with which these runs made this environment. Another one's do not carry over."""
    if given is not None:
        require(isinstance(given, dict), """--env-kwargs must name its values, as in '{"g": 3.0}'.""")
        return given
    own, name = set(), str(env_id).rpartition(":")[2]
    for settings in runs:
        text = json.dumps(settings.get("env_kwargs") or {}, sort_keys=True)
        if (settings.get("env_id") or name).rpartition(":")[2] != name:
            if text != "{}":
                say(f"Not using the options {text}, which were for {settings['env_id']}; see --env-kwargs.")
        elif settings.get("env_id") or text != "{}":
            own.add(text)
    require(len(own) < 2, f"the policies were trained with {' and '.join(sorted(own))}; choose with --env-kwargs.")
    return json.loads(own.pop()) if own else {}


def env_name(env_id: str | EnvSpec) -> str:
    return env_id if isinstance(env_id, str) else env_id.id


def added_in_training(name: str, policies: Sequence[SavedPolicy]) -> Mapping[str, Any]:
    """The settings by which the package changed this environment for all of these runs."""
    runs = [policy.settings for policy in policies]
    if not runs or runs[0].get("env_id") != name:
        return {}
    if policies[0].wrap and "script_libraries" in runs[0]:  # Its wrappers lay on top of all the package's.
        return runs[0]
    keys = ("vector", "action_low", "action_high")
    return {key: runs[0].get(key) for key in keys if all(run.get(key) == runs[0].get(key) for run in runs)}


def env_for(
    env_id: str | EnvSpec,
    policies: Sequence[SavedPolicy],
    time_limit: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> FlatEnv:
    """An open environment that each of the policies can act in. It has the first one's wrappers, if any."""
    options = {**(options or {}), **({"max_episode_steps": time_limit} if time_limit else {})}
    name = env_name(env_id)
    maker = Maker(env_id, added_in_training(name, policies))
    with ExitStack() as on_failure:
        env = on_failure.enter_context(open_env(maker, options, policies[0].wrap if policies else None))
        for policy in policies:
            check_actions(policy, view_of(policy, env).spaces, name)
            warn_of_other_options(env.env.spec, recorded_spec(policy.file, policy.settings), options)
        on_failure.pop_all()
    return env


def view_of(policy: SavedPolicy, env: FlatEnv) -> FlatEnv:
    return seen_by(env, policy.spaces.obs_parts, policy.settings, policy.name)


def acting(policy: SavedPolicy, spaces: Spaces) -> nn.Module:
    """The policy as an environment with these spaces takes it: with joined ids undone, unless it takes one id."""
    if policy.table is None or (spaces.discrete and spaces.act_dim == 1):
        return policy.module
    return Columns(policy.module, policy.table)


def check_fit(policy: SavedPolicy, obs_parts: list[Part], act_dim: int, what: str, remedy: str) -> None:
    """Require the policy's observations and actions to be laid out as those of an environment or a dataset."""
    ours, theirs = ([(part["key"], part["size"]) for part in parts] for parts in (policy.spaces.obs_parts, obs_parts))
    flat = [("obs", policy.spaces.obs_dim)]  # Once flattened, a Dict observation has lost its keys.
    same = ours == theirs or (flat in (ours, theirs) and sum(size for _, size in theirs) == policy.spaces.obs_dim)
    takes, has = (", ".join(f"{key}[{size}]" for key, size in parts) for parts in (ours, theirs))
    require(same, f"{policy.name} observes {takes}{policy.listed('obs_names')} and {what} has {has}; {remedy}.")
    gives, names = policy.act_dim, policy.listed("action_names")
    if policy.table is not None and act_dim != 1:
        gives, names = policy.table.shape[1], policy.listed("action_columns")
    require(gives == act_dim, f"{policy.name} gives {gives} action values{names} and {what} has {act_dim}; {remedy}.")


def check_actions(policy: SavedPolicy, theirs: Spaces, env_id: str) -> None:
    check_fit(policy, theirs.obs_parts, theirs.act_dim, env_id, "check --env-id")
    low, high, discrete = policy.spaces.low, policy.spaces.high, policy.spaces.discrete
    if isinstance(module := acting(policy, theirs), Columns):
        low, high = (bound.tolist() for bound in module.table.aminmax(dim=0))
        discrete = theirs.discrete and bool((module.table % 1 == 0).all())
    kinds = ["discrete" if each else "continuous" for each in (discrete, theirs.discrete)]
    problem = f"{policy.name} gives {kinds[0]} actions and {env_id} takes {kinds[1]} ones"
    require(discrete == theirs.discrete, f"{problem}; check --env-id.")
    if (np.less(low, theirs.low) | np.greater(high, theirs.high)).any():
        problem = f"{policy.name} acts from {low} to {high}, {env_id} from {theirs.low} to {theirs.high}"
        require(not discrete, f"{problem}; check --env-id.")
        warn_once(f"{problem}.")
