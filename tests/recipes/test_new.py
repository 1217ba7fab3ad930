"""plainrl new, and keeping the diffs up to date."""

import difflib
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from plainrl import UsageError, files, scripts
from plainrl.training.new import base_of, patched, recipes, source
from tests.helpers.converting import plainrl
from tests.helpers.recipes import add, refresh
from tests.helpers.support import ROOT, SCRIPTS

GAMMA = "    gamma: float = 0.99"


@pytest.fixture
def clone(monkeypatch):
    """A repository with ppo.py and one recipe, mine, which changes the line of gamma."""
    for module in files, scripts:
        monkeypatch.setattr(module, "PACKAGE", Path("plainrl").absolute())
    subprocess.run(["git", "init", "--quiet"], check=True)
    shutil.copy(ROOT / "ppo.py", "ppo.py")
    Path("recipes").mkdir()
    Path("mine.py").write_text(source("ppo").replace('ALGORITHM = "ppo"', 'ALGORITHM = "mine"'))
    edit("mine.py", GAMMA, GAMMA + "9")
    add(Path("mine.py"), "ppo.py")


def edit(file, old, new):
    assert (text := Path(file).read_text()).count(old) == 1
    Path(file).write_text(text.replace(old, new))


def test_it_lists_the_choices(capsys):
    assert not plainrl("new") and not list(Path().iterdir())
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}
    assert list(rows) == [*SCRIPTS, *recipes()] and "Implicit Q-learning" in rows["iql"]
    assert all(f"From {base_of(name)}. " in rows[name] for name in recipes())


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


@pytest.mark.parametrize("seed", range(50))
def test_any_diff_gives_its_text_even_among_repeated_lines(seed):
    rng, choices = random.Random(seed), ["\n", "a\n", "-b\n", "+c\n", "@@ -1\n"]
    old = rng.choices(choices, k=60)
    new = [each for line in old for each in ([line] if rng.random() < 0.9 else rng.choices(choices, k=seed % 3))]
    assert patched("".join(old), "".join(difflib.unified_diff(old, new))) == "".join(new)


def test_a_recipe_needs_no_git_and_is_an_ordinary_diff(clone, monkeypatch, capsys):
    Path("mine.py").rename("wanted.py")
    shutil.copy("ppo.py", "mine.py")
    subprocess.run(["git", "apply", "recipes/mine.diff"], check=True)
    monkeypatch.setenv("PATH", "")
    assert not plainrl("new", "mine", "--out", "again.py")
    assert Path("again.py").read_text() == Path("mine.py").read_text() == Path("wanted.py").read_text()
    assert plainrl("mine") == 2 and "plainrl new mine" in capsys.readouterr().err


def test_a_change_beside_a_recipes_own_is_merged(clone, capsys):
    for old, new in ("    vf_coef: ", "    value_weight: "), ("    ent_coef: ", "    entropy_weight: "):
        edit("ppo.py", old, new)
        edit("mine.py", old, new)
        assert plainrl("new", "mine", "--out", "again.py") == 2 and "make recipes" in capsys.readouterr().err
        refresh()
        assert source("mine") == Path("mine.py").read_text()


def test_a_conflict_is_left_to_be_mended(clone):
    before, marked = Path("recipes/mine.diff").read_text(), Path("build/recipes/mine.py")
    edit("ppo.py", GAMMA, GAMMA + "5")
    with pytest.raises(UsageError, match=f"make recipe FILE={marked}"):
        refresh()
    with pytest.raises(UsageError, match="still has a conflict"):
        add(marked)
    assert Path("recipes/mine.diff").read_text() == before
    shutil.copy("mine.py", marked)
    add(marked)
    assert source("mine") == Path("mine.py").read_text() and not marked.exists()
