"""Write a standalone script to edit or to run: a copy of one of the six, or a recipe, which is a diff against one.

Without a name, it lists the choices. It never overwrites a file.

    plainrl new sac
    plainrl new iql --out my_iql.py
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from plainrl import scripts
from plainrl.errors import UsageError, require, say
from plainrl.files import at_home, check_output, shipped, write_file
from plainrl.flags import parse_args


@dataclass
class Args:
    name: tyro.conf.Positional[str | None] = None  # A script or a recipe. Without one, the choices are listed.
    out: Path | None = None  # The file to write, which must not exist; by default NAME.py.


def recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(shipped("recipes").glob("*.diff"))}


def base_of(name: str) -> str:
    """The script that a recipe starts from."""
    return re.findall(r"^--- a/(\w+)\.py$", recipes()[name].read_text("utf-8"), re.MULTILINE)[0]


def patched(text: str, diff: str) -> str | None:
    """With a unified diff applied, or None if a hunk's lines are not there. As for patch, they may have moved."""
    lines, result, done = text.splitlines(), list[str](), 0
    _, *pieces = re.split(r"^@@ -(\d+).*\n", diff, flags=re.MULTILINE)
    for number, hunk in zip(pieces[::2], pieces[1::2], strict=True):
        old, new = ([line[1:] for line in hunk.splitlines() if not line.startswith(other)] for other in "+-")
        places = [at for at in range(done, len(lines)) if lines[at : at + len(old)] == old]
        if not places:
            return None
        _, start = min((abs(at + 1 - int(number)), at) for at in places)
        result += lines[done:start] + new
        done = start + len(old)
    return "\n".join([*result, *lines[done:], ""])


def source(name: str) -> str:
    """The text of a script or a recipe."""
    if name in scripts.NAMES:
        return scripts.path(name).read_text("utf-8")
    if text := patched(source(base := base_of(name)), recipes()[name].read_text("utf-8")):
        return text
    remedy = "undo that, or in a clone run: make recipes"
    raise UsageError(f"{scripts.path(base)} has been edited, and the recipe {name} no longer fits it; {remedy}")


def title(text: str) -> str:
    """The first line of a script's docstring, or of the one that a diff gives it."""
    return "".join(re.findall(r'^\+?"""(.*)', text, re.MULTILINE)[:1])


def choices() -> str:
    lines = ["Scripts:", *(f"  {name:17}{title(source(name))}" for name in scripts.NAMES), "", "Recipes:"]
    for name, file in recipes().items():
        lines.append(f"  {name:17}From {base_of(name)}. {title(file.read_text('utf-8'))}")
    return "\n".join([*lines, "", "plainrl new NAME writes NAME.py."])


def new(args: Args) -> Path | None:
    """Write the script and return its path, or without a name, print the choices."""
    known = [*scripts.NAMES, *recipes()]
    if args.name is None:
        require(not args.out, f"--out needs a script or a recipe to write; name one of {', '.join(known)}.")
        say(choices())
        return None
    name = args.name.lower().removesuffix(".py").replace("-", "_")
    close = " or ".join(difflib.get_close_matches(name, known, 2)) or f"one of {', '.join(known)}"
    require(name in known, f"there is no script or recipe {args.name}; write {close}.")
    out = Path(at_home(args, "out").out or f"{name}.py")
    require(not (out.is_file() or out.is_symlink()), f"{out} already exists; choose another name with --out.")
    check_output(out, ".py", overwrite=False)
    text = source(name)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, text)
    say(f"Wrote {out}. Its docstring says how to run it, and the tools take it as --script.")
    return out


def main(words: Sequence[str]) -> None:
    new(parse_args(Args, __doc__, words))
