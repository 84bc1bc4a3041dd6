"""The sequences that are being decoded, and the pages that they hold. All of it is in arrays with a row for each slot.

Slots are numbered shard by shard, and arrays of their numbers are sorted.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.runtime import round_up
from jaxrl_lm.sampling._layout import EngineLayout
from jaxrl_lm.sampling._pages import PageAllocator, ranks
from jaxrl_lm.sampling._pool import NO_PAGE, PageTable
from jaxrl_lm.sampling._programs import PrefillInputs
from jaxrl_lm.sampling._sizes import Sizes


class _Holdings:
    """What the slots hold of one pool: the entries of their tables from `first` to `end`."""

    def __init__(self, shards: int, rows: int, entries: int, capacity: int) -> None:
        self.allocator, self._rows = PageAllocator(shards, capacity), rows
        self.table = np.zeros((shards * rows, entries), np.int32)
        self.first, self.end = np.zeros((2, shards * rows), np.int32)

    def share(self, slots: np.ndarray, names: Sequence[bytes], first: int) -> None:
        """Starts the tables of some slots of one shard with a context's pages, from the entry `first` on."""
        pages = self.allocator.share(int(slots[0]) // self._rows, names[first:], len(slots))
        self.table[slots, first : len(names)] = pages
        self.first[slots], self.end[slots] = first, len(names)

    def grow(self, slots: np.ndarray) -> np.ndarray:
        """Gives each slot one more page. All other slots have `NO_PAGE` in the result."""
        pages = np.full(len(self.table), NO_PAGE, np.int32)
        self.table[slots, self.end[slots]] = pages[slots] = self.allocator.take(slots // self._rows)
        self.end[slots] += 1
        return pages

    def keep_last(self, slots: np.ndarray, count: int) -> None:
        """Releases all but the last `count` pages of these slots."""
        if not len(slots):
            return
        first = self.first[slots]
        dropped = np.maximum(self.end[slots] - count - first, 0)
        owners = slots.repeat(dropped)
        entries = np.arange(len(owners)) + (first + dropped - dropped.cumsum()).repeat(dropped)
        self.allocator.release(owners // self._rows, self.table[owners, entries])
        self.first[slots] += dropped


class Slots:
    """`window` is how many pages a sequence keeps in the pool of the layers with a window."""

    def __init__(self, layout: EngineLayout, shards: int, sizes: Sizes, entries: int, window: int) -> None:
        self.shards, self.rows, self._sizes, self._window = shards, layout.slots // shards, sizes, window
        capacities = [layout.pages, layout.window_pages] if layout.window_pages else [layout.pages]
        self._pools = [_Holdings(shards, self.rows, round_up(entries, sizes.block), x) for x in capacities]
        self.contexts, self.drawn = np.zeros((2, layout.slots), np.int32)  # A free slot has no context.
        self._unfilled: list[tuple[int, int]] = []  # The slots and entries of the pages that await their prefill,
        self._unfilled_tokens: list[np.ndarray] = []  # and their tokens.

    @property
    def used(self) -> np.ndarray:
        return np.flatnonzero(self.contexts)

    @property
    def touched(self) -> list[int]:
        """How much of each pool has ever been handed out."""
        return [x.allocator.touched for x in self._pools]

    @property
    def available(self) -> np.ndarray:
        """How many more pages each shard could give from every pool."""
        return np.min([x.allocator.available for x in self._pools], 0)

    def by_shard(self, slots: np.ndarray) -> np.ndarray:
        """How many of these slots each shard has."""
        return np.bincount(slots // self.rows, minlength=self.shards)

    def holders(self, names: Sequence[bytes]) -> list[int]:
        """The shards that have the longest start of a context."""
        allocator = self._pools[0].allocator
        return list(next(filter(None, map(allocator.holders, reversed(names))), ()))

    def start(self, shard: int, context: np.ndarray, names: Sequence[bytes], count: int, spare: int) -> np.ndarray:
        """Puts a context in `count` free slots of a shard, if that leaves `spare` pages. Gives the slots, if any."""
        missing, firsts = self._to_prefill(shard, names)
        for pool, first in zip(self._pools, firsts, strict=False):
            if pool.allocator.cost(shard, names[first:]) + spare > pool.allocator.available[shard]:
                return np.zeros(0, int)
        own = self.contexts[shard * self.rows : (shard + 1) * self.rows]
        slots = shard * self.rows + np.flatnonzero(own == 0)[:count]
        for pool, first in zip(self._pools, firsts, strict=False):
            pool.share(slots, names, first)
        self.contexts[slots], self.drawn[slots] = len(context), 0
        if missing:
            tokens = np.zeros(len(names) * self._sizes.page, np.int32)
            tokens[: len(context)] = context
            self._unfilled_tokens.append(tokens.reshape(len(names), -1)[missing])
            self._unfilled.extend((int(slots[0]), entry) for entry in missing)
        return slots

    def prefills(self) -> Iterator[PrefillInputs]:
        """The calls that fill the new contexts' pages. On each shard, a page comes after those that it follows."""
        if not self._unfilled:
            return
        (slots, entries), tokens = np.array(self._unfilled).T, np.concatenate(self._unfilled_tokens)
        self._unfilled, self._unfilled_tokens = [], []
        order = np.argsort(slots // self.rows, kind="stable")
        slots, entries, tokens = slots[order], entries[order], tokens[order]
        calls, rows = np.divmod(ranks(slots // self.rows), self._sizes.prefill)
        rows += slots // self.rows * self._sizes.prefill
        for call in range(calls.max() + 1):
            own = calls == call
            yield self.prefill_inputs(rows[own], slots[own], entries[own], tokens[own])

    def prefill_inputs(self, rows: Any, slots: Any, entries: Any, tokens: Any) -> PrefillInputs:
        """A call in which these rows fill these entries of the slots' tables, and the other rows are empty."""

        def spread(x: np.ndarray, empty: int = 0) -> np.ndarray:
            whole = np.full((self.shards * self._sizes.prefill, *x.shape[1:]), empty, np.int32)
            whole[rows] = x
            return whole

        lengths = spread(np.minimum(self.contexts[slots], (entries + 1) * self._sizes.page))
        tables = _both([spread(x.table[slots]) for x in self._pools])
        pages = _both([spread(x.table[slots, entries], NO_PAGE) for x in self._pools])
        return PrefillInputs(PageTable(tables[0], lengths, lengths, tables[1]), spread(tokens), pages)

    def grow(self, slots: np.ndarray) -> tuple[np.ndarray, Any]:
        """Gives each of these slots a page for its next tokens. The result has a number for every slot in each pool."""
        return _both([x.grow(slots) for x in self._pools])

    def table(self, slots: np.ndarray) -> PageTable:
        """The table of these slots, in any order."""
        pages, window_pages = _both([x.table[slots] for x in self._pools])
        return PageTable(pages, self.contexts[slots], self.contexts[slots] + self.drawn[slots], window_pages)

    def move_windows(self) -> None:
        """Releases the pages that layers with a window will not see again."""
        for pool in self._pools[1:]:
            pool.keep_last(self.used, self._window)

    def free(self, slots: np.ndarray) -> None:
        for pool in self._pools:
            pool.keep_last(slots, 0)
        self.contexts[slots] = self.drawn[slots] = 0

    def _to_prefill(self, shard: int, names: Sequence[bytes]) -> tuple[list[int], tuple[int, int]]:
        """The entries of a context that a shard must prefill, and the first that it needs from each pool.

        A page is filled for all layers at once, and that needs the window before it.
        """
        wide, narrow = self._pools[0].allocator, self._pools[-1].allocator
        cached = next((i for i, name in enumerate(names) if shard not in wide.holders(name)), len(names))
        first, missing = cached - self._window, []
        for entry in reversed(range(len(names))):
            name = names[entry]
            if shard not in wide.holders(name) or (entry >= first and shard not in narrow.holders(name)):
                missing.append(entry)
                first = min(first, entry - self._window)
        return missing[::-1], (0, max(first, 0))


def _both(each: Sequence[np.ndarray]) -> tuple[np.ndarray, Any]:
    """An array for each pool, with None for a pool of windows that does not exist."""
    return each[0], each[1] if len(each) > 1 else None
