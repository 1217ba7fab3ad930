"""`plainrl iql FLAGS` and its siblings: a script, with the package's loader and adapters in front of it."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from plainrl import scripts
from plainrl.envs.batches import make_batch
from plainrl.envs.making import Maker, find_spec
from plainrl.envs.native import NativeEnvs
from plainrl.errors import UsageError, check_range, exit_with, flag, require, say
from plainrl.flags import command
from plainrl.runs.threads import use_threads
from plainrl.training import arguments, offline
from plainrl.training.starting import started

Inputs = dict[str, Any]  # What a script's train takes beside its Args.
USAGE = "name an edited copy of a script, and then its flags: plainrl train FILE.py --steps 1000"


def offline_inputs(stack: ExitStack, args: Any) -> tuple[Any, Inputs]:
    settings = asdict(args)
    if not args.dataset:
        if settings.get("frame_stack", 1) == 1 and not settings.get("action_mask"):
            return args, {"env": Maker(args.env_id)} if args.env_id else {}
        args = replace(args, env_id=args.env_id or "CartPole-v1", steps=args.steps or 10_000)
        opened = offline.Opened(stack, args.env_id, settings)
        data = offline.load(offline.random_members(opened.flat, args.seed), settings, opened)
        return args, {"data": data, "env": opened.lend()}
    env = offline.evaluation_env(stack, settings)
    return args, {"data": offline.load(args.dataset, settings, env), "env": env.lend() if env else None}


def online_inputs(args: Any) -> tuple[Any, Inputs]:
    settings = asdict(args)
    masked = bool(settings.get("action_mask"))
    if settings.get("vector") != "native":
        return args, {"env": Maker(args.env_id, masked=masked)} if args.env_id else {}
    for name in "workers", "single_env":
        require(not settings[name], f"--vector native makes --env-id as one batch; drop {flag(name)}.")
    check_range(args, "[1, 100000]", "num_envs", "frame_stack")
    args = replace(args, env_id=args.env_id or "CartPole-v1")
    with ExitStack() as on_failure:  # From then on the script closes it.
        batch = on_failure.enter_context(closing(make_batch(find_spec(args.env_id), args.num_envs, args.env_kwargs)))
        envs = NativeEnvs(batch, settings)
        on_failure.pop_all()
    return args, {"env": Maker(args.env_id, native=True, masked=masked), "envs": envs}


@contextmanager
def importable(script: ModuleType) -> Iterator[None]:
    """A copy finds the modules beside it, as under `python FILE.py`, and a worker that is not forked finds the copy."""
    file = Path(str(script.__file__))
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, f"{script.__name__}.py"))
        sys.path += [str(file.parent), folder]
        try:
            yield
        finally:
            sys.path.remove(folder)


def launch(script: ModuleType, args: Any) -> dict[str, Any]:
    """Train as the script's own train(args) does, and return the summary."""
    with ExitStack() as stack:
        if scripts.is_named(script):
            stack.enter_context(importable(script))
        else:
            arguments.check(script, args)
        use_threads(args)
        args = stack.enter_context(started(script, args))
        args, inputs = offline_inputs(stack, args) if arguments.takes(script, "data") else online_inputs(args)
        with scripts.own_errors():
            return script.train(args, **inputs)


def load_copy(file: str) -> ModuleType:
    script = scripts.load_file(file)
    if not all(hasattr(script, name) for name in ("train", "parse_args", "probe", "Interrupted")):
        raise UsageError(f"{file} is no copy of one of today's scripts; start it with python, or edit a new copy.")
    return script


def main(name: str, words: Sequence[str]) -> None:
    if name != "train":
        start, script = [name], scripts.load(name.replace("-", "_"))
    elif words and words[0] in ("-h", "--help"):
        return say(f"usage: {USAGE}\nplainrl train FILE.py --help lists that file's flags.")
    else:
        require(words and not words[0].startswith("--"), f"{USAGE}.")
        start, script, words = [name, words[0]], load_copy(words[0]), words[1:]
    try:
        launch(script, arguments.parse(script, words))
    except script.Interrupted as stop:
        number, folder = stop.args
        exit_with(128 + number, f"Stopped. To go on: {command(*start, '--resume', '--run-dir', folder)}")
