"""Shows a PEFT adapter and its base as one model folder, made of links."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors

from jaxrl_lm.errors import UserError, summarize

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD_MEANINGS = "heads.json"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "heads.safetensors", HEAD_MEANINGS)
WRAPPER = "base_model.model."  # What PEFT puts before the model's own names.
_OUTPUT_LAYERS = ("score", "classifier")  # A classifier's adapter holds one of these in full.
VERSION = "1"  # Of the metadata in the adapters that are written here.
_CLASSES = {"SEQ_CLS": "PeftModelForSequenceClassification", "TOKEN_CLS": "PeftModelForTokenClassification"}
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def adapted_config(adapter: Path, task: object, hf: Mapping[str, Any]) -> dict[str, Any] | None:
    """The base's config `hf` as an adapter for scoring changes it. None if the adapter changes nothing in it."""
    metadata, shapes = read_header(adapter / ADAPTER_WEIGHTS)
    if "scoring" in metadata:
        changes = json.loads(metadata["scoring"])
    elif isinstance(task, str) and task in _CLASSES:
        count = next((shapes[x][0] for name in _OUTPUT_LAYERS if (x := f"{WRAPPER}{name}.weight") in shapes), None)
        if count is None:
            raise UserError(f"{adapter} has task_type={task}, but no output layer. Add that to modules_to_save.")
        changes = {"architectures": [_CLASSES[task]]}
        if len(hf.get("id2label") or ()) != count:
            changes |= {"id2label": {str(i): f"LABEL_{i}" for i in range(count)}, "num_labels": count}
    else:
        return None
    return {**hf, **changes} | ({"text_config": hf["text_config"] | changes} if hf.get("text_config") else {})


def read_header(file: Path) -> tuple[dict[str, str], dict[str, list[int]]]:
    """An adapter's metadata, and the shapes of its tensors."""
    try:
        opened = safetensors.safe_open(file, "np")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} cannot be read ({summarize(error)}). Fetch or copy it again.") from error
    metadata = opened.metadata() or {}
    if "base_digest" in metadata and metadata.get("format_version") != VERSION:
        raise UserError(f"{file} is not of format version {VERSION}, the last that this release reads.")
    return metadata, {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118


def linked_folder(adapter: Path, base: Path, description: Collection[str], config: Mapping[str, Any] | None) -> Path:
    """The base's files and the adapter's. A tokenizer beside the adapter replaces the base's, as does a `config`."""
    own = {x for x in (*description, *ADAPTER_FILES) if x != "config.json" and (adapter / x).is_file()}
    replaced = set(description) - {"config.json", "generation_config.json"} if own & set(_VOCABULARIES) else set()
    replaced |= {*ADAPTER_FILES, *(["config.json"] if config else [])}
    files = {x.name: x for x in base.iterdir() if x.is_file() and x.name not in replaced}
    links = sorted((name, x.resolve()) for name, x in (files | {name: adapter / name for name in own}).items())
    key = hashlib.sha256(repr((links, config)).encode()).hexdigest()[:16]
    folder = Path(_root().name, key, adapter.resolve().name)
    if not folder.exists():
        folder.mkdir(parents=True)
        for name, file in links:
            (folder / name).symlink_to(file)
        if config:
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return folder


@functools.cache
def _root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jaxrl-lm-adapters-")
