"""Export a saved policy to ONNX, with its normalisation and action bounds inside, and check it against torch.

The model takes `obs`, float32 raw observations of any batch size, and gives `action` in the environment's units.
Diffusion-QL's also takes its random numbers: `noise`, standard normal, and `uniform`, in (0, 1).

    python -m tools.export runs/robot
    python -m tools.export runs/robot/checkpoints/step_20000.pt --out early.onnx
"""

import io
import json
import logging
import warnings
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

from plainrl.errors import TrainingError, exit_codes, fault, optional_package, require, say
from plainrl.files import at_home, check_output, write_file
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy, _Columns, _named, load_policy
from plainrl.runs.rebuild import run_folder

TOLERANCE = 1e-5
OPSET = 18
_IR_VERSION = 8  # The one that came with that opset. torch writes 10, which onnxruntime refuses before 1.18.
_OPTIONAL_NAME = tyro.constructors.PrimitiveConstructorSpec[str | None](
    "*", "[NAME]", lambda words: " ".join(words) or "auto", lambda _: True, lambda name: [str(name)]
)


@dataclass
class Args:
    policy: tyro.conf.Positional[Path]  # A run folder, a .pt2 file or a checkpoint.
    out: Path | None = None  # The file to write; by default policy.onnx in the run's folder.
    overwrite: bool = False  # Replace that file if it exists.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.
    # Take raw frames, through the encoder that convert used; NAME says where it is now. Then --out may be a .pt2 file.
    image_encoder: Annotated[str | None, _OPTIONAL_NAME] = None


class NoiseAsInput(nn.Module):
    """A policy with draw_noise and act, such as Diffusion-QL's, as a pure function: the same in every runtime."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Tensor, noise: Tensor, uniform: Tensor | None = None) -> Tensor:
        return self.policy.act(obs, noise) if uniform is None else self.policy.act(obs, noise, uniform)


class _ByName(nn.Module):
    """A policy that takes a dict of members, with an input for each."""

    def __init__(self, policy: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.policy, self.names = policy, names

    def forward(self, *members: Tensor) -> Tensor:
        return self.policy(dict(zip(self.names, members, strict=True)))


def export(args: Args) -> Path:
    """Write the model, provided that it gives torch's actions, and return its path."""
    if args.image_encoder:
        from plainrl.export.encoder import _export_with_encoder

        policy, out = load_policy(args.policy, args.script), at_home(args, "out").out
        return _export_with_encoder(policy, args.image_encoder, out, args.overwrite)
    for package in "onnx", "onnxscript", "onnxruntime":
        optional_package(package, "onnx onnxscript onnxruntime")
    policy = load_policy(args.policy, args.script)
    out = at_home(args, "out").out or run_folder(policy.file.absolute()) / "policy.onnx"
    check_output(out, ".onnx", args.overwrite)

    say(f"Exporting {policy.file}")
    if encoder := policy.about.get("image_encoder"):
        say(f"This model takes features among its obs. For raw frames, add --image-encoder {encoder['name']}")
    module = _pure(policy)
    torch.manual_seed(0)
    model = to_onnx(module, policy)
    error = check(model, module, policy)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, model)

    inputs = example_inputs(policy, 1)
    names = {"obs": "obs_names", "action": "action_names" if policy.table is None else "action_columns"}
    for name, value in (inputs | {"action": module(*inputs.values())}).items():
        shape = ", ".join(["batch", *map(str, value.shape[1:])])
        say(f"  {name}: {value.numpy().dtype} [{shape}]{_named(policy, names.get(name, ''))}")
    say(f"Wrote {out}; in onnxruntime its actions are within {error:.1g} of torch's.")
    return out


def _pure(policy: SavedPolicy) -> nn.Module:
    """The function that the model is to compute."""
    module: Any = policy.module if policy.table is None else _Columns(policy.module, policy.table).eval()
    if policy.settings.get("cnn") and len(names := list(example_inputs(policy, 1))) > 1:
        return _ByName(module, names).eval()
    if not hasattr(module, "draw_noise"):
        return module
    with own_randomness(1):
        obs = example_inputs(policy, 7)["obs"]
    with own_randomness(0):
        wanted = module(obs)
    with own_randomness(0):
        noise = _noise(module, obs)
        same = hasattr(module, "act") and len(noise) <= 2 and torch.equal(module.act(obs, *noise), wanted)
    rule = "forward(obs) must equal act(obs, *draw_noise(obs)), with one or two tensors of noise"
    require(same, f"the Policy has a draw_noise, so {rule}; move the rest of forward into act, or deploy policy.pt2.")
    return NoiseAsInput(module).eval()


def _noise(module: Any, obs: Tensor) -> tuple[Tensor, ...]:
    noise = module.draw_noise(obs) if hasattr(module, "draw_noise") else ()
    return (noise,) if isinstance(noise, Tensor) else tuple(noise)


def example_inputs(policy: SavedPolicy, batch: int) -> dict[str, Tensor]:
    """Random observations, spread like the training data where the policy records how that was."""
    obs = torch.randn(batch, *policy.obs_shape)
    scaler: Any = getattr(policy.module, "standardize", None)
    if hasattr(scaler, "examples"):
        given = scaler.members(scaler.examples(obs))
        return given if isinstance(given, dict) else {"obs": given}
    if getattr(getattr(scaler, "std", None), "shape", None) == obs.shape[-1:]:
        obs = scaler.mean + scaler.std * obs
    return dict(zip(("obs", "noise", "uniform"), (obs, *_noise(policy.module, obs)), strict=False))


def squeeze(x: Any, dim: int) -> Any:
    """torch leaves a dimension longer than 1 alone, as for MultiDiscrete actions; ONNX's own Squeeze refuses it."""
    from onnxscript import opset18

    axes: Any = opset18.Constant(value_ints=[dim])
    return opset18.Squeeze(x, axes) if x.shape[dim] == 1 else opset18.Identity(x)


def to_onnx(module: nn.Module, policy: SavedPolicy, inputs: dict[str, Tensor] | None = None) -> bytes:
    inputs = inputs or example_inputs(policy, 2)  # A batch of 1 would be baked in.
    shapes = tuple({0: torch.export.Dim("batch")} for _ in inputs)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the torchvision operators that it lacks.
    try:
        # The warnings concern torch's own internals; check() judges the result.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["action"],
                dynamic_shapes=(shapes,) if isinstance(module, _ByName) else shapes,
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.squeeze.dim: squeeze},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = f"ONNX cannot express this Policy ({fault(cause)})"
        raise TrainingError(f"{problem}, so nothing was written; deploy policy.pt2 instead.") from error
    assert program is not None
    about = {"algorithm": policy.settings["algorithm"], "source": policy.file.name, "spaces": asdict(policy.spaces)}
    program.model.metadata_props["plainrl"] = json.dumps(about | policy.about)
    model = program.model_proto
    graph, model.ir_version = model.graph, _IR_VERSION
    # Metadata on these is all that the newer version adds here. It holds stack traces, with this machine's folders.
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer:
        part.ClearField("metadata_props")
    return model.SerializeToString()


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
        export(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
