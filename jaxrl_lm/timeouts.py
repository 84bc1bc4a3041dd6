"""Runs the user's code with a time limit, and lets the process end even if that code never does."""

import asyncio
import atexit
import contextlib
import faulthandler
import functools
import inspect
import itertools
import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_THREADS = 1024  # For `asyncio.to_thread`. With its default of a few, one slow tool would hold up others.
_GRACE = 5.0  # Seconds.


class TimeLimitExceeded(BaseException):
    """The time is up. It is no `Exception`, so that the interrupted code does not swallow it."""


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop in its own thread: a notebook's thread already runs one, and async clients stay bound to their first."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # A task called sys.exit. Whoever awaits it hears of that.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def run_on_loop(awaitable: Awaitable[Any]) -> Future[Any]:
    """Starts `awaitable` on the shared loop."""

    async def run() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the loop, and the future would never be done.
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error

    return asyncio.run_coroutine_threadsafe(run(), event_loop())


def run_in_thread(fn: Callable[[], Any]) -> Future[Any]:
    """Calls `fn` in a thread that does not keep the process alive, and awaits its result if that is awaitable."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            result = fn()
            future.set_result(run_on_loop(result).result() if inspect.isawaitable(result) else result)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def set_result(future: Future[T], result: T) -> None:
    """Sets the result of a future, unless it has been cancelled."""
    with contextlib.suppress(InvalidStateError):
        future.set_result(result)


def drain(items: "queue.SimpleQueue[T]") -> list[T]:
    """All that is in a queue of which this thread is the only reader."""
    return [items.get() for _ in range(items.qsize())]


def call_with_timeout(fn: Callable[[], Any], seconds: float | None) -> Any:
    """`fn()`, or `Overdue`. From the main thread it runs there, as code that sets signal handlers must."""
    if seconds is None:
        return fn()
    try:
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
            with _interrupting(seconds):
                return fn()
        future = run_in_thread(fn)
        try:
            future.exception(seconds)
        except TimeoutError:
            raise TimeLimitExceeded from None
        return future.result()
    except TimeLimitExceeded:
        abandon_hung_code()
        raise


@contextlib.contextmanager
def _interrupting(seconds: float) -> Iterator[None]:
    """Raises `Overdue` in the block, again and again until it gives way. SIGALRM is left to the code inside.

    A thread wakes code that waits. A timer of CPU time reaches code that holds the interpreter's lock, as a regular
    expression does. If neither works, the watchdog shows where the code is stuck and ends the process.
    """
    end, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def interrupt(*_: Any) -> None:
        if not done.is_set() and time.monotonic() >= end:
            raise TimeLimitExceeded

    def watch() -> None:
        while not done.wait(max(end - time.monotonic(), 0.5)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    watcher, previous = threading.Thread(target=watch, daemon=True), signal.signal(signal.SIGVTALRM, interrupt)
    deadline = WATCHDOG.start(seconds)
    watcher.start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.5)
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        WATCHDOG.stop(deadline)
        watcher.join()
        # By default a signal that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)
    if time.monotonic() >= end:  # The code caught the interruption, so what it returns is not to be trusted.
        raise TimeLimitExceeded


def abandon_hung_code() -> None:
    """Gives up on code that hangs. It may block the shared loop, and Python would wait for its threads at exit."""
    event_loop.cache_clear()
    _exit_despite_stuck_threads()


@functools.cache
def _exit_despite_stuck_threads() -> None:
    exiting, joined = threading.Event(), threading.Event()

    def watch() -> None:
        if exiting.wait() and not joined.wait(_GRACE):
            sys.stdout.flush()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # The one hook before threads are joined.
    atexit.register(joined.set)


GRACE = 30.0  # Seconds past a limit after which the process ends, if no Python could run in them.
_LONGEST = 1e8  # Seconds. Timers overflow not far above this.


class Watchdog:
    """One thread watches all deadlines.

    That thread cannot run while other code holds the interpreter's lock, as a regular expression does. So faulthandler,
    which needs no lock but has only one timer for the process, is kept set to `GRACE` after the earliest deadline.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadlines: dict[int, float] = {}
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._tickets = itertools.count()
        self._earliest: float | None = None
        self._wakes_at = math.inf  # When the thread will look again by itself.
        self._thread: threading.Thread | None = None

    def start(self, seconds: float, on_overdue: Callable[[], None] | None = None) -> int:
        """Sets a deadline, and returns its ticket. Without `on_overdue` it stands until `stop`, or the process ends."""
        with self._changed:
            ticket = next(self._tickets)
            self._deadlines[ticket] = deadline = time.monotonic() + min(seconds, _LONGEST)
            self._set_timer()
            if on_overdue:
                self._callbacks[ticket] = on_overdue
                if deadline < self._wakes_at:
                    self._changed.notify()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._watch, daemon=True)
                    self._thread.start()
            return ticket

    def stop(self, ticket: int) -> None:
        """Removes a deadline, if it still stands."""
        with self._changed:
            self._deadlines.pop(ticket, None)
            self._callbacks.pop(ticket, None)
            self._set_timer()

    def _set_timer(self) -> None:
        earliest = min(self._deadlines.values(), default=None)
        if earliest == self._earliest:
            return
        self._earliest = earliest
        if earliest is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(max(earliest + GRACE - time.monotonic(), 0.01), file=2, exit=True)

    def _watch(self) -> None:
        while True:
            self._next_overdue()()

    def _next_overdue(self) -> Callable[[], None]:
        """Waits until a deadline with a callback has passed, and removes it."""
        with self._changed:
            while True:
                ticket = min(self._callbacks, key=self._deadlines.__getitem__, default=None)
                self._wakes_at = math.inf if ticket is None else self._deadlines[ticket]
                if ticket is None:
                    self._changed.wait()
                elif (left := self._wakes_at - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    callback = self._callbacks[ticket]
                    self.stop(ticket)
                    return callback


WATCHDOG = Watchdog()
