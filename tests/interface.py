"""The interface that a tree offers, as JSON. To pin a release, run this in its checkout:

python tests/interface.py > tests/released/interface_N.json
"""

import ast
import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path


def plain(value):
    """A default or a constant as text, where that text is the same on every machine."""
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "object"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "object" if p.name == "threads" else plain(p.default)] for p in found]


def describe(module):
    """Each public name that the module defines: its parameters, or None for a constant or a property."""
    found = {}
    for node in ast.parse(Path(module.__file__).read_text()).body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        name = getattr(targets[0], "name", None) or getattr(targets[0], "id", "_")
        if name.startswith("_"):
            continue
        value = getattr(module, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if inspect.isclass(value) and isinstance(node, ast.ClassDef):
            if dataclasses.is_dataclass(value) or issubclass(value, tuple) or "__init__" in vars(value):
                found[name] = parameters(value)
            for method in (member.name for member in node.body if isinstance(member, ast.FunctionDef)):
                if not method.startswith("_"):
                    member = getattr(value, method)
                    found[f"{name}.{method}"] = parameters(member) if callable(member) else None
    return {"names": found, "aliases": getattr(module, "ALIASES", {})}


if __name__ == "__main__":
    sys.path.insert(0, ".")
    files = sorted([*Path().glob("*.py"), *Path("tools").rglob("*.py")])
    names = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]
    names = [name for name in names if "._" not in name and name not in ("tools.football", "tools.envpool")]
    lines = [f"{json.dumps(name)}: {json.dumps(describe(importlib.import_module(name)))}" for name in names]
    print("{\n" + ",\n".join(lines) + "\n}")
