"""The code and the Python names that the docs quote."""

import re
import textwrap
from pkgutil import resolve_name

import plainrl
from tests.helpers.pages import blocks, page
from tests.helpers.support import ROOT


def test_the_readme_quotes_the_update_of_iql_verbatim():
    excerpt = next(code for language, code in blocks((ROOT / "README.md").read_text()) if language == "python")
    assert len(excerpt.splitlines()) >= 15
    assert "\n" + textwrap.indent(excerpt, " " * 8) in (ROOT / "iql.py").read_text()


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
