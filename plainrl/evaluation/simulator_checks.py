"""Can a learnt simulator be trusted? Each row is predicted by the member that never saw it."""

import torch
from torch import Tensor

from plainrl.evaluation.log import Stretches
from plainrl.evaluation.simulator import Simulator

MOST_MISFIT = 0.5  # In standard deviations of a column.


def check(simulator: Simulator, stretches: Stretches, noise: Tensor) -> tuple[float, str]:
    """The worst column's error in a replay, and why the simulator fails, if it does."""
    names = [*simulator.log.obs_names, "the reward"]
    misfit, column = replay_errors(simulator).max(0)
    share, late_column = late_effects(simulator, stretches.rows, noise).max(0)
    failure = ""
    if not misfit <= MOST_MISFIT:
        failure = f"it gets {names[column]} wrong in a replay of rows that it never saw"
    elif share > max(0.01, 30 / len(stretches.rows)):  # Chance alone can give the second.
        memory = len(simulator.lags)
        failure = f"{names[late_column]} reacts to actions later than the {memory} steps that it remembers"
    return float(misfit), failure


def replay_errors(simulator: Simulator) -> Tensor:
    """For each observation and the reward, how far a replay of the logged actions strays.

    Each block of the log is replayed twice, with random disturbances. Only what goes beyond the
    difference between the two replays is the simulator's fault.
    """
    log = simulator.log
    starts = torch.arange(0, log.size, log.block_size)
    left = log.lengths[log.episode_of(starts)] - log.age(starts)
    blocks = log.some_stretches(starts, left.clamp(max=log.block_size))
    rows = blocks.rows
    noise = simulator.unseen(simulator.disturbances(blocks), rows)
    # A block that starts within an episode first follows the log, to fill the memory.
    follows = blocks.age < log.age(rows - blocks.age).clamp(max=len(simulator.lags))
    replays = []
    for _ in range(2):
        shuffled = noise.where(follows[:, None], noise[torch.randperm(len(rows))])
        obs, _, reward = simulator.play(blocks, shuffled[None])
        replays.append(simulator.unseen(torch.dstack([obs, reward]), rows))
    errors = torch.stack(replays) - torch.column_stack([log.obs[rows], log.reward[rows]])
    chance = (replays[0] - replays[1]).square().mean(0)
    misfit = (errors.square().mean((0, 1)) - chance).clamp(min=0).sqrt()
    return misfit / torch.cat([log.std, log.reward.std()[None]])


def late_effects(simulator: Simulator, rows: Tensor, noise: Tensor) -> Tensor:
    """The share of each outcome's variance that follows a change of an action after a long delay.

    The simulator would take such an effect for a disturbance, and no replay would show that.
    """
    count = len(rows)
    noise = simulator.unseen(noise, rows) / simulator.outcome(rows).std(0)
    spectrum = torch.fft.rfft(noise.T, 2 * count)
    delays = slice(1 + len(simulator.lags), count // 4)
    shares = []
    for change in simulator.log.action[rows].diff(dim=0).sign().T:
        by_delay = torch.fft.irfft(spectrum * torch.fft.rfft(change, 2 * count).conj())  # Cross-correlation.
        shares.append(by_delay[:, delays].square().amax(1) / change.count_nonzero() / count)
    return torch.stack(shares).nan_to_num(posinf=0).amax(0)
