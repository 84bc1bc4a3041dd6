"""What a program must compute and read, from the model's shape."""

from typing import NamedTuple

import numpy as np

from jaxrl_lm.runtime import Bucket, Model, attention_flops, layer_weights, output_weights, row_shards
from jaxrl_lm.sampling import page_bytes, sizes_for


class Work(NamedTuple):
    """On one device."""

    flops: float = 0
    bytes_read: float = 0


def total(*parts: Work) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


def _passes(model: Model) -> int:
    """A TPU makes an exact float32 product from six in bfloat16."""
    return 6 if model.decoder.dtype == np.float32 else 1


def cache_bytes(model: Model) -> float:
    """Of one token, on one device."""
    return page_bytes(model.decoder, model.mesh) / sizes_for(model.mesh).page


def over_rows(model: Model, bucket: Bucket, actions: float, seen: float, backward: int = 0) -> Work:
    """A pass over a microbatch with so many `actions` in a row, in which a token attends to `seen` on average.

    A backward pass takes `backward` products a weight.
    """
    mesh, again = model.mesh, bool(backward and model.decoder.remat)
    layers = 2 * layer_weights(model) * (1 + again + backward)
    attention = attention_flops(model, seen)
    logits = 2 * output_weights(model) * (2 + backward if backward else 1)
    row = bucket.length * (layers + attention * (3 + again if backward else 1)) + actions * logits
    read = (layer_weights(model) + output_weights(model)) * np.dtype(model.decoder.dtype).itemsize
    return Work(
        _passes(model) * bucket.rows * row / mesh.size, read * (1 + again + bool(backward)) / mesh.shape["tensor"]
    )


def gathering(model: Model) -> Work:
    """The sampler's copy of the weights is written once."""
    return Work(0, _weights(model) * np.dtype(model.decoder.dtype).itemsize)


def prefilling(model: Model, context: int) -> Work:
    """One call fills a few pages on each shard, which see half of a context on average."""
    sizes, tensor = sizes_for(model.mesh), model.mesh.shape["tensor"]
    per_token = 2 * layer_weights(model) + attention_flops(model, context / 2)
    weights = layer_weights(model) / tensor * np.dtype(model.decoder.dtype).itemsize
    cache = sizes.prefill * context / 2 * cache_bytes(model)
    return Work(_passes(model) * sizes.prefill * sizes.page * per_token / tensor, weights + cache)


def decoding(model: Model, slots: int, filled: float, steps: int) -> Work:
    """Each of a tick's steps reads the weights of its tensor shard, and the `filled` tokens of each slot's cache."""
    rows = slots / row_shards(model.mesh)
    read = gathering(model).bytes_read + rows * filled * cache_bytes(model)
    return Work(_passes(model) * 2 * _weights(model) * rows * steps, read * steps)


def _weights(model: Model) -> float:
    """How many weights of matrices a tensor shard has."""
    return float(layer_weights(model) + output_weights(model)) / model.mesh.shape["tensor"]
