"""The words of a sweep's command: its grid, and the script's flags in all their spellings."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from plainrl.errors import UsageError, flag, require
from plainrl.flags import find_config, read_config, setting_words

OWN_FLAGS = {
    "--seed": "use --seeds before the --",
    "--threads": "give it before the --",
    "--run-dir": "use --out before the --",
    "--resume": "just run the same sweep again",
}


def usual_name(name: str, aliases: Mapping[str, str]) -> str:
    """One spelling for all of a flag's."""
    return aliases.get(flag(name), flag(name))[2:].removeprefix("no-")


def by_flag(words: Sequence[str], aliases: Mapping[str, str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, *rest = word[2:].split("=", 1)
            values = found[usual_name(name, aliases)] = ["no"] if re.match("no[-_]", name) else rest
        else:
            values.append(word)
    return found


def meaning(values: Sequence[str] | None) -> object:
    """A flag's values, so that 1e3 equals 1000, 8,8 equals 8 8, and JSON may be laid out in any way."""
    if values is None:
        return None
    with suppress(ValueError):
        return [float(number) for number in re.findall(r"[^\s,()\[\]]+", " ".join(values))]
    with suppress(ValueError, RecursionError):
        return json.loads(" ".join(values))
    return [os.path.expanduser(value) for value in values]


def meanings(words: Sequence[str], aliases: Mapping[str, str] | None = None) -> dict[str, object]:
    return {name: meaning(values) for name, values in by_flag(words, aliases or {}).items()}


def config_settings(path: str) -> tuple[str, ...]:
    """A --config file's settings as flags, whatever their order and comments."""
    settings = sorted(read_config(path).items())
    return tuple(word for name, value in settings for word in setting_words(name, value))


def is_open(value: str) -> bool:
    return value.startswith(("[", "(", "{")) and sum(map(value.count, "[({")) > sum(map(value.count, "])}"))


def grid_values(text: str) -> list[str]:
    """Split at the commas, except inside a value in brackets, such as [64,64] or a JSON object."""
    values: list[str] = []
    for piece in text.split(","):
        if values and is_open(values[-1]):
            values[-1] += f",{piece}"
        else:
            values.append(piece.lstrip())
    return [value.rstrip() for value in values]


def read_grid(entries: Sequence[str], fixed: Sequence[str], aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """The values of each varied flag, in the order of their names, which is that of the folders' names."""
    taken = set(by_flag(fixed, aliases)) - {"config"}  # A varied file may add to a fixed one.
    grid: dict[str, list[str]] = {}
    for entry in entries:
        key, _, text = entry.partition("=")
        key, values = key.lstrip("-").replace("_", "-"), grid_values(text)
        readable = re.fullmatch(r"[\w-]+", key) and all(values) and not is_open(values[-1])
        require(readable, f"cannot read --grid {entry}; write it as tau=0.7,0.9.")
        name = usual_name(key, aliases)
        require(name not in taken, f"{flag(name)} is given twice; give it once, in --grid.")
        remedy = "give each once, and put a list in brackets, as in [64,64],[256,256]"
        require(len(set(values)) == len(values), f"--grid {entry} repeats a value; {remedy}.")
        grid[key] = values
        taken.add(name)
    for name, remedy in OWN_FLAGS.items():
        require(name[2:] not in taken, f"the sweep sets {name} itself; {remedy}.")
    return dict(sorted(grid.items()))


def flag_words(key: str, value: str) -> list[str]:
    if value.lower() in ("true", "false"):
        return setting_words(key, value.lower() == "true")
    if re.fullmatch(r"[-+\d.e\s]+|[\[(][-+\d.e\s,]*[\])]", value):  # Several numbers are one flag's list.
        return setting_words(key, re.findall(r"[-+\d.e]+", value))
    return setting_words(key, [value])


def name_part(key: str, value: str) -> str:
    """Safe in a file name. A value that had to change gets a checksum, so that no two runs share a folder."""
    plain = re.sub(r"[^\w.+-]+", "-", value, flags=re.ASCII)[-30:]
    same = plain == value or plain.replace("-", " ") == value
    return f"{key}={plain}" + ("" if same else f"-{hashlib.sha256(os.fsencode(value)).hexdigest()[:6]}")


def configs(flags: Sequence[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The path and the settings of each --config file."""
    words = [part for word in flags for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    for name in (value for word, value in itertools.pairwise(words) if word == "--config"):
        try:
            yield str(find_config(name).absolute()), config_settings(name)
        except UsageError:
            if name.endswith(".toml"):  # Another program may read some other format.
                raise
