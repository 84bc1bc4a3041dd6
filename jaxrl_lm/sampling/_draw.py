"""Draws one token from each row of logits. The settings are arrays, so one program serves them all."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.errors import UserError

_BLOCK = 256


class DrawSettings(NamedTuple):
    """How tokens are drawn, for all rows at once or with a leading axis of rows."""

    temperature: Any  # 0 is greedy.
    top_k: Any  # 0 keeps all.
    top_p: Any  # 1 keeps all.
    allowed: Any  # A bit for each token, as `packbits` gives them.

    @classmethod
    def of(
        cls,
        vocabulary: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        allowed: Sequence[int] | None = None,
    ) -> "DrawSettings":
        mask = np.full(vocabulary, allowed is None)
        if allowed is not None:
            mask[np.asarray(allowed)] = True
        top_k = top_k if top_k is not None and top_k < vocabulary else 0
        return cls(np.float32(temperature), np.int32(top_k), np.float32(top_p or 1), np.packbits(mask))

    def for_rows(self, rows: int) -> "DrawSettings":
        """With a leading axis of rows."""
        temperature, top_k, top_p = (jnp.broadcast_to(x, rows) for x in self[:3])
        return DrawSettings(temperature, top_k, top_p, jnp.broadcast_to(self.allowed, (rows, self.allowed.shape[-1])))

    def temper(self, logits: jax.Array) -> jax.Array:
        """Divides `[B, N, vocabulary]` logits by the temperature, unless that is 0. The highest becomes 0."""
        temperature = jnp.reshape(self.temperature, (-1, 1, 1))
        return (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)

    def restrict(self, logits: jax.Array) -> jax.Array:
        """Gives the tokens that are not allowed a logit of minus infinity."""
        mask = jnp.unpackbits(jnp.atleast_2d(self.allowed), -1, count=logits.shape[-1])
        return jnp.where(mask[:, None] > 0, logits, -jnp.inf)


def check_allowed(allowed: Sequence[int] | None, vocabulary: int) -> None:
    if allowed is None:
        return
    ids = np.asarray(allowed)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary:
        raise UserError(f"allowed must list at least one token id, each from 0 to {vocabulary - 1}.")


def fold_each(keys: jax.Array, count: int) -> jax.Array:
    """`count` keys from each, on a new last axis. The first few do not depend on `count`."""
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
    return fold(keys.reshape(-1), jnp.arange(count)).reshape(*keys.shape, count)


def draw(logits: jax.Array, keys: jax.Array, settings: DrawSettings) -> tuple[jax.Array, jax.Array]:
    """`[B, N]` tokens from `[B, N, vocabulary]` logits, and their log-probabilities in the distribution drawn from.

    The allowed set comes first, then temperature, top-k and top-p. Tokens that tie at a threshold are all kept.
    """
    temperature, top_k, top_p = (jnp.reshape(x, (-1, 1, 1)) for x in settings[:3])
    greedy = temperature == 0
    logits = settings.temper(settings.restrict(logits))
    zeros = jnp.zeros_like(logits[..., :1], jnp.float32)

    def kth_gap() -> jax.Array:
        gap = _largest(lambda gap: (-logits < gap).sum(-1, keepdims=True) < top_k, zeros)
        return jnp.where(top_k > 0, gap, jnp.inf)

    gap = jax.lax.cond((top_k > 0).any(), kth_gap, lambda: zeros + jnp.inf)
    weights = jnp.where(-logits > jnp.where(greedy, 0, gap), 0, jnp.exp(logits))

    def nucleus_threshold() -> jax.Array:
        needed = top_p * weights.sum(-1, keepdims=True)
        least = _largest(lambda least: jnp.where(weights >= least, weights, 0).sum(-1, keepdims=True) >= needed, zeros)
        return jnp.where(top_p < 1, least, 0)

    weights = jnp.where(weights < jax.lax.cond((top_p < 1).any(), nucleus_threshold, lambda: zeros), 0, weights)
    uniform = jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, (2,))))(keys)
    tokens, total = jax.vmap(jax.vmap(_choose))(weights, jnp.where(greedy, 0, uniform))
    logp = jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0] - jnp.log(total)
    return tokens, jnp.where(greedy[..., 0] & jnp.isfinite(logp), 0, logp)


def _choose(weights: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An index in proportion to the weights, and their sum.

    Two short inverse CDFs, of a block and then within it, cost far less than a random number for every token.
    """
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    totals = blocks.sum(-1)
    block = _inverse_cdf(totals, uniform[0])
    return block * _BLOCK + _inverse_cdf(blocks[block], uniform[1]), totals.sum()


def _inverse_cdf(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """Never an index of weight 0, however the cumulative sum is rounded."""
    cumulative = jnp.cumsum(weights)
    past = (cumulative > uniform * cumulative[-1]) & (weights > 0)
    return jnp.where(past.any(), jnp.argmax(past), jnp.argmax(weights))


def _largest(holds: Callable[[jax.Array], jax.Array], zeros: jax.Array) -> jax.Array:
    """The largest float32 numbers from 0 to infinity for which a condition holds that is true up to some point.

    Positive floats are ordered like their bit patterns, so setting one bit at a time finds them exactly, with no sort.
    """

    def try_bit(i: jax.Array, bits: jax.Array) -> jax.Array:
        trial = bits | (jnp.int32(1 << 30) >> i).astype(jnp.int32)
        number = trial.view(jnp.float32)
        return jnp.where(holds(number) & ~jnp.isnan(number), trial, bits)

    return jax.lax.fori_loop(0, 31, try_bit, zeros.view(jnp.int32)).view(jnp.float32)
