"""What holds for each file in recipes/. tests/scripts/test_smoke.py trains, resumes and exports each, too."""

import ast
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import plainrl
from plainrl import scripts
from plainrl.sweeps.planning import plan
from tests.helpers.converting import plainrl as command
from tests.helpers.editing import BASES, fitting_options, written
from tests.helpers.support import flags, log_rows

every_recipe = pytest.mark.parametrize("name", scripts.RECIPES)


def source(name):
    return scripts.path(name).read_text()


@cache
def unused(text):
    """Functions, classes, constants, fields and attributes that nothing reads, and parameters likewise."""
    tree, made, read = ast.parse(text), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            (read if isinstance(node.ctx, ast.Load) else made).add(getattr(node, "id", None) or node.attr)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            made.add(node.name)
        if isinstance(node, ast.FunctionDef):
            inside = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            made |= {f"{node.name}({each.arg})" for each in node.args.args if each.arg not in {"self", *inside}}
    return made - read


def missing_flags(text):
    """Those that a message, a comment or a range check names, and Args lacks."""
    args = next(node for node in ast.parse(text).body if getattr(node, "name", "") == "Args")
    named = re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", re.sub("torchrun.*", "", text))
    named += re.findall(r'"(\w+)"', " ".join(re.findall(r"check_range\(self, (.*)", text)))
    return {word.replace("-", "_") for word in named} - set(re.findall(r"\w+", ast.unparse(args).replace("-", "_")))


@every_recipe
def test_nothing_is_left_over(name):
    text, base = source(name), BASES[name]
    for_the_tools = set().union(*(unused(source(script)) for script in scripts.NAMES))
    for_torch = {"deterministic"}
    assert unused(text) <= for_the_tools | for_torch and missing_flags(text) <= missing_flags(source(base))
    docstring = ast.get_docstring(ast.parse(text))
    assert f"{name}.py" in docstring and f" {base}.py --" not in docstring
    assert f'\nALGORITHM = "{name}"' in text


@every_recipe
def test_its_runs_work_with_every_tool_without_naming_its_file(name, capsys, real_export):
    script = written(name)
    options = fitting_options(script, run_dir=None, threads=None, eval_freq=0, steps=20)
    (job,) = plan(Path("sweep"), [1], [], 1, [f"{name}.py", *flags(options)])
    run = job.folder
    assert not command(*job.starter[job.starter.index("train") :], *job.words, "--run-dir", run)

    played = plainrl.evaluate.evaluate(plainrl.evaluate.Args((run,), episodes=1, seed=0))
    if not hasattr(script.Policy, "draw_noise"):
        assert played["policies"][0]["return"] == pytest.approx(float(log_rows(run)[-1]["eval_return"]), rel=1e-3)
    assert not command("collect", run, "--steps", 30, "--out", "played.npz")
    assert not command("export", run) and (run / "policy.onnx").exists()

    agent, data = plainrl.load(run), np.load("played.npz")
    chosen = agent.act(data["observations"])
    assert len(chosen[0] if agent.state_size else chosen) == 30
    capsys.readouterr()
    few = "--steps", 4, "--critic-warmup", 2, "--no-compile", "--threads", 1, "--eval-episodes", 1
    code = command("finetune", run, *few, "--run-dir", "tuned")
    assert capsys.readouterr().err.startswith("Error: ") and code == 2 if code else Path("tuned/policy.pt2").exists()
