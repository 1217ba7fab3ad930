"""Show an environment to a policy as its run saw it: with pictures, stacks of frames, chosen members or a mask."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

import bcq_discrete
import ppo
from plainrl.data.dataset import Dataset
from plainrl.data.observations import flatten_obs, leaves
from plainrl.errors import require
from plainrl.files import atomic

_PLAIN = {"cnn": False, "frame_stack": 1, "obs_keys": (), "action_mask": False}


def flags(settings: dict[str, Any]) -> Any:
    return SimpleNamespace(**{name: settings.get(name, plain) for name, plain in _PLAIN.items()})


def has_view(settings: dict[str, Any]) -> bool:
    return ppo._has_view(flags(settings))


def numeric(env: gym.Env) -> ppo.FlatEnv:
    """With every member that is not text."""
    members = sorted(leaves(env.observation_space).items())
    parts = [ppo.space_parts(leaf)[0] | {"key": key} for key, leaf in members if isinstance(leaf, ppo._NUMERIC)]
    return ppo.FlatEnv(env, parts)


def seen_by(policy: Any, env: ppo.FlatEnv) -> ppo.FlatEnv:
    if not has_view(policy.settings):
        return env
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # The run has had its advice.
        view = ppo._viewed(flags(policy.settings), None, env.env)
    ours, theirs = ([part.get("shape") for part in each.spaces.obs_parts] for each in (policy, view))
    require(
        ours == theirs, f"{policy.name} takes pictures of {ours} and the environment gives {theirs}; check --env-id."
    )
    for own, given in zip(policy.spaces.obs_parts, view.spaces.obs_parts, strict=True):
        if "shape" in own and {own["dtype"], given["dtype"]} != {"uint8"}:  # Bytes are always on one scale.
            problem = f"{policy.name} takes pixels up to {own['high']:g} and the environment's go to {given['high']:g}"
            require(0.1 < own["high"] / given["high"] < 10, f"{problem}; check --env-id and --env-kwargs.")
    view.time_limit, another = env.time_limit, env.another
    view.another = another and (lambda: type(view)(another().env, view.spaces.obs_parts))
    return view


def is_picture(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) > 1 and min(sorted(space.shape)[-2:]) >= 4


class Masks(gym.Wrapper):
    """Keeps each episode's T + 1 masks, and draws legal actions."""

    def __init__(self, env: ppo.FlatEnv) -> None:
        super().__init__(env.env)
        self.counts = np.subtract(env.spaces.high, env.spaces.low).astype(int) + 1 if env.spaces.discrete else []
        require(len(self.counts), "--action-mask needs discrete actions; drop it.")
        self.spaces = ppo.Spaces([{"key": "action_mask", "size": sum(self.counts)}], env.spaces.low, env.spaces.high)
        self.episodes: list[list[np.ndarray]] = []

    def keep(self, info: Any, ended: bool) -> None:
        masks = self.episodes[-1]
        masks.append(ppo._mask(info, self.spaces, np.array([ended]), [len(masks)])["action_mask"][0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.episodes.append([])
        self.keep(info, False)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        result = self.env.step(action)
        self.keep(result[4], bool(result[2] or result[3]))
        return result

    def draw(self, rng: np.random.Generator) -> Any:
        masks = np.split(self.episodes[-1][-1], np.cumsum(self.counts)[:-1])
        ids = np.add(self.spaces.low, [rng.choice(np.flatnonzero(mask)) for mask in masks])
        return ids.astype(self.action_space.dtype).reshape(self.action_space.shape or ())[()]


def write_members(path: Path | None, episodes: Sequence[Any], env: ppo.FlatEnv, masks: Masks | None) -> Dataset:
    """A dataset with an array for each member, in which pictures keep their shape and type."""
    spaces, arrays = leaves(env.env.observation_space), dict[str, Any]()
    for part in env.spaces.obs_parts:
        key, members = part["key"], [leaves(episode.observations) for episode in episodes]
        rows = [m[key] if is_picture(spaces[key]) else flatten_obs(m, [part], len(m[key])) for m in members]
        arrays[f"observations{key[3:]}"] = np.concatenate([each[:-1] for each in rows])
        arrays[f"next_observations{key[3:]}"] = np.concatenate([each[1:] for each in rows])
    for name in "actions", "rewards", "terminations", "truncations":
        arrays[name] = np.concatenate([getattr(episode, name) for episode in episodes])
    arrays["discrete_action"] = np.array(env.spaces.discrete)
    cnn = any(map(is_picture, spaces.values()))
    data, _ = bcq_discrete._load_viewed(bcq_discrete.Args(cnn=cnn), arrays, None)
    if masks:
        arrays["action_mask"] = np.concatenate([each[:-1] for each in masks.episodes[: len(episodes)]])
        arrays["next_action_mask"] = np.concatenate([each[1:] for each in masks.episodes[: len(episodes)]])
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            (np.savez_compressed if cnn else np.savez)(file, **arrays)
    return data  # type: ignore[return-value]
