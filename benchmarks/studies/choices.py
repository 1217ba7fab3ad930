"""Two logs of discrete choices whose right answers are known."""

import numpy as np

RUNGS, CHOICES, TRIES = 5, 20, 24


def ladder(episodes: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
    """Of 20 actions, only the rung's own number climbs. The top pays 1, and not reaching it in 24 steps costs 1.

    The log knows the way in a tenth of its steps, and guesses in the others. The best policy is 0, 1, 2, 3, 4.
    """
    rng, rows = np.random.default_rng(seed), []
    for _ in range(episodes):
        rung, tries_left = 0, TRIES
        while tries_left and rung < RUNGS:
            action = rung if rng.random() < 0.1 else int(rng.integers(CHOICES))
            above, tries_left = rung + (action == rung), tries_left - 1
            reward = 1 if above == RUNGS else -1 if not tries_left else 0
            rows.append(([rung], action, reward, [above], reward != 0, False))
            rung = above
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def spots(count: int = 4000, seed: int = 0) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Noisy 42 x 42 pictures with a bright spot on the left or right, answered at random. Also gives the sides."""
    rng = np.random.default_rng(seed)
    sides, answers = rng.integers(2, size=count), rng.integers(2, size=count)
    top, left = rng.integers(37, size=(count, 1)), 21 * sides[:, None] + rng.integers(16, size=(count, 1))
    in_rows, in_columns = ((np.arange(42) >= start) & (np.arange(42) < start + 5) for start in (top, left))
    pictures = rng.integers(40, size=(count, 42, 42), dtype=np.uint8)
    pictures[in_rows[:, :, None] & in_columns[:, None]] = 255
    log = {"observations": pictures, "actions": answers, "rewards": (answers == sides).astype(float)}
    return log | {"terminations": np.ones(count, bool), "truncations": np.zeros(count, bool)}, sides
