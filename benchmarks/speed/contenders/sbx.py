"""SBX, which is Stable-Baselines3 with its networks and updates in JAX."""

import jax
import sbx

from .sb3 import learn

if __name__ == "__main__":
    # Waiting costs nothing: train() has just read its losses, and the next action needs the new weights.
    learn(sbx, wait=lambda model: jax.block_until_ready(model.policy.actor_state.step))
