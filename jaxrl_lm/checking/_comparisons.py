"""Compares the kernels, the sampler and a gradient with the plain path in float32."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm import sampling
from jaxrl_lm.checking._speed import Samples, gradient_of, objective
from jaxrl_lm.errors import summarize
from jaxrl_lm.hosts import fetch, gather
from jaxrl_lm.models import Params
from jaxrl_lm.runtime import (
    KERNEL_TOLERANCE,
    AttentionSpec,
    Batch,
    Model,
    choose_kernel,
    compiler_options,
    forget_passes,
    kernel_error,
    kernel_name,
)

Comparison = dict[str, Any]

_LAYERS = (
    AttentionSpec(64),
    AttentionSpec(128),
    AttentionSpec(256, has_window=True, softcap=50.0),
)  # Of SmolLM2, of Qwen3 and of Gemma 2.
# docs/check.md has the reason for each tolerance.
_FLOAT32_TOLERANCE = 5e-4
_LOGP_TOLERANCE = 0.15
_DRAW_TOLERANCE = 5.0
_GRADIENT_TOLERANCE = 0.05
_SLOPE_TOLERANCE = 0.01
_SLOPE_STEP = 0.01  # Nats: far above the rounding of float32, and small enough for the objective to be linear.


def _comparison(name: str, error: float, tolerance: float, note: str | None = None) -> Comparison:
    return {"name": name, "error": float(error), "tolerance": tolerance, "ok": bool(error <= tolerance), "note": note}


def compare_kernels(mesh: Mesh, length: int) -> Iterator[Comparison]:
    """Each host tries them on one of its devices, whatever it has on record."""
    device = mesh.local_devices[0]
    for dtype, layer in [(jnp.float32, _LAYERS[-1]), *((jnp.bfloat16, x) for x in _LAYERS)]:
        about = f"{jnp.dtype(dtype).name}, heads of {layer.head_dim}{', window, soft cap' if layer.has_window else ''}"
        tolerance = _FLOAT32_TOLERANCE if dtype == jnp.float32 else KERNEL_TOLERANCE
        kernel = choose_kernel(device.platform, length, dtype, layer.head_dim)
        if kernel or dtype != jnp.float32:  # Dense attention in float32 is the reference itself.
            error = functools.partial(kernel_error, kernel, layer, device)
            yield _on_each_host(f"attention: {kernel_name(kernel)}, {about}", error, tolerance)
        if paged := sampling.choose_paged_kernel(device.platform, dtype, layer.head_dim):
            error = functools.partial(sampling.paged_kernel_error, paged, layer, device)
            yield _on_each_host(f"attention: paged, {about}", error, tolerance)


def _on_each_host(name: str, error: Callable[[], float], tolerance: float) -> Comparison:
    def attempt() -> tuple[float, str | None]:
        try:
            return error(), None
        except Exception as cause:  # Compilers raise errors of many kinds.
            return math.nan, summarize(cause)

    found = gather(attempt, name)
    host = int(np.argmax([x for x, _ in found]))  # A NaN is the greatest.
    worst, cause = found[host]
    if not worst <= tolerance:
        forget_passes()
    notes = [f"worst on host {host}" if len(found) > 1 else None, cause]
    return _comparison(name, worst, tolerance, ": ".join(filter(None, notes)) or None)


def reader_of(plain: Model, batch: Batch) -> Callable[[Params], dict[str, np.ndarray]]:
    """From parameters to the batch's log-probabilities and entropies, in float64 on the host."""
    read = functools.partial(plain.readouts, names=("logp", "entropy"))
    program = jax.jit(read, compiler_options=compiler_options(plain.mesh))
    return lambda params: {name: np.float64(x) for name, x in fetch(program(params, batch)).items()}  # type: ignore[misc]


def compare_sampler(samples: Samples, expected: dict[str, np.ndarray]) -> Iterator[Comparison]:
    yield _comparison("sampler: log-probabilities", np.abs(samples.logp - expected["logp"]).max(), _LOGP_TOLERANCE)
    # If a token is drawn from its distribution, then the mean of its log-probability is minus the entropy.
    surprise = -expected["logp"] - expected["entropy"]
    standard_errors = abs(surprise.mean()) / surprise.std() * math.sqrt(surprise.size)
    yield _comparison("sampler: draws", standard_errors, _DRAW_TOLERANCE)


def compare_gradient(
    gradient: Params, plain: Model, batch: Batch, read: Callable[[Params], dict[str, np.ndarray]]
) -> Iterator[Comparison]:
    """Compares `gradient` with the plain one, and that with a difference of two values, which uses no backward pass."""
    expected = gradient_of(plain)(plain.params, batch)
    errors = jax.tree.leaves_with_path(fetch(_relative_errors(gradient, expected)))
    path, error = errors[int(np.argmax([x for _, x in errors]))]
    worst = jax.tree_util.keystr(path, simple=True, separator=".")
    yield _comparison("gradient: bfloat16", error, _GRADIENT_TOLERANCE, f"worst in {worst}")

    def after_step(change: float) -> np.ndarray:
        params, predicted = _step(plain.params, expected, change)
        return np.array([objective(read(params)["logp"]), fetch(predicted)])

    actual, predicted = after_step(_SLOPE_STEP) - after_step(-_SLOPE_STEP)
    yield _comparison("gradient: float32", abs(actual / predicted - 1), _SLOPE_TOLERANCE)


@jax.jit
def _step(params: Params, gradient: Params, change: float) -> tuple[Params, jax.Array]:
    """Moves each parameter up its gradient, for an equal part of the `change`.

    Also gives the change that the gradient predicts for the step as it was rounded.
    """
    part = change / len(jax.tree.leaves(params))
    moved = jax.tree.map(lambda x, slope: x + slope * (part / jnp.square(slope).sum()), params, gradient)
    rounded = jax.lax.optimization_barrier(moved)
    changes = jax.tree.map(lambda new, old, slope: ((new - old) * slope).sum(), rounded, params, gradient)
    return moved, jnp.stack(jax.tree.leaves(changes)).sum()


@jax.jit
def _relative_errors(actual: Params, expected: Params) -> Params:
    """For each parameter, so that a large gradient cannot hide the error of a small one."""
    return jax.tree.map(lambda a, b: jnp.sqrt(jnp.square(a - b).sum() / jnp.square(b).sum()), actual, expected)
