import re

import pytest

from tests.helpers.support import ROOT


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.name)
def test_every_link_leads_to_a_file_and_a_heading(path):
    broken = []
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", path.read_text())
    ):
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


def test_every_page_that_the_code_names_exists():
    files = [
        *ROOT.glob("*.py"),
        *ROOT.glob("configs/*"),
        *ROOT.glob("plainrl/**/*.py"),
        *ROOT.glob("benchmarks/**/*.py"),
    ]
    named = {name for file in files for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [path.name for path in ROOT.glob("docs/*.md") if f"](docs/{path.name}" not in readme] == []
