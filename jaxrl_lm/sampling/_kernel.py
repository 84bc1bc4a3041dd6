"""Attention of one token in each row over its pages, as a Pallas kernel for GPUs.

It reads each page where it lies in the pool, and only those that the row has filled and can see. A row's pages are cut
into parts by its own length alone, so its bits do not depend on the other rows.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_lm.models import soft_cap
from jaxrl_lm.runtime import power_of_two
from jaxrl_lm.sampling._pool import Pages, PageTable, positions_at
from jaxrl_lm.sampling._softmax import LOWEST, Sums

_LEAST_SIDE = 16  # Of the operands of Triton's products.
_PROGRAMS, _MOST_PARTS = 1024, 16  # With few rows and heads, several programs share a row, to keep all cores busy.


@dataclasses.dataclass(frozen=True)
class PagedKernel:
    interpret: bool = False  # Pallas's argument, by which the kernel runs on a CPU.

    @staticmethod
    def takes(head_dim: int) -> bool:
        return head_dim == power_of_two(head_dim, _LEAST_SIDE) and head_dim <= 256

    def __call__(
        self, query: jax.Array, pages: Pages, table: PageTable, oldest: jax.Array, softcap: float | None
    ) -> Sums:
        """The query is `[B, kv_heads, 1, 1, heads_per_kv, head_dim]`, and sees the `[B]` positions from `oldest` on."""
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import triton

        rows, heads, _, _, group, width = query.shape
        page, padded = pages.keys.shape[1], power_of_two(group, _LEAST_SIDE)
        parts = min(max(_PROGRAMS // (rows * heads), 1), _MOST_PARTS)

        def program(query_ref: Any, keys: Any, values: Any, starts: Any, numbers: Any, *outputs: Any) -> None:
            row, head, part = (pl.program_id(axis) for axis in range(3))
            context, length, oldest, first, end = (numbers[row, i] for i in range(5))
            own = query_ref[...]

            def add_page(entry: jax.Array, sums: Sums) -> Sums:
                index = starts[row, entry] + head
                places = entry * page + jax.lax.broadcasted_iota(jnp.int32, (1, page), 1)
                positions = positions_at(places, context, length, page)
                visible = (positions >= oldest) & (positions < length)
                scores = soft_cap(_dot(own, keys[index].view(own.dtype), 1), softcap)
                peak = jnp.maximum(sums.peak, jnp.where(visible, scores, LOWEST).max(1, keepdims=True))
                weights = jnp.where(visible, jnp.exp(scores - peak), 0)
                rescale = jnp.exp(sums.peak - peak)
                output = _dot(weights.astype(own.dtype), values[index].view(own.dtype), 0)
                return Sums(peak, rescale * sums.weight + weights.sum(1, keepdims=True), rescale * sums.output + output)

            share = jax.lax.div(end - first + parts - 1, jnp.int32(parts))
            start = first + part * share
            empty = Sums(*(jnp.full(x.shape, y, jnp.float32) for x, y in zip(outputs, (LOWEST, 0, 0), strict=True)))
            sums = jax.lax.fori_loop(start, jnp.minimum(start + share, end), add_page, empty)
            for output, x in zip(outputs, sums, strict=True):
                output[...] = x

        end = table.places(page) // page
        first = jnp.clip(oldest // page, 0, end)  # A token's place is never before its position.
        numbers = jnp.stack([table.contexts, table.lengths, oldest, first, end], 1).astype(jnp.int32)
        queries = jnp.pad(query[:, :, 0, 0].astype(jnp.bfloat16), ((0, 0), (0, 0), (0, padded - group), (0, 0)))
        widths = 1, 1, width
        found = pl.pallas_call(
            program,
            [jax.ShapeDtypeStruct((rows, heads, parts, padded, x), jnp.float32) for x in widths],
            grid=(rows, heads, parts),
            in_specs=[pl.BlockSpec((None, None, padded, width), lambda r, h, _: (r, h, 0, 0)), *[pl.BlockSpec()] * 4],
            out_specs=[pl.BlockSpec((None, None, None, padded, x), lambda r, h, p: (r, h, p, 0, 0)) for x in widths],
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
            interpret=self.interpret,
            name="paged_attention",
        )(queries, pages.keys, pages.values, pages.starts, numbers)
        peaks, weights, outputs = (x[:, :, :, None, None, :group] for x in found)
        peak = peaks.max(2)
        rescale = jnp.exp(peaks - peak[:, :, None])
        return Sums(peak, (rescale * weights).sum(2), (rescale * outputs).sum(2))


def _dot(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
    """Sums over the last axis of `a` and this axis of `b`."""
    return jax.lax.dot_general(a, b, (((1,), (axis,)), ((), ())), preferred_element_type=jnp.float32)
