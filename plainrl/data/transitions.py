"""Rows of named arrays, checked and made into transitions."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from plainrl.data.dataset import KEYS, NOTES, Arrays, Dataset, as_float32, episode_starts, summary
from plainrl.data.ends import Ends, find_ends, hidden_limit
from plainrl.data.turns import refuse_turns
from plainrl.envs.spaces import Part, flatten_obs
from plainrl.errors import require, say, warn


def build_dataset(
    arrays: Arrays, parts: list[Part] | None, time_limit: int | None, episode_ends: str, ask: bool = True
) -> Dataset:
    """Check arrays named as in KEYS, make transitions of them, and print what they hold. Takes them out of `arrays`.

    A reader may add `success`, `rewards_lag`, `in_order` where each environment's rows are known to lie together,
    and `stopped` for a format whose episodes end when the recording does.
    Without `ask`, doubtful data is read as it was for a stored run, which must get the same transitions again.
    """
    about, columns = read_notes(arrays), checked_columns(arrays)
    rows = len(next(iter(columns["obs"].values())))
    obs, parts = joined(columns.pop("obs"), parts, say_order=True)
    next_obs = joined(columns.pop("next_obs"), parts)[0] if "next_obs" in columns else None
    flat = {role: array.reshape(rows, -1) for role, members in columns.items() for array in members.values()}
    action, reward = flat.pop("action"), flat.pop("reward")[:, 0]
    flags = {role: array[:, 0] == 1 for role, array in flat.items()}

    assumed, overruled = bool(about.pop("ends_assumed", False)), bool(time_limit) or episode_ends != "auto"
    ends = find_ends(flags, obs, next_obs, time_limit, episode_ends)
    if next_obs is None and "in_order" not in arrays and ask:
        refuse_turns(obs, ends.end)
    question = "" if "stopped" in arrays else ends.question
    if question and not ask:
        longest = int(np.diff(episode_starts(ends.end), append=rows).max())
        ends, question, overruled = find_ends(flags, obs, next_obs, longest, episode_ends), "", True
    require(not question or about.get("no_rewards"), question)
    if assumed and time_limit and episode_ends == "auto" and ends.ordered:
        apply_limit(ends, time_limit)
    if (assumed or not ends.marks_cuts) and not overruled and ends.ordered and ends.terminated[:-1].any():
        about["ends_assumed"] = True
        question = "" if "terminated" in flags else hidden_limit(ends)
    terminated, end, starts = ends.terminated, ends.end, episode_starts(ends.end)
    returns = np.add.reduceat(reward, starts, dtype=float) if ends.ordered else None

    keep: Any = slice(None)
    if next_obs is None:  # The following row holds it, except after a cut. After a terminal it is never used.
        keep = terminated | ~end
        if "rewards_lag" in arrays:
            keep, reward, terminated = ~end, np.roll(reward, -1), np.roll(terminated, -1)
        require(keep.any(), "no row has a successor, so there are no transitions; add next_observations.")
        guessed = ("stopped" in arrays or not ends.marks_cuts) and not (overruled or terminated.any())
        check_dropped_rewards(reward, keep, guessed and ask)
        next_obs = obs[(np.arange(rows) + ~end)[keep]]
    elif assumed and (lone := flags.get("terminated", False) & ~terminated & (obs == next_obs).all(1)).any():
        keep, next_obs = ~lone, next_obs[~lone]  # As terminals they needed no successor, and have none.
        require(keep.any(), "no row has a successor, so there are no transitions; add next_observations.")
    last = end[keep] | (np.diff(np.arange(rows)[keep], append=rows + 1) > 1) & ends.ordered
    discrete = bool(np.any(arrays.get("discrete_action", False)))
    terminated = terminated[keep]
    data = Dataset(
        obs[keep], action[keep], reward[keep], next_obs, terminated, last & ~terminated, returns, parts, discrete
    )
    data.question = question
    for name, size in ("obs_names", obs.shape[1]), ("action_names", action.shape[1]):
        data.about |= {name: arrays[name].tolist()} if name in arrays and arrays[name].shape == (size,) else {}
    data.about |= about
    if "success" in arrays:  # On every row of a marked episode, so that it outlasts a last row which is dropped.
        marks = np.logical_or.reduceat(arrays["success"].ravel()[:rows], starts)
        data.success = np.repeat(marks, np.diff(starts, append=rows))[keep]
    lengths_matter = data.reward[0] != 0 and 0 < terminated.sum() < len(terminated)
    if np.ptp(data.reward) == 0 and not (lengths_matter or about.get("no_rewards")):
        remedy = "Check the reward column and the end flags; for cloning, convert with --reward none"
        warn(f"every reward is {data.reward[0]:g}, so no action is better than another. {remedy}.")
    say(summary(data, dropped=rows - len(data.obs)))
    return data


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


def apply_limit(ends: Ends, limit: int) -> None:
    """Where convert had to assume that ends are terminals, make cut-offs of those at the time limit."""
    starts = episode_starts(ends.end)
    lengths = np.diff(starts, append=len(ends.end))
    last = (starts + lengths - 1)[lengths % limit == 0]
    if count := ends.terminated[last].sum():
        say(f"The file only assumes its terminals: taking the {count:,} after {limit:,} steps as cut-offs.")
    ends.terminated[last] = False


def check_dropped_rewards(reward: np.ndarray, keep: np.ndarray, guessed: bool) -> None:
    """A reward that only last rows have must not vanish with them. `guessed` is whether their cut-offs are a guess."""
    low, high = np.quantile(reward[keep], [0.01, 0.99])
    unusual = (reward < low - (high - low)) | (reward > high + (high - low))
    rare = keep.sum() >= 20 and unusual[~keep].sum() >= max(2, unusual.sum() / 4)
    telling = np.abs(reward - np.median(reward[keep]))
    most = telling[keep].sum() < telling[~keep].sum() and telling[~keep].mean() > 4 * telling[keep].mean()
    if rare or (most and np.count_nonzero(telling[~keep]) > 1):
        problem = "the last rows of episodes have rewards unlike the others', and no successor"
        remedy = (
            "Add --episode-ends terminal if the task ends there, which keeps them, or --episode-ends cut to drop them"
        )
        require(not guessed, f"{problem}. {remedy}.")
    if rare or most:
        problem = "much reward lies on the last rows of cut-off episodes, which have no successor and are dropped"
        warn(f"{problem}. If the task ends there, add --episode-ends terminal; else log next_observations.")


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
