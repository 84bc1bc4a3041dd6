"""Decides whether decoding uses the paged kernel. On a new kind of device it is first compared with the plain path."""

import functools
import importlib.util
import inspect
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import say
from jaxrl_lm.hosts import is_alone
from jaxrl_lm.models import Decoder
from jaxrl_lm.runtime import AttentionSpec, run_trial
from jaxrl_lm.sampling._attention import CachedAttention, Rows
from jaxrl_lm.sampling._kernel import PagedKernel
from jaxrl_lm.sampling._pool import Pages, PageTable
from jaxrl_lm.sampling._sizes import ACCELERATOR_SIZES


def choose_paged_kernel(platform: str, dtype: Any, head_dim: int) -> PagedKernel | None:
    """The kernel, or None for the plain path, which float32 always takes."""
    if platform != "gpu" or dtype != jnp.bfloat16 or not PagedKernel.takes(head_dim):
        return None
    return PagedKernel() if importlib.util.find_spec("jax.experimental.pallas.triton") else None


def paged_kernel_for(mesh: Mesh, decoder: Decoder) -> PagedKernel | None:
    """What `choose_paged_kernel` gives, unless that fails its trial on these devices."""
    config = decoder.config
    kernel = choose_paged_kernel(mesh.devices.flat[0].platform, decoder.dtype, config.head_dim)
    at_hand = [x for x in jax.local_devices() if x in mesh.devices.flat] if kernel else []
    if not at_hand:  # The devices of a plan only compile.
        return kernel
    hosts = len({x.process_index for x in mesh.devices.flat})
    together = 1 < hosts == jax.process_count() and not is_alone()
    layer = AttentionSpec(config.head_dim, bool(config.window and config.local_layers), config.attention_softcap)
    return kernel if _passes(kernel, layer, at_hand[0], together) else None


@functools.cache
def _passes(kernel: PagedKernel, layer: AttentionSpec, device: Any, together: bool) -> bool:
    name = f"{kernel} {layer} {zlib.crc32(inspect.getsource(PagedKernel).encode())}"
    failure = run_trial(name, lambda: paged_kernel_error(kernel, layer, device), device, together)
    if failure:
        say(
            f"The paged attention kernel is not used on this {device.device_kind}: {failure}. "
            "Decoding takes the plain path, which is slower. `jaxrl-lm check` tests the devices further."
        )
    return not failure


def paged_kernel_error(kernel: PagedKernel, layer: AttentionSpec, device: Any) -> float:
    """How far the kernel is from the plain path in float32, relative to the largest entry of the output."""
    rng, sizes = np.random.default_rng(0), ACCELERATOR_SIZES
    heads, group, entries = 2, 3, 2 * sizes.block
    # An empty row, contexts that end around the border of a page, and more pages than the kernel has parts.
    contexts = np.array([0, 1, sizes.page - 1, sizes.page, 3 * sizes.page + 1], np.int32)
    lengths = contexts + sizes.page * np.array([0, 0, 2, 1, entries - 4], np.int32)
    starts = heads * rng.integers(3 * entries, size=(len(lengths), entries), dtype=np.int32)
    query = rng.standard_normal((len(lengths), heads, 1, 1, group, layer.head_dim), np.float32)
    query *= max(2, (layer.softcap or 0) / 8) / layer.head_dim**0.5
    keys, values = rng.standard_normal((2, 3 * entries * heads, sizes.page, layer.head_dim), np.float32)
    window = np.int32(sizes.page + 9) if layer.has_window else None

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def attend(kernel: PagedKernel | None, dtype: Any, query: Any, pages: Pages, table: PageTable, window: Any) -> Any:
        pages = pages._replace(keys=pages.keys.astype(dtype), values=pages.values.astype(dtype))
        rows = Rows(table, table.lengths[:, None, None] + 1)
        attention = CachedAttention(sizes, layer.softcap, kernel)
        sums = attention.over_pages(query.astype(jnp.float32), pages, rows, window)
        # The tail and the token itself are weighed against the pages by the logarithm of their total.
        return sums.result(), jnp.where(sums.weight > 0, sums.peak + jnp.log(sums.weight), 0)

    query, keys, values = (x.astype(jnp.bfloat16) for x in (query, keys, values))
    arguments = jax.device_put(
        (query, Pages(keys, values, starts), PageTable(starts, contexts, lengths), window), device
    )
    actual, expected = jax.device_get((attend(kernel, jnp.bfloat16, *arguments), attend(None, jnp.float32, *arguments)))
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(actual, expected, strict=True)]))
