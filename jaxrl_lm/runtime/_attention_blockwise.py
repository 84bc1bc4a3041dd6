"""Attention one block of scores at a time, forward and backward, in plain XLA (Dao et al., 2022, FlashAttention).

Queries and results are `[rows, kv_heads, heads_per_kv, tokens, head_dim]` here, and keys and values
`[rows, kv_heads, tokens, head_dim]`. Both passes visit the blocks on and below the diagonal. A loop of fixed length
does not make a GPU wait for its host, so blocks in which no token sees another are not skipped.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.models import einsum, soft_cap
from jaxrl_lm.runtime._attention_mask import TreeMask

_HIDDEN = -1e30
Inputs = tuple[jax.Array, jax.Array, jax.Array]  # Queries, keys and values.


@dataclasses.dataclass(frozen=True)
class Blockwise:
    block: int
    dtype: Any

    def prepare(self, mask: TreeMask) -> TreeMask:
        """With a window for each row. A block's mask is worked out when its turn comes."""
        return mask if mask.window is None else mask._replace(window=jnp.full((len(mask.end), 1, 1), mask.window))

    def __call__(
        self, softcap: float | None, mask: TreeMask, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> jax.Array:
        inputs = tuple(jnp.moveaxis(x, 1, -2) for x in (query, key, value))
        return jnp.moveaxis(_attend(self, softcap, mask, inputs), -2, 1)

    def corners(self, length: int) -> tuple[np.ndarray, ...]:
        """The first query and the first key of each block to visit."""
        return tuple(x.astype(np.int32) * self.block for x in np.tril_indices(length // self.block))

    def take(self, x: jax.Array, first: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, first, self.block, x.ndim - 2)

    def put(self, x: jax.Array, first: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(x, part, first, x.ndim - 2)

    def add(self, x: jax.Array, first: jax.Array, part: jax.Array) -> jax.Array:
        return self.put(x, first, self.take(x, first) + part)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernel: Blockwise, softcap: float | None, mask: TreeMask, inputs: Inputs) -> jax.Array:
    return _forward(kernel, softcap, mask, inputs)[0]


def _forward(kernel: Blockwise, softcap: float | None, mask: TreeMask, inputs: Inputs) -> tuple[jax.Array, Any]:
    query, key, value = rounded = tuple(x.astype(kernel.dtype) for x in inputs)

    def visit(running: Any, corner: Any) -> tuple[Any, None]:
        """`running` holds each query's largest score so far and, relative to it, its sums of weights and of values."""
        (i, j), take = corner, kernel.take
        largest, total, output = (take(x, i) for x in running)
        scores = soft_cap(einsum("bhnqd,bhkd->bhnqk", take(query, i), take(key, j), kernel.dtype), softcap)
        scores = jnp.where(mask.visible(i, j, kernel.block)[:, None, None], scores, _HIDDEN)
        new = jnp.maximum(largest, scores.max(-1, keepdims=True))
        # Every token sees itself, so what was summed while it had seen nothing is in the end scaled by 0.
        scale, weights = jnp.exp(largest - new), jnp.exp(scores - new)
        total = scale * total + weights.sum(-1, keepdims=True)
        output = scale * output + einsum("bhnqk,bhkd->bhnqd", weights, take(value, j), kernel.dtype)
        return tuple(kernel.put(x, i, part) for x, part in zip(running, (new, total, output), strict=True)), None

    zeros = jnp.zeros((*query.shape[:-1], 1), jnp.float32)
    start = zeros + _HIDDEN, zeros, jnp.zeros(query.shape, jnp.float32)
    largest, total, output = jax.lax.scan(visit, start, kernel.corners(query.shape[-2]))[0]
    output /= total
    return output, (mask, rounded, output, largest + jnp.log(total))


def _backward(kernel: Blockwise, softcap: float | None, saved: Any, cotangent: jax.Array) -> tuple[None, Inputs]:
    mask, (query, key, value), output, log_total = saved
    mean = (cotangent * output).sum(-1, keepdims=True)  # Of the weights' cotangents, under the weights.
    product, take = functools.partial(einsum, dtype=kernel.dtype), kernel.take

    def visit(grads: Inputs, corner: Any) -> tuple[Inputs, None]:
        i, j = corner
        q, k, v, d_output = take(query, i), take(key, j), take(value, j), take(cotangent, i)
        scores, through_cap = jax.vjp(lambda x: soft_cap(x, softcap), product("bhnqd,bhkd->bhnqk", q, k))
        visible = mask.visible(i, j, kernel.block)[:, None, None]
        weights = jnp.exp(jnp.where(visible, scores, _HIDDEN) - take(log_total, i))
        (d_scores,) = through_cap(weights * (product("bhnqd,bhkd->bhnqk", d_output, v) - take(mean, i)))
        return (
            kernel.add(grads[0], i, product("bhnqk,bhkd->bhnqd", d_scores, k)),
            kernel.add(grads[1], j, product("bhnqk,bhnqd->bhkd", d_scores, q)),
            kernel.add(grads[2], j, product("bhnqk,bhnqd->bhkd", weights, d_output)),
        ), None

    zeros: Any = tuple(jnp.zeros(x.shape, jnp.float32) for x in (query, key, value))
    return None, jax.lax.scan(visit, zeros, kernel.corners(query.shape[-2]))[0]


_attend.defvjp(_forward, _backward)
