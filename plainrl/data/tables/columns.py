"""Which of a table's columns play which role: chosen by flags, else found by their usual names."""

import re
from collections.abc import Sequence
from pathlib import Path

from plainrl.data.dataset import KEYS
from plainrl.data.interleaving import env_column
from plainrl.data.names import bare_name, by_number, matching, plain
from plainrl.data.options import WAYS_ON, Options
from plainrl.errors import flag, require, say

Roles = dict[str, list[str]]

NUMBERINGS = ("_id", "", "_index", "_idx", "_number", "_num", "_no")
COUNTERS = ("step", "timestep", "transition_number", "frame_index", "frame")
MORE_NAMES = {
    "reward": ("next_reward",),
    "next_obs": ("new_obs",),
    "terminated": ("termination", "is_terminated", "is_terminal"),
    "truncated": ("truncation", "is_truncated", "timeout"),
    "done": ("is_done", "next_done"),
    "end": ("is_last", "episode_end"),
    "start": ("is_first", "episode_start"),
    "episode": tuple(
        stem + numbering
        for stem in ("episode", "ep", "eps", "trajectory", "traj", "rollout", "trial", "demo")
        for numbering in NUMBERINGS
    ),
    "time": ("time", "timestamp", "time_s", "time_sec", "time_ms", "time_ns", "stamp", "datetime", "t", *COUNTERS),
    "success": ("success", "is_success", "next_success", "successful", "succeeded", "info_success", "info_is_success"),
}
USUAL = {role: tuple(dict.fromkeys(KEYS.get(role, ()) + MORE_NAMES.get(role, ()))) for role in KEYS | MORE_NAMES}
USUAL["end"] = tuple(name for name in USUAL["end"] if name not in USUAL["done"])  # A column plays one role.
VECTORS = ("obs", "action", "next_obs")
REQUIRED = ("obs", "action", "reward")
ABOUT_A_VECTOR = re.compile(r"_(log_?)?(p|probs?|probabilit(y|ies)|masks?|names?|labels?)$|_next(_|\d|$)")
BESIDE_A_VECTOR = re.compile(
    r"_((log_?)?(probs?|probabilit(y|ies))|logp|logits?|masks?|dist_inputs|(time_?)?stamps?|date_?time)(_|\d|$)"
    r"|_(time|ts|date)(_[mnu]?s|_sec)?$|^state_(in|out)_\d|^act(ions?)?_(entropy|values?|std|noise)(_\d+)?$"
)


def patterns(role: str, options: Options) -> tuple[str, ...]:
    if (role == "reward" and not options.reads_rewards) or (role == "success" and not options.reads_success):
        return ("none",)
    if options.one_step and role not in (*VECTORS, "reward", "success"):
        return ("none",)
    given = getattr(options, role, None) or ()
    return (given,) if isinstance(given, str) else given


def candidates(role: str, names: Sequence[str], options: Options) -> list[list[str]]:
    """The groups of columns that could play a role, one for each of its usual names; or the one that its flag gives."""
    if given := patterns(role, options):
        chosen = [] if given == ("none",) else [name for pattern in given for name in matching(pattern, names)]
        return [list(dict.fromkeys(chosen))] if chosen else []
    simple, bare = {name: plain(name) for name in names}, {name: bare_name(name) for name in names}
    groups = []
    for usual in USUAL[role]:
        stem = usual.replace("_", "_?")
        member = re.compile(rf"{stem}([_\d].*)?" if role in VECTORS else stem)
        spellings = simple if role in VECTORS else bare
        group = [name for name in simple if member.fullmatch(simple[name]) or member.fullmatch(spellings[name])]
        if role in VECTORS:
            group = [name for name in group if not BESIDE_A_VECTOR.search(bare[name])]
        if role in ("obs", "action"):
            group = [name for name in group if not ABOUT_A_VECTOR.search(simple[name])]
        if group and by_number(group) not in groups:
            groups.append(by_number(group))
    return groups


def likeness(cells: Sequence[str], options: Options) -> tuple[int, int, int]:
    """How much a row looks like the header: the required roles that it names, all such roles, and its filled cells."""
    if options.joins_signals:  # Any names will do.
        named = sum(bool(re.match(r"\W*[^\W\d]", cell)) for cell in cells)
        return len(REQUIRED) * (named > 1), 0, named
    words = [cell for cell in cells if cell and not re.fullmatch(r"[-+.,;\d\s]+", cell)] if not options.obs else cells
    found = {role for role in USUAL if words and candidates(role, words, options)}
    found |= {"obs"} if categorical_columns(cells, options) else set()
    found |= {"reward"} if found & {"obs", "action"} and not options.reads_rewards else set()
    return len(found & set(REQUIRED)), len(found), len(words)


def categorical_columns(names: Sequence[str], options: Options) -> list[str]:
    return list(dict.fromkeys(name for pattern in options.categorical for name in matching(pattern, names)))


def without_next(name: str) -> str:
    return re.sub("next_?|_next", "", plain(name), count=1)


def choose_columns(path: Path, names: Sequence[str], options: Options) -> Roles:
    if options.joins_signals:  # The roles are chosen over all the files.
        return {"obs": [name for name in names if name]}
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
    for pattern in options.categorical:
        require(matching(pattern, names), f"no column of {path} matches --categorical {pattern}; {listed}.")
    for name in categorical_columns(names, options):
        role = next((role for role in roles if name in roles[role]), "obs")
        require(role in ("obs", "next_obs"), f"--categorical matches {name}, the {role} column; narrow the pattern.")
        roles[role] = list(dict.fromkeys([*roles.get(role, []), name]))
    for role in "obs", "action":
        require(role in roles, f"{path} has no {role} column; choose with {flag(role)}, as {listed}.")
    problem = f"{path} has no reward column; choose with --reward or --cost, as {listed}"
    require("reward" in roles or not options.reads_rewards, f"{problem}. If it has no rewards, {WAYS_ON}.")
    problem = f"{path} has no success column; choose with --success, as {listed}"
    require("success" in roles or not options.reads_success, f"{problem}. If all succeeded, add --success all.")
    check_roles(path, names, roles)

    if "next_obs" in roles:  # Pair next_x with x, whatever their order in the file.
        partners = {without_next(name): name for name in roles["next_obs"]}
        if len(partners) == len(roles["next_obs"]) and partners.keys() == {plain(name) for name in roles["obs"]}:
            roles["next_obs"] = [partners[plain(name)] for name in roles["obs"]]
    env = env_column([name for name in names if not any(name in chosen for chosen in roles.values())])
    roles |= {"env": [env]} if env and not (options.num_envs or options.one_step) else {}
    return {role: roles[role] for role in (*USUAL, "env") if role in roles}


def check_roles(path: Path, names: Sequence[str], roles: Roles) -> None:
    for role, chosen in roles.items():
        several = len(chosen) > 1 and role not in (*VECTORS, "episode")
        require(not several, f"{flag(role)} matches {shorten(chosen)} in {path}; name one column.")
        for name in chosen:
            require(names.count(name) == 1, f"{path} has several columns named {name}; rename all but one.")
    for role in "action", "next_obs":
        shared = [name for name in roles.get(role, []) if name in roles["obs"]]
        require(not shared, f"--obs and {flag(role)} both match {shorten(shared)}; narrow the patterns.")


def announce(roles: Roles, names: Sequence[str]) -> list[str]:
    """Print the columns of each role, and the others, which are returned."""
    say("Columns: " + "; ".join(f"{role} = {shorten(own)}" for role, own in roles.items()))
    used = {name for own in roles.values() for name in own}
    unused = [name for name in names if name and name not in used]
    if unused:
        say(f"Not used: {shorten(unused)}")
    return unused


def shorten(names: Sequence[str], most: int = 12) -> str:
    shown = [name if len(name) <= 40 else f"{name[:40]}..." for name in names]
    if len(shown) > most:
        shown[most - 1 : -1] = [f"({len(shown) - most} more)"]
    return ", ".join(shown)
