"""Which library multiplies matrices, and what a run records of the libraries in use."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import torch

from plainrl.runs.stored import saved_settings
from plainrl.training import onednn
from plainrl.training.arguments import extended


def uses_onednn(args: Any) -> bool:
    """The two libraries round differently, so a resumed run keeps its choice."""
    on_cpu = args.device == "cpu" or (args.device == "auto" and not torch.cuda.is_available())
    if not (args.compile and on_cpu):
        return False
    saved = saved_settings(Path(args.run_dir)) if args.resume else {}
    if saved.get("compile") and saved.get("precision", "float32") == args.precision:
        return bool((saved.get("script_libraries") or {}).get("onednn")) and torch.backends.mkldnn.is_available()
    return onednn.has_bfloat16() if args.precision == "mixed" else onednn.pays()


@contextmanager
def chosen_libraries(script: ModuleType, args: Any) -> Iterator[Any]:
    """The Args to train with, inside this context. They also record the script's file and the libraries."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "gymnasium": gym.__version__}
    libraries = versions | {"onednn": uses_onednn(args)}
    with onednn.in_use(args.precision) if libraries["onednn"] else nullcontext():
        yield extended(args, {"script": Path(str(script.__file__)).name, "script_libraries": libraries})
