"""The frozen weights beneath an adapter. They are never copied into a run, so they are known by a digest."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Self

from jaxrl_lm.errors import TemporaryError, UserError
from jaxrl_lm.models._hub import base_of_adapter, is_on_hub, locate_model, read_json
from jaxrl_lm.models._overlay import ADAPTER_CONFIG
from jaxrl_lm.models._revisions import is_commit, split_revision
from jaxrl_lm.models._tensors import weight_files


def base_model_name(path: str | os.PathLike[str]) -> str:
    """The hub name or absolute path of the model at `path` or, if that is an adapter, of its base."""
    file = locate_model(path, weights=False) / ADAPTER_CONFIG
    name = base_of_adapter(read_json(file)) if file.is_file() else os.fspath(path)
    return str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name


@dataclasses.dataclass(frozen=True)
class BaseModel:
    name: str
    digest: str  # Of its config and of every byte of its weights.
    revision: str | None = dataclasses.field(default=None, compare=False)  # Its commit, if it is on the hub.

    @classmethod
    def at(cls, name: str) -> Self:
        folder = locate_model(name)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            parts = list(pool.map(lambda x: _digest(x, _state(x)), weight_files(folder)))
        described = json.dumps([read_json(folder / "config.json"), parts], sort_keys=True)
        digest = hashlib.sha256(described.encode()).hexdigest()
        if not is_on_hub(name):
            return cls(name, digest)
        return cls(split_revision(name)[0], digest, folder.name if is_commit(folder.name) else None)

    def folder(self) -> Path:
        """Where it is, provided that it is what it was."""
        source = f"{self.name}@{self.revision}" if self.revision and is_on_hub(self.name) else self.name
        try:
            now = self.at(source)
        except TemporaryError:
            raise
        except UserError as error:
            raise UserError(
                f"The adapter's base model, {self.name}, cannot be read. Put it back there, or a link to it. {error}"
            ) from error
        if now != self:
            raise UserError(
                f"The weights or the config of {self.name} are not those on which the adapter was trained. Put the "
                "original base model back there, or a link to it."
            )
        return locate_model(source)


def _state(file: Path) -> tuple[int, ...]:
    """What any write to the file changes."""
    try:
        status = file.stat()
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}). Fetch or copy it again.") from error
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _digest(file: Path, _: tuple[int, ...]) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
