"""Messages to the user, the exception for mistakes that they can fix, and tests for kinds of failure."""

import contextlib
import contextvars
import difflib
import errno
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

from tqdm import tqdm

ADVICE = "Advice: "  # The prefix of the notes that `advising` adds.
_SILENT = contextvars.ContextVar("silent", default=False)


class UserError(Exception):
    """A mistake in the input. The message names the cause and the fix; the command prints it with no traceback."""


class TemporaryError(UserError):
    """A failure of a service that may pass, so that the same command is worth running again. It exits with 75."""


def say(message: str) -> None:
    """Prints to standard error, above any progress bar."""
    if not is_silent():
        tqdm.write(message, file=sys.stderr)


def is_silent() -> bool:
    return _SILENT.get()


@contextlib.contextmanager
def silence(silent: bool) -> Iterator[None]:
    """Keeps `say` from printing, if `silent`."""
    token = _SILENT.set(silent)
    try:
        yield
    finally:
        _SILENT.reset(token)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to `name`, or nothing if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def summarize(error: BaseException) -> str:
    """Another library's exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def is_disk_full(error: BaseException | None) -> bool:
    """Whether an exception or its cause reports a full disk or quota.

    It looks at the message, as TensorStore, safetensors and other hosts pass on no error number.
    """
    messages = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
    return error is not None and (any(x in str(error) for x in messages) or is_disk_full(error.__cause__))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def advising(advice: Callable[[], str]) -> Iterator[None]:
    """Adds `advice()` as a note to an out-of-memory error, unless a nested block has added its own.

    The error keeps its type, since only this host may have raised it.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not any(x.startswith(ADVICE) for x in getattr(error, "__notes__", ())):
            error.add_note(ADVICE + advice())
        raise


def is_busy(error: BaseException) -> bool:
    """Whether an exception was caused by an HTTP status that means "try again later"."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "code", None)
        if isinstance(status, int) and (status in (408, 429) or 500 <= status < 600):
            return True
    return False


def is_unreachable(error: BaseException) -> bool:
    """Whether an exception was caused by a connection that failed or timed out."""
    # The HTTP libraries share no exception classes, so they are matched by name.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    failures = {"TransportError", "ClientConnectionError", "ConnectionError", "TimeoutError"}
    return bool(kinds & failures) and "OfflineModeIsEnabled" not in kinds


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def describe_failure(error: BaseException) -> str:
    """An exception from the user's code as one line, with the place in that code where it arose."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    return summarize(error) + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")


def is_library(filename: str) -> bool:
    """Whether a source file belongs to Python, to an installed package or to this one."""
    roots = (sysconfig.get_path("stdlib"), os.path.dirname(__file__) + os.sep, "<frozen")
    return filename.startswith(roots) or not {"site-packages", "dist-packages"}.isdisjoint(filename.split(os.sep))


def import_extra(name: str) -> ModuleType:
    """Imports an optional dependency whose extra has the same name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{name} is not installed. Add this extra with: pip install {name}") from error
