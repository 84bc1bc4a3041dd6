"""Several hosts run one program and hold the same batch. Work on text is split among them, and the results exchanged.

On one host all of this does just the work itself.
"""

import contextlib
import dataclasses
import functools
import os
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_lm.errors import TemporaryError, UserError, silence, summarize

_TUPLE, _ARRAY, _HUGE = range(3)
_HEADER = struct.Struct("<qq")  # The sender, and the length of its message.
# In bytes from each sender. Each power of two is one compiled program.
_FIRST_ROUND, _LARGEST_ROUND, _LARGEST_BROADCAST = 2**10, 2**20, 2**24
_COST_OF_A_ROUND = 2**16  # In bytes that could have been sent meanwhile.


def encode(value: Any) -> bytes:
    """Numbers, text, lists, tuples, dictionaries and numeric arrays keep their kind. Others become the nearest."""
    return msgpack.packb(value, default=_nearest, strict_types=True, unicode_errors="surrogatepass")


def decode(message: bytes) -> Any:
    return msgpack.unpackb(message, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass")


def _nearest(x: Any) -> Any:
    if isinstance(x, tuple):
        return msgpack.ExtType(_TUPLE, encode(list(x)))
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        if (x := np.asarray(x)).ndim and x.dtype.kind in "biuf":
            return msgpack.ExtType(_ARRAY, encode([x.dtype.str, x.shape, x.tobytes()]))
        return x.tolist()
    if isinstance(x, int):
        return msgpack.ExtType(_HUGE, str(int(x)).encode())
    if isinstance(x, str):
        return "".join(x)
    if isinstance(x, Mapping):
        return dict(x)
    if hasattr(x, "__float__"):
        return float(x)
    return list(x) if isinstance(x, Iterable) else str(x)


def _restore(code: int, data: bytes) -> Any:
    if code == _ARRAY:
        dtype, shape, content = decode(data)
        return np.frombuffer(content, dtype).reshape(shape).copy()
    return tuple(decode(data)) if code == _TUPLE else int(data)


def exchange(message: bytes) -> list[bytes]:
    """Every host's message, by process index. All must call this at the same point.

    An all-gather pads every message to the longest. So one that is far longer than the others is broadcast.
    """
    host, first = jax.process_index(), _FIRST_ROUND - _HEADER.size
    rows = _all_gather(_HEADER.pack(host, len(message)) + message[:first], _FIRST_ROUND)
    headers = [_HEADER.unpack_from(row) for row in rows]
    parts = {sender: [row[_HEADER.size :][:length]] for (sender, length), row in zip(headers, rows, strict=True)}
    left = {sender: length - first for sender, length in headers if length > first}
    own = memoryview(message)[first:]
    for sender in _to_broadcast(left, len(rows)) if left else ():
        length = left.pop(sender)
        for start, size in _rounds(length, _LARGEST_BROADCAST):
            words = _as_words(own[start:] if sender == host else b"", size)
            parts[sender].append(
                _as_bytes(multihost_utils.broadcast_one_to_all(words, sender == host))[: length - start]
            )
    for start, size in _rounds(max(left.values(), default=0), _LARGEST_ROUND):
        for (sender, _), row in zip(headers, _all_gather(own[start:], size), strict=True):
            parts[sender].append(row[: max(left.get(sender, 0) - start, 0)])
    return [b"".join(parts[sender]) for sender in sorted(parts)]


def _to_broadcast(lengths: Mapping[int, int], hosts: int) -> list[int]:
    """The senders of the longest messages, as many as make the exchange cheapest."""
    senders = sorted(lengths, key=lambda sender: -lengths[sender])
    sizes = np.array([lengths[sender] for sender in senders])
    broadcasts = np.append(0, np.cumsum(sizes + _COST_OF_A_ROUND))
    gathers = np.append(hosts * sizes + _COST_OF_A_ROUND, 0)
    return senders[: np.argmin(broadcasts + gathers)]


def _rounds(length: int, largest: int) -> Iterator[tuple[int, int]]:
    """The start and size of each round that it takes to send `length` bytes."""
    for start in range(0, length, largest):
        yield start, min(max(1 << (length - start - 1).bit_length(), _FIRST_ROUND), largest)


def _all_gather(data: bytes | memoryview, size: int) -> list[memoryview]:
    received = _as_bytes(multihost_utils.process_allgather(_as_words(data, size)))
    return [received[start : start + size] for start in range(0, len(received), size)]


def _as_words(data: bytes | memoryview, size: int) -> np.ndarray:
    return np.frombuffer(bytes(data[:size]).ljust(size, b"\0"), np.uint32)


def _as_bytes(words: np.ndarray) -> memoryview:
    return words.ravel().view(np.uint8).data


T = TypeVar("T")
R = TypeVar("R")


class HostError(UserError):
    """A failure that every host knows of."""


class TemporaryHostError(HostError, TemporaryError):
    """One that may pass."""


class _State:
    thread: int | None = None  # The one that keeps step with the other hosts.
    alone = False  # Whether it is working on its own share.


@contextlib.contextmanager
def _changed(name: str, value: Any) -> Iterator[None]:
    before = getattr(_State, name)
    setattr(_State, name, value)
    try:
        yield
    finally:
        setattr(_State, name, before)


def sharing() -> contextlib.AbstractContextManager[None]:
    """Within this, work is split. Elsewhere a host may be running code that the others are not."""
    return _changed("thread", threading.get_ident())


@contextlib.contextmanager
def handed_over() -> Iterator[Callable[[], None]]:
    """Gives a function by which another thread takes this one's place among the hosts, until the block ends."""
    if not is_sharing():
        yield lambda: None
        return
    with sharing():
        yield lambda: setattr(_State, "thread", threading.get_ident())


def alone() -> contextlib.AbstractContextManager[None]:
    return _changed("alone", True) if is_sharing() else contextlib.nullcontext()


def is_sharing() -> bool:
    return _State.thread == threading.get_ident() and not _State.alone


def is_alone() -> bool:
    """Whether this is code that the other hosts are not running, within a program that they are."""
    return _State.thread is not None and not is_sharing()


def is_leader() -> bool:
    """Whether this host is the one that writes."""
    return _State.thread is None or jax.process_index() == 0


def is_known_to_all(error: BaseException) -> bool:
    """Whether every host has raised this, so that they can still work together.

    What one host does alone raises a `HostError` on all, and any other `UserError` follows from what all hold alike.
    """
    return isinstance(error, UserError) or not is_sharing()


def own_share(count: int) -> range:
    """Which of `count` items are this host's. The shares follow each other in the order of the hosts."""
    index, hosts = (jax.process_index(), jax.process_count()) if is_sharing() else (0, 1)
    return range(-(-count * index // hosts), -(-count * (index + 1) // hosts))


def gather(fn: Callable[[], T], about: Any = None) -> list[T]:
    """What `fn` gives on each host, as plain data. It runs alone. `about` must be the same on all."""
    if not is_sharing():
        return [fn()]
    try:
        with alone():
            message = encode([None, getattr(fn, "__qualname__", ""), about, fn()])
    except (Exception, SystemExit) as error:  # The user's code may call sys.exit.
        raise _tell(error) from error
    return _read(exchange(message))


def collect(fn: Callable[[], Sequence[T]], about: Any = None) -> list[T]:
    """The lists that `fn` gives on the hosts, end to end."""
    return [x for part in gather(fn, about) for x in part]


def map_shared(fn: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`fn` of every item, of which each host computes its share."""
    own = own_share(len(items))
    return collect(lambda: [fn(items[i]) for i in own], len(items))


def on_leader(fn: Callable[[], T]) -> T:
    """What `fn` gives on the leader, which alone runs it."""
    results: list[Any] = gather(lambda: fn() if is_leader() else None)
    return results[0]


def agree(fn: Callable[[], T]) -> T:
    """This host's own result, once `fn` has succeeded on all. It may share work, but not run the devices together."""
    if not is_sharing():
        return fn()
    try:
        result = fn()
    except HostError:
        raise
    except Exception as error:
        raise _tell(error) from error
    gather(lambda: None)
    return result


def _tell(error: BaseException) -> HostError:
    """Sends a failure in place of whatever the others expect next."""
    if not isinstance(error, UserError | OSError):
        traceback.print_exception(error)
    cause = str(error) if isinstance(error, UserError) else summarize(error)
    return _first_failure([decode(x)[0] for x in exchange(encode([(cause, isinstance(error, TemporaryError))]))])


def _first_failure(failures: Sequence[tuple[str, bool] | None]) -> HostError:
    """Each host's failure is its message, and whether it may pass."""
    host, (cause, is_temporary) = next((host, x) for host, x in enumerate(failures) if x is not None)
    kind = TemporaryHostError if is_temporary else HostError
    return kind(cause if len(set(failures)) == 1 else f"On host {host}: {cause}")


def _read(messages: list[bytes]) -> list[Any]:
    received = [decode(messages.pop(0)) for _ in range(len(messages))]  # The next one reuses the memory of each.
    if any(x[0] is not None for x in received):
        raise _first_failure([x[0] for x in received])
    if any(x[1:3] != received[0][1:3] for x in received):
        raise HostError("The hosts are out of step. Give every one the same command, data, code and packages.")
    return [x[3] for x in received]


def place(tree: Any, layouts: Any) -> Any:
    """`device_put` of arrays that every host has in full. That would send each to all the others, to compare them."""
    if all(x.is_fully_addressable for x in jax.tree.leaves(layouts)):
        return jax.device_put(tree, layouts)
    if is_alone():
        raise UserError(
            "A reward function or environment uses a model that spans several hosts, but each host calls it with other "
            "text. Load it with mesh=jaxrl_lm.make_mesh(devices=jax.local_devices()), or give it as reward.model."
        )
    return jax.tree.map(_place, tree, jax.tree.broadcast(layouts, tree))


def _place(x: Any, layout: NamedSharding) -> jax.Array:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return jax.device_put(x, layout)
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_place(jax.random.key_data(x), layout), impl=jax.random.key_impl(x))
    x = np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x)))
    return jax.make_array_from_callback(x.shape, layout, x.__getitem__)


def fetch(tree: Any) -> Any:
    """`device_get`, also of arrays that are spread over the hosts. All must call this at the same point."""
    leaves = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    spread: list[Any] = [x.sharding for x in leaves if not (x.is_fully_addressable or x.is_fully_replicated)]
    return jax.device_get(_replicate(spread[0].mesh)(tree) if spread else tree)


@functools.cache
def _replicate(mesh: Mesh) -> Callable[[Any], Any]:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, PartitionSpec()))


def on_leader_with(tree: Any, fn: Callable[[Any], T]) -> T:
    """`on_leader` for `fn(tree)`, which may take `np.asarray` of a leaf or of `leaf[i]`. No host holds more at once."""
    if not is_sharing():
        return fn(tree)
    leaves, structure = jax.tree.flatten(tree)

    def lead_or_serve() -> Any:
        if not is_leader():
            while (request := decode(exchange(b"")[0])) is not None:
                replicated_piece(leaves[request[0]], request[1]).block_until_ready()
            return None
        try:
            spread = [isinstance(x, jax.Array) and not x.is_fully_addressable for x in leaves]
            return fn(
                jax.tree.unflatten(structure, [_Lent(leaves, i) if spread[i] else x for i, x in enumerate(leaves)])
            )
        finally:
            exchange(encode(None))

    return gather(lead_or_serve)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Lent:
    leaves: Sequence[jax.Array]
    number: int
    index: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaves[self.number].shape[self.index is not None :]

    dtype = property(lambda self: self.leaves[self.number].dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: int(np.prod(self.shape)))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> Self:
        assert self.index is None and 0 <= index < len(self)
        return dataclasses.replace(self, index=index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        exchange(encode([self.number, self.index]))
        return np.asarray(replicated_piece(self.leaves[self.number], self.index), dtype)


def replicated_piece(array: Any, index: int | None) -> jax.Array:
    """`array[index]`, or all of it, on every device. All hosts must call this at the same point."""
    return _take(array.sharding.mesh)(array, index)


@functools.cache
def _take(mesh: Mesh) -> Callable[..., jax.Array]:
    return jax.jit(lambda x, i: x if i is None else x[i], out_shardings=NamedSharding(mesh, PartitionSpec()))


_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_GRACE = 15.0  # Seconds that a host which has failed waits for the others at its exit.
_LOST_PEER = ("Gloo", "UNAVAILABLE", "DEADLINE_EXCEEDED")


def join(detect: bool) -> int:
    """Joins the cluster that the environment describes in full or, with `detect`, the one that JAX finds.

    Returns the index of this process.
    """
    address, count, index = given = [os.environ.get(name, "") for name in _VARIABLES]
    if jax.distributed.is_initialized() or not (detect or all(given)):
        return 0
    try:
        if all(given):
            # By default the coordinator listens on every interface.
            bound = address if address.startswith(("127.", "localhost:")) else None
            options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bound}
            jax.distributed.initialize(address, int(count), int(index), **options)  # type: ignore[arg-type]
        else:
            jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"The other hosts cannot be joined ({summarize(error)}). Outside Cloud TPU, GKE and Slurm, set "
            f"{', '.join(_VARIABLES)} in each process."
        ) from error
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX's own handler would swallow it.
    return jax.process_index()


@contextlib.contextmanager
def in_lockstep(together: bool) -> Iterator[None]:
    """If the hosts run this block `together`, they split the work in it, and only the first speaks."""
    if not together or is_alone():
        with alone():
            yield
        return
    with sharing(), silence(jax.process_index() > 0):
        try:
            yield
        except BaseException as error:
            _exit_without_peers()
            if not isinstance(error, UserError) and any(sign in str(error) for sign in _LOST_PEER):
                raise UserError(
                    f"Another host has failed or was stopped ({summarize(error)}). Its own output says why. "
                    "Start all of them again."
                ) from error
            raise


@functools.cache
def _exit_without_peers() -> None:
    """At exit JAX waits minutes for the other hosts, which may be waiting for this one. They end once it is gone."""
    # A host that outlives the coordinator aborts, so that goes last.
    exiting, grace = threading.Event(), _GRACE + 5 * (jax.process_index() == 0)

    def end() -> None:
        exiting.wait()
        time.sleep(grace)
        sys.stdout.flush()
        os._exit(1)

    threading.Thread(target=end, daemon=True).start()
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # The one hook before threads are joined.
