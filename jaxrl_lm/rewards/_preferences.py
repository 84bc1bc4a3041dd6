"""Between rewards and `preference`, the `[B, G, G]` probability that episode i beats episode j."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import gaps, masked_sum, real_pairs


def bradley_terry(reward: jax.Array, mask: jax.Array, *, scale: float = 1.0) -> jax.Array:
    """Soft labels, `sigmoid(scale (R_i - R_j))`. DPO on them is optimal at `pi ~ ref exp(scale R / beta)`."""
    return jax.nn.sigmoid(scale * gaps(masked_sum(reward, mask)))


def hard_preference(reward: jax.Array, mask: jax.Array) -> jax.Array:
    """1 where episode i has the higher total reward, 0 where it has the lower, and 1/2 for a tie."""
    return (1 + jnp.sign(gaps(masked_sum(reward, mask)))) / 2


def win_rate(preference: jax.Array, mask: jax.Array) -> jax.Array:
    """`[B, G]`, each episode's mean chance of beating one of its group. Against itself it has 1/2."""
    real = jnp.any(mask, -1)
    wins = jnp.where(real_pairs(mask), preference, 0).sum(-1) + real / 2
    return wins / jnp.maximum(real.sum(-1, keepdims=True), 1)
