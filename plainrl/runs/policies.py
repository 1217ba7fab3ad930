"""Load the policy of any script's run."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plainrl.envs.making import Wrap, wrapping
from plainrl.envs.spaces import Spaces
from plainrl.envs.views import without_pixel_flags
from plainrl.errors import UsageError, require, say
from plainrl.runs.memory import check_contract, state_size
from plainrl.runs.migrate import migrated
from plainrl.runs.rebuild import Mismatch, choose_script, open_agent, rebuild
from plainrl.runs.recorded_actions import acts_as_recorded
from plainrl.runs.stored import Saved, checkpoints, find_checkpoint, read_policy_file

ABOUT = ("obs_names", "action_names", "categories", "action_columns", "action_table", "image_encoder")


@dataclass
class SavedPolicy:
    name: str  # The path as the user gave it.
    file: Path  # The .pt2 file or checkpoint that was read.
    module: nn.Module  # The script's Policy: frozen, on the CPU.
    settings: dict[str, Any]
    spaces: Spaces
    about: dict[str, Any] = field(default_factory=dict)  # What the dataset said of its columns.
    wrap: Wrap | None = None  # An edited script's make_env.

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """Of one input: (obs_dim,), or (cond_steps, obs_dim) for a policy that sees a history."""
        return getattr(self.module, "obs_shape", (self.spaces.obs_dim,))

    @property
    def act_dim(self) -> int:
        return len(self.spaces.low)

    @property
    def act_steps(self) -> int:
        """How many steps' actions one output holds."""
        return getattr(self.module, "act_steps", 1)

    @property
    def state_size(self) -> int:
        """Of its memory, or 0."""
        return state_size(self.module)

    @property
    def table(self) -> Tensor | None:
        return action_table(self.about)

    def listed(self, key: str) -> str:
        """For a message: the names of its observations or actions in brackets, where the dataset gave them."""
        return bracketed(self.about.get(key) or ())


def bracketed(names: Sequence[object]) -> str:
    return f" ({', '.join(map(str, names[:12]))}{', ...' if names[12:] else ''})" if names else ""


def action_table(about: Mapping[str, Any]) -> Tensor | None:
    """Where several action columns were joined into one id: row i holds the columns' values for id i."""
    return torch.tensor(about["action_table"]) if about.get("action_table") else None


class Columns(nn.Module):
    """Turns a policy's joined ids back into the columns that the log had."""

    def __init__(self, policy: nn.Module, table: Tensor) -> None:
        super().__init__()
        self.policy, self.table = policy, nn.Buffer(table)

    def forward(self, obs: Tensor, state: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if state is None:
            return self.table.index_select(0, self.policy(obs))
        ids, state = self.policy(obs, state)
        return self.table.index_select(0, ids), state


def snapshot(policy: nn.Module) -> nn.Module:
    """A frozen copy on the CPU."""
    return copy.deepcopy(policy).cpu().eval().requires_grad_(False)


def load_policy(path: str | Path, script: str | Path | None = None) -> SavedPolicy:
    """The policy in a run folder, a .pt2 file or a checkpoint. `script` is the file of an edited copy that made it."""
    name, path = str(path), Path(os.path.expanduser(path))
    require(path.exists(), f"{path} does not exist; name a run folder, a .pt2 file or a checkpoint.")
    file = latest_policy(path) if path.is_dir() else path
    try:
        return read_policy(name, file, script)
    except Mismatch:
        if file.suffix == ".pt2" and path.is_dir():  # A checkpoint may hold more, or belong to a newer copy.
            with suppress(UsageError):
                policy = read_policy(name, find_checkpoint(path), script)
                say(f"{file} cannot be rebuilt: using {policy.file}.")
                return policy
        raise


def latest_policy(run: Path) -> Path:
    """policy.pt2, unless the run has no such file yet, or has gone on since."""
    if not (run / "policy.pt2").exists():
        newest = find_checkpoint(run)
        say(f"{run} has not finished: using {newest}.")
        return newest
    with suppress(OSError, ValueError, KeyError, TypeError):
        steps, saved = json.loads((run / "summary.json").read_text())["steps"], checkpoints(run)
        if (step := max(saved)) > steps:
            say(f"{run} went on after its policy.pt2 of step {steps:,}, and has not finished: using {saved[step]}.")
            return saved[step]
    return run / "policy.pt2"


def spaces_of(saved: Saved) -> Spaces:
    """What a run's policy takes and gives. A script knows only an observation's width, and the notes its members."""
    own = saved["spaces"]
    parts = saved["notes"].get("observations") or own.get("members") or [{"key": "obs", "size": own["obs_dim"]}]
    parts = [{"one_hot_start": None} | part for part in parts]
    return Spaces(parts, own["low"], own["high"], own.get("discrete", False))


def read_policy(name: str, file: Path, script: str | Path | None) -> SavedPolicy:
    if file.suffix == ".pt2":
        stored, weights = read_policy_file(file)
        saved = migrated(stored)
        module = choose_script(file, saved["settings"], script)
        agent = rebuild(file, module, stored, weights)
        if module.FORMAT_VERSION == 2 and not acts_as_recorded(agent, stored):
            raise Mismatch(f"{file} lacks values that its Policy kept outside its state_dict; name a checkpoint.")
    else:
        require(file.suffix == ".pt", f"{file} is no policy; name a run folder, a .pt2 file or a .pt checkpoint.")
        _, module, agent, saved = open_agent(file, script)
    about = {key: saved["notes"][key] for key in ABOUT if key in saved["notes"]}
    settings = saved["settings"]
    if not saved["spaces"].keys() & {"members", "obs_parts"}:  # An edited copy's own flags may have these names.
        settings = without_pixel_flags(settings)
    wrap = wrapping(module, agent.args)
    return SavedPolicy(name, file, snapshot(agent.policy), settings, spaces_of(saved), about, wrap)


def load_policies(paths: Sequence[Path], script: Path | None) -> list[SavedPolicy]:
    """For a tool. So that an edited copy can be compared with the original, --script need only fit some of them."""
    loaded: dict[Path, SavedPolicy] = {}
    misfits: dict[Path, Mismatch] = {}
    for path in paths:
        try:
            loaded[path] = load_policy(path, script)
        except Mismatch as error:
            misfits[path] = error
    for path, misfit in misfits.items():
        if not (script and loaded):
            raise misfit
        try:
            loaded[path] = load_policy(path)
        except UsageError as error:
            raise UsageError(f"{error} There is only one --script, so give that run its own command.") from error
        say(f"{path} was not made by {script}: using {loaded[path].settings['algorithm']}.py for it.")
    for path, policy in loaded.items():
        check_contract(policy.module, policy.spaces.obs_dim, path)
    return [loaded[path] for path in paths]
