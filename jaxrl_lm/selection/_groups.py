"""Tests for `selection.keep`: from the arrays of sampled groups to `[B]`, true on those to train on."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import any_differ, masked_sum, mean_where


def varied(reward: jax.Array, mask: jax.Array) -> jax.Array:
    """DAPO's dynamic sampling (Yu et al., 2025, arXiv:2503.14476): the groups whose rewards are not all equal."""
    return any_differ(masked_sum(reward, mask), mask)


def extreme_lengths(
    reward: jax.Array, mask: jax.Array, *, low: float = 0.3, high: float = 0.65, highest: float = 0.95
) -> jax.Array:
    """Length-aware sampling (Chen et al., 2025, arXiv:2510.01459): the `varied` groups that are short or long.

    A group's mean length must be at most the quantile `low` of the varied groups', or between `high` and `highest`.
    """
    useful, length = varied(reward, mask), mean_where(mask.sum(-1), jnp.any(mask, -1), -1)
    share_up_to = (useful & (length <= length[:, None])).sum(-1) / jnp.maximum(useful.sum(), 1)

    def quantile(share: float) -> jax.Array:
        return jnp.where(useful & (share_up_to >= share - 1e-6), length, jnp.inf).min()

    return useful & ((length <= quantile(low)) | ((quantile(high) <= length) & (length <= quantile(highest))))
