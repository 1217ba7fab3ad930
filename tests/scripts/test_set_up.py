"""What a run asks of torch and of the machine: the device, the precision, and convolutions that repeat."""

from pathlib import Path

import pytest
import torch

from tests.helpers.support import module, small_run


@pytest.mark.parametrize("name", ["iql", "td3", "ppo_pixels", "ppo_distributed"])  # Each has another set_up.
@pytest.mark.parametrize("precision, uses_tf32", [("float32", False), ("mixed", True)])
def test_the_precision_holds_for_products_and_for_cudnn_and_never_for_the_cpu(name, precision, uses_tf32, monkeypatch):
    seen, update, backends = set(), module(name).Agent.update, torch.backends

    def watched(*given):
        seen.add((backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32))
        assert backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
        return update(*given)

    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = not uses_tf32
    monkeypatch.setattr(module(name).Agent, "update", watched)
    small_run(name, precision=precision, steps=12)
    assert seen == {(uses_tf32, uses_tf32)}


@pytest.mark.parametrize("name", ["iql", "ppo"])
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_that_this_torch_has_no_kernels_for_is_refused(name, device, monkeypatch):
    ones = torch.ones

    def failing(*size, device=None, **options):
        if "cuda" in str(device):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", failing)
    with pytest.raises(module(name).UsageError, match="--device cuda.*no kernel image.*use cpu"):
        small_run(name, device=device)
    assert not Path("run").exists()


def test_another_gpu_is_chosen_before_any_tensor_is_made(monkeypatch):
    """Or the first GPU is opened too."""
    calls, ones = [], torch.ones
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch, "ones", lambda *size, device: calls.append("tensor") or ones(*size))
    module("iql").set_up(module("iql").Args(device="cuda:1"))
    assert calls == ["cuda:1", "tensor"]


@pytest.mark.parametrize("name", ["ppo_pixels", "bcq_pixels"])
def test_the_scripts_with_convolutions_make_cudnn_deterministic(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    small_run(name, steps=10)
    assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
