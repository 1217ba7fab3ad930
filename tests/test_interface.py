"""Every flag, default, function, class and parameter that a release offered is still there."""

import functools
import importlib
import json

import pytest
from interface import parameters
from support import ROOT

PINS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "tests" / "released").glob("interface_*.json")}
NO_VALUE_NEEDED = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """The ways in which a call that fitted the old parameters could fail with the new ones, or mean something else."""
    by_name = {name: (kind, default) for name, kind, default in new}
    for name, kind, default in old:
        if name not in by_name or by_name[name][0] != kind:
            yield f"{name} is gone"
        elif default not in ("required", by_name[name][1]):
            yield f"{name} was {default} by default"
    before, now = ([name for name, kind, _ in each if "POSITIONAL_" in kind] for each in (old, new))
    if now[: len(before)] != before:
        yield f"the order was {before}"
    for name in by_name.keys() - {name for name, *_ in old}:
        if by_name[name][1] == "required" and by_name[name][0] not in NO_VALUE_NEEDED:
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("pin, name", [(pin, name) for pin in sorted(PINS) for name in PINS[pin]])
def test_what_was_released_is_still_offered(pin, name):
    module, released = importlib.import_module(name), PINS[pin][name]
    faults = []
    for path, old in released["names"].items():
        value = functools.reduce(getattr, path.split("."), module)
        faults += [f"{path}: {fault}" for fault in (breaks(old, parameters(value)) if old is not None else ())]
    assert not faults
    assert released["aliases"].items() <= getattr(module, "ALIASES", {}).items()
    assert not hasattr(module, "__all__")  # It would hide names from `import *`.


@pytest.mark.parametrize(
    "changed, fault",
    [
        (lambda a, b=1, c=2: 0, None),
        (lambda a: 0, "b is gone"),
        (lambda a, b=2: 0, "b was 1"),
        (lambda a, c=2, b=1: 0, "the order"),
        (lambda a, b=1, *, c: 0, "c is new"),
    ],
)
def test_the_pin_notices_each_kind_of_break(changed, fault):
    found = list(breaks(parameters(lambda a, b=1: 0), parameters(changed)))
    assert found[0].startswith(fault) if fault else not found
