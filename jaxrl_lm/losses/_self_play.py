"""Losses by which a policy plays against itself, or against its previous iterate.

Readouts are `[B, G, T]`. `preference` is `[B, G, G]`, and `win_rate` is `[B, G]`, as `rewards.win_rate` makes it.
`D = sum_t (log pi - log ref)`, and `Dp` is the same against the role `previous`, which drew the episodes.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.losses._preference import online_dpo
from jaxrl_lm.mdp import episode_mean, gaps, implicit_reward, masked_sum, mean_where, pair_mean, real_pairs


def _moved(logp: jax.Array, other_logp: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_sum(implicit_reward(logp, other_logp, mask, beta=1.0), mask)


def _over_extremes(x: jax.Array, win_rate: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of `[B, G]` over the best and the worst episode of each group. In a tie they are the first and last."""
    real = jnp.any(mask, -1)
    order = jnp.lexsort((-win_rate, ~real))
    ends = jnp.take_along_axis(order, jnp.stack([0 * real.sum(-1), jnp.maximum(real.sum(-1) - 1, 0)], 1), 1)
    return mean_where(jnp.take_along_axis(x, ends, 1).mean(-1), real.sum(-1) > 1)


def iterated_dpo(
    logp: jax.Array, previous_logp: jax.Array, preference: jax.Array, mask: jax.Array, *, beta: float = 0.1
) -> jax.Array:
    """`online_dpo` against the previous iterate, so that each round moves on from the last."""
    return online_dpo(logp, previous_logp, preference, mask, beta=beta)


def accelerated_po(
    logp: jax.Array, previous_logp: jax.Array, preference: jax.Array, mask: jax.Array, *, beta: float = 0.1
) -> jax.Array:
    """Accelerated PO (He et al., 2024, arXiv:2410.06293): `iterated_dpo`, whose role `previous` has a `momentum`."""
    return iterated_dpo(logp, previous_logp, preference, mask, beta=beta)


def dno(
    logp: jax.Array, previous_logp: jax.Array, win_rate: jax.Array, mask: jax.Array, *, eta: float = 0.1
) -> jax.Array:
    """Direct Nash Optimization (Rosset et al., 2024, arXiv:2404.03715), in its exact form.

    It is `iterated_dpo` at `beta = eta` on the labels `sigmoid(win_rate_i - win_rate_j)`. The average of the iterates
    approaches the Nash policy, while the last may circle it.
    """
    return online_dpo(logp, previous_logp, jax.nn.sigmoid(gaps(stop_gradient(win_rate))), mask, beta=eta)


def inpo(
    logp: jax.Array,
    ref_logp: jax.Array,
    previous_logp: jax.Array,
    preference: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.005 / 3,
    eta: float = 0.005,
) -> jax.Array:
    """INPO (Zhang et al., 2024, arXiv:2407.00617): IPO against a geometric mixture of reference and previous iterate.

    With `x = (beta / eta) D + (1 - beta / eta) Dp`, a win of i over j costs `(x_i - x_j - 1 / (2 eta))^2`. The loss is
    a mean over a group's pairs and then over groups. Its fixed point is the Nash policy, regularised by `beta`.
    """
    moved = beta / eta * _moved(logp, ref_logp, mask) + (1 - beta / eta) * _moved(logp, previous_logp, mask)
    return pair_mean(2 * jnp.where(real_pairs(mask), preference, 0) * (gaps(moved) - 0.5 / eta) ** 2, mask)


def sppo(
    logp: jax.Array, previous_logp: jax.Array, win_rate: jax.Array, mask: jax.Array, *, eta: float = 1000.0
) -> jax.Array:
    """SPPO (Wu et al., 2024, arXiv:2405.00675): `(Dp - eta (win_rate - 1/2))^2`, on each group's best and worst."""
    target = eta * (jnp.where(jnp.any(mask, -1), win_rate, 0.5) - 0.5)
    return _over_extremes((_moved(logp, previous_logp, mask) - stop_gradient(target)) ** 2, win_rate, mask)


def rspo(
    logp: jax.Array,
    ref_logp: jax.Array,
    previous_logp: jax.Array,
    win_rate: jax.Array,
    mask: jax.Array,
    *,
    eta: float = 1000.0,
    reverse_weight: float = 0.5,
    forward_weight: float = 0.0,
    max_log_ratio: float = 10.0,
) -> jax.Array:
    """RSPO (Tang et al., 2025, arXiv:2503.00030): `sppo` with a penalty on each group's best and worst episode.

    Each adds `reverse_weight D^2 + forward_weight exp(min(-D, max_log_ratio))`. On the policy's own samples, these have
    the gradients of `2 KL(pi || ref)` and of `KL(ref || pi)`.
    """
    moved = _moved(logp, ref_logp, mask)
    penalty = reverse_weight * moved**2 + forward_weight * jnp.exp(jnp.minimum(-moved, max_log_ratio))
    return sppo(logp, previous_logp, win_rate, mask, eta=eta) + 2 * _over_extremes(penalty, win_rate, mask)


def win_rate_self_play(
    logp: jax.Array, ref_logp: jax.Array, preference: jax.Array, mask: jax.Array, *, beta: float = 0.1
) -> jax.Array:
    """Self-play on win rates (Swamy et al., 2024, arXiv:2401.04056), with REINFORCE as the RL method.

    An episode's reward is its mean chance of beating the others of its group. The loss is the mean over episodes of
    `-sg(reward - 1/2 - beta D) sum_t log pi`, and its fixed point is the Nash policy, regularised by `beta`.
    """
    pairs = real_pairs(mask)
    advantage = mean_where(preference, pairs, -1) - 0.5 - beta * _moved(logp, ref_logp, mask)
    return -episode_mean(stop_gradient(advantage) * masked_sum(logp, mask), pairs)


def p3o(
    logp: jax.Array,
    ref_logp: jax.Array,
    old_logp: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.05,
    epsilon: float = 0.2,
    joint: bool = True,
) -> jax.Array:
    """P3O (Wu et al., 2023, arXiv:2310.00212): a clipped policy gradient on the difference of two episodes' returns.

    A return is `R - beta sum_t (log old - log ref)`, and rho is an episode's `pi / old`. With `joint` (V2), the gap
    between the two log rho is clipped to `epsilon`. Otherwise (V1) each rho is clipped around 1. The loss is a mean
    over a group's pairs and then over groups.
    """
    better = stop_gradient(gaps(masked_sum(reward, mask) - beta * _moved(old_logp, ref_logp, mask)))
    log_rho = _moved(logp, old_logp, mask)
    rho = jnp.exp(jnp.clip(log_rho, -20, 20))
    if joint:
        weight, x, middle = better * rho[:, :, None] * rho[:, None, :] / 2, gaps(log_rho), 0
    else:
        weight, x, middle = better * rho[:, None, :], rho[:, :, None], 1
    weight = stop_gradient(weight)
    return -pair_mean(jnp.minimum(weight * x, weight * jnp.clip(x, middle - epsilon, middle + epsilon)), mask)
