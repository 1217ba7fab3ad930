"""Whether transitions make sense, whatever file they came from.

The models are fitted on a sample of the rows and columns, so a long log costs no more.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from plainrl.data.dataset import Dataset, episode_starts

TRUST = "To keep the rows as they are, add --trust-rows."
SAMPLE = 10_000
MOST_COLUMNS = 48
FEWEST_ROWS = 100  # A shorter log shows nothing for sure.
MOST_ENVS = 512
SHIFTED = 0.6  # A shift_ratio below this.
JUMP = 10  # A jump is this many times the usual error of a linear model.


def doubts(data: Dataset, guess: bool = True) -> Iterator[str]:
    """What looks wrong, with the flags of plainrl convert that fix it.

    Without `guess`, only what is wrong for certain.
    """
    for action, obs in copied_columns(data).items():
        yield (
            f"action column {action} is a copy of observation column {obs}, so a policy would "
            "learn to stand still. Choose the commanded values with --action or, if none were "
            "logged, add --next-state-as-target."
        )
    if not guess:
        return
    yield from data.doubts
    rows = sample(data)
    if len(rows) < FEWEST_ROWS / 2:
        return
    count = data.trusts_order and interleaved_count(data)
    if count or (data.trusts_order and is_unrelated(data, rows)):
        hint = f" (N may be {count})" if count else ""
        yield (
            "a row's observation does not follow from the row before it. If N environments are "
            f"interleaved, add --num-envs N{hint}. If the arrays are [steps, envs, ...], add "
            "--steps-first. If the rows are shuffled, add --sort or log the next observations. "
            "If each row is a separate decision, add --one-step."
        )
    if shift_ratio(data) < (1.25 if has_dummy_rows(data) else SHIFTED):
        yield (
            "the actions seem to belong to the step before their row. If each observation was "
            "recorded after its row's action, add --obs-after-step. If the newest row comes first, "
            "add --time COLUMN --sort, or reverse the rows."
        )
    jumps = jumps_among(data, rows)
    if len(jumps) >= 5:
        yield (
            f"most observations jump at once, as at a reset, in {len(jumps):,} of the "
            f"{len(rows):,} transitions that were checked (first in number {jumps[0]:,}). If a "
            "column marks the episodes, name it with --episode or --done. If none does, add "
            "--cut-at-jumps."
        )


def false_steps(data: Dataset, repeats: bool = True) -> Iterator[tuple[np.ndarray, str]]:
    """Rows beside the episodes' ends that are certainly no steps, with what they are."""
    if data.returns is None or len(sample(data)) < FEWEST_ROWS:
        return
    terminals = np.flatnonzero(data.terminated[:-1])
    repeated = terminals[data.terminated[terminals + 1]]
    first = repeated[~data.terminated[repeated - 1]]
    if repeats and len(first) > (len(terminals) - len(repeated)) / 2 and goes_on(data, first):
        yield repeated + 1, "repeat the terminal flag of the row before them"
        return
    ends = episode_starts(data.terminated | data.truncated)[1:] - 1
    unpaid = ends[data.reward[ends + 1] == 0]
    if len(unpaid) > len(ends) / 2 and goes_on(data, unpaid) and mostly_jump(data, unpaid + 1):
        yield unpaid + 1, "are a vector environment's reset steps"
    cuts = np.flatnonzero(data.truncated[:-1])
    if goes_on(data, cuts) and mostly_jump(data, cuts):
        yield (
            np.flatnonzero(data.truncated),
            "end an episode, but have the observation after the reset as their next one",
        )


def sample(data: Dataset) -> np.ndarray:
    """Some rows that have a successor, in order."""
    count = min(len(data.obs), SAMPLE)
    rows = np.sort(np.random.default_rng(0).choice(len(data.obs), count, replace=False))
    return rows[~data.terminated[rows]]


def some(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows of evenly spaced columns."""
    return table[rows, :: 1 + table.shape[1] // MOST_COLUMNS].astype(float)


def errors(targets: np.ndarray, *inputs: np.ndarray, fit: Any = slice(None)) -> np.ndarray:
    """What a linear model of the inputs leaves unexplained. It is fitted on the rows `fit`."""
    design = np.hstack(inputs)
    design -= design[fit].mean(0)
    targets = targets - targets[fit].mean(0)
    return targets - design @ np.linalg.lstsq(design[fit], targets[fit])[0]


def copied_columns(data: Dataset) -> dict[int, int]:
    """For each action that equals a slowly moving observation, that observation."""
    rows = sample(data)[::10]
    if len(rows) < FEWEST_ROWS / 10:
        return {}
    obs = data.obs[rows].astype(float)
    slow = np.abs(data.next_obs[rows] - obs).mean(0) < obs.std(0) / 2
    columns = {obs[:, at].tobytes(): int(at) for at in np.flatnonzero(slow)}
    actions = [action.tobytes() for action in data.action[rows].T.astype(float)]
    equal = {at: columns[action] for at, action in enumerate(actions) if action in columns}
    # A gripper's target may differ from its state in only a few rows.
    return {a: o for a, o in equal.items() if np.array_equal(data.action[:, a], data.obs[:, o])}


def is_unrelated(data: Dataset, rows: np.ndarray) -> bool:
    """Whether a long log's rows say next to nothing about any column of their successors."""
    later = some(data.next_obs, rows)
    left = errors(later, some(data.obs, rows), some(data.action, rows)).var(0)
    return len(rows) >= 1000 and left.any() and (left >= 0.85 * later.var(0)).all()


def interleaved_count(data: Dataset) -> int:
    """The lag at which most columns are far nearer than in the following row, or 0."""
    most = min(MOST_ENVS, len(data.obs) // 4)
    rows = np.random.default_rng(0).integers(len(data.obs) - 2 * most, size=300)
    obs = some(data.obs, rows)

    def change(lag: int) -> np.ndarray:
        return np.abs(some(data.obs, rows + lag) - obs).mean(0)

    first = change(1)
    if not (first > 0.2 * obs.std(0)).any():  # Each row goes on from the last.
        return 0
    for lag in range(2, most + 1):
        own = change(lag)
        nearer = (own > 0) & (own < first / 2)
        if nearer.sum() > 0.6 * np.count_nonzero(first):
            # A cycle comes back too, but it is no further away after two rounds.
            drift = np.median(change(2 * lag)[nearer] / own[nearer])
            dip = np.median(change(lag - 1)[nearer] / own[nearer])
            return lag if drift > 1.25 and dip > 2 else 0
    return 0


def shift_ratio(data: Dataset) -> float:
    """How much of an action the step before leaves unexplained, over what its own step leaves.

    It is about 1 or more in a sound log. Regressing the change on the next row's action instead
    would blame every feedback controller, since its next action gives the next observation away.
    """
    rows = sample(data)
    rows = rows[(rows > 0) & ~(data.terminated | data.truncated)[rows - 1]]
    obs = some(data.obs, rows)
    action = some(data.action, rows)
    too_few = len(rows) < FEWEST_ROWS + 4 * obs.shape[1]
    if data.returns is None or too_few or not action.var(0).any():
        return np.inf
    floor = 1e-3 * action.var(0)
    before = errors(action, obs, some(data.obs, rows - 1)).var(0) + floor
    after = errors(action, obs, some(data.next_obs, rows)).var(0) + floor
    return np.median(before[floor > 0] / after[floor > 0])


def has_dummy_rows(data: Dataset) -> bool:
    """Whether every episode starts with a zero action and reward, and only then acts."""
    starts = episode_starts(data.terminated | data.truncated)
    blank = not (data.action[starts].any() or data.reward[starts].any())
    return len(starts) > 2 and blank and data.action[starts[:-1] + 1].any(1).mean() > 0.9


def jump_sizes(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """For each row, by how many usual errors most of its smooth columns miss their prediction."""
    usual = sample(data)
    both = np.append(usual, rows)
    obs = some(data.obs, both)
    action = some(data.action, both)
    fit = slice(len(usual))
    change = (some(data.next_obs, both) - obs) / (obs[fit].std(0) + 1e-30)
    rough = np.abs(errors(change[fit], obs[fit], action[fit])).sum(1)
    calm = np.flatnonzero(rough <= np.quantile(rough, 0.8))  # The jumps must not bend the model.
    error = np.abs(errors(change, obs, action, fit=calm))
    scale = np.quantile(error[fit], 0.9, axis=0)
    smooth = (scale < 0.2) & ((change[fit] != 0).mean(0) > 0.5)
    if not smooth.any():
        return np.zeros(len(rows))
    sizes = error[len(usual) :, smooth] / (scale[smooth] + 0.02)
    return np.quantile(sizes, 0.5, axis=1, method="lower")


def jumps_among(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """The rows that jump while their neighbours do not. Otherwise it is only fast motion."""
    around = np.clip([rows - 1, rows, rows + 1], 0, len(data.obs) - 1)
    before, own, after = jump_sizes(data, around.ravel()).reshape(3, -1)
    return rows[(own > JUMP) & (own > 4 * np.maximum(before, after))]


def mostly_jump(data: Dataset, rows: np.ndarray) -> bool:
    return np.median(jump_sizes(data, rows[:SAMPLE])) > JUMP / 3


def goes_on(data: Dataset, ends: np.ndarray) -> bool:
    """Whether the rows after these ends lie within a step or so of them, with no reset between."""
    if len(ends) < 2:
        return False
    ends = ends[:SAMPLE]
    rows = sample(data)
    obs = some(data.obs, rows)
    step = np.abs(some(data.next_obs, rows) - obs).mean(0)
    gap = np.abs(some(data.obs, ends + 1) - some(data.next_obs, ends)).mean(0)
    spread = obs.std(0)
    return (gap <= 3 * step + 0.1 * spread).all() and (gap < spread / 2).any()
