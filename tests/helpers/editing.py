"""Edited copies of the scripts, made as a user would make them."""

import importlib.util
import sys
import uuid
from pathlib import Path

from tests.helpers.stopping import crash_in
from tests.helpers.support import same_weights, script_path, small_options

BASES = {"sac": "td3", "rebrac": "iql", "fql": "dql", "ppo_gru": "ppo", "ppo_distributed": "ppo"}
BASES |= {"ppo_pixels": "ppo", "bcq_pixels": "bcq_discrete"}


def edited(name, *changes, file="mine.py"):
    """Write a copy in which each (old, new) is replaced above the divider, and import it."""
    above, divider, below = script_path(name).read_text().partition("\n# =====")
    for old, new in changes:
        assert above.count(old) == 1, f"{old!r} stands {above.count(old)} times above the divider of {name}.py"
        above = above.replace(old, new)
    Path(file).write_text(above + divider + below)
    return imported(file, name)


def imported(file, stock):
    """A copy of the script named `stock`, as a module."""
    spec = importlib.util.spec_from_file_location(f"edited_{uuid.uuid4().hex}", Path(file).resolve())
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(Path(file).read_text(), spec.origin, "exec"), vars(script))  # No cached bytecode of an earlier edit.
    script.STOCK = stock
    return script


def written(name, file=None):
    """A script or a recipe, written to NAME.py as plainrl new does it, and imported."""
    Path(file := file or f"{name}.py").write_text(script_path(name).read_text())
    return imported(file, name)


def fitting_options(script, **changes):
    """The small settings of a copy's stock script, as far as the copy has them."""
    small = small_options(script.STOCK, **changes)
    return {name: value for name, value in small.items() if name in script.Args.__dataclass_fields__} | changes


def run(script, **changes):
    return script.train(script.Args(**fitting_options(script, **changes)))


def crash(script, stop, monkeypatch, **changes):
    crash_in(script, stop, monkeypatch, fitting_options(script, **changes))


def resumes_exactly(script, monkeypatch, **options):
    """Checks that a run that crashed ends on the weights of one that did not, and returns its summary."""
    options |= {"eval_freq": 0}
    run(script, run_dir="whole", **options)
    crash(script, 30, monkeypatch, **options)
    summary = run(script, resume=True, **options)
    assert same_weights("run", "whole")
    return summary
