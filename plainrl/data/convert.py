"""Convert a dataset or a table of logs to the NPZ file that the offline scripts train on.

Reads whatever the scripts read; LeRobot, Zarr, RLlib, Isaac Lab, robomimic, Tianshou, d3rlpy 2.x, imitation, DPPO
and OGBench data; any named arrays; and CSV, TSV, JSON-lines, xlsx and Parquet tables. A folder may hold a file for
each episode, and several sources are joined. Nothing is ever unpickled.

    plainrl convert buffer.hdf5 data.npz
    plainrl convert logs.csv robot.npz --obs 'pos_*' 'vel_*' --action 'target_*' --reward score
    plainrl convert monday/ tuesday/ demos.npz --reward-from success
    plainrl convert lerobot/pick arm.npz --reward none --image-encoder resnet18.a1_in1k
"""

import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from plainrl.data import episode_filter, joining, rewards
from plainrl.data.archive import Arrays
from plainrl.data.cameras import feature_scales
from plainrl.data.dataset import KEYS, Dataset, episode_starts, summary
from plainrl.data.formats.folders import refuse_recording
from plainrl.data.names import numbered
from plainrl.data.npz import write_npz
from plainrl.data.options import Options
from plainrl.data.sources import read_sources
from plainrl.data.transitions import build_dataset
from plainrl.envs.making import find_spec
from plainrl.errors import UsageError, check_range, flag, require, say
from plainrl.files import check_output
from plainrl.flags import parse_args


@dataclass
class Args(Options):
    # A file, a folder of recordings, a LeRobot folder, or a Minari id or folder.
    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    out: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]  # The .npz file to write.
    overwrite: bool = False  # Replace OUT if it exists.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.
    action_type: Literal["auto", "discrete", "continuous"] = "auto"  # auto takes one column of integers as ids.
    more_sources: tuple[str, ...] = ()  # These are joined to the first.


WORDS = tyro.conf.arg(
    metavar="SOURCE... OUT",
    help="Files, folders of recordings, LeRobot folders, or Minari ids or folders; then the .npz file to write.",
    help_behavior_hint="(required)",
)


@dataclass
class Command(Args):
    source: Annotated[tuple[str, ...], tyro.conf.Positional, WORDS]  # type: ignore[assignment]
    out: tyro.conf.Suppress[Path] = Path()
    more_sources: tyro.conf.Suppress[tuple[str, ...]] = ()


def convert(args: Args) -> Dataset:
    """Read the sources, print what they hold, and write it to `args.out`."""
    first, *others = map(os.path.expanduser, (args.source, *args.more_sources))
    args = replace(args, source=first, more_sources=tuple(others), out=Path(args.out).expanduser())
    check_args(args, [first, *others])
    data = converted(args)
    write_npz(args.out, data)
    script = "bcq_discrete.py" if data.discrete else "iql.py or dql.py"
    sizes = f"observations of size {data.obs.shape[1]}, actions of size {data.action.shape[1]}"
    say(f"Wrote {args.out}: {sizes}. Give it as --dataset to {script}.")
    return data


def converted(args: Args) -> Dataset:
    """The sources as one dataset."""
    sources = [args.source, *args.more_sources]
    limit = step_limit(args.env_id) if args.env_id else None
    args = replace(args, time_limit=args.time_limit or limit)
    function = rewards.load_function(args.reward_from) if args.reward_from not in (None, "success") else None
    if args.image_encoder:
        from plainrl.data.cameras.encoder import load_network

        load_network.cache_clear()  # An earlier call's may have changed since.

    built = [
        (name, *build_source(arrays, parts, args)) for name, arrays, parts in read_sources(sources, args, args.out)
    ]
    for line in dict.fromkeys(line for *_, lines in built for line in lines[:-1]):
        say(line)
    joining.share_categories([each for _, each, _ in built], args.exact_labels)
    data, closing = built[0][1], built[0][2][-1]
    if len(built) > 1:
        for name, _, lines in built:
            say(f"{name}: {lines[-1].removeprefix('Data: ').partition(', mean return')[0]}")
        feature_scales.require_one_encoder([(name, each) for name, each, _ in built])
        data = joining.join_sources([(name, each) for name, each, _ in built])
    if data.discrete and len(odd := np.argwhere(data.action % 1 != 0)):
        raise UsageError(f"action {data.action[tuple(odd[0])]:g} is no whole number; use --action-type continuous.")

    if function:
        action = data.action.astype(np.int64) if data.discrete else data.action
        action = action[:, 0] if data.discrete and action.shape[1] == 1 else action
        rewards.reward_function(data, function, str(args.reward_from), action)
    elif args.makes_rewards:
        rewards.reward_success(data)
    if args.makes_rewards:
        del data.about["no_rewards"]
        data.about.pop("ends_assumed", None)  # No time limit may undo the new terminals.
        if data.returns is not None:
            data.returns = np.add.reduceat(data.reward, episode_starts(data.terminated | data.truncated), dtype=float)
    if args.keep is not None:
        episode_filter.keep_episodes(data, args.keep)
    feature_scales.set_scales(data)
    if data.discrete and data.action.shape[1] > 1:
        joining.join_actions(data)
    say(summary(data) if args.makes_rewards or args.keep or len(built) > 1 else closing)
    mean = data.reward.sum(dtype=float) / max(1, (data.terminated | data.truncated).sum())
    if data.returns is not None and abs(mean - data.returns.mean()) > 0.05:
        say(f"Without the rewards of the dropped rows, the output has a mean return of {mean:,.1f}.")
    if data.about.get("no_rewards"):
        say("The file says that it has no rewards, so the scripts will clone its actions.")
    return data


def check_args(args: Args, sources: Sequence[str]) -> None:
    check_range(args, "(0, inf)", "time_limit", "max_gap", "num_envs")
    if args.keep is not None and args.keep != "success":
        episode_filter.share_of(args.keep)
        require(
            args.reward != "none", f"--keep {args.keep} needs the rewards; convert with it first, then without them."
        )
    inputs = [Path(path) for path in (*sources, args.rewards_file, args.normalization) if path]
    is_input = args.out.exists() and any(path.exists() and path.samefile(args.out) for path in inputs)
    require(not is_input, f"{args.out} is also an input, which would be lost; choose another OUT.")
    refuse_recording(args.out, [*map(Path, sources)], args.overwrite)
    check_output(args.out, ".npz", args.overwrite)
    places = {Path(source).resolve() for source in sources}
    require(len(places) == len(sources), "a source is named twice, and would be read twice; name each once.")
    given = [flag(name) for name in ("reward", "reward_from", "rewards_file") if getattr(args, name)]
    given += ["--success"] if args.success and "success" not in (args.reward_from, args.keep) else []
    require(len(given) <= 1, f"{' and '.join(given)} each say where the rewards come from; give one of them.")
    for name in ("terminated", "truncated", "done", "episode", "time", "sort", "max_gap") if args.one_step else ():
        require(not getattr(args, name), f"--one-step makes every row an episode; leave out {flag(name)}.")
    require(not args.one_step or args.episode_ends != "cut", "--one-step makes every row a terminal; drop one flag.")


def build_source(arrays: Arrays, parts: list[dict[str, Any]] | None, args: Args) -> tuple[Dataset, list[str]]:
    """One source's transitions, and what the scripts' loader says of them, which ends with their summary."""
    actions = next(arrays[name] for name in KEYS["action"] if name in arrays)
    rows, integers, stated = len(actions), actions.dtype.kind in "biu", "discrete_action" in arrays
    if args.one_step:
        for name in (name for role in rewards.FLAG_ROLES for name in KEYS[role]):
            arrays.pop(name, None)
        arrays |= {"terminations": np.ones(rows), "truncations": np.zeros(rows)}
    if args.num_envs:
        arrays["in_order"] = np.array(True)
    if not args.reads_rewards:
        rewards.stand_in(arrays, rows)
    marks = arrays["success"].size if "success" in arrays else rows
    require(marks == rows, f"there are {marks:,} marks of success for {rows:,} rows; save one for each row.")
    with redirect_stdout(io.StringIO()) as said:
        data = build_dataset(arrays, parts, args.time_limit, args.episode_ends)
    require(not data.question or data.about.get("no_rewards"), data.question)
    *lines, closing = said.getvalue().splitlines()
    if "obs_names" not in data.about and [part["key"] for part in data.obs_parts] != ["obs"]:
        keys = {part["key"].removeprefix("obs/"): part["size"] for part in data.obs_parts}
        data.about["obs_names"] = [name for key, size in keys.items() for name in numbered(key, size)]
    if "action_table" in data.about:
        joining.part_actions(data)

    if args.action_type != "auto":
        data.discrete = args.action_type == "discrete"
    elif not stated and integers and data.action.shape[1] == 1 and data.action.min() >= 0:
        lines.append(
            "The actions are whole numbers: taking them as discrete (--action-type continuous overrules this)."
        )
        data.discrete = True
    elif not stated and integers:
        lines.append(
            "The actions are whole numbers, taken as continuous. If they are choices, add --action-type discrete."
        )
    return data, [*lines, closing]


def step_limit(env_id: str) -> int | None:
    """The registered limit. The environment is not made, so its simulator need not be installed."""
    try:
        spec = find_spec(env_id)
        return (gym.spec(spec) if isinstance(spec, str) else spec).max_episode_steps
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"cannot find {env_id}: {error} Check --env-id, or give --time-limit instead.") from error


def gathered(words: Sequence[str]) -> list[str]:
    """The words with `--obs a --obs b` as `--obs a b`, where the parser would keep only the last."""
    lists = [flag(field.name) for field in fields(Options) if field.default == ()]
    columns = [flag(name) for name in ("reward", "terminated", "truncated", "done", "time", "success", "sheet", "keep")]
    groups: list[list[str]] = [[]]
    current = groups[0]
    for word in words:
        if not word.startswith("--"):
            current.append(word)
            continue
        name, *value = word.split("=", 1)
        earlier = next((group for group in groups[1:] if group[0] == name.replace("_", "-")), None)
        require(not (earlier and earlier[0] in columns), f"{name} is given twice; name one.")
        if name.replace("_", "-") not in (*lists, *columns):
            groups.append(current := [word])
        elif earlier:
            (current := earlier).extend(value)
        else:
            groups.append(current := [name.replace("_", "-"), *value])
        if value:  # What follows --obs=a is no longer its value.
            current = groups[0]
    return [word for group in groups for word in group]


def main(words: Sequence[str]) -> None:
    typed = parse_args(Command, __doc__, gathered(words))
    remedy = "name them before the flags, as in: plainrl convert logs.csv data.npz"
    require(len(typed.source) > 1, f"a SOURCE and OUT, the .npz file to write, are required; {remedy}")
    first, *others, out = typed.source
    convert(Args(**vars(typed) | {"source": first, "out": Path(out), "more_sources": tuple(others)}))
