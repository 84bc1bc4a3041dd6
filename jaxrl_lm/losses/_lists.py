"""Losses on lists of responses. Arrays are `[B, G, T]`. An episode scores `s = beta sum_t (log pi - log ref)`."""

import chex
import jax
import jax.numpy as jnp

from jaxrl_lm.losses._pairs import logistic
from jaxrl_lm.losses._preference import dpo
from jaxrl_lm.mdp import centered, gaps, group_mean, implicit_reward, masked_sum, mean_where, real_pairs


def lipo(logp: jax.Array, ref_logp: jax.Array, reward: jax.Array, mask: jax.Array, *, beta: float = 0.05) -> jax.Array:
    """LiPO-lambda (Liu et al., 2024, arXiv:2402.01878): the sum over `R_i > R_j` of `-W_ij log sigmoid(s_i - s_j)`.

    `W_ij = |2^R_i - 2^R_j| |1 / log2(1 + rank_i) - 1 / log2(1 + rank_j)|`, with ranks by falling score and without
    gradient. The paper's R is from 0 to 1. The loss is a mean over groups.
    """
    scores, labels = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask), masked_sum(reward, mask)
    ranks = 1 + jnp.argsort(jnp.lexsort((-scores, ~jnp.any(mask, -1))), -1)
    weights = jax.nn.relu(gaps(2.0**labels)) * jnp.abs(gaps(1 / jnp.log2(1 + ranks)))
    pairs = real_pairs(mask)
    return group_mean(jnp.where(pairs, jax.lax.stop_gradient(weights) * logistic(gaps(scores)), 0).sum((1, 2)), pairs)


def multi_preference(
    logp: jax.Array, ref_logp: jax.Array, reward: jax.Array, mask: jax.Array, *, beta: float = 0.1, alpha: float = 0.0
) -> jax.Array:
    """Multi-Preference Optimization (Gupta et al., 2024, arXiv:2412.04628): a softmax should pick a good episode.

    The loss is `-log sum_{R_i > mean R} softmax(s + alpha |R - mean R|)_i`, over the groups that have such an i.
    """
    deviation = centered(masked_sum(reward, mask), mask)
    scores = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask) + alpha * jnp.abs(deviation)
    counts = (deviation > 0).any(-1)
    everything, good = (
        jax.nn.logsumexp(scores, -1, where=x | ~counts[:, None]) for x in (jnp.any(mask, -1), deviation > 0)
    )
    return mean_where(everything - good, counts)


def curry_dpo(
    logp: jax.Array,
    ref_logp: jax.Array,
    step: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.1,
    steps_per_stage: int = 100,
) -> jax.Array:
    """Curry-DPO (Pattnaik et al., 2024, arXiv:2403.07230): `dpo` of the best episode against ever better ones.

    The first `steps_per_stage` steps reject a group's worst episode, the next the one before it, and so on up to the
    second best. Each stage's reference is the result of the stage before, as the recipe ties `roles.ref.copy_every` to
    `steps_per_stage`. With None the reference stays, which is the paper's non-iterative variant.
    """
    chex.assert_axis_dimension_gteq(mask, 1, 2)
    rejected = jnp.maximum(jnp.any(mask, -1).sum(-1) - 1 - step // steps_per_stage, 1).astype(int)
    pair = jnp.stack([0 * rejected, rejected], 1)[..., None]
    logp, ref_logp, mask = (jnp.take_along_axis(x, pair, 1) for x in (logp, ref_logp, mask))
    return dpo(logp, ref_logp, mask, beta=beta)
