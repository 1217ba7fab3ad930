"""Export a saved policy to ONNX, with its normalisation and action bounds inside, and check it against torch.

The model takes `obs`, float32 raw observations of any batch size, and gives `action` in the environment's units.
Diffusion-QL's also takes its random numbers: `noise`, standard normal, and `uniform`, in (0, 1).

    python -m tools.export runs/robot
    python -m tools.export runs/robot/checkpoints/step_20000.pt --out early.onnx
"""

import json
import logging
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

import dql

from .common import TrainingError, optional_package, parse_args, say, write_file
from .policies import SavedPolicy, load_policy
from .scripts import check_output, exit_codes

TOLERANCE = 1e-5
OPSET = 18


@dataclass
class Args:
    policy: tyro.conf.Positional[Path]  # A run folder, a .pt2 file or a checkpoint.
    out: Path | None = None  # The file to write; by default policy.onnx in the run's folder.
    overwrite: bool = False  # Replace that file if it exists.


class NoiseAsInput(nn.Module):
    """Diffusion-QL's policy as a pure function, which gives the same action in every runtime."""

    def __init__(self, policy: dql.Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Tensor, noise: Tensor, uniform: Tensor) -> Tensor:
        return self.policy.act(obs, noise, uniform)


def export(args: Args) -> Path:
    """Write the model, provided that it gives torch's actions, and return its path."""
    for package in "onnx", "onnxscript", "onnxruntime":
        optional_package(package, "onnx onnxscript onnxruntime")
    policy = load_policy(args.policy)
    folder = policy.file.absolute().parent
    out = args.out or (folder.parent if folder.name == "checkpoints" else folder) / "policy.onnx"
    check_output(out, ".onnx", args.overwrite)

    say(f"Exporting {policy.file}")
    torch.manual_seed(0)
    module = NoiseAsInput(policy.module).eval() if isinstance(policy.module, dql.Policy) else policy.module
    model = to_onnx(module, policy)
    error = check(model, module, policy)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, model)

    inputs = example_inputs(policy, 1)
    for name, value in (inputs | {"action": module(*inputs.values())}).items():
        say(f"  {name}: {value.numpy().dtype} [{', '.join(['batch', *map(str, value.shape[1:])])}]")
    say(f"Wrote {out}; in onnxruntime its actions are within {error:.1g} of torch's.")
    return out


def example_inputs(policy: SavedPolicy, batch: int) -> dict[str, Tensor]:
    """Random observations, spread like the training data where the policy records how that was."""
    obs = torch.randn(batch, *policy.obs_shape)
    if scaler := getattr(policy.module, "standardize", None):
        obs = scaler.mean + scaler.std * obs
    if not isinstance(policy.module, dql.Policy):
        return {"obs": obs}
    noise, uniform = policy.module.draw_noise(obs)
    return {"obs": obs, "noise": noise, "uniform": uniform}


def squeeze(x: Any, dim: int) -> Any:
    """torch leaves a dimension longer than 1 alone, as for MultiDiscrete actions; ONNX's own Squeeze refuses it."""
    from onnxscript import opset18

    axes: Any = opset18.Constant(value_ints=[dim])
    return opset18.Squeeze(x, axes) if x.shape[dim] == 1 else opset18.Identity(x)


def to_onnx(module: nn.Module, policy: SavedPolicy) -> bytes:
    inputs = example_inputs(policy, 2)  # A batch of 1 would be baked in.
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the torchvision operators that it lacks.
    with warnings.catch_warnings(action="ignore"):  # They concern torch's own internals; check() judges the result.
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes=[{0: batch} for _ in inputs],
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.squeeze.dim: squeeze},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, which name folders on this machine.
    about = {"algorithm": policy.settings["algorithm"], "source": policy.file.name, "spaces": asdict(policy.spaces)}
    program.model.metadata_props["plainrl"] = json.dumps(about)
    return program.model_proto.SerializeToString()


def check(model: bytes, module: nn.Module, policy: SavedPolicy) -> float:
    """The largest difference between onnxruntime's actions and torch's, at batch sizes 1 and 7."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    # float32 cannot resolve 1e-5 in an action near 500, so the tolerance grows with bounds beyond 1. Ids must be equal.
    bounds = np.abs([policy.spaces.low, policy.spaces.high])
    scale = 0.0 if policy.spaces.discrete else np.where(np.isfinite(bounds), bounds, 1.0).max(0).clip(min=1.0)
    largest = 0.0
    for batch in 1, 7:
        inputs = example_inputs(policy, batch)
        wanted = module(*inputs.values()).numpy()
        (found,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        if found.shape != wanted.shape or not (np.abs(found - wanted) <= TOLERANCE * scale).all():
            problem = f"onnxruntime gives {found.tolist()!s:.100} where torch gives {wanted.tolist()!s:.100}"
            raise TrainingError(f"{problem}, so nothing was written; deploy policy.pt2 instead.")
        largest = max(largest, float(np.abs(found - wanted).max()))
    return largest


def main() -> None:
    with exit_codes():
        export(parse_args(Args, __doc__, {}))


if __name__ == "__main__":
    main()
