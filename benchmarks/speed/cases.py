"""What is timed: the settings that every library gets."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Case:
    script: str
    peers: tuple[str, ...]
    hidden_sizes: tuple[int, ...]
    batch_size: int
    env_id: str | None = None  # Offline cases have none, and count updates; online ones count environment steps.
    num_envs: int = 1
    num_steps: int = 1
    epochs: int = 1
    config: str | None = None  # A file in configs/ with the other settings.
    options: dict[str, Any] = field(default_factory=dict)  # Further settings.
    by_default: bool = True
    # The rows of the script: what each adds to its name, and to its Args.
    ours: dict[str, dict[str, Any]] = field(default_factory=lambda: {"": {}})

    def settings(self) -> dict[str, Any]:
        return (tomllib.loads((ROOT / "configs" / self.config).read_text()) if self.config else {}) | self.options


PONG = "plainrl.envs.atari:Pong-v0"
WITH_WORKERS = {"": {}, "-workers": {"workers": True}}
NATIVE = {"": {"env_id": "plainrl.envs.envpool:CartPole-v1", "vector": "native"}, "-gymnasium": {"vector": "native"}}
ONLINE = ("sb3", "sbx")
CASES = {
    "iql": Case("iql", ("d3rlpy", "jax", "jax-unrolled", "jax-stacked"), (256, 256), 256),
    "dql": Case("dql", (), (256, 256, 256), 256, options={"eta": 1.0, "max_q_backup": False, "predict_epsilon": True}),
    "bcq": Case("bcq_discrete", ("d3rlpy", "tianshou"), (64, 64), 64, options={"n_step": 1}),
    "td3": Case("td3", ONLINE, (256, 256), 256, "HalfCheetah-v5"),
    "ddpg": Case("ddpg", ONLINE, (256, 256), 256, "HalfCheetah-v5"),
    "ppo-cartpole": Case("ppo", ONLINE, (64, 64), 128, "CartPole-v1", num_envs=4, num_steps=128, epochs=4),
    "ppo-cheetah": Case("ppo", ONLINE, (64, 64), 64, "HalfCheetah-v5", num_envs=1, num_steps=2048, epochs=10),
    "ppo-pong": Case(
        "ppo",
        ("sb3", "sb3-workers"),
        (),
        256,
        PONG,
        num_envs=8,
        num_steps=128,
        epochs=4,
        config="ppo_cleanrl_atari.toml",
        by_default=False,
        ours=WITH_WORKERS,
    ),
    "ppo-envpool": Case(
        "ppo",
        ONLINE,
        (64, 64),
        512,
        "CartPole-v1",
        num_envs=64,
        num_steps=32,
        epochs=4,
        by_default=False,
        ours=NATIVE,
    ),
}
CASES["ppo-envpool-256"] = replace(CASES["ppo-envpool"], num_envs=256)
SB3 = ["stable-baselines3==2.9.2", "gymnasium[mujoco]==1.4.0", "mujoco==4.2.0"]
JAX = ["jax==0.10.2", "flax==0.12.8", "optax==0.2.9"]
PEERS = {
    "d3rlpy": ["d3rlpy==2.8.1"],
    "tianshou": ["tianshou==2.0.1"],
    "sb3": [*SB3, "ale-py==0.12.1", "opencv-python-headless==5.1.0.95"],
    "sbx": ["sbx-rl==0.28.0", *SB3, *JAX],
    "jax": JAX,
}
# Other ways to run a peer. Which is the fastest depends on the machine.
VARIANTS = {
    "jax-unrolled": {"unrolled": True},
    "jax-stacked": {"unrolled": True, "stacked": True},
    "sb3-workers": {"workers": True},
}
JAX_PEERS = ("jax", "sbx")
LEARNING_STARTS = 256


def write_data(case: Case, path: Path, rows: int = 100_000) -> None:
    """Random transitions in episodes of 1,000 steps, of HalfCheetah's sizes or, for discrete actions, CartPole's."""
    rng, discrete = np.random.default_rng(0), case.script == "bcq_discrete"
    obs = rng.standard_normal((rows + 1, 4 if discrete else 17), dtype=np.float32)
    np.savez(
        path,
        observations=obs[:-1],
        next_observations=obs[1:],
        actions=rng.integers(2, size=rows) if discrete else rng.uniform(-1, 1, (rows, 6)).astype(np.float32),
        rewards=rng.standard_normal(rows, dtype=np.float32),
        terminations=np.zeros(rows, dtype=bool),
        truncations=np.arange(rows) % 1000 == 999,
    )
