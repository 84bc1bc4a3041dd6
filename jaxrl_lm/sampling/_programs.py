"""The engine's compiled programs, and what they keep on the devices.

Their shapes depend on the layout and `max_length`, and on no request.
"""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.hosts import fetch, place
from jaxrl_lm.models import Decoder, Params, unembedding
from jaxrl_lm.runtime import Model, compiler_options, on_cpu, row_shards, sharding, with_shardings
from jaxrl_lm.sampling._cache import CachedModel
from jaxrl_lm.sampling._critics import Guidance
from jaxrl_lm.sampling._decoding import Decoding
from jaxrl_lm.sampling._draw import DrawSettings
from jaxrl_lm.sampling._layout import EngineLayout
from jaxrl_lm.sampling._pool import NO_PAGE, PageTable, Pool, empty_pool, lay_out, pool_shardings, write_pages
from jaxrl_lm.sampling._sizes import page_bytes, pages_for
from jaxrl_lm.sampling._weights import Weights, for_sampling

# A CPU's memory is shared with all else. There a pool starts with so many tokens for each slot, but at most so many
# bytes, and grows when it is full.
_FIRST_POOL_TOKENS, _FIRST_POOL_BYTES, _POOL_GROWTH = 512, 2**29, 4
# One CPU decodes rows in chunks of so many and leaves out empty ones, if the model is large enough for that to pay.
_CHUNK, _LEAST_BYTES_FOR_CHUNKS = 16, 2**25
_same_bits: dict[Hashable, bool] = {}  # Whether a program for two chunks gives a row the bits that one for one does.


class Call(NamedTuple):
    """A program with abstract arguments."""

    jitted: Any
    arguments: tuple[Any, ...]


class EngineCalls(NamedTuple):
    """What an engine would run. The lists have an entry for each model, the policy first."""

    gather: list[Call]
    prefill: list[Call]
    decode: Call
    resident: Any  # The abstract arrays that stay on the devices while the engine lives.


class PrefillInputs(NamedTuple):
    """Each row fills one page."""

    table: PageTable
    tokens: Any  # [rows, page]
    pages: tuple[Any, Any]  # [rows] in each pool


class TickInputs(NamedTuple):
    """Each row is a slot."""

    table: PageTable
    settings: DrawSettings  # On the host, `allowed` is None if no row restricts its tokens.
    keys: Any  # [slots, 2] of the requests
    indices: Any  # Of each sample in its request.
    drawn: Any  # How many tokens each sample has.
    given: Any  # [slots, steps] tokens to take in place of those drawn, or -1
    limits: Any  # How many more it may draw.
    pages: tuple[Any, Any]  # Where this tick's tokens go in each pool.
    prompts: Any  # [slots, max_length] for a guide, and otherwise [slots, 0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def gather_weights(decoder: Decoder, mesh: Mesh, source: Mesh, params: Params) -> Weights:
    """Has None in place of each array that needs no change, since a jitted function would return a copy."""
    given = {id(x) for x in jax.tree.leaves(params)}
    weights = Weights.of(decoder, mesh, params, source)

    def changed(x: jax.Array, layout: Any) -> Any:
        return None if id(x) in given else jax.lax.with_sharding_constraint(x, layout)

    return jax.tree.map(changed, weights, weights.shardings())


def gather_call(decoder: Decoder, mesh: Mesh, source: Mesh, params: Params) -> Call:
    """`gather_weights`. Between two meshes it must be told the layout of its results, or XLA returns them whole."""
    leaves, structure = jax.tree.flatten(params)
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    jitted = gather_weights if source == mesh else _gather_across(decoder, mesh, source, structure, shapes)
    return Call(jitted, (decoder, mesh, source, params))


@functools.cache
def _gather_across(decoder: Decoder, mesh: Mesh, source: Mesh, structure: Any, shapes: tuple[Any, ...]) -> Any:
    weights = jax.eval_shape(functools.partial(Weights.of, decoder, mesh, source=source), structure.unflatten(shapes))
    return jax.jit(inspect.unwrap(gather_weights), static_argnums=(0, 1, 2), out_shardings=weights.shardings())


new_pool = jax.jit(empty_pool, static_argnums=(0, 1, 2, 3))


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def grow_pool(mesh: Mesh, pool: Pool, pages: int, window_pages: int) -> Pool:
    def pad(x: Any, size: int) -> Any:
        return None if x is None else jnp.pad(x, [(0, 0), (0, size - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])

    return lay_out(mesh, Pool(*map(pad, pool, (pages, pages, pages, window_pages, window_pages))))


@functools.partial(jax.jit, donate_argnums=1)
def prefill(weights: Weights, pool: Pool, inputs: PrefillInputs) -> Pool:
    return CachedModel(weights, pool, inputs.table).prefill(inputs.tokens, inputs.pages)


def decode(
    steps: int,
    stop_ids: tuple[int, ...],
    guidance: Guidance,
    weights: list[Weights],
    pools: list[Pool],
    inputs: TickInputs,
) -> tuple[list[Pool], tuple[jax.Array, ...]]:
    """Draws up to `steps` tokens in each slot. Gives the pools, and the tokens, log-probabilities and lengths."""
    models = tuple(CachedModel(own, pool, inputs.table) for own, pool in zip(weights, pools, strict=True))
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(inputs.keys, impl="threefry2x32"), inputs.indices)
    before = {"drawn": inputs.drawn[:, None], "given": inputs.given[:, None]}
    decoding = Decoding(models, inputs.prompts, keys, inputs.settings, steps, stop_ids, guidance, **before)
    walk = decoding.sample(decoding.start(1, inputs.limits), keys[:, None], steps)
    if guidance.guide is None:  # Guided samples end in one tick, and need no pages.
        decoder, mesh = weights[0].decoder, weights[0].mesh
        pools = [write_pages(decoder, mesh, pools[0], inputs.pages, walk.tails[0], walk.hidden[0][:, 0])]
    return pools, (walk.tokens[:, 0], walk.logp[:, 0], walk.lengths[:, 0])


@functools.cache
def jitted_decode(mesh: Mesh) -> Any:
    # Between the matrix products a token takes thousands of small operations, which threads only slow down.
    one_thread = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    options = (compiler_options(mesh) or {}) | one_thread if on_cpu(mesh) else None
    return jax.jit(decode, static_argnums=(0, 1, 2), donate_argnums=4, compiler_options=options)


class Executor:
    """Holds each model's weights and pool, and runs the programs on them. No other class touches the devices."""

    def __init__(
        self, models: Sequence[Model], layout: EngineLayout, steps: int, stop_ids: tuple[int, ...], guidance: Guidance
    ) -> None:
        self._models, self._layout = models, layout
        self._decoders = [for_sampling(x, layout.tensor)[0] for x in models]
        self._mesh = for_sampling(models[0], layout.tensor)[1]
        self._decode = jitted_decode(self._mesh)
        self._static = steps, stop_ids, guidance
        is_large = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(models[0].params)) >= _LEAST_BYTES_FOR_CHUNKS
        self._has_chunks = is_large and on_cpu(self._mesh) and self._mesh.size == 1 and guidance.guide is None
        self._weights: list[Weights] = []
        self._pools: list[Pool] = []
        self._pool_sizes = 0, 0
        self._allow_all: dict[int, jax.Array] = {}  # By rows. It is too large to send in each tick.

    def make_room(self, pages: int, window_pages: int = 0) -> None:
        """Makes or grows the pools to hold at least so many pages. The first call also gathers the weights."""
        if not self._weights:
            calls = (gather_call(*x) for x in self._gather_arguments())
            gathered = (call.jitted(*call.arguments) for call in calls)
            self._weights = [_filled_in(own, x.params) for own, x in zip(gathered, self._models, strict=True)]
        if self._pools and pages <= self._pool_sizes[0] and window_pages <= self._pool_sizes[1]:
            return
        self._pool_sizes = sizes = self._sizes_to_hold(max(pages, window_pages))
        if self._pools:
            self._pools = [grow_pool(self._mesh, pool, *sizes) for pool in self._pools]
        else:
            self._pools = [new_pool(decoder, self._mesh, *sizes) for decoder in self._decoders]

    def drop_pools(self, layout: EngineLayout) -> None:
        """Frees the pools. The next ones will have the sizes of this layout."""
        self._layout, self._pools = layout, []

    def prefill(self, inputs: PrefillInputs) -> None:
        inputs = place(inputs, self._by_row(inputs))
        self._pools = [prefill(own, pool, inputs) for own, pool in zip(self._weights, self._pools, strict=True)]

    def decode(self, inputs: TickInputs) -> Any:
        """Runs a tick, and gives the tokens, their log-probabilities and their counts on the host.

        Empty rows come last on their shard. On one CPU some of them may be left out of the result.
        """
        if not self._has_chunks or len(inputs.limits) <= _CHUNK:
            return self._run(inputs)
        used, first, parts = np.count_nonzero(inputs.limits), 0, []
        while first < used:
            count = 2 * _CHUNK if used - first > _CHUNK and self._may_pair_chunks(inputs) else _CHUNK
            parts.append(self._run(_rows(inputs, first, count)))
            first += count
        return [np.concatenate(x) for x in zip(*parts, strict=True)]

    def calls(self, for_prefill: PrefillInputs, for_tick: TickInputs) -> EngineCalls:
        """The programs for inputs of these shapes, once the pools are as large as they get."""
        mesh, weights, pools = self._mesh, [], []
        for arguments in self._gather_arguments():
            decoder, _, source, params = arguments
            own = jax.eval_shape(functools.partial(Weights.of, decoder, mesh, source=source), params)
            own = with_shardings(own, own.shardings())
            own = jax.tree.map(lambda x, new: None if new is None else x, own, gather_weights.eval_shape(*arguments))
            weights.append(_filled_in(own, params))
            pool = new_pool.eval_shape(decoder, mesh, self._layout.pages, self._layout.window_pages)
            pools.append(with_shardings(pool, pool_shardings(mesh, pool)))
        for_tick = _allowing(for_tick, self._all_tokens(len(for_tick.limits)))
        for_prefill, for_tick = (with_shardings(x, self._by_row(x)) for x in (for_prefill, for_tick))
        return EngineCalls(
            gather=[gather_call(*x) for x in self._gather_arguments()],
            prefill=[Call(prefill, (own, pool, for_prefill)) for own, pool in zip(weights, pools, strict=True)],
            decode=Call(self._decode, (*self._static, weights, pools, for_tick)),
            resident=(weights, pools),
        )

    def _run(self, inputs: TickInputs) -> Any:
        inputs = place(inputs, self._by_row(inputs))
        if inputs.settings.allowed is None:
            rows = len(inputs.limits)
            if rows not in self._allow_all:
                self._allow_all[rows] = place(self._all_tokens(rows), _row_sharding(self._mesh, rows))
            inputs = _allowing(inputs, self._allow_all[rows])
        self._pools, drawn = self._decode(*self._static, self._weights, self._pools, inputs)
        return fetch(drawn)

    def _all_tokens(self, rows: int) -> np.ndarray:
        allowed = DrawSettings.of(self._decoders[0].config.vocab_size).allowed
        return np.broadcast_to(allowed, (rows, len(allowed)))

    def _may_pair_chunks(self, inputs: TickInputs) -> bool:
        """Two chunks in one call are faster, but a compiler does not promise that they give the same bits.

        So both programs first draw a few tokens for copies of the longest row. They write no page.
        """
        shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves((self._weights, self._pools, inputs.table)))
        key = self._decoders[0], self._static, shapes
        if key not in _same_bits:
            rows = np.arange(2 * _CHUNK, dtype=np.int32)
            top_p = np.where(rows % 2, np.float32(0.999), np.float32(1))
            trial = jax.tree.map(lambda x: x[:1].repeat(len(rows), 0), inputs)._replace(
                settings=DrawSettings(np.full(len(rows), 1.5, np.float32), np.zeros_like(rows), top_p, None),
                indices=rows,
                given=np.full((len(rows), inputs.given.shape[1]), -1, np.int32),
                limits=np.full_like(rows, 3),
                pages=jax.tree.map(lambda _: np.full_like(rows, NO_PAGE), inputs.pages),
            )
            both, second = self._run(trial), self._run(_rows(trial, _CHUNK, _CHUNK))
            _same_bits[key] = all(np.array_equal(a[_CHUNK:], b) for a, b in zip(both, second, strict=True))
        return _same_bits[key]

    def _gather_arguments(self) -> list[tuple[Decoder, Mesh, Mesh, Params]]:
        return [(own, self._mesh, x.mesh, x.params) for own, x in zip(self._decoders, self._models, strict=True)]

    def _sizes_to_hold(self, used: int) -> tuple[int, int]:
        layout, mesh = self._layout, self._mesh
        pages = layout.pages
        if on_cpu(mesh):
            for_slots = layout.slots // row_shards(mesh) * pages_for(mesh, _FIRST_POOL_TOKENS)
            pages = max(min(for_slots, _FIRST_POOL_BYTES // page_bytes(self._decoders[0], mesh)), 1)
            while pages < used:
                pages *= _POOL_GROWTH
        return min(pages, layout.pages), min(pages, layout.window_pages)

    def _by_row(self, inputs: Any) -> Any:
        return jax.tree.map(lambda x: _row_sharding(self._mesh, len(x)), inputs)


@functools.cache
def _row_sharding(mesh: Mesh, rows: int) -> Any:
    return sharding(mesh, (rows,), ("rows",))


def _allowing(inputs: TickInputs, allowed: Any) -> TickInputs:
    return inputs._replace(settings=inputs.settings._replace(allowed=allowed))


def _rows(inputs: TickInputs, first: int, count: int) -> TickInputs:
    """So many rows. In place of those past the end, the last is repeated: it writes the same page again."""
    return jax.tree.map(lambda x: x.take(np.arange(first, first + count), 0, mode="clip"), inputs)


def _filled_in(weights: Weights, params: Params) -> Weights:
    """With the parameters that `gather_weights` left out."""
    given = dict(jax.tree.leaves_with_path(params))
    own = jax.tree.map_with_path(
        lambda path, x: given[path] if x is None else x, weights.params, is_leaf=lambda x: x is None
    )
    matrix = unembedding(params) if weights.matrix is None else weights.matrix
    return Weights(weights.decoder, weights.mesh, own, matrix)
