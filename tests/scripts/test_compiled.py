"""Compiling: its fallbacks, its choice of library, and that no update needs the host."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import iql
from tests.helpers.support import SCRIPTS, checkpoint, launch, module, same_weights, small_options, small_run
from tests.scripts.test_resume import crash_at, kill_and_resume

without_export = pytest.mark.usefixtures("without_export")


@without_export
def test_checkpoints_pass_between_compiled_and_eager(monkeypatch, capsys):
    small_run("bcq_discrete", run_dir="eager")
    for compile in True, False:
        crash_at("bcq_discrete", 30, monkeypatch, run_dir=str(compile), compile=compile)
        small_run("bcq_discrete", run_dir=str(compile), compile=not compile, resume=True)
        assert "no longer bit for bit" in capsys.readouterr().err
        torch.testing.assert_close(checkpoint(str(compile))["agent"], checkpoint("eager")["agent"], atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_products_give_the_same_gradients(monkeypatch):
    monkeypatch.setitem(iql._KEPT, "onednn", True)
    net, x = iql.mlp(128, [160], 128), torch.randn(144, 128)

    def gradients(x):  # Using the network twice adds a whole matrix to a product, where a layer adds only a row.
        return dict(enumerate(torch.autograd.grad(net(net(x)).square().mean(), list(net.parameters()))))

    with torch.no_grad():
        net[0].bias.normal_()
    compiled, _ = iql.compile_update(gradients, iql.Args(device="cpu"))
    torch.testing.assert_close(compiled(x), gradients(x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("first", [True, False])
@without_export
def test_a_resumed_run_keeps_its_library_of_products(first, monkeypatch):
    monkeypatch.setattr(iql, "_onednn_is_faster", lambda: first)
    small_run("iql", steps=20)
    monkeypatch.setattr(iql, "_onednn_is_faster", lambda: not first)
    small_run("iql", resume=True)
    assert checkpoint()["onednn"] == first == bool(iql.cpu_options()["post_grad_custom_post_pass"])
    small_run("iql", run_dir="new")
    assert checkpoint("new")["onednn"] != first


def test_each_compiled_update_keeps_its_own_settings_and_checks_its_inputs():
    def scaled_by(factor):
        return iql.compile_update(lambda x: {"sum": factor * x.sum()}, iql.Args(device="cpu"))[0]

    double, triple = scaled_by(2.0), scaled_by(3.0)
    calls = [(double, 4), (triple, 4), (double, 4), (double, 5)]
    assert [update(torch.ones(size))["sum"].item() for update, size in calls] == [8, 12, 8, 10]


def test_without_a_compiler_it_says_so_and_runs_eager(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert small_run("iql", compile=True)["compiled"] is False
    assert len([line for line in capsys.readouterr().err.splitlines() if "C++ compiler" in line]) == 1


@pytest.mark.long
def test_a_compiler_that_cannot_compile_costs_one_line_and_no_update():
    """It answers as g++ does, and fails on any source file, as one without C++20 or OpenMP would."""
    Path("g++").write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*|*.h*) echo "error: no C++20" >&2; exit 1;; esac\nexec g++ "$@"'
    )
    Path("g++").chmod(0o755)
    options = small_options("bcq_discrete", compile=True, eval_freq=0)
    with launch(
        "bcq_discrete",
        options,
        env={"CXX": str(Path.cwd() / "g++"), "TORCHINDUCTOR_CACHE_DIR": str(Path.cwd() / "cache")},
    ) as run:
        errors = run.communicate()[1]
    assert run.returncode == 0 and "Traceback" not in errors and errors.count("going on eager") == 1, errors
    small_run("bcq_discrete", run_dir="eager", eval_freq=0)
    assert same_weights("run", "eager") and not checkpoint()["facts"]["compiled"]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen |= {(t.device.type, t.dtype) for t in tree_leaves((args, result)) if torch.is_tensor(t) and t.dim()}
        return result


@pytest.mark.parametrize(
    "name, changes",
    [
        *((name, {}) for name in SCRIPTS),
        ("td3", {"env_id": "CartPole-v1"}),
        ("ppo", {"env_id": "Pendulum-v1"}),
        ("dql", {"horizon_steps": 3, "cond_steps": 2, "max_q_backup": True}),
    ],
)
@without_export
def test_the_update_never_reads_from_the_device(name, changes, monkeypatch):
    """Meta tensors have no values, so any read by the host raises."""
    script, calls = module(name), []
    update = script.Agent.update
    monkeypatch.setattr(script.Agent, "update", lambda *given: calls.append(given) or update(*given))
    small_run(name, steps=20, **changes)
    trained, *inputs = calls[-1]
    agent = script.Agent(trained.args, trained.spaces)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # As a move to a GPU keeps them.
    agent.to("meta")
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs)
    with Watch() as watch:
        metrics = agent.update(*inputs)
    assert all(value.is_meta and value.shape == () for value in metrics.values())
    assert {device for device, _ in watch.seen} == {"meta"} and ("meta", torch.float64) not in watch.seen


@pytest.mark.long
@pytest.mark.parametrize("name", ["dql", "bcq_discrete", "ddpg", "ppo"])  # test_devices.py has the other two.
@without_export
def test_a_killed_compiled_run_resumes(name):
    options = {"steps": 1500, "eval_freq": 0, "save_freq": 100, "log_freq": 100, "compile": True}
    small_run(name, run_dir="whole", **options)
    kill_and_resume(name, small_options(name, **options))
    assert same_weights("run", "whole")
