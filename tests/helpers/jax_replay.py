"""Runs in the JAX peer's environment: replay the trace in the first file, and write the results to the second."""

import sys
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from benchmarks.speed.contenders.jax import Batch, Settings, make_agent, update


def weights(agent, stacked):
    """NumPy views of the weights, by the trace's names."""
    nets = {"value": agent.value.params, "actor": agent.actor.params["net"]}
    for name, twins in ("critic", agent.critics.params), ("target_critic", agent.targets):
        for i in range(2):
            nets[f"{name}{i + 1}"] = jax.tree.map(itemgetter(i), twins) if stacked else twins[i]
    yield "log_std", agent.actor.params["log_std"]
    for name, net in nets.items():
        for depth, layer in net["params"].items():
            yield f"{name}/{depth}/weight", layer["kernel"].T
            yield f"{name}/{depth}/bias", layer["bias"]


if __name__ == "__main__":
    trace = np.load(sys.argv[1])
    hyper = {name: trace[key].tolist() for name in Settings.__dataclass_fields__ if (key := f"hyper/{name}") in trace}
    settings = Settings(**hyper, stacked=sys.argv[3] == "stacked")
    batches = Batch(*(trace[f"batch/{name}"].astype(np.float32) for name in Batch._fields))
    agent = jax.tree.map(np.array, make_agent(settings, batches.obs.shape[-1], batches.action.shape[-1]))
    for name, weight in weights(agent, settings.stacked):
        weight[...] = trace[f"init/{name}"]
    agent, losses = jax.device_get(jax.lax.scan(partial(update, settings), agent, batches))
    final = {f"final/{name}": weight for name, weight in weights(agent, settings.stacked)}
    np.savez(sys.argv[2], **final, **{f"loss/{name}": values for name, values in losses.items()})
