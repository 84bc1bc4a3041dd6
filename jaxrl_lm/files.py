"""Paths in Google Cloud Storage. Nothing here is imported, or probes for credentials, until one is used."""

import contextlib
import fnmatch
import hashlib
import io
import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxrl_lm.errors import TemporaryError, UserError, is_busy, is_unreachable, summarize

_SCHEME = "gs://"


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(_SCHEME)


def as_path(path: str | os.PathLike[str], *, may_glob: bool = False) -> Path:
    """A local path, or for gs:// an `etils.epath.Path`, which reads and lists like one."""
    name = os.fspath(path)
    if not is_remote(name):
        if "://" in name or name.startswith("gs:/"):  # The latter is what pathlib makes of gs://.
            raise UserError(f"{name} is neither a local path nor a string like gs://BUCKET/NAME.")
        return Path(name).expanduser()
    if name.removeprefix(_SCHEME)[:1] in ("", "/") or (set(name) & set("*?[#") and not may_glob):
        raise UserError(f"{name} must be like gs://BUCKET/NAME, without any of * ? [ #.")
    from etils import epath

    _configure()
    remote: Any = epath.Path(name)
    return remote


def cache_folder() -> Path:
    default = os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "jaxrl_lm")
    return Path(os.getenv("JAXRL_LM_CACHE") or default).expanduser()


def _configure() -> None:
    """gcsfs would remember listings, for Orbax too, and so miss what other hosts and TensorStore write."""
    import fsspec

    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def _system() -> Any:
    import fsspec

    _configure()
    return fsspec.filesystem("gcs", finalize_on_close=True)  # A zonal bucket would leave objects open for appending.


@contextlib.contextmanager
def explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Names what a failure to reach a remote `path` most often means."""
    try:
        yield
    except Exception as error:  # gcsfs, aiohttp and google-auth each have their own.
        if isinstance(error, UserError) or not is_remote(path):
            raise
        kind = TemporaryError if is_busy(error) or is_unreachable(error) else UserError
        raise kind(
            f"{path} cannot be used ({summarize(error)}). Check that the bucket exists, and that this machine's "
            "account may use it: on a VM its service account, elsewhere `gcloud auth application-default login`."
        ) from error


def check_bucket(path: Path) -> None:
    """Without this, a bucket that is missing or forbidden would look empty.

    It also connects the file system that all `epath` paths share, Orbax's too. That keeps the credentials with which it
    began, and would stay anonymous if its first use came while TFDS is kept from asking for the VM's account.
    """
    if is_remote(path):
        with explained(path):
            _system().call("GET", "b/{}/o", os.fspath(path).split("/")[2], maxResults=1)
            path.exists()


def find(pattern: str) -> list[str]:
    with explained(pattern):
        found = _system().glob(pattern, detail=True)
    return sorted(_SCHEME + name for name, x in found.items() if x["type"] == "file")


def open_object(name: str) -> io.BufferedReader:
    with explained(name):
        try:
            return io.BufferedReader(_system().open(name, "rb"))
        except FileNotFoundError as error:
            raise UserError(f"{name} does not exist.") from error


def list_files(folder: Path) -> dict[str, dict[str, Any]]:
    """The details of each object in a remote folder, by its name there."""
    with explained(folder):
        return {Path(x["name"]).name: x for x in _system().ls(os.fspath(folder), detail=True) if x["type"] == "file"}


def local_copy(folder: Path, patterns: Sequence[str]) -> Path:
    """`folder` if it is local, and otherwise a folder in the cache with those of its files that match."""
    if not is_remote(folder):
        return folder
    with explained(folder):
        files = list_files(folder)
        # Any change gives a new folder, so a file that a model is reading never changes.
        version = sorted((name, x["size"], str(x.get("generation"))) for name, x in files.items())
        copy = cache_folder() / "gs" / hashlib.sha256(f"{folder} {version}".encode()).hexdigest()[:32]
        copy.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(copy / ".lock"):
            for name in files:
                if any(fnmatch.fnmatchcase(name, x) for x in patterns) and not (copy / name).exists():
                    _system().get_file(os.fspath(folder / name), os.fspath(copy / ".partial"))
                    (copy / ".partial").replace(copy / name)
    return copy


def upload(file: Path, target: Path) -> None:
    """An object appears whole or not at all. A zonal bucket shows an upload as it grows, so it gets its name last."""
    with explained(target):
        first = target.with_name(f".{target.name}.partial") if _is_zonal(target) else target
        _system().put_file(os.fspath(file), os.fspath(first))
        if first != target:
            _system().mv_file(os.fspath(first), os.fspath(target))


def _is_zonal(path: Path) -> bool:
    """Only the file system that can write to zonal buckets has this method. It remembers its answers."""
    from fsspec.asyn import sync

    system, bucket = _system(), os.fspath(path).split("/")[2]
    return hasattr(system, "_is_zonal_bucket") and bool(sync(system.loop, system._is_zonal_bucket, bucket))


def move(source: Path, target: Path) -> None:
    """Renames a folder, on disk or within a bucket. `target` must not exist."""
    with explained(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_remote(source):
            _system().mv(os.fspath(source), os.fspath(target), recursive=True)
        else:
            source.rename(target)


def remove(folder: Path) -> None:
    with explained(folder), contextlib.suppress(FileNotFoundError):
        _system().rm(os.fspath(folder), recursive=True)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Where to write the folder `target`. If that is remote, the files are uploaded afterwards, the configs last."""
    if not is_remote(target):
        yield target
        return
    with tempfile.TemporaryDirectory(prefix="jaxrl-lm-") as root:
        yield (folder := Path(root, "folder"))
        for file in sorted(folder.iterdir(), key=lambda x: x.name in ("config.json", "adapter_config.json")):
            upload(file, target / file.name)


def write_atomically(path: Path, text: str) -> None:
    """A reader, or a later run after a kill, finds the old file or the new one and never a part."""
    if is_remote(path):
        with tempfile.TemporaryDirectory(prefix="jaxrl-lm-") as folder:
            local = Path(folder, path.name)
            local.write_bytes(text.encode())
            upload(local, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def unused_path(path: Path) -> Path:
    """`path` if nothing is there, and otherwise the first free one of `NAME-2.EXT`, `NAME-3.EXT` and so on."""
    numbered = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(2))
    return next(x for x in itertools.chain([path], numbered) if not x.exists())


def to_json(value: Any) -> str:
    """One line of strict JSON, in which a number that is not finite is null."""

    def finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: finite(item) for key, item in x.items()}
        if isinstance(x, list):
            return [finite(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(finite(value), default=str)
