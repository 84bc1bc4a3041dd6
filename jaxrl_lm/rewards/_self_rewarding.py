"""Rewards that a model gives itself, from the roles `previous` (the last iterate) and `earlier` (the one before)."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import gaps, implicit_reward, masked_sum, mean_where, real_pairs


def self_reward(previous_logp: jax.Array, ref_logp: jax.Array, mask: jax.Array) -> jax.Array:
    """The last iterate's implicit reward, `log previous - log ref`, as `[B, G, T]`."""
    return implicit_reward(previous_logp, ref_logp, mask, beta=1.0)


def rank_consistency(
    previous_logp: jax.Array, earlier_logp: jax.Array, ref_logp: jax.Array, mask: jax.Array, *, per_prompt: bool = False
) -> jax.Array:
    """`(1 + tau) / 2` as `[B]`, with Kendall's tau-b between the rankings by the two iterates' implicit rewards.

    Unless `per_prompt`, every group gets the mean over those that both iterates rank. Without a ranking it is 1/2.
    """
    now, before = (
        jnp.where(real_pairs(mask), jnp.sign(gaps(masked_sum(self_reward(x, ref_logp, mask), mask))), 0)
        for x in (previous_logp, earlier_logp)
    )
    scale = jnp.sqrt(jnp.abs(now).sum((1, 2)) * jnp.abs(before).sum((1, 2)))
    tau = (now * before).sum((1, 2)) / jnp.maximum(scale, 1)
    return (1 + (tau if per_prompt else jnp.full_like(tau, mean_where(tau, scale > 0)))) / 2
