"""A compiler pass that hands large matrix products to oneDNN, which on AMD's Zen 5 is twice as fast as MKL.

With mixed precision it rounds them to bfloat16, since torch's own setting gains nothing on that CPU.
"""

import timeit
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends import mkldnn
from torch.fx import Node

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


def has_bfloat16() -> bool:
    return mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def round_to_bfloat16(node: Node) -> None:
    """The casts are nodes of their own, so that the compiler fuses them with their neighbours."""

    def call(target: Any, *inputs: Any) -> Node:
        new = node.graph.call_function(target, inputs)
        new.meta["val"] = target(*(x.meta["val"] if isinstance(x, Node) else x for x in inputs))
        return new

    cast, (*plus, a, b) = torch.ops.prims.convert_element_type.default, node.args
    with node.graph.inserting_before(node), node.meta["val"].fake_mode:
        rounded = call(torch.ops.aten.mm.default, call(cast, a, torch.bfloat16), call(cast, b, torch.bfloat16))
        result = call(cast, rounded, torch.float32)
        node.replace_all_uses_with(call(torch.ops.aten.add.Tensor, result, *plus) if plus else result)
    node.graph.erase_node(node)


def is_large_product(node: Any) -> bool:
    if node.target not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or node.kwargs:
        return False
    left, right = (factor.meta["val"] for factor in node.args[-2:])
    return left.is_cpu and left.dtype == torch.float32 and min(*left.shape, *right.shape) >= SMALLEST


def in_use(precision: str) -> AbstractContextManager[Any]:
    """For whatever is compiled inside it."""
    from torch._inductor import config  # This takes a second or two, which an eager run is spared.
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class UseOneDNN(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            for node in filter(is_large_product, list(graph.nodes)):
                if precision == "mixed":
                    round_to_bfloat16(node)
                else:
                    *plus, a, b = node.args
                    node.target, node.args = torch.ops.plainrl.matrix_product.default, (a, b, *plus)

        def uuid(self) -> str:
            return f"plainrl-onednn-{precision}"  # Names this pass in the compile cache.

    return config.patch(post_grad_custom_post_pass=UseOneDNN())
