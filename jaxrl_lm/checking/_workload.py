"""What the check runs: a published model's shape with random weights, and a batch that suits the devices."""

import dataclasses
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.runtime import Model, describe_model, make_mesh, on_cpu, row_shards, shardings_of


def _shape(family: str, layers: int, width: int, mlp: int, heads: tuple[int, int, int], **rest: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    sizes |= zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    return {"model_type": family, "max_position_embeddings": 8192, **sizes, **rest}


# As in their config.json, from the largest to the smallest.
SHAPES = {
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, (32, 8, 128), vocab_size=151936),
    "Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, (16, 8, 128), vocab_size=151936, tie_word_embeddings=True),
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, (16, 8, 128), vocab_size=151936, tie_word_embeddings=True),
    "SmolLM2-135M": _shape("llama", 30, 576, 1536, (9, 3, 64), vocab_size=49152, tie_word_embeddings=True),
    "10 layers of SmolLM2-135M": _shape("llama", 10, 576, 1536, (9, 3, 64), vocab_size=49152, tie_word_embeddings=True),
}
_MEMORY_SHARE = 0.7  # The most of a device's memory that the estimate may take.
_SPREAD = 2.0  # The standard deviation of logits and of attention scores, so that single tokens of a context matter.


@dataclasses.dataclass(frozen=True)
class Workload:
    """For each device, a few prompts with a group of samples each. Together they fill one row."""

    prompt_lengths: tuple[int, ...]  # None ends at the end of a page or a block.
    group_size: int
    new_tokens: int
    row_length: int
    matrix_size: int  # Of the product by which a peak that is not published is measured,
    array_bytes: int  # and of the array for that of memory.

    def prompts(self, model: Model) -> list[list[int]]:
        rng, vocabulary = np.random.default_rng(0), model.decoder.config.vocab_size
        return [rng.integers(vocabulary, size=n).tolist() for n in self.prompt_lengths * row_shards(model.mesh)]


ON_A_CPU = Workload((77, 43), 4, 48, 512, matrix_size=2048, array_bytes=2**29)
ON_AN_ACCELERATOR = Workload((601, 419), 8, 192, 4096, matrix_size=8192, array_bytes=2**30)


def mesh_for(devices: list[Any]) -> Mesh:
    """Weights are split within each TPU slice or GPU node, and repeated across them."""
    slices = len({getattr(device, "slice_index", None) for device in devices})
    return make_mesh(data=1 if len(devices) % slices else slices, devices=devices)


def describe(name: str, mesh: Mesh, dtype: str, remat: bool) -> Model:
    with tempfile.TemporaryDirectory(prefix="jaxrl-lm-") as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
        return describe_model(folder, mesh, dtype, remat, shapes_only=True)


def choose_shape(mesh: Mesh, workload: Workload, device_bytes: int) -> str:
    """The largest shape that fits with room to spare. A CPU, which is short of time, gets the smallest."""
    *larger, smallest = SHAPES
    if on_cpu(mesh):
        return smallest
    fitting = (x for x in larger if _bytes(describe(x, mesh, "float32", True), workload) < _MEMORY_SHARE * device_bytes)
    return next(fitting, smallest)


def _bytes(model: Model, workload: Workload) -> int:
    """On a device: the weights, two gradients and scratch for as much again; the whole unembedding; the activations."""
    config, leaves = model.decoder.config, jax.tree.leaves(model.params)
    weights = 4 * sum(math.prod(x.sharding.shard_shape(x.shape)) for x in leaves)
    return 5 * weights + 4 * config.width * (4 * config.vocab_size + workload.row_length * config.num_layers)


def with_random_weights(model: Model) -> Model:
    """All layers together add about as much as the embedding holds, so rounding errors do not grow with depth."""
    config = model.decoder.config
    embedding = _SPREAD / config.width**0.5
    branch = embedding / config.num_layers**0.5
    gains = {"query": _SPREAD, "query_norm": _SPREAD, "output": branch, "down": branch}

    def draw(path: tuple[Any, ...], x: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        owner, name = path[-2:][0].key, path[-1].key
        if name == "kernel":
            return jax.random.normal(key, x.shape, x.dtype) * (gains.get(owner, 1) / x.shape[-2] ** 0.5)
        if owner == "final_norm":  # Or tied embeddings would always predict the last token again.
            return jax.random.rademacher(key, x.shape, x.dtype)
        if name == "scale":
            return jnp.full(x.shape, gains.get(owner, 1), x.dtype)
        return jax.random.normal(key, x.shape, x.dtype) * embedding

    def draw_all() -> Any:
        leaves, structure = jax.tree.flatten(model.params)
        keys = jax.tree.unflatten(structure, jax.random.split(jax.random.key(0), len(leaves)))
        return jax.tree.map_with_path(draw, model.params, keys)

    return model.with_params(jax.jit(draw_all, out_shardings=shardings_of(model.params))())
