"""Someone else's run or dataset must not make the tools import a file that came with it."""

import os
import sys
from importlib.machinery import all_suffixes
from pathlib import Path

from plainrl.errors import require


def check_import(name: object, folder: Path) -> None:
    """`name` is an environment's id or entry point, as module:Name, that was recorded in this folder."""
    module = str(name).rpartition(":")[0]
    if not module or module.startswith("plainrl."):
        return
    folder = folder.resolve()
    for root in (os.getcwd(), *sys.path):
        place = Path(root).resolve()
        if place.is_relative_to(Path(sys.prefix).resolve()):  # It was installed on purpose.
            continue
        for package in module.split("."):  # Importing a module runs each package on the way to it.
            place = place / package
            files = [Path(f"{stem}{suffix}") for stem in (place, place / "__init__") for suffix in all_suffixes()]
            for file in filter(os.path.isfile, files):
                is_inside = file.is_relative_to(folder) or file.resolve().is_relative_to(folder)
                problem = f"{folder} names the module {module}, which lies inside it"
                require(not is_inside, f"{problem}; if you trust that code, give --env-id yourself.")
