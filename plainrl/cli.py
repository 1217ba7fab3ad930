"""The one command. It imports only the tool that is asked for."""

import importlib
import os
import sys
from collections.abc import Sequence

import plainrl
from plainrl import scripts
from plainrl.errors import exit_codes, nearest, require, say
from plainrl.files import PACKAGE

SCRIPTS = {
    "iql": "Implicit Q-learning: offline, continuous actions",
    "dql": "Diffusion Q-learning: offline, continuous actions",
    "bcq-discrete": "Discrete BCQ: offline, discrete actions",
    "td3": "TD3: online, continuous or discrete actions",
    "ddpg": "DDPG: online, continuous or discrete actions",
    "ppo": "PPO: online, any actions",
    "train": "An edited copy of a script: plainrl train FILE.py",
}
RECIPES = [name.replace("_", "-") for name in scripts.RECIPES]
TOOLS = {
    "new": "Copy a script or a recipe into your folder, to edit it",
    "convert": "Turn logs, tables and recordings into a dataset",
    "describe": "See what a dataset holds, on one page",
    "collect": "Make a dataset by playing policies",
    "finetune": "Go on training an offline run online",
    "evaluate": "Judge policies, in an environment or from a log",
    "export": "Write a policy as ONNX",
    "sweep": "Run many seeds and settings, here or on Slurm",
    "report": "Compare runs: curves, and scores with intervals",
    "upgrade": "Bring a run of an earlier release to today's format",
}


def usage() -> str:
    training = [f"  {name:14}{text}" for name, text in SCRIPTS.items()]
    tools = [f"  {name:14}{text}" for name, text in TOOLS.items()]
    recipes = f"Or train a recipe: {', '.join(RECIPES)}"
    lines = ["usage: plainrl COMMAND [FLAGS]", "", "Train:", *training, recipes, "", "Tools:", *tools]
    return "\n".join([*lines, "", "plainrl COMMAND --help lists a command's flags."])


def run(words: Sequence[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        return say(usage())
    name = words[0].replace("_", "-")
    known = [*SCRIPTS, *RECIPES, *TOOLS]
    require(name in known, f"plainrl has no command {words[0]}; write {nearest(name, known)}.")
    if name not in TOOLS:
        importlib.import_module("plainrl.training.launch").main(name, list(words[1:]))
    else:
        getattr(plainrl, name).main(list(words[1:]))


def main() -> None:
    # However it was started, the user's modules in this folder can be named in flags, and hide none of ours.
    if (here := os.getcwd()) != str(PACKAGE.parent):
        sys.path[:] = [*(folder for folder in sys.path if folder not in ("", here)), here]
    sys.argv[0] = " ".join(["plainrl", *sys.argv[1:2]])  # For the usage line.
    with exit_codes():
        run(sys.argv[1:])
