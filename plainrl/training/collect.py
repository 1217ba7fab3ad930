"""Make a dataset for the offline scripts by playing saved policies, or a random one, in an environment.

Several policies share the steps equally, in the order given. The word `random` stands for uniformly random actions.

    plainrl collect runs/expert --epsilon 0.2 --steps 20000 --out expert.npz
    plainrl collect random runs/a/checkpoints/step_20000.pt runs/a --noise 0.1 --minari-id me/mixed-v0
"""

import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from tqdm import tqdm

from plainrl.data.dataset import Dataset
from plainrl.data.npz import write_npz
from plainrl.envs.chunks import ChunkedEnv
from plainrl.envs.flat import FlatEnv
from plainrl.envs.spaces import leaves
from plainrl.envs.views import has_view, is_picture
from plainrl.errors import check_memory, check_range, require, say, warn
from plainrl.files import at_home, check_output
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.environments import acting, choose_env, env_for, view_of
from plainrl.runs.memory import step
from plainrl.runs.policies import SavedPolicy, load_policies
from plainrl.runs.threads import use_threads
from plainrl.training.recording import Episode, Explorer, Recorder
from plainrl.training.signals import HANG_UP, on_signals
from plainrl.training.writing import flat_dataset, minari_folder, write_members, write_minari


@dataclass
class Args:
    policies: tyro.conf.Positional[tuple[str, ...]]  # Run folders, .pt2 files, checkpoints, or the word random.
    out: Path | None = None  # The .npz file to write.
    minari_id: str | None = None  # The local Minari dataset to write, such as me/pendulum/mixed-v0.
    env_id: str | None = None  # Environment to play in, or module:Name-v0. By default the policies' own.
    steps: int = 100_000  # Transitions, over all policies.
    epsilon: float = 0.0  # Share of steps that take a uniformly random action.
    noise: float = 0.0  # Deviation of the Gaussian noise on continuous actions, where 1 is half the action's range.
    time_limit: int | None = None  # Steps after which an episode is cut off. Else the environment's limit.
    seed: int = 0  # Seed of everything random.
    threads: int = 1  # CPU threads.
    overwrite: bool = False  # Replace the .npz file if it exists.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.
    env_kwargs: dict[str, Any] | None = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.
    action_mask: bool = False  # Keep the masks, and draw only legal actions. Always so for a masked policy.


def collect(args: Args) -> Dataset:
    """Play the policies, print what the data holds, and write it."""
    check_args(args := at_home(args, "out"))
    use_threads(args)
    names = [name for name in args.policies if name != "random"]
    policies = load_policies([Path(name) for name in names], args.script)
    alike = len({policy.wrap is None for policy in policies}) < 2
    require(alike, "an edited script may wrap the environment; collect from its runs apart from the others.")
    env_id, options = choose_env(args.env_id, args.env_kwargs, policies)
    with own_randomness(args.seed), closing(env_for(env_id, policies, args.time_limit, options)) as env:
        check_env(args, env)
        masked = uses_masks(args, policies)
        episodes: list[Episode] = []
        with on_signals(lambda *_: None, signal.SIGTERM, *HANG_UP):  # Once the playing is over, the writing finishes.
            try:
                with on_signals(lambda number, _: sys.exit(128 + number), signal.SIGTERM, *HANG_UP):
                    for episode in play(args, dict(zip(names, policies, strict=True)), env, masked):
                        episodes.append(episode)
            except BaseException:
                if episodes:
                    steps = f"{len(write(args, episodes, policies, env).obs):,} of {args.steps:,} steps"
                    warn(f"stopped early, and wrote the {len(episodes):,} finished episodes: {steps}.")
                raise
            return write(args, episodes, policies, env)


def play(args: Args, saved: Mapping[str, SavedPolicy], env: FlatEnv, masked: bool) -> Iterator[Episode]:
    """Each episode, once its last step has passed the checks."""
    torch.manual_seed(args.seed)
    rng, idle = np.random.default_rng(args.seed), torch.zeros(1, env.spaces.act_dim)
    with tqdm(total=args.steps, unit="step", leave=False, disable=None) as bar:
        recorder = Recorder(env.env, bar.update, env.spaces.choices if masked else None)
        for index, name in enumerate(args.policies):
            act: Callable[..., Any]
            if policy := saved.get(name):
                is_limited = (args.epsilon or args.noise) and has_targets(policy)
                bounds = partial(reach, policy, view_of(policy, env), recorder) if is_limited else None
                noisy = FlatEnv(Explorer(recorder, args.epsilon, args.noise, rng, bounds))
                loop: Any = view_of(policy, noisy)
                loop = ChunkedEnv(loop, policy.obs_shape) if hasattr(policy.module, "obs_shape") else loop
                act = acting(policy, env.spaces)
            else:  # The Explorer replaces every action.
                loop, act = FlatEnv(Explorer(recorder, 1.0, 0.0, rng, None)), lambda _: idle
            recorder.steps_left = steps = len(range(index, args.steps, len(args.policies)))
            returns = []
            while recorder.steps_left:
                returns.append(play_episode(act, loop, int(rng.integers(2**31)), policy.state_size if policy else 0))
                yield recorder.episodes.pop()
            say(f"{name}: {steps:,} steps, {len(returns):,} episodes, mean return {np.mean(returns):,.1f}")


@torch.inference_mode()
def play_episode(act: Callable[..., Any], env: FlatEnv | ChunkedEnv, seed: int, state_size: int) -> float:
    (obs, _), state = env.reset(seed=seed), torch.zeros(1, state_size)
    terminated = truncated = False
    while not (terminated or truncated):
        action, state = step(act, torch.from_numpy(obs)[None], state)
        obs, _, terminated, truncated, _ = env.step(action[0].numpy())
    return env.episode_return


def reach(policy: SavedPolicy, env: FlatEnv, recorder: Recorder) -> np.ndarray:
    """The lowest and highest action that a policy with position targets may give from the present position."""
    obs = env.flatten(recorder.observations[-1])
    history = torch.from_numpy(obs).expand(2, *[1] * hasattr(policy.module, "obs_shape"), -1)
    ends = torch.tensor([-1.0, 1.0]).view(2, *[1] * (history.ndim - 1))
    bounds: Any = policy.module.bounds
    actions = bounds.from_unit(ends, history).reshape(2, -1, env.spaces.act_dim)[:, 0].numpy()
    return actions.clip(env.spaces.low, env.spaces.high).reshape(2, *env.action_space.shape or ())


def has_targets(policy: SavedPolicy) -> bool:
    columns = getattr(getattr(policy.module, "bounds", None), "columns", None)
    return columns is not None and bool((columns >= 0).any())


def shows_pictures(env: FlatEnv) -> bool:
    return any(is_picture(leaf) and leaf.dtype.itemsize == 1 for leaf in leaves(env.env.observation_space).values())


def notes(policies: Sequence[SavedPolicy], env: FlatEnv) -> dict[str, Any]:
    """What the first policy that knows anything of its columns knows."""
    if not (policy := next((each for each in policies if each.about), None)):
        return {}
    about = dict(policy.about)
    if acting(policy, env.spaces) is not policy.module:  # The environment got the columns, and not their ids.
        del about["action_table"]
        about.pop("action_names", None)
        about |= {"action_names": names} if (names := about.pop("action_columns", None)) else {}
    return about


def write(args: Args, episodes: Sequence[Episode], policies: Sequence[SavedPolicy], env: FlatEnv) -> Dataset:
    """Members stay apart where a view may be wanted. A policy that flattens pictures gets flat data."""
    viewed = any(has_view(policy.settings) for policy in policies) if policies else shows_pictures(env)
    if viewed or episodes[0].masks:
        data = write_members(args.out, episodes, env)
    else:
        data = flat_dataset(episodes, env)
        data.about = notes(policies, env)
        if args.out:
            write_npz(args.out, data)
    if args.out:
        say(f"Wrote {args.out}")
    if args.minari_id:
        about = f"{', '.join(args.policies)} with epsilon {args.epsilon:g}, noise {args.noise:g} and seed {args.seed}"
        write_minari(args.minari_id, episodes, env.env, about)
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
        minari_folder(args.minari_id)


def check_env(args: Args, env: FlatEnv) -> None:
    spaces = env.spaces
    require(not (args.noise and spaces.discrete), "--noise is for continuous actions; use --epsilon.")
    if args.noise or args.epsilon or "random" in args.policies:
        unbounded = np.flatnonzero(~np.isfinite(np.subtract(spaces.high, spaces.low))).tolist()
        problem = f"random actions and noise need finite bounds, which the action dimensions {unbounded} lack"
        require(not unbounded, f"{problem}; bound the environment's action space.")
    flat_actions = isinstance(env.action_space, gym.spaces.Box | gym.spaces.Discrete)
    require(flat_actions or not args.minari_id, "the scripts read no MultiDiscrete Minari data; use --out alone.")
    copies = 4 if shows_pictures(env) else 24  # Bytes for each value.
    check_memory(copies * args.steps * (spaces.obs_dim + spaces.act_dim), "cpu", "the dataset", "lower --steps")


def uses_masks(args: Args, policies: Sequence[SavedPolicy]) -> bool:
    masked = [policy.settings.get("action_mask") for policy in policies]
    if not (args.action_mask or any(masked)):
        return False
    remedy = "collect them apart" if any(masked) else "drop --action-mask"
    require(all(masked), f"some of the policies know no mask, and would act illegally; {remedy}.")
    require(not args.minari_id, "the scripts read no masks from Minari data; use --out alone.")
    return True


def main(words: Sequence[str]) -> None:
    collect(parse_args(Args, __doc__, words))
