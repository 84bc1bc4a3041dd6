"""What reward transforms share. An outcome is one number per episode, `[B, G]`."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import OWN, is_last


def on_last_action(outcome: jax.Array, mask: jax.Array) -> jax.Array:
    """Outcomes as rewards `[B, G, T]`. Filler gets none."""
    return jnp.where(is_last(mask), outcome[..., None], 0)


def scaled(reward: jax.Array, factor: jax.Array, mask: jax.Array) -> jax.Array:
    """Each episode's rewards times its factor."""
    return jnp.where(mask, reward * factor[..., None], 0)


def own_samples(mask: jax.Array, kind: jax.Array | None) -> jax.Array:
    """`[B, G]`, true for the episodes that statistics of the policy may count: neither filler nor auxiliary."""
    return jnp.any(mask, -1) & (True if kind is None else kind == OWN)
