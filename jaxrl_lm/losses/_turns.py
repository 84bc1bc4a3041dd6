"""Losses for episodes of several turns. Arrays are `[B, G, T]` unless a docstring says otherwise."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.losses._regularizers import success_sft
from jaxrl_lm.losses._supervised import sft
from jaxrl_lm.losses._surrogates import ppo, reinforce, variant
from jaxrl_lm.mdp import (
    Aggregate,
    check_range,
    ends_turn,
    gaps,
    implicit_reward,
    length_mean,
    masked_sum,
    next_value,
    of_kind,
    pair_mean,
    starts_turn,
    token_mean,
    turn_sum,
)

bc = variant("bc", sft, "Behaviour cloning: `sft`, which its recipe applies to every episode of a row.")
filtered_bc = variant("filtered_bc", success_sft, "`bc` on the episodes whose total reward is above `threshold`.")
poad = variant("poad", ppo, "`ppo`, for the value targets of `advantages.turn_lambda_return`.")
empg = variant("empg", ppo, "`ppo` with a mean within each episode, for `advantages.empg`.", aggregate=length_mean)


def loop(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    clip_low: float = 0.1,
    clip_high: float = 0.1,
    min_advantage: float = 0.01,
    aggregate: Aggregate = length_mean,
) -> jax.Array:
    """Leave-One-Out PPO (Chen et al., 2025, arXiv:2502.01600): `ppo`, for `advantages.rloo` of whole episodes.

    An episode whose advantage is below `min_advantage` in size counts in no denominator.
    """
    kept = jnp.logical_and(mask, jnp.where(mask, jnp.abs(advantage), 0).max(-1, keepdims=True) >= min_advantage)
    return ppo(logp, old_logp, advantage, kept, clip_low=clip_low, clip_high=clip_high, aggregate=aggregate)


def refuel(
    logp: jax.Array,
    old_logp: jax.Array,
    reward: jax.Array,
    turn: jax.Array,
    branch_turn: jax.Array,
    mask: jax.Array,
    branch_weight: jax.Array | None = None,
    *,
    eta: float = 1.0,
) -> jax.Array:
    """Regressing the Relative Future (Gao et al., 2024, arXiv:2410.04612), over all pairs of a group.

    A group's episodes are the same before its `branch_turn` (`[B]`). With e the sum of `log pi - log old` over that
    turn alone, less `eta` times the return from that turn on, the loss is the mean of `(e_i - e_j)^2`. One exact solve
    makes the policy's turn proportional to `old exp(eta Q_old)`.

    `branch_weight` (`[B]`) weights each group. Without it, a turn that is drawn from an episode counts for more where
    episodes are short, and Q would be that of the short ones.
    """
    since = turn - branch_turn[:, None, None]
    chosen, future = jnp.logical_and(mask, since == 0), jnp.logical_and(mask, since >= 0)
    moved = implicit_reward(logp, stop_gradient(old_logp), chosen, beta=1.0).sum(-1)
    errors = gaps(moved - eta * masked_sum(reward, future)) ** 2
    if branch_weight is not None:
        errors *= branch_weight[:, None, None]
    return pair_mean(errors, chosen)


def archer(
    logp: jax.Array,
    q: jax.Array,
    q2: jax.Array,
    value: jax.Array,
    target_q: jax.Array,
    target_q2: jax.Array,
    target_value: jax.Array,
    reward: jax.Array,
    turn: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    target_bootstrap_value: jax.Array | None = None,
    kind: jax.Array | None = None,
    *,
    gamma: float = 0.95,
    actor_weight: float = 1.0,
    bootstrap: bool = False,
) -> jax.Array:
    """ArCHer (Zhou et al., 2024, arXiv:2402.19446): a critic of whole turns, and REINFORCE within each turn.

    A turn's Q is that of its last token, and its V that of the state before its first. Both Q heads regress on
    `r + gamma target V` of the next turn, in replayed episodes too. On the policy's own episodes, V regresses on both
    target Qs, and `actor_weight` times `-(min(Q, Q2) - V) sum_t log pi` trains the policy. Each is a mean over turns.
    `bootstrap` is as in `ilql`.
    """
    check_range(0, 1, gamma=gamma)
    if bootstrap and terminated is None:
        raise ValueError("bootstrap needs terminated and target_bootstrap_value")
    ending = (terminated, target_bootstrap_value) if bootstrap else ()
    ends, own = ends_turn(turn, mask), of_kind(mask, kind)
    baseline = turn_sum(jnp.where(starts_turn(turn, mask), value, 0), turn, mask)

    def regression(estimate: jax.Array, target: jax.Array, where: jax.Array) -> jax.Array:
        return token_mean(jnp.where(where, estimate - stop_gradient(target), 0) ** 2, where)

    backup = turn_sum(reward, turn, mask) + gamma * next_value(target_value, mask, *ending)
    critic = regression(q, backup, ends) + regression(q2, backup, ends)
    critic += regression(baseline, target_q, ends & own) + regression(baseline, target_q2, ends & own)
    actor = reinforce(turn_sum(logp, turn, mask), jnp.minimum(q, q2) - baseline, ends & own, aggregate=token_mean)
    return critic + actor_weight * actor
