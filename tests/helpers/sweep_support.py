"""Sweeps as a user would start them."""

import os
import subprocess
import sys
from pathlib import Path

from tests.helpers.support import ROOT, flags, small_options


def script_words(name, *without, **changes):
    options = small_options(name, **changes, threads=None, run_dir=None)
    return ["--", f"{name}.py", *flags({key: value for key, value in options.items() if key not in without})]


def start_sweep(*words, environment=None):
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests" / "helpers")])}
    return subprocess.Popen(
        [sys.executable, "-m", "tools.sweep", *map(str, words)],
        env=os.environ | paths | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, code=0):
    printed, errors = process.communicate(timeout=900)
    assert process.returncode == code, printed + errors
    return printed, errors


def run_names(out):
    return sorted(path.parent.name for path in Path(out).glob("*/summary.json"))
