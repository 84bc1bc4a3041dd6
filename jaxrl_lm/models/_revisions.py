"""Requests to the Hugging Face hub: which commit of a repository is read, and how often a failed request is tried."""

import contextlib
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import huggingface_hub

from jaxrl_lm.errors import TemporaryError, is_busy, is_unreachable, say, summarize

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PAUSES = (2, 5, 15, 45, 90, 180)  # Seconds. Together they outlast the five minutes over which the hub counts requests.
_TRIES_WITHOUT_CONNECTION = 2  # On a machine that is offline, nobody should wait for minutes.
_PINS: list[dict[str, str]] = []  # Not a context variable, since reward functions load models in other threads.


@contextlib.contextmanager
def pin_revisions(commits: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Within this, each name on the hub stands for one commit: the given one, or else the first that is read.

    Yields the commits by name, which grow as repositories are read.
    """
    _PINS.append(dict(commits))
    try:
        yield _PINS[-1]
    finally:
        _PINS.pop()


def pinned_commits() -> dict[str, str]:
    return dict(_PINS[-1]) if _PINS else {}


def pin(name: str, commit: str) -> None:
    if _PINS and is_commit(commit):
        _PINS[-1].setdefault(name, commit)


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository and the revision that `NAME` or `NAME@REVISION` stands for. A pinned commit comes first."""
    repository, _, revision = name.partition("@")
    return repository, pinned_commits().get(name) or revision or None


def dataset_key(repository: str, revision: str | None) -> str:
    """The name under which a data set's commit is pinned."""
    return f"datasets/{repository}" + (f"@{revision}" if revision else "")


def dataset_revision(repository: str, revision: str | None) -> str | None:
    """The commit at which to read a data set. It is `revision` itself if the hub does not say."""
    name = dataset_key(repository, revision)
    if name not in pinned_commits():
        try:
            info = retry_hub_request(
                lambda: huggingface_hub.HfApi().dataset_info(repository, revision=revision), repository
            )
        except Exception:  # The reader may have the data set in its cache. If not, its own error says more.
            return revision
        pin(name, info.sha or "")
    return pinned_commits().get(name, revision)


def retry_hub_request(request: Callable[[], T], name: str) -> T:
    """The result of `request`, which is repeated while the hub is busy or out of reach. Other errors pass through."""
    tries = 0
    while True:
        try:
            return request()
        except Exception as error:  # The hub's client passes on the exceptions of its HTTP library.
            if not (is_busy(error) or is_unreachable(error)):
                raise
            tries += 1
            if tries > len(_PAUSES) or (not is_busy(error) and tries >= _TRIES_WITHOUT_CONNECTION):
                raise TemporaryError(
                    f"{name} is not a folder and could not be fetched from the hub ({summarize(error)}). "
                    "Check the name and the network, or try again later."
                ) from error
            pause = _PAUSES[tries - 1] * random.SystemRandom().uniform(1, 1.25)  # Hosts should not all ask at once.
            say(f"The hub did not give {name} ({summarize(error)}). Trying again in {pause:.0f} s.")
            time.sleep(pause)
