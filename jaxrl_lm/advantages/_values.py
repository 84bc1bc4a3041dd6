"""Stages that estimate the value of a prompt or of a whole episode."""

import chex
import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import at_last_action, centered


def optimal_value(ref_rewards: jax.Array, *, beta: float = 0.5) -> jax.Array:
    """Estimates `V*(s_1)` as `beta log mean exp(R / beta)`: `[B, N]` rewards of the reference's samples to `[B]`.

    `beta=0` gives the maximum. A reward that is NaN is missing and left out. A prompt that has none gets NaN.
    """
    chex.assert_rank(ref_rewards, 2)
    known = ~jnp.isnan(ref_rewards)
    best = jnp.where(known, ref_rewards, -jnp.inf).max(-1)
    shortfall = (ref_rewards - best[:, None]) / jnp.where(beta == 0, 1, beta)
    total = jax.nn.logsumexp(jnp.where(known, shortfall, -jnp.inf), -1)
    return jnp.where(known.any(-1), best + beta * (total - jnp.log(known.sum(-1))), jnp.nan)


def success_advantage(value_after: jax.Array, mask: jax.Array) -> jax.Array:
    """Each episode's chance of success less its group's mean, on all its actions, as `[B, G, T]`.

    The chance is the sigmoid of the value after the last action, as `losses.success_critic` trains it.
    """
    chex.assert_axis_dimension_gteq(mask, 1, 2)
    return jnp.where(mask, centered(jax.nn.sigmoid(at_last_action(value_after, mask)), mask)[..., None], 0)
