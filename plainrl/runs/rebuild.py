"""Rebuild a run's networks with a script's own classes, provided that they give what the run recorded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from plainrl import scripts
from plainrl.errors import UsageError, fault, flag, warn_once
from plainrl.randomness import own_randomness
from plainrl.runs.migrate import RELEASED, migrated, todays_weights
from plainrl.runs.probes import differing_output, has_probe
from plainrl.runs.stored import FORMAT_VERSION, Saved, find_checkpoint, kept_script, read_checkpoint, run_folder

# Settings that are no field of a script's Args: those that every run records, and those that fine-tuning adds.
NO_FIELDS = {"algorithm", "data_checksum", "script", "script_checksum", "versions", "wandb_id"}
NO_FIELDS |= {"run", "critic_warmup", "updates_per_step", "online_share", "exploration_std", "single_env"}
NO_FIELDS |= {"data_seed", "data_env_id", "data_env_kwargs"}

Settings = Mapping[str, Any]


class Mismatch(UsageError):
    """A script does not give a run's networks."""


class Opened(NamedTuple):
    file: Path
    script: ModuleType
    agent: Any  # The script's own Agent, on the CPU.
    checkpoint: Saved  # In today's format.


def open_agent(run: str | Path, script: str | Path | None = None) -> Opened:
    """The agent in a checkpoint, or in a run folder's newest. `script` is the file of the edited copy that made it."""
    file = find_checkpoint(run)
    stored = read_checkpoint(file)
    module, agent = rebuild(file, stored, stored["agent"], script, whole=True)
    return Opened(file, module, agent, migrated(stored))


def rebuild(
    file: Path, stored: Saved, weights: Mapping[str, Tensor], script: str | Path | None, whole: bool
) -> tuple[ModuleType, Any]:
    """The script, and its Agent with these weights. Unless they are `whole`, they are its policy's."""
    settings = stored["settings"]
    with naming_the_remedy(file, settings):
        module = choose_script(settings, script)
        name, same_text = scripts.label(module), trained_by(module, settings)
        known = {field.name for field in fields(module.Args)} | NO_FIELDS
        if not same_text and (unknown := sorted(settings.keys() - known)):
            raise Mismatch(f"has the setting {flag(unknown[0])}, which {name} lacks")
        if not has_probe(stored) and settings.get("algorithm") != module.ALGORITHM:
            raise Mismatch(f"was written by {settings.get('algorithm')!r}, and {name} is {module.ALGORITHM!r}")
        try:
            agent = restored_agent(module, stored, weights, whole)
            output = has_probe(stored) and differing_output(module, agent.eval(), stored, whole, same_text)
        except Exception as error:  # The user's code may fail in any way.
            cause = str(error).splitlines()[1] if "loading state_dict" in str(error) else fault(error)
            raise Mismatch(f"does not fit the Agent of {name} ({cause.strip():.300})") from error
        if output and not same_text:
            raise Mismatch(f"recorded other outputs than {name} gives with its weights ({output})")
    if output:
        problem = f"{file} recorded other outputs than {name} gives with its weights ({output})"
        raise Mismatch(f"{problem}; keep whatever changes in training in a parameter or an nn.Buffer, and train again.")
    if not has_probe(stored) and scripts.is_named(module):
        warn_once(f"{run_folder(file)} recorded no outputs, so nothing confirms that {name} rebuilds its networks.")
    if not (same_text or scripts.is_named(module)):
        problem = f"{run_folder(file)} was made by another version of {name}, with the same recorded outputs"
        warn_once(f"{problem}. If an edit shows only on rare inputs, or in sampling, {advice(file, settings)}.")
    return module, agent.train()


def choose_script(settings: Settings, script: str | Path | None) -> ModuleType:
    """The script that the user has named, else the stock one of the run's algorithm."""
    if script is not None:
        return scripts.load_file(script)
    if (name := settings.get("algorithm")) not in scripts.NAMES:
        raise Mismatch(f"was written by {name!r}, which is none of {', '.join(scripts.NAMES)}")
    return scripts.load(name)


def trained_by(script: ModuleType, settings: Settings) -> bool:
    """Whether this very text made the run, or, for a stock script, a release's. Format 1 recorded no checksum."""
    recorded = settings.get("script_checksum")
    if recorded == scripts.checksum_of(script):
        return True
    return not scripts.is_named(script) and (recorded is None or recorded in RELEASED[script.ALGORITHM])


def restored_agent(script: ModuleType, stored: Saved, weights: Mapping[str, Tensor], whole: bool) -> Any:
    saved = migrated(stored)
    with own_randomness(0):
        agent = script.Agent(make_args(script, saved["settings"] | {"device": "cpu"}), script.Spaces(**saved["spaces"]))
    model = agent if whole else agent.policy
    model.load_state_dict(weights if stored["format_version"] == FORMAT_VERSION else todays_weights(weights, model))
    if hasattr(script, "_LooseState"):  # A script of format 2 also saved what its agent kept outside the state_dict.
        loose = {name: value for name, value in stored.get("loose", {}).items() if name.startswith("agent.")}
        script._LooseState({"agent": agent}).load_state_dict(loose)
    return agent


def make_args(script: ModuleType, settings: Settings) -> Any:
    """JSON has made lists of the tuples."""
    given = {}
    for field in fields(script.Args):
        if field.init and field.name in settings:
            value = settings[field.name]
            given[field.name] = tuple(value) if isinstance(value, list) and "list" not in str(field.type) else value
    return script.Args(**given)


def advice(file: Path, settings: Settings) -> str:
    kept = kept_script(file, settings)
    where = f"the run keeps it as {kept}" if kept else "a run keeps it as RUN/script.py"
    return f"name the script that made it with --script FILE ({where})"


@contextmanager
def naming_the_remedy(file: Path, settings: Settings) -> Iterator[None]:
    try:
        yield
    except Mismatch as error:
        raise Mismatch(f"{file} {error}; {advice(file, settings)}.") from error
