"""Reads safetensors files slice by slice, and writes them. No other weight format is opened."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._overlay import ADAPTER_FILES

INDEX = "model.safetensors.index.json"


class Tensors:
    """The tensors of a model folder, by name. Names lose the start that the pattern `prefix` matches."""

    def __init__(self, folder: Path, prefix: str, files: Iterable[Path] | None = None) -> None:
        self.folder = folder
        self._tensors: dict[str, Any] = {}
        for path in files or weight_files(folder):
            try:
                file = safetensors.safe_open(path, "np")
            except (OSError, safetensors.SafetensorError) as error:
                raise UserError(f"{path} cannot be read ({summarize(error)}). Fetch or copy it again.") from error
            self._tensors |= {re.sub(f"^{prefix}", "", x): file.get_slice(x) for x in file.keys()}  # noqa: SIM118

    def names(self) -> set[str]:
        return set(self._tensors)

    def check(self, name: str, shape: tuple[int, ...], config: str = "config.json") -> None:
        if name not in self._tensors:
            raise UserError(f"{self.folder}: the weights lack the tensor {name}, which {config} calls for.")
        if (found := tuple(self._tensors[name].get_shape())) != shape:
            raise UserError(f"{self.folder}: the tensor {name} has the shape {found}, but {config} implies {shape}.")
        if (dtype := self._tensors[name].get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UserError(
                f"{self.folder}: the tensor {name} is stored as {dtype}. Use weights that are not quantised."
            )

    def are_equal(self, first: str, second: str) -> bool:
        """Compares a few rows at a time."""
        shape, other = (self._tensors[name].get_shape() for name in (first, second))
        spans = ((slice(i, min(i + 256, shape[0])),) for i in range(0, shape[0], 256))
        return shape == other and all(np.array_equal(self.read(first, x), self.read(second, x)) for x in spans)

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        return np.asarray(self._tensors[name][index], jnp.float32)


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / INDEX).is_file():
        files = read_json(folder / INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise UserError(f"{folder / INDEX} needs a weight_map from tensors to files. Fetch or copy it again.")
        return sorted({folder / Path(name).name for name in files.values()})
    raise UserError(
        f"{folder} has no model.safetensors. Pickled weights such as pytorch_model.bin are never opened; "
        "convert them to safetensors first."
    )


def fingerprint_weights(folder: Path) -> str | None:
    """A digest of 256 pages spread over each weight file, which any training changes. None if the files are absent."""
    digest, paths = hashlib.sha256(), sorted(folder.glob("model*.safetensors"))
    paths += [folder / name for name in ADAPTER_FILES if paths and (folder / name).is_file()]  # Heads are among them.
    for path in paths:
        with path.open("rb") as file:
            for offset in np.linspace(0, path.stat().st_size, 256, endpoint=False, dtype=np.int64).tolist():
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest() if paths else None


def to_host(array: Any) -> np.ndarray:
    """A device array in float32."""
    return np.asarray(array, np.float32)


def write_file(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata=metadata)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} cannot be written: {summarize(error)}") from error
