"""Rewards from a model's own entropy or hidden states, and penalties that a rollout program has found."""

import jax
import jax.numpy as jnp

from jaxrl_lm import mdp
from jaxrl_lm.rewards._shaping import on_last_action
from jaxrl_lm.signatures import check_range, check_shapes

__all__ = ["less_penalty", "pear", "rep_exp"]


@check_shapes
def pear(
    reward: jax.Array,
    entropy: jax.Array,
    turn: jax.Array,
    mask: jax.Array,
    *,
    alpha: float = 1.0,
    success: float = 1.0,
    failure: float = 0.0,
    threshold: float = 0.5,
) -> jax.Array:
    """The Phase Entropy Aware Reward (Huang et al., 2025, arXiv:2510.08026).

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      entropy: `[B, G, T]`, the policy's entropy at each state.
      turn: `[B, G, T]`, 0 on the thinking and above 0 on the answer. The token that ends the thinking is in neither.
      alpha: how far the answer's entropy excuses the thinking's.
      success, failure: the reward of a success before its penalty, and that of a failure.
      threshold: an episode is a success if its total reward is above this.

    Returns:
      `[B, G, T]` with `min(1, success - max(0, H_thinking - alpha H_answer))` or `failure` on the last action. Each H
      is a mean over a phase, and 0 if that is empty.
    """
    thinking = mdp.masked_mean(entropy, mask & (turn == 0) & ~mdp.ends_turn(turn, mask))
    answering = mdp.masked_mean(entropy, mask & (turn > 0))
    shaped = jnp.minimum(1, success - jnp.maximum(0, thinking - alpha * answering))
    return on_last_action(jnp.where(mdp.masked_sum(reward, mask) > threshold, shaped, failure), mask)


def _sparse_projection(key: jax.Array, width: int, size: int) -> jax.Array:
    """A random `[width, size]` matrix that keeps squared lengths on average. A share `width^-1/2` of it is not 0."""
    density = width**-0.5
    draws = jax.random.uniform(key, (width, size))
    return jnp.where(draws < density, jnp.where(draws < density / 2, -1, 1), 0) / (density * size) ** 0.5


@check_shapes
def rep_exp(
    reward: jax.Array,
    ref_hidden: jax.Array,
    mask: jax.Array,
    key: jax.Array,
    *,
    weight: float = 0.01,
    ridge: float = 0.01,
    size: int = 32,
    threshold: float = 0.5,
) -> jax.Array:
    """The elliptical bonus of representation-based exploration (Tuyls et al., 2025, arXiv:2510.11686).

    v is the mean of a response's hidden states, less the group's mean, under a sparse random projection.

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      ref_hidden: `[B, G, T, width]`, the reference's last hidden states. The first has seen only the prompt, and
        counts only if there is no other.
      key: a random key, for the projection.
      weight, ridge: the weight of the bonus, and the regulariser of the covariance.
      size: the length of v. With 0 there is no projection.
      threshold: a group gets no bonus unless one of its total rewards is above this.

    Returns:
      `[B, G, T]`, the reward plus `weight v_i^T (ridge I + sum_j v_j v_j^T)^-1 v_i` on the last action.
    """
    check_range(1e-12, ridge=ridge)
    check_range(0, size=size)
    real = jnp.any(mask, -1)
    counted = mask & ((jnp.arange(mask.shape[-1]) > 0) | mdp.is_last(mask))
    means = jax.vmap(mdp.masked_mean, (-1, None), -1)(ref_hidden, counted)
    features = jax.vmap(mdp.centered, (-1, None), -1)(means, mask)
    if size:
        features = jnp.matmul(features, _sparse_projection(key, features.shape[-1], size), precision="highest")
    # In float32, an inverse would lose the small ridge beside the squares of large states.
    left, singular, _ = jnp.linalg.svd(features, full_matrices=False)
    bonus = (left**2 * (singular**2 / (singular**2 + ridge))[:, None]).sum(-1)
    has_success = (real & (mdp.masked_sum(reward, mask) > threshold)).any(-1, keepdims=True)
    return jnp.where(mask, reward, 0) + on_last_action(weight * bonus * has_success, mask)


@check_shapes
def less_penalty(reward: jax.Array, penalty: jax.Array, mask: jax.Array) -> jax.Array:
    """Takes off the `penalty` that a rollout program has set. The logged reward stays that of the judge.

    Args:
      reward, penalty, mask: `[B, G, T]`, each action's reward and penalty, and whether the action is real.

    Returns:
      `[B, G, T]`, `r_t - penalty_t`.
    """
    return jnp.where(mask, reward - penalty, 0)
