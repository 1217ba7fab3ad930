"""Play seeded episodes, side by side where the environment may have several instances."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from plainrl.envs.chunks import ChunkedEnv
from plainrl.envs.flat import FlatEnv
from plainrl.errors import TrainingError, warn_once
from plainrl.randomness import own_randomness
from plainrl.runs.environments import acting, view_of
from plainrl.runs.memory import step
from plainrl.runs.policies import SavedPolicy

SIDE_BY_SIDE = 50
LONG_EPISODE = 30_000  # Without a time limit, an episode is scored over this many steps, as in the scripts.

Act = Callable[..., Any]  # A policy, with or without memory.
Env = FlatEnv | ChunkedEnv


class Episode(NamedTuple):
    total: float  # Its undiscounted return.
    length: int
    success: bool | None  # The last that the environment reported, if any.


def play_policy(policy: SavedPolicy, env: FlatEnv, episodes: int, seed: int) -> list[Episode]:
    """Seed 0 gives the episodes that the scripts evaluate on."""
    first = 1_000_000 * (seed + 1)
    seeds = tqdm(range(first, first + episodes), f"Playing {policy.name}", leave=False, unit="episode", disable=None)
    with own_randomness(seed):
        loop = ChunkedEnv(view_of(policy, env), policy.obs_shape)
        played = play(acting(policy, env.spaces), loop, seeds, policy.state_size)
    if not np.isfinite([episode.total for episode in played]).all():
        raise TrainingError(f"an episode of {policy.name} has no finite return; check the environment's rewards.")
    return played


@torch.inference_mode()
def play(act: Act, env: Env, seeds: Iterable[int], state_size: int = 0) -> list[Episode]:
    """An episode for each seed."""
    played, envs, waiting = list[Episode](), [env], iter(seeds)
    with ExitStack() as opened:
        while group := list(islice(waiting, SIDE_BY_SIDE if env.another else 1)):
            while env.another and len(envs) < len(group):
                envs.append(env.another())
                opened.callback(envs[-1].close)
            games = [Game(each, seed, state_size) for each, seed in zip(envs, group, strict=False)]
            advance(act, games, env.time_limit or LONG_EPISODE)
            if not env.time_limit and not all(game.over for game in games):
                problem = f"the environment has no time limit, so episodes are scored over {LONG_EPISODE:,} steps"
                warn_once(f"{problem}. Give it one with --time-limit.")
            played += [game.score() for game in games]
    return played


class Game:
    """An episode under way."""

    def __init__(self, env: Env, seed: int, state_size: int) -> None:
        self.env, self.obs, self.over = env, env.reset(seed=seed)[0], False
        self.state = np.zeros(state_size, np.float32)  # The policy's memory of it.
        self.success: bool | None = None

    def step(self, action: np.ndarray) -> None:
        self.obs, _, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        if info and (success := info.get("is_success", info.get("success"))) is not None:
            self.success = bool(np.all(success))

    def score(self) -> Episode:
        return Episode(self.env.episode_return, self.env.episode_length, self.success)


def advance(act: Act, games: Sequence[Game], limit: int) -> None:
    """Until each is over, or has this many steps."""
    while games := [game for game in games if not game.over and game.env.episode_length < limit]:
        obs, states = np.array([game.obs for game in games]), np.array([game.state for game in games])
        actions, after = step(act, torch.from_numpy(obs), torch.from_numpy(states))
        for game, action, state in zip(games, actions.numpy(), after.numpy(), strict=True):
            game.state = state
            game.step(action)
