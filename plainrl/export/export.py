"""Export a saved policy to ONNX, with its normalisation and action bounds inside, and check it against torch.

The model takes `obs`, float32 raw observations of any batch size, and gives `action` in the environment's units.
Diffusion-QL's also takes its random numbers: `noise`, standard normal, and `uniform`, in (0, 1).
FQL's takes only `noise`.
A policy with memory also takes `state`, zeros at an episode's start, and gives `next_state`.

    plainrl export runs/robot
    plainrl export runs/robot/checkpoints/step_20000.pt --out early.onnx
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from plainrl.errors import say
from plainrl.export.encoder import export_with_encoder
from plainrl.export.function import Inputs, Outputs, example_inputs, named, pure
from plainrl.export.models import largest_error, print_signature, require_onnx, to_onnx
from plainrl.files import at_home, check_output, write_file
from plainrl.flags import parse_args
from plainrl.randomness import own_randomness
from plainrl.runs.policies import SavedPolicy, load_policies
from plainrl.runs.stored import run_folder

TOLERANCE = 1e-5
OPTIONAL_NAME = tyro.constructors.PrimitiveConstructorSpec[str | None](
    "*", "[NAME]", lambda words: " ".join(words) or "auto", lambda _: True, lambda name: [str(name)]
)


@dataclass
class Args:
    policy: tyro.conf.Positional[Path]  # A run folder, a .pt2 file or a checkpoint.
    out: Path | None = None  # The file to write; by default policy.onnx in the run's folder.
    overwrite: bool = False  # Replace that file if it exists.
    script: Path | None = None  # The edited copy of a script that made the run, such as RUN/script.py. It is run.
    # Take raw frames, through the encoder that convert used. Give NAME if that has moved or is a module:function.
    # With this flag, --out may be a .pt2 file.
    image_encoder: Annotated[str | None, OPTIONAL_NAME] = None


def export(args: Args) -> Path:
    """Write the model, provided that it gives torch's actions, and return its path."""
    out = at_home(args, "out").out
    if not (args.image_encoder and out and out.suffix.lower() == ".pt2"):
        require_onnx()
    (policy,) = load_policies([args.policy], args.script)
    out = out or run_folder(policy.file.absolute()) / "policy.onnx"
    with own_randomness(0):
        if args.image_encoder:
            export_with_encoder(policy, args.image_encoder, out, args.overwrite)
        else:
            export_policy(policy, out, args.overwrite)
    return out


def export_policy(policy: SavedPolicy, out: Path, overwrite: bool) -> None:
    check_output(out, ".onnx", overwrite)
    say(f"Exporting {policy.file}")
    if encoder := policy.about.get("image_encoder"):
        say(f"This model takes features among its obs. For raw frames, add --image-encoder {encoder['name']}")
    function, remedy = pure(policy), "deploy policy.pt2 instead"

    def example(batch: int) -> tuple[Inputs, Outputs]:
        inputs = example_inputs(policy, batch)
        return inputs, function(*inputs.values())

    inputs, outputs = example(2)
    content, run = to_onnx(function, inputs, policy, remedy)
    error = largest_error(run, example, policy.spaces, TOLERANCE, remedy)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, content)

    actions = policy.listed("action_names" if policy.table is None else "action_columns")
    notes = {"obs": policy.listed("obs_names"), "action": actions}
    notes |= {"state": " (zeros at an episode's start, then the last next_state)"} if policy.state_size else {}
    print_signature(inputs | named(outputs), notes)
    say(f"Wrote {out}; in onnxruntime its actions are within {error:.1g} of torch's.")


def main(words: Sequence[str]) -> None:
    export(parse_args(Args, __doc__, words))
