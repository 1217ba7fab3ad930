"""Load any script's saved policy, and play it in an environment."""

import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import dql
import ppo

from .common import FORMAT_VERSION, Spaces, UsageError, load_checkpoint, require, say, snapshot, warn
from .scripts import load_agent, newest_checkpoint, saved_args


@dataclass
class SavedPolicy:
    name: str  # The path as the user gave it.
    file: Path  # The .pt2 file or checkpoint that was read.
    module: nn.Module  # The script's Policy: frozen, on the CPU.
    settings: dict[str, Any]
    spaces: Spaces

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """Of one input: (obs_dim,), or (cond_steps, obs_dim) for a policy that sees a history."""
        return getattr(self.module, "obs_shape", (self.spaces.obs_dim,))

    @property
    def act_steps(self) -> int:
        """How many steps' actions one output holds."""
        return getattr(self.module, "act_steps", 1)


def load_policy(path: Path) -> SavedPolicy:
    """The policy in a run folder, a .pt2 file or a checkpoint."""
    require(path.exists(), f"{path} does not exist; name a run folder, a .pt2 file or a checkpoint.")
    file = path / "policy.pt2" if path.is_dir() else path
    if not file.exists():
        file = newest_checkpoint(path)
        say(f"{path} has not finished: using {file}.")
    if file.suffix == ".pt2":
        module, about = read_pt2(file)
    else:
        require(file.suffix == ".pt", f"{file} is no policy; name a run folder, a .pt2 file or a .pt checkpoint.")
        about = load_checkpoint(file)
        module = load_agent(about)[1].policy
    return SavedPolicy(str(path), file, snapshot(module), about["settings"], Spaces(**about["spaces"]))


def read_pt2(file: Path) -> tuple[nn.Module, dict[str, Any]]:
    """Rebuild the script's Policy from the file's settings and raw weights.

    torch.export.load would unpickle parts of the file and run code from it, and its graph hides Diffusion-QL's noise.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            about = json.loads(archive.read(members["extra/policy.json"]))
            version = about["format_version"]
            require(version <= FORMAT_VERSION, f"{file} has format version {version}; use a newer PlainRL.")
            script, args = saved_args(about["settings"])
            policy = script.Policy(args, script.Spaces(**about["spaces"]))
            wanted, weights = policy.state_dict(), {}
            index = json.loads(archive.read(members["data/weights/model_weights_config.json"]))
            for name, entry in index["config"].items():
                content = bytearray(archive.read(members[f"data/weights/{entry['path_name']}"]))
                meta = entry["tensor_meta"]
                sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
                storage = torch.frombuffer(content, dtype=wanted[name].dtype)
                weights[name] = storage.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
            policy.load_state_dict(weights)
            return policy, about
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in as many ways as there are decoders.
        problem = f"{file} is damaged, or was not written by these scripts ({error!r:.200})"
        raise UsageError(f"{problem}; copy it again, or name one of the run's checkpoints.") from error


def check_fit(policy: SavedPolicy, obs_parts: list[dict[str, Any]], act_dim: int, what: str, remedy: str) -> None:
    """Require the policy's observations and actions to be laid out as those of an environment or a dataset."""
    ours, theirs = ([(part["key"], part["size"]) for part in parts] for parts in (policy.spaces.obs_parts, obs_parts))
    flat = [("obs", policy.spaces.obs_dim)]  # Once flattened, a Dict observation has lost its keys.
    same = ours == theirs or (flat in (ours, theirs) and sum(size for _, size in theirs) == policy.spaces.obs_dim)
    takes, has = (", ".join(f"{key}[{size}]" for key, size in parts) for parts in (ours, theirs))
    require(same, f"{policy.name} observes {takes} and {what} has {has}; {remedy}.")
    gives = policy.spaces.act_dim
    require(gives == act_dim, f"{policy.name} gives {gives} action values and {what} has {act_dim}; {remedy}.")


def choose_env_id(given: str | None, policies: Sequence[SavedPolicy]) -> str:
    """The given environment, else the one that the policies were trained for."""
    if given:
        return given
    own = sorted({policy.settings["env_id"] for policy in policies if policy.settings.get("env_id")})
    require(own, "no environment is known; name one with --env-id.")
    require(len(own) == 1, f"the policies were trained for {' and '.join(own)}; choose one with --env-id.")
    return own[0]


def make_env(env_id: str, policies: Sequence[SavedPolicy], time_limit: int | None, **options: Any) -> ppo.FlatEnv:
    """An environment that each of the policies can act in."""
    env = ppo.make_env(env_id, max_episode_steps=time_limit, **options)  # PPO takes every kind of action.
    for policy in policies:
        ours, theirs = policy.spaces, env.spaces
        check_fit(policy, theirs.obs_parts, theirs.act_dim, env_id, "check --env-id")
        kinds = ["discrete" if spaces.discrete else "continuous" for spaces in (ours, theirs)]
        problem = f"{policy.name} gives {kinds[0]} actions and {env_id} takes {kinds[1]} ones"
        require(ours.discrete == theirs.discrete, f"{problem}; check --env-id.")
        if (np.less(ours.low, theirs.low) | np.greater(ours.high, theirs.high)).any():
            problem = f"{policy.name} acts from {ours.low} to {ours.high}, {env_id} from {theirs.low} to {theirs.high}"
            require(not ours.discrete, f"{problem}; check --env-id.")
            warn(f"{problem}.")
    return env


@torch.inference_mode()
def play_episode(policy: Callable[[Tensor], Tensor], env: Any, seed: int | None) -> float:
    """Play one episode in a FlatEnv and give its return. A policy without history or chunks is the case of length 1."""
    loop = dql.ChunkedEnv(env, getattr(policy, "obs_shape", (env.spaces.obs_dim,)))
    obs, _ = loop.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        obs, _, terminated, truncated, _ = loop.step(policy(torch.from_numpy(obs)[None])[0].numpy())
    return loop.episode_return
