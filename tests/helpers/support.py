"""Small runs of any script, in this process or as a user would start them."""

import csv
import importlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[2]
OFFLINE, ONLINE = ["iql", "dql", "bcq_discrete"], ["td3", "ddpg", "ppo"]
SCRIPTS = OFFLINE + ONLINE
RECIPES = sorted(path.stem for path in ROOT.glob("recipes/*.py"))
SMALL = {
    "iql": {"dataset": "data.npz", "env_id": "Pendulum-v1", "dropout": 0.1},
    "dql": {"dataset": "data.npz", "env_id": "Pendulum-v1", "denoising_steps": 2, "candidates": 3, "ema_start": 15},
    "bcq_discrete": {"dataset": "data.npz", "env_id": "CartPole-v1", "target_update_freq": 7},
    "td3": {"learning_starts": 10, "buffer_size": 25},
    "ddpg": {"learning_starts": 10, "buffer_size": 25},
    "ppo": {"num_envs": 2, "num_steps": 5, "update_epochs": 2},
}
SMALL |= {
    "sac": SMALL["td3"],
    "rebrac": {"dataset": "data.npz", "env_id": "Pendulum-v1"},
    "fql": {"dataset": "data.npz", "env_id": "Pendulum-v1", "flow_steps": 2},
    "ppo_gru": SMALL["ppo"] | {"state_size": 8, "sequence_length": 4},
    "ppo_distributed": SMALL["ppo"],
    "ppo_pixels": SMALL["ppo"],
    "bcq_pixels": SMALL["bcq_discrete"],
}
TINY = {"hidden_sizes": (16,), "batch_size": 8, "compile": False, "threads": 1, "device": "cpu", "eval_episodes": 1}


def script_path(name):
    return ROOT / ("recipes" if name in RECIPES else "") / f"{name}.py"


def module(name):
    return importlib.import_module(f"recipes.{name}" if name in RECIPES else name)


def unscaled(name):
    """The settings under which a script learns from the rewards, and an online one from the observations, as given."""
    settings = {"reward_scale": 1.0, "norm_obs": False, "norm_reward": False}
    return {key: value for key, value in settings.items() if key in module(name).Args.__dataclass_fields__}


def random_arrays(obs_dim=3, discrete=False, rows=120, episode=20, seed=0):
    rng = np.random.default_rng(seed)
    obs = rng.normal(size=(rows + 1, obs_dim)).astype("f")
    return {
        "observations": obs[:-1].copy(),
        "actions": rng.integers(2, size=rows) if discrete else rng.uniform(-2, 2, (rows, 1)).astype("f"),
        "rewards": rng.normal(size=rows).astype("f"),
        "next_observations": obs[1:].copy(),
        "terminations": np.zeros(rows, bool),
        "truncations": np.arange(rows) % episode == episode - 1,
    }


def arrays_for(name, **options):
    return random_arrays(4, True, **options) if "bcq" in name else random_arrays(**options)


def bandit(actions, rewards, obs=None):
    """Every row is a whole episode."""
    obs = np.zeros((len(actions), 1)) if obs is None else obs
    arrays = {"observations": obs, "actions": actions, "rewards": rewards, "next_observations": obs}
    return arrays | {"terminations": np.ones(len(obs))}


def two_modes(size, rows=200):
    """Actions near -size and size in turn. If they were exactly those two, they would count as a switch."""
    return np.resize([-size, size], rows) + np.linspace(-1e-3, 1e-3, rows)


def small_options(name, **changes):
    """A 40-step run that logs, evaluates and saves on the way. Writes data.npz if that is needed and missing."""
    options = TINY | {"steps": 40, "log_freq": 10, "eval_freq": 20, "save_freq": 20, "run_dir": "run"}
    options |= SMALL[name] | changes
    if options.get("dataset") == "data.npz" and not Path("data.npz").exists():
        np.savez("data.npz", **arrays_for(name))
    return options


def small_run(name, **changes):
    return module(name).train(module(name).Args(**small_options(name, **changes)))


def learn(name, arrays=None, **options):
    """A run long enough to learn something, with the script's own defaults where they are not slow."""
    if arrays is not None:
        np.savez("learn.npz", **arrays)
        options["dataset"] = "learn.npz"
    quick = {"hidden_sizes": (32, 32), "batch_size": 64, "lr": 3e-3, "eval_freq": 0, "log_freq": 0, "run_dir": "run"}
    return module(name).train(module(name).Args(**TINY | quick | options))


def flags(options):
    words = []
    for name, value in options.items():
        value = json.dumps(value) if isinstance(value, dict) else value
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
        elif value is not None:
            words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def run_main(name, words, monkeypatch, capsys):
    """The exit code of main(), and the last line of its standard error or, if that is empty, of its output."""
    monkeypatch.setattr(sys, "argv", [f"{name}.py", *words])
    try:
        code = module(name).main() or 0
    except SystemExit as stop:
        code = stop.code
    printed = capsys.readouterr()
    return code, ((printed.err or printed.out).splitlines() or [""])[-1]


def launch(name, options, env=(), **popen):
    """In a process of its own, which can find the toy environments."""
    command = [sys.executable, str(script_path(name)), *flags(options)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests" / "helpers"), str(ROOT)])} | dict(env)
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **popen)


def checkpoint(folder="run"):
    newest = max(Path(folder).glob("checkpoints/step_*.pt"), key=lambda path: int(path.stem[5:]))
    return torch.load(newest, weights_only=True)


def buffer_rows(step, folder="run"):
    """Of a saved replay buffer: the observation, action, reward, next observation and discount, side by side."""
    return torch.load(Path(folder, "checkpoints", f"buffer_{step}.pt"), weights_only=True)["rows"].numpy()


def same_weights(one, other):
    first, second = checkpoint(one)["agent"], checkpoint(other)["agent"]
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def trained_agent(name, folder="run"):
    script, saved = module(name), checkpoint(folder)
    args = script.Args(**{key: saved["settings"][key] for key in script.Args.__dataclass_fields__})
    agent = script.Agent(args, script.Spaces(**saved["spaces"]))
    agent.load_state_dict(saved["agent"])
    return agent.eval().requires_grad_(False)


def policy(folder="run", name="policy.pt2"):
    loaded = torch.export.load(Path(folder, name)).module()
    return lambda obs: loaded(torch.as_tensor(np.array(obs), dtype=torch.float32)).numpy()


def log_rows(folder="run"):
    with open(Path(folder, "training_log.csv"), newline="") as file:
        return list(csv.DictReader(file))


def policy_json(path="run/policy.pt2"):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read(next(name for name in file.namelist() if name.endswith("policy.json"))))


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def box_spaces(script, obs_dim=1, act_dim=1):
    """Actions from -1 to 1, none of which is a switch or a target."""
    low, high = [-1.0] * act_dim, [1.0] * act_dim
    fields = script.Spaces.__dataclass_fields__
    if "relative_to" not in fields:
        return script.Spaces(obs_dim, low, high)
    plain = {"is_switch": [False] * act_dim, "relative_to": [-1] * act_dim, "slope": [0.0] * act_dim}
    learnt = {"learnt_low": low, "learnt_high": high}
    if "max_change" in fields:  # For chunks, here of one step.
        learnt = {"learnt_low": [low], "learnt_high": [high], "max_change": [1e30] * act_dim}
    return script.Spaces(obs_dim, low, high, stated=[low, high], **plain, **learnt)


def set_output(layer, *values):
    """Make a network give these values whatever its input."""
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(values))
