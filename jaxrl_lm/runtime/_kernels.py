"""The tree mask, and fused attention under it in Pallas: Triton on GPUs, Mosaic on TPUs (Dao, 2023, FlashAttention-2).

Attention and its gradient are three sweeps, whose arithmetic both kernels share. In a sweep, each instance of the
kernel holds one block of one head, and sums over the blocks of the other side that `Visits` lists. Queries are held for
the output and for their own gradient, and keys for the gradients of keys and values. No two instances write to one
place, so the same inputs always give the same bits.

Pallas is imported on first use. That is slow, and a JAX that lacks one of its back ends can still take the plain path.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_lm.runtime._mesh import power_of_two

LARGEST_HEAD = 256
MASKED = -1e30  # The score of a key that a query cannot see.
_LOG2_E = math.log2(math.e)  # Scores are in base 2, for which the devices have an instruction.

# The arrays of the queries or the keys, by name. Each is `[rows, heads, tokens, width]`, where heads may be shared.
# A number for each token is `[rows, heads, tokens, 1]` on the side that is held, and `[rows, heads, 1, tokens]` on the
# side that is visited. A step gets a block of the last two axes of each, and the tokens' places in the row as `index`.
Side = dict[str, jax.Array]
Sums = tuple[jax.Array, ...]


class TreeMask(NamedTuple):
    """Token i sees token j when `j <= i < end[j]` and `depths[i] - depths[j] < window`."""

    end: Any  # [rows, tokens]
    depths: Any  # [rows, tokens]
    window: Any = None

    def visible(self, first_query: Any = 0, first_key: Any = 0, size: int | None = None) -> jax.Array:
        """The mask `[rows, queries, keys]` for `size` tokens from each of two places on; by default for all."""
        size = size or self.end.shape[1]

        def part(x: jax.Array, first: Any) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, first, size, 1)

        queries, keys = first_query + jnp.arange(size)[:, None], first_key + jnp.arange(size)
        ancestors = (keys <= queries) & (queries < part(self.end, first_key)[:, None])
        if self.window is None:
            return ancestors
        distance = part(self.depths, first_query)[:, :, None] - part(self.depths, first_key)[:, None]
        return ancestors & (distance < self.window)

    def blocks(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Whether any pair is visible, and whether all are, in each block of so many queries and keys.

        Both are `[rows, query blocks, key blocks]`. The descendants of a key are one range of tokens, so each key is
        compared with the ends of each block of queries, and never with every query.
        """
        rows, length = self.end.shape
        key, end = jnp.arange(length), self.end[:, None]
        start = jnp.arange(0, length, queries)[:, None]
        stop = start + queries
        seen_by_any, seen_by_all = (key < stop) & (start < end), (key <= start) & (stop <= end)
        if self.window is not None:
            depths, too_deep = self.depths.reshape(rows, -1, queries), (self.depths + self.window)[:, None]
            least_so_far = jax.lax.cummin(depths, 2)
            at_last_descendant = jnp.take_along_axis(least_so_far.reshape(rows, length), self.end - 1, 1)
            least = jnp.where(stop <= end, least_so_far[:, :, -1:], at_last_descendant[:, None])
            seen_by_any &= (start <= key) | (least < too_deep)
            seen_by_all &= depths.max(2, keepdims=True) < too_deep
        shape = rows, length // queries, length // keys, keys
        return seen_by_any.reshape(shape).any(3), seen_by_all.reshape(shape).all(3)


class Visits(NamedTuple):
    """For each block on one side of attention, the blocks on the other side with which it has a visible pair."""

    order: Any  # [rows, blocks, other blocks]. Those that need no mask come first. Past `count` the last is repeated.
    unmasked: Any  # [rows, blocks], how many need no mask.
    count: Any  # [rows, blocks], at least 1, as every token sees itself.

    @classmethod
    def of(cls, any_visible: jax.Array, all_visible: jax.Array) -> "Visits":
        """Sorts each line of blocks by counting: those without a mask, those with one, and the empty ones."""
        rows, blocks, others = jnp.indices(any_visible.shape, jnp.int32, sparse=True)
        kinds = jnp.stack([all_visible, any_visible & ~all_visible, ~any_visible], 2)
        listed = jnp.cumsum(jax.lax.collapse(kinds, 2), 2, jnp.int32).reshape(kinds.shape)
        places = jnp.where(kinds, listed, 0).max(2) - 1
        order = jnp.zeros_like(places).at[rows, blocks, places].set(others, unique_indices=True)
        unmasked, count = listed[:, :, 0, -1], listed[:, :, 1, -1]
        return cls(jnp.take_along_axis(order, jnp.minimum(others, count[:, :, None] - 1), 2), unmasked, count)


class Sweep(NamedTuple):
    """One pass of a kernel over blocks: its sums, how a block adds to them, and what is made of them at the end."""

    name: str
    start: tuple[tuple[int, float], ...]  # The width and the first value of each float32 sum.
    step: Callable[[Sums, Side, Side, bool], Sums]  # From the sums, the held block, the visited one, and `is_masked`.
    finish: Callable[[Sums], Sums] = lambda sums: sums


class BlockMask(NamedTuple):
    """A `TreeMask` as the kernels read it."""

    of_queries: Visits
    of_keys: Visits
    queries: Side  # These two are `[rows, 1, tokens]`.
    keys: Side


@dataclasses.dataclass(frozen=True)
class Fused(abc.ABC):
    """Fused attention with its gradient. A subclass runs the sweeps on its platform."""

    block: int  # The tokens that an instance holds,
    visited_block: int  # and those that it visits in a step, which divide them.
    dtype: Any
    interpret: Any = False  # Pallas's argument, by which the kernel runs on a CPU.

    platform: ClassVar[str]

    @abc.abstractmethod
    def run(self, sweep: Sweep, heads: int, visits: Visits, held: Side, visited: Side) -> Sums:
        """The finished sums of every token of the held side, each `[rows, heads, tokens, width]`."""

    def prepare(self, mask: TreeMask) -> BlockMask:
        of_queries = Visits.of(*mask.blocks(self.block, self.visited_block))
        of_keys = Visits.of(*(x.swapaxes(1, 2) for x in mask.blocks(self.visited_block, self.block)))
        queries, keys = {}, {"end": mask.end}
        if mask.window is not None:
            queries["depth"], keys["too_deep"] = mask.depths, mask.depths + mask.window
        return BlockMask(of_queries, of_keys, *jax.tree.map(lambda x: x[:, None].astype(jnp.int32), (queries, keys)))

    def __call__(
        self, softcap: float | None, mask: BlockMask, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> jax.Array:
        rows, length, *_, width = query.shape

        def by_head(x: jax.Array) -> jax.Array:
            x = x.astype(jnp.float32).reshape(rows, length, -1, width).swapaxes(1, 2)
            return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, power_of_two(width, 64) - width)])

        output = _attend(self, softcap, mask, by_head(query), by_head(key), by_head(value))
        return output[..., :width].swapaxes(1, 2).reshape(query.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernel: Fused, softcap: float | None, mask: BlockMask, *inputs: jax.Array) -> jax.Array:
    return _forward(kernel, softcap, mask, *inputs)[0]


def _forward(kernel: Fused, softcap: float | None, mask: BlockMask, *inputs: jax.Array) -> tuple[jax.Array, Any]:
    query, key, value = (x.astype(kernel.dtype) for x in inputs)
    _, heads, _, width = query.shape
    start = (1, MASKED), (1, 0.0), (width, 0.0)
    sweep = Sweep("tree_attention", start, functools.partial(_output_step, softcap), _normalize)
    queries, keys = {"query": query} | _held(mask.queries), {"key": key, "value": value} | _visited(mask.keys)
    output, log_total = kernel.run(sweep, heads, mask.of_queries, queries, keys)
    return output, (mask, query, key, value, output, log_total[..., 0])


def _backward(kernel: Fused, softcap: float | None, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    mask, query, key, value, output, log_total = saved
    rows, heads, length, width = query.shape
    cotangent = cotangent.astype(kernel.dtype)
    mean = (cotangent.astype(jnp.float32) * output).sum(-1)  # Of the weights' cotangents, under the weights.
    queries, keys = {"query": query, "cotangent": cotangent}, {"key": key, "value": value}
    numbers = mask.queries | {"log_total": log_total, "mean": mean}

    sweep = Sweep("tree_attention_dq", ((width, 0.0),), functools.partial(_query_step, softcap))
    (d_query,) = kernel.run(sweep, heads, mask.of_queries, queries | _held(numbers), keys | _visited(mask.keys))
    sweep = Sweep("tree_attention_dkv", ((width, 0.0),) * 2, functools.partial(_key_step, softcap))
    by_head = kernel.run(sweep, heads, mask.of_keys, keys | _held(mask.keys), queries | _visited(numbers))
    return None, d_query, *(x.reshape(rows, key.shape[1], -1, length, width).sum(2) for x in by_head)


_attend.defvjp(_forward, _backward)


def _held(numbers: Side) -> Side:
    return {name: x[:, :, :, None] for name, x in numbers.items()}


def _visited(numbers: Side) -> Side:
    return {name: x[:, :, None, :] for name, x in numbers.items()}


def _output_step(softcap: float | None, sums: Sums, queries: Side, keys: Side, is_masked: bool) -> Sums:
    """Adds a block to each query's largest score so far and, relative to it, its sums of weights and values."""
    largest, total, output = sums
    scores, _ = _scores(queries["query"], keys["key"], softcap)
    if is_masked:
        scores = jnp.where(_visible(queries, keys), scores, MASKED)
    new = jnp.maximum(largest, scores.max(1, keepdims=True))
    # Every token sees itself, so what was summed while it had seen nothing is in the end scaled by 0.
    scale, weights = jnp.exp2(largest - new), jnp.exp2(scores - new)
    return new, scale * total + weights.sum(1, keepdims=True), scale * output + _product(weights, keys["value"])


def _normalize(sums: Sums) -> Sums:
    largest, total, output = sums
    return output / total, largest + jnp.log(total) * _LOG2_E


def _query_step(softcap: float | None, sums: Sums, queries: Side, keys: Side, is_masked: bool) -> Sums:
    scores, slope = _scores(queries["query"], keys["key"], softcap)
    weights = _weights(scores, queries, keys, is_masked)
    d_weights = _product(queries["cotangent"], keys["value"], transposed=True)
    return (sums[0] + _product(weights * (d_weights - queries["mean"]) * slope, keys["key"]),)


def _key_step(softcap: float | None, sums: Sums, keys: Side, queries: Side, is_masked: bool) -> Sums:
    """Adds a block to the gradients of keys and values. Scores are `[keys, queries]`, to spare a transpose."""
    scores, slope = _scores(keys["key"], queries["query"], softcap)
    weights = _weights(scores, queries, keys, is_masked)
    d_value = sums[1] + _product(weights, queries["cotangent"])
    d_weights = _product(keys["value"], queries["cotangent"], transposed=True)
    return sums[0] + _product(weights * (d_weights - queries["mean"]) * slope, queries["query"]), d_value


def _scores(held: jax.Array, visited: jax.Array, softcap: float | None) -> tuple[jax.Array, jax.Array | float]:
    """A block of scores in base 2, and the slope of the soft cap at each."""
    scores = _product(held, visited, transposed=True)
    if softcap is None:
        return scores * _LOG2_E, 1.0
    share = jnp.tanh(scores * (1 / softcap))
    return share * (softcap * _LOG2_E), 1 - share * share


def _weights(scores: jax.Array, queries: Side, keys: Side, is_masked: bool) -> jax.Array:
    if is_masked:
        scores = jnp.where(_visible(queries, keys), scores, MASKED)
    return jnp.exp2(scores - queries["log_total"])


def _visible(queries: Side, keys: Side) -> jax.Array:
    ancestors = (keys["index"] <= queries["index"]) & (queries["index"] < keys["end"])
    return ancestors & (queries["depth"] < keys["too_deep"]) if "depth" in queries else ancestors


def _product(a: jax.Array, b: jax.Array, transposed: bool = False) -> jax.Array:
    """`a @ b` or `a @ b.T`, with operands in the dtype of `b` and a float32 result."""
    precision = jax.lax.Precision.HIGHEST if b.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    axes = ((1,), (1 if transposed else 0,)), ((), ())
    return jax.lax.dot_general(a.astype(b.dtype), b, axes, precision, preferred_element_type=jnp.float32)


class Triton(Fused):
    """The GPU kernel. An instance keeps its sums in registers, and loops over the blocks that it visits."""

    platform = "gpu"

    def run(self, sweep: Sweep, heads: int, visits: Visits, held: Side, visited: Side) -> Sums:
        from jax.experimental import pallas as pl

        rows, blocks, others = visits.order.shape

        def instance(table: Visits, held_refs: Any, visited_refs: Any, outputs: Any) -> None:
            own = {name: x[...] for name, x in held_refs.items()} | _index(pl.program_id(0), self.block, 0)

            def visit(is_masked: bool, n: jax.Array, sums: Sums) -> Sums:
                block = table.order[n]
                tokens = pl.ds(block * self.visited_block, self.visited_block)
                other = {name: x[:, tokens] if x.shape[0] == 1 else x[tokens, :] for name, x in visited_refs.items()}
                return sweep.step(sums, own, other | _index(block, self.visited_block, 1), is_masked)

            unmasked, count = table.unmasked[...], table.count[...]
            sums = jax.lax.fori_loop(jnp.int32(0), unmasked, functools.partial(visit, False), _start(sweep, self.block))
            sums = jax.lax.fori_loop(unmasked, count, functools.partial(visit, True), sums)
            for output, x in zip(outputs, sweep.finish(sums), strict=True):
                output[...] = x

        def own_block(x: Any) -> Any:
            group = heads // x.shape[1]
            return pl.BlockSpec((None, None, self.block, x.shape[3]), lambda i, h, r: (r, _divide(h, group), i, 0))

        def whole_row(x: Any) -> Any:
            group = heads // x.shape[1]
            return pl.BlockSpec((None, None, *x.shape[2:]), lambda i, h, r: (r, _divide(h, group), 0, 0))

        number = pl.BlockSpec((None, None), lambda i, h, r: (r, i))
        table = Visits(pl.BlockSpec((None, None, others), lambda i, h, r: (r, i, 0)), number, number)
        outputs = _outputs(sweep, rows, heads, blocks * self.block)
        sums: Sums = pl.pallas_call(
            lambda table, held, visited, *outputs: instance(table, held, visited, outputs),
            outputs,
            grid=(blocks, heads, rows),
            in_specs=[table, jax.tree.map(own_block, held), jax.tree.map(whole_row, visited)],
            out_specs=jax.tree.map(own_block, outputs),
            compiler_params=None if self.interpret else self._options(),
            interpret=self.interpret,
            name=sweep.name,
        )(visits, held, visited)
        return sums

    def _options(self) -> Any:
        from jax.experimental.pallas import triton

        return triton.CompilerParams(num_warps=8, num_stages=3)


class Mosaic(Fused):
    """The TPU kernel. An instance is a line of the grid, with its sums in scratch memory.

    The last two axes of every block are multiples of 128 or whole, as Mosaic requires. `Visits` says which block to
    fetch next. Past its last visit, an instance names the same block again, which is then not fetched.
    """

    platform = "tpu"

    def run(self, sweep: Sweep, heads: int, visits: Visits, held: Side, visited: Side) -> Sums:
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu

        rows, blocks, others = visits.order.shape
        outputs = _outputs(sweep, rows, heads, blocks * self.block)

        def instance(order: Any, unmasked: Any, count: Any, held_refs: Any, visited_refs: Any, *refs: Any) -> None:
            results, scratch = refs[: len(outputs)], refs[len(outputs) :]
            i, n = pl.program_id(2), pl.program_id(3)
            line = pl.program_id(0) * blocks + i

            def write(targets: Any, sums: Sums) -> None:
                for target, x in zip(targets, sums, strict=True):
                    target[...] = x

            def visit(is_masked: bool) -> None:
                own, other, sums = jax.tree.map(lambda x: x[...], (held_refs, visited_refs, scratch))
                own |= _index(i, self.block, 0)
                other |= _index(order[line * others + n], self.visited_block, 1)
                write(scratch, sweep.step(sums, own, other, is_masked))

            pl.when(n == 0)(lambda: write(scratch, _start(sweep, self.block)))
            pl.when(n < unmasked[line])(lambda: visit(False))
            pl.when((unmasked[line] <= n) & (n < count[line]))(lambda: visit(True))
            pl.when(n == count[line] - 1)(lambda: write(results, sweep.finish(tuple(x[...] for x in scratch))))

        def own_block(x: Any) -> Any:
            group = heads // x.shape[1]
            return pl.BlockSpec((None, None, self.block, x.shape[3]), lambda r, h, i, *_: (r, _divide(h, group), i, 0))

        def visited_block(x: Any) -> Any:
            is_across = x.shape[2] == 1

            def place(r: Any, h: Any, i: Any, n: Any, order: Any, *_: Any) -> tuple[Any, ...]:
                head, block = _divide(h, heads // x.shape[1]), order[(r * blocks + i) * others + n]
                return (r, head, 0, block) if is_across else (r, head, block, 0)

            shape = (1, self.visited_block) if is_across else (self.visited_block, x.shape[3])
            return pl.BlockSpec((None, None, *shape), place)

        grid = tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(visits),
            grid=(rows, heads, blocks, visits.count.max()),
            in_specs=[jax.tree.map(own_block, held), jax.tree.map(visited_block, visited)],
            out_specs=jax.tree.map(own_block, outputs),
            scratch_shapes=[tpu.VMEM((self.block, width), jnp.float32) for width, _ in sweep.start],
        )
        semantics: Any = "parallel", "parallel", "parallel", "arbitrary"
        tables = [x.ravel() for x in visits]  # Scalar memory would pad an array of several axes.
        sums: Sums = pl.pallas_call(
            instance,
            outputs,
            grid_spec=grid,
            compiler_params=tpu.CompilerParams(dimension_semantics=semantics),
            interpret=self.interpret,
            name=sweep.name,
        )(*tables, held, visited)
        return sums


def _start(sweep: Sweep, tokens: int) -> Sums:
    return tuple(jnp.full((tokens, width), first, jnp.float32) for width, first in sweep.start)


def _outputs(sweep: Sweep, rows: int, heads: int, length: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    finished = jax.eval_shape(lambda: sweep.finish(_start(sweep, length)))
    return tuple(jax.ShapeDtypeStruct((rows, heads, *x.shape), x.dtype) for x in finished)


def _index(block: jax.Array, size: int, axis: int) -> Side:
    """The places in the row of a block's tokens, down a column or across a line."""
    shape = (size, 1) if axis == 0 else (1, size)
    return {"index": block * size + jax.lax.broadcasted_iota(jnp.int32, shape, axis)}


def _divide(index: jax.Array, size: int) -> jax.Array:
    return jax.lax.div(index, jnp.int32(size))  # `//` would add instructions for negative numbers.
