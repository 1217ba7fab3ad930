"""--plot: a stretch of the log, beside what each policy would have done in it."""

from pathlib import Path

import torch
from torch import Tensor

from plainrl.errors import say
from plainrl.evaluation.plant import Plant
from plainrl.evaluation.simulator import Played
from plainrl.files import atomic

MOST_STEPS = 300
MOST_PANELS = 30
Curves = list[tuple[str, Tensor]]  # Each with its column's name.


def curves(plant: Plant, played: Played) -> Curves:
    """The longest stretch, by the simulator's first member: a mean of several would blur the actions."""
    length, start = plant.stretches.left.max(0)
    shown = slice(start, start + length.clamp(max=MOST_STEPS))
    obs, action, reward = (values[0, shown] for values in played)
    names = ["reward", *plant.log.action_names, *plant.log.obs_names]
    return list(zip(names, torch.column_stack([reward, action, obs]).T, strict=True))[:MOST_PANELS]


def save(path: Path, drawn: dict[str, Curves]) -> None:
    """The first curves are the log's."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = list(zip(*drawn.values(), strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    plain_text = rc_context({"text.parse_math": False, "text.usetex": False})
    with plain_text, atomic(path) as file:
        figure = Figure(figsize=(10, 1 + 1.3 * len(columns)), layout="constrained")
        for panel, column in zip(figure.subplots(len(columns), sharex=True), columns, strict=True):
            titles, values = zip(*column, strict=True)
            lines = panel.plot(torch.column_stack(values).numpy(), linewidth=1)
            lines[0].set(color="black", zorder=3)
            panel.set_title(titles[0], loc="left", fontsize=10)
        panel.set_xlabel("step")
        figure.legend(lines, list(drawn), loc="outside upper center", ncols=2)
        figure.savefig(file, format="png")
    say(f"Wrote {path}")
