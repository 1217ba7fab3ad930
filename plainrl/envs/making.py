"""From an id to an environment."""

import importlib
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl.envs import adapters
from plainrl.envs.batches import OneOfBatch, make_batch
from plainrl.envs.flat import FlatEnv
from plainrl.envs.masks import MaskInInfo
from plainrl.envs.spaces import NUMERIC
from plainrl.errors import UsageError, fault, require


def find_spec(env_id: str | EnvSpec) -> str | EnvSpec:
    """Import the module of module:Name-v0. An id that is not registered as it stands is left for Gymnasium to judge."""
    if isinstance(env_id, EnvSpec):
        return env_id
    module, _, name = env_id.rpartition(":")
    if module in adapters.MODULES:
        return adapters.spec(module, name)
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
    one = OneOfBatch(make_batch(find_spec(env_id), 1, options))
    with suppress(TypeError):  # The options may be the batch's alone.
        single = make(env_id, **options)
        if (single.observation_space.shape, single.action_space) == (one.observation_space.shape, one.action_space):
            one.close()
            return single
        single.close()
    return one


class Maker:
    """What a script takes as env=. It can be sent to a worker."""

    def __init__(self, env_id: str | EnvSpec, native: bool = False, masked: bool = False) -> None:
        self.env_id, self.native, self.masked = env_id, native, masked
        self.name = env_id if isinstance(env_id, str) else env_id.id

    def __call__(self, /, **options: Any) -> gym.Env:
        env = (make_like_batch if self.native else make)(self.env_id, **options)
        return MaskInInfo(env) if self.masked else env


def open_env(env_id: str | EnvSpec, options: Mapping[str, Any] | None = None, native: bool = False) -> FlatEnv:
    """Made, reset once and checked. `native` is for a run of --vector native."""
    maker, given = Maker(env_id, native), dict(options or {})
    with ExitStack() as on_failure:
        try:
            env = on_failure.enter_context(closing(maker(**given)))
            first = env.reset(seed=0)
        except UsageError:
            raise
        except (gym.error.Error, ImportError) as error:
            remedy = "Check --env-id: its package must be installed, and may need naming, as in ale_py:ALE/Pong-v5."
            raise UsageError(f"cannot make {maker.name}: {error} {remedy}") from error
        except Exception as error:
            raise UsageError(f"cannot start {maker.name} ({fault(error)}); mend that or --env-kwargs.") from error
        modern = isinstance(first, tuple) and len(first) == 2
        require(modern, f"{maker.name} must follow Gymnasium's API: be a gymnasium.Env, whose reset gives obs, info.")
        space = env.action_space
        remedy = "make them a Box of floats, Discrete, MultiDiscrete or MultiBinary"
        require(isinstance(space, NUMERIC), f"{maker.name} has {type(space).__name__} actions; {remedy}.")
        whole = isinstance(space, gym.spaces.Box) and space.dtype.kind != "f"
        require(not whole, f"{maker.name} has a Box of integers for actions; {remedy}.")
        flat = FlatEnv(env)
        finite = np.isfinite(flat.flatten(first[0])).all()
        require(finite, f"{maker.name} resets to a NaN or infinite observation; mend it.")
        on_failure.pop_all()
    simulated = type(env.unwrapped).__module__.startswith("gymnasium.envs")
    if env.metadata.get("several_instances", simulated) and not env.render_mode:
        flat.another = lambda: FlatEnv(maker(**given))
    return flat
