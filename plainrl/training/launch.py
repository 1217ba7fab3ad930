"""`plainrl iql FLAGS` and its siblings: a script, with the package's loader and adapters in front of it."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from plainrl import scripts
from plainrl.envs.batches import make_batch
from plainrl.envs.making import Maker, find_spec
from plainrl.envs.native import NativeEnvs
from plainrl.envs.spaces import choices_of, leaves
from plainrl.envs.views import parts_seen
from plainrl.errors import Interrupted, UsageError, exit_with, flag, require, say
from plainrl.files import write_file
from plainrl.flags import command
from plainrl.runs.rebuild import is_stock
from plainrl.runs.stored import FORMAT_VERSION
from plainrl.runs.threads import use_threads
from plainrl.training import arguments, offline, resuming
from plainrl.training.libraries import chosen_libraries

Inputs = dict[str, Any]  # What a script's train takes beside its Args.
USAGE = "name an edited copy of a script, and then its flags: plainrl train FILE.py --steps 1000"


class Noting(gym.Wrapper):
    """Notes the members of the observation for the run, at the first reset: some environments know them only then."""

    def __init__(self, maker: Maker, notes: dict[str, Any], /, **options: Any) -> None:
        super().__init__(maker(**options))
        self.settings = maker.settings
        self.notes = notes

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        if not self.notes:
            with suppress(UsageError, AttributeError):  # The script says what is wrong with its spaces.
                choices = sum(choices_of(self.action_space))
                self.notes["observations"] = parts_seen(leaves(self.observation_space), self.settings, choices)
        return result


def env_inputs(script: ModuleType, args: Any) -> Inputs:
    """For a script that plays, or that makes its own random log."""
    if not args.env_id:
        return {}
    maker = Maker(args.env_id, asdict(args))
    if scripts.is_named(script):  # Its make_env may change the members.
        return {"env": maker}
    notes: dict[str, Any] = {}
    return {"env": partial(Noting, maker, notes), "notes": notes}


def native_envs(script: ModuleType, args: Any) -> NativeEnvs:
    settings = asdict(args)
    for name in "workers", "single_env":
        require(not settings[name], f"--vector native makes --env-id as one batch; drop {flag(name)}.")
    with ExitStack() as on_failure:  # From then on the script closes it.
        if scripts.is_named(script):
            bare = on_failure.enter_context(Maker(args.env_id, settings)(**args.env_kwargs))
            problem = "the wrappers of make_env cannot reach a native batch"
            require(script.make_env(args, lambda **_: bare) is bare, f"{problem}; drop --vector native.")
            bare.close()
        batch = make_batch(find_spec(args.env_id), args.num_envs, args.env_kwargs)
        on_failure.enter_context(closing(batch))
        envs = NativeEnvs(batch, settings)
        on_failure.pop_all()
    return envs


@contextmanager
def importable(script: ModuleType) -> Iterator[None]:
    """A copy finds the modules beside it, as under `python FILE.py`, and a worker that is not forked finds the copy."""
    file = Path(str(script.__file__))
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, f"{script.__name__}.py"))
        sys.path += [str(file.parent), folder] if scripts.is_named(script) else [folder]
        try:
            yield
        finally:
            sys.path.remove(folder)


def resumed(script: ModuleType, args: Any) -> tuple[Any, dict[str, Any]]:
    """The Args for going on with a run, and that run's notes."""
    folder = Path(args.run_dir or resuming.find_run(script, args)).expanduser()
    resuming.check_format(folder)
    saved = resuming.newest_checkpoint(folder)
    settings = saved.get("settings", {})
    remedy = command("finetune", "--resume", "--run-dir", folder)
    require("data_seed" not in settings, f"{folder} is a run of fine-tuning; resume it with: {remedy}")
    if settings and not scripts.is_named(script) and settings["algorithm"] == script.ALGORITHM:
        remedy = f"resume it with: {command('train', folder / 'script.py', '--resume', '--run-dir', folder)}"
        require(is_stock(settings), f"{folder} was made by an edited script; {remedy}")
    kept = {"sorted_members": True} if settings.get("sorted_members") else {}
    return arguments.extended(args, {"run_dir": str(folder), **kept}), saved.get("notes", {})


def launch(script: ModuleType, args: Any, **more: Any) -> dict[str, Any]:
    """Train as the script's own train(args) does, and return the summary. `more` are the package's own flags."""
    if more:
        script, args = arguments.choose(script, vars(args) | more)
    use_threads(args)
    with ExitStack() as stack:
        stack.enter_context(scripts.own_errors(script))
        stack.enter_context(importable(script))
        notes: dict[str, Any] = {}
        if args.resume:
            args, notes = resumed(script, args)
        args = stack.enter_context(chosen_libraries(script, args))
        is_offline = arguments.takes(script, "data")
        if not is_offline and vars(args).keys() & {"vector", "action_low", "action_high"}:
            default = "CartPole-v1" if hasattr(args, "num_envs") else "Pendulum-v1"  # As the scripts have them.
            args = replace(args, env_id=args.env_id or default)
        if is_offline and offline.needs_package(args):
            args, inputs = offline.inputs(stack, script, args, notes)
        else:
            inputs = env_inputs(script, args)
        if getattr(args, "vector", None) == "native":
            inputs["envs"] = native_envs(script, args)
        return with_score(script.train(args, **inputs))


def with_score(summary: dict[str, Any]) -> dict[str, Any]:
    """Add eval_score, from 0 for a random policy to 100 for an expert, if the dataset gave their returns."""
    if summary.get("reference_returns") and "eval_return" in summary:
        worst, expert = summary["reference_returns"]
        summary["eval_score"] = 100 * (summary["eval_return"] - worst) / (expert - worst)
        write_file(Path(summary["run_dir"], "summary.json"), json.dumps(summary, indent=2))
    return summary


def load_copy(file: str) -> ModuleType:
    script = scripts.load_file(file)
    is_current = getattr(script, "FORMAT_VERSION", 0) == FORMAT_VERSION and hasattr(script, "train")
    require(is_current, f"{file} is no copy of one of today's scripts; start it with python, or edit a new copy.")
    return script


@contextmanager
def showing_how_to_resume(*start: str) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        number, folder = stop.args
        exit_with(128 + number, f"Stopped. To go on: {command(*start, '--resume', '--run-dir', folder)}")


def main(name: str, words: Sequence[str]) -> None:
    start = [name]
    if name != "train":
        script = scripts.load(name.replace("-", "_"))
    elif words and words[0] in ("-h", "--help"):
        return say(f"usage: {USAGE}\nplainrl train FILE.py --help lists that file's flags.")
    else:
        require(words and not words[0].startswith("--"), f"{USAGE}.")
        start.append(words[0])
        script = load_copy(words[0])
        words = words[1:]
    with showing_how_to_resume(*start):
        launch(*arguments.parse(script, words))
