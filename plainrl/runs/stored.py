"""Find a run's files, and read them as they were stored. Nothing is unpickled, and nothing in them is run."""

import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from plainrl.errors import UsageError, require
from plainrl.scripts import checksum

FORMAT_VERSION = 4
NO_NOTES = ("format_version", "settings", "spaces", "layers", "probe", "probes")  # In a policy.json.
Saved = dict[str, Any]  # A checkpoint, or what a .pt2 file says of its policy.


def saved_settings(run: Path) -> dict[str, Any]:
    """Those in a run's args.json, or none if that cannot be read."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((run / "args.json").read_text()))
    return {}


def run_folder(file: Path) -> Path:
    """Of a policy or a checkpoint."""
    folder = file.parent if file.parent.name not in ("", "..") else file.resolve().parent
    return folder.parent if folder.name == "checkpoints" else folder


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {path.stem.removeprefix("step_"): path for path in run.glob("checkpoints/step_*.pt")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def find_checkpoint(run: str | Path) -> Path:
    """A checkpoint that is named, or a run folder's newest."""
    path = Path(os.path.expanduser(run))
    require(path.exists(), f"{path} does not exist; name a run folder or a checkpoint.")
    if path.is_file():
        require(path.suffix != ".pt2", f"{path} holds only a policy; give its run folder.")
        return path
    found = checkpoints(path)
    require(found, f"{path} holds no checkpoints/step_N.pt; name the --run-dir of a run that has saved one.")
    return found[max(found)]


def kept_script(file: Path, settings: Mapping[str, Any]) -> Path | None:
    """The run's copy of the script that wrote this file. One that was resumed after an edit keeps several."""
    folder = run_folder(file)
    copies = filter(Path.is_file, [*sorted(folder.glob("script*.py")), *folder.glob("checkpoints/script*.py")])
    return next((path for path in copies if checksum(path.read_bytes()) == settings.get("script_checksum")), None)


def is_intact(file: Path) -> bool:
    """By the zip file's own checksums, which torch.load does not look at."""
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # Each decoder has errors of its own.
        return archive.testzip() is None
    return False


def check_version(file: Path, saved: Saved) -> None:
    version = saved["format_version"]
    require(version <= FORMAT_VERSION, f"{file} has format version {version}; open it with a newer PlainRL.")


def read_checkpoint(file: Path) -> Saved:
    try:
        require(is_intact(file), "its checksums differ")
        saved = torch.load(file, map_location="cpu", weights_only=True)
        whole = all(isinstance(saved[key], dict) for key in ("settings", "spaces", "agent"))
        require(whole and isinstance(saved["format_version"], int), "it holds other things")
    except Exception as error:
        raise UsageError(f"{file} is damaged or not a checkpoint; copy it again, or use an earlier one.") from error
    check_version(file, saved)
    return saved


def read_policy_file(file: Path) -> tuple[Saved, dict[str, torch.Tensor]]:
    """The policy.json and the raw weights of a .pt2 file. torch.export.load would unpickle parts of it."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            saved = json.loads(archive.read(members["extra/policy.json"]))
            check_version(file, saved)
            notes = {key: value for key, value in saved.items() if key not in NO_NOTES}
            saved |= {"notes": notes, "settings": dict(saved["settings"]), "spaces": dict(saved["spaces"])}
            index = json.loads(archive.read(members["data/weights/model_weights_config.json"]))
            weights = {
                name: tensor(archive.read(members[f"data/weights/{entry['path_name']}"]), entry["tensor_meta"])
                for name, entry in index["config"].items()
            }
    except UsageError:
        raise
    except Exception as error:
        problem = f"{file} is damaged, or was not written by these scripts ({error!r:.200})"
        raise UsageError(f"{problem}; copy it again, or name one of the run's checkpoints.") from error
    return saved, weights


def tensor(content: bytes, meta: Mapping[str, Any]) -> torch.Tensor:
    from torch._export.serde.serialize import deserialize_scalar_type

    dtype = deserialize_scalar_type(meta["dtype"])
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    if not content:
        return torch.empty(0, dtype=dtype).reshape(sizes)
    storage = torch.frombuffer(bytearray(content), dtype=dtype)
    return storage.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
