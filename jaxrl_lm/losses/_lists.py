"""Losses on a prompt's whole list of responses: paths of a tree, sets of equivalent answers, and rankings."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxrl_lm import mdp
from jaxrl_lm.losses._preference import logistic_loss
from jaxrl_lm.losses._preference_variants import lambda_loss
from jaxrl_lm.signatures import check_range, check_shapes, off_policy

__all__ = ["gepo", "pg_rank", "tpo"]

_LAST = -1e9  # The score of filler. It ranks last and, unlike -inf, leaves the gradient finite.


@off_policy
@check_shapes
def tpo(
    logp: jax.Array,
    ref_logp: jax.Array,
    hidden: jax.Array,
    turn: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.5,
) -> jax.Array:
    """Tree Preference Optimization (Liao et al., 2024, arXiv:2410.12854): `lipo`, with more weight on similar steps.

    Step n of one path is compared with step n of another. `D_in` is the sum of `log pi - log ref` over step n of path
    i, and `e_in` the mean of its hidden states. A step that a path lacks has a D and a cosine of 0.

    Args:
      logp, ref_logp, reward, mask, beta: as in `lipo`.
      hidden: `[B, G, T, width]`, the policy's last hidden state at each action.
      turn: `[B, G, T]`, the number of each action's step.

    Returns:
      The loss of `lipo` with the margins `beta sum_n (1 + sg(cos(e_in, e_jn))) (D_in - D_jn)`.
    """
    step_credit = _step_sums(mdp.implicit_reward(logp, ref_logp, mask, beta=beta), turn, mask)
    states = _step_sums(stop_gradient(hidden), turn, mask)
    directions = states / optax.safe_norm(states, 1e-12, axis=-1, keepdims=True)
    cosines = jnp.einsum("binw,bjnw->bijn", directions, directions, precision="highest")
    margins = ((1 + cosines) * mdp.pairwise_gaps(step_credit)).sum(-1)
    return lambda_loss(margins, step_credit.sum(-1), reward, mask)


def _step_sums(x: jax.Array, turn: jax.Array, mask: jax.Array) -> jax.Array:
    """Sums `[B, G, T, ...]` within each step, so that the third axis runs over steps."""
    of_episode = functools.partial(jax.ops.segment_sum, num_segments=mask.shape[-1])
    return jax.vmap(jax.vmap(of_episode))(x, jnp.where(mask, turn, -1))


@off_policy
@check_shapes
def gepo(
    logp: jax.Array, ref_logp: jax.Array, preference: jax.Array, mask: jax.Array, *, beta: float = 0.1, lam: float = 1.0
) -> jax.Array:
    """Group Equivalent Preference Optimization (Wu et al., 2025, arXiv:2505.12723), for several right answers.

    A group's winners are the episodes that no other beats, so give equivalent responses equal scores. The rest lose.

    Args:
      logp, ref_logp, preference, mask, beta: as in `online_dpo`.
      lam: the weight of the variance, which divides by the number of winners.

    Returns:
      With `r = beta sum_t (log pi - log ref)`, the mean of `-log sigmoid(mean_winners r - mean_losers r) + lam
      var_winners r` over the groups that have both.
    """
    returns = mdp.implicit_return(logp, ref_logp, mask, beta=beta)
    loses = (mdp.real_pairs(mask) & (preference < preference.swapaxes(1, 2))).any(-1)
    wins = jnp.any(mask, -1) & ~loses
    winners, losers = mdp.mean_where(returns, wins, -1), mdp.mean_where(returns, loses, -1)
    variance = mdp.mean_where((returns - winners[:, None]) ** 2, wins, -1)
    return mdp.mean_where(logistic_loss(winners - losers) + lam * variance, wins.any(-1) & loses.any(-1))


@check_shapes
def pg_rank(
    value_after: jax.Array, reward: jax.Array, mask: jax.Array, key: jax.Array, *, samples: int = 32, cutoff: int = 10
) -> jax.Array:
    """Neural PG-RANK (Gao et al., 2023, arXiv:2310.04407): REINFORCE on rankings that are drawn from the scores.

    A group holds a query's candidates. The Plackett-Luce policy fills each rank by a softmax over the scores of those
    that are left. A rank's advantage is the nDCG earned from there on, less its mean in the other rankings.

    Args:
      value_after: `[B, G, T]`. A candidate's score is the value head after its last action.
      reward, mask: `[B, G, T]`. A candidate's total reward is its relevance, and counts as 0 if it is negative.
      key: for drawing the rankings.
      samples: how many rankings to draw for each query.
      cutoff: how many ranks count.

    Returns:
      Minus the mean nDCG of the drawn rankings, over the groups that have a relevant candidate. Its gradient is an
      unbiased estimate of that of the expectation.
    """
    check_range(2, samples=samples)
    gains, discounts = mdp.ndcg_factors(reward, mask, cutoff)
    scores = jnp.where(jnp.any(mask, -1), mdp.at_last_action(value_after, mask), _LAST)[:, None]
    rankings = jnp.argsort(-(scores + _gumbel_noise(key, len(mask), samples, mask.shape[1])), -1)
    ranked_scores, ranked_gains = (jnp.take_along_axis(x, rankings, -1) for x in (scores, gains[:, None]))
    logp = ranked_scores - jax.lax.cumlogsumexp(ranked_scores, 2, reverse=True)
    returns = jax.lax.cumsum(stop_gradient(ranked_gains) * discounts, 2, reverse=True)
    advantage = (returns - returns.mean(1, keepdims=True)) * samples / (samples - 1)
    ndcg = returns[..., 0] + (advantage * (logp - stop_gradient(logp))).sum(-1)
    return -mdp.mean_where(ndcg.mean(1), gains.any(-1))


def _gumbel_noise(key: jax.Array, groups: int, samples: int, size: int) -> jax.Array:
    """`[groups, samples, size]`. Each episode has its own key, so that padding changes no number."""

    def of_episode(group: jax.Array, index: jax.Array) -> jax.Array:
        return jax.random.gumbel(jax.random.fold_in(jax.random.fold_in(key, group), index), (samples,))

    return jax.vmap(jax.vmap(of_episode, (None, 0), 1), (0, None))(jnp.arange(groups), jnp.arange(size))
