"""See what a dataset holds, on one page that needs no other file.

    python -m tools.describe data.npz

Writes data.html: returns and lengths by episode, each column's range and histogram, a few trajectories, what looks
wrong, and a command that trains on it.
"""

from __future__ import annotations

import io
import os
import shlex
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import gymnasium as gym
import tyro

from plainrl.data.columns import has_ids, whole_actions
from plainrl.data.dataset import Dataset, tracked_columns
from plainrl.data.loader import read_file
from plainrl.data.minari import read_minari
from plainrl.data.observations import numeric_parts
from plainrl.data.page import Page
from plainrl.data.transitions import build_dataset
from plainrl.errors import check_range, exit_codes, say, warn
from plainrl.files import check_output, write_file
from plainrl.flags import parse_args

_ROOT = Path(__file__).resolve().parent.parent
_NARROW = Path("configs", "dql_narrow.toml")


@dataclass
class Args:
    dataset: tyro.conf.Positional[str]  # An .npz or HDF5 file, or a Minari id or folder.
    out: Path | None = None  # The page. By default beside a file and named after it; for Minari, in this folder.
    time_limit: int | None = None  # Steps after which logged episodes were cut off.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.
    overwrite: bool = False  # Replace the page if it exists.


def _load(args: Args) -> Dataset:
    """As the scripts do, but with no environment. `says_kind` notes whether the file tells ids from amounts."""
    if Path(args.dataset).is_file():
        arrays = read_file(Path(args.dataset))
        says_kind = "discrete_action" in arrays
        data = build_dataset(arrays, None, args.time_limit, args.episode_ends)
        return replace(data, about=data.about | {"says_kind": says_kind})
    arrays, recorded = read_minari(args.dataset)
    data = build_dataset(arrays, numeric_parts(recorded.observation_space), args.time_limit, args.episode_ends)
    discrete = not isinstance(recorded.action_space, gym.spaces.Box)
    return replace(data, action_space=recorded.action_space, discrete=discrete, about={"says_kind": True})


def _in_clone(path: str | Path) -> str:
    return str(path if Path.cwd() == _ROOT else _ROOT / path)


def _obs_word(index: int | None, names: list[str]) -> str:
    """An observation for --relative-to: its name, where that is its own and a command line can carry it."""
    if index is None or not names:
        return "none" if index is None else str(index)
    name = names[index]
    plain = name.isprintable() and 0 < len(name) <= 80 and name[0] not in "-~" and name.lower() != "none"
    return name if plain and names.count(name) == 1 else str(index)


def _commands(args: Args, data: Dataset, tracked: list[int | None], advice: str) -> list[tuple[str, str]]:
    """Each with its reason, the first choice first. `advice` is what the loader said of the data."""
    shared = ["--dataset", f"./{args.dataset}" if args.dataset.startswith("-") else args.dataset]
    shared += ["--time-limit", str(args.time_limit)] if args.time_limit else []
    shared += ["--episode-ends", args.episode_ends] if args.episode_ends != "auto" else []
    installed = __package__ != "tools"

    def command(script: str, *flags: str) -> str:
        start = [f"plainrl-{script.replace('_', '-')}"] if installed else ["python", _in_clone(f"{script}.py")]
        return shlex.join([*start, *shared, *flags])

    if has_ids(data) and data.action.shape[1] > 1:
        return [("The actions are ids in several columns. First join them: tools.convert --action-type discrete", "")]
    if has_ids(data):
        views = [flag for flag in ("--cnn", "--action-mask") if flag in advice]
        found = [("The actions are ids, so discrete BCQ is the script:", command("bcq_discrete", *views))]
        return found + ([] if data.discrete else [("If those whole numbers are amounts, take IQL:", command("iql"))])
    relative, narrow = [], []
    if any(index is not None for index in tracked):
        relative = ["--relative-to", *(_obs_word(index, data.about.get("obs_names", [])) for index in tracked)]
        narrow = ["--config", str(_NARROW) if installed else _in_clone(_NARROW)]
    how = ", learning each target as a step from the present position" if relative else ""
    simulator = " With a simulator, add its --env-id." if data.action_space is None else ""
    preset = " Its preset is in a PlainRL clone." if narrow and installed else ""
    found = [
        (f"Start with IQL{how}.{simulator}", command("iql", *relative)),
        (
            f"If the log holds several distinct ways to act, try Diffusion-QL.{preset}",
            command("dql", *narrow, *relative),
        ),
    ]
    if whole_actions(data) and not data.about["says_kind"]:
        found.append(("If those whole numbers are ids and not amounts, take discrete BCQ:", command("bcq_discrete")))
    return found


def describe(args: Args) -> Path:
    """Write the page, and return its path."""
    check_range(args, "(0, inf)", "time_limit")
    args = replace(args, dataset=os.path.expanduser(args.dataset))
    source = Path(args.dataset)
    beside = source.with_suffix(".html") if source.is_file() else Path(f"{source.resolve().name}.html")
    out = Path(os.path.expanduser(args.out or beside))
    check_output(out, ".html", args.overwrite)

    with redirect_stdout(io.StringIO()) as said, redirect_stderr(said):
        data = _load(args)
    messages = said.getvalue().splitlines()
    for message in messages:
        (warn if message.startswith("Warning: ") else say)(message.removeprefix("Warning: "))
    tracked = [] if has_ids(data) else tracked_columns(data)
    page, commands = Page(data, tracked), _commands(args, data, tracked, said.getvalue())
    content = page.html((source.name or source.resolve().name) if source.exists() else args.dataset, commands, messages)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, content.encode(errors="replace"))
    for line in *page.findings(), f"To train: {commands[0][1]}" if commands[0][1] else commands[0][0], f"Wrote {out}":
        say("".join(letter if letter.isprintable() else "?" for letter in line))  # A name may hold terminal codes.
    return out


def main() -> None:
    with exit_codes():
        describe(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
