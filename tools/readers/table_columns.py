"""Which of a table's columns play which role: chosen by flags, else found by their usual names."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..common import KEYS, flag, require
from .names import by_number, matching, plain
from .options import Options

Roles = dict[str, list[str]]

NUMBERINGS = ("_id", "", "_index", "_idx", "_number", "_num", "_no")
COUNTERS = ("step", "timestep", "transition_number", "frame_index", "frame")
MORE_NAMES = {
    "reward": ("next_reward",),
    "terminated": ("termination", "is_terminated", "is_terminal"),
    "truncated": ("truncation", "is_truncated", "timeout"),
    "done": ("is_done", "next_done"),
    "end": ("is_last", "episode_end"),
    "start": ("is_first", "episode_start"),
    "episode": tuple(
        stem + numbering
        for stem in ("episode", "ep", "trajectory", "traj", "rollout", "trial", "demo")
        for numbering in NUMBERINGS
    ),
    "time": ("time", "timestamp", "time_s", "time_sec", "time_ms", "time_ns", "stamp", "datetime", "t", *COUNTERS),
}
USUAL = {role: KEYS.get(role, ()) + MORE_NAMES.get(role, ()) for role in (*KEYS, "episode", "time")}
USUAL["end"] = tuple(name for name in USUAL["end"] if name not in USUAL["done"])  # A column plays one role.
VECTORS = ("obs", "action", "next_obs")
REQUIRED = ("obs", "action", "reward")
ABOUT_A_VECTOR = re.compile(r"_(log_?)?(p|probs?|probabilit(y|ies)|masks?|names?|labels?)$|_next(_|\d|$)")


def patterns(role: str, options: Options) -> tuple[str, ...]:
    given = getattr(options, role, None) or ()
    return (given,) if isinstance(given, str) else given


def candidates(role: str, names: Sequence[str], options: Options) -> list[list[str]]:
    """The groups of columns that could play a role, one for each of its usual names; or the one that its flag gives."""
    if given := patterns(role, options):
        chosen = [] if given == ("none",) else [name for pattern in given for name in matching(pattern, names)]
        return [list(dict.fromkeys(chosen))] if chosen else []
    simple = {name: plain(name) for name in names}
    groups = []
    for usual in USUAL[role]:
        stem = usual.replace("_", "_?")
        member = re.compile(rf"{stem}([_\d].*)?" if role in VECTORS else stem)
        group = [name for name in simple if member.fullmatch(simple[name])]
        if role in ("obs", "action"):
            group = [name for name in group if not ABOUT_A_VECTOR.search(simple[name])]
        if group:
            groups.append(by_number(group))
    return groups


def likeness(cells: Sequence[str], options: Options) -> tuple[int, int, int]:
    """How much a row looks like the header: the required roles that it names, all such roles, and its filled cells."""
    words = [cell for cell in cells if cell and not re.fullmatch(r"[-+.,;\d\s]+", cell)] if not options.obs else cells
    found = {role for role in USUAL if words and candidates(role, words, options)}
    return len(found & set(REQUIRED)), len(found), len(words)


def choose_columns(path: Path, names: Sequence[str], options: Options) -> Roles:
    listed = f"its columns are: {shorten([name for name in names if name], 30)}"
    flagged = [role for role in USUAL if patterns(role, options) not in ((), ("none",))]
    roles: Roles = {}
    for role in flagged:
        for pattern in patterns(role, options):
            problem = f"no column of {path} matches {flag(role)} {pattern}"
            require(matching(pattern, names), f"{problem}; check the pattern, as {listed}.")
        roles[role] = candidates(role, names, options)[0]
    free = [name for name in names if not any(name in chosen for chosen in roles.values())]
    for role in (role for role in USUAL if role not in flagged):
        groups = candidates(role, free, options)
        if groups and role in ("episode", "time"):  # Several of these may well stand side by side.
            groups = [groups[0][:1]]
        rivals = [name for group in groups for name in group]
        whole_and_parts = len(rivals) > 1 and any(plain(name) in USUAL[role] for name in rivals)
        remedy = f"choose with {flag(role)}" if hasattr(options, role) else "remove all but one"
        problem = f"in {path}, {shorten(rivals)} could each be the {role} column"
        require(len(groups) <= 1 and not whole_and_parts, f"{problem}; {remedy}.")
        if rivals:
            roles[role] = rivals
    for role in REQUIRED:
        require(role in roles, f"{path} has no {role} column; choose with {flag(role)}, as {listed}.")
    check_roles(path, names, roles)

    if "next_obs" in roles:  # Pair next_x with x, whatever their order in the file.
        partners = {re.sub("next_?|_next", "", plain(name), count=1): name for name in roles["next_obs"]}
        if len(partners) == len(roles["next_obs"]) and partners.keys() == {plain(name) for name in roles["obs"]}:
            roles["next_obs"] = [partners[plain(name)] for name in roles["obs"]]
    return {role: roles[role] for role in USUAL if role in roles}


def check_roles(path: Path, names: Sequence[str], roles: Roles) -> None:
    for role, chosen in roles.items():
        several = len(chosen) > 1 and role not in (*VECTORS, "episode")
        require(not several, f"{flag(role)} matches {shorten(chosen)} in {path}; name one column.")
        for name in chosen:
            require(names.count(name) == 1, f"{path} has several columns named {name}; rename all but one.")
    for role in "action", "next_obs":
        shared = [name for name in roles.get(role, []) if name in roles["obs"]]
        require(not shared, f"--obs and {flag(role)} both match {shorten(shared)}; narrow the patterns.")


def shorten(names: Sequence[str], most: int = 12) -> str:
    shown = [name if len(name) <= 40 else f"{name[:40]}..." for name in names]
    if len(shown) > most:
        shown[most - 1 : -1] = [f"({len(shown) - most} more)"]
    return ", ".join(shown)
