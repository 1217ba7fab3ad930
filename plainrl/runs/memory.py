"""A policy with memory has a `state_size`, and policy(obs, state) gives (action, state).

The state is float32, [batch, state_size], and zeros at an episode's start.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from plainrl.errors import UsageError
from plainrl.randomness import own_randomness


def state_size(policy: nn.Module) -> int:
    """0 for one without memory, which may use that name for the size of its observation."""
    takes_state = len(inspect.signature(policy.forward).parameters) > 1
    return getattr(policy, "state_size", 0) if takes_state else 0


def step(policy: Callable[..., Any], obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The actions and the next state, for either kind of policy."""
    return policy(obs, state) if state.shape[1] else (policy(obs), state)


@torch.no_grad()
def layer_calls(policy: nn.Module, obs: Tensor) -> list[tuple[nn.Module, tuple, Any]]:
    """Each call of a module while the policy acts, with its inputs and its output. An argmax alone would hide much."""
    calls = []
    hooks = [layer.register_forward_hook(lambda *call: calls.append(call)) for layer in policy.modules()]
    try:
        with own_randomness(0):
            step(policy, obs, torch.zeros(1, state_size(policy)))
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def outputs(policy: nn.Module, obs: Tensor) -> list[bytes]:
    found = tree_leaves([output for _, _, output in layer_calls(policy, obs)])
    return [each.detach().double().numpy().tobytes() for each in found if isinstance(each, Tensor)]


def stray_memory(policy: nn.Module, obs_dim: int) -> str | None:
    """How a policy shows a memory that no tool could start anew with each episode, or carry from step to step."""
    _, *more = inspect.signature(policy.forward).parameters.values()
    needed = [each for each in more if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
    if not state_size(policy) and (needed or "state" in [each.name for each in more]):
        return "takes a state, and has no state_size"
    shape = getattr(policy, "obs_shape", (obs_dim,))
    one, other = torch.rand(2, 1, *shape, generator=torch.Generator().manual_seed(0))
    first, _, again = (outputs(policy, obs) for obs in (one, other, one))
    if first != again:
        return "keeps a memory inside itself, which would run on from one episode into the next"
    calls = layer_calls(policy, one)
    for layer in (layer for layer in policy.modules() if isinstance(layer, nn.RNNBase | nn.RNNCellBase)):
        seen = sum(given[0].numel() for called, given, _ in calls if called is layer and given)
        if seen == layer.input_size and not state_size(policy):  # One step, and not a whole history.
            return f"starts its {type(layer).__name__} anew on every step, so it would act without its memory"
    return None


def check_contract(policy: nn.Module, obs_dim: int, name: object) -> None:
    remedy = "give its Policy a state_size, and a forward(obs, state) that returns (action, state), as ppo_gru does"
    if problem := stray_memory(policy, obs_dim):
        raise UsageError(f"{name} {problem}; {remedy}.")
