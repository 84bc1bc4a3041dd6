"""The files of a run folder. docs/runs.md describes the format."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jaxrl_lm import files
from jaxrl_lm.errors import UserError
from jaxrl_lm.files import to_json, unused_path, write_atomically
from jaxrl_lm.hosts import gather, is_sharing, on_leader
from jaxrl_lm.models import read_json
from jaxrl_lm.training._binding import POLICY
from jaxrl_lm.training._migrations import migrate

FORMAT_VERSION = 2


def check_version(record: Mapping[str, Any], where: Path) -> None:
    if record["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{where} has format version {record['format_version']}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxrl-lm."
        )


class RunFolder:
    _token: Path | None = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.as_path(path) if files.is_remote(path) else files.as_path(path).absolute()
        files.check_bucket(self.path)
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "evaluations.jsonl"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.base = self.path / "base"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.roles = self.path / "roles"
        self._aside = self.path / "set_aside"

    def base_of(self, role: str) -> Path:
        """Holds the config and tokenizer with which a role started."""
        return self.base / role

    def model_of(self, role: str) -> Path:
        return self.model if role == POLICY else self.roles / role

    def adapter_of(self, role: str) -> Path:
        return self.adapter if role == POLICY else self.roles / role / "adapter"

    def set_aside(self, path: Path, name: str) -> Path:
        """Moves a folder out of the run's way, and returns where it is. Nothing there is ever deleted."""
        target = unused_path(self._aside / name)
        files.move(path, target)
        return target

    def is_run(self) -> bool:
        return self.config.is_file() and {"format_version", "config"} <= read_json(self.config).keys()

    def stored(self) -> dict[str, Any] | None:
        """The record of the run here, or None if there is none and a run would overwrite nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The work directory {self.path} is a file. Give a folder.")
        if self.is_run():
            check_version(record := read_json(self.config), self.config)
            return migrate(record)
        for path in vars(self).values():
            if path not in (self.path, self._token, self._aside, None) and path.exists():
                raise UserError(f"{self.path} holds {path.name}, but no jaxrl-lm run. Use another work directory.")
        return None

    def record(self) -> dict[str, Any]:
        if not self.config.is_file() or (record := self.stored()) is None:
            raise UserError(f"{self.path} is not the work directory of a run: it has no config.json.")
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_atomically(self.config, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n")

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps a second `train` out, and checks that all hosts see the one folder."""
        with contextlib.ExitStack() as stack:
            if not files.is_remote(self.path):
                on_leader(lambda: self._lock(stack))
            if files.is_remote(self.path) or is_sharing():
                self._token = self.path / on_leader(lambda: self._claim(stack))
                gather(self._check_is_shared)
            yield

    def check_owner(self) -> None:
        if self._token and not self._token.exists():
            raise UserError(f"A newer run has taken over {self.path}, so this one stops.")

    def _lock(self, stack: contextlib.ExitStack) -> None:
        """The system frees the lock when the process dies, however it dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
        except filelock.Timeout as error:
            raise UserError(
                f"Another run is writing to {self.path}. Stop it, or use another work directory."
            ) from error

    def _claim(self, stack: contextlib.ExitStack) -> str:
        """A bucket has no lock that a preempted run would free, so there the newest start wins."""
        token = self.path / f".owner-{uuid.uuid4().hex}"
        write_atomically(token, "")
        for other in list(self.path.iterdir()):
            if other.name.startswith(".owner-") and other.name != token.name:
                other.unlink(missing_ok=True)
        stack.callback(token.unlink, missing_ok=True)
        return token.name

    def _check_is_shared(self) -> None:
        if self._token and not self._token.exists():
            raise UserError(f"{self.path} is not shared by all hosts. Use gs://BUCKET/NAME or a shared file system.")


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(to_json(record) + "\n")


def read_records(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log. A last line without its newline was cut short by a kill, and is not one."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            records.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"{path}, line {number}: this is not valid JSON. Restore or remove the line.") from error
    return records
