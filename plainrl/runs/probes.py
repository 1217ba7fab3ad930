"""Whether rebuilt networks give the outputs that their run recorded.

Weights alone do not say what was computed with them: a copy with another activation saves weights of the same shapes.
"""

import math
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from plainrl.randomness import own_randomness
from plainrl.runs.stored import Saved

TOLERANCE = 3e-4  # Of an output's largest value: other CPUs round differently.
FLIPS = 1 / 8  # On a near tie, rounding also flips an argmax, and all that follows from it in that row.
Outputs = Mapping[str, Any]


def has_probe(saved: Saved) -> bool:
    return bool(saved.get("probe") or saved.get("probes", {}).get("policy"))


def differing_output(script: ModuleType, agent: Any, saved: Saved, same_text: bool) -> str | None:
    """The first recorded output that this agent does not give. From a .pt2 file it has only its policy's weights.

    Only the text that made the run is allowed a flipped row: in any other, that may be all that shows of an edit.
    """
    if not has_probe(saved):
        return None
    whole = "agent" in saved
    with torch.no_grad(), own_randomness(0):
        if "probe" in saved:
            found = script.probe(agent)
            recorded = saved["probe"] if whole else {"action": saved["probe"]["action"]}
        else:
            found = layer_outputs(agent, torch.as_tensor(saved["probes"]["obs"]), whole)
            recorded = saved["probes"]["agent" if whole else "policy"]
            recorded = {name: values for name, values in recorded.items() if name in found}
    return next((name for name in recorded if not agree(recorded[name], found.get(name), FLIPS * same_text)), None)


def agree(recorded: Any, found: Any, share_excused: float) -> bool:
    wanted, given = np.array(recorded, float), np.array(found, float)
    if wanted.shape != given.shape:
        return False
    slack = TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0) + 1e-12
    wrong = ~np.isclose(given, wanted, rtol=0, atol=slack, equal_nan=True)
    return wrong.sum() <= min(math.ceil(share_excused * wrong.size), wrong.size // 2)


def layer_outputs(agent: Any, obs: torch.Tensor, whole: bool) -> Outputs:
    """What format 2 recorded: some values from each layer, the actions, and for a whole agent their values."""
    found = {}

    def note(name: str, *given: Any) -> None:
        if isinstance(output := given[-1], torch.Tensor):
            found[name] = output.flatten()[:: max(1, output.numel() // 16)].tolist()

    layers = [(n, m) for n, m in (agent if whole else agent.policy).named_modules() if list(m.parameters(False))]
    hooks = [layer.register_forward_hook(partial(note, f"layer {name}")) for name, layer in layers]
    note("action", action := agent.policy(obs))
    for name, inputs in ("q_value", (obs, action)), ("state_value", (obs,)):
        if whole and hasattr(agent, name):
            note(name, getattr(agent, name)(*inputs))
    for hook in hooks:
        hook.remove()
    return found
