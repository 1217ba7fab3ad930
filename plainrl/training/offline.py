"""The data and the environment of an offline script, through the package's wide loader."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from plainrl.data.dataset import Arrays, as_mapping
from plainrl.data.loader import load_dataset
from plainrl.envs.flat import FlatEnv
from plainrl.envs.making import Maker, open_env
from plainrl.envs.masks import MaskInInfo, checked_masks, find_mask
from plainrl.envs.recorded import check_entry_points, spec_in
from plainrl.envs.spaces import leaves, space_parts
from plainrl.envs.views import Settings, parts_seen
from plainrl.errors import UsageError, check_memory, require, say, warn

Factory = Callable[..., gym.Env]


class Lent(gym.Wrapper):
    """Its owner closes it."""

    def close(self) -> None:
        pass


class Opened:
    """An environment that is open for the loader, and that a script then gets: a real machine opens only once."""

    def __init__(self, stack: ExitStack, env_id: Any, settings: Settings) -> None:
        self.maker = Maker(env_id, masked=bool(settings.get("action_mask")))
        self.flat: FlatEnv = stack.enter_context(open_env(env_id, settings["env_kwargs"]))
        space, choices = self.flat.env.observation_space, sum(self.flat.spaces.choices)
        seen = parts_seen(leaves(space), settings, choices) if "obs_keys" in settings else space_parts(space)
        self.flat.spaces.obs_parts = seen

    def lend(self) -> Factory:
        """For env=. Its first call gives the open environment, and any later one another."""
        unused = [Lent(MaskInInfo(self.flat.env) if self.maker.masked else self.flat.env)]
        return lambda **options: unused.pop() if unused else self.maker(**options)


def evaluation_env(stack: ExitStack, settings: Settings) -> Opened | None:
    """The one that the settings name, else the one that their Minari dataset records, if that can be made."""
    if settings["env_id"]:
        return Opened(stack, settings["env_id"], settings)
    if settings["dataset"] and (spec := spec_in(settings["dataset"])):
        try:
            check_entry_points(spec)
            return Opened(stack, spec, settings)
        except UsageError as error:
            warn(f"going on without the dataset's environment, for which you may give an --env-id: {error}")
    require(not settings["env_kwargs"], "--env-kwargs needs an environment; give an --env-id, or drop the flag.")
    return None


def load(source: str | Mapping[str, Any], settings: Settings, env: Opened | None) -> Arrays:
    """For data=."""
    return as_mapping(load_dataset(source, settings, env.flat if env else None), settings)


def random_members(env: FlatEnv, seed: int, steps: int = 100_000) -> Arrays:
    """Random legal actions, and the members as the environment gives them. A script's own random log has no view."""
    say(f"No --dataset: collecting {steps:,} steps of a random policy.")
    require(len(env.spaces.choices) == 1, "the actions are not Discrete; choose another --env-id.")
    keys, rng = [part["key"] for part in env.spaces.obs_parts], np.random.default_rng(seed)
    rows: list[dict[str, Any]] = []

    def members(obs: Any, info: dict[str, Any], ended: bool) -> Arrays:
        found = leaves(obs)
        if "action_mask" in keys:
            mask = find_mask(env.env, obs, info)
            found["action_mask"] = checked_masks(mask, env.spaces.choices, np.array([ended]), [len(rows)])[0]
        return {key: np.array(found[key]) for key in keys}

    now = members(*env.env.reset(seed=seed), False)
    check_memory(4 * steps * sum(each.nbytes for each in now.values()), "cpu", "the random data", "give a --dataset")
    for _ in tqdm(range(steps), leave=False, disable=None):
        action = env.spaces.low[0] + rng.choice(np.flatnonzero(now.get("action_mask", np.ones(env.spaces.choices))))
        obs, reward, terminated, truncated, info = env.env.step(action)
        then = members(obs, info, ended := bool(terminated or truncated))
        outcome = {"action": action, "reward": reward, "terminated": terminated, "truncated": truncated}
        rows.append(now | outcome | {f"next_{key}": member for key, member in then.items()})
        now = members(*env.env.reset(), False) if ended else then
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
