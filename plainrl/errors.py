"""Errors, messages and checks, and the exit code that each way of failing gets."""

import difflib
import importlib
import importlib.util
import math
import os
import re
import signal
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from tqdm import tqdm

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
WARNED: set[str] = set()  # By warn_once.


class UsageError(Exception):
    """The user's input is wrong. The message names the cause and the remedy."""


class TrainingError(Exception):
    """The work cannot go on. What was saved is intact."""


class Interrupted(BaseException):
    """A signal stopped a run. The arguments are its number and the run folder."""


def write_line(stream: IO[str], message: str) -> None:
    """A name from a user's file may hold a terminal's escape codes, which are shown and not obeyed."""
    try:
        tqdm.write(CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message), file=stream)
        stream.flush()
    except OSError:  # Nobody is listening any more, which is no reason to stop.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    write_line(sys.stdout, message)


def warn(message: str) -> None:
    write_line(sys.stderr, f"Warning: {message}")


def warn_once(message: str) -> None:
    if message not in WARNED:
        WARNED.add(message)
        warn(message)


def fault(error: BaseException) -> str:
    """What was raised, and the innermost line that is not a library's."""
    what = (str(error).strip().splitlines() or [""])[0]
    stack = traceback.extract_tb(error.__traceback__)[1:]
    own = [line for line in stack if not re.search(r"(site|dist)-packages|lib/python3", line.filename)] or stack
    place = f"{own[-1].filename}:{own[-1].lineno}" if own else "an unknown place"
    return f"{type(error).__name__}: {what:.200} at {place}"


def with_traceback(ours: Exception, cause: BaseException) -> Exception:
    """For a failure in the user's own environment, whose traceback is printed before our message."""
    ours.add_note("".join(traceback.format_exception(cause)).rstrip())
    return ours


def nearest(word: str, known: Collection[str]) -> str:
    """For a message: what a misspelt word may have meant."""
    return " or ".join(difflib.get_close_matches(word, known, 2)) or f"one of {', '.join(sorted(known))}"


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(args: object, interval: str, *names: str) -> None:
    """Require each named argument that is set to lie in an interval such as "(0, 1]". NaN lies in none."""
    low, high = (float(bound) for bound in interval[1:-1].split(","))
    for name in names:
        given = getattr(args, name, None)
        for value in given if isinstance(given, Sequence) else [] if given is None else [given]:
            on_edge = (value == low and interval[0] == "[") or (value == high and interval[-1] == "]")
            require(low < value < high or on_edge, f"{flag(name)} is {value}; give a value in {interval}.")


def check_memory(size: float, device: str, what: str, remedy: str) -> None:
    """Refuse to allocate more bytes than the device has, or than a container or ulimit leaves this process."""
    limit = math.inf
    if device != "cpu":
        import torch

        limit = torch.cuda.mem_get_info(device)[0]
    elif hasattr(os, "sysconf"):
        import resource

        page = os.sysconf("SC_PAGE_SIZE")
        limit = page * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        with suppress(OSError):
            if (allowed := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
                limit = min(limit, allowed - page * int(Path("/proc/self/statm").read_text().split()[0]))
    require(size < limit, f"{what} needs {size / 1e9:,.1f} GB of memory and {device} has {limit / 1e9:,.1f}; {remedy}.")


def optional_package(name: str, install: str) -> Any:
    spec = importlib.util.find_spec(name)  # A mere folder of that name, as wandb leaves behind, has no origin.
    require(spec and spec.origin, f"this needs the {name} package; run: pip install {install}")
    return importlib.import_module(name)


def exit_with(code: int, message: str) -> NoReturn:
    write_line(sys.stderr, " ".join(message.splitlines()))
    sys.exit(code)


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turn each expected way of failing into one line and its exit code."""
    try:
        yield
    except (UsageError, TrainingError, OSError) as error:
        for note in getattr(error, "__notes__", []):
            write_line(sys.stderr, note)
        if isinstance(error, UsageError):
            exit_with(2, "Error: " + " ".join(str(error).split()))
        exit_with(1, f"Failed: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("allocate memory|out of memory", str(error)):
            exit_with(1, f"Failed: out of memory ({fault(error)}); lower the sizes, or give less data.")
        raise
    except KeyboardInterrupt:
        exit_with(128 + signal.SIGINT, "Stopped.")
