"""Show what a dataset contains, on one HTML page.

    plainrl describe data.npz

This writes data.html, with each episode's return and length, each column's range and histogram, a few trajectories,
anything that looks wrong, and a command that trains on the data.
"""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro

from plainrl.data import convert
from plainrl.data.columns import has_ids, whole_actions
from plainrl.data.dataset import Dataset, tracked_columns
from plainrl.data.loader import load_dataset, read_file
from plainrl.data.page import Page
from plainrl.data.sources import needs_converting
from plainrl.data.transitions import build_dataset
from plainrl.errors import UsageError, check_range, say, warn
from plainrl.files import check_output, write_file
from plainrl.flags import command, parse_args


@dataclass
class Args:
    dataset: tyro.conf.Positional[str]  # An NPZ or HDF5 file, a Minari dataset, or a log that converts without flags.
    out: Path | None = None  # The page to write. By default it is named after the dataset.
    time_limit: int | None = None  # Episodes of this many steps were stopped, and shorter ones ended.
    # Take every episode's end as the task's own end (terminal), or as a mere stop (cut).
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"
    overwrite: bool = False  # Replace the page if it exists.


def load(args: Args) -> Dataset:
    """With the same checks as in training. `says_kind` notes whether the source tells ids from amounts."""
    source, says_kind = Path(args.dataset), True
    if needs_converting(source):
        try:
            flags = {"time_limit": args.time_limit, "episode_ends": args.episode_ends}
            data = convert.converted(convert.Args(args.dataset, Path(), **flags))  # type: ignore[arg-type]
        except UsageError as error:
            raise UsageError(f"{error} Give such flags to plainrl convert, and describe its output.") from error
    elif source.is_file():
        arrays = read_file(source)
        says_kind = "discrete_action" in arrays
        data = build_dataset(arrays, None, args.time_limit, args.episode_ends)
    else:
        data = load_dataset(args.dataset, vars(args))
    return replace(data, about=data.about | {"says_kind": says_kind})


def free_name(stem: str) -> str:
    """An output that convert will accept, since it is not there yet."""
    while os.path.lexists(f"{stem}.npz"):
        stem += "-new"
    return f"./{stem}.npz"


def training_commands(args: Args, data: Dataset, advice: str) -> list[tuple[str, str]]:
    """Each with its reason, the first choice first. `advice` is what the loader said of the data."""
    source, before = f"./{args.dataset}" if args.dataset.startswith("-") else args.dataset, ""
    flags = ["--time-limit", str(args.time_limit)] if args.time_limit else []
    flags += ["--episode-ends", args.episode_ends] if args.episode_ends != "auto" else []
    if needs_converting(Path(args.dataset)):
        out = free_name(Path(args.dataset).resolve().name)
        source, flags, before = out, [], command("convert", source, out, *flags) + " && "

    def train(script: str, *more: str) -> str:
        return before + command(script, "--dataset", source, *flags, *more)

    if has_ids(data) and data.action.shape[1] > 1:
        joined = free_name("joined")
        join = command("convert", source, joined, "--action-type", "discrete", *flags)
        reason = "The actions are ids in several columns. Join them, and take discrete BCQ:"
        return [(reason, f"{join} && {command('bcq-discrete', '--dataset', joined)}")]
    if has_ids(data):
        views = [flag for flag in ("--cnn", "--action-mask") if flag in advice]
        found = [("The actions are ids, so discrete BCQ is the script:", train("bcq-discrete", *views))]
        return found + ([] if data.discrete else [("If those whole numbers are amounts, take IQL:", train("iql"))])
    simulator = " With a simulator, add its --env-id." if data.action_space is None else ""
    found = [
        (f"Start with IQL.{simulator}", train("iql")),
        ("If the log holds several distinct ways to act, try Diffusion-QL.", train("dql")),
    ]
    if whole_actions(data) and not data.about["says_kind"]:
        found.append(("If those whole numbers are ids and not amounts, take discrete BCQ:", train("bcq-discrete")))
    return found


def describe(args: Args) -> Path:
    """Write the page, and return its path."""
    check_range(args, "(0, inf)", "time_limit")
    args = replace(args, dataset=os.path.expanduser(args.dataset))
    source = Path(args.dataset)
    beside = source.with_suffix(".html") if source.is_file() else Path(f"{source.resolve().name}.html")
    out = Path(os.path.expanduser(args.out or beside))
    check_output(out, ".html", args.overwrite)

    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            data = load(args)
    finally:
        messages = said.getvalue().splitlines()
        for message in messages:
            (warn if message.startswith("Warning: ") else say)(message.removeprefix("Warning: "))
    page = Page(data, [] if has_ids(data) else tracked_columns(data))
    commands = training_commands(args, data, said.getvalue())
    content = page.html((source.name or source.resolve().name) if source.exists() else args.dataset, commands, messages)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, content.encode(errors="replace"))
    for line in *page.findings(), f"To train: {commands[0][1]}", f"Wrote {out}":
        say(line)
    return out


def main(words: Sequence[str]) -> None:
    describe(parse_args(Args, __doc__, words))
