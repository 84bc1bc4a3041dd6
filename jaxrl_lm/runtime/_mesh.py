"""The device mesh, and the one table that says how logical axes lie on it."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl_lm.errors import UserError, say
from jaxrl_lm.models import Params, param_axes, straight_through

Rules = Mapping[str | None, tuple[str, ...]]

TRAINING: Rules = {
    "rows": ("data", "fsdp"),
    "lookups": ("data",),  # The rows as they leave the embedding: a device looks up its part of the width for them all.
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
# Weights that a loop reads again and again are gathered over fsdp once, before it.
GATHERED: Rules = {**TRAINING, "width": (), "lookups": TRAINING["rows"]}


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1, *, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over `devices`, by default all hosts'. One size may be -1, and then takes what the others leave.

    Args:
      data: splits the batch and repeats the weights.
      fsdp: splits the batch, the weights and the optimiser's state.
      tensor: splits attention heads, MLP features and the vocabulary.
      devices: the JAX devices to use.
    """
    devices = jax.devices() if devices is None else devices
    sizes = [data, fsdp, tensor]
    asked = f"mesh.data={data}, mesh.fsdp={fsdp}, mesh.tensor={tensor}"
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise UserError(f"The mesh ({asked}) is not valid: sizes must be positive, and at most one may be -1.")
    rest = len(devices) // abs(math.prod(sizes))
    sizes = [rest if size == -1 else size for size in sizes]
    if math.prod(sizes) != len(devices):
        raise UserError(
            f"The mesh ({asked}) does not fit the {len(devices)} {devices[0].platform} device(s) here. "
            f"The three sizes must multiply to {len(devices)}; a size of -1 takes what is left."
        )
    return Mesh(_arrange(sizes, devices), ("data", "fsdp", "tensor"), axis_types=(AxisType.Auto,) * 3)


def _arrange(sizes: Sequence[int], devices: Sequence[Any]) -> Any:
    """The network between slices, or between the nodes of a GPU cluster, is slow. The earliest axes cross it."""
    slices = collections.Counter(getattr(device, "slice_index", None) for device in devices)
    if len(slices) == 1 or len(set(slices.values())) > 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in sizes:
        across.append(math.gcd(size, len(slices) // math.prod(across)))
    if devices[0].platform == "tpu" and across[0] < len(slices):
        say(f"Weights will be gathered across slices, which is slow. Make mesh.data a multiple of {len(slices)}.")
    within = [size // part for size, part in zip(sizes, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def describe_mesh(mesh: Mesh) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())


def count_slices(devices: Sequence[Any]) -> int:
    """Into how many TPU slices the devices fall. The nodes of a GPU cluster count as one."""
    return 1 if devices[0].platform == "gpu" else len({getattr(device, "slice_index", None) for device in devices})


def row_shards(mesh: Mesh) -> int:
    """Into how many parts the rows of a batch are split."""
    return math.prod(mesh.shape[axis] for axis in TRAINING["rows"])


def on_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def sharding(mesh: Mesh, shape: Sequence[int], axes: Sequence[str | None], rules: Rules = TRAINING) -> NamedSharding:
    """The layout of an array whose leading axes have these names. An axis that does not divide evenly stays whole."""
    spec = []
    for size, name in zip(shape, axes, strict=False):
        split = tuple(axis for axis in rules.get(name, ()) if mesh.shape[axis] > 1)
        spec.append(split if split and size % math.prod(mesh.shape[axis] for axis in split) == 0 else None)
    while spec and spec[-1] is None:
        spec.pop()
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(mesh: Mesh, x: jax.Array, axes: Sequence[str | None], rules: Rules = TRAINING) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, axes, rules))


def param_shardings(mesh: Mesh, params: Params, rules: Rules = TRAINING) -> Params:
    """The layout of each of the decoder's parameters."""

    def layout(path: tuple[Any, ...], x: jax.Array) -> NamedSharding:
        names = tuple(entry.key for entry in path if hasattr(entry, "key"))
        return sharding(mesh, x.shape, param_axes(names, x.ndim), rules)

    return jax.tree.map_with_path(layout, params)


def gather_rounded(mesh: Mesh, matrix: jax.Array, axes: Sequence[str | None], dtype: Any) -> jax.Array:
    """A matrix in `dtype`, gathered over fsdp. It is rounded before it is sent, and carries no gradient."""
    rounded = constrain(mesh, jax.lax.stop_gradient(matrix).astype(dtype), axes)
    return constrain(mesh, rounded, axes, GATHERED)


def gather_layer(mesh: Mesh, dtype: Any, params: Params) -> Params:
    """A layer's parameters with its matrices gathered, once for its recomputation and its backward pass together."""

    def gather(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        names = tuple(entry.key for entry in path)
        if names[-1] != "kernel":
            return x
        return straight_through(gather_rounded(mesh, x, param_axes(names, x.ndim), dtype), x)

    return jax.tree.map_with_path(gather, params)


def with_shardings(tree: Any, shardings: Any) -> Any:
    """The shapes and dtypes of `tree`, with `shardings` attached."""
    return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, shardings)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two(size: int, least: int) -> int:
    """The first power of two that is at least `size`, or `least` if that is more."""
    return max(1 << (size - 1).bit_length(), least)
