"""Learning curves over seeds: their statistics, and their plots."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy import stats

from plainrl.intervals import bootstrap_interval

FEW = 5  # A legend of more lines goes below its plot.
BAND_POINTS = 200  # A band is worked out at up to this many places.
STYLE: Any = {
    "text.parse_math": False,  # A $ in a name is only a $.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse matplotlib's usual Type 3 fonts.
    "svg.fonttype": "none",  # Text stays text, for an editor.
}


class Curve(NamedTuple):
    """One run's metric, at each row that has it."""

    step: np.ndarray
    seconds: np.ndarray
    value: np.ndarray


class Panel(NamedTuple):
    """One plot."""

    groups: Mapping[str, Sequence[Curve]]
    x: str  # step or seconds.
    title: str
    y_label: str
    x_label: str | None = None  # A time's unit is added to it.
    band: bool = False  # Show the seeds as an interval, and not as a thin line each.


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    """The mean without the lowest and highest quarter, each rounded down: with under four seeds, the plain mean."""
    return stats.trim_mean(values, 0.25, axis=axis)


def interval(scores: Any) -> tuple[float, float] | None:
    """Of the interquartile mean."""
    return bootstrap_interval(scores, interquartile_mean)


def smoothed(curve: Curve, width: int) -> Curve:
    """A moving mean over `width` points around each. It narrows towards the ends, so that it neither lags nor leads."""
    index = np.arange(len(curve.value))
    reach = np.minimum(min(width // 2, len(index)), np.minimum(index, index[::-1]))
    sums = np.concatenate([[0.0], np.cumsum(curve.value)])
    return curve._replace(value=(sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1))


def aligned(curves: Sequence[Curve], x: str) -> tuple[np.ndarray, np.ndarray]:
    """Places on the x axis within the stretch that all runs cover, and the runs' values there as [runs, places]."""
    xs = [getattr(curve, x) for curve in curves]
    grid = np.unique(np.concatenate(xs))
    grid = grid[(grid >= max(own[0] for own in xs)) & (grid <= min(own[-1] for own in xs))]
    return grid, np.array([np.interp(grid, own, curve.value) for own, curve in zip(xs, curves, strict=True)])


def middle_curve(curves: Sequence[Curve], x: str) -> tuple[np.ndarray, np.ndarray]:
    grid, values = aligned(curves, x)
    return grid, interquartile_mean(values) if len(grid) else grid


def band(curves: Sequence[Curve], x: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Places along middle_curve, and the interval's two ends at each. For two seeds or more."""
    grid, values = aligned(curves, x)
    places = np.linspace(0, len(grid) - 1, min(len(grid), BAND_POINTS)).round().astype(int)
    low, high = np.array([interval(values[:, place]) for place in places]).reshape(-1, 2).T
    return grid[places], low, high


def time_unit(seconds: float) -> tuple[float, str]:
    return (3600, "h") if seconds > 3 * 3600 else (60, "min") if seconds > 300 else (1, "s")


def draw(axes: Any, panel: Panel) -> None:
    """A thick line for each group's interquartile mean."""
    lines, x = [], panel.x
    longest = max(curve.seconds[-1] for curves in panel.groups.values() for curve in curves)
    scale, unit = time_unit(longest) if x == "seconds" else (1, "")
    for index, curves in enumerate(panel.groups.values()):
        style = {"color": colormaps["tab10"](index % 10), "linestyle": ["-", "--", ":", "-."][index // 10 % 4]}
        grid, middle = middle_curve(curves, x)
        if not panel.band or not len(grid):
            for curve in curves:
                thin = {"linewidth": 0.8, "alpha": 0.4, "marker": ".", "markersize": 2}
                axes.plot(getattr(curve, x) / scale, curve.value, **thin, **style)
        elif len(curves) > 1:
            places, low, high = band(curves, x)
            edge = 4 if len(places) == 1 else 0  # At one place alone, a band has no area.
            axes.fill_between(places / scale, low, high, color=style["color"], alpha=0.2, linewidth=edge, gid="band")
        lines += axes.plot(grid / scale, middle, linewidth=2.2, marker="o" if len(grid) == 1 else None, **style)
    if x == "step":
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel=f"{panel.x_label or 'wall time'} ({unit})" if unit else panel.x_label or x, ylabel=panel.y_label)
    axes.set_title(textwrap.fill(panel.title, 55), fontsize=11)
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False} if len(lines) > FEW else {}
    axes.legend(lines, [textwrap.fill(label, 60) for label in panel.groups], fontsize=8, framealpha=0.7, **below)


def figure(panels: Sequence[tuple], columns: int = 2) -> Figure:
    """A grid of plots, each given as a Panel or as its fields."""
    rows = -(-len(panels) // columns)
    most = max(len(groups) for groups, *_ in panels)
    with rc_context(STYLE):
        result = Figure(figsize=(5.2 * columns, (3.6 + 0.18 * most * (most > FEW)) * rows), layout="constrained")
        for index, panel in enumerate(panels, 1):
            draw(result.add_subplot(rows, columns, index), Panel(*panel))
    return result


def picture(panels: Sequence[Panel], columns: int, kind: str) -> bytes:
    """The content of a png, pdf or svg file."""
    content = io.BytesIO()
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The headings and tables still show such names.
        figure(panels, columns).savefig(content, format=kind, dpi=130)
    return content.getvalue()
