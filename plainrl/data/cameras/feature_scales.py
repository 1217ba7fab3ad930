"""Making an image encoder's features safe to standardise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plainrl.data.dataset import Dataset, obs_statistics
from plainrl.errors import require, say, warn


def require_one_encoder(sources: Sequence[tuple[str, Dataset]]) -> None:
    def identity(data: Dataset) -> Any:
        note = data.about.get("image_encoder")
        return note and (note["checksum"], note["preprocessing"], {c["name"]: c["shape"] for c in note["cameras"]})

    for name, data in sources[1:]:
        problem = f"{name} and {sources[0][0]} differ in their image encoder, or their cameras' names or sizes"
        require(identity(data) == identity(sources[0][1]), f"{problem}; convert recordings that are alike in those.")


def set_scales(data: Dataset) -> None:
    """Hold still each feature that moves far less than its camera's others, so that the scripts ignore it.

    A feature behind a ReLU may barely stir in the recording. Divided by its own deviation, it would swamp the policy
    on the first frame that wakes it.
    """
    if "image_encoder" not in data.about:
        return
    mean, std = obs_statistics(data)
    for camera in data.about["image_encoder"]["cameras"]:
        columns = np.arange(*camera["columns"])
        typical = max(np.mean(std[columns] ** 2), 1e-4 * np.mean(mean[columns] ** 2)) ** 0.5
        camera["least_std"] = float(typical)
        faint = columns[std[columns] <= 0.1 * typical]
        if len(faint) == len(columns):
            warn(f"the features of {camera['name']} never change. Check that camera, or leave it out with --obs.")
        elif len(faint) > 0:
            say(f"{len(faint):,} of the {len(columns):,} features of {camera['name']} hardly change, and are ignored.")
        data.obs[:, faint] = mean[faint]
        data.next_obs[:, faint] = mean[faint]
