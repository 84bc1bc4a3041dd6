"""The pool of pages on the devices, and the table that lists each row's pages.

Rows are split among the row shards, and each shard has its own pages. Layers with a window may have a pool of their
own, in which a row holds only its last pages.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.models import Decoder, DecoderConfig
from jaxrl_lm.runtime import on_cpu, row_shards, sharding
from jaxrl_lm.sampling._sizes import page_shape

NO_PAGE = 2**30  # What is written to it is dropped.
NEVER = 2**30  # The position of an empty place in a page, which no query reaches.
KV = tuple[jax.Array, jax.Array]  # Keys and values. In a tail, each is `[B, N, layers, heads, tokens, head_dim]`.
KV_AXES = ("rows", None, None, "heads")


class Pool(NamedTuple):
    """Keys and values are `[shards, pages, layers, heads, tokens, head_dim]`."""

    keys: Any
    values: Any
    hidden: Any  # [shards, pages, width] after each page's last token
    window_keys: Any = None  # With these, the others leave out the layers that have a window.
    window_values: Any = None

    def narrow_layers(self, config: DecoderConfig) -> tuple[int, ...]:
        """The layers that are in `window_keys`."""
        return () if self.window_keys is None else config.local_layers


class PageTable(NamedTuple):
    """A row's pages hold its context and then, from a new page on, its sample. A place is an index into them all."""

    pages: Any  # [rows, entries], in whole blocks of entries
    contexts: Any  # [rows] the number of tokens in the context
    lengths: Any  # [rows] and with those of the sample
    window_pages: Any = None  # Like `pages`. Entries that the window has left behind may name any page.

    def places(self, page: int) -> Any:
        """How many places each row has used, with the gap after its context."""
        return self.lengths + -self.contexts % page

    def last(self, page: int) -> jax.Array:
        """`[rows, 1]`, the index of each row's last entry."""
        return jnp.maximum(self.places(page) // page - 1, 0)[:, None]


class Pages(NamedTuple):
    """One layer's pages. The pool is seen as a list of the pages of single heads, so that no index transposes it."""

    keys: Any  # [pages * layers * heads, tokens, head_dim]
    values: Any
    starts: Any  # [B, entries] where each page's first head is in that list


def positions_at(places: jax.Array, context: jax.Array, length: jax.Array, page: int) -> jax.Array:
    """The positions of the tokens at these places of a row."""
    after_gap = places - -context % page
    in_sample = (after_gap >= context) & (after_gap < length)
    return jnp.where(places < context, places, jnp.where(in_sample, after_gap, NEVER))


def stored_dtype(decoder: Decoder, mesh: Mesh) -> Any:
    """A CPU holds bfloat16 as its bits, since it converts a whole array to float32 to write a part of it."""
    return jnp.uint16 if decoder.dtype == jnp.bfloat16 and on_cpu(mesh) else decoder.dtype


def empty_pool(decoder: Decoder, mesh: Mesh, pages: int, window_pages: int = 0) -> Pool:
    """A pool with so many pages on each row shard."""
    shards, (layers, *shape), dtype = row_shards(mesh), page_shape(decoder, mesh), stored_dtype(decoder, mesh)
    narrow = len(decoder.config.local_layers) if window_pages else 0
    keys = jnp.zeros((shards, pages, layers - narrow, *shape), dtype)
    window_keys = jnp.zeros((shards, window_pages, narrow, *shape), dtype) if narrow else None
    hidden = jnp.zeros((shards, pages, decoder.config.width), jnp.float32)
    return lay_out(mesh, Pool(keys, keys, hidden, window_keys, window_keys))


def pool_shardings(mesh: Mesh, pool: Pool) -> Pool:
    return jax.tree.map(lambda x: sharding(mesh, x.shape, KV_AXES), pool)


def lay_out(mesh: Mesh, pool: Pool) -> Pool:
    return jax.lax.with_sharding_constraint(pool, pool_shardings(mesh, pool))


def write_pages(
    decoder: Decoder, mesh: Mesh, pool: Pool, pages: tuple[jax.Array, Any], new: KV, hidden: jax.Array
) -> Pool:
    """Writes one page for each row. `pages` has `[rows]` numbers for both pools, and `new` is a tail with N = 1."""

    def write(old: jax.Array, pages: jax.Array, new: jax.Array) -> jax.Array:
        by_shard = _by_shard(pages, len(old)), _by_shard(new, len(old))
        return jax.vmap(lambda old, pages, new: old.at[pages].set(new, mode="drop"))(old, *by_shard)

    narrow = np.array(pool.narrow_layers(decoder.config), np.int32)
    wide = np.setdiff1d(np.arange(decoder.config.num_layers), narrow)
    keys, values = (x[:, 0] for x in new)
    if len(narrow):
        pool = pool._replace(
            window_keys=write(pool.window_keys, pages[1], keys[:, narrow]),
            window_values=write(pool.window_values, pages[1], values[:, narrow]),
        )
        keys, values = keys[:, wide], values[:, wide]
    if len(wide):
        pool = pool._replace(keys=write(pool.keys, pages[0], keys), values=write(pool.values, pages[0], values))
    return lay_out(mesh, pool._replace(hidden=write(pool.hidden, pages[0], hidden)))


def writers(pool: Pool, table: PageTable, pages: jax.Array) -> jax.Array:
    """For each entry of the table, the row of its shard that is filling the page, or -1. Row r fills `pages[r]`."""
    shards, size = pool.hidden.shape[:2]

    def by_page(pages: jax.Array) -> jax.Array:
        return jnp.full(size, -1).at[pages].set(jnp.arange(len(pages)), mode="drop")

    return take(jax.vmap(by_page)(_by_shard(pages, shards)), table.pages)


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Looks `[rows, n]` indices up in each row's shard of `[shards, size, ...]`."""
    taken = jax.vmap(lambda x, index: x.at[index].get(mode="clip"))(x, _by_shard(index, len(x)))
    return jax.lax.collapse(taken, 0, 2)


def _by_shard(x: jax.Array, shards: int) -> jax.Array:
    return x.reshape(shards, len(x) // shards, *x.shape[1:])
