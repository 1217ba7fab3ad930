"""Each script is whole by itself, and what they repeat is identical."""

import ast
import difflib
import itertools
import re
import sys
import tomllib

import pytest

from tests.helpers import sync
from tests.helpers.support import ROOT, SCRIPTS


def source(name):
    return (ROOT / f"{name}.py").read_text()


def definitions(name):
    return {name: found.lines for name, found in sync.definitions(source(name)).items()}


@pytest.mark.smoke
@pytest.mark.parametrize("one, other", list(itertools.combinations(SCRIPTS, 2)))
def test_repeated_plumbing_is_identical(one, other):
    first, second = definitions(one), definitions(other)
    shared = sorted(first.keys() & second.keys() - sync.MAY_DIFFER)
    assert "Run" in shared
    diffs = [difflib.unified_diff(first[n], second[n], f"{one}.{n}", f"{other}.{n}", lineterm="") for n in shared]
    diff = "\n".join(itertools.chain(*diffs))
    assert not diff, f"Run make sync FROM=the_changed_script.py\n{diff}"


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_definition_is_used(name):
    nodes = ast.walk(ast.parse(source(name)))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert definitions(name).keys() <= used


@pytest.mark.parametrize("name", SCRIPTS)
def test_imports_only_what_its_header_declares(name):
    declared = set(re.findall(r'"(\w+)>=', source(name).split('"""')[0]))
    imported = set()
    for node in ast.walk(ast.parse(source(name))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported |= {module.split(".")[0] for module in modules}
    assert imported - sys.stdlib_module_names == declared - {"tensorboard"}


def test_the_package_lists_every_script_and_tool_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    setuptools = project["tool"]["setuptools"]
    assert sorted(setuptools["py-modules"]) == sorted(SCRIPTS) == sorted(path.stem for path in ROOT.glob("*.py"))
    assert {f"{name}:main" for name in SCRIPTS} <= set(project["project"]["scripts"].values())
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tools/**/__init__.py")}
    assert set(setuptools["packages"]) == {f"plainrl_{package}" for package in packages}
