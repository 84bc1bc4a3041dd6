"""Puts off SIGTERM and Ctrl-C until the state of a run is whole, and until all hosts know of them."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self

from jaxrl_lm.hosts import gather, is_known_to_all


class Stopped(BaseException):
    """A host got a signal. All of them raise this at the same point."""

    def __init__(self, number: int) -> None:
        self._number = number

    def end(self) -> NoReturn:
        raise (KeyboardInterrupt if self._number == signal.SIGINT else SystemExit(128 + self._number)) from None


class Signals(contextlib.ExitStack):
    """Only notes the signals, until `check`. A second Ctrl-C interrupts at once."""

    _received = 0

    def __enter__(self) -> Self:
        for number in (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                self.callback(signal.signal, number, before or signal.SIG_DFL)
                signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if self._received:
                raise KeyboardInterrupt
            os.write(2, b"\nStopping to save. Press Ctrl-C again to stop without.\n")  # `print` is not reentrant.
        self._received = max(self._received, number)

    @property
    def is_pending(self) -> bool:
        """Whether this host has had a signal."""
        return bool(self._received)

    def check(self) -> None:
        if number := max(gather(lambda: self._received)):
            raise Stopped(number)

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """For work that leaves the state as it is. Its result, or its failure, does not count if a signal came.

        The signal may also have reached a reward's server or an environment's subprocess, and spoilt their answers.
        """
        self.check()
        try:
            yield
        except Exception as error:
            if is_known_to_all(error):
                self.check()
            raise
        self.check()
