"""Run evaluate, on small logs whose values can be worked out by hand."""

import json
from pathlib import Path

import numpy as np
import torch

from plainrl import evaluate
from plainrl.data.loader import load_dataset
from plainrl.envs.spaces import Spaces
from plainrl.evaluation.estimate import estimate
from plainrl.runs.policies import SavedPolicy
from tests.helpers.policy_fixtures import run_tool

NAMES = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"


def results(*words):
    run_tool(evaluate, *words, "--json", "results.json", "--overwrite")
    return json.loads(Path("results.json").read_text())


def save_log(actions, length=10, terminal=False, shuffled=False, **more):
    """Episodes in which each step pays its first action value. The observation cycles, so it tells nothing."""
    obs = np.arange(len(actions))[:, None] % 5
    ends = np.arange(len(actions)) % length == length - 1
    order = np.random.default_rng(0).permutation(len(obs)) if shuffled else slice(None)
    arrays = {"observations": obs, "next_observations": (obs + 1) % 5, "actions": actions, "rewards": actions[:, 0]}
    arrays |= {"terminations": ends & terminal, "truncations": ends & (not terminal)}
    np.savez("log.npz", **{name: array[order] for name, array in arrays.items()}, **more)


def uniform_actions(rows=2000):
    return np.random.default_rng(0).uniform([0, 10], [1, 30], (rows, 2))


def as_arrays(rows):
    """From a tuple for each step, in the order of NAMES."""
    return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


class Rule(torch.nn.Module):
    def __init__(self, rule, **attributes):
        super().__init__()
        self.forward = rule
        vars(self).update(attributes)


def always(value):
    return lambda obs: torch.full((len(obs), 1), value)


def judge(arrays, *rules, discrete=False, gamma=0.9, steps=60, **attributes):
    """Each rule's row of results, and the log's. The attributes are a policy's act_steps and obs_shape."""
    data = load_dataset(arrays)
    data.discrete = discrete
    size = data.action.shape[1]
    spaces = Spaces(data.obs_parts, [-1.0] * size, [1.0] * size, discrete)
    policies = [SavedPolicy("rule", Path(), Rule(rule, **attributes), {}, spaces) for rule in rules]
    rows = [{} for _ in rules]
    settings = evaluate.Settings(gamma, steps, hidden_sizes=(16,), batch_size=64, lr=0.03)
    return rows, estimate(data, policies, rows, evaluate.Args((), fqe=settings, simulator_steps=steps))


def covers(row, truth):
    low, high = row["value_interval"]
    return low <= truth <= high


def verdicts(rows):
    return [row["verdict"] for row in rows]
