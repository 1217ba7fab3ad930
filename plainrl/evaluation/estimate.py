"""Judge policies against a log, by the method that suits it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plainrl.data.dataset import Dataset
from plainrl.errors import require, say
from plainrl.evaluation import figure
from plainrl.evaluation.episodes import Episodes
from plainrl.evaluation.fqe import Settings
from plainrl.evaluation.log import Log
from plainrl.evaluation.plant import FEWEST_ROWS, Plant
from plainrl.evaluation.verdict import Row, add_ranks, judge
from plainrl.runs.policies import SavedPolicy


def find_obstacle(data: Dataset) -> str:
    """Why this log allows no estimate. It is empty if there is no such reason."""
    endless = not data.terminated.any()
    if data.about.get("no_rewards"):
        return "the log has no rewards"
    if np.ptp(data.reward) == 0 and (endless or data.reward[0] == 0):
        return f"every logged reward is {data.reward[0]:zg}"
    if data.returns is None:
        return "the log's rows are not in time order"
    if endless and len(data.reward) < FEWEST_ROWS:
        return f"the log has fewer than {FEWEST_ROWS} rows to learn a simulator from"
    return ""


@torch.no_grad()
def estimate(data: Dataset, policies: Sequence[SavedPolicy], rows: list[Row], args: Any) -> Row | None:
    """Add each policy's verdict to its row, and return the log's own figures. `args` are evaluate's."""
    torch.manual_seed(args.seed)
    log = Log(data, args.seed)
    obstacle = find_obstacle(data)
    if obstacle or data.terminated.any():
        problem = f"--plot needs the learnt simulator, but {obstacle or 'the log has terminals'}"
        require(not args.plot, f"{problem}; leave --plot out.")
        own = by_fitted_q(Episodes(log, args.fqe), policies, rows, obstacle)
    else:
        if args.fqe != Settings():
            say("The log has no terminals, so a simulator is learnt and the --fqe flags are not used.")
        own = by_simulator(Plant(log, args.simulator_steps), policies, rows, args.plot)
    add_ranks(rows)
    return own


def by_fitted_q(episodes: Episodes, policies: Sequence[SavedPolicy], rows: list[Row], obstacle: str) -> Row | None:
    for policy, row in zip(policies, rows, strict=True):
        say(f"Judging {policy.name}")
        row |= judge(episodes.estimate(policy, obstacle))
    return None if obstacle else episodes.own


def by_simulator(plant: Plant, policies: Sequence[SavedPolicy], rows: list[Row], plot: Path | None) -> Row:
    curves = {"the log": figure.curves(plant, plant.logged)}
    for policy, row in zip(policies, rows, strict=True):
        say(f"Judging {policy.name}")
        found, played = plant.estimate(policy)
        row |= judge(found)
        if played:
            row |= plant.columns(played)
            curves[policy.name] = figure.curves(plant, played)
    if plot:
        figure.save(plot, curves)
    return plant.own
