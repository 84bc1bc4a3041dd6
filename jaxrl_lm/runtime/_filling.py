"""Decides, from sizes alone, which row of which microbatch takes each path. Every host comes to the same answer."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxrl_lm.runtime._packing import Bucket, Row
from jaxrl_lm.runtime._trees import Outline, Piece

_TRIES = 4  # How many microbatches a group is offered to, so that the time stays linear.
_SPLITTING_SAVES = 0.1  # Groups are split among microbatches by choice only if that saves this share of the tokens.
_STEMS = 4  # A row that is this many times as long as a group's stem loses little by repeating it.
_LOST_SHARE = 16  # Two paths may go to different rows if they share less than one part in this many, past the stem.


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The few shapes that the microbatches of a run can have.

    Attributes:
      usual: that of a microbatch that is well filled, and has no very long path.
      shards: every number of rows is a multiple of this.
      lengths: of the longer rows, rising. Past the last they double.
      whole_up_to: the longest row that is taken only so that a tree stays whole.
      smaller: for a microbatch that is half empty or more. Each has about half the tokens of the one before.
      least_saving: the share of a minibatch's tokens that a step to a smaller shape must save, as it is compiled too.
    """

    usual: Bucket
    shards: int = 1
    lengths: tuple[int, ...] = ()
    whole_up_to: int = 0
    smaller: tuple[Bucket, ...] = ()
    least_saving: float = 0.0

    @property
    def ladder(self) -> list[Bucket]:
        """All of them, from the smallest to the one with the longest rows."""
        return [*reversed(self.smaller), self.usual, *map(self.holding, self.lengths)]

    @property
    def largest(self) -> list[Bucket]:
        """Those that decide how much memory a run needs."""
        return [self.usual, *map(self.holding, self.lengths[-1:])]

    def holding(self, needed: int) -> Bucket:
        """The usual shape or, if its rows are shorter than `needed`, the first with longer and fewer rows."""
        if needed <= self.usual.length:
            return self.usual
        length = next((x for x in self.lengths if x >= needed), max((self.usual.length, *self.lengths)))
        while length < needed:
            length *= 2
        return Bucket(self.shards * max(self.usual.tokens // self.shards // length, 1), length)


class _Branch(NamedTuple):
    """Neighbouring paths of a group that stay in one row."""

    size: int  # Without the stem.
    start: int
    stop: int


class _Load(NamedTuple):
    """Some or all of a group's branches."""

    group: int
    size: int  # As one tree.
    stem: int  # How many tokens all paths of the group share. Each row that takes a branch repeats them.
    branches: list[_Branch]  # The largest first.

    def part(self, branches: list[_Branch]) -> "_Load":
        return _Load(self.group, self.stem + sum(x.size for x in branches), self.stem, branches)


class Microbatch:
    """The rows of a microbatch, while they are filled."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.room = bucket, bucket.tokens
        self.loads: list[_Load] = []
        self._rooms = [(bucket.length, row) for row in range(bucket.rows)]  # In order.
        self._placed: list[tuple[int, _Load]] = []  # Each with its row.

    def take(self, load: _Load, in_part: bool = False) -> _Load | None:
        """Takes all of a load, or nothing, or `in_part` what fits. Gives what is left."""
        branch = load.branches[-1 if in_part else 0]
        if self._rooms[-1][0] < min(load.size, load.stem + branch.size):
            return load
        rooms = self._rooms.copy()
        left: list[_Branch] = []
        if (at := bisect.bisect_left(rooms, (load.size,))) < len(rooms):
            room, row = rooms.pop(at)
            opened, parts = [(room - load.size, row)], {row: load}
        else:
            opened, by_row, left = _spread(load, rooms)
            if not by_row or (left and not in_part):
                return load
            parts = {row: load.part(branches) for row, branches in by_row.items()}
        for entry in opened:
            bisect.insort(rooms, entry)
        self._rooms = rooms
        self._placed += parts.items()
        self.room -= sum(x.size for x in parts.values())
        if not left:
            self.loads.append(load)
            return None
        self.loads.append(load.part(sorted((x for part in parts.values() for x in part.branches), reverse=True)))
        return load.part(left)

    def rows(self, outlines: Sequence[Outline]) -> list[Row]:
        """Those that are not empty, which come first."""
        rows: dict[int, Row] = {}
        for row, load in self._placed:
            own = outlines[load.group]
            paths = [path for branch in load.branches for path in own.paths[branch.start : branch.stop]]
            rows.setdefault(row, []).append(Piece(load.group, paths, own.allowed, load.size))
        return [rows[row] for row in sorted(rows)]


def _spread(
    load: _Load, rooms: list[tuple[int, int]]
) -> tuple[list[tuple[int, int]], dict[int, list[_Branch]], list[_Branch]]:
    """Puts each branch into the fullest row that has room, and if it can into one that has the stem already.

    Gives the rooms of the rows that it took out of `rooms`, their branches, and the branches that fit nowhere.
    """
    opened: list[tuple[int, int]] = []
    by_row: dict[int, list[_Branch]] = {}
    left = []
    for branch in load.branches:
        source, size = opened, branch.size
        if not opened or opened[-1][0] < size:
            source, size = rooms, load.stem + size
        if (at := bisect.bisect_left(source, (size,))) == len(source):
            left.append(branch)
            continue
        room, row = source.pop(at)
        bisect.insort(opened, (room - size, row))
        by_row.setdefault(row, []).append(branch)
    return opened, by_row, left


def fill_microbatches(outlines: Sequence[Outline], buckets: Buckets) -> list[Microbatch]:
    """At least one microbatch, with all paths of the groups.

    A group stays within one microbatch, unless none can hold it or splitting groups saves much padding. Pairs are
    split only if they must be: their losses compare the two episodes, so that would cost a forward pass.
    """
    loads = [_load(b, own, buckets) for b, own in enumerate(outlines) if own.paths]
    loads.sort(key=lambda x: (-_bucket_for(x, buckets).length, -x.size))
    whole = _shrunk(_best_fit(loads, buckets, may_split=False), buckets)
    enough = (1 - _SPLITTING_SAVES) * padded_tokens(whole)
    are_large = any(len(x.branches) > 2 and x.size > _SPLITTING_SAVES * buckets.usual.tokens for x in loads)
    if len(whole) == 1 or not are_large or sum(x.size for x in loads) > enough:
        return whole
    split = _shrunk(_best_fit(loads, buckets, may_split=True), buckets)
    return split if padded_tokens(split) <= enough else whole


def fill_rows(outlines: Sequence[Outline], length: int) -> list[Row]:
    """The groups' trees, in as few rows of `length` tokens as best fit finds."""
    buckets = Buckets(Bucket(1, length))
    loads = sorted((_load(b, own, buckets) for b, own in enumerate(outlines) if own.paths), key=lambda x: -x.size)
    return [row for microbatch in _best_fit(loads, buckets, may_split=False) for row in microbatch.rows(outlines)]


def padded_tokens(microbatches: Sequence[Microbatch]) -> int:
    return sum(x.bucket.tokens for x in microbatches)


def _load(group: int, outline: Outline, buckets: Buckets) -> _Load:
    """Divides a group into branches where its paths share little besides the stem, or a row could not hold them."""
    paths, shares = outline.paths, outline.shares
    stem = min(shares[1:], default=0)
    room = buckets.holding(max(path.size for path in paths)).length - stem
    branches, start, size = [], 0, paths[0].size - stem
    for i in range(1, len(paths)):
        alone, saved = paths[i].size - stem, shares[i] - stem
        if saved * _LOST_SHARE >= alone and size + alone - saved <= room:
            size += alone - saved
        else:
            branches.append(_Branch(size, start, i))
            start, size = i, alone
    branches.append(_Branch(size, start, len(paths)))
    return _Load(group, outline.size, stem, sorted(branches, reverse=True))


def _bucket_for(load: _Load, buckets: Buckets) -> Bucket:
    """The shape of a microbatch that is opened for a load."""
    wanted = load.size if len(load.branches) <= 2 else min(load.size, _STEMS * load.stem)
    needed = min(load.size, load.stem + load.branches[0].size)
    return buckets.holding(max(needed, min(wanted, buckets.whole_up_to)))


def _best_fit(loads: Sequence[_Load], buckets: Buckets, may_split: bool) -> list[Microbatch]:
    """Offers each load to the fullest microbatches that have room and to the emptiest, and else opens another."""
    microbatches: list[Microbatch] = []
    by_room: list[tuple[int, int]] = []  # The room of each microbatch with its index, in order.

    def offer(load: _Load, entries: Sequence[tuple[int, int]], in_part: bool) -> _Load | None:
        for room, i in entries:
            left = microbatches[i].take(load, in_part)
            if left is not load:
                del by_room[bisect.bisect_left(by_room, (room, i))]
                bisect.insort(by_room, (microbatches[i].room, i))
            if left is None:
                return None
            load = left
        return load

    for load in loads:
        left: _Load | None = load
        while left:
            first = bisect.bisect_left(by_room, (left.size,))
            fullest = by_room[first : first + _TRIES]
            left = offer(left, fullest + by_room[max(first + _TRIES, len(by_room) - 1) :], in_part=False)
            if left and may_split:
                left = offer(left, by_room[-_TRIES:], in_part=True)
            if left:
                microbatches.append(Microbatch(_bucket_for(left, buckets)))
                left = microbatches[-1].take(left, in_part=True)
                bisect.insort(by_room, (microbatches[-1].room, len(microbatches) - 1))
    return microbatches or [Microbatch(buckets.usual)]


def _shrunk(microbatches: Sequence[Microbatch], buckets: Buckets) -> list[Microbatch]:
    """Moves the loads of each microbatch to ever smaller shapes, while they fit and that saves enough."""
    found, total = [], padded_tokens(microbatches)
    for microbatch in microbatches:
        for bucket in buckets.smaller if microbatch.bucket == buckets.usual and microbatch.loads else ():
            saved, smaller = microbatch.bucket.tokens - bucket.tokens, Microbatch(bucket)
            if saved < buckets.least_saving * total or any(smaller.take(x) for x in microbatch.loads):
                break
            microbatch, total = smaller, total - saved
        found.append(microbatch)
    return found
