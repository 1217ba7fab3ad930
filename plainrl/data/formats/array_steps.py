"""Named arrays as rows of steps: one flat log, [episodes, T, ...], or a file, folder or group for each episode."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from plainrl.data.archive import Arrays
from plainrl.data.cameras.frames import Cameras
from plainrl.data.copies import copies
from plainrl.data.dataset import KEYS, as_float32
from plainrl.data.ends import END_ROLES
from plainrl.data.episode_indices import marked_starts
from plainrl.data.formats.array_roles import NOTES, announce, by_episode, choose_arrays, find_roles
from plainrl.data.holes import fill_holes
from plainrl.data.interleaving import by_turn, gathering
from plainrl.data.lazy_arrays import Item, Shelf
from plainrl.data.names import bare_name, check_text, numbered
from plainrl.data.options import Options
from plainrl.data.tables.columns import USUAL, VECTORS, Roles
from plainrl.data.transitions import late_rewards
from plainrl.errors import UsageError, require, say, warn

Steps = dict[tuple[str, str], np.ndarray]  # By role and name, [rows, width]; ("first", "") flags an episode's start.


def read(recordings: Iterable[tuple[Path, Shelf]], options: Options) -> Arrays:
    """Join recordings end to end."""
    pieces: list[Steps] = []
    paths, notes, padding, cameras = [], {}, 0, Cameras(options)
    for path, shelf in recordings:
        if options.steps_last:
            shelf = {name: item.transposed() for name, item in shelf.items()}
        shelf, own = with_starts(path, shelf, options)
        roles, leading, left_out = choose_arrays(path, shelf, own)
        if not pieces:
            unused = announce(shelf, roles, leading, left_out, options)
            notes = read_notes(shelf) | {"unused": np.array(unused, str)}
            notes |= {"stacked": np.array(True)} if leading == 2 else {}
        shelf = cameras.encoded(path, shelf, roles["obs"] + roles.get("next_obs", []), leading)
        steps, unwritten = read_steps(path, shelf, roles, leading, options)
        paths.append(path)
        pieces.append(steps)
        padding += unwritten
        refuse_differences(paths[0], pieces[0], path, steps)
    if padding:
        warn(f"{padding:,} rows at the ends hold only zeros or padding, as if never written, and are left out.")
    if len(pieces) > 1:
        keys = [key for key in pieces[0] if key[0] in ("obs", "action")]
        twice = set(copies(paths, [np.hstack([piece[key] for key in keys]) for piece in pieces]))
        pieces = [piece for index, piece in enumerate(pieces) if index not in twice]
    steps = {key: join([piece.pop(key) for piece in pieces], 0) for key in list(pieces[0])}
    start = steps.pop(("first", ""))[:, 0]
    arrays = {"unusable": steps.pop(("unusable", ""))[:, 0]}
    notes |= cameras.notes((name, values.shape[1]) for (role, name), values in steps.items() if role == "obs")

    for role in dict.fromkeys(role for role, _ in steps):
        members = {name: steps.pop((own, name)) for own, name in list(steps) if own == role}
        if role in ("obs", "action") and (len(members) > 1 or bare_name(next(iter(members))) not in USUAL[role]):
            names = [own for name, values in members.items() for own in numbered(name, values.shape[1])]
            arrays[f"{role}_names"] = np.array(names)
        as_stored = role == "action" and all(values.dtype.kind in "biu" for values in members.values())  # May be ids.
        values = join([values if as_stored else as_float32(name, values) for name, values in members.items()], 1)
        arrays[KEYS[role][0] if role in KEYS else role] = values
    if start[1:].any():
        arrays["episode_starts"] = start | (arrays.get("episode_starts", start).ravel() == 1)
    return notes | arrays


def with_starts(path: Path, shelf: Shelf, options: Options) -> tuple[Shelf, Options]:
    """With a flag on each first row in place of any indices or lengths, and the options without those."""
    roles = find_roles(path, shelf, options)
    flat = {"obs", "action"} <= roles.keys() and not (options.steps_first or by_episode(shelf, roles))
    if not flat or options.one_step or options.episode == ("none",):
        return shelf, options
    taken = {name for role in VECTORS for name in roles.get(role, ())}
    headers = {name: (item.shape, item.dtype) for name, item in shelf.items() if name not in taken}
    rows = (shelf[roles["action"][0]].shape or (0,))[0]
    starts, marks = marked_starts(path, headers, lambda name: shelf[name].load(), rows, roles.get("episode", ()))
    if starts is None:
        return shelf, options
    shelf = {name: item for name, item in shelf.items() if name not in marks} | {"episode_starts": Item.of(starts)}
    for name in (name for role in (*END_ROLES, "success") for name in roles.get(role, ()) if name not in marks):
        if math.prod(shelf[name].shape) == starts.sum() < rows:  # A flag for the whole episode stands on its last row.
            shelf[name] = Item.of(shelf[name].load().ravel()[starts.cumsum() - 1] * np.roll(starts, -1))
    return shelf, replace(options, episode=tuple(name for name in roles.get("episode", ()) if name not in marks))


def join(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def read_notes(shelf: Shelf) -> Arrays:
    notes = {bare_name(name): item for name, item in shelf.items() if bare_name(name) in NOTES}
    for name, item in notes.items():
        check_text(name, item.shape, item.dtype.itemsize)
    arrays = {name: item.load() for name, item in notes.items() if item.dtype.kind != "O" or item.dtype.metadata}
    return arrays | late_rewards(shelf)


def refuse_differences(first_path: Path, first: Steps, path: Path, steps: Steps) -> None:
    one, other = ({f"{key[1]} ({values.shape[1]} wide)" for key, values in each.items()} for each in (first, steps))
    if first.keys() != steps.keys() or one != other:
        own, theirs = (", ".join(sorted(names)) or "nothing" for names in (other - one, one - other))
        raise UsageError(f"{path} has {own} where {first_path} has {theirs}; save them all alike.")


def read_steps(path: Path, shelf: Shelf, roles: Roles, leading: int, options: Options) -> tuple[Steps, int]:
    """One recording's steps, and how many rows of padding were left out."""
    lengths = shelf[roles.pop("lengths")[0]].load() if "lengths" in roles else None
    grid, by_whole = load_grid(path, shelf, roles, leading, options)
    episodes, steps = grid["action", roles["action"][0]].shape[:2]
    if "env" in roles or (options.num_envs or 1) > 1:
        gather(path, grid, roles, options)
    ended = np.zeros((episodes, steps), dtype=bool)
    for (role, _), values in grid.items():
        ended |= values[:, :, 0] == 1 if role in END_ROLES else False
    if lengths is None:
        blanks = {key: shelf[key[1]].blank for key in grid if key[0] in VECTORS}
        lit = {key: grid[key] != blank for key, blank in blanks.items() if blank is not None}
        lengths = written(grid | lit, ended, leading == 2)
    else:
        sound = lengths.shape == (episodes,) and ((lengths >= 0) & (lengths <= steps)).all()
        require(sound, f"the lengths in {path} do not fit {episodes:,} episodes of up to {steps:,} steps; fix them.")
    valid, row = np.arange(steps) < lengths[:, None], np.arange(steps)[None, :, None]
    require(valid.any(), f"{path} holds no steps; record some, or remove it.")
    for (role, name), values in by_whole.items():  # A flag for the whole episode stands on its last row.
        grid[role, name] = values.reshape(-1, 1, 1) * (row == lengths[:, None, None] - 1)

    start = np.broadcast_to(row[..., 0] == 0, valid.shape).copy()
    marks = [key for key in grid if key[0] in ("episode", "env")]
    for key in marks:
        ids = grid.pop(key)
        start[:, 1:] |= (ids[:, 1:] != ids[:, :-1]).any(axis=2)
        returns = leading == 1 and (start & valid).sum() > len(np.unique(ids[valid], axis=0))
        if returns and len(marks) == 1 and key[0] == "episode":
            remedy = "save each episode's rows together or, if environments are interleaved, add --num-envs"
            raise UsageError(f"{key[1]} in {path} returns to an earlier episode; {remedy}.")
    inner = ((np.roll(ended, 1, axis=1) | start) & valid)[:, 1:].any()
    for name in roles["obs"]:
        if (obs := grid["obs", name]).shape[1] > steps:
            grid["obs", name] = obs[:, :-1]
            if "next_obs" not in roles and not inner:  # After a reset, the following row is no successor.
                grid["next_obs", f"a final {name}"] = obs[:, 1:]
    grid["first", ""] = start[..., None]
    found = {key: values.reshape(valid.size, -1) if valid.all() else values[valid] for key, values in grid.items()}

    def place(name: str, row: int | np.integer, column: int = 0) -> str:
        episode, step = np.argwhere(valid)[row]
        within = f" of episode {episode}" if leading == 2 else ""
        return f"{name} in {path}, in row {step}{within},"

    numbers = {}
    for (role, name), values in found.items():
        if role in (*VECTORS, "reward"):
            numbers[name] = values
        elif not np.isin(values, (0, 1)).all():
            raise UsageError(f"{place(name, np.isin(values, (0, 1)).argmin())} is neither 0 nor 1; fix that value.")
    first = (start | np.roll(ended, 1, axis=1))[valid]
    found["unusable", ""] = fill_holes(numbers, first, place, options)[:, None]
    return found, int((~valid).sum())


def gather(path: Path, grid: Steps, roles: Roles, options: Options) -> None:
    """Put each environment's rows together."""
    rows = grid["action", roles["action"][0]].shape[1]
    key = "env", roles.get("env", [""])[0]
    env = grid[key][0, :, 0] if key in grid else by_turn(rows, options.num_envs or 1, path)
    grid[key], order = env[None, :, None], gathering(env)
    if (np.diff(order) < 0).any():
        problem = f"the environments of {path} are interleaved, and it has one more observation than steps"
        require({values.shape[1] for values in grid.values()} == {rows}, f"{problem}; save it as [steps, envs, ...].")
        grid |= {key: values[:, order] for key, values in grid.items()}


def load_grid(path: Path, shelf: Shelf, roles: Roles, leading: int, options: Options) -> tuple[Steps, Steps]:
    """The arrays as [episodes, T, width], and the flags that have one value for each episode."""

    def load(role: str, name: str) -> np.ndarray:
        values = shelf[name].load()
        problem = f"{name} in {path} holds {values.dtype} values"
        require(
            values.dtype.kind in "biuf" or role in ("episode", "env"), f"{problem}; save it as an array of numbers."
        )
        return (
            values[None]
            if leading == 1
            else values.swapaxes(0, 1)
            if options.steps_first and values.ndim > 1
            else values
        )

    loaded = {(role, name): load(role, name) for role, names in roles.items() for name in names}
    action, grid, by_whole = roles["action"][0], {}, {}
    shape = loaded["action", action].shape[:2]
    require(len(shape) == 2 and all(shape), f"{action} in {path} has no rows; record some steps first.")
    extra = {values.shape[1:2] for (role, _), values in loaded.items() if role == "obs"} == {(shape[1] + 1,)}
    for (role, name), values in loaded.items():
        fits = values.shape[:2] == (shape[0], shape[1] + (extra and role == "obs")) and values.size
        if role in (*END_ROLES, "success") and values.size == shape[0] and not fits:
            by_whole[role, name] = values
            continue
        problem = f"{name} in {path} has shape {shelf[name].shape} and {action} {shelf[action].shape}"
        remedy = "give each array one row per step, and all observations one more or none"
        if leading == 2 and values.shape[:2] == (shape[0] + 1, shape[1]) and not options.steps_first:
            remedy = "if the first axis counts steps, add --steps-first"
        require(fits, f"{problem}; {remedy}.")
        grid[role, name] = values.reshape(*values.shape[:2], -1)
        single = grid[role, name].shape[2] == 1 or role in (*VECTORS, "episode")
        require(single, f"{name} in {path} has shape {shelf[name].shape}; give it one number per step.")
    if leading == 2:
        say(f"Taking the arrays as {shape[0]:,} episodes of up to {shape[1]:,} steps.")
    return grid, by_whole


def written(grid: Steps, ended: np.ndarray, padded: bool) -> np.ndarray:
    """Each episode's length, without closing rows of zeros or NaN, or those that repeat its end flag as padding."""
    steps, blank = ended.shape[1], np.ones_like(ended)
    for (role, _), values in grid.items():
        if role in ("obs", "action", "reward", "next_obs"):
            values = values[:, -steps:]  # With T + 1 observations, a step's own is the one that it leads to.
            blank &= ((values == 0) | (padded & np.isnan(values))).all(axis=2)
    observed = any(values.any() for (role, _), values in grid.items() if role == "obs")
    spare = np.logical_and.accumulate(blank[:, ::-1], axis=1).sum(axis=1) * observed
    on_last = ended[np.arange(len(ended)), steps - spare - 1]
    real = ~on_last & (ended[:, -1] | ((spare == 1) & (not padded)))  # Zeros may be a step, if it is flagged or alone.
    lengths = steps - np.where(real | ((spare == 1) & ended[:, -1] & (not padded)), 0, spare)
    if padded:
        stuck = np.logical_and.accumulate(ended[:, ::-1], axis=1).sum(axis=1)
        lengths = np.minimum(lengths, np.where((stuck > 1) & (stuck == ended.sum(axis=1)), steps - stuck + 1, steps))
    return lengths


def is_one_episode(path: Path, shelf: Shelf, options: Options) -> bool:
    """Whether a file is one of a set of recordings, and not a dataset by itself."""
    roles = find_roles(path, shelf, options)
    if not {"obs", "action"} <= roles.keys() or by_episode(shelf, roles) or shelf.keys() & {*NOTES}:
        return False
    flags = [shelf[roles[role][0]].load().ravel() == 1 for role in END_ROLES if role in roles]
    return not any((flag[:-1] & ~flag[1:]).any() for flag in flags)
