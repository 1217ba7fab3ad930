"""The update is one graph that never needs the host, and falls back to eager. test_devices.py really compiles."""

import copy
import math
import signal
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dql
from tests.helpers.editing import edited, run
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.stopping import crash_at, finish, kill_and_resume
from tests.helpers.support import (
    RECIPES,
    SCRIPTS,
    checkpoint,
    flags,
    launch,
    module,
    same_weights,
    small_options,
    small_run,
)

long = pytest.mark.long


def warnings_in(printed):
    return [line for line in printed.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.05])
def test_adam_is_torchs_adam(max_grad_norm):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    theirs = copy.deepcopy(ours)
    optimizer = dql.Adam(ours.parameters(), 0.01, max_grad_norm, eps=1e-5)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for x in torch.randn(30, 5, 3):
        optimizer.minimize(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or math.inf)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["bcq_discrete", *(pytest.param(x, marks=long) for x in SCRIPTS + RECIPES if x != "bcq_discrete")]
)
def test_the_update_is_one_graph_for_the_whole_run(name, monkeypatch):
    """Traced as the compiler would, but run as it is. TD3 and ReBRAC have a second graph, without the actor."""
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def without_inductor(*function, options=None, **given):
        return compile(*function, **given | {"backend": backend})

    monkeypatch.setattr(torch, "compile", without_inductor)
    assert small_run(name, compile=True, eval_freq=0)["compiled"] and len(graphs) == 1 + (name in ("td3", "rebrac"))


def test_on_a_gpu_the_graph_is_a_cuda_graph(monkeypatch):
    asked = {}
    monkeypatch.setattr(torch, "compile", lambda function, **given: asked.update(given) or function)
    with fake_gpu():
        small_run("iql", device="cuda", compile=True, steps=1, env_id=None)
    assert asked["fullgraph"] and asked["options"]["triton.cudagraphs"]


def test_a_ctrl_c_while_compiling_is_no_failure_to_compile(monkeypatch, capsys):
    """A terminal sends it to the C++ compiler too, which then fails."""
    compile = torch.compile

    def interrupted(graph, inputs):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("the C++ compiler died")

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=interrupted, fullgraph=True))
    monkeypatch.setattr("sys.argv", ["bcq_discrete.py", *flags(small_options("bcq_discrete", compile=True))])
    with pytest.raises(SystemExit) as stop:
        module("bcq_discrete").main()
    printed = capsys.readouterr().out
    assert stop.value.code == 130 and "--resume" in printed and not warnings_in(printed)


@pytest.mark.parametrize(
    "statement",
    [
        "v = v + 0 if v_loss > 1 else v",
        *(pytest.param(each, marks=long) for each in ("print(v_loss)", "breakpoint()")),
    ],
)
def test_what_cannot_be_compiled_costs_one_line_and_runs_eager(statement, monkeypatch, capsys):
    """The statement comes after V's step, which must be neither lost nor taken twice."""
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    step = "self.value_optimizer.minimize(v_loss)\n"
    assert not run(edited("iql", (step, f"{step}        {statement}\n")), compile=True)["compiled"]
    (line,) = warnings_in(capsys.readouterr().out)
    assert "eager" in line
    small_run("iql", run_dir="stock")
    assert same_weights("run", "stock")


@long
@pytest.mark.parametrize("compiler", ["absent", "g++"])
def test_a_missing_or_failing_compiler_costs_one_line_and_no_update(compiler):
    """The failing one answers as g++ does, and refuses any source file, as one without C++20 or OpenMP would."""
    Path("g++").write_text('#!/bin/sh\ncase "$*" in *.cpp*|*.h*) echo "no C++20" >&2; exit 1;; esac\nexec g++ "$@"')
    Path("g++").chmod(0o755)
    variables = {"CXX": str(Path.cwd() / compiler), "TORCHINDUCTOR_CACHE_DIR": str(Path.cwd() / "cache")}
    options = small_options("bcq_discrete", compile=True, eval_freq=0)
    with open("printed", "w") as printed, launch("bcq_discrete", options, variables, stdout=printed) as process:
        assert finish(process, 0) == ""
    (line,) = warnings_in(Path("printed").read_text())
    small_run("bcq_discrete", run_dir="eager", eval_freq=0)
    assert "eager" in line and same_weights("run", "eager")


@long
def test_checkpoints_pass_between_compiled_and_eager(monkeypatch):
    small_run("bcq_discrete", run_dir="eager")
    for compile in True, False:
        crash_at("bcq_discrete", 30, monkeypatch, run_dir=str(compile), compile=compile)
        assert small_run("bcq_discrete", run_dir=str(compile), compile=not compile, resume=True)["compiled"] != compile
        torch.testing.assert_close(checkpoint(str(compile))["agent"], checkpoint("eager")["agent"], atol=1e-4, rtol=0)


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
    assert all(value.is_meta for value in metrics.values())
    assert {device for device, _ in watch.seen} == {"meta"} and ("meta", torch.float64) not in watch.seen


@long
@pytest.mark.parametrize("name", ["dql", "bcq_discrete", "ddpg", "ppo"])  # test_devices.py has the other two.
def test_a_killed_compiled_run_resumes(name):
    options = {"steps": 1500, "eval_freq": 0, "save_freq": 100, "log_freq": 100, "compile": True}
    small_run(name, run_dir="whole", **options)
    kill_and_resume(name, small_options(name, **options))
    assert same_weights("run", "whole")
