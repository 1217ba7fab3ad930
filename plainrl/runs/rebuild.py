"""Rebuild a run's networks with a script's own classes, provided that they give what the run recorded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from plainrl import scripts
from plainrl.errors import UsageError, fault, flag, warn_once
from plainrl.randomness import own_randomness
from plainrl.runs.migrate import RELEASED, migrated, todays_weights
from plainrl.runs.probes import differing_output, has_probe
from plainrl.runs.stored import (
    FORMAT_VERSION,
    Saved,
    checkpoints,
    find_checkpoint,
    is_intact,
    kept_script,
    read_checkpoint,
    run_folder,
)

# Settings that are no field of a script's Args: those that every run records, and those that fine-tuning adds.
NO_FIELDS = {"algorithm", "data_checksum", "script", "script_checksum", "script_libraries", "versions", "wandb_id"}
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
    module, agent = rebuild(file, stored, stored["agent"], script)
    return Opened(file, module, agent, migrated(stored))


def rebuild(
    file: Path, stored: Saved, weights: Mapping[str, Tensor], script: str | Path | None
) -> tuple[ModuleType, Any]:
    """The script, and its Agent with these weights, which for a .pt2 file are only the policy's."""
    settings = stored["settings"]
    with naming_the_remedy(file, settings):
        module = choose_script(settings, script)
        name, same_text = scripts.label(module), trained_by(module, settings)
        if not same_text:
            check_settings(module, settings)
        if not has_probe(stored) and settings.get("algorithm") != module.ALGORITHM:
            raise Mismatch(f"was written by {settings.get('algorithm')!r}, and {name} is {module.ALGORITHM!r}")
        agent, output = restore_and_probe(module, stored, weights)
        problem = f"recorded other outputs than {name} gives with its weights ({output})"
        if output and not same_text:
            raise Mismatch(problem)
        if not same_text and "probe" in stored and agent.spaces.discrete:
            check_behind_ids(module, file, stored)
    if output:
        raise Mismatch(f"{file} {problem}; keep whatever training changes in a parameter or an nn.Buffer.")
    if not has_probe(stored) and scripts.is_named(module):
        warn_once(f"{run_folder(file)} recorded no outputs, so nothing confirms that {name} rebuilds its networks.")
    if not (same_text or scripts.is_named(module)):
        problem = f"{run_folder(file)} was made by another version of {name}, with the same recorded outputs"
        warn_once(f"{problem}. If an edit shows only on rare inputs, or in sampling, {advice(file, settings)}.")
    return module, agent.train()


def check_settings(script: ModuleType, settings: Settings) -> None:
    if unknown := sorted(settings.keys() - {field.name for field in fields(script.Args)} - NO_FIELDS):
        raise Mismatch(f"has the setting {flag(unknown[0])}, which {scripts.label(script)} lacks")


def restore_and_probe(script: ModuleType, stored: Saved, weights: Mapping[str, Tensor]) -> tuple[Any, str | None]:
    """The agent, and the first recorded output that it does not give."""
    try:
        agent = restored_agent(script, stored, weights).eval()
        return agent, differing_output(script, agent, stored, trained_by(script, stored["settings"]))
    except Exception as error:  # The user's code may fail in any way.
        cause = str(error).splitlines()[1] if "loading state_dict" in str(error) else fault(error)
        raise Mismatch(f"does not fit the Agent of {scripts.label(script)} ({cause.strip():.300})") from error


def check_behind_ids(script: ModuleType, file: Path, stored: Saved) -> None:
    """An argmax can hide an edit. So the ids must vary, and the values agree, which takes a checkpoint's critics."""
    problem = f"was made by another script than {scripts.label(script)}, and its action ids cannot show that it fits"
    if len(np.unique(stored["probe"]["action"], axis=0)) == 1:
        raise Mismatch(problem)
    witness = stored if "agent" in stored else checkpoint_beside(file, stored["settings"])
    if witness is None or "value" not in witness.get("probe", ()):
        if not scripts.is_named(script):
            raise Mismatch(problem)
    elif witness is not stored and (output := restore_and_probe(script, witness, witness["agent"])[1]):
        raise Mismatch(f"is of a run that recorded other outputs than {scripts.label(script)} gives ({output})")


def checkpoint_beside(file: Path, settings: Settings) -> Saved | None:
    """The newest that the same script wrote in the run of this policy."""
    found = map(read_checkpoint, filter(is_intact, reversed(checkpoints(run_folder(file)).values())))
    wanted = settings.get("script_checksum")
    return next((saved for saved in found if saved["settings"].get("script_checksum") == wanted), None)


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


def restored_agent(script: ModuleType, stored: Saved, weights: Mapping[str, Tensor]) -> Any:
    """A script of an old format takes its own files as they are."""
    saved = stored if is_old(script) else migrated(stored)
    with own_randomness(0):
        agent = script.Agent(make_args(script, saved["settings"] | {"device": "cpu"}), script.Spaces(**saved["spaces"]))
    model = agent if "agent" in stored else agent.policy
    model.load_state_dict(weights if saved is stored else todays_weights(weights, model))
    bare = [nn.Parameter(value, False) for value in vars(agent).values() if isinstance(value, Tensor)]
    held = vars(agent) | {"tensors": nn.ParameterList(bare)}  # Such as torch's own optimisers, and plain tensors.
    for name in saved.get("parts", {}).keys() & held:
        held[name].load_state_dict(saved["parts"][name])
    if hasattr(script, "_LooseState"):  # Format 2 also saved the numbers that an agent kept outside its state_dict.
        loose = {name: value for name, value in stored.get("loose", {}).items() if name.startswith("agent.")}
        script._LooseState({"agent": agent}).load_state_dict(loose)
    return agent


def is_old(script: ModuleType) -> bool:
    """Whether it is a copy from the time of format 1 or 2."""
    return getattr(script, "FORMAT_VERSION", FORMAT_VERSION) < FORMAT_VERSION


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
