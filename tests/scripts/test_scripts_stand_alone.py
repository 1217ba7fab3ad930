"""Each script is whole by itself, and what they repeat is identical."""

import ast
import difflib
import itertools
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helpers import sync
from tests.helpers.support import ROOT, SCRIPTS, files


def source(name):
    return (ROOT / f"{name}.py").read_text()


@pytest.mark.smoke
@pytest.mark.parametrize("one, other", list(itertools.combinations(SCRIPTS, 2)))
def test_shared_plumbing_is_identical(one, other):
    synced = sync.synced(ROOT / f"{one}.py", ROOT / f"{other}.py")
    diff = "\n".join(difflib.unified_diff(source(other).splitlines(), synced.splitlines(), other, one, lineterm=""))
    assert not diff, f"Run make sync FROM=the_changed_script.py\n{diff}"


def test_whatever_a_family_may_have_of_its_own_does_differ():
    texts = {}
    for script in SCRIPTS:
        lines = source(script).splitlines()
        for name, place in sync.definitions(source(script)).items():
            for key in {name, name.partition(".")[0]}:
                texts.setdefault(key, {}).setdefault(script, []).extend(lines[place])
    for family, names in sync.FAMILIES.items():
        for name in names:
            inside, outside = ([text for x, text in texts[name].items() if (x in family) == y] for y in (True, False))
            assert inside and outside and not any(text in outside for text in inside), (family, name)


def test_sync_copies_a_method_to_all_and_a_familys_version_only_to_the_family():
    for name in SCRIPTS:
        shutil.copy(ROOT / f"{name}.py", f"{name}.py")
    before, text = files(), source("td3")
    for line in "def best(self) -> float:\n", "def save(self) -> None:\n", "def sample(self, obs: Tensor) -> Tensor:\n":
        text = text.replace(line, f"{line}        # Changed: {line.split()[1]}\n")
    Path("td3.py").write_text(text)
    assert len(sync.sync(Path("td3.py"))) == 5
    changed = {name: re.findall(r"# Changed: (\w+)", Path(f"{name}.py").read_text()) for name in SCRIPTS}
    assert changed == dict.fromkeys(SCRIPTS, ["best"]) | {"ddpg": ["best", "save"], "td3": ["sample", "best", "save"]}

    Path("td3.py").write_text(source("td3"))
    sync.sync(Path("td3.py"))
    assert files() == before


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_definition_is_used_and_none_has_an_underscore_name(name):
    nodes, defined = ast.walk(ast.parse(source(name))), sync.definitions(source(name))
    read = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in read}
    assert {each for each in defined if "." not in each} <= used
    assert not [each for each in defined if re.search(r"(^|\.)_[^_]", each)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_imports_only_what_its_header_declares(name):
    declared = set(tomllib.loads(re.search(r"# (dependencies = .*)", source(name))[1])["dependencies"])
    imported = set()
    for node in ast.walk(ast.parse(source(name))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported |= {module.split(".")[0] for module in modules}
    assert imported - sys.stdlib_module_names == {each.split(">")[0] for each in declared} - {"tensorboard"}


def test_the_scripts_are_the_only_top_level_files_and_all_are_installed():
    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert sorted(installed) == sorted(SCRIPTS) == sorted(sync.SCRIPTS) == sorted(x.stem for x in ROOT.glob("*.py"))
