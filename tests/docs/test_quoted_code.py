"""The code and the Python names that the docs quote."""

import re
import textwrap
from pkgutil import resolve_name

import plainrl
from tests.helpers import worked_edits
from tests.helpers.pages import blocks, page
from tests.helpers.support import ROOT


def test_the_readme_quotes_the_update_of_iql_verbatim():
    excerpt = next(code for language, code in blocks((ROOT / "README.md").read_text()) if language == "python")
    assert len(excerpt.splitlines()) >= 15
    assert "\n" + textwrap.indent(excerpt, " " * 8) in (ROOT / "iql.py").read_text()


def test_the_worked_edits_are_those_that_the_tests_run():
    diffs = "".join(code for language, code in blocks(page("modifying.md")) if language == "diff").splitlines()
    edits = [worked_edits.WRAPPER, worked_edits.TD3_COST, worked_edits.PPO_COST, worked_edits.TD3_PRIORITIES]
    tested = set()
    for name, edit in zip(["td3", "td3", "ppo", "td3"], edits, strict=True):
        before = after = (ROOT / f"{name}.py").read_text()
        for old, new in edit:
            after = after.replace(old, new, 1)
        tested |= set(after.splitlines()) - set(before.splitlines())
    assert {line[1:] for line in diffs if line.startswith("+")} == tested


def test_the_names_meant_for_use_exist():
    rows = re.findall(r"(?m)^\| (`[^|]+) \| (`[^|]+) \|", page("modifying.md").partition("## Names")[2])
    assert len(rows) > 5
    for modules, listed in rows:
        for module in re.findall(r"`([\w.]+)`", modules):
            assert [name for name in re.findall(r"`(\w+)", listed) if not hasattr(resolve_name(module), name)] == []


def test_each_tool_is_listed_and_has_args_and_a_function_of_its_name():
    names = page("modifying.md").partition("## Names")[2]
    for tool in plainrl.TOOLS:
        assert f"`{tool}`" in names and {"Args", tool} <= set(dir(getattr(plainrl, tool)))
