"""The page of plainrl describe. Text from a user's file enters it only through `tag`, which escapes it."""

from __future__ import annotations

import html
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from plainrl.data.columns import (
    FEW,
    Column,
    Episodes,
    action_names,
    episodes,
    has_ids,
    id_meaning,
    idle_steps,
    measure,
    obs_names,
    one_hot_names,
    sample_size,
)
from plainrl.data.dataset import Dataset, positions
from plainrl.data.svg import Plot, bars, level, number

MOST_ROWS = 500  # Of a table.
MOST_DOTS = 1_000  # More episodes than this are drawn as a band.
MOST_PANELS = 12
SPREAD = "Lowest", "Histogram", "Highest", "Mean", "Deviation"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1080px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere; }
h1 { font-size: 1.6em; margin-bottom: 0.5em; }
h2 { font-size: 1.15em; margin: 2em 0 0.4em; padding-top: 0.8em; border-top: 1px solid #dde2e8; }
p, ul { margin: 0.5em 0; } p, small, th { color: #566170; }
pre { background: #f2f5f8; padding: 0.7em 1em; margin: 0.4em 0 1em; border-radius: 6px; white-space: pre-wrap;
  user-select: all; }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(130px, 1fr)); gap: 0.6em; }
.tiles div { background: #f2f5f8; border-radius: 6px; padding: 0.6em 0.9em; }
.tiles b { display: block; font-size: 1.4em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em 1.5em; }
.charts.wide { grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)); }
figure { margin: 0; } figcaption { font-weight: 600; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; min-width: 1000px; table-layout: fixed;
  font-variant-numeric: tabular-nums; }
th, td { padding: 0.25em 0.6em; text-align: right; border-bottom: 1px solid #eceff3; white-space: nowrap; }
th { font-weight: 500; } td, figcaption { unicode-bidi: isolate; }
:is(th, td):is(:nth-child(2), :last-child) { text-align: left; white-space: normal; }
:is(th, td):first-child { width: 2.2em; color: #566170; }
th:nth-child(2) { width: 20%; } th:last-child { width: 19%; } .shares th:nth-child(2) { width: 42%; }
.ranges th:nth-child(4) { width: 180px; text-align: center; }
.ranges :is(th, td):nth-child(5) { text-align: left; }
mark { background: #fdeccf; color: #6b4300; padding: 0.05em 0.4em; border-radius: 4px; }
text { font-size: 11px; fill: #566170; } path { fill: none; stroke: currentColor; }
.grid { stroke: #e6eaef; } .line { stroke-width: 1.4; stroke-linejoin: round; }
.dots { stroke-width: 5; stroke-linecap: round; opacity: 0.65; } .band { fill: currentColor; opacity: 0.15; }
.bars { width: 180px; height: 26px; color: #3b7dbd; vertical-align: middle; border-bottom: 1px solid #c5ccd5; }
.bars path { stroke-width: 4.2; } .level { width: 180px; height: 10px; color: #3b7dbd; stroke-width: 10; }
.blue { color: #1f6fb5; } .orange { color: #c8600a; } .grey { color: #6f7a88; }
span { margin-right: 1.2em; white-space: nowrap; } span::before { content: "\\25CF\\A0"; }
"""


class Html(str):
    """Markup of our own. Any other string is text."""


def tag(name: str, *content: str, style: str = "") -> Html:
    inner = "".join(part if isinstance(part, Html) else html.escape(part) for part in content)
    return Html(f'<{name} class="{style}">{inner}</{name}>' if style else f"<{name}>{inner}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], count: int, style: str = "ranges") -> list[Html]:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in itertools.islice(rows, MOST_ROWS)]
    whole = tag("table", tag("tr", *(tag("th", cell) for cell in header)), *lines)
    rest = [tag("p", f"These are the first {MOST_ROWS} of {count:,}.")] if count > MOST_ROWS else []
    return [tag("div", whole, style=f"scroll {style}"), *rest]


def short(name: str) -> str:
    return name if len(name) <= 80 else f"{name[:50]}\u2026{name[-25:]}"


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(short, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def figure(title: str, plot: Plot) -> Html:
    return tag("figure", tag("figcaption", short(title)), Html(plot.svg()))


def spread(column: Column) -> list[str]:
    """The cells under SPREAD."""
    histogram = Html("" if column.constant else bars(column.counts))
    return [number(column.low), histogram, *map(number, (column.high, column.mean, column.deviation))]


def remark(column: Column) -> str:
    if column.constant:
        return tag("mark", "constant")
    if column.stuck:
        return tag("mark", "saturated: " + ", ".join(f"{share:.0%} at {side}" for side, share in column.stuck.items()))
    return f"{column.distinct} values" if 1 < column.distinct <= FEW else ""


@dataclass
class Page:
    data: Dataset
    tracked: list[int | None]  # For each action, the observation that it is a target for.

    def __post_init__(self) -> None:
        data, self.sample = self.data, sample_size(self.data)
        self.obs = measure(data.obs, obs_names(data), self.sample)
        self.actions = measure(data.action, action_names(data), self.sample)
        self.rewards = [] if data.about.get("no_rewards") else measure(data.reward[:, None], ["reward"], self.sample)
        self.episodes, self.ids = episodes(data), has_ids(data) and len(self.actions) == 1
        labels = one_hot_names(data.about)
        self.one_hot = [column for column in self.obs if column.name in labels]
        self.plain = [column for column in self.obs if column.name not in labels]
        self.pairs = [(action, obs) for action, obs in enumerate(self.tracked) if obs is not None]

    def findings(self) -> list[str]:
        """What deserves a look before training, as sentences."""
        found = []
        for action, obs in self.pairs:
            position = positions(self.data, action, obs)
            steps = self.data.action[:, action] - position
            usual, row = np.quantile(np.abs(steps), 0.95), np.abs(steps).argmax()
            if count := int((np.abs(steps) > max(10 * usual, np.ptp(position) / 4)).sum()):
                leap = f"{short(self.actions[action].name)} lies {number(steps[row])} from {short(self.obs[obs].name)}"
                where = f"in row {row:,}" + f", and far from it in {count - 1:,} more" * (count > 1)
                cause = "A joint may wrap around there, or a reading be stray; unwrap or fix it"
                found.append(f"Leaps: {leap} {where}, while most steps are within {number(usual)}. {cause}.")
        if names := [column.name for column in self.obs + self.actions if column.constant]:
            found.append(f"Constant: {listed(names)}. The policy cannot learn what another value would mean.")
        if names := [column.name for column in self.obs + ([] if self.ids else self.actions) if column.stuck]:
            found.append(f"Saturated: {listed(names)}. Rows pile up at an end of the range, as at a limit or a rest.")
        idle = idle_steps(self.data, self.episodes) if self.episodes else 0
        if idle >= 10:
            advice = "A policy may learn to wait there for ever, so remove those rows from the recordings"
            found.append(f"Idle starts: most episodes barely move for their first {idle:.0f} steps. {advice}.")
        if not self.rewards:
            found.append("The file has no rewards, so the scripts imitate its actions.")
        elif 0 < (paid := np.count_nonzero(self.data.reward)) < len(self.data.reward) / 100:
            found.append(f"Rewards are rare: {paid:,} of the {len(self.data.reward):,} transitions have one.")
        return found

    def tiles(self) -> Html:
        data, returns = self.data, self.data.returns
        facts = {"Transitions": f"{len(data.obs):,}", "Episodes": "unknown" if returns is None else f"{len(returns):,}"}
        facts |= {"Terminals": f"{data.terminated.sum():,}", "Cut-offs": f"{data.truncated.sum():,}"}
        if self.rewards and returns is not None:
            facts["Mean return"] = number(returns.mean())
        facts["Observation size"] = f"{len(self.obs):,}"
        facts |= (
            {"Action ids": f"{len(np.unique(data.action)):,}"}
            if self.ids
            else {"Action size": f"{len(self.actions):,}"}
        )
        return tag(
            "div", *(tag("div", tag("small", name), tag("b", text)) for name, text in facts.items()), style="tiles"
        )

    def by_episode(self, each: Episodes) -> list[Html]:
        series = ({"Return": each.returns} if self.rewards else {}) | {"Length, in transitions": each.lengths}
        count, figures = len(each.starts), []
        for title, values in series.items():
            plot = Plot(count - 1, values, "episode, in the file's order", width=520)
            if count > MOST_DOTS:
                plot.band(values, "blue")
            else:
                for chosen, style in (~each.terminal, "orange"), (each.terminal, "blue"):
                    plot.dots(np.flatnonzero(chosen), values[chosen], style)
            low, middle, high = map(number, np.quantile(values, [0, 0.5, 1]))
            figures.append(figure(f"{title}: {low}" + (f" to {high}, median {middle}" if low != high else ""), plot))
        key: list[str] = [tag("span", "ends in a terminal", style="blue"), tag("span", "is cut off", style="orange")]
        if count > MOST_DOTS:
            key = [
                f"The line is the mean of about {round(count / 100):,} episodes at a time, and the band their range."
            ]
        return [tag("p", *key), tag("div", *figures, style="charts wide")]

    def steps(self) -> list[Html]:
        rows = []
        for action, obs in self.pairs[:MOST_ROWS]:
            gaps = self.data.action[:, action] - positions(self.data, action, obs)
            (gap,), own = measure(gaps[:, None], [""], self.sample), self.actions[action]
            share = f"spans {(gap.high - gap.low) / (own.high - own.low):.0%} of its range"
            name = f"{short(own.name)} \u2212 {short(self.obs[obs].name)}"
            rows.append([str(action), name, *spread(gap), share])
        why = "These look like targets for a present position, so IQL and DQL learn the step from there."
        return [tag("p", why), *table(["#", "Step", *SPREAD, ""], rows, len(self.pairs))]

    def columns(self, columns: list[Column]) -> list[Html]:
        rows = ([str(each.index), short(each.name), *spread(each), remark(each)] for each in columns)
        return table(["#", "Column", *SPREAD, ""], rows, len(columns))

    def shares(
        self, header: list[str], names: Sequence[tuple[str, str]], rows_of: Callable[[int], np.ndarray]
    ) -> list[Html]:
        """How often each of some choices occurs, and what it was paid. `rows_of` gives a mask for each."""
        paid = [self.data.reward[rows_of(index)] for index in range(min(len(names), MOST_ROWS))]
        most, rows = max(1, *map(len, paid)), []
        for (key, name), rewards in zip(names, paid, strict=False):
            mean = number(rewards.mean(dtype=float)) if self.rewards and len(rewards) else ""
            share = f"{len(rewards) / len(self.data.reward):.1%}"
            rows.append([key, short(name), mean, f"{len(rewards):,}", share, Html(level(len(rewards) / most))])
        return table([*header, "Mean reward" if self.rewards else "", "Rows", "Share", ""], rows, len(names), "shares")

    def choices(self) -> list[Html]:
        ids, name = np.unique(self.data.action), self.actions[0].name
        names = [(f"{value:g}", id_meaning(self.data.about, value) or f"{name} = {value:g}") for value in ids]
        return self.shares(["Id", "Stands for"], names, lambda index: self.data.action[:, 0] == ids[index])

    def categories(self) -> list[Html]:
        names = [(str(column.index), column.name) for column in self.one_hot]
        return self.shares(["#", "Column"], names, lambda index: self.data.obs[:, self.one_hot[index].index] == 1)

    def trajectories(self, each: Episodes) -> list[Html]:
        """The first few columns that vary, in three episodes that span the returns or else the lengths."""
        by_return = bool(self.rewards) and np.ptp(each.returns) > 0
        ranks = ("worst", "median", "best") if by_return else ("shortest", "median", "longest")
        ranks = ranks if by_return or np.ptp(each.lengths) else ("first", "middle", "last")
        order = np.argsort(each.returns if by_return else each.lengths, kind="stable")
        chosen = dict(
            zip(order[[0, len(order) // 2, -1]], zip(ranks, ("orange", "grey", "blue"), strict=True), strict=True)
        )

        def varying(columns: list[Column], values: np.ndarray) -> list[tuple[str, np.ndarray]]:
            return [(column.name, values[:, column.index]) for column in columns if not column.constant]

        actions, obs = varying(self.actions, self.data.action), varying(self.plain, self.data.obs)
        rewards = varying(self.rewards, self.data.reward[:, None])
        first = rewards + actions[: max(MOST_PANELS // 2, MOST_PANELS - len(obs) - len(rewards))]
        panels, figures = (first + obs)[:MOST_PANELS], []
        for name, values in panels:
            lines = [values[each.starts[i] :][: each.lengths[i]].astype(float) for i in chosen]
            plot = Plot(max(map(len, lines)) - 1, np.concatenate(lines), "step")
            for line, (_, style) in sorted(zip(lines, chosen.values(), strict=True), key=lambda pair: -len(pair[0])):
                plot.line(line, style)  # The shortest last, or it might be hidden.
            figures.append(figure(name, plot))
        key: list[str] = []
        for i, (rank, style) in chosen.items():
            score = f", return {number(each.returns[i])}" if self.rewards else ""
            key.append(tag("span", f"{rank}: episode {i:,}{score}", style=style))
        count = len(rewards + actions + obs)
        rest = [tag("p", f"These are {len(panels)} of the {count:,} columns that vary.")] if len(panels) < count else []
        return [tag("p", *key), tag("div", *figures, style="charts"), *rest]

    def html(self, title: str, commands: Sequence[tuple[str, str]], messages: Sequence[str]) -> str:
        """`commands` holds a reason and a command for each, and `messages` what the loader said."""
        warnings = [message for message in messages if message.startswith("Warning: ")]
        notes = [*self.findings(), *warnings] or ["No column is constant or saturated."]
        sections = {"Worth a look": [tag("ul", *(tag("li", note) for note in notes))]}
        sections["Training"] = [
            tag(name, text) for pair in commands for name, text in zip(("p", "pre"), pair, strict=True)
        ]
        if self.episodes is None:
            sections["Episodes"] = [
                tag("p", "The rows are shuffled, so there are no returns, lengths or trajectories.")
            ]
        elif self.episodes.lengths.max() == 1:
            sections["Episodes"] = [tag("p", "Each row is an episode of its own: its reward is its return.")]
        else:
            sections["Episodes"] = self.by_episode(self.episodes)
            sections["A few trajectories"] = self.trajectories(self.episodes)
        sections["Actions that track an observation"] = self.steps() if self.pairs else []
        sections["Actions"] = self.choices() if self.ids else self.columns(self.actions)
        sections["Reward"] = self.columns(self.rewards) if self.rewards else []
        sections["Observations"] = self.columns(self.plain) if self.plain else []
        sections["Categories among the observations"] = self.categories() if self.one_hot else []
        reading = [message for message in messages if message not in warnings]
        if self.sample < len(self.data.obs):
            reading.append(f"Histograms, and counts of values, come from {self.sample:,} random rows.")
        sections["How the file was read"] = [tag("ul", *(tag("li", line) for line in reading))]
        return "\n".join(
            [
                '<!doctype html><html lang="en"><meta charset="utf-8">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                f"{tag('title', title)}<style>{STYLE}</style>{tag('h1', title)}{self.tiles()}",
                *(tag("section", tag("h2", heading), *parts) for heading, parts in sections.items() if parts),
                "</html>\n",
            ]
        )
