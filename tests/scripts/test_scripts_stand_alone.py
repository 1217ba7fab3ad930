"""Each script and recipe is plain and whole by itself, and what they repeat is identical."""

import ast
import difflib
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helpers import sync
from tests.helpers.support import RECIPES, ROOT, SCRIPTS, files, script_path

EVERY = SCRIPTS + RECIPES


def source(name):
    return script_path(name).read_text()


@pytest.mark.smoke
@pytest.mark.parametrize("one", EVERY)
def test_shared_plumbing_is_identical(one):
    for other in EVERY[EVERY.index(one) + 1 :] or EVERY[:1]:
        synced = sync.synced(script_path(one), script_path(other))
        diff = "\n".join(difflib.unified_diff(source(other).splitlines(), synced.splitlines(), other, one, lineterm=""))
        assert not diff, f"Run make sync FROM=the_changed_script.py\n{diff}"


def test_whatever_a_family_may_have_of_its_own_does_differ():
    texts = {}
    for script in EVERY:
        lines = source(script).splitlines()
        for name, place in sync.definitions(source(script)).items():
            for key in {name, name.partition(".")[0]}:
                texts.setdefault(key, {}).setdefault(script, []).extend(lines[place])
    for family, names in sync.FAMILIES.items():
        for name in names.split():
            inside, outside = (
                [text for x, text in texts[name].items() if (x in family.split()) == y] for y in (True, False)
            )
            assert inside and outside and not any(text in outside for text in inside), (family, name)


@pytest.mark.parametrize("changed", ["td3.py", "recipes/sac.py"])
def test_sync_copies_a_method_to_all_and_a_familys_version_only_to_the_family(changed, monkeypatch):
    Path("recipes").mkdir()
    copies = {name: Path(shutil.copy(script_path(name), script_path(name).relative_to(ROOT))) for name in EVERY}
    before, text = files(), Path(changed).read_text()
    marked = re.sub(r"(    def (best_return|save|sample)\(.*\n)", r"\1        # Changed: \2\n", text)
    monkeypatch.setattr(sys, "argv", ["sync", changed])

    Path(changed).write_text(marked)
    sync.main()
    for name, copy in copies.items():
        expected = ["sample"] * (copy == Path(changed)) + ["best_return"] + ["save"] * (name in ("td3", "ddpg", "sac"))
        assert re.findall(r"# Changed: (\w+)", copy.read_text()) == expected, name

    Path(changed).write_text(text)
    sync.main()
    assert files() == before


@pytest.mark.parametrize("name", EVERY)
def test_every_definition_is_used_and_none_has_an_underscore_name(name):
    nodes, defined = ast.walk(ast.parse(source(name))), sync.definitions(source(name))
    read = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in read}
    assert {each for each in defined if "." not in each} <= used
    assert not [each for each in defined if re.search(r"(^|\.)_[^_]", each)]


@pytest.mark.parametrize("name", EVERY)
def test_imports_only_what_its_header_declares(name):
    header = re.search(r"# /// script\n(.*?)# ///\n", source(name), re.DOTALL)[1]
    declared = set(tomllib.loads(header.replace("# ", ""))["dependencies"])
    imported = set()
    for node in ast.walk(ast.parse(source(name))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported |= {module.split(".")[0] for module in modules}
    assert imported - sys.stdlib_module_names == {each.split(">")[0] for each in declared} - {"tensorboard"}


def test_the_scripts_are_the_only_top_level_files_and_all_are_installed():
    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert sorted(installed) == sorted(SCRIPTS) == sorted(sync.SCRIPTS) == sorted(x.stem for x in ROOT.glob("*.py"))


def is_packed(node):
    """An assignment inside an expression, several assignments in one, or a choice inside a choice."""
    if isinstance(node, ast.Assign):
        return isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    if isinstance(node, ast.IfExp):
        return sum(isinstance(inner, ast.IfExp) for inner in ast.walk(node)) > 1
    return isinstance(node, ast.NamedExpr)


def lapses(text):
    """The share of statements that are heavy, with 20 expressions or more, and the packed and the wide lines."""
    nodes = list(ast.walk(ast.parse(text)))
    simple = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr | ast.Raise | ast.Assert
    docstrings = {node for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)}
    statements = [node for node in nodes if isinstance(node, simple) and node not in docstrings]
    heavy = [node for node in statements if sum(isinstance(inner, ast.expr) for inner in ast.walk(node)) >= 20]
    packed = sorted(node.lineno for node in nodes if is_packed(node))
    wide = [number for number, line in enumerate(text.splitlines(), 1) if len(line) > 100]
    return len(heavy) / len(statements), packed, wide


@pytest.mark.parametrize("name", EVERY)
def test_few_statements_are_heavy_and_no_line_is_packed_or_wide(name):
    heavy, packed, wide = lapses(source(name))
    assert heavy <= 0.03 and not packed and not wide


def test_that_check_finds_each_lapse():
    lines = ["a, b = b, a", "print(a := 1)", "a = 1 if a else 2 if b else 3", "a = b" + " + b" * 30, '"""Prose."""']
    assert lapses("\n".join(lines)) == (1 / 4, [1, 2, 3], [4])
