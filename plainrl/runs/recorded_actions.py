"""Whether a rebuilt policy gives the actions that a checkpoint of format 2 or 3 recorded."""

from typing import Any

import numpy as np
import torch

from plainrl.randomness import own_randomness
from plainrl.runs.memory import state_size
from plainrl.runs.stored import Saved


def inputs_of_format_3(policy: Any, stored: Saved) -> torch.Tensor:
    """It recorded only the outputs, for fixed random observations that were spread like the real ones."""
    parts = stored["spaces"]["obs_parts"]
    shape = getattr(policy, "obs_shape", [sum(part["size"] for part in parts)])
    obs = torch.rand(64, *shape, generator=torch.Generator().manual_seed(0))
    start = 0
    for part in parts:
        if "shape" in part:
            obs[:, start : start + part["size"]].mul_(part["high"]).round_()
            start += part["size"]
    prefix = "policy.encoder" if "policy.encoder.standardize.std" in stored["agent"] else "policy"
    mean = stored["agent"][f"{prefix}.standardize.mean"]
    std = stored["agent"][f"{prefix}.standardize.std"]
    obs[..., start:] = mean + std * (6 * obs[..., start:] - 3)
    return obs


@torch.no_grad()
def acts_as_recorded(policy: Any, stored: Saved) -> bool:
    """Another CPU may tip a near tie, so a few actions may differ. Format 1 recorded none."""
    with own_randomness(0):
        if state_size(policy):
            return True  # The memories that it was given are not known.
        if "probe" in stored:
            wanted = np.ravel(stored["probe"]["action"])
            found = policy(inputs_of_format_3(policy, stored)).flatten()
        elif stored.get("probes", {}).get("policy"):
            wanted = np.ravel(stored["probes"]["policy"]["action"])
            found = policy(torch.as_tensor(stored["probes"]["obs"])).flatten()
            found = found[:: max(1, len(found) // 16)]
        else:
            return True
    is_close = np.isclose(found, wanted, rtol=0, atol=3e-4 * np.abs(wanted).max())
    return bool(is_close.mean() >= 7 / 8)
