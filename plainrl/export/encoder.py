"""Export a policy that learned from an image encoder's features with that encoder in front, to take raw frames."""

import io
import json
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plainrl.data.cameras.encoder import _checksum, _Eye, _network, _preprocessing, _probe, _test_frames
from plainrl.errors import TrainingError, fault, optional_package, require, say, warn
from plainrl.export.export import _pure, example_inputs, to_onnx
from plainrl.files import check_output, write_file
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy
from plainrl.runs.rebuild import run_folder

_TOLERANCE = 1e-3  # Runtimes round differently in each of an encoder's many layers.


class _Seeing(nn.Module):
    """Takes each camera's frames, the other observations if there are any, and whatever else the policy takes."""

    def __init__(self, policy: nn.Module, eyes: list[_Eye], columns: list[list[int]], others: list[int]) -> None:
        super().__init__()
        self.policy, self.eyes, self.vectors = policy, nn.ModuleList(eyes), len(eyes) + bool(others)
        self.order = nn.Buffer(torch.tensor([i for span in columns for i in range(*span)] + others).argsort())

    def forward(self, *inputs: Tensor) -> Tensor:
        features = [eye(frames) for eye, frames in zip(self.eyes, inputs, strict=False)]
        obs = torch.cat([*features, *inputs[len(features) : self.vectors]], -1)
        return self.policy(obs.index_select(obs.dim() - 1, self.order), *inputs[self.vectors :])


def _export_with_encoder(policy: SavedPolicy, name: str, out: Path | None, overwrite: bool) -> Path:
    """Write ONNX or a .pt2 file, provided that it gives the policy's actions. `name` may be "auto"."""
    folder = run_folder(policy.file.absolute())
    out = out or folder / "policy.onnx"
    onnx = out.suffix.lower() != ".pt2"
    own = [file.resolve() for file in (policy.file, folder / "policy.pt2", folder / "policy_best.pt2")]
    require(out.resolve() not in own, f"{out} is the run's own policy, which the tools need; choose another --out.")
    check_output(out, ".onnx" if onnx else ".pt2", overwrite)
    for package in ("onnx", "onnxscript", "onnxruntime") if onnx else ():
        optional_package(package, "onnx onnxscript onnxruntime")
    eyes, cameras = _eyes(policy, name), policy.about["image_encoder"]["cameras"]
    columns = [camera["columns"] for camera in cameras]
    others = [i for i in range(policy.spaces.obs_dim) if not any(start <= i < stop for start, stop in columns)]
    draws = not onnx and hasattr(policy.module, "draw_noise")  # As policy.pt2 does; ONNX takes the noise as an input.
    inner = policy.module if draws else _pure(policy)

    @torch.no_grad()
    def example(batch: int) -> tuple[dict[str, Tensor], Tensor]:
        """Inputs for the file, and the policy's actions on features that are put in place as convert does it."""
        given, inputs = example_inputs(policy, batch), {}
        obs = given.pop("obs")
        noise = {} if draws else given
        for camera, eye in zip(cameras, eyes, strict=True):
            label = camera["name"] + "_frames" * (camera["name"] in ("obs", "noise", "uniform", "action"))
            inputs[label] = _test_frames((*obs.shape[:-1], *camera["shape"]))
            obs[..., slice(*camera["columns"])] = eye(inputs[label])
        with own_randomness(0):
            return inputs | ({"obs": obs[..., others]} if others else {}) | noise, inner(obs, *noise.values())

    say(f"Exporting {policy.file} behind {policy.about['image_encoder']['name']}")
    with own_randomness(0):
        inputs, action = example(2)  # A batch of 1 would be baked in.
        program = _traced(_Seeing(inner, eyes, columns, others).eval(), inputs)
        content = to_onnx(program, policy, inputs) if onnx else _saved(program, policy)
        run = _loaded(content, onnx)
        error = max(_difference(policy, run, *example(batch)) for batch in (1, 7))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, content)

    names = [policy.about["obs_names"][i] for i in others] if "obs_names" in policy.about else []
    for label, value in (inputs | {"action": action}).items():
        listed = f" ({', '.join(names[:12])}{', ...' if names[12:] else ''})" if label == "obs" and names else ""
        say(f"  {label}: {value.numpy().dtype} [{', '.join(['batch', *map(str, value.shape[1:])])}]{listed}")
    say(f"Wrote {out}; from raw frames, its actions are within {error:.1g} of the policy's.")
    return out


def _eyes(policy: SavedPolicy, name: str) -> list[_Eye]:
    """One for each camera, provided that they compute what they did when the data was converted."""
    note = policy.about.get("image_encoder", {})
    require(note, f"{policy.name} did not learn from data converted with --image-encoder; leave out the flag.")
    if name == "auto":
        name = note["name"]
        require(":" not in name, f"the encoder {name} is code; if you trust it, give --image-encoder {name}.")
    _network.cache_clear()
    network, eyes = _network(name), []
    remedy = f"give --image-encoder the one that the data was converted with ({note['name']}), or convert again"
    require(_checksum(network) == note["checksum"], f"{name} has other weights than at conversion; {remedy}.")
    std = getattr(getattr(policy.module, "standardize", None), "std", None)
    for camera in note["cameras"]:
        eyes.append(_Eye(network, shape := tuple(camera["shape"])))
        (width, probe), (start, stop) = _probe(eyes[-1], shape, name), camera["columns"]
        same = _preprocessing(network) == note["preprocessing"] and width == stop - start
        same = same and np.allclose(probe, camera["probe"], 0, 1e-3 * max(camera["probe"]))
        require(same, f"{name} has the same weights as at conversion, and gives other features; {remedy}.")
        if std is not None and std[start:stop].min() < min(0.1 * camera.get("least_std", 0), 1):
            problem = f"the policy divides features of {camera['name']} by as little as {std[start:stop].min():.1g}"
            warn(f"{problem}, so a new sight may swamp it. Train with the converted file's state_mean and state_std.")
    return eyes


def _traced(module: nn.Module, inputs: dict[str, Tensor]) -> Any:
    try:
        with redirect_stderr(io.StringIO()):
            any_batch = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
            program = torch.export.export(module, tuple(inputs.values()), dynamic_shapes=any_batch)
    except Exception as error:
        problem = f"torch cannot export this encoder and policy ({fault(error)})"
        raise TrainingError(f"{problem}, so nothing was written; export without --image-encoder.") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # These would tell of this machine's folders.
    return program


def _saved(program: Any, policy: SavedPolicy) -> bytes:
    about = {"algorithm": policy.settings["algorithm"], "source": policy.file.name, "spaces": asdict(policy.spaces)}
    torch.export.save(program, content := io.BytesIO(), extra_files={"plainrl.json": json.dumps(about | policy.about)})
    return content.getvalue()


def _loaded(content: bytes, onnx: bool) -> Callable[[dict[str, Tensor]], np.ndarray]:
    if not onnx:
        module = torch.export.load(io.BytesIO(content)).module()
        return lambda inputs: module(*inputs.values()).numpy()
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]


def _difference(policy: SavedPolicy, run: Callable[..., Any], inputs: dict[str, Tensor], wanted: Tensor) -> float:
    """The largest between the file's actions and the policy's. Ids must be equal."""
    with own_randomness(0):
        found = run(inputs)
    bounds = np.abs([policy.spaces.low, policy.spaces.high])
    scale = 0.0 if policy.spaces.discrete else np.where(np.isfinite(bounds), bounds, 1.0).max(0).clip(min=1.0)
    if found.shape != wanted.shape or not (np.abs(found - wanted.numpy()) <= _TOLERANCE * scale).all():
        problem = f"the file gives {found.tolist()!s:.100} where the policy gives {wanted.tolist()!s:.100}"
        raise TrainingError(f"{problem}, so nothing was written; export without --image-encoder.")
    return float(np.abs(found - wanted.numpy()).max())
