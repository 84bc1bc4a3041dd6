"""Advantages from an episode's own rewards, which need neither a group nor a critic."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import GREEDY, check_range, discounted_returns, masked_sum, mean_where, of_kind, spread


def reinforce(reward: jax.Array, mask: jax.Array, *, gamma: float = 1.0, baseline: float = 0.0) -> jax.Array:
    """The discounted return from each action on, less a constant (Williams, 1992)."""
    check_range(0, 1, gamma=gamma)
    return jnp.where(mask, discounted_returns(reward, mask, gamma=gamma) - baseline, 0)


def remax(reward: jax.Array, raw_reward: jax.Array, mask: jax.Array, kind: jax.Array) -> jax.Array:
    """The return less the raw reward of the group's greedy episode (Li et al., 2023, arXiv:2310.10505).

    The greedy episode itself gets 0. Its reward is read even where `own_episodes` has taken it out of the mask. A
    group whose greedy episode has no reward goes without a baseline, which adds variance and no bias.
    """
    greedy = mean_where(raw_reward.sum(-1), kind == GREEDY, -1)
    return jnp.where(of_kind(mask, kind), discounted_returns(reward, mask) - greedy[:, None, None], 0)


def own_episodes(mask: jax.Array, kind: jax.Array) -> jax.Array:
    """As `stages.mask`, it makes filler of auxiliary episodes for every other stage, loss and metric."""
    return of_kind(mask, kind)


def topr(reward: jax.Array, mask: jax.Array, *, threshold: float = 0.5) -> jax.Array:
    """1 for an episode whose total reward is above `threshold`, and -1 for any other (Le Roux et al., 2025)."""
    return spread(jnp.where(masked_sum(reward, mask) > threshold, 1.0, -1.0), mask)
