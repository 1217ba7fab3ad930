"""Turn a function into a file's bytes, as ONNX or as a torch program, and check what those bytes compute."""

import io
import json
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plainrl.errors import TrainingError, fault, optional_package, say
from plainrl.export.function import Inputs, Outputs, named
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy

OPSET = 18
IR_VERSION = 8  # The one that came with that opset. torch writes 10, which onnxruntime refuses before 1.18.

Runner = Callable[[Inputs], list[np.ndarray]]  # Gives a file's outputs.


def require_onnx() -> None:
    for package in "onnx", "onnxscript", "onnxruntime":
        optional_package(package, "onnx onnxscript onnxruntime")


def description(policy: SavedPolicy) -> str:
    about = {"algorithm": policy.settings["algorithm"], "source": policy.file.name, "spaces": asdict(policy.spaces)}
    return json.dumps(about | policy.about)


class Positional(nn.Module):
    """Gives any function one signature, so that one form of dynamic_shapes fits all."""

    def __init__(self, function: nn.Module) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Outputs:
        return self.function(*inputs)


def trace(function: nn.Module, inputs: Inputs, remedy: str) -> torch.export.ExportedProgram:
    """For any batch size, given an example of two: a batch of one would be baked in."""
    try:
        with redirect_stderr(io.StringIO()):
            any_batch = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
            program = torch.export.export(Positional(function).eval(), (*inputs.values(),), dynamic_shapes=any_batch)
    except Exception as error:
        problem = f"torch cannot export this Policy ({fault(error)})"
        raise TrainingError(f"{problem}, so nothing was written; {remedy}.") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # These would tell of this machine's folders.
    return program


def to_pt2(function: nn.Module, inputs: Inputs, policy: SavedPolicy, remedy: str) -> tuple[bytes, Runner]:
    content = io.BytesIO()
    torch.export.save(trace(function, inputs, remedy), content, extra_files={"plainrl.json": description(policy)})
    module = torch.export.load(io.BytesIO(content.getvalue())).module()
    return content.getvalue(), lambda given: [module(*given.values()).numpy()]


def squeeze(x: Any, dim: int) -> Any:
    """torch leaves a dimension longer than 1 alone, as for MultiDiscrete actions; ONNX's own Squeeze refuses it."""
    from onnxscript import opset18

    axes: Any = opset18.Constant(value_ints=[dim])
    return opset18.Squeeze(x, axes) if x.shape[dim] == 1 else opset18.Identity(x)


def to_onnx(function: nn.Module, inputs: Inputs, policy: SavedPolicy, remedy: str) -> tuple[bytes, Runner]:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the torchvision operators that it lacks.
    try:
        # The warnings concern torch's own internals; largest_error judges the result.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                trace(function, inputs, remedy),
                input_names=list(inputs),
                output_names=["action", "next_state"] if policy.state_size else ["action"],
                dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.squeeze.dim: squeeze},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = f"ONNX cannot express this Policy ({fault(cause)})"
        raise TrainingError(f"{problem}, so nothing was written; {remedy}.") from error
    assert program is not None
    program.model.metadata_props["plainrl"] = description(policy)
    model = program.model_proto
    graph, model.ir_version = model.graph, IR_VERSION
    # Metadata on these is all that the newer version adds here. It holds stack traces, with this machine's folders.
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer:
        part.ClearField("metadata_props")
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda given: session.run(None, {name: value.numpy() for name, value in given.items()})


def largest_error(
    run: Runner, example: Callable[[int], tuple[Inputs, Outputs]], spaces: Any, tolerance: float, remedy: str
) -> float:
    """Between the file's actions and those wanted, at batch sizes 1 and 7. Ids must be equal."""
    # float32 cannot resolve 1e-5 in an action near 500, so the tolerance grows with bounds beyond 1.
    bounds = np.abs([spaces.low, spaces.high])
    scale = 0.0 if spaces.discrete else np.where(bounds < 1e38, bounds, 1.0).max(0).clip(min=1.0)
    largest = 0.0
    for inputs, outputs in map(example, (1, 7)):
        with own_randomness(0):
            results = run(inputs)
        for found, (name, wanted) in zip(results, named(outputs).items(), strict=True):
            allowed = tolerance * (scale if name == "action" else 1 + wanted.abs().numpy())
            if found.shape != wanted.shape or not (np.abs(found - wanted.numpy()) <= allowed).all():
                problem = f"the file gives {found.tolist()!s:.100} where the policy gives {wanted.tolist()!s:.100}"
                raise TrainingError(f"{problem}, so nothing was written; {remedy}.")
        largest = max(largest, float(np.abs(results[0] - named(outputs)["action"].numpy()).max()))
    return largest


def print_signature(tensors: Inputs, names: dict[str, str]) -> None:
    for label, value in tensors.items():
        shape = ", ".join(["batch", *map(str, value.shape[1:])])
        say(f"  {label}: {value.numpy().dtype} [{shape}]{names.get(label, '')}")
