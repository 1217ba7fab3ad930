"""Everything around training: data in, policies out.

    import plainrl
    from plainrl import convert

    convert.convert(convert.Args("log.csv", "log.npz"))
    agent = plainrl.load("runs/first")

Each name is imported when it is first used, since torch takes seconds.
"""

import importlib
from typing import Any

from plainrl.errors import TrainingError, UsageError

__all__ = ["TrainingError", "UsageError"]

FUNCTIONS = {"load": "runs.agents", "load_policy": "runs.policies"}
TOOLS = {  # Each of these modules has Args, a function of the tool's name, and main(words).
    "new": "training.new",
    "convert": "data.convert",
    "describe": "data.describe",
    "collect": "training.collect",
    "finetune": "training.finetune",
    "evaluate": "evaluation.evaluate",
    "export": "export",
    "sweep": "sweeps.sweep",
    "report": "sweeps.report",
    "upgrade": "runs.upgrade",
}


def __getattr__(name: str) -> Any:
    if name in FUNCTIONS:
        return getattr(importlib.import_module(f"plainrl.{FUNCTIONS[name]}"), name)
    if name in TOOLS:
        return importlib.import_module(f"plainrl.{TOOLS[name]}")
    raise AttributeError(f"module 'plainrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *FUNCTIONS, *TOOLS]
