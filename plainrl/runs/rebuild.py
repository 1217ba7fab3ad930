"""Rebuild a run's networks with the classes of the script that made it.

Weights alone do not say what was computed with them: a copy with another activation saves weights of the same shapes.
So only the very text that made a run may open it. For a released script, today's takes its place.
"""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from plainrl import scripts
from plainrl.envs.views import needs_pixels
from plainrl.errors import UsageError, fault
from plainrl.randomness import own_randomness
from plainrl.runs.migrate import RELEASED, migrated, todays_spaces, todays_weights
from plainrl.runs.stored import FORMAT_VERSION, Saved, find_checkpoint, kept_script, read_checkpoint

Settings = Mapping[str, Any]


class Mismatch(UsageError):
    """A script is not the one that made a run."""


class Opened(NamedTuple):
    file: Path
    script: ModuleType
    agent: Any  # The script's own Agent, on the CPU.
    checkpoint: Saved  # In today's format.


def open_agent(run: str | Path, script: str | Path | None = None) -> Opened:
    """The agent in a checkpoint, or in a run folder's newest. `script` is the file of the edited copy that made it."""
    file = find_checkpoint(run)
    stored = read_checkpoint(file)
    saved = migrated(stored)
    module = choose_script(file, saved["settings"], script)
    return Opened(file, module, rebuild(file, module, stored, stored["agent"]), saved)


def is_stock(settings: Settings) -> bool:
    """Whether a stock script made the run: today's, or a release's. Format 1 recorded no checksum."""
    name = settings.get("algorithm")
    if name not in scripts.STOCK:
        return False
    if needs_pixels(settings) and name not in scripts.FOR_PIXELS.values():  # Earlier recipes took pictures too.
        return False
    todays = scripts.checksum(scripts.path(name).read_bytes())
    return settings.get("script_checksum") in (None, todays, *RELEASED)


def choose_script(file: Path, settings: Settings, given: str | Path | None) -> ModuleType:
    """A file that the user names is run only if it is the one that made the run."""
    recorded = settings.get("script_checksum")
    kept = kept_script(file, settings) or "RUN/script.py"
    remedy = f"name the script that made it with --script FILE (the run keeps it as {kept})"
    if given and recorded not in (None, scripts.checksum(scripts.find_file(given).read_bytes())):
        raise Mismatch(f"{file} was not made by {given}; {'drop --script' if is_stock(settings) else remedy}.")
    if is_stock(settings) and not (given and recorded is None):
        return scripts.load(settings["algorithm"])
    if not given:
        raise Mismatch(f"{file} was made by an edited script; {remedy}.")
    return scripts.load_file(given)


def rebuild(file: Path, script: ModuleType, stored: Saved, weights: Mapping[str, Tensor]) -> Any:
    """The script's Agent with these weights, which for a .pt2 file are only the policy's."""
    try:
        with own_randomness(0):
            return restored_agent(script, stored, weights)
    except Exception as error:  # The user's code may fail in any way.
        cause = str(error).splitlines()[1] if "loading state_dict" in str(error) else fault(error)
        problem = f"{file} does not fit the Agent of {scripts.label(script)} ({cause.strip():.300})"
        raise Mismatch(f"{problem}; name the script that made it with --script FILE.") from error


def restored_agent(script: ModuleType, stored: Saved, weights: Mapping[str, Tensor]) -> Any:
    """A script takes the files of its own format as they are."""
    is_own_format = stored["format_version"] == script.FORMAT_VERSION
    saved = stored if is_own_format else migrated(stored)
    spaces = stored["spaces"]
    if script.FORMAT_VERSION == FORMAT_VERSION and not is_own_format:
        spaces = todays_spaces(script, saved)
    args = make_args(script, saved["settings"] | {"device": "cpu"})
    agent = script.Agent(args, script.Spaces(**spaces))
    model = agent if "agent" in stored else agent.policy
    model.load_state_dict(weights if is_own_format else todays_weights(weights, model))

    # Torch's own optimisers, and what formats 2 and 3 saved of an agent's other attributes.
    bare = [nn.Parameter(value, False) for value in vars(agent).values() if isinstance(value, Tensor)]
    held = vars(agent) | {"tensors": nn.ParameterList(bare)}
    for name in saved.get("parts", {}).keys() & held:
        held[name].load_state_dict(saved["parts"][name])
    if hasattr(script, "_LooseState"):
        loose = {name: value for name, value in stored.get("loose", {}).items() if name.startswith("agent.")}
        script._LooseState({"agent": agent}).load_state_dict(loose)
    return agent


def make_args(script: ModuleType, settings: Settings) -> Any:
    """JSON has made lists of the tuples."""
    given = {}
    for field in fields(script.Args):
        if field.init and field.name in settings:
            value = settings[field.name]
            is_tuple = isinstance(value, list) and "list" not in str(field.type)
            given[field.name] = tuple(value) if is_tuple else value
    return script.Args(**given)
