"""How much memory a device has, what a pass over rows takes of it, and the meshes among which that decides.

The estimates are arithmetic on shapes. They were set a little above what XLA's buffers come to for an H100.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.accelerators import GPUS_PER_NODE
from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import gather
from jaxrl_lm.models import DecoderConfig
from jaxrl_lm.runtime._flops import layer_weights, output_weights
from jaxrl_lm.runtime._mesh import count_slices, make_mesh
from jaxrl_lm.runtime._model import Model

GIB = 2**30
_USED_SHARE = 0.92  # The rest is for fragmentation, small programs and the errors of estimates.
_TENSOR_SIZES = (1, 2, 4, 8, 16)
_LOGITS = 4 * 512  # Four arrays for a chunk of actions.


def device_memory() -> int | None:
    """The bytes that JAX may use on each accelerator, or None on a CPU. All hosts call it, and get the least."""
    if jax.local_devices()[0].platform == "cpu":
        return None
    return min(gather(_local_memory))


def _local_memory() -> int:
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]
    if not all(limits):
        raise UserError("JAX does not say how much memory these devices have. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    return int(min(limits))


def usable_memory(memory: int) -> int:
    """The bytes to count on. Cards of one model differ by a few megabytes, so only seven bits of `memory` count."""
    unit = 1 << max(memory.bit_length() - 7, 0)
    return int(_USED_SHARE * (memory // unit * unit))


def bytes_per_device(tree: Any) -> int:
    """Of the abstract arrays in `tree`. One that is in it twice counts once."""
    arrays = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)}.values()
    return sum(math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize for x in arrays)


def forward_bytes(model: Model, tokens: int) -> int:
    """The scratch memory of a pass without a gradient, over so many tokens on each device."""
    return _scratch(model, tokens, activations=0.6, weight_gradients=0)


def backward_bytes(model: Model, tokens: int, trains_matrices: bool) -> int:
    """Likewise with a gradient, apart from `kept_bytes` and the gradient itself."""
    return _scratch(model, tokens, activations=1, weight_gradients=4 * trains_matrices)


def kept_bytes(model: Model, tokens: int) -> int:
    """What the forward pass keeps for the backward pass."""
    config = model.decoder.config
    in_layer = 4 * config.width // model.mesh.shape["tensor"] if model.decoder.remat else _layer_activations(model)
    return tokens * config.num_layers * in_layer


def _layer_activations(model: Model) -> int:
    """The bytes for each token while one layer is differentiated."""
    config = model.decoder.config
    return 4 * (14 * config.width + 11 * config.mlp_width // (2 * model.mesh.shape["tensor"]))


def _scratch(model: Model, tokens: int, activations: float, weight_gradients: int) -> int:
    """The more of a layer and the logits. A matrix is gathered, and has a whole gradient until that is scattered."""
    config, tensor = model.decoder.config, model.mesh.shape["tensor"]
    gathered = np.dtype(model.decoder.dtype).itemsize
    layer = layer_weights(model) // config.num_layers * (gathered + weight_gradients) // tensor
    layer += int(activations * tokens * _layer_activations(model))
    # The loop over chunks holds the sum so far, a chunk's gradient and their sum.
    logits = output_weights(model) * (gathered + 3 * weight_gradients) // tensor
    logits += 4 * _LOGITS * output_weights(model) // (config.width * tensor) + 16 * tokens * config.width
    return max(layer, logits)


def candidate_meshes(
    config: DecoderConfig, devices: Sequence[Any], data: int | None = None, slices: int | None = None
) -> Iterator[Mesh]:
    """The meshes that suit a model, from the smallest `tensor` on, as that axis communicates in every layer.

    Args:
      config: the model's shape.
      devices: all hosts'.
      data: fixes that axis. Otherwise it spans the slices of a TPU, and what `fsdp` cannot divide the width by.
      slices: how many there are, if the devices do not say.
    """
    groups = collections.Counter(getattr(device, "slice_index", None) for device in devices)  # Slices, or nodes.
    within = max(len(devices) // (data or slices or count_slices(devices)), 1)
    near = math.gcd(*groups.values(), GPUS_PER_NODE if devices[0].platform == "gpu" else 0)
    for tensor in _TENSOR_SIZES:
        if math.gcd(within, near, config.num_heads, config.mlp_width) % tensor:
            return
        if data:
            yield make_mesh(data, -1, tensor, devices=devices)
        else:
            yield make_mesh(-1, math.gcd(within // tensor, config.width), tensor, devices=devices)
