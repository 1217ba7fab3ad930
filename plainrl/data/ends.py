"""Where episodes end, and which of the ends are true terminals. Readers only supply the flags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plainrl.data.dataset import Arrays, episode_starts
from plainrl.errors import require, say, warn

END_ROLES = ("terminated", "truncated", "done", "end")
ASK = (
    "nothing says whether they ended or were only stopped. Add --episode-ends cut if all were stopped and "
    "would have gone on, or --episode-ends terminal if all reached the task's own end by success or failure."
)


@dataclass
class Ends:
    terminated: np.ndarray  # The true terminals.
    end: np.ndarray  # The rows that end an episode for any reason.
    ordered: bool  # Whether the rows are in time order.
    marks_cuts: bool  # Whether the file itself tells cut-offs from terminals.
    age: np.ndarray  # Each row's step within its episode, from 1.
    question: str = ""  # Where it says of no end why it came, and the episodes' lengths do not show it either.
    assumed: bool = False  # Whether flagged ends were taken for terminals with no time limit known.


def settle_ends(
    flags: Arrays,
    obs: np.ndarray,
    next_obs: np.ndarray | None,
    limit: int | None,
    episode_ends: str,
    hints: Arrays,
    assumed: bool,
    ask: bool,
) -> Ends:
    """`hints` are the reader's. `assumed` is whether an earlier conversion only assumed its terminals."""
    lost = hints["lost"][: len(obs)] if "lost" in hints else 0
    ends = find_ends(flags, obs, next_obs, limit, episode_ends, lost)
    longest = int(ends.age.max())
    if "stopped" in hints:
        ends.question = ""
    if ends.question and not ask:  # As a stored run read it.
        return find_ends(flags, obs, next_obs, longest, episode_ends)
    if episode_ends != "auto" or not ends.ordered:
        return ends
    reach_longest = (ends.age == longest).sum()
    if not limit and longest > 1 and reach_longest >= hints.get("longest_are_cut", np.inf):
        limit = longest
        assumed = True
    if limit and assumed:
        cut_at(ends, limit)
    ends.assumed = (assumed or not ends.marks_cuts) and not limit and bool(ends.terminated[:-1].any())
    cuts = ends.end & ~ends.terminated
    if ends.assumed or not (cuts[:-1].any() or np.any(flags.get("truncated", False))):
        ends.question = ends.question or hidden_limit(ends)
    return ends


def find_ends(
    flags: Arrays, obs: np.ndarray, next_obs: np.ndarray | None, limit: int | None, episode_ends: str, lost: Any = 0
) -> Ends:
    """`lost` is how many steps were not logged before each row."""
    if episode_ends == "auto":
        refuse_contradictions(flags)
    terminated, end = read_flags(flags, len(obs))
    cuts = end & ~terminated
    cuts[-1] &= bool({"truncated", "end"} & set(flags))  # Every log stops somewhere.
    marks_cuts = bool({"terminated", "truncated"} <= set(flags) or cuts.any())
    unsaid = not (marks_cuts or limit or {"done", "terminated", "bootstrap"} & set(flags)) and episode_ends == "auto"
    if episode_ends == "cut" and marks_cuts and terminated.any():
        warn(f"--episode-ends cut removes {terminated.sum():,} terminals, which the file tells from its cut-offs.")

    # Ends that no flag marks: a jump between one row's next observation and the following row, or else the time limit.
    ordered = True
    if next_obs is not None:
        jump = find_jumps(obs, next_obs, end)
        within = jump[~end[:-1]]
        ordered = within.sum() <= len(within) / 2
        end[:-1] |= jump & ordered
    starts = episode_starts(end)
    age = np.cumsum(np.ones(len(obs), int) + lost)
    age -= np.repeat(age[starts] - 1, np.diff(starts, append=len(obs)))
    if not ordered:
        say("The rows are shuffled: episode returns are left out, and no time limit can be applied.")
        if episode_ends != "auto" or unsaid:
            terminated = end & (episode_ends == "terminal")
        question = f"the file marks episodes, and {ASK}" if unsaid and end[:-1].any() else ""
        return Ends(terminated, end, False, marks_cuts, age, question)
    at_limit = age % limit == 0 if limit and not marks_cuts else np.zeros_like(end)
    if next_obs is None:
        end |= at_limit

    # Which of the ends are terminals.
    question = ""
    if episode_ends != "auto":
        terminated = end & (episode_ends == "terminal")
    elif unsaid:
        lengths = age[starts - 1]  # The last episode's comes first, and may be unfinished.
        if len(starts) > 2 and lengths[1:].min() < age.max():
            question = f"the episodes have {lengths.min():,} to {age.max():,} steps, and {ASK}"
        if question and terminated.any():
            question += f" If only the longest were stopped, add --time-limit {age.max()}."
        say("Nothing marks terminals: assuming that there are no terminals (--episode-ends overrules this).")
        terminated = np.zeros_like(end)
    elif not marks_cuts:
        assumed = f"ends after {limit:,} steps are cut-offs, and other" if limit else "all"
        assumed = f"{assumed} flagged ends are terminals" if terminated.any() else "there are no terminals"
        say(f"Found no marked time limits: assuming that {assumed} (--time-limit or --episode-ends overrules this).")
        terminated = terminated & ~at_limit
    end[-1] = True
    return Ends(terminated, end, True, marks_cuts, age, question)


def cut_at(ends: Ends, limit: int) -> None:
    """Make cut-offs of the terminals that come at a time limit."""
    false = ends.terminated & (ends.age % limit == 0)
    if false.any():
        say(f"Taking the {false.sum():,} terminals after {limit:,} steps as cut-offs.")
    ends.terminated = ends.terminated & ~false


def hidden_limit(ends: Ends) -> str:
    """A question, if so many terminals come at the greatest length that it is likely a time limit."""
    lengths = ends.age[ends.end]
    longest = lengths.max()
    full = (ends.age[ends.terminated] == longest).sum()
    nearly = ((lengths < longest) & (lengths >= longest - 2)).sum()
    if longest == 1 or full < 3 or full <= 2 * nearly:
        return ""
    answer = "Convert with" if ends.marks_cuts else "Add"
    return (
        f"{full:,} of the {len(lengths):,} episodes are flagged as ended after exactly {longest:,} steps, and none is "
        f"longer. {answer} --time-limit {longest} if they were stopped there, or --episode-ends terminal if they ended."
    )


def read_flags(flags: dict[str, np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a file presents as terminals, and those that it presents as ending an episode for any reason."""
    never = np.zeros(rows, dtype=bool)
    done, truncated = flags.get("done", never), flags.get("truncated", never)
    end = truncated | flags.get("end", done | np.roll(flags.get("start", never), -1))
    if "terminated" in flags:
        return flags["terminated"], end | flags["terminated"]
    terminated = end & ~truncated
    if "bootstrap" in flags:
        terminated = ~flags["bootstrap"]
    elif "done" in flags:
        terminated = done & end  # d3rlpy 1.x also sets `terminals` one row early.
    if truncated.any() and terminated[truncated].all():
        say("Every time-out is also flagged done: assuming that those are cut-offs (--episode-ends overrules this).")
        terminated = terminated & ~truncated
    return terminated, end | terminated


def refuse_contradictions(flags: dict[str, np.ndarray]) -> None:
    """Only what no convention explains: libraries differ on whether a time limit is also done, or has a mask of 0."""
    terminated, done, masks = (flags.get(role) for role in ("terminated", "done", "bootstrap"))
    cut, odd = flags.get("truncated", np.False_), {}
    if terminated is not None and done is not None:
        odd["terminations and terminals (or dones)"] = (terminated & ~done) | (
            done & ~terminated & ~cut & ("truncated" in flags)
        )
    if terminated is not None and masks is not None:
        odd["terminations and masks"] = (terminated == masks) & ~cut
    elif done is not None and masks is not None and masks.all():
        odd["terminals (or dones) and masks, which is 1 throughout,"] = done & ~cut
    for names, rows in odd.items():
        remedy = "remove the wrong array, or say what the ends are with --episode-ends"
        require(not rows.any(), f"{names} contradict each other in row {rows.argmax()}; {remedy}.")


def find_jumps(obs: np.ndarray, next_obs: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Where a row's next observation is not the following row's observation, on each column's own scale."""
    some = obs[:: 1 + len(obs) // 10_000]
    size, spread = np.abs(some).max(0), some.std(0, dtype=float)
    tight = np.minimum(1e-6 * size, 0.5)
    loose = np.clip(np.where(spread > tight, 0.05 * spread, 0.01 * size), tight, 0.5)
    gaps = (
        np.abs(obs[1:][row : row + 20_000] - next_obs[:-1][row : row + 20_000]) for row in range(0, len(obs), 20_000)
    )
    differs, jumps = np.concatenate([[(gap > tight).any(1), (gap > loose).any(1)] for gap in gaps], axis=1)
    if (differs & ~jumps & ~end[:-1]).sum() <= len(obs) / 10:
        return differs
    say("The next observations are rounded differently: only a twentieth of a column's deviation counts as a jump.")
    return jumps
