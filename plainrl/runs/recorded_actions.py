"""Whether a rebuilt agent gives the actions and values that a checkpoint of format 2 or 3 recorded."""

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
def acts_as_recorded(agent: Any, stored: Saved) -> bool:
    """Another CPU may tip a near tie, so a few may differ. Ids alone would hide much. Format 1 recorded nothing."""
    probes = stored.get("probes", {})
    recorded = stored.get("probe") or probes.get("agent") or probes.get("policy")
    if not recorded or state_size(agent.policy):  # The memories that it was given are not known.
        return True
    obs = torch.as_tensor(probes["obs"]) if probes else inputs_of_format_3(agent.policy, stored)
    with own_randomness(0):
        found = {"action": agent.eval().policy(obs)}
    if "agent" in stored and hasattr(agent, "q_value"):
        found |= dict.fromkeys(["value", "q_value"], agent.q_value(obs, found["action"]))
    elif "agent" in stored and hasattr(agent, "state_value"):
        found |= dict.fromkeys(["value", "state_value"], agent.state_value(obs))
    for name in found.keys() & recorded:
        wanted = np.ravel(recorded[name])
        values = found[name].flatten()
        if probes:  # Format 2 kept only a sample.
            values = values[:: max(1, len(values) // 16)]
        if np.isclose(values, wanted, rtol=0, atol=3e-4 * np.abs(wanted).max()).mean() < 7 / 8:
            return False
    return True
