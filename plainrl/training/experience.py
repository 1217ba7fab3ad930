"""What fine-tuning has gathered in its environment, and how that is saved."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainrl.errors import TrainingError, UsageError, check_memory, warn
from plainrl.files import atomic
from plainrl.runs.stored import checkpoints, read_checkpoint

UNFILLED = 2**62  # The episode of a row that is still empty, so that episodes stay sorted.


class Episodes:
    """Where each episode starts among the rows, and the actions that are left of a chunk."""

    def __init__(self) -> None:
        self.starts: list[int] = [0]
        self.plan: list[list[float]] = []

    def begin(self, row: int) -> None:
        self.starts += [row] if self.starts[-1] < row else []
        self.plan = []

    def state_dict(self) -> dict[str, Any]:
        return {"starts": list(self.starts), "plan": list(self.plan)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.starts, self.plan = list(state["starts"]), list(state["plan"])


class Experience:
    """Every step in time order. The rows are too large for each checkpoint, and lie beside the two newest."""

    def __init__(self, steps: int, obs_dim: int, act_dim: int, device: str, folder: Path) -> None:
        check_memory(8 * steps * (obs_dim + act_dim + 2), device, "the new experience", "lower --steps")
        widths = [obs_dim, act_dim, 1, obs_dim, 1]
        self.rows, self.added, self.folder = torch.empty(steps, sum(widths), device=device), 0, folder
        self.episodes, self.episode = Episodes(), torch.full((steps,), UNFILLED, device=device)
        self.obs, action, reward, next_obs, terminated = self.rows.split(widths, dim=1)
        self.columns = self.obs, action, reward[:, 0], next_obs, terminated[:, 0], self.episode  # Those of a Log.

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [terminated]], dtype=np.float32)
        self.rows[self.added], self.episode[self.added] = torch.from_numpy(row), len(self.episodes.starts) - 1
        self.added += 1

    def history(self, obs: np.ndarray, length: int) -> Tensor:
        """The newest observations of this episode, ending with `obs`; at its start the first one repeats."""
        earlier = self.obs[max(self.episodes.starts[-1], self.added - length + 1) : self.added]
        known = torch.cat([earlier, torch.from_numpy(obs).to(earlier.device)[None]])
        return known[torch.arange(len(known) - length, len(known)).clamp(min=0)]

    def state_dict(self) -> dict[str, int]:
        """Writes the rows, for the checkpoint that is about to be made."""
        rows, path = self.rows[: self.added].cpu().numpy(), rows_file(self.folder, self.added)
        try:
            with atomic(path) as file:
                np.save(file, rows)
        except OSError as error:
            raise TrainingError(f"cannot write {path} ({error}); make room, and go on with --resume.") from error
        before = max((step for step in checkpoints(self.folder) if step < self.added), default=0)
        for old in set(path.parent.glob("buffer_*.npy")) - {path, rows_file(self.folder, before)}:
            old.unlink()
        return {"added": self.added, "checksum": zlib.crc32(rows.data)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """After that of `episodes`."""
        rows, self.added = read_rows(self.folder, state), state["added"]
        self.rows[: self.added] = torch.from_numpy(rows)
        numbers = np.searchsorted(self.episodes.starts, np.arange(self.added), side="right") - 1
        self.episode[: self.added] = torch.from_numpy(numbers)


def rows_file(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"buffer_{step}.npy"


def read_rows(folder: Path, state: Mapping[str, int]) -> np.ndarray:
    path = rows_file(folder, state["added"])
    with suppress(Exception):  # A damaged header fails in many ways.
        if zlib.crc32(rows := np.load(path)) == state["checksum"]:
            return rows
    raise UsageError(f"{path} is missing or damaged; copy it again, or start a new run.")


def set_aside_damaged(folder: Path) -> None:
    """Where the newest checkpoint's rows are damaged and the one before has its own, let the run go on from that."""
    if len(saved := list(checkpoints(folder).values())) < 2:
        return

    def has_its_rows(file: Path) -> bool:
        with suppress(UsageError, KeyError):
            return read_rows(folder, read_checkpoint(file)["parts"]["buffer"]) is not None
        return False

    if not has_its_rows(saved[-1]) and has_its_rows(saved[-2]):
        warn(f"{saved[-1]} or its experience is damaged; going on from the checkpoint before.")
        saved[-1].replace(saved[-1].with_suffix(".damaged"))
