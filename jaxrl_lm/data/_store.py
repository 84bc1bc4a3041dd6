"""Keeps records in memory while they are few, and in a temporary file once they are many."""

import array
import dataclasses
import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

import numpy as np

from jaxrl_lm.errors import UserError

STREAM_CHARACTERS = 50_000_000
STREAM_ROWS = 100_000

T = TypeVar("T")
_ENCODER = json.JSONEncoder(check_circular=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


class Store:
    """Numbered records. With `stream` they go to disk at once, with None past the limits above, and else never.

    The file has no name, so nothing can edit it, and the system removes it however the process ends.
    """

    def __init__(self, name: str, stream: bool | None) -> None:
        self.numbers = array.array("q")
        self._name, self._stream, self._size = name, stream, 0
        self._held: list[Any] = []
        self._file: IO[bytes] | None = None
        self._offsets, self._digest = array.array("q", [0]), hashlib.sha256()

    @property
    def digest(self) -> str | None:
        """Of all records, if they are on disk."""
        return self._digest.hexdigest() if self._file else None

    def add(self, number: int, record: Any, characters: int) -> None:
        self.numbers.append(number)
        self._held.append(record)
        self._size += characters
        is_large = self._size > STREAM_CHARACTERS or len(self.numbers) > STREAM_ROWS
        if self._stream or (is_large and self._stream is None):
            self._write()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return map(self.__getitem__, range(len(self.numbers)))

    def __getitem__(self, index: int) -> tuple[int, Any]:
        if self._file is None:
            return self.numbers[index], self._held[index]
        start, end = self._offsets[index : index + 2]
        return self.numbers[index], json.loads(os.pread(self._file.fileno(), end - start, start))

    def _write(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the store)
                weakref.finalize(self, self._file.close)
            for record in self._held:
                self._digest.update(rest := _ENCODER.encode(record).encode())
                self._offsets.append(self._offsets[-1] + len(rest))
                while rest:
                    rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise UserError(
                f"{self._name} is too large to hold in memory, and its copy in {tempfile.gettempdir()} cannot be "
                f"written: {error.strerror or error}. Set TMPDIR to a folder with room for it."
            ) from error
        self._held.clear()


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy(Sequence[T]):
    """A sequence whose items are made from their `indices` each time that they are asked for."""

    make: Callable[[int], T]
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[T]:
        """The inherited one would take an IndexError in `make` for the end."""
        return map(self.make, map(int, self.indices))

    def __getitem__(self, at: Any) -> Any:
        """An item, or for a slice a list of them."""
        found = self.indices[at].tolist()
        return list(map(self.make, found)) if isinstance(at, slice) else self.make(found)


def select(items: Sequence[T], wanted: Any) -> Sequence[T]:
    """The items at which `wanted` is true. Lazy ones stay so."""
    if isinstance(items, Lazy):
        return Lazy(items.make, items.indices[wanted])
    return [x for x, is_wanted in zip(items, wanted, strict=True) if is_wanted]
