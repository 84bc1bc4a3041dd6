"""Float32 arrays by key in one SQLite file, which several processes may share. It is only ever a shortcut."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxrl_lm.errors import say, summarize

FORMAT_VERSION = 1
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WAIT = 10  # Seconds, for another process to finish writing.
_CHECKSUM = 16  # Bytes.


class ArrayStore:
    """A write is whole or absent after a kill. A damaged entry counts as missing, and a damaged file is begun anew.

    Any other failure is reported once, and what failed is not tried again.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"reference-v{FORMAT_VERSION}.sqlite"
        self._failed: set[str] = set()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """Those that it has, each flat."""
        found = {}
        with self._excused("read"):
            if "read" not in self._failed and self.path.exists():
                with self._connected() as database:
                    for key in keys:
                        for (value,) in database.execute("SELECT value FROM arrays WHERE key = ?", (key,)):
                            if isinstance(value, bytes) and value == _sealed(key, value[_CHECKSUM:]):
                                found[key] = np.frombuffer(value, "<f4", offset=_CHECKSUM)
        return found

    def put(self, arrays: Mapping[bytes, np.ndarray]) -> None:
        if self._failed:
            return
        with self._excused("write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            entries = [(key, _sealed(key, x.astype("<f4").tobytes())) for key, x in arrays.items()]
            with self._connected() as database:
                database.executemany("INSERT OR REPLACE INTO arrays VALUES (?, ?)", entries)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self.path, timeout=_WAIT)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS arrays (key BLOB PRIMARY KEY, value BLOB)")
            yield database

    @contextlib.contextmanager
    def _excused(self, action: str) -> Iterator[None]:
        try:
            try:
                yield
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGED:
                    raise
                self.path.unlink(missing_ok=True)
                say(f"The reference cache {self.path} was damaged, and is begun anew.")
        except (sqlite3.Error, OSError) as error:
            if not self._failed:
                say(f"The reference cache {self.path} cannot be used ({summarize(error)}). Training goes on without.")
            self._failed.add(action)


def _sealed(key: bytes, data: bytes) -> bytes:
    return hashlib.sha256(key + data).digest()[:_CHECKSUM] + data
