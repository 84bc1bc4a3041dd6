"""Attention as an online softmax, which takes in keys and values part by part.

Keys that a query cannot see leave its sums unchanged bit for bit, so a sequence's numbers do not depend on how long
the others are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_lm.models import einsum, soft_cap

LOWEST = -1e30


class Part(NamedTuple):
    """Some keys and values of one layer, as the cache stores them."""

    axes: str  # Of both. Queries are `bhncgd`: row, KV head, continuation, token, query head and feature.
    keys: jax.Array
    values: jax.Array
    distance: jax.Array  # [B, N, C, keys] from each query back to each key. A negative distance hides the key.


class Sums(NamedTuple):
    """Each has the axes of the queries. In their order, no product has to transpose its result."""

    peak: jax.Array  # The highest score so far, which is subtracted from all.
    weight: jax.Array
    output: jax.Array

    @classmethod
    def empty(cls, query: jax.Array) -> "Sums":
        zeros = jnp.zeros_like(query, jnp.float32)
        return cls(zeros[..., :1] + LOWEST, zeros[..., :1], zeros)

    def add(self, query: jax.Array, part: Part, window: Any, softcap: float | None) -> "Sums":
        visible = part.distance >= 0
        if window is not None:
            visible &= part.distance < window
        visible = visible[:, None, :, :, None]
        scores = soft_cap(_product(f"bhncgd,{part.axes}->bhncgk", query, part.keys), softcap)
        peak = jnp.maximum(self.peak, jnp.where(visible, scores, LOWEST).max(-1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - peak), 0)
        rescale = jnp.exp(self.peak - peak)
        output = _product(f"bhncgk,{part.axes}->bhncgd", weights, part.values)
        return Sums(peak, rescale * self.weight + weights.sum(-1, keepdims=True), rescale * self.output + output)

    def result(self) -> jax.Array:
        return self.output / jnp.where(self.weight > 0, self.weight, 1)  # Padding may see no key at all.


def _product(equation: str, x: jax.Array, stored: jax.Array) -> jax.Array:
    """A product with cached keys or values, whose operands are both in the compute dtype."""
    if stored.dtype != jnp.uint16:
        return einsum(equation, x, stored, stored.dtype)

    def native(x: jax.Array, stored: jax.Array) -> jax.Array:
        return einsum(equation, x, stored.view(jnp.bfloat16), jnp.bfloat16)

    def widened(x: jax.Array, stored: jax.Array) -> jax.Array:
        # The same numbers in half the time: bfloat16 is the upper half of float32.
        wide = (stored.astype(jnp.uint32) << 16).view(jnp.float32)
        return einsum(equation, jax.lax.reduce_precision(x, 8, 7), wide, jnp.float32)

    return jax.lax.platform_dependent(x, stored, cpu=widened, default=native)
