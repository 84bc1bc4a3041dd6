"""Writes a model's folder from all hosts at once. Until the folder is whole, it has no config.json."""

import contextlib
import functools
import json
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_lm import files
from jaxrl_lm.hosts import gather, is_sharing, on_leader, replicated_piece
from jaxrl_lm.models._heads import FILE
from jaxrl_lm.models._overlay import HEAD_MEANINGS
from jaxrl_lm.models._tensors import INDEX, write_file

# Of a file's numbers in float32. Between the two, there are as many files as hosts.
MOST_BYTES, LEAST_BYTES = 5 * 10**9, 5 * 10**8
_CONFIG = "config.json"
_OF_OLD_WEIGHTS = (_CONFIG, "model*.safetensors*", FILE, HEAD_MEANINGS)  # In the order in which they are removed.


class Tensor(NamedTuple):
    """A tensor to be written."""

    size: int  # How many numbers it has.
    pieces: Sequence[tuple[Any, int | None]]  # What it needs of the devices: arrays, each with a layer or None for all.
    make: Callable[[list[np.ndarray]], np.ndarray]  # From those pieces. Only the host that writes it calls this.


@contextlib.contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A local folder to make and fill, whose files then replace the model in `target`. Others there stay."""
    if not files.is_remote(target):
        yield (draft := target.with_name(f".{target.name}.partial"))
        on_leader(lambda: _move(draft, target))
        return
    on_leader(lambda: _remove_model(target))
    with tempfile.TemporaryDirectory(prefix="jaxrl-lm-") as folder:
        yield Path(folder)
        on_leader(lambda: _upload(Path(folder), target))


def _move(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
        return
    _remove_model(target)
    for file in _config_last(draft):
        file.replace(target / file.name)
    draft.rmdir()


def _upload(draft: Path, target: Path) -> None:
    for file in _config_last(draft):
        files.upload(file, target / file.name)


def _remove_model(folder: Path) -> None:
    with files.explained(folder):
        for pattern in _OF_OLD_WEIGHTS:
            for file in list(folder.glob(pattern)):
                file.unlink()


def _config_last(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda file: file.name == _CONFIG)


def write_shards(draft: Path, target: Path, tensors: Mapping[str, Tensor], itemsize: int, always_index: bool) -> None:
    """Writes the weights of a `drafted` folder, which the first host has made. All hosts call this together.

    The hosts that see the folder take turns at the files, and each holds one file's tensors at a time. A file for a
    bucket is uploaded at once, so that no disk has to hold them all.
    """
    writers, host = _hosts_that_write(draft, target), jax.process_index() if is_sharing() else 0
    sizes = {name: tensor.size for name, tensor in tensors.items()}
    shards = _fill_files(sizes, len(writers))

    def write(file: str | None, pieces: dict[str, list[np.ndarray]]) -> None:
        if file is None:
            return
        arrays = {name: np.ascontiguousarray(tensors[name].make(pieces.pop(name))) for name in shards[file]}
        write_file(draft / file, arrays, {"format": "pt"})
        if files.is_remote(target):
            files.upload(draft / file, target / file)
            (draft / file).unlink()

    for first in range(0, len(shards), len(writers)):
        turn, own = dict(zip(writers, list(shards)[first:], strict=False)), {}
        for writer, file in turn.items():
            for name in shards[file]:
                own[name] = [_to_writer(*piece, writer == host) for piece in tensors[name].pieces]
        gather(functools.partial(write, turn.get(host), own))

    if always_index or len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": itemsize * sum(sizes.values())}, "weight_map": places}
        on_leader(lambda: (draft / INDEX).write_text(json.dumps(index, indent=2)))


def _hosts_that_write(draft: Path, target: Path) -> list[int]:
    """All for a bucket. Otherwise those that find a file which the first has just made, as paths prove nothing."""
    if files.is_remote(target) or not is_sharing():
        return list(range(jax.process_count() if is_sharing() else 1))
    token = draft / on_leader(lambda: f".shared-{uuid.uuid4().hex}")
    on_leader(token.touch)
    found = gather(token.exists)
    on_leader(token.unlink)
    return [host for host, is_found in enumerate(found) if is_found]


def _fill_files(sizes: Mapping[str, int], hosts: int) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    share = max(4 * sum(sizes.values()) / hosts, LEAST_BYTES)
    files: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not files or filled >= share or filled + 4 * size > MOST_BYTES:
            files.append([])
            filled = 0
        files[-1].append(name)
        filled += 4 * size
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05d}-of-{len(files):05d}.safetensors": names for number, names in enumerate(files, 1)}


def _to_writer(array: Any, layer: int | None, is_writer: bool) -> Any:
    """A piece of an array, in the memory of the host that writes it. The others only lend their devices."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        piece = replicated_piece(array, layer).block_until_ready()
        return np.asarray(piece) if is_writer else None
    return np.asarray(array if layer is None else array[layer]) if is_writer else None
