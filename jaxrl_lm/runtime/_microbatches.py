"""Packs a minibatch into microbatches, each of which is built only when it is asked for."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.runtime import _packing
from jaxrl_lm.runtime._episodes import TrajectoryGroup
from jaxrl_lm.runtime._filling import Buckets, fill_microbatches
from jaxrl_lm.runtime._packing import ActionIndex, Batch, Bucket, Row, Shape, starts
from jaxrl_lm.runtime._trees import Outline, locate, outline


class Packed:
    """A minibatch in which each path has its place. Nothing is on a device until a microbatch is taken.

    Attributes:
      buckets: the shape of each microbatch.
      spans: the places at which each starts and stops.
      is_partial: for each, whether it holds a part of some group and not all of it.
      split_groups: how many groups lie in several microbatches.
      rows: how many rows are not empty.
      tokens: each shared one counts once, even if several rows repeat it.
      actions: likewise.
      visible: the sum, over those tokens, of how many each attends to.
    """

    def __init__(
        self, outlines: Sequence[Outline], parts: Sequence[tuple[Bucket, list[Row]]], shape: Shape, mesh: Mesh
    ) -> None:
        self._shape, self._mesh = shape, mesh
        self._rows = [rows for _, rows in parts]
        self._table = _packing.table_shape([row for rows in self._rows for row in rows])
        self.buckets = [bucket for bucket, _ in parts]
        self.spans = list(itertools.pairwise(itertools.accumulate((x.tokens for x in self.buckets), initial=0)))
        if self.spans[-1][1] > np.iinfo(np.int32).max:
            raise UserError("A minibatch has more than 2**31 tokens. Raise minibatches, or lower batch_size.")
        members = [{piece.group for row in rows for piece in row} for rows in self._rows]
        homes = collections.Counter(b for groups in members for b in groups)
        self.is_partial = [any(homes[b] > 1 for b in groups) for groups in members]
        self.split_groups = sum(count > 1 for count in homes.values())
        self.rows = sum(map(len, self._rows))
        self.tokens = sum(x.size for x in outlines)
        self.actions = sum(x.actions for x in outlines)
        self.visible = sum(x.visible for x in outlines)

    @property
    def microbatches(self) -> Sequence[Batch]:
        """At least one. Each is built when it is taken, so a loop holds few at a time."""
        return _Built(self._build, range(len(self.buckets)))

    def chosen(self, flags: Sequence[bool]) -> Sequence[Batch]:
        """Those of the microbatches whose flag is true."""
        return _Built(self._build, np.flatnonzero(flags).tolist())

    @functools.cached_property
    def index(self) -> ActionIndex:
        """On the mesh. This host locates only the episodes that its own devices look up."""
        index, (count, size, length) = _packing.blank_index(self._mesh, self._shape), self._shape
        is_own = _packing.own_rows(self._mesh, len(index.places))
        index.places[is_own] = -1
        places = index.places[: count * size].reshape(count, size, length)
        ahead = index.ahead[: count * size].reshape(count, size)
        own_groups = set((np.flatnonzero(is_own) // max(size, 1)).tolist())
        steps = np.zeros((count, size), int)  # Of each episode, up to the last action that was located.
        for bucket, (first, _), rows in zip(self.buckets, self.spans, self._rows, strict=True):
            for r, row in enumerate(rows):
                for start, piece in starts(row):
                    offset = first + r * bucket.length + start
                    for path, nodes, last in locate(piece) if piece.group in own_groups else ():
                        episode = piece.group, path.episode
                        places[episode][path.steps.start : path.steps.stop] = offset + nodes
                        if path.steps.stop > steps[episode]:
                            steps[episode], ahead[episode] = path.steps.stop, offset + last
        return _packing.place_index(index, self._mesh)

    def _build(self, i: int) -> Batch:
        first, _ = self.spans[i]
        return _packing.build_batch(self._mesh, self._rows[i], self.buckets[i], self.index, first, self._table)


class _Built(Sequence[Batch]):
    def __init__(self, build: Callable[[int], Batch], numbers: Sequence[int]) -> None:
        self._build, self._numbers = build, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, i: Any) -> Any:
        return _Built(self._build, self._numbers[i]) if isinstance(i, slice) else self._build(self._numbers[i])

    def __iter__(self) -> Any:
        return map(self._build, self._numbers)


def pack(groups: Sequence[TrajectoryGroup], shape: Shape, buckets: Bucket | Buckets, mesh: Mesh) -> Packed:
    """Packs groups into as many microbatches as they need. `shape` is the `[B, G, T]` of the readouts."""
    outlines = list(map(outline, groups))
    microbatches = fill_microbatches(outlines, Buckets(buckets) if isinstance(buckets, Bucket) else buckets)
    return Packed(outlines, [(x.bucket, x.rows(outlines)) for x in microbatches], shape, mesh)
