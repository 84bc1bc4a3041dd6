"""Asynchronous Orbax checkpoints of the whole state. They open on any mesh, and are checked as they are read."""

import contextlib
import errno
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxrl_lm.errors import TemporaryError, UserError, is_busy, is_disk_full, is_unreachable, summarize
from jaxrl_lm.files import is_remote
from jaxrl_lm.hosts import gather, is_sharing, on_leader
from jaxrl_lm.models import Params
from jaxrl_lm.rollouts import RoleTokenizer
from jaxrl_lm.training._checksums import checksum_json, checksum_tree
from jaxrl_lm.training._folder import FORMAT_VERSION, check_version
from jaxrl_lm.training._migrations import restore_state, store_state
from jaxrl_lm.training._step import State

_FORMAT_1_KEYS = {"format_version", "step", "position", "buffer"}  # Progress with any other key has checksums.
# How TensorStore and XLA name the failures that say nothing about a checkpoint's files.
_OUTAGES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")
_OBSTACLES = ("RESOURCE_EXHAUSTED", "PERMISSION_DENIED", "UNAUTHENTICATED")


class DamagedCheckpointError(UserError):
    """A checkpoint's files are not as they were written. All hosts raise this together."""


class Checkpoints:
    """The checkpoints in `path`, of which the last `keep` stay. Without `keep`, they are only read."""

    def __init__(self, path: Path, keep: int | None = None) -> None:
        self._path, self._failure = path, _Failure()
        self._retention = _Retention(keep) if keep else None
        if self._retention:
            self._retention.interim.update(on_leader(lambda: _interim_steps(path)))
            options = ocp.CheckpointManagerOptions(
                preservation_policy=self._retention, cleanup_tmp_directories=True, lightweight_initialize=True
            )
            self._manager = ocp.CheckpointManager(path, options=options)
        self._saving: int | None = None
        self._broken = False

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(self._failure)
        logging.getLogger("asyncio").addFilter(self._is_news)
        self._hook, sys.unraisablehook = sys.unraisablehook, functools.partial(_unless_late_write, sys.unraisablehook)
        return self

    def __exit__(self, *_: object) -> None:
        if not (self._broken and is_sharing()):  # The other hosts would wait for the one that failed.
            if self._retention:
                with contextlib.suppress(Exception):  # This matters only if the run has failed already.
                    self._manager.close()  # Waits for a save that is under way.
            logging.getLogger("absl").removeFilter(self._failure)
        if not (self._broken or self._failure.error):  # Otherwise more writes may yet end.
            logging.getLogger("asyncio").removeFilter(self._is_news)
            sys.unraisablehook = self._hook

    @staticmethod
    def _is_news(record: logging.LogRecord) -> bool:
        """asyncio logs each write that fails after the first."""
        return not ("never retrieved" in (text := record.getMessage()) and "checkpoint-tmp" in text)

    @property
    def has_failed(self) -> bool:
        """Whether a save has raised, after which no other can be made."""
        return self._broken

    def is_busy(self) -> bool:
        """Whether a save is under way. If it has failed on any host, all raise."""
        self._broken = True
        busy = self._saving is not None and any(gather(self._poll))
        self._broken, self._saving = False, self._saving if busy else None
        return busy

    def raise_if_failed(self) -> None:
        self.is_busy()

    def wait(self) -> None:
        while self.is_busy():
            time.sleep(0.02)

    def _poll(self) -> bool:
        with self._explained():
            if self._failure.error:
                raise self._failure.error
            if not (busy := self._manager.is_saving_in_progress()):
                self._manager.wait_until_finished()
        return bool(busy)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            if is_disk_full(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise (TemporaryError if _may_pass(error) else UserError)(
                f"The checkpoint {self._path}/{self._saving} cannot be written ({summarize(error)}). "
                "Those before it are whole, and the same command goes on from the last."
            ) from error

    def save(self, state: State, *, interim: bool = False) -> None:
        """Copies the state off the devices, and writes it while training goes on. An `interim` one is dropped first."""
        assert self._retention
        self.wait()
        if interim:
            self._retention.interim.add(state.step)
        progress: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": state.step, "position": state.position}
        progress |= store_state(state.program_state)
        progress |= {"unstarted": list(state.unstarted)} if state.unstarted else {}
        progress["interim"] = interim
        progress["checksums"] = {name: checksum_tree(tree) for name, tree in _trees(state).items()}
        progress["checksum"] = checksum_json(progress)
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in _trees(state).items()}
        self._saving, self._broken = state.step, True
        with self._explained():
            items["progress"] = ocp.args.JsonSave(progress)
            self._manager.save(state.step, args=ocp.args.Composite(**items), force=True)
        self._broken = False

    def restore(self, step: int, abstract: State, codecs: Mapping[str, RoleTokenizer]) -> State:
        """The state after `step`. The episodes in a program's state get the tokenizers of `codecs`, by role."""
        progress, trees = self._restore(step, _trees(abstract))
        params = {name: trees.get(f"params_{name}", x) for name, x in abstract.params.items()}
        optimizer = {name: trees.get(f"optimizer_{name}", x) for name, x in abstract.optimizer.items()}
        memory = {stream: trees.get(_memory_item(stream), x) for stream, x in abstract.memory.items()}
        program_state, unstarted = restore_state(progress, codecs), tuple(progress.get("unstarted", ()))
        return State(progress["step"], progress["position"], params, optimizer, memory, program_state, unstarted)

    def restore_role(self, step: int, role: str, abstract: Params) -> Params:
        return self._restore(step, {f"params_{role}": abstract})[1][f"params_{role}"]

    def _restore(self, step: int, abstract: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each host reads its own shards without waiting for the others, so that all learn of what any one finds."""
        where = self._path / str(step)
        progress: dict[str, Any] = {}
        trees: dict[str, Any] = {}

        def read() -> str | None:
            try:
                progress.update(_read_progress(where))
                trees.update({name: _read_tree(where / name, tree) for name, tree in abstract.items()})
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                if _may_pass(error):
                    raise TemporaryError(f"The checkpoint {where} is out of reach ({summarize(error)}).") from error
                if isinstance(error, PermissionError | MemoryError) or any(x in str(error) for x in _OBSTACLES):
                    raise UserError(f"The checkpoint {where} cannot be opened here ({summarize(error)}).") from error
                return summarize(error)
            return None

        damage = [x for x in gather(read) if x]
        if not damage and "checksums" in progress:
            changed = [name for name, tree in trees.items() if checksum_tree(tree) != progress["checksums"][name]]
            damage = [f"{name} does not match its checksum" for name in changed]
        if damage:
            raise DamagedCheckpointError(
                f"The checkpoint {where} cannot be read, as it is damaged ({damage[0]}). "
                + on_leader(lambda: _name_others(self._path, step))
            )
        return progress, trees


def _read_progress(where: Path) -> dict[str, Any]:
    progress: dict[str, Any] = json.loads((where / "progress" / "metadata").read_bytes())
    has_checksums = not progress.keys() <= _FORMAT_1_KEYS
    if has_checksums and progress.pop("checksum", None) != checksum_json(progress):
        raise ValueError("progress does not match its checksum")
    if progress["step"] != int(where.name):
        raise ValueError(f"it holds step {progress['step']}")
    check_version(progress, where)
    return progress


def _interim_steps(path: Path) -> list[int]:
    steps = []
    for step in complete_steps(path):
        with contextlib.suppress(OSError, ValueError, KeyError):  # A damaged one is left to its turn.
            if _read_progress(path / str(step)).get("interim"):
                steps.append(step)
    return steps


def _read_tree(path: Path, abstract: Any) -> Any:
    # In format 1, a role that began as a classifier may have an unembedding, which nothing reads.
    is_stored = "unembedding" in (path / "_METADATA").read_text()
    has_spare = is_stored and "unembedding" not in str(jax.tree.structure(abstract))
    layout = ocp.checkpoint_utils.construct_restore_args(abstract)
    arguments = ocp.args.PyTreeRestore(abstract, restore_args=layout, partial_restore=has_spare)
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        return handler.restore(epath.Path(path), args=arguments)


def _may_pass(error: BaseException) -> bool:
    return is_busy(error) or is_unreachable(error) or any(x in str(error) for x in _OUTAGES)


def _name_others(path: Path, step: int) -> str:
    others = [str(x) for x in complete_steps(path) if x != step]
    return f"The run's others are of the steps {', '.join(others)}." if others else "The run has no other."


class _Retention:
    """Keeps the newest checkpoint and `keep - 1` more. Interim ones never displace those that the user asked for."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self.interim: set[int] = set()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [x.step for x in checkpoints]
        ranked = sorted(steps, key=lambda x: (x == max(steps), x not in self.interim, x), reverse=True)
        return [x in ranked[: self._keep] for x in steps]


class _Failure(logging.Filter):
    """Takes the error that Orbax logs when a save fails, in place of its traceback.

    Orbax raises it only once all hosts have given up. Its `check_for_errors` would take the error from the thread that
    must see it, which would then delete the older checkpoints.
    """

    error: BaseException | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        is_orbax = record.levelno >= logging.ERROR and "orbax" in record.pathname
        if is_orbax and record.exc_info and record.threadName == "async_save":
            self.error = self.error or record.exc_info[1]
        return not (is_orbax and record.exc_info)


def _unless_late_write(hook: Any, failure: Any) -> None:
    """Once a save has failed, TensorStore prints a traceback for each of its writes that was still under way."""
    if failure.object is not None or str(failure.exc_value) != "Event loop is closed":
        hook(failure)


def complete_steps(path: Path) -> list[int]:
    """The steps that have a whole checkpoint. Orbax renames a folder once it is written, or in a bucket marks it."""
    numbered = [entry for entry in path.iterdir() if entry.name.isdecimal()] if path.is_dir() else []
    return sorted(int(x.name) for x in numbered if not is_remote(path) or (x / "commit_success.txt").exists())


def _memory_item(stream: str) -> str:
    return f"memory_{stream}" if stream else "memory"


def _trees(state: State) -> dict[str, Any]:
    """Each tree is an item of its own, so that one can be read without the others. Empty ones are left out."""
    trees = {f"params_{name}": x for name, x in state.params.items()}
    trees |= {f"optimizer_{name}": x for name, x in state.optimizer.items()}
    trees |= {_memory_item(stream): x for stream, x in state.memory.items()}
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}
