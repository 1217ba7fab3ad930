"""A policy as a pure function of named tensors, and random inputs for it."""

from typing import Any

import torch
from torch import Tensor, nn

from plainrl.errors import require
from plainrl.randomness import own_randomness
from plainrl.runs.policies import Columns, SavedPolicy

Inputs = dict[str, Tensor]
Outputs = Tensor | tuple[Tensor, Tensor]  # The actions, and from a policy with memory also the next state.


class NoiseAsInput(nn.Module):
    """A policy with draw_noise and act, such as Diffusion-QL's. It then gives the same action in every runtime."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Tensor, noise: Tensor, uniform: Tensor | None = None) -> Tensor:
        return self.policy.act(obs, noise) if uniform is None else self.policy.act(obs, noise, uniform)


class MembersAsInputs(nn.Module):
    """A policy that sees pictures, with an input for each member of its observation."""

    def __init__(self, policy: nn.Module, count: int) -> None:
        super().__init__()
        self.policy, self.count = policy, count

    def forward(self, *inputs: Tensor) -> Outputs:
        members, state = inputs[: self.count], inputs[self.count :]
        return self.policy(torch.cat([member.flatten(1).float() for member in members], dim=1), *state)


def pure(policy: SavedPolicy) -> nn.Module:
    """Takes the values of example_inputs, in their order."""
    module: Any = policy.module if policy.table is None else Columns(policy.module, policy.table).eval()
    if sees_pictures(policy):
        return MembersAsInputs(module, len(policy.spaces.obs_parts)).eval()
    if not hasattr(module, "draw_noise"):
        return module
    require(not policy.state_size, "the Policy has both a draw_noise and a memory; deploy policy.pt2 instead.")
    with own_randomness(1):
        obs = example_inputs(policy, 7)["obs"]
    with own_randomness(0):
        wanted = module(obs)
    with own_randomness(0):
        noise = draw_noise(module, obs)
        same = hasattr(module, "act") and len(noise) <= 2 and torch.equal(module.act(obs, *noise), wanted)
    rule = "forward(obs) must equal act(obs, *draw_noise(obs)), with one or two tensors of noise"
    require(same, f"the Policy has a draw_noise, so {rule}; move the rest of forward into act, or deploy policy.pt2.")
    return NoiseAsInput(module).eval()


def named(outputs: Outputs) -> dict[str, Tensor]:
    return {"action": outputs} if isinstance(outputs, Tensor) else {"action": outputs[0], "next_state": outputs[1]}


def standardizer(policy: SavedPolicy) -> nn.Module | None:
    return next((module for name, module in policy.module.named_modules() if name.endswith("standardize")), None)


def sees_pictures(policy: SavedPolicy) -> bool:
    return any("shape" in part for part in policy.spaces.obs_parts)


def draw_noise(module: Any, obs: Tensor) -> tuple[Tensor, ...]:
    noise = module.draw_noise(obs) if hasattr(module, "draw_noise") else ()
    return (noise,) if isinstance(noise, Tensor) else tuple(noise)


def example_inputs(policy: SavedPolicy, batch: int) -> Inputs:
    """Random observations, spread like the training data where the policy records how that was."""
    obs, parts = torch.randn(batch, *policy.obs_shape), policy.spaces.obs_parts
    numbers = obs[..., sum(part["size"] for part in parts if "shape" in part) :]  # Pictures come first.
    scaler: Any = standardizer(policy)
    if getattr(getattr(scaler, "std", None), "shape", None) == numbers.shape[-1:]:
        numbers.mul_(scaler.std.nan_to_num(posinf=0.0)).add_(scaler.mean)
    state = {"state": torch.randn(batch, policy.state_size).tanh()} if policy.state_size else {}
    if not sees_pictures(policy):
        return dict(zip(("obs", "noise", "uniform"), (obs, *draw_noise(policy.module, obs)), strict=False)) | state
    members = {}
    for part, member in zip(parts, obs.split([part["size"] for part in parts], dim=1), strict=True):
        if "shape" in part:
            member = (part["high"] * member.sigmoid()).round().unflatten(1, part["shape"])
        name = part["key"].removeprefix("obs/")
        members["obs_" * (name in state) + name] = member.to(getattr(torch, part.get("dtype", "float32"))).contiguous()
    return (members if len(members) > 1 else {"obs": members.popitem()[1]}) | state
