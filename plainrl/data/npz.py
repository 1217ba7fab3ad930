"""The NPZ file that the tools write and every offline script reads."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from plainrl.data.dataset import Dataset
from plainrl.files import atomic


def write_npz(path: Path, data: Dataset) -> None:
    """Save transitions so that the file appears whole or not at all. Replaces a file that is already there."""
    arrays: dict[str, Any] = {
        "observations": data.obs,
        "actions": data.action,
        "rewards": data.reward,
        "next_observations": data.next_obs,
        "terminations": data.terminated,
        "truncations": data.truncated,
    }
    if data.discrete:
        ids = data.action.astype(np.int64).reshape(len(data.action), -1)
        arrays |= {"actions": ids[:, 0] if ids.shape[1] == 1 else ids, "discrete_action": True}
    if data.statistics is not None:
        arrays["state_mean"], arrays["state_std"] = data.statistics
    notes = dict(data.about)
    arrays |= {name: np.array(notes.pop(name), dtype=str) for name in ("obs_names", "action_names") if name in notes}
    if notes:
        arrays["plainrl"] = np.array(json.dumps(notes))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        np.savez(file, **arrays)
