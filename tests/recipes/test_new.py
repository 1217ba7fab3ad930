"""plainrl new."""

from pathlib import Path

import pytest

from plainrl import scripts
from tests.helpers.converting import plainrl
from tests.helpers.support import ROOT


def test_it_lists_the_choices(capsys):
    assert not plainrl("new") and not list(Path().iterdir())
    rows = {line.split()[0]: line for line in capsys.readouterr().out.split("\n\n")[0].splitlines()}
    assert list(rows) == scripts.STOCK and "Implicit Q-learning" in rows["iql"] and "Soft" in rows["sac"]


def test_a_recipe_is_copied_as_it_lies():
    assert not plainrl("new", "sac")
    assert Path("sac.py").read_bytes() == (ROOT / "recipes" / "sac.py").read_bytes()


def test_a_plain_copy():
    assert not plainrl("new", "bcq-discrete") and not plainrl("new", "iql", "--out", "new/my_iql.py")
    assert Path("bcq_discrete.py").read_bytes() == (ROOT / "bcq_discrete.py").read_bytes()
    assert Path("new/my_iql.py").read_bytes() == (ROOT / "iql.py").read_bytes()


@pytest.mark.parametrize(
    "words, cause",
    [
        ("new iql", "iql.py already exists"),
        ("new td3 --out iql.py", "iql.py already exists"),
        ("new td3 --out link.py", "link.py already exists"),
        ("new td3 --out notes.txt", "name a .py file"),
        ("new td3 --out iql.py/td3.py", "cannot write in"),
        ("new ddgp", "write ddpg"),
        ("new --out mine.py", "name one of iql"),
    ],
)
def test_it_refuses_and_changes_nothing(words, cause, capsys):
    Path("iql.py").write_text("my work")
    Path("link.py").symlink_to("elsewhere.py")
    assert plainrl(*words.split()) == 2 and cause in capsys.readouterr().err
    assert sorted(map(str, Path().iterdir())) == ["iql.py", "link.py"] and Path("iql.py").read_text() == "my work"
