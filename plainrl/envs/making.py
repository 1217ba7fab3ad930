"""From an id to an environment, with the wrappers that the package and an edited script add."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl import scripts
from plainrl.envs import adapters
from plainrl.envs.batches import OneOfBatch, make_batch
from plainrl.envs.flat import FlatEnv
from plainrl.envs.masks import MaskInInfo
from plainrl.envs.spaces import NUMERIC, leaves
from plainrl.envs.views import Settings, chosen_members, sorts_members
from plainrl.errors import UsageError, fault, require, with_traceback

Wrap = Callable[["Maker", Mapping[str, Any]], gym.Env]  # Makes an environment, given its maker and its options.


def find_spec(env_id: str | EnvSpec) -> str | EnvSpec:
    """Import the module of module:Name-v0. An id that is not registered as it stands is left for Gymnasium to judge."""
    if isinstance(env_id, EnvSpec):
        return env_id
    module, _, name = env_id.rpartition(":")
    if module in adapters.MODULES:
        return importlib.import_module(module).spec(name)
    if module:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        importlib.import_module(module)
    return gym.registry.get(name, name)


def make(env_id: str | EnvSpec, /, **options: Any) -> gym.Env:
    """gymnasium.make, which here also knows the adapters, and environments that exist only as batches."""
    spec = find_spec(env_id)
    if isinstance(spec, EnvSpec) and spec.entry_point is None:
        return OneOfBatch(make_batch(spec, 1, options))
    return gym.make(spec, disable_env_checker=True, **options)


def make_like_batch(env_id: str | EnvSpec, /, **options: Any) -> gym.Env:
    """One environment that shows what the batched implementation shows. ALE's single one does not."""
    spec = find_spec(env_id)
    one = OneOfBatch(make_batch(spec, 1, options))
    if getattr(spec, "vector_entry_point", "") is None:  # Its only entry point makes batches.
        return one
    with suppress(TypeError):  # The options may be the batch's alone.
        single = make(env_id, **options)
        has_shape = single.observation_space.shape == one.observation_space.shape
        if has_shape and single.action_space == one.action_space:
            one.close()
            return single
        single.close()
    return one


class SortedMembers(gym.ObservationWrapper):
    """Shows a nested observation as one Dict whose members are sorted by name, which is their order in a log."""

    def __init__(self, env: gym.Env, keys: list[str]) -> None:
        super().__init__(env)
        self.names = {key: key.removeprefix("obs/") for key in keys}
        spaces = leaves(env.observation_space)
        self.observation_space = gym.spaces.Dict([(name, spaces[key]) for key, name in self.names.items()])

    def observation(self, obs: Any) -> dict[str, Any]:
        members = leaves(obs)
        return {name: members[key] for key, name in self.names.items()}


class Narrowed(gym.Wrapper):
    """Declares other action limits than the environment's, which are often far wider than is useful."""

    def __init__(self, env: gym.Env, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__(env)
        space: Any = env.action_space
        require(isinstance(space, gym.spaces.Box), "the actions are discrete; drop --action-low and --action-high.")
        limits = np.array([space.low, space.high]).reshape(2, -1)
        for side, given in enumerate([low, high]):
            problem = f"--action-low or --action-high has {len(given)} values"
            require(len(given) in (0, 1, space.low.size), f"{problem}; give one, or {space.low.size}.")
            limits[side] = np.clip(given or limits[side], space.low.ravel(), space.high.ravel())
        problem = f"within the environment's limits, the actions would go from {limits[0]} to {limits[1]}"
        require((limits[0] <= limits[1]).all(), f"{problem}; keep --action-low below --action-high.")
        self.action_space = gym.spaces.Box(*limits.reshape(2, *space.shape), dtype=space.dtype)


class Maker:
    """What a script takes as env=. It adds what a run with these settings needs, and can be sent to a worker."""

    def __init__(self, env_id: str | EnvSpec, settings: Settings | None = None) -> None:
        self.env_id = env_id
        self.settings = settings or {}
        self.name = env_id if isinstance(env_id, str) else env_id.id

    def __call__(self, /, **options: Any) -> gym.Env:
        settings = self.settings
        env = (make_like_batch if settings.get("vector") == "native" else make)(self.env_id, **options)
        if settings.get("action_mask"):
            env = MaskInInfo(env)
        is_online = "dataset" not in settings  # The offline scripts take these flags themselves.
        if is_online and (settings.get("action_low") or settings.get("action_high")):
            env = Narrowed(env, settings.get("action_low") or (), settings.get("action_high") or ())
        if sorts_members(settings) and "cnn" not in settings:  # The recipes for pixels sort them themselves.
            members = leaves(env.observation_space)
            keys = chosen_members(members, settings)
            if keys != list(members):
                env = SortedMembers(env, keys)
        return env


def wrapping(script: ModuleType, args: Any) -> Wrap | None:
    """An edited script's make_env, in which it may have added wrappers. Before format 3 it had no such place."""
    if not scripts.is_named(script) or script.FORMAT_VERSION < 3:
        return None

    def wrap(maker: Maker, options: Mapping[str, Any]) -> gym.Env:
        env = script.make_env(replace(args, env_id=maker.name, env_kwargs=options), maker)
        if script.FORMAT_VERSION == 3 and type(env) is script.FlatEnv:  # The tools flatten it themselves.
            env.close.detach()
            return env.env
        return env

    return wrap


def open_env(source: str | Maker, options: Mapping[str, Any] | None = None, wrap: Wrap | None = None) -> FlatEnv:
    """Made from an id or by a Maker, reset once and checked."""
    maker = source if isinstance(source, Maker) else Maker(source)

    def another() -> gym.Env:
        return wrap(maker, options or {}) if wrap else maker(**options or {})

    with ExitStack() as on_failure:
        try:
            env = on_failure.enter_context(closing(another()))
            first = env.reset(seed=0)
        except UsageError:
            raise
        except (gym.error.Error, ImportError) as error:
            remedy = "Check --env-id: its package must be installed, and may need naming, as in ale_py:ALE/Pong-v5."
            raise UsageError(f"cannot make {maker.name}: {error} {remedy}") from error
        except (Exception, SystemExit) as error:
            ours = UsageError(f"cannot start {maker.name} ({fault(error)}); fix that or --env-kwargs.")
            raise with_traceback(ours, error) from error
        modern = isinstance(first, tuple) and len(first) == 2
        require(modern, f"{maker.name} must follow Gymnasium's API: be a gymnasium.Env, whose reset gives obs, info.")
        space = env.action_space
        remedy = "make them a Box of floats, Discrete, MultiDiscrete or MultiBinary"
        require(isinstance(space, NUMERIC), f"{maker.name} has {type(space).__name__} actions; {remedy}.")
        whole = isinstance(space, gym.spaces.Box) and space.dtype.kind != "f"
        require(not whole, f"{maker.name} has a Box of integers for actions; {remedy}.")
        flat = FlatEnv(env)
        finite = np.isfinite(flat.flatten(first[0])).all()
        require(finite, f"{maker.name} resets to a NaN or infinite observation; fix it.")
        on_failure.pop_all()
    simulated = type(env.unwrapped).__module__.startswith("gymnasium.envs")
    if env.metadata.get("several_instances", simulated) and not env.render_mode:
        flat.another = lambda: FlatEnv(another())
    return flat
