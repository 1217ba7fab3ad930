"""--precision mixed."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.support import SCRIPTS, checkpoint, module, same_weights, small_run
from tests.scripts.test_resume import crash_at

MIXED = {"precision": "mixed", "hidden_sizes": (24, 24), "eval_freq": 0}


class Layers(TorchDispatchMode):
    """The inputs, outputs and type of each linear layer that runs."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default:
            self.seen.add((*args[2].shape, args[2].dtype))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.usefixtures("without_export")
def test_only_hidden_products_are_in_bfloat16_and_the_run_resumes_exactly(name, monkeypatch):
    layers, update = Layers(), module(name).Agent.update

    def watched(*given):
        with layers:
            return update(*given)

    monkeypatch.setattr(module(name).Agent, "update", watched)
    small_run(name, run_dir="whole", **MIXED)
    assert {(i, o) for i, o, kind in layers.seen if kind == torch.bfloat16} == {(24, 24)}
    assert (24, 24, torch.float32) not in layers.seen
    assert torch.bfloat16 not in {tensor.dtype for tensor in checkpoint("whole")["agent"].values()}
    crash_at(name, 30, monkeypatch, **MIXED)
    small_run(name, resume=True, **MIXED)
    assert same_weights("run", "whole")


@pytest.mark.parametrize("side, expected", [(10, ["3"]), (84, ["0", "2", "4", "7"])])
def test_an_encoders_last_layer_is_hidden_and_a_small_first_layer_is_left(side, expected):
    ppo = module("ppo")
    encoder, head = ppo.convolutions(4, side, side), ppo.mlp(3, 1, ppo.Args(hidden_sizes=(256,)), 1.0)
    ppo._in_mixed_precision(print, [encoder, head], ppo.Args(device="cpu"))
    marked = [name for name, weight in encoder.named_parameters() if hasattr(weight, "in_bfloat16")]
    assert marked == [f"{index}.weight" for index in expected]
    assert not any(hasattr(weight, "in_bfloat16") for weight in head.parameters())


def test_the_exported_policy_is_float32():
    small_run("iql", **MIXED)
    assert "bfloat16" not in str(torch.export.load("run/policy.pt2"))


@pytest.mark.parametrize("flags, warned", [("avx2", True), ("avx2 avx512_bf16", False)])
@pytest.mark.usefixtures("without_export")
def test_a_cpu_without_bfloat16_is_named(flags, warned, monkeypatch, capsys):
    read = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path, **k: flags if path.name == "cpuinfo" else read(path, **k))
    small_run("iql", **MIXED)
    assert ("will be slower" in capsys.readouterr().err) == warned
