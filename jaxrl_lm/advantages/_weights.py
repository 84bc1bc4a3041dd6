"""Stages that rewrite any advantage, as `stages.advantage_N`, and the controller of an entropy bonus.

A surrogate scales with its advantage, so a weight on an action's advantage is a weight on its loss.
"""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import Comparison, check_range, deviations, importance_ratio, share_of, token_mean, unit_of


def whiten(advantage: jax.Array, mask: jax.Array, *, eps: float = 1e-8) -> jax.Array:
    """`(A - mean A) / sqrt(var A + eps)` over all actions of the batch, with n - 1 in the variance."""
    check_range(0, eps=eps)
    unit = unit_of(advantage, mask)
    deviation, variance = deviations(advantage / unit, mask)
    return deviation / jnp.where(variance == 0, 1, jnp.hypot(jnp.sqrt(variance), eps**0.5 / unit))


def whiten_uncertain(
    advantage: jax.Array, old_logp: jax.Array, mask: jax.Array, *, max_probability: float = 0.9, eps: float = 1e-8
) -> jax.Array:
    """`whiten` among the actions that `losses.segment_po` trains, those with a probability below `max_probability`.

    The others keep their advantage.
    """
    check_range(0, 1, max_probability=max_probability)
    uncertain = jnp.logical_and(mask, jnp.exp(old_logp) < max_probability)
    return jnp.where(uncertain, whiten(advantage, uncertain, eps=eps), jnp.where(mask, advantage, 0))


def _reweighted(advantage: jax.Array, weight: jax.Array, mask: jax.Array, normalize: bool) -> jax.Array:
    mean = token_mean(weight, mask) if normalize else 1
    return jnp.where(mask, advantage * weight / jnp.where(mean == 0, 1, mean), 0)


def high_entropy(
    advantage: jax.Array, entropy: jax.Array, mask: jax.Array, *, share: float = 0.2, normalize: bool = True
) -> jax.Array:
    """Keeps the `share` of the batch's actions with the highest entropy (Wang et al., 2025, arXiv:2506.01939).

    The others get 0. `normalize` scales those kept, so that `token_mean` is a mean over them alone.
    """
    check_range(0, 1, share=share)
    # An action is at or above the interpolated quantile exactly if it is at or above the next entry in sorted order.
    ordered = jnp.sort(jnp.where(mask, entropy, jnp.inf).ravel())
    last = jnp.maximum(mask.sum() - 1, 0)
    threshold = ordered[last - share_of(share, last)]
    return _reweighted(advantage, (entropy >= threshold).astype(advantage.dtype), mask, normalize)


def sampler_correction(
    advantage: jax.Array,
    old_logp: jax.Array,
    sampler_logp: jax.Array,
    mask: jax.Array,
    *,
    cap: float = 2.0,
    ratio: Comparison = importance_ratio,
    normalize: bool = False,
) -> jax.Array:
    """Truncated importance sampling (Yao et al., 2025): weights by `min(cap, trainer's / sampler's probability)`.

    `ratio=mdp.episode_ratio` gives each episode one weight. `normalize` divides by the mean weight of an action.
    """
    check_range(0, cap=cap)
    return _reweighted(advantage, jnp.minimum(ratio(old_logp, sampler_logp, mask), cap), mask, normalize)


def sampler_mask(
    advantage: jax.Array,
    old_logp: jax.Array,
    sampler_logp: jax.Array,
    mask: jax.Array,
    *,
    low: float = 0.5,
    high: float = 5.0,
    ratio: Comparison = importance_ratio,
    normalize: bool = False,
) -> jax.Array:
    """Sets the advantage to 0 where the trainer's probability over the sampler's is outside `[low, high]`.

    This is the mask of IcePop (Ling Team, 2025, arXiv:2510.18855). It puts no weight on the actions that it keeps:
    `rollout.max_lag` does that, and so does a `sampler_correction` after it.

    Args:
      advantage: `[B, G, T]`.
      old_logp: `[B, G, T]`, from before the step's first update.
      sampler_logp: `[B, G, T]`.
      mask: `[B, G, T]`.
      low: the least ratio that is kept.
      high: the greatest.
      ratio: with `mdp.episode_ratio` or `mdp.length_ratio`, whole episodes are kept or not.
      normalize: scale the actions that are kept, so that `token_mean` is a mean over them alone.

    Returns:
      `[B, G, T]`.
    """
    check_range(0, 1, low=low)
    check_range(1, high=high)
    rho = ratio(old_logp, sampler_logp, mask)
    return _reweighted(advantage, ((low <= rho) & (rho <= high)).astype(advantage.dtype), mask, normalize)


def entropy_weight(
    clamped_entropy: jax.Array,
    mask: jax.Array,
    step: jax.Array,
    state: jax.Array | float = -1.0,
    *,
    start: float = 2e-4,
    rate: float = 1e-3,
    entropy_low: float = 0.05,
    entropy_high: float = 0.23,
    weight_low: float = 1e-5,
    weight_high: float = 3e-3,
    warmup: int = 0,
) -> tuple[jax.Array, jax.Array]:
    """AEnt's coefficient (Shen, 2025, arXiv:2509.03493), a scalar that begins at `start`.

    From step `warmup` on, each batch moves it by `rate` times the distance of its mean entropy from the band between
    `entropy_low` and `entropy_high`. It stays between `weight_low` and `weight_high`.
    """
    check_range(0, rate=rate, weight_low=weight_low)
    weight, entropy = jnp.where(state < 0, start, state), token_mean(clamped_entropy, mask)
    moved = weight + rate * (jnp.clip(entropy, entropy_low, entropy_high) - entropy)
    return weight, jnp.where((step >= warmup) & mask.any(), jnp.clip(moved, weight_low, weight_high), weight)
