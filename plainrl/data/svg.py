"""Small charts as inline SVG. Their size does not grow with the data, and they hold no text but numbers and ours."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

HEIGHT, LEFT, TOP, BOTTOM = 180, 52, 8, 144
MOST_POINTS = 400


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0.0:.{4 if 0.1 <= abs(value) < 1000 else 3}g}"


def nice_ticks(low: float, high: float, whole: bool) -> tuple[np.ndarray, list[str]]:
    """Two to six round values within a range, with as many digits as tell them apart."""
    rough = (high - low) / 5.5
    step = next(s for factor in (1, 2, 5, 10) if (s := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    step = max(step, 1.0) if whole else step
    values = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
    if step >= 1e-4 and max(-low, high) < 1e7:
        return values, [f"{value:,.{max(0, -math.floor(math.log10(step)))}f}" for value in values]
    return values, [f"{value:.4g}" for value in values]


class Plot:
    """Axes that span some values. `x_label` is ours, never a user's."""

    def __init__(self, last: int, values: np.ndarray, x_label: str, width: int = 340) -> None:
        self.right = width - 14
        low, high = float(values.min()), float(values.max())
        margin = 0.06 * (high - low) or 0.5 * abs(high) or 1.0
        self.xs, self.ys = (-0.02 * last - 0.1, 1.02 * last + 0.1), (low - margin, high + margin)
        self.parts = [f'<text x="{(LEFT + self.right) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{x_label}</text>']
        for value, text in zip(*nice_ticks(*self.ys, whole=values.dtype.kind == "i"), strict=True):
            y = np.interp(value, self.ys, (BOTTOM, TOP))
            self.parts.append(f'<path class="grid" d="M{LEFT} {y:.1f}H{self.right}"/>')
            self.parts.append(f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{text}</text>')
        for value, text in zip(*nice_ticks(*self.xs, whole=True), strict=True):
            x = np.interp(value, self.xs, (LEFT, self.right))
            self.parts.append(f'<text x="{x:.1f}" y="{BOTTOM + 15}" text-anchor="middle">{text}</text>')

    def path_points(self, x: np.ndarray, y: np.ndarray) -> list[str]:
        places = zip(np.interp(x, self.xs, (LEFT, self.right)), np.interp(y, self.ys, (BOTTOM, TOP)), strict=True)
        return [f"{a:.1f} {b:.1f}" for a, b in places]

    def dots(self, x: np.ndarray, y: np.ndarray, style: str) -> None:
        self.parts.append(f'<path class="dots {style}" d="{"".join(f"M{p}h0" for p in self.path_points(x, y))}"/>')

    def line(self, values: np.ndarray, style: str) -> None:
        """A long line keeps the lowest and highest value of each stretch, so that no spike is lost."""
        x = np.arange(len(values))
        if len(values) == 1:
            return self.dots(x, values, style)
        if len(values) > MOST_POINTS:
            parts = np.array_split(x, MOST_POINTS // 2)
            x = np.unique([part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)])
        self.parts.append(f'<path class="line {style}" d="M{" ".join(self.path_points(x, values[x]))}"/>')

    def band(self, values: np.ndarray, style: str) -> None:
        """The range and the mean of each stretch of many values."""
        parts = np.array_split(np.arange(len(values)), MOST_POINTS // 4)
        x, low, high, mean = np.array([[p.mean(), (v := values[p]).min(), v.max(), v.mean()] for p in parts]).T
        outline = self.path_points(np.append(x, x[::-1]), np.append(low, high[::-1]))
        self.parts.append(f'<path class="band {style}" d="M{" ".join(outline)}Z"/>')
        self.parts.append(f'<path class="line {style}" d="M{" ".join(self.path_points(x, mean))}"/>')

    def svg(self) -> str:
        return f'<svg viewBox="0 0 {self.right + 14} {HEIGHT}" role="img">{"".join(self.parts)}</svg>'


def bars(counts: Sequence[float] | np.ndarray) -> str:
    """A histogram without axes. Any bar that is not empty stays visible."""
    heights = np.where(np.asarray(counts) > 0, np.maximum(2, np.round(28 * np.asarray(counts) / max(counts))), 0)
    path = "".join(f"M{5 * index + 2.5} 28v-{height:.0f}" for index, height in enumerate(heights) if height)
    size = f'viewBox="0 0 {5 * len(heights)} 28" preserveAspectRatio="none"'
    return f'<svg class="bars" {size} role="img"><path d="{path}"/></svg>'


def level(share: float) -> str:
    """One bar, lying down."""
    return f'<svg class="level" viewBox="0 0 180 10" role="img"><path d="M0 5h{180 * share:.1f}"/></svg>'
