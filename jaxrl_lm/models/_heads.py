"""Value and Q heads: linear maps of the decoder's final hidden state, kept under `params["heads"]`."""

import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import place
from jaxrl_lm.models._config import DecoderConfig, read_decoder_config
from jaxrl_lm.models._decoder import Params
from jaxrl_lm.models._precision import einsum
from jaxrl_lm.models._scoring import Scoring, as_value_head, has_one_score, read_classifier_head
from jaxrl_lm.models._tensors import Tensors, to_host, write_file

Q_HEADS = ("q", "q2")
HEADS = ("value", *Q_HEADS)
FILE = "heads.safetensors"  # Beside the model's own weights. transformers ignores it.
_VERSION = "1"


def new_head(config: DecoderConfig, name: str, seed: int = 0) -> Params:
    """A value head starts at 0. Q heads start near it but apart, or twins would stay equal for good."""
    if name not in Q_HEADS:
        has_bias = not (
            config.scoring and config.scoring.task == Scoring.REWARD
        )  # A sequence classifier cannot store one.
        return {"weight": jnp.zeros(config.width)} | ({"bias": jnp.zeros(())} if has_bias else {})
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
    matrix = jax.random.normal(key, (config.vocab_size, config.width)) * 0.01 / config.width**0.5
    return {"unembedding": matrix, "bias": jnp.zeros(config.vocab_size)}


def state_values(params: Params, hidden: jax.Array) -> jax.Array:
    """`[B, N, width]` to `[B, N]`, in float32 whatever the compute dtype."""
    head = params["heads"]["value"]
    return (hidden * head["weight"]).sum(-1) + head.get("bias", 0)


def action_values(head: Params, hidden: jax.Array, dtype: Any) -> jax.Array:
    """`[B, N, width]` to `[B, N, vocabulary]`."""
    return einsum("btd,vd->btv", hidden, head["unembedding"], dtype) + head["bias"]


def stored_heads(folder: Path) -> list[str]:
    """The heads that a model folder holds. A classifier's one score is a value head."""
    if not (folder / FILE).is_file():
        return ["value"] if has_one_score(read_decoder_config(folder).scoring) else []
    names = {name.partition(".")[0] for name in Tensors(folder, "", [folder / FILE]).names()}
    if (safetensors.safe_open(folder / FILE, "np").metadata() or {}).get("format_version") != _VERSION:
        raise UserError(f"{folder / FILE} is not of format version {_VERSION}, the last that this release reads.")
    return [name for name in HEADS if name in names]


def load_heads(folder: Path, config: DecoderConfig, abstract: Params, seed: int = 0) -> Params:
    """The heads of `abstract`, with its shardings: from the folder if it holds them, and otherwise new."""
    stored = stored_heads(folder)
    heads = _read(folder, {name: x for name, x in abstract.items() if name in stored}) if stored else {}
    for name in sorted(abstract.keys() - heads.keys()):
        layout = jax.tree.map(lambda x: x.sharding, abstract[name])
        heads[name] = jax.jit(new_head, static_argnums=(0, 1), out_shardings=layout)(config, name, seed)
    return heads


def _read(folder: Path, abstract: Params) -> Params:
    if not (folder / FILE).is_file():
        config = read_decoder_config(folder)
        assert config.scoring is not None
        head = as_value_head(*read_classifier_head(folder, config.family, config.scoring, config.width))
        return {x: {key: place(head[key], leaf.sharding) for key, leaf in abstract[x].items()} for x in abstract}
    tensors = Tensors(folder, "", [folder / FILE])

    def read(name: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        tensors.check(name, leaf.shape or (1,))
        if not leaf.shape:
            return place(tensors.read(name)[0], leaf.sharding)
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda index: tensors.read(name, index or ()))

    return unflatten_dict({name: read(name, x) for name, x in flatten_dict(abstract, sep=".").items()}, sep=".")


def save_heads(folder: Path, heads: Params) -> None:
    tensors = {name: np.atleast_1d(to_host(x)) for name, x in flatten_dict(heads, sep=".").items()}
    write_file(folder / FILE, tensors, {"format_version": _VERSION})


def abstract_heads(config: DecoderConfig, names: Collection[str]) -> Params:
    return jax.eval_shape(lambda: {name: new_head(config, name) for name in names})
