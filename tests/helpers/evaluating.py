"""Run evaluate, on small logs whose values can be worked out by hand."""

import json
from pathlib import Path

import numpy as np

from plainrl import evaluate
from tests.helpers.policy_fixtures import run_tool


def results(*words):
    run_tool(evaluate, *words, "--json", "results.json", "--overwrite")
    return json.loads(Path("results.json").read_text())


def save_log(actions, length=10, terminal=False, shuffled=False):
    """Episodes in which each step pays its first action value. The observation cycles, so it tells nothing."""
    obs = np.arange(len(actions))[:, None] % 5
    ends = np.arange(len(actions)) % length == length - 1
    order = np.random.default_rng(0).permutation(len(obs)) if shuffled else slice(None)
    arrays = {"observations": obs, "next_observations": (obs + 1) % 5, "actions": actions, "rewards": actions[:, 0]}
    arrays |= {"terminations": ends & terminal, "truncations": ends & (not terminal)}
    np.savez("log.npz", **{name: array[order] for name, array in arrays.items()})


def uniform_actions(rows=2000):
    return np.random.default_rng(0).uniform([0, 10], [1, 30], (rows, 2))
