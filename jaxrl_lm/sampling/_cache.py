"""A model with a paged KV cache.

The pool is only read while tokens are decoded: their keys and values go to a small dense tail.
"""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxrl_lm.models import Decoder, Params
from jaxrl_lm.runtime import GATHERED, constrain, round_up, row_shards, sharding
from jaxrl_lm.sampling._attention import CachedAttention, Rows
from jaxrl_lm.sampling._kernel_trial import paged_kernel_for
from jaxrl_lm.sampling._pool import KV, KV_AXES, PageTable, Pool, empty_pool, take, write_pages, writers
from jaxrl_lm.sampling._sizes import page_shape, pages_for, sizes_for
from jaxrl_lm.sampling._weights import Weights


@flax.struct.dataclass
class CachedModel:
    """A model that has read a context for each of B rows. A row's N continuations share it."""

    weights: Weights
    pool: Pool
    table: PageTable

    def last_hidden(self) -> jax.Array:
        """`[B, 1, width]` after each context."""
        last = self.table.last(sizes_for(self.weights.mesh).page)
        return take(self.pool.hidden, jnp.take_along_axis(self.table.pages, last, 1))

    def empty_tail(self, count: int, length: int) -> KV:
        """Room for `count` continuations of `length` tokens."""
        layers, heads, _, head_dim = page_shape(self.weights.decoder, self.weights.mesh)
        zeros = jnp.zeros((len(self.table.pages), count, layers, heads, length, head_dim), self.pool.keys.dtype)
        zeros = constrain(self.weights.mesh, zeros, KV_AXES)
        return zeros, zeros

    def feed(self, tail: KV, tokens: jax.Array, place: jax.Array) -> tuple[jax.Array, KV]:
        """Puts `[B, N]` tokens at `[B, N]` places of the tail. Gives their hidden states and the new tail."""
        hidden, new = self._decode(tail, tokens[:, :, None], place)
        write = jax.vmap(jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)))
        keys, values = (
            constrain(self.weights.mesh, write(old, x, place), KV_AXES) for old, x in zip(tail, new, strict=True)
        )
        return hidden, (keys, values)

    def peek(self, tail: KV, tokens: jax.Array, place: jax.Array) -> jax.Array:
        """The hidden states `[B, N * K, width]` after each of `[B, N, K]` alternatives, which share the whole cache."""
        return self._decode(tail, tokens, place)[0]

    def prefill(self, tokens: jax.Array, pages: tuple[jax.Array, Any]) -> Pool:
        """The pool with `[B, page]` tokens in `[B]` pages of both pools, each the last in its row of the table.

        A row may follow pages that other rows are filling, so a long context needs no more calls than many short ones.
        """
        table, size = self.table, tokens.shape[1]
        first = table.last(size) * size
        positions = first + jnp.arange(size)
        rows = Rows(table, positions[:, None], writer=writers(self.pool, table, pages[0]))
        hidden, new = self._run(tokens[:, None], rows, None)
        last = jnp.take_along_axis(hidden, jnp.maximum(table.lengths[:, None] - first - 1, 0)[:, :, None], 1)
        return write_pages(self.weights.decoder, self.weights.mesh, self.pool, pages, new, last[:, 0])

    def _decode(self, tail: KV, tokens: jax.Array, place: jax.Array) -> tuple[jax.Array, KV]:
        """Each of `[B, N, K]` tokens sees its context, the tail before `place`, and itself."""
        positions = jnp.broadcast_to((self.table.lengths[:, None] + place)[:, :, None], tokens.shape)
        return self._run(tokens, Rows(self.table, positions, place), tail)

    def _run(self, tokens: jax.Array, rows: Rows, tail: KV | None) -> tuple[jax.Array, KV]:
        """The hidden states `[B, N * C, width]` of `[B, N, C]` tokens, and their keys and values as a tail."""
        decoder, mesh, pool = self.weights.decoder, self.weights.mesh, self.pool._replace(hidden=None)
        kernel = paged_kernel_for(mesh, decoder) if tokens.shape[1:] == (1, 1) else None
        narrow = pool.narrow_layers(decoder.config)

        def attend(
            query: jax.Array, key: jax.Array, value: jax.Array, layer: Any, *, window: Any, softcap: float | None
        ) -> tuple[jax.Array, KV]:
            query, key, value = (x.reshape(*tokens.shape, *x.shape[2:]) for x in (query, key, value))
            key, value = (x.swapaxes(2, 3).astype(decoder.dtype).view(pool.keys.dtype) for x in (key, value))
            attention = _on_each_device(CachedAttention(sizes_for(mesh), softcap, kernel, narrow), mesh, query)
            window = None if window is None else jnp.asarray(window)
            return attention(query, (key, value), pool, tail, rows, layer, window), (key, value)

        # Each layer gets its number, and indexes the cache with it. Scanning over the cache would copy it.
        layers = np.arange(decoder.config.num_layers, dtype=np.int32)
        flat = tokens.reshape(len(tokens), -1), rows.positions.reshape(len(tokens), -1)
        layout = functools.partial(constrain, mesh, rules=GATHERED)
        hidden, kept = decoder.run(self.weights.params, *flat, attend, layers, layout)
        if decoder.unroll:
            return hidden, jax.tree.map(lambda *each: jnp.stack(each, 2), *kept)
        return hidden, jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), kept)


def _on_each_device(attention: CachedAttention, mesh: Mesh, query: jax.Array) -> Any:
    """Each device attends with its own rows and heads to its own pages."""
    if mesh.size == 1:
        return attention
    heads, rows = (sharding(mesh, query.shape, axes).spec for axes in (KV_AXES, ("rows",)))
    new = sharding(mesh, query.swapaxes(2, 3).shape, ("rows", None, "heads")).spec
    specs = heads, new, heads, heads, rows, PartitionSpec(), PartitionSpec()
    return jax.shard_map(attention, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def prefill_prompts(
    decoder: Decoder, mesh: Mesh, params: Params, prompts: jax.Array, lengths: jax.Array
) -> CachedModel:
    """Prefills right-padded `[B, P]` prompts into a pool of their own. B is a multiple of the row shards."""
    # The barrier keeps XLA from moving this work into a loop.
    weights = jax.lax.optimization_barrier(Weights.of(decoder, mesh, params))
    sizes, count = sizes_for(mesh), pages_for(mesh, prompts.shape[1])
    per_shard = len(prompts) // row_shards(mesh)
    entries = jnp.arange(round_up(count, sizes.block))
    pages = (jnp.arange(len(prompts)) % per_shard)[:, None] * count + jnp.minimum(entries, count - 1)

    # Each page is a row of the prefill, which ends in it. A page past the end of its prompt is an empty row.
    starts = jnp.arange(count) * sizes.page
    so_far = jnp.where(starts < lengths[:, None], jnp.minimum(lengths[:, None], starts + sizes.page), 0).reshape(-1)
    tokens = jnp.pad(prompts, ((0, 0), (0, count * sizes.page - prompts.shape[1]))).reshape(-1, sizes.page)
    pool = empty_pool(decoder, mesh, per_shard * count)
    model = CachedModel(weights, pool, PageTable(pages.repeat(count, 0), so_far, so_far))
    lengths = jnp.clip(lengths, 0, count * sizes.page)
    filled = model.prefill(tokens, (pages[:, :count].reshape(-1), None))
    return CachedModel(weights, filled, PageTable(pages, lengths, lengths))
