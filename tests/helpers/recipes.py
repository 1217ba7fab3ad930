"""Write the diffs in recipes/.

    make recipe FILE=sac.py FROM=td3.py    turns an edited script into recipes/sac.diff; FROM is for a new recipe
    make recipes                           brings every diff up to date after a script has changed

A diff's index line names the text that it was made from. Git keeps that text, which makes a three-way merge possible.
"""

import difflib
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from plainrl import scripts
from plainrl.errors import exit_codes, require
from plainrl.training.new import base_of, patched, recipes, source


def git(*words: object, given: str = "") -> subprocess.CompletedProcess:
    command = ["git", *map(str, words)]
    return subprocess.run(command, cwd=scripts.path("ppo").parent, input=given, capture_output=True, encoding="utf-8")


def blob(text: str) -> str:
    """Git's name for a text."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content := text.encode()), content)).hexdigest()[:12]


def diff_of(name: str, base: str, text: str) -> str:
    old = source(base)
    lines = difflib.unified_diff(old.splitlines(True), text.splitlines(True), f"a/{base}.py", f"b/{name}.py")
    return f"index {blob(old)}..{blob(text)}\n" + "".join(lines)


def save(name: str, base: str, text: str) -> None:
    git("hash-object", "-w", "--stdin", given=source(base))  # The script may change again before it is committed.
    diff, file = diff_of(name, base, text), scripts.path(base).parent / "recipes" / f"{name}.diff"
    if not file.exists() or file.read_text("utf-8") != diff:
        file.write_text(diff, "utf-8")
        print(f"Wrote recipes/{file.name}: +{diff.count(chr(10) + '+') - 1} -{diff.count(chr(10) + '-') - 1} lines")


def merged(name: str, base: str) -> tuple[str, bool]:
    """The recipe with the script's changes, and whether there was no conflict."""
    diff = recipes()[name].read_text("utf-8")
    if text := patched(source(base), diff):
        return text, True
    before = git("cat-file", "blob", diff.removeprefix("index ").partition("..")[0]).stdout
    recipe = patched(before, diff)
    require(recipe, f"git lacks the {base}.py that {name}.diff was made from; fetch the whole history.")
    with tempfile.TemporaryDirectory() as folder:
        for label, content in ("recipe", recipe), ("before", before), ("now", source(base)):
            Path(folder, label).write_text(content, "utf-8")
        labels = "-L", f"{name}.py", "-L", f"{base}.py before", "-L", f"{base}.py now"
        done = git("merge-file", "-p", "--diff3", *labels, *(Path(folder, x) for x in ("recipe", "before", "now")))
    return done.stdout, done.returncode == 0


def refresh() -> None:
    remedies = []
    for name in recipes():
        text, clean = merged(name, base := base_of(name))
        if clean:
            save(name, base, text)
            continue
        file = Path("build", "recipes", f"{name}.py")
        if not file.exists():  # It may be half mended.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
        remedies.append(f"mend the marked lines of {file}, and run: make recipe FILE={file}")
    require(not remedies, f"a script has changed where a recipe changes it; {'; '.join(remedies)}")


def add(file: Path, base: str = "") -> None:
    name, base = file.stem, Path(base).stem or (base_of(file.stem) if file.stem in recipes() else "")
    usage = "as in: make recipe FILE=sac.py FROM=td3.py"
    require(file.is_file() and base in scripts.NAMES, f"name an edited script and the one that it came from, {usage}")
    text = file.read_text("utf-8").rstrip("\n") + "\n"
    require(name not in scripts.NAMES and f'\nALGORITHM = "{name}"' in text, f"give {file} and its ALGORITHM one name.")
    require("\n<<<<<<< " not in text, f"{file} still has a conflict; mend the marked lines.")
    save(name, base, text)
    if file.resolve().parent == Path("build", "recipes").resolve():  # Or the next conflict would find it there.
        file.unlink()


if __name__ == "__main__":
    with exit_codes():
        add(Path(sys.argv[1]), *sys.argv[2:]) if sys.argv[1:] else refresh()
