"""The small models that the estimates fit to a log."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from tqdm import tqdm

from plainrl.errors import TrainingError


def least_squares(x: Tensor, y: Tensor) -> Tensor:
    """The weights for which x @ weights is nearest to y. The columns of x have about unit size."""
    x = x.double()
    ridge = 1e-6 * len(x) * torch.eye(x.shape[1])
    return torch.linalg.solve(x.T @ x + ridge, x.T @ y.double()).float()


class Ensemble(nn.Module):
    """Independent networks, stacked so that one batched product runs a layer of all of them.

    The activation is smooth, because ReLU's kinks leave errors at a resting state, where they add
    up step after step.
    """

    def __init__(self, members: int, *sizes: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for fan_in, fan_out in pairwise(sizes):
            limit = 1 / math.sqrt(fan_in)
            self.weights.append(torch.empty(members, fan_in, fan_out).uniform_(-limit, limit))
            self.biases.append(torch.empty(members, 1, fan_out).uniform_(-limit, limit))

    def forward(self, x: Tensor) -> Tensor:
        """[members, batch, inputs] or [batch, inputs] -> [members, batch, outputs]."""
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = nn.functional.silu(x) if depth else x.expand(len(weight), -1, -1)
            x = torch.baddbmm(bias, x, weight)
        return x


def batches(fold: Tensor, members: int, size: int) -> Callable[[], Tensor]:
    """Draws row numbers as [members, size]. Member m never gets a row whose fold is m."""
    unseen = fold == torch.arange(members)[:, None]
    seen_first = unseen.byte().argsort(stable=True)
    count = (~unseen).sum(1, keepdim=True)
    return lambda: seen_first.gather(1, (torch.rand(members, size) * count).long())


@torch.enable_grad()
def minimize(net: nn.Module, loss: Callable[[], Tensor], steps: int, lr: float, name: str) -> None:
    """Adam, with a learning rate that falls to 0 along a cosine. Afterwards the net is frozen."""
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for step in tqdm(range(steps), f"Fitting {name}", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        value = loss()
        if not value.isfinite():
            raise TrainingError(f"fitting {name} gave NaN or infinity; check the log's units and --fqe.lr.")
        value.backward()
        optimizer.step()
    net.requires_grad_(False)
