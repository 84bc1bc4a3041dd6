"""Moves the decoder's parameters from and to Hugging Face folders, by one table of names for both directions."""

import collections
import dataclasses
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._config import DecoderConfig
from jaxrl_lm.models._decoder import Params
from jaxrl_lm.models._families import text_part
from jaxrl_lm.models._heads import load_heads
from jaxrl_lm.models._hub import CONFIG_AND_TOKENIZER_FILES, read_json
from jaxrl_lm.models._names import NAMINGS, PREFIXES, UNUSED
from jaxrl_lm.models._scoring import has_one_score
from jaxrl_lm.models._tensors import Tensors
from jaxrl_lm.models._tokenizer import Tokenizer

_HEAD = "lm_head.weight"
_OUTPUTS = re.compile(r"(lm_head|score|classifier)\.(weight|bias)")


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a parameter lies in a checkpoint."""

    names: tuple[str, ...]  # One per layer if it is stacked.
    stacked: bool
    transposed: bool
    part: int  # It is number `part` of `parts` equal pieces of the last axis.
    parts: int


def _place(config: DecoderConfig, path: tuple[str, ...]) -> _Place:
    naming = NAMINGS[config.family]
    stacked = path[0] == "layers"
    module = path[stacked]
    name = f"{naming.modules[module]}.{'bias' if path[-1] == 'bias' else 'weight'}"
    names = tuple(f"{naming.layers}.{i}.{name}" for i in range(config.num_layers)) if stacked else (name,)
    fused = [other for other, stored in naming.modules.items() if stored == naming.modules[module]]
    return _Place(names, stacked, naming.transposed and path[-1] == "kernel", fused.index(module), len(fused))


def stored_place(config: DecoderConfig, path: tuple[str, ...]) -> _Place:
    """The place of a layer's parameter, under the names that transformers gives it."""
    place = _place(config, path)
    return dataclasses.replace(place, names=tuple(NAMINGS[config.family].prefix + name for name in place.names))


def load_params(folder: Path, config: DecoderConfig, abstract: Params, seed: int = 0) -> Params:
    """Loads parameters with the dtypes and shardings of `abstract`. Each device's shard is read from the file alone.

    A head that the folder lacks is drawn from `seed`.
    """
    check_classifier_use(folder, config, abstract)
    heads = {"heads": load_heads(folder, config, abstract["heads"], seed)} if "heads" in abstract else {}
    return load_backbone(folder, config, abstract) | heads


def check_classifier_use(folder: Path, config: DecoderConfig, abstract: Params) -> None:
    """A classifier serves only for its one score, as a value head."""
    if config.classifier and not (has_one_score(config.scoring) and set(abstract.get("heads", ())) == {"value"}):
        raise UserError(
            f"{folder} is a classifier, which predicts no tokens. Give it as reward.model, and use a causal language "
            "model here."
        )


def load_backbone(folder: Path, config: DecoderConfig, abstract: Params) -> Params:
    """The parameters without any head."""
    read = open_body(folder, config, abstract)

    def load(path: tuple[str, ...], leaf: Any) -> jax.Array:
        shards: dict[str, np.ndarray] = {}  # Devices that hold the same slice share one reading of it.

        def shard(index: Any) -> np.ndarray:
            if (key := repr(index)) not in shards:
                shards[key] = read(path, index).astype(leaf.dtype)
            return shards[key]

        return jax.make_array_from_callback(leaf.shape, leaf.sharding, shard)

    return unflatten_dict({path: load(path, leaf) for path, leaf in _decoder_leaves(abstract).items()})


def open_body(folder: Path, config: DecoderConfig, abstract: Params) -> Callable[..., np.ndarray]:
    """Checks the files, and gives a function from a parameter's path and a slice per axis to float32 numbers."""
    tensors = Tensors(folder, PREFIXES)
    leaves = _decoder_leaves(abstract)
    places = {path: _place(config, path) for path in leaves}
    for path, place in places.items():
        *rest, last = leaves[path].shape[place.stacked :]
        shape = (*rest, last * place.parts)
        for name in place.names:
            tensors.check(name, shape[::-1] if place.transposed else shape)
    _check_nothing_is_left(tensors, places, but_outputs=config.classifier is not None)
    return lambda path, index: _read_shard(tensors, places[path], leaves[path].shape, index)


def _decoder_leaves(params: Params) -> dict[tuple[str, ...], Any]:
    return {path: x for path, x in flatten_dict(params).items() if path[0] != "heads"}


def _check_nothing_is_left(tensors: Tensors, places: dict[tuple[str, ...], _Place], but_outputs: bool) -> None:
    used = {name for place in places.values() for name in place.names}
    left = {name for name in tensors.names() - used if not UNUSED.fullmatch(name)}
    left = {name for name in left if not (but_outputs and _OUTPUTS.fullmatch(name))}
    if _HEAD in left and tensors.are_equal(_HEAD, places["embedding",].names[0]):
        left.remove(_HEAD)  # A second copy of a tied embedding.
    if left:
        raise UserError(
            f"{tensors.folder}: the weights hold {min(left)}, which the language model in config.json has no place "
            "for. Use a causal language model whose config matches its weights."
        )


def _read_shard(tensors: Tensors, place: _Place, shape: tuple[int, ...], index: tuple[slice, ...] | None) -> np.ndarray:
    assert index is not None
    spans = [slice(*span.indices(size)[:2]) for span, size in zip(index, shape, strict=True)]
    names = place.names[spans.pop(0)] if place.stacked else place.names
    offset = place.part * shape[-1]
    spans[-1] = slice(spans[-1].start + offset, spans[-1].stop + offset)
    if place.transposed:
        pieces = [tensors.read(name, tuple(spans[::-1])).T for name in names]
    else:
        pieces = [tensors.read(name, tuple(spans)) for name in names]
    return np.stack(pieces) if place.stacked else pieces[0]


def copy_config_and_tokenizer(source: Path, target: Path) -> None:
    """Makes `target` a folder with just the config and tokenizer files of `source`."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for name in CONFIG_AND_TOKENIZER_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)


def write_stop_ids(folder: Path, *, always_generation_config: bool = False) -> None:
    """Makes both configs list every token that ends a reply. A base model's lack the one that ends a turn."""
    stop_ids = set(Tokenizer(folder).stop_ids)
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    hf = read_json(path)
    # Without a generation config, transformers makes one from these keys of the model's.
    inherited = {key: x for key, x in text_part(hf).items() if key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = read_json(generation_path) if generation_path.is_file() else inherited
    listed = generation.get("eos_token_id")
    listed = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if missing := sorted(stop_ids - set(listed)):
        generation["eos_token_id"] = hf["eos_token_id"] = listed + missing
        path.write_text(json.dumps(hf, indent=2) + "\n")
    if missing or always_generation_config:
        generation_path.write_text(json.dumps(generation, indent=2) + "\n")


class Part(NamedTuple):
    """What one parameter gives to a tensor of a checkpoint."""

    path: tuple[str, ...]
    array: Any
    layer: int | None  # Of a stacked parameter.
    transposed: bool


def stored_parts(config: DecoderConfig, params: Params) -> dict[str, list[Part]]:
    """By the name that transformers gives a tensor, the parts that follow each other along its last axis."""
    parts: dict[str, dict[int, Part]] = collections.defaultdict(dict)
    for path, array in sorted(_decoder_leaves(params).items()):  # All hosts need the same order.
        place = _place(config, path)
        for layer, short in enumerate(place.names):
            name = short if short == _HEAD else NAMINGS[config.family].prefix + short
            parts[name][place.part] = Part(path, array, layer if place.stacked else None, place.transposed)
    return {name: [own[number] for number in sorted(own)] for name, own in parts.items()}
