"""Advantages that compare the episodes of a group by their total reward R, and copy the result to all actions.

Filler takes no part, and a group whose rewards are all equal gets exactly 0. A deviation divides by n - 1.
"""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import (
    REPLAYED,
    centered,
    check_range,
    deviations,
    gaps,
    masked_mean,
    masked_sum,
    mean_where,
    of_kind,
    over_std,
    share_of,
    spread,
    standardized,
    unit_of,
)


def _totals(reward: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each episode's total reward, and whether it is real."""
    if mask.shape[1] < 2:
        raise ValueError("a group of one has nothing to compare with: set group_size to 2 or more")
    return masked_sum(reward, mask), jnp.any(mask, -1)


def dr_grpo(reward: jax.Array, mask: jax.Array) -> jax.Array:
    """`R - mean R` within each group (Liu et al., 2025, arXiv:2503.20783)."""
    return spread(centered(_totals(reward, mask)[0], mask), mask)


def grpo(reward: jax.Array, mask: jax.Array, *, eps: float = 1e-6) -> jax.Array:
    """`(R - mean R) / (std R + eps)` within each group (Shao et al., 2024, arXiv:2402.03300).

    >>> grpo(jnp.array([[[1.0], [0], [0], [0]]]), jnp.ones((1, 4, 1), bool), eps=0).ravel().tolist()
    [1.5, -0.5, -0.5, -0.5]
    """
    check_range(0, eps=eps)
    total, real = _totals(reward, mask)
    return spread(standardized(total, real, -1, eps=eps), mask)


def rloo(reward: jax.Array, mask: jax.Array) -> jax.Array:
    """R less the mean of the group's other episodes (Ahmadian et al., 2024, arXiv:2402.14740)."""
    size = jnp.any(mask, -1).sum(-1)[:, None, None]
    return dr_grpo(reward, mask) * size / jnp.maximum(size - 1, 1)


def lite_ppo(reward: jax.Array, mask: jax.Array, *, eps: float = 1e-6) -> jax.Array:
    """R less its group's mean, over `eps` plus the whole batch's deviation (Liu et al., 2025, arXiv:2508.08221)."""
    check_range(0, eps=eps)
    total, real = _totals(reward, mask)
    unit = unit_of(total, real)
    _, variance = deviations(total / unit, real)
    return spread(over_std(centered(total / unit, mask), variance, eps / unit), mask)


def repo(reward: jax.Array, mask: jax.Array, kind: jax.Array, *, eps: float = 1e-4) -> jax.Array:
    """`grpo` for a group's fresh episodes, and apart from them for its replayed ones (Li et al., 2025)."""
    return grpo(reward, of_kind(mask, kind), eps=eps) + grpo(reward, of_kind(mask, kind, REPLAYED), eps=eps)


def qae(
    reward: jax.Array,
    mask: jax.Array,
    *,
    quantile: float = 0.4,
    interpolate: bool = True,
    ddof: int = 1,
    eps: float = 1e-6,
) -> jax.Array:
    """Quantile Advantage Estimation (Wu et al., 2025, arXiv:2509.22611): `(R - b) / (std R + eps)` within each group.

    Args:
      reward: `[B, G, T]`.
      mask: `[B, G, T]`, true on real actions.
      quantile: the quantile of the group's total rewards that is the baseline b.
      interpolate: interpolate between neighbours, as the authors' code does. Otherwise b is the `ceil(quantile G)`-th
        lowest reward, as their paper defines it.
      ddof: the variance divides by `G - ddof`.
      eps: added to the deviation.
    """
    check_range(0, 1, quantile=quantile, ddof=ddof)
    check_range(0, eps=eps)
    total, real = _totals(reward, mask)
    unit = unit_of(total, real, -1)
    total = total / unit
    size = real.sum(-1, keepdims=True)
    ordered = jnp.sort(jnp.where(real, total, jnp.inf))
    if interpolate:
        last = jnp.maximum(size - 1, 0)
        below, above = share_of(quantile, last), share_of(quantile, last, round_up=True)
        low, high = jnp.take_along_axis(ordered, below, -1), jnp.take_along_axis(ordered, above, -1)
        baseline = low + (quantile * last - below) * (high - low)
    else:
        baseline = jnp.take_along_axis(ordered, jnp.maximum(share_of(quantile, size, round_up=True) - 1, 0), -1)
    _, variance = deviations(total, real, -1, ddof=ddof)
    return spread(over_std(total - baseline, variance, eps / unit), mask)


def _between_halves(
    condition: jax.Array, reward: jax.Array, mask: jax.Array, key: jax.Array, mu: float, alpha: float
) -> jax.Array:
    check_range(0, 1, mu=mu)
    total, real = _totals(reward, mask)
    # Groups come best first, so a tie that went to the lower index would split them by reward.
    order = jnp.lexsort((jax.random.uniform(key, total.shape), condition, ~real))
    high = jnp.argsort(order) >= real.sum(-1, keepdims=True) // 2
    same, others = high[:, :, None] == high[:, None, :], real[:, None, :]
    inter = mean_where(gaps(jnp.where(high, alpha * total, total)), ~same & others, -1)
    return spread(mu * inter + (1 - mu) * mean_where(gaps(total), same & others, -1), mask)


def canon(reward: jax.Array, entropy: jax.Array, mask: jax.Array, key: jax.Array, *, mu: float = 1.0) -> jax.Array:
    """Splits each group in halves by mean entropy, with ties at random (Chen et al., 2025, arXiv:2509.23962).

    The baseline is `mu` times the mean reward of the other half, plus `1 - mu` times that of the episode's own.
    """
    return _between_halves(masked_mean(entropy, mask), reward, mask, key, mu, 1.0)


def canon_length(
    reward: jax.Array, mask: jax.Array, key: jax.Array, *, mu: float = 1.0, alpha: float = 1.0
) -> jax.Array:
    """`canon` with halves by length. Between halves a long episode's reward counts `alpha` times."""
    return _between_halves(mask.sum(-1), reward, mask, key, mu, alpha)


def seed_grpo(reward: jax.Array, answer: jax.Array, mask: jax.Array, *, alpha: float = 0.02) -> jax.Array:
    """`dr_grpo` times `1 - alpha SE / log G` (Chen et al., 2025, arXiv:2505.12346).

    SE is the mean, over the group's distinct answers, of minus the log of their share. An episode without an answer
    agrees with no other.
    """
    check_range(0, 1, alpha=alpha)
    real = jnp.any(mask, -1)
    agreeing = jnp.maximum(((gaps(answer) == 0) & (real & (answer >= 0))[:, None, :]).sum(-1), 1)
    size, weight = jnp.maximum(real.sum(-1), 2), real / agreeing  # The weights of an answer's episodes add up to 1.
    semantic_entropy = (weight * jnp.log(size[:, None] / agreeing)).sum(-1) / jnp.maximum(weight.sum(-1), 1)
    return dr_grpo(reward, mask) * (1 - alpha * semantic_entropy / jnp.log(size))[:, None, None]
