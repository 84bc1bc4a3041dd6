"""Losses that say where each implicit reward `r = beta sum_t (log pi - log ref)` should go, not just their margin.

`nls(x)` is `-log sigmoid(x)`. The losses on pairs take the arrays of `dpo`, and are means over pairs.
"""

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jaxrl_lm.losses._pairs import logistic, over_pairs, sides
from jaxrl_lm.mdp import MISMATCHED, episode_mean, implicit_reward, masked_sum, of_kind


def bco_pair(logp: jax.Array, ref_logp: jax.Array, mask: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """BCO on pairs (Jung et al., 2024, arXiv:2404.04656), unshifted: `nls(r_chosen) + nls(-r_rejected)`."""
    chosen, rejected = sides(beta * (logp - ref_logp), mask)
    return over_pairs(logistic(chosen) + logistic(-rejected), mask)


def nca_pair(logp: jax.Array, ref_logp: jax.Array, mask: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """NCA on pairs (Chen et al., 2024, arXiv:2402.05369): `nls(r_chosen) + (nls(-r_chosen) + nls(-r_rejected)) / 2`."""
    chosen, rejected = sides(beta * (logp - ref_logp), mask)
    return over_pairs(logistic(chosen) + (logistic(-chosen) + logistic(-rejected)) / 2, mask)


def sppo_hard(logp: jax.Array, ref_logp: jax.Array, mask: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """SPPO (Wu et al., 2024, arXiv:2405.00675) with win rates of 1 and 0.

    The loss is `((r_chosen - 1/2)^2 + (r_rejected + 1/2)^2) / beta^2`.
    """
    chosen, rejected = sides(beta * (logp - ref_logp), mask)
    return over_pairs((chosen - 0.5) ** 2 + (rejected + 0.5) ** 2, mask) / beta**2


def apo_zero(logp: jax.Array, ref_logp: jax.Array, mask: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """APO-zero (D'Oosterlinck et al., 2024, arXiv:2408.06266): `sigmoid(-r_chosen) + sigmoid(r_rejected)`."""
    chosen, rejected = sides(beta * (logp - ref_logp), mask)
    return over_pairs(sigmoid(-chosen) + sigmoid(rejected), mask)


def apo_down(logp: jax.Array, ref_logp: jax.Array, mask: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """APO-down, for a model that outdoes the data: `sigmoid(r_chosen) + sigmoid(r_rejected - r_chosen)`."""
    chosen, rejected = sides(beta * (logp - ref_logp), mask)
    return over_pairs(sigmoid(chosen) + sigmoid(rejected - chosen), mask)


def kto(
    logp: jax.Array,
    ref_logp: jax.Array,
    kind: jax.Array,
    mask: jax.Array,
    data_label: jax.Array | None = None,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> jax.Array:
    """KTO (Ethayarajh et al., 2024, arXiv:2402.01306): the mean over episodes of `weight sigmoid(-sign (r - k))`.

    The baseline k has no gradient. It is the batch's mean r of mismatched episodes, or 0 if that is negative.

    Args:
      logp: `[B, G + 1, T]` log-probabilities of the actions.
      ref_logp: the same under the reference.
      kind: `[B, G + 1]`, 1 on the last episode, which is another prompt's response, and otherwise 0.
      mask: `[B, G + 1, T]`, true on real actions.
      data_label: `[B]` or `[B, G]`, above 0 on desirable episodes, whose sign is +1. Without it, rows must be pairs.
      beta: the strength of the KL penalty.
      desirable_weight: the weight of desirable episodes.
      undesirable_weight: that of the others.
    """
    returns = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
    baseline = jax.lax.stop_gradient(jax.nn.relu(episode_mean(returns, of_kind(mask, kind, MISMATCHED))))
    own = of_kind(mask, kind)[:, :-1]
    return _prospect(returns[:, :-1] - baseline, own, data_label, desirable_weight, undesirable_weight)


def apo_zero_unpaired(
    logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    data_label: jax.Array | None = None,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> jax.Array:
    """APO-zero on labelled responses: `kto` with a baseline of 0, and so with no mismatched episodes."""
    returns = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
    return _prospect(returns, mask, data_label, desirable_weight, undesirable_weight)


def _prospect(
    gains: jax.Array, mask: jax.Array, label: jax.Array | None, desirable: float, undesirable: float
) -> jax.Array:
    if label is None and gains.shape[1] != 2:
        raise ValueError("the rows need a column label, or must be pairs")
    if label is not None and label.ndim == 1 and gains.shape[1] > 1:
        raise ValueError("a row with several responses needs a list as its label, with an entry for each")
    good = jnp.array([[True, False]]) if label is None else label.reshape(len(label), -1) > 0
    return episode_mean(jnp.where(good, desirable * sigmoid(-gains), undesirable * sigmoid(gains)), mask)
