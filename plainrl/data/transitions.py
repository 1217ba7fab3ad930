"""Rows of named arrays, checked and made into transitions."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from plainrl.data import checks
from plainrl.data.dataset import (
    KEYS,
    LIKE_AN_END,
    NOTES,
    Arrays,
    Dataset,
    as_float32,
    drop_rows,
    episode_starts,
    summary,
)
from plainrl.data.ends import settle_ends
from plainrl.data.names import plain
from plainrl.envs.spaces import Part, flatten_obs
from plainrl.errors import UsageError, require, say, warn
from plainrl.flags import command


def build_dataset(
    arrays: Arrays, parts: list[Part] | None, time_limit: int | None, episode_ends: str, ask: bool = True
) -> Dataset:
    """Make transitions of arrays, refuse them if they look wrong, and print what they hold.

    Only a user's own file is checked, which its reader names as `path`. The checks change nothing,
    so that a stored run gets the same transitions again without `ask`. It is convert that fixes rows.
    """
    data = make_transitions(arrays, parts, time_limit, episode_ends, ask)
    if ask and "path" in arrays:
        convert = command("convert", arrays["path"], "fixed.npz")
        repeats = not (data.complete or data.truncated[:-1].any())  # D4RL's mazes repeat terminals on purpose.
        for rows, what in checks.false_steps(data, repeats):
            raise UsageError(f"{len(rows):,} rows {what}. To leave them out, run: {convert}")
        for doubt in checks.doubts(data, guess=not data.complete):
            raise UsageError(f"{doubt} {checks.TRUST} Add the flag to this command, and use its output: {convert}")
        if data.complete and data.question:  # Earlier releases wrote such files once this was answered.
            warn(data.question)
    if data.complete:
        data.question = ""
    require(not (ask and data.question) or data.about.get("no_rewards"), data.question)
    if constant_reward(data):
        warn(constant_reward(data))
    say(summary(data))
    return data


def make_transitions(
    arrays: Arrays, parts: list[Part] | None, time_limit: int | None, episode_ends: str, ask: bool = True
) -> Dataset:
    """From arrays named as in KEYS, which are taken out of `arrays`. A reader may add:

    - `success`, `unusable` and `lost` (the steps that were not logged before it) for each row;
    - `rewards_lag` and `actions_lag`, if those are logged a row late;
    - `in_order`, where each environment's rows are known to lie together;
    - `stacked`, if the arrays had an axis for the episodes;
    - `stopped`, if episodes end when the recording does;
    - `longest_are_cut`, if a time limit is flagged as a terminal once this many episodes reach it;
    - `unused`, the names of other columns with a value per step.
    """
    about = read_notes(arrays)
    columns = checked_columns(arrays)
    complete = {"next_obs", "terminated", "truncated"} <= columns.keys()
    trusts_order = "next_obs" not in columns and "in_order" not in arrays
    obs, parts = joined(columns.pop("obs"), parts, say_order=True)
    rows = len(obs)
    next_obs = joined(columns.pop("next_obs"), parts)[0] if "next_obs" in columns else None
    flat = {role: array.reshape(rows, -1) for role, members in columns.items() for array in members.values()}
    action = flat.pop("action")
    reward = flat.pop("reward")[:, 0]
    flags = {role: array[:, 0] == 1 for role, array in flat.items()}

    assumed = bool(about.pop("ends_assumed", False))
    ends = settle_ends(flags, obs, next_obs, time_limit, episode_ends, arrays, assumed, ask)
    about |= {"ends_assumed": True} if ends.assumed else {}
    terminated = ends.terminated
    end = ends.end
    starts = episode_starts(end)
    returns = np.add.reduceat(reward, starts, dtype=float) if ends.ordered else None

    keep: Any = slice(None)
    doubts = unused_flags(arrays.get("unused", ()), flags)
    cuts = end & ~terminated
    if trusts_order and (cuts[1:] & cuts[:-1]).sum() >= max(3, cuts.sum() / 2):
        doubts.append("most cut-offs come in adjacent rows. If N environments are interleaved, add --num-envs N.")
    if "stacked" in arrays and not ends.ordered:
        doubts.append(
            "the steps of an episode are not in order. If the arrays are [steps, envs, ...], add --steps-first."
        )
    if "actions_lag" in arrays:
        require(ends.ordered, "--obs-after-step needs rows in time order, and these are shuffled; sort them.")
        action = np.roll(action, -1, axis=0)
        next_obs = None
    if next_obs is None:  # The following row holds it, except after a cut. After a terminal it is never used.
        keep = terminated | ~end
        if "rewards_lag" in arrays:
            keep = ~end
            reward = np.roll(reward, -1)
            terminated = np.roll(terminated, -1)
        elif episode_ends == "auto" and keep.any():
            doubts += lost_rewards(reward, keep)
        next_obs = obs[(np.arange(rows) + ~end)[keep]]
    elif assumed:  # Former terminals may have no successor.
        keep = ~flags.get("terminated", terminated) | terminated | (obs != next_obs).any(1)
        next_obs = next_obs[keep]
    require(len(next_obs), "no row has a successor, so there are no transitions; add next_observations.")
    dropped = np.ones(rows + 1, bool)
    dropped[:-1][keep] = False
    last = (end | dropped[1:] & ends.ordered)[keep]
    discrete = bool(np.any(arrays.get("discrete_action", False)))
    terminated = terminated[keep]
    data = Dataset(
        obs[keep], action[keep], reward[keep], next_obs, terminated, last & ~terminated, returns, parts, discrete
    )
    data.question = ends.question
    data.doubts = doubts
    data.complete = complete
    data.trusts_order = trusts_order
    data.dropped = rows - len(data.obs)
    for name, size in ("obs_names", obs.shape[1]), ("action_names", action.shape[1]):
        data.about |= {name: arrays[name].tolist()} if name in arrays and arrays[name].shape == (size,) else {}
    data.about |= about
    if "success" in arrays:  # On every row of a marked episode, so that it outlasts a last row which is dropped.
        marks = np.logical_or.reduceat(arrays["success"].ravel()[:rows], starts)
        data.success = np.repeat(marks, np.diff(starts, append=rows))[keep]
    if "unusable" in arrays:
        drop_rows(data, arrays["unusable"][:rows][keep])
    return data


def constant_reward(data: Dataset) -> str:
    """The problem, if neither the rewards nor the episodes' lengths tell good actions from bad."""
    lengths_matter = data.reward[0] != 0 and 0 < data.terminated.sum() < len(data.obs)
    if np.ptp(data.reward) or lengths_matter or data.about.get("no_rewards"):
        return ""
    remedy = "Check the reward and the end flags or, to imitate the logged actions, convert with --reward none"
    return f"every reward is {data.reward[0]:g}, so no action is better than another. {remedy}."


def unused_flags(names: Collection[str], flags: Arrays) -> list[str]:
    suspects = [name for name in names if LIKE_AN_END.search(plain(name))]
    absent = [role for role in ("truncated", "terminated") if role not in flags]
    if not (suspects and absent):
        return []
    remedy = (
        f"If it is one, name it with --terminated, --truncated, --done or --episode. If not, add --{absent[0]} none"
    )
    return [f"{suspects[0]} looks like an end flag or an episode's id, but is not used. {remedy}."]


def checked_columns(arrays: Arrays) -> dict[str, Arrays]:
    """As float32, by role; the members of a Dict observation share one."""
    columns: dict[str, Arrays] = {}
    for role, names in KEYS.items():
        if name := next((name for name in names for key in arrays if key.split("/")[0] == name), None):
            columns[role] = {key: as_float32(key, arrays.pop(key)) for key in list(arrays) if key.split("/")[0] == name}
    first_key, rows = next((key, len(np.atleast_1d(array))) for key, array in columns["obs"].items())
    require(rows, f"{first_key} has 0 rows; record some steps first.")
    for role, key, array in [(kind, *item) for kind, members in columns.items() for item in members.items()]:
        problem = f"{key} has shape {array.shape} and {first_key} {rows} rows"
        require(array.shape[:1] == (rows,) and array.size > 0, f"{problem}; give each array one row per step.")
        require("obs" in role or "/" not in key, f"{key} is part of a group; save one array instead.")
        if role not in ("obs", "next_obs", "action"):
            require(array.size == rows, f"{key} has shape {array.shape}; give it one number per row.")
            odd = (array != 0) & (array != 1) & (role != "reward")
            require(not odd.any(), f"{key} is neither 0 nor 1 in row {odd.argmax()}; save it as true or false.")
    blank = blank_rows([array for members in columns.values() for array in members.values()])
    if blank > 1 and any(array[:-blank].any() for array in columns["obs"].values()):
        warn(f"the last {blank:,} of the {rows:,} rows hold only zeros, as if never written, and are left out.")
        return {role: {key: array[:-blank] for key, array in each.items()} for role, each in columns.items()}
    return columns


def blank_rows(arrays: list[np.ndarray]) -> int:
    """How many of the last rows are zero in every array, as in a file that was made larger than its recording."""
    if any(array[-1].any() for array in arrays):
        return 0
    return int(np.any([array.reshape(len(array), -1).any(1) for array in arrays], axis=0)[::-1].argmax())


def joined(arrays: Arrays, parts: list[Part] | None, say_order: bool = False) -> tuple[np.ndarray, list[Part]]:
    """An observation's members as flat rows, and their parts, which by default are the members in order."""
    members = {re.sub("^[^/]*", "obs", key): array for key, array in arrays.items()}
    own = [{"key": key, "size": members[key][0].size, "one_hot_start": None} for key in sorted(members)]
    parts = parts or own
    flat_already = [(part["key"], part["size"]) for part in own] == [("obs", sum(part["size"] for part in parts))]
    if flat_already and len(parts) > 1 and say_order:
        warn(f"assuming that the flat observations are in the order {', '.join(part['key'] for part in parts)}.")
    return flatten_obs(members, own if flat_already else parts, len(members[min(members)])), parts


def lost_rewards(reward: np.ndarray, keep: np.ndarray) -> list[str]:
    """A reward that only last rows have must not vanish with them."""
    low, high = np.quantile(reward[keep], [0.01, 0.99])
    unusual = (reward < low - (high - low)) | (reward > high + (high - low))
    rare = keep.sum() >= 20 and unusual[~keep].sum() >= max(2, unusual.sum() / 4)
    telling = np.abs(reward - np.median(reward[keep]))
    most = telling[keep].sum() < telling[~keep].sum() and telling[~keep].mean() > 4 * telling[keep].mean()
    if not (rare or (most and np.count_nonzero(telling[~keep]) > 1)):
        return []
    return [
        "the last rows of episodes have unusual rewards, which would be dropped for lack of a next observation. Add "
        "--episode-ends terminal if the task ends there, which keeps them, or --episode-ends cut to drop them."
    ]


def read_notes(arrays: Arrays) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
        notes = {key: value for key, value in json.loads(str(arrays["plainrl"])).items() if key in NOTES}
        if all(isinstance(label, str) for labels in notes.get("categories", {}).values() for label in labels):
            return notes
    return {}


def late_rewards(names: Collection[str]) -> Arrays:
    """A note for build_dataset, if a file with these arrays logs each step's outcome one row late."""
    if "discrete_action" not in names or "episode_terminals" not in names or "version" in names:
        return {}
    say("This looks like d3rlpy 1.0 or older: taking each step's reward and terminal from the next row.")
    return {"rewards_lag": np.array(True)}
