"""From what formats 1 and 2 stored to today's format, in memory. Opening a run and upgrading it share this."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from plainrl.envs.adapters import todays_id
from plainrl.envs.views import has_view
from plainrl.runs.stored import FORMAT_VERSION, Saved

# The checksums of each stock script: in the tests' archives, and in each release, with either kind of line end.
RELEASED = {
    "iql": {"b767006913e400ed", "0540c244f1ae67e7", "533922203587b250", "5f3a6edb512c30bb", "95c5b12bbc795bfa"},
    "dql": {"eae1e2491bcd7eb0", "8c9caad44f57baef", "baf6215bff55ba49", "8a7ad95a2cc145c4", "6c30216fb37d3003"},
    "bcq_discrete": {
        "36218338918d0ac3",
        "a95a2e3e6b992014",
        "192eb0939704ddfc",
        "d5a2809a2abeba6b",
        "6330aa8d2190c908",
    },
    "td3": {"9a8ceb58d1b4b867", "f0a7dbdebfbcee57", "b35ec6bbddbebc56", "fc550bfb607c1365", "b3f6f58f9c9744b3"},
    "ddpg": {"198ad51af970dd9b", "979c8d3ca2d8953a", "f8aa04a8a527b7c8", "e1b8e8a2b0c803bd", "03def68c3b55b2fc"},
    "ppo": {"3fddce721c964f22", "12d89fee6c18d74d", "46a4a37ad7f4eedb", "257441f2340b5bbd", "b6525ab598036234"},
}

# What an old run went by, where it recorded no such setting, or an empty one. A resumed run is held to these.
PINNED: dict[str, dict[str, Any]] = {
    "iql": {"relative_to": ["none"], "max_step": []},
    "dql": {"relative_to": ["none"], "max_step": [], "softmax_pick": True, "mish_critics": True}
    | {"action_gain": 1.0, "dropout": 0.0, "anneal_lr": False},
    "bcq_discrete": {"anneal_lr": False, "calibrate": False},
    "td3": {"norm_obs": False, "norm_reward": False, "n_step": 1},
    "ddpg": {"norm_obs": False, "norm_reward": False, "n_step": 1},
}


def migrated(saved: Saved) -> Saved:
    """A checkpoint, or what a .pt2 file says of its policy. Its weights and its probe need a script, and stay."""
    if saved["format_version"] == FORMAT_VERSION:
        return saved
    new = {key: value for key, value in saved.items() if key not in ("envs", "starts", "plan", "onednn")}
    new |= {"settings": todays_settings(saved["settings"]), "spaces": todays_spaces(saved["spaces"])}
    if "agent" in saved:
        facts = {"about": {}, **saved["facts"]}
        facts.pop("compiled", None)
        if "reward_scale" in saved["settings"]:
            facts.setdefault("reward_multiplier", saved["settings"]["reward_scale"])
        new |= {"facts": facts, "metrics": saved.get("metrics", {}), "parts": todays_parts(saved)}
        kind, key, *rest = np.random.RandomState(saved["settings"]["seed"]).get_state()  # Format 1 did not keep it.
        new["numpy_rng"] = saved["other_rngs"][1] if "other_rngs" in saved else (kind, np.array(key).tolist(), *rest)
        for name in unchecked(new["settings"], facts):
            del new["settings"][name]
    return new | {"format_version": FORMAT_VERSION}


def todays_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run of any format. Only the old ones recorded `versions`."""
    if "versions" not in settings:
        return dict(settings)
    pinned = PINNED.get(str(settings.get("algorithm")), {})
    pinned = {name: value for name, value in pinned.items() if settings.get(name, []) == []}
    ids = {name: todays_id(settings[name]) for name in ("env_id", "data_env_id") if settings.get(name)}
    new = {"env_kwargs": {}, **settings, **pinned, **ids}
    new["script_libraries"] = new.pop("versions")
    return new


def unchecked(settings: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    """The settings that an old checkpoint cannot hold a resumed run to."""
    # A script now asks about some logs' ends, where it used to guess. The data's checksum checks the answer.
    names = [name for name, unset in (("time_limit", None), ("episode_ends", "auto")) if settings.get(name, 0) == unset]
    summed_otherwise = facts.get("episodes", 0) is None or has_view(settings)  # Shuffled rows, pictures or masks.
    return names + ["data_checksum"] * (summed_otherwise and "data_checksum" in settings)


def todays_spaces(spaces: Mapping[str, Any]) -> dict[str, Any]:
    """A script's Spaces has only the fields that it uses."""
    new = {name: value for name, value in spaces.items() if value or name not in ("relative", "unseen")}
    if relative := new.get("relative"):
        new["relative"] = relative | {"to": [-1 if column is None else column for column in relative["to"]]}
    return new


def todays_weights(weights: Mapping[str, Tensor], fresh: nn.Module) -> dict[str, Tensor]:
    """A fresh model has the buffers that follow from its spaces and settings, such as the action bounds."""
    own, buffers = fresh.state_dict(), dict(fresh.named_buffers())
    new = {key: value for key, value in own.items() if key in buffers and "optimizer" not in key}
    for key, value in weights.items():
        if scaler := re.fullmatch(r"(?:policy\.)?(standardize\.\w+)", key):  # It may have moved into the encoders.
            moved = [name for name in own if name.endswith(f"encoder.{scaler[1]}")]
            new |= dict.fromkeys([key] if key in own else moved or [key], value)
        elif not re.search(r"(^|\.)bounds\.", key):
            new[key] = value
    return new


def todays_parts(saved: Saved) -> dict[str, Any]:
    """The state beside the agent's. A replay buffer's rows lie in a file of their own, and are not read here."""
    settings, loose = saved["settings"], saved.get("loose", {})
    parts = {name.removeprefix("agent."): state for name, (kind, state) in loose.items() if kind == "dict"}
    bare = [value for name, (kind, value) in loose.items() if kind == "tensor" and re.fullmatch(r"agent\.\w+", name)]
    if bare:
        parts["tensors"] = {str(index): tensor for index, tensor in enumerate(bare)}
    if "envs" not in saved:
        return parts
    if settings.get("vector") == "native":
        return parts | {"envs": saved["envs"][0]}
    envs = [todays_episode(state, saved["spaces"]["obs_parts"]) for state in saved["envs"]]
    if "num_envs" in settings:
        return parts | {"envs": {"envs": envs, "finished": []}}
    if "starts" in saved:  # A run of fine-tuning.
        parts["episodes"] = {"starts": saved["starts"], "plan": saved["plan"]}
    return parts | {"env": envs[0], "buffer": {"added": loose.get("buffer.added", ("value", saved["step"]))[1]}}


def todays_episode(state: Mapping[str, Any], obs_parts: list[dict[str, Any]]) -> dict[str, Any]:
    obs, pixels = state["obs"], sum(part["size"] for part in obs_parts if "shape" in part)
    if obs and len(obs) > sum(part["size"] for part in obs_parts):  # Beside pictures of bytes, a number took four.
        obs = obs[:pixels] + np.array(obs[pixels:], np.uint8).view(np.float32).tolist()
    actions = state["actions"][: state.get("length")]
    return {"episode": state["episode"], "ended": False, "finished": state["finished"], "actions": actions, "obs": obs}
