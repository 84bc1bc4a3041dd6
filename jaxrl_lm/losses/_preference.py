"""Losses on comparisons between episodes."""

import chex
import jax
import jax.numpy as jnp

from jaxrl_lm.losses._pairs import gap, logistic, over_pairs
from jaxrl_lm.mdp import gaps, implicit_reward, masked_sum, pair_mean, real_pairs


def dpo(
    logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    pair_weight: jax.Array | None = None,
    *,
    beta: float = 0.1,
    length_normalize: bool = False,
) -> jax.Array:
    """Direct Preference Optimization (Rafailov et al., 2023, arXiv:2305.18290).

    With `r = beta sum_t (log pi - log ref)`, the loss is the mean over pairs of `-log sigmoid(r_chosen - r_rejected)`.

    Args:
      logp: `[B, 2, T]` log-probabilities of the actions, the chosen episode first.
      ref_logp: the same under the reference.
      mask: `[B, 2, T]`, true on real actions. A pair counts only if both of its episodes have one.
      pair_weight: `[B]` factors for the pairs' losses, without gradient and not normalised.
      beta: the strength of the KL penalty.
      length_normalize: average over each episode's actions instead of summing, for policy and reference alike.

    >>> logp = -jnp.ones((1, 2, 3))
    >>> round(float(dpo(logp, logp, jnp.ones((1, 2, 3), bool))), 4)  # log 2
    0.6931
    """
    margin = gap(implicit_reward(logp, ref_logp, mask, beta=beta), mask, length_normalize)
    return over_pairs(logistic(margin), mask, pair_weight)


def online_dpo(
    logp: jax.Array, ref_logp: jax.Array, preference: jax.Array, mask: jax.Array, *, beta: float = 0.1
) -> jax.Array:
    """DPO with soft labels on every pair of a group, as used on the policy's own samples.

    With `r` as in `dpo`, the pair (i, j) costs `-P_ij log sigmoid(r_i - r_j) - P_ji log sigmoid(r_j - r_i)`. The loss
    averages over the pairs of a group and then over groups. For two episodes and a hard label it is `dpo`.

    Args:
      logp: `[B, G, T]` log-probabilities of the actions, with G at least 2.
      ref_logp: the same under the reference.
      preference: `[B, G, G]`, the probability that episode i beats episode j.
      mask: `[B, G, T]`, true on real actions.
      beta: the strength of the KL penalty.
    """
    chex.assert_rank([logp, ref_logp, mask], 3)
    chex.assert_shape(preference, (*mask.shape[:2], mask.shape[1]))
    returns = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
    return pair_mean(-2 * jnp.where(real_pairs(mask), preference, 0) * jax.nn.log_sigmoid(gaps(returns)), mask)


def rso_sampled(
    logp: jax.Array, ref_logp: jax.Array, preference: jax.Array, mask: jax.Array, *, beta: float = 0.05
) -> jax.Array:
    """The hinge of `rso` on every pair of a group, weighted by `preference` and averaged as in `online_dpo`."""
    returns = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
    return pair_mean(2 * jnp.where(real_pairs(mask), preference, 0) * jax.nn.relu(1 - gaps(returns)), mask)
