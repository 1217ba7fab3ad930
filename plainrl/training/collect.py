"""Make a dataset for the offline scripts by playing saved policies, or a random one, in an environment.

Several policies share the steps equally, in the order given. The word `random` stands for uniformly random actions.

    python -m tools.collect runs/expert --epsilon 0.2 --steps 20000 --out expert.npz
    python -m tools.collect random runs/a/checkpoints/step_20000.pt runs/a --noise 0.1 --minari-id me/mixed-v0
"""

import copy
import re
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.vector.utils import concatenate, create_empty_array
from tqdm import tqdm

import ppo
from iql import _tidily
from plainrl.data.dataset import Dataset
from plainrl.data.npz import write_npz
from plainrl.data.observations import flatten_obs, leaves
from plainrl.data.transitions import build_dataset
from plainrl.envs import views
from plainrl.errors import check_memory, check_range, exit_codes, optional_package, require, say, warn
from plainrl.files import at_home, check_output
from plainrl.flags import parse_args
from plainrl.runs.policies import SavedPolicy, _acting, _choose_env, _EnvKwargs, _load_policies, _make_env, play_episode
from plainrl.scripts import _use_threads


@dataclass
class Args:
    policies: tyro.conf.Positional[tuple[str, ...]]  # Run folders, .pt2 files, checkpoints, or the word random.
    out: Path | None = None  # The .npz file to write.
    minari_id: str | None = None  # The local Minari dataset to write, such as me/pendulum/mixed-v0.
    env_id: str | None = None  # Environment to play in, or module:Name-v0. By default the policies' own.
    steps: int = 100_000  # Transitions, over all policies.
    epsilon: float = 0.0  # Share of steps that take a uniformly random action.
    noise: float = 0.0  # Continuous actions: deviation of the Gaussian noise added to each, in half-ranges.
    time_limit: int | None = None  # Steps after which an episode is cut off. Else the environment's limit.
    seed: int = 0  # Seed of everything random.
    threads: int = 1  # CPU threads.
    overwrite: bool = False  # Replace the .npz file if it exists.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.
    env_kwargs: _EnvKwargs = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.
    action_mask: bool = False  # Keep info["action_mask"], and draw only legal actions. Always so for a masked policy.


class Episode(NamedTuple):
    """In the environment's own spaces. An episode of T steps has T + 1 observations."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray


class Explorer(gym.ActionWrapper):
    """Disturbs each action. It sits below the control loop, so every step of a chunk gets noise of its own."""

    def __init__(
        self,
        env: gym.Env,
        epsilon: float,
        noise: float,
        rng: np.random.Generator,
        reach: Callable[[], Any] | None = None,
        masks: views.Masks | None = None,
    ) -> None:
        """`reach` gives the bounds of the next action, where those are narrower than the environment's."""
        super().__init__(env)
        self.epsilon, self.noise, self.rng, self.reach, self.masks = epsilon, noise, rng, reach, masks
        self.action_space.seed(int(rng.integers(2**32)))

    def action(self, action: Any) -> Any:
        space: Any = self.action_space
        at_random = self.rng.random() < self.epsilon
        if at_random and not self.reach:
            return self.masks.draw(self.rng) if self.masks else space.sample()
        if not isinstance(space, gym.spaces.Box):
            return action
        low, high = self.reach() if self.reach else (space.low, space.high)
        if at_random:
            action = self.rng.uniform(low, high)
        elif self.noise:
            action = action + self.rng.normal(0.0, self.noise * (high / 2 - low / 2))
        return np.clip(action, low, high).astype(space.dtype)


class Recorder(gym.Wrapper):
    """Keeps what the environment really got and gave, and cuts the episode off when `steps_left` runs out."""

    def __init__(self, env: gym.Env, on_step: Callable[[], object]) -> None:
        super().__init__(env)
        self.on_step, self.steps_left = on_step, 0
        self.episodes: list[Episode] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.observations = [copy.deepcopy(obs)]  # Some environments reuse their arrays.
        self.rows: list[tuple[Any, float, bool, bool]] = []
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        sent = np.copy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps_left -= 1
        truncated = not terminated and (truncated or self.steps_left == 0)
        self.observations.append(copy.deepcopy(obs))
        self.rows.append((sent, float(np.asarray(reward).item()), bool(terminated), bool(truncated)))
        if terminated or truncated:
            empty: Any = create_empty_array(self.observation_space, len(self.observations))
            stacked = concatenate(self.observation_space, self.observations, empty)
            self.episodes.append(Episode(stacked, *map(np.array, zip(*self.rows, strict=True))))
        self.on_step()
        return obs, reward, terminated, truncated, info


@_tidily
def collect(args: Args) -> Dataset:
    """Play the policies, print what the data holds, and write it."""
    check_args(args := at_home(args, "out"))
    _use_threads(args)
    names = [name for name in args.policies if name != "random"]
    policies = _load_policies([Path(name) for name in names], args.script)
    env_id, options = _choose_env(args.env_id, args.env_kwargs, policies)
    with closing(_make_env(env_id, policies, args.time_limit, options)) as env:
        check_env(args, env)
        masked = [views.flags(policy.settings).action_mask for policy in policies]
        if args.action_mask or any(masked):
            remedy = "collect them apart" if any(masked) else "drop --action-mask"
            require(all(masked), f"some of the policies know no mask, and would act illegally; {remedy}.")
            require(not args.minari_id, "the scripts read no masks from Minari data; use --out alone.")
            env.env = views.Masks(env)
        episodes: list[Episode] = []
        with _on_termination(lambda *_: None):  # Once the playing is over, the writing finishes.
            try:
                with _on_termination(lambda number, _: sys.exit(128 + number)):
                    for episode in _episodes(args, dict(zip(names, policies, strict=True)), env):
                        episodes.append(episode)
            except BaseException:
                if episodes:
                    steps = f"{len(_write(args, episodes, policies, env).obs):,} of {args.steps:,} steps"
                    warn(f"stopped early, and wrote the {len(episodes):,} finished episodes: {steps}.")
                raise
            return _write(args, episodes, policies, env)


@contextmanager
def _on_termination(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
            ignored = signal.getsignal(number) == signal.SIG_IGN  # As under nohup.
            if not ignored and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _episodes(args: Args, saved: dict[str, SavedPolicy], env: ppo.FlatEnv) -> Iterator[Episode]:
    """Each episode, once its last step has passed the checks."""
    torch.manual_seed(args.seed)
    rng, idle = np.random.default_rng(args.seed), torch.zeros(1, env.spaces.act_dim)
    with tqdm(total=args.steps, unit="step", leave=False, disable=None) as bar:
        recorder = Recorder(env.env, bar.update)
        for index, name in enumerate(args.policies):
            policy = _acting(saved[name], env.spaces) if name in saved else lambda _: idle  # The Explorer replaces it.
            relative = getattr(saved[name].spaces, "relative", None) if name in saved else None
            reach = partial(_reach, relative, env, recorder) if relative and (args.epsilon or args.noise) else None
            epsilon, masks = args.epsilon if name in saved else 1.0, _masks(env)
            noisy = views.numeric(Explorer(recorder, epsilon, args.noise, rng, reach, masks))
            noisy = views.seen_by(saved[name], noisy) if name in saved else noisy
            recorder.steps_left = steps = len(range(index, args.steps, len(args.policies)))
            returns = []
            while recorder.steps_left:
                returns.append(play_episode(policy, noisy, int(rng.integers(2**31))))
                yield recorder.episodes.pop()
            say(f"{name}: {steps:,} steps, {len(returns):,} episodes, mean return {np.mean(returns):,.1f}")


def _masks(env: ppo.FlatEnv) -> views.Masks | None:
    return env.env if isinstance(env.env, views.Masks) else None


def _by_members(policies: Sequence[SavedPolicy], env: ppo.FlatEnv) -> bool:
    """Whether the file keeps the observation's members apart. A policy that flattens pictures gets flat data."""
    pictures = any(
        views.is_picture(leaf) and leaf.dtype.itemsize == 1 for leaf in leaves(env.env.observation_space).values()
    )
    return bool(_masks(env) or any(views.has_view(each.settings) for each in policies) or (pictures and not policies))


def _reach(relative: dict[str, Any], env: ppo.FlatEnv, recorder: Recorder) -> np.ndarray:
    """The lowest and highest targets that a policy with --relative-to may set from the present position."""
    obs = env.flatten(recorder.observations[-1])
    position = np.array([0.0 if column is None else obs[column] for column in relative["to"]])
    bounds = (position + np.array([relative["low"][0], relative["high"][0]])).clip(env.spaces.low, env.spaces.high)
    return bounds.reshape(2, *env.action_space.shape or ())


def _write(args: Args, episodes: Sequence[Episode], policies: Sequence[SavedPolicy], env: ppo.FlatEnv) -> Dataset:
    by_members = _by_members(policies, env)
    data = views.write_members(args.out, episodes, env, _masks(env)) if by_members else as_dataset(episodes, env.spaces)
    if policy := next((each for each in policies if each.about), None):
        data.about = dict(policy.about)
        if _acting(policy, env.spaces) is not policy.module:  # The environment got the columns, and not their ids.
            del data.about["action_table"]
            data.about.pop("action_names", None)
            data.about |= {"action_names": names} if (names := data.about.pop("action_columns", None)) else {}
    if args.out:
        if not by_members:
            write_npz(args.out, data)
        say(f"Wrote {args.out}")
    if args.minari_id:
        write_minari(args, episodes, env.env)
    return data


def check_args(args: Args) -> None:
    require(args.policies, "no policy was given; name a run folder, a .pt2 file, a checkpoint, or the word random.")
    require(args.out or args.minari_id, "there is nowhere to write; give --out FILE.npz or --minari-id NAME-v0.")
    check_range(args, f"[{len(args.policies)}, 1e18)", "steps")
    check_range(args, "(0, inf)", "time_limit")
    check_range(args, "[0, 1]", "epsilon")
    check_range(args, "[0, inf)", "noise")
    check_range(args, "[0, 4294967296)", "seed")
    if args.out:
        check_output(args.out, ".npz", args.overwrite)
    if args.minari_id:
        valid = re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", args.minari_id)
        require(valid, f"--minari-id is {args.minari_id}; give one such as me/pendulum/mixed-v0.")
        for package in "minari", "h5py", "PIL":
            optional_package(package, "'minari[hdf5,arrow]' pillow")
        folder = minari_folder(args.minari_id)
        require(not folder.exists(), f"{folder} already exists; raise the version at the end of --minari-id.")


def check_env(args: Args, env: ppo.FlatEnv) -> None:
    spaces = env.spaces
    require(not (args.noise and spaces.discrete), "--noise is for continuous actions; use --epsilon.")
    if args.noise or args.epsilon or "random" in args.policies:
        unbounded = np.flatnonzero(~np.isfinite(np.subtract(spaces.high, spaces.low))).tolist()
        problem = f"random actions and noise need finite bounds, which the action dimensions {unbounded} lack"
        require(not unbounded, f"{problem}; bound the environment's action space.")
    flat_actions = isinstance(env.action_space, gym.spaces.Box | gym.spaces.Discrete)
    require(flat_actions or not args.minari_id, "the scripts read no MultiDiscrete Minari data; use --out alone.")
    copies = 4 if _by_members([], env) else 24  # Bytes for each value.
    check_memory(copies * args.steps * (spaces.obs_dim + spaces.act_dim), "cpu", "the dataset", "lower --steps")


def as_dataset(episodes: Sequence[Episode], spaces: ppo.Spaces) -> Dataset:
    flat = [flatten_obs(leaves(e.observations), spaces.obs_parts, len(e.rewards) + 1) for e in episodes]
    columns = {
        "observations": [obs[:-1] for obs in flat],
        "next_observations": [obs[1:] for obs in flat],
        **{name: [getattr(episode, name) for episode in episodes] for name in Episode._fields[1:]},
    }
    arrays = {name: np.concatenate(pieces) for name, pieces in columns.items()}
    data = build_dataset(arrays, spaces.obs_parts, None, "auto")
    data.discrete = spaces.discrete
    return data


def minari_folder(dataset_id: str) -> Path:
    from minari.storage import get_dataset_path

    return get_dataset_path(dataset_id)


def _recordable(env: gym.Env) -> gym.Env:
    """A stand-in with a spec that Minari can write as JSON. Given the spec alone, it would open another environment."""
    stand_in: gym.Env = gym.Env()
    stand_in.observation_space, stand_in.action_space, spec = env.observation_space, env.action_space, env.spec
    if spec is not None and callable(creator := spec.entry_point):
        module, name = getattr(creator, "__module__", ""), getattr(creator, "__qualname__", "")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is creator:
            spec = replace(spec, entry_point=f"{module}:{name}")
    try:
        stand_in.spec = spec if spec and spec.to_json() else None
    except (TypeError, ValueError):
        problem = "the environment's entry point or options cannot be written as text, so the dataset leaves them out"
        warn(f"{problem}. Give --env-id when you train on it.")
    return stand_in


def write_minari(args: Args, episodes: Sequence[Episode], env: gym.Env) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer

    dataset_id = str(args.minari_id)
    folder = minari_folder(dataset_id)
    require(not folder.exists(), f"{folder} appeared meanwhile; raise the version at the end of --minari-id.")
    buffers = [EpisodeBuffer(id=number, infos={}, **episode._asdict()) for number, episode in enumerate(episodes)]
    about = f"{', '.join(args.policies)} with epsilon {args.epsilon:g}, noise {args.noise:g} and seed {args.seed}"
    recorded = _recordable(env)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")  # The author, and so on.
            minari.create_dataset_from_buffers(dataset_id, buffers, recorded, description=about, jpeg_encoding=False)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Half a dataset would pass for a whole one.
        raise
    say(f"Wrote the Minari dataset {dataset_id} in {folder}")


def main() -> None:
    with exit_codes():
        collect(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
