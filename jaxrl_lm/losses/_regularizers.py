"""Terms to add to any loss, as `loss.plus.NAME`. All arrays but the scalar `entropy_weight` are `[B, G, T]`."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.losses._surrogates import constant
from jaxrl_lm.mdp import Aggregate, Comparison, check_range, importance_ratio, kl_k2, kl_k3, masked_sum, token_mean


def kl_loss(
    logp: jax.Array,
    old_logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.04,
    estimator: Comparison = kl_k3,
    weigh_by_ratio: bool = False,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """`beta` times an estimate of the KL from the sampled actions: `mdp.kl_k1`, `kl_k2` or `kl_k3`.

    At a state, the expected gradient on fresh samples is 0 for k1, that of KL(pi || ref) for k2, and that of
    KL(ref || pi) for k3. `weigh_by_ratio` multiplies by `pi / old`. Then all three give that of KL(pi || ref), in later
    updates too.
    """
    estimate = estimator(logp, stop_gradient(ref_logp), mask)
    if weigh_by_ratio:
        rho = importance_ratio(logp, stop_gradient(old_logp), mask)
        estimate *= stop_gradient(rho) if estimator is kl_k2 else rho  # k2 is right in its gradient, not in its value.
    return beta * aggregate(estimate, mask)


def exact_kl_loss(
    ref_kl: jax.Array, mask: jax.Array, *, beta: float = 0.04, aggregate: Aggregate = token_mean
) -> jax.Array:
    """`beta KL(pi || ref)` at each visited state, over the whole vocabulary."""
    return beta * aggregate(ref_kl, mask)


def entropy_bonus(entropy: jax.Array, mask: jax.Array, *, aggregate: Aggregate = token_mean) -> jax.Array:
    """Minus the entropy. Its strength is the term's `weight`."""
    return -aggregate(entropy, mask)


def clamped_entropy_bonus(
    clamped_entropy: jax.Array, entropy_weight: jax.Array, mask: jax.Array, *, aggregate: Aggregate = token_mean
) -> jax.Array:
    """AEnt's bonus (Shen, 2025, arXiv:2509.03493), as strong as the stage `entropy_weight` says."""
    return stop_gradient(entropy_weight) * entropy_bonus(clamped_entropy, mask, aggregate=aggregate)


def success_sft(logp: jax.Array, reward: jax.Array, mask: jax.Array, *, threshold: float = 0.5) -> jax.Array:
    """The mean of `-log pi` over the actions of episodes whose total reward is above `threshold`, or 0 if none is."""
    return -token_mean(logp, jnp.logical_and(mask, masked_sum(reward, mask)[..., None] > threshold))


def value_loss(
    value: jax.Array,
    baseline: jax.Array,
    returns: jax.Array,
    mask: jax.Array,
    *,
    clip: float | None = None,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """`(V - returns)^2 / 2`. With `clip`, the larger of that and the same for V clipped to `baseline` ± `clip`."""
    check_range(0, clip=clip)
    value, baseline, returns = jnp.where(mask, value, 0), constant(baseline, mask), constant(returns, mask)
    error = (value - returns) ** 2
    if clip is not None:
        clipped_error = (jnp.clip(value, baseline - clip, baseline + clip) - returns) ** 2
        error = jnp.where(clipped_error > error, clipped_error, error)
    return aggregate(error, mask) / 2
