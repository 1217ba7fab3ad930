"""Copy one script's plumbing into the other scripts and the recipes.

    make sync FROM=iql.py

Each function, constant and method that another script shares gets the source's version. A new one, or an import, is
added by hand: make lint names what is missing.
"""

import ast
import sys
from functools import cache
from pathlib import Path

SCRIPTS = ("iql", "dql", "bcq_discrete", "td3", "ddpg", "ppo")
# These belong to each algorithm, methods and all.
OWN = {"ALGORITHM", "CLEANRL_TAGS", "USE_THE_PACKAGE", "Args", "Batch", "batches", "linear", "mlp", "MLP", "train"}
OWN |= {"Critic", "Critics", "Policy", "Agent"}
# What a family of scripts has a version of its own of. The scripts outside the family share the other.
FAMILIES = {
    "iql dql bcq_discrete rebrac fql bcq_pixels": "set_up Standardizer.__init__ Standardizer.fit Standardizer.forward"
    " Spaces find_spaces open_env",
    "dql fql": "Spaces ActionScale.__init__ ActionScale.position ActionScale.from_unit find_spaces evaluate Run.export",
    "bcq_discrete bcq_pixels": "Log Spaces Standardizer.fit find_spaces find_reward_scale read_log random_steps"
    " open_env evaluate Run.export",
    "td3 ddpg sac": "Run.__init__ Run.save Run.read_newest Run.restore",
    "td3 sac": "Run.log",
    "sac": "BoxActions Spaces find_spaces",
    "dql ppo ppo_gru ppo_distributed ppo_pixels": "Adam.__init__ Adam.minimize",
    "ppo ppo_gru ppo_distributed ppo_pixels": "find_spaces open_env training_env ResumableEnv.load_state_dict"
    " Run.steps Run.due",
    "ppo ppo_distributed": "Standardizer.forward Masked",
    "ppo_gru": "Rollout Samples minibatches evaluate Run.export",
    "ppo_distributed": "say set_up Adam.minimize RunningMoments RewardScaler.forward Envs main"
    " Run.__init__ Run.steps Run.saving_on_failure Run.log Run.save",
    "ppo_pixels bcq_pixels": "set_up Spaces find_spaces open_env FlatEnv.observation Run.export",
    "bcq_pixels": "Encoder.__init__ read_array read_log describe_members",
}


def paths(root: Path) -> list[Path]:
    return [*(root / f"{name}.py" for name in SCRIPTS), *sorted(root.glob("recipes/*.py"))]


@cache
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
    own = set(OWN)
    for family, differing in FAMILIES.items():
        if (one in family.split()) != (other in family.split()):
            own.update(differing.split())
    return own.isdisjoint([name, name.partition(".")[0]])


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
    root = source.parent.parent if source.parent.name == "recipes" else source.parent
    results = {path: synced(source, path) for path in paths(root)}
    changed = [path for path, text in results.items() if text != path.read_text("utf-8")]
    for path in changed:
        path.write_text(results[path], "utf-8")
    return changed


def main() -> None:
    """Imports no script, so that it works while they are half edited."""
    if len(sys.argv) != 2 or Path(sys.argv[1]) not in paths(Path()):
        sys.exit("Error: name the script whose plumbing you changed, as in: make sync FROM=iql.py")
    print("Changed:", ", ".join(path.name for path in sync(Path(sys.argv[1]))) or "nothing")


if __name__ == "__main__":
    main()
