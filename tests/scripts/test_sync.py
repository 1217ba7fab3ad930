import shutil
from pathlib import Path

import pytest

from tests.helpers import sync
from tests.helpers.support import ROOT, SCRIPTS, files, run_main


@pytest.fixture(autouse=True)
def clone(in_empty_folder):
    for name in "iql.py", "td3.py", "ppo.py", "pyproject.toml":
        shutil.copy(ROOT / name, name)


def edit(old, new):
    source = Path("iql.py").read_text()
    assert old in source
    Path("iql.py").write_text(source.replace(old, new, 1))


def test_a_change_brings_its_helpers_and_imports_and_undoing_it_takes_them_away():
    before = files()
    edit("import csv\n", "import csv\nimport textwrap\n")
    edit(
        "def flag(", "def _dashed(text: str) -> str:\n    return textwrap.dedent(text).replace('_', '-')\n\n\ndef flag("
    )
    edit('name.replace("_", "-")\n', "_dashed(name)\n")
    edit("nn.ReLU()", "nn.SiLU()")
    assert sync.sync(Path("iql.py")) == [Path("td3.py"), Path("ppo.py")]
    for name in "td3.py", "ppo.py":
        source = Path(name).read_text()
        assert all(text in source for text in ("import textwrap", "def _dashed", '"--" + _dashed(name)'))
        assert "SiLU" not in source and "def read_file" not in source

    shutil.copy(ROOT / "iql.py", "iql.py")
    sync.sync(Path("iql.py"))
    assert {path: content for path, content in files().items() if path in before} == before


def test_a_wrong_source_changes_nothing(monkeypatch, capsys):
    edit("def flag(", "def flag((")
    before = files()
    for words, named in ([], "FROM=iql.py"), (["mine.py"], "FROM=iql.py"), (["iql.py"], "iql.py, line"):
        code, line = run_main("tools.sync", words, monkeypatch, capsys)
        assert code == 2 and named in line
    assert files() == before and set(sync.SCRIPTS) == set(SCRIPTS)
