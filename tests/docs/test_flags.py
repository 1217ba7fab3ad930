"""Every flag, module and make target that the README and the docs name exists."""

import importlib
import re
import shlex
from dataclasses import fields, is_dataclass
from functools import cache
from typing import get_type_hints

import pytest

import plainrl
from plainrl import scripts
from plainrl.flags import find_config
from plainrl.training import arguments
from tests.helpers.pages import blocks
from tests.helpers.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TRAINERS = scripts.STOCK
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


def flags_in(words):
    return {word.partition("=")[0].replace("_", "-") for word in words if re.match(r"--[a-z]", word)}


def field_flags(cls, prefix=""):
    for each in fields(cls):
        kind, name = get_type_hints(cls)[each.name], each.name.replace("_", "-")
        if is_dataclass(kind):
            yield from field_flags(kind, f"{prefix}{name}.")
        else:
            yield from [f"--{prefix}{name}", *[f"--{prefix}no-{name}"] * (kind is bool)]


@cache
def flags_of(name):
    """Of a script, a recipe, a tool or a benchmark's module."""
    if name in TRAINERS:
        script = scripts.load(name)
        return {"--help", "--config", *field_flags(arguments.all_flags(script)), *arguments.aliases(script)}
    if name in plainrl.TOOLS:
        module = getattr(plainrl, name)
    else:
        module = importlib.import_module("benchmarks.speed.training" if name == "benchmarks.speed" else name)
    if not hasattr(module, "Args"):
        return set()
    return {"--help", "--config", *field_flags(module.Args)}


def commands(line):
    """Ours in a line of shell, each as its name and the words after it. A user's own copy has no known flags."""
    words = shlex.split(line, comments=True)
    match words:
        case ["plainrl", "sweep", *rest] if "--" in rest:
            yield "sweep", rest[: rest.index("--")]
            yield from commands(shlex.join(["plainrl", *rest[rest.index("--") + 1 :]]))
        case ["python", "-m", "plainrl", *rest]:
            yield from commands(shlex.join(["plainrl", *rest]))
        case ["python", "-m", module, *rest] if module.startswith("benchmarks."):
            yield module, rest
        case ["plainrl", name, *rest] if name != "train" and re.fullmatch(r"[a-z\d-]+", name):
            yield name.replace("-", "_"), rest
        case ["make", target, *rest]:
            rule = re.search(rf"(?m)^{target}:.*\n(?:\t.* -m (benchmarks\S+))?", (ROOT / "Makefile").read_text())
            assert rule, f"the Makefile has no target {target}"
            if rule[1]:
                yield rule[1], [word for given in rest for word in given.partition("ARGS=")[2].split()]
        case _:
            if files := [at for at, word in enumerate(words) if word in (f"{name}.py" for name in TRAINERS)]:
                yield words[files[0]].removesuffix(".py"), words[files[0] + 1 :]


def shell_lines(text):
    """With continued lines joined, and the page's own variables written out."""
    code = "".join(code for language, code in blocks(text) if language in ("sh", "bash")).replace("\\\n", "")
    variables = dict(re.findall(r'(?m)^([A-Z\d_]+)="(.*?)"', code))
    return re.sub(r"\$(\w+)", lambda found: variables.get(found[1], found[0]), code).splitlines()


def spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text))]


def unknown_flags(text):
    lines = [*shell_lines(text), *(span for span in spans(text) if re.match(r"(plainrl|python|make|\w+\.py) ", span))]
    found = [(name, words) for line in lines for name, words in commands(line)]
    return [f"{name} {flag}" for name, words in found for flag in sorted(flags_in(words) - flags_of(name))]


@each_page
def test_every_flag_in_a_command_exists_for_that_command(path):
    assert unknown_flags(path.read_text()) == []


@each_page
def test_every_flag_in_the_prose_exists_somewhere(path):
    text = path.read_text()
    ours = [*TRAINERS, *plainrl.TOOLS, *re.findall(r"python -m (benchmarks[\w.]+)", text)]
    shown = flags_in(" ".join(shell_lines(text)).split())  # Other programs' too, such as torchrun's.
    named = flags_in(word for span in spans(text) if span.startswith("--") for word in span.split())
    assert named - shown - {flag for name in ours for flag in flags_of(name)} == set()


@each_page
def test_every_config_in_a_command_exists(path):
    for name in re.findall(r"--config ([a-z][\w/.]+)", path.read_text()):
        assert find_config(name).is_file()


@pytest.mark.parametrize(
    "text, fault",
    [
        ("```sh\npython iql.py --tau 0.9 \\\n  --eta 1  # Not --seed.\n```", "iql --eta"),
        ('```sh\nSIZE="--no-lr"\nplainrl bcq-discrete $SIZE --no-compile\n```', "bcq_discrete --no-lr"),
        ("```sh\nplainrl sweep --out runs -- ppo --jobs 2\n```", "ppo --jobs"),
        ("Run `plainrl export RUN\n--steps=1`.", "export --steps"),
        ('Run `make bench ARGS="--nothing"`.', "benchmarks.speed --nothing"),
    ],
)
def test_a_flag_of_another_command_is_noticed(text, fault):
    assert unknown_flags(text) == [fault]
