"""Losses that teach a model to score responses, to compare them, or to check their steps."""

import chex
import jax
import jax.numpy as jnp

from jaxrl_lm.losses._pairs import check_smoothing, is_pair, logistic, over_pairs
from jaxrl_lm.mdp import at_last_action, ends_turn, token_mean


def reward_model(
    value_after: jax.Array,
    mask: jax.Array,
    data_margin: jax.Array | None = None,
    pair_weight: jax.Array | None = None,
    *,
    margin: float = 0.0,
    label_smoothing: float = 0.0,
    centering: float = 0.0,
) -> jax.Array:
    """The Bradley-Terry loss, with a margin and smoothing (arXiv:2401.06080) and centring (arXiv:2312.09244).

    A response's score R is `value_after` at its last action. With `u = R_chosen - R_rejected - margin`, a pair costs
    `-(1 - eps) log sigmoid(u) - eps log sigmoid(-u) + centering (R_chosen + R_rejected)^2`.

    Args:
      value_after: `[B, 2, T]`, the head just after each action, the chosen episode first.
      mask: `[B, 2, T]`, true on real actions. A pair counts only if both of its episodes have one.
      data_margin: `[B]`, the data's column `margin`, which is added to `margin`.
      pair_weight: `[B]` factors for the pairs' losses, without gradient and not normalised.
      margin: by how much the chosen response is to win.
      label_smoothing: eps, the share of labels that is taken to be flipped.
      centering: pulls the mean score of each pair to 0.

    >>> round(float(reward_model(jnp.zeros((1, 2, 3)), jnp.ones((1, 2, 3), bool))), 4)  # log 2
    0.6931
    """
    chex.assert_shape([value_after, mask], (None, 2, None))
    check_smoothing(label_smoothing)
    chosen, rejected = jnp.where(is_pair(mask), at_last_action(value_after, mask).T, 0)
    if data_margin is not None:
        chex.assert_equal_shape([data_margin, chosen])
    lead = chosen - rejected - margin - (0 if data_margin is None else data_margin)
    return over_pairs(logistic(lead, label_smoothing) + centering * (chosen + rejected) ** 2, mask, pair_weight)


def preference_model(logp: jax.Array, mask: jax.Array, *, label_smoothing: float = 0.0) -> jax.Array:
    """Teaches a language model to name the better of two responses, whichever of them it reads first.

    `logp` is `[B, 2, T]`. Episode 0 holds the log-probability of the chosen response's letter and episode 1 that of
    the rejected one's, with one action for each order. The loss is the cross-entropy between the two letters, as a
    mean over orders and pairs.
    """
    chex.assert_shape([logp, mask], (None, 2, None))
    check_smoothing(label_smoothing)
    asked = jnp.all(mask, 1, keepdims=True)
    return token_mean(logistic(-jnp.diff(jnp.where(asked, logp, 0), axis=1), label_smoothing), asked)


def process_reward_model(
    value_after: jax.Array, reward: jax.Array, turn: jax.Array, mask: jax.Array, *, label_smoothing: float = 0.0
) -> jax.Array:
    """A classifier of steps (Lightman et al., 2023, arXiv:2305.20050). All arrays are `[B, G, T]`.

    At the last action of each turn, `value_after` is the log-odds that the step is right and `reward` is its label,
    from 0 to 1. The loss is their cross-entropy, as a mean over all steps of the batch.
    """
    chex.assert_equal_shape([value_after, reward, turn, mask])
    check_smoothing(label_smoothing)
    ends = ends_turn(turn, mask)
    wrong = label_smoothing + (1 - 2 * label_smoothing) * (1 - jnp.where(ends, reward, 0))
    return token_mean(logistic(jnp.where(ends, value_after, 0), wrong), ends)
