"""What the package settles before a script trains: which run to resume, and which library multiplies matrices."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import torch

from plainrl.errors import UsageError, require
from plainrl.flags import command
from plainrl.runs.stored import checkpoints
from plainrl.training import onednn
from plainrl.training.arguments import MAY_CHANGE_ON_RESUME, extended


def saved_settings(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((folder / "args.json").read_text()))
    return {}


def nearest_run(script: ModuleType, args: Any) -> str:
    """The newest run under runs/ with these settings.

    A script fills some settings in as it starts, so this takes the run that differs least, and the script judges.
    """
    ours, ranked = json.loads(json.dumps(asdict(args), default=str)), []
    for file in Path("runs").glob("*/args.json"):
        saved = saved_settings(file.parent)
        if saved.get("algorithm") == script.ALGORITHM and all(saved.get(x) == ours.get(x) for x in ("dataset", "run")):
            changed = [name for name in ours.keys() - MAY_CHANGE_ON_RESUME if saved.get(name) != ours[name]]
            stated = sum(ours[name] is not None for name in changed)
            ranked.append((stated, len(changed), -file.stat().st_mtime_ns, str(file.parent)))
    require(ranked, "no run under runs/ has these arguments; name one with --run-dir, or drop --resume.")
    return min(ranked)[-1]


def check_format(folder: Path) -> None:
    """The script would refuse an old run too, but only after loading its data and making its environment."""
    if "versions" in saved_settings(folder) and checkpoints(folder):  # Only the earlier formats recorded this.
        raise UsageError(f"an earlier release made this run; first run: {command('upgrade', folder)}")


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
def started(script: ModuleType, args: Any) -> Iterator[Any]:
    """The Args to train with, inside this context. They also record the script's file and the libraries in use."""
    if args.resume and not args.run_dir:
        args = replace(args, run_dir=nearest_run(script, args))
    if args.resume:
        check_format(Path(args.run_dir))
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "gymnasium": gym.__version__}
    libraries = versions | {"onednn": uses_onednn(args)}
    with onednn.in_use(args.precision) if libraries["onednn"] else nullcontext():
        yield extended(args, {"script": Path(str(script.__file__)).name, "script_libraries": libraries})
