"""Learning curves over seeds: their statistics, and their plots."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

FEW = 5  # A legend of more lines goes below its plot.
PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # A $ in a name is only a $.


class Curve(NamedTuple):
    """One run's metric, at each row that has it."""

    step: np.ndarray
    seconds: np.ndarray
    value: np.ndarray


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    """The mean without the lowest and highest quarter, each rounded down: with under four seeds, the plain mean."""
    return stats.trim_mean(values, 0.25, axis=axis)


def interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """A 95% percentile bootstrap interval of the interquartile mean. One seed says nothing about the spread."""
    if len(scores) < 2:
        return None
    rng = np.random.default_rng(0)
    resampled = interquartile_mean(rng.choice(scores, (10_000, len(scores))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def middle_curve(curves: Sequence[Curve], x: str) -> tuple[np.ndarray, np.ndarray]:
    """The interquartile mean by step or by seconds, over the stretch that all runs cover."""
    xs = [getattr(curve, x) for curve in curves]
    grid = np.unique(np.concatenate(xs))
    grid = grid[(grid >= max(own[0] for own in xs)) & (grid <= min(own[-1] for own in xs))]
    values = [np.interp(grid, own, curve.value) for own, curve in zip(xs, curves, strict=True)]
    return grid, interquartile_mean(np.array(values)) if len(grid) else grid


def draw(axes: Any, groups: Mapping[str, Sequence[Curve]], x: str, title: str, metric: str) -> None:
    """A thin line for each seed, and a thick one for their interquartile mean."""
    lines = []
    for index, curves in enumerate(groups.values()):
        style = {"color": colormaps["tab10"](index % 10), "linestyle": ["-", "--", ":", "-."][index // 10 % 4]}
        for curve in curves:
            axes.plot(getattr(curve, x), curve.value, linewidth=0.8, alpha=0.4, marker=".", markersize=2, **style)
        grid, middle = middle_curve(curves, x)
        lines += axes.plot(grid, middle, linewidth=2.2, marker="o" if len(grid) == 1 else None, **style)
    axes.set(xlabel="step" if x == "step" else "wall time, s", ylabel=metric)
    axes.set_title(textwrap.fill(title, 55), fontsize=11)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False} if len(groups) > FEW else {}
    axes.legend(lines, [textwrap.fill(label, 60) for label in groups], fontsize=8, framealpha=0.7, **below)


def figure(panels: Sequence[tuple[Mapping[str, Sequence[Curve]], str, str, str]], columns: int = 2) -> Figure:
    """A grid of plots, each given as the arguments of draw()."""
    rows = -(-len(panels) // columns)
    most = max(len(groups) for groups, *_ in panels)
    with rc_context(PLAIN_TEXT):
        result = Figure(figsize=(5.2 * columns, (3.6 + 0.18 * most * (most > FEW)) * rows), layout="constrained")
        for index, panel in enumerate(panels, 1):
            draw(result.add_subplot(rows, columns, index), *panel)
    return result
