"""Constant learning rates for any agent, with the scripts' Adam or with torch.optim's optimisers."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from plainrl.randomness import own_randomness


def groups(script: ModuleType, agent: Any) -> Iterator[dict[str, Any]]:
    """Each set of parameters with a learning rate, in torch's form."""
    for module in agent.modules():
        if isinstance(module, script.Adam):
            yield {"params": module.weights, "lr": module.lr}
        for value in vars(module).values():
            yield from value.param_groups if isinstance(value, torch.optim.Optimizer) else ()


class Rates:
    """Those with which such an agent starts out, unless one is given for all."""

    def __init__(self, script: ModuleType, agent: Any, args: Any, lr: float | None) -> None:
        self.script, self.agent = script, agent
        with own_randomness(0):
            fresh = script.Agent(args, agent.spaces)
        self.values = [lr or float(group.get("initial_lr", group["lr"])) for group in groups(script, fresh)]
        policy = {id(weight) for weight in agent.policy.parameters()}
        self.of_policy = [{id(weight) in policy for weight in group["params"]} for group in groups(script, agent)]

    @property
    def joint(self) -> bool:
        """Whether one optimiser trains both the policy and something else."""
        return {True, False} in self.of_policy

    def set(self, policy_waits: bool) -> None:
        for group, value, of_policy in zip(groups(self.script, self.agent), self.values, self.of_policy, strict=True):
            value = 0.0 if policy_waits and True in of_policy else value
            group["lr"] = group["lr"].fill_(value) if isinstance(group["lr"], Tensor) else value
