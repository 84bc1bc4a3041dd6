"""Compiler options for the programs that run a model over packed rows."""

import functools

import jax
from jax.sharding import Mesh

from jaxrl_lm.runtime._mesh import on_cpu

# XLA's kernel library is fast at matrix products, and slower than XLA's own code at a model's norms and softmaxes.
# Do not add xla_cpu_prefer_vector_width=512: the passes with and without a gradient then round differently, and in
# bfloat16 the policy starts 0.01 nats a token away from its own reference.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


@functools.cache
def compiler_options(mesh: Mesh) -> dict[str, str] | None:
    """For an outermost `jit`. The option is experimental, so a version of XLA that lacks it gets none."""
    if not on_cpu(mesh):
        return None
    try:
        with jax.default_device(mesh.local_devices[0]):
            jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return _CPU_OPTIONS
