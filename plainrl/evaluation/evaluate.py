"""Judge saved policies: by playing them in an environment, or from logged data alone.

In an environment, each policy plays the same seeded episodes. With --dataset, each policy is compared with whatever
made the log, and gets a verdict: better, worse or cannot tell.

    plainrl evaluate runs/a runs/b --video episodes.mp4
    plainrl evaluate runs/a/checkpoints/*.pt --dataset plant.npz --plot plant.png
"""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import tyro
from gymnasium.envs.registration import EnvSpec

from plainrl.data.dataset import Dataset
from plainrl.envs.flat import FlatEnv
from plainrl.errors import WARNED, check_range, optional_package, require, say
from plainrl.evaluation.estimate import estimate
from plainrl.evaluation.fqe import Settings, check_size
from plainrl.evaluation.matching import read_log
from plainrl.evaluation.play import LONG_EPISODE, play_policy
from plainrl.evaluation.scores import known_references, summarize
from plainrl.evaluation.tables import print_estimates, print_returns
from plainrl.evaluation.watching import watched
from plainrl.files import at_home, check_output, write_file
from plainrl.flags import command, parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.environments import Options, choose_env, env_for, env_name
from plainrl.runs.policies import SavedPolicy, load_policies
from plainrl.runs.threads import use_threads


@dataclass
class Args:
    policies: tyro.conf.Positional[tuple[Path, ...]]  # Run folders, .pt2 files or checkpoints.
    env_id: str | None = None  # Environment to play in, or module:Name-v0. Without --dataset, the policies' own.
    episodes: int = 100  # Episodes for each policy.
    reference_returns: tuple[float, float] | None = None  # The returns that score 0 and 100. Else Minari's or D4RL's.
    video: Path | None = None  # Record each policy's first episodes, one after another, in this .mp4 file.
    window: bool = False  # Show those episodes in a live window.
    show_episodes: int = 1  # How many episodes of each policy to record or show.

    dataset: str | None = None  # The log to judge from: an .npz or HDF5 file, or a Minari id or folder.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.
    plot: Path | None = None  # Draw a stretch of a log without terminals, and what each policy would do, in this .png.
    simulator_steps: int | None = None  # Updates of the simulator for such a log. By default up to 4,000, by its size.
    fqe: Settings = field(default_factory=Settings)

    time_limit: int | None = None  # Steps after which episodes are, or were, cut off. Else the environment's limit.
    seed: int = 1  # Seed of everything random. 0 plays the episodes on which a run chose its policy_best.pt2.
    threads: int = 1  # CPU threads.
    json: Path | None = None  # Also write the results to this .json file.
    overwrite: bool = False  # Replace the video, the plot and the JSON file if they exist.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.
    env_kwargs: dict[str, Any] | None = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.


def evaluate(args: Args) -> dict[str, Any]:
    """Print the results and return them: a row for each policy in the order given, and what the log itself earned."""
    args = at_home(args, "dataset", "video", "json", "plot")
    check_args(args)
    use_threads(args)
    WARNED.clear()
    policies = load_policies(args.policies, args.script)
    results: dict[str, Any] = {"policies": [{"policy": policy.name} for policy in policies]}
    with own_randomness(args.seed):
        if args.dataset is None or args.env_id or args.video or args.window or args.env_kwargs is not None:
            data = score_in_env(args, policies, results)
            print_returns(results)
        else:
            data, _ = read_log(args.dataset, policies, args.time_limit, args.episode_ends, None)
        if data is not None:
            results["log"] = estimate(data, policies, results["policies"], args)
            print_estimates(results, args.fqe.gamma)
            say_what_would_settle_it(args, policies, results)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        write_file(args.json, json.dumps(results, indent=2))
    return results


def say_what_would_settle_it(args: Args, policies: Sequence[SavedPolicy], results: dict[str, Any]) -> None:
    words = [row["policy"] for row in results["policies"] if row["verdict"] == "unknown"]
    if not words or "env_id" in results:
        return
    if not policies[0].settings.get("env_id"):
        words += ["--env-id", "your_module:YourEnv-v0"]
    if args.script:
        words += ["--script", args.script]
    compare = ""
    if results["log"]:
        trial = results["log"]["trial"]
        compare = f" and compare their mean return with the log's {trial['return']:.4g}"
        words += ["--episodes", trial["episodes"]]
        if trial["time_limit"]:
            words += ["--time-limit", trial["time_limit"]]
    say(f"To settle it, play real episodes{compare}: {command('evaluate', *words)}")


def score_in_env(args: Args, policies: Sequence[SavedPolicy], results: dict[str, Any]) -> Dataset | None:
    """Add the returns to the results. The dataset, if any, is read first, by the environment's time limit."""
    env_id, options = choose_env(args.env_id, args.env_kwargs, policies)
    data = None
    recorded: dict[str, Any] = {}
    groups = [list(group) for _, group in groupby(policies, lambda policy: policy.wrap)]  # By their wrappers.
    scores = []
    for group in groups:
        with ExitStack() as stack:
            env = stack.enter_context(env_for(env_id, group, args.time_limit, options))
            if args.dataset is not None and data is None:
                data, recorded = read_log(args.dataset, policies, args.time_limit, args.episode_ends, env.time_limit)
            if args.video or args.window:  # Before the scores, so that a missing renderer costs no waiting.
                require(len(groups) == 1, "an edited script's runs are shown one by one; name only one.")
                env.close()  # A real machine can be open only once.
                show(args, env_id, options, group, env.time_limit or LONG_EPISODE)
                env = stack.enter_context(env_for(env_id, group, args.time_limit, options))
            references = args.reference_returns or known_references(env, recorded)
            for policy in group:
                scores.append(summarize(play_policy(policy, env, args.episodes, args.seed), references))
    results |= {"env_id": env_name(env_id), "env_kwargs": options}
    results |= {"episodes": args.episodes, "reference_returns": references}
    for row, score in zip(results["policies"], scores, strict=True):
        row |= score
    return data


def show(args: Args, env_id: str | EnvSpec, options: Options, policies: Sequence[SavedPolicy], limit: int) -> None:
    def open_env(mode: str) -> FlatEnv:
        return env_for(env_id, policies, limit, options | {"render_mode": mode})

    with watched(open_env, env_name(env_id), args.video) as env:
        for policy in policies:
            say(f"{'Recording' if args.video else 'Showing'} {policy.name}")
            play_policy(policy, env, args.show_episodes, args.seed)


def check_args(args: Args) -> None:
    require(args.policies, "no policy was given; name a run folder, a .pt2 file or a checkpoint.")
    check_range(args, "(0, inf)", "time_limit", "simulator_steps")
    check_range(args, "(0, 1000000]", "episodes", "show_episodes")
    check_range(args, "[0, 4294967296)", "seed")
    check_range(args, "(-inf, inf)", "reference_returns")
    nested = SimpleNamespace(**{f"fqe.{name}": value for name, value in vars(args.fqe).items()})
    check_range(nested, "(0, 1e18)", "fqe.steps", "fqe.seeds", "fqe.hidden_sizes", "fqe.batch_size", "fqe.lr")
    check_size(args.fqe, inputs=1)
    check_range(nested, "[0, 0.9999]", "fqe.gamma")
    if args.reference_returns:
        worst, expert = args.reference_returns
        require(worst < expert, "--reference-returns needs a random policy's return, then an expert's higher one.")
    require(not (args.video and args.window), "an environment renders in one way; give --video or --window.")
    if args.video:
        check_output(args.video, ".mp4", args.overwrite)
        for package in "imageio", "imageio_ffmpeg":
            optional_package(package, "imageio imageio-ffmpeg")
    if args.plot:
        require(args.dataset, "--plot draws a stretch of a log; give one with --dataset.")
        check_output(args.plot, ".png", args.overwrite)
        optional_package("matplotlib", "matplotlib")
    if args.json:
        check_output(args.json, ".json", args.overwrite)


def main(words: Sequence[str]) -> None:
    evaluate(parse_args(Args, __doc__, words))
