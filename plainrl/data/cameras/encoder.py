"""A frozen pretrained network that turns a camera's frames into features, the same for convert and for export."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plainrl.data.rewards import import_function
from plainrl.errors import UsageError, fault, optional_package, require
from plainrl.randomness import own_randomness

BATCH = 8  # On a CPU, more is no faster.


class Eye(nn.Module):
    """uint8 frames [..., H, W, C] of one shape in, features [..., F] out."""

    def __init__(self, network: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.network, steps = network, preprocessing(network)
        self.mean, self.std = (nn.Buffer(torch.tensor(steps[key]).view(-1, 1, 1)) for key in ("mean", "std"))
        self.resizes = steps["size"] not in (None, list(shape[:2]))
        if self.resizes:
            self.rows, self.columns = (nn.Buffer(resizer(shape[axis], steps["size"][axis])) for axis in (0, 1))

    def forward(self, frames: Tensor) -> Tensor:
        pictures = frames.reshape(-1, *frames.shape[-3:]).permute(0, 3, 1, 2).float() / 255
        if self.resizes:
            pictures = self.rows.T @ (pictures @ self.columns)
        features = self.network((pictures.expand(-1, 3, -1, -1) - self.mean) / self.std).flatten(1)
        return features.reshape(*frames.shape[:-3], features.shape[1])


class Encoder:
    """For frames of one shape. It knows a frame that it has seen, such as a next observation, by its checksum."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.eye, self.shape = Eye(load_network(name), shape), shape
        self.width, self.probe = probe(self.eye, shape, name)
        self.seen: dict[bytes, np.ndarray] = {}

    @torch.no_grad()
    def __call__(self, frames: Iterable[np.ndarray]) -> np.ndarray:
        keys, waiting = [], dict[bytes, np.ndarray]()

        def encode() -> None:
            features = self.eye(torch.from_numpy(np.stack([*waiting.values()]))).numpy()
            self.seen.update(zip(waiting, features, strict=True))
            waiting.clear()

        for frame in frames:
            keys.append(key := hashlib.sha256(np.ascontiguousarray(frame).data).digest())
            if key not in self.seen:
                waiting[key] = frame
            if len(waiting) == BATCH:
                encode()
        if waiting:
            encode()
        return np.array([self.seen[key] for key in keys], np.float32)


def resizer(old: int, new: int) -> Tensor:
    """Antialiased bilinear resizing as an [old, new] matrix: runtimes agree on a product, and not on their filters."""
    return nn.functional.interpolate(torch.eye(old)[None, None], (old, new), mode="bilinear", antialias=True)[0, 0]


def preprocessing(network: nn.Module) -> dict[str, Any]:
    """What a timm model asks for. Any other network gets values from 0 to 1, at the frame's own size."""
    wishes = getattr(network, "pretrained_cfg", {})
    size = list(wishes["input_size"][1:]) if "input_size" in wishes else None
    return {"size": size, "mean": [*map(float, wishes.get("mean", [0]))], "std": [*map(float, wishes.get("std", [1]))]}


def checksum(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, values in sorted(network.state_dict().items()):
        digest.update(values.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def test_frames(shape: tuple[int, ...]) -> Tensor:
    """Random blurred patches [..., H, W, C], which are nearer to a camera's frames than noise is."""
    *leading, height, width, channels = shape
    patches = 255 * torch.rand(torch.Size(leading).numel(), channels, 5, 5)
    return (resizer(5, height).T @ patches @ resizer(5, width)).permute(0, 2, 3, 1).reshape(shape).byte().contiguous()


@torch.no_grad()
def probe(eye: Eye, shape: tuple[int, ...], name: str) -> tuple[int, list[float]]:
    """How many features there are, and some of a fixed frame's, which show a change that is not in the weights."""
    frame = (torch.arange(torch.Size(shape).numel()) * 7 % 251).byte().view(1, *shape)
    try:
        features = eye(frame)[0]
    except Exception as error:
        remedy = f"it must turn float32 [batch, 3, {shape[0]}, {shape[1]}] into a tensor [batch, features]"
        raise UsageError(f"the image encoder {name} failed ({fault(error)}); {remedy}.") from error
    return len(features), [part.abs().mean().item() for part in features.chunk(8)]


@lru_cache(maxsize=1)
def load_network(name: str) -> nn.Module:
    """By a timm model's name, repository or folder, or from module:function."""
    with own_randomness(0):
        network = own_network(name) if ":" in name else timm_network(name)
    return network.cpu().float().eval().requires_grad_(False)


def own_network(name: str) -> nn.Module:
    function = import_function(name, "--image-encoder")
    try:
        network = function()
    except Exception as error:
        raise UsageError(f"{name} failed ({fault(error)}); it is called without arguments.") from error
    require(isinstance(network, nn.Module), f"{name} gave a {type(network).__name__}; return a torch.nn.Module.")
    return network


def timm_network(name: str) -> nn.Module:
    try:
        timm = optional_package("timm", "timm")
    except (RuntimeError, ImportError, AttributeError, OSError) as error:
        problem = f"timm does not import ({fault(error)}), as when torchvision was built for another torch"
        raise UsageError(f"{problem}; install torch and torchvision together, from one index.") from error
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            known = "/" in name or timm.is_model(name)
            require(known, f"timm has no model {name}; give one such as resnet18.a1_in1k, a folder or module:function.")
            repository = name if "/" in name else timm.get_pretrained_cfg(name).hf_hub_id
            for file in "config.json", "model.safetensors":
                folder = Path(hf_hub_download(repository, file)).parent
        network = timm.create_model(f"local-dir:{folder}")  # timm's own loading falls back on pickles.
        network.load_state_dict(load_file(folder / "model.safetensors"))
        network.reset_classifier(0)
    except UsageError:
        raise
    except Exception as error:  # The hub, the disk and the decoders each have their own.
        remedy = "check the name and the connection, or give a folder with its config.json and model.safetensors"
        raise UsageError(f"cannot load the image encoder {name} ({fault(error)}); {remedy}.") from error
    return network
