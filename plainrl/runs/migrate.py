"""From what an earlier release stored to today's format, in memory. Opening a run and upgrading it share this."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from plainrl.envs.adapters import todays_id
from plainrl.runs.stored import FORMAT_VERSION, Saved

# The checksums of each stock script: as released, with Windows' line ends, and as in the tests' archive.
RELEASED = {
    "iql": {"b767006913e400ed", "0540c244f1ae67e7", "533922203587b250"},
    "dql": {"eae1e2491bcd7eb0", "8c9caad44f57baef", "baf6215bff55ba49"},
    "bcq_discrete": {"36218338918d0ac3", "a95a2e3e6b992014", "192eb0939704ddfc"},
    "td3": {"9a8ceb58d1b4b867", "f0a7dbdebfbcee57", "b35ec6bbddbebc56"},
    "ddpg": {"198ad51af970dd9b", "979c8d3ca2d8953a", "f8aa04a8a527b7c8"},
    "ppo": {"3fddce721c964f22", "12d89fee6c18d74d", "46a4a37ad7f4eedb"},
}


def todays_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    ids = {name: todays_id(settings[name]) for name in ("env_id", "data_env_id") if settings.get(name)}
    return {"env_kwargs": {}, **settings, **ids}


def migrated(saved: Saved) -> Saved:
    if saved["format_version"] == FORMAT_VERSION:
        return saved
    return saved | {"settings": todays_settings(saved["settings"])}


def todays_weights(weights: Mapping[str, Tensor], fresh: nn.Module) -> dict[str, Tensor]:
    """Action bounds were stored among the weights. A fresh model has derived them from the spaces."""
    bounds = re.compile(r"(^|\.)bounds\.")
    derived = {key: value for key, value in fresh.state_dict().items() if bounds.search(key)}
    return derived | {key: value for key, value in weights.items() if key in derived or not bounds.search(key)}
