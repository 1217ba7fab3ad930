"""Load any script's saved policy, and play it in an environment."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import tyro
from gymnasium.envs.registration import EnvSpec
from torch import Tensor, nn

import dql
import ppo

from plainrl.runs import rebuild
from plainrl.envs import recorded
from plainrl.envs import views
from iql import FORMAT_VERSION
from iql import Spaces
from plainrl.errors import UsageError
from iql import load_checkpoint
from plainrl.errors import require
from plainrl.errors import say
from iql import snapshot
from plainrl.errors import warn
from plainrl.scripts import _naming_the_remedy
from plainrl.scripts import _script_for
from plainrl.scripts import load_agent
from plainrl.scripts import newest_checkpoint

_ABOUT = ("obs_names", "action_names", "categories", "action_columns", "action_table", "image_encoder")


def _json(words: list[str]) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(words[0])
    raise ValueError("""it is not JSON; write it as '{"g": 3.0}', with both kinds of quotes""")


# The scripts' --env-kwargs, with None for a flag that was not given.
_EnvKwargs = Annotated[
    dict[str, Any] | None,
    tyro.constructors.PrimitiveConstructorSpec(1, "JSON", _json, lambda _: True, lambda value: [json.dumps(value)]),
]


@dataclass
class SavedPolicy:
    name: str  # The path as the user gave it.
    file: Path  # The .pt2 file or checkpoint that was read.
    module: nn.Module  # The script's Policy: frozen, on the CPU.
    settings: dict[str, Any]
    spaces: Spaces
    about: dict[str, Any] = field(default_factory=dict)  # What the dataset said of its columns.

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """Of one input: (obs_dim,), or (cond_steps, obs_dim) for a policy that sees a history."""
        return getattr(self.module, "obs_shape", (self.spaces.obs_dim,))

    @property
    def act_steps(self) -> int:
        """How many steps' actions one output holds."""
        return getattr(self.module, "act_steps", 1)

    @property
    def table(self) -> Tensor | None:
        """Where several action columns were joined into one id: row i holds the columns' values for id i."""
        return _action_table(self.about)


def _action_table(about: Mapping[str, Any]) -> Tensor | None:
    return torch.tensor(about["action_table"]) if about.get("action_table") else None


class _Columns(nn.Module):
    """Turns a policy's joined ids back into the columns that the log had."""

    def __init__(self, policy: nn.Module, table: Tensor) -> None:
        super().__init__()
        self.policy, self.table = policy, nn.Buffer(table)

    def forward(self, obs: Tensor) -> Tensor:
        return self.table.index_select(0, self.policy(obs))


def _acting(policy: SavedPolicy, spaces: Any) -> nn.Module:
    """The policy as an environment with these spaces takes it: with joined ids undone, unless it takes one id."""
    if policy.table is None or (spaces.discrete and spaces.act_dim == 1):
        return policy.module
    return _Columns(policy.module, policy.table)


def load_policy(path: Path, script: str | Path | None = None) -> SavedPolicy:
    """The policy in a run folder, a .pt2 file or a checkpoint. `script` is the file of an edited copy that made it."""
    name, path = str(path), Path(os.path.expanduser(path))
    require(path.exists(), f"{path} does not exist; name a run folder, a .pt2 file or a checkpoint.")
    file = path / "policy.pt2" if path.is_dir() else path
    if not file.exists():
        file = newest_checkpoint(path)
        say(f"{path} has not finished: using {file}.")
    elif path.is_dir():
        with suppress(UsageError, OSError, ValueError, KeyError, TypeError):
            steps, newest = json.loads((path / "summary.json").read_text())["steps"], newest_checkpoint(path)
            if int(newest.stem[5:]) > steps:
                say(f"{path} went on after its policy.pt2 of step {steps:,}, and has not finished: using {newest}.")
                file = newest
    try:
        return _read_policy(name, file, script)
    except rebuild.Mismatch:
        if file.suffix == ".pt2" and path.is_dir():
            with suppress(UsageError):
                policy = _read_policy(name, newest_checkpoint(path), script)
                say(f"{file} lacks values that its Policy keeps outside the state_dict: using {policy.file}.")
                return policy
        raise


def _read_policy(name: str, file: Path, script: str | Path | None) -> SavedPolicy:
    if file.suffix == ".pt2":
        module, saved = read_pt2(file, script)
        notes = saved
    else:
        require(file.suffix == ".pt", f"{file} is no policy; name a run folder, a .pt2 file or a .pt checkpoint.")
        saved = load_checkpoint(file)
        module, notes = load_agent(saved, script, file)[1].policy, saved.get("facts", {}).get("about", {})
    source = _script_for(saved["settings"], script)
    rebuild.warn_if_edited(source, file, saved["settings"])
    about = {key: notes[key] for key in _ABOUT if key in notes}
    return SavedPolicy(name, file, snapshot(module), saved["settings"], source.Spaces(**saved["spaces"]), about)


def _load_policies(paths: Sequence[Path], script: Path | None) -> list[SavedPolicy]:
    """So that an edited copy can be compared with the original, --script need only fit some of the policies."""
    loaded: dict[Path, SavedPolicy] = {}
    misfits: dict[Path, UsageError] = {}
    for path in paths:
        try:
            loaded[path] = load_policy(path, script)
        except rebuild.Mismatch as error:
            misfits[path] = error
    for path, misfit in misfits.items():
        if not (script and loaded):
            raise misfit
        loaded[path] = load_policy(path)
        say(f"{path} was not made by {script}: using {loaded[path].settings['algorithm']}.py for it.")
    return [loaded[path] for path in paths]


def read_pt2(file: Path, script: str | Path | None = None) -> tuple[nn.Module, dict[str, Any]]:
    """Rebuild the script's Policy from the file's settings and raw weights, and check it against the file's probes.

    torch.export.load would unpickle parts of the file and run code from it, and its graph hides Diffusion-QL's noise.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            about = json.loads(archive.read(members["extra/policy.json"]))
            version, settings = about["format_version"], dict(about["settings"])
            require(version <= FORMAT_VERSION, f"{file} has format version {version}; use a newer PlainRL.")
            index = json.loads(archive.read(members["data/weights/model_weights_config.json"]))
            weights = {
                name: _tensor(archive.read(members[f"data/weights/{entry['path_name']}"]), entry["tensor_meta"])
                for name, entry in index["config"].items()
            }
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in as many ways as there are decoders.
        problem = f"{file} is damaged, or was not written by these scripts ({error!r:.200})"
        raise UsageError(f"{problem}; copy it again, or name one of the run's checkpoints.") from error
    with _naming_the_remedy(file, settings):
        source = _script_for(settings, script)
        policy = rebuild.make_agent(source, about).policy
        rebuild.load_weights(source, policy, weights)
        rebuild.check_probes(source, about, policy=policy)
    return policy, about


def _tensor(content: bytes, meta: Mapping[str, Any]) -> Tensor:
    from torch._export.serde.serialize import deserialize_scalar_type

    dtype = deserialize_scalar_type(meta["dtype"])
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    if not content:
        return torch.empty(0, dtype=dtype).reshape(sizes)
    storage = torch.frombuffer(bytearray(content), dtype=dtype)
    return storage.as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _named(policy: SavedPolicy, key: str) -> str:
    """The names of a policy's observations or actions in brackets, where the dataset gave them."""
    names = [str(name) for name in policy.about.get(key) or ()]
    return f" ({', '.join(names[:12])}{', ...' if names[12:] else ''})" if names else ""


def check_fit(policy: SavedPolicy, obs_parts: list[dict[str, Any]], act_dim: int, what: str, remedy: str) -> None:
    """Require the policy's observations and actions to be laid out as those of an environment or a dataset."""
    ours, theirs = ([(part["key"], part["size"]) for part in parts] for parts in (policy.spaces.obs_parts, obs_parts))
    flat = [("obs", policy.spaces.obs_dim)]  # Once flattened, a Dict observation has lost its keys.
    same = ours == theirs or (flat in (ours, theirs) and sum(size for _, size in theirs) == policy.spaces.obs_dim)
    takes, has = (", ".join(f"{key}[{size}]" for key, size in parts) for parts in (ours, theirs))
    require(same, f"{policy.name} observes {takes}{_named(policy, 'obs_names')} and {what} has {has}; {remedy}.")
    gives, names = policy.spaces.act_dim, _named(policy, "action_names")
    if policy.table is not None and act_dim != 1:
        gives, names = policy.table.shape[1], _named(policy, "action_columns")
    require(gives == act_dim, f"{policy.name} gives {gives} action values{names} and {what} has {act_dim}; {remedy}.")


def choose_env_id(given: str | None, policies: Sequence[SavedPolicy]) -> str:
    """The given environment, else the one that the policies were trained for."""
    if given:
        return given
    own = sorted({policy.settings["env_id"] for policy in policies if policy.settings.get("env_id")})
    require(own, "no environment is known; name one with --env-id, as module:Name-v0 if it is your own.")
    require(len(own) == 1, f"the policies were trained for {' and '.join(own)}; choose one with --env-id.")
    return own[0]


def _choose_env(given: str | None, options: Any, policies: Sequence[SavedPolicy]) -> tuple[Any, dict[str, Any]]:
    """An id and its options. For runs that took their environment from Minari data, that dataset's spec."""
    runs = [policy.settings for policy in policies]
    named = given or any(settings.get("env_id") for settings in runs)
    specs = [] if named else [spec for each in policies if (spec := recorded.recorded_spec(each.file, each.settings))]
    if not specs:
        env_id = choose_env_id(given, policies)
        return env_id, _choose_env_kwargs(options, env_id, runs)
    problem = "the policies' datasets record different environments"
    require(all(spec == specs[0] for spec in specs), f"{problem}; choose one with --env-id and --env-kwargs.")
    recorded.check_entry_points(specs[0])
    return specs[0], _choose_env_kwargs(options, specs[0].id, runs)


def _choose_env_kwargs(given: Any, env_id: str | None, runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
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


def make_env(env_id: str, policies: Sequence[SavedPolicy], time_limit: int | None, **options: Any) -> ppo.FlatEnv:
    """An environment that each of the policies can act in."""
    return _make_env(env_id, policies, time_limit, options)


def _make_env(
    env_id: str | EnvSpec, policies: Sequence[SavedPolicy], time_limit: int | None, options: Mapping[str, Any]
) -> ppo.FlatEnv:
    """With the options apart, since an environment may have one named time_limit."""
    options = {**options, "max_episode_steps": time_limit} if time_limit else options
    with ExitStack() as on_failure:
        try:
            source = ppo._only_native(env_id) or env_id  # PPO takes every kind of environment.
            env = on_failure.enter_context(ppo.make_env(source, views.numeric, **options))
        except ppo.UsageError as error:  # These tools never have two open, and so lack that flag.
            raise ppo.UsageError(re.sub(r" If [^.]*--single-env\.", "", str(error))) from error
        for policy in policies:
            _check_actions(policy, views.seen_by(policy, env).spaces, env_id if isinstance(env_id, str) else env_id.id)
            recorded.warn_of_other_options(
                env.env.spec, recorded.recorded_spec(policy.file, policy.settings), options
            )
        on_failure.pop_all()
    return env


def _check_actions(policy: SavedPolicy, theirs: Any, env_id: str) -> None:
    ours = policy.spaces
    check_fit(policy, theirs.obs_parts, theirs.act_dim, env_id, "check --env-id")
    low, high, discrete = ours.low, ours.high, ours.discrete
    if isinstance(acting := _acting(policy, theirs), _Columns):
        low, high = (bound.tolist() for bound in acting.table.aminmax(dim=0))
        discrete = theirs.discrete and bool((acting.table % 1 == 0).all())
    kinds = ["discrete" if each else "continuous" for each in (discrete, theirs.discrete)]
    problem = f"{policy.name} gives {kinds[0]} actions and {env_id} takes {kinds[1]} ones"
    require(discrete == theirs.discrete, f"{problem}; check --env-id.")
    if (np.less(low, theirs.low) | np.greater(high, theirs.high)).any():
        problem = f"{policy.name} acts from {low} to {high}, {env_id} from {theirs.low} to {theirs.high}"
        require(not discrete, f"{problem}; check --env-id.")
        warn(f"{problem}.")


@torch.inference_mode()
def play_episode(policy: Callable[[Tensor], Tensor], env: Any, seed: int | None) -> float:
    """Play one episode in a FlatEnv and give its return. A policy without history or chunks is the case of length 1."""
    loop = dql.ChunkedEnv(env, policy.obs_shape) if hasattr(policy, "obs_shape") else env
    obs, _ = loop.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        obs, _, terminated, truncated, _ = loop.step(policy(torch.from_numpy(obs)[None])[0].numpy())
    return loop.episode_return
