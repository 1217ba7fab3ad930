"""The benchmark's JAX baseline does the same work as iql.py: both replay the reference's trace."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.speed.cases import ROOT
from tests.helpers.traces import Trace, agree


@pytest.mark.long
@pytest.mark.parametrize("critics", ["apart", "stacked"])
def test_the_jax_baseline_replays_the_iql_trace(critics, tmp_path):
    trace, peer = Trace("iql"), ROOT / ".peers" / "jax"
    if not (peer / "installed.json").exists():
        pytest.skip('the jax peer is not installed; make bench ARGS="--cases iql --only-peers jax" installs it')
    given, result = Path(os.environ["PLAINRL_TEST_TRACES"], "iql.npz"), tmp_path / "result.npz"
    command = [peer / "bin" / "python", ROOT / "tests" / "helpers" / "jax_replay.py", given, result, critics]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    with np.load(result) as replayed:
        for name in "loss/v_loss", "loss/q_loss", "loss/policy_loss", *(f"final/{n}" for n in trace.under("final/")):
            agree(replayed[name], trace.arrays[name], name)
