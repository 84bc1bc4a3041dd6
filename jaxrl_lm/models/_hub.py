"""Finds a model's folder, on disk or on the Hugging Face hub, and reads its JSON files."""

import contextlib
import fnmatch
import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import tqdm

from jaxrl_lm.errors import TemporaryError, UserError, summarize
from jaxrl_lm.files import as_path, is_remote, list_files, local_copy
from jaxrl_lm.models._overlay import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, adapted_config, linked_folder
from jaxrl_lm.models._revisions import pin, retry_hub_request, split_revision

# Everything but the weights. Pickles and Python files are never fetched.
CONFIG_AND_TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", *ADAPTER_FILES)


def locate_model(name: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The folder of the model `name`, downloaded if need be. Without `weights`, only its small files are fetched.

    For a PEFT adapter, that is a folder of links to its files and to those of its base. A name on the hub may end in
    `@REVISION`.
    """
    path = _fetch(name, weights)
    if not (path / ADAPTER_CONFIG).is_file():
        return path
    path, peft = _fetch(name, True), read_json(path / ADAPTER_CONFIG)
    base = base_of_adapter(peft)
    if any(path.glob("model*.safetensors")):
        raise UserError(f"{name} holds both a whole model and an adapter. Move one of them to another folder.")
    if not (path / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{name} has no {ADAPTER_WEIGHTS}. Pickled weights are never opened; convert them first.")
    try:
        if not isinstance(base, str) or not base or ((folder := _fetch(base, weights)) / ADAPTER_CONFIG).is_file():
            raise UserError(f"{base!r} is not a whole model.")
    except TemporaryError:
        raise
    except UserError as error:
        fix = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        raise UserError(f"The base of the adapter {name} cannot be used. {error} {fix}") from error
    if (hf := read_json(folder / "config.json")).get("model_type") == "distilbert":
        raise UserError(f"{name} adapts a DistilBERT, which takes no adapter here. Merge it into its base with PEFT.")
    return linked_folder(path, folder, CONFIG_AND_TOKENIZER_FILES, adapted_config(path, peft.get("task_type"), hf))


def base_of_adapter(peft: Mapping[str, Any]) -> Any:
    """The model that an adapter's config names, with its revision if it is on the hub and has one."""
    name, revision = peft.get("base_model_name_or_path"), peft.get("revision")
    return f"{name}@{revision}" if revision and isinstance(name, str) and is_on_hub(name) else name


def is_on_hub(name: str | os.PathLike[str]) -> bool:
    return not is_remote(name) and not as_path(name).is_dir()


def download_size(name: str | os.PathLike[str]) -> int:
    """The bytes of weights that `locate` downloads on a machine with an empty cache. A local folder takes none."""
    sizes: dict[str, int] = {}
    if is_remote(name):
        sizes = {file: x["size"] for file, x in list_files(as_path(name)).items()}
    elif is_on_hub(name):
        repository, revision = split_revision(os.fspath(name))
        api = huggingface_hub.HfApi()
        with _explained(name):
            entries = retry_hub_request(lambda: list(api.list_repo_tree(repository, revision=revision)), repository)
        sizes = {x.path: x.size for x in entries if isinstance(x, huggingface_hub.hf_api.RepoFile)}
    own = sum(size for file, size in sizes.items() if any(fnmatch.fnmatchcase(file, x) for x in _WEIGHT_FILES))
    adapter = locate_model(name, weights=False) / ADAPTER_CONFIG
    return own + (download_size(base_of_adapter(read_json(adapter))) if adapter.is_file() else 0)


def _fetch(name: str | os.PathLike[str], weights: bool) -> Path:
    patterns = [*CONFIG_AND_TOKENIZER_FILES, ADAPTER_CONFIG, *(_WEIGHT_FILES if weights else ())]
    path = local_copy(as_path(name), patterns)
    if not path.is_dir():
        with _explained(name):
            path = _download(*split_revision(os.fspath(name)), tuple(patterns))
        pin(os.fspath(name), path.name)  # The hub's cache names each snapshot by its commit.
    if not (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).is_file():
        hint = f" For a training run, use {path / 'model'}." if (path / "model" / "config.json").is_file() else ""
        raise UserError(f"{name} has no config.json, so it is not a Hugging Face model folder.{hint}")
    return path


@contextlib.contextmanager
def _explained(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except HFValidationError as error:
        raise UserError(f"The model folder {name} does not exist. Give a folder or a hub name.") from error
    except Exception as error:  # The hub client passes on the exceptions of its HTTP library.
        raise UserError(
            f"The model {name} is not a folder and could not be fetched from the hub ({summarize(error)}). "
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from error


@functools.cache
def _download(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    def request() -> str:
        return huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns), tqdm_class=_LateBar
        )

    return Path(retry_hub_request(request, repository))


class _LateBar(tqdm):
    """Stays hidden if the files are in the cache already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False})


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {summarize(error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content
