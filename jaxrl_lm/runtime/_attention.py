"""Attention under the tree mask: dense on a CPU, and elsewhere by a kernel that never stores all the scores."""

import functools
import importlib.util
import itertools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxrl_lm.errors import say
from jaxrl_lm.hosts import is_alone
from jaxrl_lm.models import Decoder, attention
from jaxrl_lm.runtime._attention_blockwise import Blockwise
from jaxrl_lm.runtime._attention_fused import LARGEST_HEAD, Fused
from jaxrl_lm.runtime._attention_mask import TreeMask
from jaxrl_lm.runtime._attention_pallas import Mosaic, Triton
from jaxrl_lm.runtime._attention_trial import AttentionSpec, attention_error, run_trial
from jaxrl_lm.runtime._mesh import make_mesh, round_up, sharding


class TreeAttention(Protocol):
    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, window: Any = None, softcap: float | None = None
    ) -> jax.Array:
        """One layer's attention, in float32 and in the shape of `query`.

        Args:
          query: `[rows, tokens, kv_heads, heads_per_kv, head_dim]`, already scaled.
          key: `[rows, tokens, kv_heads, head_dim]`.
          value: like `key`.
          window: a positive integer, which may be traced. Token i then sees j only if `depth i - depth j < window`.
          softcap: turns each score s into `softcap * tanh(s / softcap)`.
        """


Kernel = Fused | Blockwise
_LANES = 128  # A block is a multiple of this,
_LARGEST_BLOCK = 512  # and up to this, at which a TPU core's fast memory still holds heads of 256.
_BAND, _MOST_BANDS = 192, 4  # The fewest queries in a band of dense attention. Each band adds to the compile time.


def tree_attention(mesh: Mesh, end: jax.Array, depths: jax.Array, decoder: Decoder) -> TreeAttention:
    """Attention in which token i sees token j when `j <= i < end[j]`. Make it once, and call it in every layer.

    `end` and `depths` are `[rows, tokens]`.
    """
    kernel = kernel_for(mesh, end.shape[1], decoder)
    return by_kernel(kernel, mesh, end, depths) if kernel else dense(end, depths, decoder.dtype)


def kernel_for(mesh: Mesh, length: int, decoder: Decoder) -> Kernel | None:
    """What `choose_kernel` gives, or the plain path if that kernel fails its trial on these devices."""
    config, device = decoder.config, mesh.devices.flat[0]
    kernel = choose_kernel(device.platform, length, decoder.dtype, config.head_dim)
    if not isinstance(kernel, Fused) or device.platform != ("cpu" if kernel.interpret else kernel.platform):
        return kernel
    at_hand = [x for x in jax.local_devices() if x in mesh.devices.flat]
    if not at_hand:  # The devices of a plan only compile.
        return kernel
    hosts = len({x.process_index for x in mesh.devices.flat})
    together = 1 < hosts == jax.process_count() and not is_alone()
    layer = AttentionSpec(config.head_dim, bool(config.window and config.local_layers), config.attention_softcap)
    return kernel if _passes(kernel, layer, at_hand[0], together) else Blockwise(_block(length), decoder.dtype)


@functools.cache
def _passes(kernel: Fused, layer: AttentionSpec, device: Any, together: bool) -> bool:
    failure = run_trial(f"{kernel} {layer}", lambda: kernel_error(kernel, layer, device), device, together)
    if failure:
        say(
            f"The attention kernel {kernel_name(kernel)} is not used on this {device.device_kind}: {failure}. "
            "Attention takes the plain path, which is slower. `jaxrl-lm check` tests the devices further."
        )
    return not failure


def kernel_error(kernel: Kernel | None, layer: AttentionSpec, device: Any) -> float:
    """How far a kernel, or dense attention in bfloat16, is from the plain path in float32, on rows of five blocks.

    The plain path itself is compared with dense attention.
    """
    mesh, block = make_mesh(devices=[device]), max(kernel.block if kernel else 0, _LANES)
    tried = functools.partial(by_kernel, kernel, mesh) if kernel else functools.partial(dense, dtype=jnp.bfloat16)
    if isinstance(kernel, Blockwise):
        reference = functools.partial(dense, dtype=jnp.float32)
    else:
        reference = functools.partial(by_kernel, Blockwise(block, jnp.float32), mesh)
    return attention_error(tried, reference, layer, 5 * block - 3, device)


def choose_kernel(platform: str, length: int, dtype: Any, head_dim: int) -> Kernel | None:
    """The kernel for rows of this length, or None for dense attention. Float32 always takes the plain path."""
    if platform == "cpu":
        return None
    can_fuse = dtype != jnp.float32 and head_dim <= LARGEST_HEAD
    if can_fuse and platform == "gpu" and _has_triton():
        # A program's sums have to fit in registers, and the blocks in flight in an A100's shared memory.
        return Triton(128, 64, dtype) if head_dim <= 128 else Triton(64, 32, dtype)
    block = _block(length)
    return Mosaic(block, block, dtype) if can_fuse and platform == "tpu" else Blockwise(block, dtype)


def kernel_name(kernel: Kernel | None) -> str:
    return type(kernel).__name__.lower() if kernel else "dense"


@functools.cache
def _has_triton() -> bool:
    found = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    if not found:
        say(
            f"JAX {jax.__version__} cannot compile the attention kernel for GPUs, so attention takes the plain path, "
            "which is slower. For the kernel, run pip install 'jax[cuda13]<0.12.2'"
        )
    return found


def _block(length: int) -> int:
    """The size of the fewest blocks that cover a row."""
    return round_up(math.ceil(length / math.ceil(length / _LARGEST_BLOCK)), _LANES)


def dense(end: jax.Array, depths: jax.Array, dtype: Any) -> TreeAttention:
    """No token sees a later one, so each band of queries leaves out the keys after it."""
    ancestors, length = TreeMask(end, depths).visible(), end.shape[1]
    count = min(max(length // _BAND, 1), _MOST_BANDS)
    bands = list(itertools.pairwise(min(round_up(length * i // count, 32), length) for i in range(count + 1)))

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, window: Any = None, softcap: float | None = None
    ) -> jax.Array:
        visible = ancestors if window is None else TreeMask(end, depths, window).visible()
        parts = [
            attention(query[:, a:b], key[:, :b], value[:, :b], visible[:, a:b, :b], dtype, softcap) for a, b in bands
        ]
        return jnp.concatenate(parts, 1)

    return attend


def by_kernel(kernel: Kernel, mesh: Mesh, end: jax.Array, depths: jax.Array) -> TreeAttention:
    """Each device runs the kernel on its own rows and heads, padded to whole blocks."""
    length = end.shape[1]
    padded = round_up(length, kernel.block)
    shard_map = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)
    rows = sharding(mesh, end.shape, ("rows",)).spec

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, padded - length), *[(0, 0)] * (x.ndim - 2)])

    # Padding sees itself alone.
    tree = jnp.maximum(pad(end), jnp.arange(1, padded + 1, dtype=end.dtype)), pad(depths)

    def prepare(window: Any) -> Any:
        specs = TreeMask(rows, rows, PartitionSpec())
        return shard_map(kernel.prepare, in_specs=(specs,), out_specs=rows)(TreeMask(*tree, window))

    ancestors = prepare(None)

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, window: Any = None, softcap: float | None = None
    ) -> jax.Array:
        query, key, value = map(pad, (query, key, value))
        heads = sharding(mesh, key.shape, ("rows", None, "heads")).spec
        run = shard_map(functools.partial(kernel, softcap), in_specs=(rows, heads, heads, heads), out_specs=heads)
        output = run(ancestors if window is None else prepare(jnp.asarray(window)), query, key, value)
        return output[:, :length]

    return attend
