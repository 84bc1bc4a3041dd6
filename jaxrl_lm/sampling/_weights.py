"""The sampler's own layout of the weights, which need not be that of training."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxrl_lm.models import (
    PRODUCT,
    TRANSPOSED,
    Decoder,
    Params,
    cast_matrices,
    einsum,
    soft_cap,
    transposed_product,
    unembedding,
    unstack,
)
from jaxrl_lm.runtime import GATHERED, TRAINING, Model, constrain, on_cpu, param_shardings, replicated, sharding


@flax.struct.dataclass
class Weights:
    """A model's parameters in the compute dtype, laid out so that a loop does not gather them."""

    decoder: Decoder = flax.struct.field(pytree_node=False)
    mesh: Mesh = flax.struct.field(pytree_node=False)
    params: Params
    matrix: jax.Array  # The unembedding.

    @classmethod
    def of(cls, decoder: Decoder, mesh: Mesh, params: Params, source: Mesh | None = None) -> Self:
        """From parameters that lie as for training on `source`, which is by default the same mesh."""
        params = cast_matrices(params, decoder.dtype)
        if source is not None and source != mesh:
            params = _moved(params, source, mesh)
        elif mesh.shape["fsdp"] > 1:
            for rules in (TRAINING, GATHERED):  # The first has the weights rounded before they are gathered.
                params = jax.lax.with_sharding_constraint(params, param_shardings(mesh, params, rules))
        if mesh.shape["tensor"] > 2:  # A sum of two parts has only one order.
            split = {name: params["layers"][name] | {PRODUCT: _OrderedProduct(mesh)} for name in ("output", "down")}
            params["layers"] = params["layers"] | split
        if decoder.unroll:
            params["layers"] = unstack(params["layers"])
        if _streams_weights(decoder):
            params["layers"] = [{name: _transposed(x) for name, x in own.items()} for own in params["layers"]]
        matrix = unembedding(params).astype(decoder.dtype)
        params.pop("unembedding", None)
        if _transposes_matrix(decoder, mesh):
            matrix = constrain(mesh, matrix.T, (None, "vocab"))
            if mesh.size == 1 and matrix.shape[1] % 1024 == 0:  # At such a stride, rows evict each other from caches.
                matrix = jnp.pad(matrix, ((0, 0), (0, 32)))
        return cls(decoder, mesh, params, matrix)

    def shardings(self) -> "Weights":
        axes = (None, "vocab") if _transposes_matrix(self.decoder, self.mesh) else ("vocab",)
        layouts: Any = param_shardings(self.mesh, self.params, GATHERED), sharding(self.mesh, self.matrix.shape, axes)
        return Weights(self.decoder, self.mesh, *layouts)

    @property
    def vocabulary(self) -> int:
        return self.decoder.config.vocab_size

    def logits(self, hidden: jax.Array, spread: bool = False) -> jax.Array:
        """Each device gets its shard's rows whole or, with `spread`, its own part of those rows."""
        if _streams_weights(self.decoder):
            return soft_cap(transposed_product(hidden, self.matrix), self.decoder.config.logit_softcap)
        matrix = self.matrix.T if _transposes_matrix(self.decoder, self.mesh) else self.matrix
        # Asked at once for whole logits, XLA would gather the matrix instead of them, for every token.
        split = constrain(self.mesh, self.decoder.logits(hidden, matrix), ("rows", None, "vocab"))
        layout = spread_rows(self.mesh, len(hidden)) if spread else sharding(self.mesh, split.shape, ("rows",))
        return jax.lax.with_sharding_constraint(split, layout)[..., : self.vocabulary]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _OrderedProduct:
    """A product over an axis that is split by `tensor`, whose parts are added in the order of the devices.

    An all-reduce may add each stretch of its buffer in another order, and a row's bits would then depend on its slot.
    """

    mesh: Mesh

    def __call__(self, x: jax.Array, matrix: jax.Array, dtype: Any) -> jax.Array:
        size = self.mesh.shape["tensor"]
        if len(matrix) % size:
            return einsum("bti,io->bto", x, matrix, dtype)

        def on_a_device(x: jax.Array, matrix: jax.Array) -> jax.Array:
            part = einsum("bti,io->bto", x, matrix, dtype)
            if part.shape[-1] % size:
                return functools.reduce(jnp.add, jax.lax.all_gather(part, "tensor"))
            parts = jax.lax.all_to_all(part.reshape(*part.shape[:2], size, -1), "tensor", 2, 0)
            return jax.lax.all_gather(functools.reduce(jnp.add, parts), "tensor", axis=2, tiled=True)

        layouts = (x, ("rows", None, "mlp")), (matrix, ("mlp",)), (x, ("rows",))
        *inputs, output = (sharding(self.mesh, y.shape, axes).spec for y, axes in layouts)
        on_each = jax.shard_map(on_a_device, mesh=self.mesh, in_specs=tuple(inputs), out_specs=output, check_vma=False)
        product: jax.Array = on_each(x, matrix)
        return product


def spread_rows(mesh: Mesh, rows: int) -> NamedSharding:
    """Rows split among all devices if they divide, and otherwise among the row shards."""
    return sharding(mesh, (rows,), ("rows",), TRAINING if rows % mesh.size else {"rows": mesh.axis_names})


def _streams_weights(decoder: Decoder) -> bool:
    """Whether the weights are the left operands of products, which is faster for a few rows on one CPU."""
    return decoder.unroll and decoder.dtype == jnp.float32


def _transposes_matrix(decoder: Decoder, mesh: Mesh) -> bool:
    """Whether the unembedding is held as `[width, vocabulary]`. A CPU would otherwise transpose it in each tick."""
    return on_cpu(mesh) and not _streams_weights(decoder)


def _transposed(layer: Params) -> Params:
    if "kernel" not in layer:
        return layer
    return {name: x for name, x in layer.items() if name != "kernel"} | {TRANSPOSED: layer["kernel"].T}


def _moved(params: Params, source: Mesh, mesh: Mesh) -> Params:
    """Takes parameters from one mesh to another. XLA may do that through a whole copy, so layers go one by one."""

    def move(tree: Params) -> Params:
        tree = jax.lax.with_sharding_constraint(tree, param_shardings(source, tree))
        tree = jax.lax.with_sharding_constraint(tree, replicated(source))
        return jax.lax.with_sharding_constraint(tree, param_shardings(mesh, tree, GATHERED))

    others = move({name: x for name, x in params.items() if name != "layers"})
    params = others | {"layers": jax.lax.map(move, params["layers"])}
    return jax.lax.with_sharding_constraint(params, param_shardings(mesh, params, GATHERED))


def for_sampling(model: Model, tensor: int) -> tuple[Decoder, Mesh]:
    """The model's decoder and devices, arranged so that `tensor` neighbours share each matrix."""
    if tensor == model.mesh.shape["tensor"]:
        return model.decoder, model.mesh
    return model.decoder.clone(head_shards=tensor), _regrouped(model.mesh, tensor)


@functools.cache
def _regrouped(mesh: Mesh, tensor: int) -> Mesh:
    """The devices keep their order, so that one program can read from one mesh and write to the other."""
    return Mesh(mesh.devices.reshape(-1, 1, tensor), mesh.axis_names, axis_types=mesh.axis_types)


class WeightBytes(NamedTuple):
    """On one device."""

    copied: int  # What the sampler holds beside the model's parameters. For a CPU it is an upper bound.
    read: int  # For each token.


def shard_shape(x: Any) -> tuple[int, ...]:
    """Of one device's part of an array, which may be abstract or NumPy's."""
    return tuple(x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape)


def weight_bytes(model: Model, tensor: int) -> WeightBytes:
    decoder, mesh = for_sampling(model, tensor)
    given = jax.tree.map(lambda x: _Shard(shard_shape(x), x.dtype), model.params)
    layouts = param_shardings(mesh, model.params, GATHERED)
    own = jax.tree.map(lambda x, layout: _Shard(layout.shard_shape(x.shape), x.dtype), model.params, layouts)
    own = cast_matrices(own, decoder.dtype)
    matrix: Any = unembedding(own).astype(decoder.dtype)
    layers = sum(x.bytes for x in jax.tree.leaves(own["layers"]))
    pairs = zip(jax.tree.leaves(own), jax.tree.leaves(given), strict=True)
    copied = sum(new.bytes for new, old in pairs if new != old or mesh != model.mesh or on_cpu(mesh))
    if "unembedding" not in own and (matrix != own["embedding"] or _transposes_matrix(decoder, mesh)):
        copied += matrix.bytes
    return WeightBytes(copied, layers + matrix.bytes)


@dataclasses.dataclass(frozen=True)
class _Shard:
    """One device's part of a parameter."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def astype(self, dtype: Any) -> "_Shard":
        return _Shard(self.shape, np.dtype(dtype))
