"""Which of some named arrays play which role: chosen by flags, else found by their usual names."""

import math
import re

from plainrl.data.dataset import KEYS
from plainrl.data.interleaving import env_column
from plainrl.data.lazy_arrays import Shelf, chosen
from plainrl.data.names import bare_name, check_count, plain
from plainrl.data.options import HOLE_FLAGS, SEEING, WAYS_ON, Options
from plainrl.data.tables.columns import USUAL, VECTORS, Roles, patterns, shorten
from plainrl.errors import flag, require, say

FLAGS: tuple[str, ...] = (
    *VECTORS,
    "reward",
    "terminated",
    "truncated",
    "done",
    "episode",
    "num_envs",
    "steps_first",
    "image_encoder",
)
FLAGS += ("steps_last", *HOLE_FLAGS)
NAMES = {role: USUAL[role] for role in (*KEYS, "success")} | {"end": (*USUAL["end"], *KEYS["end"])}
NAMES |= {"action": (*USUAL["action"], "acts"), "reward": (*USUAL["reward"], "rews"), "episode": ()}
NAMES |= {"lengths": ("lengths", "episode_lengths", "ep_lengths", "ep_lens", "episode_len", "seq_lens")}
NAMES["success"] += ("infos_success", "infos_is_success")
NOTES = ("discrete_action", "obs_names", "action_names", "plainrl")


def find_roles(source: object, shelf: Shelf, options: Options) -> Roles:
    """The roles that can be filled, images and text included."""
    names, roles = sorted(shelf), {}
    for role in NAMES:
        if (given := patterns(role, options)) not in ((), ("none",)):
            for pattern in given:
                problem = f"no array of {source} matches {flag(role)} {pattern}"
                require(chosen(pattern, names), f"{problem}; choose from: {shorten(names, 30)}.")
            roles[role] = list(dict.fromkeys(name for pattern in given for name in chosen(pattern, names)))
    for role, usual in NAMES.items():
        if patterns(role, options):
            continue
        if role == "end" and patterns("done", options):  # Then `dones` is not to come in by another door.
            usual = USUAL["end"]
        if role == "next_obs" and "obs" in roles and options.obs:
            roles |= partners(roles["obs"], names)
            continue
        free = [name for name in names if not any(name in taken for taken in roles.values())]
        called = {name: name.split("/")[0] if role in VECTORS else name for name in free}
        for word in usual:
            roots = {root for root in called.values() if bare_name(root) == word}
            roots = {word} if word in roots else roots
            require(len(roots) < 2, f"{source} has one name twice, as {shorten(sorted(roots))}; rename one.")
            if roots:
                roles[role] = [name for name in free if called[name] in roots]
                break
    free = [name for name in names if not any(name in taken for taken in roles.values())]
    if "action" in roles and (env := env_column(free)) and not (options.num_envs or options.one_step):
        roles |= {"env": [env]} if shelf[env].shape in (rows := shelf[roles["action"][0]].shape[:1], (*rows, 1)) else {}
    return roles


def partners(obs: list[str], names: list[str]) -> Roles:
    """next_x for each chosen x, if all have one."""
    found = []
    for name in obs:
        root, *rest = name.split("/")
        later = (*USUAL["next_obs"],) if bare_name(root) in USUAL["obs"] else ()
        wanted = [plain("/".join([own, *rest])) for own in (f"next_{root}", f"{root}_next", *later)]
        found += [other for word in wanted for other in names if plain(other) == word][:1]
    return {"next_obs": found} if len(found) == len(obs) else {}


def choose_arrays(source: object, shelf: Shelf, options: Options) -> tuple[Roles, int, dict[str, str]]:
    """The roles; how many axes count steps, which is 2 for [episodes, T, ...]; and the observations left out."""
    roles, listed = find_roles(source, shelf, options), shorten(sorted(shelf), 30) or "no arrays"
    remedy = "name its arrays with --obs, --action, --reward and --done"
    require({"obs", "action"} <= roles.keys(), f"{source} holds {listed}, which is no known layout; {remedy}.")
    problem = f"{source} has no rewards; choose with --reward or --cost from: {listed}"
    require("reward" in roles or not options.reads_rewards, f"{problem}. If it has none, {WAYS_ON}.")
    problem = f"{source} does not mark success; choose with --success from: {listed}"
    require("success" in roles or not options.reads_success, f"{problem}. If all succeeded, add --success all.")
    for role, names in roles.items():
        require(len(names) == 1 or role in (*VECTORS, "episode"), f"{flag(role)} matches {shorten(names)}; name one.")

    leading = 2 if options.steps_first or by_episode(shelf, roles) else 1
    if leading == 1:
        roles.pop("lengths", None)
    else:
        roles.pop("env", None)
        remedy = "leave out --num-envs, and add --steps-first if the first axis counts steps"
        require((options.num_envs or 1) == 1, f"{source} has an axis for its environments already; {remedy}.")
    asked = [chosen(word, sorted(shelf)) for word in options.obs + options.next_obs if not re.search(r"[*?]", word)]
    asked += [[name] for name, item in shelf.items() if options.image_encoder and item.is_camera(leading)]
    members = [name for name in roles["obs"] if len(roles["obs"]) > 1 and [name] not in asked]
    left_out = {name: why for name in members if (why := shelf[name].flaw(leading))}
    if len(roles.get("next_obs", ())) > 1:  # They follow the observations, whatever their group is called.
        kept = {name.partition("/")[2] for name in roles["obs"] if name not in left_out}
        later = [name for name in roles["next_obs"] if name.partition("/")[2] not in kept and [name] not in asked]
        left_out |= {name: why for name in later if (why := shelf[name].flaw(leading))}
    roles = {role: [name for name in names if name not in left_out] for role, names in roles.items()}
    require(roles["obs"], f"{source} observes only images or text; choose with --obs from: {listed}. {SEEING}")
    for name in (name for role in VECTORS for name in roles.get(role, ())):
        if not (options.image_encoder and shelf[name].flaw(leading)):
            check_count(math.prod(shelf[name].shape[leading:]), f"a row of {name} in {source}")
    shared = [name for name in roles["action"] if name in roles["obs"]]
    require(not shared, f"--obs and --action both match {shorten(shared)}; narrow the patterns.")
    return roles, leading, left_out


def by_episode(shelf: Shelf, roles: Roles) -> bool:
    """Whether the arrays are [episodes, T, ...]: even what is one number for each step has two such axes."""
    obs = min((shelf[name].shape for name in roles["obs"] if shelf[name].dtype.kind in "biuf"), key=len, default=())
    action = shelf[roles["action"][0]]
    if len(action.shape) < 2 or len(obs) < 2 or action.shape[1] < 2:
        return False
    single = [shelf[roles[role][0]].shape for role in ("reward", "terminated", "truncated", "done") if role in roles]
    if single:
        return any(shape[:2] == action.shape[:2] for shape in single) and (len(obs) > 2 or obs[1] > action.shape[1])
    return len(obs) > 2 and obs[1] - action.shape[1] in (0, 1) and (len(action.shape) > 2 or action.dtype.kind in "iu")


def announce(shelf: Shelf, roles: Roles, leading: int, left_out: dict[str, str], options: Options) -> list[str]:
    """Print what is read, and return the unused arrays that have a number per step."""
    say("Arrays: " + "; ".join(f"{role} = {shorten(roles[role])}" for role in (*NAMES, "env") if role in roles))
    if left_out:
        say(f"Leaving out: {shorten([f'{name} ({why})' for name, why in sorted(left_out.items())], 30)}")
    obs, action = (shelf[roles[role][0]].shape for role in ("obs", "action"))
    if leading == 1 and not options.trust_rows:
        problem = f"the actions have shape {action}, so each row would be one step"
        stacked = min(len(obs), len(action)) > 2 and obs[1] - action[1] in (0, 1) and action[1] > 1
        remedy = "If they are episodes, give the rewards and flags the shape [episodes, steps] too"
        require(not stacked, f"{problem}. {remedy}. If they are steps, add --trust-rows.")
        sideways = len(obs) == len(action) == 2 and action[1] > max(20, action[0]) and obs[1] - action[1] in (0, 1)
        require(not sideways, f"{problem}. If each column is a step, add --steps-last; if not, --trust-rows.")
    used = {name for names in roles.values() for name in names} | {*NOTES, *left_out, "version"}
    unused, steps = [name for name in sorted(shelf) if name not in used], shelf[roles["action"][0]].shape[:leading]
    like = [name for name in unused if shelf[name].shape[:1] == steps[:1] and "/" not in name]
    if unused:
        say(f"Not used: {shorten(unused)}")
    return [name for name in like if math.prod(shelf[name].shape) == math.prod(steps)]
