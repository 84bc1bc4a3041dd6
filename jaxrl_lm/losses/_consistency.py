"""Consistency at every token. At the optimum, `V*(s_t)` equals the soft return `sum_{k>=t} (r_k - beta d_k)`.

`d = log pi - log ref`, and `sg` stops the gradient. All arrays are `[B, G, T]`, and episodes may come from any policy.
An episode that was cut off counts as finished.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl_lm.mdp import (
    discounted_returns,
    ends_turn,
    episode_mean,
    implicit_reward,
    lambda_returns,
    length_mean,
    masked_sum,
    next_value,
    starts_turn,
    token_mean,
)


def _with_penalty(loss: jax.Array, ref_kl: jax.Array | None, mask: jax.Array, alpha: float) -> jax.Array:
    if ref_kl is None and alpha != 0:
        raise ValueError("alpha weighs ref_kl, which was not given")
    return loss if ref_kl is None else loss + alpha * length_mean(ref_kl, mask)


def oreo(
    logp: jax.Array,
    ref_logp: jax.Array,
    value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    ref_kl: jax.Array | None = None,
    *,
    beta: float = 0.03,
    alpha: float = 0.0,
) -> jax.Array:
    """Offline Reasoning Optimization (Wang et al., 2024, arXiv:2412.16145).

    With `e_t = V_t + beta sum_{k>=t} d_k - sum_{k>=t} r_k`, the loss is `e_t^2` with gradient through `V_t` alone, plus
    `e_t^2` with gradient through `d_t` alone, plus `alpha` times the exact `KL(pi || ref)` at the state. Each is
    averaged within an episode and then over episodes. The paper's `alpha` is 0.01; only at 0 is the minimiser the
    optimal policy.
    """
    credit, value = implicit_reward(logp, ref_logp, mask, beta=beta), jnp.where(mask, value, 0)
    residual = value - stop_gradient(discounted_returns(reward - credit, mask))
    loss = length_mean(residual**2 + (stop_gradient(residual - credit) + credit) ** 2, mask)
    return _with_penalty(loss, ref_kl, mask, alpha)


def oreo_step(
    logp: jax.Array,
    ref_logp: jax.Array,
    value: jax.Array,
    reward: jax.Array,
    turn: jax.Array,
    mask: jax.Array,
    ref_kl: jax.Array | None = None,
    *,
    beta: float = 0.03,
    alpha: float = 0.0,
) -> jax.Array:
    """`oreo` with a whole step as one action. A step is a run of actions with the same `turn`.

    Only the states that start a step have a residual, and its gradient reaches all of the step's tokens.
    """
    credit, value = implicit_reward(logp, ref_logp, mask, beta=beta), jnp.where(mask, value, 0)
    starts = starts_turn(turn, mask)
    step_credit = discounted_returns(credit, mask, gamma=~ends_turn(turn, mask))
    residual = value - stop_gradient(discounted_returns(reward - credit, mask))
    loss = length_mean(residual**2 + (stop_gradient(residual - step_credit) + step_credit) ** 2, starts)
    return _with_penalty(loss, ref_kl, mask, alpha)


def dqo(
    logp: jax.Array,
    ref_logp: jax.Array,
    value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    sampler_logp: jax.Array | None = None,
    *,
    beta: float = 0.03,
    lam: float = 1.0,
    min_weight: float = 1.0,
    max_weight: float = 1.0,
) -> jax.Array:
    """Direct Q-function Optimization (Ji et al., 2024, arXiv:2410.09302).

    `Y` is the lambda-return of `r - beta d`, without gradient. The loss is the mean over episodes of
    `w sum_t ((V_t - Y_t)^2 + (beta d_t + sg(V_t) - r_t - Y_{t+1})^2)`. The weight `w` is the episode's probability
    under pi over that under the sampler (or, for data, the reference), clipped to the two bounds.
    """
    credit, value = implicit_reward(logp, ref_logp, mask, beta=beta), jnp.where(mask, value, 0)
    returns = stop_gradient(lambda_returns(reward - credit, value, mask, lam=lam))
    policy_error = credit + stop_gradient(value) - jnp.where(mask, reward, 0) - next_value(returns, mask)
    log_weight = masked_sum(logp - (ref_logp if sampler_logp is None else sampler_logp), mask)
    weight = jnp.clip(jnp.exp(stop_gradient(log_weight)), min_weight, max_weight)
    return episode_mean(weight * masked_sum((value - returns) ** 2 + policy_error**2, mask), mask)


def shiq(
    logp: jax.Array,
    ref_logp: jax.Array,
    log_partition: jax.Array,
    ref_log_partition: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    value_start: ArrayLike = 0.0,
    *,
    beta: float = 0.1,
    gamma: float = 1.0,
) -> jax.Array:
    """Shifted-Q (Clavier et al., 2025, arXiv:2505.11081), which reads the value from the logits.

    With `V_t = beta (logsumexp(z_t) - logsumexp(ref z_t)) + value_start`, the mean over tokens of
    `(sum_{k>=t} gamma^(k-t) (r_k - beta d_k) - V_t)^2`.
    """
    returns = discounted_returns(reward - implicit_reward(logp, ref_logp, mask, beta=beta), mask, gamma=gamma)
    value = beta * (log_partition - ref_log_partition) + value_start
    return token_mean(jnp.where(mask, returns - value, 0) ** 2, mask)
