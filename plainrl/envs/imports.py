"""Someone else's run or dataset must not make the tools import a file that came with it."""

import os
import sys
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
            exists = place.is_dir() or any(place.parent.glob(f"{package}.*"))
            is_inside = exists and (place.is_relative_to(folder) or place.resolve().is_relative_to(folder))
            problem = f"{folder} names the module {module}, which lies inside it"
            require(not is_inside, f"{problem}; if you trust that code, give its --env-id yourself.")
