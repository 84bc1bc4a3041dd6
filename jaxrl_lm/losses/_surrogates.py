"""Surrogates: losses whose gradient follows an `advantage`, which a stage makes. All arrays are `[B, G, T]`.

`aggregate` reduces the loss of each action to a scalar. Only `logp` carries gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.mdp import (
    Aggregate,
    Comparison,
    check_range,
    episode_ratio,
    episode_sum,
    importance_ratio,
    is_clipped,
    length_mean,
    token_mean,
)


def variant(name: str, loss: Callable[..., jax.Array], doc: str, /, **defaults: Any) -> Callable[..., jax.Array]:
    """A loss under a paper's name, with that paper's defaults."""
    named = functools.partial(loss, **defaults)
    vars(named).update(__name__=name, __doc__=doc)
    return named


def constant(x: jax.Array, mask: jax.Array) -> jax.Array:
    """`x` without gradient, and 0 under a false mask."""
    return stop_gradient(jnp.where(mask, x, 0))


def clipped_terms(
    ratio: jax.Array, advantage: jax.Array, clip_low: float, clip_high: float, dual_clip: float | None = None
) -> jax.Array:
    """PPO's loss for each action."""
    check_range(0, clip_low=clip_low, clip_high=clip_high)
    check_range(1, dual_clip=dual_clip)
    bound = jnp.where(advantage > 0, 1 + clip_high, 1 - clip_low)
    ratio = jnp.where(is_clipped(ratio, advantage, clip_low, clip_high), bound, ratio)
    if dual_clip is not None:
        ratio = jnp.where((advantage < 0) & (ratio > dual_clip), dual_clip, ratio)
    return -ratio * advantage


def reinforce(
    logp: jax.Array, advantage: jax.Array, mask: jax.Array, *, aggregate: Aggregate = episode_sum
) -> jax.Array:
    """REINFORCE (Williams, 1992): `-A log pi`. It has no ratio, so it is right for one update on each batch."""
    return aggregate(-constant(advantage, mask) * jnp.where(mask, logp, 0), mask)


def ppo(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    ratio: Comparison = importance_ratio,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """PPO's clipped surrogate (Schulman et al., 2017, arXiv:1707.06347). The critic's loss is `value_loss`.

    `-min(rho A, clip(rho, 1 - clip_low, 1 + clip_high) A)`, where `ratio` makes rho. With `dual_clip` (Ye et al., 2019,
    arXiv:1912.09729), rho is at most that where A is negative.

    >>> one = jnp.ones((1, 1, 1))
    >>> float(ppo(jnp.log(0.9 * one), jnp.log(0.3 * one), 2 * one, one > 0, clip_high=0.5))
    -3.0
    """
    rho = ratio(logp, stop_gradient(old_logp), mask)
    return aggregate(clipped_terms(rho, constant(advantage, mask), clip_low, clip_high, dual_clip), mask)


def cispo(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    clip_low: float = 1.0,
    clip_high: float = 4.0,
    ratio: Comparison = importance_ratio,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """CISPO (MiniMax, 2025, arXiv:2506.13585): `reinforce`, weighted by `clip(rho, 1 - clip_low, 1 + clip_high)`.

    The weight is clipped and not the update, so every action keeps a gradient.
    """
    check_range(0, clip_low=clip_low, clip_high=clip_high)
    weight = jnp.clip(ratio(logp, old_logp, mask), 1 - clip_low, 1 + clip_high)
    return reinforce(logp, weight * advantage, mask, aggregate=aggregate)


def simple_po(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    eps: float = 0.2,
    ratio: Comparison = importance_ratio,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """Simple Policy Optimization (Xie et al., 2024, arXiv:2401.16025): `-rho A + |A| (rho - 1)^2 / (2 eps)`."""
    check_range(1e-12, eps=eps)
    rho, advantage = ratio(logp, stop_gradient(old_logp), mask), constant(advantage, mask)
    return aggregate(jnp.abs(advantage) * (rho - 1) ** 2 / (2 * eps) - rho * advantage, mask)


def topr(
    logp: jax.Array,
    sampler_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    ratio: Comparison = episode_ratio,
    aggregate: Aggregate = length_mean,
) -> jax.Array:
    """Tapered off-policy REINFORCE (Le Roux et al., 2025, arXiv:2503.14286), for samples of any earlier policy.

    A negative advantage is weighted by `min(1, pi / sampler)` of its episode, and a positive one not at all.
    """
    weight = jnp.where(advantage < 0, jnp.minimum(ratio(logp, sampler_logp, mask), 1), 1)
    return reinforce(logp, weight * advantage, mask, aggregate=aggregate)


def a_lol(
    logp: jax.Array,
    ref_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    clip: float = 0.9,
    ratio: Comparison = episode_ratio,
    aggregate: Aggregate = episode_sum,
) -> jax.Array:
    """Advantage-Leftover Lunch (Baheti et al., 2023, arXiv:2305.14718): `cispo` against the reference, per episode."""
    check_range(0, clip=clip)
    return cispo(logp, ref_logp, advantage, mask, clip_low=clip, clip_high=clip, ratio=ratio, aggregate=aggregate)
