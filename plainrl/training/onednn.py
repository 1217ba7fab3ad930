"""A compiler pass that hands matrix products to oneDNN, which on AMD's Zen 5 is twice as fast as MKL.

With mixed precision it rounds the large ones to bfloat16, since torch's own setting gains nothing on that CPU.
"""

import timeit
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends import mkldnn
from torch.fx import Node

aten = torch.ops.aten
prims = torch.ops.prims
SMALLEST = 16  # Products with a shorter side stay with the usual library.
SMALLEST_ROUNDED = 128  # And with a shorter side than this, they stay in float32.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    activation = "relu" if relu else "none"
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


torch.library.define("plainrl::linear", "(Tensor x, Tensor weight, Tensor? bias=None, bool relu=False) -> Tensor")
torch.library.impl("plainrl::linear", "cpu", linear)
torch.library.register_fake("plainrl::linear", lambda x, weight, *_: x.new_empty(len(x), len(weight)))


def pays() -> bool:
    """By a wide margin, in a trial of some milliseconds, so that a machine always gives the same answer."""
    if not mkldnn.is_available():
        return False
    threads, square = torch.get_num_threads(), torch.ones(256, 256)
    torch.set_num_threads(1)  # A second thread would time the wait for a free core.
    products = [lambda: square @ square.T, lambda: linear(square, square)]
    usual, onednn = np.min([[timeit.timeit(each, number=1) for each in products] for _ in range(20)], axis=0)
    torch.set_num_threads(threads)
    return bool(usual > 1.4 * onednn)


def has_bfloat16() -> bool:
    return mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def call(target: Any, *inputs: Any, **options: Any) -> Node:
    """Add a node to the graph. The compiler fuses such nodes with their neighbours."""
    values = [x.meta["val"] if isinstance(x, Node) else x for x in inputs]
    node = inputs[0].graph.call_function(target, inputs, options)
    node.meta["val"] = target(*values, **options)
    return node


def transposed(x: Node) -> Node:
    return call(aten.permute.default, x, [1, 0])


def dense(x: Node) -> Node:
    """The compiler's own copy is vectorised. oneDNN is 20 times slower on a padded layout."""
    copy = call(aten.clone.default, x, memory_format=torch.contiguous_format)
    return call(prims.inductor_force_stride_order.default, copy, [x.meta["val"].shape[1], 1])


def replace(node: Any, precision: str) -> None:
    """The node computes a @ b, and may add a third term."""
    *plus, a, b = node.args
    rows, inner = a.meta["val"].shape
    columns = b.meta["val"].shape[1]
    shortest = min(rows, inner, columns)
    is_dense = a.meta["val"].is_contiguous()
    last = node
    if shortest == 1:  # A value head. As a sum, it fuses with its neighbours.
        pairs = call(aten.mul.Tensor, call(aten.unsqueeze.default, a, 2), b)
        result = call(aten.sum.dim_IntList, pairs, [1])
    elif shortest < SMALLEST:
        return
    elif shortest >= SMALLEST_ROUNDED and precision == "mixed":
        cast = prims.convert_element_type.default
        rounded = [call(cast, factor, torch.bfloat16) for factor in (a, b)]
        result = call(cast, call(aten.mm.default, *rounded), torch.float32)
    elif not is_dense and columns < rows:  # A first layer's gradient: copy the smaller factor.
        result = transposed(call(torch.ops.plainrl.linear.default, dense(transposed(b)), a))
    else:
        bias = plus.pop() if plus and plus[0].meta["val"].shape == (columns,) else None
        users = list(node.users)
        relu = not plus and [user.target for user in users] == [aten.relu.default]
        x = a if is_dense else dense(a)
        result = call(torch.ops.plainrl.linear.default, x, transposed(b), bias, relu)
        last = users[0] if relu else node
    last.replace_all_uses_with(call(aten.add.Tensor, result, *plus) if plus else result)
    if last is not node:
        node.graph.erase_node(last)
    node.graph.erase_node(node)


def is_product(node: Any) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    return node.meta["val"].is_cpu and node.meta["val"].dtype == torch.float32


def in_use(precision: str) -> AbstractContextManager[Any]:
    """For whatever is compiled inside it."""
    from torch._inductor import config  # This takes a second or two, which an eager run is spared.
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class UseOneDNN(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            for node in list(filter(is_product, graph.nodes)):
                with graph.inserting_before(node), node.meta["val"].fake_mode:
                    replace(node, precision)

        def uuid(self) -> str:
            return f"plainrl-linear-{precision}"  # Names this pass in the compile cache.

    return config.patch(post_grad_custom_post_pass=UseOneDNN())
