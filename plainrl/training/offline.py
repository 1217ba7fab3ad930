"""The data and the environment of an offline script, through the package's loader."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from plainrl.data.cameras.feature_scales import set_scales
from plainrl.data.dataset import Arrays, Dataset, named_arrays
from plainrl.data.loader import load_dataset
from plainrl.envs.flat import FlatEnv
from plainrl.envs.making import Maker, open_env
from plainrl.envs.recorded import check_entry_points, spec_in
from plainrl.envs.spaces import action_limits, leaves
from plainrl.envs.views import has_view, parts_seen
from plainrl.errors import UsageError, check_memory, require, say, warn
from plainrl.runs.migrate import by_index, earlier_checksum
from plainrl.training import collect
from plainrl.training.writing import member_arrays


class Lent(gym.Wrapper):
    """Its owner closes it."""

    def close(self) -> None:
        pass


class Opened:
    """An environment that is open for the loader, and that a script then gets: a real machine opens only once."""

    def __init__(self, stack: ExitStack, env_id: str | EnvSpec, script: ModuleType, args: Any) -> None:
        self.stack = stack
        self.maker = Maker(env_id, asdict(args))
        self.bare: gym.Env | None = None
        # The log is of what the script's own wrappers show.
        self.flat = open_env(self.maker, wrap=lambda *_: script.make_env(args, self.lend))
        members = leaves(self.flat.env.observation_space)
        self.flat.spaces.obs_parts = parts_seen(members, self.maker.settings, sum(self.flat.spaces.choices))

    def lend(self, **options: Any) -> gym.Env:
        """For env=."""
        if self.bare is None:
            self.bare = self.stack.enter_context(closing(self.maker(**options)))
        return Lent(self.bare)


def evaluation_env(stack: ExitStack, script: ModuleType, args: Any, *runs: Path) -> Opened | None:
    """The one that the flags name, else the one that their Minari dataset records, if that can be made."""
    if args.env_id:
        return Opened(stack, args.env_id, script, args)
    spec = spec_in(args.dataset) if args.dataset else None
    if spec:
        try:
            check_entry_points(spec, args.dataset, *runs)
            return Opened(stack, spec, script, args)
        except UsageError as error:
            warn(f"going on without the dataset's environment, for which you may give an --env-id: {error}")
    require(not args.env_kwargs, "--env-kwargs needs an environment; give an --env-id, or drop the flag.")
    return None


def needs_package(args: Any) -> bool:
    """A script makes its own random log, unless that needs stacks, chosen members or masks."""
    return bool(args.dataset) or has_view(asdict(args) | {"cnn": False})


def load(source: str | Mapping[str, Any], args: Any, env: Opened | None, notes: Mapping[str, Any]) -> Dataset:
    """`notes` are those of a run that has trained on this data before."""
    data = load_dataset(source, asdict(args), env.flat if env else None)
    earlier = notes.get("earlier_data_checksum")
    if earlier and isinstance(source, str):
        problem = f"{source} is not the data that the run was trained on"
        require(earlier_checksum(data, source) == earlier, f"{problem}; give that with --dataset.")
    else:
        set_scales(data)  # For a file that an earlier release converted. That release's runs have their own scales.
    return data


def with_facts(args: Any, data: Dataset, has_env: bool) -> Any:
    """Fill in the settings that the package knows from the data, and a script would not."""
    if getattr(args, "relative_to", ()):
        names = data.about.get("obs_names", [])
        args = replace(args, relative_to=tuple(by_index(args.relative_to, names)))
        unknown = [word for word in args.relative_to if word != "none" and not word.isdecimal()]
        known = ", ".join(names) or "the log has no names, so give indices"
        require(not unknown, f"--relative-to has {unknown}, which is not among the observations: {known:.300}.")
    if data.returns is None:
        require(not getattr(args, "normalize_returns", False), "--normalize-returns needs rows in time order.")
        if getattr(args, "n_step", 1) == 10:
            say("Shuffled rows allow no n-step returns: --n-step 1")
            args = replace(args, n_step=1)
    if data.action_space is None or has_env or args.resume:
        return args
    low, high = action_limits(data.action_space)  # A Minari dataset records them.
    if hasattr(args, "num_actions"):
        return replace(args, num_actions=args.num_actions or int(high[0] - min(0, low[0])) + 1)
    if np.isfinite([low, high]).all():
        return replace(args, action_low=args.action_low or tuple(low), action_high=args.action_high or tuple(high))
    return args


def inputs(stack: ExitStack, script: ModuleType, args: Any, notes: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The Args, and what else the script's train takes."""
    source: str | Arrays = args.dataset
    if args.dataset:
        run_folders = [Path(args.run_dir)] if args.resume else []
        env = evaluation_env(stack, script, args, *run_folders)
    else:
        args = replace(args, env_id=args.env_id or "CartPole-v1", steps=args.steps or 10_000)
        env = Opened(stack, args.env_id, script, args)
        source = random_log(env.flat, args)
    data = load(source, args, env, notes)
    ours: dict[str, Any] = {"observations": data.obs_parts}
    ours["episodes"] = None if data.returns is None else len(data.returns)
    if data.reference_returns:
        ours["reference_returns"] = [float(each) for each in data.reference_returns]
    given = {"data": named_arrays(data), "env": env and env.lend, "notes": ours}
    return with_facts(args, data, env is not None), given


def random_log(env: FlatEnv, args: Any) -> Arrays:
    """As plainrl collect plays it."""
    playing = collect.Args(("random",), seed=args.seed)
    say(f"No --dataset: collecting {playing.steps:,} steps of a random policy.")
    require(len(env.spaces.choices) == 1, "the actions are not Discrete; choose another --env-id.")
    plain = FlatEnv(env.env)
    check_memory(4 * playing.steps * plain.spaces.obs_dim, "cpu", "the random data", "give a --dataset")
    return member_arrays(list(collect.play(playing, {}, plain, args.action_mask)), plain)
