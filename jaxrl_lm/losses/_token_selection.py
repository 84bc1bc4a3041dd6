"""Surrogates that single out some actions anew in each update. All arrays are `[B, G, T]`."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.losses._surrogates import clipped_terms, constant, ppo
from jaxrl_lm.mdp import Aggregate, check_range, deviations, importance_ratio, is_clipped, kl_k1, share_of, token_mean


def _covariance(logp: jax.Array, advantage: jax.Array, mask: jax.Array) -> jax.Array:
    return deviations(stop_gradient(logp), mask)[0] * deviations(advantage, mask)[0]


def _highest(score: jax.Array, candidates: jax.Array, mask: jax.Array, share: float) -> jax.Array:
    """True on the candidates that score highest: `share` of all actions, at least one, and at most all of them."""
    check_range(0, 1, share=share)
    place = jnp.argsort(jnp.argsort(jnp.where(candidates, -score, jnp.inf).ravel())).reshape(mask.shape)
    return jnp.logical_and(candidates, place < jnp.maximum(share_of(share, mask.sum()), 1))


def clip_cov(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    key: jax.Array,
    *,
    share: float = 2e-4,
    covariance_low: float = 1.0,
    covariance_high: float = 5.0,
    clip_low: float = 1.0,
    clip_high: float = 1.0,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """Clip-Cov (Cui et al., 2025, arXiv:2505.22617): `ppo`, with the loss of a `share` of the actions set to 0.

    They are drawn from those not clipped whose `(A - mean A) (log pi - mean log pi)` lies between the two bounds.
    """
    rho, advantage = importance_ratio(logp, stop_gradient(old_logp), mask), constant(advantage, mask)
    covariance = _covariance(logp, advantage, mask)
    candidates = jnp.logical_and(mask, (covariance_low < covariance) & (covariance < covariance_high))
    candidates &= ~is_clipped(rho, advantage, clip_low, clip_high)
    dropped = _highest(jax.random.uniform(key, mask.shape), candidates, mask, share)
    return aggregate(jnp.where(dropped, 0, clipped_terms(rho, advantage, clip_low, clip_high)), mask)


def kl_cov(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    share: float = 2e-3,
    penalty: float = 1.0,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """KL-Cov (Cui et al., 2025, arXiv:2505.22617): `-rho A`, unclipped, plus `penalty |log rho|` on a few actions.

    They are the `share` with the largest `(A - mean A) (log pi - mean log pi)`.
    """
    old_logp, advantage = stop_gradient(old_logp), constant(advantage, mask)
    held, moved = _highest(_covariance(logp, advantage, mask), mask, mask, share), kl_k1(logp, old_logp, mask)
    distance = moved * jnp.sign(moved)  # Unlike `abs`, it has the gradient 0 at 0.
    return aggregate(penalty * jnp.where(held, distance, 0) - importance_ratio(logp, old_logp, mask) * advantage, mask)


def segment_po(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    max_probability: float = 0.9,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """Segment Policy Optimization (Guo et al., 2025, arXiv:2505.23564): `ppo` on the uncertain actions alone.

    Those are the ones whose old probability is below `max_probability`. The others count in no denominator.
    """
    check_range(0, 1, max_probability=max_probability)
    uncertain = jnp.logical_and(mask, jnp.exp(old_logp) < max_probability)
    return ppo(logp, old_logp, advantage, uncertain, clip_low=clip_low, clip_high=clip_high, aggregate=aggregate)
