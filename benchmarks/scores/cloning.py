"""The cloning baselines: iql.py with --beta 0, or dql.py with --eta 0 --candidates 1, at a fraction of the cost.

With those flags no critic reaches the policy, so here none is trained. Ignore what the run says about Q.

    python benchmarks/cloning.py iql --dataset data.npz
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # A sweep starts this as a file.

import dql
import iql


def gaussian_update(agent: iql.Agent, batch: iql.Batch) -> dict[str, Tensor]:
    policy = agent.policy
    action = policy.bounds.to_unit(batch.action, batch.obs).clamp(-1 + 1e-5, 1 - 1e-5)
    loss = -iql.gaussian_log_prob(action, *policy.gaussian(policy.standardize(batch.obs))).mean()
    agent.policy_optimizer.minimize(loss)
    return iql.means(policy_loss=loss)


def diffusion_update(agent: dql.Agent, batch: dql.Windows) -> dict[str, Tensor]:
    policy = agent.policy
    obs, action = policy.standardize(batch.obs), policy.bounds.to_unit(batch.action, batch.obs)
    loss = policy.actor.denoising_loss(obs.flatten(1), action.flatten(1), batch.real.flatten(1))
    agent.actor_optimizer.minimize(loss)
    return dql.means(bc_loss=loss, q_mean=torch.zeros_like(loss))  # The training loop watches q_mean.


CLONERS = {"iql": (iql, gaussian_update, {"beta": 0.0}), "dql": (dql, diffusion_update, {"eta": 0.0, "candidates": 1})}


def main() -> None:
    with iql.exit_codes():
        iql.require(sys.argv[1:] and sys.argv[1] in CLONERS, "name the script first: iql or dql, then its flags.")
    script, update, settings = CLONERS[sys.argv.pop(1)]
    with script.exit_codes(), mock.patch.object(script.Agent, "update", update):
        script.train(replace(script.parse_args(script.Args, __doc__, script.ALIASES), **settings))


if __name__ == "__main__":
    main()
