"""Mixed precision: only the operands of matrix products are rounded; sums and everything between stay float32."""

import functools
import platform
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_lm.errors import UserError


def parse_dtype(name: str) -> Any:
    if name not in ("bfloat16", "float32"):
        raise UserError(f"compute_dtype must be bfloat16 or float32, not {name!r}.")
    return jnp.dtype(name)


def einsum(equation: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """A product with operands in `dtype` and a float32 result. Every index must appear in two of the three terms."""
    if dtype == jnp.float32:
        # Accelerators would otherwise round float32 operands too.
        return jnp.einsum(equation, a, b, precision="highest", preferred_element_type=jnp.float32)
    return _bfloat16_einsum(equation, a, b)


@jax.custom_jvp
def straight_through(rounded: jax.Array, x: jax.Array) -> jax.Array:
    """The values of `rounded`, a copy of `x` in the compute dtype, with the dtype and the gradient of `x`.

    A product rounds them again, so the compiler gives it `rounded` itself, and the gradient is still summed in float32.
    """
    return rounded.astype(x.dtype)


straight_through.defjvp(lambda inputs, tangents: (straight_through(*inputs), tangents[1]))


@functools.cache
def _cpu_lacks_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return platform.machine() == "x86_64" and info.exists() and "_bf16" not in info.read_text()


def _product(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    def native(a: jax.Array, b: jax.Array, equation: str = equation) -> jax.Array:
        return jnp.einsum(equation, a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)

    def fenced(a: jax.Array, b: jax.Array) -> jax.Array:
        # XLA merges a transpose of the result into the product, and then has no bfloat16 CPU kernel for some shapes.
        left, right, out = equation.replace("->", ",").split(",")
        batch = [x for x in out if x in left and x in right]
        if next((x for x in out if x not in batch), "") in right:
            left, right, a, b = right, left, b, a
        order = "".join(batch + [x for x in left + right if x in out and x not in batch])
        product = jax.lax.optimization_barrier(native(a, b, f"{left},{right}->{order}"))
        return product.transpose([order.index(x) for x in out])

    def emulated(a: jax.Array, b: jax.Array) -> jax.Array:
        # The same numbers from the float32 kernel, which is much faster than XLA's own emulation.
        return jnp.einsum(equation, *(jax.lax.reduce_precision(x.astype(jnp.float32), 8, 7) for x in (a, b)))

    return jax.lax.platform_dependent(a, b, cpu=emulated if _cpu_lacks_bfloat16() else fenced, default=native)


# Autodiff would run both backward products in float32, and round the weights' gradient to bfloat16 before it is summed
# over microbatches. This rule does the opposite.
_bfloat16_einsum = jax.custom_vjp(_product, nondiff_argnums=(0,))


def _forward(equation: str, a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _product(equation, a, b), (a, b)


def _backward(equation: str, saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b = saved
    left, right, out = equation.replace("->", ",").split(",")
    return (
        _product(f"{out},{right}->{left}", cotangent, b).astype(a.dtype),
        _product(f"{left},{out}->{right}", a, cotangent).astype(b.dtype),
    )


_bfloat16_einsum.defvjp(_forward, _backward)
