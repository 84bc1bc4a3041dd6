"""Regression on whole episodes. At the optimum, `R - beta D` is `V*(s_1)` for every response to a prompt.

`R` is an episode's total reward and `D = sum_t (log pi - log ref)`. The losses differ in where `V*(s_1)` comes from.
All arrays are `[B, G, T]` unless a docstring says otherwise, and episodes may come from any policy.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl_lm.mdp import episode_mean, gaps, implicit_reward, masked_sum, pair_mean


def _soft_return(logp: jax.Array, ref_logp: jax.Array, reward: jax.Array, mask: jax.Array, beta: float) -> jax.Array:
    return masked_sum(reward - implicit_reward(logp, ref_logp, mask, beta=beta), mask)


def _first(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, x, 0)[..., 0]


def tbrm(
    logp: jax.Array,
    ref_logp: jax.Array,
    log_partition: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    first_value_start: ArrayLike = 0.0,
    first_logit_start: ArrayLike = 0.0,
    *,
    beta: float = 0.002,
) -> jax.Array:
    """Trajectory Bellman Residual Minimization (Yuan et al., 2025, arXiv:2505.15311).

    The mean over episodes of `(logsumexp(z_1) + D - R / beta)^2`: the logits `z_1` of the first state hold the value.

    A language model's logsumexp is arbitrary, and may be -60. So all logits get the constant
    `first_value_start / beta - first_logit_start`, which changes no policy and starts the value at the mean reward.

    >>> zeros = jnp.zeros((1, 1, 2))
    >>> float(tbrm(zeros, zeros, zeros + 1, zeros + 1, zeros == 0, beta=0.5))  # (1 - 2 / 0.5)^2
    9.0
    """
    offset = first_value_start / beta - first_logit_start
    residual = _first(log_partition, mask) + offset - _soft_return(logp, ref_logp, reward, mask, beta) / beta
    return episode_mean(residual**2, mask)


def dro(
    logp: jax.Array,
    ref_logp: jax.Array,
    value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 1.0,
    rescale: bool = False,
) -> jax.Array:
    """Direct Reward Optimisation (Richemond et al., 2024, arXiv:2405.19107).

    The mean over episodes of `(R - V(s_1) - beta D)^2 / 2`. With `rescale` it is the paper's DRO-V, the sum of that
    loss for the value alone and of that loss over `beta` for the policy alone.
    """
    target, first = _soft_return(logp, ref_logp, reward, mask, beta), _first(value, mask)
    if rescale:
        return (
            episode_mean((stop_gradient(target) - first) ** 2 + (target - stop_gradient(first)) ** 2 / beta, mask) / 2
        )
    return episode_mean((target - first) ** 2, mask) / 2


def a_star_po(
    logp: jax.Array,
    ref_logp: jax.Array,
    optimal_value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.001,
) -> jax.Array:
    """A*-PO (Brantley et al., 2025, arXiv:2505.20686): the mean over episodes of `(beta D + V - R)^2`.

    `optimal_value` is `[B]`, an estimate V of `V*(s_1)` such as `advantages.optimal_value`. Where it is NaN, the prompt
    is left out.
    """
    known = ~jnp.isnan(optimal_value)
    residual = stop_gradient(jnp.where(known, optimal_value, 0))[:, None] - _soft_return(
        logp, ref_logp, reward, mask, beta
    )
    return episode_mean(residual**2, mask & known[:, None, None])


def copg(logp: jax.Array, ref_logp: jax.Array, reward: jax.Array, mask: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """Contrastive Policy Gradient (Flet-Berliac et al., 2024, arXiv:2406.19185), for groups of K >= 2 episodes.

    With `U = R - beta D`, the mean over prompts of `sum_{i<j} (U_i - U_j)^2 / (K - 1)`. For K = 2, its gradient is
    `2 beta` times that of the paper's pair form.
    """
    sizes = jnp.any(mask, -1).sum(-1)[:, None, None]
    return pair_mean(sizes / 2 * gaps(_soft_return(logp, ref_logp, reward, mask, beta)) ** 2, mask)


def rebel(
    logp: jax.Array,
    old_logp: jax.Array,
    ref_logp: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.05,
    eta: float = 1.0,
) -> jax.Array:
    """REBEL (Gao et al., 2024, arXiv:2404.16767), scaled as in its authors' code, over all pairs of a group.

    With `e = sum_t (log pi - log old) - eta (R - beta sum_t (log old - log ref))`, the mean of `(e_i - e_j)^2`. One
    exact solve is a step of mirror descent of size `eta`.
    """
    moved = masked_sum(implicit_reward(logp, old_logp, mask, beta=1.0), mask)
    return pair_mean(gaps(moved - eta * _soft_return(old_logp, ref_logp, reward, mask, beta)) ** 2, mask)
