"""Writes a model that may have an adapter: merged into a Hugging Face folder, or as a PEFT adapter."""

import functools
import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import fetch, on_leader, on_leader_with
from jaxrl_lm.models._base import BaseModel
from jaxrl_lm.models._config import DecoderConfig
from jaxrl_lm.models._decoder import Params
from jaxrl_lm.models._families import FAMILIES, text_part
from jaxrl_lm.models._head_meanings import HeadInfos, write_head_info
from jaxrl_lm.models._heads import save_heads
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._layers import LORA_A, LORA_B, LORA_LINK
from jaxrl_lm.models._lora import (
    Lora,
    base_params,
    find_lora,
    is_named,
    linear_layers,
    lora_factors,
    short_name,
    without_adapter,
)
from jaxrl_lm.models._overlay import ADAPTER_CONFIG, ADAPTER_WEIGHTS, VERSION, WRAPPER
from jaxrl_lm.models._peft import tensor_names, within_multimodal
from jaxrl_lm.models._scoring import SECTION, Scoring, as_tensors, head_name, write_scoring
from jaxrl_lm.models._shards import Tensor, drafted, write_shards
from jaxrl_lm.models._tensors import to_host, write_file
from jaxrl_lm.models._tokenizer_files import write_native
from jaxrl_lm.models._weights import (
    Part,
    copy_config_and_tokenizer,
    open_body,
    stored_parts,
    stored_place,
    write_stop_ids,
)

EXPORT_DTYPES = ("float32", "bfloat16", "float16", "auto")  # The last is the model's own.
_TASKS = {Scoring.REWARD: "SEQ_CLS", Scoring.PROCESS: "TOKEN_CLS"}


def save_merged(
    target: Path,
    source: Path,
    config: DecoderConfig,
    params: Params,
    base: BaseModel | None,
    meanings: HeadInfos,
    dtype: str = "float32",
) -> None:
    """Writes a folder that transformers loads, with any adapter added tensor by tensor. All hosts call this together.

    Args:
      target: a local folder or one in a bucket.
      source: has the config and the tokenizer.
      config: of the decoder.
      params: heads that transformers has no place for get a file of their own, in float32.
      base: its files stand in for the frozen leaves of `params`, which may be rounded or abstract.
      meanings: of the heads.
      dtype: one of `EXPORT_DTYPES`.
    """
    dtype = on_leader(lambda: _own_dtype(source)) if dtype == "auto" else dtype
    tensors = _merged_tensors(config, params, base, dtype)
    heads = None if config.classifier else params.get("heads")
    with drafted(target) as draft:
        on_leader_with(heads, lambda lent: _describe(draft, source, config, lent, meanings, dtype))
        # Where there is no index, vLLM takes every safetensors file for the model's weights.
        write_shards(draft, target, tensors, jnp.dtype(dtype).itemsize, always_index=heads is not None)


def _own_dtype(source: Path) -> str:
    """The one that the model's config names, or else float32."""
    hf = read_json(source / "config.json")
    named = [part.get(key) for part in (hf, text_part(hf)) for key in ("dtype", "torch_dtype")]
    return next((name for name in named if name in EXPORT_DTYPES and name != "auto"), "float32")


def _describe(
    folder: Path, source: Path, config: DecoderConfig, heads: Params | None, meanings: HeadInfos, dtype: str
) -> None:
    """Makes `folder`, with all of a model but its weights."""
    copy_config_and_tokenizer(source, folder)
    write_native(folder)
    hf = {key: x for key, x in text_part(read_json(source / "config.json")).items() if key not in ("auto_map", SECTION)}
    hf |= {"architectures": [FAMILIES[config.family].language_model], "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(hf, indent=2) + "\n")
    if config.scoring:
        write_scoring(folder, config.family, config.scoring)
    if not config.classifier:
        write_stop_ids(folder)
    if heads is not None:
        save_heads(folder, heads)
    write_head_info(folder, meanings)


def _merged_tensors(config: DecoderConfig, params: Params, base: BaseModel | None, dtype: str) -> dict[str, Tensor]:
    """An adapter is added in float32, so that a weight is rounded once."""
    factors = jax.tree.map(to_host, fetch(lora_factors(params)))
    open_base = functools.cache(lambda: _from_files(base, config, params) if base else None)

    def merged(part: Part, weight: np.ndarray) -> np.ndarray:
        path, layer = part.path, part.layer
        if path[-1] == "kernel" and (link := params["layers"][path[1]].get(LORA_LINK)):
            a, b = factors["layers"][link.owner][LORA_A][layer], factors["layers"][path[1]][LORA_B][layer]
            weight = weight + a @ b * np.float32(link.alpha / len(b))
        return weight.T if part.transposed else weight

    def make(name: str, parts: Sequence[Part], pieces: Sequence[np.ndarray]) -> np.ndarray:
        read = open_base()
        weights = [read(x.path, x.array, x.layer) for x in parts] if read else map(to_host, pieces)
        return _rounded(name, np.concatenate(list(map(merged, parts, weights)), -1), dtype)

    tensors = {}
    for name, parts in stored_parts(config, without_adapter(params)).items():
        size = sum(math.prod(x.array.shape[x.layer is not None :]) for x in parts)
        pieces = [] if base else [(x.array, x.layer) for x in parts]
        tensors[name] = Tensor(size, pieces, functools.partial(make, name, parts))
    if config.classifier:
        for name, x in as_tensors(config.family, config.classifier, fetch(params["heads"]["value"])).items():
            tensors[name] = Tensor(x.size, [(_rounded(name, x, dtype), None)], operator.itemgetter(0))
    return tensors


def _rounded(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and np.abs(tensor).max() > np.finfo(np.float16).max:
        raise UserError(f"The tensor {name} has numbers too large for float16. Export in bfloat16 or float32.")
    return tensor.astype(jnp.dtype(dtype), copy=False)


def matches_base(config: DecoderConfig, params: Params, base: BaseModel) -> bool:
    """Whether the frozen leaves of `params` are still those of `base`, apart from rounding to their dtypes."""
    stored = _from_files(base, config, params)
    return all(
        np.array_equal(to_host(stored(path, x, layer).astype(x.dtype)), to_host(x if layer is None else x[layer]))
        for path, x in flatten_dict(base_params(params)).items()
        for layer in (range(len(x)) if path[0] == "layers" else [None])
    )


def _from_files(base: BaseModel, config: DecoderConfig, params: Params) -> Callable[..., np.ndarray]:
    """A function that reads from the base's files one layer of a stacked parameter, or the whole of another."""
    read = open_body(base.folder(), config, base_params(params))

    def take(path: tuple[str, ...], array: Any, layer: int | None) -> np.ndarray:
        index = (slice(None),) * array.ndim
        return read(path, index) if layer is None else read(path, (slice(layer, layer + 1), *index[1:]))[0]

    return take


def save_adapter(
    target: Path, source: Path, config: DecoderConfig, params: Params, base: BaseModel, meanings: HeadInfos
) -> None:
    """Writes the adapter and the heads of `params` as a folder that PEFT loads, with the tokenizer of `source`."""
    if Path(base.name).is_dir():  # The base is not needed, but PEFT would take whatever lies in its place.
        base.folder()
    lora, is_multimodal = find_lora(params), "text_config" in read_json(source / "config.json")
    assert lora is not None
    pieces: dict[str, dict[int, np.ndarray]] = {}
    for path, x in flatten_dict(lora_factors(params)).items():
        part = stored_place(config, (*path[:-1], "kernel")).part
        for name, factor in zip(tensor_names(config, path), to_host(x), strict=True):
            pieces.setdefault(within_multimodal(name) if is_multimodal else name, {})[part] = factor.T
    tensors = {name: np.concatenate([x for _, x in sorted(parts.items())]) for name, parts in pieces.items()}
    peft = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": _targets(config, params, lora, is_multimodal),
        "fan_in_fan_out": not stored_place(config, ("layers", lora.layers[0], "kernel")).transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    partial = target.with_name(f".{target.name}.partial")
    copy_config_and_tokenizer(source, partial)
    write_native(partial)
    metadata = {"format": "pt", "format_version": VERSION, "base": base.name, "base_digest": base.digest}
    if config.scoring:
        metadata["scoring"] = json.dumps(write_scoring(partial, config.family, config.scoring))
    if scoring := config.classifier:
        tensors |= as_tensors(config.family, scoring, params["heads"]["value"])
        peft |= {"task_type": _TASKS[scoring.task], "modules_to_save": [head_name(config.family, scoring)]}
    elif "heads" in params:
        save_heads(partial, params["heads"])
    write_head_info(partial, meanings)
    if not config.classifier:
        write_stop_ids(partial, always_generation_config=True)
    (partial / "config.json").unlink()  # With it, transformers would look for a whole model here.
    write_file(partial / ADAPTER_WEIGHTS, {WRAPPER + k: np.ascontiguousarray(x) for k, x in tensors.items()}, metadata)
    (partial / ADAPTER_CONFIG).write_text(json.dumps(peft, indent=2) + "\n")
    target.mkdir(exist_ok=True)
    for file in sorted(partial.iterdir(), key=lambda x: x.name == ADAPTER_CONFIG):  # That file makes it an adapter.
        file.replace(target / file.name)
    partial.rmdir()


def _targets(config: DecoderConfig, params: Params, lora: Lora, is_multimodal: bool) -> list[str] | str:
    """The shortest names that pick out just these layers. Servers know those best."""
    modules = {name: x[0] for name, x in linear_layers(config, params).items()}
    full = sorted({short_name(modules[name]) for name in lora.layers})
    if is_multimodal:  # The image encoder has layers of the same names.
        return rf".*language_model\..*\.({'|'.join(map(re.escape, full))})"
    last = sorted({x.rpartition(".")[2] for x in full})
    return last if tuple(name for name, x in modules.items() if is_named(x, last)) == lora.layers else full
