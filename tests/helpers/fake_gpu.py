"""A GPU that exists only as a label on each tensor's storage. It raises where CUDA would, and computes on the CPU.

Neither torch.compile nor torch.export runs on it.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def labelled(tensor, on_gpu):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().is_on_gpu = on_gpu
    return tensor


def names_gpu(device):
    return str(device).startswith("cuda")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def moved(tensor, *args, copy=False, **kwargs):
    """Tensor.to. A move is a copy, as it is between real devices."""
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    to_gpu = is_on_gpu(tensor) if device is None else names_gpu(device)
    result = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != is_on_gpu(tensor))
    return labelled(result, to_gpu)


class Placing(TorchFunctionMode):
    """The calls that put a tensor on a device, or ask where it is."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == Tensor.device.__get__ and is_on_gpu(args[0]):
            return torch.device("cuda:0")
        if function is Tensor.to:
            return moved(*args, **kwargs)
        if function is Tensor.cpu:
            return moved(args[0], "cpu")
        if function in (Tensor.numpy, Tensor.__array__) and is_on_gpu(args[0]):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return moved(args[0].detach(), "cpu").numpy()
        if function in (Tensor.__deepcopy__, Tensor.new_tensor):
            return labelled(function(*args, **kwargs), is_on_gpu(args[0]))
        if names_gpu(kwargs.get("device")) and function is not torch._C._nn._parse_to:
            return moved(function(*args, **kwargs | {"device": "cpu"}), "cuda")
        return function(*args, **kwargs)


def may_mix(operation, args, inputs):
    """Whether CUDA accepts these inputs, of which at least one is on the GPU."""
    if operation._schema.is_mutable and not is_on_gpu(inputs[0]):
        return False
    if operation.overloadpacket in INDEXING:  # The indices may be on the CPU, but not what they index.
        return is_on_gpu(args[0]) and all(is_on_gpu(values) or values.ndim == 0 for values in tensors_in(args[2:]))
    return all(is_on_gpu(tensor) or tensor.ndim == 0 for tensor in inputs)


class Computing(TorchDispatchMode):
    """Each operation needs its inputs on one device, and leaves its results there."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        inputs = tensors_in((args, kwargs))
        if operation.overloadpacket in (aten.copy_, aten._has_compatible_shallow_copy_type):  # These span devices.
            return operation(*args, **kwargs or {})
        uses_gpu = any(map(is_on_gpu, inputs))
        if uses_gpu and not may_mix(operation, args, inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device: {operation}")
        result = operation(*args, **kwargs or {})
        is_backward = torch._C._current_graph_task_id() != -1  # Autograd makes its zeros on the gradient's device.
        if uses_gpu or is_backward:
            for tensor in tensors_in(result):
                labelled(tensor, True)
        return result


@contextmanager
def fake_gpu():
    """Within this, device="cuda" works."""
    with pytest.MonkeyPatch.context() as patch, Placing(), Computing():
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(torch.cuda, "get_rng_state", lambda: torch.zeros(16, dtype=torch.uint8))
        patch.setattr(torch.cuda, "set_rng_state", lambda state: None)
        yield
