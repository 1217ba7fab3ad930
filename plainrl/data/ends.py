"""Where episodes end, and which of the ends are true terminals."""

from dataclasses import dataclass

import numpy as np

from plainrl.data.dataset import episode_starts
from plainrl.errors import require, say, warn

ASK = (
    "nothing says whether they ended or were only stopped. Add --episode-ends cut if all were stopped, and would have "
    "gone on; --episode-ends terminal if all came to the task's own end, by success or failure{}."
)


@dataclass
class Ends:
    terminated: np.ndarray  # The true terminals.
    end: np.ndarray  # The rows that end an episode for any reason.
    ordered: bool  # Whether the rows are in time order.
    marks_cuts: bool  # Whether the file itself tells cut-offs from terminals.
    question: str = ""  # Where it says of no end why it came, and the episodes' lengths do not show it either.


def find_ends(
    flags: dict[str, np.ndarray], obs: np.ndarray, next_obs: np.ndarray | None, limit: int | None, episode_ends: str
) -> Ends:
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
    if next_obs is not None:
        jump = find_jumps(obs, next_obs, end)
        if jump[~end[:-1]].sum() > (~end[:-1]).sum() / 2:
            say("The rows are shuffled: episode returns are left out, and no time limit can be applied.")
            if episode_ends != "auto" or unsaid:
                terminated = end & (episode_ends == "terminal")
            question = "the file marks episodes, and " + ASK.format("") if unsaid and end[:-1].any() else ""
            return Ends(terminated, end, False, marks_cuts, question)
        if cuts[:-1].sum() > 1 and not jump[cuts[:-1]].any():
            warn("each cut-off leads to the next episode's start. If there was a reset, log the observation before it.")
        end[:-1] |= jump
    starts = episode_starts(end)
    lengths = np.diff(starts, append=len(obs))
    age = np.arange(1, len(obs) + 1) - np.repeat(starts, lengths)
    at_limit = age % limit == 0 if limit and not marks_cuts else np.zeros_like(end)
    if next_obs is None:
        end |= at_limit

    # Which of the ends are terminals.
    question, longest = "", age.max()
    if episode_ends != "auto":
        terminated = end & (episode_ends == "terminal")
    elif unsaid:
        if len(starts) > 2 and (lengths[:-1] < longest).any():
            mixed = f"; or --time-limit {longest} if those of that length were stopped and the shorter ones ended"
            question = f"the episodes have {lengths.min():,} to {longest:,} steps, and "
            question += ASK.format(mixed if terminated.any() else "")
        say("Nothing marks terminals: assuming that there are no terminals (--episode-ends overrules this).")
        terminated = np.zeros_like(end)
    else:
        remedy = "--episode-ends" if marks_cuts else "--time-limit or --episode-ends"
        if not marks_cuts:
            assumed = f"ends after {limit:,} steps are cut-offs, and other" if limit else "all"
            assumed = f"{assumed} flagged ends are terminals" if terminated.any() else "there are no terminals"
            say(f"Found no marked time limits: assuming that {assumed} ({remedy} overrules this).")
        terminated = terminated & ~at_limit
        if longest > 1 and (age[terminated] == longest).sum() >= max(2, len(starts) / 10):
            warn(f"terminals come at a fixed interval of {longest:,} steps. If that is a time limit, use {remedy}.")
    end[-1] = True
    return Ends(terminated, end, True, marks_cuts, question)


def hidden_limit(ends: Ends) -> str:
    """A question, if so many terminals come at the greatest length that it is likely a time limit."""
    starts = episode_starts(ends.end)
    lengths = np.diff(starts, append=len(ends.end))
    longest, ended = lengths.max(), ends.terminated[starts + lengths - 1]
    full, nearly = (ended & (lengths == longest)).sum(), ((lengths < longest) & (lengths >= longest - 2)).sum()
    if longest == 1 or full < 3 or full <= 2 * nearly:
        return ""
    problem = f"{full:,} of the {len(starts):,} episodes are done after exactly {longest:,} steps, and none is longer"
    return (
        f"{problem}. Add --time-limit {longest} if they were stopped there, or --episode-ends terminal if they ended."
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
