"""Shows an optimiser a matrix for each layer, although the layers are stored stacked."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl_lm.models import Params

# These treat each number on its own, so they work on the stacked arrays, which compiles faster.
ELEMENTWISE = (optax.adam, optax.adamw, optax.nadam, optax.nadamw, optax.lion, optax.rmsprop, optax.sgd)


def split_layers(params: Params) -> Params:
    """The tree with a tuple in place of each stacked array: one array, real or abstract, for each layer."""

    def split(x: Any) -> tuple[Any, ...]:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return tuple(jnp.unstack(x))
        sharding = x.sharding and NamedSharding(x.sharding.mesh, PartitionSpec(*x.sharding.spec[1:]))
        return (jax.ShapeDtypeStruct(x.shape[1:], x.dtype, sharding=sharding),) * x.shape[0]

    return {key: jax.tree.map(split, x) if key == "layers" else x for key, x in params.items()}


def stack_layers(params: Params) -> Params:
    """The inverse of `split_layers`."""
    if "layers" not in params:
        return params
    return params | {"layers": jax.tree.map(jnp.stack, params["layers"], is_leaf=lambda x: isinstance(x, tuple))}


def _names(path: tuple[Any, ...]) -> list[str]:
    return [x.key for x in path if isinstance(x, jax.tree_util.DictKey)]


def decayed(params: Params) -> Params:
    """A mask that is false on the scales of norms and on biases."""
    return jax.tree.map_with_path(lambda path, _: _names(path)[-1] not in ("scale", "bias"), params)


def orthogonalized(params: Params) -> Params:
    """Muon is for the matrices inside the layers. The embeddings, the heads and all vectors are left to its Adam."""

    def axes(path: tuple[Any, ...], x: jax.Array) -> Any:
        return optax.contrib.MuonDimensionNumbers() if _names(path)[0] == "layers" and x.ndim == 2 else None

    return jax.tree.map_with_path(axes, params)


def selectors(values: Mapping[str, Any]) -> dict[str, Callable[[Params], Params]]:
    """The masks for an optimiser with these arguments, where it takes one and none is set."""
    found: dict[str, Callable[[Params], Params]] = {"muon_weight_dimension_numbers": orthogonalized}
    if values.get("weight_decay") or values.get("weight_decay_rate"):
        found |= {"mask": decayed, "weight_decay_mask": decayed}
    # LARS writes "all weights" as True.
    return {name: x for name, x in found.items() if name in values and (values[name] is None or values[name] is True)}
