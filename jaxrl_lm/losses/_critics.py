"""Losses that train heads and leave the policy alone. The heads then guide decoding: see `jaxrl_lm.search`.

All arrays are `[B, G, T]`, but `terminated` and `bootstrap_value` are `[B, G]`.
"""

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxrl_lm.mdp import discounted_returns, is_last, lambda_returns, masked_sum, td_target, token_mean


def _regression(error: jax.Array, mask: jax.Array, weight: jax.Array | float = 1.0) -> jax.Array:
    return token_mean(weight * jnp.where(mask, error, 0) ** 2, mask) / 2


def ilql(
    q: jax.Array,
    q2: jax.Array,
    q_logp: jax.Array,
    q2_logp: jax.Array,
    target_q: jax.Array,
    target_q2: jax.Array,
    value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: float = 0.99,
    tau: float = 0.7,
    cql_weight: float = 0.01,
    bootstrap: bool = False,
) -> jax.Array:
    """Implicit Language Q-Learning (Snell et al., 2022, arXiv:2206.11871), as in LMRL-Gym.

    Both Q heads regress on `r_t + gamma V_{t+1}`. V fits the `tau`-expectile of the smaller target Q. `cql_weight`
    times each head's cross-entropy on the data's actions keeps unseen actions low. With `bootstrap`, an episode that
    was cut off goes on with `bootstrap_value`; use that only if its reward does not already judge the whole response.
    """
    if bootstrap and terminated is None:
        raise ValueError("bootstrap needs terminated and bootstrap_value")
    ending = (terminated, bootstrap_value) if bootstrap else ()
    target = td_target(reward, value, mask, *ending, gamma=gamma)
    gap = stop_gradient(jnp.minimum(target_q, target_q2)) - value
    losses = _regression(q - target, mask) + _regression(q2 - target, mask)
    return losses + _regression(gap, mask, jnp.abs(tau - (gap < 0))) - cql_weight * token_mean(q_logp + q2_logp, mask)


def monte_carlo_returns(
    q: jax.Array,
    q_logp: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    gamma: float = 0.99,
    cql_weight: float = 0.01,
) -> jax.Array:
    """Monte Carlo returns (Abdulhai et al., 2023, arXiv:2311.18232): Q regresses on the discounted return.

    `cql_weight` is as in `ilql`. At 0, the minimiser is the Q-function of the policy that made the data.
    """
    return _regression(q - discounted_returns(reward, mask, gamma=gamma), mask) - cql_weight * token_mean(q_logp, mask)


def vas(
    value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    value_after: jax.Array | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> jax.Array:
    """The critic of Value Augmented Sampling (Han et al., 2024, arXiv:2405.06639): TD(lambda) on scored samples.

    The mean over tokens of `(V_t - Y_t)^2 / 2`, with Y the lambda-return. Given `value_after`, the value after the last
    action also regresses on that action's reward, so that decoding can rate a token that ends the episode.
    """
    loss = _regression(value - stop_gradient(lambda_returns(reward, value, mask, gamma=gamma, lam=lam)), mask)
    return loss if value_after is None else loss + _regression(jnp.where(is_last(mask), value_after - reward, 0), mask)


def success_critic(value_after: jax.Array, reward: jax.Array, mask: jax.Array) -> jax.Array:
    """The critic of Direct Advantage Policy Optimization (Liu et al., 2024, arXiv:2412.18279).

    The mean over tokens of the cross-entropy between `sigmoid(value_after)` and the episode's total reward. So the head
    learns the log-odds of success. A total outside [0, 1] makes the loss NaN, and the trainer skips and reports that.
    """
    success = masked_sum(reward, mask)[..., None]
    success = jnp.where((success >= 0) & (success <= 1), success, jnp.nan)
    return token_mean(optax.sigmoid_binary_cross_entropy(jnp.where(mask, value_after, 0), success), mask)
