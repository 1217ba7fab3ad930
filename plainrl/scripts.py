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

from plainrl.errors import TrainingError, UsageError, fault, require
from plainrl.files import PACKAGE, shipped
from plainrl.randomness import own_randomness

NAMES = ("iql", "dql", "bcq_discrete", "td3", "ddpg", "ppo")
RECIPES = sorted(file.stem for file in shipped("recipes").glob("*.py"))
STOCK = [*NAMES, *RECIPES]
NAMED: dict[ModuleType, str] = {}  # The scripts that the user has named, each with the checksum of the text that ran.


def path(name: str) -> Path:
    """Of a stock script. The six lie beside the package, in a clone and once installed."""
    folder = PACKAGE.parent if name in NAMES else shipped("recipes")
    return folder / f"{name}.py"


def load(name: str) -> ModuleType:
    """A stock script, and never a file of that name in the user's folder."""
    require(name in NAMES, f"{name!r} is none of {', '.join(NAMES)}; name one of those.")
    found = importlib.util.find_spec(name)
    if found and found.origin and Path(found.origin).resolve() == path(name):
        return importlib.import_module(name)
    return execute(path(name), path(name).read_bytes())


def load_file(file: str | os.PathLike[str]) -> ModuleType:
    """Run an edited copy that the user has named."""
    place = Path(os.path.expanduser(file)).absolute()
    require(place.is_file(), f"{file} is no file; name a copy of one of the six scripts, such as RUN/script.py.")
    source, folders = place.read_bytes(), [str(place.parent), os.getcwd()]
    sys.path += folders  # For modules of the user's own that it imports.
    try:
        with own_randomness(0):
            script = execute(place, source, "named")
    except (Exception, SystemExit) as error:
        what = f"SyntaxError: {error}" if isinstance(error, SyntaxError) else fault(error)
        raise UsageError(f"{file} cannot be imported ({what}); mend it.") from error
    finally:
        for folder in folders:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    for name in "ALGORITHM", "Args", "Agent", "Spaces":
        require(hasattr(script, name), f"{file} defines no {name}; name a copy of one of the six scripts.")
    NAMED[script] = checksum(source)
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


def checksum_of(script: ModuleType) -> str:
    return NAMED.get(script) or checksum(script.SOURCE)


@contextmanager
def own_errors() -> Iterator[None]:
    """Every script has error classes of its own. Inside this, they become the package's."""
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        for ours in UsageError, TrainingError:
            if any(kind.__name__ == ours.__name__ for kind in type(error).__mro__):
                raise ours(*error.args) from error
        raise
