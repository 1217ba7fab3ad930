"""Rows of named arrays, checked and made into transitions."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from plainrl.data.dataset import KEYS, NOTES, Arrays, Dataset, as_float32, episode_starts, summary
from plainrl.data.ends import find_ends
from plainrl.envs.spaces import Part, flatten_obs
from plainrl.errors import require, say, warn


def build_dataset(arrays: Arrays, parts: list[Part] | None, time_limit: int | None, episode_ends: str) -> Dataset:
    """Check arrays named as in KEYS, make transitions of them, and print what they hold. Empties `arrays`."""
    columns: dict[str, Arrays] = {}  # By role; the members of a Dict observation share one.
    for role, names in KEYS.items():
        name = next((name for name in names for key in arrays if key.split("/")[0] == name), None)
        if name:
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
        rows, columns = rows - blank, {r: {key: a[:-blank] for key, a in each.items()} for r, each in columns.items()}

    def join(role: str) -> np.ndarray:
        nonlocal parts
        members = {re.sub("^[^/]*", "obs", key): array for key, array in columns.pop(role).items()}
        own = [{"key": key, "size": members[key][0].size, "one_hot_start": None} for key in sorted(members)]
        parts = parts or own
        flat_already = [(part["key"], part["size"]) for part in own] == [("obs", sum(part["size"] for part in parts))]
        if flat_already and len(parts) > 1 and role == "obs":
            warn(f"assuming that the flat observations are in the order {', '.join(part['key'] for part in parts)}.")
        return flatten_obs(members, own if flat_already else parts, rows)

    obs, next_obs = join("obs"), join("next_obs") if "next_obs" in columns else None
    flat = {role: array.reshape(rows, -1) for role, members in columns.items() for array in members.values()}
    action, reward = flat.pop("action"), flat.pop("reward")[:, 0]
    flags = {role: array[:, 0] == 1 for role, array in flat.items()}
    terminated, end, ordered = find_ends(flags, obs, next_obs, time_limit, episode_ends)
    returns = np.add.reduceat(reward, episode_starts(end), dtype=float) if ordered else None

    if next_obs is None:  # The following row holds it, except after a cut. After a terminal it is never used.
        keep = np.flatnonzero(terminated | ~end)
        if "rewards_lag" in arrays:
            keep, reward, terminated = np.flatnonzero(~end), np.roll(reward, -1), np.roll(terminated, -1)
        require(len(keep), "no row has a successor, so there are no transitions; add next_observations.")
        telling = np.abs(reward - np.median(reward[keep]))
        if telling[keep].sum() < 0.5 * telling.sum():
            problem = "most reward lies on the last rows of cut-off episodes, which have no successor and are dropped"
            warn(f"{problem}. If the task ends there, add --episode-ends terminal; else log next_observations.")
        next_obs = obs[np.where(end[keep], keep, keep + 1)]
        obs, action, reward, terminated = obs[keep], action[keep], reward[keep], terminated[keep]
        end = end[keep] | (np.diff(keep, append=rows + 1) > 1)
    discrete = bool(np.any(arrays.get("discrete_action", False)))
    data = Dataset(obs, action, reward, next_obs, terminated, end & ~terminated, returns, parts or [], discrete)
    if "state_mean" in arrays or "state_std" in arrays:
        given = [arrays.get(key, np.empty(0)).ravel() for key in ("state_mean", "state_std")]
        valid = all(len(values) in (1, obs.shape[1]) for values in given) and (given[1] >= 0).all()
        require(valid, f"state_mean and state_std (0 or more) each need {obs.shape[1]} values; mend or remove both.")
        data.statistics = np.stack([np.broadcast_to(values, obs.shape[1]) for values in given])
    for name, size in ("obs_names", obs.shape[1]), ("action_names", action.shape[1]):
        data.about |= {name: arrays[name].tolist()} if name in arrays and arrays[name].shape == (size,) else {}
    with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
        data.about |= {key: value for key, value in json.loads(str(arrays["plainrl"])).items() if key in NOTES}
    lengths_matter = reward[0] != 0 and 0 < terminated.sum() < len(terminated)
    if np.ptp(reward) == 0 and not (lengths_matter or data.about.get("no_rewards")):
        remedy = "Check the reward column and the end flags; for cloning, convert with --reward none"
        warn(f"every reward is {reward[0]:g}, so no action is better than another. {remedy}.")
    say(summary(data, dropped=rows - len(obs)))
    return data


def blank_rows(arrays: Sequence[np.ndarray]) -> int:
    """How many of the last rows are zero in every array, as in a file that was made larger than its recording."""
    if any(array[-1].any() for array in arrays):
        return 0
    return int(np.any([array.reshape(len(array), -1).any(1) for array in arrays], axis=0)[::-1].argmax())


def late_rewards(names: Collection[str]) -> Arrays:
    """A note for build_dataset, if a file with these arrays logs each step's outcome one row late."""
    if "discrete_action" not in names or "episode_terminals" not in names or "version" in names:
        return {}
    say("This looks like d3rlpy 1.0 or older: taking each step's reward and terminal from the next row.")
    return {"rewards_lag": np.array(True)}
