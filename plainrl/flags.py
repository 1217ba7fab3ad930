"""Command lines: reading them as people write them, and writing ones that work as printed."""

import io
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import fields
from fractions import Fraction
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, get_args

import tyro

from plainrl.errors import UsageError, flag, nearest, require
from plainrl.files import PACKAGE, shipped

DEEPEST = 32  # Of JSON in a flag. Copying and saving the settings recurse.


def program() -> list[str]:
    """The words that start this copy of plainrl from the present folder, whether or not it is installed."""
    installed = PACKAGE.parent == Path(sysconfig.get_path("purelib")).resolve()
    found = shutil.which("plainrl")
    if installed and found and Path(found).parent.samefile(sysconfig.get_path("scripts")):
        return ["plainrl"]
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    return [python, "-m", "plainrl"] if installed or Path.cwd() == PACKAGE.parent else [python, str(PACKAGE)]


def command(*words: object) -> str:
    """A command to show to the user, as in command("report", folder)."""
    return shlex.join([*program(), *map(str, words)])


def find_config(name: str) -> Path:
    """The user's own file, else the shipped one called NAME, NAME.toml or configs/NAME.toml."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not path.is_dir():
        return path
    known = {file.stem: file for file in shipped("configs").glob("*.toml")}
    stem = name.removeprefix("configs/").removesuffix(".toml")
    close = nearest(stem, known)
    require(stem in known, f"cannot read --config {name}, which is no file; give a TOML file, or {close}.")
    return known[stem]


def read_config(name: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(find_config(name).read_text("utf-8-sig"))
        return json_object([json.dumps(table, default=str)])
    except (OSError, ValueError, RecursionError) as error:
        remedy = "give a TOML file, with lines such as lr = 1e-3"
        raise UsageError(f"cannot read --config {name} ({error}); {remedy}.") from error


def setting_words(name: str, value: object) -> list[str]:
    """One setting as it is written on a command line."""
    if isinstance(value, bool):
        return [flag(name if value else f"no-{name}")]
    if isinstance(value, list | tuple):
        return [flag(name), *map(str, value)]
    if isinstance(value, float) and value.is_integer():  # TOML's 1e6 is a float.
        value = int(value)
    return [f"{flag(name)}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]


def config_words(name: str, cls: Any, given: Sequence[str]) -> list[str]:
    """A TOML file's settings as flags, without those that the command line gives."""
    known, words = {flag(each.name): each.name for each in fields(cls)}, []
    for key, value in read_config(name).items():
        close = nearest(key, known.values())
        require(flag(key) in known, f"{name} has the unknown key {key}; remove it, or write {close}.")
        if flag(key) not in given and flag(f"no-{key}") not in given:
            words += setting_words(key, value)
    return words


def whole_number(word: str) -> int:
    if not re.fullmatch(r"[-+]?(\d[\d_]*|\d+\.?\d*[eE]\+?\d\d?)", word) or Fraction(word).denominator > 1:
        raise ValueError(f"{word!r} is no whole number; write it as 100000 or 1e5")
    return int(Fraction(word))


def whole_numbers(words: list[str]) -> tuple[int, ...]:
    if re.search(r",0\d", text := " ".join(words)):
        raise ValueError(f"{text} may be one number or several; part numbers by spaces")
    return tuple(map(whole_number, re.findall(r"[^\s,()\[\]]+", text)))


def json_object(words: list[str]) -> dict[str, Any]:
    brackets = re.findall(r"[][{}]", re.sub(r'"(?:[^"\\]|\\.)*"', "", words[0]))
    if max(accumulate((1 if bracket in "[{" else -1 for bracket in brackets), initial=0)) > DEEPEST:
        raise UsageError(f"the JSON {words[0][:20]}... is nested more than {DEEPEST} deep; flatten it.")
    with suppress(ValueError):
        if isinstance(value := json.loads(words[0]), dict):
            return value
    raise ValueError("""it is not JSON with named values; write it as '{"g": 3.0}', with both kinds of quotes""")


def spellings(info: Any) -> Any:
    """Teaches tyro JSON for any dict[str, Any], whole numbers such as 1e6, and lists of them such as 256,256."""
    spec = partial(tyro.constructors.PrimitiveConstructorSpec, is_instance=lambda value: value is not None)
    if info.type is int:
        return spec(1, "INT", lambda words: whole_number(words[0]), str_from_instance=lambda value: [str(value)])
    if get_args(info.type) == (int, ...):
        return spec("*", "[INT ...]", whole_numbers, str_from_instance=lambda values: list(map(str, values)))
    if info.type in (dict[str, Any], dict[str, Any] | None):
        return spec(
            1, "JSON", json_object, is_instance=lambda _: True, str_from_instance=lambda value: [json.dumps(value)]
        )
    return None


def plain_words(cls: Any, given: Sequence[str], aliases: Mapping[str, str]) -> list[str]:
    """With each flag under its usual name, each --config replaced by its settings, and ~ expanded."""
    defaults = {flag(each.name): each.default for each in fields(cls)}
    words: list[str] = []
    for word in given:
        name, equals, value = word.partition("=")
        name = aliases.get(name.replace("_", "-"), name.replace("_", "-")) if name.startswith("--") else name
        words += [name, value] if name == "--config" and equals else [name + equals + value]
    while "--config" in words and "--config" not in defaults:  # From the last file to the first, which gives way.
        at = len(words) - 1 - words[::-1].index("--config")
        name, words[at : at + 2] = "".join(words[at + 1 : at + 2]), []
        words += config_words(name, cls, [word.partition("=")[0] for word in words])
    for name, value in re.findall(r"(?i)(--[\w-]+)[ =](true|false|yes|no|[01])(?= |$)", " ".join(words)):
        remedy = f"write {name}, or --no-{name[2:]} to switch it off"
        require(not isinstance(defaults.get(name), bool), f"{name} takes no value such as {value}; {remedy}.")
    return [re.sub(r"^(--[\w-]+=)?(~.*)", lambda m: (m[1] or "") + os.path.expanduser(m[2]), word) for word in words]


def parse_args(
    cls: Any, description: str | None, words: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None
) -> Any:
    """Parse with tyro, adding --config and other names for some flags, and turning its complaints into one line."""
    known = {flag(each.name) for each in fields(cls)}
    aliases = {old: new for old, new in (aliases or {}).items() if old not in known and new in known}
    words = plain_words(cls, sys.argv[1:] if words is None else words, aliases)
    description = f"{description}\n--config FILE.toml reads settings from a file, and flags override them."
    if aliases:
        description += "\n\nAlso accepted: " + ", ".join(f"{old} for {new}" for old, new in aliases.items())
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(spellings)
    with redirect_stderr(io.StringIO()) as complaint:
        try:
            return tyro.cli(cls, args=words, description=description, registry=registry)
        except SystemExit as stop:
            if not stop.code:
                raise
    raise UsageError(re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]|-{3,}|\B[+|]\B", " ", complaint.getvalue()))
