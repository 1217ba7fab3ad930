"""A script's flags, as people write them."""

import inspect
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, field, fields, make_dataclass, replace
from types import ModuleType
from typing import Annotated, Any, NoReturn, get_args, get_origin, get_type_hints

from plainrl import scripts
from plainrl.errors import UsageError, flag
from plainrl.flags import json_object, plain_words, whole_number, whole_numbers

# The settings that a resumed run may change, and the notes in args.json that change with them.
MAY_CHANGE_ON_RESUME = {
    *("steps", "resume", "run_dir", "device", "threads", "compile", "precision", "workers"),
    *("track", "wandb_project_name", "wandb_entity", "log_freq", "save_freq", "keep_checkpoints"),
    *("eval_freq", "eval_episodes", "eval_epsilon", "wandb_id", "versions"),
    *("script", "script_checksum", "script_libraries"),
}


def flag_types(script: ModuleType) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each flag, its type, and what Annotated adds to that."""
    for name, hint in get_type_hints(script.Args, include_extras=True).items():
        kind, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
        yield flag(name), kind, notes


def aliases(script: ModuleType) -> dict[str, str]:
    """The flags' other names."""
    notes = [(name, note) for name, _, each in flag_types(script) for note in each]
    return {alias: name for name, note in notes for alias in getattr(note, "aliases", None) or ()}


def respelled(name: str, kind: Any, values: list[str]) -> list[str]:
    """A flag's values as tyro reads them: 1e6 in digits, and 256,256 as two words."""
    try:
        if kind == tuple[int, ...]:
            return [str(number) for number in whole_numbers(values)]
        if kind in (int, int | None):
            return [value if value == "None" else str(whole_number(value)) for value in values]
        if kind is dict and values:
            json_object(values)
    except ValueError as error:
        raise UsageError(f"cannot read {name}: {error}.") from error
    return values


def script_words(script: ModuleType, given: Sequence[str]) -> list[str]:
    """Words that the script itself would take."""
    kinds = {name: kind for name, kind, _ in flag_types(script)}
    groups: list[list[str]] = []
    for word in plain_words(script.Args, given, aliases(script)):
        if word.startswith("--") or not groups:
            groups.append([word])
        else:
            groups[-1].append(word)
    words = []
    for first, *rest in groups:
        name, *values = first.split("=", 1) + rest
        new = respelled(name, kinds.get(name), values)
        words += [first, *rest] if new == values else [name, *new]
    return words


def parse(script: ModuleType, given: Sequence[str]) -> Any:
    """The script's Args. tyro's complaints become one line."""
    words = script_words(script, given)
    with scripts.own_errors(), redirect_stderr(io.StringIO()) as complaint:
        try:
            return script.parse_args(words)
        except SystemExit as stop:
            if not stop.code:
                raise
    raise UsageError(re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]|-{3,}|\B[+|]\B", " ", complaint.getvalue()))


def takes(script: ModuleType, parameter: str) -> bool:
    return parameter in inspect.signature(script.train).parameters


class Checked(BaseException):
    """The script has checked its settings, and asks for its environment."""


def check(script: ModuleType, args: Any) -> None:
    """Let a stock script refuse its settings now, before any data is loaded or any job queued."""

    def stop(**_: object) -> NoReturn:
        raise Checked

    changes = {"device": "cpu", "threads": 1} | ({"vector": "copies"} if takes(script, "envs") else {})
    with scripts.own_errors(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(Checked):
        script.train(replace(args, **changes), env=stop)


def extended(args: Any, more: Mapping[str, Any]) -> Any:
    """With these settings changed or added. A run records whatever fields its Args has."""
    new = [(name, Any, field(default=None)) for name in more if name not in {each.name for each in fields(args)}]
    own = {name: getattr(args, name) for name in asdict(args)}
    return make_dataclass("Args", new, bases=(type(args),))(**own | dict(more))
