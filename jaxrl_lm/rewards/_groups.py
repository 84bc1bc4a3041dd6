"""Rewards that compare an episode with its group.

A group comes sorted by the source's reward. No tie is broken by position, which would let that reward back in.
"""

import chex
import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import any_differ, check_range, gaps, masked_mean, masked_sum, real_pairs, standardized
from jaxrl_lm.rewards._outcomes import on_last_action, scaled


def majority_vote(answer: jax.Array, mask: jax.Array) -> jax.Array:
    """TTRL's reward: 1 for the group's most frequent answer, and otherwise 0 (Zuo et al., 2025, arXiv:2504.16084).

    `answer` is `[B, G]`, with -1 for an episode that has none and so no vote. If n answers tie, each earns 1 / n.
    """
    chex.assert_shape(answer, mask.shape[:2])
    voters = jnp.any(mask, -1) & (answer >= 0)
    votes = ((gaps(answer) == 0) & voters[:, :, None] & voters[:, None, :]).sum(-1)
    most = votes.max(-1, keepdims=True)
    winners = voters & (votes == most)
    return on_last_action(winners * most / jnp.maximum(winners.sum(-1, keepdims=True), 1), mask)


def z_score(reward: jax.Array, mask: jax.Array, *, eps: float = 1e-4) -> jax.Array:
    """RLPrompt's `(R - mean R) / (std R + eps)` within each group (Deng et al., 2022, arXiv:2205.12548).

    The variance divides by n. The result sits on the last action.
    """
    check_range(0, eps=eps)
    if mask.shape[1] < 2:
        raise ValueError("a group of one has nothing to compare with: set group_size to 2 or more")
    return on_last_action(standardized(masked_sum(reward, mask), jnp.any(mask, -1), -1, eps=eps, ddof=0), mask)


def unlikeliness(reward: jax.Array, old_logp: jax.Array, mask: jax.Array, *, strength: float = 0.25) -> jax.Array:
    """`R (1 - strength rank / G)`, which favours unlikely successes (He et al., 2025, arXiv:2506.02355).

    The rank is by mean log-probability, from 0 for the least likely, and ties share theirs. A group whose rewards are
    all equal stays as it is. It is for rewards that are not negative.
    """
    check_range(0, 1, strength=strength)
    pairs = real_pairs(mask)
    rank = jnp.where(pairs, (1 + jnp.sign(gaps(masked_mean(old_logp, mask)))) / 2, 0).sum(-1)
    size = jnp.maximum(jnp.any(mask, -1).sum(-1, keepdims=True), 1)
    varied = any_differ(masked_sum(reward, mask), mask)
    return scaled(reward, jnp.where(varied[:, None], 1 - strength * rank / size, 1), mask)
