"""Low-rank adapters: a linear layer computes `x W + (alpha / rank) x A B`, and the parameters hold A and B beside W."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.models._config import DecoderConfig
from jaxrl_lm.models._decoder import Params
from jaxrl_lm.models._layers import LORA_A, LORA_B, LORA_LINK, Link
from jaxrl_lm.models._weights import stored_place


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    layers: tuple[str, ...]  # The decoder's names of the adapted linear layers, sorted.


def linear_layers(config: DecoderConfig, params: Params) -> dict[str, list[str]]:
    """For each linear layer of a block, the names of its modules in transformers, block by block."""
    found = sorted(name for name, x in params["layers"].items() if "kernel" in x)
    return {x: [y.removesuffix(".weight") for y in stored_place(config, ("layers", x, "kernel")).names] for x in found}


def short_name(module: str) -> str:
    """A module's name within its block."""
    return re.split(r"\.\d+\.", module)[-1]


def is_named(module: str, targets: Iterable[str]) -> bool:
    """PEFT's rule: a target is a module's name, or the end of it."""
    return any(f".{module}".endswith(f".{target}") for target in targets)


def choose_lora(
    config: DecoderConfig,
    abstract: Params,
    stored: Lora | None,
    rank: int,
    alpha: float | None,
    targets: str | Sequence[str] | None,
    prefix: str,
) -> Lora:
    """The adapter that a user asks for. What they leave open is as in the `stored` one, if the model has one.

    `prefix` comes before the settings' names in messages.
    """
    modules = {name: short_name(x[0]) for name, x in linear_layers(config, abstract).items()}
    default = stored or Lora(rank, rank, tuple(modules))
    layers = _named_layers(modules, targets, prefix) if targets else default.layers
    return Lora(rank, float(alpha or default.alpha), layers)


def _named_layers(modules: Mapping[str, str], given: str | Sequence[str], prefix: str) -> tuple[str, ...]:
    targets = [x.strip(" []'\"") for x in given.split(",")] if isinstance(given, str) else given
    if list(targets) == ["all-linear"]:
        return tuple(modules)
    known = sorted({x.rpartition(".")[2] for x in modules.values()})
    for target in targets:
        if not any(is_named(x, [target]) for x in modules.values()):
            raise UserError(
                f"{prefix}targets names {target!r}, which is no linear layer of this model's blocks."
                f"{did_you_mean(target, known)} It has: {', '.join(known)}."
            )
    return tuple(name for name, x in modules.items() if is_named(x, targets))


def describe_lora(config: DecoderConfig, abstract: Params, lora: Lora, prefix: str) -> str:
    """The settings that ask for this adapter, each name after `prefix`."""
    modules = linear_layers(config, abstract)
    targets = ",".join(sorted({short_name(modules[x][0]) for x in lora.layers}))
    return f"{prefix}rank={lora.rank}, {prefix}alpha={lora.alpha:g} and {prefix}targets={targets}"


def add_adapter(config: DecoderConfig, abstract: Params, lora: Lora) -> Params:
    """Abstract parameters with those of an adapter, which have no sharding yet."""
    modules, added = linear_layers(config, abstract), {}
    for name in lora.layers:
        blocks, inputs, outputs = abstract["layers"][name]["kernel"].shape
        owner = next(other for other in lora.layers if modules[other] == modules[name])
        shapes = {LORA_B: (lora.rank, outputs)} | ({LORA_A: (inputs, lora.rank)} if owner == name else {})
        factors = {key: jax.ShapeDtypeStruct((blocks, *shape), jnp.float32) for key, shape in shapes.items()}
        added[name] = factors | {LORA_LINK: Link(float(lora.alpha), owner)}
    return combine_params(abstract, {"layers": added})


def find_lora(params: Params) -> Lora | None:
    """The settings of the adapter that `params` hold."""
    adapted = {name: x for name, x in sorted(params.get("layers", {}).items()) if LORA_LINK in x}
    first = next(iter(adapted.values()), None)
    return first and Lora(first[LORA_B].shape[1], first[LORA_LINK].alpha, tuple(adapted))


def lora_factors(params: Params) -> Params:
    return unflatten_dict({path: x for path, x in flatten_dict(params).items() if path[-1] in (LORA_A, LORA_B)})


def adapter_and_heads(params: Params) -> Params:
    """What a model adds to its base: the adapter's factors and the heads."""
    return lora_factors(params) | ({"heads": params["heads"]} if "heads" in params else {})


def without_adapter(params: Params) -> Params:
    return unflatten_dict({p: x for p, x in flatten_dict(params).items() if p[-1] not in (LORA_A, LORA_B, LORA_LINK)})


def base_params(params: Params) -> Params:
    return {key: x for key, x in without_adapter(params).items() if key != "heads"}


def trainable_params(params: Params) -> Params:
    """The leaves that training changes: all of them, unless there is an adapter."""
    return adapter_and_heads(params) if find_lora(params) else params


def combine_params(params: Params, *parts: Params) -> Params:
    """`params` with the leaves of `parts` put in. No array is copied."""
    return unflatten_dict({path: x for tree in (params, *parts) for path, x in flatten_dict(tree).items()})


def init_lora_factors(abstract: Params, seed: int) -> Params:
    """B is 0, so the model starts as its base. A is uniform within `in ** -0.5`, as in PEFT, on any mesh alike."""

    def new(path: tuple[str, ...], x: Any) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32("/".join(path).encode()))
        draw = functools.partial(jax.random.uniform, key, minval=-1.0) if path[-1] == LORA_A else jnp.zeros
        return draw(x.shape, x.dtype) * x.shape[1] ** -0.5

    leaves = flatten_dict(lora_factors(abstract))
    layout = {path: x.sharding for path, x in leaves.items()}
    return unflatten_dict(jax.jit(lambda: {path: new(path, x) for path, x in leaves.items()}, out_shardings=layout)())


def merge_adapter(params: Params) -> Params:
    """Float32 parameters with their adapter added into the kernels, which are used up."""
    layers, merged = params["layers"], {}
    for name, layer in layers.items():
        if link := layer.get(LORA_LINK):
            add = jax.jit(_add_product, donate_argnums=0, out_shardings=layer["kernel"].sharding)
            merged[name] = {"kernel": add(layer["kernel"], layers[link.owner][LORA_A], layer[LORA_B], link.alpha)}
    return combine_params(without_adapter(params), {"layers": merged})


def _add_product(kernel: jax.Array, a: jax.Array, b: jax.Array, alpha: float) -> jax.Array:
    return kernel + jnp.matmul(a, b, precision="highest") * (alpha / b.shape[1])
