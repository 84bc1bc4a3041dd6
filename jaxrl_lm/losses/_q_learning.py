"""Losses that treat the logits as Q-values and use no reference model. All arrays are `[B, G, T]`.

`target_log_partition` comes from a slowly moving copy of the policy. An episode that was cut off counts as finished.
All logits get the constant `value_start / beta - logit_start`, which changes no policy and starts V at `value_start`.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl_lm.mdp import (
    centered,
    discounted_returns,
    episode_sum,
    masked_sum,
    next_value,
    soft_q,
    td_target,
    token_mean,
)


def _summed_squares(error: jax.Array, mask: jax.Array) -> jax.Array:
    return episode_sum(jnp.where(mask, error, 0) ** 2, mask)


def soft_q_learning(
    logp: jax.Array,
    log_partition: jax.Array,
    target_log_partition: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    value_start: ArrayLike = 0.0,
    logit_start: ArrayLike = 0.0,
    *,
    beta: float = 0.05,
) -> jax.Array:
    """One-step soft Q-learning (Guo et al., 2021, arXiv:2106.07704).

    With logits `z` and `V = logsumexp(target z)`, the mean over episodes of `sum_t (z_t[a_t] - r_t / beta -
    V_{t+1})^2`. At the fixed point `pi(y)` is proportional to `exp(R(y) / beta)`, so `beta` weighs entropy here.
    """
    offset = value_start / beta - logit_start
    q = soft_q(logp, log_partition + offset, beta=1.0)
    return _summed_squares(q - td_target(reward / beta, target_log_partition + offset, mask), mask)


def path_consistency(
    logp: jax.Array,
    target_log_partition: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    value_start: ArrayLike = 0.0,
    logit_start: ArrayLike = 0.0,
    *,
    beta: float = 0.05,
) -> jax.Array:
    """One-step and multi-step path consistency, as in RLPrompt (Deng et al., 2022, arXiv:2205.12548).

    With `e_t = log pi_t + V_t - r_t / beta - V_{t+1}` and V as in `soft_q_learning`, the mean over episodes of
    `sum_t (e_t^2 + (sum_{k>=t} e_k)^2) / 2`. No gradient reaches the logits' offset, so this loss does not train V.
    """
    value = stop_gradient(target_log_partition + (value_start / beta - logit_start))
    error = logp + value - td_target(reward / beta, value, mask)
    return (_summed_squares(error, mask) + _summed_squares(discounted_returns(error, mask), mask)) / 2


def rover(
    logp: jax.Array,
    old_logp: jax.Array,
    mean_logp: jax.Array,
    old_mean_logp: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    rho: float = 1.0,
    next_weight: float = 1.0,
) -> jax.Array:
    """Random Policy Valuation for Diverse Reasoning (He et al., 2025, arXiv:2509.24981), for groups of 2 or more.

    With `Q_t(a) = rho (log pi - log old)` and `A` the episode's reward less its group's mean, the mean over tokens of
    `(Q_t(a_t) - sg(A + next_weight mean_a Q_{t+1}(a)))^2`.
    """
    if mask.shape[1] < 2:
        raise ValueError("rover compares the episodes of a group, so it needs at least 2")
    advantage = centered(masked_sum(reward, mask), mask)[..., None]
    target = stop_gradient(advantage + next_weight * next_value(rho * (mean_logp - old_mean_logp), mask))
    return token_mean(jnp.where(mask, rho * (logp - old_logp) - target, 0) ** 2, mask)
