"""Finds a model's folder: on disk, in a bucket, or on the Hugging Face hub, where revisions can be pinned.

A PEFT adapter and its base model are presented as one folder of symbolic links.
"""

import concurrent.futures
import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import json
import os
import random
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import huggingface_hub
import safetensors
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import tqdm

from jaxrl_lm.errors import TemporaryError, UserError, is_busy, is_unreachable, say, summarize
from jaxrl_lm.files import as_path, is_remote, list_files, local_copy

T = TypeVar("T")

_CONFIG_FILES = ("config.json", "generation_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (*_VOCABULARY_FILES, "spiece.model", "vocab.txt", "merges.txt", "chat_template.jinja")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# All of a model but its weights. Pickles and Python files are never fetched.
CONFIG_AND_TOKENIZER_FILES = (*_CONFIG_FILES, *_TOKENIZER_FILES, *_TOKENIZER_SETTINGS)
WEIGHT_INDEX = "model.safetensors.index.json"
HEAD_WEIGHTS, HEAD_INFO = "heads.safetensors", "heads.json"  # transformers and PEFT ignore these.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, HEAD_WEIGHTS, HEAD_INFO)
_WEIGHT_FILES = ("model*.safetensors", WEIGHT_INDEX, *ADAPTER_FILES)

ADAPTER_VERSION = "1"  # Of the metadata in the adapters that this package writes.
PEFT_PREFIX = "base_model.model."  # What PEFT puts before the names of the model's tensors.
_PEFT_CLASSIFIERS = {"SEQ_CLS": "PeftModelForSequenceClassification", "TOKEN_CLS": "PeftModelForTokenClassification"}

_COMMIT = re.compile(r"[0-9a-f]{40}")
_RETRY_PAUSES = (2, 5, 15, 45, 90, 180)  # Seconds. In all they outlast the five minutes of the hub's rate limit.
_TRIES_WITHOUT_CONNECTION = 2  # On a machine that is offline, nobody should wait for minutes.
_PINS: list[dict[str, str]] = []  # Not a context variable, since reward functions load models in other threads.


def locate_model(name: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The local folder of the model `name`, downloaded if need be. Without `weights`, only small files are fetched.

    For a PEFT adapter, that is a folder of links to its files and to those of its base. A name on the hub may end in
    `@REVISION`.
    """
    path = _fetch(name, weights)
    if not (path / ADAPTER_CONFIG).is_file():
        return path
    peft = read_json(path / ADAPTER_CONFIG)
    adapter, base_name = _fetch(name, weights=True), _base_of_adapter(peft)
    if any(adapter.glob("model*.safetensors")):
        raise UserError(f"{name} holds both a whole model and an adapter. Move one of them to another folder.")
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{name} has no {ADAPTER_WEIGHTS}. Pickled weights are never opened; convert them first.")
    try:
        base = _fetch(base_name, weights) if isinstance(base_name, str) and base_name else None
        if base is None or (base / ADAPTER_CONFIG).is_file():
            raise UserError(f"{base_name!r} is not a whole model.")
    except TemporaryError:
        raise
    except UserError as error:
        fix = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        raise UserError(f"The base of the adapter {name} cannot be used. {error} {fix}") from error
    hf = read_json(base / "config.json")
    if hf.get("model_type") == "distilbert":
        raise UserError(f"{name} adapts a DistilBERT, which takes no adapter here. Merge it into its base with PEFT.")
    return _linked_folder(adapter, base, _adapted_config(adapter, peft.get("task_type"), hf))


def download_size(name: str | os.PathLike[str]) -> int:
    """The bytes of weights that `locate_model` downloads into an empty cache. A local folder takes none."""
    sizes: dict[str, int] = {}
    if is_remote(name):
        sizes = {file: x["size"] for file, x in list_files(as_path(name)).items()}
    elif _is_on_hub(name):
        repository, revision = _split_revision(os.fspath(name))
        api = huggingface_hub.HfApi()
        with _hub_errors(name):
            entries = retry_hub_request(lambda: list(api.list_repo_tree(repository, revision=revision)), repository)
        sizes = {x.path: x.size for x in entries if isinstance(x, huggingface_hub.hf_api.RepoFile)}
    own = sum(size for file, size in sizes.items() if any(fnmatch.fnmatchcase(file, x) for x in _WEIGHT_FILES))
    adapter = locate_model(name, weights=False) / ADAPTER_CONFIG
    return own + (download_size(_base_of_adapter(read_json(adapter))) if adapter.is_file() else 0)


def _is_on_hub(name: str | os.PathLike[str]) -> bool:
    return not is_remote(name) and not as_path(name).is_dir()


def _fetch(name: str | os.PathLike[str], weights: bool) -> Path:
    patterns = (*CONFIG_AND_TOKENIZER_FILES, ADAPTER_CONFIG, *(_WEIGHT_FILES if weights else ()))
    path = local_copy(as_path(name), patterns)
    if not path.is_dir():
        with _hub_errors(name):
            path = _download(*_split_revision(os.fspath(name)), patterns)
        _pin(os.fspath(name), path.name)  # The hub's cache names each snapshot by its commit.
    if not (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).is_file():
        hint = f" For a training run, use {path / 'model'}." if (path / "model" / "config.json").is_file() else ""
        raise UserError(f"{name} has no config.json, so it is not a Hugging Face model folder.{hint}")
    return path


@functools.cache
def _download(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    options: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns), "tqdm_class": _DelayedBar}
    return Path(retry_hub_request(lambda: huggingface_hub.snapshot_download(repository, **options), repository))


class _DelayedBar(tqdm):
    """A progress bar that stays hidden if the files are in the cache already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False})


@contextlib.contextmanager
def _hub_errors(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except HFValidationError as error:
        raise UserError(f"The model folder {name} does not exist. Give a folder or a hub name.") from error
    except Exception as error:  # The hub's client passes on the exceptions of its HTTP library.
        raise UserError(
            f"The model {name} is not a folder and could not be fetched from the hub ({summarize(error)}). "
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from error


def retry_hub_request(request: Callable[[], T], name: str) -> T:
    """Repeats `request`, with backoff, while the hub is busy or out of reach. Other errors pass through."""
    tries = 0
    while True:
        try:
            return request()
        except Exception as error:  # The hub's client passes on the exceptions of its HTTP library.
            if not (is_busy(error) or is_unreachable(error)):
                raise
            tries += 1
            if tries > len(_RETRY_PAUSES) or (not is_busy(error) and tries >= _TRIES_WITHOUT_CONNECTION):
                raise TemporaryError(
                    f"{name} is not a folder and could not be fetched from the hub ({summarize(error)}). "
                    "Check the name and the network, or try again later."
                ) from error
            pause = _RETRY_PAUSES[tries - 1] * random.SystemRandom().uniform(1, 1.25)  # Hosts must not all ask at once.
            say(f"The hub did not give {name} ({summarize(error)}). Trying again in {pause:.0f} s.")
            time.sleep(pause)


@contextlib.contextmanager
def pin_revisions(commits: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Makes each name on the hub stand for one commit: the given one, or else the first that is read.

    Yields the commits by name, which grow as repositories are read.
    """
    _PINS.append(dict(commits))
    try:
        yield _PINS[-1]
    finally:
        _PINS.pop()


def pinned_commits() -> dict[str, str]:
    return dict(_PINS[-1]) if _PINS else {}


def dataset_key(repository: str, revision: str | None) -> str:
    """The name under which a data set's commit is pinned."""
    return f"datasets/{repository}" + (f"@{revision}" if revision else "")


def dataset_revision(repository: str, revision: str | None) -> str | None:
    """The commit at which to read a data set. It is `revision` itself if the hub does not say."""
    name, api = dataset_key(repository, revision), huggingface_hub.HfApi()
    if name not in pinned_commits():
        try:
            info = retry_hub_request(lambda: api.dataset_info(repository, revision=revision), repository)
        except Exception:  # The reader may have the data set in its cache. If not, its own error says more.
            return revision
        _pin(name, info.sha or "")
    return pinned_commits().get(name, revision)


def _pin(name: str, commit: str) -> None:
    if _PINS and _COMMIT.fullmatch(commit):
        _PINS[-1].setdefault(name, commit)


def _split_revision(name: str) -> tuple[str, str | None]:
    """The repository and the revision that `NAME` or `NAME@REVISION` stands for. A pinned commit takes precedence."""
    repository, _, revision = name.partition("@")
    return repository, pinned_commits().get(name) or revision or None


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {summarize(error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def open_safetensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "np")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} cannot be read ({summarize(error)}). Fetch or copy it again.") from error


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / WEIGHT_INDEX).is_file():
        files = read_json(folder / WEIGHT_INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise UserError(
                f"{folder / WEIGHT_INDEX} needs a weight_map from tensors to files. Fetch or copy it again."
            )
        return sorted({folder / Path(name).name for name in files.values()})
    raise UserError(
        f"{folder} has no model.safetensors. Pickled weights such as pytorch_model.bin are never opened; "
        "convert them to safetensors first."
    )


def copy_config_and_tokenizer(source: Path, target: Path) -> None:
    """Makes `target` a folder with just the config and tokenizer files of `source`."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for name in CONFIG_AND_TOKENIZER_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)


def adapter_metadata(file: Path) -> dict[str, str]:
    """The metadata of an adapter's weights. Those that this package wrote name their base and its digest."""
    metadata = open_safetensors(file).metadata() or {}
    if "base_digest" in metadata and metadata.get("format_version") != ADAPTER_VERSION:
        raise UserError(f"{file} is not of format version {ADAPTER_VERSION}, the last that this release reads.")
    return metadata


def _base_of_adapter(peft: Mapping[str, Any]) -> Any:
    """The model that an adapter's config names, with its revision if it is on the hub and has one."""
    name, revision = peft.get("base_model_name_or_path"), peft.get("revision")
    return f"{name}@{revision}" if revision and isinstance(name, str) and _is_on_hub(name) else name


def _adapted_config(adapter: Path, task: object, hf: Mapping[str, Any]) -> dict[str, Any] | None:
    """The base's config `hf` with the changes that an adapter for scoring makes, or None if it makes none."""
    metadata = adapter_metadata(adapter / ADAPTER_WEIGHTS)
    if "scoring" in metadata:
        changes = json.loads(metadata["scoring"])
    elif isinstance(task, str) and task in _PEFT_CLASSIFIERS:
        file = open_safetensors(adapter / ADAPTER_WEIGHTS)  # It holds the classifier's output layer in full.
        outputs = sorted({f"{PEFT_PREFIX}score.weight", f"{PEFT_PREFIX}classifier.weight"}.intersection(file.keys()))
        if not outputs:
            raise UserError(f"{adapter} has task_type={task}, but no output layer. Add that to modules_to_save.")
        count = file.get_slice(outputs[-1]).get_shape()[0]
        changes = {"architectures": [_PEFT_CLASSIFIERS[task]]}
        if len(hf.get("id2label") or ()) != count:
            changes |= {"id2label": {str(i): f"LABEL_{i}" for i in range(count)}, "num_labels": count}
    else:
        return None
    return {**hf, **changes} | ({"text_config": hf["text_config"] | changes} if hf.get("text_config") else {})


def _linked_folder(adapter: Path, base: Path, config: Mapping[str, Any] | None) -> Path:
    """A folder of links to the files of both. The adapter's tokenizer, and any `config`, replace the base's."""
    own = {x for x in (*CONFIG_AND_TOKENIZER_FILES, *ADAPTER_FILES) if x != "config.json" and (adapter / x).is_file()}
    replaced = {*ADAPTER_FILES, *(["config.json"] if config else [])}
    if own.intersection(_VOCABULARY_FILES):
        replaced |= {*_TOKENIZER_FILES, *_TOKENIZER_SETTINGS}
    files = {x.name: x for x in base.iterdir() if x.is_file() and x.name not in replaced}
    files |= {name: adapter / name for name in own}
    links = sorted((name, file.resolve()) for name, file in files.items())
    key = hashlib.sha256(repr((links, config)).encode()).hexdigest()[:16]
    folder = Path(_links_root().name, key, adapter.resolve().name)
    if not folder.exists():
        folder.mkdir(parents=True)
        for name, file in links:
            (folder / name).symlink_to(file)
        if config:
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return folder


@functools.cache
def _links_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jaxrl-lm-adapters-")


def base_model_name(path: str | os.PathLike[str]) -> str:
    """The hub name or absolute path of the model at `path` or, if that is an adapter, of its base."""
    file = locate_model(path, weights=False) / ADAPTER_CONFIG
    name = _base_of_adapter(read_json(file)) if file.is_file() else os.fspath(path)
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


@dataclasses.dataclass(frozen=True)
class BaseModel:
    """The frozen weights beneath an adapter. A run never copies them, so it identifies them by a digest."""

    name: str
    digest: str  # Of the config and of every byte of the weights.
    revision: str | None = dataclasses.field(default=None, compare=False)  # The commit, if the model is on the hub.

    @classmethod
    def at(cls, name: str) -> Self:
        """Hashes the model `name` as it is now."""
        folder = locate_model(name)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            parts = list(pool.map(lambda file: _file_digest(file, _file_version(file)), weight_files(folder)))
        described = json.dumps([read_json(folder / "config.json"), parts], sort_keys=True)
        digest = hashlib.sha256(described.encode()).hexdigest()
        if not _is_on_hub(name):
            return cls(name, digest)
        return cls(_split_revision(name)[0], digest, folder.name if _COMMIT.fullmatch(folder.name) else None)

    def folder(self) -> Path:
        """Locates the model, and refuses it if it has changed."""
        source = f"{self.name}@{self.revision}" if self.revision and _is_on_hub(self.name) else self.name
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


def _file_version(file: Path) -> tuple[int, ...]:
    """A cache key that any write to the file changes."""
    try:
        status = file.stat()
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}). Fetch or copy it again.") from error
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _file_digest(file: Path, version: tuple[int, ...]) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
