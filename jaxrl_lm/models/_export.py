"""Exports a model: as a Hugging Face folder with any adapter merged in, or as a PEFT adapter.

An export is written whole into a staging folder before the target is touched. Its files then move, the config last, so
a folder that has its config is whole. If the move is cut short, the next export to that target finishes it first.
"""

import collections
import contextlib
import functools
import json
import math
import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from jaxrl_lm import files
from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.hosts import fetch, gather, is_sharing, on_leader, on_leader_with, replicated_piece, replicated_stripe
from jaxrl_lm.models import _hub, _lora, _peft
from jaxrl_lm.models._architecture import DecoderConfig, Scoring
from jaxrl_lm.models._heads import HEADS_VERSION, HeadInfos, as_classifier_head, classifier_head_name, head_info_to_json
from jaxrl_lm.models._hub import BaseModel, copy_config_and_tokenizer, read_json
from jaxrl_lm.models._layers import LORA_A, LORA_B, LORA_LINK, Params
from jaxrl_lm.models._locations import TensorLocation, tensor_location
from jaxrl_lm.models._tokenizer import Tokenizer, write_tokenizer_json
from jaxrl_lm.models._weights import backbone_leaves, open_backbone
from jaxrl_lm.models.families._config import (
    OWN_SECTION,
    OWN_SECTION_VERSION,
    classifier_class,
    is_multimodal,
    text_config,
)
from jaxrl_lm.models.families._family import family_of

EXPORT_DTYPES = ("float32", "bfloat16", "float16", "auto")  # The last is the model's own.
# The size of a file of weights, counted in float32. Between the two bounds, there are as many files as hosts.
_MAX_SHARD_BYTES, _MIN_SHARD_BYTES = 5 * 10**9, 5 * 10**8
_GATHERED_BYTES = 2**30  # Of a larger matrix, a device holds about so much at a time.
_PEFT_TASKS = {Scoring.REWARD: "SEQ_CLS", Scoring.PROCESS: "TOKEN_CLS"}
_STALE_FILES = ("model*.safetensors*", _hub.HEAD_WEIGHTS, _hub.HEAD_INFO)  # A new export need not overwrite these.
_MANIFEST = ".manifest.json"  # Lists the files of a staging folder once it is whole, in the order in which they move.


class _Part(NamedTuple):
    """What one of a checkpoint's tensors holds of a parameter."""

    path: tuple[str, ...]
    array: Any
    at: tuple[int, ...]  # The index into its leading axes: nothing, a layer, or a layer and an expert.
    location: TensorLocation


class _LazyTensor(NamedTuple):
    """A tensor that is built only when it is written, by the host that writes it."""

    size: int  # How many numbers it has.
    pieces: Sequence[tuple[Any, int | None]]  # The arrays that it needs, each with a layer, or None for all layers.
    build: Callable[[list[np.ndarray]], np.ndarray]  # Makes the tensor from those pieces.


def default_export_dtype(source: Path, params: Params, compute_dtype: str) -> str:
    """The dtype in which an export stays the model that was trained and measured. `source` has its starting config.

    Weights that start as bfloat16 numbers must move by half a step of that type before a run in bfloat16 sees any
    change. In float32 the unseen changes would act. Other weights start anywhere between two steps, so their rounded
    change is right on average. An adapter is trained apart from its base, and rounding their sum would lose part of it.
    """
    is_rounded = compute_dtype == _configured_dtype(source) == "bfloat16" and _lora.find_lora(params) is None
    return "bfloat16" if is_rounded else "float32"


def save_merged(
    target: Path,
    source: Path,
    config: DecoderConfig,
    params: Params,
    base: BaseModel | None,
    head_info: HeadInfos,
    dtype: str = "float32",
) -> None:
    """Writes a folder that transformers loads, with any adapter added tensor by tensor. All hosts call this together.

    Args:
      target: a local folder or one in a bucket. Files there that are not the model's stay.
      source: a folder with the config and the tokenizer.
      config: of the decoder.
      params: heads that transformers has no place for get a file of their own, in float32.
      base: its files stand in for the frozen leaves of `params`, which may be rounded or abstract.
      head_info: how the heads were trained.
      dtype: one of `EXPORT_DTYPES`.
    """
    if dtype == "auto":
        dtype = on_leader(lambda: _configured_dtype(source))
    tensors = _merged_tensors(config, params, base, dtype)
    heads = None if config.classifier else params.get("heads")
    with _staged_export(target) as (folder, staging):

        def write_small_files(heads: Params | None) -> None:
            hf = text_config(read_json(source / "config.json"))
            hf = {key: x for key, x in hf.items() if key not in ("auto_map", OWN_SECTION)}
            hf |= {"architectures": [family_of(config).causal_lm], "dtype": dtype, "torch_dtype": dtype}
            copy_config_and_tokenizer(source, folder)
            write_tokenizer_json(folder)
            _write_json(folder / "config.json", hf)
            _write_scoring(folder, config)
            if not config.classifier:
                _write_stop_ids(folder)
            _write_heads(folder, heads, head_info)

        on_leader_with(heads, write_small_files)
        # Where there is no index, vLLM takes every safetensors file for the model's weights.
        _write_shards(folder, staging, tensors, jnp.dtype(dtype).itemsize, always_index=heads is not None)


def save_adapter(
    target: Path, source: Path, config: DecoderConfig, params: Params, base: BaseModel, head_info: HeadInfos
) -> None:
    """Writes the adapter and the heads as a folder that PEFT loads. One host calls this. See `save_merged`."""
    if Path(base.name).is_dir():  # The base is not needed, but PEFT would load whatever has taken its place.
        base.folder()
    lora, has_towers = _lora.find_lora(params), is_multimodal(read_json(source / "config.json"))
    assert lora is not None
    tensors = _peft.peft_tensors(config, params, has_towers, _to_host)
    peft = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        **_peft.peft_targets(config, lora, has_towers),
        "fan_in_fan_out": not family_of(config).names.transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    metadata = {"format": "pt", "format_version": _hub.ADAPTER_VERSION, "base": base.name, "base_digest": base.digest}
    with _staged_export(target) as (folder, _):
        copy_config_and_tokenizer(source, folder)
        write_tokenizer_json(folder)
        if changes := _write_scoring(folder, config):
            metadata["scoring"] = json.dumps(changes)
        if config.classifier:
            tensors |= as_classifier_head(config, params["heads"]["value"])
            peft |= {
                "task_type": _PEFT_TASKS[config.classifier.task],
                "modules_to_save": [classifier_head_name(config)],
            }
        else:
            _write_stop_ids(folder, always_generation_config=True)
        _write_heads(folder, None if config.classifier else params.get("heads"), head_info)
        (folder / "config.json").unlink()  # With it, transformers would look for a whole model here.
        _write_tensors(folder / _hub.ADAPTER_WEIGHTS, {_hub.PEFT_PREFIX + k: x for k, x in tensors.items()}, metadata)
        _write_json(folder / _hub.ADAPTER_CONFIG, peft)


def matches_base(config: DecoderConfig, params: Params, base: BaseModel) -> bool:
    """Whether the frozen leaves of `params` are still those of `base`, apart from rounding to their dtypes."""
    read = _base_reader(base, config, params)
    return all(
        np.array_equal(_to_host(read(path, x, at).astype(x.dtype)), _to_host(x[at[0]] if at else x))
        for path, x in flatten_dict(_lora.base_params(params)).items()
        for at in np.ndindex(x.shape[:1] if path[0] == "layers" else ())
    )


@contextlib.contextmanager
def _staged_export(target: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a local folder to fill and the staging folder, which differ only in a bucket. Then replaces `target`."""
    is_remote = files.is_remote(target)
    if is_remote or on_leader(lambda: target.exists() and any(target.iterdir())):
        staging = target / ".partial"  # Inside, so that it stays with the target if that is moved.
        on_leader(lambda: _move_into_place(staging, target))
    else:
        staging = files.partial_path(target)  # Outside, so that the target appears all at once.

    def publish() -> None:
        uploading.close()
        if not (is_remote or target.exists()):
            staging.rename(target)
            return
        # The weights move first, so that what is left in the staging folder does not load without its other files.
        names = sorted(files.list_files(staging), key=lambda x: (x in files.MODEL_CONFIGS, "model" not in x, x))
        files.write_atomically(staging / _MANIFEST, json.dumps(names))
        _move_into_place(staging, target)

    with contextlib.ExitStack() as uploading:
        yield uploading.enter_context(files.staged(staging)), staging
        on_leader(publish)


def _move_into_place(staging: Path, target: Path) -> None:
    """Moves a whole staged export into `target`, or discards an unfinished one. Safe to repeat after any failure."""
    with files.explained(target):
        if (staging / _MANIFEST).exists():
            names = json.loads((staging / _MANIFEST).read_text())
            waiting = [name for name in names if (staging / name).exists()]
            stale = {file.name for pattern in _STALE_FILES for file in target.glob(pattern)} - set(names)
            for name in (*reversed(waiting), *stale):  # The old config goes first, so no mixture can be loaded.
                (target / name).unlink(missing_ok=True)
            for name in waiting:
                files.move(staging / name, target / name)
        files.remove(staging)


def _configured_dtype(source: Path) -> str:
    """The dtype that the model's config names, or else float32."""
    hf = read_json(source / "config.json")
    named = [part.get(key) for part in (hf, text_config(hf)) for key in ("dtype", "torch_dtype")]
    return next((name for name in named if name in EXPORT_DTYPES and name != "auto"), "float32")


def _write_scoring(folder: Path, config: DecoderConfig) -> dict[str, Any]:
    """Writes the model's scoring task, if any, into the configs in `folder`. Returns the changes to config.json."""
    scoring = config.scoring
    if scoring is None:
        return {}
    own = {"task": scoring.task, "rubric": scoring.rubric, "step_separator": scoring.step_separator}
    own = {key: x for key, x in own.items() if x is not None}
    changes: dict[str, Any] = {OWN_SECTION: {"format_version": OWN_SECTION_VERSION, **own}}
    if scoring.is_classifier:
        changes |= {
            "architectures": [classifier_class(config)],
            "id2label": dict(enumerate(scoring.labels)),
            "label2id": {name: i for i, name in enumerate(scoring.labels)},
            "num_labels": len(scoring.labels),
            "pad_token_id": scoring.pad_id,
            "token_classification_bias": True,
        }
    _write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    if scoring.pad_token is not None:
        path = folder / "tokenizer_config.json"
        _write_json(path, (read_json(path) if path.is_file() else {}) | {"pad_token": scoring.pad_token})
    return changes


def _write_stop_ids(folder: Path, *, always_generation_config: bool = False) -> None:
    """Makes both configs list every token that ends a reply. A base model's lack the one that ends a turn."""
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    hf = read_json(path)
    # Without a generation config, transformers makes one from these keys of the model's.
    inherited = {k: x for k, x in text_config(hf).items() if k in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = read_json(generation_path) if generation_path.is_file() else inherited
    listed = generation.get("eos_token_id")
    if not isinstance(listed, list):
        listed = [] if listed is None else [listed]
    if missing := sorted(set(Tokenizer(folder).stop_ids) - set(listed)):
        generation["eos_token_id"] = hf["eos_token_id"] = listed + missing
        _write_json(path, hf)
    if missing or always_generation_config:
        _write_json(generation_path, generation)


def _write_heads(folder: Path, heads: Params | None, head_info: HeadInfos) -> None:
    if heads is not None:
        tensors = {name: np.atleast_1d(_to_host(x)) for name, x in flatten_dict(heads, sep=".").items()}
        _write_tensors(folder / _hub.HEAD_WEIGHTS, tensors, {"format_version": str(HEADS_VERSION)})
    if head_info:
        _write_json(folder / _hub.HEAD_INFO, {"format_version": HEADS_VERSION, "heads": head_info_to_json(head_info)})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    try:
        safetensors.numpy.save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, path, metadata)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} cannot be written: {summarize(error)}") from error


def _to_host(array: Any) -> np.ndarray:
    return np.asarray(array, np.float32)


def _merged_tensors(
    config: DecoderConfig, params: Params, base: BaseModel | None, dtype: str
) -> dict[str, _LazyTensor]:
    """The checkpoint's tensors by name. An adapter is added in float32, so that a weight is rounded only once."""
    factors = jax.tree.map(_to_host, fetch(_lora.lora_factors(params)))
    open_base = functools.cache(lambda: _base_reader(base, config, params) if base else None)

    def merged(part: _Part, weight: np.ndarray) -> np.ndarray:
        path, at = part.path, part.at
        if path[0] == "layers" and path[-1] == "kernel" and (link := params["layers"][path[1]].get(LORA_LINK)):
            a, b = factors["layers"][_lora.owner_of(path[1], link)][LORA_A][at], factors["layers"][path[1]][LORA_B][at]
            return weight + a @ b * np.float32(link.alpha / b.shape[-2])
        return weight

    def build(name: str, parts: Sequence[_Part], pieces: Sequence[np.ndarray]) -> np.ndarray:
        read, location = open_base(), parts[0].location
        tensor = np.empty(location.shape, np.float32)
        as_parameter = tensor.swapaxes(-1, -2) if location.transposed else tensor
        for number, part in enumerate(parts):
            weight = read(part.path, part.array, part.at) if read else _to_host(pieces[number][part.at[1:]])
            as_parameter[..., part.location.columns if len(parts) > 1 else slice(None)] = merged(part, weight)
        return _cast(name, tensor, dtype)

    tensors = {}
    for name, parts in _parts_by_tensor(config, _lora.without_adapter(params)).items():
        pieces = [] if base else [(x.array, x.at[0] if x.at else None) for x in parts]
        tensors[name] = _LazyTensor(math.prod(parts[0].location.shape), pieces, functools.partial(build, name, parts))
    if config.classifier:
        for name, x in as_classifier_head(config, fetch(params["heads"]["value"])).items():
            tensors[name] = _LazyTensor(x.size, [(_cast(name, x, dtype), None)], operator.itemgetter(0))
    return tensors


def _parts_by_tensor(config: DecoderConfig, params: Params) -> dict[str, list[_Part]]:
    """For each tensor of the checkpoint, the parameters that it is made of."""
    parts = collections.defaultdict(list)
    for path, array in sorted(backbone_leaves(params).items()):  # All hosts need the same order.
        location = tensor_location(config, path)
        for at, name in zip(np.ndindex(location.lead), location.names, strict=True):
            parts[name].append(_Part(path, array, at, location))
    return parts


def _cast(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and np.abs(tensor).max() > np.finfo(np.float16).max:
        raise UserError(f"The tensor {name} has numbers too large for float16. Export in bfloat16 or float32.")
    return np.ascontiguousarray(tensor, jnp.dtype(dtype))


def _base_reader(base: BaseModel, config: DecoderConfig, params: Params) -> Callable[..., np.ndarray]:
    """A function that reads a parameter from the base's files, at an index into its leading axes."""
    read = open_backbone(base.folder(), config, _lora.base_params(params))

    def read_at(path: tuple[str, ...], array: Any, at: tuple[int, ...]) -> np.ndarray:
        index = (*(slice(i, i + 1) for i in at), *[slice(None)] * (array.ndim - len(at)))
        return read(path, index)[(0,) * len(at)]

    return read_at


def _write_shards(
    folder: Path, staging: Path, tensors: Mapping[str, _LazyTensor], itemsize: int, always_index: bool
) -> None:
    """Writes the weights into the `folder` of a staged export, which the leader has made. All hosts call this.

    The hosts that see the folder take turns at the files, and each holds one file's tensors at a time. A file for a
    bucket is uploaded at once, so that no disk has to hold them all.
    """
    writers = _hosts_that_write(staging)
    host = jax.process_index() if is_sharing() else 0
    sizes = {name: tensor.size for name, tensor in tensors.items()}
    shards = _split_into_shards(sizes, len(writers))

    def write(file: str | None, pieces: dict[str, list[np.ndarray]]) -> None:
        if file is None:
            return
        arrays = {name: tensors[name].build(pieces.pop(name)) for name in shards[file]}
        _write_tensors(folder / file, arrays, {"format": "pt"})
        if files.is_remote(staging):
            files.upload(folder / file, staging / file)
            (folder / file).unlink()

    for first in range(0, len(shards), len(writers)):
        file_of_host = dict(zip(writers, list(shards)[first:], strict=False))
        pieces: dict[str, Any] = {}
        for writer, file in file_of_host.items():
            pieces |= _gather_pieces({name: tensors[name] for name in shards[file]}, writer == host)
        gather(functools.partial(write, file_of_host.get(host), pieces))

    if always_index or len(shards) > 1:
        weight_map = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": itemsize * sum(sizes.values())}, "weight_map": weight_map}
        on_leader(lambda: _write_json(folder / _hub.WEIGHT_INDEX, index))


def _hosts_that_write(staging: Path) -> list[int]:
    """All hosts for a bucket, and otherwise those that see a file of the leader's: one path may be several disks."""
    if files.is_remote(staging) or not is_sharing():
        return list(range(jax.process_count() if is_sharing() else 1))
    probe = staging / on_leader(lambda: f".shared-{uuid.uuid4().hex}")
    on_leader(probe.touch)
    found = gather(probe.exists)
    on_leader(probe.unlink)
    return [host for host, is_found in enumerate(found) if is_found]


def _split_into_shards(sizes: Mapping[str, int], hosts: int) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    enough = max(4 * sum(sizes.values()) / hosts, _MIN_SHARD_BYTES)
    shards: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not shards or filled >= enough or filled + 4 * size > _MAX_SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += 4 * size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": names for number, names in enumerate(shards, 1)}


def _gather_pieces(tensors: Mapping[str, _LazyTensor], is_writer: bool) -> dict[str, list[Any]]:
    """The pieces of each tensor. A layer of experts is gathered once for all of its tensors."""
    distinct = {(id(array), layer): (array, layer) for x in tensors.values() for array, layer in x.pieces}
    gathered = {key: _gather_to_writer(*piece, is_writer) for key, piece in distinct.items()}
    return {name: [gathered[id(array), layer] for array, layer in x.pieces] for name, x in tensors.items()}


def _gather_to_writer(array: Any, layer: int | None, is_writer: bool) -> Any:
    """An array, or a layer of it, in the memory of the host that writes it. The others only join the all-gather."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return _gather_in_stripes(array, layer, is_writer)
    return np.asarray(array if layer is None else array[layer]) if is_writer else None


def _gather_in_stripes(array: Any, layer: int | None, is_writer: bool) -> np.ndarray | None:
    """All-gathers so few rows at a time that a table of embeddings or a layer of experts need not fit on a device."""
    shape = array.shape[layer is not None :]
    wanted = 1 << (math.prod(shape) * array.dtype.itemsize // _GATHERED_BYTES).bit_length()
    stripes = math.gcd(wanted, shape[-2]) if len(shape) > 1 else 1
    if stripes == 1:
        piece = replicated_piece(array, layer).block_until_ready()
        return np.asarray(piece) if is_writer else None
    whole = np.empty(shape, array.dtype) if is_writer else None
    for first in range(stripes):
        stripe = replicated_stripe(array, layer, first, stripes, array.sharding).block_until_ready()
        if whole is not None:
            whole[..., first::stripes, :] = np.asarray(stripe)
    return whole
