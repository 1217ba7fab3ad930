"""IQL in Flax and Optax, written for speed: the data on the device, and many updates, with their sampling, in one jit.

It logs and saves nothing. tests/benchmarks/test_jax_baseline.py checks that its update is the reference's.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from .turns import Turns


@dataclass(frozen=True)
class Settings:
    hidden_sizes: tuple[int, ...]
    batch_size: int
    tau: float = 0.7
    beta: float = 3.0
    gamma: float = 0.99
    lr: float = 3e-4
    target_update_rate: float = 0.005
    steps: int = 10**8
    unrolled: bool = False  # Write the updates out one after another, in place of a loop.
    stacked: bool = False  # Run the twin critics as one batched product.

    @property
    def updates_per_call(self) -> int:
        return 8 if self.unrolled else 32


class Batch(NamedTuple):
    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    next_obs: jax.Array
    terminated: jax.Array


class Agent(NamedTuple):
    value: TrainState
    actor: TrainState
    critics: TrainState
    targets: Any


class MLP(nn.Module):
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for depth, size in enumerate(self.sizes):
            dense = nn.Dense(size, kernel_init=nn.initializers.orthogonal(2**0.5), name=str(depth))
            x = dense(nn.relu(x) if depth else x)
        return x


def make_agent(settings: Settings, obs_dim: int, act_dim: int) -> Agent:
    scalar, vector = MLP((*settings.hidden_sizes, 1)), MLP((*settings.hidden_sizes, act_dim))
    keys = iter(jax.random.split(jax.random.key(0), 4))

    def weights(net: MLP, inputs: int) -> Any:
        return net.init(next(keys), jnp.zeros((1, inputs)))

    def value(params: Any, obs: jax.Array) -> jax.Array:
        return scalar.apply(params, obs)[:, 0]

    def critics(params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        pair = jnp.concatenate([obs, action], -1)
        if settings.stacked:
            return jax.vmap(value, (0, None))(params, pair)
        return jnp.stack([value(each, pair) for each in params])

    def log_prob(params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        mean, log_std = jnp.tanh(vector.apply(params["net"], obs)), params["log_std"].clip(-5.0, 2.0)
        return (-0.5 * ((action - mean) * jnp.exp(-log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi)).sum(-1)

    actor = {"net": weights(vector, obs_dim), "log_std": jnp.zeros(act_dim)}
    twins = [weights(scalar, obs_dim + act_dim) for _ in range(2)]
    twins = jax.tree.map(lambda *each: jnp.stack(each), *twins) if settings.stacked else twins
    decaying = optax.adam(optax.cosine_decay_schedule(settings.lr, settings.steps))
    agent = Agent(
        TrainState.create(apply_fn=value, params=weights(scalar, obs_dim), tx=optax.adam(settings.lr)),
        TrainState.create(apply_fn=log_prob, params=actor, tx=decaying),
        TrainState.create(apply_fn=critics, params=twins, tx=optax.adam(settings.lr)),
        twins,
    )
    return jax.tree.map(lambda x: jnp.array(np.array(x)), agent)  # Buffers of their own, of types that stay the same.


def minimize(state: TrainState, loss: Any) -> tuple[TrainState, jax.Array]:
    value, grads = jax.value_and_grad(lambda params: loss(partial(state.apply_fn, params)))(state.params)
    updates, opt_state = state.tx.update(grads, state.opt_state)
    return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state), value


def update(settings: Settings, agent: Agent, batch: Batch) -> tuple[Agent, dict[str, jax.Array]]:
    obs, action = batch.obs, batch.action
    logged_q = agent.critics.apply_fn(agent.targets, obs, action).min(0)

    def expectile_loss(v: Any) -> jax.Array:
        gap = logged_q - v(obs)
        return (jnp.where(gap > 0, settings.tau, 1 - settings.tau) * gap**2).mean()

    value, v_loss = minimize(agent.value, expectile_loss)
    v, next_v = (value.apply_fn(value.params, each) for each in (obs, batch.next_obs))
    weights = jnp.minimum(jnp.exp(settings.beta * (logged_q - v)), 100.0)
    actor, policy_loss = minimize(agent.actor, lambda log_prob: -(weights * log_prob(obs, action)).mean())
    target = batch.reward + settings.gamma * (1 - batch.terminated) * next_v
    critics, q_loss = minimize(agent.critics, lambda qs: ((qs(obs, action) - target) ** 2).sum(0).mean())
    targets = optax.incremental_update(critics.params, agent.targets, settings.target_update_rate)
    return Agent(value, actor, critics, targets), {"v_loss": v_loss, "policy_loss": policy_loss, "q_loss": q_loss}


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def learn(settings: Settings, agent: Agent, data: Batch, key: jax.Array) -> tuple[Agent, Any, jax.Array]:
    def step(agent: Agent, rows: jax.Array) -> tuple[Agent, dict[str, jax.Array]]:
        return update(settings, agent, jax.tree.map(lambda column: column[rows], data))

    key, draw = jax.random.split(key)
    rows = jax.random.randint(draw, (settings.updates_per_call, settings.batch_size), 0, len(data.obs))
    return *jax.lax.scan(step, agent, rows, unroll=settings.unrolled), key


def main() -> None:
    turns = Turns()
    settings, arrays = Settings(turns.case.hidden_sizes, turns.case.batch_size, **turns.options), np.load(turns.data)
    keys = ("observations", "actions", "rewards", "next_observations", "terminations")
    data = Batch(*(jnp.asarray(arrays[key], jnp.float32) for key in keys))
    agent, key = make_agent(settings, data.obs.shape[1], data.action.shape[1]), jax.random.key(1)
    while True:
        agent, _, key = jax.block_until_ready(learn(settings, agent, data, key))
        turns.tick(settings.updates_per_call)


if __name__ == "__main__":
    main()
