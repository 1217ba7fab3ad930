"""Rebuild a run's networks with a script, and check them against what the run recorded.

Weights alone do not say what was computed with them: a copy with another activation saves weights of the same shapes.
"""

import ast
import copy
import hashlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from plainrl.errors import UsageError
from plainrl.errors import fault
from plainrl.randomness import own_randomness
from iql import _probe
from plainrl.errors import warn_once
from plainrl.errors import flag
from plainrl.errors import require

TOLERANCE = 3e-4  # Of an output's largest value: other CPUs round differently.
DIVIDER = b"# The algorithm ends here"
# Settings that are no field of a script's Args: those that every run records, and those that tools.finetune adds.
NO_FIELDS = {"algorithm", "data_checksum", "script", "script_checksum", "versions", "wandb_id"}
NO_FIELDS |= {"run", "critic_warmup", "updates_per_step", "online_share", "exploration_std", "single_env"}
NO_FIELDS |= {"data_seed", "data_env_id", "data_env_kwargs"}

IMPORTED: list[ModuleType] = []  # The scripts that the user has named.


class Mismatch(UsageError):
    """A script does not give a run's networks. The message says how, and `advice` adds the remedy."""


def import_script(file: str | os.PathLike[str]) -> ModuleType:
    """Run a file that the user has named, as a module. It leaves no __pycache__, since it may lie in a run folder."""
    path = Path(os.path.expanduser(file)).absolute()
    require(path.is_file(), f"--script {file} is no file; name the script that made the run, such as RUN/script.py.")
    source = path.read_bytes()
    name = "plainrl_script_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    script = sys.modules[name] = ModuleType(name)  # Dataclasses and the compiler look a module up by its name.
    script.__file__ = str(path)
    sys.path += (places := [str(path.parent), os.getcwd()])  # For modules of the user's own that it imports.
    try:
        with own_randomness(0):
            exec(compile(source, path, "exec", dont_inherit=True), vars(script))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        what = f"SyntaxError: {error}" if isinstance(error, SyntaxError) else fault(error)
        raise UsageError(f"--script {file} cannot be imported ({what}); mend it.") from error
    finally:
        for place in places:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(place)]
    if missing := [each for each in ("ALGORITHM", "Args", "Agent", "Spaces", "exit_codes") if each not in vars(script)]:
        del sys.modules[name]
        raise UsageError(f"--script {file} defines no {missing[0]}; name a copy of one of the six scripts.")
    IMPORTED.append(script)
    return script


def file_name(script: ModuleType) -> str:
    return str(script.__file__) if script in IMPORTED else Path(str(script.__file__)).name


def run_folder(file: Path) -> Path:
    """Of a policy or a checkpoint."""
    folder = file.parent if file.parent.name not in ("", "..") else file.resolve().parent
    return folder.parent if folder.name == "checkpoints" else folder


def checksum(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def wrote(script: ModuleType, settings: Mapping[str, Any]) -> bool:
    """Whether this very text made the run."""
    return settings.get("script_checksum") == checksum(getattr(script, "_SOURCE", b""))


def kept_script(file: Path, settings: Mapping[str, Any]) -> Path | None:
    """The run's copy of the script that wrote this file. One that was resumed after an edit keeps several."""
    copies = sorted(path for path in run_folder(file).glob("script*.py") if path.is_file())
    return next((path for path in copies if checksum(path.read_bytes()) == settings.get("script_checksum")), None)


def algorithm_parts(source: bytes) -> dict[str, str]:
    """Each statement above the divider, by name if it has one, without comments or layout. Nothing is run."""
    with suppress(SyntaxError, ValueError, RecursionError):
        body = ast.parse(source.partition(DIVIDER)[0]).body
        code = (node for node in body if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)))
        return {getattr(node, "name", None) or ast.dump(node): ast.dump(node) for node in code}
    return {}


def same_algorithm(script: ModuleType, file: Path, settings: Mapping[str, Any]) -> bool | None:
    """Whether the run's script equals this one above the divider. None where the run's is not at hand."""
    if wrote(script, settings):
        return True
    if (kept := kept_script(file, settings)) is None:
        return None
    return algorithm_parts(kept.read_bytes()) == algorithm_parts(getattr(script, "_SOURCE", b""))


def advice(file: Path | None = None, settings: Mapping[str, Any] | None = None) -> str:
    kept = kept_script(file, settings) if file and settings else None
    where = f"the run keeps it as {kept}" if kept else "a run keeps it as RUN/script.py"
    return f"name the script that made it with --script FILE ({where})"


def make_args(script: ModuleType, settings: Mapping[str, Any]) -> Any:
    known = {field.name: field for field in fields(script.Args) if field.init}
    unknown = sorted(settings.keys() - known.keys() - NO_FIELDS)
    if unknown and "script_checksum" in settings and not wrote(script, settings):
        raise Mismatch(f"has the setting {flag(unknown[0])}, which {file_name(script)} lacks")
    given = {name: settings[name] for name in known if name in settings}
    tuples = [name for name, value in given.items() if isinstance(value, list) and "list" not in str(known[name].type)]
    return script.Args(**given | {name: tuple(given[name]) for name in tuples})


def make_agent(script: ModuleType, saved: Mapping[str, Any]) -> Any:
    """An untrained Agent on the CPU, for a checkpoint or a policy's description."""
    try:
        with own_randomness(0):
            args = make_args(script, saved["settings"] | {"device": "cpu"})
            return script.Agent(args, script.Spaces(**saved["spaces"]))
    except Mismatch:
        raise
    except Exception as error:  # The user's code may fail in any way.
        raise Mismatch(f"does not fit the Agent of {file_name(script)} ({fault(error)})") from error


def load_weights(script: ModuleType, model: nn.Module, weights: Mapping[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except Exception as error:
        first = " ".join(str(error).splitlines()[1:2] or [repr(error)]).strip()
        raise Mismatch(f"does not fit the networks of {file_name(script)} ({first:.200})") from error


def restore_agent(script: ModuleType, checkpoint: Mapping[str, Any]) -> Any:
    agent = make_agent(script, checkpoint)
    load_weights(script, agent, checkpoint.get("agent", {}))
    # The rest of the loose state is that of train()'s variables.
    loose = {name: value for name, value in checkpoint.get("loose", {}).items() if name.startswith("agent.")}
    if loose and hasattr(script, "_LooseState"):
        script._LooseState({"agent": agent}).load_state_dict(loose)
    check_probes(script, checkpoint, policy=agent.policy, agent=agent)
    return agent


def check_probes(script: ModuleType, saved: Mapping[str, Any], **models: nn.Module) -> None:
    """Require each model to answer the recorded observations as it did when it was saved."""
    probes, settings, name = saved.get("probes", {}), saved["settings"], file_name(script)
    if not probes.get("policy"):
        if settings.get("algorithm") != script.ALGORITHM:
            raise Mismatch(f"was written by {settings.get('algorithm')!r}, and {name} is {script.ALGORITHM!r}")
        if not wrote(script, settings) and (script in IMPORTED or "script_checksum" in settings):
            warn_once(f"a file has no probes, so nothing confirms that {name} rebuilds its networks rightly.")
    for role, model in models.items():
        if probes.get(role) and (output := differing_output(model, torch.as_tensor(probes["obs"]), probes[role])):
            raise Mismatch(f"recorded other outputs than {name} gives with its weights (the {role}'s {output})")


def differing_output(model: nn.Module, obs: torch.Tensor, recorded: Mapping[str, list[float]]) -> str | None:
    """The first output that rounding cannot explain.

    On a near tie, rounding flips an argmax and all that follows from it. So before an output counts as different, the
    weights are shaken in their fifth digit a few times, and the recorded value may lie anywhere among the results.
    """
    trials = [_probe(model, obs)]
    if not (shared := [key for key in recorded if key in trials[0]]):
        return "action"

    def differs(key: str) -> bool:
        wanted = np.array(recorded[key])
        found = np.array([trial[key] for trial in trials if len(trial.get(key, ())) == len(wanted)])
        if not len(found):
            return True
        slack = TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0) + 1e-12
        inside = (found.min(0) - slack <= wanted) & (wanted <= found.max(0) + slack)
        return not (inside | (np.isnan(wanted) & np.isnan(found[0]))).all()

    generator = torch.Generator().manual_seed(0)
    while (first := next(filter(differs, shared), None)) and len(trials) <= 16:
        shaken = copy.deepcopy(model)
        for weight in shaken.parameters():
            weight.data *= 1 + 1e-5 * torch.randn(weight.shape, generator=generator)
        trials.append(_probe(shaken, obs))
    return first


def warn_if_edited(script: ModuleType, file: Path, settings: Mapping[str, Any]) -> None:
    """Probes are a few inputs: they miss an edit that shows only on others, such as a clip at a far limit."""
    if script not in IMPORTED and same_algorithm(script, file, settings) is False:
        problem = f"{run_folder(file)} was made by another version of {file_name(script)}, which passes its probes"
        warn_once(f"{problem}. If an edit shows only on rare inputs, or in sampling, {advice(file, settings)}.")
