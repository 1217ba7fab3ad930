"""Judge saved policies: by playing them in an environment, or from logged data alone.

In an environment, each policy plays the same seeded episodes. With only --dataset, fitted Q evaluation estimates each
policy's discounted return from the log. A policy that leaves the logged actions is not trusted, and is ranked last.

    python -m tools.evaluate runs/a runs/b --video episodes.mp4
    python -m tools.evaluate runs/a/checkpoints/*.pt --dataset robot.npz
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.registration import EnvSpec
from tqdm import tqdm

import dql
import ppo
from iql import _LONG_EPISODE, _play, _tidily
from plainrl.data.dataset import Dataset
from plainrl.data.loader import read_file
from plainrl.data.minari import read_minari
from plainrl.data.observations import space_parts
from plainrl.data.transitions import build_dataset
from plainrl.envs import views
from plainrl.errors import (
    TrainingError,
    UsageError,
    check_range,
    exit_codes,
    flag,
    optional_package,
    require,
    say,
    warn,
)
from plainrl.evaluation import matching
from plainrl.evaluation.fqe import TARGET_UPDATE_RATE, Log, Settings, _check_size, discounted_returns
from plainrl.files import at_home, check_output, write_file
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy, _acting, _choose_env, _EnvKwargs, _load_policies, _make_env, check_fit
from plainrl.scripts import _use_threads

D4RL_RETURNS = {  # Of a random and an expert policy, from d4rl/infos.py.
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}
FALLBACK_TIME_LIMIT = _LONG_EPISODE  # Steps that are shown of an episode with no time limit.
Row = dict[str, Any]


@dataclass
class Args:
    policies: tyro.conf.Positional[tuple[Path, ...]]  # Run folders, .pt2 files or checkpoints.
    env_id: str | None = None  # Environment to play in, or module:Name-v0. Without --dataset, the policies' own.
    episodes: int = 100  # Episodes for each policy.
    reference_returns: tuple[float, float] | None = None  # The returns that score 0 and 100. Else Minari's or D4RL's.
    video: Path | None = None  # Record each policy's first episodes, one after another, in this .mp4 file.
    window: bool = False  # Show those episodes in a live window.
    show_episodes: int = 1  # How many episodes of each policy to record or show.

    dataset: str | None = None  # An .npz or HDF5 file, or a Minari id or folder, for fitted Q evaluation.
    episode_ends: Literal["auto", "terminal", "cut"] = "auto"  # Overrule the file: take every episode end as this.
    fqe: Settings = field(default_factory=Settings)

    time_limit: int | None = None  # Steps after which episodes are, or were, cut off. Else the environment's limit.
    seed: int = 0  # Seed of everything random. 0 plays the episodes that the scripts evaluate on.
    threads: int = 1  # CPU threads.
    json: Path | None = None  # Also write the results to this .json file.
    overwrite: bool = False  # Replace the video and the JSON file if they exist.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.
    env_kwargs: _EnvKwargs = None  # Options of the environment, as in '{"g": 3.0}'. Else the run's.


@_tidily
def evaluate(args: Args) -> dict[str, Any]:
    """Print the results and return them: a row for each policy in the order given, and what the log itself earned."""
    check_args(args := at_home(args, "dataset", "video", "json"))
    _use_threads(args)
    policies = _load_policies(args.policies, args.script)
    rows: list[Row] = [{"policy": policy.name} for policy in policies]
    results: dict[str, Any] = {"policies": rows}
    plays = args.dataset is None or args.env_id or args.video or args.window or args.env_kwargs is not None

    if not plays:
        data, _ = read_dataset(args, policies, args.time_limit)
    else:
        env_id, options = _choose_env(args.env_id, args.env_kwargs, policies)
        args = replace(args, env_kwargs=options)
        with ExitStack() as stack:
            env = stack.enter_context(closing(limited_env(env_id, policies, args.time_limit, options)))
            data, recorded = read_dataset(args, policies, env.time_limit) if args.dataset else (None, {})
            if args.video or args.window:
                env.close()  # A real machine can be open only once.
                show(args, env_id, policies, env.time_limit)
                env = stack.enter_context(closing(limited_env(env_id, [], args.time_limit, options)))
            references = args.reference_returns or known_references(env, recorded)
            results |= {"env_id": getattr(env_id, "id", env_id), "env_kwargs": options}
            results |= {"episodes": args.episodes, "reference_returns": references}
            for row, policy in zip(rows, policies, strict=True):
                returns, successes = _scores(policy, env, args.episodes, args.seed)
                row |= summarize(returns, references)
                if any(success is not None for success in successes):
                    row["success"] = float(np.mean([bool(np.all(success)) for success in successes]))
            print_returns(results)
    if data is not None:
        results["log"] = estimate(args, data, policies, rows)
        print_estimates(results, args.fqe)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        write_file(args.json, json.dumps(results, indent=2))
    return results


def check_args(args: Args) -> None:
    require(args.policies, "no policy was given; name a run folder, a .pt2 file or a checkpoint.")
    check_range(args, "(0, inf)", "time_limit")
    check_range(args, "(0, 1000000]", "episodes", "show_episodes")
    check_range(args, "[0, 4294967296)", "seed")
    check_range(args, "(-inf, inf)", "reference_returns")
    nested = SimpleNamespace(**{f"fqe.{name}": value for name, value in vars(args.fqe).items()})
    check_range(nested, "(0, 1e18)", "fqe.steps", "fqe.seeds", "fqe.hidden_sizes", "fqe.batch_size", "fqe.lr")
    _check_size(args.fqe, inputs=1)
    check_range(nested, "[0, 0.9999]", "fqe.gamma")
    if args.reference_returns:
        worst, expert = args.reference_returns
        require(worst < expert, "--reference-returns needs a random policy's return, then an expert's higher one.")
    require(not (args.video and args.window), "an environment renders in one way; give --video or --window.")
    if args.video:
        check_output(args.video, ".mp4", args.overwrite)
        for package in "imageio", "imageio_ffmpeg":
            optional_package(package, "imageio imageio-ffmpeg")
    if args.json:
        check_output(args.json, ".json", args.overwrite)


def print_table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    """The last column is the policy's name, which may be long."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    for *cells, name in [header, *lines]:
        say("  ".join([*map(str.rjust, cells, widths), name]))


# In an environment


def limited_env(
    env_id: str | EnvSpec,
    policies: Sequence[SavedPolicy],
    time_limit: int | None,
    options: dict[str, Any] | None = None,
) -> ppo.FlatEnv:
    """Without a time limit it may still end its episodes by itself; if they never end, play() cuts them short."""
    return _make_env(env_id, policies, time_limit, options or {})


def _scores(policy: SavedPolicy, env: ppo.FlatEnv, episodes: int, seed: int) -> tuple[np.ndarray, Sequence[Any]]:
    """Each episode's return and report of success, if any, by the scripts' own loop."""
    first = 1_000_000 * (seed + 1)
    seeds = tqdm(range(first, first + episodes), f"Playing {policy.name}", leave=False, unit="episode", disable=None)
    with torch.inference_mode(), own_randomness(seed):
        view = views.seen_by(policy, env)
        loop = dql.ChunkedEnv(env, policy.obs_shape) if view is env else view
        played = _play(_acting(policy, env.spaces), loop, seeds)
    returns, _, successes = zip(*played, strict=True)
    if not np.isfinite(returns).all():
        raise TrainingError(f"an episode of {policy.name} has no finite return; check the environment's rewards.")
    return np.array(returns), successes


def play(policy: SavedPolicy, env: ppo.FlatEnv, episodes: int, seed: int) -> np.ndarray:
    return _scores(policy, env, episodes, seed)[0]


def confidence_interval(returns: np.ndarray) -> list[float]:
    """A 95% percentile bootstrap interval of the mean. Returns are often far from normal: most succeed, a few fail."""
    rng = np.random.default_rng(0)
    means = [rng.choice(returns, len(returns)).mean() for _ in range(4_000)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def summarize(returns: np.ndarray, references: Sequence[float] | None) -> Row:
    row: Row = {"return": float(returns.mean()), "interval": confidence_interval(returns) if len(returns) > 1 else None}
    if references:
        worst, expert = references
        row["score"] = 100 * (row["return"] - worst) / (expert - worst)
    return row | {"returns": returns.tolist()}


def known_references(env: gym.Env, recorded: dict[str, Any]) -> tuple[float, float] | None:
    """Those in a Minari dataset's metadata, if it was made for this environment; else D4RL's."""
    if (spec := env.unwrapped.spec) is None:
        return None
    made_for = json.loads(recorded.get("eval_env_spec") or recorded.get("env_spec") or "{}").get("id")
    if made_for == spec.id and "ref_max_score" in recorded:
        return recorded["ref_min_score"], recorded["ref_max_score"]
    return D4RL_RETURNS.get(spec.name) if spec.namespace is None else None


def print_returns(results: dict[str, Any]) -> None:
    references, rows, lines = results["reference_returns"], results["policies"], []
    extras = {name: form for name, form in {"score": ".1f", "success": ".1%"}.items() if any(name in r for r in rows)}
    for row in rows:
        interval = "{:.5g} to {:.5g}".format(*row["interval"]) if row["interval"] else "-"
        more = [format(row[name], form) if name in row else "-" for name, form in extras.items()]
        lines.append([f"{row['return']:.5g}", interval, *more, row["policy"]])
    options = f" with {json.dumps(results['env_kwargs'])}" if results.get("env_kwargs") else ""
    say(f"Mean return in {results['env_id']}{options} over {results['episodes']:,} episodes:")
    print_table(["return", "95% interval", *extras, "policy"], lines)
    if references:
        say("The score is 0 at a return of {:g} and 100 at {:g}.".format(*references))


# Watching


class Filmed(gym.Wrapper):
    """Hands over a frame after every reset and step, including those inside a chunk."""

    def __init__(self, env: gym.Env, add_frame: Callable[[Any], None]) -> None:
        super().__init__(env)
        self.add_frame = add_frame

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = self.env.reset(seed=seed, options=options)
        self.add_frame(self.env.render())
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        result = self.env.step(action)
        self.add_frame(self.env.render())
        return result


@contextmanager
def video_writer(path: Path, fps: float) -> Iterator[Callable[[Any], None]]:
    """Frames stream to the encoder, and the file appears only once it is whole."""
    import imageio.v2 as imageio

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "video.mp4")
        with imageio.get_writer(partial, fps=fps, macro_block_size=2) as writer:  # H.264 needs even sides.
            yield writer.append_data  # type: ignore[attr-defined]
        partial.replace(path)
    say(f"Wrote {path}")


def show(args: Args, env_id: str | EnvSpec, policies: Sequence[SavedPolicy], time_limit: int | None) -> None:
    """Play each policy's first episodes for the eye. This comes first, so that a missing renderer costs no waiting."""
    mode, option = ("rgb_array", "--video") if args.video else ("human", "--window")
    with ExitStack() as stack:
        try:
            options = (args.env_kwargs or {}) | {"render_mode": mode}
            env = stack.enter_context(closing(_make_env(env_id, [], time_limit or FALLBACK_TIME_LIMIT, options)))
            require(mode in env.metadata.get("render_modes", ()), f"it has no render mode {mode}")
            env.render()
        except Exception as error:  # Each renderer has errors of its own.
            remedy = f"Install its renderer (MuJoCo without a display needs MUJOCO_GL=egl or osmesa), or drop {option}."
            raise UsageError(f"cannot render {getattr(env_id, 'id', env_id)} ({error}). {remedy}") from error
        if args.video:
            add_frame = stack.enter_context(video_writer(args.video, env.metadata.get("render_fps", 30)))
            env = views.numeric(Filmed(env.env, add_frame))
        for policy in policies:
            say(f"{'Recording' if args.video else 'Showing'} {policy.name}")
            play(policy, env, args.show_episodes, args.seed)


# From logged data


def read_dataset(
    args: Args, policies: Sequence[SavedPolicy], time_limit: int | None
) -> tuple[Dataset | None, dict[str, Any]]:
    """The transitions, checked against every policy; and a Minari dataset's metadata."""
    source, spaces = str(args.dataset), policies[0].spaces
    for policy in (policy for policy in policies if views.has_view(policy.settings)):
        problem = f"{policy.name} uses pictures, stacks, chosen members or a mask, which estimates from a log do not"
        raise UsageError(f"{problem}; drop --dataset, and play it in an environment.")
    arrays, minari = (read_file(Path(source)), None) if Path(source).is_file() else read_minari(source)
    one_hot = any(part["one_hot_start"] is not None for part in spaces.obs_parts)  # A file may hold the bare ids.
    parts = space_parts(minari.observation_space) if minari else spaces.obs_parts if one_hot else None
    own = matching.trained_on(policies, source)
    data = build_dataset(arrays, parts, *_episode_options(args, own, time_limit))
    checksum = data.facts()["data_checksum"] if own else None
    if other := next((each for each in own if each.settings.get("data_checksum") not in (None, checksum)), None):
        problem = f"{source} does not give the transitions that {other.name} was trained on"
        warn(f"{problem}. If it is the same data, check --time-limit, --episode-ends and --env-id.")
    matching.adopt_vocabulary(policies[0], data, source)
    matching.adopt_action_table(policies[0], data)
    stated = data.discrete or (minari and isinstance(minari.action_space, gym.spaces.Discrete))
    data.discrete = bool(stated or (spaces.discrete and (data.action % 1 == 0).all()))
    for policy in policies:
        check_fit(policy, data.obs_parts, data.action.shape[1], source, "check --dataset")
        matching.check_columns(policy, data, source)
        kinds = ["discrete" if discrete else "continuous" for discrete in (policy.spaces.discrete, data.discrete)]
        problem = f"{policy.name} gives {kinds[0]} actions and {source} holds {kinds[1]} ones"
        require(policy.spaces.discrete == data.discrete, f"{problem}; check --dataset.")
        needs_order = policy.act_steps > 1 or len(policy.obs_shape) > 1
        problem = f"{policy.name} uses chunks or a history, which need rows in time order"
        require(data.returns is not None or not needs_order, f"{problem}; give a --dataset that is not shuffled.")
    return data, minari.storage.metadata if minari else {}


def _episode_options(args: Args, own: Sequence[SavedPolicy], time_limit: int | None) -> tuple[int | None, str]:
    """--time-limit and --episode-ends as given, else as the first run on this dataset had them."""
    taken: dict[str, Any] = {}
    for name, unset in ("time_limit", None), ("episode_ends", "auto"):
        if own and getattr(args, name) == unset and (value := own[0].settings.get(name, unset)) != unset:
            say(f"Reading {args.dataset} with {flag(name)} {value}, as {own[0].name} did.")
            taken[name] = value
    return taken.get("time_limit", time_limit), taken.get("episode_ends", args.episode_ends)


def spread(values: np.ndarray) -> Row:
    std = float(values.std(ddof=1)) if len(values) > 1 else None
    return {"value": float(values.mean()), "value_std": std, "values": values.tolist()}


def estimate(args: Args, data: Dataset, policies: Sequence[SavedPolicy], rows: list[Row]) -> Row | None:
    """Add each policy's verdict, estimate and rank to its row, and return the log's own estimate."""
    log = Log(data, args.fqe, args.seed)
    for row, policy in zip(rows, policies, strict=True):
        row |= log.verdict(policy)._asdict()
    if data.about.get("no_rewards"):
        for row in rows:
            row |= {"value": None, "value_std": None, "values": [], "stray": None, "rank": None}
        return None
    if data.returns is None:
        say("Shuffled rows show no episode starts: values are means over all rows, and the log's own is left out.")
    if args.fqe.gamma ** (args.fqe.steps * TARGET_UPDATE_RATE) > 0.1 and not data.terminated.all():
        warn("the fit ends before distant rewards have reached Q; raise --fqe.steps, or lower --fqe.gamma.")
    for number, (row, policy) in enumerate(zip(rows, policies, strict=True), 1):
        values, stray = log.policy_value(policy)
        row |= spread(values) | {"stray": stray}
        say(f"Fitted {number} of {len(policies)}: {policy.name}")
    for rank, row in enumerate(sorted(rows, key=lambda row: (not row["trusted"], -row["value"])), 1):
        row["rank"] = rank
    own = log.logged_value()
    if own is None:
        return None
    return spread(own) | {"discounted_return": float(discounted_returns(data, args.fqe.gamma).mean())}


def print_estimates(results: dict[str, Any], settings: Settings) -> None:
    def cells(row: Row) -> list[str]:
        return [f"{row['value']:.4g}", "-" if row["value_std"] is None else f"{row['value_std']:.3g}"]

    def verdict(row: Row) -> list[str]:
        share = "-" if row["off_log"] is None else f"{row['off_log']:.1%}"
        return [share, "yes" if row["trusted"] else "no", row["policy"]]

    rows, own = sorted(results["policies"], key=lambda row: row["rank"] or row["off_log"] or 0), results["log"]
    if rows[0]["value"] is None:
        say("The log has no rewards, so there are no values to estimate. How near the policies stay to its actions:")
        print_table(["off log", "trusted", "policy"], [verdict(row) for row in rows])
    else:
        lines = [[str(row["rank"]), *cells(row), *verdict(row)] for row in rows]
        lines += [["", *cells(own), "", "", "(the logged policy)"]] if own else []
        say(f"Estimated return, discounted by {settings.gamma:g}, with its deviation over {settings.seeds} seeds:")
        print_table(["rank", "value", "std", "off log", "trusted", "policy"], lines)
        if own:
            say(f"The logged episodes earned {own['discounted_return']:.4g}, discounted likewise.")
        say("Trust the order more than the values. An untrusted policy's value is a guess, and it is ranked last.")
    for row in rows:
        if not row["trusted"]:
            say(f"Not trusted: {row['policy']}: {row['reason']}.")


def main() -> None:
    with exit_codes():
        evaluate(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
