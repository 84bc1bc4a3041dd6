"""Gives each call of a program a random key from its place in the tree of tasks, never from the order of arrival."""

import asyncio
import collections
import contextlib
import contextvars
import hashlib
import itertools
import struct
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.errors import UserError

Key = tuple[int, int]  # The data of a threefry key.
_AT_ONCE = 64
_fold_each = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


def as_key(key: jax.Array) -> Key:
    first, second = np.asarray(jax.random.key_data(key)).tolist()[-2:]
    return first, second


def row_keys(key: Key, first: int, count: int) -> list[Key]:
    """`jax.random.fold_in` of `count` indices from `first` on."""
    root = jax.random.wrap_key_data(jnp.array(key, np.uint32), impl="threefry2x32")
    keys: list[Key] = []
    for start in range(first, first + count, _AT_ONCE):
        folded = _fold_each(root, np.arange(start, start + _AT_ONCE, dtype=np.uint32))
        keys += map(tuple, np.asarray(jax.random.key_data(folded)).tolist())
    return keys[:count]


def derive(key: Key, *labels: str | int) -> Key:
    """An independent key for each list of labels."""
    return struct.unpack("<II", hashlib.blake2b(repr((key, labels)).encode(), digest_size=8).digest())


class Place:
    """A task's key, and its counts of the calls and tasks that it has made."""

    def __init__(self, key: Key, is_fixed: bool = True) -> None:
        self.key, self.is_fixed = key, is_fixed
        self._counts: collections.Counter[str] = collections.Counter()

    def take(self, kind: str, count: int = 1) -> int:
        """The number of the next call of a kind, from 0."""
        self._counts[kind] += count
        return self._counts[kind] - count

    def next_key(self, kind: str) -> Key:
        """The key of the next call of a kind. The first sample has the task's own, as in `generate`."""
        number = self.take(kind)
        return self.key if (kind, number) == ("sample", 0) else derive(self.key, kind, number)


_PLACE: contextvars.ContextVar[Place] = contextvars.ContextVar("place")


def current_place() -> Place:
    place = _PLACE.get()
    if not place.is_fixed:
        raise UserError(
            "asyncio.as_completed starts coroutines in an order that varies, so their samples would vary too. "
            "Give it tasks from asyncio.create_task, or use asyncio.gather."
        )
    return place


@contextlib.contextmanager
def at_place(key: Key) -> Iterator[None]:
    token = _PLACE.set(Place(key))
    try:
        yield
    finally:
        _PLACE.reset(token)


def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """A task factory that gives each task of a program a place below its parent's.

    Tasks are counted by the name of their function. Those that an HTTP client starts now and then thus shift no others.
    """
    if (parent := _PLACE.get(None)) is not None:
        context = (options.get("context") or contextvars.copy_context()).copy()
        key = parent.next_key(f"task {getattr(coroutine, '__name__', '')}")
        context.run(_PLACE.set, Place(key, parent.is_fixed and not _is_called_by_as_completed()))
        options["context"] = context
    return asyncio.Task(coroutine, loop=loop, **options)


def _is_called_by_as_completed() -> bool:
    """It puts its coroutines into a set, which orders them by their addresses."""
    frames = itertools.islice(traceback.walk_stack(None), 7)
    return any(frame.f_code.co_qualname.startswith(("as_completed", "_AsCompletedIterator")) for frame, _ in frames)
