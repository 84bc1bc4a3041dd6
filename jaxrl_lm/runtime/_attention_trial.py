"""Compares attention with a reference on a small input, and keeps a record of the kernels that have passed."""

import concurrent.futures
import contextlib
import functools
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

from jaxrl_lm.errors import summarize
from jaxrl_lm.files import cache_folder, write_atomically
from jaxrl_lm.hosts import gather, handed_over, in_lockstep

# The inputs are exact in bfloat16, so a kernel rounds only the weights and their cotangents, each by up to 2**-8.
# That leaves errors of under half of this. One token too many in a mask gives several times as much.
KERNEL_TOLERANCE = 2**-6
# Rows as runs of tokens, each with its first depth and its length, in hundredths of the row.
_ROWS = (
    ((0, 100),),  # One sequence, longer than the window.
    ((0, 63), (26, 12), (31, 5), (0, 11), (4, 6), (0, 3)),  # A tree with branches, and two more.
)
_KV_HEADS, _HEADS_PER_KV = 2, 2

MakeAttention = Callable[[jax.Array, jax.Array], Callable[..., jax.Array]]  # From `end` and the depths.


class AttentionSpec(NamedTuple):
    """What a kernel's code takes from the model."""

    head_dim: int
    has_window: bool = False
    softcap: float | None = None


def attention_error(
    make: MakeAttention, reference: MakeAttention, layer: AttentionSpec, length: int, device: Any
) -> float:
    """The largest error in the output or in a gradient, relative to the largest entry of that array."""
    rng = np.random.default_rng(0)
    shape = len(_ROWS), length, _KV_HEADS
    query, cotangent = rng.standard_normal((2, *shape, _HEADS_PER_KV, layer.head_dim), np.float32)
    key, value = rng.standard_normal((2, *shape, layer.head_dim), np.float32)
    # Scores are spread widely enough for single keys to matter, and for the soft cap to bend them.
    query *= max(2, (layer.softcap or 0) / 8) / layer.head_dim**0.5
    numbers = [x.astype(jnp.bfloat16).astype(np.float32) for x in (cotangent, query, key, value)]
    end, depths = np.stack([_row(runs, length) for runs in _ROWS], 1)
    window = np.int32(length // 2) if layer.has_window else None

    def with_gradients(make: MakeAttention, end: Any, depths: Any, window: Any, cotangent: Any, *inputs: Any) -> Any:
        attend = make(end, depths)
        output, backward = jax.vjp(lambda *x: attend(*x, window, layer.softcap), *inputs)
        return output, *backward(cotangent)

    arguments = jax.device_put((end, depths, window, *numbers), device)
    actual, expected = (jax.jit(functools.partial(with_gradients, x))(*arguments) for x in (make, reference))
    pairs = zip(jax.device_get(actual), jax.device_get(expected), strict=True)
    return float(np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs]))


def _row(runs: tuple[tuple[int, int], ...], length: int) -> np.ndarray:
    """`end` and the depths. A subtree ends at the next token that is no deeper than its root."""
    parts = [first * length // 100 + np.arange(size * length // 100 + 1) for first, size in runs]
    depths = np.concatenate(parts)[:length]
    end = np.zeros(length, int)
    path: list[int] = []
    for token, depth in enumerate(depths):
        path[depth:] = [token]
        end[path] = token + 1
    return np.stack([end, depths]).astype(np.int32)


def run_trial(name: str, error: Callable[[], float], device: Any, together: bool) -> str | None:
    """Says why the kernel of this name must not be used, or gives None. It may be called under a `jit` trace.

    Args:
      name: the kernel with all its settings.
      error: compares it on `device`. It is not called if the kernel has passed on such a device before.
      device: one of this host's.
      together: whether all hosts make this call. They then get one answer, whatever each has on record.
    """
    # JAX keeps traces and mesh contexts for each thread, so what a new one computes is really computed.
    with in_lockstep(together), handed_over() as take_over, concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(take_over)
        failures = thread.submit(gather, lambda: _failure(name, error, device), name).result()
    host = next((i for i, x in enumerate(failures) if x), 0)
    return f"on host {host}, {failures[host]}" if len(set(failures)) > 1 else failures[0]


def _failure(name: str, error: Callable[[], float], device: Any) -> str | None:
    """Only a pass is recorded, since a failure, such as one for lack of memory, may not happen again."""
    versions = f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, {device.client.platform_version}"
    description = f"{name}\n{device.device_kind}\n{versions}\nsource {_source_digest()}\n"
    record = _records() / hashlib.sha256(description.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        if record.is_file():
            return None
    try:
        found = error()
    except Exception as cause:  # Compilers raise errors of many kinds.
        return f"it does not run ({summarize(cause)})"
    if not found <= KERNEL_TOLERANCE:
        return f"it differs from the plain path by {found:.2g}, where rounding explains {KERNEL_TOLERANCE:.2g}"
    with contextlib.suppress(OSError):
        write_atomically(record, description)
    return None


def forget_passes() -> None:
    """Makes this host's next run try each kernel again."""
    shutil.rmtree(_records(), ignore_errors=True)


def _records() -> Path:
    return cache_folder() / "kernels"


def _source_digest() -> str:
    files = sorted(Path(__file__).parent.glob("_attention*.py"))
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()
