"""Copy one script's plumbing into the other five, which lie beside it.

    make sync FROM=iql.py

A top-level name that two scripts define gets the source's version, unless it belongs to the algorithm. Helpers and
imports that it needs come along, and those that nothing uses any more are removed. Needs ruff.
"""

import ast
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SCRIPTS = ("iql", "dql", "bcq_discrete", "td3", "ddpg", "ppo")
MAY_DIFFER = {"Args", "Agent", "Policy", "Critics", "mlp", "train", "prepare", "held_out_errors", "print_diagnostics"}
MAY_DIFFER |= {"ALGORITHM", "ACTION_SPACES", "ALIASES", "_CLEANRL_TAGS", "_CLONING", "main"}


class Definition(NamedTuple):
    start: int  # As a slice of the file's lines.
    stop: int
    lines: list[str]


def definitions(source: str) -> dict[str, Definition]:
    """Functions, classes and constants, in order."""
    lines = source.splitlines()
    found: dict[str, Definition] = {}
    for node in ast.parse(source).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
        if name := getattr(target, "name", None) or getattr(target, "id", None):
            start, stop = min(n.lineno for n in [node, *getattr(node, "decorator_list", [])]) - 1, node.end_lineno or 0
            found.setdefault(name, Definition(start, stop, lines[start:stop]))
    return found


def global_names(source: str) -> set[str]:
    """The names that are read somewhere without being a parameter or a variable there."""
    read = set()
    for top in ast.parse(source).body:
        for scope in top.body + top.bases + top.decorator_list if isinstance(top, ast.ClassDef) else [top]:
            nodes = list(ast.walk(scope))
            names = [node for node in nodes if isinstance(node, ast.Name)]
            own = {node.arg for node in nodes if isinstance(node, ast.arg)}
            own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef) and node is not scope}
            if isinstance(scope, ast.FunctionDef):
                own |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
            read |= {node.id for node in names if isinstance(node.ctx, ast.Load)} - own
    return read


def imports(source: str) -> dict[str, str]:
    """The statement that imports each name."""
    found: dict[str, str] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name: f"{prefix}import {ast.unparse(alias)}" for alias in node.names}
    return found


def splice(source: str, start: int, stop: int, new: list[str]) -> str:
    lines = source.splitlines()
    return "\n".join([*lines[:start], *new, *lines[stop:], ""])


def synced(source: str, target: str) -> str:
    """The target with the source's plumbing, not yet formatted."""
    theirs = {name: found for name, found in definitions(source).items() if name not in MAY_DIFFER}
    used_before, source_lines = global_names(target), source.splitlines()
    for name, old in reversed(definitions(target).items()):
        if name in theirs:
            target = splice(target, old.start, old.stop, theirs[name].lines)

    order = list(theirs)
    while missing := sorted(global_names(target) & theirs.keys() - definitions(target).keys(), key=order.index):
        ours, new = definitions(target), theirs[missing[0]]
        earlier = [name for name in order[: order.index(missing[0])] if name in ours]
        later = [name for name in order[order.index(missing[0]) :] if name in ours]
        # It goes beside its neighbour in the source, on the same side of a section's heading.
        between = source_lines[theirs[earlier[-1]].stop : new.start] if earlier else ["#"]
        if later and any(line.startswith("#") for line in between):
            target = splice(target, ours[later[0]].start, ours[later[0]].start, [*new.lines, ""])
        else:
            target = splice(target, ours[earlier[-1]].stop, ours[earlier[-1]].stop, new.lines)

    # Only what the sync itself left unused: a helper that nothing called before may be somebody's work in progress.
    while unused := sorted(definitions(target).keys() & used_before - global_names(target) - MAY_DIFFER):
        old = definitions(target)[unused[0]]
        target = splice(target, old.start, old.stop, [])

    known, needed = imports(target), global_names(target)
    added = [line for name, line in imports(source).items() if name not in known and name.split(".")[0] in needed]
    last = max(node.end_lineno or 0 for node in ast.parse(target).body if isinstance(node, ast.Import | ast.ImportFrom))
    return splice(target, last, last, added)


def tidied(source: str, path: Path) -> str:
    for action in ["check", "--select", "F401,I", "--fix-only"], ["format"]:
        command = [sys.executable, "-m", "ruff", *action, "--quiet", "--stdin-filename", str(path)]
        source = subprocess.run(command, input=source, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    return source


def sync(path: Path) -> list[Path]:
    """Returns the scripts that changed. None is written unless all could be worked out."""
    source = path.read_text("utf-8")
    ast.parse(source, path.name)
    others = [other for name in SCRIPTS if (other := path.with_name(f"{name}.py")) != path and other.exists()]
    results = {other: tidied(synced(source, other.read_text("utf-8")), other) for other in others}
    changed = [other for other, result in results.items() if result != other.read_text("utf-8")]
    for other in changed:
        other.write_text(results[other], "utf-8")
    return changed


def main() -> None:
    """Imports no script, so that it works while they are half edited."""
    path = Path(sys.argv[1] if len(sys.argv) == 2 else "")
    try:
        if path.stem not in SCRIPTS or not path.is_file():
            raise ValueError("name the script whose plumbing you changed, as in: make sync FROM=iql.py")
        print("Changed:", ", ".join(other.name for other in sync(path)) or "nothing")
    except (ValueError, SyntaxError, subprocess.CalledProcessError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
