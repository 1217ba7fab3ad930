"""From what formats 1 to 3 stored to today's format, in memory. Opening a run and upgrading it share this."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from plainrl import scripts
from plainrl.data.archive import open_archive
from plainrl.data.dataset import Dataset
from plainrl.envs.adapters import todays_id
from plainrl.envs.views import has_view, needs_pixels, without_pixel_flags
from plainrl.runs.stored import FORMAT_VERSION, Saved

# The checksums of the stock scripts and recipes of each release, with either kind of line end.
RELEASED = set((Path(__file__).parent / "released.txt").read_text().split())

# What a run of format 1 or 2 went by, where it recorded no such setting, or an empty one.
PINNED: dict[str, dict[str, Any]] = {
    "iql": {"relative_to": ["none"], "max_step": []},
    "dql": {"relative_to": ["none"], "max_step": [], "softmax_pick": True, "mish_critics": True}
    | {"action_gain": 1.0, "dropout": 0.0, "anneal_lr": False},
    "bcq_discrete": {"anneal_lr": False, "calibrate": False},
    "td3": {"norm_obs": False, "norm_reward": False, "n_step": 1},
    "ddpg": {"norm_obs": False, "norm_reward": False, "n_step": 1},
}
KEPT = ("step", "agent", "log", "rng", "spaces")  # The weights and the spaces need a script, and stay as they are.


def migrated(saved: Saved) -> Saved:
    """A checkpoint, or what a .pt2 file says of its policy."""
    if saved["format_version"] == FORMAT_VERSION:
        return saved
    new = {key: saved[key] for key in KEPT if key in saved}
    new["format_version"] = FORMAT_VERSION
    new["notes"] = todays_notes(saved)
    new["settings"] = settings_with_notes(saved["settings"], new["notes"])
    if "agent" in saved:
        new["parts"] = todays_parts(saved)
    if saved.get("cuda_rng") is not None:
        new["cuda_rng"] = saved["cuda_rng"]
    return new


def todays_notes(saved: Saved) -> dict[str, Any]:
    facts = dict(saved.get("facts", {}))
    about = facts.pop("about", {})
    facts.pop("compiled", None)
    facts.pop("data_checksum", None)
    notes = saved.get("notes", {}) | about | facts | {"observations": saved["spaces"]["obs_parts"]}
    settings = saved["settings"]
    if "reward_scale" in settings:
        notes.setdefault("reward_multiplier", settings["reward_scale"])
    is_unusual = facts.get("episodes", 0) is None or has_view(settings)  # Shuffled rows, pictures or masks.
    if settings.get("data_checksum") and (saved["format_version"] == 3 or not is_unusual):
        notes["earlier_data_checksum"] = settings["data_checksum"]
    return notes


def todays_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run of any format. Only formats 1 and 2 recorded `versions`."""
    new = dict(settings)
    name = str(new.get("algorithm"))
    if "versions" in new:
        new["script_libraries"] = new.pop("versions")
        new.setdefault("env_kwargs", {})
        for key, value in PINNED.get(name, {}).items():
            if new.get(key, []) == []:
                new[key] = value
    for key in ("env_id", "data_env_id"):
        if new.get(key):
            new[key] = todays_id(new[key])
    if needs_pixels(new):
        new["algorithm"] = scripts.FOR_PIXELS.get(name, name)
    elif name not in scripts.FOR_PIXELS.values():
        new = without_pixel_flags(new)
    if new.get("vector") == "copies":
        del new["vector"]
    return new


def settings_with_notes(settings: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to which a resumed run of an earlier format is held."""
    new = todays_settings(settings)
    new.setdefault("wandb_id", None)
    new.pop("data_checksum", None)  # It is summed otherwise now. The package checks the earlier one.
    for name, unset in {"time_limit": None, "episode_ends": "auto"}.items():
        if new.get(name, 0) == unset:  # A script may now ask for these.
            del new[name]
    if new.get("relative_to"):
        new["relative_to"] = by_index(new["relative_to"], notes.get("obs_names", []))
    is_nested = notes["observations"][0]["key"] != "obs"
    if is_nested and not (new.get("dataset") or needs_pixels(new)):
        new["sorted_members"] = True
    return new


def by_index(relative_to: Any, obs_names: list[str]) -> list[str]:
    """--relative-to as a script takes it, with indices in the place of names."""
    known = {name: str(index) for index, name in enumerate(obs_names) if not name.isdecimal()}
    known |= {"none": "none", "None": "none"}
    return [known.get(str(word), str(word)) for word in relative_to]


def earlier_checksum(data: Dataset, source: str) -> str:
    """As formats 1 to 3 summed a dataset, with the statistics that they read from its file."""
    obs = data.obs
    next_obs = data.next_obs
    ends = data.truncated
    if data.returns is None:  # Shuffled rows ended wherever the following one did not start from them.
        slack = 0.05 * obs[:: 1 + len(obs) // 1000].std(0)
        ends = ends | ~np.append(np.isclose(next_obs[:-1], obs[1:], 1e-6, slack).all(1), False)
    if data.masks:
        obs = np.hstack([obs, data.masks[0]])
        next_obs = np.hstack([next_obs, data.masks[1]])
    digest = hashlib.sha256()
    for array in (obs, data.action, data.reward, next_obs, data.terminated, ends & ~data.terminated):
        digest.update(np.ascontiguousarray(array).data)
    if Path(source).is_file() and not data.masks:
        with open_archive(Path(source)) as archive:
            for name in ("state_mean", "state_std"):
                if name in archive.file:
                    digest.update(np.resize(np.float32(archive.file[name]), data.obs.shape[1]).data)
    return digest.hexdigest()[:16]


def todays_spaces(script: ModuleType, saved: Saved) -> dict[str, Any]:
    """The fields of this script's Spaces, from those of an earlier format."""
    old = saved["spaces"]
    new = dict(old, members=old["obs_parts"])
    new["obs_dim"] = sum(part["size"] for part in old["obs_parts"])
    limits = np.array([old["low"], old["high"]], float).clip(-3e38, 3e38)
    names = [field.name for field in fields(script.Spaces)]
    if "learnt_low" in names:
        new |= todays_targets(script, old, saved["settings"].get("horizon_steps"))
    elif old.get("discrete"):
        new["low"], new["high"] = limits.astype(int).tolist()
    else:
        new["low"], new["high"] = script.rounded_inwards(limits).tolist()
    return {name: new[name] for name in names if new.get(name) is not None}


def todays_targets(script: ModuleType, old: Mapping[str, Any], horizon: int | None) -> dict[str, Any]:
    """Earlier formats knew no switches, and only targets in their observations' units."""
    act_dim = len(old["low"])
    absolute = {"to": [-1] * act_dim, "low": [old["low"]], "high": [old["high"]]}
    relative = old.get("relative") or absolute
    columns = [-1 if column is None else column for column in relative["to"]]
    stated = np.where(relative.get("stated", True), [old["low"], old["high"]], [[-1e30], [1e30]])
    shape = (horizon, act_dim) if horizon else act_dim
    return {
        "stated": script.rounded_inwards(stated).tolist(),
        "is_switch": [False] * act_dim,
        "relative_to": columns,
        "slope": [float(column >= 0) for column in columns],
        "learnt_low": np.resize(np.array(relative["low"], float), shape).tolist(),
        "learnt_high": np.resize(np.array(relative["high"], float), shape).tolist(),
        "max_change": np.resize(relative.get("change", 1e30), act_dim).tolist(),
    }


def todays_weights(weights: Mapping[str, Tensor], fresh: nn.Module) -> dict[str, Tensor]:
    """A fresh model has the buffers that follow from its spaces and settings, such as the action limits."""
    own = fresh.state_dict()
    buffers = dict(fresh.named_buffers(remove_duplicate=False))
    new = {key: value for key, value in own.items() if key in buffers and "optimizer" not in key}
    for key, value in weights.items():
        scaler = re.search(r"(^|\.)(standardize\.\w+)$", key)
        layer = re.fullmatch(r"((?:policy\.)?actor\.)(\d+\.\w+)", key)
        if scaler:  # It may have moved into an encoder, or out of one.
            if key.endswith("std"):
                value = value.where(value > 0, math.inf)
            new |= {name: value for name in own if name.endswith(scaler[2])}
        elif layer and key not in own:  # PPO's actor now starts with the standardiser, and may be masked.
            places = [f"{layer[1]}1.{layer[2]}", f"{layer[1]}actor.1.{layer[2]}"]
            new[next((place for place in places if place in own), key)] = value
        elif not re.search(r"(^|\.)bounds\.", key):
            new[key] = value
    return new


def todays_parts(saved: Saved) -> dict[str, Any]:
    """The state beside the agent's. A replay buffer's rows lie in a file of their own, and are not read here."""
    if saved["format_version"] == 3:
        return dict(saved["parts"])
    settings = saved["settings"]
    loose = saved.get("loose", {})
    parts = {name.removeprefix("agent."): state for name, (kind, state) in loose.items() if kind == "dict"}
    if "envs" not in saved:
        return parts
    if settings.get("vector") == "native":
        return parts | {"envs": saved["envs"][0]}
    envs = [todays_episode(state, saved["spaces"]["obs_parts"]) for state in saved["envs"]]
    if "num_envs" in settings:
        return parts | {"envs": {"envs": envs, "finished": []}}
    if "starts" in saved:  # A run of fine-tuning.
        parts["episodes"] = {"starts": saved["starts"], "plan": saved["plan"]}
    _, added = loose.get("buffer.added", ("value", saved["step"]))
    return parts | {"env": envs[0], "buffer": {"added": added}}


def todays_episode(state: Mapping[str, Any], obs_parts: list[dict[str, Any]]) -> dict[str, Any]:
    obs = state["obs"]
    pixels = sum(part["size"] for part in obs_parts if "shape" in part)
    if obs and len(obs) > sum(part["size"] for part in obs_parts):  # Beside pictures of bytes, a number took four.
        obs = obs[:pixels] + np.array(obs[pixels:], np.uint8).view(np.float32).tolist()
    actions = state["actions"][: state.get("length")]
    return {"episode": state["episode"], "ended": False, "finished": state["finished"], "actions": actions, "obs": obs}
