"""What a run asks of torch and of the machine: the device, the precision, and convolutions that repeat."""

import pytest
import torch

from tests.helpers.stopping import crash_at
from tests.helpers.support import checkpoint, module, same_weights, small_run


@pytest.mark.parametrize("name", ["bcq_discrete", "td3"])  # All six have one or the other's set_up.
def test_mixed_precision_reaches_the_update_and_the_run_resumes_exactly(name, monkeypatch):
    seen, update = [], module(name).Agent.update
    mixed = {"precision": "mixed", "hidden_sizes": (24, 24), "eval_freq": 0}

    def watched(*given):
        seen.append(torch.get_float32_matmul_precision())
        return update(*given)

    monkeypatch.setattr(module(name).Agent, "update", watched)
    small_run(name, run_dir="whole", **mixed)
    crash_at(name, 30, monkeypatch, **mixed)
    small_run(name, resume=True, **mixed)
    assert set(seen) == {"medium"} and same_weights("run", "whole")
    assert torch.bfloat16 not in {tensor.dtype for tensor in checkpoint()["agent"].values()}
    small_run(name, run_dir="after", steps=20, eval_freq=0)
    assert seen[-1] == "highest"


@pytest.mark.parametrize("name", ["iql", "ppo"])
def test_a_gpu_that_this_torch_has_no_kernels_for_is_passed_over(name, monkeypatch):
    ones = torch.ones

    def failing(*size, device=None, **options):
        if "cuda" in str(device):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*size, device=device, **options)

    script, set_up = module(name), module(name).set_up

    def with_such_a_gpu(args):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch, "ones", failing)
            return set_up(args)

    monkeypatch.setattr(script, "set_up", with_such_a_gpu)
    small_run(name, device="auto")
    assert checkpoint()["settings"]["device"] == "cpu"
    with pytest.raises(script.UsageError, match="--device cuda.*no kernel image"):
        small_run(name, device="cuda", run_dir="other")


@pytest.mark.parametrize("name", ["ppo", "bcq_discrete"])
def test_the_scripts_with_convolutions_make_cudnn_deterministic(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    small_run(name, steps=10)
    assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
