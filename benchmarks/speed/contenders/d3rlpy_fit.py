"""The training half of benchmarks/scores/d3rlpy_iql.py, which runs in d3rlpy's environment."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch


def main() -> None:
    folder = Path(sys.argv[1])
    args = json.loads((folder / "args.json").read_text())
    torch.set_num_threads(args["threads"])
    d3rlpy.seed(args["seed"])
    data = np.load(args["dataset"])
    keys = ("observations", "actions", "rewards", "terminations", "truncations")
    dataset = d3rlpy.dataset.MDPDataset(*(data[key] for key in keys))
    cosine = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=args["steps"])
    encoder = d3rlpy.models.VectorEncoderFactory(hidden_units=args["hidden_sizes"])
    agent = d3rlpy.algos.IQLConfig(  # Its defaults are iql.py's for the rest.
        **{f"{name}_encoder_factory": encoder for name in ("actor", "critic", "value")},
        actor_learning_rate=args["lr"],
        critic_learning_rate=args["lr"],
        tau=args["target_update_rate"],
        actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=cosine),
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        reward_scaler=d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0),
    ).create(device="cpu:0")
    started, rows, silent = time.time(), [], d3rlpy.logging.NoopAdapterFactory()
    for epoch, _ in agent.fitter(dataset, args["steps"], args["eval_freq"], logger_adapter=silent, show_progress=False):
        rows.append({"step": epoch * args["eval_freq"], "seconds": time.time() - started})
        agent.save_policy(str(folder / f"policy_{rows[-1]['step']}.pt"))
    (folder / "times.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
