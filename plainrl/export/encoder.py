"""Export a policy that learned from an image encoder's features with that encoder in front, to take raw frames."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from plainrl.data.cameras.encoder import Eye, checksum, load_network, preprocessing, probe, test_frames
from plainrl.errors import require, say, warn
from plainrl.export.function import Inputs, example_inputs, pure, standardizer
from plainrl.export.models import largest_error, print_signature, to_onnx, to_pt2
from plainrl.files import check_output, write_file
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy, bracketed
from plainrl.runs.stored import run_folder

TOLERANCE = 1e-3  # Runtimes round differently in each of an encoder's many layers.


class Seeing(nn.Module):
    """Takes each camera's frames, the other observations if there are any, and whatever else the policy takes."""

    def __init__(self, policy: nn.Module, eyes: list[Eye], columns: list[list[int]], others: list[int]) -> None:
        super().__init__()
        self.policy, self.eyes, self.vectors = policy, nn.ModuleList(eyes), len(eyes) + bool(others)
        self.order = nn.Buffer(torch.tensor([i for span in columns for i in range(*span)] + others).argsort())

    def forward(self, *inputs: Tensor) -> Tensor:
        features = [eye(frames) for eye, frames in zip(self.eyes, inputs, strict=False)]
        obs = torch.cat([*features, *inputs[len(features) : self.vectors]], -1)
        return self.policy(obs.index_select(obs.dim() - 1, self.order), *inputs[self.vectors :])


def export_with_encoder(policy: SavedPolicy, name: str, out: Path, overwrite: bool) -> None:
    """Write ONNX or a .pt2 file, provided that it gives the policy's actions. `name` may be "auto"."""
    require(not policy.state_size, f"{policy.name} has a memory; export it without --image-encoder.")
    folder = run_folder(policy.file.absolute())
    onnx = out.suffix.lower() != ".pt2"
    own = [file.resolve() for file in (policy.file, folder / "policy.pt2", folder / "policy_best.pt2")]
    require(out.resolve() not in own, f"{out} is the run's own policy, which the tools need; choose another --out.")
    check_output(out, ".onnx" if onnx else ".pt2", overwrite)
    eyes, cameras = checked_eyes(policy, name), policy.about["image_encoder"]["cameras"]
    columns = [camera["columns"] for camera in cameras]
    others = [i for i in range(policy.spaces.obs_dim) if not any(start <= i < stop for start, stop in columns)]
    draws = not onnx and hasattr(policy.module, "draw_noise")  # As policy.pt2 does; ONNX takes the noise as an input.
    inner = policy.module if draws else pure(policy)

    @torch.no_grad()
    def example(batch: int) -> tuple[Inputs, Tensor]:
        """Inputs for the file, and the policy's actions on features that are put in place as convert does it."""
        given, inputs = example_inputs(policy, batch), {}
        obs = given.pop("obs")
        noise = {} if draws else given
        for camera, eye in zip(cameras, eyes, strict=True):
            label = camera["name"] + "_frames" * (camera["name"] in ("obs", "noise", "uniform", "action"))
            inputs[label] = test_frames((*obs.shape[:-1], *camera["shape"]))
            obs[..., slice(*camera["columns"])] = eye(inputs[label])
        with own_randomness(0):
            return inputs | ({"obs": obs[..., others]} if others else {}) | noise, inner(obs, *noise.values())

    say(f"Exporting {policy.file} behind {policy.about['image_encoder']['name']}")
    (inputs, action), remedy = example(2), "export without --image-encoder"
    content, run = (to_onnx if onnx else to_pt2)(Seeing(inner, eyes, columns, others), inputs, policy, remedy)
    error = largest_error(run, example, policy.spaces, TOLERANCE, remedy)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, content)

    names = [policy.about["obs_names"][i] for i in others] if "obs_names" in policy.about else []
    print_signature(inputs | {"action": action}, {"obs": bracketed(names)})
    say(f"Wrote {out}; from raw frames, its actions are within {error:.1g} of the policy's.")


def checked_eyes(policy: SavedPolicy, name: str) -> list[Eye]:
    """One for each camera, provided that they compute what they did when the data was converted."""
    note = policy.about.get("image_encoder", {})
    require(note, f"{policy.name} did not learn from data converted with --image-encoder; leave out the flag.")
    if name == "auto":
        name = note["name"]
        require(":" not in name, f"the encoder {name} is code; if you trust it, give --image-encoder {name}.")
    load_network.cache_clear()
    network, eyes = load_network(name), []
    remedy = f"give --image-encoder the one that the data was converted with ({note['name']}), or convert again"
    require(checksum(network) == note["checksum"], f"{name} has other weights than at conversion; {remedy}.")
    std = getattr(standardizer(policy), "std", torch.ones(0)).tolist()
    for camera in note["cameras"]:
        eyes.append(Eye(network, shape := tuple(camera["shape"])))
        (width, features), (start, stop) = probe(eyes[-1], shape, name), camera["columns"]
        same = preprocessing(network) == note["preprocessing"] and width == stop - start
        same = same and np.allclose(features, camera["probe"], 0, 1e-3 * max(camera["probe"]))
        require(same, f"{name} has the same weights as at conversion, and gives other features; {remedy}.")
        least = min((value for value in std[start:stop] if value > 0), default=1)  # At 0 or inf a column is ignored.
        if least < min(0.1 * camera.get("least_std", 0), 1):
            problem = f"the policy divides features of {camera['name']} by as little as {least:.1g}"
            warn(f"{problem}, so a new sight may swamp it. Convert the data again, and train on that.")
    return eyes
