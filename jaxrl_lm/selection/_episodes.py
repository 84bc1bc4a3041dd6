"""Rules for `selection.pick` and `selection.replay`. From groups of N episodes, each gives `[B, count]` indices.

`count` is a Python number. An index may repeat, and one of a filler episode gives filler.
"""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import masked_sum, unit_of


def _highest(score: jax.Array, mask: jax.Array, count: int) -> jax.Array:
    return jnp.lexsort((-score, ~jnp.any(mask, -1)))[:, :count]


def _relative_totals(reward: jax.Array, mask: jax.Array) -> jax.Array:
    """Total rewards on a scale of their group's own, at which their powers do not overflow."""
    total = masked_sum(reward, mask)
    return total / unit_of(total, jnp.any(mask, -1), -1)


def most_recent(mask: jax.Array, count: int) -> jax.Array:
    """The first episodes. A replay buffer has the newest first."""
    return _highest(jnp.zeros(mask.shape[:2]), mask, count)


def at_random(mask: jax.Array, key: jax.Array, count: int) -> jax.Array:
    """Uniformly, without replacement."""
    return _highest(jax.random.uniform(key, mask.shape[:2]), mask, count)


def best(reward: jax.Array, mask: jax.Array, count: int) -> jax.Array:
    """Those with the highest rewards, and of equal ones the first."""
    return _highest(masked_sum(reward, mask), mask, count)


def most_varied(reward: jax.Array, mask: jax.Array, count: int) -> jax.Array:
    """Those whose rewards have the largest variance, and of several such sets the one with the largest sum."""
    total, size = _relative_totals(reward, mask), jnp.any(mask, -1).sum(-1)
    order, place = _highest(total, mask, mask.shape[1]), jnp.arange(count)
    # The set is always some of the best with some of the worst, so there are only count + 1 to compare.
    from_top = place < jnp.arange(count, -1, -1)[:, None]
    ranks = jnp.where(from_top, place, place + jnp.maximum(size - count, 0)[:, None, None])
    sets = jnp.take_along_axis(order[:, None], ranks, -1)
    spread = jnp.take_along_axis(total[:, None], sets, -1).var(-1)
    return sets[jnp.arange(len(mask)), jnp.argmax(spread >= spread.max(-1, keepdims=True) * (1 - 1e-5), -1)]


def rejection_sampling(
    reward: jax.Array, mask: jax.Array, key: jax.Array, count: int, *, beta: float = 0.5
) -> jax.Array:
    """RSO's sampler (Liu et al., 2023, arXiv:2309.06657), which approximates samples of `ref exp(R / beta)`.

    It passes over the episodes in a random order, and accepts each with probability `exp((R - best R left) / beta)`,
    again and again until `count` are accepted.
    """
    total, (shuffle, chances) = masked_sum(reward, mask), jax.random.split(key)

    def one_pass(number: jax.Array, accepted_in: jax.Array) -> jax.Array:
        left = jnp.any(mask, -1) & (accepted_in == count)
        shortfall = jnp.where(left, total, -jnp.inf).max(-1, keepdims=True) - total
        allowed = beta * jax.random.exponential(jax.random.fold_in(chances, number), total.shape)
        return jnp.where(left & (shortfall <= allowed), number, accepted_in)

    accepted_in = jax.lax.fori_loop(0, count, one_pass, jnp.full(total.shape, count))  # Each accepts at least one.
    return jnp.lexsort((jax.random.uniform(shuffle, total.shape), accepted_in, ~jnp.any(mask, -1)))[:, :count]


def _resample(weights: jax.Array, mask: jax.Array, key: jax.Array, count: int) -> jax.Array:
    """With replacement. If no episode has a weight, all have the same."""
    real = jnp.any(mask, -1)
    weights = jnp.where(real, weights, 0)
    weights = jnp.where((weights > 0).any(-1, keepdims=True), weights, real)
    return jax.random.categorical(key, jnp.log(weights)[:, None], shape=(len(mask), count))


def _is_end(score: jax.Array, mask: jax.Array) -> jax.Array:
    return jax.nn.one_hot(_highest(score, mask, 1)[:, 0], mask.shape[1])


def best_worst(reward: jax.Array, mask: jax.Array, key: jax.Array, count: int) -> jax.Array:
    """PF-PPO (Zhang et al., 2024, arXiv:2409.06957): each draw is the best or the worst episode, with equal chances."""
    total = masked_sum(reward, mask)
    return _resample(_is_end(total, mask) + _is_end(-total, mask), mask, key, count)


def best_random(reward: jax.Array, mask: jax.Array, key: jax.Array, count: int) -> jax.Array:
    """PF-PPO: each draw is the best episode or, just as often, any one of the others."""
    others = jnp.any(mask, -1).sum(-1, keepdims=True) - 1
    return _resample(jnp.where(_is_end(masked_sum(reward, mask), mask), others, 1), mask, key, count)


def by_power(reward: jax.Array, mask: jax.Array, key: jax.Array, count: int, *, power: float = 2.0) -> jax.Array:
    """PF-PPO: draws in proportion to `|R|^power`."""
    return _resample(jnp.abs(_relative_totals(reward, mask)) ** power, mask, key, count)
