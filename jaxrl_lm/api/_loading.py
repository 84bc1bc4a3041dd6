"""Loads a model that is only sampled from or read, in the precision and on the mesh that suit the devices."""

import dataclasses
import os

import jax
from jax.sharding import Mesh

from jaxrl_lm.errors import say
from jaxrl_lm.models import (
    ADAPTER_CONFIG,
    Params,
    cast_matrices,
    load_params,
    locate_model,
    read_decoder_config,
    read_head_info,
    stored_heads,
)
from jaxrl_lm.runtime import (
    Model,
    bytes_per_device,
    candidate_meshes,
    describe_mesh,
    describe_model,
    device_memory,
    forward_bytes,
    load_model,
    load_weights,
    make_mesh,
    on_cpu,
    shardings_of,
    usable_memory,
    with_heads,
    with_shardings,
)

ModelLike = str | os.PathLike[str] | Model
_ROW = 8192  # The tokens in a row that a mesh must be able to read, where no limit is given.


def as_model(
    model: ModelLike, like: Model | None = None, *, compute_dtype: str | None = None, max_length: int | None = None
) -> Model:
    """Loads a model that is given by name: as `choose_devices` says, or on the mesh and in the dtype of `like`."""
    if isinstance(model, Model):
        return model
    if like is None:
        mesh, compute_dtype = choose_devices(model, compute_dtype, max_length)
    else:
        mesh, compute_dtype = like.mesh, like.decoder.dtype.name
    if on_cpu(mesh):
        return load_model(model, mesh=mesh, compute_dtype=compute_dtype)
    abstract, folder = describe_model(model, mesh, compute_dtype), locate_model(model)
    abstract = dataclasses.replace(with_heads(abstract, stored_heads(folder)), head_info=read_head_info(folder))
    if (folder / ADAPTER_CONFIG).is_file():  # It is merged in float32.
        return abstract.with_params(cast_matrices(load_weights(model, abstract), abstract.decoder.dtype))
    return abstract.with_params(load_params(folder, abstract.decoder.config, rounded_shapes(abstract)))


def choose_devices(
    path: str | os.PathLike[str], compute_dtype: str | None = None, max_length: int | None = None
) -> tuple[Mesh, str]:
    """The mesh, and the compute dtype: by default float32 on a CPU and bfloat16 elsewhere.

    The mesh is the first that holds the model and a reference while it reads a row. An engine has its own layout.
    """
    if (memory := device_memory()) is None:
        return make_mesh(), compute_dtype or "float32"
    compute_dtype = compute_dtype or "bfloat16"
    config = read_decoder_config(locate_model(path, weights=False))

    def needs(mesh: Mesh) -> int:
        model = describe_model(path, mesh, compute_dtype, shapes_only=True)
        row = min(max_length or _ROW, config.context_length)
        return 2 * bytes_per_device(rounded_shapes(model)) + forward_bytes(model, row)

    meshes = list(candidate_meshes(config, jax.devices()))
    mesh = next((x for x in meshes if needs(x) <= usable_memory(memory)), meshes[-1])
    say(f"Running {path} in {compute_dtype}, on the mesh {describe_mesh(mesh)}.")
    return mesh, compute_dtype


def rounded_shapes(model: Model) -> Params:
    """The abstract parameters with their matrices in the compute dtype, which changes no output."""
    shapes = jax.eval_shape(lambda params: cast_matrices(params, model.decoder.dtype), model.params)
    return with_shardings(shapes, shardings_of(model.params))
