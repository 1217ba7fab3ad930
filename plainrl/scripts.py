"""The one place where the package imports a script. docs/modifying.md lists the names that it then uses."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from plainrl.errors import Interrupted, TrainingError, UsageError, fault, require, with_traceback
from plainrl.files import PACKAGE, shipped
from plainrl.randomness import own_randomness

NAMES = ("iql", "dql", "bcq_discrete", "td3", "ddpg", "ppo")
RECIPES = sorted(file.stem for file in shipped("recipes").glob("*.py"))
STOCK = [*NAMES, *RECIPES]
FOR_PIXELS = {"ppo": "ppo_pixels", "bcq_discrete": "bcq_pixels"}  # These take over for pictures and stacks.
NAMED: set[ModuleType] = set()  # The scripts that the user has named.


def path(name: str) -> Path:
    """Of a stock script. The six lie beside the package, in a clone and once installed."""
    folder = PACKAGE.parent if name in NAMES else shipped("recipes")
    return folder / f"{name}.py"


def load(name: str) -> ModuleType:
    """A stock script or recipe, and never a file of that name in the user's folder."""
    require(name in STOCK, f"{name!r} is none of {', '.join(STOCK)}; name one of those.")
    found = importlib.util.find_spec(name)
    if found and found.origin and Path(found.origin).resolve() == path(name):
        return importlib.import_module(name)
    return execute(path(name), path(name).read_bytes())


def find_file(file: str | os.PathLike[str]) -> Path:
    place = Path(os.path.expanduser(file)).absolute()
    require(place.is_file(), f"{file} is no file; name a copy of one of the scripts, such as RUN/script.py.")
    return place


def load_file(file: str | os.PathLike[str]) -> ModuleType:
    """Run an edited copy that the user has named."""
    place = find_file(file)
    folders = [str(place.parent), os.getcwd()]
    sys.path += folders  # For modules of the user's own that it imports.
    try:
        with own_randomness(0):
            script = execute(place, place.read_bytes(), "named")
    except (Exception, SystemExit) as error:
        what = f"SyntaxError: {error}" if isinstance(error, SyntaxError) else fault(error)
        raise UsageError(f"{file} cannot be imported ({what}); fix it.") from error
    finally:
        for folder in folders:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    for name in "ALGORITHM", "Args", "Agent", "Spaces":
        require(hasattr(script, name), f"{file} defines no {name}; name a copy of one of the scripts.")
    NAMED.add(script)
    return script


def execute(place: Path, source: bytes, kind: str = "stock") -> ModuleType:
    """Once for each text. It leaves no __pycache__, since the file may lie in a run folder."""
    name = f"plainrl_{kind}_{checksum(bytes(place) + source)}"
    if name not in sys.modules:
        script = sys.modules[name] = ModuleType(name)  # Dataclasses and the compiler look a module up by its name.
        script.__file__ = str(place)
        try:
            exec(compile(source, place, "exec", dont_inherit=True), vars(script))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_named(script: ModuleType) -> bool:
    return script in NAMED


def label(script: ModuleType) -> str:
    """What messages call it."""
    return str(script.__file__) if is_named(script) else f"{script.ALGORITHM}.py"


def checksum(source: bytes) -> str:
    """As a run records it, under script_checksum."""
    return hashlib.sha256(source).hexdigest()[:16]


@contextmanager
def own_errors(script: ModuleType) -> Iterator[None]:
    """Every script has error classes of its own. Inside this, they become the package's."""
    try:
        yield
    except script.Interrupted as stop:
        raise Interrupted(*stop.args) from None
    except (script.UsageError, script.TrainingError) as error:
        cause = error.__cause__
        if isinstance(cause, UsageError):  # From one of the package's wrappers, which names its own remedy.
            raise cause from None
        kind = UsageError if isinstance(error, script.UsageError) else TrainingError
        ours = kind(*error.args)
        raise (with_traceback(ours, cause) if cause else ours) from error
