"""A script's flags, with those that the package adds, as people write them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_type_hints

import tyro

from plainrl import flags, scripts
from plainrl.envs.views import needs_pixels
from plainrl.errors import flag, require
from plainrl.training.resuming import check_format, find_run, flags_of_run


@dataclass
class Online:
    action_low: tuple[float, ...] = ()  # Narrower limits than the environment's: one value, or one for each action.
    action_high: tuple[float, ...] = ()  # Likewise.
    sorted_members: tyro.conf.Suppress[bool] = False  # Earlier formats joined a Dict's members by name.


@dataclass
class Batched:
    vector: Literal["copies", "native"] = "copies"  # native trains on the environment's own batch.


@dataclass
class Pixels:
    cnn: bool = False  # Send pictures through convolutions, in place of flattening them.
    frame_stack: int = 1  # How many of the latest observations the policy sees, oldest first.
    obs_keys: tuple[str, ...] = ()  # The members of a Dict observation to use; by default all.


def takes(script: ModuleType, parameter: str) -> bool:
    return parameter in inspect.signature(script.train).parameters


def for_pixels(script: ModuleType) -> ModuleType | None:
    """The recipe that takes over from this script for pictures."""
    if scripts.is_named(script) or script.ALGORITHM not in scripts.FOR_PIXELS:
        return None
    return scripts.load(scripts.FOR_PIXELS[script.ALGORITHM])


def all_flags(script: ModuleType) -> Any:
    """A dataclass with the script's Args, and the flags that the package adds to them."""
    added = {Online: not takes(script, "data"), Batched: takes(script, "envs"), Pixels: for_pixels(script)}
    bases = [kind for kind, applies in added.items() if applies]
    default = script.Args.__dataclass_fields__["env_kwargs"].default_factory

    @dataclass  # tyro reads the flags' help from the source, so this cannot be made by make_dataclass.
    class Args(*bases, script.Args):  # type: ignore
        env_kwargs: dict[str, Any] = field(default_factory=default)  # The environment's options, as in '{"g": 3.0}'.

    return Args


def aliases(script: ModuleType) -> dict[str, str]:
    """The flags' other names."""
    found: dict[str, str] = {}
    for name, hint in get_type_hints(script.Args, include_extras=True).items():
        for note in get_args(hint):
            found |= dict.fromkeys(getattr(note, "aliases", None) or (), flag(name))
    return found


def parse(script: ModuleType, words: Sequence[str]) -> tuple[ModuleType, Any]:
    """The script that these flags ask for, and its Args. A resumed run's own settings are the defaults."""
    kind = all_flags(script)
    with scripts.own_errors(script):
        given = flags.parse_args(kind, script.__doc__, words, aliases(script))
        settings = vars(given)
        if given.resume:
            folder = Path(given.run_dir or find_run(script, given))
            check_format(folder)
            words = [*flags_of_run(folder, given, but=["sorted_members"]), *words, "--run-dir", str(folder)]
            settings = vars(flags.parse_args(kind, script.__doc__, words, aliases(script)))
    return choose(script, settings)


def choose(script: ModuleType, settings: Mapping[str, Any]) -> tuple[ModuleType, Any]:
    """Only the package's settings that are in use are recorded, so that a script can resume other runs alone."""
    if needs_pixels(settings):
        script = for_pixels(script) or script
    own = {each.name for each in fields(script.Args)}
    unused = asdict(Online()) | asdict(Batched()) | asdict(Pixels())
    added = {name: value for name, value in settings.items() if name not in own}
    unknown = [flag(name) for name in added if name not in all_flags(script).__dataclass_fields__]
    require(not unknown, f"{scripts.label(script)} has no {' or '.join(unknown)}.")
    with scripts.own_errors(script):
        args = script.Args(**{name: value for name, value in settings.items() if name in own})
        return script, extended(args, {name: value for name, value in added.items() if value != unused[name]})


def extended(args: Any, more: Mapping[str, Any]) -> Any:
    """With these settings changed or added. A run records whatever fields its Args has."""
    new = [(name, Any, field(default=None)) for name in more if not hasattr(args, name)]
    if not new:
        return replace(args, **more)
    return make_dataclass("Args", new, bases=(type(args),))(**vars(args) | dict(more))
