"""Imports point one way, and cost only what is needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import plainrl
from tests.helpers.recordings import CLEAN
from tests.helpers.support import ROOT, SCRIPTS


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_by(path):
    """Every module that a file imports, or names to import_module, at its top or within a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (word.value for word in node.args[:1] if isinstance(word, ast.Constant))


MODULES = {module_name(path): path for path in (ROOT / "plainrl").rglob("*.py")}
IMPORTS = {name: set(imported_by(path)) for name, path in MODULES.items()}


def test_the_package_has_no_import_cycle():
    lazily = {f"plainrl.{name}" for name in (*plainrl.TOOLS.values(), *plainrl.FUNCTIONS.values())}
    graph = IMPORTS | {"plainrl": IMPORTS["plainrl"] | lazily}
    assert lazily <= MODULES.keys() <= set(TopologicalSorter(graph).static_order())


def test_one_module_touches_the_scripts_and_they_import_nothing_of_ours():
    assert {name for name, imports in IMPORTS.items() if imports & set(SCRIPTS)} <= {"plainrl.scripts"}
    assert not {name.split(".")[0] for imports in IMPORTS.values() for name in imports} & {"tests", "benchmarks"}
    for script in SCRIPTS:
        assert not {name.split(".")[0] for name in imported_by(ROOT / f"{script}.py")} & {"plainrl", *SCRIPTS}


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imported_by(path) if name.split(".")[-1].startswith("test_")], path


@pytest.mark.parametrize("words", ["--help", "convert log.csv log.npz"])
def test_torch_is_imported_only_for_what_needs_it(words):
    Path("log.csv").write_text(CLEAN)
    command = [sys.executable, "-X", "importtime", str(ROOT / "plainrl"), *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "plainrl.errors" in imported and "torch" not in imported
