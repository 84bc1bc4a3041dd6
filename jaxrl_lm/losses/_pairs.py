"""What the losses on pairs share. A pair is `[B, 2, T]` with the chosen episode first, and counts if both are real."""

import numbers

import chex
import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import masked_mean, masked_sum, mean_where


def sides(x: jax.Array, mask: jax.Array, length_normalize: bool = False) -> tuple[jax.Array, jax.Array]:
    """The `[B]` sums, or means, of the chosen and of the rejected episodes."""
    chex.assert_shape([x, mask], (None, 2, None))
    totals = (masked_mean if length_normalize else masked_sum)(x, mask)
    return totals[:, 0], totals[:, 1]


def gap(x: jax.Array, mask: jax.Array, length_normalize: bool = False) -> jax.Array:
    """`[B]`, chosen less rejected."""
    return jnp.subtract(*sides(x, mask, length_normalize))


def is_pair(mask: jax.Array) -> jax.Array:
    return jnp.any(mask, -1).all(-1)


def over_pairs(losses: jax.Array, mask: jax.Array, weight: jax.Array | None = None) -> jax.Array:
    """The mean of `[B]` losses. Weights are not normalised."""
    if weight is not None:
        chex.assert_equal_shape([losses, weight])
        losses *= jax.lax.stop_gradient(jnp.where(is_pair(mask), weight, 0))
    return mean_where(losses, is_pair(mask))


def logistic(margin: jax.Array, flipped: jax.Array | float = 0.0) -> jax.Array:
    """The cross-entropy of `sigmoid(margin)` against a label that is the other way round with probability `flipped`."""
    return jax.nn.softplus(-margin) + flipped * margin


def check_smoothing(label_smoothing: float, may_be_zero: bool = True) -> None:
    """A schedule's value is traced, and passes."""
    if isinstance(label_smoothing, numbers.Real) and not (
        0 <= label_smoothing < 0.5 and (label_smoothing or may_be_zero)
    ):
        raise ValueError(f"label_smoothing must be {'at least' if may_be_zero else 'above'} 0 and below 0.5")


def box_cox(log_x: jax.Array, power: float) -> jax.Array:
    """`(x^power - 1) / power`, which is `log x` at power 0. The exponent is capped at 80, below float32's overflow."""
    safe = jnp.where(power == 0, 1, power)
    return jnp.where(power == 0, log_x, jnp.expm1(jnp.minimum(power * log_x, 80)) / safe)
