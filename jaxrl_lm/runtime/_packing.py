"""The arrays of a microbatch: rows of prefix trees, and the index that leads from episodes into them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import place
from jaxrl_lm.runtime._mesh import power_of_two, replicated, round_up, row_shards, sharding, with_shardings
from jaxrl_lm.runtime._trees import Piece, TokenSet, lay_out, used_sets

Row = list[Piece]
Shape = tuple[int, int, int]  # B, G and T
# How many sets of allowed tokens a row has room for, and the bytes of each. None if no action has a set.
TableShape = tuple[int, int] | None


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The shape of a microbatch. Each of a run's programs is compiled once for each shape that it meets."""

    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


@flax.struct.dataclass
class ActionIndex:
    """Where the actions of `[B, G, T]` lie. All microbatches of a minibatch hold the same one.

    A place counts tokens through the rows of all those microbatches. N is B * G, padded to a multiple of the shards.
    """

    places: Any  # [N, T] of each episode's actions, and -1 after them
    ahead: Any  # [N] of the end of each episode's `next_state`, or else of its last action
    shape: Shape = flax.struct.field(pytree_node=False)

    def between(self, mesh: Mesh, start: Any, stop: Any) -> jax.Array:
        """`[B, G, T]`, true on the actions from one place up to another."""
        return self.by_group(mesh, (start <= self.places) & (self.places < stop))

    def by_group(self, mesh: Mesh, x: jax.Array) -> jax.Array:
        """From `[N, T, ...]` to `[B, G, T, ...]`, whole on every device.

        It is gathered first. Reshaping shards takes collectives among a few devices, on which CPU devices can deadlock.
        """
        whole = jax.lax.with_sharding_constraint(x, replicated(mesh))
        return whole[: math.prod(self.shape[:2])].reshape(self.shape + x.shape[2:])


@flax.struct.dataclass
class Batch:
    """Groups of episodes, packed as prefix trees into R rows of L tokens. Only `mask` is public."""

    tokens: Any  # [R, L]
    positions: Any  # [R, L] a token's depth in its tree
    end: Any  # [R, L] token i sees token j exactly when j <= i < end[j]
    states: Any  # [R, L] for each distinct action of a row, from the left, the token before it
    actions: Any  # [R, L] and its id
    slots: Any  # [R, L] for each token that is an action, where in `actions` it is
    num_actions: Any  # [R]
    # [R + 1] the place at which each row starts, and the last one stops. With `bucket`, it shows whether the arrays are
    # still as they were packed.
    offsets: Any
    index: ActionIndex
    bucket: Bucket = flax.struct.field(pytree_node=False)
    # Both are None unless some action was chosen from a set of allowed tokens.
    allowed: Any = None  # [R, S, bytes] each row's sets, with a bit for each token id
    sets: Any = None  # [R, L] for each of `actions`, the index of its set, or -1
    mask: Any = None  # [B, G, T] true on actions. Only `Model.pack` sets it.


def microbatch_mask(mesh: Mesh, batch: Batch) -> jax.Array:
    """`[B, G, T]`, true on the actions that are in these rows."""
    return batch.index.between(mesh, batch.offsets[0], batch.offsets[-1])


def by_episode(mesh: Mesh, batch: Batch, by_token: jax.Array, *, ahead: bool = False) -> jax.Array:
    """From `[R, L, ...]` to `[B, G, T, ...]`, with 0 for the actions of other microbatches.

    Each device looks up a share of the episodes. With `ahead`, an episode's last action takes `ActionIndex.ahead`.
    """
    index, size = batch.index, batch.bucket.tokens
    places = index.places
    if ahead:
        is_last = jnp.arange(places.shape[1]) == (places >= 0).sum(1, keepdims=True) - 1
        places = jnp.where(is_last, index.ahead[:, None], places)
    own = places - batch.offsets[0]
    found = jax.lax.collapse(by_token, 0, 2).at[jnp.where(own < 0, size, own)].get(mode="fill", fill_value=0)
    return index.by_group(mesh, found)


def check_is_whole(batch: Batch) -> Any:
    """Refuses a batch that was sliced, joined or reordered: its episodes would look up their actions in wrong places.

    Returns whether its rows are in order, which under `jit` is not known yet.
    """
    rows, length = batch.bucket.rows, batch.bucket.length
    has_shapes = np.shape(batch.tokens) == (rows, length) and np.shape(batch.offsets) == (rows + 1,)
    has_shapes &= batch.mask is None or np.shape(batch.mask) == batch.index.shape
    in_order = has_shapes and (batch.offsets[1:] - batch.offsets[:-1] == length).all()
    if not isinstance(in_order, jax.core.Tracer) and not in_order:
        raise UserError(
            "A Batch cannot be sliced, joined or reordered, as its rows are not its prompts. Call pack for each "
            "minibatch, or index the readouts of the whole batch."
        )
    return in_order


def own_rows(mesh: Mesh, count: int) -> np.ndarray:
    """For each of `count` rows that are split over the mesh, whether a device of this host holds it."""
    is_own = np.zeros(count, bool)
    for index in sharding(mesh, (count,), ("rows",)).addressable_devices_indices_map((count,)).values():
        is_own[index] = True
    return is_own


def starts(row: Row) -> Iterator[tuple[int, Piece]]:
    """Each piece with the column at which it starts."""
    start = 0
    for piece in row:
        yield start, piece
        start += piece.size


def build_batch(
    mesh: Mesh, rows: Sequence[Row], bucket: Bucket, index: ActionIndex, first: int = 0, table: TableShape = None
) -> Batch:
    """Puts rows on the mesh, from the place `first` on. This host lays out only those of its own devices."""
    batch = _blank_batch(bucket, first, table)
    for r in np.flatnonzero(own_rows(mesh, bucket.rows)).tolist():
        _write_row(batch, r, rows[r] if r < len(rows) else [])
    return dataclasses.replace(place(batch, _layouts(batch, mesh)), index=index)


def blank_index(mesh: Mesh, shape: Shape) -> ActionIndex:
    """On the host. Its `places` are not initialised, so they cost nothing until they are written."""
    count = round_up(shape[0] * shape[1], row_shards(mesh))
    return ActionIndex(np.empty((count, shape[2]), np.int32), np.zeros(count, np.int32), shape)


def place_index(index: ActionIndex, mesh: Mesh) -> ActionIndex:
    return place(index, _layouts(index, mesh))


def abstract_batch(shape: Shape, bucket: Bucket, mesh: Mesh) -> Batch:
    """The shapes and shardings of a microbatch that `pack` makes of episodes without sets of allowed tokens."""
    blank = dataclasses.replace(_blank_batch(bucket, 0, None), index=blank_index(mesh, shape))
    return with_shardings(blank, _layouts(blank, mesh))


def table_shape(rows: Sequence[Row]) -> TableShape:
    """The shape that holds the sets of each of these rows. Powers of two keep the number of programs small."""
    sets = [{piece.allowed[i] for piece in row for i in used_sets(piece)} for row in rows]
    if not any(sets):
        return None
    highest = max(max(ids, default=0) for ids in set().union(*sets))
    return power_of_two(max(map(len, sets)), 4), power_of_two(highest // 8 + 1, 128)


def _blank_batch(bucket: Bucket, first: int, table: TableShape) -> Batch:
    """On the host, and without its index. A row is not initialised until `_write_row` writes it."""
    shape = bucket.rows, bucket.length
    names = ("tokens", "positions", "end", "states", "actions", "slots", *(["sets"] if table else []))
    arrays: dict[str, Any] = {name: np.empty(shape, np.int32) for name in names} | {"index": None}
    if table:
        arrays["allowed"] = np.empty((bucket.rows, *table), np.uint8)
    offsets = first + bucket.length * np.arange(bucket.rows + 1, dtype=np.int32)
    return Batch(**arrays, num_actions=np.zeros(bucket.rows, np.int32), offsets=offsets, bucket=bucket)


def _write_row(batch: Batch, r: int, row: Row) -> None:
    for array in (batch.tokens, batch.positions, batch.states, batch.actions, batch.slots):
        array[r] = 0
    batch.end[r] = np.arange(1, batch.bucket.length + 1)  # Padding sees itself alone.
    if batch.sets is not None:
        batch.sets[r], batch.allowed[r] = -1, 0
    numbers: dict[TokenSet, int] = {}
    for start, piece in starts(row):
        tree = lay_out(piece)
        span = slice(start, start + len(tree.tokens))
        batch.tokens[r, span], batch.positions[r, span], batch.end[r, span] = tree.tokens, tree.depths, start + tree.end
        taken = slice(batch.num_actions[r], batch.num_actions[r] + len(tree.actions))
        batch.states[r, taken], batch.actions[r, taken] = start + tree.parents[tree.actions], tree.tokens[tree.actions]
        batch.slots[r, start + tree.actions], batch.num_actions[r] = np.arange(taken.start, taken.stop), taken.stop
        for i in used_sets(piece):
            batch.sets[r, taken][tree.sets[tree.actions] == i] = numbers.setdefault(piece.allowed[i], len(numbers))
    for ids, number in numbers.items():
        bits = np.zeros(8 * batch.allowed.shape[2], bool)
        bits[list(ids)] = True
        batch.allowed[r, number] = np.packbits(bits)


def _layouts(tree: Batch | ActionIndex, mesh: Mesh) -> Any:
    layouts = jax.tree.map(lambda x: sharding(mesh, x.shape, ("rows",)), tree)
    return layouts.replace(offsets=replicated(mesh)) if isinstance(tree, Batch) else layouts
