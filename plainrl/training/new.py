"""Copy a script or a recipe into your folder, to edit it or to run it by itself.

Without a name, it lists the choices. It never overwrites a file.

    plainrl new sac
    plainrl new iql --out my_iql.py
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from plainrl import scripts
from plainrl.errors import nearest, require, say
from plainrl.files import at_home, check_output, write_file
from plainrl.flags import parse_args


@dataclass
class Args:
    name: tyro.conf.Positional[str | None] = None  # A script or a recipe. Without one, the choices are listed.
    out: Path | None = None  # The file to write, which must not exist; by default NAME.py.


def list_choices() -> None:
    for name in scripts.STOCK:
        docstring = ast.get_docstring(ast.parse(scripts.path(name).read_bytes())) or ""
        title = docstring.partition("\n")[0]
        say(f"{name:17}{title}")
    say("\nplainrl new NAME writes NAME.py.")


def new(args: Args) -> Path | None:
    """Write the script and return its path. Without a name, print the choices."""
    known = ", ".join(scripts.STOCK)
    if args.name is None:
        require(not args.out, f"--out needs a script or a recipe to write; name one of {known}.")
        list_choices()
        return None
    name = args.name.lower().removesuffix(".py").replace("-", "_")
    require(name in scripts.STOCK, f"there is no script or recipe {args.name}; write {nearest(name, scripts.STOCK)}.")
    out = Path(at_home(args, "out").out or f"{name}.py")
    require(not (out.is_file() or out.is_symlink()), f"{out} already exists; choose another name with --out.")
    check_output(out, ".py", overwrite=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, scripts.path(name).read_bytes())
    say(f"Wrote {out}. Its docstring says how to run it. Once you edit it, the tools need it as --script.")
    return out


def main(words: Sequence[str]) -> None:
    new(parse_args(Args, __doc__, words))
