"""Convert a log or another library's dataset to the NPZ file that the offline scripts train on.

    plainrl convert logs.csv robot.npz --obs 'pos_*' 'vel_*' --action 'target_*' --reward score
    plainrl convert bag robot.npz --obs /odom --action /cmd_vel --rate 10 --reward none
    plainrl convert monday/ tuesday/ demos.npz --reward-from success

It reads tables (CSV, TSV, JSON lines, xlsx, Parquet), arrays (NPZ, HDF5, Zarr, MATLAB), ROS bags, and the data of
LeRobot, Minari, D4RL, RLlib, Isaac Lab, robomimic, Tianshou, d3rlpy, imitation, DPPO and OGBench. Start without
flags: if something is unclear, the error names the flag to add.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from plainrl.data import checks, episode_filter, joining, rewards
from plainrl.data.archive import Arrays
from plainrl.data.cameras import feature_scales
from plainrl.data.dataset import KEYS, Dataset, drop_rows, episode_returns, summary
from plainrl.data.formats.folders import refuse_recording
from plainrl.data.names import numbered
from plainrl.data.npz import is_checked, write_npz
from plainrl.data.options import Options
from plainrl.data.sources import read_sources
from plainrl.data.transitions import constant_reward, make_transitions
from plainrl.envs.making import find_spec
from plainrl.errors import UsageError, check_range, flag, require, say, warn
from plainrl.files import check_output
from plainrl.flags import parse_args

LIKE_A_COST = re.compile(r"(?i)^(?!.*(neg|minus|reward)).*(cost|loss|error|(\b|_)err(\b|_))")
LAG = {"rewards_lag": np.array(True), "actions_lag": np.array(True)}


@dataclass
class Args(Options):
    # A file, a folder of recordings, a LeRobot folder, or a Minari id or folder.
    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    out: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]  # The .npz file to write.
    overwrite: bool = False  # Replace OUT if it exists.
    cost: str | None = None  # A column to minimise, in place of --reward.
    # Take every episode's end as the task's own end (terminal), or as a mere stop (cut).
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"
    # Whether actions are choices or amounts. By default, one column of integers is a choice.
    action_type: Literal["auto", "discrete", "continuous"] = "auto"
    obs_after_step: bool = False  # Each row's observation was recorded after that row's action.
    next_state_as_target: bool = False  # Replace an action that copies the state with the next state.
    cut_at_jumps: bool = False  # End an episode wherever most observations jump at once.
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
    args = replace(args, time_limit=args.time_limit or limit, reward=args.cost or args.reward)
    function = rewards.load_function(args.reward_from) if args.reward_from not in (None, "success") else None
    if args.image_encoder:
        from plainrl.data.cameras.encoder import load_network

        load_network.cache_clear()  # An earlier call's may have changed since.

    built = []
    for name, arrays, parts in read_sources(sources, args, args.out):
        built.append((name, build_source(name, arrays, parts, args)))
    joining.share_categories([each for _, each in built], args.exact_labels)
    data = built[0][1]
    if len(built) > 1:
        for name, each in built:
            say(f"{name}: {len(each.obs):,} transitions")
        feature_scales.require_one_encoder(built)
        data = joining.join_sources(built, args.trust_rows)
    if data.discrete and len(odd := np.argwhere(data.action % 1 != 0)):
        raise UsageError(f"action {data.action[tuple(odd[0])]:g} is no whole number; use --action-type continuous.")

    if function:
        rewards.reward_function(data, function, str(args.reward_from), args.trust_rows)
    elif args.makes_rewards:
        rewards.reward_success(data)
    if args.makes_rewards:
        del data.about["no_rewards"]
        data.about.pop("ends_assumed", None)  # No time limit may undo the new terminals.
        if data.returns is not None:
            data.returns = episode_returns(data)
    if constant_reward(data):
        require(args.trust_rows or len(data.obs) < checks.FEWEST_ROWS, f"{constant_reward(data)} {checks.TRUST}")
        warn(constant_reward(data))
    if args.keep is not None:
        episode_filter.keep_episodes(data, args.keep)
    feature_scales.set_scales(data)
    if data.discrete and data.action.shape[1] > 1:
        joining.join_actions(data)
    say(summary(data))
    mean = data.reward.sum(dtype=float) / max(1, (data.terminated | data.truncated).sum())
    if data.returns is not None and abs(mean - data.returns.mean()) > 0.05:
        say(f"That return includes the dropped rows. Without them, as training will see it, it is {mean:,.1f}.")
    if data.about.get("no_rewards"):
        say("The file says that it has no rewards, so the scripts will imitate its actions.")
    return data


def check_args(args: Args, sources: Sequence[str]) -> None:
    check_range(args, "(0, inf)", "time_limit", "max_gap", "num_envs", "rate", "infinity")
    require(not (args.rate and args.every), "give --rate or --every, not both.")
    if LIKE_A_COST.search(args.reward or "") and not args.trust_rows:
        remedy = f"If lower is better, write --cost {args.reward}. If higher is better, add --trust-rows."
        raise UsageError(f"--reward {args.reward} would be maximised, but its name suggests a cost. {remedy}")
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
    given = [flag(name) for name in ("reward", "cost", "reward_from", "rewards_file") if getattr(args, name)]
    given += ["--success"] if args.success and "success" not in (args.reward_from, args.keep) else []
    require(len(given) <= 1, f"{' and '.join(given)} each say where the rewards come from; give one of them.")
    for name in ("terminated", "truncated", "done", "episode", "time", "sort", "max_gap") if args.one_step else ():
        require(not getattr(args, name), f"--one-step makes every row an episode; leave out {flag(name)}.")
    require(not args.one_step or args.episode_ends != "cut", "--one-step makes every row a terminal; drop one flag.")


def build_source(name: str, arrays: Arrays, parts: list[dict[str, Any]] | None, args: Args) -> Dataset:
    """One source's transitions, fixed where the fix is certain, and refused where they look wrong."""
    integers = next(arrays[name] for name in KEYS["action"] if name in arrays).dtype.kind in "biu"
    apply_flags(arrays, args)
    trusted = args.trust_rows or is_checked(Path(name))
    data = make_transitions(dict(arrays), parts, args.time_limit, args.episode_ends)
    if not trusted and checks.has_dummy_rows(data) and checks.shift_ratio(data) < checks.SHIFTED:
        say("Each episode starts with a dummy action: taking each step's action and reward from the next row.")
        data = make_transitions(arrays | LAG, parts, args.time_limit, args.episode_ends)
    if args.next_state_as_target:
        copied = checks.copied_columns(data)
        require(copied, f"no action of {name} is a copy of an observation; leave out --next-state-as-target.")
        data.action[:, list(copied)] = data.next_obs[:, list(copied.values())]
    if args.cut_at_jumps:
        require(not data.terminated.all(), "--cut-at-jumps needs episodes of several steps; leave it out.")
        drop_rows(data, checks.jumps_among(data, np.flatnonzero(~data.terminated)))
    if not trusted:
        for rows, what in islice(checks.false_steps(data), 1):
            say(f"Leaving out {len(rows):,} rows that {what} (--trust-rows keeps them).")
            drop_rows(data, rows)
        for doubt in checks.doubts(data):
            raise UsageError(f"in {name}, {doubt} {checks.TRUST}")
    if is_checked(Path(name)):
        data.question = ""
    require(not data.question or data.about.get("no_rewards"), data.question)
    if "obs_names" not in data.about and [part["key"] for part in data.obs_parts] != ["obs"]:
        keys = {part["key"].removeprefix("obs/"): part["size"] for part in data.obs_parts}
        data.about["obs_names"] = [name for key, size in keys.items() for name in numbered(key, size)]
    if "action_table" in data.about:
        joining.part_actions(data)

    if args.action_type != "auto":
        data.discrete = args.action_type == "discrete"
    elif integers and "discrete_action" not in arrays:
        data.discrete = data.action.shape[1] == 1 and data.action.min() >= 0 and data.action.max() < 10_000
        kind = "discrete" if data.discrete else "continuous"
        say(f"The actions are whole numbers: taking them as {kind} (--action-type overrules this).")
    arrays.clear()  # Its reader still holds them.
    return data


def apply_flags(arrays: Arrays, args: Args) -> None:
    """Change a reader's arrays as the flags say."""
    rows = len(next(arrays[name] for name in KEYS["action"] if name in arrays))
    if args.one_step:
        for name in (name for role in rewards.FLAG_ROLES for name in KEYS[role]):
            arrays.pop(name, None)
        arrays |= {"terminations": np.ones(rows), "truncations": np.zeros(rows)}
    if "episode_terminals" in arrays and "episode_starts" in arrays:  # The first would hide the second.
        last = np.roll(arrays["episode_starts"], -1).ravel()
        arrays["episode_terminals"] = np.maximum(arrays["episode_terminals"].ravel(), last)
    for name in KEYS["truncated"] if args.time_limit else ():
        if name in arrays and not arrays[name].any():  # It would overrule the limit.
            del arrays[name]
    if args.episode or args.done or args.terminated or args.truncated:
        arrays.pop("unused", None)
    if args.num_envs:
        arrays["in_order"] = np.array(True)
    if args.obs_after_step:
        arrays |= LAG
    if args.cost:
        arrays["rewards"] = -arrays["rewards"].astype(np.float32)
    if not args.reads_rewards:
        rewards.stand_in(arrays, rows)
    marks = arrays["success"].size if "success" in arrays else rows
    require(marks == rows, f"there are {marks:,} marks of success for {rows:,} rows; save one for each row.")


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
    columns = [
        flag(name) for name in ("reward", "cost", "terminated", "truncated", "done", "time", "success", "sheet", "keep")
    ]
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
