"""Reads adapters in PEFT's format. Whatever would change their outputs and is not reproduced is refused by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._base import BaseModel
from jaxrl_lm.models._config import DecoderConfig, require
from jaxrl_lm.models._decoder import Params
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._layers import LORA_A
from jaxrl_lm.models._lora import Lora, is_named, linear_layers, lora_factors
from jaxrl_lm.models._names import PREFIXES, UNUSED
from jaxrl_lm.models._overlay import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WRAPPER, read_header
from jaxrl_lm.models._scoring import head_name
from jaxrl_lm.models._tensors import Tensors
from jaxrl_lm.models._weights import stored_place

_FOLLOWED = {"peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "target_modules"}
_WITHOUT_EFFECT = {"auto_mapping", "eva_config", "fan_in_fan_out", "inference_mode", "lora_dropout", "megatron_core"}
_WITHOUT_EFFECT |= {"peft_version", "qalora_group_size", "runtime_config", "ensure_weight_tying"}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "task_type": (None, "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # Others, such as PiSSA, change the base.
}


def read_lora(folder: Path, config: DecoderConfig, abstract: Params) -> Lora | None:
    """The settings of the adapter in `folder`, if there is one. `abstract` are the parameters of its base."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    path = (folder / ADAPTER_CONFIG).resolve()
    peft = read_json(path)
    try:
        require(peft, peft_type="LORA")
        if config.classifier:  # It names the output layer. Any other layer's tensors are refused as they are read.
            peft.pop("modules_to_save", None)
        for key, x in peft.items():
            is_off = x is None or x is False or x in ([], {})
            if key not in _FOLLOWED | _WITHOUT_EFFECT and not (x in _CHOICES[key] if key in _CHOICES else is_off):
                raise ValueError(f"the setting {key}={x!r} is not supported")
        rank, alpha = peft["r"], float(peft["lora_alpha"])
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"r={rank!r} is not a rank")
        layers = _targeted(linear_layers(config, abstract), peft["target_modules"])
    except KeyError as error:
        raise UserError(f"{path}: the setting {error} is missing.") from error
    except (TypeError, ValueError, re.error) as error:
        raise UserError(f"{path}: {error}. Merge the adapter into its base with PEFT, and use that model.") from error
    return Lora(rank, alpha * rank**0.5 if peft.get("use_rslora") else alpha, layers)


def _targeted(layers: Mapping[str, list[str]], targets: Any) -> tuple[str, ...]:
    def is_target(module: str) -> bool:
        spellings = module, within_multimodal(module)
        if isinstance(targets, str):
            return targets == "all-linear" or any(re.fullmatch(targets, x) for x in spellings)
        return any(is_named(x, targets) for x in spellings)

    found = {name: set(map(is_target, modules)) for name, modules in layers.items()}
    if {True, False} in found.values() or {True} not in found.values():
        raise ValueError(f"target_modules={targets!r} must name linear layers, and the same ones in every block")
    return tuple(name for name, x in found.items() if x == {True})


def within_multimodal(module: str) -> str:
    """The name that a module has where the language model is one part of a larger one."""
    return module.replace("model.", "model.language_model.", 1)


def tensor_names(config: DecoderConfig, path: tuple[str, ...]) -> list[str]:
    """The tensors of a factor, block by block. They are `[rank, in]` and `[out, rank]`, for Conv1D too."""
    ending = "lora_A.weight" if path[-1] == LORA_A else "lora_B.weight"
    return [x.removesuffix("weight") + ending for x in stored_place(config, (*path[:-1], "kernel")).names]


def load_lora_factors(folder: Path, config: DecoderConfig, abstract: Params) -> Params:
    """The factors that `abstract` has, with its shardings."""
    file = (folder / ADAPTER_WEIGHTS).resolve()
    tensors, factors, used = Tensors(file.parent, re.escape(WRAPPER) + PREFIXES, [file]), {}, set()
    for path, leaf in flatten_dict(lora_factors(abstract)).items():
        place, (_, rows, columns) = stored_place(config, (*path[:-1], "kernel")), leaf.shape
        part, parts = (0, 1) if path[-1] == LORA_A else (place.part, place.parts)
        names = [re.sub(f"^{PREFIXES}", "", x) for x in tensor_names(config, path)]
        for name in names:
            tensors.check(name, (columns * parts, rows), ADAPTER_CONFIG)
        whole = np.stack([tensors.read(x, (slice(part * columns, (part + 1) * columns),)).T for x in names])
        factors[path] = jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)
        used.update(names)
    if config.classifier:
        used |= {f"{head_name(config.family, config.classifier)}.{x}" for x in ("weight", "bias")}
    if left := {x for x in tensors.names() - used if not UNUSED.fullmatch(x)}:
        raise UserError(
            f"{file} holds {min(left)}, but only adapters of the blocks' linear layers are supported. Merge the "
            "adapter into its base with PEFT, and use that model."
        )
    _check_base(file, read_json(folder / ADAPTER_CONFIG))
    return unflatten_dict(factors)


def _check_base(file: Path, peft: Mapping[str, Any]) -> None:
    """An adapter from here knows its base. Whoever names another in adapter_config.json means to."""
    metadata, name = read_header(file)[0], peft["base_model_name_or_path"]
    if "base_digest" in metadata and metadata.get("base") == name:
        BaseModel(name, metadata["base_digest"], peft.get("revision")).folder()
