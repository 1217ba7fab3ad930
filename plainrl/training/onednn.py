"""A compiler pass that hands large matrix products to oneDNN, which on AMD's Zen 5 is twice as fast as MKL."""

import timeit
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends import mkldnn

SMALLEST = 128  # Products with a shorter side stay with the usual library.


def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    bias = plus if plus is not None and plus.shape == b.shape[1:] else None
    result = torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, "none", [], "")
    return result if plus is None or plus is bias else result.add_(plus)


torch.library.define("plainrl::matrix_product", "(Tensor a, Tensor b, Tensor? plus=None) -> Tensor")
torch.library.impl("plainrl::matrix_product", "cpu", product)
torch.library.register_fake("plainrl::matrix_product", lambda a, b, plus=None: a.new_empty(len(a), b.shape[1]))


def pays() -> bool:
    """By a wide margin, in a trial of some milliseconds, so that a machine always gives the same answer."""
    if not mkldnn.is_available():
        return False
    threads, square = torch.get_num_threads(), torch.ones(256, 256)
    torch.set_num_threads(1)  # A second thread would time the wait for a free core.
    products = [lambda: square @ square.T, lambda: product(square, square.T)]
    usual, onednn = np.min([[timeit.timeit(each, number=1) for each in products] for _ in range(20)], axis=0)
    torch.set_num_threads(threads)
    return bool(usual > 1.4 * onednn)


def in_use() -> AbstractContextManager[Any]:
    """For whatever is compiled inside it."""
    from torch._inductor import config  # This takes a second or two, which an eager run is spared.
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class UseOneDNN(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            for node in graph.nodes:
                if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not node.kwargs:
                    *plus, a, b = node.args
                    left, right = a.meta["val"], b.meta["val"]
                    if left.is_cpu and left.dtype == torch.float32 and min(*left.shape, *right.shape) >= SMALLEST:
                        node.target, node.args = torch.ops.plainrl.matrix_product.default, (a, b, *plus)

        def uuid(self) -> str:
            return "plainrl-onednn-2"  # Names this pass in the compile cache.

    return config.patch(post_grad_custom_post_pass=UseOneDNN())
