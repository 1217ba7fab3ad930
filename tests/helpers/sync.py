"""Copy one script's plumbing into the other five, which lie beside it.

    make sync FROM=iql.py

Each function, constant and method that another script shares gets the source's version. A new one, or an import, is
added by hand: make lint names what is missing.
"""

import ast
import sys
from pathlib import Path

SCRIPTS = ("iql", "dql", "bcq_discrete", "td3", "ddpg", "ppo")
# These belong to each algorithm, methods and all.
OWN = {"ALGORITHM", "CLEANRL_TAGS", "WIDER", "Args", "Batch", "batches", "mlp", "Critics", "Policy", "Agent", "train"}
# What a family of scripts has a version of its own of. The scripts outside the family share the other.
FAMILIES = {
    ("iql", "dql", "bcq_discrete"): {"Spaces", "make_env", "Run.evaluate"},
    ("dql",): {"ActionScale", "box_spaces", "try_step", "evaluate", "examples"},  # Chunks and histories.
    ("bcq_discrete",): {"Spaces", "NAMES", "load_data", "random_steps", "read_minari", "read_arrays", "make_log"}
    | {"scale_rewards", "describe", "FlatEnv.step", "try_step", "evaluate", "Run.export"},  # Action ids.
    ("bcq_discrete", "ppo"): {"Spaces", "set_up", "FlatEnv", "make_env", "examples", "Run.export"},  # Pictures, masks.
    ("td3", "ddpg"): {"FlatEnv.__init__", "read_checkpoint", "Run.save"},  # Either kind of action; a replay buffer.
    ("td3",): {"Run.log"},
    ("ppo",): {"ResumableEnv.load_state_dict", "probe", "Run.evaluate"},
}


def definitions(source: str) -> dict[str, slice]:
    """The lines of each function, constant and method. A class's own are those before its first method."""
    found: dict[str, slice] = {}

    def add(name: str, node: ast.stmt, stop: int | None) -> None:
        start = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1
        found[name] = slice(found[name].start if name in found else start, stop)  # A constant may go on with +=.

    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            head = [each for each in node.body if not methods or each.lineno < methods[0].lineno]
            add(node.name, node, head[-1].end_lineno if head else node.lineno)
            for method in methods:
                add(f"{node.name}.{method.name}", method, method.end_lineno)
        elif isinstance(node, ast.FunctionDef):
            add(node.name, node, node.end_lineno)
        elif isinstance(node, ast.Assign | ast.AugAssign):
            add(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node, node.end_lineno)
    return found


def is_shared(name: str, one: str, other: str) -> bool:
    names = {name, name.partition(".")[0]}
    apart = (differing for family, differing in FAMILIES.items() if (one in family) != (other in family))
    return not any(names & each for each in (OWN, *apart))


def synced(source: Path, target: Path) -> str:
    """The target's text, with the source's version of all that they share."""
    theirs, ours = source.read_text("utf-8"), target.read_text("utf-8")
    given, lines = definitions(theirs), ours.splitlines(keepends=True)
    for name, place in reversed(definitions(ours).items()):
        if name in given and is_shared(name, source.stem, target.stem):
            lines[place] = theirs.splitlines(keepends=True)[given[name]]
    return "".join(lines)


def sync(source: Path) -> list[Path]:
    """Returns the scripts that changed. None is written unless all could be read."""
    results = {(path := source.with_name(f"{name}.py")): synced(source, path) for name in SCRIPTS}
    changed = [path for path, text in results.items() if text != path.read_text("utf-8")]
    for path in changed:
        path.write_text(results[path], "utf-8")
    return changed


def main() -> None:
    """Imports no script, so that it works while they are half edited."""
    if len(sys.argv) != 2 or Path(sys.argv[1]).stem not in SCRIPTS:
        sys.exit("Error: name the script whose plumbing you changed, as in: make sync FROM=iql.py")
    print("Changed:", ", ".join(path.name for path in sync(Path(sys.argv[1]))) or "nothing")


if __name__ == "__main__":
    main()
