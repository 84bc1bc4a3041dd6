"""Preference losses whose groups end with an auxiliary episode, or are ranked by the model itself.

Readouts are `[B, G, T]`, `preference` is `[B, G, G]`, and `kind` is `[B, G]`. `L` is the sum of `logp`, and `D` that of
`logp - ref_logp`.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.losses._pairs import logistic
from jaxrl_lm.losses._preference import online_dpo
from jaxrl_lm.mdp import OWN, episode_mean, implicit_reward, is_auxiliary, masked_sum, mean_where, real_pairs


def xpo(
    logp: jax.Array,
    ref_logp: jax.Array,
    preference: jax.Array,
    kind: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.1,
    alpha: float = 1e-5,
) -> jax.Array:
    """XPO (Xie et al., 2024, arXiv:2405.21046): `online_dpo` plus `alpha` times the mean `L` of reference samples.

    Lowering the probability of what the reference writes makes the policy explore.
    """
    optimism = episode_mean(masked_sum(logp, mask), mask & is_auxiliary(kind)[..., None])
    return online_dpo(logp, ref_logp, preference, mask, beta=beta) + alpha * optimism


def nash_md(
    logp: jax.Array, ref_logp: jax.Array, preference: jax.Array, kind: jax.Array, mask: jax.Array, *, beta: float = 0.1
) -> jax.Array:
    """Nash-MD (Munos et al., 2023, arXiv:2312.00886): `-sg(P(y beats the opponent) - 1/2 - beta D) L`.

    The opponent is the auxiliary episode, and the mean is over the policy's own. The fixed point is proportional to
    `ref exp(P(y beats the opponent's policy) / beta)`.
    """
    games = real_pairs(mask) & (kind == OWN)[:, :, None] & is_auxiliary(kind)[:, None, :]
    penalty = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
    advantage = stop_gradient(mean_where(preference, games, -1) - 0.5 - penalty)
    return -episode_mean(advantage * masked_sum(logp, mask), games)


def cream(
    logp: jax.Array,
    ref_logp: jax.Array,
    reward: jax.Array,
    consistency: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.1,
) -> jax.Array:
    """CREAM (Wang et al., 2024, arXiv:2410.12735): cDPO on each group's best and worst, smoothed by `1 - consistency`.

    `consistency` is `[B]`. A group whose rewards are all equal is left out.
    """
    total, real, groups = masked_sum(reward, mask), jnp.any(mask, -1), jnp.arange(len(mask))
    best, worst = (jnp.argmax(jnp.where(real, x, -jnp.inf), -1) for x in (total, -total))
    returns = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
    margin = returns[groups, best] - returns[groups, worst]
    return mean_where(logistic(margin, 1 - stop_gradient(consistency)), best != worst)
