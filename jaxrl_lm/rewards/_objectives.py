"""Makes one reward of several. `reward_terms` is `[B, G, K]`, in order of name, with NaN for a missing score."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import check_range, mean_where, standardized
from jaxrl_lm.rewards._outcomes import on_last_action, own_samples

Weights = float | Sequence[float] | None


def weighted_sum(reward_terms: jax.Array, mask: jax.Array, *, weights: Weights = None) -> jax.Array:
    """`sum_k w_k R_k`, to which a missing score adds nothing. `weights` is a list or one number, by default 1."""
    return on_last_action(_combine(reward_terms, _each(weights, reward_terms)), mask)


def normalized_sum(
    reward_terms: jax.Array, mask: jax.Array, *, weights: Weights = None, eps: float = 1e-6
) -> jax.Array:
    """GDPO's `sum_k w_k (R_k - mean) / (std + eps)`, with each term's moments within the group (arXiv:2601.05242).

    In a plain sum, the term with the widest spread decides. Here each counts as its weight says.
    """
    check_range(0, eps=eps)
    known = jnp.any(mask, -1)[..., None] & ~jnp.isnan(reward_terms)
    return weighted_sum(standardized(reward_terms, known, 1, eps=eps), mask, weights=weights)


class _Multipliers(NamedTuple):
    logit: jax.Array  # [K], z
    velocity: jax.Array  # [K]


def _no_multipliers(terms: int) -> _Multipliers:
    return _Multipliers(jnp.zeros(terms), jnp.zeros(terms))


def lagrangian(
    reward: jax.Array,
    reward_terms: jax.Array,
    mask: jax.Array,
    kind: jax.Array | None = None,
    state: Any = _no_multipliers,
    *,
    thresholds: float | Sequence[float | None] | None = None,
    equality: bool = False,
    rate: float = 0.1,
    momentum: float = 0.1,
) -> tuple[jax.Array, _Multipliers]:
    """Maximises `reward` while each term's mean stays at or above its threshold, or at it with `equality`.

    Gives `(N - sum_j w_j) r_t + sum_j w_j R_j` for the N terms whose threshold is not None. `w = sigmoid(z)`, or
    `tanh(z)` with `equality`, and z then takes a step down `sum_j w_j (mean R_j - threshold_j)`
    (Moskovitz et al., 2023, arXiv:2310.04373).
    """
    check_range(0, rate=rate)
    check_range(0, 1, momentum=momentum)
    given = list(thresholds) if isinstance(thresholds, list | tuple) else [thresholds] * reward_terms.shape[-1]
    if all(x is None for x in given):
        raise ValueError("thresholds is not set. Give one for each reward term, in order of name, as in [0.5,None]")
    state = state(reward_terms.shape[-1]) if callable(state) else state
    levels = _each([jnp.nan if x is None else x for x in given], reward_terms, "thresholds")
    constrained = ~jnp.isnan(levels)
    means, seen = _term_means(reward_terms, own_samples(mask, kind))
    weights, pull_back = jax.vjp(jnp.tanh if equality else jax.nn.sigmoid, state.logit)
    weights = jnp.where(constrained, weights, 0)
    (gradient,) = pull_back(jnp.where(constrained & seen, means - levels, 0))
    velocity = momentum * state.velocity + gradient
    objective = (constrained.sum() - weights.sum()) * jnp.where(mask, reward, 0)
    result = objective + on_last_action(_combine(reward_terms, weights), mask)
    return result, _Multipliers(state.logit - rate * velocity, velocity)


class _Offsets(NamedTuple):
    offset: jax.Array  # [K]
    batches: jax.Array  # [K], how many it is the mean of.


def _no_offsets(terms: int) -> _Offsets:
    return _Offsets(jnp.zeros(terms), jnp.zeros(terms, jnp.int32))


def maxmin(
    reward_terms: jax.Array,
    mask: jax.Array,
    kind: jax.Array | None = None,
    state: Any = _no_offsets,
    *,
    center_steps: int = 1,
) -> tuple[jax.Array, _Offsets]:
    """The term that is lowest in this batch, or the mean of any that tie (Chakraborty et al., 2024, arXiv:2402.08925).

    A reward model's offset is arbitrary, so each term first loses its mean over the first `center_steps` batches, when
    the policy is still the reference or near it. With `center_steps=0`, terms are compared as they are.
    """
    state = state(reward_terms.shape[-1]) if callable(state) else state
    means, seen = _term_means(reward_terms, own_samples(mask, kind))
    adds = seen & (state.batches < center_steps)
    batches = state.batches + adds
    offset = state.offset + jnp.where(adds, (means - state.offset) / jnp.maximum(batches, 1), 0)
    # In the first batch the terms tie exactly, however the compiler rounds.
    standing = jnp.where(seen, jnp.where(adds & (batches == 1), 0, means - offset), jnp.inf)
    worst = seen & (standing == standing.min())
    result = _combine(reward_terms - offset, worst / jnp.maximum(worst.sum(), 1))
    return on_last_action(result, mask), _Offsets(offset, batches)


def _each(values: Any, reward_terms: jax.Array, name: str = "weights") -> jax.Array:
    """One number for each term."""
    count, values = reward_terms.shape[-1], jnp.asarray(1.0 if values is None else values, float)
    if values.shape not in ((), (count,)):
        raise ValueError(f"{name} must be one number, or {count}: one for each reward term, in order of name")
    return jnp.broadcast_to(values, count)


def _combine(reward_terms: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(reward_terms), 0, weights * reward_terms).sum(-1)


def _term_means(reward_terms: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each term's mean over the `counted` episodes, and whether any of them has that term."""
    known = counted[..., None] & ~jnp.isnan(reward_terms)
    return mean_where(reward_terms, known, (0, 1)), known.any((0, 1))
