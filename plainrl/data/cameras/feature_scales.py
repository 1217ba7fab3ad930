"""How the scripts are to standardise an image encoder's features."""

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
    """Give each feature at least its camera's typical deviation.

    A feature behind a ReLU may barely stir in the recording. Divided by its own deviation, it would swamp the policy
    on the first frame that wakes it.
    """
    if "image_encoder" not in data.about:
        return
    data.statistics = None
    mean, std = obs_statistics(data)
    for camera in data.about["image_encoder"]["cameras"]:
        own, centre = (values[slice(*camera["columns"])] for values in (std, mean))
        if not own.any():
            warn(f"the features of {camera['name']} never change. Check that camera, or leave it out with --obs.")
        elif dead := int((own == 0).sum()):
            say(f"{dead:,} of the {len(own):,} features of {camera['name']} never change, and are ignored.")
        camera["least_std"] = float(max(np.mean(own**2), 1e-4 * np.mean(centre**2)) ** 0.5)
        np.maximum(own, camera["least_std"], out=own)
    data.statistics = np.stack([mean, std])
